//! The kernels that use the tensor cores of sm_90 and sm_100 through their own instructions, and which of them may run.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Target;
use crate::tensor::op::Precision;

/// These two mirror `kernels/include/pipeline/warp_specialisation.cuh`.
pub(super) const THREADS: u32 = 384;
pub(super) const SHARED_BYTES: u32 = 227 << 10;

/// The MMA that reaches a card's peak where `mma.sync` does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    Wgmma,
    Tcgen05,
}

impl Instruction {
    pub fn of(card: Target) -> Option<Self> {
        [Self::Wgmma, Self::Tcgen05].into_iter().find(|mma| card.arch(mma.module(KernelGroup::Bf16)).is_some())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Wgmma => "wgmma",
            Self::Tcgen05 => "tcgen05",
        }
    }

    pub(super) fn module(self, group: KernelGroup) -> &'static str {
        match (self, group) {
            (Self::Wgmma, KernelGroup::Attention) => "attention_sm90.cu",
            (_, KernelGroup::Int8Attention) => "attention_int8_sm90.cu",
            (_, KernelGroup::Fp4) => "gemm_sm100_fp4.cu",
            (Self::Wgmma, _) => "gemm_sm90.cu",
            (Self::Tcgen05, KernelGroup::Attention) => "attention_sm100.cu",
            (Self::Tcgen05, KernelGroup::Int8) => "gemm_sm100_int8.cu",
            (Self::Tcgen05, _) => "gemm_sm100.cu",
        }
    }
}

/// Returns the module with the `mma.sync` GEMMs of a precision.
pub(super) fn portable_module(precision: Precision) -> &'static str {
    match precision {
        Precision::Exact => "gemm.cu",
        Precision::Int8 => "gemm_int8.cu",
        Precision::Fp8 => "gemm_fp8.cu",
        Precision::Fp4 => "gemm_fp4.cu",
        Precision::Int4 => "gemm_int4.cu",
    }
}

/// Kernels that pass or fail the self-check together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum KernelGroup {
    Bf16,
    Int8,
    Fp8,
    Conv,
    Attention,
    #[serde(rename = "int8-attention")]
    Int8Attention,
    Fp4,
}

impl KernelGroup {
    pub const ALL: [Self; 7] =
        [Self::Bf16, Self::Int8, Self::Fp8, Self::Conv, Self::Attention, Self::Int8Attention, Self::Fp4];

    /// Returns the group of the linear layers that have this precision. No card has a native INT4 MMA.
    pub fn of(precision: Precision) -> Option<Self> {
        match precision {
            Precision::Exact => Some(Self::Bf16),
            Precision::Int8 => Some(Self::Int8),
            Precision::Fp8 => Some(Self::Fp8),
            Precision::Fp4 => Some(Self::Fp4),
            Precision::Int4 => None,
        }
    }

    pub fn name(self) -> &'static str {
        ["bf16", "int8", "fp8", "conv", "attention", "int8-attention", "fp4"][self as usize]
    }
}

impl fmt::Display for KernelGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The groups of native kernels that may run, each with its instruction. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Native([Option<Instruction>; KernelGroup::ALL.len()]);

impl Native {
    /// Returns every group that such a card has.
    pub fn of(card: Target) -> Self {
        let instruction = Instruction::of(card);
        Self(KernelGroup::ALL.map(|group| instruction.filter(|mma| card.arch(mma.module(group)).is_some())))
    }

    pub fn groups(self) -> impl Iterator<Item = KernelGroup> {
        KernelGroup::ALL.into_iter().filter(move |&group| self.get(group).is_some())
    }

    pub fn get(self, group: KernelGroup) -> Option<Instruction> {
        self.0[group as usize]
    }

    pub fn filter(self, keep: impl Fn(KernelGroup) -> bool) -> Self {
        Self(KernelGroup::ALL.map(|group| self.get(group).filter(|_| keep(group))))
    }
}
