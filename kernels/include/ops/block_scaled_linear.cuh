// A 4-bit linear layer has tiles of block scales beside both operands, and an outer scale for each of their rows.
//
// Four codes lie as one BF16 does, so the host describes both operands as a quarter as wide. K and each matrix of the
// stack are multiples of 128, so a tile never overhangs the last column.
#pragma once

#include "formats/block_store.cuh"
#include "ops/linear.cuh"

// Sink: NVFP4 with a fixed outer scale. It rounds to BF16 first, and so gives the bits of a separate quantisation.
struct Nvfp4Sink {
    const BlockStore store;

    // Lanes shuffle as they write, so all must be given a row, even past the last.
    DEVICE int rows() const { return 0x7fffffff; }
    DEVICE int cols() const { return 0x7fffffff; }

    DEVICE void write(int row, Columns columns, const Vec8& v) const {
        store.write_nvfp4(row, columns.first, as_stored(v), store.inverse_scale);
    }
};

// Mirrored in src/tensor/cuda/launch/block_scaled.rs.
struct BlockScaledLinear {
    AnyLinear layer;
    Matrix<const u32> x_blocks;
    Matrix<const u32> weight_blocks[3];
    const float* weight_scales[3];  // for each row of each matrix, or null
    const float* x_scales;          // for each row, or null
    float x_scale;                  // for all rows otherwise
    BlockStore quantised;           // null, unless the layer writes NVFP4

    DEVICE float x_scale_of(int row) const {
        return x_scales ? x_scales[min(row, layer.operands().base.x.rows - 1)] : x_scale;
    }

    // Returns the outer scales from a row of the weight stack on, or null.
    DEVICE const float* weight_scales_from(int index) const {
        const auto from = [&](int part, int row) { return weight_scales[part] ? weight_scales[part] + row : nullptr; };
        return layer.operands().base.weights.locate(index, from);
    }

    // Returns the first tile of the band that has a row of the weight stack.
    DEVICE const u32* weight_band(int index) const {
        const auto band = [&](int part, u32 row) { return weight_blocks[part].row(row / kBandRows); };
        return layer.operands().base.weights.locate(index, band);
    }

    template <class T, bool MayQuantise>
    DEVICE void epilogue(const typename T::Accumulators& accum, Origin origin) const {
        __builtin_assume(origin.column + T::kN / layer.operand_count() <= layer.operands().store.cols());
        if constexpr (MayQuantise) {
            const Nvfp4Sink sink = {quantised};
            if (quantised.codes.data && layer.kind == AnyLinear::kGated) {
                return run_epilogue<T>(accum, origin, layer.gated.source, sink);
            }
            if (quantised.codes.data) {
                return run_epilogue<T>(accum, origin, PlainSource{}, sink, layer.plain.bias, layer.plain.activate);
            }
        }
        layer.epilogue<T, true>(accum, origin);
    }
};
