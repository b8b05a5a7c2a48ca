"""The cases for 4-bit MMAs and conversions."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import gluon_kernels
import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from writer import EXACT, Argument, Buffer, Kernel, Tensor, compile_cuda, compile_triton, write_case

Rng: TypeAlias = np.random.Generator
E2M1 = ml_dtypes.float4_e2m1fn


@triton.jit
def scaled_matmul(
    A: tl.tensor,
    B: tl.tensor,
    A_SCALES: tl.tensor,
    B_SCALES: tl.tensor,
    OUT: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    m, n = tl.arange(0, M)[:, None], tl.arange(0, N)[:, None]
    pair, block = tl.arange(0, K // 2)[None, :], tl.arange(0, K // 16)[None, :]
    a, a_scales = tl.load(A + m * (K // 2) + pair), tl.load(A_SCALES + m * (K // 16) + block)
    b, b_scales = tl.load(B + n * (K // 2) + pair), tl.load(B_SCALES + n * (K // 16) + block)
    tl.store(OUT + m * N + n.T, tl.dot_scaled(a, a_scales, "e2m1", b.T, b_scales, "e2m1"))


def packed(codes: np.ndarray) -> np.ndarray:
    """Two codes share a byte, and the first is the lower."""
    return np.asarray(codes[..., 0::2] & 15 | (codes[..., 1::2] & 15) << 4, np.uint8)


def decoded(codes: np.ndarray) -> np.ndarray:
    return codes.astype(np.uint8).view(E2M1).astype(np.float64)


@dataclass
class Fp4Matrix:
    name: str
    codes: np.ndarray
    scales: np.ndarray

    @staticmethod
    def random(name: str, rng: Rng, lines: int, depth: int, block: int = 16) -> "Fp4Matrix":
        """The scales are so short that FP32 holds every sum exactly."""
        shape = (lines, depth // block)
        scales = rng.integers(1, 16, shape) / 4 if block == 16 else 2.0 ** rng.integers(-2, 2, shape)
        return Fp4Matrix(name, rng.integers(0, 16, (lines, depth)), scales)

    @property
    def block(self) -> int:
        return int(self.codes.shape[1] // self.scales.shape[1])

    def values(self) -> np.ndarray:
        return np.asarray(decoded(self.codes) * self.scales.repeat(self.block, 1))

    def code_buffer(self) -> Buffer:
        return Buffer(self.name, "u8", packed(self.codes))

    def scale_buffer(self, tiled: bool = False) -> Buffer:
        scales = self.scales
        if tiled:  # as cuBLAS stores them, in tiles of 512 bytes
            down, along = scales.shape[0] // 128, scales.shape[1] // 4
            scales = scales.reshape(down, 4, 32, along, 4).transpose(0, 3, 2, 1, 4).reshape(down, along, 2, 256)
        if self.block == 16:
            return Buffer(f"{self.name}_scales", "e4m3", scales)
        return Buffer(f"{self.name}_scales", "u8", np.log2(scales) + 127)


def compile_for(target: str, entry: str, threads: int) -> Kernel:
    flags = [f"-arch={target}", "-DNDEBUG", "--expt-relaxed-constexpr", "-I", os.environ["CUTLASS_HOME"] + "/include"]
    return compile_cuda(entry, [threads, 1, 1], "four_bit.cu", flags)


def nvfp4_arguments(rng: Rng, m: int, n: int, k: int) -> list[Argument]:
    a, b = Fp4Matrix.random("a", rng, m, k), Fp4Matrix.random("b", rng, n, k)
    out = Buffer("out", "f32", a.values() @ b.values().T, EXACT)
    return [a.code_buffer(), b.code_buffer(), a.scale_buffer(), b.scale_buffer(), out]


def mma_case(folder: Path, rng: Rng) -> None:
    arguments = nvfp4_arguments(rng, 32, 32, 128)
    kernel = compile_triton(120, scaled_matmul, arguments, {"M": 32, "N": 32, "K": 128}, 2)
    write_case(folder, kernel, [1, 1, 1], arguments, "nvfp4 tile 32x32x128")


def selectors_case(folder: Path, rng: Rng) -> None:
    about = "nvfp4 tile 32x32x64, with every pair of thread selectors"
    write_case(folder, compile_for("sm_120a", "selectors", 32), [1, 1, 1], nvfp4_arguments(rng, 32, 32, 64), about)


def tcgen05_case(size: tuple[int, int, int], block: int, folder: Path, rng: Rng) -> None:
    (m, n, k), blocks = size, size[0] // 128
    a, b = Fp4Matrix.random("a", rng, m, k, block), Fp4Matrix.random("b", rng, n, k, block)
    by_rows, by_tiles, whole = ([[1, 0]], [[1, 0, 0, 0]], [[0, 0, 0, 0]]) if blocks == 2 else ([], [], [])
    a_scales, b_scales = a.scale_buffer(tiled=True), b.scale_buffer(tiled=True)
    arguments: list[Argument] = [
        Tensor(a.code_buffer(), [m, k // 2], by_rows),
        Tensor(b.code_buffer(), [n, k // 2], by_rows),
        Tensor(a_scales, list(a_scales.values.shape), by_tiles, swizzled=False),
        Tensor(b_scales, list(b_scales.values.shape), whole, swizzled=False),
        Tensor(Buffer("out", "bf16", a.values() @ b.values().T, EXACT), [m, n], by_rows),
    ]
    kernel = compile_triton(100, gluon_kernels.tcgen05_fp4, arguments, {}, 4, blocks)
    about = f"fp4 tile {m}x{n}x{k} by {blocks} block(s), with a scale for each {block} k, bf16 out"
    write_case(folder, kernel, [blocks, 1, 1], arguments, about)


def int4_case(folder: Path, rng: Rng) -> None:
    a, unsigned_a, b = rng.integers(-8, 8, (16, 64)), rng.integers(0, 16, (16, 64)), rng.integers(-8, 8, (8, 64))
    arguments: list[Argument] = [Buffer("a", "s8", a), Buffer("unsigned_a", "s8", unsigned_a), Buffer("b", "s8", b)]
    arguments += [Buffer("out", "s32", a @ b.T, EXACT), Buffer("unsigned_out", "s32", unsigned_a @ b.T, EXACT)]
    about = "s4 and u4 times s4, 16x8x64, in CuTe's fragments"
    write_case(folder, compile_for("sm_80", "int4_products", 32), [1, 1, 1], arguments, about)


def narrow_case(folder: Path, rng: Rng) -> None:
    steps = np.arange(33, dtype=np.float32) / 4
    edges = np.concatenate([steps, np.nextafter(steps, np.float32(9)), np.nextafter(steps, np.float32(0))])
    positive = np.concatenate([edges, 2 ** rng.uniform(-4, 4, 256 - len(edges))]).astype(np.float32)
    x = rng.permutation(np.concatenate([positive, -positive]))
    whole = rng.integers(-20, 20, 256) * rng.choice([1, 1, 17], 256)
    pairs = np.arange(256)
    arguments: list[Argument] = [
        Buffer("x", "f32", x),
        Buffer("whole", "s32", whole),
        Buffer("e2m1", "u8", packed(x.clip(-6, 6).astype(E2M1).view(np.uint8)), EXACT),
        Buffer("back", "f16", decoded(np.stack([pairs % 16, pairs // 16], 1)), EXACT),
        Buffer("s4", "u8", packed(whole.clip(-8, 7)), EXACT),
        Buffer("u4", "u8", packed(whole.clip(0, 15)), EXACT),
        Buffer("s8", "s8", whole[:128].clip(-128, 127), EXACT),
        Buffer("u8", "u8", whole[:128].clip(0, 255), EXACT),
    ]
    about = "f32 to e2m1 (ties, saturation); every pair of e2m1 to f16; s32 packed into s4, u4, s8 and u8"
    write_case(folder, compile_for("sm_120a", "narrow", 256), [1, 1, 1], arguments, about)


CASES: dict[str, Callable[[Path, Rng], None]] = {
    "sm80_cuda_int4": int4_case,
    "sm100_tcgen05_nvfp4": partial(tcgen05_case, (128, 256, 128), 16),
    "sm100_tcgen05_nvfp4_pair": partial(tcgen05_case, (256, 128, 128), 16),
    "sm100_tcgen05_mxfp4": partial(tcgen05_case, (128, 128, 128), 32),
    "sm120_mm_nvfp4": mma_case,
    "sm120_cuda_selectors": selectors_case,
    "sm120_cuda_narrow": narrow_case,
}
