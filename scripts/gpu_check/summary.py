"""The table that ends the report, and the same as JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from .runner import Result, Status
from .stages import DEV, DEV_FAST, DEV_FP4, DEV_FP8, DEV_INT8, DEV_Q8, KLEIN, KLEIN_3, KLEIN_3_FAST, in_pytorch, timed

FORMAT = 1
HEADINGS = ("1024x1024, ms", "ours", "tuned", "PyTorch", "compiled", "ratio", "MHz", "W")


@dataclass(frozen=True)
class Row:
    work: str
    ours_ms: float | None
    tuned_ms: float | None
    peer_eager_ms: float | None
    peer_compiled_ms: float | None
    # The peer's better time over ours. Above 1, fluxcore is the faster.
    ratio: float | None
    clock_mhz: float | None
    watts: float | None


def rows(results: Sequence[Result]) -> Iterator[Row]:
    by_name = {result.name: result for result in results}

    def find(name: str) -> Result:
        return by_name.get(name) or Result(name, Status.OUT_OF_TIME)

    def milliseconds(result: Result, key: str) -> float | None:
        return 1e3 * result.data[key]["seconds"] if key in result.data else None

    steps = [(workload, "step") for workload in (DEV, DEV_Q8, DEV_FP8, DEV_INT8, DEV_FAST, DEV_FP4, KLEIN)]
    images = [(workload, "total") for workload in (KLEIN, KLEIN_3, KLEIN_3_FAST)]
    for workload, key in [*steps, *images]:
        runs = [find(timed(workload, tuned)) for tuned in (False, True)]
        # The time of a render that gave a wrong picture is no result.
        ours, tuned = (milliseconds(run, key) if run.status is Status.PASSED else None for run in runs)
        peer = find(in_pytorch(workload))
        eager, compiled = (milliseconds(peer, mode) if key == "step" else None for mode in ("eager", "compiled"))
        best, peers_best = (min(filter(None, pair), default=None) for pair in ((ours, tuned), (eager, compiled)))
        ratio = peers_best / best if best and peers_best else None
        work = f"{workload.name}: {'a step' if key == 'step' else 'an image'}"
        yield Row(work, ours, tuned, eager, compiled, ratio, runs[0].clock_mhz, runs[0].watts)


def as_json(host: dict[str, Any], results: Sequence[Result]) -> dict[str, Any]:
    return {"format": FORMAT, **host, "table": list(map(asdict, rows(results))), "stages": list(map(asdict, results))}


def as_text(host: dict[str, Any], results: Sequence[Result]) -> str:
    def shown(value: float | None, digits: int = 0) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    def line(work: str, *cells: str) -> str:
        return f"{work:<30}" + "".join(f"{cell:>10}" for cell in cells)

    unfinished = [result for result in results if result.status is not Status.PASSED]
    tally = Counter(result.status for result in results)
    card = f"{host['card']}, driver {host['driver'] or '-'}"
    limits = f"{shown(host['max_clock_mhz'])} MHz and {shown(host['power_limit_watts'])} W"
    lines = [
        *(f"{result.status.value}: {result.name}: {result.reason}" for result in unfinished),
        ", ".join(f"{tally[status]} {status.value}" for status in Status),
        "",
        f"fluxcore {host['version']} on {card}, at most {limits}",
        "PyTorch runs each model in BF16. The ratio is its better time over ours, so above 1 fluxcore is the faster.",
        *["THIS IS A REHEARSAL on tiny models: its times say nothing about a real card."] * host["rehearsal"],
        line(*HEADINGS),
    ]
    for row in rows(results):
        times = (shown(time, 1) for time in (row.ours_ms, row.tuned_ms, row.peer_eager_ms, row.peer_compiled_ms))
        lines.append(line(row.work, *times, shown(row.ratio, 2), shown(row.clock_mhz), shown(row.watts)))
    return "\n".join(lines)
