//! FLUX.1 Redux, which turns SigLIP's rows for a picture into tokens that follow the prompt's.

use std::sync::Arc;

use super::Siglip;
use super::layer::check_sizes;
use crate::Result;
use crate::flux::nn::Pretrained;
use crate::flux::nn::linear::LinearLayer;
use crate::graph::Graph;
use crate::tensor::View;
use crate::tensor::op::{Activation, AddScaled};

pub struct ReduxProjector {
    up: LinearLayer,
    down: LinearLayer,
}

impl ReduxProjector {
    pub fn load(Pretrained { file, .. }: Pretrained) -> Result<Self> {
        let ((hidden, inputs), outputs) =
            (file.dimensions("redux_up.weight")?, file.dimensions("redux_down.weight")?.0);
        check_sizes(&file, inputs, hidden)?;
        let up = LinearLayer::read(&file, "redux_up", [hidden, inputs], true)?;
        Ok(Self { up, down: LinearLayer::read(&file, "redux_down", [outputs, hidden], true)? })
    }

    pub fn input_width(&self) -> usize {
        self.up.cols()
    }

    pub fn output_width(&self) -> usize {
        self.down.rows()
    }
}

/// Redux's networks, with the pictures that they are to read.
pub struct ReduxInput {
    pub encoder: Arc<Siglip>,
    pub projector: Arc<ReduxProjector>,
    /// The RGB of each picture, as the encoder takes it, and the scale of its tokens.
    pub pictures: Vec<(Arc<[u8]>, f32)>,
}

impl ReduxInput {
    pub fn tokens(&self) -> usize {
        self.pictures.len() * self.encoder.tokens()
    }

    /// Writes the tokens of each picture in turn to `out`.
    pub fn forward(&self, g: &mut Graph, out: View) {
        let rows = self.encoder.forward(g, self.pictures.iter().map(|(rgb, _)| rgb.clone()).collect());
        let (hidden, each) = (self.projector.up.apply(g, rows, Activation::Silu), self.encoder.tokens());
        self.projector.down.apply_into(g, hidden, Activation::Identity, out);
        for (index, (_, scale)) in self.pictures.iter().enumerate().filter(|(_, (_, scale))| *scale != 1.0) {
            let x = out.slice_rows(index * each..(index + 1) * each);
            g.push(AddScaled { x, y: x, factor: scale - 1.0, out: x });
        }
    }
}
