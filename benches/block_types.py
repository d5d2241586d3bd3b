#!/usr/bin/env python3
"""Each block type beside llama.cpp, on Qwen3-0.6B's shape with every matrix in that type: logits, then speed.

    benches/block_types.py [--kernel NAME] [TYPE...]

Both engines round activations to 8 bits, so each is held against tare's f32 reference: the spread of the difference,
over that of the logits. Exits 1 if llama.cpp is 5% away, if tare is 1.2 times as far, or if decode is under 0.9 of
llama.cpp's or has its whole interval under 1. Needs numpy and gguf, and the `llama` harness that benches/peers.py uses.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import synth
from gguf import GGMLQuantizationType as Type
from peers import LLAMA, RATES, TARE, output, versus
from shapes import SHAPES

TYPES = "F16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K IQ4_NL IQ4_XS MXFP4 IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S IQ1_M"
TURNS = 6
rng = np.random.default_rng(0)


def sifted(kind: Type, spread: float) -> np.ndarray:
    """Random blocks whose values are centred, and of about the given spread."""
    if kind == Type.F16:
        return rng.normal(0, spread, (1 << 16, 1)).astype("<f2").view(np.uint8)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, ((1 << 24) // values, size), np.uint8)
    with np.errstate(all="ignore"):
        decoded = gguf.dequantize(blocks, kind)
        sizes = decoded.std(axis=1)
        return blocks[(spread / 2 < sizes) & (sizes < 2 * spread) & (abs(decoded.mean(axis=1)) < sizes / 4)]


def write_model(path: Path, kind: Type) -> None:
    config = SHAPES["Qwen3-0.6B"]
    model = synth.Model(config, synth.MIXES["Q8_0"])
    writer, pools = gguf.GGUFWriter(path, "qwen3"), {}
    synth.add_model(writer, model)
    synth.add_tokenizer(writer, config["vocab_size"])
    for name, shape, _, spread in model.tensors():
        if len(shape) == 1:
            writer.add_tensor(name, np.ones(shape, np.float32))
            continue
        if spread not in pools:
            pools[spread] = sifted(kind, spread)
        picks = rng.integers(len(pools[spread]), size=(shape[0], shape[1] // gguf.GGML_QUANT_SIZES[kind][0]))
        writer.add_tensor(name, pools[spread][picks].reshape(shape[0], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def distances(model: Path, kernel: str) -> tuple[float, float]:
    """Of tare's logits, then llama.cpp's, from the reference."""
    tokens, out = model.with_name("tokens.txt"), model.with_name("logits.f32")
    tokens.write_text(" ".join(map(str, rng.integers(150_000, size=16))))

    def logits(*command: str | Path) -> np.ndarray:
        output(*command, out, "--tokens", tokens)
        return np.fromfile(out, "<f4")

    exact = logits(TARE, "logits", model, "--json", "--kernel", "reference", "--kv", "f32", "--out")
    ours, theirs = (
        logits(TARE, "logits", model, "--json", "--kernel", kernel, "--out"),
        logits(LLAMA, model, "--logits"),
    )
    return (ours - exact).std() / exact.std(), (theirs - exact).std() / exact.std()


def measure(name: str, kernel: str, model: Path) -> bool:
    write_model(model, Type[name])
    ours, theirs = distances(model, kernel)
    work = [str(model), "-p", "64", "-n", "16", "-r", "1", "-t", "2"]
    ratios = versus([str(LLAMA), *work], [TARE, "bench", *work, "--kernel", kernel, "--json"], TURNS)
    prefill, decode = (ratios[key] for key in RATES)
    print(f"| {name} | {ours:.1%} / {theirs:.1%} | {prefill.cells()} | {decode.cells()} |", flush=True)
    return theirs < 0.05 and ours < 1.2 * theirs and decode.estimate >= 0.9 and decode.high >= 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("types", nargs="*", default=TYPES.split())
    args = parser.parse_args()
    print("| Type | Logits from f32 | Prefill | Ratio | Decode | Ratio |\n|---|---:|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        met = [measure(name, args.kernel, Path(scratch, "m.gguf")) for name in args.types]
    sys.exit(not all(met))
