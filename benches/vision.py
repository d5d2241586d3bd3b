#!/usr/bin/env python3
"""Time the image tower of Qwen3.5-27B on one picture, by turns with llama.cpp's, and print that table of docs/images.md.

    benches/vision.py LLAMA_BIN [--types BF16 F16 Q8_0] [--size 1024x768] [--turns 6]

LLAMA_BIN is the folder that harness/install fills, whose llama.cpp is built for this processor.
The tower has random weights. The decoder is a fixture's, so the tower's last
matrix is narrower than the 27B's, which saves both programs 1% of the work. Each program reports its own time in the tower,
without loading or decoding. Needs gguf, numpy and pillow, and a built tare.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from peers import ROOT, TARE
from PIL import Image

DECODER = ROOT / "fixtures" / "vision" / "qwen3.5"
DECODER_WIDTH = 32
LAYERS, WIDTH, HEADS, INNER, PATCH, TABLE_SIDE = 27, 1152, 16, 4304, 16, 48
rng = np.random.default_rng(0)


def layers() -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and the shape of each weight that has a bias."""
    yield "v.patch_embd", (WIDTH, 3, PATCH, PATCH)
    for layer in range(LAYERS):
        shapes = {
            "ln1": (WIDTH,),
            "attn_qkv": (3 * WIDTH, WIDTH),
            "attn_out": (WIDTH, WIDTH),
            "ln2": (WIDTH,),
            "ffn_up": (INNER, WIDTH),
            "ffn_down": (WIDTH, INNER),
        }
        yield from ((f"v.blk.{layer}.{name}", shape) for name, shape in shapes.items())
    yield from [("v.post_ln", (WIDTH,)), ("mm.0", (4 * WIDTH, 4 * WIDTH)), ("mm.2", (DECODER_WIDTH, 4 * WIDTH))]


def noise(shape: tuple[int, ...]) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * np.float32(np.prod(shape[1:]) ** -0.5)


def write_mmproj(path: Path, kind: Type) -> None:
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", "qwen3vl_merger")
    for flag in ["has_vision_encoder", "use_gelu"]:
        writer.add_bool(f"clip.{flag}", True)
    counts = {
        "projection_dim": DECODER_WIDTH,
        "image_size": TABLE_SIDE * PATCH,
        "patch_size": PATCH,
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "block_count": LAYERS,
        "attention.head_count": HEADS,
        "spatial_merge_size": 2,
    }
    for key, count in counts.items():
        writer.add_uint32(f"clip.vision.{key}", count)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ["image_mean", "image_std"]:
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    writer.add_tensor("v.patch_embd.weight.1", noise((WIDTH, 3, PATCH, PATCH)))
    writer.add_tensor("v.position_embd.weight", noise((TABLE_SIDE**2, WIDTH)))
    for name, shape in layers():
        writer.add_tensor(f"{name}.bias", 0.1 * noise(shape[:1]))
        if len(shape) == 2:
            # As the converter does with rows that are not whole blocks.
            own = kind if shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0 else Type.F16
            writer.add_tensor(f"{name}.weight", gguf.quantize(noise(shape), own), raw_dtype=own)
        else:
            writer.add_tensor(f"{name}.weight", noise(shape) if len(shape) > 1 else np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace", check=True)


def tare_seconds(shown: list[object]) -> float:
    return float(json.loads(run(TARE, "run", *shown, "--device", "cpu", "--json", "Hi").stdout)["tower_s"])


def llama_seconds(folder: Path, shown: list[object]) -> float:
    ran = run(folder / "llama-mtmd-cli", "-m", *shown, "--jinja", "--no-warmup", "-p", "Hi")
    return sum(int(ms) for ms in re.findall(r"encod.* in (\d+) ms", ran.stdout + ran.stderr)) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bin", type=Path)
    parser.add_argument("--types", nargs="+", default=["BF16", "F16", "Q8_0"])
    parser.add_argument("--size", default="1024x768")
    parser.add_argument("--turns", type=int, default=6)
    arguments = parser.parse_args()
    width, height = map(int, arguments.size.split("x"))
    print("| mmproj | tare | llama.cpp | Times as fast (least to most) |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        picture, mmproj, decoder = (Path(folder) / name for name in ["picture.png", "mmproj.gguf", "decoder.gguf"])
        run(TARE, "quantize", DECODER, decoder, "--type", "F32")
        Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).save(picture)
        shown = [decoder, "--mmproj", mmproj, "--image", picture, "-c", 4096, "-n", 1, "-t", os.cpu_count()]
        for kind in arguments.types:
            write_mmproj(mmproj, Type[kind])
            turns = [(tare_seconds(shown), llama_seconds(arguments.llama_bin, shown)) for _ in range(arguments.turns)]
            ours, theirs = (median(side) for side in zip(*turns, strict=True))
            ratios = sorted(other / own for own, other in turns)
            spread = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"| {kind} | {ours:.1f} s | {theirs:.1f} s | {spread} |", flush=True)


if __name__ == "__main__":
    main()
