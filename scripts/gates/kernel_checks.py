"""The gates that each kernel must meet by itself, with their limits."""

import re
from collections.abc import Callable, Iterator
from math import prod

from . import contraction, native_checks, opcodes
from .epilogue import Epilogue
from .findings import NONE, Check, Finding, Limit, Rule, Unchecked, at_least, at_most
from .kernel import Kernel, KernelKind
from .sass import Instruction
from .tools import Unmeasurable

# By the cycles that a scheduler has for each MMA. Fused dequantisation gets no allowance where there are only 16.
OTHER_PER_MMA = {
    32: {KernelKind.GEMM: 2.0, KernelKind.FUSED_DEQUANT: 4.5, KernelKind.ATTENTION: 5.0},
    16: {KernelKind.GEMM: 1.2, KernelKind.FUSED_DEQUANT: 1.2, KernelKind.ATTENTION: 3.2},
}
# These kinds have only integer MMAs, which no card halves. docs/internals/speed-gates.md derives their limits.
OTHER_PER_INTEGER_MMA = {KernelKind.INT8_ATTENTION: 4.0, KernelKind.INT4_GEMM: 10.0}
LDMATRIX_PER_MMA = {32: 0.5, 16: 0.38}
INT8_ATTENTION_LDMATRIX_PER_MMA = 0.41
FLOP_PER_BYTE = {32: 64, 16: 85}
INT8_OPERATIONS_PER_BYTE = 128
HALF_TILE = (64, 128)
# It has six rows of fragments where the square tile has eight, and is held to that share of the square tile's limits.
SHORT_TILE = (96, 128)

UNCHECKED = [
    Unchecked(4, "`mma.sync` loops on sm_90 and sm_100, by any gate", "native kernels do nearly all the work there"),
    Unchecked(9, "sector use where the demo does not go", "`verify` misaligns its rows on purpose"),
    Unchecked(9, "a native tile's FLOP for each byte", "the SASS does not show the size of a TMA load"),
    Unchecked(13, "the number of stages", "a `static_assert` holds it"),
]

_FLOAT_ATOMIC = re.compile(r"\b(?:atom|red)\.\S*\.b?f(?:16|32|64)")
_WIDE_COPY = re.compile(r"LDGSTS\.E\.BYPASS\.(LTC\w+\.)?128\b")


def judge(kernel: Kernel) -> Iterator[Finding]:
    def finding(rule: Rule, measure: Callable[[], float]) -> Finding:
        try:
            return Finding(rule, kernel.name, kernel.target, measure())
        except Unmeasurable as reason:
            return Finding(rule, kernel.name, kernel.target, str(reason))

    yield from (finding(*check) for check in _of_any_kernel(kernel))
    if kernel.is_bound_by_tensor_cores and not kernel.is_fallback:
        # The other checks rest on these two, and even their limits do.
        needs = [
            finding(Rule(2, "launches on the simulator", at_least(1)), lambda: len(kernel.launches)),
            finding(Rule(6, "MMAs in the main loop", at_least(1)), lambda: len(kernel.main_loop.mmas)),
        ]
        if missing := [need for need in needs if need.missed]:
            yield from missing
        else:
            checks = native_checks.checks if kernel.native_instruction else _of_portable_kernel
            yield from (finding(*check) for check in (*_of_tensor_kernel(kernel), *checks(kernel)))


def _of_any_kernel(k: Kernel) -> Iterator[Check]:
    yield Rule(1, "bytes of spills and stack", NONE), lambda: k.local_bytes
    yield Rule(1, "LDL and STL", NONE), lambda: sum(op.name in ("LDL", "STL") for op in k.code)
    if k.dense_launches:
        yield Rule(9, "unused sectors per warp, in the demo", at_most(1)), lambda: _unused_sectors(k)
    yield Rule(14, "floating-point atomics", NONE), lambda: len(_FLOAT_ATOMIC.findall(k.ptx))
    # A layer gives the same bits on any tile, and a norm whether or not it quantises.
    if k.name.startswith(("linear_", "qmatmul_", "layer_norm_", "quantise_")):
        yield Rule(15, "sums that ptxas may fuse with a product", NONE), lambda: contraction.fusable_sums(k.ptx)


def _of_tensor_kernel(k: Kernel) -> Iterator[Check]:
    runs = k.launches
    yield Rule(2, "resident warps", at_least(8)), lambda: k.resident_warps
    yield Rule(3, "bank conflicts in main loops", NONE), lambda: sum(run.main_loop_bank_conflicts for run in runs)
    yield Rule(3, "ways of the worst conflict", at_most(2)), lambda: max(run.worst_conflict for run in runs)


def _of_portable_kernel(k: Kernel) -> Iterator[Check]:
    loop = k.main_loop

    def none_in_loop(gate: int, what: str, counts: Callable[[Instruction], bool]) -> Check:
        return Rule(gate, f"{what} in the loop", NONE), lambda: sum(map(counts, loop.body))

    def per_mma(gate: int, what: str, limit: Limit, counts: Callable[[Instruction], bool]) -> Check:
        return Rule(gate, what, limit), lambda: loop.per_mma(counts)

    if k.shares_an_sm:
        yield Rule(2, "shared KiB, two-block designs", at_most(49)), lambda: k.shared_bytes / 1024
        if k.threads == 256:
            yield Rule(2, "registers, two blocks of 256", at_most(128)), lambda: k.registers

    path = f"{k.cycles}-cycle"
    others = (OTHER_PER_MMA[k.cycles] | OTHER_PER_INTEGER_MMA)[k.kind]
    yield per_mma(4, f"other per MMA, {path} {k.kind.value}", at_most(others), is_other)
    if k.kind is KernelKind.INT8_ATTENTION:
        yield per_mma(5, f"ldmatrix per MMA, {k.kind.value}", at_most(INT8_ATTENTION_LDMATRIX_PER_MMA), is_ldmatrix)
    else:
        yield per_mma(5, f"ldmatrix per MMA, {path}", at_most(LDMATRIX_PER_MMA[k.cycles]), is_ldmatrix)
    yield none_in_loop(5, "narrow ldmatrix", lambda op: is_ldmatrix(op) and op.lane_bytes < 16)

    if k.tile == SHORT_TILE:
        yield Rule(6, "MMAs between barriers, 96 rows", at_least(24)), loop.mmas_between_barriers
    else:
        yield Rule(6, "MMAs between barriers", at_least(32)), loop.mmas_between_barriers
    if k.kind.is_attention:
        yield Rule(6, "independent accumulators, median", at_least(8)), loop.usual_independent_accumulators
    else:
        yield Rule(6, "independent accumulators, fewest", at_least(8)), loop.independent_accumulators

    yield none_in_loop(7, "other global loads", _is_slow_load)
    if k.resident_blocks < 2:
        yield Rule(7, "tiles loaded ahead, alone on an SM", at_least(1)), loop.tiles_ahead

    yield none_in_loop(8, "calls, divisions and FP64", lambda op: op.is_slow)
    yield Rule(8, "emulated MMAs in the loop", NONE), lambda: opcodes.foreign_mmas(k.ptx, loop.mmas)

    # The smaller tiles trade this for fill, which is allowed where N = d. `plan_checks` holds them to those layers.
    if k.tile == SHORT_TILE:
        yield Rule(9, "FLOP per byte loaded, 96 rows", at_least(48)), loop.flop_per_byte
    elif not k.kind.is_attention and not (k.name.startswith("linear_") and k.tile == HALF_TILE):
        kind, least = ("INT8", INT8_OPERATIONS_PER_BYTE) if k.is_integer else (path, FLOP_PER_BYTE[k.cycles])
        yield Rule(9, f"FLOP per byte loaded, {kind}", at_least(least)), loop.flop_per_byte

    yield Rule(12, "epilogue instructions per accumulator", at_most(20)), lambda: epilogue_per_accumulator(k)
    if not k.kind.is_attention:
        yield native_checks.SERIAL_LOADS, lambda: Epilogue(k.flow, loop.loop).serial_loads()


def is_other(op: Instruction) -> bool:
    return not op.is_mma and op.name != "NOP"


def is_ldmatrix(op: Instruction) -> bool:
    return op.name == "LDSM"


def epilogue_per_accumulator(k: Kernel) -> float:
    # These kinds carry their sums in FMAs, so no MMA shows them. Attention's output is as wide as its tile.
    sums_in_fmas = k.kind in (KernelKind.INT8_ATTENTION, KernelKind.INT4_GEMM)
    if sums_in_fmas and not prod(k.tile):
        raise Unmeasurable("its name has no tile")
    accumulators = prod(k.tile) / k.threads if sums_in_fmas else k.main_loop.accumulators()
    return Epilogue(k.flow, k.main_loop.loop).instructions() / accumulators


def _is_slow_load(op: Instruction) -> bool:
    return op.loads_global and not op.is_tma_load and not _WIDE_COPY.match(op.opcode)


def _unused_sectors(k: Kernel) -> float:
    """Of the worst launch. A scalar or the end of a short row cannot fill its sector, so each warp may waste one."""
    return max((run.global_fresh_sectors - run.global_fresh_bytes / 32) / run.warps for run in k.dense_launches)
