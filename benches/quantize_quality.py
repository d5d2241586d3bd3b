#!/usr/bin/env python3
"""The mean KL divergence from its source of `tare quantize`'s file, beside that of `llama-quantize`'s.

    benches/quantize_quality.py TEXT CHECKPOINT LLAMA_FOLDER [--pad] [--types A,B]

LLAMA_FOLDER has llama.cpp's programs. Both quantisers get the same source, first alone and then with one importance matrix,
which is made from a later part of the text. `tare eval` scores the files, and llama.cpp loads each of ours. Exits 1 if ours
diverges more, by enough to tell.

K blocks need rows of a multiple of 256, which few of a small Llama's matrices have. --pad fills the model out with zeros to
such widths, which computes the same function. That needs torch and safetensors.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from peers import TARE, output

MIXES = "Q6_K,Q5_K_M,Q4_K_M,Q4_0,IQ4_NL,IQ4_XS,Q3_K_M,Q2_K"
PASSAGES, TOKENS = 8, 512


def pad(source: Path, folder: Path) -> Path:
    from safetensors.torch import load_file, save_file
    from torch.nn import functional

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((source / "config.json").read_text())
    hidden, heads, kv_heads = (config[key] for key in ("hidden_size", "num_attention_heads", "num_key_value_heads"))
    head, group = hidden // heads, heads // kv_heads
    more_kv = next(count for count in range(kv_heads, 999) if count * group * head % 256 == 0)
    wider = more_kv * group * head
    sizes, weights = {hidden: wider, kv_heads * head: more_kv * head}, load_file(source / "model.safetensors")
    for name, values in weights.items():
        zeros = [count for size in reversed(values.shape) for count in (0, sizes.get(size, size) - size)]
        weights[name] = functional.pad(values.float() * ((hidden / wider) ** 0.5 if "norm" in name else 1), zeros)
    save_file(weights, folder / "model.safetensors")
    config |= {"hidden_size": wider, "num_attention_heads": more_kv * group, "num_key_value_heads": more_kv}
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": config["rms_norm_eps"] * hidden / wider}))
    return folder


def quietly(*command: str | Path) -> None:
    subprocess.run(command, check=True, capture_output=True)


def compare(text: Path, checkpoint: Path, llama: Path, mixes: list[str], folder: Path) -> bool:
    source, matrix, later = folder / "source.gguf", folder / "imatrix.gguf", folder / "later.txt"
    quietly(TARE, "quantize", checkpoint, source, "--type", "F16")
    later.write_text(text.read_text(encoding="utf-8-sig")[10 * PASSAGES * TOKENS :][: 10 * PASSAGES * TOKENS])
    quietly(llama / "llama-imatrix", "-m", source, "-f", later, "-o", matrix, "--chunks", str(PASSAGES), "--no-ppl")
    files = []
    for mix in mixes:
        for weighting in ([], ["--imatrix", str(matrix)]):
            ours, theirs = (folder / f"{mix}-{len(weighting)}-{maker}.gguf" for maker in ("ours", "theirs"))
            quietly(TARE, "quantize", source, ours, "--type", mix, *weighting)
            quietly(llama / "llama-quantize", *weighting, source, theirs, mix)
            quietly(llama / "llama-simple", "-m", ours, "-n", "1", "Hello")
            files += [ours, theirs]
    sizes = ["-c", str(TOKENS), "--passages", str(PASSAGES), "--pass-keys", "0"]
    rows = json.loads(output(TARE, "eval", source, *files, "--text", text, *sizes, "--json"))
    holds = True
    for number, mix in enumerate(mixes):
        cells = []
        for at in (1 + 4 * number, 3 + 4 * number):
            own, other = rows[at]["kl_mean"], rows[at + 1]["kl_mean"]
            is_close = own == other or any(close["row"] == at + 1 for close in rows[at]["too_close"])
            holds &= own <= other or is_close
            cells += [f"{own:.3g} / {other:.3g}", f"{own / other:.2f}{' *' if is_close else ''}"]
        print(f"| {mix} | {' | '.join(cells)} |")
    return holds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("text", "checkpoint", "llama"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--pad", action="store_true")
    parser.add_argument("--types", default=MIXES)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = pad(given.checkpoint, Path(scratch, "wide")) if given.pad else given.checkpoint
        sys.exit(not compare(given.text, model, given.llama, given.types.split(","), Path(scratch)))
