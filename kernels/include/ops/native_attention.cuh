// The native attention kernels share these arguments, this order of tiles, and these loads and stores.
//
// Heads are 128 wide, and nothing is masked but the end of the keys. Keys are walked backwards, so that the tile which
// overhangs that end comes first, outside the steady-state loop.
#pragma once

#include "mma/accumulator_tile.cuh"
#include "pipeline/warp_specialisation.cuh"

constexpr int kHead = 128;
constexpr int kSpan = 128;  // keys in a tile, and queries in a tile of a head

// These two are mirrored in src/tensor/cuda/launch/attention.rs.
struct NativeAttention {
    Matrix<bf16> out;
    int keys;
    int queries_per_key_head;
    float scale_log2e;

    DEVICE int key_tiles() const { return ceil_div(keys, kSpan); }
    DEVICE int keys_in_last_tile() const { return keys - (key_tiles() - 1) * kSpan; }
};

struct AttentionMaps {
    TensorMap q, k, v;
};

// A work tile is the run of queries, from one head, that a block computes at a time.
struct WorkTile {
    int head;
    int first_query;

    // Calls `f(work)` for each of this block's tiles. Those that run together share their keys and values in L2.
    template <int Queries, class Arguments, class F>
    DEVICE static void for_each(const Arguments& p, F f) {
        const u32 per_head = ceil_div(p.out.rows, Queries);
#pragma unroll 1
        for (u32 index = blockIdx.x; index < per_head * (p.out.cols / kHead); index += gridDim.x) {
            f(WorkTile{int(index / per_head), int(index % per_head * Queries)});
        }
    }
};

// This holds 128 rows of one head in shared memory.
struct HeadTile {
    Box<kSpan> halves[kHead / kBlockK];

    // Fills the next stage of a ring of these.
    template <u32 Stages>
    DEVICE static void load(const HeadTile (&tiles)[Stages], Ring<Stages>& ring, u32 iter, const TensorMap& map,
                            int head, int row) {
        const u32 full = ring.full(iter).address();
        ring.wait_until_empty(iter);
        ptx::mbarrier_expect(full, sizeof(HeadTile));
#pragma unroll
        for (int half = 0; half < kHead / kBlockK; half++) {
            ptx::tma_load(tiles[ring.stage(iter)].halves[half].address(), {&map, head * kHead + half * kBlockK, row},
                          full);
        }
    }

    // Queries and keys are K-major operands. `across` selects their step `d` of 16 dimensions.
    DEVICE Descriptor rows(int first = 0) const { return Descriptor(ptx::opaque(halves[0].address(first))); }
    DEVICE static u64 across(Descriptor rows, int d) {
        return rows.step(d % kMmasPerKBlock, d / kMmasPerKBlock * kSpan);
    }

    // Values are a [K][N] operand. `down` selects their step `n` of 16 keys.
    DEVICE Descriptor columns() const { return Descriptor(ptx::opaque(halves[0].address()), sizeof(halves[0])); }
    DEVICE static u64 down(Descriptor columns, int n) { return columns.step(0, n * 16); }
};

// Stages a warp's accumulator tile in shared memory, so that the output is stored in whole rows.
class __align__(1024) OutputStore {
public:
    // `scales` are for the upper and the lower row of an accumulator.
    DEVICE void store(const AccumulatorTile& accum, const float (&scales)[2], const Matrix<bf16>& out, int head,
                      int row) {
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int d = 0; d < kHead / 8; d++) {
                const float* pair = &accum[d].r[2 * half];
                const u32 at = Rows::offset(Accumulator::row(half), d) + Accumulator::column() * sizeof(bf16);
                *reinterpret_cast<u32*>(bytes_ + at) = ptx::pack_bf16(pair[0] * scales[half], pair[1] * scales[half]);
            }
        }
        __syncwarp();
        const int chunk = lane_id() % Rows::kChunks;
#pragma unroll
        for (int pass = 0; pass < kAccumRows / 2; pass++) {
            const int within = 2 * pass + lane_id() / Rows::kChunks;
            if (row + within >= out.rows) continue;
            *reinterpret_cast<uint4*>(out.row(row + within) + head * kHead + chunk * kChunkValues) =
                *reinterpret_cast<const uint4*>(bytes_ + Rows::offset(within, chunk));
        }
    }

private:
    using Rows = Tile<kAccumRows, kHead>;

    u8 bytes_[Rows::kBytes];
};

#define NATIVE_ATTENTION_KERNEL(name, Kernel)                                                         \
    extern "C" __global__ void __launch_bounds__(kNativeThreads, 1)                                   \
        name(const __grid_constant__ NativeAttention p, const __grid_constant__ AttentionMaps maps) { \
        Kernel::run(p, maps);                                                                         \
    }
