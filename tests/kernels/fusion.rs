//! Fused kernels against the separate passes that they replace, on the simulated GPU.

use fluxcore::graph::{Graph, Program};
use fluxcore::tensor::cuda::{CompilerOptions, Effort, Gpu};
use fluxcore::tensor::op::{NormKind, Quantise, RowNorm};
use fluxcore::tensor::{DType, Device, HostTensor, View};

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_norm_that_quantises_gives_the_bytes_of_a_norm_and_then_a_quantisation() {
    let gpu = Gpu::first().unwrap().open(&CompilerOptions::default(), Effort::Quick).unwrap();
    for (dtype, cols) in [DType::I8, DType::F8].into_iter().flat_map(|dtype| [96, 3072, 6144].map(|cols| (dtype, cols)))
    {
        let (mut graph, rows) = (Graph::new(gpu.backend()), 9);
        let mut noise = |dtype, rows, seed: u64| {
            graph.constant(HostTensor::from_rows(dtype, rows, cols, move |row, values: &mut [f32]| {
                let mut rng = fastrand::Rng::with_seed(100 * seed + row as u64);
                values.fill_with(|| 4.0 * rng.f32() - 2.0);
            }))
        };
        let (x, shift, scale) = (noise(DType::BF16, rows, 1), noise(DType::F32, 1, 2), noise(DType::F32, 1, 3));
        let norm = |out| RowNorm { x, kind: NormKind::Modulated { shift, scale }, epsilon: 1e-6, out };
        let [fused, separate] = [(); 2].map(|()| graph.state(dtype, rows, cols + Quantise::TRAILER));
        let between = graph.activation(rows, cols);
        graph.push(norm(fused));
        graph.push(norm(between));
        graph.push(Quantise { x: between, out: separate });
        let segment = graph.end_segment();

        let mut program = Program::isolated(&gpu, &graph).unwrap();
        program.run(segment).unwrap();
        // Each row's values, and its scale.
        let bytes = |view: View| program.read(View { dtype: DType::U8, cols: cols + 4, ..view }).unwrap();
        assert!(bytes(fused) == bytes(separate) && bytes(fused).iter().any(|&byte| byte != 0), "{dtype} {cols}");
    }
}
