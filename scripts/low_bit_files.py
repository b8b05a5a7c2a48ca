"""Rounds a small model's matrices to each low-bit format, by the nearest code and with no calibration data.

Published SVDQuant files also have smoothing factors from sample activations, so they should do better than these.
"""

import json
from collections.abc import Callable

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
RANK = 32


def convert(state: Tensors, pack: Callable[[Tensor], Tensors], is_wanted: Callable[[str], bool]) -> Tensors:
    """Replaces the weight of each wanted layer by what `pack` makes of it."""
    stored: Tensors = {}
    for name, tensor in state.items():
        layer = name.removesuffix(".weight")
        if tensor.ndim == 2 and is_wanted(layer):
            stored |= {f"{layer}.{leaf}": part.contiguous() for leaf, part in pack(tensor.float()).items()}
        else:
            stored[name] = tensor
    return stored


def nvfp4(weight: Tensor) -> Tensors:
    """ComfyUI's layout. With no `input_scale`, each row of activations takes its own."""
    outer = weight.abs().max() / (6 * 448)
    codes, scales = _to_e2m1(weight / outer)
    # Row 32 j + i of a band goes to word j of chunk i.
    tiles = scales.view(torch.uint8).view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    tensors = {"weight": _bytes_of(codes[:, 0::2], codes[:, 1::2]), "weight_scale": tiles.reshape(scales.shape)}
    return tensors | {"weight_scale_2": outer, "comfy_quant": _as_tensor({"format": "nvfp4"})}


def int8_convrot(weight: Tensor) -> Tensors:
    group = 256 if weight.shape[1] % 256 == 0 else 64
    matrix = four = (torch.ones(4, 4) - 2 * torch.eye(4).fliplr()) / 2
    while len(matrix) < group:
        matrix = torch.kron(four, matrix)
    rotated = (weight.view(-1, group) @ matrix).view_as(weight)
    scales = _largest(rotated, weight.shape[1]) / 127
    description = _as_tensor({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group})
    return {"weight": (rotated / scales).round().to(torch.int8), "weight_scale": scales, "comfy_quant": description}


def svdquant(weight: Tensor, is_fp4: bool) -> Tensors:
    """Nunchaku Lite's layout. Each tensor's axes are split as Nunchaku's lanes take them, and then reordered."""
    rows, cols = weight.shape
    left, strengths, right = torch.linalg.svd(weight, full_matrices=False)
    up, down = (left[:, :RANK] * strengths[:RANK]).bfloat16(), right[:RANK].bfloat16()
    rest = weight - up.float() @ down.float()
    if is_fp4:
        outer = (rest.abs().max() / (6 * 448)).bfloat16()
        codes, scales = _to_e2m1(rest / outer.float())
        lanes = scales.view(torch.uint8).view(-1, 4, 4, 8, cols // 64, 4).permute(0, 4, 3, 2, 1, 5)
        tensors = {"wscales": lanes.reshape(-1, rows).view(torch.float8_e4m3fn), "wtscale": outer[None]}
    else:
        scales = (_largest(rest, 64) / 7).bfloat16()
        codes = (rest / scales.float().repeat_interleave(64, 1)).round().clamp(-8, 7).long() & 15
        tensors = {"wscales": scales.view(-1, 8, 2, 4, 2, cols // 64).permute(0, 5, 1, 3, 2, 4).reshape(-1, rows)}
    nibbles = codes.view(-1, 8, 2, 8, cols // 64, 2, 4, 8).permute(0, 4, 1, 3, 6, 2, 5, 7).reshape(rows, cols)
    return tensors | {
        "qweight": _bytes_of(nibbles[:, 1::2], nibbles[:, 0::2]).view(torch.int8),
        "smooth_factor": torch.ones(cols, dtype=torch.bfloat16),
        "proj_up": up.view(-1, 2, 8, RANK // 16, 2, 4, 2).permute(0, 3, 2, 5, 1, 4, 6).reshape(rows, RANK),
        "proj_down": down.reshape(RANK // 16, 2, 8, -1, 2, 4, 2).permute(3, 0, 2, 5, 1, 4, 6).reshape(cols, RANK),
    }


def _largest(matrix: Tensor, run: int) -> Tensor:
    return matrix.view(len(matrix), -1, run).abs().amax(2).clamp(min=1e-20)


def _to_e2m1(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = (_largest(matrix, 16) / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    values = matrix / scales.float().repeat_interleave(16, 1)
    return (values.abs()[..., None] - E2M1).abs().argmin(2) + 8 * (values < 0), scales


def _bytes_of(high: Tensor, low: Tensor) -> Tensor:
    return (16 * high + low).to(torch.uint8)


def _as_tensor(description: dict[str, object]) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(description), "ascii"), dtype=torch.uint8)
