//! The schemes with a `weight` of codes in row order and a `weight_scale`: ComfyUI's, and ModelOpt's NVFP4.

use super::layer::{LowBitLayer, StoredLayer, scale_tiles, vector};
use crate::Result;
use crate::io::description::Description;
use crate::io::header::DESCRIPTION;
use crate::tensor::low_bit::{BAND_ROWS, scales_shape, word_offset};
use crate::tensor::op::{Calibration, Weight};
use crate::tensor::{DType, HostTensor};

const CODES: &str = "weight";
const SCALE: &str = "weight_scale";
const OUTER_SCALE: &str = "weight_scale_2";
const COLUMN_SCALE: &str = "pre_quant_scale";
const BLOCK_SCALE_TYPES: [&str; 2] = ["F8_E4M3", "U8"];
const NVFP4_BLOCK: usize = 16;

/// Returns `None` for a layer that is not quantised, or is in FP8 with plain scales.
pub fn read(layer: StoredLayer) -> Result<Option<LowBitLayer>> {
    let description = layer.file.description(layer.name)?;
    let is_bytes = |leaf| layer.type_of(leaf).is_ok_and(|name| ["U8", "I8", "F8_E8M0"].contains(&&*name));
    let is = |leaf, wanted| layer.type_of(leaf).is_ok_and(|name| name == wanted);
    let has_nvfp4_scales = layer.has(OUTER_SCALE) || is(CODES, "U8") && is(SCALE, "F8_E4M3");
    let mut weight = match description.as_ref().and_then(|it| it.format.as_deref()) {
        Some("nvfp4") => comfy_nvfp4(layer)?,
        Some("mxfp8") => mxfp8(layer)?,
        Some("int8_tensorwise") => with_row_scales(layer, DType::INT8)?,
        Some("convrot_w4a4") => with_row_scales(layer, DType::INT4)?,
        None if has_nvfp4_scales && !layer.file.has_descriptions() => modelopt_nvfp4(layer)?,
        None if layer.has(SCALE) && (is_bytes(CODES) || is_bytes(SCALE)) => {
            let cause = format!("is {}, and no {DESCRIPTION} names its format", layer.type_of(CODES)?);
            return Err(layer.error(CODES, cause));
        }
        _ => return Ok(None),
    };
    let HostTensor { dtype, cols, .. } = weight.values;
    let description = description.unwrap_or_default();
    weight.columns = layer.optional(COLUMN_SCALE, cols)?.map(vector);
    weight.rotation = rotation(layer, &description, dtype, cols)?;
    if dtype == DType::NVFP4 && weight.rotation.is_none() && !description.full_precision_matrix_mult {
        let input_scale = layer.has("input_scale").then(|| positive(layer, "input_scale")).transpose()?;
        weight.calibration = Some(Calibration { input_scale, shift: 0.0 });
    }
    let tensors = if dtype == DType::NVFP4 { &[CODES, COLUMN_SCALE, OUTER_SCALE][..] } else { &[CODES, COLUMN_SCALE] };
    Ok(Some(LowBitLayer { weight: HostTensor::low_bit(weight, None), format: dtype, bias: None, tensors }))
}

fn rotation(layer: StoredLayer, description: &Description, dtype: DType, cols: usize) -> Result<Option<usize>> {
    if !description.convrot && dtype != DType::INT4 {
        return Ok((dtype == DType::INT8).then_some(1));
    }
    match description.convrot_groupsize.unwrap_or(256) {
        group @ (4 | 16 | 64 | 256) if cols.is_multiple_of(group) => Ok(Some(group)),
        group => {
            let rule = format!("must be 4, 16, 64 or 256, and divide its {cols} inputs");
            Err(layer.error(CODES, format_args!("has a convrot_groupsize of {group}, which {rule}")))
        }
    }
}

/// Returns the codes, whose rows must be whole blocks of so many.
fn codes(layer: StoredLayer, dtype: DType, types: &[&str], block: usize) -> Result<HostTensor> {
    let [rows, bytes] = layer.byte_shape(CODES, types)?;
    let cols = bytes * dtype.block().0;
    if !cols.is_multiple_of(block) {
        return Err(layer.error(CODES, format_args!("has {cols} inputs, which are not whole blocks of {block}")));
    }
    Ok(HostTensor::new(dtype, rows, cols, layer.bytes(CODES, types, rows * bytes)?))
}

fn positive(layer: StoredLayer, leaf: &str) -> Result<f32> {
    match layer.values(leaf, 1)?[0] {
        scale if scale.is_normal() && scale > 0.0 => Ok(scale),
        scale => Err(layer.error(leaf, format_args!("is {scale}, but should be positive"))),
    }
}

/// Returns block scales of `dtype` that are tiled already.
fn stored_tiles(layer: StoredLayer, codes: &HostTensor, types: &[&str], dtype: DType) -> Result<HostTensor> {
    let (bands, words) = scales_shape(codes.dtype, codes.rows, codes.cols);
    Ok(HostTensor::new(DType::F32, bands, words, layer.numbers(SCALE, types, dtype, 4 * bands * words)?))
}

fn nvfp4(layer: StoredLayer, codes: HostTensor, blocks: HostTensor) -> Result<Weight<HostTensor>> {
    // The outer scale of a layer of zeros is zero.
    let scales = Some(vector(layer.values(OUTER_SCALE, 1)?.repeat(codes.rows)));
    Ok(Weight { scales, blocks: Some(blocks), ..codes.into() })
}

fn comfy_nvfp4(layer: StoredLayer) -> Result<Weight<HostTensor>> {
    let codes = codes(layer, DType::NVFP4, &["U8"], NVFP4_BLOCK)?;
    let blocks = stored_tiles(layer, &codes, &BLOCK_SCALE_TYPES, DType::F8_E4M3)?;
    nvfp4(layer, codes, blocks)
}

/// ModelOpt has ComfyUI's names and shapes, but the low nibble first, and its scales in row order.
fn modelopt_nvfp4(layer: StoredLayer) -> Result<Weight<HostTensor>> {
    let stored = codes(layer, DType::NVFP4, &["U8"], NVFP4_BLOCK)?;
    let (rows, per_row, swapped) = (stored.rows, stored.cols / NVFP4_BLOCK, stored.bytes());
    layer.check_rows(SCALE, rows)?;
    let scales = layer.numbers(SCALE, &BLOCK_SCALE_TYPES, DType::F8_E4M3, rows * per_row)?;
    if looks_tiled(&scales, per_row) {
        let cause =
            format!("is tiled as ComfyUI's are, but the file has lost the {DESCRIPTION} or metadata that says so");
        return Err(layer.error(SCALE, cause));
    }
    let codes = HostTensor::gathered(DType::NVFP4, rows, stored.cols, move |row, bytes| {
        let stored = &swapped[row * bytes.len()..];
        bytes.iter_mut().zip(stored).for_each(|(byte, stored)| *byte = stored.rotate_left(4));
    });
    let blocks = scale_tiles(&codes, move |row, run| {
        let row = &scales[row * per_row..][..per_row];
        std::array::from_fn(|block| row.get(4 * run + block).copied().unwrap_or(0))
    });
    nvfp4(layer, codes, blocks)
}

/// Tools that save a file again often drop its metadata, and a ComfyUI file then passes for ModelOpt's and gives noise.
///
/// Trained rows and columns differ in size, and the byte of a scale is nearly its logarithm. So in the right order, the
/// means of rows and columns explain much of the first band's variance, and in the wrong order little of it.
fn looks_tiled(scales: &[u8], per_row: usize) -> bool {
    const MARGIN: f32 = 0.15;
    let Some(band) = scales.get(..BAND_ROWS * per_row).filter(|_| per_row.is_multiple_of(4)) else { return false };
    let variance = |values: &[f32]| {
        let mean = values.iter().sum::<f32>() / values.len() as f32;
        values.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / values.len() as f32
    };
    let explained = |at: &dyn Fn(usize, usize) -> usize| {
        let (mut of_rows, mut of_cols) = (vec![0.0; BAND_ROWS], vec![0.0; per_row]);
        for (row, col) in (0..BAND_ROWS).flat_map(|row| (0..per_row).map(move |col| (row, col))) {
            of_rows[row] += f32::from(band[at(row, col)]) / per_row as f32;
            of_cols[col] += f32::from(band[at(row, col)]) / BAND_ROWS as f32;
        }
        variance(&of_rows) + variance(&of_cols)
    };
    let gain = explained(&|row, col| word_offset(row, col / 4) + col % 4) - explained(&|row, col| row * per_row + col);
    gain > MARGIN * variance(&Vec::from_iter(band.iter().map(|&byte| f32::from(byte)))).max(1.0)
}

fn mxfp8(layer: StoredLayer) -> Result<Weight<HostTensor>> {
    let codes = codes(layer, DType::MXFP8, &["F8_E4M3"], 32)?;
    Ok(Weight { blocks: Some(stored_tiles(layer, &codes, &["F8_E8M0", "U8"], DType::MXFP8)?), ..codes.into() })
}

/// Reads integer codes with one scale, or one for each row.
fn with_row_scales(layer: StoredLayer, dtype: DType) -> Result<Weight<HostTensor>> {
    let codes = codes(layer, dtype, &["I8"], 1)?;
    let count = if layer.entry(SCALE)?.shape.iter().all(|&size| size == 1) { 1 } else { codes.rows };
    layer.check_rows(SCALE, count)?;
    Ok(Weight { scales: Some(vector(layer.values(SCALE, count)?.repeat(codes.rows / count))), ..codes.into() })
}
