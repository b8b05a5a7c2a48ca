"""The peer that gpu-check times computes what diffusers does, from the same tiny checkpoint."""

import re
import unittest

import torch
from diffusers import Flux2Transformer2DModel, FluxTransformer2DModel
from gpu_check.flux_torch import MODELS, Config, Transformer

GRID, TEXT_TOKENS, SIGMA, GUIDANCE = (3, 5), 7, 0.7, 3.5
SIZES = {"num_layers": 2, "num_single_layers": 3, "num_attention_heads": 2, "joint_attention_dim": 48}

# From the peer's layers to diffusers'. Several are stacked by rows, and of alternatives only one exists.
SOURCES = {
    "image_in": "x_embedder",
    "text_in": "context_embedder",
    r"time_in\.(\d)": r"time_text_embed.timestep_embedder.\1 time_guidance_embed.timestep_embedder.\1",
    r"guidance_in\.(\d)": r"time_text_embed.guidance_embedder.\1",
    r"pooled_in\.(\d)": r"time_text_embed.text_embedder.\1",
    r"text_modulators\.(\d)": r"transformer_blocks.\1.norm1_context.linear double_stream_modulation_txt.linear",
    r"image_modulators\.(\d)": r"transformer_blocks.\1.norm1.linear double_stream_modulation_img.linear",
    r"single_modulators\.(\d)": r"single_transformer_blocks.\1.norm.linear single_stream_modulation.linear",
    "last_modulator": "norm_out.linear",
    "image_out": "proj_out",
}
BLOCK_SOURCES = {
    "image.qkv": "attn.to_q attn.to_k attn.to_v",
    "image.heads.query_norm": "attn.norm_q",
    "image.heads.key_norm": "attn.norm_k",
    "image.attention_out": "attn.to_out.0",
    "image.mlp_in": "ff.net.0.proj ff.linear_in",
    "image.mlp_out": "ff.net.2 ff.linear_out",
    "text.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "text.heads.query_norm": "attn.norm_added_q",
    "text.heads.key_norm": "attn.norm_added_k",
    "text.attention_out": "attn.to_add_out",
    "text.mlp_in": "ff_context.net.0.proj ff_context.linear_in",
    "text.mlp_out": "ff_context.net.2 ff_context.linear_out",
    "qkv_and_mlp": "attn.to_q attn.to_k attn.to_v proj_mlp attn.to_qkv_mlp_proj",
    "heads.query_norm": "attn.norm_q",
    "heads.key_norm": "attn.norm_k",
    "out": "proj_out attn.to_out",
}


def sources(layer):
    if block := re.fullmatch(r"(double|single)_blocks\.(\d)\.(.*)", layer):
        parent = "transformer_blocks" if block[1] == "double" else "single_transformer_blocks"
        return [f"{parent}.{block[2]}.{name}" for name in BLOCK_SOURCES[block[3]].split()]
    names = next(found.expand(to) for pattern, to in SOURCES.items() if (found := re.fullmatch(pattern, layer)))
    return names.replace("embedder.0", "embedder.linear_1").replace("embedder.2", "embedder.linear_2").split()


def peer_of(reference, config):
    peer, checkpoint = Transformer(config), reference.state_dict()
    weights = {}
    for name in peer.state_dict():
        layer, _, kind = name.rpartition(".")
        weights[name] = torch.cat(
            [checkpoint.pop(key) for at in sources(layer) if (key := f"{at}.{kind}") in checkpoint]
        )
    assert not checkpoint, f"the peer has no place for {list(checkpoint)}"
    peer.load_state_dict(weights)
    return peer


def parameters(model_class, *arguments, **options):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in model_class(*arguments, **options).parameters())


class Peer(unittest.TestCase):
    @torch.no_grad()
    def check(self, reference, config):
        torch.manual_seed(0)
        for name, parameter in reference.named_parameters():
            is_gain = "attn.norm" in name
            parameter.normal_(float(is_gain), 0.3 if parameter.dim() == 1 else parameter.shape[1] ** -0.5)
        latent, text = torch.randn(GRID[0] * GRID[1], config.channels), torch.randn(TEXT_TOKENS, config.text_width)
        pooled = torch.randn(config.pooled_width)

        axes = 3 if config.is_flux1 else 4
        image_ids = torch.tensor([[0.0, row, col, 0][:axes] for row in range(GRID[0]) for col in range(GRID[1])])
        text_ids = torch.tensor([[0.0, 0, 0, index][:axes] for index in range(TEXT_TOKENS)])
        extra = {"pooled_projections": pooled[None], "guidance": torch.tensor([GUIDANCE])} if config.is_flux1 else {}
        expected = reference(
            hidden_states=latent[None],
            encoder_hidden_states=text[None],
            timestep=torch.tensor([SIGMA]),
            img_ids=image_ids,
            txt_ids=text_ids,
            **extra,
        ).sample[0]

        peer = peer_of(reference, config)
        velocity = peer(latent, peer.prepare(text, pooled, GRID, SIGMA, GUIDANCE))
        self.assertLess((velocity - expected).norm() / expected.norm(), 1e-4)

    def test_flux1_dev_matches_diffusers(self):
        reference = FluxTransformer2DModel(**SIZES, pooled_projection_dim=24, guidance_embeds=True)
        self.check(reference, Config(True, 256, 2, 3, 48, 24))

    def test_klein_matches_diffusers(self):
        self.check(Flux2Transformer2DModel(**SIZES, guidance_embeds=False), Config(False, 256, 2, 3, 48))

    def test_the_timed_models_have_the_published_sizes(self):
        dev = parameters(FluxTransformer2DModel, guidance_embeds=True)
        self.assertEqual(parameters(Transformer, MODELS["flux-dev"]), dev)
        # The published file has 7,751,109,744 bytes, which are its header and two for each weight.
        self.assertAlmostEqual(parameters(Transformer, MODELS["flux2-klein"]), 7_751_109_744 / 2, delta=20_000)
