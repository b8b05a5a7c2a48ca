// Sources of the 4-bit *_cuda_* cases; four_bit.py compiles one at a time with -DCASE_<entry>.

#ifdef CASE_int4_products
#include <cute/tensor.hpp>

// CuTe chooses which elements each lane holds. The inputs have one value to a byte.
template <class Instruction>
__device__ void multiply(const signed char* a, const signed char* b, int* out) {
    using namespace cute;
    const auto mma = make_tiled_mma(Instruction{});
    const auto lane = mma.get_slice(threadIdx.x);
    const auto a_share = lane.partition_A(make_tensor(a, Shape<_16, _64>{}, LayoutRight{}));
    const auto b_share = lane.partition_B(make_tensor(b, Shape<_8, _64>{}, LayoutRight{}));
    auto out_share = lane.partition_C(make_tensor(out, Shape<_16, _8>{}, LayoutRight{}));
    auto a_held = lane.make_fragment_A(a_share);
    auto b_held = lane.make_fragment_B(b_share);
    auto sums = lane.make_fragment_C(out_share);
    const auto fill = [](auto& held, const auto& share) {
        using Element = typename std::remove_reference_t<decltype(held)>::value_type;
        clear(recast<uint32_t>(held));
        CUTE_UNROLL
        for (int i = 0; i < size(share); i++) held(i) = Element(int(share(i)));
    };
    fill(a_held, a_share);
    fill(b_held, b_share);
    clear(sums);
    gemm(mma, a_held, b_held, sums);
    copy(sums, out_share);
}

extern "C" __global__ void int4_products(const signed char* a, const signed char* unsigned_a, const signed char* b,
                                         int* out, int* unsigned_out) {
    multiply<cute::SM80_16x8x64_S32S4S4S32_TN>(a, b, out);
    multiply<cute::SM80_16x8x64_S32U4S4S32_TN>(unsigned_a, b, unsigned_out);
}
#endif

#ifdef CASE_narrow
#include <cuda_fp4.h>
#include <cutlass/numeric_conversion.h>

template <class To, int N>
__device__ unsigned pack(const int* values) {
    const auto packed = cutlass::NumericArrayConverter<To, int, N>{}(*(const cutlass::Array<int, N>*)values);
    return *(const unsigned*)&packed;
}

// The conversions are those of CUDA's and CUTLASS's headers.
extern "C" __global__ void narrow(const float2* x, const int* whole, unsigned char* e2m1, __half2_raw* back,
                                  unsigned* s4, unsigned* u4, unsigned* s8, unsigned* u8) {
    const int t = threadIdx.x;
    e2m1[t] = __nv_cvt_float2_to_fp4x2(x[t], __NV_E2M1, cudaRoundNearest);
    back[t] = __nv_cvt_fp4x2_to_halfraw2(t, __NV_E2M1);
    if (t >= 32) return;
    s4[t] = pack<cutlass::int4b_t, 8>(whole + 8 * t);
    u4[t] = pack<cutlass::uint4b_t, 8>(whole + 8 * t);
    s8[t] = pack<int8_t, 4>(whole + 4 * t);
    u8[t] = pack<uint8_t, 4>(whole + 4 * t);
}
#endif

#ifdef CASE_selectors
// No compiler that we know emits a selector other than 0, so these layouts are written from the PTX ISA's tables.
template <int PAIR, int THREAD>
__device__ void multiply(const unsigned* a, const unsigned* b, unsigned a_scales, unsigned b_scales, float* out) {
    const int g = threadIdx.x / 4, t = threadIdx.x % 4;
    a += (16 * PAIR + g) * 8 + t;
    b += (8 * THREAD + g) * 8 + t;
    float d[4] = {};
    asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, %11}, %12, {0, %13};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[64]), "r"(a[4]), "r"(a[68]), "r"(b[0]), "r"(b[4]), "r"(a_scales), "n"(PAIR), "r"(b_scales),
          "n"(THREAD));
    for (int i = 0; i < 4; i++) out[(16 * PAIR + g + i / 2 * 8) * 32 + 8 * THREAD + 2 * t + i % 2] = d[i];
}

template <int... TILE>
__device__ void multiply_tiles(const unsigned* a, const unsigned* b, unsigned a_scales, unsigned b_scales, float* out) {
    (multiply<TILE / 4, TILE % 4>(a, b, a_scales, b_scales, out), ...);
}

// One register of scales for each operand serves all eight tiles of a 32 x 32 product.
extern "C" __global__ void selectors(const unsigned* a, const unsigned* b, const unsigned* a_scales,
                                     const unsigned* b_scales, float* out) {
    const int line = threadIdx.x % 4 * 8 + threadIdx.x / 4;
    multiply_tiles<0, 1, 2, 3, 4, 5, 6, 7>(a, b, a_scales[line], b_scales[line], out);
}
#endif
