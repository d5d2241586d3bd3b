#!/usr/bin/env python3
"""Time tare beside llama.cpp and ik_llama.cpp, and print the table in docs/performance.md.

    benches/peers.py [MODEL...] [--turns 10] [-p 128] [-n 32] [--plot F.svg] [flags that `tare bench` and the peers share]

A model is a GGUF, or a row of the table, whose file is then written with random weights. The default is every row, the
largest of which needs 12 GB of memory and of disk. It installs the peers, and builds tare unless TARE names a binary.
Needs Linux, and a C++ compiler.

Two trials find the fastest peer for prefill and for decode. `versus` then takes turns between tare and that one.
"""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(os.environ.get("PEERS", Path.home() / ".cache" / "tare-peers")) / "bin"
LLAMA = BIN / "llama"
PYTHON = BIN.with_name("venv") / "bin" / "python"
TARE = os.environ.get("TARE", str(Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "release", "tare")))
RATES = ("prefill_tokens_per_s", "decode_tokens_per_s")
TRIALS = 2
# Each with the flags that cut it down for synth.py.
ROWS = {
    "Qwen3-0.6B": [],
    "Qwen3-4B": ["--layers", "12"],
    "Qwen3-30B-A3B": ["--layers", "12"],
    "Qwen3.5-0.8B": [],
    "Qwen3.6-35B-A3B": ["--layers", "8"],
    "Qwen3.8-Flash-Next": ["--layers", "5", "--ngram-rows", "1000000"],
    "gpt-oss-20b": ["--layers", "4"],
}


class Ratio(NamedTuple):
    """The median rates, and tare's over the peer's with its 95% interval."""

    theirs: float
    ours: float
    estimate: float
    low: float
    high: float

    def cells(self) -> str:
        rates = " / ".join(f"{rate:.{0 if rate >= 100 else 1}f}" for rate in (self.ours, self.theirs))
        return f"{rates} | {self.estimate:.2f} ({self.low:.2f}–{self.high:.2f})"


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def versus(peer: list[str], tare: list[str], turns: int) -> dict[str, Ratio]:
    table = output(Path(TARE).with_name("versus"), "--turns", str(turns), shlex.join(peer), shlex.join(tare))
    rows = (line.replace(" to ", " ").split() for line in table.splitlines()[1:])
    return {key: Ratio(*map(float, figures)) for key, *figures in rows}


def row(work: list[str], turns: int) -> tuple[list[str], list[Ratio]]:
    """The table's cells, and the ratios of prefill and of decode."""
    tare = [TARE, "bench", *work, "--device", "cpu", "--json"]
    peers = {
        name + (" repacked" if repack else ""): [str(BIN / program), *work, "--repack", str(repack)]
        for name, program in [("llama.cpp", "llama"), ("ik", "ik")]
        for repack in (0, 1)
    }
    trials: list[tuple[str, dict[str, Any]]] = []
    for name, command in list(peers.items()) * TRIALS:
        try:
            trials.append((name, json.loads(output(*command))))
        except subprocess.CalledProcessError as failure:
            print(f"{name} is left out, since it ended with status {failure.returncode}", file=sys.stderr)
    if not trials:
        sys.exit(f"no peer runs {work[0]}")
    best = {key: max((trial[key], name) for name, trial in trials)[1] for key in RATES}
    ratios = {name: versus(peers[name], tare, turns) for name in set(best.values())}
    ours = json.loads(output(*tare))[0]
    lowest_peak = min(trial["peak_rss_bytes"] for _, trial in trials)
    leads = [ratios[name][key] for key, name in best.items()]
    cells = [lead.cells() for lead in leads]
    cells.append(f"{ours['decode_bandwidth_share']:.0%}")
    cells.append(f"{ours['peak_rss_bytes'] / 1e6:.0f} / {lowest_peak / 1e6:.0f}")
    return [*cells, ", ".join(best.values())], leads


def plot(path: str, leads: dict[str, list[Ratio]], work: str) -> None:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    figures = {
        "caption": f"{work}; {processor[0] if processor else platform.machine()}",
        "rows": {name: [lead._asdict() for lead in both] for name, both in leads.items()},
    }
    subprocess.run([PYTHON, ROOT / "benches" / "plot_peers.py", path], input=json.dumps(figures), text=True, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=ROWS)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("-p", default="128")
    parser.add_argument("-n", default="32")
    parser.add_argument("-t", default="2")
    parser.add_argument("--plot")
    given, flags = parser.parse_known_args()
    for model in given.models:
        if model not in ROWS and not Path(model).is_file():
            parser.error(f"{model} is not a file, nor one of {', '.join(ROWS)}")
    subprocess.run([ROOT / "benches" / "harness" / "install"], check=True, stdout=sys.stderr)
    if "TARE" not in os.environ:
        programs = ["-p", "tare", "-p", "tare-benches", "--bin", "tare", "--bin", "versus"]
        subprocess.run(["cargo", "build", "--release", "--locked", *programs], check=True, cwd=ROOT)

    print("| | Prefill | Ratio | Decode | Ratio | Of memory's rate | Peak, MB | Best peers |")
    print("|---|---:|---:|---:|---:|---:|---:|---|", flush=True)
    leads = {}
    for model in given.models:
        # Beside the peers, since the system's temporary folder may be in memory.
        with tempfile.TemporaryDirectory(dir=BIN.parent) as folder:
            file = str(Path(folder, "m.gguf")) if model in ROWS else model
            if model in ROWS:
                output(PYTHON, ROOT / "benches" / "synth.py", model, file, *ROWS[model])
            cells, both = row([file, "-r", "1", "-p", given.p, "-n", given.n, "-t", given.t, *flags], given.turns)
        name = f"{model}, {ROWS[model][1]} layers" if ROWS.get(model) else model
        print(f"| {' | '.join([name, *cells])} |", flush=True)
        leads[name] = both
    if given.plot:
        work = f"{given.p} prompt tokens, {given.n} steps, {given.t} threads, {given.turns} turns"
        is_random = all(model in ROWS for model in given.models)
        plot(given.plot, leads, f"Random weights, {work}" if is_random else work)


if __name__ == "__main__":
    main()
