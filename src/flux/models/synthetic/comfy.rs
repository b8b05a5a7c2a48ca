//! Quantised layers as ComfyUI stores them, which is the layout of Black Forest Labs' NVFP4 files.

use serde_json::{Value, json};

use super::listing::{DEVIATION, Listing, Pool, Values};
use crate::tensor::DType;

/// The root mean square of random E2M1 codes times random block scales.
const NVFP4_DEVIATION: f32 = 3.3;
/// The root mean square of random bytes, as signed integers.
const INT8_DEVIATION: f32 = 74.0;
/// The largest activation that the layers are calibrated for.
const INPUT_RANGE: f32 = 64.0;
const LARGEST_E4M3: f32 = 448.0;
const LARGEST_E2M1: f32 = 6.0;

/// Lists an NVFP4 layer. Its sides are multiples of 128, so its tiles of scales need no padding.
pub fn nvfp4(list: &mut Listing, layer: &str, rows: usize, cols: usize) {
    let codes = Values::Window(Pool::Weights(DType::NVFP4), rows * cols);
    list.add(format!("{layer}.weight"), DType::U8, &[rows, cols / 2], codes);
    let scales = Values::Window(Pool::BlockScales, rows * cols / 16);
    list.add(format!("{layer}.weight_scale"), DType::F8_E4M3, &[rows, cols / 16], scales);
    scalar(list, layer, "weight_scale_2", DEVIATION / NVFP4_DEVIATION);
    scalar(list, layer, "input_scale", INPUT_RANGE / (LARGEST_E4M3 * LARGEST_E2M1));
    describe(list, layer, json!({"format": "nvfp4"}));
}

/// Lists an INT8 layer with ConvRot, which has a scale for each row.
pub fn int8(list: &mut Listing, layer: &str, rows: usize, cols: usize) {
    list.add(
        format!("{layer}.weight"),
        DType::I8,
        &[rows, cols],
        Values::Window(Pool::Weights(DType::INT8), rows * cols),
    );
    let scales = Values::Given((DEVIATION / INT8_DEVIATION).to_le_bytes().repeat(rows));
    list.add(format!("{layer}.weight_scale"), DType::F32, &[rows, 1], scales);
    describe(list, layer, json!({"format": "int8_tensorwise", "convrot": true}));
}

pub fn scaled_fp8(list: &mut Listing, layer: &str, rows: usize, cols: usize) {
    list.weight(layer, DType::F8_E4M3, &[rows, cols]);
    // The values have the right size already. A real scale is no power of two.
    scalar(list, layer, "weight_scale", 1.1);
    scalar(list, layer, "input_scale", INPUT_RANGE / LARGEST_E4M3);
    describe(list, layer, json!({"format": "float8_e4m3fn"}));
}

fn scalar(list: &mut Listing, layer: &str, leaf: &str, value: f32) {
    list.add(format!("{layer}.{leaf}"), DType::F32, &[], Values::Given(value.to_le_bytes().into()));
}

fn describe(list: &mut Listing, layer: &str, description: Value) {
    let json = description.to_string();
    list.add(format!("{layer}.comfy_quant"), DType::U8, &[json.len()], Values::Given(json.into()));
}
