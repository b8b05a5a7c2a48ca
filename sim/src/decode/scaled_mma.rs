//! The block-scaled forms of `mma`. [`Scales`] says which lanes supply the scales.

use super::decoder::{Decoded, Decoder, inlined, unimplemented};
use super::matrix::{Mma, fp8_formats};
use super::operands::{elements, immediate};
use crate::arch::Features;
use crate::exec::mma::block_scales::{self, Fp4Columns, Fp4Rows, Fp4Scaling, Scales};
use crate::exec::mma::{fragments, regroup};
use crate::exec::{Fault, LANES, Outcome, Reg, WarpContext, mask_of};
use crate::minifloat::Format;
use crate::ptx::{Operand, Type};

/// The operands `scale-data, {byte-id, thread-id}` of A or B.
#[derive(Clone, Copy)]
struct ScaleOperands {
    data: Reg,
    byte: Selector,
    thread: Selector,
}

impl ScaleOperands {
    #[inline(always)]
    fn read(self, warp: &WarpContext) -> Outcome<Scales> {
        let data = *warp.registers.cells(self.data);
        Ok(Scales { data, byte: self.byte.read(warp)?, thread: self.thread.read(warp)? })
    }
}

/// A `byte-id` or `thread-id`, which is below `end` and a multiple of `step`, a power of two.
#[derive(Clone, Copy)]
struct Selector {
    reg: Reg,
    end: u16,
    step: u16,
}

impl Selector {
    #[inline(always)]
    fn allows(self, value: u64) -> bool {
        value < self.end.into() && value & u64::from(self.step - 1) == 0
    }

    fn rule(self) -> String {
        match self.step {
            1 => format!("a scale selector must be below {}", self.end),
            step => format!("a scale selector must be a multiple of {step} below {}", self.end),
        }
    }

    /// The ISA defines neither a value out of range nor lanes that disagree.
    #[inline(always)]
    fn read(self, warp: &WarpContext) -> Outcome<usize> {
        let cells = warp.registers.cells::<u32>(self.reg);
        let value = cells[0] as u16;
        let is_allowed = self.allows(value.into());
        match mask_of(|lane| cells[lane] as u16 != value || !is_allowed) {
            0 => Ok(value.into()),
            wrong => {
                let cause = format!("{} and the same in every lane", self.rule());
                Err(Fault::misuse(wrong.trailing_zeros() as usize, cause))
            }
        }
    }
}

impl<'a> Decoder<'a> {
    pub(super) fn block_scaled_mma(&mut self) -> Decoded {
        self.begin_mma()?;
        let target = self.module.target;
        if target.sm / 10 != 12 || target.features == Features::Portable {
            return Err(format!("this needs sm_120a or sm_120f, and the target is {target}"));
        }
        let kind = self.expect(&["kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"])?;
        let shape = self.expect(&["m16n8k32", "m16n8k64"])?;
        let size = self.take_with(|name| name.strip_prefix("scale_vec::"));
        let form = std::mem::take(&mut self.current.modifiers);
        let ["row", "col", "f32", a_type, b_type, "f32", scale_type] = form[..] else {
            return unimplemented("this form");
        };
        let is_fp4 = (shape, a_type, b_type) == ("m16n8k64", "e2m1", "e2m1");
        match (kind, size, scale_type) {
            ("kind::mxf8f6f4", None | Some("1X"), "ue8m0") if shape == "m16n8k32" => {
                self.mxfp8_mma(fp8_formats([a_type, b_type])?)
            }
            ("kind::mxf4nvf4", Some("4X"), "ue4m3") if is_fp4 => self.fp4_mma(Fp4Scaling::Nvfp4),
            ("kind::mxf4nvf4" | "kind::mxf4", Some("2X"), "ue8m0") | ("kind::mxf4", None, "ue8m0") if is_fp4 => {
                self.fp4_mma(Fp4Scaling::Mxfp4)
            }
            _ => unimplemented("this form"),
        }
    }

    /// Decodes an MXFP8 MMA, in which the 32 k of a row of A, or of a column of B, share one scale.
    fn mxfp8_mma(&mut self, formats: [Format; 2]) -> Decoded {
        let ((mma, scales), bf16) = (self.scaled_operands(1)?, fragments::bf16_mma());
        inlined!(self.emit(), move |warp| {
            let selected = [scales[0].read(warp)?, scales[1].read(warp)?];
            inlined!(mma.run(warp), |a, b, c| {
                let product = fragments::multiply_fp8(a, b, [&[0; LANES]; 4], formats, bf16);
                block_scales::add_scaled(&product, &selected, c)
            });
            Ok(())
        });
        Ok(())
    }

    fn fp4_mma(&mut self, scaling: Fp4Scaling) -> Decoded {
        let (mma, scales) = self.scaled_operands(scaling.count() as u16)?;
        inlined!(self.emit(), move |warp| {
            let (of_a, of_b) = (scales[0].read(warp)?, scales[1].read(warp)?);
            inlined!(mma.run(warp), |a, b, c| {
                let a = Fp4Rows { words: regroup::words_of_a(a), scales: std::array::from_fn(|m| of_a.of_row(m)) };
                let b =
                    Fp4Columns { words: regroup::words_of_b(b), scales: std::array::from_fn(|n| of_b.of_column(n)) };
                let mut acc = regroup::accumulators(c);
                scaling.multiply(&a, &b, &mut acc);
                regroup::fragment(&acc)
            });
            Ok(())
        });
        Ok(())
    }

    /// Takes the operands of an MMA in which each row has `count` scales.
    fn scaled_operands(&mut self, count: u16) -> Decoded<(Mma, [ScaleOperands; 2])> {
        let [d, a, b, c, a_scales, a_selectors, b_scales, b_selectors] = self.operands()?;
        let mut side = |data, selectors, threads| -> Decoded<ScaleOperands> {
            let selectors = elements(selectors, 2)?;
            Ok(ScaleOperands {
                data: self.source(data, Type::B32)?,
                byte: self.selector(&selectors[0], 4, count)?,
                thread: self.selector(&selectors[1], threads, 1)?,
            })
        };
        let scales = [side(&a_scales, &a_selectors, 2)?, side(&b_scales, &b_selectors, 4)?];
        Ok((self.fragments([d, a, b, c], Type::F32)?, scales))
    }

    fn selector(&mut self, operand: &Operand<'a>, end: u16, step: u16) -> Decoded<Selector> {
        let selector = Selector { reg: self.source(operand, Type::U16)?, end, step };
        if immediate(operand).is_ok_and(|value| !selector.allows(value)) { Err(selector.rule()) } else { Ok(selector) }
    }
}
