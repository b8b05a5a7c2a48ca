//! A linear layer as the networks hold it.

use std::ops::Range;

use crate::Result;
use crate::graph::Graph;
use crate::io::Checkpoint;
use crate::tensor::op::{Activation, Epilogue};
use crate::tensor::{HostTensor, View};

#[derive(Clone)]
pub struct LinearLayer {
    /// One to three matrices, stacked by rows.
    pub weights: Vec<HostTensor>,
    pub bias: Option<HostTensor>,
}

impl LinearLayer {
    pub fn read(file: &Checkpoint, layer: &str, [rows, cols]: [usize; 2], biased: bool) -> Result<Self> {
        file.layer(layer, &[rows, cols], biased).map(|(weight, bias)| Self { weights: vec![weight], bias })
    }

    /// Joins layers that read the same input into one.
    pub fn stack(layers: impl IntoIterator<Item = Result<Self>>) -> Result<Self> {
        let layers: Vec<_> = layers.into_iter().collect::<Result<_>>()?;
        let biases: Option<_> = layers.iter().map(|layer| layer.bias.clone()).collect();
        let weights = layers.into_iter().flat_map(|layer| layer.weights).collect();
        Ok(Self { weights, bias: biases.map(HostTensor::concatenate) })
    }

    /// Returns some outputs of a layer that was stored as one matrix.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert_eq!(self.weights.len(), 1);
        let bias = self.bias.as_ref().map(|bias| bias.slice_cols(rows.clone()));
        Self { weights: vec![self.weights[0].slice_rows(rows)], bias }
    }

    pub fn halves(&self) -> [Self; 2] {
        [self.slice(0..self.rows() / 2), self.slice(self.rows() / 2..self.rows())]
    }

    pub fn rows(&self) -> usize {
        self.weights.iter().map(|weight| weight.rows).sum()
    }

    pub fn cols(&self) -> usize {
        self.weights[0].cols
    }

    pub fn bias(&self, g: &mut Graph) -> Option<View> {
        self.bias.as_ref().map(|bias| g.bias(bias, &self.weights))
    }

    pub fn apply(&self, g: &mut Graph, x: View, activation: Activation) -> View {
        let out = g.activation(x.rows, self.rows());
        self.apply_into(g, x, activation, out)
    }

    pub fn apply_into(&self, g: &mut Graph, x: View, activation: Activation, out: View) -> View {
        let bias = self.bias(g);
        g.linear_into(x, &self.weights, Epilogue::Plain { bias, activation }, out)
    }

    /// Computes `stream += gate * self(x)`.
    pub fn add_to(&self, g: &mut Graph, x: View, gate: Option<View>, stream: View) {
        let bias = self.bias(g);
        g.linear_into(x, &self.weights, Epilogue::Residual { bias, gate, stream }, stream);
    }
}
