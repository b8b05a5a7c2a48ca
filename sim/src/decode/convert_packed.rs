//! The conversions whose elements no [`Type`] describes: `cvt.pack`, and `cvt` to and from a pair of E2M1.
//!
//! Of two sources, the first always goes to the upper bits.

use super::decoder::{Decoded, Decoder, inlined, unimplemented};
use crate::minifloat::{e2m1_as_f16, nearest_e2m1};
use crate::ptx::Type;

impl Decoder<'_> {
    /// Decodes `cvt.pack`, which saturates two integers and shifts its third source in above them.
    pub(super) fn convert_and_pack(&mut self) -> Decoded {
        self.expect(&["sat"])?;
        let (bits, low): (u32, i32) = match std::mem::take(&mut self.current.modifiers)[..] {
            ["u8", "s32", "b32"] => (8, 0),
            ["s8", "s32", "b32"] => (8, -128),
            ["u4", "s32", "b32"] => (4, 0),
            ["s4", "s32", "b32"] => (4, -8),
            _ => return unimplemented("this form"),
        };
        self.require(if bits == 8 { 72 } else { 75 })?;
        let keep = (1 << bits) - 1;
        let field = move |value: i32| (value.max(low).min(low + keep) & keep) as u32;
        inlined!(self.ternary(), move |a: i32, b: i32, c: u32| (c << bits | field(a)) << bits | field(b))
    }

    pub(super) fn convert_e2m1(&mut self) -> Decoded {
        self.require_family(&[100, 120])?;
        self.expect(&["rn"])?;
        let finite = self.take("satfinite");
        match std::mem::take(&mut self.current.modifiers)[..] {
            ["e2m1x2", "f32"] if finite => {
                let [d, a, b] = self.operands()?;
                let (a, b) = (self.source(&a, Type::F32)?, self.source(&b, Type::F32)?);
                let d = self.destination(&d, Type::B8)?;
                inlined!(self.map2(d, a, b), |a: f32, b: f32| nearest_e2m1(a) << 4 | nearest_e2m1(b));
            }
            ["f16x2", "e2m1x2"] if !finite => {
                let [d, a] = self.operands()?;
                let (a, d) = (self.source(&a, Type::B8)?, self.destination(&d, Type::B32)?);
                inlined!(self.map1(d, a), |pair: u32| e2m1_as_f16(pair >> 4) << 16 | e2m1_as_f16(pair));
            }
            _ => return unimplemented("this form"),
        }
        Ok(())
    }
}
