#!/usr/bin/env python3
"""Time an MoE whose experts stay on disk, print the figures of docs/streaming.md, and exit 1 if a target is missed.

    benches/streaming.py limit m.gguf    with memory for 40% of the file, beside llama.cpp and a plain reader
    benches/streaming.py whole m.gguf    with memory for all experts, beside the mapped file
    benches/streaming.py large m.gguf    an answer within 6 GB

`limit` and `large` start from a cold file, in a memory cgroup under this process's own, which takes leave to make one.
`limit` needs the llama.cpp harness that `peers.py` uses.
"""

import argparse
import json
import mmap
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peers import LLAMA, RATES, TARE

SHARE = 0.4
LARGE_BYTES = 6 * 10**9
READ_BYTES = 2 << 20
READING_SECONDS = 2


@contextmanager
def cgroup(limit_bytes: int) -> Iterator[Path]:
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    is_old = "memory" in groups
    group = Path("/sys/fs/cgroup" + ("/memory" + groups["memory"] if is_old else groups[""])) / f"tare-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if is_old else "memory.max")).write_text(str(limit_bytes))
        yield group
    finally:
        group.rmdir()


def report(command: list[str], group: Path | None = None) -> dict[str, Any]:
    join = None if group is None else lambda: (group / "cgroup.procs").write_text(str(os.getpid()))
    printed = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, preexec_fn=join).stdout)
    return printed[0] if isinstance(printed, list) else printed


def cold(model: Path, command: list[str], limit_bytes: int) -> dict[str, Any]:
    with model.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with cgroup(limit_bytes) as group:
        return report(command, group)


def plain_rate(model: Path, threads: int) -> float:
    """Bytes a second of direct reads at random places."""
    file = os.open(model, os.O_RDONLY | os.O_DIRECT)
    places = model.stat().st_size // READ_BYTES
    started = time.monotonic()

    def read(_: int) -> int:
        # A disk fills a huge page faster than many small ones. The system aligns a mapping of this size to one.
        buffer = mmap.mmap(-1, READ_BYTES, flags=mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        done = 0
        while time.monotonic() - started < READING_SECONDS:
            done += os.preadv(file, [buffer], random.randrange(places) * READ_BYTES)
        return done

    with ThreadPoolExecutor(threads) as pool:
        rate = sum(pool.map(read, range(threads))) / (time.monotonic() - started)
    os.close(file)
    return rate


def compare(name: str, ours: list[float], theirs: list[float], target: float) -> bool:
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ratios)
    rates = f"{statistics.median(ours):.3g} / {statistics.median(theirs):.3g}"
    print(f"| {name} | {rates} | {ratio:.2f} ({min(ratios):.2f}–{max(ratios):.2f}) | {target} |", flush=True)
    return ratio >= target


def compare_rates(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], target: float) -> list[bool]:
    return [compare(key, [row[key] for row in ours], [row[key] for row in theirs], target) for key in RATES]


def limit(model: Path, work: list[str], turns: int) -> list[bool]:
    limit_bytes = int(SHARE * model.stat().st_size)
    ours, theirs, plain = [], [], []
    for _ in range(turns):
        ours.append(cold(model, [TARE, "bench", *work, "--stream-experts", "--device", "cpu", "--json"], limit_bytes))
        plain.append(max(plain_rate(model, threads) for threads in (1, 4, 16)) / 1e9)
        # Repacking would copy the weights out of the map.
        theirs.append(cold(model, [str(LLAMA), *work, "--repack", "0"], limit_bytes))
    print(
        {key: ours[-1][key] for key in ["planned_bytes", "peak_rss_bytes", "expert_hit_rate", "disk_bytes_per_token"]}
    )
    reading = [row["disk_bytes_per_s"] / 1e9 for row in ours]
    return [*compare_rates(ours, theirs, 2), compare("GB/s from disk", reading, plain, 0.8)]


def whole(work: list[str], turns: int) -> list[bool]:
    mapped = [TARE, "bench", *work, "--device", "cpu", "--json"]
    rows = [(report([*mapped, "--stream-experts"]), report(mapped)) for _ in range(turns)]
    return compare_rates([ours for ours, _ in rows], [theirs for _, theirs in rows], 0.95)


def large(model: Path) -> list[bool]:
    command = [TARE, "run", str(model), "Why is the sky blue?", "--raw", "-n", "32", "--device", "cpu", "--json"]
    ran = cold(model, [*command, "--memory", str(LARGE_BYTES)], LARGE_BYTES)
    print({key: value for key, value in ran.items() if isinstance(value, int | float)})
    return [len(ran["tokens"]) == 32, ran["peak_rss_bytes"] <= ran["planned_bytes"] <= LARGE_BYTES]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["limit", "whole", "large"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("-p", default="512")
    parser.add_argument("-n", default="32")
    parser.add_argument("-r", default="1")
    parser.add_argument("-t", default="2")
    args = parser.parse_args()
    work = [str(args.model), "-r", args.r, "-p", args.p, "-n", args.n, "-t", args.t]
    if args.part == "large":
        met = large(args.model)
    else:
        met = limit(args.model, work, args.turns) if args.part == "limit" else whole(work, args.turns)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
