// 8-bit attention keeps its operands in tiles of 128 tokens of one head. Mirrored in src/tensor/op/int8_attention.rs.
//
// A head's query tiles come first, then its key tiles, then its value tiles. The last token repeats to fill a tile.
// Each tile is 128 rows of 128 codes, and a trailer of 128 words:
//
//                a row       codes       a word of the trailer
//     queries    a token     signed      the row's scale, in FP32
//     keys       a token     signed      the row's scale, which the keys of one lane's scores share
//     values     a channel   unsigned    a channel's least and greatest value over all tiles, in BF16
#pragma once

#include "common/types.cuh"

constexpr int kChannels = 128;  // of a head
constexpr int kTileTokens = 128;

struct QuantisedTile {
    u8 codes[128][128];
    u32 trailer[128];

    DEVICE float scale(int row) const { return __uint_as_float(trailer[row]); }
};

// An accumulator gives lane t keys 2t and 2t + 1 of every eight, but an 8-bit A operand takes four consecutive bytes
// from it. The columns of a value tile have the same order as those bytes, so weights need no shuffle:
//
//     column   0 1 2 3   4 5  6  7   8 9 10 11   12 13 14 15
//     key      0 1 8 9   2 3 10 11   4 5 12 13    6  7 14 15
DEVICE constexpr int key_in_column(int column) {
    return column / 16 * 16 + column / 2 % 2 * 8 + column / 4 % 4 * 2 + column % 2;
}

// The rows of a value tile are ordered so that a lane's part of four accumulators is eight consecutive channels, which
// it stores at once.
DEVICE constexpr int row_of_channel(int channel) {
    return channel / 32 * 32 + channel / 2 % 4 * 8 + channel / 8 % 4 * 2 + channel % 2;
}

// A value is `least + code * (greatest - least) / 255`.
struct ValueRange {
    float least, greatest;

    DEVICE static ValueRange of(u32 word) { return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)}; }
    DEVICE float width() const { return greatest - least; }
};

// Mirrored in src/tensor/cuda/launch/int8_attention.rs.
struct QuantisedHeads {
    QuantisedTile* tiles;
    int query_tiles;
    int key_tiles;

    DEVICE int queries(int head) const { return head * (query_tiles + 2 * key_tiles); }
    DEVICE int keys(int head) const { return queries(head) + query_tiles; }
    DEVICE int values(int head) const { return keys(head) + key_tiles; }
};
