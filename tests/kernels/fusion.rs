//! Work that is fused, or done once at load, against the separate passes that it replaces, on the simulated GPU.

use std::env;
use std::process::Command;

use fluxcore::graph::{AtLoad, Graph, Plan, Program, WeightCache};
use fluxcore::tensor::cuda::{CompilerOptions, Dispatcher, Gpu, Paths};
use fluxcore::tensor::low_bit::scales_shape;
use fluxcore::tensor::op::{
    Activation, Calibration, Convert, Epilogue, NormKind, Op, Quantise, RowNorm, Scheme, Weight,
};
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

/// Runs the current test again on such a card, and returns true, unless that card is the one in use. The simulator chooses
/// once for each process.
fn has_passed_on(arch: &str) -> bool {
    if env::var("SIMGPU_ARCH").is_ok_and(|current| current == arch) {
        return false;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--ignored", "--exact", std::thread::current().name().unwrap()]).env("SIMGPU_ARCH", arch);
    let report = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
    true
}

fn nvfp4(rng: &mut fastrand::Rng, [rows, cols]: [usize; 2], input_scale: Option<f32>) -> HostTensor {
    let mut random = |dtype: DType, (rows, cols), bytes: std::ops::RangeInclusive<u8>| {
        let bytes = Vec::from_iter((0..rows * dtype.bytes(cols)).map(|_| rng.u8(bytes.clone())));
        HostTensor::new(dtype, rows, cols, Bytes::new(bytes))
    };
    let weight = Weight {
        blocks: Some(random(DType::F32, scales_shape(DType::NVFP4, rows, cols), 0x30..=0x40)),
        scales: Some(HostTensor::from_values(DType::F32, rows, vec![0.03; rows])),
        calibration: Some(Calibration { input_scale, shift: 0.0 }),
        ..random(DType::NVFP4, (rows, cols), 0..=255).into()
    };
    HostTensor::low_bit(weight, None)
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn nvfp4_gives_the_same_bytes_whether_or_not_its_norm_and_its_epilogue_quantise() {
    if has_passed_on("sm_120") {
        return;
    }
    let gpu = Gpu::first().unwrap().open(&CompilerOptions::default(), Effort::Quick).unwrap();
    let (mut rng, rows) = (fastrand::Rng::with_seed(2), 140);
    let [x, shift, scale] = [(DType::BF16, rows), (DType::F32, 1), (DType::F32, 1)].map(|(dtype, rows)| {
        HostTensor::from_values(dtype, 128, Vec::from_iter((0..rows * 128).map(|_| 2.0 * rng.f32() - 1.0)))
    });
    let plain = Epilogue::Plain { bias: None, activation: Activation::GeluTanh };
    // As in a single block, the hidden layer may lie beside other columns. Only a norm can find a row's own scale.
    for (epilogue, beside, input_scale, passes) in [
        (plain, 0, Some(0.02), 0),
        (Epilogue::Gated(Activation::Silu), 128, Some(0.02), 1),
        (Epilogue::Gated(Activation::Silu), 0, None, 1),
    ] {
        let first = Vec::from_iter((0..epilogue.operands()).map(|_| nvfp4(&mut rng, [256, 128], input_scale)));
        let second = nvfp4(&mut rng, [128, beside + 256], input_scale);
        let run = |input: fn(&mut Graph, usize, usize) -> View| {
            let mut graph = Graph::new(Backend::Cuda(gpu.dispatcher().clone()));
            graph.set_precision(Precision::Fp4);
            let [x, shift, scale] = [&x, &shift, &scale].map(|tensor| graph.constant(tensor.clone()));
            let [normed, both] = [128, beside + 256].map(|cols| input(&mut graph, rows, cols));
            let out = graph.state(DType::BF16, rows, 128);
            graph.push(RowNorm::new(x, NormKind::Modulated { shift, scale }, 1e-6, normed));
            graph.linear_into(normed, &first, epilogue, both.slice_cols(beside..both.cols));
            if beside > 0 {
                graph.push(Convert { x, out: both.slice_cols(0..beside) });
            }
            graph.linear_into(both, [&second], Epilogue::NONE, out);
            let segment = graph.end_segment();
            let mut program = Program::isolated(&gpu, &graph).unwrap();
            let values = program.run(segment).and_then(|()| program.read_values(out)).unwrap();
            (values, graph.all_ops().filter(|op| matches!(op, Op::Quantise(_))).count())
        };
        let (fused, separate) = (run(Graph::layer_input), run(Graph::activation));
        assert_eq!([fused.1, separate.1], [passes, 2]);
        assert!(fused.0 == separate.0 && fused.0.iter().any(|&value| value != 0.0), "{epilogue:?} {input_scale:?}");
    }
}
