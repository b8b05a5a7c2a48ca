//! Launches for `kernels/include/mma/peak.cuh` and `kernels/include/mma/native_peak.cuh`.

use super::Launch;
use crate::tensor::Address;
use crate::tensor::cuda::driver::LaunchShape;
use crate::tensor::cuda::{Dispatcher, GpuSpec, KernelGroup, native};
use crate::tensor::op::Precision;

const THREADS: usize = 512;

impl Launch {
    /// Returns the number of bytes that [`Self::peak`] writes.
    pub fn peak_bytes(spec: GpuSpec) -> usize {
        spec.multiprocessors * THREADS * size_of::<u32>()
    }

    /// Launches a block on each SM. An iteration is eight MMAs in every warp, or one k-block of a native tile.
    pub fn peak(dispatcher: &Dispatcher, precision: Precision, iterations: usize, sink: Address) -> Self {
        #[repr(C)]
        struct Arguments {
            sink: Address,
            iterations: u32,
        }
        let (kernel, depth) = match precision {
            Precision::Exact => ("peak_bf16".into(), 16),
            _ => (format!("peak_{precision}"), if precision.is_four_bit() { 64 } else { 32 }),
        };
        let (module, blocks) = (native::portable_module(precision), dispatcher.spec.multiprocessors);
        let arguments = Arguments { sink, iterations: iterations as u32 };
        if let Some(group) = KernelGroup::of(precision)
            && let Some(instruction) = dispatcher.native.get(group)
        {
            let shape = LaunchShape { shared_bytes: native::SHARED_BYTES, ..LaunchShape::blocks(blocks, 256) };
            let launch = Self::new(instruction.module(group), format!("peak_native_{group}"), shape, arguments);
            return launch.issuing(iterations * 2 * 128 * 256 * 4 * depth);
        }
        let shape = LaunchShape::blocks(blocks, THREADS as u32);
        let mmas = THREADS / 32 * iterations * 8;
        Self::new(module, kernel, shape, arguments).issuing(mmas * 2 * 16 * 8 * depth)
    }
}
