//! The graphs of a render, each with its memory plan, and the peaks that follow from them.

use crate::Error;
use crate::flux::models::Sampling;
use crate::flux::models::pipeline::{ImageGraph, PictureGraph, TextGraph};
use crate::graph::{Graph, Placement, Plan};
use crate::tensor::op::Op;

pub struct RenderPlan {
    pub sampling: Sampling,
    pub image: ImageGraph,
    pub image_plan: Plan,
    /// How many of a step's weights are converted at load.
    pub converted_at_load: usize,
    /// How many more could be, but are converted each time that their layer runs.
    pub converted_at_use: usize,
    pub text: TextGraph,
    pub text_plan: Plan,
    /// The VAE encoder's graph for each picture. They share their weights, which stay resident, and run one at a time.
    pub pictures: Vec<(PictureGraph, Plan)>,
    /// Whether the encoder spends the memory of the device that renders.
    pub shares_device: bool,
    /// Whether the text encoder's resident weights stay after the encode.
    pub is_text_persistent: bool,
    /// Whether the text's and the image's programs fit together, so that both can stay for the next request.
    pub keeps_workspaces: bool,
    /// Whether an encoder runs at all.
    pub encodes: bool,
    /// The image's groups that are on the device while the prompt is encoded, and what they take.
    pub preloaded: Vec<usize>,
    pub preloaded_bytes: usize,
    /// Whether the text encoder's files, and the transformer's, are read past the page cache.
    pub is_text_direct: bool,
    pub is_image_direct: bool,
    /// A line for each decision, with its reason.
    pub decisions: Vec<String>,
    /// The error, if the render does not fit. The rest is then the smallest plan there is.
    pub refusal: Option<Error>,
}

impl RenderPlan {
    pub fn text_peak(&self) -> usize {
        if self.shares_device { self.text_plan.peak() } else { 0 }
    }

    /// Returns the peak VRAM of the encoders alone.
    pub fn encode_peak(&self) -> usize {
        let PictureBytes { weights, workspace } = PictureBytes::of(&self.pictures);
        weights + self.text_peak().max(self.persistent_text_bytes() + workspace)
    }

    /// Returns what the encoders leave on the device.
    pub fn persistent_bytes(&self) -> usize {
        self.persistent_text_bytes() + PictureBytes::of(&self.pictures).weights
    }

    fn persistent_text_bytes(&self) -> usize {
        match self.shares_device {
            true if self.keeps_workspaces => self.text_peak(),
            true if self.is_text_persistent => self.text_plan.resident_allocation(),
            _ => 0,
        }
    }

    pub fn keeps_text_workspace(&self) -> bool {
        self.keeps_workspaces && self.shares_device
    }

    pub fn persistent_text(&self) -> Vec<usize> {
        self.text_plan.resident().filter(|_| self.is_text_persistent).collect()
    }

    /// Returns the peak memory on the device that renders.
    pub fn peak(&self) -> usize {
        (self.encode_peak() + self.preloaded_bytes).max(self.persistent_bytes() + self.image_plan.peak())
    }

    /// Returns every operation that runs on the device that renders.
    pub fn gpu_ops(&self) -> impl Iterator<Item = &Op> {
        let text = self.shares_device.then_some(&self.text.graph);
        let pictures = self.pictures.iter().map(|(picture, _)| &picture.graph);
        text.into_iter().chain(pictures).chain([&self.image.graph]).flat_map(Graph::all_ops)
    }

    /// Returns what a step copies.
    pub fn streamed(&self) -> usize {
        self.streamed_from(Placement::Host) + self.streamed_from(Placement::Disk)
    }

    pub fn streamed_from(&self, placement: Placement) -> usize {
        self.image_plan.copied_bytes(&self.image.graph, self.image.step, placement)
    }
}

/// The memory of the VAE's encoder: its weights, and its largest workspace.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PictureBytes {
    pub weights: usize,
    pub workspace: usize,
}

impl PictureBytes {
    pub fn of(pictures: &[(PictureGraph, Plan)]) -> Self {
        let of = |weights, plan: &Plan| Self { weights, workspace: plan.peak() - weights };
        pictures.iter().map(|(_, plan)| of(plan.resident_allocation(), plan)).max().unwrap_or_default()
    }
}
