//! Work that is fused, or done once at load, against the separate passes that it replaces, on the simulated GPU.

use fluxcore::graph::{AtLoad, Graph, Plan, Program, WeightCache};
use fluxcore::tensor::cuda::{CompilerOptions, Dispatcher, Gpu, Paths};
use fluxcore::tensor::op::{Activation, Epilogue, NormKind, Quantise, RowNorm, Scheme};
use fluxcore::tensor::{Backend, Bytes, DType, HostTensor, View, random};
use fluxcore::{Effort, Precision};

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_norm_that_quantises_gives_the_bytes_of_a_norm_and_then_a_quantisation() {
    let gpu = Gpu::first().unwrap().open(&CompilerOptions::default(), Effort::Quick).unwrap();
    for (dtype, cols) in [DType::I8, DType::F8].into_iter().flat_map(|dtype| [96, 3072, 6144].map(|cols| (dtype, cols)))
    {
        let (mut graph, rows) = (Graph::new(Backend::Cuda(gpu.dispatcher().clone())), 9);
        let mut noise = |dtype, rows, seed: u64| {
            graph.constant(HostTensor::from_rows(dtype, rows, cols, move |row, values: &mut [f32]| {
                let mut rng = fastrand::Rng::with_seed(100 * seed + row as u64);
                values.fill_with(|| 4.0 * rng.f32() - 2.0);
            }))
        };
        let (x, shift, scale) = (noise(DType::BF16, rows, 1), noise(DType::F32, 1, 2), noise(DType::F32, 1, 3));
        let norm = |out| RowNorm::new(x, NormKind::Modulated { shift, scale }, 1e-6, out);
        let [fused, separate] = [(); 2].map(|()| graph.state(dtype, rows, cols + Quantise::TRAILER));
        let between = graph.activation(rows, cols);
        graph.push(RowNorm { scheme: Some(Scheme::ROWS), ..norm(fused) });
        graph.push(norm(between));
        graph.push(Quantise::new(between, Scheme::ROWS, separate));
        let segment = graph.end_segment();

        let mut program = Program::isolated(&gpu, &graph).unwrap();
        program.run(segment).unwrap();
        // Each row's values, and its scale.
        let bytes = |view: View| program.read(View { dtype: DType::U8, cols: cols + 4, ..view }).unwrap();
        assert!(bytes(fused) == bytes(separate) && bytes(fused).iter().any(|&byte| byte != 0), "{dtype} {cols}");
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_pair_of_layers_gives_the_same_bytes_whichever_of_its_weights_are_converted_at_load() {
    let gpu = Gpu::first().unwrap().open(&CompilerOptions::default(), Effort::Quick).unwrap();
    let gpu =
        gpu.with(Dispatcher { paths: Paths { qmatmul: Some(false), ..Paths::default() }, ..gpu.dispatcher().clone() });
    let mut rng = fastrand::Rng::with_seed(1);
    let mut tensor =
        |dtype, rows| HostTensor::new(dtype, rows, 256, Bytes::new(random::weights(&mut rng, dtype, rows * 256, 0.1)));
    let (x, weights) = (tensor(DType::BF16, 80), [(); 4].map(|()| tensor(DType::Q8_0, 128)));
    for precision in [Precision::Exact, Precision::Int8, Precision::Fp8] {
        let run = |converted: &[usize]| {
            let mut graph = Graph::new(Backend::Cuda(gpu.dispatcher().clone()));
            graph.set_precision(precision);
            graph.convert_at_load(AtLoad::new(converted.iter().map(|&index| weights[index].identity()).collect()));
            let (x, out) = (graph.constant(x.clone()), graph.state(DType::BF16, 80, 128));
            graph.together([0..16, 16..80].into_iter().zip(weights.chunks(2)), |graph, (rows, stack)| {
                graph.linear_into(
                    x.slice_rows(rows.clone()),
                    stack,
                    Epilogue::Gated(Activation::Silu),
                    out.slice_rows(rows),
                );
            });
            let segment = graph.end_segment();
            assert_eq!(graph.conversions(segment).len(), 4 - converted.len());

            let (plan, mut cache) = (Plan::new(&graph), WeightCache::default());
            cache.reserve(&gpu, &plan, &Vec::from_iter(plan.resident())).unwrap();
            cache.load(&gpu, |_| Ok(())).unwrap();
            assert_eq!(cache.upcast_weights().count(), if precision == Precision::Exact { converted.len() } else { 0 });
            let mut program = Program::new(&gpu, &graph, &plan, &mut cache).unwrap();
            program.run(segment).and_then(|()| program.read(out)).unwrap()
        };
        let expected = run(&[]);
        for converted in [&[0][..], &[0, 1], &[1, 2], &[0, 1, 2, 3]] {
            assert!(run(converted) == expected, "{precision:?} {converted:?}");
        }
    }
}
