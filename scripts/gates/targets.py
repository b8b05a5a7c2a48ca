"""The table of architectures, which the build reads too."""

import tomllib
from typing import Any

from .tools import ROOT

TARGETS: dict[str, dict[str, Any]] = tomllib.loads((ROOT / "kernels/targets.toml").read_text())
CARDS = {card: name for name, target in TARGETS.items() for card in target["cards"]}


def arch(module: str, target: str) -> str | None:
    """What `target` compiles `module` for, such as sm_120f, if it has that module."""
    if any(module in other.get("modules", {}) for other in TARGETS.values()):
        return TARGETS[target].get("modules", {}).get(module)
    return TARGETS[target]["arch"]
