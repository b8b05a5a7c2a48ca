// Flash attention on 8-bit tensor cores, for heads of 128 with no mask. It reads the tiles of quantise_heads.cu.
//
// A block takes 128 queries of one head, 32 to a warp, and walks the keys 128 at a time. A warp scores one half of its
// queries at a time, since the output takes half of its registers, and then weights the values for both halves at once.
// Values arrive while scores are computed, and the next keys while the values are used, which makes 49 KB and two
// blocks to an SM. It is bound by the tensor cores, as long as one block's softmax overlaps the other's MMAs.

#include "ops/int8_attention.cuh"

constexpr int kHalves = 2;  // of a warp's queries, 16 in each
constexpr int kThreads = kTileTokens / (kHalves * kAccumRows) * kWarp;

using CodeTile = Tile<128, 64>;  // whose columns are pairs of bytes
using Copy = TileCopy<CodeTile, kThreads>;

// Queries lie in the order of their fragments, so that one register addresses them all. Trailers have no swizzle.
struct Shared {
    QuantisedTile queries, keys;
    u8 values[CodeTile::kBytes];
};

class Attention {
public:
    DEVICE Attention(const Int8Attention& p, const Shared& shared) : p_(p), shared_(shared) {}

    DEVICE void run() {
        int tile = p_.heads.key_tiles - 1;
        load_queries();
        load_keys(tile);
        attend<true>(tile);
#pragma unroll 1
        while (--tile >= 0) attend<false>(tile);
#pragma unroll
        for (int m = 0; m < kHalves; m++) {
            softmax_[m].store(output_[m], p_, blockIdx.y, blockIdx.x * kTileTokens + first_row(m));
        }
    }

private:
    DEVICE static int first_row(int m) { return (warp_id() * kHalves + m) * kAccumRows; }

    DEVICE CodeTile key_tile() const { return {ptx::shared_address(shared_.keys.codes)}; }
    DEVICE CodeTile value_tile() const { return {ptx::shared_address(shared_.values)}; }
    DEVICE u32 query_fragment(int m, int k) const {
        return ptx::shared_address(shared_.queries.codes) + ((m * kSteps + k) * kThreads + threadIdx.x) * kChunkBytes;
    }

    DEVICE static void load_codes(CodeTile to, const QuantisedTile& from) {
        const uint4* own = reinterpret_cast<const uint4*>(from.codes) + threadIdx.x;
#pragma unroll
        for (int pass = 0; pass < Copy::kPasses; pass++) ptx::cp_async(Copy::address(to, pass), own + pass * kThreads);
    }

    DEVICE static void load_trailer(const QuantisedTile& to, const QuantisedTile& from) {
        const uint4* own = reinterpret_cast<const uint4*>(from.trailer) + threadIdx.x;
        if (threadIdx.x < kWarp) ptx::cp_async(ptx::shared_address(to.trailer) + threadIdx.x * kChunkBytes, own);
    }

    DEVICE void load_queries() const {
        const QuantisedTile& from = p_.heads.tiles[p_.heads.queries(blockIdx.y) + blockIdx.x];
#pragma unroll
        for (int i = 0; i < kHalves * kSteps; i++) {
            const int m = i / kSteps, k = i % kSteps, chunk = 2 * k + lane_id() / 16;
            ptx::cp_async(query_fragment(m, k), from.codes[first_row(m) + lane_id() % 16] + chunk * kChunkBytes);
        }
        load_trailer(shared_.queries, from);
    }

    DEVICE void load_keys(int tile) const {
        const QuantisedTile& from = p_.heads.tiles[p_.heads.keys(blockIdx.y) + tile];
        load_codes(key_tile(), from);
        load_trailer(shared_.keys, from);
        ptx::cp_async_commit();
    }

    DEVICE void load_values(int tile) const {
        load_codes(value_tile(), p_.heads.tiles[p_.heads.values(blockIdx.y) + tile]);
        ptx::cp_async_commit();
    }

    // After this, the last copy has landed, and every warp has left the buffer that is refilled next.
    DEVICE static void await_tile() {
        ptx::cp_async_wait<0>();
        __syncthreads();
    }

    template <bool Edge>
    DEVICE void attend(int tile) {
        await_tile();
        load_values(tile);
        Weights weights[kHalves];
        Rescaling rescalings[kHalves];
#pragma unroll
        for (int m = 0; m < kHalves; m++) {
            IntTile scores;
            // From sm_90, ptxas would keep the fragments of keys for the second half, and spill.
            if (__CUDA_ARCH__ >= 900 && m > 0) ptx::scheduling_fence();
            score(scores, m);
            if constexpr (Edge) mask_keys(scores, p_.keys_in_last_tile);
            const float key_scale = shared_.keys.scale(Accumulator::column()) * p_.scale_log2e;
            const auto scale = [&](int half) {
                return shared_.queries.scale(own_row_ + m * kAccumRows + half * 8) * key_scale;
            };
            rescalings[m] = softmax_[m].exponentiate(scores, {scale(0), scale(1)});
            softmax_[m].round(scores, rescalings[m], weights[m]);
        }

        await_tile();
        if (tile > 0) load_keys(tile - 1);
#pragma unroll
        for (int n = 0; n < kChannels / 16; n += kPanel) weight_values(weights, rescalings, n);
    }

    DEVICE void score(IntTile& scores, int m) const {
        const IntAccumulator bias = {{kScoreBiasBits, kScoreBiasBits, kScoreBiasBits, kScoreBiasBits}};
#pragma unroll
        for (int k = 0; k < kSteps; k++) {
            FragmentA a;
            ptx::ldmatrix(a.r, query_fragment(m, k));
#pragma unroll
            for (int n = 0; n < kTileTokens / 8; n += 2) {
                const FragmentB b = reader_.b(key_tile(), n / 2, k);
                ptx::mma_s8(scores[n].r, a.r, b.r[0], b.r[1], (k ? scores[n] : bias).r);
                ptx::mma_s8(scores[n + 1].r, a.r, b.r[2], b.r[3], (k ? scores[n + 1] : bias).r);
            }
        }
    }

    // The products are summed a panel of channels at a time. It has so many fragments, for eight independent MMAs.
    static constexpr int kPanel = 2;

    DEVICE void weight_values(const Weights (&weights)[kHalves], const Rescaling (&rescalings)[kHalves], int first) {
        IntAccumulator products[kHalves][2 * kPanel] = {};
#pragma unroll
        for (int k = 0; k < kSteps; k++) {
#pragma unroll
            for (int n = 0; n < 2 * kPanel; n += 2) {
                const FragmentB b = reader_.b(value_tile(), first + n / 2, k);
#pragma unroll
                for (int m = 0; m < kHalves; m++) {
                    ptx::mma_u8(products[m][n].r, weights[m][k].r, b.r[0], b.r[1], products[m][n].r);
                    ptx::mma_u8(products[m][n + 1].r, weights[m][k].r, b.r[2], b.r[3], products[m][n + 1].r);
                }
            }
        }
        // ptxas would run several panels at once, and spill. This way the FMAs overlap the next panel alone.
        ptx::scheduling_fence();
#pragma unroll
        for (int m = 0; m < kHalves; m++) {
#pragma unroll
            for (int n = 0; n < 2 * kPanel; n++) rescalings[m].accumulate(output_[m][2 * first + n], products[m][n]);
        }
    }

    const Int8Attention& p_;
    const Shared& shared_;
    const FragmentReader<CodeTile> reader_{0};
    const int own_row_ = first_row(0) + Accumulator::row(0);
    ByteSoftmax softmax_[kHalves];
    AccumulatorTile output_[kHalves] = {};
};

// The grid is (query tiles, heads), so blocks that run together share their keys and values in L2.
extern "C" __global__ void __launch_bounds__(kThreads, 2) attention_int8_128x128(const Int8Attention p) {
    extern __shared__ __align__(128) u8 shared[];
    Attention(p, *reinterpret_cast<const Shared*>(shared)).run();
}
