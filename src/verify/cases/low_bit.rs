//! Low-bit weights, 4-bit layers, and the operations that make their activations.

use super::linear::{Layer, gated, heads, paired, residual, with_lora};
use super::table::Table;
use crate::tensor::DType::{self, BF16, F32, INT4, INT8, NVFP4, UINT4};
use crate::tensor::op::Activation::{GeluTanh, Identity, Silu};
use crate::tensor::op::*;
use crate::tensor::{View, low_bit};
use crate::verify::Fixture;
use crate::verify::Kind::Ragged;

/// Returns a multiple of 128 in that range of multiples.
fn aligned(f: &mut Fixture, multiples: std::ops::RangeInclusive<usize>) -> usize {
    f.size(multiples) * low_bit::ALIGNMENT
}

/// Makes the tensors that an operation quantises into. Without a fixed outer scale, each row has its own.
fn block_scaled(
    f: &mut Fixture,
    dtype: DType,
    (rows, cols): (usize, usize),
    fixed: Option<f32>,
) -> (View, BlockScales) {
    let (bands, words) = low_bit::scales_shape(dtype, rows, cols);
    let outer = fixed.map_or_else(|| OuterScale::PerRow(f.bare(F32, 1, rows)), OuterScale::Fixed);
    (f.bare(dtype, rows, cols), BlockScales { blocks: f.bare(F32, bands, words), outer })
}

/// Has blocks of zeros, of tiny values, and of values past what a fixed outer scale allows.
fn uneven_x(f: &mut Fixture, shape: (usize, usize)) -> View {
    f.input(BF16, shape, |noise, row, col| noise * [1.0, 0.0, 1.0, 1e-5, 0.1, 300.0, 7.0][(row + col / 48) % 7])
}

fn factors(f: &mut Fixture, cols: usize) -> View {
    f.input(F32, (1, cols), |noise, _, _| 1.0 + 0.3 * noise)
}

fn add_dequantisations(t: &mut Table) {
    for (format, rotation) in DType::LOW_BIT.into_iter().zip([None, Some(64), None, None, None, Some(256)]) {
        t.add(Ragged, &format!("dequantise: {format}"), move |f| {
            if rotation.is_some() {
                f.coarsen();
            }
            let (rows, cols) = (aligned(f, 1..=2), 2 * aligned(f, 1..=2));
            let weight = Weight { columns: Some(factors(f, cols)), rotation, ..f.weights(format, rows, cols) };
            Dequantise { weight, out: f.bare(BF16, rows, cols) }
        });
    }
    for (format, group) in [(INT8, 256), (INT8, 1), (INT4, 16)] {
        t.add(Ragged, &format!("linear: INT8, from {format} in ConvRot groups of {group}"), move |f| {
            f.coarsen();
            let (rows, depth) = (f.size(6..100), 2 * aligned(f, 1..=2));
            let weight = Weight { blocks: None, rotation: Some(group), ..f.weights(format, 128, depth) };
            let layer = Linear::new(f.noise(rows, depth), [weight], Epilogue::NONE, f.output(BF16, rows, 128));
            Linear { precision: Precision::Int8, ..layer }
        });
    }
}

fn add_quantisations(t: &mut Table) {
    for (multiples, rows, fixed) in [(1..=32, 129..140, Some(0.04)), (33..=128, 6..9, None), (129..=192, 6..9, None)] {
        t.add(Ragged, &format!("quantise: FP4, up to {} columns", multiples.end() * 128), move |f| {
            let shape = (f.size(rows.clone()), aligned(f, multiples.clone()));
            let (x, (out, scales)) = (uneven_x(f, shape), block_scaled(f, NVFP4, shape, fixed));
            Quantise {
                columns: fixed.is_none().then(|| factors(f, x.cols)),
                ..Quantise::new(x, Scheme::Blocks(scales), out)
            }
        });
    }
    for (multiples, fixed) in [(1..=32, None), (33..=64, Some(0.01))] {
        t.add(Ragged, &format!("layer norm: to FP4, up to {} columns", multiples.end() * 128), move |f| {
            // Each row is balanced signs, and no result needs more than eight bits. So every device rounds to the same.
            let (rows, cols) = (f.size(6..12), aligned(f, multiples.clone()));
            let x = f.input(BF16, (rows, cols), |_, row, col| if (col >> (row % 7)) % 2 == 0 { 3.0 } else { -1.0 });
            let [shift, scale] =
                [0.5, 0.0].map(|odd| f.input(F32, (1, cols), |noise, _, _| ((8.0 * noise).round() + odd) / 16.0));
            let (out, scales) = block_scaled(f, NVFP4, x.shape(), fixed);
            RowNorm {
                scheme: Some(Scheme::Blocks(scales)),
                ..RowNorm::new(x, NormKind::Modulated { shift, scale }, 0.0, out)
            }
        });
    }
    for (name, dtype, shift) in [("FP4", NVFP4, 0.0), ("INT4", INT4, 0.0), ("INT4 after a shift", UINT4, 0.171875)] {
        t.add(Ragged, &format!("quantise: {name}, with a projection"), move |f| {
            // These are so coarse that the projection's sums are exact in any order.
            let (shape, rank) = ((f.size(129..200), aligned(f, 5..=9)), 8 * f.size(5..=8));
            let size = |row: usize, col: usize| ((row + col / 48) % 4 * 16) as f32;
            let x = f.input(BF16, shape, |noise, row, col| {
                (noise * size(row, col)).round().max(-100.0 + 580.0 * shift) / 16.0
            });
            let down = f.near(|f| f.input(BF16, (rank, x.cols), |noise, _, _| (4.0 * noise).round() / 64.0));
            let (out, scales) = block_scaled(f, dtype, shape, Some(1.0));
            let projection = Some(Projection { down, out: f.bare(BF16, x.rows, rank) });
            Quantise { x, scheme: Scheme::Blocks(scales), shift, columns: Some(factors(f, x.cols)), projection, out }
        });
    }
}

/// Makes a layer whose input is in 4 bits already, with a scale for each row if it is in NVFP4.
fn four_bit(f: &mut Fixture, dtype: DType, rows: usize, layer: Layer) -> Linear {
    let depth = aligned(f, 4..=6);
    let Weight { values: x, scales, blocks, .. } =
        f.low_bit(if dtype == UINT4 { INT4 } else { dtype }, rows, depth, 1.0);
    let outer = scales.filter(|_| dtype == NVFP4).map_or(OuterScale::Fixed(1.0), OuterScale::PerRow);
    let precision = if dtype == NVFP4 { Precision::Fp4 } else { Precision::Int4 };
    let x_scales = blocks.map(|blocks| BlockScales { blocks, outer });
    Linear { x: View { dtype, ..x }, x_scales, precision, ..layer(f, x) }
}

fn plain(f: &mut Fixture, x: View, activation: Activation) -> Linear {
    let epilogue = Epilogue::Plain { bias: Some(f.vector(256, 0.0)), activation };
    Linear::new(x, [f.weights(x.dtype, 256, x.cols)], epilogue, f.output(BF16, x.rows, 256))
}

fn with_residual(f: &mut Fixture, x: View) -> Linear {
    let stream = f.noise(x.rows, 128);
    let layer = residual(f, x, stream, x.dtype, true);
    with_lora(f, layer, 16..80)
}

fn add_layers(t: &mut Table) {
    let qkv: Layer = |f, x| heads(f, x, [(1, x.dtype); 3], Pairing::Adjacent);
    for (format, dtype) in [("FP4", NVFP4), ("INT4", INT4)] {
        t.add(Ragged, &format!("linear: {format}, QKV"), move |f| {
            let rows = f.size(6..200);
            four_bit(f, dtype, rows, qkv)
        });
        t.add(Ragged, &format!("linear: {format}, gated, a pair, one with a LoRA"), move |f| {
            let rows = [f.size(6..100), f.size(385..450)];
            let [first, second] =
                f.near(|f| rows.map(|rows| four_bit(f, dtype, rows, |f, x| gated(f, x, 256, x.dtype, Silu))));
            let second = f.near(|f| with_lora(f, second, 1..80));
            paired(f, [first, second])
        });
    }
    let others: [(_, _, Layer); 3] = [
        ("FP4, GELU", NVFP4, |f, x| plain(f, x, GeluTanh)),
        ("FP4, residual, with a LoRA", NVFP4, with_residual),
        ("INT4, unsigned, residual, with a LoRA", UINT4, with_residual),
    ];
    for (name, dtype, layer) in others {
        t.add(Ragged, &format!("linear: {name}"), move |f| {
            let rows = f.size(129..300);
            four_bit(f, dtype, rows, layer)
        });
    }
    // With exact sums and no activation, every device has the same values to quantise.
    let quantising: [(_, Layer); 2] =
        [("plain", |f, x| plain(f, x, Identity)), ("gated", |f, x| gated(f, x, 128, x.dtype, Identity))];
    for (name, layer) in quantising {
        t.add(Ragged, &format!("linear: FP4, {name}, to FP4"), move |f| {
            f.coarsen();
            let rows = f.size(129..300);
            let layer = four_bit(f, NVFP4, rows, layer);
            let x_scales = layer.x_scales.map(|scales| BlockScales { outer: OuterScale::Fixed(0.25), ..scales });
            let (out, scales) = block_scaled(f, NVFP4, layer.out.shape(), Some(0.003));
            Linear { x_scales, out, out_scales: Some(scales), ..layer }
        });
    }
}

pub(super) fn add(t: &mut Table) {
    add_dequantisations(t);
    add_quantisations(t);
    add_layers(t);
}
