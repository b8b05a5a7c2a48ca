"""diffusers' pipelines for the editing models and add-ons, each made from the parts of a plain one.

A builder takes that pipeline, the tiny models directory and the request. It returns its own pipeline, and the arguments
that only it takes.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline
from golden_renders import INPUTS, Request
from PIL.Image import Image
from reference_weights import State, convert_transformer, read_safetensors
from transformers import SiglipImageProcessor, SiglipVisionConfig, SiglipVisionModel

Built = tuple[DiffusionPipeline, dict[str, Any]]

# Black Forest Labs' default.
CONTROL_LORA_SCALE = 0.85


def only(names: tuple[str, ...] | None) -> Image:
    (name,) = names or ()
    return INPUTS[name]


def parts(plain: DiffusionPipeline) -> dict[str, Any]:
    return {name: part for name, part in plain.components.items() if part is not None}


def with_transformer(plain: DiffusionPipeline, state: State) -> dict[str, Any]:
    """The parts, with a transformer of these weights, whose input may be wider than the latent."""
    sizes = {"in_channels": state["img_in.weight"].shape[1], "out_channels": plain.transformer.config.in_channels}
    transformer = plain.transformer.from_config(plain.transformer.config, **sizes)
    transformer.load_state_dict(convert_transformer(state, transformer))
    return parts(plain) | {"transformer": transformer.eval()}


def kontext(plain: DiffusionPipeline, _models: Path, request: Request) -> Built:
    # The pipeline scales any canvas to `max_area`.
    arguments = {"image": only(request.reference), "max_area": request.width * request.height}
    return diffusers.FluxKontextPipeline(**parts(plain)), arguments


def kv(plain: DiffusionPipeline, _models: Path, _request: Request) -> Built:
    return diffusers.Flux2KleinKVPipeline(**parts(plain)), {}


def fill(plain: DiffusionPipeline, models: Path, request: Request) -> Built:
    state = read_safetensors(models / "flux-fill-bf16/flux1-fill-dev.safetensors")
    return diffusers.FluxFillPipeline(**with_transformer(plain, state)), {"mask_image": only(request.mask)}


def controlled(plain: DiffusionPipeline, state: State, request: Request) -> Built:
    return diffusers.FluxControlPipeline(**with_transformer(plain, state)), {"control_image": only(request.control)}


def depth(plain: DiffusionPipeline, models: Path, request: Request) -> Built:
    return controlled(plain, read_safetensors(models / "flux-depth-bf16/flux1-depth-dev.safetensors"), request)


def control_lora(plain: DiffusionPipeline, models: Path, request: Request) -> Built:
    """The adapter is merged under its own names, since diffusers' loader swaps the halves of one `lora_A`."""
    state = read_safetensors(models / "flux-dev-bf16/flux1-dev.safetensors")
    lora = read_safetensors(models / "loras/flux1-canny-dev-lora.safetensors")
    state["img_in.weight"] = torch.cat([state["img_in.weight"], torch.zeros_like(state["img_in.weight"])], 1)
    for name in state:
        layer, _, role = name.rpartition(".")
        if role == "weight":
            state[name] += CONTROL_LORA_SCALE * lora[f"{layer}.lora_B.weight"] @ lora[f"{layer}.lora_A.weight"]
        elif role == "bias":
            state[name] += CONTROL_LORA_SCALE * lora[f"{layer}.lora_B.bias"]
        else:
            state[name] = lora[name]
    return controlled(plain, state, request)


def controlnet(plain: DiffusionPipeline, models: Path, request: Request) -> Built:
    shared = ["num_attention_heads", "joint_attention_dim", "pooled_projection_dim", "guidance_embeds"]
    sizes = {name: plain.transformer.config[name] for name in shared}
    network = diffusers.FluxControlNetModel(num_layers=1, num_single_layers=2, num_mode=10, **sizes)
    network.load_state_dict(read_safetensors(models / "flux-controlnet-union/diffusion_pytorch_model.safetensors"))
    return diffusers.FluxControlNetPipeline(**parts(plain), controlnet=network.eval()), {
        "control_image": only(request.control),
        "control_mode": request.control_mode,
        "controlnet_conditioning_scale": request.control_scale,
        "control_guidance_start": request.control_start,
        "control_guidance_end": request.control_end,
    }


def redux(plain: DiffusionPipeline, models: Path, request: Request) -> Built:
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 16}
    siglip = SiglipVisionModel(SiglipVisionConfig(image_size=384, patch_size=14, vision_use_head=False, **sizes))
    state = read_safetensors(models / "shared/flux-redux/sigclip_vision_patch14_384.safetensors")
    stored = {name: f"vision_model.{name.removeprefix('vision_model.')}" for name in siglip.state_dict()}
    siglip.load_state_dict({name: state[key] for name, key in stored.items()})

    state = read_safetensors(models / "shared/flux-redux/flux1-redux-dev.safetensors")
    projector = diffusers.ReduxImageEncoder(siglip.config.hidden_size, len(state["redux_down.bias"]))
    projector.load_state_dict(state)

    encoders = {name: part for name, part in parts(plain).items() if name.startswith(("text_encoder", "tokenizer"))}
    processor = SiglipImageProcessor(size={"height": 384, "width": 384})
    prior = diffusers.FluxPriorReduxPipeline(siglip.eval(), processor, projector, **encoders)
    return plain, dict(prior(only(request.redux), request.prompt))


BUILDERS: dict[str, Callable[[DiffusionPipeline, Path, Request], Built]] = {
    "kontext": kontext,
    "kv": kv,
    "fill": fill,
    "depth": depth,
    "control-lora": control_lora,
    "controlnet": controlnet,
    "redux": redux,
}
