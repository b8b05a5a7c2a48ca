//! From a job to a program that is ready to denoise: planning, encoding and loading.

use std::sync::mpsc;
use std::thread;

use super::devices::{Devices, Placement};
use super::encodings::{Encoded, Key};
use super::images::check_finite;
use super::kept::{Kept, Network};
use super::plan::{RenderPlan, Room};
use super::progress::Reporter;
use super::{Job, Stage, lock};
use crate::flux::vae::Encoder;
use crate::graph::{Depot, Home, Plan, Program};
use crate::tensor::{ByteSize, Device};
use crate::{Error, ErrorKind, Result, Switch};

/// What is left to know once the kept image network has a program that is ready to denoise.
pub struct Loaded {
    pub plan: RenderPlan,
    /// The tokens of the picture to start from.
    pub source: Option<Vec<f32>>,
}

pub struct Loading<'a, 'r> {
    job: &'a Job<'a>,
    devices: &'a Devices,
    /// The same, with only the kernels that have passed the self-check.
    on: Placement,
    reporter: &'a mut Reporter<'r>,
    /// What was cached, or has been encoded since. A second try does not encode it again.
    text: Option<Encoded>,
    pictures: Vec<Option<Encoded>>,
}

impl<'a, 'r> Loading<'a, 'r> {
    pub fn new(job: &'a Job<'a>, devices: &'a Devices, reporter: &'a mut Reporter<'r>) -> Self {
        let mut cache = lock(&job.engine.encodings);
        let text = cache.get(&Key::of_text(&job.checked.model.text, &job.checked.adapters.text));
        let cached = |pixels| cache.get(&Key::of_picture(job.checked.model.encoder.as_ref()?, pixels));
        let pictures = job.checked.pictures.all.iter().map(cached).collect();
        Self { job, devices, on: devices.placement.clone(), reporter, text, pictures }
    }

    /// An allocation can fail though the plan fitted, as when another process takes memory. Then a smaller plan is tried.
    pub fn run(mut self, kept: &mut Kept) -> Result<Loaded> {
        let (job, mut failed) = (self.job, None);
        let (options, backends) = (&job.engine.options.memory, [self.on.text.backend(), self.on.image.backend()]);
        loop {
            let mut room = Room::after(kept, &*self.on.image, options)?;
            (room.is_encoded, room.has_latents) = (self.text.is_some(), self.pictures.iter().all(Option::is_some));
            room.has_encoded = kept.has_run(&job.checked.model.text);
            if let Some(peak) = failed {
                let whole = job.planner(&room, &backends).least_without_tiles();
                room.shrink_below(peak, whole);
            }
            let plan = job.planner(&room, &backends).plan();
            if let Some(refusal) = plan.refusal {
                return Err(refusal);
            }
            plan.decisions.iter().for_each(|decision| log::info!("{decision}"));
            kept.make_room(&plan, &job.checked.model.text, options.io_uring != Switch::Off);
            kept.budget = room.vram;
            match self.check_and_load(&plan, kept) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && room.vram.is_some() => {
                    log::warn!("planning again, with less than {}: {error}", ByteSize::from(plan.peak()));
                    kept.free_workspaces();
                    failed = Some(plan.peak());
                }
                outcome => {
                    let source = self.pictures.iter().flatten().next().filter(|_| job.checked.pictures.has_source);
                    let source = source.map(|tokens| bytemuck::pod_collect_to_vec(&tokens[0]));
                    return outcome.map(|()| Loaded { plan, source });
                }
            }
        }
    }

    fn check_and_load(&mut self, plan: &RenderPlan, kept: &mut Kept) -> Result<()> {
        self.on = self.devices.check(plan)?;
        let loaded = self.encode_and_load(plan, kept).and_then(|()| self.prepare(plan, &mut kept.image));
        loaded.map_err(|error| self.devices.explain(error, plan))
    }

    /// What fits beside the encoders loads while they run.
    fn encode_and_load(&mut self, plan: &RenderPlan, Kept { text, pictures, image, .. }: &mut Kept) -> Result<()> {
        let (device, image_plan, reused) = (&*self.on.image.clone(), &plan.image_plan, image.weights().loaded_bytes());
        if reused > 0 && device.stream().is_some() {
            let rest = if image.has_program() { ", with their workspace and graphs" } else { "" };
            log::info!("reusing {} of resident weights{rest}: the files have not changed", ByteSize::from(reused));
        }
        // A program that is kept has all its weights.
        let mut image = (!image.has_program()).then(|| image.unload());
        image.iter_mut().try_for_each(|image| image.reserve(device, image_plan, &plan.early))?;
        thread::scope(|scope| {
            let (progress, heard) = mpsc::channel();
            let stopped = || Error::new(ErrorKind::Cancelled, "the load was stopped");
            let load = move |image: &mut Depot| image.load(device, |done| progress.send(done).map_err(|_| stopped()));
            let early = scope.spawn(move || image.as_deref_mut().map_or(Ok(()), load).map(|()| image));
            if let Some((_, plan)) = plan.pictures.first().filter(|_| self.pictures.contains(&None)) {
                // The plan counts the VAE's encoder beside the text encoder, where a later render finds it.
                pictures.reserve(device, plan, &Vec::from_iter(plan.resident()))?;
                pictures.load(device, |_| Ok(()))?;
            }
            self.encode_text(plan, text)?;
            self.encode_pictures(plan, pictures)?;
            self.reporter.stage(Stage::LoadModel, image_plan.total(Home::Device), |advance| {
                heard.into_iter().try_for_each(|done| advance(reused + done))?;
                let image = early.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                let Some(image) = image else { return advance(reused) };
                let loaded = image.loaded_bytes();
                image.reserve(device, image_plan, &Vec::from_iter(image_plan.resident()))?;
                image.load(device, |done| advance(loaded + done))
            })
        })
    }

    fn encode_text(&mut self, plan: &RenderPlan, network: &mut Network) -> Result<()> {
        if self.text.is_some() {
            return Ok(());
        }
        let (text, text_plan, device) = (&plan.text, &plan.text_plan, &*self.on.text);
        self.reporter.stage(Stage::LoadEncoder, text_plan.total(Home::Device), |advance| {
            if !network.has_program() {
                load(device, text_plan, network.unload(), advance)?;
            }
            network.compile(device, &text.graph, text_plan).map(drop)
        })?;
        let program = network.program();
        let streamed = text_plan.total(Home::Host) + text_plan.total(Home::Disk);
        let outcome = self.reporter.stage(Stage::Encode, streamed, |advance| {
            program.run_reporting(text.encode, advance)?;
            let read =
                |view| check_finite(&program.read_values(view)?, "text encoder").and_then(|()| program.read(view));
            text.conditioning.views().map(read).collect()
        });
        if !plan.keeps_text_workspace() {
            network.unload().trim(text_plan, &plan.lasting_text());
        }
        self.text = Some(remember(
            self.job,
            Key::of_text(&self.job.checked.model.text, &self.job.checked.adapters.text),
            outcome?,
        ));
        Ok(())
    }

    fn encode_pictures(&mut self, plan: &RenderPlan, depot: &mut Depot) -> Result<()> {
        let (job, device) = (self.job, &*self.on.image);
        let each = self.pictures.iter_mut().zip(&job.checked.pictures.all).zip(&plan.pictures);
        let missing = Vec::from_iter(each.filter(|((encoded, _), _)| encoded.is_none()));
        let Some(encoder) = job.checked.model.encoder.as_ref().filter(|_| !missing.is_empty()) else { return Ok(()) };
        self.reporter.stage(Stage::EncodePictures, missing.len(), |advance| {
            for (done, ((encoded, pixels), (picture, plan))) in (1..).zip(missing) {
                load(device, plan, depot, |_| Ok(()))?;
                let mut program = Program::new(device, &picture.graph, plan, depot)?;
                program.write(picture.pixels, &Encoder::input(&pixels.rgb))?;
                program.run(picture.encode)?;
                let tokens = encoder.tokens(&program.read_values(picture.latent)?, pixels.grid);
                *depot = program.unload();
                check_finite(&tokens, "VAE's encoder")?;
                *encoded = Some(remember(
                    job,
                    Key::of_picture(encoder, pixels),
                    [bytemuck::cast_slice(&tokens).to_vec()].into(),
                ));
                advance(done)?;
            }
            Ok(())
        })
    }

    fn prepare(&mut self, plan: &RenderPlan, network: &mut Network) -> Result<()> {
        let (device, image) = (&*self.on.image, &plan.image);
        self.reporter.stage(Stage::Prepare, 1, |advance| {
            let program = network.compile(device, &image.graph, &plan.image_plan)?;
            let pictures = image.references.iter().copied().chain(image.inpainting.map(|inpainting| inpainting.source));
            let encoded = self.text.iter().chain(self.pictures.iter().flatten()).flat_map(|encoded| encoded.iter());
            for (view, bytes) in image.conditioning.views().chain(pictures).zip(encoded) {
                program.write(view, bytes)?;
            }
            if let Some((inpainting, mask)) = image.inpainting.zip(self.job.checked.pictures.mask.as_deref()) {
                program.write(inpainting.mask, bytemuck::cast_slice(mask))?;
            }
            program.write(image.times, &plan.sampling.times(0).bytes())?;
            program.run_reporting(image.prepare, |_| advance(0))?;
            device.synchronize()
        })
    }
}

fn load(device: &dyn Device, plan: &Plan, depot: &mut Depot, loaded: impl FnMut(usize) -> Result<()>) -> Result<()> {
    depot.reserve(device, plan, &Vec::from_iter(plan.resident()))?;
    depot.load(device, loaded)
}

fn remember(job: &Job, key: Key, encoded: Encoded) -> Encoded {
    lock(&job.engine.encodings).insert(key, encoded.clone(), job.engine.options.memory.prompt_cache);
    encoded
}
