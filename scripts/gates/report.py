"""Lays findings out as Markdown tables, which read well in a terminal too."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from . import native_checks
from .findings import Finding, Unchecked
from .kernel import Kernel
from .kernel_checks import epilogue_per_accumulator, is_ldmatrix, is_other
from .tools import Unmeasurable

Item = TypeVar("Item")
Key = TypeVar("Key")

FIGURES: dict[str, Callable[[Kernel], float]] = {
    "Cycles": lambda k: k.cycles,
    "Registers": lambda k: k.registers,
    "Warps": lambda k: k.resident_warps,
    "MMAs": lambda k: len(k.main_loop.mmas),
    "Other per MMA": lambda k: k.main_loop.per_mma(is_other),
    "ldmatrix per MMA": lambda k: k.main_loop.per_mma(is_ldmatrix),
    "Epilogue": lambda k: round(epilogue_per_accumulator(k), 1),
}
NATIVE_FIGURES: dict[str, Callable[[Kernel], float]] = {
    "MMAs": lambda k: len(k.main_loop.mmas),
    "Other in an iteration": lambda k: sum(map(is_other, k.main_loop.iteration)),
    "Epilogue": lambda k: round(native_checks.epilogue_per_accumulator(k), 1),
}


def gates(findings: Sequence[Finding], unchecked: Sequence[Unchecked], targets: Sequence[str]) -> str:
    """A row for each rule, with the worst figure on each target."""
    rows = []
    for rule, own in _grouped(findings, lambda finding: finding.rule).items():
        missed, subjects = {f.subject for f in own if f.missed}, {f.subject for f in own}
        verdict = f"MISSED by {len(missed)} of {len(subjects)}" if missed else f"met by all {len(subjects)}"
        rows.append([str(rule.gate), rule.measure, str(rule.limit), *_worst(own, targets), verdict])
    rows.sort(key=lambda row: row[1])
    rows += [[str(gap.gate), gap.measure, "", *[""] * len(targets), "not checked"] for gap in unchecked]
    return _table(["Gate", "Measure", "Limit", *targets, "Result"], sorted(rows, key=lambda row: int(row[0])))


def misses(findings: Sequence[Finding], targets: Sequence[str]) -> str:
    rows = []
    for (rule, subject), own in _grouped(findings, lambda finding: (finding.rule, finding.subject)).items():
        if any(finding.missed for finding in own):
            measure = "; ".join([rule.measure, *sorted({f.figure for f in own if isinstance(f.figure, str)})])
            rows.append([str(rule.gate), subject, measure, str(rule.limit), *_worst(own, targets)])
    return _table(["Gate", "Missed by", "Measure", "Limit", *targets], sorted(rows, key=lambda row: int(row[0])))


def gaps(unchecked: Sequence[Unchecked]) -> str:
    rows = [[str(gap.gate), gap.measure, gap.reason] for gap in sorted(unchecked, key=lambda gap: gap.gate)]
    return _table(["Gate", "Not checked", "Why"], rows)


def figures(kernels: Sequence[Kernel]) -> list[str]:
    """A row for each tensor-core kernel, with the native ones in a table of their own."""
    judged = (k for k in kernels if k.is_bound_by_tensor_cores and not k.is_fallback)
    by_kind = _grouped(judged, lambda k: k.native_instruction is not None)
    return [_figures(own, NATIVE_FIGURES if is_native else FIGURES) for is_native, own in by_kind.items()]


def _figures(kernels: Sequence[Kernel], columns: dict[str, Callable[[Kernel], float]]) -> str:
    """A figure that differs between targets is given for each."""

    def cell(builds: Sequence[Kernel], figure: Callable[[Kernel], float]) -> str:
        try:
            texts = [_number(figure(build)) for build in builds]
        except Unmeasurable:
            return "?"
        return " / ".join(texts if len(set(texts)) > 1 else texts[:1])

    by_name = _grouped(kernels, lambda kernel: kernel.name)
    rows = [[name, *(cell(builds, figure) for figure in columns.values())] for name, builds in by_name.items()]
    return _table(["Kernel", *columns], rows)


def _worst(findings: Sequence[Finding], targets: Sequence[str]) -> list[str]:
    def cell(target: str) -> str:
        worst = min((f for f in findings if f.target == target), key=lambda f: f.slack, default=None)
        if worst is None:
            return ""
        return ("?" if isinstance(worst.figure, str) else _number(worst.figure)) + ("!" if worst.missed else "")

    return [cell(target) for target in targets]


def _number(figure: float) -> str:
    return f"{figure:.2f}".rstrip("0").rstrip(".")


def _grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heading, *rows, strict=True)]
    lines = [heading, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
