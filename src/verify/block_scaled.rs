//! Reads back what an operation quantised to 4 bits. Devices must agree on every byte of it.

use crate::Result;
use crate::graph::Program;
use crate::tensor::View;
use crate::tensor::low_bit::{BAND_ROWS, word_offset};
use crate::tensor::op::{BlockScales, Op, Projection, Scheme};

/// Returns each row's bytes of codes, then those of its block scales, then any outer scale and any projection. It is
/// `None` for an operation that writes no such rows.
pub(super) fn read(program: &Program, op: &Op) -> Option<Result<Vec<Vec<f32>>>> {
    let (scales, projection) = match op {
        Op::Quantise(op) => (op.scheme.blocks(), op.projection),
        Op::RowNorm(op) => (op.scheme.and_then(Scheme::blocks), None),
        Op::Linear(op) => (op.out_scales, None),
        _ => (None, None),
    };
    Some(rows(program, op.output(), scales?, projection))
}

fn rows(program: &Program, out: View, scales: BlockScales, projection: Option<Projection>) -> Result<Vec<Vec<f32>>> {
    let (codes, tiles) = (program.read(out)?, program.read(scales.blocks)?);
    let floats = [scales.per_row(), projection.map(|projection| projection.out)].into_iter().flatten();
    let floats = floats.map(|view| program.read_values(view)).collect::<Result<Vec<_>>>()?;
    let row = |(row, codes): (usize, &[u8])| {
        let band = &tiles[row / BAND_ROWS * scales.blocks.row_bytes()..];
        let words = (0..scales.blocks.cols / BAND_ROWS).flat_map(|run| &band[word_offset(row, run)..][..4]);
        let floats = floats.iter().flat_map(|all| all.chunks(all.len() / out.rows).nth(row)).flatten();
        codes.iter().chain(words).map(|&byte| f32::from(byte)).chain(floats.copied()).collect()
    };
    Ok(codes.chunks(out.row_bytes()).enumerate().map(row).collect())
}
