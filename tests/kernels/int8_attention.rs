//! Attention in 8 bits: its definition in FP64, and how far it lies from exact attention.

use fluxcore::Effort;
use fluxcore::graph::{Graph, Program};
use fluxcore::tensor::cpu::Cpu;
use fluxcore::tensor::cuda::{CompilerOptions, Cuda, Dispatcher, Gpu, Native};
use fluxcore::tensor::op::{Attention, HEAD_SIZE, Op, QuantiseHeads};
use fluxcore::tensor::{DType, Device, HostTensor, View, random};
use fluxcore::verify::{Fixture, Spacing, cases};
use half::bf16;

const TILE: usize = 128;

type Row = Vec<f64>;

/// Returns the output of an operation of 8-bit attention, row by row.
pub fn evaluate(fixture: &Fixture, op: &Op) -> Vec<f32> {
    match op {
        Op::QuantiseHeads(op) => {
            let heads = heads(fixture, [op.q, op.k, op.v]);
            heads.into_iter().flat_map(|head| Rounded::new(head).bytes()).map(f32::from).collect()
        }
        Op::Attention(op) => attention(fixture, op, |head| Rounded::new(head).attend(op.q.rows, op.k.rows, op.scale)),
        _ => unreachable!("no case is one"),
    }
}

/// Returns each head's queries, keys and values.
fn heads(fixture: &Fixture, qkv: [View; 3]) -> Vec<[Vec<Row>; 3]> {
    let widened = |row: Vec<f32>| Row::from_iter(row.into_iter().map(f64::from));
    let head = |first| qkv.map(|view| fixture.initial(view.slice_cols(first..first + HEAD_SIZE)));
    (0..qkv[0].cols)
        .step_by(HEAD_SIZE)
        .map(|first| head(first).map(|rows| rows.into_iter().map(widened).collect()))
        .collect()
}

fn attention(fixture: &Fixture, op: &Attention, attend: impl Fn([Vec<Row>; 3]) -> Vec<Row>) -> Vec<f32> {
    let outputs = Vec::from_iter(heads(fixture, [op.q, op.k, op.v]).into_iter().map(attend));
    (0..op.q.rows).flat_map(|query| outputs.iter().flat_map(move |head| &head[query])).map(|&x| x as f32).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(f64::NEG_INFINITY, f64::max)
}

fn weighted_mean(weights: &[f64], values: &[Row]) -> Row {
    let total: f64 = weights.iter().sum();
    (0..HEAD_SIZE)
        .map(|d| weights.iter().zip(values).map(|(weight, value)| weight * value[d]).sum::<f64>() / total)
        .collect()
}

/// Rounds to one of `levels` steps of a `range`. The factor and the product are FP32 by definition, as scales are.
fn code(x: f64, range: f64, levels: f32) -> f64 {
    f64::from(x as f32 * ((range as f32).recip() * levels)).round_ties_even()
}

/// One head in 8 bits, with its last tokens repeated to whole tiles.
struct Rounded {
    /// Codes, and their scale.
    queries: Vec<(Row, f32)>,
    keys: Vec<(Row, f32)>,
    values: Vec<Row>,
    ranges: Vec<[f64; 2]>,
}

impl Rounded {
    fn new([q, k, v]: [Vec<Row>; 3]) -> Self {
        let sum = |d: usize| k.iter().map(|key| key[d]).sum::<f64>() as f32;
        let mean = (0..HEAD_SIZE).map(|d| bf16::from_f32(sum(d) * (k.len() as f32).recip()).to_f64());
        let ends =
            |d: usize| [-largest(v.iter().map(|value| -value[d])) + 0.0, largest(v.iter().map(|value| value[d])) + 0.0];
        let (mean, ranges) = (Row::from_iter(mean), Vec::from_iter((0..HEAD_SIZE).map(ends)));
        let [q, k, v] = [q, k, v].map(|mut rows| {
            rows.resize(rows.len().next_multiple_of(TILE), rows[rows.len() - 1].clone());
            rows
        });
        let smoothed = Vec::from_iter(k.iter().map(|key| key.iter().zip(&mean).map(|(x, mean)| x - mean).collect()));
        let level = |(x, &[least, greatest]): (f64, &[f64; 2])| code(x - least, (greatest - least).max(1e-30), 255.0);
        Self {
            queries: Self::rotated(&q, |query| query),
            keys: Self::rotated(&smoothed, |key| key / TILE * 4 + key % 8 / 2),
            values: v.into_iter().map(|value| value.into_iter().zip(&ranges).map(level).collect()).collect(),
            ranges,
        }
    }

    /// The tokens of one `group` share a scale.
    fn rotated(tokens: &[Row], group: fn(usize) -> usize) -> Vec<(Row, f32)> {
        let entry = |i: usize, j: usize| if (i & j).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        let hadamard = Vec::from_iter((0..HEAD_SIZE).map(|i| Row::from_iter((0..HEAD_SIZE).map(|j| entry(i, j)))));
        let tokens =
            Vec::from_iter(tokens.iter().map(|token| Row::from_iter(hadamard.iter().map(|row| dot(row, token)))));
        let mut amax = vec![1e-12; tokens.len()];
        for (index, token) in tokens.iter().enumerate() {
            amax[group(index)] = largest(token.iter().map(|x| x.abs())).max(amax[group(index)]);
        }
        let rounded =
            |token: &Row, amax| (token.iter().map(|&x| code(x, amax, 127.0)).collect(), amax as f32 * 127f32.recip());
        tokens.iter().enumerate().map(|(index, token)| rounded(token, amax[group(index)])).collect()
    }

    fn bytes(&self) -> Vec<u8> {
        const KEYS: [usize; 16] = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15];
        const CHANNEL_PAIRS: [usize; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
        let mut bytes = vec![];
        for tile in self.queries.chunks(TILE).chain(self.keys.chunks(TILE)) {
            bytes.extend(tile.iter().flat_map(|(codes, _)| codes).map(|&code| code as i8 as u8));
            bytes.extend(tile.iter().flat_map(|(_, scale)| scale.to_le_bytes()));
        }
        for tile in self.values.chunks(TILE) {
            for channel in (0..HEAD_SIZE).map(|row| row / 32 * 32 + 2 * CHANNEL_PAIRS[row % 32 / 2] + row % 2) {
                bytes.extend(tile.chunks(16).flat_map(|values| KEYS.map(|key| values[key][channel] as u8)));
            }
            bytes.extend(self.ranges.as_flattened().iter().flat_map(|&end| bf16::from_f64(end).to_le_bytes()));
        }
        bytes
    }

    fn attend(&self, queries: usize, keys: usize, scale: f32) -> Vec<Row> {
        let attend = |(query, query_scale): &(Row, f32)| {
            let unit = f64::from(scale) * f64::from(*query_scale) / HEAD_SIZE as f64;
            let logits =
                Row::from_iter(self.keys[..keys].iter().map(|(key, own)| dot(query, key) * f64::from(*own) * unit));
            let (of_row, mut weights) = (largest(logits.iter().copied()), vec![]);
            for tile in logits.chunks(TILE) {
                let top = largest(tile.iter().copied());
                weights.extend(tile.iter().map(|x| (255.0 * (x - top).exp()).round() * (top - of_row).exp()));
            }
            let codes = weighted_mean(&weights, &self.values).into_iter().zip(&self.ranges);
            codes.map(|(code, [least, greatest])| least + code * (greatest - least) / 255.0).collect()
        };
        self.queries[..queries].iter().map(attend).collect()
    }
}

fn exact([q, k, v]: [Vec<Row>; 3], scale: f32) -> Vec<Row> {
    let attend = |query: &Row| {
        let logits = Row::from_iter(k.iter().map(|key| f64::from(scale) * dot(query, key)));
        let top = largest(logits.iter().copied());
        weighted_mean(&Row::from_iter(logits.iter().map(|x| (x - top).exp())), &v)
    };
    q.iter().map(attend).collect()
}

fn is_close_to_exact_attention(device: &dyn Device) {
    for name in ["normal inputs", "50 added to every key", "many tiles", "saturated codes", "one key above a flat tail"]
    {
        let case = cases().into_iter().find(|case| case.name == format!("INT8 attention: {name}")).unwrap();
        let fixture = case.fixture(0, Spacing::Near);
        let Op::Attention(op) = fixture.op() else { panic!("{name} is no attention") };
        let expected = attention(&fixture, op, |head| exact(head, op.scale));
        let outcome = case.run(device, 0, Spacing::Near).unwrap();
        let error: f32 = outcome.values.iter().zip(&expected).map(|(got, expected)| (got - expected).abs()).sum();
        let (cosine, l1) = (outcome.cosine(&expected), error / expected.iter().map(|x| x.abs()).sum::<f32>());
        println!("{}, {name}: cosine {cosine:.5}, relative L1 {l1:.4}", device.name());
        // A cosine is blind to a common factor. Noise alone gives a cosine of 0.999 at this error.
        assert!(cosine >= 0.999 && l1 <= 0.045, "{name}");
    }
}

/// Adds two heads of noise for each of `tokens`. `edit(operand, row, values)` may change them.
fn inputs(graph: &mut Graph, tokens: [usize; 2], edit: impl Fn(usize, usize, &mut [f32])) -> [View; 3] {
    let mut rng = fastrand::Rng::with_seed(1);
    [0, 1, 2].map(|operand| {
        let mut values = Vec::from_iter((0..tokens[operand.min(1)] * 2 * HEAD_SIZE).map(|_| random::noise(&mut rng)));
        values.chunks_mut(2 * HEAD_SIZE).enumerate().for_each(|(row, values)| edit(operand, row, values));
        graph.constant(HostTensor::from_values(DType::BF16, 2 * HEAD_SIZE, values))
    })
}

fn run(device: &dyn Device, describe: impl FnOnce(&mut Graph) -> View) -> Vec<f32> {
    let mut graph = Graph::new(device.backend());
    let (out, segment) = (describe(&mut graph), graph.end_segment());
    let mut program = Program::isolated(device, &graph).unwrap();
    program.run(segment).unwrap();
    program.read_values(out).unwrap()
}

fn attend_to(device: &dyn Device, tokens: [usize; 2], edit: impl Fn(usize, usize, &mut [f32])) -> Vec<f32> {
    run(device, |graph| {
        let (qkv, out) = (inputs(graph, tokens, edit), graph.state(DType::BF16, tokens[0], 2 * HEAD_SIZE));
        graph.push(Attention { is_int8: true, ..Attention::new(qkv, HEAD_SIZE, out) })
    })
}

fn spreads_what_is_not_finite(device: &dyn Device) {
    const CHANNEL: usize = 77;
    for (bad, spoilt) in
        [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().flat_map(|x| [0, 1, 2].map(|n| (x, n)))
    {
        let out = attend_to(device, [4, 140], |operand, row, values| {
            if (operand, row) == (spoilt, 2) {
                values[CHANNEL] = bad;
            }
        });
        for (index, x) in out.iter().enumerate() {
            let (query, col) = (index / (2 * HEAD_SIZE), index % (2 * HEAD_SIZE));
            let is_reached = [query == 2 && col < HEAD_SIZE, col < HEAD_SIZE, col == CHANNEL][spoilt];
            assert_eq!(x.is_finite(), !is_reached, "{bad} in operand {spoilt} gives {x} at {query}, {col}");
        }
    }
}

/// Each scale is then as small as it can be, and the overhanging keys must still count for nothing.
fn averages_the_values_for_queries_and_keys_of_zero(device: &dyn Device) {
    let out = attend_to(device, [3, 160], |operand, row, values| values.fill(f32::from(operand == 2 && row >= 120)));
    assert!(out.iter().all(|&x| x == 0.25), "{out:?}");
}

/// Returns the card with only `mma.sync`, and with its native kernels too if it has any.
fn simulated_cards() -> Vec<Cuda> {
    let gpu = Gpu::first().unwrap().open(&CompilerOptions::default(), Effort::Quick).unwrap();
    let mut natives = vec![Native::default(), Native::of(gpu.capability())];
    natives.dedup();
    natives.into_iter().map(|native| gpu.with(Dispatcher { native, ..gpu.dispatcher().clone() })).collect()
}

#[test]
fn the_cpu_is_close_to_exact_attention() {
    is_close_to_exact_attention(&Cpu::detect());
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn the_kernels_are_close_to_exact_attention() {
    simulated_cards().iter().for_each(|gpu| is_close_to_exact_attention(gpu));
}

#[test]
fn on_the_cpu_only_inputs_that_are_not_finite_give_such_outputs() {
    spreads_what_is_not_finite(&Cpu::detect());
    averages_the_values_for_queries_and_keys_of_zero(&Cpu::detect());
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn in_the_kernels_only_inputs_that_are_not_finite_give_such_outputs() {
    for gpu in simulated_cards() {
        spreads_what_is_not_finite(&gpu);
        averages_the_values_for_queries_and_keys_of_zero(&gpu);
    }
}

/// The case of `verify` has exact sums, and one tile in each band.
#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn codes_and_scales_have_the_cpus_bytes_where_sums_are_rounded() {
    let bytes = |device: &dyn Device| {
        run(device, |graph| {
            // Large keys that cancel leave a mean which depends on the order of the sum.
            let [q, k, v] = inputs(graph, [70, 2200], |operand, row, values| match (operand, row) {
                (1, 5) => values.fill(1e7),
                (1, 2000) => values.fill(-1e7),
                _ => {}
            });
            let mut state = |dtype, (rows, cols)| graph.state(dtype, rows, cols);
            let workspace = state(DType::F32, QuantiseHeads::workspace_shape(k));
            let out = state(DType::U8, QuantiseHeads::out_shape(q, k));
            graph.push(QuantiseHeads { q, k, v, workspace, out })
        })
    };
    assert!(bytes(&simulated_cards()[0]) == bytes(&Cpu::detect()));
}

/// Value `j` is `j % 2`, and odd keys have three times the weight of even ones.
#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn the_sums_hold_over_70000_keys() {
    for gpu in simulated_cards() {
        let out = attend_to(&gpu, [1, 70_000], |operand, row, values| {
            let odd = (row % 2) as f32;
            values.fill([1.0, odd * 3f32.ln() / (HEAD_SIZE as f32).sqrt(), odd][operand]);
        });
        assert!(out.iter().all(|&x| x == 0.75), "{out:?}");
    }
}
