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

// Stage: the GELU of epilogue/activation.cuh, with the same bits, on two values at a time. Where K is 3072, an epilogue
// that also writes NVFP4 would otherwise need nearly every issue slot of the next tile's MMAs.
struct PackedGelu {
    DEVICE auto bind(Columns) const {
        return for_any_row([](Vec8& v) {
#pragma unroll
            for (int i = 0; i < kVec; i += 2) {
                const float2 x = make_float2(v[i], v[i + 1]);
                const float2 slope = ptx::fma(x, ptx::multiply(x, splat2(0.0713548163f)), splat2(1.5957691216f));
                const float2 power = ptx::multiply(ptx::multiply(x, slope), splat2(-kLog2E));
                const float2 sum = ptx::add(make_float2(ptx::exp2(power.x), ptx::exp2(power.y)), splat2(1.0f));
                const float2 result = ptx::multiply(x, make_float2(ptx::reciprocal(sum.x), ptx::reciprocal(sum.y)));
                v[i] = result.x, v[i + 1] = result.y;
            }
        });
    }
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

    // Returns which quarter is the left (0) or right (1) side of a panel.
    DEVICE int quarter(int panel, int side) const { return is_gated_ ? 2 * side + panel : 2 * panel + side; }

    DEVICE float x_scale(int row) const { return p_.x_scale_of(origin_.row + row); }

    // Returns the outer scales of four of a band's rows.
    DEVICE float4 weight_scales(int band, int row) const {
        const float* scales = p_.weight_scales_from(weight_index(band));
        return scales ? *reinterpret_cast<const float4*>(scales + row) : make_float4(1.0f, 1.0f, 1.0f, 1.0f);
    }

    // Runs the epilogue of a warp's 16 rows. The panels share its code, so the second moves to the first's registers.
    DEVICE void epilogue(AccumulatorTile (&accum)[kPanels], int row) const {
        const bool quantises = p_.quantised.codes.data;
        Origin first = {origin_.row + row, origin_.column};
        if ((quantises ? origin_.row : first.row) >= out().rows()) return;
        const int width = kAccumCols >> is_gated_, end = min(first.column + kPanels * width, out().cols());
#pragma unroll 1
        for (;;) {
            quantises ? quantise(accum[0], first) : store(accum[0], first);
            if ((first.column += width) >= end) return;
#pragma unroll
            for (int n = 0; n < kAccumCols / 8; n++) accum[0][n] = accum[1][n];
        }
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

    DEVICE void store(const AccumulatorTile& accum, Origin first) const {
        if (p_.layer.kind == AnyLinear::kPlain) return plain(accum, first, out());
        p_.layer.epilogue<WarpTiling, true>(accum, first);
    }

    template <class Sink>
    DEVICE void plain(const AccumulatorTile& accum, Origin first, const Sink& sink) const {
        const PlainLinear<bf16>& layer = p_.layer.plain;
        if (layer.activate.activation == Activation::kGeluTanh) {
            return run_epilogue<WarpTiling>(accum, first, PlainSource{}, sink, layer.bias, PackedGelu{});
        }
        run_epilogue<WarpTiling>(accum, first, PlainSource{}, sink, layer.bias, layer.activate);
    }

    // Writes NVFP4, and so also the scales of the rows that pad the last band. A warp's 16 rows have neighbouring
    // chunks in a tile of scales. Counting rows from the first of them therefore makes each offset a constant.
    DEVICE void quantise(const AccumulatorTile& accum, Origin first) const {
        BlockStore own = p_.quantised;
        own.codes.data = own.codes.row(first.row), own.codes.rows = max(own.codes.rows - first.row, 0);
        own.blocks.data = scale_word(own.blocks, first.row, 0), own.blocks.rows = 1;
        const Nvfp4Sink sink = {own};
        if (is_gated_) return run_epilogue<WarpTiling>(accum, {0, first.column}, p_.layer.gated.source, sink);
        plain(accum, {0, first.column}, sink);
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

    // Scales two neighbours in the upper (0) or lower (1) eight rows.
    DEVICE float2 apply(float2 sums, int half, int column) const {
        const float2 by_column = *reinterpret_cast<const float2*>(Staging<WarpTiling>::buffer() + column);
        return ptx::multiply(ptx::multiply(sums, splat2(by_row_[half])), by_column);
    }

private:
    const float by_row_[2];
};
