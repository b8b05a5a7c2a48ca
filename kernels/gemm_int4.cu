// These linear layers multiply INT4 on sm_80 to sm_89, with the main loop of pipeline/mainloop_block_scaled.cuh.
//
// Both operands have a scale for each run, so every MMA's integers are scaled and added in FP32. A conversion would run
// at a quarter of the rate. So the MMA starts from the bits of 1.5 * 2^23, and its result is then the float 1.5 * 2^23
// + sum. One FMA removes the constant and applies the weight's scale, exactly, since that has only eight bits. Another
// applies the input's scale and accumulates.
#include "mma/peak.cuh"
#include "pipeline/mainloop_block_scaled.cuh"

template <bool IsUnsigned>
struct Int4Mma {
    static constexpr bool kMayQuantise = false;

    DEVICE static int chunk_at(int place) { return place; }

    template <class LoadA>
    DEVICE static void multiply_run(BlockScaledTiling::Accumulators& accum, LoadA load_a, const FragmentB (&b)[4],
                                    WarpScales of_x, WarpScales of_weights) {
        constexpr float kStart = 0x1.8p23f;
        float by_row[8], by_column[8][2];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            read(of_x, Accumulator::row(i), by_row[i], by_row[i + 4]);
            read(of_weights, 8 * i + Accumulator::column(), by_column[i][0], by_column[i + 4][0]);
            read(of_weights, 8 * i + Accumulator::column() + 1, by_column[i][1], by_column[i + 4][1]);
        }
#pragma unroll
        for (int m = 0; m < 4; m++) {
            const FragmentA a = load_a(m);
#pragma unroll
            for (int n = 0; n < 8; n++) {
                u32 sums[4];
                const u32* pair = &b[n / 2].r[n % 2 * 2];
                ptx::mma_int4<IsUnsigned>(sums, a.r, pair[0], pair[1], __float_as_uint(kStart));
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const float scale = by_column[n][i % 2];
                    const float scaled = fmaf(__uint_as_float(sums[i]), scale, -kStart * scale);
                    accum.at[m][n].r[i] = fmaf(scaled, by_row[2 * m + i / 2], accum.at[m][n].r[i]);
                }
            }
        }
    }

    // For `measure_peak`.
    DEVICE static void mma(Accumulator& c, const FragmentA& a, u32 b0, u32 b1) {
        ptx::mma_int4<IsUnsigned>(reinterpret_cast<u32(&)[4]>(c.r), a.r, b0, b1, 0);
    }

private:
    // Reads the scales of a warp's `row`, which is below 32, and of the row 32 further on. Their offsets are zero.
    DEVICE static void read(WarpScales scales, int row, float& own, float& further) {
        const float2 two = reinterpret_cast<const float2*>(scales.tile + row)[scales.is_upper_half];
        own = two.x, further = two.y;
    }
};

BLOCK_SCALED_KERNEL(linear_int4, Int4Mma<false>)
BLOCK_SCALED_KERNEL(linear_int4_unsigned, Int4Mma<true>)
PEAK_KERNEL(int4, Int4Mma<false>)
