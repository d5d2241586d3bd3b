#!/usr/bin/env python3
"""Everything about the CUDA back end that only a GPU can show. Exits 1 if a check fails or cannot be made.

It runs `tare check`, and adds what that cannot do by itself: stored logits, the sanitizer, and the targets at full size. It
needs one prebuilt binary and the fixtures, the compute-sanitizer that scripts/cuda-env installs or one on the PATH, and torch and
transformers for the baseline. With --cpu it makes the same calls on the CPU, with tiny shapes and no speed targets, to test itself.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
# The relative error in logits that the tensor cores may add, by rounding weights and activations to 16 bits.
ROUNDING = 0.04
PROMPT_TOKENS, LONG_PROMPT_TOKENS, STEPS, BATCH = 512, 8192, 128, 16
# The targets: decode's share of a copy's speed, a batch's rate over one sequence's, and the plan over the driver's count.
DECODE_SHARE, BATCH_GAIN, PLAN_MARGIN = 0.85, 10, 1.05
BASELINE_SECONDS = 150
SANITIZER_FOLDER = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "tare/cuda-13.0/sanitizer/bin")

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_attention_heads": 32, "max_position_embeddings": 40960}
QWEN3 |= {"rope_theta": 1000000}
SHARED = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "torch_dtype": "bfloat16"}
DENSE = {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288}
DENSE |= {"num_hidden_layers": 36, "num_key_value_heads": 8}
MOE = {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768}
MOE |= {"num_hidden_layers": 48, "num_key_value_heads": 4}
MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
TINY = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 8, "head_dim": 32, "moe_intermediate_size": 32}
HYBRID = {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_hidden_layers": 40, "vocab_size": 248320}
HYBRID |= {"head_dim": 256, "num_attention_heads": 16, "num_key_value_heads": 2, "partial_rotary_factor": 0.25}
HYBRID |= {"full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16}
HYBRID |= {"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
HYBRID |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
HYBRID |= {"shared_expert_intermediate_size": 512}
SHAPES = {"Qwen3-8B": DENSE, "Qwen3-30B-A3B": MOE, "Qwen3.5-35B-A3B": HYBRID}

Check = tuple[str, Callable[[], str]]


class Failure(Exception):
    pass


def require(holds: bool, finding: str) -> str:
    if not holds:
        raise Failure(finding)
    return finding


def floats(path: Path) -> list[float]:
    return array("f", path.read_bytes()).tolist()


def error(found: list[float], expected: list[float], tokens: int) -> float:
    """The relative error that three positions in four are within: at the odd one, rounding swaps two experts."""
    require(len(found) == len(expected) and all(map(math.isfinite, found)), "the logits are short or not finite")
    size = len(expected) // tokens
    rows = [(found[at : at + size], expected[at : at + size]) for at in range(0, len(expected), size)]
    return sorted(math.dist(row, truth) / math.hypot(*truth) for row, truth in rows)[tokens * 3 // 4]


def raise_inner_channels(checkpoint: Path) -> None:
    """Makes the first inner channels of every feed-forward pass 65,504. The model, which is in f16, stays nearly the same."""
    channels, factor = 3, 65536
    data = bytearray(checkpoint.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for name, tensor in json.loads(data[8:start]).items():
        if not name.endswith(("up_proj.weight", "down_proj.weight")):
            continue
        rows, columns = tensor["shape"]
        layout, offset = f"<{rows * columns}e", start + tensor["data_offsets"][0]
        values = list(struct.unpack_from(layout, data, offset))
        for index in range(len(values)):
            if "up_proj" in name and index // columns < channels:
                values[index] *= factor
            elif "down_proj" in name and index % columns < channels:
                values[index] /= factor
        struct.pack_into(layout, data, offset, *values)
    checkpoint.write_bytes(data)


@dataclass
class Checks:
    binary: Path
    work: Path
    cpu: bool
    ordinal: int

    def path(self, name: str) -> list[str]:
        """The flags for the tuned or the portable path. On the CPU, the scalar kernels stand in for the first."""
        if self.cpu:
            return ["--device", "cpu", "--kernel", "scalar" if name == "tuned" else name]
        return ["--device", f"cuda:{self.ordinal}", "--kernel", name]

    def tare(self, *arguments: object, under: tuple[str, ...] = ()) -> str:
        ran = subprocess.run([*under, self.binary, *map(str, arguments)], capture_output=True, text=True, check=False)
        require(ran.returncode == 0, f"exit {ran.returncode}: {ran.stderr.strip()} {ran.stdout[-1000:]}")
        require("using the portable path" not in ran.stderr, ran.stderr.strip())
        return ran.stdout

    def logits(self, model: str, tokens: Path, *flags: object, under: tuple[str, ...] = ()) -> list[float]:
        with tempfile.TemporaryDirectory(dir=self.work) as folder:
            out = Path(folder, "logits")
            self.tare("logits", FIXTURES / model, "--tokens", tokens, "--out", out, *flags, under=under)
            return floats(out)

    def long_tokens(self, count: int) -> Path:
        path = Path(tempfile.mkdtemp(dir=self.work), "tokens.txt")
        path.write_text(" ".join(str(at * at % 317) for at in range(count)))
        return path

    def config(self, name: str) -> Path:
        path = self.work / name / "config.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(QWEN3 | SHARED | SHAPES[name] | (TINY if self.cpu else {})))
        return path

    def own_check(self) -> str:
        flags = ["--device", "cpu", "--kernel", "reference"] if self.cpu else ["--device", f"cuda:{self.ordinal}"]
        return "\n" + self.tare("check", *flags)

    def fixture(self, model: str, path: str, chunk: int, can_be_exact: bool = True) -> str:
        """Against transformers' stored logits. Tuned decode is all in f32."""
        folder = FIXTURES / model
        is_exact = can_be_exact and path == "tuned" and chunk <= 4
        flags = [*self.path(path), "--kv", "f32" if is_exact else "f16", "--chunk", str(chunk)]
        found = self.logits(model, folder / "tokens.txt", *flags)
        off = error(found, floats(folder / "logits.f32"), len((folder / "tokens.txt").read_text().split()))
        return require(off <= (1e-4 if is_exact else ROUNDING), f"off by {off:.1e}")

    def huge_channels(self, path: str, chunk: int) -> str:
        folder = Path(tempfile.mkdtemp(dir=self.work), "moe")
        shutil.copytree(FIXTURES / "moe", folder)
        raise_inner_channels(folder / "model.safetensors")
        # The lowered weights are subnormal in f16, so they have lost bits.
        return self.fixture(str(folder), path, chunk, can_be_exact=False)

    def answers(self) -> Iterator[Check]:
        # One token, a few, a batch and a long pass each have kernels of their own.
        paths = [("tuned", 1), ("tuned", 3), ("tuned", 11), ("tuned", 64), ("portable", 64)]
        for path, chunk in paths:
            # FP8 has no random form, and the others show that files reach the card whole.
            for model in ("fp8", "hybrid-fp8", "hybrid-moe", "gpt-oss-bf16", "flash-next"):
                yield f"logits of {model}, {path}, chunks of {chunk}", partial(self.fixture, model, path, chunk)
            yield f"huge channels, {path}, chunks of {chunk}", partial(self.huge_channels, path, chunk)

    def sanitized(self, tool: str, model: str, kv: str, count: int, chunk: int) -> str:
        sanitizer = shutil.which("compute-sanitizer", path=f"{SANITIZER_FOLDER}{os.pathsep}{os.environ['PATH']}")
        require(self.cpu or sanitizer is not None, "there is no compute-sanitizer; scripts/build-cuda installs one")
        under = () if self.cpu else (str(sanitizer), "--tool", tool, "--error-exitcode", "9")
        self.logits(model, self.long_tokens(count), *self.path("tuned"), "--kv", kv, "--chunk", chunk, under=under)
        return "ran without the sanitizer" if self.cpu else "clean"

    def sanitizers(self) -> Iterator[Check]:
        # Between them: every kernel, most weight types, split attention, retired blocks, prefill and graph replay.
        cases = [("blocks/model.gguf", "q4_0", 36, 1), ("rare-blocks/model.gguf", "f16", 20, 9)]
        cases += [("dense", "t3", 150, 49), ("hybrid-fp8", "f16", 40, 37)]
        cases += [("gpt-oss", "f16", 40, 20), ("flash-next", "f16", 60, 30)]
        for tool in ("memcheck", "racecheck"):
            for case in cases:
                yield f"{tool} of {case[0]}, {case[1]}", partial(self.sanitized, tool, *case)

    def against_plan(self, figures: dict[str, Any], margin: float) -> str:
        if self.cpu:
            return "no GPU to count"
        used, planned = figures["gpu_used_bytes"], figures["gpu_planned_bytes"]
        return require(
            used <= planned <= margin * used, f"{planned} bytes planned, {planned / used:.3f} of the {used} in use"
        )

    def peak(self, name: str, path: str, *flags: object) -> str:
        """The plan holds for either path, so only the tuned one has to come close to it."""
        flags = ("--quant", "Q4_K_M", "-c", 600 if self.cpu else 8192, *self.path(path), *flags)
        measured = json.loads(self.tare("fit", self.config(name), "--measure", "--json", *flags))["measured"]
        require(measured and measured["within_plan"], json.dumps(measured))
        host = f"the host's peak is {measured['peak_rss_bytes']} of {measured['planned_bytes']}"
        return f"{self.against_plan(measured, PLAN_MARGIN if path == 'tuned' else math.inf)}; {host}"

    def transformers_prefill(self, folder: Path) -> float:
        """What this script's torch half prints, in a process of its own so that its memory is given back."""
        command = [sys.executable, __file__, "--torch", "cpu" if self.cpu else f"cuda:{self.ordinal}", str(folder)]
        try:
            ran = subprocess.run(command, capture_output=True, timeout=BASELINE_SECONDS * (1 + self.cpu), check=False)
            output, complaint = ran.stdout, ran.stderr.decode()[-300:]
        except subprocess.TimeoutExpired as late:
            output, complaint = late.stdout or b"", "it took too long"
        lines = [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]
        require(bool(lines), f"torch gave no figure: {complaint}")
        return float(lines[-1]["prefill"])

    def bench(self, name: str, prompt: int, steps: int, *flags: object) -> dict[str, Any]:
        sizes = ["-p", min(prompt, 64) if self.cpu else prompt, "-n", min(steps, 8) if self.cpu else steps]
        flags = (*sizes, *self.path("tuned"), *flags)
        return json.loads(self.tare("bench", self.config(name), "--random-weights", "--json", *flags))[0]

    def speed(self, name: str, quant: str | None, least_share: float = 0, least_gain: float = 0) -> str:
        flags = ["--quant", quant] if quant else []
        one = self.bench(name, PROMPT_TOKENS, STEPS, *flags)
        many = self.bench(name, 0, STEPS, "--batch", BATCH, *flags)
        prefill, decode, batch = one["prefill_tokens_per_s"], one["decode_tokens_per_s"], many["decode_tokens_per_s"]
        share, bandwidth = one["decode_bandwidth_share"] or 0, one["bandwidth_bytes_per_s"] or 0
        found = f"prefill {prefill:.0f} and decode {decode:.1f} tokens a second, {share:.1%} of the "
        found += f"{bandwidth / 1e9:.0f} GB/s that a copy moves on the {one['processor']}; "
        found += f"{BATCH} sequences {batch:.0f}, {batch / decode:.1f} times one"
        require(self.cpu or (share >= least_share and batch >= least_gain * decode), found)
        return f"{found}; {self.against_plan(one, math.inf)}; {self.against_plan(many, math.inf)}"

    def long_prompt(self) -> str:
        """transformers reads it in one pass, so tare may take a long chunk too."""
        rates = {
            chunk: self.bench("Qwen3-8B", LONG_PROMPT_TOKENS, 0, "--chunk", chunk)["prefill_tokens_per_s"]
            for chunk in (512, 4096)
        }
        other = self.transformers_prefill(self.config("Qwen3-8B").parent)
        found = ", ".join(f"{rate:.0f} in chunks of {chunk}" for chunk, rate in rates.items())
        return require(self.cpu or max(rates.values()) >= other, f"{found}; transformers {other:.0f} tokens a second")

    def memory(self) -> Iterator[Check]:
        """These read the whole card's memory."""
        for name, path, *flags in [
            ("Qwen3-8B", "tuned"),
            ("Qwen3-8B", "portable"),
            ("Qwen3-30B-A3B", "tuned", "--cpu-moe"),
            ("Qwen3.5-35B-A3B", "tuned"),
        ]:
            path = "portable" if self.cpu and flags else path
            yield f"the plan for {' '.join([name, *flags])}, {path}", partial(self.peak, name, path, *flags)

    def speeds(self) -> Iterator[Check]:
        yield "Qwen3-8B, BF16", partial(self.speed, "Qwen3-8B", None, DECODE_SHARE, BATCH_GAIN)
        yield f"Qwen3-8B, BF16, {LONG_PROMPT_TOKENS} tokens", self.long_prompt
        for name in SHAPES:
            yield f"{name}, Q4_K_M", partial(self.speed, name, "Q4_K_M")

    def full_size(self) -> Iterator[Check]:
        yield from self.memory()
        yield from self.speeds()


def torch_half(device: str, folder: str) -> None:
    """Prints the speed of transformers' prefill for a config."""
    import torch

    on_gpu = device != "cpu"
    if on_gpu:
        torch.cuda.set_device(device)

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(5):
            started = time.perf_counter()
            work()
            if on_gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
        return statistics.median(times[2:])

    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder)
    with torch.device(device), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(config.vocab_size, (1, LONG_PROMPT_TOKENS if on_gpu else 64))
    with torch.no_grad():
        print(json.dumps({"prefill": tokens.numel() / seconds(lambda: model(tokens, logits_to_keep=1))}))


def passes(check: Check) -> bool:
    try:
        passed, finding = True, check[1]()
    except Failure as failure:
        passed, finding = False, str(failure)
    print(f"{'ok  ' if passed else 'FAIL'} {check[0]}: {finding}", flush=True)
    return passed


def main() -> int:
    if sys.argv[1:2] == ["--torch"]:
        torch_half(*sys.argv[2:])
        return 0
    parts = ["answers", "sanitizers", "full_size"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="tare, built with --features cuda unless --cpu is given")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--gpu", type=int, default=0, metavar="N", help="which GPU; nothing else should be using it")
    parser.add_argument(
        "--only", nargs="+", choices=[*parts, "memory", "speeds"], default=parts, help="full_size is the last two"
    )
    arguments = parser.parse_args()
    if not arguments.binary.is_file():
        parser.error(f"there is no {arguments.binary}")
    started, results = time.monotonic(), list[bool]()
    with tempfile.TemporaryDirectory() as work:
        checks = Checks(arguments.binary.resolve(), Path(work), arguments.cpu, arguments.gpu)
        # This also has the driver compile the kernels once, before several processes want them.
        results.append(passes(("tare check", checks.own_check)))
        for part in arguments.only:
            with ThreadPoolExecutor(1 if part not in parts[:2] or arguments.cpu else 8) as pool:
                results += pool.map(passes, getattr(checks, part)())
    where = "on the CPU, which says nothing of a GPU" if arguments.cpu else f"on GPU {arguments.gpu}"
    print(f"{sum(results)} of {len(results)} checks passed {where}, in {time.monotonic() - started:.0f} s")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
