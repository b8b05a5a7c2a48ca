// These linear layers multiply NVFP4 on sm_120, with the main loop of pipeline/mainloop_block_scaled.cuh.
//
// The MMA applies the block scales itself, and takes twice as many values as INT8's in the same time.
#include "mma/peak.cuh"
#include "pipeline/mainloop_block_scaled.cuh"

struct Nvfp4Mma {
    static constexpr bool kMayQuantise = true;

    // Lane 4g + t then reads the words of rows 8t + g, modulo 32, which is where the MMA looks for them.
    DEVICE static int chunk_at(int place) { return place % 4 * 8 + place / 4; }

    template <class LoadA, class LoadB>
    DEVICE static void multiply_run(BlockScaledTiling::Accumulators& accum, LoadA load_a, LoadB load_b, WarpScales of_x,
                                    WarpScales of_weights) {
        const FragmentB b[4] = {load_b(0), load_b(1), load_b(2), load_b(3)};
        const uint2 x = own_words(of_x), weights = own_words(of_weights);
        // blockIdx.z is always zero. ptxas would reload a visible constant in each iteration of the main loop.
        const u16 zero = blockIdx.z;
#pragma unroll
        for (int m = 0; m < 4; m++) {
            const FragmentA a = load_a(m);
#pragma unroll
            for (int n = 0; n < 8; n++) {
                const u32* pair = &b[n / 2].r[n % 2 * 2];
                ptx::mma_nvfp4(accum.at[m][n].r, a.r, pair[0], pair[1], m / 2 ? x.y : x.x, zero + m % 2,
                               n / 4 ? weights.y : weights.x, zero + n % 4);
            }
        }
    }

    // For `measure_peak`. Its operands' bytes are small scales too.
    DEVICE static void mma(Accumulator& c, const FragmentA& a, u32 b0, u32 b1) {
        ptx::mma_nvfp4(c.r, a.r, b0, b1, a.r[0] & 0x3f3f3f3f, 0, a.r[1] & 0x3f3f3f3f, 0);
    }

private:
    // To load only the two words would be a bank conflict.
    DEVICE static uint2 own_words(WarpScales scales) {
        const uint4 chunk = ptx::load_whole(scales.tile + lane_id());
        return scales.is_upper_half ? make_uint2(chunk.z, chunk.w) : make_uint2(chunk.x, chunk.y);
    }
};

BLOCK_SCALED_KERNEL(linear_fp4, Nvfp4Mma)
PEAK_KERNEL(fp4, Nvfp4Mma)
