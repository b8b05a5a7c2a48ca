//! The CPU back end: the oracle for the kernels, and a way to render without a GPU.
//!
//! It rounds where the kernels do, and multiplies weights straight from their file mapping in whatever format they
//! have. No sum depends on how work is divided, so the number of threads does not change a result.

mod attention;
mod block_scaled;
mod conv;
mod four_bit_gemm;
mod gemm;
mod int8_attention;
mod linear;
mod math;
mod memory;
mod moments;
mod norm;
mod pointwise;
mod quantise;
mod simd;
mod weight;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use self::conv::measured_tiles;
use self::memory::{Allocation, Operands};
use self::simd::{Portable, Simd};
use super::op::{Epilogue, Linear, Op, Projection};
use super::{Bindings, ByteSize, Device, Executable, Memory, Pages};
use crate::Result;

/// The host's processor, with one of the instruction sets that it supports.
#[derive(Clone, Copy)]
pub enum Cpu {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(x86::Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    Portable,
}

impl Cpu {
    /// Returns the CPU with the best instruction set that it supports.
    pub fn detect() -> Self {
        Self::available()[0]
    }

    /// Returns a device for each supported instruction set, best first.
    pub fn available() -> Vec<Self> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            x86::Avx512Bf16::detect().map(Self::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Self::Avx2),
            Some(Self::Portable),
        ];
        candidates.into_iter().flatten().collect()
    }
}

impl Device for Cpu {
    fn name(&self) -> &str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(_) => "CPU (AVX-512 BF16)",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "CPU (AVX-512)",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "CPU (AVX2)",
            Self::Portable => "CPU (portable)",
        }
    }

    fn free_memory(&self) -> Result<Option<ByteSize>> {
        Ok(None)
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Allocation(Pages::new(bytes)?)))
    }

    unsafe fn compile(&self, ops: &[Op], bindings: &Bindings) -> Result<Box<dyn Executable>> {
        ops.iter().for_each(Op::check);
        // SAFETY: this function's contract is that of `Operands`.
        let operands = unsafe { Operands::new(bindings.clone()) };
        Ok(Box::new(OpList { cpu: *self, ops: ops.to_vec(), operands }))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

struct OpList {
    cpu: Cpu,
    ops: Vec<Op>,
    operands: Operands,
}

impl Executable for OpList {
    fn run(&mut self) -> Result<()> {
        // Entering the pool once saves waking it for each operation.
        rayon::scope(|_| match self.cpu {
            #[cfg(target_arch = "x86_64")]
            Cpu::Avx512Bf16(simd) => self.run_with(simd),
            #[cfg(target_arch = "x86_64")]
            Cpu::Avx512(simd) => self.run_with(simd),
            #[cfg(target_arch = "x86_64")]
            Cpu::Avx2(simd) => self.run_with(simd),
            Cpu::Portable => self.run_with(Portable),
        });
        Ok(())
    }
}

impl OpList {
    fn run_with(&self, simd: impl Simd) {
        let at = &self.operands;
        for op in self.ops.iter().flat_map(Op::parts) {
            match op {
                Op::Linear(op) => linear::linear(simd, op, at),
                Op::Pair(_) => unreachable!("pairs do not nest"),
                Op::Conv(op) => conv::conv(simd, op, at),
                Op::Attention(op) => attention::attention(simd, op, at),
                Op::QuantiseHeads(op) => int8_attention::quantise_heads(simd, op, at),
                Op::Int8Attention(op) => int8_attention::attention(simd, op, at),
                Op::Softmax(op) => norm::softmax(simd, op, at),
                Op::RowNorm(op) => norm::row_norm(simd, op, at),
                Op::GroupNorm(op) => norm::group_norm(simd, op, at),
                Op::Convert(op) => pointwise::convert(simd, op, at),
                Op::Dequantise(op) => weight::dequantise(simd, op, at),
                Op::Quantise(op) => {
                    quantise::quantise(simd, op, at);
                    if let Some(Projection { down, out }) = op.projection {
                        linear::linear(simd, &Linear::new(op.x, [down], Epilogue::NONE, out), at);
                    }
                }
                Op::Repack(op) => quantise::repack(simd, op, at),
                Op::Patch(op) => weight::patch(simd, op, at),
                Op::RopeTable(op) => pointwise::rope_table(simd, op, at),
                Op::AddScaled(op) => pointwise::add_scaled(simd, op, at),
                Op::Distance(op) => pointwise::distance(op, at),
                Op::EulerStep(op) => pointwise::euler_step(simd, op, at),
                Op::Unpatchify(op) => pointwise::unpatchify(simd, op, at),
            }
        }
    }
}
