//! The host's half of a plan: what is pinned in RAM and what goes through the page cache. It also words the decisions.

use super::{Planner, RenderPlan};
use crate::graph::{Placement, Plan};
use crate::tensor::op::Op;
use crate::{ByteSize, Precision, Switch};

fn size(bytes: usize) -> ByteSize {
    bytes.into()
}

fn all_bytes(plan: &Plan) -> usize {
    [Placement::Device, Placement::Host, Placement::Disk].map(|placement| plan.total(placement)).iter().sum()
}

impl Planner<'_> {
    /// Decides what is pinned. RAM goes first to what is copied most often.
    pub(super) fn spend_ram(self, plan: &mut RenderPlan) {
        let mut spare_ram = self.budget.pinnable(self.options);
        let forced = (self.options.keep_encoder_in_ram == Switch::On).then(|| self.place_encoder(plan, &mut spare_ram));
        spare_ram = plan.image_plan.pin(plan.image.step, spare_ram);
        let encoder = forced.unwrap_or_else(|| self.place_encoder(plan, &mut spare_ram));
        if self.budget.has_encoded && self.options.keep_transformer != Switch::Off {
            plan.image_plan.pin(plan.image.prepare, spare_ram);
        }

        let encoder = (!self.budget.is_encoded && plan.shares_device).then_some(encoder);
        let (reading, transformer) = (self.choose_reading(plan), self.describe_transformer(plan));
        plan.decisions.extend(encoder.into_iter().chain(transformer).chain(reading));
    }

    /// Decides whether to pin the text encoder, which is pinned whole or not at all, and returns the decision in words.
    fn place_encoder(self, plan: &mut RenderPlan, spare_ram: &mut usize) -> String {
        let bytes = plan.text_plan.total(Placement::Disk);
        let pinning = match self.options.keep_encoder_in_ram {
            _ if plan.is_text_persistent => {
                let reason = if self.options.eager { "--eager asks for it" } else { "VRAM allows it" };
                return format!("the text encoder stays resident: {reason}");
            }
            Switch::Off => Err("--keep-te-ram is off".into()),
            Switch::Auto if !self.budget.has_encoded => Err("it has not been used twice".into()),
            _ if bytes > *spare_ram => Err(format!("only {} of RAM is to spare", size(*spare_ram))),
            Switch::On => Ok("--keep-te-ram is on"),
            Switch::Auto => Ok("it is being used again"),
        };
        let not_eager = match self.wants_resident_encoder() {
            true if self.options.eager => ", since --eager does not fit beside the transformer,",
            true => ", since it does not fit beside the transformer,",
            false => "",
        };
        if pinning.is_ok() {
            *spare_ram = plan.text_plan.pin(plan.text.encode, *spare_ram);
        }
        let kept = match pinning {
            Ok(reason) => format!("kept in pinned RAM: {reason}"),
            Err::<_, String>(reason) => format!("not kept in RAM: {reason}"),
        };
        format!("the text encoder streams {}{not_eager} and is {kept}", size(bytes))
    }

    /// Chooses direct I/O for files that would only evict each other from the page cache. The transformer's come first.
    fn choose_reading(self, plan: &mut RenderPlan) -> Option<String> {
        let pinned = plan.text_plan.total(Placement::Host) + plan.image_plan.total(Placement::Host);
        let on_card = if self.budget.is_integrated { plan.peak() } else { 0 };
        let spare = (self.budget.ram.available as usize).saturating_sub(pinned + on_card);
        let (text, image) = (all_bytes(&plan.text_plan), all_bytes(&plan.image_plan));
        (plan.is_text_direct, plan.is_image_direct) = match self.options.page_cache {
            Switch::Auto => (text + if image > spare { 0 } else { image } > spare, image > spare),
            forced => (forced == Switch::Off, forced == Switch::Off),
        };
        let files = match [plan.is_text_direct && plan.shares_device, plan.is_image_direct] {
            [false, false] => return None,
            [true, false] => "the text encoder is",
            [false, true] => "the transformer is",
            [true, true] => "the text encoder and the transformer are",
        };
        let reason = match self.options.page_cache {
            Switch::Auto => format!("the weights are {}, and {} of RAM is left", size(text + image), size(spare)),
            _ => "--page-cache is off".into(),
        };
        Some(format!("{files} read past the page cache: {reason}"))
    }

    fn describe_transformer(self, plan: &RenderPlan) -> Vec<String> {
        let (image, resident) = (&plan.image, size(plan.image_plan.total(Placement::Device)));
        let reason =
            if self.options.offload == Switch::On { "--offload asks for it" } else { &self.budget.vram_source };
        let [from_ram, from_disk] = [Placement::Host, Placement::Disk].map(|from| size(plan.streamed_from(from)));
        let modulation = plan.image_plan.streamed_bytes(image.prepare);
        let streaming = match plan.image_plan.streams(image.step) {
            true => format!(", and streams {from_ram} from RAM and {from_disk} from disk each step"),
            false if modulation == 0 => String::new(),
            false if plan.sampling.windows() == 1 => format!(", and streams {} of modulation once", size(modulation)),
            false => format!(", and streams {} of modulation every {} steps", size(modulation), plan.sampling.window),
        };
        let mut lines = vec![format!("the transformer keeps {resident} resident{streaming}: {reason}")];

        let (at_load, at_each_use) = (plan.converted_at_load, plan.converted_at_use);
        if at_load + at_each_use > 0 {
            let how = match self.sampling.precision {
                Precision::Exact => "converted to BF16",
                Precision::Int8 => "quantised to INT8",
                Precision::Fp8 => "quantised to FP8",
                Precision::Fp4 | Precision::Int4 => "converted",
            };
            let (when, reason) = match (at_load, at_each_use, self.options.widen_fp8) {
                (0, _, Switch::Off) => ("for each use".into(), "--flux2-fp8-cache is off"),
                (0, ..) => ("for each use".into(), reason),
                (_, 0, Switch::On) => ("at load".into(), "--flux2-fp8-cache is on"),
                (_, 0, _) => ("at load".into(), "VRAM allows it"),
                _ => (format!("at load for {at_load} matrices, and for each use for {at_each_use}"), reason),
            };
            let is_mixed =
                plan.image.graph.ops(image.step).iter().flat_map(Op::views).any(|view| view.dtype.is_low_bit());
            let is_quantised = matches!(self.sampling.precision, Precision::Int8 | Precision::Fp8);
            let weights = if is_mixed && !is_quantised { "its other weights" } else { "its weights" };
            lines.push(format!("{weights} are {how} {when}: {reason}"));
        }
        if plan.keeps_workspaces {
            lines.push("the workspaces and CUDA graphs stay for the next request: VRAM allows it".into());
        }
        if self.options.keep_transformer == Switch::Off {
            lines.push("it is dropped after this render: --flux-keep-transformer is off".into());
        }
        lines
    }
}
