"""What nvidia-smi says of the card, and of its clock and power while a stage runs."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

# In percent. Loading and compiling take most of a stage's time, and would hide the clock that the steps ran at.
BUSY = 90


def _query(gpu: str, fields: str) -> list[str]:
    return ["nvidia-smi", f"--id={gpu}", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:  # nvidia-smi writes [N/A] for what a card does not report.
        return None


def describe(gpu: str) -> dict[str, str | float | None]:
    """Every value is None where there is no nvidia-smi, or it does not answer."""
    fields = "driver_version,clocks.max.sm,power.limit"
    try:
        line = subprocess.run(_query(gpu, fields), capture_output=True, text=True, timeout=10, check=True).stdout
        driver, clock, power = line.strip().split(", ")
    except (OSError, ValueError, subprocess.SubprocessError):
        return {"driver": None, "max_clock_mhz": None, "power_limit_watts": None}
    return {"driver": driver, "max_clock_mhz": _number(clock), "power_limit_watts": _number(power)}


def under_load(samples: str) -> dict[str, float | None]:
    """The medians of those lines of `utilisation, clock, power` in which the card was busy."""
    rows = ([_number(text) for text in line.split(",")] for line in samples.splitlines())
    busy = [row for row in rows if len(row) == 3 and (row[0] or 0) >= BUSY]
    known = ([value for row in busy if (value := row[column]) is not None] for column in (1, 2))
    clock, power = (median(values) if values else None for values in known)
    return {"clock_mhz": clock, "watts": power}


@contextmanager
def sampling(gpu: str) -> Iterator[dict[str, float | None]]:
    """The dictionary is filled when the block ends."""
    load = under_load("")
    if not shutil.which("nvidia-smi"):
        yield load
        return
    with tempfile.TemporaryFile("w+") as samples:
        command = [*_query(gpu, "utilization.gpu,clocks.sm,power.draw"), "--loop-ms=100"]
        with subprocess.Popen(command, stdout=samples, stderr=subprocess.DEVNULL) as sampler:
            try:
                yield load
            finally:
                sampler.terminate()
        samples.seek(0)
        load.update(under_load(samples.read()))
