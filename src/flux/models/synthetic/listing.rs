//! A list of tensors, and the checkpoint that is made of it.

use std::collections::HashMap;

use crate::flux::models::Part;
use crate::flux::nn::{Config, Pretrained};
use crate::io::Checkpoint;
use crate::tensor::Bytes;
use crate::tensor::DType::{self, BF16, F32};

/// The weights' standard deviation, which is about right for these widths. The norms between layers absorb the rest.
pub const DEVIATION: f32 = 0.015;
/// A pool is this many random values, repeated.
pub const POOL_PERIOD: usize = 1 << 20;

/// The random values that tensors of one sort are windows on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pool {
    /// Weights in a type. Vectors are F32, and will be ones.
    Weights(DType),
    /// The E4M3 scales of NVFP4's blocks.
    BlockScales,
}

impl Pool {
    pub fn dtype(self) -> DType {
        if let Self::Weights(dtype) = self { dtype } else { DType::F8_E4M3 }
    }
}

pub enum Values {
    /// So many values of a pool.
    Window(Pool, usize),
    Given(Vec<u8>),
}

struct Tensor {
    name: String,
    shape: Vec<usize>,
    dtype: DType,
    values: Values,
}

#[derive(Default)]
pub struct Listing(Vec<Tensor>);

impl Listing {
    pub fn add(&mut self, name: String, dtype: DType, shape: &[usize], values: Values) {
        self.0.push(Tensor { name, shape: shape.into(), dtype, values });
    }

    pub fn random(&mut self, name: String, dtype: DType, shape: &[usize]) {
        self.add(name, dtype, shape, Values::Window(Pool::Weights(dtype), shape.iter().product()));
    }

    pub fn weight(&mut self, layer: &str, dtype: DType, shape: &[usize]) {
        self.random(format!("{layer}.weight"), dtype, shape);
    }

    pub fn bias(&mut self, layer: &str, rows: usize) {
        self.random(format!("{layer}.bias"), BF16, &[rows]);
    }

    pub fn layer(&mut self, layer: &str, shape: &[usize]) {
        self.weight(layer, if shape.len() == 1 { F32 } else { BF16 }, shape);
        self.bias(layer, shape[0]);
    }

    /// Stores the matrices in F16, as FLUX.1's encoders are published. A GPU converts such weights before each use.
    pub fn in_f16(self) -> Self {
        let mut list = Self::default();
        for Tensor { name, shape, dtype, .. } in self.0 {
            list.random(name, if dtype == BF16 { DType::F16 } else { dtype }, &shape);
        }
        list
    }

    /// Makes the checkpoint. `fill` returns the bytes of so many values of a pool.
    pub fn generate(self, part: Part, mut fill: impl FnMut(Pool, usize) -> Vec<u8>) -> Pretrained {
        let (mut rng, mut pools) = (fastrand::Rng::with_seed(0), HashMap::new());
        let mut window = |pool: Pool, count| {
            let bytes = pools.entry(pool).or_insert_with(|| {
                let taken = |tensor: &Tensor| match tensor.values {
                    Values::Window(own, count) if own == pool => count,
                    _ => 0,
                };
                let largest = self.0.iter().map(taken).max().unwrap_or(0);
                Bytes::new(fill(pool, largest.next_multiple_of(POOL_PERIOD) + POOL_PERIOD))
            });
            let [size, step] = [count, 256].map(|values| pool.dtype().bytes(values));
            let start = step * rng.usize(..(bytes.len() - size) / step);
            bytes.slice(start..start + size)
        };
        let tensors = self.0.iter().map(|tensor| {
            let bytes = match &tensor.values {
                &Values::Window(pool, count) => window(pool, count),
                Values::Given(bytes) => Bytes::new(bytes.clone()),
            };
            (tensor.name.clone(), tensor.shape.clone(), tensor.dtype, bytes)
        });
        let file = Checkpoint::in_memory(format!("synthetic {}", part.name()).as_ref(), tensors);
        Pretrained { file, config: Config::default() }
    }
}
