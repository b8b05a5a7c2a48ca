//! What each operation means, written as plainly as possible, in FP64 and with no rounding between steps.

use fluxcore::tensor::op::*;
use fluxcore::tensor::{DType, View};
use fluxcore::verify::Fixture;

use crate::{int8_attention, low_bit};

type Row = Vec<f64>;

/// Returns the output of the fixture's operation, row by row.
pub fn evaluate(fixture: &Fixture) -> Vec<f32> {
    fixture.op().parts().iter().flat_map(|op| evaluate_alone(&Inputs(fixture), op)).collect()
}

fn evaluate_alone(inputs: &Inputs, op: &Op) -> Vec<f32> {
    let rows = match op {
        Op::Pair(_) | Op::Repack(_) => unreachable!("no case is one"),
        Op::Quantise(op) => low_bit::quantise(inputs.0, op),
        Op::Linear(op @ Linear { out_scales: Some(scales), .. }) => {
            low_bit::encode(&inputs.linear(op), op.out.dtype, *scales)
        }
        Op::RowNorm(op @ RowNorm { scheme: Some(Scheme::Blocks(scales)), .. }) => {
            low_bit::encode(&inputs.row_norm(op), op.out.dtype, *scales)
        }
        Op::QuantiseHeads(_) | Op::Int8Attention(_) => return int8_attention::evaluate(inputs.0, op),
        Op::Attention(Attention { is_int8: true, .. }) => return int8_attention::evaluate(inputs.0, op),
        Op::Linear(op) => inputs.linear(op),
        Op::Conv(op) => inputs.conv(op),
        Op::Attention(op) => inputs.attention(op),
        Op::Softmax(op) => {
            let (scores, bias) = (inputs.matrix(op.scores), op.bias.map(|(bias, n)| (inputs.vector(bias), n)));
            let logit = |i: usize, j: usize| match op.diagonal {
                Some(n) if j > i + n => f64::NEG_INFINITY,
                _ => f64::from(op.scale) * scores[i][j] + bias.as_ref().map_or(0.0, |(bias, n)| bias[j + n - i]),
            };
            tabulate(op.out, logit).iter().map(|row| softmax(row, 1.0)).collect()
        }
        Op::RowNorm(op) => inputs.row_norm(op),
        Op::GroupNorm(op) => inputs.group_norm(op),
        Op::Convert(op) => inputs.rounded(op.x.into()),
        Op::Dequantise(op) => inputs.rounded(op.weight),
        Op::RopeTable(op) => inputs.rope_table(op),
        Op::Patch(op) => inputs.patch(op),
        Op::AddScaled(op) => {
            let (x, y) = (inputs.matrix(op.x), inputs.matrix(op.y));
            tabulate(op.out, |row, col| x[row][col] + f64::from(op.factor) * y[row][col])
        }
        Op::Distance(op) => {
            let (x, reference) = (inputs.matrix(op.x), inputs.matrix(op.reference));
            let distances = x.iter().zip(&reference).map(|(x, r)| x.iter().zip(r).map(|(x, r)| (x - r).abs()).sum());
            vec![distances.collect(), reference.iter().map(|r| r.iter().map(|r| r.abs()).sum()).collect()]
        }
        Op::EulerStep(op) => inputs.euler_step(op),
        Op::Unpatchify(op) => {
            let (latent, scale, shift) = (inputs.matrix(op.latent), inputs.vector(op.scale), inputs.vector(op.shift));
            let mut image = tabulate(op.out, |_, _| f64::NAN);
            for (token, values) in latent.iter().enumerate() {
                let (top, left) = (token / (op.width / 2) * 2, token % (op.width / 2) * 2);
                for (i, value) in values.iter().enumerate() {
                    image[(top + i / 2 % 2) * op.width + left + i % 2][i / 4] = value * scale[i] + shift[i];
                }
            }
            image
        }
    };
    rows.concat().into_iter().map(|x| x as f32).collect()
}

fn tabulate(shape: View, value: impl Fn(usize, usize) -> f64) -> Vec<Row> {
    (0..shape.rows).map(|row| (0..shape.cols).map(|col| value(row, col)).collect()).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::QuickGelu => x / (1.0 + (-1.702 * x).exp()),
        Activation::GeluTanh => {
            0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
    }
}

fn softmax(scores: &[f64], scale: f64) -> Row {
    let peak = scores.iter().copied().fold(f64::MIN, f64::max);
    let weights: Row = scores.iter().map(|score| ((score - peak) * scale).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

fn rms_normed(row: &[f64], epsilon: f32) -> Row {
    let rms = (dot(row, row) / row.len() as f64 + f64::from(epsilon)).sqrt();
    row.iter().map(|x| x / rms).collect()
}

fn standardised(values: &[f64], epsilon: f32) -> Row {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    rms_normed(&Row::from_iter(values.iter().map(|x| x - mean)), epsilon)
}

/// Rotates each block by Sylvester's or ConvRot's orthonormal matrix, and rounds to 255 levels, chosen in FP32 by definition.
fn in_int8(row: &[f64], convrot: Option<usize>) -> Row {
    let size = convrot.or([256, 128, 64, 32].into_iter().find(|size| row.len().is_multiple_of(*size))).unwrap();
    let sign = |i: usize, j: usize| match convrot {
        Some(_) => low_bit::convrot_sign(i, j),
        None => (-1f64).powi((i & j).count_ones() as i32),
    };
    let signed = |block: &[f64], i: usize| (0..size).map(|j| block[j] * sign(i, j)).sum();
    let sums: Row = row.chunks(size).flat_map(|block| (0..size).map(move |i| signed(block, i))).collect();
    let peak = sums.iter().fold(1e-30, |peak, x| x.abs().max(peak));
    let level = |x: f64| (x as f32 * ((peak as f32).recip() * 127.0)).round_ties_even();
    sums.iter().map(|&x| f64::from(level(x)) * peak / 127.0 / (size as f64).sqrt()).collect()
}

/// Scales a row to within 448 by the least power of two, and rounds to 4 significant bits, in steps of at least 2^-9.
fn in_e4m3(row: &[f64]) -> Row {
    let peak = row.iter().fold(0.0, |peak, x| x.abs().max(peak));
    let scale = (-200..).map(|exponent| 2f64.powi(exponent)).find(|scale| peak <= 448.0 * scale).unwrap();
    let step = |x: f64| scale * ((x / scale).abs().log2().floor() - 3.0).max(-9.0).exp2();
    row.iter().map(|&x| (x / step(x)).round_ties_even() * step(x)).collect()
}

struct Inputs<'a>(&'a Fixture);

impl Inputs<'_> {
    fn matrix(&self, view: View) -> Vec<Row> {
        self.0.initial(view).into_iter().map(|row| row.into_iter().map(f64::from).collect()).collect()
    }

    fn rounded(&self, weight @ Weight { values: view, scales, .. }: Weight) -> Vec<Row> {
        if view.dtype.is_low_bit() {
            let values = low_bit::decode(self.0, weight);
            return tabulate(view, |row, col| half::bf16::from_f32(values[row][col] as f32).to_f64());
        }
        let (values, scales) = (self.0.initial(view), scales.map(|scales| self.0.initial(scales)));
        let scale =
            |row: usize, col: usize| scales.as_ref().map_or(1.0, |runs| runs[col * runs.len() / view.cols][row]);
        tabulate(view, |row, col| half::bf16::from_f32(values[row][col] * scale(row, col)).to_f64())
    }

    fn vector(&self, view: View) -> Row {
        self.matrix(view).remove(0)
    }

    fn euler_step(&self, op: &EulerStep) -> Vec<Row> {
        let (x, v, step) = (self.matrix(op.latent), self.matrix(op.velocity), self.vector(op.step));
        let (negative, scale) = op.guidance.map_or((v.clone(), 1.0), |(view, s)| (self.matrix(view), s.into()));
        let inpainting = op.inpainting.map(|views| views.views().map(|view| self.matrix(view)));
        tabulate(op.latent, |row, col| {
            let x = x[row][col] + step[0] * (scale * v[row][col] + (1.0 - scale) * negative[row][col]);
            let Some([mask, source, noise]) = inpainting.as_ref().map(|all| all.each_ref().map(|m| m[row][col])) else {
                return x;
            };
            let kept = source + step[1] * (noise - source);
            kept + mask * (x - kept)
        })
    }

    fn patch(&self, op: &Patch) -> Vec<Row> {
        let [x, outer, inner] = [op.x, op.outer, op.inner].map(|view| self.matrix(view));
        let blocks =
            |factors: &Row, values: &Row| factors.iter().flat_map(|f| values.iter().map(move |v| f * v)).collect();
        let product: Vec<Row> =
            outer.iter().flat_map(|factors| inner.iter().map(|values| blocks(factors, values))).collect();
        let (gain, strength) = (op.gain.map_or(vec![vec![1.0]], |gain| self.matrix(gain)), f64::from(op.strength));
        tabulate(op.out, |row, col| {
            let adapted =
                gain[row % gain.len()][col % gain[0].len()] * (x[row][col] + product[op.first_row + row][col]);
            (1.0 - strength) * x[row][col] + strength * adapted
        })
    }

    fn linear(&self, op: &Linear) -> Vec<Row> {
        let as_multiplied = |row: Row| match op.precision {
            Precision::Int8 => in_int8(&row, op.weights[0].rotation),
            Precision::Fp8 => in_e4m3(&row),
            _ => row,
        };
        let rows_of = |weight: &Weight| match (op.precision, weight.values.dtype, weight.runs()) {
            // With no more than one scale for a row, it is multiplied just as it is stored.
            (Precision::Fp8, DType::F8_E4M3, 0 | 1) => {
                let (values, scales) = (self.matrix(weight.values), weight.scales.map(|scales| self.vector(scales)));
                tabulate(weight.values, |row, col| values[row][col] * scales.as_ref().map_or(1.0, |all| all[row]))
            }
            (Precision::Int8, DType::INT8 | DType::INT4, _) | (Precision::Fp4 | Precision::Int4, ..) => {
                low_bit::decode(self.0, Weight { rotation: None, ..*weight })
            }
            _ => self.rounded(*weight).into_iter().map(as_multiplied).collect(),
        };
        let weights: Vec<Row> = op.weights.iter().flat_map(rows_of).collect();
        let x = op.x_scales.map_or_else(|| self.matrix(op.x), |scales| low_bit::decode_input(self.0, op.x, scales));
        let x = x.into_iter().map(as_multiplied);
        let mut y: Vec<Row> = x.map(|x| weights.iter().map(|w| dot(&x, w)).collect()).collect();
        if let Some(LowRank { x, up }) = &op.low_rank {
            let up: Vec<Row> = up.iter().flat_map(|&up| self.matrix(up)).collect();
            for (y, x) in y.iter_mut().zip(self.matrix(*x)) {
                y.iter_mut().zip(&up).for_each(|(y, up)| *y += dot(&x, up));
            }
        }
        let or = |view: Option<View>, absent| view.map_or(vec![absent; op.out.cols], |view| self.vector(view));
        match op.epilogue {
            Epilogue::Plain { bias, activation } => {
                let bias = or(bias, 0.0);
                tabulate(op.out, |row, col| activate(activation, y[row][col] + bias[col]))
            }
            Epilogue::Gated(activation) => {
                tabulate(op.out, |row, col| activate(activation, y[row][col]) * y[row][op.out.cols + col])
            }
            Epilogue::Residual { bias, gate, stream } => {
                let (bias, gate, stream) = (or(bias, 0.0), or(gate, 1.0), self.matrix(stream));
                tabulate(op.out, |row, col| stream[row][col] + gate[col] * (y[row][col] + bias[col]))
            }
            Epilogue::Heads(heads) => {
                let bias = or(heads.bias, 0.0);
                self.norm_and_rotate(tabulate(op.out, |row, col| y[row][col] + bias[col]), &heads)
            }
        }
    }

    fn norm_and_rotate(&self, mut y: Vec<Row>, heads: &Heads) -> Vec<Row> {
        let gains = heads.gains.map(|gains| gains.map(|gain| self.vector(gain)));
        for (row, turns) in y.iter_mut().zip(self.matrix(heads.rope)) {
            for (index, head) in row[..heads.keys_end].chunks_mut(HEAD_SIZE).enumerate() {
                let x: Row = gains.as_ref().map_or(head.to_vec(), |[query_gain, key_gain]| {
                    let gain = if index * HEAD_SIZE < heads.queries_end { query_gain } else { key_gain };
                    rms_normed(head, heads.epsilon).iter().zip(gain).map(|(x, gain)| x * gain).collect()
                });
                for (pair, turn) in turns.chunks(2).enumerate() {
                    let (a, b) =
                        if heads.pairing == Pairing::Adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + 64) };
                    (head[a], head[b]) = (x[a] * turn[0] - x[b] * turn[1], x[a] * turn[1] + x[b] * turn[0]);
                }
            }
        }
        y
    }

    fn conv(&self, op: &Conv) -> Vec<Row> {
        let (image, weights, bias) = (self.matrix(op.x), self.matrix(op.weights), self.vector(op.bias));
        let (window, scale) = (op.kind.window(), op.kind.parities().isqrt());
        let sum = |pixel: usize, channel: usize| {
            let (y, x) = (pixel / (scale * op.width), pixel % (scale * op.width));
            let taps = weights[(y % scale * 2 + x % scale) * bias.len() + channel].chunks(op.x.cols).enumerate();
            let tap = |(tap, weights): (usize, &[f64])| {
                let row = (y / scale + y % scale + tap / window).checked_sub(1)?;
                let column =
                    (x / scale + x % scale + tap % window).checked_sub(1).filter(|&column| column < op.width)?;
                Some(dot(image.get(row * op.width + column)?, weights))
            };
            bias[channel] + taps.filter_map(tap).sum::<f64>()
        };
        match op.kind {
            ConvKind::Same { residual: Some(residual) } => {
                let residual = self.matrix(residual);
                tabulate(op.out, |pixel, channel| sum(pixel, channel) + residual[pixel][channel])
            }
            ConvKind::Same { residual: None } | ConvKind::Upsample => tabulate(op.out, sum),
            // The same convolution at every pixel, of which those in odd rows and columns are kept.
            ConvKind::Downsample => tabulate(op.out, |pixel, channel| {
                let (y, x) = (pixel / (op.width / 2), pixel % (op.width / 2));
                sum((2 * y + 1) * op.width + 2 * x + 1, channel)
            }),
            ConvKind::Pixels => tabulate(op.out, |pixel, channel| match channel {
                3 => 255.0,
                _ => ((sum(pixel, channel) + 1.0) * 127.5).clamp(0.0, 255.0),
            }),
        }
    }

    fn attention(&self, op: &Attention) -> Vec<Row> {
        let [q, k, v] = [op.q, op.k, op.v].map(|view| self.matrix(view));
        let (size, bias) = (op.head_size, op.bias.map(|bias| self.matrix(bias)));
        let attend = |query: usize, head: usize| {
            let shared = head / (op.q.cols / op.k.cols) * size;
            let score = |key: usize| {
                let bias = bias.as_ref().map_or(0.0, |bias| bias[head][key + op.q.rows - 1 - query]);
                f64::from(op.scale) * dot(&q[query][head * size..][..size], &k[key][shared..]) + bias
            };
            let scores = Row::from_iter((0..k.len()).filter(|&key| !op.causal || key <= query).map(score));
            let weights = softmax(&scores, 1.0);
            Row::from_iter((shared..shared + size).map(|d| weights.iter().zip(&v).map(|(w, value)| w * value[d]).sum()))
        };
        (0..op.q.rows).map(|query| (0..op.q.cols / size).flat_map(|head| attend(query, head)).collect()).collect()
    }

    fn row_norm(&self, op: &RowNorm) -> Vec<Row> {
        let normed =
            |norm: fn(&[f64], f32) -> Row| Vec::from_iter(self.matrix(op.x).iter().map(|x| norm(x, op.epsilon)));
        let rows = match op.kind {
            NormKind::Modulated { shift, scale } => {
                let (x, shift, scale) = (normed(standardised), self.vector(shift), self.vector(scale));
                tabulate(op.x, |row, col| (1.0 + scale[col]) * x[row][col] + shift[col])
            }
            NormKind::Rms { gain } => {
                let (x, gain) = (normed(rms_normed), self.vector(gain));
                tabulate(op.x, |row, col| gain[col] * x[row][col])
            }
        };
        // Eight bits are made from BF16 by definition, so that a separate pass gives the same.
        let in_bf16 = |row: Row| Row::from_iter(row.into_iter().map(|x| half::bf16::from_f64(x).to_f64()));
        let stored = |row: Row| match op.out.dtype {
            DType::I8 => in_int8(&in_bf16(row), None),
            DType::F8 => in_e4m3(&in_bf16(row)),
            _ => row,
        };
        rows.into_iter().map(stored).collect()
    }

    fn group_norm(&self, op: &GroupNorm) -> Vec<Row> {
        let (x, gain, bias, width) =
            (self.matrix(op.x), self.vector(op.gain), self.vector(op.bias), op.x.cols / op.groups);
        let group_values =
            |group: usize| Row::from_iter(x.iter().flat_map(|pixel| &pixel[group * width..][..width]).copied());
        let groups = Vec::from_iter((0..op.groups).map(|group| standardised(&group_values(group), op.epsilon)));
        tabulate(op.out, |pixel, c| {
            activate(op.activation, groups[c / width][pixel * width + c % width] * gain[c] + bias[c])
        })
    }

    fn rope_table(&self, op: &RopeTable) -> Vec<Row> {
        let (positions, frequencies) = (self.matrix(op.positions), self.matrix(op.frequencies));
        tabulate(op.out, |token, col| {
            let angle: f64 = positions[token].iter().zip(&frequencies).map(|(at, axis)| at * axis[col / 2]).sum();
            // The angle is FP32 by definition, as it is in the reference implementations.
            let angle = f64::from(angle as f32);
            if col % 2 == 0 { angle.cos() } else { angle.sin() }
        })
    }
}
