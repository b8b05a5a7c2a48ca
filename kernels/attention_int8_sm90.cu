// Flash attention on sm_90a's 8-bit tensor cores, for heads of 128 with no mask. It reads the tiles of
// quantise_heads.cu.
//
// A work tile is 128 queries, 64 to each consumer group, and one thread loads tiles for both by TMA. A tile's
// exponentials take the special-function unit as long as its MMAs take the tensor cores, so both bound it. The groups
// issue MMAs in ping-pong, as in attention_sm90.cu, and a group's softmax also overlaps its own last P V.

#include "ops/int8_attention.cuh"
#include "ops/native_attention.cuh"
#include "ptx/wgmma.cuh"

// One box of TMA holds a tile with its trailer. The swizzle leaves the trailer's first 32 words in their places.
struct __align__(1024) Stage {
    QuantisedTile tile;

    DEVICE Descriptor rows(int first = 0) const {
        return Descriptor(ptx::opaque(ptx::shared_address(tile.codes[first])));
    }
};

template <u32 Stages>
struct TileRing : Ring<Stages> {
    Stage stages[Stages];

    DEVICE void load(u32 iter, const TensorMap& map, int tile) {
        const u32 full = this->full(iter).address();
        this->wait_until_empty(iter);
        ptx::mbarrier_expect(full, sizeof(QuantisedTile));
        const int row = tile * (sizeof(QuantisedTile) / sizeof(QuantisedTile::codes[0]));
        ptx::tma_load(ptx::shared_address(&stages[this->stage(iter)]), {&map, 0, row}, full);
    }

    DEVICE const Stage& await(u32 iter) {
        this->wait_until_full(iter);
        return stages[this->stage(iter)];
    }

    // Every lane may have read the trailer.
    DEVICE void release(u32 iter) {
        __syncwarp();
        this->empty(iter).arrive();
    }
};

class Attention {
public:
    DEVICE static void run(const Int8Attention& p, const TensorMap& map) {
        if (threadIdx.x == 0) {
            shared().queries.init(1, kConsumerWarps);
            shared().ring.init(1, kConsumerWarps);
            shared().ping_pong.init();
            ptx::fence_mbarrier_init();
        }
        __syncthreads();
        specialise_warps([&] { load(p, map); }, [] {}, [&](Consumer consumer) { Attention(p, consumer).consume(); });
    }

private:
    static constexpr int kStages = 8;
    static_assert(kStages >= 3, "gate 13");

    // Keys and values share a ring, in the order of their use: values lag by one tile.
    struct Shared {
        TileRing<2> queries;
        TileRing<kStages> ring;
        PingPong ping_pong;
    };

    DEVICE static Shared& shared() { return shared_as<Shared>(); }

    DEVICE static int query_tile(const Int8Attention& p, WorkTile work) {
        return p.heads.queries(work.head) + work.first_query / kTileTokens;
    }

    DEVICE static void load(const Int8Attention& p, const TensorMap& map) {
        u32 work_count = 0, iter = 0;
        WorkTile::for_each<kTileTokens>(p, [&](WorkTile work) {
            const int keys = p.heads.keys(work.head), values = p.heads.values(work.head);
            shared().queries.load(work_count++, map, query_tile(p, work));
            shared().ring.load(iter++, map, keys + p.heads.key_tiles - 1);
#pragma unroll 1
            for (int tile = p.heads.key_tiles - 1; tile >= 0; tile--) {
                if (tile > 0) shared().ring.load(iter++, map, keys + tile - 1);
                shared().ring.load(iter++, map, values + tile);
            }
        });
    }

    DEVICE Attention(const Int8Attention& p, Consumer consumer) : p_(p), consumer_(consumer) {}

    DEVICE void consume() {
        u32 work_count = 0;
        WorkTile::for_each<kTileTokens>(p_, [&](WorkTile work) {
            const int first_row = consumer_.warp * kAccumRows;
            const auto query_scale = [&](int half) {
                return p_.heads.tiles[query_tile(p_, work)].scale(first_row + Accumulator::row(half));
            };
            const float query_scales[2] = {query_scale(0), query_scale(1)};
            const Stage& queries = shared().queries.await(work_count);
            ByteSoftmax softmax;
            IntTile scores, products;
            AccumulatorTile output = {};
            Weights weights;
            const auto exponentiate = [&](float key_scale) {
                return softmax.exponentiate(scores, {query_scales[0] * key_scale, query_scales[1] * key_scale});
            };
            const auto accumulate = [&](Rescaling rescaling) {
                wait_for_mma<0>(products, iter_ - 1);
#pragma unroll
                for (int n = 0; n < kChannels / 8; n++) rescaling.accumulate(output[n], products[n]);
            };

            const float last_scale = start_scores(scores, queries);
            wait_for_mma<0>(scores, iter_ - 1);
            add_bias(scores);
            mask_keys(scores, p_.keys_in_last_tile);
            Rescaling rescaling = exponentiate(last_scale);
            softmax.round(scores, rescaling, weights);
#pragma unroll 1
            for (int tile = 1; tile < p_.heads.key_tiles; tile++) {
                shared().ping_pong.wait(consumer_, turn_++);
                const float key_scale = start_scores(scores, queries);
                start_products(products, weights);
                shared().ping_pong.pass(consumer_);
                wait_for_mma<1>(scores, iter_ - 2);
                add_bias(scores);
                const Rescaling next = exponentiate(key_scale);
                // Waiting for the next tile here keeps ptxas from putting the exponentials after the wait below.
                ptx::fence_operand(scores);
                shared().ring.wait_until_full(iter_);
                accumulate(rescaling);
                softmax.round(scores, next, weights);
                rescaling = next;
            }
            shared().queries.release(work_count++);
            start_products(products, weights);
            accumulate(rescaling);
            softmax.store(output, p_, work.head, work.first_query + first_row);
        });
    }

    // Returns the scale of this lane's keys, times that of the softmax.
    DEVICE float start_scores(IntTile& scores, const Stage& queries) {
        const Stage& keys = shared().ring.await(iter_++);
        const Descriptor a = queries.rows(consumer_.group() * kGroupWarps * kAccumRows), b = keys.rows();
        ptx::wgmma_fence();
        ptx::wgmma_overwrite(scores, a.step(0), b.step(0));
#pragma unroll
        for (int k = 1; k < kSteps; k++) ptx::wgmma<Format::kInt8>(scores, a.step(k), b.step(k));
        ptx::wgmma_commit();
        return keys.tile.scale(Accumulator::column()) * p_.scale_log2e;
    }

    DEVICE void start_products(IntTile& products, Weights& weights) {
        const Descriptor values = shared().ring.await(iter_++).rows();
        for (FragmentA& fragment : weights) ptx::fence_operand(fragment);
        ptx::wgmma_fence();
        ptx::wgmma_u8_overwrite(products, weights[0], values.step(0));
#pragma unroll
        for (int k = 1; k < kSteps; k++) ptx::wgmma_u8(products, weights[k], values.step(k));
        ptx::wgmma_commit();
    }

    // Waits for a group of MMAs, with `Later` groups still running, and releases the tile that it read.
    template <int Later>
    DEVICE static void wait_for_mma(IntTile& accum, u32 iter) {
        ptx::wgmma_wait<Later>();
        ptx::fence_operand(accum);
        shared().ring.release(iter);
    }

    // wgmma has no addend apart from its result, so starting from the bias would cost as much as adding it.
    DEVICE static void add_bias(IntTile& scores) {
#pragma unroll
        for (int i = 0; i < kTileTokens / 2; i++) scores[i / 4].r[i % 4] += kScoreBiasBits;
    }

    const Int8Attention& p_;
    const Consumer consumer_;
    u32 iter_ = 0;
    u32 turn_ = 0;
};

extern "C" __global__ void __launch_bounds__(kNativeThreads, 1)
    attention_int8_wgmma(const __grid_constant__ Int8Attention p, const __grid_constant__ TensorMap map) {
    Attention::run(p, map);
}
