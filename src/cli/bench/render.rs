//! `fluxcore bench render`: times whole renders, stage by stage.

use std::collections::BTreeMap;
use std::io::Write as _;
use std::ops::ControlFlow;
use std::time::Instant;

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{Times, summarise};
use crate::cli::args::BenchRenderArgs;
use crate::cli::{console, process, pull};
use crate::engine::plan::RenderPlan;
use crate::flux::models::demo;
use crate::tensor::cuda;
use crate::{ByteSize, Engine, Error, ImageFormat, Parameters, Precision, Progress, Request, Result, Stage, Switch};

const MAX_REPEATS: usize = 1000;

#[derive(Serialize)]
struct Report {
    version: &'static str,
    model: String,
    synthetic: bool,
    device: String,
    text_encoder_device: String,
    /// Whether the driver is the simulator, so that no time here says anything about a GPU.
    simulated: bool,
    /// The instruction behind each kind of work, as an image records it.
    tensor_cores: BTreeMap<&'static str, &'static str>,
    cpu_threads: usize,
    width: u32,
    height: u32,
    steps: u32,
    warmup: usize,
    repeats: usize,
    /// Whether every render had the pixels of the first, if there were several.
    repeats_agree: Option<bool>,
    /// The distance between the final latents of these kernels and of `mma.sync`, over the length of the latter.
    portable_distance: Option<f64>,
    /// The time from the start of `main` until the first image was written.
    first_image_seconds: f64,
    stages: Vec<Timing>,
    step: Timing,
    total: Timing,
    /// The planned peak of weights and workspace.
    peak_bytes: u64,
    /// The bytes streamed for each step.
    streamed_bytes: u64,
    /// The most by which free VRAM fell after the device was opened.
    vram_peak_bytes: Option<u64>,
    /// The most memory that the process had resident, mapped weights included.
    host_peak_bytes: Option<u64>,
}

#[derive(Serialize)]
struct Timing {
    name: String,
    #[serde(flatten)]
    times: Times,
    /// The floating-point operations in GEMMs.
    flop: Option<u64>,
    tflop_per_second: Option<f64>,
}

impl Timing {
    fn new(name: impl ToString, samples: impl Iterator<Item = f64>, flop: Option<u64>) -> Self {
        let times = summarise(samples);
        let tflop_per_second = flop.map(|flop| flop as f64 / times.seconds / 1e12);
        Self { name: name.to_string(), times, flop, tflop_per_second }
    }
}

/// What a render costs, counted from its graphs.
struct Workload {
    encode_flop: u64,
    /// This is `None` with a step cache, whose steps differ.
    step_flop: Option<u64>,
    steps: usize,
    decode_flop: u64,
    peak: ByteSize,
    streamed: ByteSize,
}

/// One render, from opening the files to the written image.
struct Sample {
    stages: Vec<(Stage, f64)>,
    write: f64,
    total: f64,
    /// When the render ended, in seconds since `main` began.
    finished_at: f64,
    /// The free VRAM after each stage.
    free_vram: Vec<ByteSize>,
    workload: Workload,
    parameters: Parameters,
    /// The SHA-256 of the pixels.
    digest: [u8; 32],
    /// The final latent, which only the first render keeps.
    latent: Vec<f32>,
}

impl Sample {
    fn seconds(&self, wanted: Stage) -> impl Iterator<Item = f64> {
        self.stages.iter().filter(move |(stage, _)| *stage == wanted).map(|(_, time)| *time)
    }
}

pub fn render(args: BenchRenderArgs) -> Result<()> {
    let (mut request, mut options) =
        args.render.resolve(&args.model, args.prompt.as_deref().unwrap_or(demo::EXAMPLE))?;
    request.seed = request.seed.or(Some(0));
    // Weights are reused, as a server would reuse them, but each render is to encode its prompt.
    options.memory.prompt_cache = ByteSize(0);
    if args.against_portable && request.precision == Precision::Fp8 {
        let cause = "--against-portable: a card with native kernels has no others for FP8";
        return Err(Error::request(cause).and("Use --precision exact or int8"));
    }
    let engine = Engine::new(options.clone());
    let request = engine.with_stand_ins(&request)?;
    if !args.synthetic {
        pull::download_for(&engine, &request, &engine.missing(&request)?.1)?;
    }

    let (warmup, repeats) = (args.warmup as usize, args.repeats as usize);
    let (mut samples, mut timed_seconds) = (Vec::new(), 0.0);
    for run in 0..warmup + MAX_REPEATS {
        if run >= warmup + repeats && timed_seconds >= f64::from(args.min_seconds) {
            break;
        }
        let sample = measure(&engine, &request, args.synthetic, run == 0)?;
        let kind = if run < warmup { "warm-up" } else { "timed" };
        log::info!("render {} ({kind}): {:.3} s", run + 1, sample.total);
        timed_seconds += sample.seconds(Stage::Denoise).filter(|_| run >= warmup).sum::<f64>();
        samples.push(sample);
    }

    let mut report = Report::new(&samples, warmup, args.synthetic);
    if args.against_portable {
        drop(engine);
        (options.kernels.native, options.memory.renders_once) = (Switch::Off, true);
        let portable = measure(&Engine::new(options), &request, args.synthetic, true)?;
        report.portable_distance = Some(distance(&samples[0].latent, &portable.latent));
    }
    if args.json { console::print_json(&report) } else { console::print(&report.table()) }
}

fn distance(values: &[f32], reference: &[f32]) -> f64 {
    let length = |values: &mut dyn Iterator<Item = f32>| values.map(|x| f64::from(x).powi(2)).sum::<f64>().sqrt();
    length(&mut values.iter().zip(reference).map(|(x, y)| x - y)) / length(&mut reference.iter().copied())
}

fn measure(engine: &Engine, request: &Request, synthetic: bool, is_first: bool) -> Result<Sample> {
    let opening = Instant::now();
    let job = if synthetic { engine.prepare_synthetic(request) } else { engine.prepare(request) }?;
    for warning in job.warnings().iter().filter(|_| is_first) {
        log::warn!("{warning}");
    }
    // Generating weights is no part of a render.
    let started = if synthetic { Instant::now() } else { opening };

    let (mut stages, mut free_vram) = (Vec::new(), Vec::new());
    let mut images = job.start(|progress| {
        if let Progress::Finished { stage, elapsed } = progress {
            stages.push((stage, elapsed.as_secs_f64()));
            free_vram.extend(engine.executor.free_vram());
        }
        ControlFlow::Continue(())
    })?;
    let image = images.next().expect("a batch has at least one image")?;

    let writing = Instant::now();
    let png = image.encode(ImageFormat::Png)?;
    let failed = |error| Error::io(format_args!("cannot write the benchmark's output: {error}"));
    tempfile::tempfile().and_then(|mut file| file.write_all(&png).and_then(|()| file.sync_data())).map_err(failed)?;
    let [write, total] = [writing, started].map(|since| since.elapsed().as_secs_f64());
    let finished_at = process::age();

    let plan @ RenderPlan { text, image: graphs, .. } = &images.denoiser.plan;
    let workload = Workload {
        encode_flop: text.graph.flop(text.encode),
        step_flop: graphs.cache.is_none().then(|| graphs.graph.flop(graphs.step)),
        steps: plan.sampling.steps,
        decode_flop: graphs.graph.flop(graphs.decode),
        peak: plan.peak().into(),
        streamed: plan.streamed().into(),
    };
    let latent = if is_first { images.denoiser.latent()? } else { vec![] };
    drop(images);
    let (parameters, digest) = (image.parameters().clone(), Sha256::digest(image.rgb()).into());
    Ok(Sample { stages, write, total, finished_at, free_vram, workload, parameters, digest, latent })
}

impl Report {
    fn new(samples: &[Sample], warmup: usize, synthetic: bool) -> Self {
        let (first, timed) = (&samples[0], &samples[warmup..]);
        let Parameters { version, model, device, text_encoder_device, width, height, steps, tensor_cores, .. } =
            first.parameters.clone();
        let seconds = |wanted: Stage| timed.iter().flat_map(move |sample| sample.seconds(wanted));
        let flop = |stage| match stage {
            Stage::Encode => Some(first.workload.encode_flop),
            Stage::Denoise => first.workload.step_flop.map(|flop| flop * first.workload.steps as u64),
            Stage::Decode => Some(first.workload.decode_flop),
            _ => None,
        };
        // The device is opened once for the process, which only the time to the first image shows.
        let repeated = first.stages.iter().map(|(stage, _)| *stage).filter(|&stage| stage != Stage::OpenDevice);
        let write = Timing::new("write", timed.iter().map(|sample| sample.write), None);
        let stages = repeated.map(|stage| Timing::new(stage, seconds(stage), flop(stage))).chain([write]);
        let step_seconds = seconds(Stage::Denoise).map(|all| all / first.workload.steps as f64);
        let least_free = samples.iter().flat_map(|sample| &sample.free_vram).min();
        Self {
            simulated: cuda::is_simulator(&device),
            cpu_threads: rayon::current_num_threads(),
            repeats: timed.len(),
            repeats_agree: (samples.len() > 1).then(|| samples.iter().all(|sample| sample.digest == first.digest)),
            portable_distance: None,
            tensor_cores,
            first_image_seconds: first.finished_at,
            stages: stages.collect(),
            step: Timing::new("step", step_seconds, first.workload.step_flop),
            total: Timing::new("total", timed.iter().map(|sample| sample.total), None),
            peak_bytes: first.workload.peak.0,
            streamed_bytes: first.workload.streamed.0,
            vram_peak_bytes: first.free_vram.first().zip(least_free).map(|(before, least)| before.0 - least.0),
            host_peak_bytes: process::peak_resident().map(|bytes| bytes.0),
            version,
            model,
            synthetic,
            device,
            text_encoder_device,
            width,
            height,
            steps,
            warmup,
        }
    }

    fn table(&self) -> String {
        let Self { model, device, width, height, steps, warmup, repeats, cpu_threads, .. } = self;
        let threads = if *cpu_threads == 1 { "1 CPU thread".into() } else { format!("{cpu_threads} CPU threads") };
        let mut lines = vec![format!("{model}, {width}x{height}, {steps} steps, on {device}, with {threads}")];
        let simulated = "THIS GPU IS SIMULATED: the times are the simulator's, and say nothing about a real card";
        lines.extend(self.simulated.then(|| simulated.into()));
        lines.push(format!("median of {repeats} renders, after {warmup} to warm up"));
        lines.push(format!("{:<14}{:>10}{:>10}{:>10}{:>10}", "", "seconds", "min", "max", "TFLOP/s"));
        for Timing { name, times, tflop_per_second, .. } in self.stages.iter().chain([&self.total, &self.step]) {
            let Times { seconds, min_seconds, max_seconds } = times;
            let rate = tflop_per_second.map(|rate| format!("{rate:>10.3}")).unwrap_or_default();
            lines.push(format!("{name:<14}{seconds:>10.4}{min_seconds:>10.4}{max_seconds:>10.4}{rate}"));
        }
        lines.push(format!("\n{:<34}{:.3} s", "process start to first image", self.first_image_seconds));
        let size = |bytes| ByteSize(bytes).to_string();
        let cores = Vec::from_iter(self.tensor_cores.iter().map(|(work, opcode)| format!("{work} by {opcode}")));
        let agree = self.repeats_agree.map(|agree| if agree { "yes" } else { "NO" }.into());
        for (name, finding) in [
            ("peak weights and workspace", Some(size(self.peak_bytes))),
            ("streamed each step", Some(size(self.streamed_bytes))),
            ("peak VRAM past the context", self.vram_peak_bytes.map(size)),
            ("peak host memory", self.host_peak_bytes.map(size)),
            ("tensor cores", (!cores.is_empty()).then(|| cores.join(", "))),
            ("every render has the same pixels", agree),
            ("latent's distance from mma.sync", self.portable_distance.map(|share| format!("{:.3}%", 100.0 * share))),
        ] {
            lines.extend(finding.map(|finding| format!("{name:<34}{finding}")));
        }
        lines.join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_distance_is_relative_to_the_length_of_the_reference() {
        assert_eq!(distance(&[3.0, 5.0], &[3.0, 4.0]), 0.2);
    }

    #[test]
    fn a_timing_is_the_median_and_its_rate_follows() {
        let timing = Timing::new("odd", [9.0, 1.0, 2.0].into_iter(), Some(3_000_000_000_000));
        assert_eq!((timing.times.seconds, timing.times.min_seconds, timing.times.max_seconds), (2.0, 1.0, 9.0));
        assert_eq!(timing.tflop_per_second, Some(1.5));
        assert_eq!(Timing::new("even", [4.0, 1.0, 2.0, 9.0].into_iter(), None).times.seconds, 3.0);
    }
}
