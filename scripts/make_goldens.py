#!/usr/bin/env python3
"""Regenerates tests/goldens from the reference libraries. No value in them comes from fluxcore.

Install scripts/requirements.txt, then run this with no arguments. It has the test suite write its tiny
checkpoints, checks that the libraries read the same weights from every layout, and renders with diffusers in float32.
"""

import argparse
import json
import re
import subprocess
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gguf
import numpy as np
import torch
from diffusers import DiffusionPipeline, FluxImg2ImgPipeline, FluxInpaintPipeline
from diffusers.hooks import FirstBlockCacheConfig
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from family_pipelines import BUILDERS
from golden_renders import INPUTS, RENDERS, ROOT, Render
from PIL.Image import Image, fromarray
from reference_weights import UNREAD, read_into, state_of

GOLDENS = ROOT / "tests" / "goldens"

# Where each block format keeps its float16 scales. Every other bit pattern is a valid block.
SCALE_OFFSETS = {
    "Q8_0": [0],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "IQ4_XS": [0],
    "IQ4_NL": [0],
}
# Each count is past 624, where the Mersenne Twister refills its state.
NOISE_COUNTS = {0: 640, 42: 2048, 2**32 + 5: 1280, 2**64 - 1: 128 * 64 * 64}

# The files that share the golden of a folder, by the folder and the network. A `#` is followed by a prefix.
SAME_WEIGHTS = {
    ("klein-4b", "transformer"): [
        f"files/transformer-{name}.safetensors" for name in ["bf16", "f16-prefixed", "f32-comfy"]
    ],
    ("klein-4b", "vae"): ["files/vae-f32-bfl.safetensors", "files/vae-f32-diffusers.safetensors"],
    ("klein-4b", "text_encoder"): ["files/qwen3-4b.safetensors"],
    ("dev2", "text_encoder"): [
        "models/shared/flux2-dev/split_files/text_encoders/mistral_3_small_flux2_bf16.safetensors"
    ],
    ("dev1", "transformer"): [
        "models/flux-dev-bf16/flux1-dev.safetensors",
        "files/dev1-all-in-one.safetensors#model.diffusion_model.",
    ],
    ("dev1", "vae"): ["models/shared/flux/ae.safetensors", "files/dev1-all-in-one.safetensors#vae."],
    ("dev1", "text_encoder"): ["models/shared/flux/clip_l.safetensors"],
    ("dev1", "text_encoder_2"): ["models/shared/flux/t5xxl_fp16.safetensors"],
    ("schnell", "transformer"): ["models/flux-schnell-bf16/flux1-schnell.safetensors"],
}


def write_blocks() -> None:
    """Two blocks of random bits in each format, and the values that the gguf package decodes from them."""
    rng = np.random.default_rng(0)
    entries = []
    for name, offsets in SCALE_OFFSETS.items():
        kind = gguf.GGMLQuantizationType[name]
        blocks = rng.integers(0, 256, (2, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
        for offset in offsets:
            scales = rng.uniform(0.001, 0.02, (2, 1)) * [[1], [-1]]
            blocks[:, offset : offset + 2] = scales.astype("<f2").view(np.uint8)
        entry = {"bytes": blocks.tobytes().hex(), "values": gguf.dequantize(blocks, kind).ravel().tolist()}
        entries.append(f' "{name}": {json.dumps(entry)}')
    (GOLDENS / "blocks.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


def write_noise() -> None:
    """Both ends of what torch's CPU generator draws from each seed."""
    entries = []
    for seed, count in NOISE_COUNTS.items():
        noise = torch.randn(count, dtype=torch.float32, generator=torch.Generator("cpu").manual_seed(seed)).tolist()
        entries.append(" " + json.dumps({"seed": seed, "count": count, "first": noise[:32], "last": noise[-16:]}))
    (GOLDENS / "noise.json").write_text("[\n" + ",\n".join(entries) + "\n]\n")


def write_checkpoints() -> Path:
    """Runs the test that names the tiny checkpoints' folder. That test fails while the goldens are stale."""
    command = ["cargo", "test", "--test", "cli", "--", "--nocapture", "the_goldens_were_made_from_these_checkpoints"]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False).stdout
    found = re.search(r"tiny checkpoints: (.+)", output)
    if not found:
        raise SystemExit(f"`{' '.join(command)}` did not write the checkpoints:\n{output}")
    return Path(found[1])


def load(folder: Path) -> DiffusionPipeline:
    pipeline = DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def check_single_files(checkpoints: Path) -> None:
    """A file that shares the golden of a folder must hold exactly its weights."""
    for (folder, part), files in SAME_WEIGHTS.items():
        network = getattr(load(checkpoints / folder), part)
        expected = network.state_dict()
        for file in files:
            path, _, prefix = file.partition("#")
            state = state_of(network, checkpoints / path, prefix)
            if missing := [name for name in expected if name not in state and not UNREAD.search(name)]:
                raise SystemExit(f"{file} lacks {missing[0]} of {folder}")
            for name, tensor in state.items():
                if not torch.equal(tensor, expected[name].float()):
                    raise SystemExit(f"{file}: {name} is not that of {folder}")


def enable_cache(transformer: Any, threshold: float) -> list[bool]:
    """diffusers' first-block cache. The list comes to say whether each step was skipped."""
    skips: list[bool] = []
    transformer.enable_cache(FirstBlockCacheConfig(threshold=threshold))
    transformer.register_forward_pre_hook(lambda *_: skips.append(True))
    transformer.single_transformer_blocks[-1].proj_out.register_forward_hook(lambda *_: skips.__setitem__(-1, False))
    return skips


def reuse_first_step(transformer: Any) -> list[bool]:
    """That cache fails on FLUX.2. This is what it means with no threshold, for a pipeline with two forwards a step."""
    skips: list[bool] = []
    after_first_block: list[torch.Tensor] = []
    residuals: list[torch.Tensor] = []

    def substitute(_module: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        step, prompt = divmod(len(after_first_block) - 1, 2)
        if step == 0:
            residuals.append(inputs[0] - after_first_block[-1])
        if prompt == 0:
            skips.append(step > 0)
        return after_first_block[-1] + residuals[prompt], *inputs[1:]

    transformer.transformer_blocks[0].register_forward_hook(lambda _m, _i, out: after_first_block.append(out[1]))
    transformer.norm_out.register_forward_pre_hook(substitute)
    return skips


def touched_cells(mask: Image) -> Image:
    """diffusers reads one pixel of each 8x8 cell, and fluxcore repaints every cell that the mask touches."""
    levels = np.asarray(mask.convert("L"))
    cells = levels.reshape(len(levels) // 8, 8, -1, 8).max((1, 3))
    return fromarray(cells.repeat(8, 0).repeat(8, 1))


def start_between_steps(pipeline: DiffusionPipeline) -> None:
    """diffusers starts at a whole step, and fluxcore on the straight line between the levels of two."""
    whole = pipeline.get_timesteps

    def between(steps: int, strength: float, device: torch.device) -> Any:
        scheduler, (first, share) = pipeline.scheduler, divmod(steps * (1 - strength), 1)
        level = scheduler.sigmas[int(first)].lerp(scheduler.sigmas[int(first) + 1], share)
        scheduler.sigmas[int(first)], scheduler.timesteps[int(first)] = level, 1000 * level
        return whole(steps, strength, device)

    pipeline.get_timesteps = between


def sampled(values: torch.Tensor) -> list[float]:
    """Every 29th value of the first 16 rows and of the last 16."""
    rows = values.reshape(-1, values.shape[-1])
    return [float(f"{value:.5g}") for value in torch.cat([rows[:16], rows[-16:]]).ravel()[::29].tolist()]


def record_stages(pipeline: DiffusionPipeline, stages: dict[str, list[float]]) -> Any:
    """Fills `stages` as the pipeline runs. The pipeline must be given the result as its callback."""

    def after_forward(_module: Any, _args: Any, inputs: dict[str, Any], outputs: tuple[torch.Tensor, ...]) -> None:
        stages.setdefault("text embeddings", sampled(inputs["encoder_hidden_states"]))
        if "pooled_projections" in inputs:
            stages.setdefault("pooled text", sampled(inputs["pooled_projections"]))
        stages.setdefault("first velocity", sampled(outputs[0]))

    def after_step(_pipeline: Any, _step: int, _time: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        stages["final latent"] = sampled(tensors["latents"])
        return tensors

    pipeline.transformer.register_forward_hook(after_forward, with_kwargs=True)
    return after_step


def write_stages(checkpoints: Path) -> None:
    """What lies between the prompt and the picture, for one render of each kind of encoder."""
    entries = []
    for name in ["4b", "dev1", "dev2"]:
        stages: dict[str, list[float]] = {}
        draw(checkpoints, RENDERS[name], stages)
        entries.append(f' "{name}": {json.dumps(stages)}')
    (GOLDENS / "stages.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


def draw(checkpoints: Path, render: Render, stages: dict[str, list[float]] | None = None) -> tuple[Image, list[bool]]:
    """The picture, and with a step cache, whether each step was skipped."""
    pipeline, request = load(checkpoints / render.folder), render.request
    extra: dict[str, Any] = {}
    if stages is not None:
        extra["callback_on_step_end"] = record_stages(pipeline, stages)
    for part, file in render.files.items():
        read_into(getattr(pipeline, part), checkpoints / file)
    if render.is_base:
        pipeline.register_to_config(is_distilled=False)
    if render.padding_side:
        pipeline.tokenizer.padding_side = render.padding_side
    skips = []
    if request.step_cache:
        transformer = pipeline.transformer
        skips = reuse_first_step(transformer) if render.is_base else enable_cache(transformer, request.step_cache)
    if request.negative_prompt:
        extra["negative_prompt_embeds"] = pipeline.encode_prompt(request.negative_prompt)[0].detach()
    if request.sigmas:
        extra["sigmas"] = [float(sigma) for sigma in request.sigmas.split(",")]
    if request.shift:
        scheduler = pipeline.scheduler
        pipeline.scheduler = scheduler.from_config(scheduler.config, use_dynamic_shifting=False, shift=request.shift)
    if pictures := request.image or request.reference:
        extra["image"] = [INPUTS[name] for name in pictures]
    if render.builder:
        pipeline, arguments = BUILDERS[render.builder](pipeline, checkpoints / "family", request)
        pipeline.set_progress_bar_config(disable=True)
        extra |= arguments
    elif request.mask:
        extra["mask_image"] = [touched_cells(INPUTS[name]) for name in request.mask]
    if request.strength is not None:
        extra["strength"] = request.strength
        pipeline = (FluxInpaintPipeline if request.mask else FluxImg2ImgPipeline)(**pipeline.components)
        start_between_steps(pipeline)
        pipeline.set_progress_bar_config(disable=True)
    if "prompt_embeds" not in extra:
        extra["prompt"] = request.prompt
    if render.builder != "kv":
        extra["guidance_scale"] = render.default_guidance if request.guidance is None else request.guidance
    # A cache needs a context, and the inpainting pipeline sets none.
    with pipeline.transformer.cache_context("cond"):
        picture = pipeline(
            width=request.width,
            height=request.height,
            num_inference_steps=request.steps,
            max_sequence_length=render.text_tokens,
            generator=torch.Generator("cpu").manual_seed(request.seed),
            **extra,
        ).images[0]
    return picture, skips


def write_renders(checkpoints: Path, names: list[str]) -> None:
    """One PNG for each input and named render, and a record of the requests and of the checkpoints that they used."""
    # FLUX.1's pipelines sample a picture's latent. fluxcore takes its mean, as FLUX.2's do.
    with patch.object(DiagonalGaussianDistribution, "sample", lambda self, generator: self.mode()):
        drawn = {name: draw(checkpoints, RENDERS[name]) for name in names}
    pictures = {name: picture for name, (picture, _) in drawn.items()}
    for name, picture in (INPUTS | pictures).items():
        picture.save(GOLDENS / f"{name}.png", optimize=True)
    requests = {
        name: {key: value for key, value in asdict(render.request).items() if value is not None}
        for name, render in RENDERS.items()
    }
    earlier = json.loads((GOLDENS / "renders.json").read_text())["skipped_steps"]
    skipped = {name: count for name, count in earlier.items() if name in RENDERS and name not in drawn}
    skipped |= {name: f"{sum(skips)} of {len(skips)}" for name, (_, skips) in drawn.items() if skips}
    record = {"checkpoints": checkpoints.name, "requests": requests, "skipped_steps": skipped}
    (GOLDENS / "renders.json").write_text(json.dumps(record, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=Path, help="a tiny-* folder that the tests have already written")
    parser.add_argument("names", nargs="*", help="draw only these renders, if the others' checkpoints are as they were")
    args = parser.parse_args()
    checkpoints = args.checkpoints or write_checkpoints()
    if args.names:
        write_renders(checkpoints, args.names)
        return
    check_single_files(checkpoints)
    write_renders(checkpoints, list(RENDERS))
    write_stages(checkpoints)
    write_blocks()
    write_noise()


if __name__ == "__main__":
    main()
