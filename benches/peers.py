#!/usr/bin/env python3
"""Time tare beside llama.cpp and ik_llama.cpp, and print a row of docs/performance.md.

    benches/peers.py m.gguf [--turns 10] [-p 256] [-n 32] [flags that `tare bench` and the peers share]

Two trials find the fastest peer for prefill and for decode. `versus` then takes turns between tare and that one.
Needs a release build of the workspace, and the harness in the `peers` folder beside the checkout.
"""

import argparse
import json
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("PEERS", Path.home() / ".cache" / "tare-peers")) / "bin"
LLAMA = BIN / "llama"
TARE = os.environ.get("TARE", str(ROOT / "target" / "release" / "tare"))
RATES = ("prefill_tokens_per_s", "decode_tokens_per_s")
TRIALS = 2


class Ratio(NamedTuple):
    """The median rates, and tare's over the peer's with its 95% interval."""

    theirs: float
    ours: float
    estimate: float
    low: float
    high: float

    def cells(self) -> str:
        return f"{self.ours:.3g} / {self.theirs:.3g} | {self.estimate:.2f} ({self.low:.2f}–{self.high:.2f})"


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def versus(peer: list[str], tare: list[str], turns: int) -> dict[str, Ratio]:
    table = output(Path(TARE).with_name("versus"), "--turns", str(turns), shlex.join(peer), shlex.join(tare))
    rows = (line.replace(" to ", " ").split() for line in table.splitlines()[1:])
    return {key: Ratio(*map(float, figures)) for key, *figures in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("-p", default="256")
    parser.add_argument("-n", default="32")
    parser.add_argument("-t", default="2")
    given, flags = parser.parse_known_args()
    work = [given.model, "-r", "1", "-p", given.p, "-n", given.n, "-t", given.t, *flags]
    tare = [TARE, "bench", *work, "--device", "cpu", "--json"]
    peers = {
        "llama.cpp": [str(LLAMA), *work],
        "ik": [str(BIN / "ik"), *work, "--repack", "0"],
        "ik repacked": [str(BIN / "ik"), *work, "--repack", "1"],
    }
    trials: list[tuple[str, dict[str, Any]]] = [
        (name, json.loads(output(*command))) for _ in range(TRIALS) for name, command in peers.items()
    ]
    best = {key: max((trial[key], name) for name, trial in trials)[1] for key in RATES}
    ratios = {name: versus(peers[name], tare, given.turns) for name in set(best.values())}
    ours = json.loads(output(*tare))[0]
    lowest_peak = min(trial["peak_rss_bytes"] for _, trial in trials)
    cells = [ratios[name][key].cells() for key, name in best.items()]
    cells.append(f"{ours['decode_bandwidth_share']:.0%}")
    cells.append(f"{ours['peak_rss_bytes'] / 1e6:.0f} / {lowest_peak / 1e6:.0f}")
    print(f"| {given.model} | {' | '.join(cells)} | {', '.join(best.values())} |")


if __name__ == "__main__":
    main()
