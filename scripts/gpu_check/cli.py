"""Checks and times a prebuilt fluxcore on a GPU. It needs no network, compiler or model files.

It writes OUT_DIR/report.txt and OUT_DIR/summary.json as each stage ends, and ends with a table of fluxcore's times
beside PyTorch's, if this Python has PyTorch. FLUXCORE_BIN names the binary, and FLUXCORE_DEVICE the card.
On the simulated GPU it is a rehearsal, on tiny models.

Exits with 1 if a stage fails or nothing was timed, and with 2 if it cannot start.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from . import summary, telemetry
from .runner import Result, Runner, Status
from .stages import HERE, Check

DEADLINE_SECONDS = 540
# For stopping a stage and writing the summary.
RESERVE_SECONDS = 4
SIMULATOR_SLOWNESS = 10


def main() -> int:
    started, arguments = time.monotonic(), _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as cache:
            return _check(arguments, Path(cache), started)
    except (OSError, subprocess.SubprocessError) as error:
        print(f"error: {getattr(error, 'stderr', None) or error}", file=sys.stderr)
        return 2


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--deadline", type=float, default=DEADLINE_SECONDS, metavar="SECONDS", help="for everything (%(default)s)")
    add("out", type=Path, metavar="OUT_DIR")
    add("model", nargs=argparse.REMAINDER, metavar="MODEL RUN_FLAGS", help="an installed model to render too")
    arguments = parser.parse_args()
    in_tarball = HERE.parts[-2:] == ("share", "fluxcore")
    built = HERE.parents[1] / "bin/fluxcore" if in_tarball else HERE.parent / "target/release/fluxcore"
    arguments.binary = Path(os.environ.get("FLUXCORE_BIN") or built).absolute()
    if not os.access(arguments.binary, os.X_OK):
        parser.error(f"there is no binary at {arguments.binary}. Run scripts/card-kit, or set FLUXCORE_BIN")
    return arguments


def _variables(cache: Path) -> dict[str, str]:
    """The defaults are what is measured, so only the settings that say where things are pass through."""
    places = ("_MODELS_DIR", "MOLD_HOME", "_NVRTC", "_EFFORT")
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("FLUXCORE_", "MOLD_")) or name.endswith(places)
    }
    # PyTorch, fluxcore and nvidia-smi must all mean the same card, so it becomes the only one.
    ordinal = os.environ.get("FLUXCORE_DEVICE", "").partition(":")[2]
    listed = dict(enumerate(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    gpu = listed.get(int(ordinal or 0), ordinal or "0")
    variables |= {"CUDA_VISIBLE_DEVICES": gpu, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "FLUXCORE_DEVICE": "cuda"}
    variables |= {"FLUXCORE_OFFLINE": "1", "FLUXCORE_CACHE_DIR": str(cache)}
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))}


def _check(arguments: argparse.Namespace, cache: Path, started: float) -> int:
    variables = _variables(cache)
    gpu = variables["CUDA_VISIBLE_DEVICES"]

    def ask(*words: str) -> str:
        command = [arguments.binary, *words]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120, check=True).stdout

    plan = json.loads(ask("plan", "demo", "--native-kernels", "0", "--json"))
    is_rehearsal = plan["device"].startswith("Simulated")
    host: dict[str, Any] = {"version": ask("-V").split()[-1], "card": plan["device"], "rehearsal": is_rehearsal}
    host |= telemetry.describe(gpu)
    slowness = SIMULATOR_SLOWNESS if is_rehearsal else 1
    deadline = started + slowness * arguments.deadline - RESERVE_SECONDS
    check = Check(arguments.binary, cache, arguments.out, is_rehearsal, plan["budget_bytes"], arguments.model)
    results: list[Result] = []

    with (arguments.out / "report.txt").open("w") as report:

        def say(text: str) -> None:
            for file in (report, sys.stdout):
                print(text, file=file, flush=True)

        def store() -> None:
            partial = arguments.out / "summary.json.partial"
            partial.write_text(json.dumps(summary.as_json(host, results), indent=1) + "\n")
            partial.replace(arguments.out / "summary.json")

        say(ask("--version").strip())
        runner, code = Runner(variables, say, gpu, deadline, slowness), 0
        try:
            store()
            for stage in check.stages():
                results.append(runner.run(stage))
                store()
        except KeyboardInterrupt:
            code = 130
        say("\n" + summary.as_text(host, results))

    has_failed = any(result.status is Status.FAILED for result in results)
    return code or int(has_failed or not any(row.ours_ms for row in summary.rows(results)))
