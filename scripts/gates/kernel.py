"""All that is known of one kernel on one target, and the class of limits that it falls under."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from . import sass
from .flow import Flow
from .mainloop import MainLoop
from .modules import Module
from .simulator import Launch
from .targets import TARGETS
from .tools import Unmeasurable


class KernelKind(Enum):
    GEMM = "GEMM"
    FUSED_DEQUANT = "fused dequantisation"
    INT4_GEMM = "INT4 GEMM"
    ATTENTION = "attention"
    INT8_ATTENTION = "8-bit attention"

    @property
    def is_attention(self) -> bool:
        return self in (KernelKind.ATTENTION, KernelKind.INT8_ATTENTION)


# The first of these that starts a kernel's name gives its kind.
KINDS = {
    "attention_int8": KernelKind.INT8_ATTENTION,
    "attention": KernelKind.ATTENTION,
    "linear_int4_": KernelKind.INT4_GEMM,
}


@dataclass
class Kernel:
    name: str
    module: str
    target: str
    ptxas: str
    warnings: list[str]
    ptx: str
    code: list[sass.Instruction]
    _launches: list[Launch]  # by `verify`
    dense_launches: list[Launch]  # by the demo, whose rows have no guard between them

    @property
    def registers(self) -> int:
        return self._reported(r"Used (\d+) registers")

    @property
    def local_bytes(self) -> int:
        return sum(self._reported(rf"(\d+) bytes {what}") for what in ("stack frame", "spill stores", "spill loads"))

    @property
    def launches(self) -> list[Launch]:
        if not self._launches:
            raise Unmeasurable("no case of `verify` launches it")
        return self._launches

    @property
    def shared_bytes(self) -> int:
        return max(launch.shared_bytes for launch in self.launches)

    @property
    def threads(self) -> int:
        return max(launch.threads for launch in self.launches)

    @property
    def resident_blocks(self) -> int:
        shared_kib, most_warps = (TARGETS[self.target]["sm"][limit] for limit in ("shared_kib", "warps"))
        # Each of four schedulers has 512 registers for a lane, and hands them out in eights. A block costs 1 KiB more.
        warps = min(most_warps, 4 * (512 // (-(-self.registers // 8) * 8)))
        return min(warps * sass.WARP // self.threads, shared_kib * 1024 // (self.shared_bytes + 1024))

    @property
    def resident_warps(self) -> int:
        return self.resident_blocks * self.threads // sass.WARP

    @property
    def shares_an_sm(self) -> bool:
        """Whether its `__launch_bounds__` asks for two blocks or more."""
        asked = re.search(r"\.minnctapersm\s+(\d+)", self.ptx)
        return asked is not None and int(asked[1]) >= 2

    @cached_property
    def is_bound_by_tensor_cores(self) -> bool:
        """A quantiser is bound by memory, even if it has MMAs."""
        has_mmas = bool(re.search(r"\b(w|wg)?mma\.", self.ptx)) or any(op.is_mma for op in self.code)
        return has_mmas and not self.name.startswith("quantise")

    @cached_property
    def native_instruction(self) -> str | None:
        return next((name for name in ("wgmma", "tcgen05") if f"{name}.mma" in self.ptx), None)

    @property
    def is_fallback(self) -> bool:
        """Whether it is a `mma.sync` kernel on a target whose native attention shows that it has better."""
        has_native = any(module.startswith("attention_") for module in TARGETS[self.target].get("modules", {}))
        return has_native and not self.native_instruction

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.code)

    @cached_property
    def main_loop(self) -> MainLoop:
        return MainLoop(self.flow)

    @property
    def kind(self) -> KernelKind:
        """Whatever is not named otherwise is held to the GEMM's limits, which are the strictest."""
        unnamed = KernelKind.FUSED_DEQUANT if self.module == "qmatmul.cu" else KernelKind.GEMM
        return next((kind for prefix, kind in KINDS.items() if self.name.startswith(prefix)), unnamed)

    @property
    def is_integer(self) -> bool:
        return any(op.name == "IMMA" for op in self.main_loop.mmas)

    @property
    def tile(self) -> tuple[int, int]:
        named = re.search(r"_(\d+)x(\d+)", self.name)
        return (int(named[1]), int(named[2])) if named else (0, 0)

    @property
    def cycles(self) -> int:
        """How long a scheduler has for each MMA, on the cards that the kernel is meant for."""
        # No card halves MMAs on integers, those that accumulate in FP16, or block-scaled ones.
        never_halved = any("F32" not in op.modifiers or "SF" in op.modifiers for op in self.main_loop.mmas)
        rows, cols = self.tile
        for_full_rate = rows >= 128 if self.kind.is_attention else rows * cols >= 256 * 128
        return 16 if never_halved or for_full_rate else 32

    def _reported(self, pattern: str) -> int:
        found = re.search(pattern, self.ptxas)
        if not found:
            raise Unmeasurable(f"ptxas printed nothing like `{pattern}`")
        return int(found[1])


def discover(modules: Sequence[Module], target: str, verify: Sequence[Launch], demo: Sequence[Launch]) -> list[Kernel]:
    kernels = []
    for module in modules:
        code = sass.parse(module.listing)
        reports = _sections(r"Compiling entry function '(\w+)'", module.log)
        # With line information a cubin holds its PTX, with a NUL for each newline.
        ptx = _sections(r"\.entry (\w+)\(", module.cubin.decode("latin-1").replace("\0", "\n"))
        if not reports or reports.keys() != ptx.keys() or not all(code.get(name) for name in reports):
            raise Unmeasurable(f"ptxas, the PTX and the SASS do not list the same kernels in {module.name}")
        for name, report in sorted(reports.items()):
            if name.startswith("peak_"):  # it only measures a card, for `bench kernels`
                continue
            own = ([launch for launch in launches if launch.kernel == name] for launches in (verify, demo))
            kernels.append(
                Kernel(name, module.name, target, report, _warnings(module.log, name), ptx[name], code[name], *own)
            )
    return kernels


def _warnings(log: str, kernel: str) -> list[str]:
    """Those that name this kernel, or none. ptxas gives some as `info`, and none in the kernel's own report."""
    lines = [line for line in log.splitlines() if re.search(r"warning|Performance Loss|\(C\d+\)", line)]
    return [line for line in lines if f"'{kernel}'" in line or "function '" not in line]


def _sections(heading: str, text: str) -> dict[str, str]:
    pieces = re.split(heading, text)
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))
