#!/usr/bin/env python3
"""Check that two builds of tare give the same bits of logits, for every fixture, kernel and cache type.

    benches/same_bits.py OLD/tare NEW/tare

A case that the old build refuses is left out. It exits 1 if any other differs.
"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
KERNELS = [
    "reference",
    "portable",
    "scalar",
    "avx2",
    "avx2-vnni",
    "avx512",
    "avx512-vnni",
    "avx512-bf16",
    "amx",
    "neon",
    "neon-dot",
    "neon-i8mm",
]
CACHES = ["f32", "f16", "bf16", "q8_0", "q5_0", "q4_0", "t8", "t4", "t3", "t2"]
# Decode alone, and prefill in uneven chunks. The tokens are enough for a tiered cache to retire two blocks.
CHUNKS = ["1", "50"]
TOKENS = " ".join(str(at * at % 317) for at in range(220))


def logits(tare: str, arguments: list[str], folder: Path) -> bytes | None:
    out = folder / "logits.f32"
    command = [tare, "logits", *arguments, "--tokens", str(folder / "ids"), "--out", str(out), "--device", "cpu"]
    return out.read_bytes() if subprocess.run(command, capture_output=True, check=False).returncode == 0 else None


def main(old: str, new: str) -> int:
    models = [config.parent for config in FIXTURES.glob("*/config.json")] + list(FIXTURES.glob("*/model.gguf"))
    same = different = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "ids").write_text(TOKENS)
        for model, kernel, cache, chunk in itertools.product(sorted(models), KERNELS, CACHES, CHUNKS):
            arguments = [str(model), "--kernel", kernel, "--kv", cache, "--chunk", chunk]
            expected = logits(old, arguments, folder)
            if expected is None:
                continue
            if logits(new, arguments, folder) == expected:
                same += 1
            else:
                different += 1
                print("differs:", *arguments)
    print(f"{same} cases have the same bits, and {different} differ")
    return int(different > 0 or same == 0)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
