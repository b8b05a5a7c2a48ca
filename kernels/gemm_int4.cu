// These linear layers multiply INT4 on sm_80 to sm_89, with the main loop of pipeline/mainloop_block_scaled.cuh.
//
// Both operands have a scale for each run, so every MMA's integers are scaled and added in FP32. A conversion would run
// at a quarter of the rate. So the MMA starts from the bits of 1.5 * 2^23, and its result is then the float 1.5 * 2^23
// + sum. One FMA removes the constant and applies the input's scale, exactly, since that has only eight bits. Another
// applies the weight's scale and accumulates.
#include "mma/peak.cuh"
#include "pipeline/mainloop_block_scaled.cuh"

template <bool IsUnsigned>
struct Int4Mma {
    static constexpr bool kMayQuantise = false;

    DEVICE static int chunk_at(int place) { return place; }

    // One load has the scales of rows that are 32 apart, so columns are taken 16 at a time from both halves.
    template <class LoadA, class LoadB>
    DEVICE static void multiply_run(BlockScaledTiling::Accumulators& accum, LoadA load_a, LoadB load_b, WarpScales of_x,
                                    WarpScales of_weights) {
        const FragmentA a[4] = {load_a(0), load_a(1), load_a(2), load_a(3)};
        // These indices are always zero. If ptxas could see that the four are equal, it would copy them for each MMA.
        const u32 bits = __float_as_uint(kStart);
        const u32 start[4] = {bits + threadIdx.y, bits + threadIdx.z, bits + blockIdx.y, bits + blockIdx.z};
        const u32 x_scales = address(of_x, Accumulator::row(0)),
                  weight_scales = address(of_weights, Accumulator::column());
        float by_row[8];
#pragma unroll
        for (int i = 0; i < 4; i++) read(x_scales, 8 * i, by_row[i], by_row[i + 4]);
#pragma unroll
        for (int sixteen = 0; sixteen < 2; sixteen++) {
            const FragmentB b[2] = {load_b(sixteen), load_b(sixteen + 2)};
#pragma unroll
            for (int eight = 0; eight < 2; eight++) {
                // ptxas would run so far ahead with MMAs that their results spill.
                ptx::scheduling_fence();
                const int n = 2 * sixteen + eight;
                float by_column[2][2];
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    read(weight_scales, 8 * n + i, by_column[0][i], by_column[1][i]);
                }
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    const int m = i % 4, half = i / 4;
                    multiply_add(accum.at[m][n + 4 * half], a[m], &b[half].r[2 * eight], start, &by_row[2 * m],
                                 by_column[half]);
                }
            }
        }
    }

    // For `measure_peak`.
    DEVICE static void mma(Accumulator& c, const FragmentA& a, u32 b0, u32 b1) {
        u32(&sums)[4] = reinterpret_cast<u32(&)[4]>(c.r);
        ptx::mma_int4<IsUnsigned>(sums, a.r, b0, b1, sums);
    }

private:
    static constexpr float kStart = 0x1.8p23f;

    DEVICE static void multiply_add(Accumulator& c, const FragmentA& a, const u32* b, const u32 (&start)[4],
                                    const float* by_row, const float* by_column) {
        u32 sums[4];
        ptx::mma_int4<IsUnsigned>(sums, a.r, b[0], b[1], start);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float scaled = fmaf(__uint_as_float(sums[i]), by_row[i / 2], -kStart * by_row[i / 2]);
            c.r[i] = fmaf(scaled, by_column[i % 2], c.r[i]);
        }
    }

    DEVICE static u32 address(WarpScales scales, int row) {
        return ptx::shared_address(scales.tile) +
               ptx::opaque(row * sizeof(uint4) + scales.is_upper_half * sizeof(float2));
    }

    // Reads the scales of the rows that are `row` and 32 + `row` further on. A word with no offset is its scale's FP32.
    DEVICE static void read(u32 address, int row, float& near, float& far) {
        const float2 two = *reinterpret_cast<const float2*>(ptx::shared_pointer(address + row * sizeof(uint4)));
        near = two.x, far = two.y;
    }
};

BLOCK_SCALED_KERNEL(linear_int4, Int4Mma<false>)
BLOCK_SCALED_KERNEL(linear_int4_unsigned, Int4Mma<true>)
PEAK_KERNEL(int4, Int4Mma<false>)
