"""Reads a single-file checkpoint into a network of diffusers or transformers, with their own converters."""

import re
from pathlib import Path
from unittest import mock

import gguf
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file
from transformers.modeling_gguf_pytorch_utils import LlamaTensorProcessor

State = dict[str, torch.Tensor]

SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")
IGNORED = ("input_scale", "scale_input", "comfy_quant", "scaled_fp8", "tekken_model")
FP8_BLOCK = 128
FLUX1_WIDTH = 3072

# No prompt reaches these, so a file may leave them out. Mistral's last tap is its layer 29.
UNREAD = re.compile(r"vision_tower|multi_modal_projector|lm_head|language_model\.layers\.3\d")


def read_into(network: torch.nn.Module, path: Path) -> None:
    """Replaces the weights of `network`, but for those that no prompt reaches."""
    state = state_of(network, path)
    network.load_state_dict({name: t for name, t in network.state_dict().items() if UNREAD.search(name)} | state)


def state_of(network: torch.nn.Module, path: Path, prefix: str = "") -> State:
    """The tensors of a file under `prefix`, in float32, under the names that `network` has."""
    state = read_gguf(path) if path.suffix == ".gguf" else read_safetensors(path)
    state = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
    kind = type(network).__name__
    if kind.startswith("Flux"):
        return convert_transformer(state, network)
    if kind.startswith("Autoencoder"):
        return convert_vae(state, network) if "decoder.norm_out.weight" in state else state
    return convert_gguf_encoder(state, network) if path.suffix == ".gguf" else convert_encoder(state, network)


def read_gguf(path: Path) -> State:
    reader, state = gguf.GGUFReader(path), {}
    for stored in reader.tensors:
        tensor = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        shape = reader.get_field(f"comfy.gguf.orig_shape.{stored.name}")
        state[stored.name] = tensor.reshape(shape.contents()) if shape else tensor
    return state


def read_safetensors(path: Path) -> State:
    """Each FP8 weight is multiplied by its scale, which is for the whole matrix, each row or each block."""
    state = {name: tensor.float() for name, tensor in load_file(path).items() if not name.endswith(IGNORED)}
    for name in [name for name in state if name.endswith(SCALES)]:
        scale, weight = state.pop(name), state[f"{name.rpartition('.')[0]}.weight"]
        if name.endswith("_inv"):
            weight *= torch.kron(scale, torch.ones(FP8_BLOCK, FP8_BLOCK))[: weight.shape[0], : weight.shape[1]]
        else:
            weight *= scale.reshape(-1, 1)
    return state


def convert_transformer(state: State, network: torch.nn.Module) -> State:
    def as_bfl(name: str) -> str:
        return re.sub(r"^(model\.)?diffusion_model\.", "", name).replace("_norm.weight", "_norm.scale")

    state = {as_bfl(name): tensor for name, tensor in state.items()}
    if type(network).__name__.startswith("Flux2"):
        return single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers(state)

    # This converter cuts `linear1` at multiples of the published width.
    def split(tensor: torch.Tensor, sizes: tuple[int, ...], dim: int) -> tuple[torch.Tensor, ...]:
        return tensor.split([size * network.inner_dim // FLUX1_WIDTH for size in sizes], dim)

    with mock.patch.object(torch, "split", split):
        return single_file_utils.convert_flux_transformer_checkpoint_to_diffusers(state)


def convert_vae(state: State, network: torch.nn.Module) -> State:
    """diffusers converts only the older VAE's names, which have no BatchNorm and keep the 1x1 convolutions on top."""
    state = {re.sub(r"^\w+\.(?=(post_)?quant_conv)", "", name): tensor for name, tensor in state.items()}
    batch_norm = {name: tensor for name, tensor in state.items() if name.startswith("bn.")}
    return single_file_utils.convert_ldm_vae_checkpoint(state, network.config) | batch_norm


def convert_encoder(state: State, network: torch.nn.Module) -> State:
    """The files have transformers' names, but it has moved their prefixes since."""

    def stem(name: str) -> str:
        return re.sub(r"^(model\.)?(language_model\.|text_model\.)?", "", name)

    names = {stem(name): name for name in network.state_dict()}
    if "shared.weight" in state:
        state.setdefault("encoder.embed_tokens.weight", state["shared.weight"])
    return {names[stem(name)]: tensor for name, tensor in state.items()}


def convert_gguf_encoder(state: State, network: torch.nn.Module) -> State:
    """From llama.cpp's names, and for Mistral from its order of rows."""
    config = network.config.get_text_config()
    architecture = {"t5": "T5ENCODER", "qwen3": "QWEN3", "mistral": "LLAMA"}[config.model_type]
    if architecture == "LLAMA":
        undo = LlamaTensorProcessor(config.to_dict())
        state = {name: torch.tensor(undo.process(t.numpy(), name).weights) for name, t in state.items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], config.num_hidden_layers)

    def stored(name: str) -> str | None:
        name = name.replace("language_model.", "").replace("encoder.embed_tokens", "shared")
        return names.get_name(name, try_suffixes=[".weight"])

    return {name: state[found] for name in network.state_dict() if (found := stored(name))}
