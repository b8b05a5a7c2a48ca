// These kernels dequantise the low-bit weights of src/tensor/low_bit.rs to BF16, with the bits that it gives.
//
// They are bound by memory. A thread takes one Vec8. Both sides of a matrix are multiples of 128, so every warp is
// whole, and holds whole groups of a rotation.
#include "formats/blocks.cuh"
#include "formats/rotation.cuh"
#include "formats/scale_tiles.cuh"

// Mirrored in src/tensor/cuda/launch/pointwise.rs. What a weight lacks is null.
struct LowBitDequantisation {
    Matrix<const u8> codes;
    Matrix<const u32> blocks;
    Matrix<bf16> out;
    const float* row_scales;
    const float* column_scales;
    const float* levels;
    int rotation;
    float normalisation;
};

// This is a thread's place in the weight. Each format is a function from it to eight codes times their block's scale.
struct Place {
    const LowBitDequantisation& p;
    u32 row, column;

    DEVICE u32 nibbles() const { return reinterpret_cast<const u32*>(p.codes.row(row))[column / kVec]; }
    DEVICE uint2 bytes() const { return reinterpret_cast<const uint2*>(p.codes.row(row))[column / kVec]; }
    DEVICE u32 word(u32 run = kRun) const { return *scale_word(p.blocks, row, column / run); }
    // For formats whose word has a byte for each quarter of its run.
    DEVICE u32 scale_byte(u32 run) const { return word(run) >> column % run / (run / 4) * 8 & 0xff; }
};

DEVICE u32 high_first(u32 nibbles, int i) { return nibbles >> 4 * (i ^ 1) & 15; }

// Placed like this in an FP16, an E2M1 code is 2^14 times too small.
DEVICE Vec8 nvfp4(Place at) {
    const u32 nibbles = at.nibbles();
    const float scale = upcast_fp8<E4M3>(at.scale_byte(kRun), 0, 0x1p14f).x;
    const auto level = [](u32 code) { return upcast(f16{u16((code & 8) << 12 | (code & 7) << 9)}); };
    return Vec8::of([&](int i) { return level(high_first(nibbles, i)) * scale; });
}

template <bool IsSigned>
DEVICE Vec8 integers(Place at) {
    const u32 nibbles = at.nibbles() ^ (IsSigned ? 0x88888888 : 0), word = at.p.blocks.data ? at.word() : 0x3f800000;
    const float scale = __uint_as_float(word & 0xffff0000), offset = __uint_as_float(word << 16);
    // In the low bits of 2^23, a nibble is converted by a subtraction.
    const auto level = [&](int i) {
        return __uint_as_float(0x4b000000 | nibbles >> 4 * i & 15) - (0x1p23f + 8 * IsSigned);
    };
    return Vec8::of([&](int i) { return fmaf(level(i), scale, offset); });
}

// Each lane holds one level of the table, and a shuffle looks it up.
DEVICE Vec8 nf4(Place at) {
    const u32 nibbles = at.nibbles();
    const float level = at.p.levels[lane_id() % 16], scale = __uint_as_float(at.word());
    return Vec8::of([&](int i) { return __shfl_sync(0xffffffff, level, high_first(nibbles, i)) * scale; });
}

DEVICE Vec8 mxfp8(Place at) {
    const uint2 bytes = at.bytes();
    const float scale = __uint_as_float(max(at.scale_byte(2 * kRun) << 23, 1u << 22));
    const auto quad = [](u32 word) { return upcast_fp8<E4M3>(word, word >> 16, 1.0f); };
    const Vec8 levels = Vec8::join(quad(bytes.x), quad(bytes.y));
    return Vec8::of([&](int i) { return levels[i] * scale; });
}

DEVICE Vec8 int8(Place at) {
    const uint2 bytes = at.bytes();
    const auto quad = [](u32 word) { return scale_quants(word ^ each_byte(128), kByteUnit, -128.0f); };
    return Vec8::join(quad(bytes.x), quad(bytes.y));
}

template <Vec8 format(Place)>
DEVICE void dequantise(const LowBitDequantisation& p) {
    for_own_vec8(p.out, [&](u32 row, Columns c) {
        const Vec8 v = regular_hadamard(format(Place{p, row, u32(c.first)}), p.rotation);
        const float by_row = (p.row_scales ? p.row_scales[row] : 1.0f) * p.normalisation;
        const Vec8 by_column = p.column_scales ? load(p.column_scales + c.first) : Vec8::splat(1.0f);
        store(p.out.row(row) + c.first, Vec8::of([&](int i) { return v[i] * by_row * by_column[i]; }));
    });
}

#define DEQUANTISE_KERNEL(name, format)                                                             \
    extern "C" __global__ void __launch_bounds__(256) expand_##name(const LowBitDequantisation p) { \
        dequantise<format>(p);                                                                      \
    }

DEQUANTISE_KERNEL(nvfp4, nvfp4)
DEQUANTISE_KERNEL(int4, integers<true>)
DEQUANTISE_KERNEL(uint4, integers<false>)
DEQUANTISE_KERNEL(nf4, nf4)
DEQUANTISE_KERNEL(mxfp8, mxfp8)
DEQUANTISE_KERNEL(int8, int8)
