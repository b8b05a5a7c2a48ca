//! The shifts, scales and gates of every block. They do not depend on the latent, so those of many steps are computed
//! at once, as a table with a row for each. FLUX.1's 3 billion modulation weights are then read once for all of them.

use crate::flux::nn::linear::LinearLayer;
use crate::flux::nn::timestep;
use crate::graph::Graph;
use crate::tensor::op::{Activation, Epilogue};
use crate::tensor::{DType, HostTensor, View};

/// An MLP of a linear layer, a SiLU and another linear layer.
pub type Embedder = [LinearLayer; 2];

pub struct Modulator {
    time_in: Embedder,
    guidance_in: Option<Embedder>,
    vector_in: Option<Embedder>,
    /// The modulation layers, whose outputs lie side by side in the table.
    layers: Vec<(LinearLayer, Time)>,
}

/// The noise level that a modulation is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Time {
    Step,
    Zero,
}

/// One layer's columns in the table.
#[derive(Clone, Copy)]
pub struct Slot {
    layer: usize,
    start: usize,
    end: usize,
}

impl Slot {
    pub fn of(self, row: View) -> View {
        row.slice_cols(self.start..self.end)
    }
}

#[derive(Clone, Copy)]
pub struct Modulation {
    pub shift: View,
    pub scale: View,
    pub gate: View,
}

impl Modulator {
    pub fn new(time_in: Embedder, guidance_in: Option<Embedder>, vector_in: Option<Embedder>) -> Self {
        Self { time_in, guidance_in, vector_in, layers: vec![] }
    }

    pub fn add(&mut self, layer: LinearLayer, time: Time) -> Slot {
        let start = self.cols();
        self.layers.push((layer, time));
        Slot { layer: self.layers.len() - 1, start, end: self.cols() }
    }

    pub fn layer(&self, slot: Slot) -> &LinearLayer {
        &self.layers[slot.layer].0
    }

    /// Returns the embedders of time, guidance and the pooled text.
    pub fn embedders(&self) -> [Option<&Embedder>; 3] {
        [Some(&self.time_in), self.guidance_in.as_ref(), self.vector_in.as_ref()]
    }

    pub fn pooled_width(&self) -> Option<usize> {
        self.vector_in.as_ref().map(|embedder| embedder[0].cols())
    }

    fn cols(&self) -> usize {
        self.layers.iter().map(|(layer, _)| layer.rows()).sum()
    }

    /// Returns the FP32 table, with a row for each of `times`, which are the embeddings of noise levels.
    pub fn table(&self, g: &mut Graph, times: View, guidance: f32, pooled: Option<View>) -> View {
        let vector = self.vector(g, times, guidance, pooled);
        let at_zero = self.layers.iter().any(|(_, time)| *time == Time::Zero).then(|| {
            let zeros = g.constant(timestep::embed(vec![0.0; times.rows]));
            self.vector(g, zeros, guidance, pooled)
        });
        let (table, mut end) = (g.state(DType::F32, times.rows, self.cols()), 0);
        for (layer, time) in &self.layers {
            let vector = at_zero.filter(|_| *time == Time::Zero).unwrap_or(vector);
            end += layer.rows();
            layer.apply_into(g, vector, Activation::Identity, table.slice_cols(end - layer.rows()..end));
        }
        table
    }

    /// Returns the SiLU of the sum of the embedders. Those that are the same for every step add up in FP32, each
    /// serving as the next one's bias, so the sum is rounded once.
    fn vector(&self, g: &mut Graph, times: View, guidance: f32, pooled: Option<View>) -> View {
        let guidance = self.guidance_in.as_ref().map(|embedder| (embedder, g.constant(timestep::embed([guidance]))));
        let constant_terms = Vec::from_iter(guidance.into_iter().chain(self.vector_in.as_ref().zip(pooled)));

        let embedders = constant_terms.iter().map(|(embedder, _)| *embedder).chain([&self.time_in]);
        let add = |[a, b]: [Vec<f32>; 2]| a.iter().zip(b).map(|(a, b)| a + b).collect();
        let biases = embedders.filter_map(|[_, last]| last.bias.as_ref().map(|bias| g.adapted(bias)));
        let mut bias =
            biases.reduce(|a, b| HostTensor::derive(a.cols, [a, b], add)).map(|sum| g.constant(sum.cast(DType::F32)));
        for ([first, last], x) in constant_terms {
            let (hidden, sum) = (first.apply(g, x, Activation::Silu), g.temporary(DType::F32, 1, last.rows()));
            let epilogue = Epilogue::Plain { bias, activation: Activation::Identity };
            bias = Some(g.linear_into(hidden, &last.weights, epilogue, sum));
        }
        let hidden = self.time_in[0].apply(g, times, Activation::Silu);
        g.linear(hidden, &self.time_in[1].weights, Epilogue::Plain { bias, activation: Activation::Silu })
    }
}
