#!/usr/bin/env python3
"""The mean KL divergence from its source of `tare quantize`'s file, beside that of `llama-quantize`'s.

    benches/quantize_quality.py TEXT CHECKPOINT LLAMA_QUANTIZE

llama.cpp runs every file, so this also shows that it loads ours. Exits 1 if ours diverges 1.1 times as much.

K blocks need rows of a multiple of 256, which few of a small Llama's matrices have. So the model is also measured
padded with zeros to such widths, which computes the same function.
Needs numpy, torch and safetensors, and the `llama` harness that benches/peers.py uses.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from kernel_quality import log_probabilities
from peers import LLAMA, TARE, output

MIXES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"]
PASSAGES, TOKENS = 4, 512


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


def compare(text: str, checkpoint: Path, quantizer: str, folder: Path) -> list[tuple[float, float]]:
    source, model, tokens, out = (folder / name for name in ("source.gguf", "m.gguf", "tokens.txt", "logits.f32"))
    ids = json.loads(output(TARE, "tokenize", checkpoint, "--json", "--", text))["tokens"]

    def passage(file: Path, at: int) -> np.ndarray:
        tokens.write_text(" ".join(map(str, ids[at * TOKENS :][:TOKENS])))
        output(LLAMA, file, "--tokens", tokens, "--logits", out)
        return log_probabilities(out)

    def divergence(*command: str | Path) -> float:
        subprocess.run(command, check=True, capture_output=True)
        terms = (np.exp(exact) * (exact - passage(model, at)) for at, exact in enumerate(reference))
        return float(np.mean([term.sum(axis=1).mean() for term in terms]))

    output(TARE, "quantize", checkpoint, source, "--type", "F32")
    reference = [passage(source, at) for at in range(PASSAGES)]
    return [
        (divergence(TARE, "quantize", checkpoint, model, "--type", mix), divergence(quantizer, source, model, mix))
        for mix in MIXES
    ]


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    opening, plain = Path(sys.argv[1]).read_text(encoding="utf-8-sig")[: 10 * PASSAGES * TOKENS], Path(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        both = [
            compare(opening, each, sys.argv[3], Path(scratch)) for each in (plain, pad(plain, Path(scratch, "wide")))
        ]
    for mix, *pairs in zip(MIXES, *both, strict=True):
        print(f"| {mix} | {' | '.join(f'{ours:.3g} / {theirs:.3g} | {ours / theirs:.2f}' for ours, theirs in pairs)} |")
    sys.exit(any(ours > 1.1 * theirs for pairs in both for ours, theirs in pairs))
