// These wrap sm_100's MMAs, which one thread issues, and the tensor memory that holds their accumulators.
//
// Tensor memory is 128 lanes of 512 words, and an address is `lane << 16 | column`. A warp reaches only lanes 32q to
// 32q + 31, where q is its index modulo 4. `Blocks` is 2 where the two blocks of a cluster share each MMA.
#pragma once

#include "mma/accumulator_tile.cuh"
#include "ptx/async.cuh"
#include "ptx/operands.cuh"

namespace ptx {

// A warp of each block calls this, and the address is stored at `result`.
template <int Blocks>
DEVICE void tmem_allocate(u32 result, u32 columns) {
    asm volatile("tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(result), "r"(columns),
                 "n"(Blocks)
                 : "memory");
    asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(Blocks));
}

template <int Blocks>
DEVICE void tmem_free(u32 address, u32 columns) {
    asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns), "n"(Blocks)
                 : "memory");
}

// A barrier orders work on tensor memory only between these two.
DEVICE void tmem_fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
DEVICE void tmem_fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

#define ACCUM_AT(i) accum[(i) / 4].r[(i) % 4]
#define VALUE_AT(i) values[i]

// Loads 16 lanes of 128 columns as a row of `mma.sync` accumulators, and waits for them.
DEVICE void tmem_load(AccumulatorTile& accum, u32 address) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x16.b32 {" PTX_SLOTS_0_TO_63
                 "}, [%64]; tcgen05.wait::ld.sync.aligned;"
                 : PTX_64("=f", ACCUM_AT, 0)
                 : "r"(address)
                 : "memory");
}

// Loads half as many columns.
DEVICE void tmem_load(Accumulator (&accum)[8], u32 address) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x8.b32 {" PTX_SLOTS_0_TO_31 "}, [%32]; tcgen05.wait::ld.sync.aligned;"
                 : PTX_32("=f", ACCUM_AT, 0)
                 : "r"(address)
                 : "memory");
}

// Loads 128 columns of one lane into each thread, and waits for them.
DEVICE void tmem_load(float (&values)[128], u32 address) {
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x128.b32 {" PTX_SLOTS_0_TO_127
                 "}, [%128]; tcgen05.wait::ld.sync.aligned;"
                 : PTX_64("=f", VALUE_AT, 0), PTX_64("=f", VALUE_AT, 64)
                 : "r"(address)
                 : "memory");
}

DEVICE void tmem_load(u32 (&values)[16], u32 address) {
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x16.b32 {" PTX_SLOTS_0_TO_15 "}, [%16]; tcgen05.wait::ld.sync.aligned;"
                 : PTX_16("=r", VALUE_AT, 0)
                 : "r"(address)
                 : "memory");
}

// Starts to store 16 columns of a lane for each thread.
DEVICE void tmem_store(u32 address, const u32 (&values)[16]) {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x16.b32 [%16], {" PTX_SLOTS_0_TO_15 "};" ::PTX_16("r", VALUE_AT, 0),
                 "r"(address)
                 : "memory");
}

DEVICE void tmem_wait_for_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

#undef ACCUM_AT
#undef VALUE_AT

// This instruction descriptor gives an MMA its types and shape. B is [N][K] unless transposed.
template <Format F, int M, int N, bool TransposedB = false>
constexpr u32 kMmaShape = (F == Format::kInt8 ? 2 : 1) << 4             // D: S32 or F32
                          | (F == Format::kFp8 ? 0 : 1 << 7 | 1 << 10)  // A and B: E4M3, or BF16 or S8 by the kind
                          | TransposedB << 16 | N / 8 << 17 | M / 16 << 24;

#define TCGEN05_MMA(kind)                                                                              \
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %4, 0; tcgen05.mma.cta_group::%5.kind::" kind   \
                 " [%0], %1, %2, %3, adds; }" ::"r"(accum),                                            \
                 "l"(a), "l"(b), "r"(kMmaShape<F, 128 * Blocks, N>), "r"(u32(accumulate)), "n"(Blocks) \
                 : "memory")

// Computes accum = a b^T, or += if `accumulate`, over 32 bytes of K. Each block has 128 rows of a and its share of b.
template <Format F, int N, int Blocks>
DEVICE void tcgen05_mma(u32 accum, u64 a, u64 b, bool accumulate) {
    static_assert(F != Format::kFp4, "that takes scales");
    if constexpr (F == Format::kBf16) TCGEN05_MMA("f16");
    if constexpr (F == Format::kFp8) TCGEN05_MMA("f8f6f4");
    if constexpr (F == Format::kInt8) TCGEN05_MMA("i8");
}

// This form computes a b in BF16, where a is in tensor memory, two values to a word, and b is [K][128].
DEVICE void tcgen05_mma_transposed(u32 accum, u32 a, u64 b, bool accumulate) {
    asm volatile(
        "{ .reg .pred adds; setp.ne.u32 adds, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, adds; }" ::
            "r"(accum),
        "r"(a), "l"(b), "r"(kMmaShape<Format::kBf16, 128, 128, true>), "r"(u32(accumulate))
        : "memory");
}

// Copies a `ScaleTile` from each block's shared memory to its tensor memory, in order with the thread's MMAs.
template <int Blocks>
DEVICE void tmem_copy(u32 address, u64 tile) {
    asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;" ::"r"(address), "l"(tile), "n"(Blocks) : "memory");
}

// This is `tcgen05_mma` for NVFP4. Each block's tensor memory has the scales of its rows of a, and those of all of b.
template <int N, int Blocks>
DEVICE void tcgen05_mma_nvfp4(u32 accum, u64 a, u64 b, u32 a_scales, u32 b_scales, bool accumulate) {
    constexpr u32 kShape = 1 << 7 | 1 << 10  // A and B: E2M1, with E4M3 scales
                           | N / 8 << 17 | 128 * Blocks / 16 << 24;
    asm volatile(
        "{ .reg .pred adds; setp.ne.u32 adds, %6, 0; tcgen05.mma.cta_group::%7.kind::mxf4nvf4.block_scale.block16"
        " [%0], %1, %2, %3, [%4], [%5], adds; }" ::"r"(accum),
        "l"(a), "l"(b), "r"(kShape), "r"(a_scales), "r"(b_scales), "r"(u32(accumulate)), "n"(Blocks)
        : "memory");
}

// Arrives at this barrier, in each of the blocks, once all the MMAs that the thread has issued are done.
template <int Blocks>
DEVICE void tcgen05_commit(u32 barrier) {
    if constexpr (Blocks == 1) {
        asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier)
                     : "memory");
    } else {
        asm volatile(
            "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" ::"r"(
                barrier),
            "h"(u16(0b11))
            : "memory");
    }
}

// This is `tma_load` with a barrier that may be in the cluster's other block.
DEVICE void tma_load_for_pair(u32 to, TmaCoord from, u32 barrier) { TMA_LOAD(".cta_group::2", ""); }

// This multicasts to both blocks, and the bytes of both count towards that one barrier.
DEVICE void tma_multicast_for_pair(u32 to, TmaCoord from, u32 barrier) {
    TMA_LOAD(".multicast::cluster.cta_group::2", ", 3");
}

}  // namespace ptx
