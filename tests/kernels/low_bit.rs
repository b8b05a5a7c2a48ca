//! What the low-bit formats mean, from their tables of levels and their index formulas.

use fluxcore::tensor::op::{BlockScales, Quantise, Weight};
use fluxcore::tensor::{DType, View};
use fluxcore::verify::Fixture;

type Row = Vec<f64>;

fn e2m1(code: u8) -> f64 {
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code % 8)] * if code < 8 { 1.0 } else { -1.0 }
}

fn e4m3(byte: u8) -> f64 {
    let (exponent, fraction) = (i32::from(byte >> 3 & 15), f64::from(byte & 7) / 8.0);
    let size = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f64.powi(exponent - 7) };
    if byte < 128 { size } else { -size }
}

/// Returns the code below `count` whose value is nearest, or the even one of two.
fn nearest(x: f32, count: u8, value: fn(u8) -> f64) -> u8 {
    let rank = |code: &u8| ((value(*code) - f64::from(x).min(value(count - 1))).abs(), code % 2);
    (0..count).min_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap()).unwrap()
}

/// Each base-4 digit in which the row and the column add up to three gives a factor of -1.
pub fn convrot_sign(row: usize, col: usize) -> f64 {
    (0..4).map(|digit| if (row >> (2 * digit)) % 4 + (col >> (2 * digit)) % 4 == 3 { -1.0 } else { 1.0 }).product()
}

pub fn decode(fixture: &Fixture, weight: Weight) -> Vec<Row> {
    let View { dtype, rows, cols, .. } = weight.values;
    let (codes, tiles) = (fixture.initial_bytes(weight.values), weight.blocks.map(|view| fixture.initial_bytes(view)));
    let [by_row, by_column, levels] =
        [weight.scales, weight.columns, weight.levels].map(|view| view.map(|view| fixture.initial(view).remove(0)));
    let at = |vector: &Option<Vec<f32>>, index: usize| vector.as_ref().map_or(1.0, |all| f64::from(all[index]));
    let value = |n: usize, k: usize| {
        let nibble = |is_high: bool| codes[(n * cols + k) / 2] >> if is_high { 4 } else { 0 } & 15;
        // With `per_row` bytes of scales in each row, this is byte `c` of row `n`.
        let byte = |c: usize, per_row: usize| {
            tiles.as_ref().unwrap()[(n / 128 * (per_row / 4) + c / 4) * 512 + n % 32 * 16 + n % 128 / 32 * 4 + c % 4]
        };
        let word = || [0, 1, 2, 3].map(|i| byte(k / 64 * 4 + i, cols / 16));
        let bf16 = |at: usize| half::bf16::from_le_bytes([word()[at], word()[at + 1]]).to_f64();
        let affine = |code: f64| if tiles.is_some() { code * bf16(2) + bf16(0) } else { code };
        match dtype {
            DType::NVFP4 => e2m1(nibble(k.is_multiple_of(2))) * e4m3(byte(k / 16, cols / 16)),
            DType::MXFP8 => e4m3(codes[n * cols + k]) * 2f64.powi(i32::from(byte(k / 32, cols / 32)) - 127),
            DType::NF4 => {
                f64::from(at(&levels, nibble(k.is_multiple_of(2)).into()) as f32 * f32::from_le_bytes(word()))
            }
            DType::INT4 => affine(f64::from(nibble(k % 2 == 1) ^ 8) - 8.0),
            DType::UINT4 => affine(f64::from(nibble(k % 2 == 1))),
            _ => f64::from(codes[n * cols + k] as i8),
        }
    };
    let group = weight.rotation.unwrap_or(1);
    let row = |n: usize| {
        let stored = Row::from_iter((0..cols).map(|k| value(n, k)));
        let rotated =
            |k: usize| (0..group).map(|j| stored[k / group * group + j] * convrot_sign(k % group, j)).sum::<f64>();
        // A row's scale is applied in FP32 before a column's.
        let scaled = |k: usize| f64::from((rotated(k) / (group as f64).sqrt() * at(&by_row, n)) as f32);
        (0..cols).map(|k| scaled(k) * at(&by_column, k)).collect()
    };
    (0..rows).map(row).collect()
}

pub fn decode_input(fixture: &Fixture, codes: View, scales: BlockScales) -> Vec<Row> {
    let rows = decode(fixture, Weight { scales: scales.per_row(), blocks: Some(scales.blocks), ..codes.into() });
    rows.into_iter().map(|row| row.into_iter().map(|x| x * f64::from(scales.fixed())).collect()).collect()
}

/// Rounds rows to BF16 and quantises them. Each becomes its bytes of codes and of scales, and any outer scale.
pub fn encode(rows: &[Row], dtype: DType, scales: BlockScales) -> Vec<Row> {
    let rounded = |row: &Row| Vec::from_iter(row.iter().map(|&x| half::bf16::from_f32(x as f32).to_f32()));
    rows.iter().map(|row| encode_row(&rounded(row), dtype, scales)).collect()
}

/// Scales and factors are FP32 by definition, since a code depends on their last bit.
fn encode_row(row: &[f32], dtype: DType, scales: BlockScales) -> Row {
    let largest = |values: &[f32]| values.iter().fold(0f32, |largest, x| largest.max(x.abs()));
    let own = scales.per_row().map(|_| (largest(row) * 2688f32.recip()).max(1e-30));
    let (inverse, mut codes, mut words) = (own.unwrap_or(scales.fixed()).recip(), Vec::new(), Vec::new());
    for block in row.chunks(if dtype == DType::NVFP4 { 16 } else { 64 }) {
        let reciprocal = |scale: f32| if scale == 0.0 { 0.0 } else { scale.recip() };
        if dtype == DType::NVFP4 {
            let scale = nearest(largest(block) * (inverse * 6f32.recip()), 127, e4m3);
            let factor = reciprocal(e4m3(scale) as f32) * inverse;
            let code = |x: f32| nearest((x * factor).abs(), 8, e2m1) + 8 * u8::from(x.is_sign_negative());
            codes.extend(block.chunks(2).map(|pair| 16 * code(pair[0]) + code(pair[1])));
            words.push(scale);
        } else {
            let (least, most): (f32, f32) = if dtype == DType::INT4 { (-8.0, 7.0) } else { (0.0, 15.0) };
            let scale = half::bf16::from_f32(largest(block) * most.recip()).to_f32();
            let code = |x: f32| (x * reciprocal(scale)).round_ties_even().clamp(least, most).rem_euclid(16.0) as u8;
            codes.extend(block.chunks(2).map(|pair| code(pair[0]) + 16 * code(pair[1])));
            words.extend(scale.to_le_bytes());
        }
    }
    codes.into_iter().chain(words).map(f64::from).chain(own.map(f64::from)).collect()
}

pub fn quantise(fixture: &Fixture, op: &Quantise) -> Vec<Row> {
    let columns = op.columns.map_or(vec![1.0; op.x.cols], |view| fixture.initial(view).remove(0));
    let down = op.projection.map(|projection| fixture.initial(projection.down)).unwrap_or_default();
    let row = |x: Vec<f32>| {
        let shifted = x.iter().map(|&x| if op.shift == 0.0 { x } else { x + op.shift });
        let prepared = Vec::from_iter(shifted.zip(&columns).map(|(x, factor)| x * factor));
        let dot = |down: &Vec<f32>| x.iter().zip(down).map(|(&x, &down)| f64::from(x) * f64::from(down)).sum::<f64>();
        let mut row = encode_row(&prepared, op.out.dtype, op.scheme.blocks().unwrap());
        row.extend(down.iter().map(|down| half::bf16::from_f32(dot(down) as f32).to_f64()));
        row
    };
    fixture.initial(op.x).into_iter().map(row).collect()
}
