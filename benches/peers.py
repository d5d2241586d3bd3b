#!/usr/bin/env python3
"""Time tare beside llama.cpp and ik_llama.cpp, and draw the table of docs/performance.md.

    benches/peers.py time results.jsonl "Qwen3-0.6B" m.gguf [flags of compare.py]
    benches/peers.py show results.jsonl docs/performance.svg

`time` appends one row, from `compare.py` in the `peers` folder beside the checkout, with memory bandwidth measured
before and after it. `show` needs matplotlib.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMPARE = ROOT.parent / "shared" / "peers" / "compare.py"
BANDWIDTH = Path(os.environ.get("PEERS", Path.home() / ".cache" / "tare-peers")) / "bin" / "bandwidth"
TARE = os.environ.get("TARE", str(ROOT / "target" / "release" / "tare"))
COLUMNS = ("prefill", "decode", "first_s", "peak_mb")


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def time(results: Path, label: str, model: str, flags: list[str]) -> None:
    bandwidth = [json.loads(output(BANDWIDTH))["read_bytes_per_s"]]
    lines = output(COMPARE, model, "--tare", TARE, *flags).splitlines()[1:-1]
    bandwidth.append(json.loads(output(BANDWIDTH))["read_bytes_per_s"])
    cells = (line.rsplit(maxsplit=len(COLUMNS)) for line in lines)
    engines = {name: dict(zip(COLUMNS, map(float, figures), strict=True)) for name, *figures in cells}
    row = json.dumps({"label": label, "flags": flags, "bandwidth": bandwidth, "engines": engines})
    print(row)
    with results.open("a") as file:
        print(row, file=file)


def show(results: Path, plot: Path) -> None:
    from matplotlib import pyplot

    rows = [json.loads(line) for line in results.read_text().splitlines()]
    ratios: dict[str, list[float]] = {"prefill": [], "decode": []}
    print("| Work | Prefill | Ratio | Decode | Ratio | First token, s | Peak, MB | Memory, GB/s |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    for row in rows:
        ours, cells = row["engines"].pop("tare"), [row["label"]]
        for column, digits in zip(COLUMNS, (0, 1, 2, 0), strict=True):
            best = (max if column in ratios else min)(peer[column] for peer in row["engines"].values())
            cells.append(f"{ours[column]:.{digits}f} / {best:.{digits}f}")
            if column in ratios:
                ratios[column].append(ours[column] / best)
                cells.append(f"{ours[column] / best:.2f}")
        cells.append(", ".join(f"{rate / 1e9:.0f}" for rate in row["bandwidth"]))
        print(f"| {' | '.join(cells)} |")

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    for shift, (phase, values) in zip((-0.2, 0.2), ratios.items(), strict=True):
        bars = axes.barh([at + shift for at in range(len(rows))], values, 0.4, label=phase)
        axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [row["label"].replace("`", "") for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("tare's tokens a second over the best peer's")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(plot, metadata={"Date": None})


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["time", results, label, model, *flags]:
            time(Path(results), label, model, flags)
        case ["show", results, plot]:
            show(Path(results), Path(plot))
        case _:
            sys.exit(__doc__)
