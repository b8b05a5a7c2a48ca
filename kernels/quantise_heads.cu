// Rounds queries, keys and values to the tiles of 8-bit attention, in two launches that are both bound by memory.
//
//     measure   a block for each band of a head's tokens: each channel's sum of keys, and its range of values
//     round     a block for each tile, which it holds in registers. It first merges what the bands have measured
//
// Keys lose their mean, which the softmax cannot see. Queries and keys are then rotated by a Hadamard matrix, which
// spreads an outlier over all channels and multiplies each score by 128. Sums have a fixed order, which the CPU shares.

#include "common/reduce.cuh"
#include "common/vec8.cuh"
#include "formats/quantised_heads.cuh"
#include "ptx/int8.cuh"

constexpr int kMeasureThreads = 256;
constexpr int kRoundThreads = kChannels;

// This keeps the product of two scales above zero, so that a masked score stays at minus infinity.
constexpr float kLeastMagnitude = 1e-12f;

// What some tokens of a head hold in each channel.
struct Statistics {
    float key_sum[kChannels];
    float least[kChannels];
    float greatest[kChannels];
};

// Mirrored in src/tensor/cuda/launch/int8_attention.rs.
struct QuantiseHeads {
    Matrix<const bf16> q, k, v;
    QuantisedHeads out;
    Statistics* statistics;  // [head][band]
    int bands;
    int band_tokens;
    float inverse_keys;
};

DEVICE float merged_key_sum(const Statistics* parts, int count, int channel) {
    float sum = 0.0f;
#pragma unroll 4
    for (int i = 0; i < count; i++) sum += parts[i].key_sum[channel];
    return sum;
}

DEVICE ValueRange merged_range(const Statistics* parts, int count, int channel) {
    ValueRange range = {-negative_infinity(), negative_infinity()};
#pragma unroll 4
    for (int i = 0; i < count; i++) {
        range.least = ptx::min_nan(range.least, parts[i].least[channel]);
        range.greatest = ptx::max_nan(range.greatest, parts[i].greatest[channel]);
    }
    return range;
}

// The grid is (bands, heads). Threads are laid out as [lanes][Vec8s of a token]; each lane takes every 16th token.
extern "C" __global__ void __launch_bounds__(kMeasureThreads) quantise_heads_measure(const QuantiseHeads p) {
    constexpr int kVecs = kChannels / kVec, kLanes = kMeasureThreads / kVecs;
    __shared__ __align__(16) Statistics lanes[kLanes];
    const int lane = threadIdx.x / kVecs, channel = threadIdx.x % kVecs * kVec;
    const int column = blockIdx.y * kChannels + channel;
    const int first = blockIdx.x * p.band_tokens, end = min(first + p.band_tokens, p.k.rows);

    Vec8 sum = {}, least = Vec8::splat(-negative_infinity()), greatest = Vec8::splat(negative_infinity());
#pragma unroll 4
    for (int token = first + lane; token < end; token += kLanes) {
        const Vec8 key = load(p.k.row(token) + column), value = load(p.v.row(token) + column);
        sum = Vec8::of([&](int i) { return sum[i] + key[i]; });
        least = Vec8::of([&](int i) { return ptx::min_nan(least[i], value[i]); });
        greatest = Vec8::of([&](int i) { return ptx::max_nan(greatest[i], value[i]); });
    }
    store(lanes[lane].key_sum + channel, sum);
    store(lanes[lane].least + channel, least);
    store(lanes[lane].greatest + channel, greatest);
    __syncthreads();

    if (threadIdx.x >= kChannels) return;
    Statistics& band = p.statistics[blockIdx.y * p.bands + blockIdx.x];
    const ValueRange range = merged_range(lanes, kLanes, threadIdx.x);
    band.key_sum[threadIdx.x] = merged_key_sum(lanes, kLanes, threadIdx.x);
    band.least[threadIdx.x] = range.least;
    band.greatest[threadIdx.x] = range.greatest;
}

// Four lanes hold a token, and lane t has channels 16t to 16t + 15 of each half of it.
class TokenPart {
public:
    static constexpr int kLanes = 4;
    static constexpr int kVecs = kChannels / kLanes / kVec;

    // Returns the first channel of Vec8 number `i`.
    DEVICE static int channel(int i) { return i / 2 * (kChannels / 2) + lane_id() % kLanes * 16 + i % 2 * kVec; }

    // `vec(i)` gives the channels from `channel(i)` on.
    template <class F>
    DEVICE void fill(F vec) {
#pragma unroll
        for (int i = 0; i < kVecs; i++) {
            const Vec8 values = vec(i);
#pragma unroll
            for (int j = 0; j < kVec; j++) x_[i * kVec + j] = values[j];
        }
    }

    DEVICE void rotate() {
#pragma unroll
        for (int span = 1; span < 16; span *= 2) butterflies(span);
#pragma unroll
        for (int span = 1; span < kLanes; span *= 2) {
            const float sign = lane_id() & span ? -1.0f : 1.0f;
#pragma unroll
            for (float& x : x_) x = fmaf(sign, x, shuffle_xor(x, span));
        }
        butterflies(16);
    }

    DEVICE float largest_magnitude() const {
        float amax = kLeastMagnitude;
#pragma unroll
        for (float x : x_) amax = ptx::max_nan(amax, fabsf(x));
        return amax;
    }

    DEVICE void store(u8* codes, float factor) const {
        const auto word = [&](int i) {
            return ptx::pack_s8(x_[i] * factor, x_[i + 1] * factor, x_[i + 2] * factor, x_[i + 3] * factor);
        };
#pragma unroll
        for (int i = 0; i < kVecs * kVec; i += 16) {
            *reinterpret_cast<uint4*>(codes + channel(i / kVec)) = {word(i), word(i + 4), word(i + 8), word(i + 12)};
        }
    }

private:
    DEVICE void butterflies(int span) {
#pragma unroll
        for (int i = 0; i < kVecs * kVec; i++) {
            if (i & span) continue;
            const float low = x_[i], high = x_[i + span];
            x_[i] = low + high, x_[i + span] = low - high;
        }
    }

    float x_[kVecs * kVec];
};

class TileRounder {
public:
    DEVICE TileRounder(const QuantiseHeads& p, u32 (&words)[kChannels])
        : p_(p),
          bands_(p.statistics + blockIdx.y * p.bands),
          tile_(p.out.tiles[p.out.queries(blockIdx.y) + blockIdx.x]),
          words_(words) {}

    // Warp w takes the 32 tokens whose scores lane w of a quad will hold, eight at a time.
    template <bool AreKeys>
    DEVICE void round_tokens(const Matrix<const bf16>& tokens, int first) const {
        constexpr int kPasses = 4;
        __shared__ __align__(16) float mean[kChannels];
        const int quad = lane_id() / TokenPart::kLanes;
        const auto row = [&](int pass) { return pass * 32 + quad / 2 * 8 + warp_id() * 2 + quad % 2; };

        uint4 packed[kPasses][TokenPart::kVecs];
#pragma unroll
        for (int pass = 0; pass < kPasses; pass++) {
#pragma unroll
            for (int i = 0; i < TokenPart::kVecs; i++)
                packed[pass][i] = read(tokens, first + row(pass), TokenPart::channel(i));
        }
        if constexpr (AreKeys) {
            bf16 rounded;
            downcast(rounded, merged_key_sum(bands_, p_.bands, threadIdx.x) * p_.inverse_keys);
            mean[threadIdx.x] = upcast(rounded);
            __syncthreads();
        }

        TokenPart parts[kPasses];
        float amax[kPasses];
        const auto larger = [](float a, float b) { return ptx::max_nan(a, b); };
#pragma unroll
        for (int pass = 0; pass < kPasses; pass++) {
            parts[pass].fill([&](int i) {
                const Vec8 x = unpack(packed[pass][i]), centre = AreKeys ? load(mean + TokenPart::channel(i)) : Vec8{};
                return Vec8::of([&](int j) { return x[j] - centre[j]; });
            });
            parts[pass].rotate();
            amax[pass] = parts[pass].largest_magnitude();
        }
        const float of_warp = lane_reduce<kWarp>(larger(larger(amax[0], amax[1]), larger(amax[2], amax[3])), larger);
#pragma unroll
        for (int pass = 0; pass < kPasses; pass++) {
            const float largest = AreKeys ? of_warp : lane_reduce<TokenPart::kLanes>(amax[pass], larger);
            parts[pass].store(tile_.codes[row(pass)], __frcp_rn(largest) * 127.0f);
            if (lane_id() % TokenPart::kLanes == 0) words_[row(pass)] = __float_as_uint(largest * (1.0f / 127.0f));
        }
        __syncthreads();
    }

    // A thread transposes 16 tokens of eight channels, and eight lanes write a whole row.
    DEVICE void round_values(int first) const {
        const int column = threadIdx.x % 8 * 16, channel = threadIdx.x / 8 * kVec;
        uint4 packed[16];
#pragma unroll
        for (int i = 0; i < 16; i++) packed[i] = read(p_.v, first + column + key_in_column(i), channel);

        // Adding zero leaves only one of the two zeros.
        const ValueRange own = merged_range(bands_, p_.bands, threadIdx.x);
        words_[threadIdx.x] = ptx::pack_bf16(own.least + 0.0f, own.greatest + 0.0f);
        __syncthreads();

#pragma unroll
        for (int c = 0; c < kVec; c++) {
            const ValueRange range = ValueRange::of(words_[channel + c]);
            const float factor = __frcp_rn(fmaxf(range.width(), 1e-30f)) * 255.0f;
            const auto level = [&](int i) { return (unpack(packed[i])[c] - range.least) * factor; };
            const auto word = [&](int i) { return ptx::pack_u8(level(i), level(i + 1), level(i + 2), level(i + 3)); };
            u8* codes = tile_.codes[row_of_channel(channel + c)] + column;
            *reinterpret_cast<uint4*>(codes) = {word(0), word(4), word(8), word(12)};
        }
    }

    DEVICE void store_trailer() const { tile_.trailer[threadIdx.x] = words_[threadIdx.x]; }

private:
    DEVICE static uint4 read(const Matrix<const bf16>& tokens, int token, int channel) {
        return *reinterpret_cast<const uint4*>(tokens.clamped_row(token) + blockIdx.y * kChannels + channel);
    }

    const QuantiseHeads& p_;
    const Statistics* const bands_;
    QuantisedTile& tile_;
    u32 (&words_)[kChannels];  // the trailer, in shared memory
};

// The grid is (tiles of a head, heads).
extern "C" __global__ void __launch_bounds__(kRoundThreads, 3) quantise_heads_round(const QuantiseHeads p) {
    __shared__ u32 trailer[kChannels];
    const TileRounder rounder(p, trailer);
    const int key_tile = blockIdx.x - p.out.query_tiles, value_tile = key_tile - p.out.key_tiles;
    if (key_tile < 0) {
        rounder.round_tokens<false>(p.q, blockIdx.x * kTileTokens);
    } else if (value_tile < 0) {
        rounder.round_tokens<true>(p.k, key_tile * kTileTokens);
    } else {
        rounder.round_values(value_tile * kTileTokens);
    }
    rounder.store_trailer();
}
