// The `mma.sync` main loop of the 4-bit linear layers. It is bound by the tensor cores.
//
// A block computes 256x128, and each of its eight warps 64x64. Smaller tiles would ask more of L2 than it has at these
// rates. A k-block is two runs of 64 codes, which pass through a ring of three stages as BF16 does. Beside each stage
// lie eight tiles of scales, and each thread copies one chunk of them:
//
//                 x rows 0-127 | x rows 128-255 | band of the left warps | band of the right warps
//     threads     0-31   32-63 | 64-95   96-127 | 128-159        160-191 | 192-223        224-255
//     run           0      1   |   0       1    |    0              1    |    0              1
//
// The two bands of weights differ only in a gated layer. A warp's 64 rows are half a band: two words of each chunk.
#pragma once

#include "ops/block_scaled_linear.cuh"

using BlockScaledTiling = Tiling<256, 128, 32, 4, 2, 3, 1>;

// This is where a warp finds one operand's scales for a run.
struct WarpScales {
    const uint4* tile;
    bool is_upper_half;
};

// A `Format` has:
//
//     chunk_at(place)                              which chunk of a tile to put at each place in shared memory
//     multiply_run(accum, a, b, x_scales, scales)  adds one run, where `a(m)` and `b(n)` load fragments
template <class Format>
class BlockScaledGemm {
public:
    using T = BlockScaledTiling;

    DEVICE static void run(const BlockScaledLinear& p, u32 block) {
        const LayerTile<T> tile(p.layer.operands().store, p.layer.operand_count(), block);
        T::Accumulators accum = {};
        BlockScaledGemm(p, tile).multiply(accum);
        apply_outer_scales(accum, p, tile);
        tile.add_low_rank(accum, p.layer.operands().low_rank);
        p.epilogue<T, Format::kMayQuantise>(accum, tile.origin());
    }

private:
    static constexpr int kRuns = 2;
    static constexpr int kScaleBytes = T::kThreads * kChunkBytes;
    static constexpr int kStageBytes = T::kStageBytes + kScaleBytes;
    static constexpr int kKBlockBytes = T::TileA::kRowBytes;

    DEVICE BlockScaledGemm(const BlockScaledLinear& p, const LayerTile<T>& tile)
        : x_(tile.x_rows(p.layer.operands().base), p.layer.operands().base.x.cols),
          weights_(tile.weight_rows(p.layer.operands().base), p.layer.operands().base.x.cols),
          unloaded_(bytes_of(p.layer.operands().base.x.cols)),
          has_upper_weights_(tile.weight_index(T::warp_n() * T::kWarpN) % kBandRows) {
        const int band = warp_id() / kRuns;
        const u32* first = band < 2 ? p.x_blocks.clamped_row(tile.origin().row / kBandRows + band)
                                    : p.weight_band(tile.weight_index(band % 2 * T::kWarpN));
        next_scales_ = first + warp_id() % kRuns * kBandRows + Format::chunk_at(lane_id()) * 4;
    }

    DEVICE static T::TileA tile_a(u32 stage) { return {ptx::shared_address(pipeline_memory) + stage}; }
    DEVICE static T::TileB tile_b(u32 stage) { return {tile_a(stage).address + T::TileA::kBytes}; }

    DEVICE static const uint4* scales(u32 stage, int band, int run) {
        return reinterpret_cast<const uint4*>(pipeline_memory + stage + T::kStageBytes) + (band * kRuns + run) * kWarp;
    }

    // Commits even when nothing is left to load, so that each wait counts the same groups.
    DEVICE void fill(u32 stage) {
        if (unloaded_ > 0) {
            x_.template load<false>(tile_a(stage), unloaded_);
            weights_.template load<false>(tile_b(stage), unloaded_);
            ptx::cp_async(ptx::shared_address(scales(stage, 0, 0) + threadIdx.x), next_scales_);
        }
        ptx::cp_async_commit();
        next_scales_ += kRuns * kBandRows;
        unloaded_ = ptx::opaque(u32(unloaded_ - kKBlockBytes));
    }

    DEVICE void multiply(T::Accumulators& accum) {
        constexpr u32 kLastStage = (T::kStages - 1) * kStageBytes;
        const FragmentReader<T::TileA> read_a(T::warp_m() * T::kWarpM);
        const FragmentReader<T::TileB> read_b(T::warp_n() * T::kWarpN);
#pragma unroll
        for (int stage = 0; stage < T::kStages - 1; stage++) fill(stage * kStageBytes);
        u32 stage = kLastStage;
#pragma unroll 1
        while (unloaded_ > -(T::kStages - 1) * kKBlockBytes) {
            ptx::cp_async_wait<T::kStages - 2>();
            __syncthreads();
            fill(stage);
            stage = stage == kLastStage ? 0 : stage + kStageBytes;
#pragma unroll
            for (int run = 0; run < kRuns; run++) {
                const auto b = [&](int n) { return read_b.b(tile_b(stage), n, run); };
                const auto a = [&](int m) { return read_a.a(tile_a(stage), m, run); };
                Format::multiply_run(accum, a, b, WarpScales{scales(stage, T::warp_m() / 2, run), T::warp_m() % 2 == 1},
                                     WarpScales{scales(stage, 2 + T::warp_n(), run), has_upper_weights_});
            }
        }
    }

    DEVICE static void apply_outer_scales(T::Accumulators& accum, const BlockScaledLinear& p,
                                          const LayerTile<T>& tile) {
        const float* of_weights = p.weight_scales_from(tile.weight_index(T::warp_n() * T::kWarpN));
        float by_row[T::kWarpM / 8];
#pragma unroll
        for (int m = 0; m < T::kWarpM / 8; m++) {
            by_row[m] = p.x_scale_of(tile.origin().row + T::warp_m() * T::kWarpM + Accumulator::row(m));
        }
#pragma unroll
        for (int n = 0; n < T::kWarpN / 8; n++) {
            const float2 by_column = of_weights
                                         ? *reinterpret_cast<const float2*>(of_weights + 8 * n + Accumulator::column())
                                         : make_float2(1.0f, 1.0f);
#pragma unroll
            for (int m = 0; m < T::kWarpM / 8; m++) {
                float* pair = &accum.at[m / 2][n].r[m % 2 * 2];
                pair[0] = pair[0] * by_row[m] * by_column.x, pair[1] = pair[1] * by_row[m] * by_column.y;
            }
        }
    }

    LayerTile<T>::Left x_;
    LayerTile<T>::Right weights_;
    const u32* next_scales_;
    int unloaded_;  // in bytes of a row
    const bool has_upper_weights_;
};

#define BLOCK_SCALED_KERNEL(name, Format)                                        \
    extern "C" __global__ void __launch_bounds__(BlockScaledTiling::kThreads, 1) \
        name##_256x128(const __grid_constant__ Pair<BlockScaledLinear> pair) {   \
        pair.for_own_block(BlockScaledGemm<Format>::run);                        \
    }
