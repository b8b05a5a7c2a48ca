"""The gates on a whole step at 1024x1024, from the launches that `fluxcore plan` lists for each card."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

from . import tools
from .findings import Finding, Rule, Unchecked, at_least, at_most


class Model(NamedTuple):
    name: str
    width: int
    blocks: int
    teraflop: float  # of linear layers and attention, worked out from the architecture for 4,608 tokens


class Launches(NamedTuple):
    kernel: str
    times: int
    fill: float
    issued_flop: int
    size: int
    product: list[int] | None  # M, N and K


MODELS = [
    Model("flux-dev", 3072, 19 + 38, 59.5 + 14.9),
    Model("flux2-klein", 3072, 5 + 20, 28.3 + 6.5),
    Model("flux2-klein-9b", 4096, 8 + 24, 64.3 + 11.1),
    Model("flux2-dev", 6144, 8 + 48, 253.3 + 29.2),
]
CARDS = {
    "rtx3090": "sm_86",
    "rtx4090": "sm_89",
    "l40s": "sm_89",
    "h100": "sm_90",
    "b200": "sm_100",
    "rtx5090": "sm_120",
}

HALF_TILES = Rule(9, "half tiles in a block, where N is not d", at_most(0))
MEAN_FILL = Rule(10, "% of SMs filled, weighted by FLOP", at_least(90))
LEAST_FILL = Rule(10, "% of SMs filled by a block's GEMM", at_least(80))
WORK = Rule(11, "% that a step's issued FLOP are off", at_most(2))
TRAFFIC = Rule(11, "GB of memory-bound work, BF16 FLUX.1", at_most(6))
LAUNCHES = Rule(14, "mean launches per block", at_most(8))

UNCHECKED = [
    Unchecked(11, "a memory-bound kernel's excess traffic", "the simulator has no cache, so it counts every reread"),
    Unchecked(11, "the width of a memory-bound kernel's accesses", "its ragged edges take narrower ones"),
]


def judge(binary: Path, targets: list[str]) -> list[Finding]:
    cards = [card for card, target in CARDS.items() if target in targets]
    with ThreadPoolExecutor(4) as pool:
        each = pool.map(lambda case: list(_of_plan(binary, *case)), product(MODELS, ("bf16", "q8"), cards))
        return list(chain.from_iterable(each))


def _of_plan(binary: Path, model: Model, tier: str, card: str) -> Iterator[Finding]:
    tag = f"{model.name}:{tier}"
    request = ("plan", tag, "--width", "1024", "--height", "1024", "--card", card, "--vram", "80GB", "--launches")
    plan = json.loads(tools.run(binary, *request, "--json", variables=tools.without_settings()))
    keys = ("kernel", "count", "fill", "issued_flop", "bytes", "product")
    launches = [Launches(*(kind[key] for key in keys)) for kind in plan["launches"]]
    in_blocks = [(kind, kind.product[1]) for kind in launches if kind.product and min(kind.product[1:]) >= model.width]
    flop = sum(kind.times * kind.issued_flop for kind in launches)

    figures = {
        HALF_TILES: sum(kind.times for kind, n in in_blocks if kind.kernel.endswith("_64x128") and n != model.width),
        MEAN_FILL: 100 * sum(kind.times * kind.issued_flop * kind.fill for kind in launches) / flop,
        LEAST_FILL: 100 * min(kind.fill for kind, _ in in_blocks),
        WORK: 100 * abs(flop / (model.teraflop * 1e12) - 1),
        LAUNCHES: (plan["launches_per_step"] - plan["expansions_per_step"]) / model.blocks,
    }
    if tag == "flux-dev:bf16":
        figures[TRAFFIC] = sum(kind.times * kind.size for kind in launches if not kind.issued_flop) / 1e9
    return (Finding(rule, f"{tag} on {card}", CARDS[card], figure) for rule, figure in figures.items())
