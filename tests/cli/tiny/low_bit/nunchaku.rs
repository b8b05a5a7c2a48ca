//! Nunchaku's SVDQuant and AWQ layers, and its FLUX.1 files.

use fastrand::Rng;

use super::{
    Layer, Packed, bf16, deviation, e2m1, e4m3, e4m3_scales, factors, low_first, matrix, nibbles, placed, seeded,
    signed, typed,
};
use crate::tiny::adapter::floats;
use crate::tiny::tensor::{Checkpoint, Format, Tensor};

const GELU_SHIFT: f32 = 0.171875;
const RANK: usize = 32;

/// Each of Nunchaku's layers, and those of diffusers that it stacks.
const LAYERS: [(&str, &[&str]); 9] = [
    ("qkv_proj", &["attn.to_q", "attn.to_k", "attn.to_v"]),
    ("qkv_proj_context", &["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"]),
    ("out_proj", &["attn.to_out.0"]),
    ("out_proj_context", &["attn.to_add_out"]),
    ("mlp_fc1", &["ff.net.0.proj"]),
    ("mlp_fc1", &["proj_mlp"]),
    ("mlp_fc2", &["ff.net.2"]),
    ("mlp_context_fc1", &["ff_context.net.0.proj"]),
    ("mlp_context_fc2", &["ff_context.net.2"]),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codes {
    Int4,
    Fp4,
}

fn v(n: usize) -> usize {
    n / 16 * 16 + n % 8 / 2 * 4 + n % 16 / 8 * 2 + n % 2
}

fn f(i: usize, j: usize) -> usize {
    i % 8 * 32 + j % 8 / 2 * 8 + i % 16 / 8 * 4 + j % 16 / 8 * 2 + j % 2
}

fn vector(values: &[f32]) -> Tensor {
    bf16(&[values.len()], &placed(values, 1, values.len(), |n, _| v(n)))
}

/// Also returns the sum of each row without the low-rank branch.
pub fn svdquant(rng: &mut Rng, kind: Codes, is_lite: bool, shape: [usize; 2], deviation: f32) -> (Layer, Vec<f32>) {
    let ([rows, cols], codes) = (shape, nibbles(rng, shape));
    let position = |n: usize, k: usize| {
        let in_tile = n % 128 / 16 * 1024 + (n % 8 * 4 + k % 32 / 8) * 32 + n % 16 / 8 * 16 + k % 64 / 32 * 8 + k % 8;
        (n / 128 * (cols / 64) + k / 64) * 8192 + in_tile
    };
    let packed = low_first(&placed(&codes, cols, codes.len(), position));
    let mut tensors = vec![("qweight", typed(Format::I8, &[rows, cols / 2], packed))];
    let scaled = if kind == Codes::Int4 {
        let (groups, scales) = (cols / 64, factors(rng, rows * cols / 64, deviation / 6.5, 1.5));
        let stored = placed(&scales, groups, scales.len(), |n, g| (n / 128 * groups + g) * 128 + v(n % 128));
        tensors.push(("wscales", bf16(&[groups, rows], &stored)));
        matrix(shape, |n, k| signed(codes[n * cols + k]) * scales[n * groups + k / 64])
    } else {
        let (groups, scales) = (cols / 16, e4m3_scales(rng, [rows, cols / 16]));
        let stored = placed(&scales, groups, scales.len(), |n, g| {
            (n / 128 * (groups / 4) + g / 4) * 512 + n % 8 * 64 + n % 32 / 8 * 16 + n % 128 / 32 * 4 + g % 4
        });
        tensors.push(("wscales", typed(Format::F8_E4M3, &[groups, rows], stored)));
        // Lite has both outer scales. Nunchaku has one for each row only where it stacks Q, K and V.
        let (outer, is_stacked) = (factors(rng, 1, deviation / 630.0, 1.2), !is_lite && rows == 3 * cols);
        let by_row = if is_stacked { factors(rng, rows, outer[0], 1.5) } else { vec![outer[0]; rows] };
        tensors.push(if is_stacked { ("wcscales", vector(&by_row)) } else { ("wtscale", bf16(&[1], &outer)) });
        tensors.extend(is_lite.then(|| ("wcscales", vector(&vec![1.0; rows]))));
        let scales = e4m3(&scales);
        matrix(shape, |n, k| e2m1(codes[n * cols + k]) * scales[n * groups + k / 16] * by_row[n])
    };

    let (smooth, size) = (factors(rng, cols, 1.0, 2.0), (0.6 * deviation / (RANK as f32).sqrt()).sqrt());
    let [down, up] = [cols, rows].map(|length| {
        Vec::from_iter(factors(rng, length * RANK, size, 1.5).into_iter().map(|x| if rng.bool() { x } else { -x }))
    });
    let fragment = |long: usize, r: usize| (long / 16 * (RANK / 16) + r / 16) * 256;
    let names = if is_lite { ["smooth_factor", "proj_down", "proj_up"] } else { ["smooth", "lora_down", "lora_up"] };
    tensors.extend(names.into_iter().zip([
        vector(&smooth),
        bf16(&[cols, RANK], &placed(&down, RANK, down.len(), |k, r| fragment(k, r) + f(r, k))),
        bf16(&[rows, RANK], &placed(&up, RANK, up.len(), |n, r| fragment(n, r) + f(n, r))),
    ]));
    tensors.extend((!is_lite).then(|| ("smooth_orig", vector(&factors(rng, cols, 1.0, 2.0)))));

    let residual = matrix(shape, |n, k| scaled[n * cols + k] / smooth[k]);
    let branch =
        |n: usize, k: usize| up[n * RANK..][..RANK].iter().zip(&down[k * RANK..]).map(|(a, b)| a * b).sum::<f32>();
    let weights = matrix(shape, |n, k| residual[n * cols + k] + branch(n, k));
    (Layer { tensors, weights }, residual.chunks(cols).map(|row| row.iter().sum()).collect())
}

pub fn awq(rng: &mut Rng, shape @ [rows, cols]: [usize; 2], deviation: f32) -> Layer {
    let (codes, groups) = (nibbles(rng, shape), cols / 64);
    let [scales, zeros] = [1.0, -7.5].map(|factor| factors(rng, groups * rows, factor * deviation / 4.6, 1.1));
    let position =
        |n: usize, k: usize| (n / 4 * groups + k / 64) * 256 + n % 4 * 64 + k % 64 / 32 * 32 + k % 8 * 4 + k % 32 / 8;
    let packed = low_first(&placed(&codes, cols, codes.len(), position));
    let tensors = vec![
        ("qweight", typed(Format::I32, &[rows / 4, cols / 2], packed)),
        ("wscales", bf16(&[groups, rows], &scales)),
        ("wzeros", bf16(&[groups, rows], &zeros)),
    ];
    let weight = |n, k| f32::from(codes[n * cols + k]) * scales[k / 64 * rows + n] + zeros[k / 64 * rows + n];
    Layer { tensors, weights: matrix(shape, weight) }
}

impl Packed {
    /// Stores a FLUX.1 transformer, which has diffusers' names, as Nunchaku does.
    pub fn nunchaku(network: &Checkpoint, codes: Codes) -> Self {
        let mut packed = Self { stored: Checkpoint::new(), decoded: network.clone() };
        for (name, tensor) in network {
            if !name.contains("_blocks.") || name.contains(".attn.norm_") {
                packed.stored.insert(name.replace(".attn.", "."), tensor.clone());
            }
            let Some(layer) = name.strip_suffix(".weight").filter(|name| name.contains("_blocks.")) else { continue };
            let mut stacks = LAYERS.iter().filter_map(|(own, parts)| Some((layer.strip_suffix(parts[0])?, own, parts)));
            if let Some((block, own, parts)) = stacks.next() {
                let parts = Vec::from_iter(parts.iter().map(|part| format!("{block}{part}")));
                packed.stack(&format!("{block}{own}"), &parts, codes);
            } else if let Some(block) = layer.strip_suffix(".proj_out") {
                packed.split_output(block, codes);
            } else if layer.ends_with(".linear") {
                packed.modulation(layer);
            }
        }
        packed
    }

    /// Stores a layer with about this bias, and returns the weights and the bias that it stands for.
    fn svdquant(&mut self, layer: &str, codes: Codes, cols: usize, deviation: f32, bias: &[f32]) -> [Vec<f32>; 2] {
        let (Layer { tensors, weights }, sums) =
            svdquant(&mut seeded(layer), codes, false, [bias.len(), cols], deviation);
        let shift = if codes == Codes::Int4 && layer.ends_with("fc2") { GELU_SHIFT } else { 0.0 };
        let stored = Vec::from_iter(bias.iter().zip(&sums).map(|(bias, sum)| bias - shift * sum));
        let stored = floats(&bf16(&[bias.len()], &stored));
        self.put(layer, tensors.into_iter().chain([("bias", vector(&stored))]));
        [weights, stored.iter().zip(sums).map(|(bias, sum)| bias + shift * sum).collect()]
    }

    fn decode(&mut self, layer: &str, weights: &[f32], bias: &[f32]) {
        let shape = [bias.len(), weights.len() / bias.len()];
        self.decoded.insert(format!("{layer}.weight"), Tensor::f32(&shape, weights.into()));
        self.decoded.insert(format!("{layer}.bias"), Tensor::f32(&shape[..1], bias.into()));
    }

    /// Returns the shape and the deviation of a layer's weight, and its bias.
    fn original(&self, layer: &str) -> ([usize; 2], f32, Vec<f32>) {
        let [weight, bias] = ["weight", "bias"].map(|leaf| &self.decoded[&format!("{layer}.{leaf}")]);
        ([weight.shape[0], weight.shape[1]], deviation(weight), floats(bias))
    }

    fn stack(&mut self, layer: &str, parts: &[String], codes: Codes) {
        let ([rows, cols], deviation, _) = self.original(&parts[0]);
        let bias = Vec::from_iter(parts.iter().flat_map(|part| self.original(part).2));
        let [weights, bias] = self.svdquant(layer, codes, cols, deviation, &bias);
        for ((part, weights), bias) in parts.iter().zip(weights.chunks(rows * cols)).zip(bias.chunks(rows)) {
            self.decode(part, weights, bias);
        }
    }

    /// Cuts a single block's `proj_out` into attention's columns and the MLP's, each with a bias.
    fn split_output(&mut self, block: &str, codes: Codes) {
        let ([rows, cols], deviation, bias) = self.original(&format!("{block}.proj_out"));
        let [[left, first], [right, second]] = [("out_proj", rows), ("mlp_fc2", cols - rows)]
            .map(|(name, cols)| self.svdquant(&format!("{block}.{name}"), codes, cols, deviation, &bias));
        let weights = left.chunks(rows).zip(right.chunks(cols - rows)).flat_map(|(left, right)| [left, right].concat());
        let bias = Vec::from_iter(first.iter().zip(second).map(|(a, b)| a + b));
        self.decode(&format!("{block}.proj_out"), &Vec::from_iter(weights), &bias);
    }

    /// The outputs are interleaved row by row, and the bias of each scale holds the one of `1 + scale`.
    fn modulation(&mut self, layer: &str) {
        let ([rows, width], deviation, bias) = self.original(layer);
        let Layer { tensors, weights } = awq(&mut seeded(layer), [rows, width], deviation);
        let (vectors, one) = (rows / width, |vector| if [1, 4].contains(&vector) { 1.0 } else { 0.0 });
        let stored = bf16(&[rows], &matrix([width, vectors], |i, vector| bias[vector * width + i] + one(vector)));
        let rounded = floats(&stored);
        self.put(layer, tensors.into_iter().chain([("bias", stored)]));
        let weights = matrix([rows, width], |n, k| weights[(n % width * vectors + n / width) * width + k]);
        self.decode(
            layer,
            &weights,
            &matrix([vectors, width], |vector, i| rounded[i * vectors + vector] - one(vector)),
        );
    }
}
