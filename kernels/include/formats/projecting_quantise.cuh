// Quantises BF16 activations to 4 bits, and while it has them multiplies them by `down`, the first factor of a low-rank
// branch. It is bound by memory, and reads each value once for every 32 ranks.
//
// A block takes 32 rows and 32 ranks, and its warps take runs of 64 columns in turn. Lane 4g + t loads columns 16t to
// 16t + 15 of the run, in rows g, g + 8, g + 16 and g + 24. That is one NVFP4 block of each. It also serves as the
// lane's MMA fragments with no shuffle, since the order of K does not matter if `down` has the same.
//
// The warps' sums are added in order, so results repeat.
#pragma once

#include "common/pair.cuh"
#include "formats/block_store.cuh"
#include "mma/tile.cuh"

// Mirrored in src/tensor/cuda/launch/quantise.rs. It rounds (x + shift) * columns, but projects x itself.
struct ProjectingQuantise {
    Matrix<const bf16> x;
    Matrix<const bf16> down;  // or null
    Matrix<bf16> projected;
    const float* columns;  // or null
    float shift;
    BlockStore store;
};

// A `Format` has `write(store, row, column, low, high)`, which every lane calls with sixteen values.
template <class Format>
class ProjectingQuantiser {
public:
    static constexpr int kWarps = 8;

    DEVICE ProjectingQuantiser(const ProjectingQuantise& p, u32 block)
        : p_(p), first_row_(block / rank_tiles(p) * kTile), first_rank_(block % rank_tiles(p) * kTile) {}

    DEVICE void run() {
#pragma unroll 1
        for (int column = warp_id() * kRun + lane_id() % 4 * 16; column < p_.x.cols; column += kWarps * kRun) {
            const Rows x = load_rows(p_.x, first_row_, column);
            if (p_.down.data) project(x, load_rows(p_.down, first_rank_, column));
            if (first_rank_ == 0) quantise(x, column);
        }
        if (p_.down.data) store_projection();
    }

private:
    static constexpr int kTile = 32;

    struct Rows {
        uint4 of[kTile / 8][2];
    };

    DEVICE static u32 rank_tiles(const ProjectingQuantise& p) { return max(1, ceil_div(p.down.rows, kTile)); }

    DEVICE static Rows load_rows(const Matrix<const bf16>& matrix, int first, int column) {
        Rows rows;
#pragma unroll
        for (int i = 0; i < kTile / 8; i++) {
            const auto* from = reinterpret_cast<const uint4*>(matrix.clamped_row(first + Accumulator::row(i)) + column);
            rows.of[i][0] = from[0], rows.of[i][1] = from[1];
        }
        return rows;
    }

    DEVICE void project(const Rows& x, const Rows& down) {
#pragma unroll
        for (int k = 0; k < 4; k++) {
            const auto pair = [&](const uint4(&row)[2]) {
                return k % 2 ? make_uint2(row[k / 2].z, row[k / 2].w) : make_uint2(row[k / 2].x, row[k / 2].y);
            };
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int m = i / 4, n = i % 4;
                const uint2 upper = pair(x.of[2 * m]), lower = pair(x.of[2 * m + 1]), b = pair(down.of[n]);
                ptx::mma(accum_[m][n].r, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
            }
        }
    }

    DEVICE void quantise(const Rows& x, int column) const {
        const auto factors_at = [&](int first) { return p_.columns ? load(p_.columns + first) : Vec8::splat(1.0f); };
        const Vec8 factors[2] = {factors_at(column), factors_at(column + kVec)};
#pragma unroll
        for (int i = 0; i < kTile / 8; i++) {
            const auto prepared = [&](int half) {
                const Vec8 v = unpack(x.of[i][half]);
                return Vec8::of(
                    [&](int j) { return (Format::kIsShifted ? v[j] + p_.shift : v[j]) * factors[half][j]; });
            };
            Format::write(p_.store, first_row_ + Accumulator::row(i), column, prepared(0), prepared(1));
        }
    }

    DEVICE void store_projection() const {
        // The padding puts the rows of a fragment in different banks.
        __shared__ __align__(16) float partial[kWarps][kTile][kTile + 8];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const int row = i / 4, n = i % 4;
            const float* pair = &accum_[row / 2][n].r[row % 2 * 2];
            float* to = &partial[warp_id()][Accumulator::row(row)][8 * n + Accumulator::column()];
            *reinterpret_cast<float2*>(to) = make_float2(pair[0], pair[1]);
        }
        __syncthreads();
        const int row = threadIdx.x / 8, rank = threadIdx.x % 8 * 4;
        if (first_row_ + row >= p_.x.rows || first_rank_ + rank >= p_.down.rows) return;
        float4 sum = {};
#pragma unroll
        for (const auto& of_warp : partial) {
            const float4 term = *reinterpret_cast<const float4*>(&of_warp[row][rank]);
            sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w;
        }
        *reinterpret_cast<uint2*>(p_.projected.row(first_row_ + row) + first_rank_ + rank) =
            make_uint2(ptx::pack_bf16(sum.x, sum.y), ptx::pack_bf16(sum.z, sum.w));
    }

    const ProjectingQuantise& p_;
    const int first_row_, first_rank_;
    Accumulator accum_[2][4] = {};
};

#define PROJECTING_QUANTISE_KERNEL(name, Format)                                                          \
    extern "C" __global__ void __launch_bounds__(ProjectingQuantiser<Format>::kWarps* kWarp, 2)           \
        quantise_##name##_projecting(const __grid_constant__ Pair<ProjectingQuantise> pair) {             \
        pair.for_own_block(                                                                               \
            [](const ProjectingQuantise& p, u32 block) { ProjectingQuantiser<Format>(p, block).run(); }); \
    }
