//! The host's half of a plan: what is parked in RAM and what goes through the page cache. It also words the decisions.

use super::{Planner, RenderPlan};
use crate::graph::{Home, Plan};
use crate::tensor::ByteSize;
use crate::{Precision, Switch};

fn size(bytes: usize) -> ByteSize {
    bytes.into()
}

fn all_bytes(plan: &Plan) -> usize {
    [Home::Device, Home::Host, Home::Disk].map(|home| plan.total(home)).iter().sum()
}

impl Planner<'_> {
    /// RAM goes first to what is copied most often.
    pub(super) fn spend_ram(self, plan: &mut RenderPlan) {
        let mut room = self.room.pinnable(self.options);
        let forced = (self.options.keep_encoder_in_ram == Switch::On).then(|| self.place_encoder(plan, &mut room));
        room = plan.image_plan.park(plan.image.step, room);
        let encoder = forced.unwrap_or_else(|| self.place_encoder(plan, &mut room));
        if self.room.has_encoded && self.options.keep_transformer != Switch::Off {
            plan.image_plan.park(plan.image.prepare, room);
        }

        let encoder = (!self.room.is_encoded && plan.shares_device).then_some(encoder);
        let (reading, transformer) = (self.choose_reading(plan), self.describe_transformer(plan));
        plan.decisions.extend(encoder.into_iter().chain(transformer).chain(reading));
    }

    /// It is parked whole or not at all.
    fn place_encoder(self, plan: &mut RenderPlan, room: &mut usize) -> String {
        let bytes = plan.text_plan.total(Home::Disk);
        let parking = match self.options.keep_encoder_in_ram {
            _ if plan.is_text_lasting => {
                let reason = if self.options.eager { "--eager asks for it" } else { "there is room" };
                return format!("the text encoder stays resident: {reason}");
            }
            Switch::Off => Err("--keep-te-ram is off".into()),
            Switch::Auto if !self.room.has_encoded => Err("it has not been used twice".into()),
            _ if bytes > *room => Err(format!("only {} of RAM is to spare", size(*room))),
            Switch::On => Ok("--keep-te-ram is on"),
            Switch::Auto => Ok("it is being used again"),
        };
        let not_eager = match self.wants_resident_encoder() {
            true if self.options.eager => ", since --eager does not fit beside the transformer,",
            true => ", since it does not fit beside the transformer,",
            false => "",
        };
        match parking {
            Ok(reason) => {
                *room = plan.text_plan.park(plan.text.encode, *room);
                format!("the text encoder streams {}{not_eager} and is parked in RAM: {reason}", size(bytes))
            }
            Err::<_, String>(reason) => {
                format!("the text encoder streams {}{not_eager} and is not parked: {reason}", size(bytes))
            }
        }
    }

    /// Files that do not fit would only push each other out of the cache. The transformer has the first claim.
    fn choose_reading(self, plan: &mut RenderPlan) -> Option<String> {
        let parked = plan.text_plan.total(Home::Host) + plan.image_plan.total(Home::Host);
        let on_card = if self.room.is_integrated { plan.peak() } else { 0 };
        let spare = (self.room.ram.available as usize).saturating_sub(parked + on_card);
        let (text, image) = (all_bytes(&plan.text_plan), all_bytes(&plan.image_plan));
        plan.direct = match self.options.page_cache {
            Switch::Auto => [text + if image > spare { 0 } else { image } > spare, image > spare],
            forced => [forced == Switch::Off; 2],
        };
        let files = match [plan.direct[0] && plan.shares_device, plan.direct[1]] {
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
        let (image, resident) = (&plan.image, size(plan.image_plan.total(Home::Device)));
        let reason = if self.options.offload == Switch::On { "--offload asks for it" } else { &self.room.vram_source };
        let [from_ram, from_disk] = [Home::Host, Home::Disk].map(|home| size(plan.streamed_from(home)));
        let modulation: usize =
            [Home::Host, Home::Disk].map(|home| plan.image_plan.bytes(image.prepare, home)).iter().sum();
        let streaming = match plan.image_plan.streams(image.step) {
            true => format!(", and streams {from_ram} from RAM and {from_disk} from disk each step"),
            false if modulation == 0 => String::new(),
            false if plan.sampling.windows() == 1 => format!(", and streams {} of modulation once", size(modulation)),
            false => format!(", and streams {} of modulation every {} steps", size(modulation), plan.sampling.window),
        };
        let mut lines = vec![format!("the transformer keeps {resident} resident{streaming}: {reason}")];

        let [at_load, at_each_use] = plan.conversions;
        if at_load + at_each_use > 0 {
            let how = match self.sampling.precision {
                Precision::Exact => "widened to BF16",
                Precision::Int8 => "quantised to INT8",
                Precision::Fp8 => "quantised to FP8",
            };
            let (when, reason) = match (at_load, at_each_use, self.options.widen_fp8) {
                (0, _, Switch::Off) => ("for each use".into(), "--flux2-fp8-cache is off"),
                (0, ..) => ("for each use".into(), reason),
                (_, 0, Switch::On) => ("at load".into(), "--flux2-fp8-cache is on"),
                (_, 0, _) => ("at load".into(), "there is room"),
                _ => (format!("at load for {at_load} matrices, and for each use for {at_each_use}"), reason),
            };
            lines.push(format!("its weights are {how} {when}: {reason}"));
        }
        if plan.keeps_workspaces {
            lines.push("the workspaces and CUDA graphs stay for the next request: there is room".into());
        }
        if self.options.keep_transformer == Switch::Off {
            lines.push("it is dropped after this render: --flux-keep-transformer is off".into());
        }
        lines
    }
}
