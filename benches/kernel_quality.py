#!/usr/bin/env python3
"""What speed costs: the mean KL divergence of tare's kernels, and of llama.cpp, from the f32 reference on one file.

    benches/kernel_quality.py TEXT MODEL.gguf...

Needs numpy, and the `llama` harness that benches/peers.py uses.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from peers import LLAMA, TARE, output

TOKENS = 512
# One passage's figure moves by a twentieth with any change in rounding.
PASSAGES = 5


def log_probabilities(path: Path) -> np.ndarray:
    logits = np.fromfile(path, "<f4").reshape(TOKENS, -1).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def compare(text: str, model: str, folder: Path) -> dict[str, float]:
    tokens, out = folder / "tokens.txt", folder / "logits.f32"
    ids = json.loads(output(TARE, "tokenize", model, "--json", "--", text))["tokens"]
    tokens.write_text(" ".join(map(str, ids[:TOKENS])))

    def run(*command: str | Path) -> np.ndarray:
        subprocess.run(command, check=True)
        return log_probabilities(out)

    ours: list[str | Path] = [TARE, "logits", model, "--tokens", tokens, "--out", out]
    reference = run(*ours, "--kernel", "reference", "--kv", "f32")
    theirs: list[str | Path] = [LLAMA, model, "--tokens", tokens, "--logits", out]
    return {
        name: float((np.exp(reference) * (reference - run(*command))).sum(axis=1).mean())
        for name, command in (("tare", ours), ("llama.cpp", theirs))
    }


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    whole = Path(sys.argv[1]).read_text(encoding="utf-8-sig")
    passages = [whole[index * len(whole) // PASSAGES :][: 20 * TOKENS] for index in range(PASSAGES)]
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as scratch:
            rows = [compare(passage, name, Path(scratch)) for passage in passages]
        print(name, {engine: float(np.mean([row[engine] for row in rows])) for engine in rows[0]})
