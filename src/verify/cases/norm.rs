//! Row norms.

use super::table::{Table, stacked_outputs, with_outliers};
use crate::tensor::DType::{BF16, F8, I8};
use crate::tensor::View;
use crate::tensor::op::*;
use crate::verify::Fixture;
use crate::verify::Kind::{Extreme, Ragged};

fn modulated(f: &mut Fixture, cols: usize) -> NormKind {
    NormKind::Modulated { shift: f.vector(cols, 0.0), scale: f.vector(cols, 0.0) }
}

fn row_norm(f: &mut Fixture, x: View, centred: bool) -> RowNorm {
    let kind = if centred { modulated(f, x.cols) } else { NormKind::Rms { gain: f.vector(x.cols, 1.0) } };
    RowNorm::new(x, kind, 1e-6, f.output(BF16, x.rows, x.cols))
}

pub(super) fn add(t: &mut Table) {
    for (name, centred, real_cols) in [("layer norm", true, 3072), ("RMS norm", false, 2560)] {
        for (least, most) in [(2, 1024), (1025, 4096), (4097, MAX_NORM_COLS)] {
            t.add(Ragged, &format!("{name}: up to {most} columns"), move |f| {
                let shape = (f.size(6..12), f.size(least..=most));
                let x = f.input(BF16, shape, |noise, row, _| noise + row as f32);
                row_norm(f, x, centred)
            });
        }
        t.add(Extreme, &format!("{name}: channels at 1e4"), move |f| {
            let x = with_outliers(f, 8, real_cols);
            row_norm(f, x, centred)
        });
        t.add(Extreme, &format!("{name}: as small as epsilon"), move |f| {
            let x = f.input(BF16, (8, real_cols), |noise, _, _| 1e-3 * noise);
            row_norm(f, x, centred)
        });
    }
    for (name, dtype) in [("INT8", I8), ("FP8", F8)] {
        for (least, most) in [(32, 4096), (4128, MAX_NORM_COLS)] {
            t.add(Ragged, &format!("layer norm: to {name}, a pair, up to {most} columns"), move |f| {
                let (cols, rows) = (f.size(least..=most) / 32 * 32, [f.size(6..12), f.size(6..12)]);
                let both = f.bare(dtype, rows[0] + rows[1], cols + Quantise::TRAILER);
                Op::Pair(Box::new([0..rows[0], rows[0]..both.rows].map(|rows| {
                    let x = f.input(BF16, (rows.len(), cols), |noise, row, _| noise + row as f32);
                    let norm = RowNorm::new(x, modulated(f, cols), 1e-6, both.slice_rows(rows));
                    RowNorm { scheme: Some(Scheme::ROWS), ..norm }.into()
                })))
            });
        }
    }
    t.add(Ragged, "layer norm: a pair", |f| {
        let cols = f.size(9..1500);
        let xs = [f.size(6..20), f.size(6..20)].map(|rows| f.noise(rows, cols));
        let outs = stacked_outputs(f, xs);
        let norm = |part: usize| RowNorm::new(xs[part], modulated(f, cols), 1e-6, outs[part]);
        Op::Pair(Box::new([0, 1].map(norm).map(Op::from)))
    });
}
