//! `mma`, `ldmatrix`, `stmatrix` and `movmatrix`. The fragment layouts are in [`fragments`].

use super::decoder::{Decoded, Decoder, inlined, unimplemented};
use crate::exec::mma::fragments::{self, Fragment, Multiply, RegsC, RegsD};
use crate::exec::mma::nibbles::{self, NibbleType};
use crate::exec::mma::regroup;
use crate::exec::{ALL_LANES, LANES, Members, Reg, WarpContext, Words};
use crate::minifloat::{Format, Rounding};
use crate::ptx::{Operand, Space, Type};

/// The registers of `d = a * b + c`.
#[derive(Clone, Copy)]
pub(super) struct Mma {
    d: [Reg; 4],
    a: [Reg; 4],
    b: [Reg; 2],
    c: [Reg; 4],
}

impl Mma {
    #[inline(always)]
    pub(super) fn run(&self, warp: &mut WarpContext, multiply: impl Multiply) {
        let (Self { a, b, c, .. }, registers) = (self, &warp.registers);
        let d = multiply(
            [registers.cells(a[0]), registers.cells(a[1]), registers.cells(a[2]), registers.cells(a[3])],
            [registers.cells(b[0]), registers.cells(b[1])],
            [registers.cells(c[0]), registers.cells(c[1]), registers.cells(c[2]), registers.cells(c[3])],
        );
        for (&reg, values) in self.d.iter().zip(&d) {
            warp.registers.write(reg, values, ALL_LANES);
        }
        warp.counters.mma += 1;
    }

    /// Does the same, unless the card truncates its accumulators.
    #[inline(always)]
    fn run_floats(&self, warp: &mut WarpContext, formats: [Format; 2], multiply: impl Multiply) {
        let Some(adder) = warp.adder(formats) else { return self.run(warp, multiply) };
        inlined!(self.run(warp), |a, b, c| adder.multiply(formats, a, b, c));
    }
}

pub(super) fn fp8_formats(names: [&str; 2]) -> Decoded<[Format; 2]> {
    let format = |name| match name {
        "e4m3" => Ok(Format::E4M3),
        "e5m2" => Ok(Format::E5M2),
        _ => unimplemented("this form"),
    };
    Ok([format(names[0])?, format(names[1])?])
}

impl<'a> Decoder<'a> {
    /// Takes what every form of `mma` has in common.
    pub(super) fn begin_mma(&mut self) -> Decoded {
        self.mma_positions.push(self.instructions.len());
        self.whole_warp()?;
        self.require(80)
    }

    pub(super) fn mma(&mut self) -> Decoded {
        self.begin_mma()?;
        let saturates = self.current.modifiers.contains(&"s32") && self.take("satfinite");
        let form = std::mem::take(&mut self.current.modifiers);
        let [shape, "row", "col", d_type, a_type, b_type, c_type] = form[..] else {
            return unimplemented("this form");
        };
        match (shape, d_type, a_type, b_type) {
            _ if c_type != d_type => return unimplemented("this form"),
            ("m16n8k16", "f32", "bf16", "bf16") => self.mma_bf16()?,
            ("m16n8k16", "f32", "f16", "f16") => self.mma_into_f32::<2>(Format::F16)?,
            ("m16n8k16", "f16", "f16", "f16") => self.mma_into_f16()?,
            ("m16n8k8", "f32", "tf32", "tf32") => self.mma_into_f32::<1>(Format::TF32)?,
            ("m16n8k32", "s32", "s8" | "u8", "s8" | "u8") => {
                self.integer_mma([a_type == "s8", b_type == "s8"], saturates)?
            }
            ("m16n8k64", "s32", "s4" | "u4", "s4" | "u4") => {
                let types = [a_type, b_type].map(|name| if name == "s4" { NibbleType::S4 } else { NibbleType::U4 });
                self.nibble_mma(types, saturates)?
            }
            ("m16n8k32", "f32", _, _) => self.mma_fp8(fp8_formats([a_type, b_type])?)?,
            _ => return unimplemented("this form"),
        }
        Ok(())
    }

    fn mma_bf16(&mut self) -> Decoded {
        let (mma, multiply) = (self.mma_operands(Type::F32)?, fragments::bf16_mma());
        inlined!(self.emit(), move |warp| {
            mma.run_floats(warp, [Format::BF16; 2], multiply);
            Ok(())
        });
        Ok(())
    }

    fn mma_fp8(&mut self, formats: [Format; 2]) -> Decoded {
        self.require(89)?;
        let (mma, bf16) = (self.mma_operands(Type::F32)?, fragments::bf16_mma());
        inlined!(self.emit(), move |warp| {
            inlined!(mma.run_floats(warp, formats), |a, b, c| fragments::multiply_fp8(a, b, c, formats, bf16));
            Ok(())
        });
        Ok(())
    }

    /// Emits an MMA with `P` elements to a register, each in the top bits of its share.
    fn float_mma<const P: usize>(&mut self, mma: Mma, formats: [Format; 2]) {
        inlined!(self.emit_mma(mma), move |a, b, c| {
            let element = |side: usize, bits: u32, i: usize| {
                formats[side].decode(bits >> (32 / P * (i + 1) - formats[side].bits() as usize)) as f32
            };
            fragments::multiply::<f32, P>(a, b, c, element, f32::mul_add)
        });
    }

    fn mma_into_f32<const P: usize>(&mut self, format: Format) -> Decoded {
        self.mma_operands(Type::F32).map(|mma| self.float_mma::<P>(mma, [format; 2]))
    }

    /// Accumulates in FP32 and rounds once, where the hardware promises only FP16.
    fn mma_into_f16(&mut self) -> Decoded {
        let [d, a, b, c] = self.operands()?;
        let (a, b) = (self.sources(&a, 4, Type::B32)?, self.sources(&b, 2, Type::B32)?);
        let (c, d) = (self.sources(&c, 2, Type::B32)?, self.destinations(&d, 2, Type::B32)?);
        let acc = [(); 4].map(|()| self.temporary(32));
        for (index, &sum) in acc.iter().enumerate() {
            self.map1(sum, c[index / 2], move |pair: u32| Format::F16.decode(pair >> (index % 2 * 16)) as f32);
        }
        self.float_mma::<2>(Mma { d: acc, a: array(&a), b: array(&b), c: acc }, [Format::F16; 2]);
        for sum in acc {
            self.narrow(sum, sum, Format::F16, Rounding::NearestEven);
        }
        for (d, pair) in d.into_iter().zip(acc.chunks(2)) {
            self.pack(d, pair, 16);
        }
        Ok(())
    }

    fn integer_mma(&mut self, signed: [bool; 2], saturates: bool) -> Decoded {
        let (mma, bf16) = (self.mma_operands(Type::S32)?, fragments::bf16_mma());
        inlined!(self.emit_mma(mma), move |a, b, c| {
            add_integers(fragments::multiply_integers(a, b, signed, bf16), c, saturates)
        });
        Ok(())
    }

    fn nibble_mma(&mut self, types: [NibbleType; 2], saturates: bool) -> Decoded {
        let mma = self.mma_operands(Type::S32)?;
        inlined!(self.emit_mma(mma), move |a, b, c| {
            let product = nibbles::multiply_integers(&regroup::words_of_a(a), &regroup::words_of_b(b), types);
            add_integers(regroup::fragment(&product), c, saturates)
        });
        Ok(())
    }

    fn emit_mma(&mut self, mma: Mma, multiply: impl Multiply + Copy + Send + Sync + 'static) {
        inlined!(self.emit(), move |warp| {
            mma.run(warp, multiply);
            Ok(())
        });
    }

    fn mma_operands(&mut self, accumulator: Type) -> Decoded<Mma> {
        let operands = self.operands()?;
        self.fragments(operands, accumulator)
    }

    pub(super) fn fragments(&mut self, [d, a, b, c]: [Operand<'a>; 4], accumulator: Type) -> Decoded<Mma> {
        Ok(Mma {
            a: array(&self.sources(&a, 4, Type::B32)?),
            b: array(&self.sources(&b, 2, Type::B32)?),
            c: array(&self.sources(&c, 4, accumulator)?),
            d: array(&self.destinations(&d, 4, accumulator)?),
        })
    }

    /// Lanes `8m` to `8m + 7` address the rows of matrix `m`, and its 128 bytes in order are register `m` of the warp.
    pub(super) fn load_matrix(&mut self) -> Decoded {
        let (count, transposed, space) = self.matrix_modifiers()?;
        let [d, source] = self.operands()?;
        let (address, d) = (self.address(&source, space)?, self.destinations(&d, count, Type::B32)?);
        inlined!(self.emit(), move |warp| {
            let mut rows: Words = [[0; 4]; LANES];
            warp.load_rows(address, 8 * count, &mut rows)?;
            for (&reg, matrix) in d.iter().zip(bytemuck::cast_ref::<_, [Fragment; 4]>(&rows)) {
                if transposed {
                    warp.registers.write(reg, &fragments::transpose(matrix), ALL_LANES);
                } else {
                    warp.registers.write(reg, matrix, ALL_LANES);
                }
            }
            Ok(())
        });
        Ok(())
    }

    pub(super) fn store_matrix(&mut self) -> Decoded {
        self.require(90)?;
        let (count, transposed, space) = self.matrix_modifiers()?;
        let [target, a] = self.operands()?;
        let (address, a) = (self.address(&target, space)?, self.sources(&a, count, Type::B32)?);
        self.emit_scalar(move |warp| {
            let mut matrices: [Fragment; 4] = [[0; LANES]; 4];
            for (matrix, &reg) in matrices.iter_mut().zip(&a) {
                let held = warp.registers.cells(reg);
                *matrix = if transposed { fragments::transpose(held) } else { *held };
            }
            warp.store_rows(address, 8 * count, bytemuck::cast_ref(&matrices))
        });
        Ok(())
    }

    pub(super) fn move_matrix(&mut self) -> Decoded {
        self.require(75)?;
        self.whole_warp()?;
        self.expect(&["m8n8"])?;
        self.expect(&["trans"])?;
        self.expect_type(&[Type::B16])?;
        let [d, a] = self.operands()?;
        let (a, d) = (self.source(&a, Type::B32)?, self.destination(&d, Type::B32)?);
        inlined!(self.emit(), move |warp| {
            let transposed = fragments::transpose(warp.registers.cells(a));
            warp.registers.write(d, &transposed, ALL_LANES);
            Ok(())
        });
        Ok(())
    }

    /// Takes the number of matrices, whether they are transposed, and the state space.
    fn matrix_modifiers(&mut self) -> Decoded<(usize, bool, Option<Space>)> {
        self.whole_warp()?;
        self.expect(&["m8n8"])?;
        self.expect_type(&[Type::B16])?;
        let count = usize::from(self.expect(&["x1", "x2", "x4"])?.as_bytes()[1] - b'0');
        Ok((count, self.take("trans"), self.take_any(&["shared", "shared::cta"]).map(|_| Space::Shared)))
    }

    pub(super) fn whole_warp(&mut self) -> Decoded {
        self.current.members = Some(Members::WholeWarp);
        self.expect(&["sync"])?;
        self.expect(&["aligned"]).map(drop)
    }
}

/// The products of one instruction cannot overflow; only adding C can.
#[inline(always)]
fn add_integers(mut d: RegsD, c: RegsC, saturates: bool) -> RegsD {
    for (d, c) in d.iter_mut().zip(c) {
        for (d, &c) in d.iter_mut().zip(c) {
            *d = if saturates { (*d as i32).saturating_add(c as i32) as u32 } else { d.wrapping_add(c) };
        }
    }
    d
}

fn array<const N: usize>(registers: &[Reg]) -> [Reg; N] {
    std::array::from_fn(|index| registers[index])
}
