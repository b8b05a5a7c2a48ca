//! Seeded adapters of each kind, and what they mean: a plain merge into a network's weights, in float32.

use half::{bf16, f16};

use super::containers::safetensors_with;
use super::dialect::{Alpha, Dialect};
use super::tensor::{Checkpoint, Drawer, Format, Tensor};

/// Layers take these in turn.
const RANKS: [usize; 5] = [3, 8, 5, 11, 2];
/// Far from every rank, so that a mistaken factor shows.
const ALPHA: u8 = 24;
/// The size of a change, over that of the tensor that it changes.
const SIZE: f32 = 0.4;
/// The shape of LoKr's first factor. Its blocks straddle Q, K and V.
const OUTER: [usize; 2] = [4, 8];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Lora,
    /// Whether each factor is a product of two.
    Lokr([bool; 2]),
    Loha,
    Dora(Norms),
    Difference,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Norms {
    Rows,
    Columns,
    /// By row, as a vector, under PEFT's name.
    Peft,
}

impl Norms {
    /// The norm that an element of a matrix counts towards.
    fn owner(self, index: usize, cols: usize) -> usize {
        if self == Self::Columns { index % cols } else { index / cols }
    }

    fn of(self, matrix: &[f32], cols: usize) -> Vec<f32> {
        let mut squares = vec![0.0; self.owner(matrix.len() - 1, cols) + 1];
        matrix.iter().enumerate().for_each(|(index, x)| squares[self.owner(index, cols)] += x * x);
        squares.into_iter().map(f32::sqrt).collect()
    }
}

/// To some elements of one of a network's tensors.
struct Change {
    tensor: String,
    first: usize,
    delta: Vec<f32>,
    magnitudes: Option<(Norms, Vec<f32>)>,
}

#[derive(Default)]
pub struct Adapter {
    pub tensors: Checkpoint,
    /// The text of diffusers' `lora_adapter_metadata`.
    pub settings: Option<String>,
    changes: Vec<Change>,
}

impl Adapter {
    /// For every linear layer.
    pub fn new(network: &Checkpoint, kind: Kind, dialect: Dialect) -> Self {
        Self::default().and(network, kind, dialect, |_| true)
    }

    /// Also changes the linear layers that `covers` picks.
    pub fn and(mut self, network: &Checkpoint, kind: Kind, dialect: Dialect, covers: impl Fn(&str) -> bool) -> Self {
        let is_table = |layer: &str| {
            ["_embedding", "embed_tokens", "shared", "attention_bias"].iter().any(|end| layer.ends_with(end))
        };
        for (name, tensor) in network {
            let (Some(layer), &[rows, cols]) = (name.strip_suffix(".weight"), &tensor.shape[..]) else { continue };
            if is_table(layer) || !covers(layer) {
                continue;
            }
            let weight = floats(tensor);
            for (part, rows) in (dialect.parts)(layer, [rows, cols]) {
                let (stem, first) = (format!("{}{part}", dialect.prefix), rows.start * cols);
                let weight = &weight[first..rows.end * cols];
                let delta = self.delta(&stem, kind, dialect, [rows.len(), cols], SIZE * root_mean_square(weight));
                let magnitudes = match kind {
                    Kind::Dora(norms) => Some((norms, self.magnitudes(&stem, norms, norms.of(weight, cols)))),
                    _ => None,
                };
                self.changes.push(Change { tensor: name.clone(), first, delta, magnitudes });
            }
        }
        self
    }

    /// Also changes the biases and the norms' gains that `covers` picks. A bias's key gets `bias_ending`.
    pub fn and_vectors(
        mut self,
        network: &Checkpoint,
        dialect: Dialect,
        bias_ending: &str,
        covers: impl Fn(&str) -> bool,
    ) -> Self {
        for (name, tensor) in network.iter().filter(|(name, tensor)| tensor.shape.len() == 1 && covers(name)) {
            let (layer, role) = name.rsplit_once('.').unwrap();
            let ending = if role == "bias" { bias_ending } else { ".diff" };
            let (part, _) = &(dialect.parts)(layer, [tensor.shape[0], 1])[0];
            let delta = self.draw(format!("{}{part}{ending}", dialect.prefix), &tensor.shape, 0.25);
            self.changes.push(Change { tensor: name.clone(), first: 0, delta, magnitudes: None });
        }
        self
    }

    fn draw(&mut self, key: String, shape: &[usize], deviation: f32) -> Vec<f32> {
        let mut drawer = Drawer::default();
        drawer.normal(key.clone(), shape, 0.0, deviation);
        self.tensors.extend(drawer.0);
        floats(&self.tensors[&key])
    }

    /// Draws two factors, and returns their product.
    fn product(&mut self, keys: [String; 2], [rows, cols]: [usize; 2], rank: usize, deviation: f32) -> Vec<f32> {
        let ([left, right], each) = (keys, (deviation / (rank as f32).sqrt()).sqrt());
        let (left, right) = (self.draw(left, &[rows, rank], each), self.draw(right, &[rank, cols], each));
        let element = |at: usize| (0..rank).map(|r| left[at / cols * rank + r] * right[r * cols + at % cols]).sum();
        (0..rows * cols).map(element).collect()
    }

    fn delta(&mut self, stem: &str, kind: Kind, dialect: Dialect, shape: [usize; 2], deviation: f32) -> Vec<f32> {
        if kind == Kind::Difference {
            return self.draw(format!("{stem}.diff"), &shape, deviation);
        }
        let rank = RANKS[self.changes.len() % RANKS.len()];
        let factor = self.alpha(stem, dialect.alpha, rank as f32);
        // LyCORIS stores an alpha for whole factors too, and never reads it.
        let factor = if kind == Kind::Lokr([false; 2]) { 1.0 } else { factor };
        let (deviation, [rows, cols]) = (deviation / factor, shape);
        let halves = |name: &str| ["a", "b"].map(|half| format!("{stem}.{name}_{half}"));
        let unscaled = match kind {
            Kind::Lokr(factored) => {
                let [tall, wide] = [rows / OUTER[0], cols / OUTER[1]];
                let factors = [("lokr_w1", OUTER, factored[0]), ("lokr_w2", [tall, wide], factored[1])];
                let [outer, inner] = factors.map(|(name, shape, is_factored)| match is_factored {
                    true => self.product(halves(name), shape, rank, deviation.sqrt()),
                    false => self.draw(format!("{stem}.{name}"), &shape, deviation.sqrt()),
                });
                let element =
                    |row, col| outer[row / tall * OUTER[1] + col / wide] * inner[row % tall * wide + col % wide];
                (0..rows * cols).map(|at| -> f32 { element(at / cols, at % cols) }).collect()
            }
            Kind::Loha => {
                let [a, b] =
                    ["hada_w1", "hada_w2"].map(|name| self.product(halves(name), shape, rank, deviation.sqrt()));
                a.iter().zip(b).map(|(a, b)| a * b).collect()
            }
            _ => self.product([1, 0].map(|which| format!("{stem}{}", dialect.pair[which])), shape, rank, deviation),
        };
        unscaled.into_iter().map(|x| factor * x).collect()
    }

    /// Returns the layer's factor.
    fn alpha(&mut self, stem: &str, alpha: Alpha, rank: f32) -> f32 {
        let (format, bytes) = match alpha {
            Alpha::Implied(factor) => return factor(stem, rank),
            Alpha::Tensor(Format::I64) => (Format::I64, i64::from(ALPHA).to_le_bytes().into()),
            Alpha::Tensor(Format::F64) => (Format::F64, f64::from(ALPHA).to_le_bytes().into()),
            Alpha::Tensor(format) => (format, Tensor::filled(&[], ALPHA.into()).cast(format).bytes),
        };
        self.tensors.insert(format!("{stem}.alpha"), Tensor { format, shape: vec![], bytes });
        f32::from(ALPHA) / rank
    }

    /// Training starts them at the weight's own norms.
    fn magnitudes(&mut self, stem: &str, norms: Norms, initial: Vec<f32>) -> Vec<f32> {
        let (key, shape) = match norms {
            Norms::Rows => (format!("{stem}.dora_scale"), vec![initial.len(), 1]),
            Norms::Columns => (format!("{stem}.dora_scale"), vec![1, initial.len()]),
            Norms::Peft => (format!("{stem}.lora_magnitude_vector"), vec![initial.len()]),
        };
        let drifts = self.draw(key.clone(), &shape, 0.25);
        let trained = Vec::from_iter(initial.iter().zip(drifts).map(|(norm, drift)| norm * (1.0 + drift)));
        self.tensors.insert(key, Tensor::f32(&shape, trained.clone()));
        trained
    }

    pub fn file(&self) -> Vec<u8> {
        let settings = self.settings.iter().map(|text| ("lora_adapter_metadata", text.as_str()));
        safetensors_with(&self.tensors, settings.chain([("format", "pt")]).collect())
    }

    /// Makes those of its changes that are to this network.
    pub fn merge_into(&self, network: &mut Checkpoint, strength: f32) {
        self.merge_after(None, network, strength);
    }

    /// With `base`, a DoRA takes its norms from that, whatever has been merged into the network since.
    pub fn merge_after(&self, base: Option<&Checkpoint>, network: &mut Checkpoint, strength: f32) {
        for Change { tensor, first, delta, magnitudes } in &self.changes {
            let base = base.and_then(|base| base.get(tensor)).map(floats);
            let Some(tensor) = network.get_mut(tensor) else { continue };
            let (mut values, cols) = (floats(tensor), *tensor.shape.last().unwrap());
            let covered = *first..first + delta.len();
            let changed =
                |values: &[f32]| Vec::from_iter(values[covered.clone()].iter().zip(delta).map(|(w, d)| w + d));
            let mut adapted = changed(&values);
            if let Some((norms, magnitudes)) = magnitudes {
                let lengths = norms.of(&changed(base.as_ref().unwrap_or(&values)), cols);
                for (index, x) in adapted.iter_mut().enumerate() {
                    *x *= magnitudes[norms.owner(index, cols)] / lengths[norms.owner(index, cols)];
                }
            }
            values[covered].iter_mut().zip(adapted).for_each(|(w, adapted)| *w += strength * (adapted - *w));
            *tensor = Tensor::f32(&tensor.shape, values);
        }
    }
}

fn root_mean_square(values: &[f32]) -> f32 {
    (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt()
}

/// The values of a tensor in one of the formats that adapters are tested on.
pub fn floats(Tensor { format, bytes, .. }: &Tensor) -> Vec<f32> {
    let scale = |block: &[u8]| f16::from_le_bytes([block[0], block[1]]).to_f32();
    let e4m3 = |&code: &u8| {
        let (exponent, mantissa) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
        let magnitude = if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f32.powi(exponent - 7) };
        if code < 128 { magnitude } else { -magnitude }
    };
    match format {
        Format::F32 => bytes.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect(),
        Format::BF16 => bytes.as_chunks().0.iter().map(|&x| bf16::from_le_bytes(x).to_f32()).collect(),
        Format::F8_E4M3 => bytes.iter().map(e4m3).collect(),
        Format::Q8_0 => {
            bytes.chunks(34).flat_map(|block| block[2..].iter().map(|&q| scale(block) * f32::from(q as i8))).collect()
        }
        Format::Q4_0 => {
            let value =
                |block: &[u8], at: usize| scale(block) * (f32::from(block[2 + at % 16] >> (at / 16 * 4) & 15) - 8.0);
            bytes.chunks(18).flat_map(|block| (0..32).map(move |at| value(block, at))).collect()
        }
        _ => panic!("{format:?} is not decoded here"),
    }
}
