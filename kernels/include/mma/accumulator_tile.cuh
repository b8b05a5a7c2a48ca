// Native MMAs read boxes of operands from shared memory, and their results reach each warp as accumulator tiles.
#pragma once

#include "mma/tile.cuh"

enum class Format { kBf16, kInt8, kFp8, kFp4 };

constexpr int kAccumRows = 16;
constexpr int kAccumCols = 128;

// An INT8 MMA accumulates in INT32, and the others in FP32.
template <Format F>
struct AccumulatorOf {
    using Type = Accumulator;
};
template <>
struct AccumulatorOf<Format::kInt8> {
    struct Type {
        int r[4];
    };
};

// An accumulator tile is a warp's 16x128 results, as `mma.sync` accumulators side by side.
template <Format F>
using AccumulatorTileOf = typename AccumulatorOf<F>::Type[kAccumCols / 8];
using AccumulatorTile = AccumulatorTileOf<Format::kBf16>;

// A k-block is 128 bytes of each row, which is counted as 64 values whatever the format. An MMA takes a quarter of it.
constexpr int kBlockK = 64;
constexpr int kMmasPerKBlock = 4;

// A box is one k-block of some rows, as TMA lays it out. Its swizzle is that of `Tile`.
template <int Rows>
struct __align__(1024) Box {
    bf16 values[Rows][kBlockK];

    DEVICE u32 address(int row = 0) const { return ptx::shared_address(values[row]); }
};

// A descriptor tells an MMA where an operand lies. Groups of eight rows are 1024 bytes apart, with a 128-byte swizzle.
class Descriptor {
public:
    // `next_box` counts only for an operand of [K][N]: it is the distance in bytes to the next 64 columns.
    DEVICE explicit Descriptor(u32 address, u32 next_box = 16) : low_(address % (1 << 18) / 16 | next_box / 16 << 16) {}

    DEVICE u64 after(u32 bytes) const { return u64(kHigh) << 32 | (low_ + bytes / 16); }

    // Describes step `k` of a k-block of a [rows][K] operand, starting at `row`, which is a multiple of eight.
    DEVICE u64 step(int k, int row = 0) const {
        return after((row * kBlockK + k * kBlockK / kMmasPerKBlock) * sizeof(bf16));
    }

private:
    static constexpr u32 kVersion = __CUDA_ARCH__ >= 1000;
    static constexpr u32 kHigh = 1024 / 16 | kVersion << 14 | 1 << 30;

    u32 low_;
};

// This is a tile of formats/scale_tiles.cuh in shared memory: the NVFP4 scales of 128 rows for one MMA.
struct __align__(128) ScaleTile {
    static constexpr u32 kColumns = 4;  // that it fills in tensor memory

    u32 words[128];

    DEVICE u32 address() const { return ptx::shared_address(words); }

    // It has no swizzle, and groups of eight chunks are 128 bytes apart.
    DEVICE u64 descriptor() const { return u64(128 / 16 | 1 << 14) << 32 | address() % (1 << 18) / 16; }
};
