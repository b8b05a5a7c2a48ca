// These multiply runs of a row by Hadamard matrices, without their normalisation. Neighbouring lanes must hold
// neighbouring Vec8s: the three shortest butterflies then lie within a thread, and the rest within its warp.
#pragma once

#include "common/reduce.cuh"
#include "common/vec8.cuh"

// Sylvester's matrix, in blocks of 8 to 256 values.
DEVICE Vec8 sylvester_hadamard(Vec8 v, int block) {
#pragma unroll
    for (int span = 1; span < kVec; span *= 2) {
        v = Vec8::of([&](int i) { return i & span ? v[i ^ span] - v[i] : v[i] + v[i ^ span]; });
    }
#pragma unroll
    for (int span = 1; span < kWarp; span *= 2) {
        if (span * kVec >= block) break;
        const float sign = lane_id() & span ? -1.0f : 1.0f;
        v = Vec8::of([&](int i) { return fmaf(sign, v[i], shuffle_xor(v[i], span)); });
    }
    return v;
}

// Returns the values whose columns differ from these in the bit `span`.
DEVICE Vec8 partners(const Vec8& v, int span) {
    return Vec8::of([&](int i) { return span < kVec ? v[i ^ span % kVec] : shuffle_xor(v[i], span / kVec); });
}

// ConvRot's matrix, in groups of 1, 4, 16, 64 or 256 values. It is a Kronecker power of the 4x4 matrix that gives
// y[i] = (x[i] + x[i ^ 1]) + (x[i ^ 2] - x[i ^ 3]), which takes two exchanges.
DEVICE Vec8 regular_hadamard(Vec8 v, int group) {
#pragma unroll
    for (int span = 1; span < kWarp * kVec; span *= 4) {
        if (span >= group) break;
        const Vec8 near = partners(v, span);
        const Vec8 far = partners(Vec8::of([&](int i) { return v[i] - near[i]; }), 2 * span);
        v = Vec8::of([&](int i) { return (v[i] + near[i]) + far[i]; });
    }
    return v;
}
