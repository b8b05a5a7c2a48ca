"""The gates on kernels that use wgmma or tcgen05, whose loads, MMAs and epilogue are not one thread's work."""

import re
from collections.abc import Callable, Iterator, Sequence

from . import latency
from .findings import NONE, Check, Rule, at_least, at_most
from .flow import Loop
from .kernel import Kernel
from .sass import Instruction
from .tools import Unmeasurable

# By the instruction, and then by the format in a kernel's name.
OPCODES = {
    "wgmma": {"bf16": "HGMMA", "int8": "IGMMA", "fp8": "QGMMA"},
    "tcgen05": {"bf16": "UTCHMMA", "int8": "UTCIMMA", "fp8": "UTCQMMA", "fp4": "UTCOMMA"},
}
ACCUMULATOR_TILE_VALUES = 64  # of a thread
ACCUMULATOR_TILE_COLUMNS = 128
SERIAL_LOADS = Rule(12, "serial global loads in a tile's epilogue", at_most(4))


def checks(k: Kernel) -> Iterator[Check]:
    opcodes, loop = OPCODES[str(k.native_instruction)], k.main_loop
    own = next((opcode for name, opcode in opcodes.items() if f"{name}_" in k.name), opcodes["bf16"])

    def count(code: Sequence[Instruction], counts: Callable[[Instruction], bool]) -> Callable[[], float]:
        return lambda: sum(map(counts, code))

    yield Rule(7, "other global loads in the loop", NONE), count(loop.body, lambda op: op.loads_global)
    yield Rule(7, "TMA loads, native", at_least(2)), count(k.code, lambda op: op.is_tma_load)
    yield Rule(8, "calls, divisions and FP64 in the loop", NONE), count(loop.body, lambda op: op.is_slow)
    yield Rule(8, "emulated MMAs in the loop", NONE), count(loop.mmas, lambda op: op.name != own)
    if not k.kind.is_attention:
        yield Rule(12, "epilogue instructions per accumulator", at_most(20)), lambda: epilogue_per_accumulator(k)
        yield SERIAL_LOADS, lambda: _serial_loads(k)

    yield Rule(13, "warnings from ptxas", NONE), lambda: len(k.warnings)
    yield Rule(13, "USETMAXREG", at_least(2)), count(k.code, lambda op: op.name == "USETMAXREG")
    # With fewer, the consumers would wait for ever for the registers that `setmaxnreg` asks for.
    yield Rule(13, "registers at launch", at_least(168)), lambda: k.registers
    yield Rule(13, "barrier waits that cannot trap", NONE), lambda: _unbounded_waits(k)
    if k.native_instruction == "wgmma":
        yield Rule(13, "N of a wgmma", at_least(128)), lambda: min(map(_width, loop.mmas))
        yield Rule(13, "wgmma for each wait", at_least(4)), lambda: len(loop.mmas) / _waits(loop.iteration)


def _epilogue_loop(k: Kernel) -> tuple[Loop, frozenset[int]]:
    """Finds the loop over accumulator tiles, and its body less the inner loops, which serve tiles that overhang."""
    stores = {at for at, op in enumerate(k.code) if op.stores_global}
    outer = min((loop for loop in k.flow.loops if stores <= loop.body), key=lambda loop: len(loop.body), default=None)
    if not outer:
        raise Unmeasurable("no loop holds all the stores")
    return outer, outer.body.difference(*(loop.body for loop in k.flow.loops if loop.body < outer.body))


def epilogue_per_accumulator(k: Kernel) -> float:
    outer, body = _epilogue_loop(k)
    path = k.flow.longest_path([outer.head], outer.latches, body)
    if not any(k.code[at].stores_global for at in path):
        raise Unmeasurable("the longest path through the epilogue stores nothing")
    return sum(k.code[at].name != "NOP" for at in path) / ACCUMULATOR_TILE_VALUES


def _serial_loads(k: Kernel) -> float:
    outer, body = _epilogue_loop(k)
    # On sm_90 a warp has two accumulator tiles whatever the width, and on sm_100 one for each panel.
    iterations = 2 if k.native_instruction == "wgmma" else k.tile[1] // ACCUMULATOR_TILE_COLUMNS
    # A wait for a barrier is a loop too, and lies on the path.
    waits = (loop.body for loop in k.flow.loops if not any(k.code[at].stores_global for at in loop.body))
    return latency.serial_loads(k.flow, [outer.head], body.union(*waits) & outer.body, lambda _: iterations)


def _width(op: Instruction) -> int:
    shape = re.search(r"\.64x(\d+)x", op.opcode)
    if not shape:
        raise Unmeasurable(f"the shape of {op.opcode} is unknown")
    return int(shape[1])


def _waits(iteration: Sequence[Instruction]) -> int:
    """When ptxas serialises wgmma, it waits after each."""
    waits = sum(op.opcode.startswith("WARPGROUP.DEPBAR") for op in iteration)
    if not waits:
        raise Unmeasurable("the main loop never waits for its MMAs")
    return waits


def _unbounded_waits(k: Kernel) -> int:
    def may_trap(loop: Loop) -> bool:
        reached = {*loop.body, *(k.code[at].target or at for at in loop.body)}
        return any(k.code[at].opcode == "BPT.TRAP" for at in reached)

    innermost = [loop for loop in k.flow.loops if not any(other.body < loop.body for other in k.flow.loops)]
    waits = [loop for loop in innermost if any("TRYWAIT" in k.code[at].modifiers for at in loop.body)]
    if not waits:
        raise Unmeasurable("no loop waits for a barrier")
    # ptxas has a wait of its own in each of these, where the two blocks of a cluster meet.
    handshakes = len(re.findall(r"tcgen05\.(?:de)?alloc\.cta_group::2", k.ptx))
    return sum(not may_trap(loop) for loop in waits) - handshakes
