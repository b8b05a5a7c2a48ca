//! bitsandbytes' NF4 and FP4.

use fastrand::Rng;
use serde_json::json;

use super::{Layer, e2m1, factors, high_first, json_tensor, nibbles, typed};
use crate::tiny::tensor::{Format, Tensor};

const NESTED_BLOCK: usize = 256;

/// Draws NF4 with plain scales, or FP4 with nested ones. The file holds the levels, so they need not be the usual ones.
pub fn draw(rng: &mut Rng, block: usize, is_nested_fp4: bool, shape: [usize; 2], deviation: f32) -> Layer {
    let (codes, blocks) = (nibbles(rng, shape), (shape[0] * shape[1]).div_ceil(block));
    let level = |code: u8| if is_nested_fp4 { e2m1(code) / 6.0 } else { (f32::from(code) / 7.5 - 1.0).tan() / 1.56 };
    let mut state = json!({"blocksize": block, "dtype": "bfloat16", "shape": shape});
    let mut tensors = vec![
        ("weight", typed(Format::U8, &[codes.len() / 2, 1], high_first(&codes))),
        ("weight.quant_map", Tensor::f32(&[16], (0..16).map(level).collect())),
    ];
    let absmax = if is_nested_fp4 {
        let (bytes, offset) = (Vec::from_iter((0..blocks).map(|_| rng.u8(..))), 2.0 * deviation);
        let levels = Vec::from_iter((0..=255u8).map(|byte| (f32::from(byte) / 127.5 - 1.0).powi(3)));
        let outer = factors(rng, blocks.div_ceil(NESTED_BLOCK), deviation, 1.5);
        let absmax =
            Vec::from_iter((0..blocks).map(|j| levels[usize::from(bytes[j])] * outer[j / NESTED_BLOCK] + offset));
        (state["nested_blocksize"], state["nested_offset"]) = (json!(NESTED_BLOCK), json!(offset));
        tensors.extend([
            ("weight.absmax", Tensor::u8(bytes)),
            ("weight.nested_quant_map", Tensor::f32(&[256], levels)),
            ("weight.nested_absmax", Tensor::f32(&[outer.len()], outer)),
            ("weight.quant_state.bitsandbytes__fp4", json_tensor(state)),
        ]);
        absmax
    } else {
        let absmax = factors(rng, blocks, 2.0 * deviation, 1.5);
        tensors.push(("weight.absmax", Tensor::f32(&[blocks], absmax.clone())));
        tensors.push(("weight.quant_state.bitsandbytes__nf4", json_tensor(state)));
        absmax
    };
    Layer { tensors, weights: codes.iter().enumerate().map(|(i, &code)| level(code) * absmax[i / block]).collect() }
}
