#!/usr/bin/env python3
"""Regenerates tests/goldens/flux3 with diffusers' modular pipeline in float32. No value there comes from fluxcore.

Install scripts/requirements.txt. The test `the_flux_3_goldens_were_made_from_these_checkpoints` prints the argument.
"""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

GOLDENS = Path(__file__).resolve().parent.parent / "tests" / "goldens"
# These are Black Forest Labs' values. diffusers' own are 6.93 and 3.5.
SHIFT, BASE_GUIDANCE = 16.0, 4.0
CHAT = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant{{ '\\n' }}"
LONG = "a red fox in the snow at dawn, with its tail over its paws, under tall firs that are heavy with frost, and a low sun"


@dataclass(frozen=True)
class Render:
    """What is `None` is left to the defaults of both programs."""

    folder: str
    prompt: str = "a red fox in the snow"
    negative_prompt: str | None = None
    width: int | None = 64
    height: int | None = 48
    steps: int | None = 2
    reference: tuple[str, ...] = ()
    seed: int = 7


RENDERS = {
    "klein": Render("klein", steps=None),
    "klein-lone-reference": Render("klein", width=None, height=None, reference=("input-odd",)),
    "klein-references": Render("klein", reference=("input-wide", "input-odd")),
    "base": Render("base", prompt=LONG),
    "base-reference": Render("base", negative_prompt=LONG, reference=("input-tall",)),
}


def text_encoder(folder: Path) -> Any:
    """The vision tower is never run, so the file holds none and any small one will do."""
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text["rope_scaling"] = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLForConditionalGeneration(config).eval()
    missing = model.load_state_dict(load_file(folder / "model.safetensors"), strict=False).missing_keys
    if lost := [name for name in missing if "language_model" in name]:
        raise SystemExit(f"{folder} lacks {lost[0]}")
    return model


def pipeline(folder: Path) -> Any:
    transformer = diffusers.Flux3Transformer2DModel.from_pretrained(folder / "transformer", dtype=torch.float32)
    blocks = diffusers.Flux3DistilledAutoBlocks() if transformer.config.flow_map else diffusers.Flux3AutoBlocks()
    del blocks.sub_blocks["prompt_upsampler"]
    words = str(folder / "text_encoder" / "tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=words, pad_token="<|endoftext|>")
    processors = transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen3VLVideoProcessor()
    pipe = blocks.init_pipeline()
    pipe.update_components(
        transformer=transformer,
        text_encoder=text_encoder(folder / "text_encoder"),
        tokenizer=transformers.Qwen3VLProcessor(*processors, CHAT),
        vae=diffusers.AutoencoderKLFlux2.from_pretrained(folder / "vae", dtype=torch.float32),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=SHIFT),
    )
    if not transformer.config.flow_map:
        pipe.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale=BASE_GUIDANCE))
    return pipe


def draw(checkpoints: Path, render: Render) -> Image.Image:
    settings = {
        "prompt": render.prompt,
        "negative_prompt": render.negative_prompt,
        "width": render.width,
        "height": render.height,
        "num_inference_steps": render.steps,
        "image": [Image.open(GOLDENS / f"{name}.png") for name in render.reference] or None,
        "generator": torch.Generator("cpu").manual_seed(render.seed),
    }
    given = {key: value for key, value in settings.items() if value is not None}
    picture: Image.Image = pipeline(checkpoints / render.folder)(**given, output="images")[0]
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, help="the tiny-* folder that the tests have written")
    checkpoints, out = parser.parse_args().checkpoints, GOLDENS / "flux3"
    out.mkdir(exist_ok=True)
    for name, render in RENDERS.items():
        draw(checkpoints, render).save(out / f"{name}.png", optimize=True)
    record = {"checkpoints": checkpoints.name, "requests": {name: asdict(render) for name, render in RENDERS.items()}}
    (out / "renders.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
