// These wrap the 4-bit MMAs and conversions. Their fragments have the bytes of the BF16 MMA's.
#pragma once

#include "ptx/base.cuh"

namespace ptx {

// c[16x8] += a[16x64] * b[64x8], E2M1 into FP32. It needs sm_120f.
//
// A scale register holds the four E4M3 scales of one row of a, or of one column of b. Row g + 8h takes that of lane
// 4g + 2 * pick_a + h, and column n that of lane 4n + pick_b. All lanes give the same picks.
DEVICE void mma_nvfp4(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 scale_a, u16 pick_a, u32 scale_b,
                      u16 pick_b) {
    asm volatile(
        "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, %11}, %12, {0, %13};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(scale_a), "h"(pick_a), "r"(scale_b),
          "h"(pick_b));
}

#define MMA_INT4(a_type)                                                                                          \
    asm volatile("mma.sync.aligned.m16n8k64.row.col.s32." a_type                                                  \
                 ".s4.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"                    \
                 : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(c[0]), "r"(c[1]), "r"(c[2]), \
                   "r"(c[3]))

// d[16x8] = c[16x8] + a[16x64] * b[64x8], in INT4. Only sm_80 to sm_89 have it in hardware.
template <bool IsUnsignedA>
DEVICE void mma_int4(u32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, const u32 (&c)[4]) {
    if constexpr (IsUnsignedA) {
        MMA_INT4("u4");
    } else {
        MMA_INT4("s4");
    }
}

// Rounds eight values to nearest even, and to 6 at most. The first of each pair goes in the high nibble. From sm_100f.
DEVICE u32 pack_e2m1(const float (&v)[8]) {
    u32 codes;
    asm("{ .reg .b8 a, b, c, d;"
        " cvt.rn.satfinite.e2m1x2.f32 a, %1, %2; cvt.rn.satfinite.e2m1x2.f32 b, %3, %4;"
        " cvt.rn.satfinite.e2m1x2.f32 c, %5, %6; cvt.rn.satfinite.e2m1x2.f32 d, %7, %8;"
        " mov.b32 %0, {a, b, c, d}; }"
        : "=r"(codes)
        : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "f"(v[4]), "f"(v[5]), "f"(v[6]), "f"(v[7]));
    return codes;
}

#define PACK_NIBBLES(type) asm("cvt.pack.sat." type ".s32.b32 %0, %1, %2, %0;" : "+r"(codes) : "r"(high), "r"(low))

// Shifts `codes` up by a byte, and puts two saturated nibbles below them.
template <bool IsUnsigned>
DEVICE u32 push_nibbles(u32 codes, int low, int high) {
    if constexpr (IsUnsigned) {
        PACK_NIBBLES("u4");
    } else {
        PACK_NIBBLES("s4");
    }
    return codes;
}

// From sm_89.
DEVICE float upcast_e4m3(u16 low_byte) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(low_byte));
    return ptx::upcast(f16{u16(pair)});
}

// Loads 16 bytes of shared memory. The compiler cannot narrow this to the words that are used.
DEVICE uint4 load_whole(const uint4* from) {
    uint4 v;
    asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(shared_address(from)));
    return v;
}

// These store with a predicate, where the compiler would branch round the address's arithmetic too.
DEVICE void store_if(bool wanted, u32* to, u32 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(to), "r"(value),
                 "r"(u32(wanted)));
}

DEVICE void store_if(bool wanted, u8* to, u16 low_byte) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u8 [%0], %1; }" ::"l"(to), "h"(low_byte),
                 "r"(u32(wanted)));
}

// Unlike `fmaxf`, this returns NaN if either is.
DEVICE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

}  // namespace ptx
