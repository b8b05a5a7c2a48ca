"""Runs stages, in order, against one deadline."""

import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from . import telemetry


class Status(str, Enum):  # noqa: UP042 (GPU hosts often have Python 3.10)
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    OUT_OF_TIME = "out of time"


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class OutOfTime(Exception):
    pass


@dataclass
class Result:
    name: str
    status: Status = Status.PASSED
    reason: str = ""
    seconds: float = 0
    clock_mhz: float | None = None
    watts: float | None = None
    # What the stage found. A stage that is cut short keeps what it had by then.
    data: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    name: str
    work: Callable[["Shell", dict[str, Any]], None]
    # Several times what it should take. It only keeps a stage that hangs from spending the time of all the others.
    patience: float = 90


@dataclass
class Shell:
    """Runs one stage's commands. What they print goes to the report, even if they are stopped."""

    variables: Mapping[str, str]
    say: Callable[[str], None]
    stop_at: float
    # What the last command printed.
    output: bytes = b""

    def run(self, *command: str | Path, stdin: bytes = b"", echo: bool = True) -> bytes:
        self.say("$ " + shlex.join(map(str, command)))
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
            given.write(stdin)
            given.seek(0)
            # In a group of its own, so that its children stop with it and leave the card to the next stage.
            process = subprocess.Popen(
                command, stdin=given, stdout=out, stderr=log, env=self.variables, start_new_session=True
            )
            try:
                code = process.wait(max(0, self.stop_at - time.monotonic()))
            except subprocess.TimeoutExpired:
                raise OutOfTime from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):  # A hung driver can keep even a killed process.
                    process.wait(2)
                out.seek(0)
                log.seek(0)
                self.output, complaints = out.read(), log.read()
                if text := (complaints + (self.output if echo else b"")).decode(errors="replace").rstrip():
                    self.say(text)
        if code != 0:
            last_words = complaints.decode(errors="replace").strip().rpartition("\n")[2]
            raise Failed(f"{Path(command[0]).name} ended with status {code}: {last_words}")
        return self.output


@dataclass(frozen=True)
class Runner:
    variables: Mapping[str, str]
    say: Callable[[str], None]
    # As nvidia-smi names it.
    gpu: str
    deadline: float
    # How many times as slow as a card the device is expected to be.
    slowness: float = 1

    def run(self, stage: Stage) -> Result:
        result, started = Result(stage.name), time.monotonic()
        if started >= self.deadline:
            return Result(stage.name, Status.OUT_OF_TIME, "the deadline came before it")
        self.say(f"\n== {stage.name}")
        stop_at = min(self.deadline, started + self.slowness * stage.patience)
        with telemetry.sampling(self.gpu) as load:
            try:
                stage.work(Shell(self.variables, self.say, stop_at), result.data)
            except Skipped as reason:
                result.status, result.reason = Status.SKIPPED, str(reason)
            except OutOfTime:
                result.status, result.reason = Status.OUT_OF_TIME, "the deadline stopped it"
                if stop_at < self.deadline:
                    result.status, result.reason = Status.FAILED, f"it was stopped after {stop_at - started:.0f} s"
            except (Failed, OSError, ValueError, LookupError) as reason:
                result.status, result.reason = Status.FAILED, str(reason)
        result.seconds, result.clock_mhz, result.watts = time.monotonic() - started, load["clock_mhz"], load["watts"]
        self.say(f"{result.status.value} in {result.seconds:.1f} s{result.reason and ': '}{result.reason}")
        return result
