#!/usr/bin/env python3
"""Measures the error of each opt-in mode and of each low-bit format, as Markdown tables.

    scripts/measure_modes.py demo [--bin target/release/fluxcore] [--device cpu] [--count 30]
    scripts/measure_modes.py encoders

The first compares the trained demo's pictures with its exact ones. Each has a prompt and a seed of its own.

The second runs every linear layer of two small trained encoders in each precision, on the CPU, against transformers in
float32. A render never does that, but their outliers test the arithmetic as the demo cannot. It needs the network.
"""

import argparse
import io
import json
import re
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import check_encoders
import low_bit_files
import numpy as np
import torch
import transformers
from low_bit_files import Tensors
from PIL import Image
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parent.parent
SHAPES = ["circle", "square", "triangle", "diamond", "ring", "cross"]
COLOURS = ["red", "orange", "yellow", "green", "blue", "purple", "pink", "white", "grey", "black"]
# Each format, and the precision that multiplies its own values.
FORMATS: dict[str, tuple[Callable[[torch.Tensor], Tensors], str]] = {
    "INT8 ConvRot": (low_bit_files.int8_convrot, "int8"),
    "NVFP4": (low_bit_files.nvfp4, "fp4"),
    "SVDQuant FP4": (partial(low_bit_files.svdquant, is_fp4=True), "fp4"),
    "SVDQuant INT4": (partial(low_bit_files.svdquant, is_fp4=False), "int4"),
}
IN_EIGHT_BITS = ["--precision int8", "--precision fp8", "--attn int8", "--precision int8 --attn int8"]
# By the number of steps.
MODES = {4: IN_EIGHT_BITS, 28: [*IN_EIGHT_BITS, *(f"--step-cache {t}" for t in (0.04, 0.08, 0.12, 0.2, 0.4))]}


@dataclass(frozen=True)
class Render:
    pixels: np.ndarray
    skipped: int

    def psnr(self, other: "Render") -> float:
        error = float(np.mean((self.pixels - other.pixels) ** 2))
        return 10 * float(np.log10(255**2 / error)) if error else float("inf")


def render(binary: Path, index: int, flags: str) -> Render:
    colour, background = COLOURS[index % 10], COLOURS[(index + 1 + index // 10 % 3 * 3) % 10]
    prompt = f"a {colour} {SHAPES[index % 6]} on a {background} background"
    command = [str(binary), "run", "demo", prompt, "--seed", str(index), "-o", "-", *flags.split()]
    result = subprocess.run(command, capture_output=True, check=True)
    skipped = re.search(rb"the step cache skipped (\d+)", result.stderr)
    return Render(np.asarray(Image.open(io.BytesIO(result.stdout)), float), int(skipped[1]) if skipped else 0)


def measure_demo(binary: Path, device: str, count: int, scratch: Path) -> None:
    def render_all(flags: str) -> list[Render]:
        return [render(binary, i, f"--device {device} {flags}") for i in range(count)]

    def report(file: str, steps: int, mode: str, flags: str = "") -> None:
        renders = render_all(f"--steps {steps} {mode} {flags}")
        scores = [ours.psnr(theirs) for ours, theirs in zip(renders, exact[steps], strict=True)]
        skipped = f"{statistics.mean(r.skipped for r in renders):.1f}" if "--step-cache" in mode else ""
        print(
            f"| {file} | `{mode}` | {steps} | {skipped} | {statistics.median(scores):.1f} | {min(scores):.1f} |",
            flush=True,
        )

    print("| File | Mode | Steps | Skipped, mean | Median dB | Worst dB |\n|---|---|---|---|---|---|")
    exact = {steps: render_all(f"--steps {steps}") for steps in MODES}
    for steps, modes in MODES.items():
        for mode in modes:
            report("BF16", steps, mode)
    source = ROOT / "demo/model/transformer/diffusion_pytorch_model.safetensors"
    shutil.copy(source.with_name("config.json"), scratch)
    for name, (pack, precision) in FORMATS.items():
        save_file(
            low_bit_files.convert(load_file(source), pack, lambda layer: "blocks." in layer), scratch / source.name
        )
        for mode in ("exact", precision):
            report(name, 4, f"--precision {mode}", f"--transformer {scratch / source.name}")


def aligned(case: check_encoders.Case, folder: Path) -> tuple[Tensors, int]:
    """The same function, with its stream padded to a multiple of 128, and the stream's own width."""
    state, config = load_file(case.checkpoint), json.loads(case.checkpoint.with_name("config.json").read_text())
    width = state["shared.weight" if case.kind == "t5" else "embed_tokens.weight"].shape[1]
    padding = -width % 128
    for name, tensor in state.items() if padding else ():
        sides = [side for size in reversed(tensor.shape) for side in (0, padding * (size == width))]
        # The zeros lower each row's mean square, which a norm's gain and its epsilon make up for.
        state[name] = torch.nn.functional.pad(tensor, sides) * (width / (width + padding)) ** (0.5 * (tensor.ndim == 1))
    if padding:
        config["rms_norm_eps"] *= width / (width + padding)
    (folder / "config.json").write_text(json.dumps(config))
    return state, width


def measure_encoder(case: check_encoders.Case, folder: Path) -> dict[tuple[str, str], float]:
    expected, (state, width) = case.reference(torch.float32), aligned(case, folder)
    is_in_layer = re.compile(r"(_proj|\.[qkvo]|\.w[io](_\d)?)$").search

    def error(of: check_encoders.Case, precision: str) -> float:
        taps = check_encoders.encode(of, "cpu", precision)[1].unflatten(1, (expected.shape[1] // width, -1))
        return check_encoders.errors(case, taps[..., :width].flatten(1), expected)["prompt"]

    found = {("As trained", precision): error(case, precision) for precision in ("int8", "fp8")}
    packed = replace(case, checkpoint=folder / "model.safetensors")
    for name, (pack, precision) in FORMATS.items():
        stored = low_bit_files.convert(state, pack, lambda layer: bool(is_in_layer(layer)) and "decoder" not in layer)
        save_file(stored, packed.checkpoint)
        found |= {(name, mode): error(packed, mode) for mode in ("exact", precision)}
    return found


@torch.inference_mode()
def measure_encoders(scratch: Path) -> None:
    transformers.logging.set_verbosity_error()
    cases = [check_encoders.t5_case(), next(check_encoders.decoder_cases(scratch))]
    (scratch / "packed").mkdir()
    errors = [measure_encoder(case, scratch / "packed") for case in cases]
    print(f"| File | Precision | {' | '.join(case.name for case in cases)} |\n|---|---|---|---|")
    for file, precision in errors[0]:
        print(f"| {file} | `{precision}` | {' | '.join(f'{each[file, precision]:.1%}' for each in errors)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="?", choices=["demo", "encoders"], default="demo")
    parser.add_argument("--bin", type=Path, default=ROOT / "target/release/fluxcore")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, default=30)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.models == "demo":
            measure_demo(arguments.bin, arguments.device, arguments.count, Path(scratch))
        else:
            measure_encoders(Path(scratch))


if __name__ == "__main__":
    main()
