"""A figure, the limit that it is held to, and whether it meets it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Limit:
    bound: float
    is_floor: bool

    def slack(self, figure: float) -> float:
        return figure - self.bound if self.is_floor else self.bound - figure

    def __str__(self) -> str:
        return f"{'>=' if self.is_floor else '<='} {self.bound:g}"


def at_least(bound: float) -> Limit:
    return Limit(bound, is_floor=True)


def at_most(bound: float) -> Limit:
    return Limit(bound, is_floor=False)


NONE = at_most(0)


@dataclass(frozen=True)
class Rule:
    """A row of the table."""

    gate: int
    measure: str
    limit: Limit


Check = tuple[Rule, Callable[[], float]]


@dataclass(frozen=True)
class Finding:
    rule: Rule
    subject: str  # a kernel or a model
    target: str
    figure: float | str  # or why there is none, which counts as a miss

    @property
    def slack(self) -> float:
        return float("-inf") if isinstance(self.figure, str) else self.rule.limit.slack(self.figure)

    @property
    def missed(self) -> bool:
        return self.slack < 0


@dataclass(frozen=True)
class Unchecked:
    gate: int
    measure: str
    reason: str
