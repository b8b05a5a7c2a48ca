// These linear layers multiply NVFP4 on sm_100, alone or in pairs. K and each matrix of weights are multiples of 128.
//
// A cluster of two blocks computes 256x256, through pipeline/mainloop_sm100_fp4.cuh. The MMA applies the block scales
// itself, and takes twice as many values as FP8's in the same time. The tensor cores bound it, but L2 is close behind:
// this tile does 455 FLOP for each byte that it fetches. One of half the width would do 303, so there is none.

#include "mma/native_peak.cuh"
#include "pipeline/mainloop_sm100_fp4.cuh"

extern "C" __global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kNativeThreads, 1)
    linear_tcgen05_fp4_128x256(const __grid_constant__ Fp4Layers p, const __grid_constant__ Fp4Maps maps) {
    Fp4MainLoop::run(p, maps);
}

NATIVE_PEAK_KERNEL(fp4, kFp4)
