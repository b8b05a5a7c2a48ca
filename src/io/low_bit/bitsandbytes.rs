//! bitsandbytes' NF4 and FP4. The matrix is one flat run of codes, and each block of it has its largest magnitude.

use serde::Deserialize;

use super::layer::{LowBitLayer, StoredLayer, scale_tiles, vector};
use crate::Result;
use crate::tensor::low_bit::run_length;
use crate::tensor::op::Weight;
use crate::tensor::{DType, HostTensor};

const STATES: [&str; 2] = ["weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"];
const ABSMAX: &str = "weight.absmax";
const LEVELS: &str = "weight.quant_map";
const NESTED_ABSMAX: &str = "weight.nested_absmax";
const NESTED_LEVELS: &str = "weight.nested_quant_map";
const TENSORS: [&str; 7] = ["weight", STATES[0], STATES[1], ABSMAX, LEVELS, NESTED_ABSMAX, NESTED_LEVELS];

#[derive(Deserialize)]
struct State {
    shape: [u32; 2],
    blocksize: u32,
    nested_blocksize: Option<u32>,
    nested_offset: Option<f32>,
}

pub fn read(layer: StoredLayer) -> Result<LowBitLayer> {
    let leaf = STATES.into_iter().find(|leaf| layer.has(leaf)).unwrap_or(STATES[0]);
    let state: State = serde_json::from_slice(&layer.entry(leaf)?.bytes)
        .map_err(|error| layer.error(leaf, format_args!("does not describe a matrix: {error}")))?;
    let ([rows, cols], block) = (state.shape.map(|side| side as usize), state.blocksize as usize);
    if [rows, cols, block].contains(&0) || !cols.is_multiple_of(2) {
        return Err(layer.error(leaf, format_args!("describes {rows}x{cols} values in blocks of {block}")));
    }
    // `bnb_4bit_quant_storage` lets the codes pose as floats.
    let codes = layer.bytes("weight", &["U8", "BF16", "F16", "F32"], rows * cols / 2)?;
    let (codes, levels) = (HostTensor::new(DType::NF4, rows, cols, codes), layer.values(LEVELS, 16)?);
    let (absmax, run) = (absmax(layer, leaf, &state, (rows * cols).div_ceil(block))?, run_length(DType::NF4));
    let weight = if block.is_multiple_of(run) && cols.is_multiple_of(run) {
        let blocks = scale_tiles(&codes, move |row, index| absmax((row * cols + index * run) / block).to_le_bytes());
        HostTensor::low_bit(Weight { blocks: Some(blocks), levels: Some(vector(levels)), ..codes.into() }, None)
    } else {
        HostTensor::from_rows(DType::BF16, rows, cols, move |row, out| {
            codes.read_row(row, out);
            (row * cols..).zip(out).for_each(|(index, x)| *x = levels[*x as usize] * absmax(index / block));
        })
    };
    Ok(LowBitLayer { weight, format: DType::NF4, bias: None, tensors: &TENSORS })
}

/// Returns the function from a block to its scale. With double quantisation, those are bytes with scales of their own.
fn absmax(
    layer: StoredLayer,
    leaf: &str,
    state: &State,
    blocks: usize,
) -> Result<Box<dyn Fn(usize) -> f32 + Send + Sync>> {
    let float = |floats: HostTensor| {
        let (dtype, bytes) = (floats.dtype, floats.bytes());
        move |index: usize| {
            let mut value = [0.0];
            dtype.decode(&bytes[dtype.bytes(index)..dtype.bytes(index + 1)], &mut value);
            value[0]
        }
    };
    if !layer.has(NESTED_ABSMAX) && state.nested_offset.is_none() {
        return Ok(Box::new(float(layer.vector(ABSMAX, blocks)?)));
    }
    let offset = state.nested_offset.filter(|offset| offset.is_finite());
    let (Some(group @ 1..), Some(offset)) = (state.nested_blocksize.map(|size| size as usize), offset) else {
        return Err(layer.error(leaf, "lacks a usable nested_blocksize or nested_offset for its nested_absmax"));
    };
    let (codes, levels) = (layer.bytes(ABSMAX, &["U8"], blocks)?, layer.values(NESTED_LEVELS, 256)?);
    let outer = float(layer.vector(NESTED_ABSMAX, blocks.div_ceil(group))?);
    Ok(Box::new(move |block| levels[usize::from(codes[block])] * outer(block / group) + offset))
}
