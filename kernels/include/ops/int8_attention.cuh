// The 8-bit attention kernels share these arguments, and all that a warp does between its MMAs.
//
// Both products sum in INT32, and neither is ever converted, since its bits can be read as a float:
//
//   - A score is under 2^22 in magnitude. Added to the bits of 1.5 * 2^23, it gives that float plus the score.
//   - Weights and values are unsigned, and a tile's sum of their products is under 2^23. Its bits are the subnormal
//     that is 2^-149 times the sum, and an FMA takes subnormals at its full rate.
//
// Keys are walked backwards, so that the tile which overhangs their end comes first, outside the steady-state loop.
#pragma once

#include "common/reduce.cuh"
#include "common/vec8.cuh"
#include "formats/quantised_heads.cuh"
#include "mma/accumulator_tile.cuh"
#include "ptx/int8.cuh"

// Mirrored in src/tensor/cuda/launch/int8_attention.rs.
struct Int8Attention {
    Matrix<bf16> out;
    QuantisedHeads heads;
    int keys_in_last_tile;
    float scale_log2e;  // of the rotated scores
};

using IntAccumulator = AccumulatorOf<Format::kInt8>::Type;
using IntTile = AccumulatorTileOf<Format::kInt8>;

// An MMA takes 32 bytes of a tile's 128.
constexpr int kSteps = 4;
using Weights = FragmentA[kSteps];

constexpr float kScoreBias = 0x1.8p23f;
constexpr int kScoreBiasBits = 0x4b400000;

// The bits of minus infinity are a negative integer, so a masked score is the least both as an integer and as a float.
DEVICE void mask_keys(IntTile& scores, int keys) {
    const int visible = keys - Accumulator::column();
#pragma unroll
    for (int i = 0; i < kTileTokens / 2; i++) {
        if (i / 4 * 8 + i % 2 >= visible) scores[i / 4].r[i % 4] = __float_as_int(negative_infinity());
    }
}

// These factors take the two rows that a thread has a part of from the last tile's unit to the next one's.
struct Rescaling {
    float of_row[2];

    // Adds a tile's products of weights and values to the output.
    DEVICE void accumulate(Accumulator& output, const IntAccumulator& products) const {
#pragma unroll
        for (int i = 0; i < 4; i++) output.r[i] = fmaf(output.r[i], of_row[i / 2], __int_as_float(products.r[i]));
    }
};

// This is an online softmax whose weights are bytes. Each tile's largest weight is 255, so that a long tail of small
// weights is not rounded to nothing. The sums so far move to each tile's unit, up or down, in the FMA that adds it.
class ByteSoftmax {
public:
    // Turns biased scores into the bits of unrounded weights. `scales` take each row's scores to powers of two.
    DEVICE Rescaling exponentiate(IntTile& scores, const float (&scales)[2]) {
        const auto larger = [](float a, float b) { return ptx::max_nan(a, b); };
        Rescaling rescaling;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            // A scale that is not finite leaves a NaN in the maximum, and so in every later sum.
            const float own = (__int_as_float(largest(scores, half)) - kScoreBias) * scales[half];
            const float floor = top_[half] + ptx::log2(sum_[half]) - kLog2OfLargestSum;
            const float top = lane_reduce<4>(larger(own, floor), larger);
            rescaling.of_row[half] = ptx::exp2(top_[half] - top);
            top_[half] = top;

            const float offset = fmaf(-kScoreBias, scales[half], kLog2Of255 - top);
#pragma unroll
            for (int i = 0; i < kTileTokens / 4; i++) {
                int& score = scores[i / 2].r[2 * half + i % 2];
                score = __float_as_int(ptx::exp2(fmaf(__int_as_float(score), scales[half], offset)));
            }
        }
        return rescaling;
    }

    // Rounds the weights. The denominator sums them as rounded, so that an offset of the values' codes cancels.
    DEVICE void round(const IntTile& unrounded, Rescaling rescaling, Weights& weights) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            u32 sum = 0;
#pragma unroll
            for (int n = 0; n < 2 * kSteps; n++) {
                const auto at = [&](int i) { return __int_as_float(unrounded[2 * n + i / 2].r[2 * half + i % 2]); };
                const u32 word = ptx::pack_u8(at(0), at(1), at(2), at(3));
                weights[n / 2].r[n % 2 * 2 + half] = word;
                sum = ptx::add_bytes(sum, word);
            }
            sum_[half] = fmaf(sum_[half], rescaling.of_row[half], float(int(sum)));
        }
    }

    // Stores the 16 rows from `first_row`. Each is a weighted mean of codes, which the values' ranges turn into values.
    DEVICE void store(const AccumulatorTile& output, const Int8Attention& p, int head, int first_row) const {
        const u32* ranges = p.heads.tiles[p.heads.values(head)].trailer;
        // No float is 2^149, so that factor comes in two parts.
        const auto normaliser = [&](int half) {
            return ptx::reciprocal(lane_reduce<4>(sum_[half], Sum{})) * (0x1p49f / 255.0f);
        };
        const float normalisers[2] = {normaliser(0), normaliser(1)};
#pragma unroll
        for (int n = 0; n < kChannels / 8; n += 4) {
            const int channel = 8 * n + lane_id() % 4 * kVec;
            const Vec8 words = load(reinterpret_cast<const float*>(ranges + channel));
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const Vec8 values = Vec8::of([&](int i) {
                    const ValueRange range = ValueRange::of(__float_as_uint(words[i]));
                    const float share = output[n + i / 2].r[2 * half + i % 2] * 0x1p100f * normalisers[half];
                    return fmaf(share, range.width(), range.least);
                });
                const int row = first_row + Accumulator::row(half);
                if (row < p.out.rows) ::store(p.out.row(row) + head * kChannels + channel, values);
            }
        }
    }

private:
    static constexpr float kLog2Of255 = 7.99435344f;
    // The unit never falls so far that the sums would exceed this. A tile that it holds back is too small to matter.
    static constexpr float kLog2OfLargestSum = 50.0f;

    // Biased scores are ordered as integers too, of which sm_90 compares three at once.
    DEVICE static int largest(const IntTile& scores, int half) {
        int chains[2] = {scores[0].r[2 * half], scores[0].r[2 * half + 1]};
#pragma unroll
        for (int n = 1; n < kTileTokens / 8; n++) {
            chains[n % 2] = max(max(chains[n % 2], scores[n].r[2 * half]), scores[n].r[2 * half + 1]);
        }
        return max(chains[0], chains[1]);
    }

    float top_[2] = {negative_infinity(), negative_infinity()};  // the exponent whose weight is 255
    float sum_[2] = {};                                          // of this lane's weights
};
