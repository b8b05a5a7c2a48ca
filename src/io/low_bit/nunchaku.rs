//! Nunchaku's SVDQuant layers, and the AWQ layers of its modulation. Nunchaku Lite packs both in the same way.
//!
//! An SVDQuant matrix is `codes * wscales / smooth + up down`. Whatever its shape says, every tensor is permuted into
//! the order in which Nunchaku's lanes hold it as MMA fragments. Codes have the low nibble first.

use super::layer::{LowBitLayer, StoredLayer, scale_tiles, vector};
use crate::Result;
use crate::tensor::low_bit::ALIGNMENT;
use crate::tensor::op::{Calibration, Weight};
use crate::tensor::{Bytes, DType, HostTensor};

const CODES: &str = "qweight";
const SCALES: &str = "wscales";
const ZEROS: &str = "wzeros";
/// The names of the smoothing factors and of the low-rank branch, in Nunchaku's files and in Lite's. The second name of
/// each is that of the factors before they were folded into another layer, which nothing needs.
const OWN_NAMES: [&str; 8] = [CODES, SCALES, "wtscale", "wcscales", "smooth", "smooth_orig", "lora_down", "lora_up"];
const LITE_NAMES: [&str; 8] =
    [CODES, SCALES, "wtscale", "wcscales", "smooth_factor", "smooth_factor_orig", "proj_down", "proj_up"];
/// This is just above the magnitude of GELU's least value.
const GELU_SHIFT: f32 = 0.171875;

/// `is_fused` says that the file has Nunchaku's own layers, which shift after GELU and interleave their modulation.
pub fn read(layer: StoredLayer, is_fused: bool) -> Result<LowBitLayer> {
    let has_any = |names: &[&str; 8]| names[4..].iter().any(|leaf| layer.has(leaf));
    match [&OWN_NAMES, &LITE_NAMES].into_iter().find(|names| has_any(names)) {
        Some(names) => svdquant(layer, names, is_fused),
        None if layer.has(SCALES) || layer.has(ZEROS) => awq(layer, is_fused),
        None => Err(layer.error(CODES, "has no wscales, so it is GPTQ, AWQ or another scheme that is not Nunchaku's")),
    }
}

fn svdquant(layer: StoredLayer, names: &'static [&str; 8], is_fused: bool) -> Result<LowBitLayer> {
    let [.., smooth, _, down, up] = *names;
    let [rows, bytes] = layer.byte_shape(CODES, &["I8", "U8"])?;
    let (cols, is_fp4) = (2 * bytes, layer.type_of(SCALES)? == "F8_E4M3");
    check_shape(layer, rows, cols)?;
    let (stored, runs) = (layer.bytes(CODES, &["I8", "U8"], rows * bytes)?, cols / 64);
    let dtype = if is_fp4 { DType::NVFP4 } else { DType::INT4 };
    let codes = HostTensor::gathered(dtype, rows, cols, move |n, row| {
        let band = &stored[n / 128 * runs * 4096 + n % 128 / 16 * 512 + n % 8 * 64 + n % 16 / 8 * 8..];
        // Each word is eight codes.
        for (i, word) in row.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            word.copy_from_slice(&band[i / 8 * 4096 + i % 4 * 16 + i % 8 / 4 * 4..][..4]);
            *word = word.map(|byte| if is_fp4 { byte.rotate_left(4) } else { byte });
        }
    });
    let (scale_type, per_run) = if is_fp4 { (DType::F8_E4M3, 4) } else { (DType::BF16, 1) };
    let scales = layer.numbers(SCALES, &["F8_E4M3", "BF16"], scale_type, rows * runs * per_run)?;
    let blocks = scale_tiles(&codes, move |n, run| {
        let tile = n / 128 * runs + run;
        if is_fp4 {
            return bytemuck::pod_read_unaligned(
                &scales[tile * 512 + n % 8 * 64 + n % 32 / 8 * 16 + n % 128 / 32 * 4..][..4],
            );
        }
        let at = 2 * (tile * 128 + in_vector(n % 128));
        [0, 0, scales[at], scales[at + 1]]
    });
    let in_order = |values: Vec<f32>| Vec::from_iter((0..values.len()).map(|n| values[in_vector(n)]));
    let factors = Vec::from_iter(in_order(layer.values(smooth, cols)?).into_iter().map(f32::recip));
    if factors.iter().any(|factor| !factor.is_finite()) {
        return Err(layer.error(smooth, "holds zero"));
    }
    let by_row = layer.optional("wcscales", rows)?.map_or(vec![1.0; rows], in_order);
    // E4M3 cannot reach down to the size of a weight, so FP4 always has one outer scale or the other.
    if is_fp4 && !layer.has("wtscale") && by_row.iter().all(|&scale| scale == 1.0) {
        return Err(layer.error("wtscale", "is missing, and no wcscales take its place"));
    }
    let outer = layer.optional("wtscale", 1)?.map_or(1.0, |scale| scale[0]);
    let is_shifted = is_fused && !is_fp4 && layer.name.ends_with("fc2");
    let weight = Weight {
        scales: Some(vector(by_row.into_iter().map(|scale| scale * outer).collect())),
        blocks: Some(blocks),
        columns: Some(vector(factors)),
        calibration: Some(Calibration { input_scale: Some(1.0), shift: if is_shifted { GELU_SHIFT } else { 0.0 } }),
        ..codes.into()
    };
    let weight = HostTensor::low_bit(weight, Some(low_rank(layer, [down, up], rows, cols)?));
    Ok(LowBitLayer {
        weight,
        format: dtype,
        bias: layer.optional("bias", rows)?.map(in_order).map(vector),
        tensors: names,
    })
}

fn check_shape(layer: StoredLayer, rows: usize, cols: usize) -> Result<()> {
    if rows.is_multiple_of(ALIGNMENT) && cols.is_multiple_of(ALIGNMENT) {
        return Ok(());
    }
    Err(layer.error(CODES, format_args!("packs {rows}x{cols} values, but both must be multiples of {ALIGNMENT}")))
}

/// Returns where element `n` of a vector lies.
fn in_vector(n: usize) -> usize {
    n / 16 * 16 + n % 8 / 2 * 4 + n % 16 / 8 * 2 + n % 2
}

/// Returns `[down, up]`. Both are stored as fragments of 16x16, with all ranks of sixteen inputs or outputs together.
fn low_rank(layer: StoredLayer, [down, up]: [&str; 2], rows: usize, cols: usize) -> Result<[HostTensor; 2]> {
    let rank = layer.byte_shape(up, &["BF16"])?[1] / 2;
    if !rank.is_multiple_of(16) {
        return Err(layer.error(up, format_args!("has a rank of {rank}, which is not a multiple of 16")));
    }
    let in_fragment = |i: usize, j: usize| i % 8 * 32 + j % 8 / 2 * 8 + i % 16 / 8 * 4 + j % 16 / 8 * 2 + j % 2;
    let fragment = move |long: usize, r: usize| (long / 16 * (rank / 16) + r / 16) * 256;
    let read = |leaf, length| layer.numbers(leaf, &["BF16"], DType::BF16, rank * length);
    let (up, down) = (read(up, rows)?, read(down, cols)?);
    Ok([
        permuted(down, rank, cols, move |r, k| fragment(k, r) + in_fragment(r, k)),
        permuted(up, rows, rank, move |n, r| fragment(n, r) + in_fragment(n, r)),
    ])
}

/// Makes a BF16 matrix whose value at each row and column is the stored one at `index(row, col)`.
fn permuted(
    stored: Bytes,
    rows: usize,
    cols: usize,
    index: impl Fn(usize, usize) -> usize + Send + Sync + 'static,
) -> HostTensor {
    HostTensor::gathered(DType::BF16, rows, cols, move |row, bytes| {
        for (col, value) in bytes.chunks_mut(2).enumerate() {
            value.copy_from_slice(&stored[2 * index(row, col)..][..2]);
        }
    })
}

/// An AWQ matrix is `code * wscales + wzeros`, in groups of 64. Four rows take turns in a run of memory.
fn awq(layer: StoredLayer, is_fused: bool) -> Result<LowBitLayer> {
    let [quads, bytes] = layer.byte_shape(CODES, &["I32", "I16"])?;
    let (rows, cols, stored) = (4 * quads, bytes / 2, layer.entry(CODES)?.bytes.clone());
    check_shape(layer, rows, cols)?;
    // Nunchaku interleaves the shifts, scales and gates, and its bias holds the one of `1 + scale`.
    let vectors = if is_fused { rows / cols } else { 1 };
    if is_fused && ![3 * cols, 6 * cols].contains(&rows) {
        return Err(layer.error(CODES, format_args!("packs {rows}x{cols} values, which is no modulation")));
    }
    let stored_row = move |row: usize| row % (rows / vectors) * vectors + row / (rows / vectors);
    let codes = HostTensor::gathered(DType::UINT4, rows, cols, move |row, out| {
        let n = stored_row(row);
        for (i, out) in out.chunks_mut(16).enumerate() {
            let from = &stored[n / 4 * bytes + i / 2 * 128 + n % 4 * 32 + i % 2 * 16..][..16];
            // Code k of these 32 is nibble k % 8 * 4 + k / 8.
            let code = |k: usize| from[k % 8 * 2 + k / 16] >> (k / 8 % 2 * 4) & 15;
            out.iter_mut().enumerate().for_each(|(pair, byte)| *byte = code(2 * pair) | code(2 * pair + 1) << 4);
        }
    });
    // The groups may be padded.
    let padded = (cols / 64).next_multiple_of(16);
    let groups = if layer.byte_shape(SCALES, &["BF16"])?[0] == padded { padded } else { cols / 64 };
    let read = |leaf| {
        layer.check_rows(leaf, groups)?;
        layer.numbers(leaf, &["BF16"], DType::BF16, groups * rows)
    };
    let (scales, zeros) = (read(SCALES)?, read(ZEROS)?);
    let blocks = scale_tiles(&codes, move |row, group| {
        let at = 2 * (group * rows + stored_row(row));
        [zeros[at], zeros[at + 1], scales[at], scales[at + 1]]
    });
    let bias = layer.optional("bias", rows)?.map(|bias| {
        let one = |n: usize| if is_fused && n % 3 == 1 { 1.0 } else { 0.0 };
        vector((0..rows).map(stored_row).map(|n| bias[n] - one(n)).collect())
    });
    let weight = HostTensor::low_bit(Weight { blocks: Some(blocks), ..codes.into() }, None);
    Ok(LowBitLayer { weight, format: DType::UINT4, bias, tensors: &[CODES, SCALES, ZEROS] })
}
