// Makes the rows of an FP8 GEMM: from BF16, by rounding, and from a weight that is stored in E4M3, by copying.
//
// A floating-point format keeps its precision beside an outlier, so nothing is rotated. Both are bound by memory.

#include "formats/quantise.cuh"

struct ScaledE4M3 {
    DEVICE Vec8 prepare(const Vec8& v) const { return v; }

    // E4M3 has a NaN of its own, so the scale need not carry one.
    DEVICE static float amax(const Vec8& v) { return largest_magnitude(v); }

    // The scale is the least power of two that brings amax within 448, or 1.75 * 2^8: a fraction above 0.75 carries
    // into the exponent.
    DEVICE Scaling scaling(float amax) const {
        const float scale = __uint_as_float((__float_as_uint(fmaxf(amax, 1e-30f)) + 0x1fffff) & 0x7f800000) / 256.0f;
        return {__frcp_rn(scale), scale};
    }

    DEVICE static u32 pack(const Vec8& v, int first) {
        return ptx::pack_e4m3(v[first], v[first + 1]) | u32(ptx::pack_e4m3(v[first + 2], v[first + 3])) << 16;
    }
};

QUANTISE_KERNELS(fp8, ScaledE4M3)

extern "C" __global__ void __launch_bounds__(kThreads) repack_fp8(const Repack p) { p.copy(); }
