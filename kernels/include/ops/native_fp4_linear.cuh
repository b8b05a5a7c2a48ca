// sm_100's NVFP4 main loop runs linear layers, alone or in pairs, through the tile class here.
//
// Scales reach tensor memory only as whole tiles, so each block of a cluster fetches one whole band of the weights. In
// a gated layer, the first band has gates and the second their values. An epilogue wants 64 of each, so the consumers
// build its two panels from the accumulator's *quarters* of 64 columns:
//
//                      block 0's band      block 1's band
//                    +---------+---------+---------+---------+
//     quarter        |    0    |    1    |    2    |    3    |
//                    +---------+---------+---------+---------+
//     panel               0         0         1         1
//     panel, if gated     0         1         0         1
#pragma once

#include "ops/block_scaled_linear.cuh"
#include "ops/native_linear.cuh"

// These are mirrored in src/tensor/cuda/launch/block_scaled.rs.
struct Fp4Layers {
    BlockScaledLinear layers[2];
    u32 ends[2];  // of each layer's tiles. A lone layer has them equal.
};

struct Fp4Maps {
    struct {
        FactorMaps codes, low_rank, scales;
    } of[2];
};

// These are the coordinates of what a block fetches of both factors.
struct FactorCoords {
    TmaCoord x, weights;
};

class Fp4Tile {
public:
    using Arguments = Fp4Layers;
    static constexpr int kPanels = 2;
    static constexpr int kN = kPanels * kAccumCols;
    static constexpr int kQuarterCols = kN / 4;

    DEVICE static u32 count(const Fp4Layers& p) { return p.ends[1]; }

    DEVICE Fp4Tile(const Fp4Layers& p, u32 index)
        : which_(index >= p.ends[0]), p_(p.layers[which_]), is_gated_(p_.layer.kind == AnyLinear::kGated) {
        origin_ = tile_origin(index - (which_ ? p.ends[0] : 0), out().rows(), out().cols() << is_gated_,
                              kClusterBlocks * kBlockRows, kN);
        origin_.column >>= is_gated_;
        origin_.row += cluster_rank() * kBlockRows;
    }

    // Each is a K, in units of two bytes.
    DEVICE int depth() const { return operands().base.x.cols; }
    DEVICE int rank() const { return operands().low_rank.x.cols; }

    // Each returns where this block's first k-block is. TMA reads zeros past the last row, band or run.
    DEVICE FactorCoords codes(const Fp4Maps& maps) const { return boxes(maps.of[which_].codes, operands().base); }
    DEVICE FactorCoords low_rank(const Fp4Maps& maps) const {
        return boxes(maps.of[which_].low_rank, operands().low_rank);
    }
    DEVICE FactorCoords scales(const Fp4Maps& maps) const {
        const auto band = [](TmaCoord box) { return TmaCoord{box.map, 0, 0, int(box.row / kBandRows)}; };
        const FactorCoords rows = boxes(maps.of[which_].scales, operands().base);
        return {band(rows.x), band(rows.weights)};
    }

    // Returns which quarter is the left (0) or right (1) half of a panel.
    DEVICE int quarter(int panel, int half) const { return is_gated_ ? 2 * half + panel : 2 * panel + half; }

    DEVICE float x_scale(int row) const { return p_.x_scale_of(origin_.row + row); }

    // Returns the outer scales of four of a band's rows.
    DEVICE float4 weight_scales(int band, int row) const {
        const float* scales = p_.weight_scales_from(weight_index(band));
        return scales ? *reinterpret_cast<const float4*>(scales + row) : make_float4(1.0f, 1.0f, 1.0f, 1.0f);
    }

    // A layer that writes NVFP4 also has scales to write for the rows that pad its last band.
    DEVICE void epilogue(const AccumulatorTile& accum, int row, int panel) const {
        const Origin first = {origin_.row + row, origin_.column + panel * (kAccumCols >> is_gated_)};
        if ((p_.quantised.codes.data ? origin_.row : first.row) >= out().rows() || first.column >= out().cols()) return;
        p_.epilogue<WarpTiling, true>(accum, first);
    }

private:
    DEVICE const Operands<bf16>& operands() const { return p_.layer.operands(); }
    DEVICE const Store<bf16>& out() const { return operands().store; }

    // Returns where a band starts in the weight stack. A tile that overhangs the last column has its first band twice.
    DEVICE int weight_index(int band) const {
        if (is_gated_) return band * out().cols() + origin_.column;
        return min(origin_.column + band * int(kBandRows), out().cols() - int(kBandRows));
    }

    DEVICE FactorCoords boxes(const FactorMaps& maps, const Factors& factors) const {
        const auto box = [&](int part, int row) { return TmaCoord{&maps.weights[part], 0, row}; };
        return {{&maps.x, 0, origin_.row}, factors.weights.locate(weight_index(cluster_rank()), box)};
    }

    const int which_;
    const BlockScaledLinear& p_;
    const bool is_gated_;
    Origin origin_;
};

// These are the outer scales of a warp's 16 rows of a tile. They load while the MMAs still run, and those of the
// columns then wait in the warp's staging buffer.
class OuterScales {
public:
    DEVICE OuterScales(const Fp4Tile& tile, int row)
        : by_row_{tile.x_scale(row + Accumulator::row(0)), tile.x_scale(row + Accumulator::row(1))} {
        const float4 bands[2] = {tile.weight_scales(0, 4 * lane_id()), tile.weight_scales(1, 4 * lane_id())};
        float4* by_column = reinterpret_cast<float4*>(Staging<WarpTiling>::buffer());
        __syncwarp();
        by_column[lane_id()] = bands[0], by_column[kWarp + lane_id()] = bands[1];
        __syncwarp();
    }

    // Scales the eight accumulators that came from a quarter.
    DEVICE void apply(Accumulator* accum, int quarter) const {
        const float* by_column = Staging<WarpTiling>::buffer() + quarter * Fp4Tile::kQuarterCols;
#pragma unroll
        for (int n = 0; n < Fp4Tile::kQuarterCols / 8; n++) {
            const float2 pair = *reinterpret_cast<const float2*>(by_column + n * 8 + Accumulator::column());
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                float* two = &accum[n].r[i];
                const float2 scaled = ptx::multiply(make_float2(two[0], two[1]), splat2(by_row_[i / 2]));
                const float2 result = ptx::multiply(scaled, pair);
                two[0] = result.x, two[1] = result.y;
            }
        }
    }

private:
    const float by_row_[2];
};
