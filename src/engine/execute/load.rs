//! From a job to a program that is ready to denoise: planning, encoding and loading.

use std::sync::mpsc;
use std::thread;

use super::devices::{DeviceMap, Devices};
use super::encodings::{Encoded, Key};
use super::reporter::Advance;
use super::resident::{ResidentNetwork, ResidentWeights};
use super::{Executor, Reporter};
use crate::base::{RENDER_LOG, lock};
use crate::engine::plan::{Backends, MemoryBudget, Planner, RenderPlan};
use crate::engine::resolve::ResolvedRequest;
use crate::flux::models::Condition;
use crate::flux::nn::vae::Encoder;
use crate::graph::{Placement, Plan, Program, WeightCache};
use crate::tensor::Device;
use crate::{ByteSize, Error, ErrorKind, Result, Stage, Switch};

/// The result of loading, besides the image network's program, which is then ready to denoise.
pub struct Loaded {
    pub plan: RenderPlan,
    /// The tokens of the picture to start from.
    pub source: Option<Vec<f32>>,
}

pub struct Loading<'a, 'r> {
    executor: &'a Executor,
    request: &'a ResolvedRequest,
    devices: &'a Devices,
    /// The devices, with only the kernels that have passed the self-check.
    on: DeviceMap,
    reporter: &'a mut Reporter<'r>,
    /// The encodings that were cached, or have been made since. A second try does not make them again.
    text: Option<Encoded>,
    pictures: Vec<Option<Encoded>>,
}

impl<'a, 'r> Loading<'a, 'r> {
    pub fn new(
        executor: &'a Executor,
        request: &'a ResolvedRequest,
        devices: &'a Devices,
        reporter: &'a mut Reporter<'r>,
    ) -> Self {
        let mut cache = lock(&executor.encodings);
        let text = cache.get(&Key::of_text(&request.model.text, &request.adapters.text));
        let cached = |pixels| cache.get(&Key::of_picture(request.model.encoder.as_ref()?, pixels));
        let pictures = request.conditioning.pictures().map(cached).collect();
        Self { executor, request, devices, on: devices.map.clone(), reporter, text, pictures }
    }

    /// Plans and loads. If an allocation fails even so, as when another process takes memory, it tries a smaller plan.
    pub fn run(mut self, resident: &mut ResidentWeights) -> Result<Loaded> {
        let (request, options, mut failed) = (self.request, &self.executor.options.memory, None);
        let backends = &Backends { text: self.on.text.backend(), image: self.on.image.backend() };
        loop {
            let mut budget = MemoryBudget::after(resident.held(), &*self.on.image, options)?;
            (budget.is_encoded, budget.has_latents) = (self.text.is_some(), self.pictures.iter().all(Option::is_some));
            budget.has_encoded = resident.has_run(&request.model.text);
            if let Some(peak) = failed {
                let whole = Planner::new(request, options, &budget, backends).least_without_tiles();
                budget.shrink_below(peak, whole);
            }
            let plan = Planner::new(request, options, &budget, backends).plan();
            if let Some(refusal) = plan.refusal {
                return Err(refusal);
            }
            plan.decisions.iter().for_each(|decision| log::info!(target: RENDER_LOG, "{decision}"));
            resident.evict_for(&plan, &request.model.text, options.io_uring != Switch::Off);
            resident.budget = budget.vram;
            match self.check_and_load(&plan, resident) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && budget.vram.is_some() => {
                    log::warn!("planning again, with less than {}: {error}", ByteSize::from(plan.peak()));
                    resident.free_workspaces();
                    failed = Some(plan.peak());
                }
                outcome => return outcome.map(|source| Loaded { plan, source }),
            }
        }
    }

    fn check_and_load(&mut self, plan: &RenderPlan, resident: &mut ResidentWeights) -> Result<Option<Vec<f32>>> {
        self.on = self.devices.check(plan)?;
        let loaded = self.encode_and_load(plan, resident).and_then(|()| self.prepare(plan, &mut resident.image));
        loaded.map_err(|error| self.devices.explain(error, plan))
    }

    /// Encodes the inputs and loads the image network. The weights that fit beside the encoders load while those run.
    fn encode_and_load(&mut self, plan: &RenderPlan, resident: &mut ResidentWeights) -> Result<()> {
        let ResidentWeights { text, pictures, image, .. } = resident;
        let (device, image_plan, reused) = (&*self.on.image.clone(), &plan.image_plan, image.weights().loaded_bytes());
        if reused > 0 && device.stream().is_some() {
            let rest = if image.has_program() { ", with their workspace and graphs" } else { "" };
            let size = ByteSize::from(reused);
            log::info!(target: RENDER_LOG, "reusing {size} of resident weights{rest}: the files have not changed");
        }
        // A program that is kept has all its weights.
        let mut image = (!image.has_program()).then(|| image.unload());
        image.iter_mut().try_for_each(|image| image.reserve(device, image_plan, &plan.preloaded))?;
        thread::scope(|scope| {
            let (progress, received) = mpsc::channel();
            let stopped = || Error::new(ErrorKind::Cancelled, "the load was stopped");
            let report = move |done| progress.send(done).map_err(|_| stopped());
            let preload = move |image: &mut WeightCache| image.load(device, report);
            let preloaded = scope.spawn(move || image.as_deref_mut().map_or(Ok(()), preload).map(|()| image));
            if let Some((_, plan)) = plan.pictures.first().filter(|_| self.pictures.contains(&None)) {
                // The plan counts the VAE's encoder beside the text encoder, where a later render finds it.
                load(device, plan, pictures, &mut |_| Ok(()))?;
            }
            self.encode_text(plan, text)?;
            self.encode_pictures(plan, pictures)?;
            self.reporter.stage(Stage::LoadModel, image_plan.total(Placement::Device), |advance| {
                received.into_iter().try_for_each(|done| advance(reused + done))?;
                let image = preloaded.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                let Some(image) = image else { return advance(reused) };
                let loaded = image.loaded_bytes();
                load(device, image_plan, image, &mut |done| advance(loaded + done))
            })
        })
    }

    fn encode_text(&mut self, plan: &RenderPlan, network: &mut ResidentNetwork) -> Result<()> {
        if self.text.is_some() {
            return Ok(());
        }
        let (text, text_plan, device) = (&plan.text, &plan.text_plan, &*self.on.text);
        self.reporter.stage(Stage::LoadEncoder, text_plan.total(Placement::Device), |advance| {
            if !network.has_program() {
                load(device, text_plan, network.unload(), advance)?;
            }
            network.compile(device, &text.graph, text_plan).map(drop)
        })?;
        let program = network.program();
        let streamed = text_plan.total(Placement::Host) + text_plan.total(Placement::Disk);
        let outcome = self.reporter.stage(Stage::Encode, streamed, |advance| {
            program.run_reporting(text.encode, advance)?;
            let read =
                |view| check_finite(&program.read_values(view)?, "text encoder").and_then(|()| program.read(view));
            text.text.views().map(read).collect()
        });
        if !plan.keeps_text_workspace() {
            network.unload().trim(text_plan, &plan.persistent_text());
        }
        let key = Key::of_text(&self.request.model.text, &self.request.adapters.text);
        self.text = Some(cache_encoding(self.executor, key, outcome?));
        Ok(())
    }

    fn encode_pictures(&mut self, plan: &RenderPlan, cache: &mut WeightCache) -> Result<()> {
        let (request, device) = (self.request, &*self.on.image);
        let each = self.pictures.iter_mut().zip(request.conditioning.pictures()).zip(&plan.pictures);
        let missing = Vec::from_iter(each.filter(|((encoded, _), _)| encoded.is_none()));
        let Some(encoder) = request.model.encoder.as_ref().filter(|_| !missing.is_empty()) else { return Ok(()) };
        self.reporter.stage(Stage::EncodePictures, missing.len(), |advance| {
            for (done, ((encoded, pixels), (picture, plan))) in (1..).zip(missing) {
                load(device, plan, cache, &mut |_| Ok(()))?;
                let mut program = Program::new(device, &picture.graph, plan, cache)?;
                program.write(picture.pixels, &Encoder::input(&pixels.rgb, &pixels.holes))?;
                program.run(picture.encode)?;
                let tokens = encoder.tokens(&program.read_values(picture.latent)?, pixels.grid);
                *cache = program.unload();
                check_finite(&tokens, "VAE's encoder")?;
                let bytes = [bytemuck::cast_slice(&tokens).to_vec()].into();
                *encoded = Some(cache_encoding(self.executor, Key::of_picture(encoder, pixels), bytes));
                advance(done)?;
            }
            Ok(())
        })
    }

    /// Returns the tokens of the picture to start from.
    fn prepare(&mut self, plan: &RenderPlan, network: &mut ResidentNetwork) -> Result<Option<Vec<f32>>> {
        let (device, image) = (&*self.on.image, &plan.image);
        self.reporter.stage(Stage::Prepare, 1, |advance| {
            let program = network.compile(device, &image.graph, &plan.image_plan)?;
            let text = self.text.iter().flat_map(|encoded| encoded.iter());
            image.text.views().zip(text).try_for_each(|(view, bytes)| program.write(view, bytes))?;
            let (mut pictures, mut source) = (self.pictures.iter().flatten(), None);
            for (condition, view) in self.request.conditioning.0.iter().zip(&image.inputs) {
                let bytes = match condition {
                    Condition::Text(_) => continue,
                    Condition::Mask(mask) | Condition::Holes(mask) => bytemuck::cast_slice(mask),
                    _ => &pictures.next().expect("each is encoded")[0][..],
                };
                view.map_or(Ok(()), |view| program.write(view, bytes))?;
                source =
                    matches!(condition, Condition::Source(_)).then(|| bytemuck::pod_collect_to_vec(bytes)).or(source);
            }
            program.write(image.times, &plan.sampling.times(0).bytes())?;
            program.run_reporting(image.prepare, |_| advance(0))?;
            if let Some(segment) = image.references {
                let digests = Vec::from_iter(self.request.conditioning.references().map(|pixels| pixels.digest));
                if std::mem::take(&mut network.references) == digests {
                    log::info!(target: RENDER_LOG, "reusing the references' keys and values: the pictures have not changed");
                } else {
                    network.program().run_reporting(segment, |_| advance(0))?;
                }
                network.references = digests;
            }
            device.synchronize().map(|()| source)
        })
    }
}

pub fn load(device: &dyn Device, plan: &Plan, cache: &mut WeightCache, loaded: &mut Advance) -> Result<()> {
    cache.reserve(device, plan, &Vec::from_iter(plan.resident()))?;
    cache.load(device, loaded)
}

fn cache_encoding(executor: &Executor, key: Key, encoded: Encoded) -> Encoded {
    lock(&executor.encodings).insert(key, encoded.clone(), executor.options.memory.prompt_cache);
    encoded
}

pub fn check_finite(values: &[f32], network: &str) -> Result<()> {
    if values.iter().fold(true, |all, value| all & value.is_finite()) { Ok(()) } else { Err(non_finite(network)) }
}

pub fn non_finite(network: &str) -> Error {
    Error::new(ErrorKind::NonFinite, format_args!("the {network} produced non-finite values, so no image was made"))
}
