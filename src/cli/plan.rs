//! `fluxcore plan`.

use super::args::PlanArgs;
use super::{config, console};
use crate::engine::plan::{MemoryBudget, PlanReport};
use crate::flux::models::demo;
use crate::io::Ram;
use crate::tensor::Device;
use crate::tensor::cuda::{Dispatcher, Gpu, GpuSpec, Native};
use crate::{ByteSize, DeviceChoice, Engine, Error, Request, Result, Switch};

pub fn plan(args: PlanArgs) -> Result<()> {
    let (mut request, mut options) = args.render.resolve(&args.model, demo::EXAMPLE)?;
    (request.batch, options.memory.renders_once) = (args.batch, args.batch == 1);
    config::prefer(&mut request);
    request.filler_tokens = args.text_tokens.min(Request::MAX_PROMPT_BYTES);
    match options.device {
        DeviceChoice::Cpu if args.vram.is_none() && args.card.is_none() => {
            let cause = "the device is the CPU, and a plan is for a GPU";
            return Err(Error::request(cause).and("Give its size, as in --vram 24GB"));
        }
        DeviceChoice::Auto | DeviceChoice::Cpu => options.device = DeviceChoice::Cuda(0),
        DeviceChoice::Cuda(_) => {}
    }
    let ram = args.ram.map_or_else(Ram::now, |size| Ram { total: size.0, available: size.0 });
    let named = |name: &String| GpuSpec::known().find(|card| card.0.eq_ignore_ascii_case(name));
    let card = args.card.as_ref().and_then(named);
    let mut device = None;
    let mut report = Engine::new(options.clone()).plan(&request, |engine| {
        if let Some(size) = args.vram.or(card.map(|(.., size)| size)) {
            // Cards whose MMAs run at full rate need the most scratch.
            let spec = card.map_or_else(|| GpuSpec::named("l40s"), |card| card.1);
            let native = Native::of(spec.capability).filter(|_| options.kernels.native != Switch::Off);
            let dispatcher = Dispatcher { native, paths: options.kernels.paths(), ..Dispatcher::new(spec) };
            return Ok((MemoryBudget::of_card(size, ram, &options.memory), dispatcher));
        }
        let unknown = |error| Error::request(format_args!("give the card's size, as in --vram 24GB: {error}"));
        Gpu::first().map_err(unknown)?;
        let gpu = engine.executor.device().map_err(unknown)?.as_gpu().expect("one was asked for");
        device = Some(gpu.name().to_owned());
        Ok((MemoryBudget::on(gpu, ram, &options.memory)?, gpu.dispatcher().clone()))
    })?;
    report.device = device;
    if !args.launches {
        report.launches.clear();
    }
    if args.json { console::print_json(&report) } else { console::print(&console::escaped(&table(&report))) }
}

fn table(plan: &PlanReport) -> String {
    let PlanReport { model, width, height, steps, .. } = plan;
    let fits = if plan.fits { "fits" } else { "does not fit" };
    let mut lines = vec![format!("{model}, {width}x{height}, {steps} steps: {fits}")];
    lines.extend(plan.estimated.then(|| "Some files are not downloaded, so their sizes are estimated.".into()));
    lines.push(String::new());
    for (name, bytes) in [
        ("VRAM to spend", plan.budget_bytes),
        ("peak", plan.peak_bytes),
        ("  encoding, alone", plan.encode_peak_bytes),
        ("  denoising", plan.denoise_peak_bytes),
        ("  decoding", plan.decode_peak_bytes),
        ("resident weights", plan.resident_bytes),
        ("streamed each step", plan.streamed_bytes),
        ("  from disk", plan.streamed_from_disk_bytes),
        ("  each of two slots", plan.slot_bytes),
        ("denoising workspace", plan.denoise_workspace_bytes),
        ("decoding workspace", plan.decode_workspace_bytes),
        ("page-locked RAM", plan.host_bytes),
    ] {
        lines.push(format!("{name:<22}{:>10}", ByteSize::from(bytes).to_string()));
    }
    let (flop, launches) = (plan.flop_per_step as f64 / 1e12, plan.launches_per_step);
    lines.push(format!("\na step is {flop:.2} TFLOP in {launches} launches"));
    for kind in &plan.launches {
        let gemm = kind.product.map(|[m, n, k]| format!("{m} x {n} x {k}")).unwrap_or_default();
        let (kernel, count, blocks, fill) = (&kind.kernel, kind.count, kind.blocks, 100.0 * kind.fill);
        lines.push(format!("{count:>5} {kernel:<36}{gemm:<22}{blocks:>7} blocks fill {fill:3.0}% of the SMs"));
    }
    lines.extend(plan.guidance_passes.iter().map(|passes| format!("guidance takes {passes}")));
    lines.extend(plan.decisions.iter().cloned());
    let tiled = |[w, h]: [_; 2]| format!("the image is decoded in tiles of {w}x{h}, which changes it a little");
    lines.extend(plan.vae_tile.map(tiled));
    lines.extend(plan.problem.iter().map(|problem| format!("\n{problem}")));
    lines.join("\n")
}
