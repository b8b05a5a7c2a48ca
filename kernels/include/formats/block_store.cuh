// Rounds activations to 4-bit codes with block scales, with the arithmetic of src/tensor/cpu/block_scaled.rs.
//
// A value that is not finite makes its block's scale NaN, so that no GEMM can hide it. A GEMM copies whole tiles of
// scales, so those are also written for the rows that pad the last band. Their values do not matter.
#pragma once

#include "common/reduce.cuh"
#include "common/vec8.cuh"
#include "formats/scale_tiles.cuh"
#include "ptx/four_bit.cuh"

struct MaxOrNan {
    DEVICE float operator()(float a, float b) const { return ptx::max_or_nan(a, b); }
};

DEVICE float largest_or_nan(const Vec8& v) {
    float largest = fabsf(v[0]);
#pragma unroll
    for (int i = 1; i < kVec; i++) largest = ptx::max_or_nan(largest, fabsf(v[i]));
    return largest;
}

// The difference turns infinity into NaN.
DEVICE float scaled_or_nan(float largest, float factor) { return fmaf(largest, factor, __fsub_rn(largest, largest)); }

// For a scale of at most eight significant bits, one Newton step gives the correctly rounded reciprocal.
DEVICE float reciprocal_of_scale(float scale) {
    const float estimate = ptx::reciprocal(scale);
    return scale <= 1e-30f ? 0.0f : fmaf(fmaf(-scale, estimate, 1.0f), estimate, estimate);
}

// This is the scale of sixteen NVFP4 values.
class Nvfp4Block {
public:
    DEVICE Nvfp4Block(float largest, float inverse_outer)
        : bits(ptx::pack_e4m3(scaled_or_nan(largest, inverse_outer * (1.0f / 6.0f)), 0.0f)),
          factor_(reciprocal_of_scale(ptx::upcast_e4m3(bits)) * inverse_outer) {}

    DEVICE u32 codes(const Vec8& v) const {
        return ptx::pack_e2m1(Vec8::of([&](int i) { return v[i] * factor_; }).values);
    }

    const u16 bits;

private:
    const float factor_;
};

// Mirrored in src/tensor/cuda/launch/quantise.rs.
struct BlockStore {
    Matrix<u8> codes;
    Matrix<u32> blocks;
    float* row_scales;    // the outer scale of each row, or null
    float inverse_scale;  // the reciprocal of the outer scale that all rows have otherwise

    DEVICE u8* scale_byte(u32 row, u32 column) const {
        return reinterpret_cast<u8*>(scale_word(blocks, row, column / kRun)) + column % kRun / 16;
    }

    DEVICE void write_codes(u32 row, u32 column, u32 low, u32 high) const {
        if (row < codes.rows) *reinterpret_cast<uint2*>(codes.row(row) + column / 2) = make_uint2(low, high);
    }

    // Every lane of a warp must call this, since two neighbours share a block.
    DEVICE void write_nvfp4(u32 row, u32 column, const Vec8& v, float inverse_outer) const {
        const Nvfp4Block block(lane_reduce<2>(largest_or_nan(v), MaxOrNan{}), inverse_outer);
        const bool is_inside = column / 2 < codes.cols,
                   has_scale = (is_inside & lane_id() % 2 == 0) & row < blocks.rows * kBandRows;
        ptx::store_if(is_inside & row < codes.rows, reinterpret_cast<u32*>(codes.row(row) + column / 2),
                      block.codes(v));
        ptx::store_if(has_scale, scale_byte(row, column), block.bits);
    }
};
