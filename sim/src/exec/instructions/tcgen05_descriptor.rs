//! The instruction descriptor of `tcgen05.mma`, which gives its shape and types.

use crate::exec::memory::LANE_GROUPS;
use crate::exec::mma::block_scales::Fp4Scaling;
use crate::exec::mma::{Accumulation, ElementType, OperandFormat, TILE_M};
use crate::minifloat::Format;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MmaKind {
    F16,
    F8,
    I8,
    Fp4(Fp4Scaling),
}

/// This is the decoded `idesc` operand.
pub struct InstructionDescriptor {
    pub m: usize,
    pub n: usize,
    /// Pairs of FP4 values are read as bytes.
    pub formats: [OperandFormat; 2],
    pub accumulation: Accumulation,
    /// These say at which byte of their words the scales of A and of B start.
    pub scale_bytes: [usize; 2],
}

#[derive(Clone, Copy)]
struct Bits(u32);

impl Bits {
    fn field(self, first: u32, width: u32) -> usize {
        (self.0 >> first) as usize % (1 << width)
    }

    fn refuse<T>(self, what: &str) -> Result<T, String> {
        Err(format!("the instruction descriptor {:#x} has {what}", self.0))
    }

    fn expect_clear(self, mask: u32) -> Result<(), String> {
        if self.0 & mask == 0 { Ok(()) } else { self.refuse("bits that are reserved or not implemented") }
    }

    fn shape(self, kind: MmaKind, cta_pair: bool) -> Result<(usize, usize), String> {
        let (m, n) = (16 * self.field(24, 5), 8 * self.field(17, 6));
        let step = match (m, cta_pair, kind) {
            (64, false, MmaKind::I8) if n > 32 => 16,
            (64, false, MmaKind::F16 | MmaKind::F8 | MmaKind::I8) | (128, false, MmaKind::Fp4(_)) => 8,
            (256, true, MmaKind::I8) => 32,
            (128, false, _) | (256, true, _) => 16,
            _ => return self.refuse(&format!("M = {m}, which is wrong or not implemented for this .cta_group")),
        };
        if !(1..=256).contains(&n) || !n.is_multiple_of(step) {
            return self.refuse(&format!("N = {n}, which is not a multiple of {step} up to 256"));
        }
        Ok((m, n))
    }
}

impl InstructionDescriptor {
    pub fn decode(bits: u32, kind: MmaKind, cta_pair: bool) -> Result<Self, String> {
        match kind {
            MmaKind::Fp4(scaling) => Self::of_fp4(Bits(bits), scaling, cta_pair),
            _ => Self::of_unscaled(Bits(bits), kind, cta_pair),
        }
    }

    fn of_unscaled(bits: Bits, kind: MmaKind, cta_pair: bool) -> Result<Self, String> {
        // Sparsity, the reserved bits and the shift of `.ws`; then negation for integers, or saturation for floats.
        let for_other_kinds = if kind == MmaKind::I8 { 0b11 << 13 } else { 1 << 3 };
        bits.expect_clear(0b111 | 1 << 6 | 1 << 23 | 0b111 << 29 | for_other_kinds)?;
        let format = |side: u32| {
            let element = match (kind, bits.field(7 + 3 * side, 3)) {
                (MmaKind::F16, 0) => ElementType::Float(Format::F16),
                (MmaKind::F16, 1) => ElementType::Float(Format::BF16),
                (MmaKind::F8, 0) => ElementType::Float(Format::E4M3),
                (MmaKind::F8, 1) => ElementType::Float(Format::E5M2),
                (MmaKind::I8, 0) => ElementType::U8,
                (MmaKind::I8, 1) => ElementType::S8,
                _ => return bits.refuse("an input type that is wrong or not implemented"),
            };
            Ok(OperandFormat {
                element,
                negated: bits.field(13 + side, 1) != 0,
                mn_major: bits.field(15 + side, 1) != 0,
            })
        };
        let formats = [format(0)?, format(1)?];
        if kind == MmaKind::F16 && formats[0].element != formats[1].element {
            return bits.refuse("different 16-bit types for A and B");
        }
        let accumulation = match (kind, bits.field(4, 2)) {
            (MmaKind::F16 | MmaKind::F8, 1) => Accumulation::Float,
            (MmaKind::I8, 2) if bits.field(3, 1) != 0 => Accumulation::Saturating,
            (MmaKind::I8, 2) => Accumulation::Wrapping,
            _ => return bits.refuse("an accumulator type that is wrong or not implemented"),
        };
        let (m, n) = bits.shape(kind, cta_pair)?;
        Ok(Self { m, n, formats, accumulation, scale_bytes: [0; 2] })
    }

    fn of_fp4(bits: Bits, scaling: Fp4Scaling, cta_pair: bool) -> Result<Self, String> {
        // Sparsity and the reserved bits; negation; MN-major operands, which FP4 cannot have; and a K of 96.
        bits.expect_clear(0b1111 | 1 << 6 | 0b11 << 13 | 0b11 << 15 | 1 << 31)?;
        let scale_bytes = [bits.field(29, 2), bits.field(4, 2)];
        if [bits.field(7, 3), bits.field(10, 3)] != [1, 1] {
            return bits.refuse("an input type other than E2M1");
        } else if bits.field(23, 1) != usize::from(scaling == Fp4Scaling::Mxfp4) {
            return bits.refuse("a scale type that is wrong or not implemented for this block size");
        } else if scale_bytes.iter().any(|byte| !byte.is_multiple_of(scaling.count())) {
            return bits.refuse(&format!("a scale factor ID that is not a multiple of {}", scaling.count()));
        }
        let ((m, n), formats) =
            (bits.shape(MmaKind::Fp4(scaling), cta_pair)?, [OperandFormat::k_major(ElementType::U8); 2]);
        Ok(Self { m, n, formats, accumulation: Accumulation::Float, scale_bytes })
    }

    /// Returns the lane groups that hold one block's rows at `address`, and their first column.
    pub fn locate(&self, address: u64) -> Result<(Vec<usize>, usize), String> {
        let (lane, step) = (address as usize >> 16, if self.m == 64 { 2 } else { 1 });
        if lane != 0 && (self.m, lane) != (64, TILE_M) {
            return Err(format!("a matrix of {} rows cannot start at lane {lane} of tensor memory", self.m));
        }
        Ok(((lane / TILE_M..LANE_GROUPS).step_by(step).collect(), address as usize & 0xffff))
    }
}
