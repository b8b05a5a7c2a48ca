//! Stores a network in the 4- and 8-bit schemes, and gives the float weights that such a file stands for.
//!
//! Codes and scales are drawn at random, which needs no quantiser. Each scale differs from its neighbours, so a mix-up
//! shows. Positions follow the formats' own index formulas, and share nothing with the readers.

mod bitsandbytes;
mod nunchaku;
mod scaled;

use fastrand::Rng;
use serde_json::{Map, Value, json};

pub use self::nunchaku::Codes;
use super::adapter::floats;
use super::containers::{safetensors, safetensors_with};
use super::tensor::{Checkpoint, Format, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheme {
    /// ComfyUI's NVFP4, with an `input_scale`.
    Nvfp4,
    /// The same with no `input_scale`, and with its scales typed as bytes.
    DynamicNvfp4,
    /// The same with a `pre_quant_scale`.
    SmoothedNvfp4,
    ModelOpt,
    Mxfp8,
    Fp8,
    /// INT8 with one scale.
    Int8,
    /// INT8 with a scale for each row, rotated in groups of this width unless that is one.
    ConvRot(usize),
    W4a4(usize),
    /// bitsandbytes' NF4, in blocks of this size.
    Nf4(usize),
    /// bitsandbytes' FP4, in blocks of this size, whose scales are themselves quantised.
    NestedFp4(usize),
    Nunchaku(Codes),
    Lite(Codes),
    Awq,
}

/// One quantised matrix.
pub struct Layer {
    /// Its tensors, by the last part of their names.
    pub tensors: Vec<(&'static str, Tensor)>,
    pub weights: Vec<f32>,
}

impl Scheme {
    /// Draws a matrix whose values have about this deviation.
    pub fn draw(self, label: &str, shape: [usize; 2], deviation: f32) -> Layer {
        let rng = &mut seeded(label);
        match self {
            Self::Nvfp4 | Self::DynamicNvfp4 | Self::SmoothedNvfp4 | Self::ModelOpt => {
                scaled::nvfp4(rng, self, shape, deviation)
            }
            Self::Mxfp8 => scaled::mxfp8(rng, shape, deviation),
            Self::Fp8 => scaled::fp8(rng, shape, deviation),
            Self::Int8 | Self::ConvRot(_) | Self::W4a4(_) => scaled::integers(rng, self, shape, deviation),
            Self::Nf4(block) => bitsandbytes::draw(rng, block, false, shape, deviation),
            Self::NestedFp4(block) => bitsandbytes::draw(rng, block, true, shape, deviation),
            Self::Nunchaku(codes) => nunchaku::svdquant(rng, codes, false, shape, deviation).0,
            Self::Lite(codes) => nunchaku::svdquant(rng, codes, true, shape, deviation).0,
            Self::Awq => nunchaku::awq(rng, shape, deviation),
        }
    }
}

#[derive(Clone, Default)]
pub struct Packed {
    pub stored: Checkpoint,
    /// The network that it stands for, under the names that it had before.
    pub decoded: Checkpoint,
}

impl Packed {
    /// Redraws each matrix for whose layer `choose` names a scheme. Biases stay as they are.
    pub fn new(network: &Checkpoint, choose: impl Fn(&str) -> Option<Scheme>) -> Self {
        let mut packed = Self { stored: network.clone(), decoded: network.clone() };
        for (name, tensor) in network {
            let (Some(layer), &[rows, cols]) = (name.strip_suffix(".weight"), &tensor.shape[..]) else { continue };
            let Some(scheme) = choose(layer) else { continue };
            let Layer { tensors, weights } = scheme.draw(layer, [rows, cols], deviation(tensor));
            packed.stored.remove(name);
            packed.put(layer, tensors);
            packed.decoded.insert(name.clone(), Tensor::f32(&tensor.shape, weights));
        }
        packed
    }

    /// Redraws the matrices of a transformer's blocks, other than their modulation.
    pub fn blocks(network: &Checkpoint, scheme: Scheme) -> Self {
        Self::new(network, |layer| is_in_block(layer).then_some(scheme))
    }

    fn put(&mut self, layer: &str, tensors: impl IntoIterator<Item = (&'static str, Tensor)>) {
        self.stored.extend(tensors.into_iter().map(|(leaf, tensor)| (format!("{layer}.{leaf}"), tensor)));
    }

    pub fn file(&self) -> Vec<u8> {
        safetensors(&self.stored)
    }

    /// Returns the file with its descriptions in the metadata, as Black Forest Labs have them.
    pub fn file_with_listing(&self) -> Vec<u8> {
        let (mut stored, mut layers) = (self.stored.clone(), Map::new());
        stored.retain(|name, tensor| {
            let Some(layer) = name.strip_suffix(".comfy_quant") else { return true };
            layers.insert(layer.into(), serde_json::from_slice(&tensor.bytes).unwrap());
            false
        });
        let listing = json!({"format_version": "1.0", "layers": layers});
        safetensors_with(&stored, json!({"_quantization_metadata": listing.to_string()}))
    }
}

pub fn is_in_block(layer: &str) -> bool {
    layer.contains("_blocks.") && !layer.ends_with(".lin") && !layer.ends_with(".linear")
}

pub fn json_tensor(value: Value) -> Tensor {
    Tensor::u8(value.to_string())
}

fn seeded(label: &str) -> Rng {
    Rng::with_seed(label.bytes().fold(0, |hash: u64, byte| hash.wrapping_mul(131).wrapping_add(byte.into())))
}

fn deviation(tensor: &Tensor) -> f32 {
    let values = floats(tensor);
    (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt()
}

/// Returns the value of `f(row, col)` for each element of a matrix, in row order.
fn matrix<T>([rows, cols]: [usize; 2], mut f: impl FnMut(usize, usize) -> T) -> Vec<T> {
    (0..rows * cols).map(|at| f(at / cols, at % cols)).collect()
}

/// Puts each element of a matrix at `position(row, col)` among so many zeros.
fn placed<T: Copy + Default>(
    values: &[T],
    cols: usize,
    count: usize,
    position: impl Fn(usize, usize) -> usize,
) -> Vec<T> {
    let mut out = vec![T::default(); count];
    values.iter().enumerate().for_each(|(at, &value)| out[position(at / cols, at % cols)] = value);
    out
}

/// Draws factors within `spread` of `middle`, either way, that are exact in BF16.
fn factors(rng: &mut Rng, count: usize, middle: f32, spread: f32) -> Vec<f32> {
    (0..count).map(|_| half::bf16::from_f32(middle * spread.powf(2.0 * rng.f32() - 1.0)).to_f32()).collect()
}

fn bf16(shape: &[usize], values: &[f32]) -> Tensor {
    typed(Format::BF16, shape, values.iter().flat_map(|&x| half::bf16::from_f32(x).to_le_bytes()).collect())
}

fn typed(format: Format, shape: &[usize], bytes: Vec<u8>) -> Tensor {
    Tensor { format, shape: shape.into(), bytes }
}

fn nibbles(rng: &mut Rng, shape: [usize; 2]) -> Vec<u8> {
    matrix(shape, |_, _| rng.u8(..16))
}

fn high_first(codes: &[u8]) -> Vec<u8> {
    codes.chunks(2).map(|pair| pair[0] << 4 | pair[1]).collect()
}

fn low_first(codes: &[u8]) -> Vec<u8> {
    codes.chunks(2).map(|pair| pair[1] << 4 | pair[0]).collect()
}

fn e2m1(code: u8) -> f32 {
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)] * if code < 8 { 1.0 } else { -1.0 }
}

fn signed(code: u8) -> f32 {
    f32::from(code) - if code < 8 { 0.0 } else { 16.0 }
}

fn e4m3(bytes: &[u8]) -> Vec<f32> {
    floats(&typed(Format::F8_E4M3, &[bytes.len()], bytes.into()))
}

/// Draws E4M3 scales of about 128. As in a trained matrix, rows and columns differ in size.
fn e4m3_scales(rng: &mut Rng, shape: [usize; 2]) -> Vec<u8> {
    let [by_row, by_col] = shape.map(|count| Vec::from_iter((0..count).map(|_| rng.u8(..8))));
    matrix(shape, |row, col| 0x67 + by_row[row] + by_col[col] + rng.u8(..4))
}
