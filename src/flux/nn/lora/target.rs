//! The layers of a model as adapters name them. One such layer may be part of one of our matrices, or several.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::keys::{spellings, underscored};
use crate::flux::nn::linear::LinearLayer;
use crate::tensor::{DType, HostTensor};

/// Some rows of a matrix, or some columns of a vector.
#[derive(Clone)]
pub struct Run {
    pub tensor: HostTensor,
    pub range: Range<usize>,
}

/// The tensors of one layer, as an adapter sees it. Its runs lie end to end.
#[derive(Clone, Default)]
pub struct Target {
    pub matrices: Vec<Run>,
    /// The matrices that the model really has, if they lie side by side to make its one matrix.
    pub column_parts: Vec<HostTensor>,
    /// The gains, which a norm has in place of matrices.
    pub gains: Vec<Run>,
    pub biases: Vec<Run>,
    /// For the input layer, how many of its first columns read the latent. An adapter may change those alone.
    pub latent_cols: Option<usize>,
    /// Whether its one matrix is an embedding, whose rows are looked up on the host.
    pub is_table: bool,
    /// Whether the two halves of each head's rows alternate, as llama.cpp stores Mistral's queries and keys.
    pub is_interleaved: bool,
}

impl Target {
    pub fn matrix(matrix: &HostTensor) -> Self {
        Self { matrices: vec![Run { tensor: matrix.clone(), range: 0..matrix.rows }], ..Self::default() }
    }

    pub fn table(table: &HostTensor) -> Self {
        Self { is_table: true, ..Self::matrix(table) }
    }

    pub fn norm(gain: &HostTensor, bias: Option<&HostTensor>) -> Self {
        let whole = |vector: &HostTensor| Run { tensor: vector.clone(), range: 0..vector.cols };
        Self { gains: vec![whole(gain)], biases: Vec::from_iter(bias.map(whole)), ..Self::default() }
    }

    pub fn layer(layer: &LinearLayer) -> Self {
        let biases = Vec::from_iter(layer.bias.iter().map(|bias| Run { tensor: bias.clone(), range: 0..bias.cols }));
        Self { biases, ..layer.weights.iter().map(Self::matrix).fold(Self::default(), Self::then) }
    }

    /// Makes the target of a layer that the model holds as two, each with some of its inputs.
    pub fn side_by_side(left: &LinearLayer, right: &LinearLayer) -> Self {
        let parts = [left, right].map(|layer| layer.weights[0].clone());
        let column_parts = parts.to_vec();
        let whole = HostTensor::from_rows(DType::F32, left.rows(), left.cols() + right.cols(), move |row, out| {
            let (left, right) = out.split_at_mut(parts[0].cols);
            parts[0].read_row(row, left);
            parts[1].read_row(row, right);
        });
        Self { column_parts, biases: Self::layer(right).biases, ..Self::matrix(&whole) }
    }

    /// Appends another target's outputs after its own.
    pub fn then(mut self, next: Self) -> Self {
        self.matrices.extend(next.matrices);
        self.biases.extend(next.biases);
        self
    }

    /// Returns one of `count` equal shares of its outputs.
    pub fn share(&self, index: usize, count: usize) -> Self {
        let size = length(&self.matrices) / count;
        let cut = |runs: &[Run]| {
            Vec::from_iter(starts(runs).filter_map(|(start, Run { tensor, range })| {
                let (from, to) = (start.max(index * size), (start + range.len()).min((index + 1) * size));
                let range = || range.start + from - start..range.start + to - start;
                (from < to).then(|| Run { tensor: tensor.clone(), range: range() })
            }))
        };
        Self { matrices: cut(&self.matrices), biases: cut(&self.biases), ..Self::default() }
    }

    /// Returns the shape of a linear layer's weight.
    pub fn shape(&self) -> Option<[usize; 2]> {
        Some([length(&self.matrices), self.matrices.first()?.tensor.cols])
    }
}

pub fn length(runs: &[Run]) -> usize {
    runs.iter().map(|run| run.range.len()).sum()
}

/// Returns each run, with the output that it starts at.
pub fn starts(runs: &[Run]) -> impl Iterator<Item = (usize, &Run)> {
    runs.iter().scan(0, |end, run| Some((std::mem::replace(end, *end + run.range.len()), run)))
}

/// A network's layers, under every name that any trainer gives them.
#[derive(Default)]
pub struct Targets {
    layers: HashMap<String, Target>,
    /// The layers that the network has and FLUX never runs, so that a change to them has no effect.
    unused: HashSet<String>,
}

impl Targets {
    pub fn add(&mut self, name: impl AsRef<str>, target: Target) {
        self.layers.insert(underscored(name.as_ref()), target);
    }

    pub fn add_unused(&mut self, name: impl AsRef<str>) {
        self.unused.insert(underscored(name.as_ref()));
    }

    pub fn find(&self, layer: &str) -> Option<&Target> {
        spellings(layer).iter().find_map(|name| self.layers.get(name))
    }

    pub fn is_unused(&self, layer: &str) -> bool {
        spellings(layer).iter().any(|name| self.unused.contains(name))
    }
}
