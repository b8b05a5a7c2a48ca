//! Decides which kernels run an operation. None of this needs a GPU.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::native::portable_module;
use super::{Choice, GpuSpec, Instruction, KernelGroup, Native, Target, Tiling, Tuning};
use crate::base::message::{Setting, message};
use crate::tensor::op::{Attention, Conv, ConvKind, HEAD_SIZE, Linear, Precision};
use crate::{Error, Result};

/// Where MMAs run at full rate, fused dequantisation slows each by about a third. A separate dequantisation takes
/// the same time for any number of rows, and costs less from about here on.
const MOST_DECODING_ROWS: usize = 1024;
/// Up to this many rows a layer is bound by reading its weights, and a native tile of 256 rows would be mostly padding.
const MOST_PLAIN_ROWS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Dispatcher {
    pub spec: GpuSpec,
    pub native: Native,
    pub paths: Paths,
    pub tuning: Arc<Tuning>,
    /// Overrides the choice for each linear layer or native convolution that has a kernel with it.
    pub tiling: Option<Tiling>,
    /// The tilings that failed the self-check on this card. A layer takes one only if it has no other.
    pub disabled: Vec<Tiling>,
}

impl Dispatcher {
    pub fn new(spec: GpuSpec) -> Self {
        let native = Native::of(spec.capability);
        Self { spec, native, paths: Paths::default(), tuning: Arc::default(), tiling: None, disabled: vec![] }
    }

    /// Whether a layer's packed weights are decoded in its main loop. `rows` are those of its launch, which a pair shares.
    pub fn decodes(&self, layer: &Linear, rows: usize) -> bool {
        let tuned = || self.tuning.get(layer, rows).map(|choice| choice == Choice::Decode);
        let by_default = !self.spec.full_rate || rows <= MOST_DECODING_ROWS;
        let unforced = || self.native_linear(layer, rows).is_none() && tuned().unwrap_or(by_default);
        Tiling::decoding(layer).is_some() && self.paths.qmatmul.unwrap_or_else(unforced)
    }

    /// Returns the tilings that may run a layer whose weights need no decoding.
    pub fn tilings(&self, layer: &Linear, rows: usize) -> Vec<Tiling> {
        let all = if self.native_linear(layer, rows).is_some() {
            Tiling::native_candidates(layer)
        } else {
            Tiling::candidates(layer)
        };
        let enabled = Vec::from_iter(all.iter().copied().filter(|tiling| !self.disabled.contains(tiling)));
        if enabled.is_empty() { all.into() } else { enabled }
    }

    pub fn tiling_for(&self, layer: &Linear, rows: usize) -> Tiling {
        let (candidates, cols) = (self.tilings(layer, rows), layer.weight_rows());
        let tuned = || self.tuning.get(layer, rows)?.tiling();
        let k_blocks = layer.x.dtype.bytes(layer.x.depth()).div_ceil(128);
        let best = || match candidates[..] {
            [only] => only,
            [first, ..] if first.is_native() => Tiling::best_native([rows, cols, 1], k_blocks, self.spec),
            _ => Tiling::best(&candidates, [layer.x.rows, rows - layer.x.rows], cols, layer.x.dtype, self.spec),
        };
        self.tiling.or_else(tuned).filter(|tiling| candidates.contains(tiling)).unwrap_or_else(best)
    }

    /// Instructions may round differently, so the choice depends on a layer's shape, and never on its weights' format.
    pub fn native_linear(&self, layer: &Linear, rows: usize) -> Option<Instruction> {
        let inner = &layer.weights[..layer.weights.len() - 1];
        let has_whole_boxes = layer.epilogue.operands() > 1 || inner.iter().all(|part| part.rows().is_multiple_of(64));
        // These cards have no other kernel for FP8 or FP4.
        let is_only_native = matches!(layer.precision, Precision::Fp8 | Precision::Fp4);
        let is_wanted = rows > MOST_PLAIN_ROWS || is_only_native || self.tiling.is_some_and(Tiling::is_native);
        self.native.get(KernelGroup::of(layer.precision)?).filter(|_| has_whole_boxes && is_wanted)
    }

    pub(super) fn native_conv(&self, op: &Conv) -> Option<Instruction> {
        let is_taken = matches!(op.kind, ConvKind::Same { .. } | ConvKind::Upsample) && op.out_channels() > 64;
        self.native.get(KernelGroup::Conv).filter(|_| is_taken && self.paths.conv == ConvPath::Tiled)
    }

    /// The text encoders' causal and narrow attention is too little work to need a native kernel.
    pub(super) fn native_attention(&self, op: &Attention) -> Option<Instruction> {
        self.native.get(KernelGroup::Attention).filter(|_| op.head_size == HEAD_SIZE && !op.causal)
    }

    /// Whether the kernels that may run include GEMMs of this precision. A file for FP4 may also have layers in FP8.
    pub fn has_gemms(&self, precision: Precision) -> bool {
        let is_native = KernelGroup::of(precision).is_some_and(|group| self.native.get(group).is_some());
        (is_native || self.spec.capability.arch(portable_module(precision)).is_some())
            && (precision != Precision::Fp4 || self.has_gemms(Precision::Fp8))
    }

    /// Refuses a precision that `card`, which this dispatches for, has no kernels for.
    pub fn check_precision(&self, precision: Precision, card: &str) -> Result<()> {
        if self.has_gemms(precision) {
            return Ok(());
        }
        let has_kernels =
            |capability: &Target| Self::new(GpuSpec { capability: *capability, ..self.spec }).has_gemms(precision);
        let (capability, format) = (self.spec.capability, precision.to_string().to_uppercase());
        let cause = match self.spec.native().filter(|_| has_kernels(&capability)) {
            Some(instruction) => {
                format!("where {format} needs the {} kernels, which are not in use", instruction.name())
            }
            None => {
                let others = Vec::from_iter(Target::all().filter(has_kernels).map(|other| other.to_string()));
                format!("and the {format} kernels run only on {}", others.join(", "))
            }
        };
        Err(Error::request(message!(
            "{0} {precision}: {card} is {capability}, {cause}. Use {0} int8",
            Setting::PRECISION
        )))
    }

    /// Returns the MMA instruction of each kind of work in a render, on a card that has a choice.
    pub fn instructions(&self, precision: Precision, has_int8_attention: bool) -> BTreeMap<&'static str, &'static str> {
        const PLAIN: &str = "mma.sync";
        if self.spec.native().is_none() {
            return BTreeMap::new();
        }
        let conv = (self.paths.conv == ConvPath::Tiled).then_some(KernelGroup::Conv);
        let flash = (self.paths.attention != AttentionPath::Math).then_some(KernelGroup::Attention);
        let attention = if has_int8_attention { Some(KernelGroup::Int8Attention) } else { flash };
        let groups = [KernelGroup::Bf16].into_iter().chain(KernelGroup::of(precision)).chain(conv).chain(attention);
        let named = groups.map(|group| (group.name(), self.native.get(group).map_or(PLAIN, Instruction::name)));
        named.chain((self.paths.qmatmul == Some(true)).then_some(("packed", PLAIN))).collect()
    }
}

/// Settings that bypass the fast kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Paths {
    pub attention: AttentionPath,
    pub conv: ConvPath,
    /// If set, packed weights are decoded inside the GEMM wherever possible (true), or never (false).
    pub qmatmul: Option<bool>,
}

/// How a GPU computes attention. The paths round differently, so the image records one that is not the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AttentionPath {
    /// One fused kernel.
    #[default]
    #[cfg_attr(feature = "cli", value(alias = "auto"))]
    Flash,
    /// A GEMM, a softmax and a GEMM for each head. It is slow.
    Math,
    /// The transformer's attention in 8 bits, which changes the picture a little. It also applies to the CPU.
    Int8,
}

/// How a GPU computes convolutions. The paths round differently, so the image records one that is not the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ConvPath {
    /// An implicit GEMM over tiles of the image that stay in shared memory.
    #[default]
    #[cfg_attr(feature = "cli", value(alias = "auto", alias = "cudnn"))]
    Tiled,
    /// A plain GEMM, whose rows are windows that are gathered from the image.
    Im2col,
}
