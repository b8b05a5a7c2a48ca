// Low-bit matrices have a 32-bit word of scales for each run of a row. src/tensor/low_bit.rs says what a word holds.
//
// The words are a matrix with a row for each band of 128 rows, which has a tile for each run. A tile is 32 chunks of 16
// bytes, and chunk i has the words of rows i, i + 32, i + 64 and i + 96.
#pragma once

#include "common/types.cuh"

constexpr u32 kBandRows = 128;
constexpr u32 kRun = 64;

template <class Word>
DEVICE Word* scale_word(const Matrix<Word>& tiles, u32 row, u32 run) {
    return tiles.row(row / kBandRows) + (run * kBandRows + row % 32 * 4 + row % kBandRows / 32);
}
