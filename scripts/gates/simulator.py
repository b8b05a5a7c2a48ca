"""Runs fluxcore on the simulated GPU, on the very cubins whose SASS is judged.

They reach the binary through a private kernel cache, so a kernel folder can be tried without a rebuild, as long as its
kernels keep their names, arguments and launch shapes.
"""

import hashlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import prod
from pathlib import Path

from . import tools
from .modules import Module
from .nvrtc import Nvrtc
from .tools import ROOT, Unmeasurable


@dataclass(frozen=True)
class Launch:
    """A line of `SIMGPU_REPORT`."""

    kernel: str
    grid: list[int]
    block: list[int]
    shared_bytes: int
    main_loop_bank_conflicts: int
    worst_conflict: int
    global_fresh_bytes: int
    global_fresh_sectors: int

    @property
    def threads(self) -> int:
        return prod(self.block)

    @property
    def warps(self) -> int:
        return prod(self.grid) * self.threads // 32


@dataclass(frozen=True)
class Outcome:
    launches: list[Launch]
    calls: Counter[str]  # of the driver


@dataclass(frozen=True)
class Simulator:
    binary: Path
    driver: Path | None  # a folder with the simulator's libcuda.so.1, or None to have it built
    nvrtc: Nvrtc
    cache: Path

    def verify(self, target: str, modules: Sequence[Module]) -> list[Launch]:
        """Launches every kernel, and fails if one is wrong."""
        return self._outcome(target, modules, "verify", "--rounds", "1", "--effort", "quick").launches

    def render(self, target: str, modules: Sequence[Module], steps: int) -> Outcome:
        """Launches fewer, but on rows that are laid out as a real model's are."""
        request = ("demo", "a red circle", "--steps", str(steps), "--seed", "1", "-o", "-")
        unchecked = ("--self-check", "0", "--native-kernels", "1")
        return self._outcome(target, modules, "run", *request, "--device", "cuda", *unchecked)

    def _outcome(self, target: str, modules: Sequence[Module], *command: str) -> Outcome:
        # The binary looks for a hash of its own sources. Where those differ from the folder's, it compiles them on the
        # first attempt, which shows the names that it wants. An empty file remembers each.
        names = self.cache / "names"
        names.mkdir(exist_ok=True)
        for _ in range(2):
            with tempfile.TemporaryDirectory() as folder:
                kernels = Path(folder, "kernels", self.nvrtc.release)
                _plant(modules, target, names, Path(folder), kernels)
                outcome = self._run(target, Path(folder), command)
                compiled = [file.name for file in kernels.iterdir() if not file.is_symlink()]
            if not compiled:
                return outcome
            for name in compiled:
                (names / name).touch()
        raise Unmeasurable(f"{self.binary} insists on its own {', '.join(compiled)}; rebuild it from these kernels")

    def _run(self, target: str, folder: Path, command: Sequence[str]) -> Outcome:
        report, calls = folder / "report", folder / "calls"
        variables = tools.without_settings()
        variables |= {"SIMGPU_ARCH": target, "SIMGPU_REPORT": str(report), "SIMGPU_CALLS": str(calls)}
        if self.driver:
            search = [str(self.driver.resolve()), os.environ.get("LD_LIBRARY_PATH")]
            variables["LD_LIBRARY_PATH"] = ":".join(filter(None, search))
        wrapper = [] if self.driver else [ROOT / "scripts/with-sim"]
        compiler = ("--jit", "--offline", "--nvrtc", self.nvrtc.path, "--cache-dir", folder)
        tools.run(*wrapper, self.binary, *command, *compiler, variables=variables)
        if not report.exists():
            raise Unmeasurable("fluxcore left no counters, so the driver that it found is not the simulator")
        lines = map(json.loads, report.read_text().splitlines())
        launches = [Launch(*(line[field.name] for field in fields(Launch))) for line in lines]
        return Outcome(launches, Counter(calls.read_text().split()))


def _plant(modules: Sequence[Module], target: str, names: Path, folder: Path, kernels: Path) -> None:
    """The layout is that of src/tensor/cuda/cubins.rs. Entries are links, so any that it replaces shows."""
    kernels.mkdir(parents=True)
    for module in modules:
        entry = folder / module.name
        entry.write_bytes(module.cubin + hashlib.sha256(module.cubin).digest())
        stem = f"{module.name}-{target}"
        for name in {f"{stem}-{module.key}.cubin", *(file.name for file in names.glob(f"{stem}-*"))}:
            (kernels / name).symlink_to(entry)
