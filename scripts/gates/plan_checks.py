"""The gates on a whole step at 1024x1024, from the launches that `fluxcore plan` lists for each card."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

from . import tools
from .findings import Finding, Rule, Unchecked, at_least, at_most
from .targets import CARDS


class Model(NamedTuple):
    name: str
    width: int
    blocks: int
    teraflop: float  # of linear layers and attention, worked out from the architecture for the plan's tokens
    text_tokens: int = 512
    fills_its_tiles: bool = True


class Launches(NamedTuple):
    kernel: str
    times: int
    fill: float
    issued_flop: int
    size: int
    gemm: list[int] | None  # M, N and K
    alignment: int


MODELS = [
    Model("flux-dev", 3072, 19 + 38, 59.5 + 14.9),
    Model("flux2-klein", 3072, 5 + 20, 28.3 + 6.5),
    Model("flux2-klein-9b", 4096, 8 + 24, 64.3 + 11.1),
    Model("flux2-dev", 6144, 8 + 48, 253.3 + 29.2),
    Model("flux3-klein", 3072, 5 + 5 + 28, 37.05 + 8.25, text_tokens=480),
    Model("flux3-klein", 3072, 5 + 5 + 28, 35.8 + 7.7, text_tokens=320, fills_its_tiles=False),
]

SMALL_TILES = Rule(9, "small tiles in a block, where N is not d", at_most(0))
ALIGNMENT = Rule(9, "bytes of alignment of a block's GEMM operands", at_least(128))
MEAN_FILL = Rule(10, "% of SMs filled, weighted by FLOP", at_least(90))
LEAST_FILL = Rule(10, "% of SMs filled by a block's GEMM", at_least(80))
LEAST_DENSE_FILL = Rule(10, "% of SMs filled by a block's dense BF16 GEMM", at_least(90))
WORK = Rule(11, "% that a step's issued FLOP are off", at_most(2))
TRAFFIC = {
    "exact": Rule(11, "GB of memory-bound work, BF16 FLUX.1", at_most(6)),
    "int8": Rule(11, "GB of memory-bound work, 8-bit FLUX.1", at_most(16)),
}
LAUNCHES = Rule(14, "mean launches per block", at_most(8))
DEQUANTISATIONS = Rule(14, "dequantising launches in a step, on 80 GB", at_most(0))
# A tier, and a precision. FP8 has the launches and the layout of INT8.
MODES = [("bf16", "exact"), ("q8", "exact"), ("bf16", "int8")]
FOUR_BIT_MODE, FOUR_BIT_TARGETS = ("nvfp4", "fp4"), ["sm_100", "sm_120"]

UNCHECKED = [
    Unchecked(10, "FLUX 3 at other than 320 and 480 tokens", "some lengths miss: 560 fills 77% of a B200"),
    Unchecked(
        10, "the least fill of FLUX.2 Dev in NVFP4", "its text attention is BF16 and runs alone, on 65% of a B200"
    ),
    Unchecked(11, "FLUX 3's issued FLOP at 320 tokens", "it misses by padding, and is up to 4.5% off"),
    Unchecked(11, "a memory-bound kernel's excess traffic", "the simulator has no cache, so it counts every reread"),
    Unchecked(11, "the width of a memory-bound kernel's accesses", "its ragged edges take narrower ones"),
]


def judge(binary: Path, targets: list[str]) -> list[Finding]:
    cards = [card for card, target in CARDS.items() if target in targets]
    four_bit = product(MODELS, [FOUR_BIT_MODE], [card for card in cards if CARDS[card] in FOUR_BIT_TARGETS])
    with ThreadPoolExecutor(4) as pool:
        each = pool.map(lambda case: list(_of_plan(binary, *case)), chain(product(MODELS, MODES, cards), four_bit))
        return list(chain.from_iterable(each))


def _of_plan(binary: Path, model: Model, mode: tuple[str, str], card: str) -> Iterator[Finding]:
    tier, precision = mode
    tag = f"{model.name}:{tier}"
    request = ("plan", tag, "--width", "1024", "--height", "1024", "--card", card, "--vram", "80GB", "--launches")
    flags = ("--precision", precision, "--text-tokens", str(model.text_tokens), "--json")
    plan = json.loads(tools.run(binary, *request, *flags, variables=tools.without_settings()))
    keys = ("kernel", "count", "fill", "issued_flop", "bytes", "product", "alignment")
    launches = [Launches(*(kind[key] for key in keys)) for kind in plan["launches"]]
    in_blocks = [(kind, kind.gemm[1]) for kind in launches if kind.gemm and min(kind.gemm[1:]) >= model.width]
    flop = sum(kind.times * kind.issued_flop for kind in launches)

    small = ("_64x128", "_96x128")
    figures = {
        SMALL_TILES: sum(kind.times for kind, n in in_blocks if kind.kernel.endswith(small) and n != model.width),
        MEAN_FILL: 100 * sum(kind.times * kind.issued_flop * kind.fill for kind in launches) / flop,
        LEAST_FILL: 100 * min(kind.fill for kind, _ in in_blocks),
        WORK: 100 * abs(flop / (model.teraflop * 1e12) - 1),
        LAUNCHES: (plan["launches_per_step"] - plan["expansions_per_step"]) / model.blocks,
    }
    if tag == "flux2-dev:nvfp4":
        del figures[LEAST_FILL]
    if not model.fills_its_tiles:
        del figures[WORK]
    if tier != "q8":
        figures[ALIGNMENT] = min(kind.alignment for kind, _ in in_blocks)
    if mode == ("bf16", "exact"):
        figures[LEAST_DENSE_FILL] = figures[LEAST_FILL]
    if mode == ("q8", "exact"):
        figures[DEQUANTISATIONS] = plan["expansions_per_step"]
    if tag == "flux-dev:bf16":
        figures[TRAFFIC[precision]] = sum(kind.times * kind.size for kind in launches if not kind.issued_flop) / 1e9
    subject = f"{tag}, {precision}, {model.text_tokens} tokens, on {card}"
    return (Finding(rule, subject, CARDS[card], figure) for rule, figure in figures.items())
