// These kernels issue only native MMAs, to measure the peak rate of sm_90a or sm_100 at the clock that it sustains. In
// each iteration, a block multiplies one k-block of a 128x256 tile, which stays in shared memory.
#pragma once

#include "mma/peak.cuh"
#include "pipeline/warp_specialisation.cuh"
#if __CUDA_ARCH__ >= 1000
#include "mma/tensor_memory.cuh"
#else
#include "ptx/wgmma.cuh"
#endif

constexpr int kPeakThreads = kConsumerWarps * kWarp;

struct PeakMemory {
    Box<128> x;
    Box<256> weights;
    Barrier done;
    u32 tensor_memory;
    ScaleTile scales;
};

template <Format F>
DEVICE void measure_native_peak(const Peak& p) {
    PeakMemory& shared = shared_as<PeakMemory>();
    for (u32 word = threadIdx.x; word < (sizeof(shared.x) + sizeof(shared.weights)) / sizeof(u32);
         word += kPeakThreads) {
        reinterpret_cast<u32*>(&shared)[word] = operand_noise(word);
    }
    if (F == Format::kFp4 && threadIdx.x < 128)
        shared.scales.words[threadIdx.x] = operand_noise(threadIdx.x) & 0x3f3f3f3f;
    ptx::fence_async_proxy();
    const Descriptor weights(shared.weights.address());

#if __CUDA_ARCH__ >= 1000
    if (threadIdx.x == 0) shared.done.init(1), ptx::fence_mbarrier_init();
    with_tensor_memory<1>(shared.tensor_memory, [&](u32 accum) {
        if (uniform_warp() != 0 || !ptx::elect_one()) return;
        const Descriptor x(shared.x.address());
        // In NVFP4, one tile of scales serves x and both bands of the weights.
        const u32 x_scales = accum + 256, weight_scales = x_scales + ScaleTile::kColumns;
        if constexpr (F == Format::kFp4) {
            for (u32 i = 0; i < 3; i++)
                ptx::tmem_copy<1>(x_scales + i * ScaleTile::kColumns, shared.scales.descriptor());
        }
#pragma unroll 1
        for (int iteration = 0; iteration < p.iterations; iteration++) {
#pragma unroll
            for (int k = 0; k < kMmasPerKBlock; k++) {
                if constexpr (F == Format::kFp4) {
                    ptx::tcgen05_mma_nvfp4<256, 1>(accum, x.step(k), weights.step(k), x_scales, weight_scales,
                                                   iteration || k);
                } else {
                    ptx::tcgen05_mma<F, 256, 1>(accum, x.step(k), weights.step(k), iteration || k);
                }
            }
        }
        ptx::tcgen05_commit<1>(shared.done.address());
        shared.done.wait(0);
    });
#else
    __syncthreads();
    const Descriptor x(shared.x.address(uniform_warp() / kGroupWarps * 64));
    AccumulatorTileOf<F> accum[2] = {};
    for (auto& part : accum) ptx::fence_operand(part);
#pragma unroll 1
    for (int iteration = 0; iteration < p.iterations; iteration++) {
        ptx::wgmma_fence();
#pragma unroll
        for (int k = 0; k < kMmasPerKBlock; k++) ptx::wgmma<F>(accum, x.step(k), weights.step(k));
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
    }
    ptx::wgmma_wait<0>();
    ptx::fence_operand(accum[0]);
    p.sink[blockIdx.x * kPeakThreads + threadIdx.x] = accum[0][0].r[0];
#endif
}

#define NATIVE_PEAK_KERNEL(name, format)                                                             \
    extern "C" __global__ void __launch_bounds__(kPeakThreads, 1) peak_native_##name(const Peak p) { \
        measure_native_peak<Format::format>(p);                                                      \
    }
