// These wrap the portable instructions that 8-bit attention needs beyond those of `base.cuh`.
#pragma once

#include "ptx/base.cuh"

namespace ptx {

// Unlike `fmaxf` and `fminf`, these return a NaN if either operand is one.
DEVICE float max_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float min_nan(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float log2(float x) {
    float y;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

#define PACK_BYTES(type)                                     \
    asm("{ .reg .b32 upper; cvt.pack.sat." type              \
        ".s32.b32 upper, %4, %3, 0;"                         \
        "cvt.pack.sat." type ".s32.b32 %0, %2, %1, upper; }" \
        : "=r"(word)                                         \
        : "r"(whole(a)), "r"(whole(b)), "r"(whole(c)), "r"(whole(d)))

// These round to nearest even and saturate, and `a` comes first in memory. From sm_86, ptxas makes one F2IP of two
// conversions and their pack.
DEVICE u32 pack_s8(float a, float b, float c, float d) {
    const auto whole = [](float x) { return __float2int_rn(x); };
    u32 word;
    PACK_BYTES("s8");
    return word;
}

DEVICE u32 pack_u8(float a, float b, float c, float d) {
    // sm_80 would convert in the special-function unit. The bits of a subnormal are a rounded integer too.
    const auto whole = [](float x) { return __CUDA_ARCH__ < 860 ? __float_as_int(x * 0x1p-149f) : __float2int_rn(x); };
    u32 word;
    PACK_BYTES("u8");
    return word;
}

// Adds the four unsigned bytes of `word` to `sum`.
DEVICE u32 add_bytes(u32 sum, u32 word) {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(0x01010101));
    return sum;
}

#define MMA_BYTES(types)                                                                                          \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." types                                                   \
                 ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"                       \
                 : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(c[0]), "r"(c[1]), "r"(c[2]), \
                   "r"(c[3]))

// d[16x8] = a[16x32] * b[32x8] + c[16x8], for signed and for unsigned bytes.
DEVICE void mma_s8(int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, const int (&c)[4]) { MMA_BYTES("s8.s8"); }
DEVICE void mma_u8(int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, const int (&c)[4]) { MMA_BYTES("u8.u8"); }

}  // namespace ptx
