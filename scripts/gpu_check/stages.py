"""What is checked and timed, with the most valuable result first."""

import json
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .runner import Failed, OutOfTime, Shell, Skipped, Stage

# scripts/ in a checkout, and share/fluxcore/ in a tarball.
HERE = Path(__file__).resolve().parents[1]
PROMPT = "a red circle on a blue background"
# Two right results differ by BF16's rounding, which is about 1% after a step. A wrong kernel is off by most of the value.
MOST_DISTANCE = 0.1

Data = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    name: str
    tag: str
    flags: tuple[str, ...] = ()

    @property
    def model(self) -> str:
        return self.tag.partition(":")[0]


DEV = Workload("FLUX.1 dev, BF16", "flux-dev:bf16")
DEV_FP8 = Workload("FLUX.1 dev, FP8", "flux-dev:bf16", ("--precision", "fp8"))
KLEIN = Workload("Klein 4B, Q8_0", "flux2-klein:q8")
DEV_Q8 = Workload("FLUX.1 dev, Q8_0", "flux-dev:q8")
DEV_INT8 = Workload("FLUX.1 dev, INT8", "flux-dev:bf16", ("--precision", "int8"))
DEV_FAST = Workload("FLUX.1 dev, fast", "flux-dev:bf16", ("--fast",))
DEV_FP4 = Workload("FLUX.1 dev, NVFP4", "flux-dev:nvfp4", ("--precision", "fp4", "--fast"))
KLEIN_3 = Workload("FLUX 3 Klein, BF16", "flux3-klein:bf16")
KLEIN_3_FAST = Workload("FLUX 3 Klein, fast", "flux3-klein:bf16", ("--fast",))


def timed(workload: Workload, tuned: bool = False) -> str:
    """The name of the stage that times it."""
    return workload.name + (", tuned" if tuned else "")


def in_pytorch(workload: Workload) -> str:
    return f"{workload.model} in PyTorch"


@dataclass(frozen=True)
class Check:
    binary: Path
    cache: Path
    out: Path
    # The demo then stands in for each model, and PyTorch runs on the CPU.
    is_rehearsal: bool
    free_vram: int
    # The user's own model, and flags for `run`.
    model: Sequence[str]

    def stages(self) -> Iterator[Stage]:
        yield Stage("admission", self.admission, 180)
        for workload in (DEV, DEV_FP8, KLEIN, KLEIN_3, DEV_FAST, KLEIN_3_FAST, DEV_FP4, DEV_Q8):
            yield Stage(timed(workload), partial(self.time, workload))

        yield Stage("full-card cases against the CPU", partial(self.verify, ["full card", "--rounds", "1"]))
        for workload in (DEV, KLEIN):
            yield Stage(f"{workload.name}, against mma.sync", partial(self.compare_with_portable, workload))

        for workload in (DEV, DEV_FP8, KLEIN):
            yield Stage(f"tune {workload.name}", partial(self.tune, workload))
            yield Stage(timed(workload, tuned=True), partial(self.time, workload))

        for workload in (DEV, DEV_FAST, DEV_FP4):
            yield Stage(f"kernels of {workload.name}, beside PyTorch", partial(self.compare_kernels, workload))
        for workload in (DEV, KLEIN):
            yield Stage(in_pytorch(workload), partial(self.time_peer, workload), 180)

        yield Stage("every kernel against the CPU", partial(self.verify, ["--rounds", "2"]), 120)
        yield from self.the_rest()

    def the_rest(self) -> Iterator[Stage]:
        if self.model:
            yield Stage(f"{self.model[0]} repeats", self.render_own_model, 180)
            yield Stage(f"{self.model[0]}, fast", self.time_own_model, 120)
        from_ram = ["--offload", "--keep-te-ram", "1"]
        through_staging = ["--offload", "--max-pinned-ram", "0"]
        for name, flags, ways in [
            ("exact", [], [from_ram, through_staging]),
            ("int8", ["--precision", "int8"], [from_ram]),
            ("fp8", ["--precision", "fp8"], [from_ram]),
            ("fast", ["--fast"], [from_ram]),
            ("step cache", ["--steps", "12", "--step-cache", "0.1"], [from_ram]),
        ]:
            yield Stage(f"the demo repeats and streams, {name}", partial(self.same_bytes, "demo", flags, [[], *ways]))
        yield Stage("an encoder streams from disk", self.stream_from_disk)
        yield Stage("the PTX corpus", self.corpus)
        yield Stage(timed(DEV_INT8), partial(self.time, DEV_INT8))
        yield Stage("compute-sanitizer", self.sanitize, 120)
        yield Stage("offsets past 32 bits", self.far, 120)
        for name, request in [
            ("FLUX 3 Klein Base", "flux3-klein-base:bf16"),
            ("Klein 9B at 2048x2048", "flux2-klein-9b:bf16 --width 2048 --height 2048"),
            ("FLUX.1 dev with a ControlNet", "flux-controlnet:pro2 --steps 4"),
            ("FLUX.2 Dev in 23 GB", "flux2-dev:q4 --steps 4 --max-vram 23GB"),
            ("FLUX.2 Dev in 7 GB", "flux2-dev:q4 --steps 4 --max-vram 7GB"),
        ]:
            yield Stage(name, partial(self.time_once, request.split()), 120)

    @property
    def demo_size(self) -> list[str]:
        return ["--width", "32", "--height", "16"] if self.is_rehearsal else []

    def request(self, workload: Workload) -> list[str]:
        if self.is_rehearsal and workload == DEV_FP4:
            raise Skipped("the demo has no NVFP4 file")
        model = ["demo", "--steps", "2", *self.demo_size] if self.is_rehearsal else [workload.tag]
        return [*model, *workload.flags]

    def fluxcore(self, shell: Shell, *arguments: str | Path, echo: bool = True) -> bytes:
        try:
            return shell.run(self.binary, *arguments, echo=echo)
        except Failed as failure:
            if lacking := re.search(r"(FP\d) kernels run only on", str(failure)):
                raise Skipped(f"this card has no {lacking[1]}") from None
            raise

    def bench(self, shell: Shell, data: Data, *arguments: str) -> None:
        synthetic = [] if self.is_rehearsal else ["--synthetic"]
        data.update(json.loads(self.fluxcore(shell, "bench", "render", *arguments, *synthetic, "--json", echo=False)))
        times = (
            f"{each['name']} {each['seconds'] * 1e3:.1f}" for each in (data["step"], data["total"], *data["stages"])
        )
        shell.say(f"ms: {', '.join(times)}; tensor cores: {data['tensor_cores'] or 'mma.sync'}")
        if data["repeats_agree"] is False:
            raise Failed("equal requests gave different pictures")

    def need_pytorch(self, shell: Shell) -> None:
        device = "cpu" if self.is_rehearsal else "cuda"
        try:
            shell.run(sys.executable, "-c", f"import torch; torch.ones(1, device='{device}').sum().item()")
        except Failed:
            raise Skipped(f"{sys.executable} has no PyTorch that runs on {device}") from None

    def admission(self, shell: Shell, data: Data) -> None:
        self.fluxcore(shell, "run", "demo", PROMPT, *self.demo_size, "--overwrite", "-o", self.out / "demo.png")
        for record in self.cache.glob("cards/*/native.json"):
            data["verdicts"] = json.loads(record.read_text())["entries"]
            shell.say("\n".join(f"{family}: {verdict}" for family, verdict in data["verdicts"].items()))
        # It fails unless every family that the card has was admitted.
        self.fluxcore(shell, "plan", "demo", "--native-kernels", "1", "--quiet", echo=False)
        for record in self.cache.glob("cards/*/struck.json"):
            raise Failed(f"the self-check disabled tiles: {json.loads(record.read_text())['entries']}")

    def time(self, workload: Workload, shell: Shell, data: Data) -> None:
        least_seconds = "0" if self.is_rehearsal else "2"
        self.bench(shell, data, *self.request(workload), "--repeats", "2", "--min-seconds", least_seconds)

    def time_once(self, request: Sequence[str], shell: Shell, data: Data) -> None:
        if self.is_rehearsal:
            raise Skipped("it is too large to simulate")
        self.bench(shell, data, *request, "--repeats", "1")

    def compare_with_portable(self, workload: Workload, shell: Shell, data: Data) -> None:
        if not any(self.cache.glob("cards/*/native.json")):
            raise Skipped("this card runs nothing but mma.sync")
        steps = [] if self.is_rehearsal else ["--steps", "1"]
        self.bench(shell, data, *self.request(workload), *steps, "--repeats", "1", "--against-portable")
        shell.say(f"the latents differ by {data['portable_distance']:.2%}")
        if not data["portable_distance"] <= MOST_DISTANCE:
            raise Failed(f"that is more than {MOST_DISTANCE:.0%}")

    def verify(self, arguments: Sequence[str], shell: Shell, data: Data) -> None:
        data["tally"] = self.fluxcore(shell, "verify", *arguments).decode().splitlines()[-1]

    def far(self, shell: Shell, data: Data) -> None:
        if self.is_rehearsal or self.free_vram < 62e9:
            raise Skipped("it needs a card with 62 GB free")
        self.verify(["--rounds", "1", "--far"], shell, data)

    def tune(self, workload: Workload, shell: Shell, _: Data) -> None:
        self.fluxcore(shell, "tune", *self.request(workload))

    def compare_kernels(self, workload: Workload, shell: Shell, data: Data) -> None:
        report = self.fluxcore(shell, "bench", "kernels", *self.request(workload), "--json", echo=False)
        data.update(json.loads(report))
        self.need_pytorch(shell)
        device = "cpu" if self.is_rehearsal else "cuda"
        shell.run(sys.executable, HERE / "compare_gpu.py", "--device", device, stdin=report)

    def time_peer(self, workload: Workload, shell: Shell, data: Data) -> None:
        self.need_pytorch(shell)
        try:
            shell.run(sys.executable, "-m", "gpu_check.peer", workload.model, *["--rehearse"] * self.is_rehearsal)
        except Failed as failure:
            if "out of memory" in str(failure):
                raise Skipped("the model does not fit this card in BF16") from None
            raise
        except OutOfTime:
            shell.say("PyTorch did not finish; the table has what it had timed by then")
            raise
        finally:
            for line in shell.output.decode(errors="replace").splitlines():
                if line.startswith('{"mode"'):
                    timing = json.loads(line)
                    data[timing.pop("mode")] = timing

    def same_bytes(self, model: str, flags: list[str], ways: list[list[str]], shell: Shell, _: Data) -> None:
        def render(way: list[str]) -> bytes:
            request = (model, PROMPT, *self.demo_size, *flags, *way)
            return self.fluxcore(shell, "run", *request, "--seed", "1", "--quiet", "-o", "-", echo=False)

        first = render([])
        for way in ways:
            if render(way) != first:
                raise Failed(f"{' '.join(way) or 'a second render'} gave other bytes")

    def stream_from_disk(self, shell: Shell, data: Data) -> None:
        # The built-in demo is in no file of its own, so its encoder is taken from one.
        from_file = ["--text-encoder", str(_beside("demo/model/text_encoder"))]
        ways = [from_file, [*from_file, "--page-cache", "0"], [*from_file, "--io-uring", "0"]]
        self.same_bytes("demo", ["--steps", "2", "--no-metadata"], ways, shell, data)

    def corpus(self, shell: Shell, data: Data) -> None:
        runner, corpus = HERE / "ptx-case", _beside("sim/tests/corpus")
        if corpus.parents[2] != HERE and not shutil.which("cargo"):
            raise Skipped("in a checkout its runner needs cargo; scripts/card-kit builds one that does not")
        cases = sorted(case.parent for case in corpus.glob("*/case.json"))
        data["tally"] = shell.run(runner, "--driver", *cases).decode().splitlines()[-1]

    def sanitize(self, shell: Shell, _: Data) -> None:
        tool = shutil.which("compute-sanitizer")
        if not tool or self.is_rehearsal:
            raise Skipped("it needs a real card, and compute-sanitizer on the path")
        memcheck = (tool, "--error-exitcode", "1", "--target-processes", "all")
        shell.run(*memcheck, self.binary, "verify", "--rounds", "1", "--effort", "quick")

    def time_own_model(self, shell: Shell, data: Data) -> None:
        """No tag is in INT4, so only a file that the user brings can time those kernels."""
        request = ("bench", "render", *self.model, "--fast", "--repeats", "1", "--json")
        data.update(json.loads(self.fluxcore(shell, *request, echo=False)))
        shell.say(f"ms: step {data['step']['seconds'] * 1e3:.1f}")

    def render_own_model(self, shell: Shell, _: Data) -> None:
        model, *flags = self.model
        request, picture = (
            ("run", model, "a lighthouse on a cliff at dawn", *flags, "--seed", "1"),
            self.out / "model.png",
        )
        self.fluxcore(shell, *request, "--overwrite", "-o", picture)
        if self.fluxcore(shell, *request, "--quiet", "-o", "-", echo=False) != picture.read_bytes():
            raise Failed("a second render gave other bytes")


def _beside(path: str) -> Path:
    """A folder of the checkout, which a tarball keeps beside this script."""
    for folder in (HERE / path, HERE.parent / path):
        if folder.is_dir():
            return folder
    raise Skipped(f"there is no {path} beside this script")
