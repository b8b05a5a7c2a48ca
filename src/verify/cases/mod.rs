//! The table of cases.

mod attention;
mod full_card;
mod image;
mod linear;
mod norm;
mod pointwise;
mod quantised;

pub use self::full_card::full_card_cases;
use super::Kind::{Hostile, Ragged, Real};
use super::{Case, Fixture, Kind};
use crate::tensor::DType::BF16;
use crate::tensor::View;
use crate::tensor::op::Op;

#[derive(Default)]
struct Table(Vec<Case>);

impl Table {
    fn add<O: Into<Op>>(&mut self, kind: Kind, name: &str, build: impl Fn(&mut Fixture) -> O + Send + Sync + 'static) {
        self.0.push(Case { name: name.to_owned(), kind, build: Box::new(move |f| build(f).into()) });
    }
}

/// Those that are small enough for any device.
pub fn cases() -> Vec<Case> {
    let mut table = Table::default();
    for family in [linear::add, quantised::add, image::add, attention::add, norm::add, pointwise::add] {
        family(&mut table);
    }
    table.0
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
