"""The transformers of FLUX.1 and FLUX.2 in plain PyTorch, as a peer to time fluxcore against.

It is written to be fast in PyTorch: Q, K and V are one layer, and a single block's MLP joins them. Like fluxcore, it
computes the text projection, the rotary table and the modulation before the step that is timed.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_SIZE = 128
EPSILON = 1e-6
EMBEDDING_SIZE = 256


@dataclass(frozen=True)
class Config:
    """FLUX.1 has biases, a GELU MLP, pooled text, guidance and a modulation for each block. Klein has none of them."""

    is_flux1: bool
    width: int
    double_blocks: int
    single_blocks: int
    text_width: int
    pooled_width: int = 0

    @property
    def channels(self) -> int:
        return 64 if self.is_flux1 else 128

    @property
    def mlp_width(self) -> int:
        return (4 if self.is_flux1 else 3) * self.width

    @property
    def mlp_inputs(self) -> int:
        return self.mlp_width if self.is_flux1 else 2 * self.mlp_width

    def linear(self, inputs: int, outputs: int) -> nn.Linear:
        return nn.Linear(inputs, outputs, bias=self.is_flux1)

    def activate(self, x: Tensor) -> Tensor:
        if self.is_flux1:
            return functional.gelu(x, approximate="tanh")
        gate, value = x.chunk(2, -1)
        return functional.silu(gate) * value


MODELS = {
    "flux-dev": Config(True, width=3072, double_blocks=19, single_blocks=38, text_width=4096, pooled_width=768),
    "flux2-klein": Config(False, width=3072, double_blocks=5, single_blocks=20, text_width=7680),
}


class Context(NamedTuple):
    """All that does not depend on the latent."""

    text: Tensor
    rope: Tensor
    double_modulations: list[tuple[Tensor, Tensor]]  # of the text, then of the image
    single_modulations: list[Tensor]
    last_modulation: Tensor


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=EPSILON) * (1 + scale) + shift


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    (even, odd), (cos, sin) = x.float().unflatten(-1, (-1, 2)).unbind(-1), rope[:, None].unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, rope: Tensor) -> Tensor:
    """From three of [tokens][heads][HEAD_SIZE] to [tokens][width]."""
    q, k, v = (x[None].transpose(1, 2) for x in (rotate(q, rope), rotate(k, rope), v))
    return functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)


class Heads(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query_norm, self.key_norm = nn.RMSNorm(HEAD_SIZE, EPSILON), nn.RMSNorm(HEAD_SIZE, EPSILON)

    def forward(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = qkv.unflatten(-1, (3, -1, HEAD_SIZE)).unbind(1)
        return self.query_norm(q), self.key_norm(k), v


class Stream(nn.Module):
    """Half of a double block."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.heads = config, Heads()
        self.qkv = config.linear(config.width, 3 * config.width)
        self.attention_out = config.linear(config.width, config.width)
        self.mlp_in = config.linear(config.width, config.mlp_inputs)
        self.mlp_out = config.linear(config.mlp_width, config.width)

    def project(self, x: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shift, scale = modulation.chunk(6)[:2]
        return self.heads(self.qkv(modulate(x, shift, scale)))

    def finish(self, x: Tensor, attended: Tensor, modulation: Tensor) -> Tensor:
        attention_gate, shift, scale, mlp_gate = modulation.chunk(6)[2:]
        x = x + attention_gate * self.attention_out(attended)
        return x + mlp_gate * self.mlp_out(self.config.activate(self.mlp_in(modulate(x, shift, scale))))


class DoubleBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.text, self.image = Stream(config), Stream(config)

    def forward(
        self, text: Tensor, image: Tensor, modulations: tuple[Tensor, Tensor], rope: Tensor
    ) -> tuple[Tensor, Tensor]:
        of_text, of_image = self.text.project(text, modulations[0]), self.image.project(image, modulations[1])
        q, k, v = (torch.cat([of_text[part], of_image[part]]) for part in range(3))
        to_text, to_image = attend(q, k, v, rope).split([len(text), len(image)])
        return self.text.finish(text, to_text, modulations[0]), self.image.finish(image, to_image, modulations[1])


class SingleBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.heads = config, Heads()
        self.qkv_and_mlp = config.linear(config.width, 3 * config.width + config.mlp_inputs)
        self.out = config.linear(config.width + config.mlp_width, config.width)

    def forward(self, x: Tensor, modulation: Tensor, rope: Tensor) -> Tensor:
        shift, scale, gate = modulation.chunk(3)
        qkv, mlp = self.qkv_and_mlp(modulate(x, shift, scale)).tensor_split([3 * self.config.width], -1)
        q, k, v = self.heads(qkv)
        return x + gate * self.out(torch.cat([attend(q, k, v, rope), self.config.activate(mlp)], -1))


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, width = config, config.width

        def embedder(inputs: int) -> nn.Module:
            return nn.Sequential(config.linear(inputs, width), nn.SiLU(), config.linear(width, width))

        def modulators(blocks: int, vectors: int) -> nn.ModuleList:
            return nn.ModuleList(config.linear(width, vectors * width) for _ in range(blocks if config.is_flux1 else 1))

        self.image_in, self.text_in = config.linear(config.channels, width), config.linear(config.text_width, width)
        self.time_in = embedder(EMBEDDING_SIZE)
        if config.is_flux1:
            self.guidance_in, self.pooled_in = embedder(EMBEDDING_SIZE), embedder(config.pooled_width)
        self.text_modulators = modulators(config.double_blocks, 6)
        self.image_modulators = modulators(config.double_blocks, 6)
        self.single_modulators = modulators(config.single_blocks, 3)
        self.last_modulator = config.linear(width, 2 * width)
        self.double_blocks = nn.ModuleList(DoubleBlock(config) for _ in range(config.double_blocks))
        self.single_blocks = nn.ModuleList(SingleBlock(config) for _ in range(config.single_blocks))
        self.image_out = config.linear(width, config.channels)

    def prepare(self, text: Tensor, pooled: Tensor, grid: tuple[int, int], sigma: float, guidance: float) -> Context:
        """`grid` is the image's rows and columns of tokens. Klein ignores `pooled` and `guidance`."""
        vector = self.time_in(embed(sigma).to(text))
        if self.config.is_flux1:
            vector = vector + self.guidance_in(embed(guidance).to(text)) + self.pooled_in(pooled)
        vector = functional.silu(vector)

        def each(modulators: nn.ModuleList, blocks: int) -> list[Tensor]:
            return [modulator(vector) for modulator in modulators] * (blocks // len(modulators))

        doubles = (each(own, self.config.double_blocks) for own in (self.text_modulators, self.image_modulators))
        return Context(
            self.text_in(text),
            rotary_table(self.config, len(text), grid).to(text.device),
            list(zip(*doubles, strict=True)),
            each(self.single_modulators, self.config.single_blocks),
            self.last_modulator(vector),
        )

    def forward(self, latent: Tensor, context: Context) -> Tensor:
        """The velocity of a latent of [tokens][channels]."""
        text, image = context.text, self.image_in(latent)
        for block, modulations in zip(self.double_blocks, context.double_modulations, strict=True):
            text, image = block(text, image, modulations, context.rope)
        x = torch.cat([text, image])
        for block, modulation in zip(self.single_blocks, context.single_modulations, strict=True):
            x = block(x, modulation, context.rope)
        scale, shift = context.last_modulation.chunk(2)
        return self.image_out(modulate(x[len(text) :], shift, scale))


def embed(value: float) -> Tensor:
    half = EMBEDDING_SIZE // 2
    angles = 1000 * value * torch.exp(-math.log(10_000) * torch.arange(half) / half)
    return torch.cat([angles.cos(), angles.sin()])


def rotary_table(config: Config, text_tokens: int, grid: tuple[int, int]) -> Tensor:
    """[tokens][HEAD_SIZE / 2][cosine, sine]. A position is time, row, column and, in FLUX.2, the place in the text."""
    positions = torch.zeros(text_tokens + grid[0] * grid[1], 4, dtype=torch.float64)
    positions[:text_tokens, 3] = torch.arange(text_tokens)
    positions[text_tokens:, 1:3] = torch.cartesian_prod(*map(torch.arange, grid))
    base, axes = (10_000, (16, 56, 56)) if config.is_flux1 else (2000, (32, 32, 32, 32))
    frequencies = (base ** -(torch.arange(0, size, 2, dtype=torch.float64) / size) for size in axes)
    angles = torch.cat([positions[:, axis, None] * own for axis, own in enumerate(frequencies)], -1)
    return torch.stack([angles.cos(), angles.sin()], -1).float()
