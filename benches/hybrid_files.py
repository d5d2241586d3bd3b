#!/usr/bin/env python3
"""Check that llama.cpp runs the hybrids and gpt-oss as `tare quantize` writes them, and that both engines agree on its
converter's files.

    benches/hybrid_files.py

Prints each one's logits' distance from transformers', as a share of their size, and exits 1 if any is too far. Needs
numpy, and the `llama` harness that benches/peers.py uses.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from peers import LLAMA, ROOT, TARE

MODELS = ["hybrid", "hybrid-moe", "next", "next-whole", "flash-next", "gpt-oss"]
# llama.cpp rounds activations to f16 for weights in f16, and for attention.
MOST = 0.01
# Both round them to 8 bits for experts in MXFP4.
MOST_IN_BLOCKS = 0.04


def distances(gguf: Path, fixture: Path, out: Path) -> list[float]:
    """tare's, then llama.cpp's."""
    expected = np.fromfile(fixture / "logits.f32", "<f4")
    given: list[str | Path] = [gguf, "--tokens", fixture / "tokens.txt", "--kv", "f32"]
    commands: list[list[str | Path]] = [
        [TARE, "logits", *given, "--out", out],
        [LLAMA, *given, "--logits", out],
    ]
    found = []
    for command in commands:
        subprocess.run(command, check=True, capture_output=True)
        found.append(float(np.linalg.norm(np.fromfile(out, "<f4") - expected) / np.linalg.norm(expected)))
    return found


def main(folder: Path) -> int:
    print("| Fixture | File | tare | llama.cpp |\n|---|---|---:|---:|")
    passed = True
    for fixture in (ROOT / "fixtures" / name for name in MODELS):
        files = {"The converter's": fixture / "model.gguf"}
        for label, source in [("checkpoint", fixture), ("converter's", fixture / "model.gguf")]:
            if label != "checkpoint" or (fixture / "config.json").exists():
                written = files[f"tare's, from the {label}"] = folder / f"{fixture.name}-{len(files)}.gguf"
                subprocess.run([TARE, "quantize", source, written, "--type", "F32"], check=True, capture_output=True)
        for label, gguf in files.items():
            ours, theirs = distances(gguf, fixture, folder / "logits.f32")
            print(f"| {fixture.name} | {label} | {ours:.1e} | {theirs:.1e} |")
            has_blocks = gguf == ROOT / "fixtures" / "gpt-oss" / "model.gguf"
            passed &= max(ours, theirs) < (MOST_IN_BLOCKS if has_blocks else MOST)
    return int(not passed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
