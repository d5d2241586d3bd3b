#!/usr/bin/env python3
"""Measure the cache types on SmolLM2 beside llama.cpp's q4_0, print the table of docs/kv-cache.md, and exit 1 if a
target is missed.

    cargo build --release
    benches/harness/install
    benches/kv_quality.py --prose FILE --chinese FILE --work DIR [CASE...]

Needs numpy, torch and transformers. Models, and what llama.cpp and transformers compute, are kept in DIR.
"""

import argparse
import heapq
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
OPENING_TOKENS = 32
ALL_TYPES = ["f16", "q8_0", "q5_0", "q4_0", "t8", "t4", "t3", "t2"]
# Of a head of SmolLM2-135M, and the gain of those that the twin makes outliers.
ROPE_PAIRS = 32
OUTLIER_GAINS = {12: 16, 29: 32}
T8_KL = 0.0003
PERPLEXITY_SHARE = 0.001


@dataclass(frozen=True)
class Case:
    model: str
    text: str = "prose"
    context: int = 1024
    # The main cases score every type, and send every token down the decode path.
    main: bool = False
    # How many times under llama.cpp's q4_0 the KL of t4 must be.
    t4_factor: int = 3


CASES = {
    "135M": Case("135M", main=True),
    "twin": Case("twin", main=True, t4_factor=20),
    "code": Case("135M", text="code"),
    "chinese": Case("135M", text="chinese"),
    "360M": Case("360M"),
    "4096": Case("135M", context=4096),
}


def hub_name(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def run(*command: object) -> str:
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def kept(path: Path, make: Callable[[Path], object]) -> Path:
    if not path.exists():
        partial = path.with_name(f"partial-{path.name}")
        make(partial)
        partial.rename(path)
    return path


def kept_number(path: Path, compute: Callable[[], float]) -> float:
    return float(kept(path, lambda out: out.write_text(repr(compute()))).read_text())


def log_softmax(row: Any) -> Any:
    shifted = row.astype(np.float64) - row.max()
    return shifted - np.log(np.exp(shifted).sum())


def write_twin(checkpoint: Path, out: Path) -> None:
    """The same function with outliers in its keys. The gains are powers of two, so no weight is rounded."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(checkpoint, out, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    tensors = load_file(checkpoint / "model.safetensors")
    for name, weight in tensors.items():
        if sign := {"k_proj": 1, "q_proj": -1}.get(name.split(".")[-2]):
            halves_of_heads = weight.view(-1, ROPE_PAIRS, weight.shape[1])
            for pair, gain in OUTLIER_GAINS.items():
                halves_of_heads[:, pair] *= gain**sign
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.work: Path = args.work

    def checkpoint(self, model: str) -> Path:
        from huggingface_hub import snapshot_download

        if model == "twin":
            return kept(
                self.work / "SmolLM2-135M-Instruct-outliers", lambda out: write_twin(self.checkpoint("135M"), out)
            )
        files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
        return Path(snapshot_download(hub_name(model), allow_patterns=files))

    def tokens(self, checkpoint: Path, text: str) -> list[int]:
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(text, add_special_tokens=False).ids

    def text(self, checkpoint: Path, kind: str) -> str:
        """WikiText-2, or its first tokens and then text of another kind."""
        prose = self.args.prose.read_text("utf-8")[:40_000]
        if kind == "prose":
            return prose
        cut = next(cut for cut in range(len(prose)) if len(self.tokens(checkpoint, prose[:cut])) >= OPENING_TOKENS)
        if kind == "code":
            source = Path(heapq.__file__).read_text("utf-8")
            return f"{prose[:cut]}\n{source[source.index('__all__') :]}"
        lines = [line.strip() for line in self.args.chinese.read_text("utf-8").splitlines()]
        return "\n".join([prose[:cut], *(line for line in lines if not line.isascii())])[:40_000]

    def llama_kl(self, case: Case, checkpoint: Path, ids: list[int]) -> float:
        """Mean KL of llama.cpp's q4_0 cache from its own f16 cache, over the second half."""
        convert = [self.args.tare, "quantize", checkpoint, "--type", "F16"]
        gguf = kept(self.work / f"{case.model}.gguf", lambda out: run(*convert, out))
        listed, files = self.work / "ids.txt", {kind: self.work / f"{kind}.f32" for kind in ("f16", "q4_0")}
        listed.write_text(" ".join(map(str, ids)))
        for kind, file in files.items():
            run(self.args.llama, gguf, "-t", self.args.threads, "--kv", kind, "--tokens", listed, "--logits", file)
        halves = [np.memmap(file, "<f4", "r").reshape(len(ids), -1)[len(ids) // 2 :] for file in files.values()]
        pairs = ((log_softmax(a), log_softmax(b)) for a, b in zip(*halves, strict=True))
        mean = float(np.mean([(np.exp(a) * (a - b)).sum() for a, b in pairs]))
        for file in files.values():
            file.unlink()
        return mean

    def transformers_perplexity(self, checkpoint: Path, ids: list[int]) -> float:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(self.args.threads)
        model, half = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32), (len(ids) - 1) // 2
        with torch.no_grad():
            logits = model(torch.tensor([ids[:-1]])).logits[0, half:]
        return float(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[half + 1 :])).exp())

    def measure(self, name: str) -> list[str]:
        """Prints the case's row, and returns the targets that it misses."""
        case, checkpoint = CASES[name], self.checkpoint(CASES[name].model)
        text = kept(
            self.work / f"{case.text}.txt", lambda out: out.write_text(self.text(checkpoint, case.text), "utf-8")
        )
        ids = self.tokens(checkpoint, text.read_text("utf-8"))[: case.context + 1]
        peer = kept_number(self.work / f"{name}.llama", lambda: self.llama_kl(case, checkpoint, ids[:-1]))
        if self.args.peers_only:
            return []

        types = ALL_TYPES if case.main else ["f16", "t8", "t4", "t3", "t2"]
        flags = ["--chunk", 1, "--plot", self.work / f"{name}.svg"] if case.main else []
        flags += ["-c", case.context, "-t", self.args.threads, "--pass-keys", 0, "--json"]
        model = checkpoint if case.model == "twin" else hub_name(case.model)
        report = run(self.args.tare, "eval", model, "--text", text, "--kv", ",".join(types), *flags)
        (self.work / f"{name}.json").write_text(report)
        rows = {row["kv"]: row for row in json.loads(report)}
        kl = {kind: row["kl_mean"] for kind, row in rows.items()}
        cells = [f"{kl[kind]:.2g}" if kind in kl else "" for kind in ALL_TYPES[1:]]
        print(f"| {name} | {rows['f16']['perplexity']:.3f} | {peer:.2g} | {' | '.join(cells)} |", flush=True)

        holds = {"t8": kl["t8"] <= T8_KL, "t4": kl["t4"] <= peer / case.t4_factor, "t3": kl["t3"] <= peer}
        if name == "135M":
            oracle = kept_number(self.work / "135M.perplexity", lambda: self.transformers_perplexity(checkpoint, ids))
            print(f"transformers' perplexity: {oracle:.3f}", file=sys.stderr)
            holds["f16 perplexity"] = abs(rows["f16"]["perplexity"] / oracle - 1) <= PERPLEXITY_SHARE
        return [f"{name}: {target}" for target, held in holds.items() if not held]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default all")
    parser.add_argument("--work", type=Path, required=True, help="a folder with 4 GB free")
    parser.add_argument("--chinese", type=Path, required=True, help="Chinese text, such as Vim's tutor.zh_cn.utf-8")
    parser.add_argument("--prose", type=Path, required=True, help="WikiText-2's test split")
    parser.add_argument(
        "--llama",
        type=Path,
        default=Path.home() / ".cache/tare-peers/bin/llama",
        help="the program over llama.cpp that benches/harness/install builds",
    )
    parser.add_argument("--tare", type=Path, default=ROOT / "target/release/tare")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--peers-only", action="store_true", help="only fill DIR with llama.cpp's figures")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"unknown case {unknown[0]}")
    args.work.mkdir(parents=True, exist_ok=True)

    print(f"| Case | f16 perplexity | llama.cpp q4_0 | {' | '.join(ALL_TYPES[1:])} |")
    print("|---|" + "---:|" * (len(ALL_TYPES) + 1), flush=True)
    misses = [miss for name in args.cases or CASES for miss in Bench(args).measure(name)]
    for miss in misses:
        print(f"MISSED {miss}", file=sys.stderr)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
