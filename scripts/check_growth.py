#!/usr/bin/env python3
"""Checks that ten times the steps, images or jobs take at most ten times as long, and no more memory.

Usage: scripts/check_growth.py BINARY [FLAGS...]. It renders the demo; the flags may choose a device.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

REPEATS = 3
# For the noise in a process's peak memory, and in its time.
MEMORY_MARGIN = 1.05
TIME_MARGIN = 1.05

Command = Callable[[int, Path], list[str]]


def steps(count: int, folder: Path) -> list[str]:
    return ["run", "demo", "a red ring", "--steps", str(count), "-o", str(folder)]


def images(count: int, folder: Path) -> list[str]:
    return ["run", "demo", "a red ring", "--batch", str(count), "-o", str(folder)]


def jobs(count: int, folder: Path) -> list[str]:
    """Each has a prompt of its own, so that the prompt cache fills."""
    words = ["red", "green", "blue", "ring", "cross", "circle", "square", "small", "large", "a"]
    file = folder / "jobs.txt"
    file.write_text("".join(" ".join(words[int(digit)] for digit in str(job)) + "\n" for job in range(count)))
    return ["batch", str(file), "--model", "demo", "--out-dir", str(folder / "out")]


def cost(binary: str, command: Command, count: int, flags: list[str]) -> tuple[float, float]:
    """CPU seconds, and the peak of resident memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [binary, *command(count, Path(folder)), "--quiet", *flags]
        child = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"failed: {' '.join(arguments)}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    binary, flags, holds = sys.argv[1], sys.argv[2:], True
    for command, usual in [(steps, 10), (images, 10), (jobs, 100)]:
        runs = [[cost(binary, command, count, flags) for _ in range(REPEATS)] for count in (usual, 10 * usual)]
        (time, more_time), (memory, more_memory) = ([min(run[i] for run in own) for own in runs] for i in (0, 1))
        is_met = more_time <= 10 * TIME_MARGIN * time and more_memory <= MEMORY_MARGIN * memory
        holds &= is_met
        print(
            f"{'ok' if is_met else 'MISSED':7}{usual} to {10 * usual} {command.__name__}: "
            f"{time:.2f} to {more_time:.2f} s, {memory:.1f} to {more_memory:.1f} MB"
        )
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
