// These wrap sm_90a's warpgroup MMAs, in which four warps multiply 64 rows asynchronously.
//
// Warp w has rows 16w to 16w + 15 of the result, as a row of `mma.sync` accumulators. Operands in shared memory are
// given by descriptors. Each instruction takes 32 bytes of K.
#pragma once

#include "mma/accumulator_tile.cuh"
#include "ptx/operands.cuh"

namespace ptx {

// This fence must come between a thread's own use of registers and the MMAs that take them.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `Pending` committed groups are still running.
template <int Pending>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

#define ACCUM_AT(i) accum[(i) / 4].r[(i) % 4]
#define WIDE_ACCUM_AT(i) accum[(i) / 64][(i) % 64 / 4].r[(i) % 4]

// The compiler does not know that MMAs are asynchronous. This stops it moving register uses across a fence or a wait.
DEVICE void fence_operand(AccumulatorTile& accum) { asm volatile("" : PTX_64("+f", ACCUM_AT, 0)::"memory"); }
DEVICE void fence_operand(AccumulatorTileOf<Format::kInt8>& accum) {
    asm volatile("" : PTX_64("+r", ACCUM_AT, 0)::"memory");
}
DEVICE void fence_operand(FragmentA& a) {
    asm volatile("" : "+r"(a.r[0]), "+r"(a.r[1]), "+r"(a.r[2]), "+r"(a.r[3])::"memory");
}

#define WGMMA_128(c, types, tail)                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128" types " {" PTX_SLOTS_0_TO_63 "}, %64, %65, 1" tail ";" \
                 : PTX_64(c, ACCUM_AT, 0)                                                                      \
                 : "l"(a), "l"(b))

#define WGMMA_256(c, types, tail)                                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256" types " {" PTX_SLOTS_0_TO_127 "}, %128, %129, 1" tail ";" \
                 : PTX_64(c, WIDE_ACCUM_AT, 0), PTX_64(c, WIDE_ACCUM_AT, 64)                                      \
                 : "l"(a), "l"(b))

#define WGMMA_IN_FORMAT(WGMMA)                                                          \
    if constexpr (F == Format::kBf16) WGMMA("+f", "k16.f32.bf16.bf16", ", 1, 1, 0, 0"); \
    if constexpr (F == Format::kFp8) WGMMA("+f", "k32.f32.e4m3.e4m3", ", 1, 1");        \
    if constexpr (F == Format::kInt8) WGMMA("+r", "k32.s32.s8.s8", "")

// Computes accum += a b^T, for 128 rows of b.
template <Format F>
DEVICE void wgmma(AccumulatorTileOf<F>& accum, u64 a, u64 b) {
    WGMMA_IN_FORMAT(WGMMA_128);
}

// This form takes 256 rows of b.
template <Format F>
DEVICE void wgmma(AccumulatorTileOf<F> (&accum)[2], u64 a, u64 b) {
    WGMMA_IN_FORMAT(WGMMA_256);
}

// Computes accum = a b^T, in BF16.
DEVICE void wgmma_overwrite(AccumulatorTile& accum, u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" PTX_SLOTS_0_TO_63
                 "}, %64, %65, 0, 1, 1, 0, 0;"
                 : PTX_64("=f", ACCUM_AT, 0)
                 : "l"(a), "l"(b));
}

// Computes accum += a b in BF16, where a is in registers and b is [K][N].
DEVICE void wgmma_transposed(AccumulatorTile& accum, const FragmentA& a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" PTX_SLOTS_0_TO_63
                 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : PTX_64("+f", ACCUM_AT, 0)
                 : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "l"(b));
}

// Computes accum = a b^T, in INT8.
DEVICE void wgmma_overwrite(AccumulatorTileOf<Format::kInt8>& accum, u64 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" PTX_SLOTS_0_TO_63 "}, %64, %65, 0;"
                 : PTX_64("=r", ACCUM_AT, 0)
                 : "l"(a), "l"(b));
}

#define WGMMA_U8(c, accumulates)                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.u8.u8 {" PTX_SLOTS_0_TO_63 \
                 "}, {%64, %65, %66, %67}, %68, " accumulates ";"                        \
                 : PTX_64(c, ACCUM_AT, 0)                                                \
                 : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "l"(b))

// These compute accum += a b^T and accum = a b^T for unsigned bytes, where a is in registers.
DEVICE void wgmma_u8(AccumulatorTileOf<Format::kInt8>& accum, const FragmentA& a, u64 b) { WGMMA_U8("+r", "1"); }
DEVICE void wgmma_u8_overwrite(AccumulatorTileOf<Format::kInt8>& accum, const FragmentA& a, u64 b) {
    WGMMA_U8("=r", "0");
}

#undef ACCUM_AT
#undef WIDE_ACCUM_AT

}  // namespace ptx
