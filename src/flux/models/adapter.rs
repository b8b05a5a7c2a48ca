//! An adapter's file: what it is, whether it fits a model, and which published model it was trained for.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::Part;
use super::identify::Identity;
use super::published::PUBLISHED;
use crate::Result;
use crate::base::message::{Message, Setting, message};
use crate::flux::nn::lora::peft::Settings;
use crate::flux::nn::lora::read::{self, Layer};
use crate::flux::nn::lora::{Targets, keys};
use crate::graph::adapters::Adapters;
use crate::io::{Checkpoint, Sources};

/// Parts of the names of other models' layers, with underscores for dots.
const FOREIGN: [(&[&str], &str); 7] = [
    (&["down_blocks_", "up_blocks_", "mid_block_", "input_blocks_", "output_blocks_"], "Stable Diffusion 1.5 or SDXL"),
    (&["joint_blocks_"], "Stable Diffusion 3"),
    (&["img_mlp_net_", "img_mod_1"], "Qwen-Image"),
    (&["cross_attn_", "attn2_"], "Wan or another video model"),
    (&["noise_refiner_", "attention_to_", "attention_qkv", "feed_forward_w"], "Z-Image or Lumina"),
    (&["token_refiner_", "img_mlp_fc1", "img_mod_linear"], "a Hunyuan model"),
    (&["distilled_guidance_layer_"], "Chroma"),
];

/// A file whose tensors are mapped but not yet read.
pub struct Adapter {
    file: Checkpoint,
    layers: Vec<Layer>,
    /// Tensors that play no part that we know.
    unknown: Vec<String>,
    config: Option<PathBuf>,
}

/// How many of an adapter's layers a network has by name, and how many of those have another shape.
#[derive(Clone, Copy)]
struct Fit {
    named: usize,
    mismatched: usize,
}

impl Adapter {
    pub fn open(path: &Path) -> Result<Self> {
        // A folder may hold none, or several.
        Self::new(Checkpoint::open(path).map_err(|error| if path.is_dir() { error.by_caller() } else { error })?)
    }

    pub fn new(file: Checkpoint) -> Result<Self> {
        let names = Vec::from_iter(file.listing().map(|(key, ..)| keys::underscored(key))).join(" ");
        let has = |parts: &[&str]| parts.iter().any(|part| names.contains(part));
        let foreign = FOREIGN.iter().find(|(parts, _)| has(parts)).filter(|_| has(&["lora", "lokr", "hada"]));
        let refusal: Message = if let Some((_, model)) = foreign {
            format!("was trained for {model}, not FLUX. Use an adapter for this model").into()
        } else if has(&["_qkv_proj_lora_down"]) && has(&["transformer_blocks_"]) {
            "is packed for Nunchaku's kernels. Use the adapter that it was converted from".into()
        } else if has(&["oft_"]) {
            "is an OFT adapter, which is not supported. Use a LoRA, LoKr, LoHa or DoRA".into()
        } else {
            let settings = Settings::of(&file)?;
            let (layers, unknown) = read::layers(&file, &settings)?;
            match Identity::of(&mut file.clone(), Part::Transformer) {
                Identity::Adapter | Identity::Unknown if !layers.is_empty() => {
                    return Ok(Self { file, layers, unknown, config: settings.path });
                }
                Identity::Adapter | Identity::Unknown => {
                    message!("has no tensors of a LoRA, LoKr, LoHa, DoRA or difference. Name one for {}", Setting::LORA)
                }
                Identity::Unsupported(what, fix) => format!("is {what}, which fluxcore cannot run. {fix}").into(),
                other => message!("is {other}, not an adapter. Name an adapter for {}", Setting::LORA),
            }
        };
        Err(file.error(refusal).by_caller())
    }

    /// Returns whether it is FLUX.1's Canny or Depth, whose input layer reads a control picture beside the latent.
    pub fn is_control(&self) -> bool {
        let is_one_of = |layer: &Layer, names: &[&str]| {
            keys::spellings(&layer.name).iter().any(|name| names.iter().any(|start| name.starts_with(start)))
        };
        let mut inputs = self.layers.iter().filter(|layer| is_one_of(layer, &["img_in", "x_embedder"]));
        // FLUX.2's latent is as wide, but it has no pooled text.
        inputs.any(|layer| layer.change.weight.as_ref().is_some_and(|delta| delta.shape()[1] == 128))
            && self.layers.iter().any(|layer| is_one_of(layer, &["vector_in", "time_text_embed"]))
    }

    /// Returns whether it has whole query or key norms, which take the place of the model's.
    pub fn replaces_norms(&self) -> bool {
        self.layers.iter().any(|layer| layer.change.whole_gain.is_some())
    }

    pub fn add_to(&self, sources: &mut Sources) {
        sources.add_checkpoint(&self.file);
        self.config.iter().for_each(|path| sources.add_text(path));
    }

    /// Reads every value. Training that diverges saves NaN, and 8-bit arithmetic could hide that from a later check.
    pub fn check_finite(&self) -> Result<()> {
        let tensors = self.layers.par_iter().flat_map(|layer| layer.keys.par_iter().zip(&layer.values));
        match tensors.find_first(|(_, tensor)| !tensor.is_finite()) {
            Some((key, _)) => Err(self.file.error(format_args!(
                "holds NaN or infinity in {key}, as when training diverges. Use an earlier checkpoint of the adapter"
            ))),
            None => Ok(()),
        }
    }

    pub fn tensors(&self) -> usize {
        self.file.listing().count()
    }

    /// Adds its changes to each network's adapters. The transformer's come first. Returns the tensors that would change
    /// the picture and cannot be applied.
    pub fn apply(&self, strength: f32, model: &str, networks: &mut [(&Targets, &mut Adapters)]) -> Result<Vec<&str>> {
        let (mut left_out, mut applied) = (Vec::from_iter(&self.unknown), 0);
        for Layer { name, change, keys, bias_keys, .. } in &self.layers {
            let found = networks.iter_mut().find_map(|(targets, adapters)| Some((targets.find(name)?, adapters)));
            let Some((target, adapters)) = found.filter(|(target, _)| change.can_change(target)) else {
                if !networks.iter().any(|(targets, _)| targets.is_unused(name)) {
                    left_out.extend(keys);
                }
                continue;
            };
            if let Some([own, theirs]) = change.shape_mismatch(target) {
                return Err(self.refusal(model, format_args!("its {name} is {own}, and the model's is {theirs}")));
            }
            change.apply(target, strength, adapters);
            let without_bias = if target.biases.is_empty() { &bias_keys[..] } else { &[] };
            applied += keys.len() - without_bias.len();
            left_out.extend(without_bias);
        }
        if applied == 0 {
            let first = &self.layers[0].name;
            return Err(self.refusal(model, format_args!("the model has none of its layers, such as {first}")));
        }
        // Some models have layers of the same names and shapes, so a part that fits can still be an accident.
        let (own, targets) = (self.fit(networks[0].0), networks[0].0);
        if self.layers.iter().any(|layer| networks.iter().all(|(targets, _)| targets.find(&layer.name).is_none())) {
            let is_other =
                |other: &Targets| ARCHITECTURE.iter().any(|layer| shape_of(other, layer) != shape_of(targets, layer));
            let is_better = |fit: Fit| fit.mismatched == 0 && fit.named > own.named;
            let mut others = PUBLISHED.iter().map(|other| &other.transformer);
            if others.any(|other| is_better(self.fit(other)) && is_other(other)) {
                return Err(self.refusal(model, "the model lacks some of its layers"));
            }
        }
        Ok(left_out.into_iter().map(String::as_str).collect())
    }

    fn fit(&self, targets: &Targets) -> Fit {
        let named =
            self.layers.iter().filter_map(|layer| Some(layer.change.shape_mismatch(targets.find(&layer.name)?)));
        Fit { named: named.clone().count(), mismatched: named.flatten().count() }
    }

    /// Returns the published models that it fits best, in words.
    pub fn trained_for(&self) -> Option<String> {
        if self.is_control() {
            return Some("FLUX.1 dev with a control picture".into());
        }
        let fits = Vec::from_iter(PUBLISHED.iter().map(|model| (model.name, self.fit(&model.networks))));
        let whole = fits.iter().filter(|(_, fit)| fit.named > 0 && fit.mismatched == 0);
        let most = whole.clone().map(|(_, fit)| fit.named).max()?;
        Some(Vec::from_iter(whole.filter(|(_, fit)| fit.named == most).map(|(name, _)| *name)).join(" or "))
    }

    fn refusal(&self, model: &str, cause: impl std::fmt::Display) -> crate::Error {
        let fix: Message = match self.trained_for() {
            _ if self.is_control() => {
                message!(
                    "It is a control adapter: use it on FLUX.1 dev, and give its picture with {}",
                    Setting::CONTROL
                )
            }
            Some(models) => format!("It was trained for {models}: use it there").into(),
            None => "It fits none of the published FLUX models: use an adapter for this one".into(),
        };
        self.file.error(format_args!("does not fit {model}: {cause}")).and(fix).by_caller()
    }
}

/// Two transformers whose shapes agree in these layers differ at most by a lost embedder or pruned blocks.
const ARCHITECTURE: [&str; 2] = ["txt_in", "double_blocks.0.img_mlp.0"];

fn shape_of(targets: &Targets, layer: &str) -> Option<[usize; 2]> {
    targets.find(layer)?.shape()
}
