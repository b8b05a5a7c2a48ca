//! Attention in 8 bits.

use fluxcore::tensor::op::Op;
use fluxcore::verify::Fixture;

pub fn evaluate(_: &Fixture, _: &Op) -> Vec<f32> {
    todo!()
}
