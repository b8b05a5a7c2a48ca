"""Reads nvdisasm's listing, and says what each instruction is."""

import re
from dataclasses import dataclass

from .tools import Unmeasurable

WARP = 32

_SECTION = re.compile(r"^\s*\.section\s+\.text\.(\w+),.*$", re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(?:(@\S+)\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")


@dataclass(frozen=True)
class Instruction:
    guard: str  # such as "@!P0", or empty
    opcode: str  # with its modifiers
    operands: tuple[str, ...]
    target: int | None  # the index of the instruction that its label names
    table: tuple[int, ...]  # those to which an indirect branch may go

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def modifiers(self) -> list[str]:
        return self.opcode.split(".")[1:]

    @property
    def is_mma(self) -> bool:
        return self.name.endswith("MMA")

    @property
    def is_filler(self) -> bool:
        """ptxas pads with instructions whose guard never holds. They are issued, but touch nothing."""
        return self.guard == "@!PT"

    @property
    def loads_global(self) -> bool:
        return self.name in ("LD", "LDG", "LDGSTS") or self.is_tma_load

    @property
    def is_tma_load(self) -> bool:
        return self.name in ("UTMALDG", "UBLKCP")

    @property
    def stores_global(self) -> bool:
        return self.name in ("ST", "STG")

    @property
    def divides(self) -> bool:
        """Division has no opcode. That of integers and of floats alike starts from a reciprocal."""
        return self.opcode.startswith("MUFU.RCP")

    @property
    def is_fp64(self) -> bool:
        return self.name in ("DADD", "DMUL", "DFMA", "DSETP", "DMNMX", "DMMA") or "F64" in self.modifiers

    @property
    def is_slow(self) -> bool:
        return self.name == "CALL" or self.divides or self.is_fp64

    @property
    def lane_bytes(self) -> int:
        """What one lane of a load or store moves."""
        if self.is_filler:
            return 0
        if self.name in ("LDSM", "STSM"):
            return {"4": 16, "2": 8}.get(self.modifiers[-1], 4)
        widths = {"256": 32, "128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
        return next((widths[modifier] for modifier in self.modifiers if modifier in widths), 4)

    @property
    def mma_flop(self) -> int:
        shape = re.search(r"\.(16|8)(8)(\d+)\b", self.opcode)
        if not shape:
            raise Unmeasurable(f"the shape of {self.opcode} is unknown")
        return 2 * int(shape[1]) * int(shape[2]) * int(shape[3])

    def register(self, position: int) -> str:
        """An operand without its hints, such as `.reuse`."""
        return self.operands[position].partition(".")[0] if position < len(self.operands) else ""


def parse(listing: str) -> dict[str, list[Instruction]]:
    """Each function's instructions, by its name."""
    pieces = _SECTION.split(listing)
    return {name: _function(text) for name, text in zip(pieces[1::2], pieces[2::2], strict=True)}


def _function(text: str) -> list[Instruction]:
    labels: dict[str, int] = {}
    found: list[re.Match[str]] = []
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            found.append(match)
        elif line.endswith(":"):
            labels[line[:-1].strip()] = len(found)

    def instruction(guard: str, opcode: str, operands: str) -> Instruction:
        label = re.search(r"`\((\S+)\)", operands)
        listed = re.search(r'BRANCH_TARGETS ([^"]+)', operands)
        table = tuple(labels[name] for name in listed[1].split(",")) if listed else ()
        return Instruction(guard, opcode, tuple(operands.split(", ")), labels.get(label[1]) if label else None, table)

    return [instruction(*match.groups("")) for match in found]
