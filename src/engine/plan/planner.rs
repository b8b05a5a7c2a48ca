//! Chooses what is resident, what streams and what is converted at load.

use super::render_plan::PictureBytes;
use super::{MemoryBudget, RenderPlan, fast};
use crate::base::message::{Message, Setting, message};
use crate::engine::resolve::ResolvedRequest;
use crate::flux::models::pipeline::{ImageGraph, PictureGraph, TextGraph};
use crate::flux::models::{Pixels, Sampling};
use crate::flux::nn::{Grid, TOKEN_PIXELS};
use crate::graph::{AtLoad, Placement, Plan};
use crate::tensor::Backend;
use crate::{Branches, ByteSize, Error, ErrorKind, MemoryOptions, Options, Precision, Switch};

/// The sides of the tiles to try, in tokens.
const TILES: [usize; 3] = [48, 32, 16];
/// The shortest window of steps for modulation weights that stream. A longer one copies them less often, but its table
/// pushes out blocks, which each step then copies. For FLUX.1 the sum is least at 28 in Q8_0, and at 39 in BF16.
const STREAMING_WINDOW: usize = 32;

/// One way to denoise and decode.
pub struct Candidate {
    pub sampling: Sampling,
    pub image: ImageGraph,
    pub plan: Plan,
    at_load: AtLoad,
}

impl Candidate {
    fn streamed(&self) -> usize {
        self.plan.copied_bytes(&self.image.graph, self.image.step, Placement::Disk)
    }
}

/// The kinds of device that the text encoder and the rest run on.
pub struct Backends {
    pub text: Backend,
    pub image: Backend,
}

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    request: &'a ResolvedRequest,
    pub(super) sampling: Sampling,
    pub(super) options: &'a MemoryOptions,
    pub(super) budget: &'a MemoryBudget,
    backends: &'a Backends,
}

impl RenderPlan {
    /// Plans a request for a device of the kind `image`.
    pub fn new(request: &ResolvedRequest, options: &Options, budget: &MemoryBudget, image: Backend) -> Self {
        let text = if options.text_encoders_on_cpu { Backend::Cpu } else { image.clone() };
        Planner::new(request, &options.memory, budget, &Backends { text, image }).plan()
    }
}

impl<'a> Planner<'a> {
    pub fn new(
        request: &'a ResolvedRequest,
        options: &'a MemoryOptions,
        budget: &'a MemoryBudget,
        backends: &'a Backends,
    ) -> Self {
        Self { request, sampling: fast::sampling_on(&backends.image, request), options, budget, backends }
    }

    pub fn plan(self) -> RenderPlan {
        let text = TextGraph::new(self.backends.text.clone(), &self.request.model.text, &self.request.adapters.text);
        let (shares_device, mut text_plan) = (self.backends.text == self.backends.image, Plan::new(&text.graph));
        let is_text_on_gpu = shares_device && self.budget.vram.is_some();
        let pictures = self.picture_plans();
        let PictureBytes { weights: picture_weights, workspace: picture_workspace } = PictureBytes::of(&pictures);
        let limit = self.budget.vram.unwrap_or(usize::MAX).saturating_sub(picture_weights);

        let encoders_fit = text_plan.resident_allocation() + picture_workspace <= limit;
        let may_be_eager = is_text_on_gpu && self.wants_resident_encoder() && encoders_fit;
        let eager = may_be_eager.then(|| self.beside_encoder(&text_plan, picture_workspace, limit)).flatten();
        let is_text_persistent = eager.is_some() || !is_text_on_gpu;
        if !is_text_persistent {
            // Each weight is used once, so to stream it costs nothing, and the encoder starts with the first.
            text_plan.stream_all(text.encode);
        }
        let text_peak = if shares_device { text_plan.peak() } else { 0 };
        let chosen = eager.unwrap_or_else(|| self.best(limit, self.encoding(text_peak, picture_workspace)));
        let (converted_at_load, converted_at_use) = (chosen.at_load.len(), self.conversions(&chosen).len());
        let Candidate { sampling, image, plan: image_plan, .. } = chosen;
        let together = text_peak + picture_workspace + image_plan.peak();
        let is_worth_keeping = self.budget.vram.is_some() || sampling.keeps_reference_keys;
        let keeps_workspaces = self.options.expects_more() && is_worth_keeping && together <= limit;
        let encodes = !(self.budget.is_encoded && self.budget.has_latents);

        let mut plan = RenderPlan {
            sampling,
            image,
            image_plan,
            converted_at_load,
            converted_at_use,
            text,
            text_plan,
            pictures,
            shares_device,
            is_text_persistent,
            keeps_workspaces,
            encodes,
            preloaded: vec![],
            preloaded_bytes: 0,
            is_text_direct: false,
            is_image_direct: false,
            decisions: vec![],
            refusal: None,
        };
        // With everything cached no encoder runs, and a CPU maps the weights of all.
        let beside = self.budget.vram.filter(|_| encodes);
        let spare = beside.unwrap_or(usize::MAX).saturating_sub(plan.encode_peak());
        let (groups, bytes) = plan.image_plan.resident_within(spare);
        plan.preloaded = groups;
        plan.preloaded_bytes = if keeps_workspaces { plan.image_plan.peak() } else { beside.map_or(0, |_| bytes) };
        plan.decisions.extend(fast::describe(&self.backends.image, self.request, plan.sampling));
        if self.sampling.keeps_reference_keys {
            plan.decisions.push(match sampling.keeps_reference_keys {
                true => "the references' keys and values are computed once, for all steps".into(),
                false => {
                    format!("the references' keys and values are computed in every step: {}", self.budget.vram_source)
                }
            });
        }
        if self.budget.is_encoded {
            plan.decisions.push("the text encoder is skipped: the prompt is cached".into());
        }
        if let Some(vram) = self.budget.vram {
            plan.refusal = (plan.peak() > vram).then(|| self.refusal(&plan, limit));
            self.spend_ram(&mut plan);
        }
        plan
    }

    /// Returns whether to keep the encoder resident. Every new prompt needs it, but `--offload` asks for free VRAM.
    pub(super) fn wants_resident_encoder(self) -> bool {
        self.options.eager || self.options.expects_more() && self.options.offload != Switch::On
    }

    /// Returns what the encoders need beside the transformer. If the text's workspace stays, a picture's comes on top.
    fn encoding(self, text: usize, picture_workspace: usize) -> usize {
        text + if self.options.expects_more() { picture_workspace } else { 0 }
    }

    fn picture_plans(self) -> Vec<(PictureGraph, Plan)> {
        let Some(encoder) = &self.request.model.encoder else { return vec![] };
        let graph = |pixels: &Pixels| PictureGraph::new(self.backends.image.clone(), encoder, pixels.grid);
        let graphs = self.request.conditioning.pictures().map(graph);
        graphs.map(|picture| (Plan::new(&picture.graph), picture)).map(|(plan, picture)| (picture, plan)).collect()
    }

    /// Returns the least VRAM that gives the same image as any more would.
    pub fn least_without_tiles(self) -> usize {
        let budget = MemoryBudget { vram: Some(0), ..self.budget.clone() };
        let least = Planner { budget: &budget, ..self }.plan();
        (least.persistent_bytes() + self.fit(self.sampling, &AtLoad::default(), 0).plan.peak()).max(least.encode_peak())
    }

    fn candidate(self, sampling: Sampling, at_load: &AtLoad, limit: usize) -> Candidate {
        let ResolvedRequest { model, adapters, conditioning, .. } = self.request;
        let (backend, transformer, decoder) = (self.backends.image.clone(), &model.transformer, &model.decoder);
        let image = ImageGraph::new(backend, transformer, decoder, &adapters.image, conditioning, sampling, at_load);
        let mut plan = Plan::new(&image.graph);
        let offload = if self.budget.vram.is_some() { self.options.offload } else { Switch::Off };
        if offload == Switch::On {
            plan.stream_all(image.prepare);
            plan.stream_all(image.step);
        }
        plan.stream_to_fit(image.prepare, limit);
        if plan.streams(image.prepare) && sampling.windows() > 1 && sampling.window < STREAMING_WINDOW {
            return self.candidate(Sampling { window: STREAMING_WINDOW, ..sampling }, at_load, limit);
        }
        if offload == Switch::Auto && at_load.is_empty() {
            plan.stream_to_fit(image.step, limit);
        }
        Candidate { sampling, image, plan, at_load: at_load.clone() }
    }

    /// Returns a candidate, with guidance in two passes if only that fits, or if it frees so much that less is copied.
    /// If the references' keys and values do not fit, each step computes them again.
    pub(super) fn fit(self, sampling: Sampling, at_load: &AtLoad, limit: usize) -> Candidate {
        let batched = self.candidate(sampling, at_load, limit);
        if sampling.keeps_reference_keys && batched.plan.peak() > limit {
            return self.candidate(Sampling { keeps_reference_keys: false, ..sampling }, at_load, limit);
        }
        if sampling.branches.is_none() || batched.plan.peak() <= limit && batched.streamed() == 0 {
            return batched;
        }
        let sequential = self.candidate(Sampling { branches: Some(Branches::Sequential), ..sampling }, at_load, limit);
        let cost = |candidate: &Candidate| (candidate.plan.peak().max(limit), candidate.streamed());
        if cost(&sequential) < cost(&batched) { sequential } else { batched }
    }

    /// Returns the first candidate that fits, trying ever smaller VAE tiles, or else the smallest.
    fn best(self, limit: usize, encode_peak: usize) -> Candidate {
        let mut best = self.with_conversions(limit, encode_peak);
        let Grid { width, height } = self.sampling.grid;
        for side in TILES.into_iter().filter(|&side| side < width.max(height)) {
            if best.plan.peak() > limit {
                let tile = Some(Grid { width: width.min(side), height: height.min(side) });
                let tiled = self.fit(Sampling { tile, ..self.sampling }, &best.at_load, limit);
                best = if tiled.plan.peak() < best.plan.peak() { tiled } else { best };
            }
        }
        best
    }

    /// Returns a candidate with the encoder resident, if that costs the image nothing beyond what `--offload` asks.
    fn beside_encoder(self, text: &Plan, picture_workspace: usize, limit: usize) -> Option<Candidate> {
        let weights = text.resident_allocation();
        let best = self.best(limit.checked_sub(weights)?, self.encoding(text.peak() - weights, picture_workspace));
        let fits = (weights + best.plan.peak()).max(text.peak() + best.plan.resident_allocation()) <= limit;
        let is_whole = best.sampling.tile.is_none() && (self.options.offload == Switch::On || best.streamed() == 0);
        // In 8 bits the VRAM is better spent on weights that are quantised once.
        let is_quantising = self.sampling.precision != Precision::Exact && self.may_convert();
        let is_too_costly = is_quantising && !self.options.eager && !self.conversions(&best).is_empty();
        // The references' keys outlast a request only with its workspace, and are worth more than a resident encoder.
        let all_stay = text.peak() + picture_workspace + best.plan.peak() <= limit;
        let keeps_keys = !self.sampling.keeps_reference_keys || best.sampling.keeps_reference_keys && all_stay;
        (fits && is_whole && keeps_keys && !is_too_costly).then_some(best)
    }

    fn refusal(self, plan: &RenderPlan, limit: usize) -> Error {
        let (name, [width, height]) = (&self.request.parameters.model, self.request.canvas.size);
        let (needs, card) = (ByteSize::from(plan.peak()), &self.budget.vram_source);
        let (what, fix): (_, Message) = if PictureBytes::of(&plan.pictures).workspace > limit {
            ("to encode its pictures", message!("Use smaller ones, or a smaller canvas for {}", Setting::IMAGE))
        } else if plan.image_plan.peak() <= limit {
            ("even when its text encoder streams", "Use --device-text-encoders cpu".into())
        } else if plan.converted_at_load > 0 {
            ("with its weights converted at load", "Leave --flux2-fp8-cache at auto".into())
        } else if self.options.offload == Switch::Off {
            ("when nothing streams", "Leave out --no-offload".into())
        } else {
            let encoder = if plan.text_peak() > limit { " with --device-text-encoders cpu" } else { "" };
            let fix = self.largest_side(limit).map_or_else(
                || "No size fits: use a smaller model or tier, or --device cpu".into(),
                |side| format!("{side}x{side} would fit{encoder}, and so would --device cpu"),
            );
            ("even when it streams", fix.into())
        };
        let cause = format!("{name} at {width}x{height} needs {needs} of VRAM {what}, but {card}");
        Error::new(ErrorKind::OutOfMemory, cause).and(fix)
    }

    /// Returns the side in pixels of the largest square image that fits.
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
