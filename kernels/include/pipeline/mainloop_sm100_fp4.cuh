// This main loop runs sm_100's linear layers in NVFP4. Its warps have the roles that they have in mainloop_sm100.cuh.
//
// A k-block is four runs of 64 codes, and an MMA takes one run. Each stage also has the runs' tiles of scales, which
// the issuing thread copies to tensor memory just ahead of each MMA. Both blocks need the scales of all 256 columns, so
// each multicasts those of its band.
//
// Two whole accumulators would leave no room for the scales, so they share a quarter, as they overlap in CUTLASS:
//
//     column    0            192   256           448      464          496
//               +-------------+-----+             +--------+------------+
//               |   even      |  3  |             | x's    | weights'   |
//               +-------------+-----+-------------+ scales | scales     |
//                             |  0  |    odd      |        |            |
//                             +-----+-------------+--------+------------+
//
// The consumers move an accumulator to registers, the shared quarter first. The next MMAs wait for that quarter alone,
// and overlap the whole epilogue. A low-rank product takes the next accumulator, and is added after the outer scales.
#pragma once

#include "mma/tensor_memory.cuh"
#include "ops/native_fp4_linear.cuh"

class Fp4MainLoop {
public:
    DEVICE static void run(const Fp4Layers& p, const Fp4Maps& maps) {
        if (threadIdx.x == 0) {
            shared().operands.init(1, 1);
            shared().accum.init(1, kClusterBlocks * kConsumerWarps);
            ptx::fence_mbarrier_init();
        }
        with_tensor_memory<kClusterBlocks>(shared().tensor_memory, [&](u32 address) {
            Fp4MainLoop own(address);
            specialise_warps([&] { own.load(p, maps); }, [&] { own.issue(p); },
                             [&](Consumer consumer) { own.consume(p, consumer); });
        });
    }

private:
    static constexpr int kN = Fp4Tile::kN, kPanels = Fp4Tile::kPanels, kQuarterCols = Fp4Tile::kQuarterCols;
    static constexpr int kRuns = kMmasPerKBlock;
    static constexpr int kStages = 5;
    static_assert(kStages >= 3, "gate 13");

    // These are columns of tensor memory.
    static constexpr u32 kOddAccum = kN - kQuarterCols;
    static constexpr u32 kXScales = kOddAccum + kN;
    static constexpr u32 kWeightScales = kXScales + kRuns * ScaleTile::kColumns;
    static_assert(kWeightScales + kRuns * kClusterBlocks * ScaleTile::kColumns <= kTensorColumns);

    struct Stage {
        Box<kBlockRows> x;
        Box<kBandRows> weights;
        ScaleTile x_scales[kRuns];
        ScaleTile weight_scales[kClusterBlocks][kRuns];
    };

    // The accumulators' ring has one stage, which is their shared quarter.
    struct Shared {
        Staging<WarpTiling>::Buffers staging;
        Stage stages[kStages];
        Ring<kStages> operands;
        Ring<1> accum;
        u32 tensor_memory;
    };

    DEVICE static Shared& shared() { return shared_as<Shared>(); }

    DEVICE explicit Fp4MainLoop(u32 tensor_memory) : tensor_memory_(tensor_memory) {}

    DEVICE const Stage& stage() const { return shared().stages[shared().operands.stage(operand_iter_)]; }
    DEVICE u32 accum_address() const { return tensor_memory_ + accum_iter_ % 2 * kOddAccum; }

    DEVICE void load(const Fp4Layers& p, const Fp4Maps& maps) {
        for_each_tile<Fp4Tile>(p, [&](const Fp4Tile& tile, u32) {
            FactorCoords scales = tile.scales(maps);
            fill(tile.codes(maps), tile.depth(), sizeof(Stage), [&](u32 full) {
                ptx::tma_load_for_pair(stage().x_scales->address(), scales.x, full);
                ptx::tma_multicast_for_pair(stage().weight_scales[cluster_rank()]->address(), scales.weights, full);
                scales.x.row += kRuns, scales.weights.row += kRuns;
            });
            fill(tile.low_rank(maps), tile.rank(), sizeof(Stage::x) + sizeof(Stage::weights), [](u32) {});
        });
    }

    // Fills a stage for each k-block. With what `load_scales(barrier)` adds, `bytes` arrive in each block.
    template <class LoadScales>
    DEVICE void fill(FactorCoords from, int depth, u32 bytes, LoadScales load_scales) {
        Ring<kStages>& ring = shared().operands;
#pragma unroll 1
        for (; from.x.column < depth; from.weights.column = from.x.column += kBlockK, operand_iter_++) {
            const u32 own = ring.full(operand_iter_).address(), full = ptx::map_to_rank(own, 0);
            ring.wait_until_empty(operand_iter_);
            if (cluster_rank() == 0) ptx::mbarrier_expect(own, kClusterBlocks * bytes);
            ptx::tma_load_for_pair(stage().x.address(), from.x, full);
            ptx::tma_load_for_pair(stage().weights.address(), from.weights, full);
            load_scales(full);
        }
    }

    DEVICE void issue(const Fp4Layers& p) {
        if (cluster_rank() != 0) return;
        for_each_tile<Fp4Tile>(p, [&](const Fp4Tile& tile, u32) {
            multiply(tile.depth(), [&](int run, int column, u64 x, u64 weights) {
                const u32 of_x = tensor_memory_ + kXScales + run * ScaleTile::kColumns;
                const u32 of_weights = tensor_memory_ + kWeightScales + run * kClusterBlocks * ScaleTile::kColumns;
                ptx::tmem_copy<kClusterBlocks>(of_x, stage().x_scales[run].descriptor());
#pragma unroll
                for (int band = 0; band < kClusterBlocks; band++) {
                    ptx::tmem_copy<kClusterBlocks>(of_weights + band * ScaleTile::kColumns,
                                                   stage().weight_scales[band][run].descriptor());
                }
                ptx::tcgen05_mma_nvfp4<kN, kClusterBlocks>(accum_address(), x, weights, of_x, of_weights, column > 0);
            });
            if (!tile.rank()) return;
            // SVDQuant's usual rank fills only half of a k-block.
            multiply(tile.rank(), [&](int, int column, u64 x, u64 weights) {
                if (column >= tile.rank()) return;
                ptx::tcgen05_mma<Format::kBf16, kN, kClusterBlocks>(accum_address(), x, weights, column > 0);
            });
        });
    }

    // Fills the next accumulator, by calling `mma(step of the k-block, column of K, x, weights)` for each step.
    template <class Mma>
    DEVICE void multiply(int depth, Mma mma) {
        Ring<kStages>& ring = shared().operands;
        shared().accum.wait_until_empty(accum_iter_);
#pragma unroll 1
        for (int column = 0; column < depth; column += kBlockK, operand_iter_++) {
            const Descriptor x(stage().x.address()), weights(stage().weights.address());
            ring.wait_until_full(operand_iter_);
            ptx::tmem_fence_after_sync();
#pragma unroll
            for (int k = 0; k < kRuns; k++) mma(k, column + k * kBlockK / kRuns, x.step(k), weights.step(k));
            ptx::tcgen05_commit<kClusterBlocks>(ring.empty(operand_iter_).address());
        }
        ptx::tcgen05_commit<kClusterBlocks>(shared().accum.full(accum_iter_++).address());
    }

    // A warp reaches 32 rows of tensor memory. It takes 16 of them, and a warp of the other group takes the rest.
    DEVICE void consume(const Fp4Layers& p, Consumer consumer) {
        const int lane = consumer.group() * kAccumRows, row = consumer.quarter() * kWarp + lane;
        const u32 lanes = own_lanes(consumer, lane);
        for_each_tile<Fp4Tile>(p, [&](const Fp4Tile& tile, u32) {
            const OuterScales scales(tile, row);
            AccumulatorTile accum[kPanels] = {};
            drain(accum, tile, lanes,
                  [&](float2, float2 sum, int half, int column) { return scales.apply(sum, half, column); });
            if (tile.rank()) {
                drain(accum, tile, lanes,
                      [](float2 scaled, float2 low_rank, int, int) { return ptx::add(scaled, low_rank); });
            }
            tile.epilogue(accum, row);
        });
    }

    // Merges the next accumulator into the panels, by `merge(panel's pair, its pair, upper or lower rows, column)`.
    //
    // A warp reads all four quarters before it next releases one, so the accumulator after the next finds its other
    // three free.
    template <class Merge>
    DEVICE void drain(AccumulatorTile (&accum)[kPanels], const Fp4Tile& tile, u32 lanes, Merge merge) {
        const auto read = [&](int panel, int side, bool is_shared = false) {
            const int first = tile.quarter(panel, side) * kQuarterCols;
            Accumulator quarter[kQuarterCols / 8];
            ptx::tmem_load(quarter, accum_address() + lanes + first);
            if (is_shared) leave_tensor_memory(), shared().accum.empty(accum_iter_).arrive_in(1);
#pragma unroll
            for (int i = 0; i < kQuarterCols / 2; i += 2) {
                float *to = &accum[panel][side * kQuarterCols / 8 + i / 4].r[i % 4], *from = &quarter[i / 4].r[i % 4];
                const float2 merged = merge(make_float2(to[0], to[1]), make_float2(from[0], from[1]), i % 4 / 2,
                                            first + i / 4 * 8 + Accumulator::column());
                to[0] = merged.x, to[1] = merged.y;
            }
        };
        enter_tensor_memory(shared().accum.full(accum_iter_), shared().accum.phase(accum_iter_));
        // Quarters 0 and 3 have the same places in any layer's panels.
        if (accum_iter_ % 2) {
            read(0, 0, true), read(1, 1);
        } else {
            read(1, 1, true), read(0, 0);
        }
        read(0, 1), read(1, 0);
        accum_iter_++;
    }

    const u32 tensor_memory_;
    u32 operand_iter_ = 0;
    u32 accum_iter_ = 0;
};
