//! The table of cases.

mod attention;
mod image;
mod linear;
mod norm;
mod pointwise;
mod quantised;

use super::Kind::{Hostile, Ragged, Real};
use super::{Case, Fixture, Kind};
use crate::tensor::DType::BF16;
use crate::tensor::View;
use crate::tensor::cuda::Family;
use crate::tensor::op::{Linear, Op, Precision};

#[derive(Default)]
struct Table(Vec<Case>);

impl Table {
    fn add<O: Into<Op>>(&mut self, kind: Kind, name: &str, build: impl Fn(&mut Fixture) -> O + Send + Sync + 'static) {
        self.0.push(Case { name: name.to_owned(), kind, build: Box::new(move |f| build(f).into()) });
    }
}

pub fn cases() -> Vec<Case> {
    let mut table = Table::default();
    for family in [linear::add, quantised::add, image::add, attention::add, norm::add, pointwise::add] {
        family(&mut table);
    }
    table.0
}

/// A layer that gives every SM many tiles, and loads the memory system as a render does. It is too large for the CPU to
/// check. With a `scale` of 8 it is of a real size.
pub(super) fn crowded(family: Family, scale: usize) -> Case {
    let build = move |f: &mut Fixture| -> Op {
        let precision = match family {
            Family::Conv => return image::conv(f, [32 * scale; 2], [32 * scale; 2], image::SAME).into(),
            Family::Attention => return attention::attention(f, [384 * scale; 2], [2 * scale; 2], false, 2.0).into(),
            Family::Bf16 => Precision::Exact,
            Family::Int8 => Precision::Int8,
            Family::Fp8 => Precision::Fp8,
        };
        let (x, stream) = (f.noise(520 * scale, 256 * scale), f.noise(520 * scale, 384 * scale));
        Linear { precision, ..linear::residual(f, x, stream, BF16, true) }.into()
    };
    Case { name: "a full card".into(), kind: Real, build: Box::new(build) }
}

/// Every eighty-ninth channel is ten thousand times the rest, as in a text encoder's residual stream.
fn with_outliers(f: &mut Fixture, rows: usize, cols: usize) -> View {
    f.input(BF16, (rows, cols), |noise, _, col| if col % 89 == 7 { 1e4 * (1.0 + 0.1 * noise) } else { noise })
}

/// Outputs of these shapes, one above the other.
fn stacked_outputs(f: &mut Fixture, [top, bottom]: [View; 2]) -> [View; 2] {
    let both = f.output(BF16, top.rows + bottom.rows, top.cols);
    [both.slice_rows(0..top.rows), both.slice_rows(top.rows..both.rows)]
}
