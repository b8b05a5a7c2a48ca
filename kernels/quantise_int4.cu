// Makes the activations of an INT4 GEMM. Each run of 64 values has a BF16 scale, which brings its largest to 7, or to
// 15 where a shift has made them all positive.
#include "formats/projecting_quantise.cuh"

template <bool IsUnsigned>
struct Int4 {
    static constexpr bool kIsShifted = IsUnsigned;

    DEVICE static void write(const BlockStore& store, u32 row, u32 column, const Vec8& low, const Vec8& high) {
        const float largest = lane_reduce<4>(ptx::max_or_nan(largest_or_nan(low), largest_or_nan(high)), MaxOrNan{});
        const u32 word = ptx::pack_bf16(0.0f, scaled_or_nan(largest, 1.0f / (IsUnsigned ? 15 : 7)));
        const float factor = reciprocal_of_scale(__uint_as_float(word));
        const auto pack = [&](const Vec8& v) {
            u32 codes = 0;
#pragma unroll
            for (int i = kVec - 2; i >= 0; i -= 2) {
                codes = ptx::push_nibbles<IsUnsigned>(codes, __float2int_rn(v[i] * factor),
                                                      __float2int_rn(v[i + 1] * factor));
            }
            return codes;
        };
        store.write_codes(row, column, pack(low), pack(high));
        if (lane_id() % 4 == 0) *scale_word(store.blocks, row, column / kRun) = word;
    }
};

PROJECTING_QUANTISE_KERNEL(int4, Int4<false>)
PROJECTING_QUANTISE_KERNEL(uint4, Int4<true>)
