//! Rounding to 4 bits flips codes, so no picture pins it. A layer whose input needs no rounding can be pinned.

use std::sync::Arc;

use fluxcore::Precision;
use fluxcore::graph::adapters::{Adapters, LowRank, Placed};
use fluxcore::graph::{Graph, Program};
use fluxcore::tensor::cpu::Cpu;
use fluxcore::tensor::op::{Activation, Epilogue};
use fluxcore::tensor::{Backend, DType, HostTensor};

use super::Model;
use super::decoding::open;
use crate::tiny::adapter::floats;
use crate::tiny::low_bit::Codes::{Fp4, Int4};

const ROWS: usize = 5;
const RANK: usize = 3;
const E2M1: [f32; 9] = [-4.0, -3.0, -1.5, -0.5, 0.0, 1.0, 2.0, 4.0, 6.0];
const SIGNED: [f32; 7] = [-6.0, -5.0, -2.0, 0.0, 1.0, 4.0, 7.0];
const UNSIGNED: [f32; 6] = [0.0, 1.0, 3.0, 6.0, 10.0, 15.0];

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[test]
fn an_input_that_four_bits_hold_gives_the_exact_product_with_the_shift_the_branch_and_a_lora() {
    let (int4, fp4) = (Model::nunchaku(Int4), Model::nunchaku(Fp4));
    for (model, precision, [own, original], levels, shift) in [
        (&int4, Precision::Int4, ["mlp_fc1", "ff.net.0.proj"], &SIGNED[..], 0.0),
        (&int4, Precision::Int4, ["mlp_fc2", "ff.net.2"], &UNSIGNED, 0.171875),
        (&fp4, Precision::Fp4, ["mlp_fc2", "ff.net.2"], &E2M1, 0.0),
    ] {
        let decoded = |leaf| &model.packed.decoded[&format!("transformer_blocks.0.{original}.{leaf}")];
        let (shape, mut rng) = (&decoded("weight").shape, fastrand::Rng::with_seed(1));
        let (weight, bias) =
            open(model.packed.file()).layer(&format!("transformer_blocks.0.{own}"), shape, true).unwrap();
        let HostTensor { rows, cols, .. } = weight;

        // Each block has the largest level, so its scale is a sixteenth.
        let factors = weight.parts().columns.unwrap().values();
        let level =
            |at: usize| levels[if at.is_multiple_of(16) { levels.len() - 1 } else { rng.usize(..levels.len()) }];
        let x = (0..ROWS * cols).map(level).zip(factors.iter().cycle()).map(|(level, by)| level / 16.0 / by - shift);
        let x = HostTensor::from_values(DType::BF16, cols, x.collect());
        let [up, down] = [[rows, RANK], [RANK, cols]].map(|[rows, cols]| {
            HostTensor::from_values(DType::BF16, cols, (0..rows * cols).map(|_| 0.4 * rng.f32() - 0.2).collect())
        });

        let (matrix, offsets, left, right) =
            (floats(decoded("weight")), floats(decoded("bias")), up.values(), down.values());
        let mut expected = Vec::new();
        for x in x.values().chunks(cols) {
            let narrow = Vec::from_iter(right.chunks(cols).map(|row| dot(row, x)));
            expected
                .extend((0..rows).map(|n| dot(&matrix[n * cols..], x) + dot(&left[n * RANK..], &narrow) + offsets[n]));
        }

        let (mut graph, mut adapters) = (Graph::new(Backend::Cpu), Adapters::default());
        let change = Arc::new(LowRank { up, down, scale: 1.0 });
        adapters.add_low_rank(&weight, Placed { rows: 0..rows, first_row: 0, change });
        graph.set_adapters(Arc::new(adapters));
        graph.set_precision(precision);
        let (x, out, weights) = (graph.constant(x), graph.state(DType::BF16, ROWS, rows), [weight]);
        let bias = bias.map(|bias| graph.bias(&bias, &weights));
        graph.linear_into(x, &weights, Epilogue::Plain { bias, activation: Activation::Identity }, out);
        let segment = graph.end_segment();
        assert!(graph.all_ops().filter_map(|op| op.as_linear()).any(|layer| layer.precision == precision));
        let mut program = Program::isolated(&Cpu::detect(), &graph).unwrap();
        let found = program.run(segment).and_then(|()| program.read_values(out)).unwrap();

        // BF16 rounds the input, the scales and the output, each by up to 0.4%.
        let errors = Vec::from_iter(found.iter().zip(&expected).map(|(found, expected)| found - expected));
        let error = (dot(&errors, &errors) / dot(&expected, &expected)).sqrt();
        println!("{own} in {precision}: {error}");
        assert!(error < 0.01, "{own} in {precision}: {error}");
    }
}
