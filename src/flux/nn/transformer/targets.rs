//! The transformer's layers under every name that adapters use, whichever naming its own file had.

use super::Transformer;
use super::backbone::{Backbone, Block, WeightSet};
use super::names::{BlockNames, Names};
use crate::flux::nn::lora::{Target, Targets};

impl Transformer {
    pub fn targets(&self) -> Targets {
        let mut targets = self.backbone.targets();
        // The loaded layer has the shift first.
        let last = Target::layer(self.backbone.modulator.layer(self.last_modulation));
        for names in self.backbone.spec.namings {
            let [first, second] = [names.last_shift_half, 1 - names.last_shift_half].map(|half| last.share(half, 2));
            targets.add(names.last_modulation, first.then(second));
            targets.add(names.image_out, Target::layer(&self.image_out));
            let latent_cols = Some(self.latent_channels());
            targets.add(names.image_in, Target { latent_cols, ..Target::layer(&self.backbone.image_in) });
        }
        targets
    }
}

impl Backbone {
    pub fn targets(&self) -> Targets {
        let mut targets = Targets::default();
        for names in self.spec.namings {
            self.add_stem(&mut targets, names);
            for Block { kind, number, weight_sets } in &self.blocks {
                let (prefix, sets) = names.blocks[*kind];
                for (names, weights) in sets.iter().zip(weight_sets) {
                    self.add_weight_set(&mut targets, &format!("{prefix}.{number}"), names, weights);
                }
            }
        }
        targets
    }

    fn add_stem(&self, targets: &mut Targets, names: &Names) {
        targets.add(names.text_in, Target::layer(&self.text_in));
        self.reference_in.iter().for_each(|layer| targets.add(names.reference_in, Target::layer(layer)));
        let embedders = [names.time_in, names.next_time_in, names.guidance_in, names.vector_in];
        for (name, embedder) in embedders.iter().zip(self.modulator.embedders()) {
            for (part, layer) in names.embedder_layers.iter().zip(embedder.into_iter().flatten()) {
                targets.add(format!("{name}.{part}"), Target::layer(layer));
            }
        }
    }

    fn add_weight_set(&self, targets: &mut Targets, block: &str, names: &BlockNames, weights: &WeightSet) {
        for (stream, &(_, slot)) in weights.streams.iter().enumerate() {
            let name = names.modulation_of(self.spec.shares_modulation, block, stream);
            targets.add(name, Target::layer(self.modulator.layer(slot)));
        }
        let mut add = |name: &str, target| targets.add(format!("{block}.{name}"), target);
        let [qkv, mlp] = [&weights.qkv, &weights.mlp_in].map(Target::layer);
        let parts = [qkv.share(0, 3), qkv.share(1, 3), qkv.share(2, 3), mlp.clone()];
        let (inputs, fused_parts) = match names.inputs.len() {
            1 => (vec![qkv.clone().then(mlp)], 4),
            2 => (vec![qkv.clone(), mlp], 3),
            _ => (parts.to_vec(), 0),
        };
        names.inputs.iter().zip(inputs).for_each(|(name, target)| add(name, target));
        // OneTrainer numbers the parts of a fused matrix.
        (0..fused_parts).zip(parts).for_each(|(part, target)| add(&format!("{}.{part}", names.inputs[0]), target));
        names.other_qkv.iter().for_each(|name| add(name, qkv.clone()));
        let outputs = match &weights.outputs[..] {
            [attention, mlp] if names.outputs.len() == 1 => vec![Target::side_by_side(attention, mlp)],
            each => each.iter().map(Target::layer).collect(),
        };
        names.other_attention_out.iter().for_each(|name| add(name, outputs[0].clone()));
        names.outputs.iter().zip(outputs).for_each(|(name, target)| add(name, target));
        names.norms.iter().zip(&weights.gains).for_each(|(name, gain)| add(name, Target::norm(gain, None)));
    }
}
