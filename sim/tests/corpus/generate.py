"""Regenerates the conformance cases; needs no GPU. See README.md."""

import os
import sys
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import four_bit
import gluon_kernels
import numpy as np
import triton
import triton.language as tl
from writer import DTYPES, EXACT, FILL, Argument, Buffer, Tensor, compile_cuda, compile_triton, write_case

Rng: TypeAlias = np.random.Generator

# Kernels


@triton.jit
def matmul(
    A: tl.tensor,
    B: tl.tensor,
    OUT: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    B_NK: tl.constexpr,
    MASK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    acc = tl.zeros((BM, BN), ACC)
    for k0 in range(0, K, BK):
        ka = k0 + tl.arange(0, BK)[None, :]
        kb = k0 + tl.arange(0, BK)[:, None]
        pa = A + m * K + ka
        pb = B + n * K + kb if B_NK else B + kb * N + n
        if MASK:
            a = tl.load(pa, (m < M) & (ka < K), 0.0)
            b = tl.load(pb, (n < N) & (kb < K), 0.0)
        else:
            a = tl.load(pa)
            b = tl.load(pb)
        acc = tl.dot(a, b, acc, out_dtype=ACC)
    tl.store(OUT + m * stride + n, acc.to(OUT.dtype.element_ty), (m < M) & (n < N))


@triton.jit
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    live: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    acc: tl.tensor,
    scale: tl.tensor,
) -> Any:
    s = tl.where(live, tl.dot(q, k.T) * scale, float("-inf"))
    new_top = tl.maximum(top, tl.max(s, 1))
    p = tl.exp2(s - new_top[:, None])
    keep = tl.exp2(top - new_top)
    return new_top, total * keep + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, acc * keep[:, None])


@triton.jit
def attention(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    OUT: tl.tensor,
    SQ: tl.tensor,
    SK: tl.tensor,
    scale: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    D: tl.constexpr,
) -> None:
    h = tl.program_id(1)
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    d = tl.arange(0, D)[None, :]
    q = tl.load(Q + (h * SQ + m) * D + d, m < SQ, 0.0)
    top = tl.full((BM,), float("-inf"), tl.float32)
    total, acc = tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for n0 in range(0, SK, BN):
        n = n0 + tl.arange(0, BN)
        at = (h * SK + n[:, None]) * D + d
        k, v = tl.load(K + at, n[:, None] < SK, 0.0), tl.load(V + at, n[:, None] < SK, 0.0)
        top, total, acc = attend(q, k, v, n[None, :] < SK, top, total, acc, scale)
    tl.store(OUT + (h * SQ + m) * D + d, (acc / total[:, None]).to(q.dtype), m < SQ)


@triton.jit
def convert(
    X: tl.tensor,
    E: tl.tensor,
    BF: tl.tensor,
    H: tl.tensor,
    E4: tl.tensor,
    E5: tl.tensor,
    S8: tl.tensor,
    WIDE: tl.tensor,
    BN: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BN + tl.arange(0, BN)
    x = tl.load(X + i)
    tl.store(BF + i, x.to(tl.bfloat16))
    tl.store(H + i, x.to(tl.float16))
    tl.store(E4 + i, x.to(tl.float8e4nv))
    tl.store(E5 + i, x.to(tl.float8e5))
    tl.store(S8 + i, tl.minimum(tl.maximum(x, -127.0), 127.0).to(tl.int8))
    tl.store(WIDE + i, tl.load(E + i).to(tl.bfloat16))


# Inputs and mathematical definitions


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    return values.astype(DTYPES[dtype]).astype(np.float64)


def operand(rng: Rng, dtype: str, shape: tuple[int, int], exact: bool) -> np.ndarray:
    if dtype == "s8":
        return rng.integers(-128, 128, shape).astype(np.float64)
    if exact:  # so few bits that a narrow accumulator or output loses nothing
        return rng.integers(-4, 5, shape) / 2
    return rounded(rng.standard_normal(shape), dtype)


def matmul_case(
    sm: int,
    dtype: str,
    size: tuple[int, int, int],
    tile: tuple[int, int, int],
    folder: Path,
    rng: Rng,
    b_nk: bool = True,
    acc: str = "f32",
    out: str = "f32",
    pad: int = 0,
    warps: int = 4,
) -> None:
    (m, n, k), (bm, bn, bk) = size, tile
    exact = out != "f32"
    a, b = operand(rng, dtype, (m, k), exact), operand(rng, dtype, (k, n), exact)
    product = np.full((m, (n + pad) * np.dtype(DTYPES[out]).itemsize), FILL, np.uint8).view(DTYPES[out])
    product[:, :n] = (a @ b).astype(DTYPES[out])
    inputs = [Buffer("a", dtype, a), Buffer("b", dtype, b.T if b_nk else b)]
    arguments: list[Argument] = [
        *inputs,
        Buffer("out", out, product, EXACT if exact else (5e-4, 1e-5)),
        m,
        n,
        k,
        n + pad,
    ]
    accumulator = {"f32": tl.float32, "f16": tl.float16, "s32": tl.int32}[acc]
    ragged = bool(m % bm or n % bn or k % bk)
    constants = {"BM": bm, "BN": bn, "BK": bk, "B_NK": b_nk, "MASK": ragged, "ACC": accumulator}
    about = f"{dtype} matmul {m}x{n}x{k}, tile {bm}x{bn}x{bk}, A[M,K] B[{'N,K' if b_nk else 'K,N'}], {out} out"
    grid = [triton.cdiv(m, bm), triton.cdiv(n, bn), 1]
    write_case(folder, compile_triton(sm, matmul, arguments, constants, warps), grid, arguments, about)


def attention_case(folder: Path, rng: Rng) -> None:
    queries, keys, head = 64, 90, 64
    shapes = ((queries, 2), (keys, 1), (keys, 1))
    q, k, v = (rounded(rng.standard_normal((1, rows, head)) * gain, "bf16") for rows, gain in shapes)
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(head)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    # The kernel rounds its probabilities to BF16.
    out = Buffer("out", "bf16", weights / weights.sum(-1, keepdims=True) @ v, (6e-3, 2**-7))
    inputs = [Buffer("q", "bf16", q), Buffer("k", "bf16", k), Buffer("v", "bf16", v)]
    arguments: list[Argument] = [*inputs, out, queries, keys, float(np.log2(np.e) / np.sqrt(head))]
    kernel = compile_triton(120, attention, arguments, {"BM": 64, "BN": 32, "D": head}, 4)
    about = f"bf16 attention, 1 x {queries} queries x {keys} keys, head {head}, tile 64x32"
    write_case(folder, kernel, [1, 1, 1], arguments, about)


def tile_case(
    sm: int,
    dtype: str,
    size: tuple[int, int, int],
    folder: Path,
    rng: Rng,
    b_nk: bool = True,
    a_held: bool = False,
    blocks: int = 1,
    read: str = "32x32b",
) -> None:
    """One tile by wgmma or tcgen05, in and out through TMA. A `held` A is in registers or in tensor memory."""
    m, n, k = size
    a, b = operand(rng, dtype, (m, k), exact=True), operand(rng, dtype, (k, n), exact=True)
    out, sums = ("s32", tl.int32) if dtype == "s8" else ("bf16", tl.float32)
    by_rows, whole = ([[1, 0]], [[0, 0]]) if blocks == 2 else ([], [])
    arguments: list[Argument] = [
        Tensor(Buffer("a", dtype, a), [m, k], by_rows),
        Tensor(Buffer("b", dtype, b.T if b_nk else b), [n, k] if b_nk else [k, n], whole if sm == 90 else by_rows),
        Tensor(Buffer("out", out, a @ b, EXACT), [m, n], by_rows),
    ]
    constants = {"B_NK": b_nk, "A_HELD": a_held, "SUMS": sums} | ({} if sm == 90 else {"READ": read})
    function = gluon_kernels.wgmma if sm == 90 else gluon_kernels.tcgen05
    about = f"{dtype} tile {m}x{n}x{k} by {blocks} block(s), A[M,K] B[{'N,K' if b_nk else 'K,N'}], {out} out"
    write_case(folder, compile_triton(sm, function, arguments, constants, 4, blocks), [blocks, 1, 1], arguments, about)


def halo_case(folder: Path, rng: Rng) -> None:
    image = rounded(rng.standard_normal((6, 13, 56)), "bf16")
    box = Buffer("out", "bf16", np.pad(image, ((1, 1), (2, 1), (0, 8))), EXACT)
    arguments: list[Argument] = [Tensor(Buffer("image", "bf16", image), [8, 16, 64]), box, -1, -2]
    about = "a box of 8 x 16 pixels of 64 channels that starts at (-1, -2) and overhangs its image on every side"
    write_case(folder, compile_triton(90, gluon_kernels.halo, arguments, {}, 4), [1, 1, 1], arguments, about)


def convert_case(folder: Path, rng: Rng) -> None:
    e4m3 = np.arange(127, dtype=np.uint8).view(DTYPES["e4m3"]).astype(np.float64)
    ties = [(e4m3[1:] + e4m3[:-1]) / 2, 1 + np.arange(1, 16) / 256, 1 + np.arange(1, 16) / 2048]
    edges = np.concatenate([*ties, [2.0**-25, 3 * 2.0**-25, 0, 448, 464, 465, 57344, 61440, 65504, 65520, 1e6]])
    positive = np.concatenate([edges, 2 ** rng.uniform(-26, 10, 512 - len(edges))]).astype(np.float32)
    x = rng.permutation(np.concatenate([positive, -positive]))
    codes = np.arange(1024).astype(np.uint8)
    e = rng.permutation(np.where(codes & 127 == 127, 0, codes).astype(np.uint8)).view(DTYPES["e4m3"])
    outputs = {"bf16": x, "f16": x, "e4m3": x.clip(-448, 448), "e5m2": x.clip(-57344, 57344)}
    outputs["s8"] = np.trunc(x.clip(-127, 127))
    arguments: list[Argument] = [Buffer("x", "f32", x), Buffer("e", "e4m3", e)]
    arguments += [Buffer(f"to_{dtype}", dtype, values, EXACT) for dtype, values in outputs.items()]
    arguments.append(Buffer("e_to_bf16", "bf16", e.astype(np.float32), EXACT))
    about = "f32 to bf16/f16/e4m3/e5m2/s8 (ties, subnormals, saturation); every finite e4m3 to bf16"
    with np.errstate(over="ignore"):
        write_case(folder, compile_triton(89, convert, arguments, {"BN": 512}, 4), [2, 1, 1], arguments, about)


def collatz_steps(value: int) -> int:
    steps = 0
    while value != 1:
        value, steps = 3 * value + 1 if value % 2 else value // 2, steps + 1
    return steps


def switch_result(value: int, steps: int) -> int:
    return [
        steps * 7 - value,
        -((value + 5) // (steps % 9 + 1)),
        sum(i * i ^ steps for i in range(value % 11)),
        value.bit_count() + 32 - value.bit_length(),
    ][value % 4]


def divergent_case(folder: Path, rng: Rng) -> None:
    x = rng.integers(1, 3000, 150)
    steps = np.array([collatz_steps(int(value)) for value in x])
    odd = np.pad(steps % 2, (0, 42)).reshape(6, 32)
    arguments: list[Argument] = [
        Buffer("x", "u32", x),
        Buffer(
            "y", "s32", [switch_result(int(value), int(count)) for value, count in zip(x, steps, strict=False)], EXACT
        ),
        Buffer("ballot", "u32", (odd << np.arange(32)).sum(1), EXACT),
        Buffer("hist", "u32", np.bincount(steps % 16, minlength=16), EXACT, fill=0),
        len(x),
    ]
    about = "per-lane loop counts, switch, reconvergence, early exit, atomics"
    write_case(folder, compile_cuda("divergent", [96, 1, 1]), [2, 1, 1], arguments, about)


def local_case(folder: Path, rng: Rng) -> None:
    x = rng.integers(-30000, 30000, (80, 24))
    rows = np.sort(x, 1)
    hashes = [sum(int(v) * 6364136223846793005 ** (23 - i) for i, v in enumerate(row)) % 2**64 for row in rows]
    arguments: list[Argument] = [
        Buffer("x", "s32", x),
        Buffer("sorted", "s32", rows + np.array([3, -1, 4, -1, 5, -9, 2, -6] * 3), EXACT),
        Buffer("hash", "u64", np.array(hashes, np.uint64), EXACT),
        24,
    ]
    about = "insertion sort in local memory through a call; constant table; 2-D block, partial warp"
    write_case(folder, compile_cuda("local_arrays", [8, 5, 1]), [1, 1, 2], arguments, about)


CASES: dict[str, Callable[[Path, Rng], None]] = {
    "sm86_mm_bf16_small": partial(matmul_case, 86, "bf16", (32, 16, 64), (16, 8, 16), warps=1),
    "sm86_mm_bf16_ragged": partial(matmul_case, 86, "bf16", (70, 45, 112), (64, 32, 32), pad=3),
    "sm86_mm_f16_acc16": partial(matmul_case, 86, "f16", (64, 32, 96), (64, 32, 32), acc="f16", out="f16"),
    "sm86_mm_s8_kn": partial(
        matmul_case, 86, "s8", (32, 32, 128), (32, 32, 32), b_nk=False, acc="s32", out="s32", warps=2
    ),
    "sm89_convert": convert_case,
    "sm89_cuda_divergent": divergent_case,
    "sm89_cuda_local": local_case,
    "sm90_tma_halo": halo_case,
    "sm90_wgmma_bf16": partial(tile_case, 90, "bf16", (64, 256, 64)),
    "sm90_wgmma_e4m3": partial(tile_case, 90, "e4m3", (64, 32, 128)),
    "sm90_wgmma_s8": partial(tile_case, 90, "s8", (64, 32, 128)),
    "sm90_wgmma_held_kn": partial(tile_case, 90, "bf16", (64, 128, 128), b_nk=False, a_held=True),
    "sm90_wgmma_multicast": partial(tile_case, 90, "bf16", (128, 64, 64), blocks=2),
    "sm100_tcgen05_bf16": partial(tile_case, 100, "bf16", (128, 256, 64)),
    "sm100_tcgen05_e4m3": partial(tile_case, 100, "e4m3", (64, 64, 128)),
    "sm100_tcgen05_s8": partial(tile_case, 100, "s8", (128, 32, 128)),
    "sm100_tcgen05_held_kn": partial(tile_case, 100, "bf16", (128, 128, 64), b_nk=False, a_held=True),
    "sm100_tcgen05_pair": partial(tile_case, 100, "bf16", (256, 128, 64), blocks=2, read="16x256b"),
    "sm120_mm_bf16": partial(matmul_case, 120, "bf16", (64, 64, 128), (64, 64, 32), b_nk=False, out="bf16"),
    "sm120_attn_bf16": attention_case,
    **four_bit.CASES,
}


def main(out_dir: str, *name_parts: str) -> None:
    os.environ.update(TRITON_DISABLE_LINE_INFO="1", TRITON_DEFAULT_FP_FUSION="1")
    for name, make in CASES.items():
        if not name_parts or any(part in name for part in name_parts):
            make(Path(out_dir) / name, np.random.default_rng(zlib.crc32(name.encode())))
            print(name, flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: generate.py OUT_DIR [NAME_PART ...]")
    main(*sys.argv[1:])
