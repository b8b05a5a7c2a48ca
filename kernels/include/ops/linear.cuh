// Every linear kernel runs a main loop over the layer's operands, another over its LoRAs', and then an epilogue.
#pragma once

#include "common/pair.cuh"
#include "epilogue/stages.cuh"

// The matrices are stacked by rows, so Q, K and V, or gate and value, need no copy to be fused when stored apart.
struct WeightStack {
    Matrix<const bf16> parts[3];

    // Calls `f(part, row within it)`.
    template <class F>
    DEVICE auto locate(int n, F f) const {
        if (n < parts[0].rows) return f(0, n);
        n -= parts[0].rows;
        return n < parts[1].rows ? f(1, n) : f(2, n - parts[1].rows);
    }

    DEVICE const bf16* row(int n) const {
        return locate(n, [&](int part, int within) { return parts[part].row(within); });
    }
};

struct Factors {
    Matrix<const bf16> x;
    WeightStack weights;
};

// The low-rank factors are those of LoRAs, or null. They extend K, so every epilogue sees the adapted result.
template <class E>
struct Operands {
    Factors base;
    Factors low_rank;
    Store<E> store;
};

// This is one block's tile of a layer. For a source with two operands, the left half of the tile comes from the first
// half of the weight stack, and the right half from the second.
template <class T>
class LayerTile {
public:
    using Left = RowLoader<typename T::CopyA>;
    using Right = RowLoader<typename T::CopyB>;

    template <class E>
    DEVICE LayerTile(const Store<E>& out, int operands, u32 block)
        : cols_(out.cols()), width_(T::kN / operands), origin_(tile_origin(block, out.rows(), cols_, T::kM, width_)) {}

    DEVICE Origin origin() const { return origin_; }

    // Maps a row of the B tile to its row of the weight stack.
    DEVICE int weight_index(int r) const {
        const int column = column_of<T>(r), operand = width_ < T::kN && column >= width_;
        return operand * cols_ + min(origin_.column + column - operand * width_, cols_ - 1);
    }

    // Each returns a function from a row of its tile to that row's first value.
    DEVICE auto x_rows(const Factors& f) const {
        return [&](int r) { return f.x.clamped_row(origin_.row + r); };
    }
    DEVICE auto weight_rows(const Factors& f) const {
        return [&](int r) { return f.weights.row(weight_index(r)); };
    }

    DEVICE void add_low_rank(typename T::Accumulators& accum, const Factors& f) const {
        if (f.x.data) extend_tile<T>(accum, Left(x_rows(f), f.x.cols), Right(weight_rows(f), f.x.cols), f.x.cols);
    }

private:
    const int cols_, width_;
    const Origin origin_;
};

template <class T, class Mma, class Layer>
DEVICE void linear(const Layer& p, u32 block) {
    const Factors& base = p.operands.base;
    const LayerTile<T> tile(p.operands.store, Layer::kOperands, block);
    const typename LayerTile<T>::Left x(tile.x_rows(base), base.x.cols);
    const typename LayerTile<T>::Right weights(tile.weight_rows(base), base.x.cols);
    auto accum = multiply_tile<T, Mma>(x, weights, base.x.cols);
    Mma::template rescale<T>(accum, tile.x_rows(base), tile.weight_rows(base), base.x.cols);
    tile.add_low_rank(accum, p.operands.low_rank);
    p.template epilogue<T>(accum, tile.origin());
}

// Each kind of layer has its arguments, which src/tensor/cuda/launch/linear.rs mirrors, and its epilogue.

template <class E>
struct PlainLinear {
    static constexpr int kOperands = 1;
    Operands<E> operands;
    Bias bias;
    Activate activate;

    template <class T>
    DEVICE void epilogue(const typename T::Accumulators& accum, Origin origin) const {
        run_epilogue<T>(accum, origin, PlainSource{}, operands.store, bias, activate);
    }
};

struct GatedLinear {
    static constexpr int kOperands = GatedSource::kOperands;
    Operands<bf16> operands;
    GatedSource source;

    template <class T>
    DEVICE void epilogue(const typename T::Accumulators& accum, Origin origin) const {
        run_epilogue<T>(accum, origin, source, operands.store);
    }
};

struct ResidualLinear {
    static constexpr int kOperands = 1;
    Operands<bf16> operands;
    Bias bias;
    Residual residual;

    template <class T>
    DEVICE void epilogue(const typename T::Accumulators& accum, Origin origin) const {
        run_epilogue<T>(accum, origin, PlainSource{}, operands.store, bias, residual);
    }
};

template <Pairing P>
struct HeadsLinear {
    static constexpr int kOperands = 1;
    Operands<bf16> operands;
    Bias bias;
    HeadNorm norm;
    Rotate<P> rotate;
    int keys_end;

    template <class T>
    DEVICE void epilogue(const typename T::Accumulators& accum, Origin origin) const {
        static_assert(T::kN == kHeadSize);
        __builtin_assume(origin.column + kHeadSize <= operands.store.cols());
        if (origin.column >= keys_end) return run_epilogue<T>(accum, origin, PlainSource{}, operands.store, bias);
        run_epilogue<T>(accum, origin, PlainSource{}, operands.store, bias, norm, rotate);
    }
};

// This picks the epilogue at run time, for a main loop with too many variants to be compiled once for each kind.
struct AnyLinear {
    enum Kind : u32 { kPlain, kF32, kGated, kResidual, kHeadsAdjacent, kHeadsHalves } kind;
    union {
        PlainLinear<bf16> plain;
        PlainLinear<float> f32;
        GatedLinear gated;
        ResidualLinear residual;
        HeadsLinear<Pairing::kAdjacent> adjacent;
        HeadsLinear<Pairing::kHalves> halves;
    };

    // Every kind starts with these.
    DEVICE const Operands<bf16>& operands() const { return plain.operands; }
    DEVICE int operand_count() const { return kind == kGated ? GatedLinear::kOperands : 1; }

    // Quantised layers neither store FP32 nor use `Pairing::kHalves`.
    template <class T, bool IsQuantised = false>
    DEVICE void epilogue(const typename T::Accumulators& accum, Origin origin) const {
        if (kind == kPlain) return plain.epilogue<T>(accum, origin);
        if (!IsQuantised && kind == kF32) return f32.epilogue<T>(accum, origin);
        if (kind == kGated) return gated.epilogue<T>(accum, origin);
        if (kind == kResidual) return residual.epilogue<T>(accum, origin);
        if (IsQuantised || kind == kHeadsAdjacent) return adjacent.epilogue<T>(accum, origin);
        halves.epilogue<T>(accum, origin);
    }
};

// Only the text encoders use `Pairing::kHalves`. They never launch a `Pair`, and have no register to spare for one.
template <class Arguments>
constexpr bool kIsPaired = true;
template <>
constexpr bool kIsPaired<HeadsLinear<Pairing::kHalves>> = false;

#define LINEAR_KERNEL(name, Arguments, Mma, tile)                                                    \
    extern "C" __global__ void __launch_bounds__(Tiling##tile::kThreads, Tiling##tile::kBlocksPerSm) \
        name##_##tile(const Pair<Arguments> pair) {                                                  \
        pair.for_own_block<kIsPaired<Arguments>>(                                                    \
            [](const Arguments& p, u32 block) { linear<Tiling##tile, Mma>(p, block); });             \
    }

#define LINEAR_KERNELS(name, Arguments, Mma)     \
    LINEAR_KERNEL(name, Arguments, Mma, 128x128) \
    LINEAR_KERNEL(name, Arguments, Mma, 256x128)
