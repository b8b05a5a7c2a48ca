//! The denoising loop, and the decode that follows it.

use super::devices::{DeviceMap, Devices};
use super::load::{Loaded, Loading, check_finite, non_finite};
use super::preview::Previewer;
use super::resident::ResidentGuard;
use super::{Executor, Reporter};
use crate::base::RENDER_LOG;
use crate::engine::plan::RenderPlan;
use crate::engine::resolve::ResolvedRequest;
use crate::flux::models::pipeline::ImageGraph;
use crate::flux::models::{Sampling, noise};
use crate::flux::nn::transformer::StepCache;
use crate::flux::nn::vae;
use crate::graph::{Phase, Program, Segment};
use crate::tensor::View;
use crate::tensor::cuda::Dispatcher;
use crate::{AttentionPath, ConvPath, Image, Parameters, Precision, Preview, Progress, Result, Stage};

/// A request whose model is loaded. Dropping it hands the weights back to the executor.
pub struct Denoiser<'a> {
    executor: &'a Executor,
    devices: &'a Devices,
    reporter: Reporter<'a>,
    /// What receives a preview after each step. Without it, the latent stays on the device until the last.
    pub on_preview: Option<Box<dyn FnMut(Preview) + 'a>>,
    pub plan: RenderPlan,
    /// The window of steps whose modulation has been computed.
    window: usize,
    /// The tokens of the picture to start from.
    source: Option<Vec<f32>>,
    guard: ResidentGuard<'a>,
    request: ResolvedRequest,
}

impl<'a> Denoiser<'a> {
    /// Plans the memory, encodes the prompt and the pictures, and loads the model.
    pub fn load(executor: &'a Executor, mut request: ResolvedRequest, mut reporter: Reporter<'a>) -> Result<Self> {
        let devices = reporter.stage(Stage::OpenDevice, 1, |_| executor.devices())?;
        devices.map.image.check_precision(request.sampling.precision)?;
        request.model.inputs.check_unchanged()?;

        let mut guard = ResidentGuard::new(&executor.resident, &executor.options.memory);
        let loaded = Loading::new(executor, &request, devices, &mut reporter).run(&mut guard.resident);
        let Loaded { plan, source } = request.conclude(loaded)?;
        record_devices(&mut request.parameters, &devices.map, plan.sampling);
        if let Some(branches) = plan.sampling.branches {
            reporter.send(Progress::Guided { branches })?;
        }
        guard.keeps_programs =
            executor.options.memory.expects_more() && (devices.map.image.as_gpu().is_some() || plan.keeps_workspaces);
        Ok(Self { executor, devices, reporter, on_preview: None, plan, window: 0, source, guard, request })
    }

    pub fn render(&mut self, index: u32) -> Result<Image> {
        // It stays off if the render fails or panics.
        let keeps_programs = std::mem::take(&mut self.guard.keeps_programs);
        let image = self.denoise_and_decode(index).map_err(|error| self.devices.explain(error, &self.plan));
        self.request.conclude(image).inspect(|_| self.guard.keeps_programs = keeps_programs)
    }

    fn denoise_and_decode(&mut self, index: u32) -> Result<Image> {
        let Self { reporter, devices, plan: RenderPlan { image, sampling, .. }, source, guard, .. } = self;
        let (device, program) = (&devices.map.image, guard.resident.image.program());
        let mut parameters = self.request.parameters.clone();
        parameters.seed = parameters.seed.wrapping_add(index.into());

        let (steps, mut skipped) = (sampling.steps, 0);
        reporter.stage(Stage::Denoise, steps, |advance| {
            let mut latent = noise::latent(sampling.spec.patch, parameters.seed, sampling.grid, image.latent.cols);
            if let Some(inpainting) = image.inpainting {
                program.write(inpainting.noise, bytemuck::cast_slice(&latent))?;
            }
            let level = sampling.sigmas[0];
            for (x, source) in latent.iter_mut().zip(source.iter().flatten()) {
                *x = level * *x + (1.0 - level) * source;
            }
            program.write(image.latent, bytemuck::cast_slice(&latent))?;
            for &kept in image.cache.iter().flat_map(|cache| &cache.kept) {
                program.write(kept, &vec![0; kept.rows * kept.row_bytes()])?;
            }
            let decoder = &self.request.model.decoder;
            let mut previews = self.on_preview.as_mut().map(|show| (show, Previewer::new(decoder, sampling, latent)));
            for step in 0..steps {
                let window = step / sampling.window;
                if std::mem::replace(&mut self.window, window) != window {
                    program.write(image.times, &sampling.times(window).bytes())?;
                    program.run(image.prepare)?;
                }
                for input in &image.schedule {
                    program.copy(input.row(step), input.current)?;
                }
                program.run_phases(image.step, |phase| match phase {
                    Phase::Control(index) => self.request.conditioning.controls(index, step),
                    _ => phase == Phase::Opening,
                })?;
                if let Some((cache, threshold)) = image.cache.as_ref().zip(sampling.step_cache) {
                    skipped += usize::from(finish_or_skip(program, image.step, cache, threshold)?);
                }
                if step + 1 < steps.min((window + 1) * sampling.window) {
                    program.prefetch(image.step)?;
                }
                // The host waits between steps, so that progress is true and a cancellation takes effect.
                device.synchronize()?;
                self.request.model.inputs.check_unchanged()?;
                if self.executor.options.check_each_step {
                    let network = format!("transformer, in step {} of {steps},", step + 1);
                    check_finite(&program.read_values(image.latent)?, &network)?;
                }
                advance(step + 1)?;
                if let Some((show, previewer)) = &mut previews {
                    show(previewer.after(step + 1, program.read_values(image.latent)?)?);
                }
            }
            check_finite(&program.read_values(image.latent)?, "transformer")
        })?;
        if image.cache.is_some() {
            log::info!(target: RENDER_LOG, "the step cache skipped {skipped} of {steps} steps");
        }

        let rgb = reporter.stage(Stage::Decode, 1, |_| match sampling.tile {
            None => decode(program, image),
            Some(tile) => vae::decode_in_tiles(&program.read(image.latent)?, sampling.grid, tile, |latent| {
                program.write(image.decoded, latent)?;
                decode(program, image)
            }),
        })?;
        Ok(Image::new(self.request.canvas.crop(rgb), self.request.paste_back.clone(), parameters))
    }

    /// Returns the latent of the last image.
    pub fn latent(&mut self) -> Result<Vec<f32>> {
        self.guard.resident.image.program().read_values(self.plan.image.latent)
    }
}

/// Adds what depends on the devices and the plan to an image's record.
fn record_devices(parameters: &mut Parameters, DeviceMap { text, image }: &DeviceMap, sampling: Sampling) {
    (parameters.device, parameters.text_encoder_device) = (image.name().into(), text.name().into());
    if let Some(dispatcher @ Dispatcher { paths, .. }) = image.as_gpu().map(|gpu| gpu.dispatcher()) {
        parameters.tensor_cores = dispatcher.instructions(sampling.precision, sampling.has_int8_attention);
        if !parameters.tensor_cores.is_empty() {
            let each = parameters.tensor_cores.iter().map(|(work, instruction)| format!("{work} by {instruction}"));
            log::info!(target: RENDER_LOG, "tensor cores: {}", Vec::from_iter(each).join(", "));
        }
        parameters.attention = (paths.attention != AttentionPath::default()).then_some(paths.attention);
        parameters.conv = (paths.conv != ConvPath::default()).then_some(paths.conv);
    }
    parameters.precision = (sampling.precision != Precision::Exact).then_some(sampling.precision);
    if sampling.has_int8_attention {
        parameters.attention = Some(AttentionPath::Int8);
    }
    parameters.vae_tile = sampling.tile.map(|tile| tile.pixels().map(|side| side as u32));
    if let Some([width, height]) = parameters.vae_tile {
        log::warn!("VRAM is too short to decode the image whole. Tiles of {width}x{height} change it a little");
    }
}

/// Runs the rest of a step that has opened, and says whether it left out the blocks after the first.
fn finish_or_skip(program: &mut Program, step: Segment, cache: &StepCache, threshold: f32) -> Result<bool> {
    let total = |row: usize| -> Result<f64> {
        let of_prompt = |view: &View| Ok(program.read_values(view.row(row))?.into_iter().map(f64::from).sum::<f64>());
        cache.distances.iter().map(of_prompt).sum()
    };
    let skips = total(0)? < f64::from(threshold) * total(1)?;
    program.run_phases(step, |phase| phase == Phase::Closing || phase == Phase::Optional && !skips)?;
    Ok(skips)
}

fn decode(program: &mut Program, image: &ImageGraph) -> Result<Vec<u8>> {
    program.run(image.decode)?;
    let marked = program.read(image.pixels)?;
    let pixels = marked.as_chunks::<4>().0;
    if pixels.iter().any(|pixel| pixel[3] == 0) {
        return Err(non_finite("VAE"));
    }
    Ok(Vec::from_iter(pixels.iter().map(|&[r, g, b, _]| [r, g, b])).into_flattened())
}
