// Carries a block's sums from MMA fragments to memory, through an epilogue.
//
// The sums pass through the idle pipeline buffers in FP32 and come out as octets of a row. So an epilogue never sees
// a fragment layout, its own loads and stores are 16 bytes wide, and a value is rounded once.
#pragma once

#include "mainloop.cuh"
#include "octet.cuh"

// Eight floats of padding put the four rows of a fragment store in different banks. Swapping the halves of the octets
// in every other run of four does the same for a quarter-warp's loads.
DEVICE int staged_column(int column) { return column ^ (column / 32 % 2 * 4); }

// Holds 32 rows from each row of warps, or 64 if there is one.
template <class T>
struct Staging {
    static constexpr int kWarpRows = T::kWarpsM == 1 ? 64 : 32;
    static constexpr int kRows = T::kWarpsM * kWarpRows;
    static constexpr int kPasses = T::kWarpM / kWarpRows;
    static constexpr int kStride = T::kN + 8;
    static_assert(kRows * kStride * sizeof(float) <= T::kSharedBytes);

    DEVICE static float* at(int row, int column) {
        return reinterpret_cast<float*>(pipeline_memory) + row * kStride + staged_column(column);
    }

    // Among those that share it.
    DEVICE static u32 thread() { return threadIdx.x; }
    DEVICE static void sync() { __syncthreads(); }

    DEVICE static void write(const typename T::Sums& sums, int pass) {
#pragma unroll
        for (int r = 0; r < kWarpRows / 8; r++) {
#pragma unroll
            for (int n = 0; n < T::kWarpN / 8; n++) {
                const float* pair = &sums.at[pass * kWarpRows / 16 + r / 2][n].r[r % 2 * 2];
                float* to = at(T::warp_m() * kWarpRows + Accumulator::row(r),
                               T::warp_n() * T::kWarpN + n * 8 + Accumulator::column());
                *reinterpret_cast<float2*>(to) = make_float2(pair[0], pair[1]);
            }
        }
    }

    DEVICE static Octet read(int row, int column) {
        if constexpr (kIsDealt<T>) return Octet::of([&](int warp) { return *at(row, warp * T::kWarpN + column / 8); });
        return Octet::join(*reinterpret_cast<float4*>(at(row, column)),
                           *reinterpret_cast<float4*>(at(row, column + 4)));
    }

    DEVICE static int tile_row(int row, int pass) {
        return row / kWarpRows * T::kWarpM + pass * kWarpRows + row % kWarpRows;
    }
};

// An epilogue is a source, any number of stages and a sink; epilogue.cuh has them. `Batch` rows go through every stage
// before any is stored, which lets their loads overlap even when the output is also an input.
template <class T, int Batch, class Source, class Sink, class... Stages>
DEVICE void drain_columns(const typename T::Sums& sums, Origin origin, Columns columns, const Source& source,
                          const Sink& sink, const Stages&... stages) {
    using S = Staging<T>;
    constexpr int kOctets = T::kN / Source::kOperands / kOctet;
    constexpr int kRowStep = T::kThreads / kOctets;
    constexpr int kBatch = Batch * kRowStep <= S::kRows ? Batch : S::kRows / kRowStep;

#pragma unroll
    for (int pass = 0; pass < S::kPasses; pass++) {
        S::sync();
        S::write(sums, pass);
        S::sync();
#pragma unroll 1
        for (int done = 0; done < S::kRows; done += kBatch * kRowStep) {
            Octet values[kBatch];
            int rows[kBatch];
#pragma unroll
            for (int i = 0; i < kBatch; i++) {
                const int staged = done + i * kRowStep + S::thread() / kOctets;
                rows[i] = origin.row + S::tile_row(staged, pass);
                values[i] = source.template read<T>(staged, columns.first - origin.column);
                (stages(values[i], min(rows[i], sink.rows() - 1)), ...);
            }
#pragma unroll
            for (int i = 0; i < kBatch; i++) {
                if (rows[i] < sink.rows()) sink.write(rows[i], columns, values[i]);
            }
        }
    }
}

// A thread keeps the same eight columns throughout, so each stage is bound to them once. Only a tile that overhangs
// the last column takes the path that checks them.
template <class T, class Source, class Sink, class... Stages>
DEVICE void drain(const typename T::Sums& sums, Origin origin, const Source& source, const Sink& sink,
                  const Stages&... stages) {
    constexpr int kCols = T::kN / Source::kOperands;
    const int first = origin.column + threadIdx.x % (kCols / kOctet) * kOctet;
    if (kIsDealt<T> || origin.column + kCols <= sink.cols()) {
        const Columns columns = Columns::whole(first);
        drain_columns<T, kIsDealt<T> ? 2 : 4>(sums, origin, columns, source, sink, stages.bind(columns)...);
    } else {
        const Columns columns = Columns::within(first, sink.cols());
        drain_columns<T, 1>(sums, origin, columns, source, sink, stages.bind(columns)...);
    }
}
