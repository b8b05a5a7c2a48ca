//! Chooses the fastest precision and attention that a card and a file allow. It goes by the cards' published MMA rates.

use crate::engine::resolve::{ResolvedRequest, calibrated_format};
use crate::flux::models::Sampling;
use crate::flux::nn::transformer::Transformer;
use crate::tensor::cuda::{Dispatcher, KernelGroup};
use crate::tensor::{Backend, DType};
use crate::{AttentionPath, Precision};

/// Returns a request's sampling on a device, with the choices that `--fast` leaves open. On a CPU nothing is faster.
pub(super) fn sampling_on(backend: &Backend, request: &ResolvedRequest) -> Sampling {
    let mut sampling = request.sampling;
    if let (Backend::Cuda(gpu), true) = (backend, request.parameters.fast) {
        if sampling.precision == Precision::Exact {
            sampling.precision = fastest_precision(gpu, &request.model.transformer);
        }
        // Elsewhere, 8 bits on `mma.sync` would lose to a native kernel in BF16.
        let has_rival = gpu.native.get(KernelGroup::Attention).is_some();
        let is_faster = !has_rival || gpu.native.get(KernelGroup::Int8Attention).is_some();
        sampling.has_int8_attention |= is_faster && gpu.paths.attention != AttentionPath::Math;
    }
    sampling
}

/// Says what `--fast` chose, or else what would make a low-bit file faster.
pub(super) fn describe(backend: &Backend, request: &ResolvedRequest, sampling: Sampling) -> Option<String> {
    let (transformer, precision) = (&request.model.transformer, sampling.precision);
    if request.parameters.fast {
        let attention = if sampling.has_int8_attention { " and --attn int8" } else { "" };
        let device = if *backend == Backend::Cpu { "a CPU" } else { "this card" };
        return Some(format!("--fast is --precision {precision}{attention}, for this file on {device}"));
    }
    let Backend::Cuda(gpu) = backend else { return None };
    let format = transformer.block_matrices().map(|matrix| matrix.dtype).find(|format| format.is_low_bit())?;
    let faster = fastest_precision(gpu, transformer);
    (precision == Precision::Exact && faster != precision).then(|| {
        let advice = format!("--precision {faster} or --fast would be faster on this card, and change the picture");
        format!("its {format} weights are multiplied in BF16: {advice}")
    })
}

fn fastest_precision(gpu: &Dispatcher, transformer: &Transformer) -> Precision {
    let has = |format: DType| transformer.block_matrices().any(|matrix| matrix.dtype == format);
    let has_integers = transformer.block_matrices().any(|matrix| matrix.parts().rotation.is_some());
    let is_calibrated = |precision| calibrated_format(transformer, precision).is_some();
    let is_native = gpu.spec.native().is_some();
    // INT8 is as fast as FP8 and more accurate, but needs a rotation, which costs most where MMAs are fastest. A GeForce
    // card before sm_120 runs FP8 at half the rate. Between equals, a file's own values win.
    let has_fast_fp8 = gpu.spec.full_rate || gpu.has_gemms(Precision::Fp4);
    let candidates = [
        (Precision::Fp4, is_calibrated(Precision::Fp4)),
        (Precision::Int4, is_calibrated(Precision::Int4)),
        (Precision::Int8, has_integers && (!is_native || gpu.native.get(KernelGroup::Int8).is_some())),
        (Precision::Fp8, is_native || has_fast_fp8 && has(DType::F8_E4M3)),
    ];
    let best = candidates.into_iter().find(|&(precision, suits)| suits && gpu.has_gemms(precision));
    best.map_or(Precision::Int8, |(precision, _)| precision)
}
