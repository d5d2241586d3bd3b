#!/usr/bin/env python3
"""Set `tare choose`'s estimate of decode speed beside `tare bench`, and exit 1 if one is off by more than a quarter.

    benches/estimates.py CONFIG[:TYPE]...

The weights are random, in Q4_K_M unless a type is given. The two commands take turns, and each row is their medians.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

TARE = os.environ.get("TARE", str(Path(__file__).resolve().parent.parent / "target/release/tare"))
MOST_ERROR = 0.25


def first_row(*arguments: str) -> Any:
    # `choose` exits 1 for a model that does not fit, and still estimates it.
    return json.loads(subprocess.run([TARE, *arguments, "--json"], check=False, stdout=subprocess.PIPE).stdout)[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="CONFIG[:TYPE]")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    print("| Shape | Type | Estimated | Measured | Ratio |\n|---|---|---:|---:|---:|")
    ratios = []
    for model in args.models:
        config, _, quant = model.partition(":")
        typed = [config, "--quant", quant or "Q4_K_M"]
        estimates, rates = [], []
        for _ in range(args.turns):
            estimates.append(first_row("choose", *typed)["estimated_tokens_per_s"])
            rates.append(first_row("bench", *typed, "--random-weights", "-p", "0", "-n", "8")["decode_tokens_per_s"])
        estimate, rate = statistics.median(estimates), statistics.median(rates)
        ratios.append(estimate / rate)
        print(f"| {Path(config).stem} | {typed[2]} | {estimate:.1f} | {rate:.1f} | {ratios[-1]:.2f} |", flush=True)
    return int(any(abs(ratio - 1) > MOST_ERROR for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main())
