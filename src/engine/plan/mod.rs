//! Fits a render into the memory at hand. It touches no device and reads no weights.
//!
//! It gives things up in order of their cost: widened FP8, a resident encoder, the weights that are used once for each
//! request, batched guidance, resident blocks, and last a whole decode, which alone changes the image.

mod host;
mod report;
mod room;

pub use report::PlanReport;
pub use room::Room;

use super::edit::Pictures;
use super::lora::Bound;
use super::{MemoryOptions, Model};
use crate::flux::pipeline::{Branches, ImageGraph, PictureGraph, Sampling, TextGraph};
use crate::flux::{Grid, TOKEN_PIXELS};
use crate::graph::{Graph, Home, Plan};
use crate::tensor::op::Op;
use crate::tensor::{Backend, ByteSize};
use crate::{Error, ErrorKind, Precision, Switch};

/// The sides of the tiles to try, in tokens.
const TILES: [usize; 3] = [48, 32, 16];
/// The shortest window of steps for modulation weights that stream. A longer one copies them less often, but its table
/// pushes out blocks, which each step then copies. For FLUX.1 the sum is least at 28 in Q8_0, and at 39 in BF16.
const STREAMING_WINDOW: usize = 32;

pub struct RenderPlan {
    pub sampling: Sampling,
    pub image: ImageGraph,
    pub image_plan: Plan,
    pub text: TextGraph,
    pub text_plan: Plan,
    /// They share their weights, which stay, and run one at a time.
    pub pictures: Vec<(PictureGraph, Plan)>,
    /// Whether the encoder spends the memory of the device that renders.
    shares_device: bool,
    /// Whether its resident weights stay after the encode.
    is_text_lasting: bool,
    /// The image's bundles that are on the device while the prompt is encoded, and what they take.
    pub early: Vec<usize>,
    early_bytes: usize,
    /// Whether the text's files, and the image's, are read past the page cache.
    pub direct: [bool; 2],
    /// A line for each, with its reason.
    pub decisions: Vec<String>,
    /// If it does not fit. The rest is then the smallest plan there is.
    pub refusal: Option<Error>,
}

impl RenderPlan {
    fn text_peak(&self) -> usize {
        if self.shares_device { self.text_plan.peak() } else { 0 }
    }

    /// Of the encoders alone.
    pub fn encode_peak(&self) -> usize {
        let [weights, workspace] = picture_bytes(&self.pictures);
        weights + self.text_peak().max(self.lasting_text_bytes() + workspace)
    }

    /// What the encoders leave on the device.
    fn lasting_bytes(&self) -> usize {
        self.lasting_text_bytes() + picture_bytes(&self.pictures)[0]
    }

    fn lasting_text_bytes(&self) -> usize {
        if self.shares_device && self.is_text_lasting { self.text_plan.resident_charge() } else { 0 }
    }

    pub fn lasting_text(&self) -> Vec<usize> {
        self.text_plan.resident().filter(|_| self.is_text_lasting).collect()
    }

    /// On the device that renders.
    pub fn peak(&self) -> usize {
        (self.encode_peak() + self.early_bytes).max(self.lasting_bytes() + self.image_plan.peak())
    }

    /// All that the device that renders runs.
    pub fn gpu_ops(&self) -> impl Iterator<Item = &Op> {
        let text = self.shares_device.then_some(&self.text.graph);
        let pictures = self.pictures.iter().map(|(picture, _)| &picture.graph);
        text.into_iter().chain(pictures).chain([&self.image.graph]).flat_map(Graph::all_ops)
    }

    /// What a step copies.
    pub fn streamed(&self) -> usize {
        self.streamed_from(Home::Host) + self.streamed_from(Home::Disk)
    }

    fn streamed_from(&self, home: Home) -> usize {
        self.image_plan.copied_bytes(&self.image.graph, self.image.step, home)
    }
}

/// The weights of the VAE's encoder, and its largest workspace.
fn picture_bytes(pictures: &[(PictureGraph, Plan)]) -> [usize; 2] {
    let each = pictures.iter().map(|(_, plan)| [plan.resident_charge(), plan.peak() - plan.resident_charge()]);
    each.max().unwrap_or_default()
}

/// One way to denoise and decode.
struct Candidate {
    sampling: Sampling,
    image: ImageGraph,
    plan: Plan,
}

impl Candidate {
    fn streamed(&self) -> usize {
        self.plan.copied_bytes(&self.image.graph, self.image.step, Home::Disk)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Planner<'a> {
    pub name: &'a str,
    pub model: &'a Model,
    pub adapters: &'a Bound,
    pub pictures: &'a Pictures,
    pub sampling: Sampling,
    pub options: &'a MemoryOptions,
    pub room: &'a Room,
    /// The text's, and the image's.
    pub backends: &'a [Backend; 2],
}

impl Planner<'_> {
    pub fn plan(self) -> RenderPlan {
        let text = TextGraph::new(self.backends[0].clone(), &self.model.text, &self.adapters.text);
        let (shares_device, mut text_plan) = (self.backends[0] == self.backends[1], Plan::new(&text.graph));
        let is_text_on_gpu = shares_device && self.room.vram.is_some();
        let pictures = self.picture_plans();
        let [picture_weights, picture_workspace] = picture_bytes(&pictures);
        let limit = self.room.vram.unwrap_or(usize::MAX).saturating_sub(picture_weights);

        let may_be_eager =
            is_text_on_gpu && self.options.eager && text_plan.resident_charge() + picture_workspace <= limit;
        let eager = may_be_eager.then(|| self.beside_encoder(&text_plan, limit)).flatten();
        let is_text_lasting = eager.is_some() || !is_text_on_gpu;
        if !is_text_lasting {
            // Each weight is used once, so to stream it costs nothing, and the encoder starts with the first.
            text_plan.stream_all(text.encode);
        }
        let text_peak = if shares_device { text_plan.peak() } else { 0 };
        let Candidate { sampling, image, plan: image_plan } = eager.unwrap_or_else(|| self.best(limit, text_peak));

        let (early, early_bytes) = Default::default();
        let (direct, decisions, refusal) = Default::default();
        let mut plan = RenderPlan {
            sampling,
            image,
            image_plan,
            text,
            text_plan,
            pictures,
            shares_device,
            is_text_lasting,
            early,
            early_bytes,
            direct,
            decisions,
            refusal,
        };
        // With everything cached no encoder runs, and a CPU maps the weights of all.
        let beside = self.room.vram.filter(|_| !(self.room.is_encoded && self.room.has_latents));
        let (early, early_bytes) =
            plan.image_plan.resident_within(beside.unwrap_or(usize::MAX).saturating_sub(plan.encode_peak()));
        (plan.early, plan.early_bytes) = (early, beside.map_or(0, |_| early_bytes));
        if self.room.is_encoded {
            plan.decisions.push("the text encoder is skipped: the prompt is cached".into());
        }
        if let Some(vram) = self.room.vram {
            plan.refusal = (plan.peak() > vram).then(|| self.refusal(&plan, limit));
            self.spend_ram(&mut plan);
        }
        plan
    }

    fn picture_plans(self) -> Vec<(PictureGraph, Plan)> {
        let graphs = self.model.encoder.iter().flat_map(|encoder| {
            self.pictures.all.iter().map(|pixels| PictureGraph::new(self.backends[1].clone(), encoder, pixels.grid))
        });
        graphs.map(|picture| (Plan::new(&picture.graph), picture)).map(|(plan, picture)| (picture, plan)).collect()
    }

    /// The least VRAM that gives the same image as any more would.
    pub fn least_without_tiles(self) -> usize {
        let room = Room { vram: Some(0), vram_source: String::new(), ..*self.room };
        let least = Planner { room: &room, ..self }.plan();
        (least.lasting_bytes() + self.fit(self.sampling, 0).plan.peak()).max(least.encode_peak())
    }

    fn candidate(self, sampling: Sampling, limit: usize) -> Candidate {
        let image = ImageGraph::new(
            self.backends[1].clone(),
            &self.model.transformer,
            &self.model.decoder,
            &self.adapters.image,
            sampling,
        );
        let mut plan = Plan::new(&image.graph);
        let offload = if self.room.vram.is_some() { self.options.offload } else { Switch::Off };
        if offload == Switch::On {
            plan.stream_all(image.prepare);
            plan.stream_all(image.step);
        }
        plan.stream_to_fit(image.prepare, limit);
        if plan.streams(image.prepare) && sampling.windows() > 1 && sampling.window < STREAMING_WINDOW {
            return self.candidate(Sampling { window: STREAMING_WINDOW, ..sampling }, limit);
        }
        if offload == Switch::Auto && !sampling.widens {
            plan.stream_to_fit(image.step, limit);
        }
        Candidate { sampling, image, plan }
    }

    /// With guidance in two passes if only that fits, or if it leaves so much more room that less is copied.
    fn fit(self, sampling: Sampling, limit: usize) -> Candidate {
        let batched = self.candidate(sampling, limit);
        if sampling.branches.is_none() || batched.plan.peak() <= limit && batched.streamed() == 0 {
            return batched;
        }
        let sequential = self.candidate(Sampling { branches: Some(Branches::Sequential), ..sampling }, limit);
        let cost = |candidate: &Candidate| (candidate.plan.peak().max(limit), candidate.streamed());
        if cost(&sequential) < cost(&batched) { sequential } else { batched }
    }

    /// The first that fits, or else the smallest.
    fn best(self, limit: usize, encode_peak: usize) -> Candidate {
        let mut best = self.fit(self.sampling, limit);
        if self.would_widen(&best.plan, &best.image) {
            let widened = self.fit(Sampling { widens: true, ..self.sampling }, limit);
            // It is not worth losing anything else for, or evicting weights for each new prompt.
            let is_free = widened.plan.peak().max(widened.plan.resident_charge() + encode_peak) <= limit
                && widened.sampling.branches == best.sampling.branches
                && !widened.plan.streams(widened.image.prepare);
            // But quantising weights at each use would spend much of what 8 bits gain.
            let is_needed = self.sampling.precision != Precision::Exact && widened.plan.peak() <= limit;
            if is_free || is_needed || self.options.widen_fp8 == Switch::On {
                best = widened;
            }
        }
        let Grid { width, height } = self.sampling.grid;
        for side in TILES.into_iter().filter(|&side| side < width.max(height)) {
            if best.plan.peak() > limit {
                let tile = Some(Grid { width: width.min(side), height: height.min(side) });
                let tiled = self.fit(Sampling { tile, widens: best.sampling.widens, ..self.sampling }, limit);
                best = if tiled.plan.peak() < best.plan.peak() { tiled } else { best };
            }
        }
        best
    }

    /// A few stray matrices in a GGUF file are not worth a second plan.
    fn has_much_to_widen(self, plan: &Plan, image: &ImageGraph) -> bool {
        let all: usize = [Home::Device, Home::Host, Home::Disk].map(|home| plan.bytes(image.step, home)).iter().sum();
        self.sampling.precision != Precision::Exact || plan.widenable_bytes(image.step) > all / 20
    }

    fn would_widen(self, plan: &Plan, image: &ImageGraph) -> bool {
        let is_allowed = self.options.widen_fp8 != Switch::Off && self.options.offload != Switch::On;
        self.room.vram.is_some() && is_allowed && self.has_much_to_widen(plan, image)
    }

    /// With the encoder resident throughout, if that costs the image nothing that `--offload` does not ask for.
    fn beside_encoder(self, text: &Plan, limit: usize) -> Option<Candidate> {
        let best = self.best(limit.checked_sub(text.resident_charge())?, text.peak() - text.resident_charge());
        let fits = (text.resident_charge() + best.plan.peak()).max(text.peak() + best.plan.resident_charge()) <= limit;
        let is_whole = best.sampling.tile.is_none() && (self.options.offload == Switch::On || best.streamed() == 0);
        (fits && is_whole).then_some(best)
    }

    fn refusal(self, plan: &RenderPlan, limit: usize) -> Error {
        let (name, [width, height]) = (self.name, self.sampling.grid.pixels());
        let (needs, card) = (ByteSize::from(plan.peak()), &self.room.vram_source);
        let (what, fix): (_, String) = if picture_bytes(&plan.pictures)[1] > limit {
            ("to encode its pictures", "Use smaller ones, or a smaller canvas for --image".into())
        } else if plan.image_plan.peak() <= limit {
            ("even when its text encoder streams", "Use --device-text-encoders cpu".into())
        } else if plan.sampling.widens {
            ("with its weights converted at load", "Leave --flux2-fp8-cache at auto".into())
        } else if self.options.offload == Switch::Off {
            ("when nothing streams", "Leave out --no-offload".into())
        } else {
            let encoder = if plan.text_peak() > limit { " with --device-text-encoders cpu" } else { "" };
            let fix = self.largest_side(limit).map_or_else(
                || "No size fits: use a smaller model or tier, or --device cpu".into(),
                |side| format!("{side}x{side} would fit{encoder}, and so would --device cpu"),
            );
            ("even when it streams", fix)
        };
        let cause = format!("{name} at {width}x{height} needs {needs} of VRAM {what}, but {card}");
        Error::new(ErrorKind::OutOfMemory, cause).and(fix)
    }

    /// Of a square image that fits, in pixels.
    fn largest_side(self, limit: usize) -> Option<usize> {
        let sides = Vec::from_iter((4..=self.sampling.grid.tokens().isqrt()).step_by(4));
        let fitting = sides.partition_point(|&side| {
            let mut smaller = self;
            smaller.sampling.grid = Grid { width: side, height: side };
            smaller.best(limit, 0).plan.peak() <= limit
        });
        sides[..fitting].last().map(|side| side * TOKEN_PIXELS)
    }
}
