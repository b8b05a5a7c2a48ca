//! A plan in figures, as `fluxcore plan` gives it. docs/reference/files.md describes each.

use serde::Serialize;

use super::{MemoryBudget, RenderPlan};
use crate::engine::resolve::ResolvedRequest;
use crate::graph::Placement;
use crate::io::reader::Reader;
use crate::tensor::cuda::Dispatcher;
use crate::tensor::op::Op;
use crate::{AttentionPath, Precision};

#[derive(Serialize)]
pub struct PlanReport {
    pub model: String,
    /// The GPU's name, if the plan is for one that is installed.
    pub device: Option<String>,
    pub width: u32,
    pub height: u32,
    pub steps: u32,
    /// The tokens of all the prompts that are followed, with their padding.
    pub text_tokens: usize,
    pub estimated: bool,
    pub fits: bool,
    pub problem: Option<String>,
    pub budget_bytes: usize,
    pub peak_bytes: usize,
    pub encode_peak_bytes: usize,
    pub denoise_peak_bytes: usize,
    pub decode_peak_bytes: usize,
    pub resident_bytes: usize,
    pub streamed_bytes: usize,
    pub streamed_from_disk_bytes: usize,
    pub slot_bytes: usize,
    pub denoise_workspace_bytes: usize,
    pub decode_workspace_bytes: usize,
    pub host_bytes: usize,
    pub vae_tile: Option<[usize; 2]>,
    pub guidance_passes: Option<String>,
    pub precision: Precision,
    pub attention: AttentionPath,
    pub flop_per_step: u64,
    /// The FLOP that are spent once for a request or a window of steps, and not in each step.
    pub flop_once: u64,
    pub launches_per_step: usize,
    pub expansions_per_step: usize,
    pub decisions: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub launches: Vec<Launches>,
}

/// The launches of a step that are alike. Each figure is for one launch.
#[derive(PartialEq, Serialize)]
pub struct Launches {
    pub kernel: String,
    pub count: usize,
    pub blocks: usize,
    pub fill: f64,
    pub issued_flop: u64,
    /// The size of all that its operation reads and writes.
    pub bytes: usize,
    /// The rows, columns and depth of a linear layer.
    pub product: Option<[usize; 3]>,
    /// The largest power of two, up to 256, that divides the address and the pitch of each of its operands.
    pub alignment: Option<usize>,
}

impl Launches {
    fn of(ops: &[Op], dispatcher: &Dispatcher) -> Vec<Self> {
        let mut kinds = Vec::<(Self, usize)>::new();
        // A pair whose parts need different kernels is two launches.
        let launches = ops.iter().flat_map(|op| {
            let launches = Vec::from_iter(dispatcher.unbound(op));
            let parts = if launches.len() > 1 { op.parts() } else { std::slice::from_ref(op) };
            parts.iter().cycle().zip(launches)
        });
        for (op, launch) in launches {
            let (blocks, issued_flop) = (launch.blocks(), launch.issued_flop);
            let product = op.as_linear().map(|layer| [op.rows(), layer.weight_rows(), layer.x.depth()]);
            let (kernel, fill) = (launch.kernel, dispatcher.spec.fill(launch.tiles));
            let (bytes, alignment) = (op.bytes(), alignment(op));
            let new = Self { kernel, count: 0, blocks, fill, issued_flop, bytes, product, alignment };
            match kinds.iter_mut().find(|(known, _)| *known == new) {
                Some((_, count)) => *count += 1,
                None => kinds.push((new, 1)),
            }
        }
        kinds.into_iter().map(|(kind, count)| Self { count, ..kind }).collect()
    }
}

/// Returns [`Launches::alignment`] for an operation. Every buffer starts on a multiple of 256.
fn alignment(op: &Op) -> Option<usize> {
    let layers = op.parts().iter().filter_map(Op::as_linear);
    let factors = layers.flat_map(|layer| layer.weights.iter().map(|weight| weight.values).chain([layer.x]));
    factors.map(|view| 1 << (view.offset | view.pitch | 256).trailing_zeros()).min()
}

impl PlanReport {
    pub fn new(
        plan: &RenderPlan,
        budget: &MemoryBudget,
        dispatcher: &Dispatcher,
        request: &ResolvedRequest,
        estimated: bool,
    ) -> Self {
        let RenderPlan { image, image_plan, text_plan, sampling, .. } = plan;
        let (parameters, [width, height]) = (&request.parameters, request.canvas.size);
        let launches = Launches::of(image.graph.ops(image.step), dispatcher);
        let count =
            |prefix| launches.iter().filter(|kind| kind.kernel.starts_with(prefix)).map(|kind| kind.count).sum();
        let staging = Reader::STAGING_BYTES * (1 + usize::from(plan.shares_device) + plan.pictures.len().min(1));
        Self {
            model: parameters.model.clone(),
            device: None,
            width,
            height,
            steps: parameters.steps,
            text_tokens: image.text.sequence.rows,
            estimated,
            fits: plan.refusal.is_none(),
            problem: plan.refusal.as_ref().map(ToString::to_string),
            budget_bytes: budget.vram.unwrap_or_default(),
            peak_bytes: plan.peak(),
            encode_peak_bytes: plan.encode_peak(),
            denoise_peak_bytes: plan.persistent_bytes() + image_plan.peak_of(image.step),
            decode_peak_bytes: plan.persistent_bytes() + image_plan.peak_of(image.decode),
            resident_bytes: image_plan.total(Placement::Device),
            streamed_bytes: plan.streamed(),
            streamed_from_disk_bytes: plan.streamed_from(Placement::Disk),
            slot_bytes: image_plan.slot_bytes(image.step),
            denoise_workspace_bytes: image_plan.workspace_bytes(image.step),
            decode_workspace_bytes: image_plan.workspace_bytes(image.decode),
            host_bytes: staging + image_plan.total(Placement::Host) + text_plan.total(Placement::Host),
            vae_tile: sampling.tile.map(|tile| tile.pixels()),
            guidance_passes: sampling.branches.map(|branches| branches.to_string()),
            precision: sampling.precision,
            attention: if sampling.has_int8_attention { AttentionPath::Int8 } else { dispatcher.paths.attention },
            flop_per_step: image.graph.flop(image.step),
            flop_once: [image.prepare].into_iter().chain(image.references).map(|once| image.graph.flop(once)).sum(),
            launches_per_step: count(""),
            expansions_per_step: count("expand_"),
            decisions: plan.decisions.clone(),
            launches,
        }
    }
}
