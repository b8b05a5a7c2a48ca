#!/usr/bin/env python3
"""Sets `fluxcore bench load` beside fio's direct sequential read of the same file, taking turns. It needs fio.

    scripts/compare_load.py FILE [--bin target/release/fluxcore] [--rounds 5]

It fails if the loader's direct read is under 90% of fio's best setting. Each figure is a median over the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# A block size and a queue depth.
FIO_SETTINGS = [("1M", 32), ("4M", 16), ("4M", 32)]
OURS = "fluxcore, io_uring, direct, cold"


def fio(file: Path, block: str, depth: int) -> float:
    name = str(file).replace(":", "\\:")
    command = ["fio", "--name=read", f"--filename={name}", "--readonly", "--rw=read", "--direct=1"]
    command += ["--ioengine=io_uring", f"--bs={block}", f"--iodepth={depth}", "--output-format=json"]
    return float(json.loads(subprocess.check_output(command))["jobs"][0]["read"]["bw_bytes"]) / 1e9


def fluxcore(binary: Path, file: Path) -> dict[str, float]:
    command = [str(binary), "bench", "load", str(file), "--device", "cpu", "--repeats", "1", "--json", "--quiet"]
    rows = json.loads(subprocess.check_output(command))["methods"]
    if used := rows[0]["fell_back_to"]:
        sys.exit(f"the direct read was refused, and fell back to {used}")
    return {f"fluxcore, {row['method']}, {'cold' if row['cold'] else 'warm'}": row["gb_per_second"] for row in rows}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--bin", type=Path, default=ROOT / "target/release/fluxcore")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    rates: dict[str, list[float]] = defaultdict(list)
    for _ in range(args.rounds):
        for block, depth in FIO_SETTINGS:
            rates[f"fio, {depth} x {block}"].append(fio(args.file, block, depth))
        for name, rate in fluxcore(args.bin, args.file).items():
            rates[name].append(rate)

    medians = {name: statistics.median(samples) for name, samples in rates.items()}
    for name, samples in rates.items():
        print(f"{name:<40}{medians[name]:6.2f} GB/s  ({min(samples):.2f} to {max(samples):.2f})")
    share = medians[OURS] / max(rate for name, rate in medians.items() if name.startswith("fio"))
    print(f"the direct read is {share:.0%} of fio's best")
    return 0 if share >= 0.9 else 1


if __name__ == "__main__":
    sys.exit(main())
