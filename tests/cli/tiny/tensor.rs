//! Seeded tensors. Only integer and basic float arithmetic is used, so every platform makes the same bytes.

use std::collections::BTreeMap;
use std::ops::Range;

use half::{bf16, f16};

use super::fp8;

const SEED: u64 = 2025;

/// The tensors of one network, by name.
pub type Checkpoint = BTreeMap<String, Tensor>;

/// Element types, spelt as safetensors and GGUF spell them.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    F64,
    F32,
    F16,
    BF16,
    F8_E4M3,
    F8_E5M2,
    I64,
    I32,
    I8,
    U8,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
}

impl Format {
    pub const BLOCKS: [Self; 11] = {
        use Format::*;
        [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS]
    };
}

#[derive(Clone)]
pub struct Tensor {
    pub format: Format,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    /// A BF16 tensor that is exact in F16 too, so that a file of any float type holds the same network.
    pub fn new(shape: &[usize], values: impl IntoIterator<Item = f32>) -> Self {
        let exact = |value: f32| if value.abs() < f16::MIN_POSITIVE.to_f32() { 0.0 } else { value };
        let values = values.into_iter().take(shape.iter().product());
        let bytes = values.flat_map(|value| bf16::from_f32(exact(value)).to_le_bytes()).collect();
        Self { format: Format::BF16, shape: shape.to_vec(), bytes }
    }

    pub fn filled(shape: &[usize], value: f32) -> Self {
        Self::new(shape, std::iter::repeat(value))
    }

    pub fn f32(shape: &[usize], values: Vec<f32>) -> Self {
        Self {
            format: Format::F32,
            shape: shape.to_vec(),
            bytes: values.into_iter().flat_map(f32::to_le_bytes).collect(),
        }
    }

    pub fn u8(bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        Self { format: Format::U8, shape: vec![bytes.len()], bytes }
    }

    pub fn values(&self) -> impl Iterator<Item = f32> {
        assert_eq!(self.format, Format::BF16);
        self.bytes.as_chunks().0.iter().map(|&pair| bf16::from_le_bytes(pair).to_f32())
    }

    pub fn cast(&self, format: Format) -> Self {
        let bytes = match format {
            Format::F32 => self.values().flat_map(f32::to_le_bytes).collect(),
            Format::F16 => self.values().flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            Format::F8_E4M3 | Format::F8_E5M2 => self.values().map(|value| fp8::encode(value, format)).collect(),
            _ => panic!("{format:?} is not a float type to cast to"),
        };
        Self { format, shape: self.shape.clone(), bytes }
    }

    pub fn rows(&self, rows: Range<usize>) -> Self {
        let (shape, size) = ([&[rows.len()], &self.shape[1..]].concat(), self.bytes.len() / self.shape[0]);
        Self { format: self.format, shape, bytes: self.bytes[rows.start * size..rows.end * size].to_vec() }
    }

    /// Blocks of random bits, scaled to decode to about this tensor's magnitude.
    ///
    /// The values are new ones: that needs no quantiser, and uses bit patterns that a quantiser would not.
    pub fn redrawn_as(&self, format: Format, label: &str) -> Self {
        // The deviation is that of the decoded values when the block's scale is 1. The minimum's own scale is half
        // the range of the quants, which centres the values on zero.
        let (values, size, deviation, scales): (_, _, f32, &[(usize, f32)]) = match format {
            Format::Q4_0 => (32, 18, 4.6, &[(0, 1.0)]),
            Format::Q4_1 => (32, 20, 4.6, &[(0, 1.0), (2, -7.5)]),
            Format::Q5_0 => (32, 22, 9.2, &[(0, 1.0)]),
            Format::Q5_1 => (32, 24, 9.2, &[(0, 1.0), (2, -15.5)]),
            Format::Q8_0 => (32, 34, 74.0, &[(0, 1.0)]),
            Format::Q2_K => (256, 84, 13.9, &[(80, 1.0), (82, 1.5)]),
            Format::Q3_K => (256, 110, 43.3, &[(108, 1.0)]),
            Format::Q4_K => (256, 144, 258.0, &[(0, 1.0), (2, 7.5)]),
            Format::Q5_K => (256, 176, 527.0, &[(0, 1.0), (2, 15.5)]),
            Format::Q6_K => (256, 210, 1366.0, &[(208, 1.0)]),
            Format::IQ4_NL => (32, 18, 68.0, &[(0, 1.0)]),
            Format::IQ4_XS => (256, 136, 1249.0, &[(0, 1.0)]),
            _ => panic!("{format:?} is not a block format"),
        };
        assert!(self.shape.last().unwrap().is_multiple_of(values), "{label} has rows too short for {format:?}");
        let count: usize = self.shape.iter().product();
        let magnitude = (self.values().map(|value| value * value).sum::<f32>() / count as f32).sqrt();

        let mut random = Random::labelled(label);
        let mut bytes: Vec<u8> = (0..count / values * size).map(|_| random.bits() as u8).collect();
        for block in bytes.chunks_mut(size) {
            let scale = magnitude / deviation * (1.0 + 0.2 * random.normal());
            for &(offset, factor) in scales {
                block[offset..][..2].copy_from_slice(&f16::from_f32(scale * factor).to_le_bytes());
            }
        }
        Self { format, shape: self.shape.clone(), bytes }
    }
}

/// Fills a checkpoint. A tensor's values depend only on its name and its shape.
#[derive(Default)]
pub struct Drawer(pub Checkpoint);

impl Drawer {
    pub fn normal(&mut self, name: String, shape: &[usize], mean: f32, deviation: f32) {
        let mut random = Random::labelled(&format!("{name}{shape:?}"));
        self.0.insert(name, Tensor::new(shape, std::iter::repeat_with(|| mean + deviation * random.normal())));
    }

    /// The weight of a layer that multiplies the magnitude of its input by `gain`.
    pub fn weight(&mut self, layer: &str, shape: &[usize], gain: f32) {
        let inputs: usize = shape[1..].iter().product();
        self.normal(format!("{layer}.weight"), shape, 0.0, gain / (inputs as f32).sqrt());
    }

    /// A norm's gains, uneven enough that using another norm's shows.
    pub fn gains(&mut self, name: String, width: usize, mean: f32) {
        self.normal(name, &[width], mean, mean / 4.0);
    }

    /// A linear layer or a convolution, with a bias.
    pub fn dense(&mut self, layer: &str, shape: &[usize], gain: f32) {
        self.weight(layer, shape, gain);
        self.bias(layer, shape[0]);
    }

    /// A norm with gains and a bias.
    pub fn norm(&mut self, layer: &str, width: usize) {
        self.gains(format!("{layer}.weight"), width, 1.0);
        self.bias(layer, width);
    }

    fn bias(&mut self, layer: &str, width: usize) {
        self.normal(format!("{layer}.bias"), &[width], 0.0, 0.125);
    }
}

pub fn renamed(checkpoint: &Checkpoint, rename: impl Fn(&str) -> String) -> Checkpoint {
    checkpoint.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect()
}

/// Applies each `(from, to)` in turn.
pub fn replaced(name: &str, replacements: &[(impl AsRef<str>, impl AsRef<str>)]) -> String {
    replacements.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from.as_ref(), to.as_ref()))
}

/// The same network with its floats in another type.
pub fn cast(checkpoint: &Checkpoint, format: Format) -> Checkpoint {
    let convert = |tensor: &Tensor| if tensor.format == Format::BF16 { tensor.cast(format) } else { tensor.clone() };
    checkpoint.iter().map(|(name, tensor)| (name.clone(), convert(tensor))).collect()
}

/// SplitMix64. The goldens depend on its stream, so it is not a crate's, which an upgrade could change.
struct Random(u64);

impl Random {
    fn labelled(label: &str) -> Self {
        label.bytes().fold(Self(SEED), |mut random, byte| Self(random.bits() ^ u64::from(byte)))
    }

    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// The sum of three uniform values in [-1, 1): bell-shaped, with a deviation of 1.
    fn normal(&mut self) -> f32 {
        let bits = self.bits();
        [0, 16, 32].map(|shift| f32::from((bits >> shift) as i16) / 32768.0).iter().sum()
    }
}
