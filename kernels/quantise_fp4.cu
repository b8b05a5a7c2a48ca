// Makes the activations of an NVFP4 GEMM: from a BF16 matrix, or straight from a LayerNorm. All are bound by memory.
//
// A thread block takes one row and keeps it in registers, so that a row can have an outer scale of its own. A layer
// with a low-rank branch takes the projecting kernel instead.
#include "formats/projecting_quantise.cuh"
#include "formats/quantise.cuh"

// Mirrored in src/tensor/cuda/launch/quantise.rs.
struct QuantiseBlocks {
    Matrix<const bf16> x;
    const float* columns;  // a factor for each, or null
    BlockStore store;
};

// `values` has zeros past its `cols`.
template <int Threads, int Vecs>
DEVICE void store_row(const BlockStore& store, u32 row, int cols, const Vec8 (&values)[Vecs]) {
    __shared__ BlockReduction<Threads> reduce_amax;
    float inverse_outer = store.inverse_scale;
    if (store.row_scales) {
        float amax = 0.0f;
#pragma unroll
        for (const Vec8& v : values) amax = fmaxf(amax, largest_magnitude(v));
        const float outer = fmaxf(reduce_amax(amax, Max{}) * (1.0f / (6 * 448)), 1e-30f);
        if (threadIdx.x == 0 && row < store.codes.rows) store.row_scales[row] = outer;
        inverse_outer = __frcp_rn(outer);
    }
#pragma unroll
    for (int i = 0; i < Vecs; i++) {
        if (i * Threads * kVec >= cols) break;
        store.write_nvfp4(row, own_column<Threads>(i), values[i], inverse_outer);
    }
}

template <int Vecs>
DEVICE void quantise_blocks(const QuantiseBlocks& p, u32 block) {
    Vec8 row[Vecs];
#pragma unroll
    for (int i = 0; i < Vecs; i++) {
        const int column = own_column<kThreads>(i);
        row[i] = column < p.x.cols ? load(p.x.clamped_row(block) + column) : Vec8::splat(0.0f);
    }
#pragma unroll
    for (int i = 0; i < Vecs; i++) {
        const int column = own_column<kThreads>(i);
        if (!p.columns || column >= p.x.cols) break;
        const Vec8 factors = load(p.columns + column);
        row[i] = Vec8::of([&](int j) { return row[i][j] * factors[j]; });
    }
    store_row<kThreads>(p.store, block, p.x.cols, row);
}

// This rounds to BF16 first, and so gives the same bits as a norm followed by a separate quantisation.
template <int Vecs>
DEVICE void quantise_normalised_blocks(const QuantisingNorm<BlockStore>& p, u32 block) {
    __builtin_assume(p.norm.x.cols % kVec == 0);
    Vec8 row[Vecs] = {};
    normalise_row<Vecs, true>(p.norm, min(block, p.norm.x.rows - 1),
                              [&](int i, Columns, const Vec8& y) { row[i] = as_stored(y); });
    store_row<kNormThreads>(p.format, block, p.norm.x.cols, row);
}

// The suffix is the longest row that a kernel holds.
#define QUANTISE_BLOCKS_KERNEL(cols)                                             \
    extern "C" __global__ void __launch_bounds__(kThreads)                       \
        quantise_fp4_##cols(const __grid_constant__ Pair<QuantiseBlocks> pair) { \
        pair.for_own_block(quantise_blocks<cols / kThreads / kVec>);             \
    }

#define NORM_TO_BLOCKS_KERNEL(cols)                                                            \
    extern "C" __global__ void __launch_bounds__(kNormThreads)                                 \
        layer_norm_fp4_##cols(const __grid_constant__ Pair<QuantisingNorm<BlockStore>> pair) { \
        pair.for_own_block(quantise_normalised_blocks<cols / kNormThreads / kVec>);            \
    }

QUANTISE_BLOCKS_KERNEL(4096)
QUANTISE_BLOCKS_KERNEL(16384)
QUANTISE_BLOCKS_KERNEL(24576)
NORM_TO_BLOCKS_KERNEL(4096)
NORM_TO_BLOCKS_KERNEL(8192)

struct Nvfp4 {
    static constexpr bool kIsShifted = false;

    DEVICE static void write(const BlockStore& store, u32 row, u32 column, const Vec8& low, const Vec8& high) {
        const Nvfp4Block block(ptx::max_or_nan(largest_or_nan(low), largest_or_nan(high)), store.inverse_scale);
        store.write_codes(row, column, block.codes(low), block.codes(high));
        *store.scale_byte(row, column) = block.bits;
    }
};

PROJECTING_QUANTISE_KERNEL(fp4, Nvfp4)
