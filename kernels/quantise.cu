// Makes the rows of an INT8 GEMM: from BF16, by rotating and rounding, and from a weight of integers, by copying.
//
// The rotation spreads a few outlier channels over their block, and cancels in a GEMM whose operands both have it.
#include "formats/quantise.cuh"
#include "formats/rotation.cuh"

struct RotatedInt8 {
    u16 block;       // the width of a Hadamard block
    u16 is_convrot;  // whether the matrix is the one that a ConvRot file's weights have
    float unit;      // the factor that makes the rotation orthonormal, divided by 127

    DEVICE Vec8 prepare(const Vec8& v) const {
        return is_convrot ? regular_hadamard(v, block) : sylvester_hadamard(v, block);
    }

    // INT8 has no NaN, so the scale carries one, as infinity.
    DEVICE static float amax(const Vec8& v) { return v.sum() == v.sum() ? largest_magnitude(v) : -negative_infinity(); }

    DEVICE Scaling scaling(float amax) const { return {amax > 1e-30f ? __frcp_rn(amax) * 127.0f : 0.0f, amax * unit}; }

    DEVICE static u32 pack(const Vec8& v, int first) {
        u32 word = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) word |= u32(__float2int_rn(v[first + i]) & 0xff) << i * 8;
        return word;
    }
};

QUANTISE_KERNELS(int8, RotatedInt8)

extern "C" __global__ void __launch_bounds__(kThreads) repack_int8(const Repack p) { p.copy(); }

// Widens signed nibbles to bytes, low nibble first.
extern "C" __global__ void __launch_bounds__(kThreads) repack_int4(const Repack p) {
    p.run<uint2>([](uint2 nibbles) {
        const auto widen = [](u32 four) {
            const u32 bytes = __byte_perm(four & 0x0f0f, four >> 4 & 0x0f0f, 0x5140);
            return bytes | (bytes & 0x08080808) * 30;
        };
        return make_uint4(widen(nibbles.x), widen(nibbles.x >> 16), widen(nibbles.y), widen(nibbles.y >> 16));
    });
}
