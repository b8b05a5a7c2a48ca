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
    next_time_in: Option<Embedder>,
    guidance_in: Option<Embedder>,
    vector_in: Option<Embedder>,
    /// The modulation layers, whose outputs lie side by side in the table.
    layers: Vec<(LinearLayer, Time, Slot)>,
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
    /// Whether it serves only references. Its columns are then counted from the right, so a table can leave them out.
    is_for_references: bool,
}

impl Slot {
    pub fn of(self, table: View) -> View {
        table.slice_cols(if self.is_for_references {
            table.cols - self.end..table.cols - self.start
        } else {
            self.start..self.end
        })
    }
}

#[derive(Clone, Copy)]
pub struct Modulation {
    pub shift: View,
    pub scale: View,
    pub gate: View,
}

impl Modulator {
    pub fn new(
        time_in: Embedder,
        next_time_in: Option<Embedder>,
        guidance_in: Option<Embedder>,
        vector_in: Option<Embedder>,
    ) -> Self {
        Self { time_in, next_time_in, guidance_in, vector_in, layers: vec![] }
    }

    pub fn add(&mut self, layer: LinearLayer, time: Time, is_for_references: bool) -> Slot {
        let start = self.cols(is_for_references);
        let slot = Slot { layer: self.layers.len(), start, end: start + layer.rows(), is_for_references };
        self.layers.push((layer, time, slot));
        slot
    }

    pub fn layer(&self, slot: Slot) -> &LinearLayer {
        &self.layers[slot.layer].0
    }

    /// Returns the embedders of the time, the next time, guidance and the pooled text.
    pub fn embedders(&self) -> [Option<&Embedder>; 4] {
        [Some(&self.time_in), self.next_time_in.as_ref(), self.guidance_in.as_ref(), self.vector_in.as_ref()]
    }

    pub fn pooled_width(&self) -> Option<usize> {
        self.vector_in.as_ref().map(|embedder| embedder[0].cols())
    }

    fn cols(&self, is_for_references: bool) -> usize {
        let slots = self.layers.iter().filter(|(.., slot)| slot.is_for_references == is_for_references);
        slots.map(|(layer, ..)| layer.rows()).sum()
    }

    /// Returns the FP32 table, with a row for each step. `times` embeds their noise levels, and the one after the last if
    /// the model reads that.
    pub fn table(&self, g: &mut Graph, times: View, guidance: f32, pooled: Option<View>, has_references: bool) -> View {
        let steps = times.rows - usize::from(self.next_time_in.is_some());
        let layers = self.layers.iter().filter(|(.., slot)| has_references || !slot.is_for_references);
        let next = self.next_time_in.as_ref().map(|[first, last]| {
            let hidden = first.apply(g, times.slice_rows(1..times.rows), Activation::Silu);
            let out = g.temporary(DType::F32, steps, last.rows());
            last.apply_into(g, hidden, Activation::Identity, out)
        });
        let vector = self.vector(g, times.slice_rows(0..steps), next, guidance, pooled);
        let at_zero = layers.clone().any(|(_, time, _)| *time == Time::Zero).then(|| {
            let zeros = g.constant(timestep::embed(vec![0.0; steps]));
            self.vector(g, zeros, next, guidance, pooled)
        });
        let table = g.state(DType::F32, steps, layers.clone().map(|(layer, ..)| layer.rows()).sum());
        for (layer, time, slot) in layers {
            let vector = at_zero.filter(|_| *time == Time::Zero).unwrap_or(vector);
            layer.apply_into(g, vector, Activation::Identity, slot.of(table));
        }
        table
    }

    /// Returns the SiLU of the sum of the embedders. Those that are the same for every step add up in FP32, each
    /// serving as the next one's bias, so the sum is rounded once. `next` embeds each step's next time, in a model that
    /// has no other term. It serves as a bias too, and so takes a launch for each step.
    fn vector(&self, g: &mut Graph, times: View, next: Option<View>, guidance: f32, pooled: Option<View>) -> View {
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
        let (weights, epilogue) =
            (&self.time_in[1].weights, |bias| Epilogue::Plain { bias, activation: Activation::Silu });
        let Some(next) = next else { return g.linear(hidden, weights, epilogue(bias)) };
        let out = g.activation(next.rows, next.cols);
        (0..out.rows).for_each(|step| {
            _ = g.linear_into(hidden.row(step), weights, epilogue(Some(next.row(step))), out.row(step))
        });
        out
    }
}
