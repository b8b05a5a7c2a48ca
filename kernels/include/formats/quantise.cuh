// Rounds each row of a BF16 matrix to a byte for each value, with one FP32 scale, which follows the values.
//
// A thread block takes one row and keeps it in registers, so memory, which bounds it, is read once. A LayerNorm holds
// its row in the same way, and so can round it without storing it in BF16 first.
#pragma once

#include "ops/norm.cuh"

constexpr int kThreads = 256;

// A row's values are multiplied by `factor` before they are rounded, and `scale` undoes that.
struct Scaling {
    float factor;
    float scale;
};

// A format prepares each Vec8, finds its amax (largest magnitude), derives a scaling from the row's amax, and packs
// four values into a word. These are mirrored in src/tensor/cuda/launch/quantise.rs and norm.rs.
template <class Format>
struct Quantise {
    Matrix<const bf16> x;
    Matrix<u8> out;
    Format format;
};

template <class Format>
struct QuantisingNorm {
    RowNorm<u8> norm;
    Format format;
};

// Returns the first column of this thread's Vec8 number `i`.
template <int Threads>
DEVICE int own_column(int i) {
    return (i * Threads + threadIdx.x) * kVec;
}

// `row` has zeros past its `cols`.
template <int Threads, int Vecs, class Format>
DEVICE void store_quantised(u8* out, int cols, Vec8 (&row)[Vecs], const Format& format) {
    __shared__ BlockReduction<Threads> reduce_amax;
    float amax = 0.0f;
#pragma unroll
    for (int i = 0; i < Vecs; i++) {
        if (i * Threads * kVec >= cols) break;
        row[i] = format.prepare(row[i]);
        amax = fmaxf(amax, Format::amax(row[i]));
    }
    const Scaling scaling = format.scaling(reduce_amax(amax, Max{}));

#pragma unroll
    for (int i = 0; i < Vecs; i++) {
        const int column = own_column<Threads>(i);
        if (column >= cols) break;
        const Vec8 scaled = Vec8::of([&](int j) { return row[i][j] * scaling.factor; });
        *reinterpret_cast<uint2*>(out + column) = make_uint2(Format::pack(scaled, 0), Format::pack(scaled, 4));
    }
    if (threadIdx.x == 0) *reinterpret_cast<float*>(out + cols) = scaling.scale;
}

template <int Vecs, class Format>
DEVICE void quantise_row(const Quantise<Format>& p, u32 block) {
    Vec8 row[Vecs];
#pragma unroll
    for (int i = 0; i < Vecs; i++) {
        const int column = own_column<kThreads>(i);
        row[i] = column < p.x.cols ? load(p.x.row(block) + column) : Vec8::splat(0.0f);
    }
    store_quantised<kThreads>(p.out.row(block), p.x.cols, row, p.format);
}

// This rounds to BF16 first, and so gives the same bits as a norm followed by a separate quantisation.
template <int Vecs, class Format>
DEVICE void quantise_normalised(const QuantisingNorm<Format>& p, u32 block) {
    __builtin_assume(p.norm.x.cols % kVec == 0);
    Vec8 row[Vecs] = {};
    normalise_row<Vecs, true>(p.norm, block, [&](int i, Columns, const Vec8& y) { row[i] = as_stored(y); });
    store_quantised<kNormThreads>(p.norm.out.row(block), p.norm.x.cols, row, p.format);
}

// NaNs are ignored.
DEVICE float largest_magnitude(const Vec8& v) {
    float amax = 0.0f;
#pragma unroll
    for (float x : v.values) amax = fmaxf(amax, fabsf(x));
    return amax;
}

// Gives a weight's own values such rows. A thread block takes one row.
struct Repack {
    Matrix<const u8> values;
    Matrix<u8> out;
    const float* scales;  // one for each row, or null

    // `convert` turns a `Stored` into sixteen values.
    template <class Stored, class Convert>
    DEVICE void run(Convert convert) const {
        const Stored* from = reinterpret_cast<const Stored*>(values.row(blockIdx.x));
        uint4* to = reinterpret_cast<uint4*>(out.row(blockIdx.x));
        const u32 chunks = values.cols / sizeof(Stored);
        for (u32 chunk = threadIdx.x; chunk < chunks; chunk += kThreads) to[chunk] = convert(from[chunk]);
        if (threadIdx.x == 0) *reinterpret_cast<float*>(to + chunks) = scales ? scales[blockIdx.x] : 1.0f;
    }

    DEVICE void copy() const {
        run<uint4>([](uint4 values) { return values; });
    }
};

// The suffix is the longest row that a kernel holds.
#define QUANTISE_KERNEL(name, Format, cols)                                             \
    extern "C" __global__ void __launch_bounds__(kThreads)                              \
        quantise_##name##_##cols(const __grid_constant__ Pair<Quantise<Format>> pair) { \
        pair.for_own_block(quantise_row<cols / kThreads / kVec, Format>);               \
    }

#define QUANTISING_NORM_KERNEL(name, Format, cols)                                   \
    extern "C" __global__ void __launch_bounds__(kNormThreads)                       \
        layer_norm_##name##_##cols(const Pair<QuantisingNorm<Format>> pair) {        \
        pair.for_own_block(quantise_normalised<cols / kNormThreads / kVec, Format>); \
    }

#define QUANTISE_KERNELS(name, Format)         \
    QUANTISE_KERNEL(name, Format, 4096)        \
    QUANTISE_KERNEL(name, Format, 16384)       \
    QUANTISE_KERNEL(name, Format, 24576)       \
    QUANTISING_NORM_KERNEL(name, Format, 4096) \
    QUANTISING_NORM_KERNEL(name, Format, 8192)
