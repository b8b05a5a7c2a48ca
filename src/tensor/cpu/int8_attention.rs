//! Attention in 8 bits.

use super::memory::Operands;
use super::simd::Simd;
use crate::tensor::op::{Int8Attention, QuantiseHeads};

pub fn quantise_heads(_: impl Simd, _: &QuantiseHeads, _: &Operands) {
    todo!()
}

pub fn attention(_: impl Simd, _: &Int8Attention, _: &Operands) {
    todo!()
}
