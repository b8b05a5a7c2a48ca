//! Tells what a checkpoint is, and loads it as the network that its family describes.

use std::sync::Arc;

use super::catalogue::Model;
use super::identify::Identity;
use super::{EncoderNetwork, Kind, Part, package};
use crate::Result;
use crate::flux::nn::encoder::{Clip, LanguageModel, T5, TextEncoder};
use crate::flux::nn::transformer::{ControlNet, Transformer};
use crate::flux::nn::vae::VaeSpec;
use crate::flux::nn::{Config, Pretrained};
use crate::io::Checkpoint;
use crate::io::file_names::is_anonymous;

/// Returns the key under which a part's config names its class, and the classes that we run.
fn classes(part: Part) -> (&'static str, &'static [&'static str]) {
    match part {
        Part::Transformer => {
            ("_class_name", &["FluxTransformer2DModel", "Flux2Transformer2DModel", "Flux3Transformer2DModel"])
        }
        Part::Vae => ("_class_name", &["AutoencoderKL", "AutoencoderKLFlux2"]),
        Part::T5 => ("model_type", &["t5"]),
        Part::Clip => ("model_type", &["clip", "clip_text_model"]),
        Part::ControlNet => ("_class_name", &["FluxControlNetModel"]),
        Part::Redux => ("_class_name", &["ReduxImageEncoder"]),
        Part::ReduxEncoder => ("model_type", &["siglip", "siglip_vision_model"]),
        _ => ("model_type", &["qwen3", "qwen3_vl", "qwen3_vl_text", "mistral3", "mistral", "llama"]),
    }
}

impl Pretrained {
    /// A folder's config describes a file only if the file is named as diffusers and transformers name theirs, and
    /// the config is not that of another part.
    pub fn new(file: Checkpoint, part: Part) -> Result<Self> {
        let name = file.path().file_name().unwrap_or_default().to_string_lossy();
        let described = is_anonymous(&name);
        let config = (described && part.is_network()).then(|| Config::open(file.path().with_file_name("config.json")));
        // Nunchaku's single files carry diffusers' config in their metadata.
        let carried = file.metadata("config").and_then(|json| json.as_str()).filter(|_| file.is_nunchaku());
        let carried = carried.map(|json| Config::parse(file.path().into(), json));
        let mut config = carried.or(config).transpose()?.unwrap_or_default();
        package::translate(&mut config)?;
        let is_of = |part| classes(part).1.iter().any(|class| config.json[classes(part).0] == *class);
        let networks = [
            Part::Transformer,
            Part::Vae,
            Part::T5,
            Part::Clip,
            Part::TextEncoder,
            Part::ControlNet,
            Part::Redux,
            Part::ReduxEncoder,
        ];
        if !is_of(part) && networks.into_iter().any(is_of) {
            return Ok(Self { file, config: Config::default() });
        }
        let (key, known) = classes(part);
        let fix = format!("Pass a file of one of those with {}", part.flag());
        config.require(key, known, &fix)?;
        if file.listing().any(|(name, _, dtype)| dtype.is_err() && name.contains("weight")) {
            config.require("quantization_config/quant_method", &["modelopt", "bitsandbytes", "nunchaku_lite"], &fix)?;
        }
        // A model that reads both text and pictures describes each half separately.
        let half = if part == Part::ReduxEncoder { "vision_config" } else { "text_config" };
        if config.json[half].is_object() {
            config.json = config.json[half].take();
            config.require(key, known, &fix)?;
        }
        Ok(Self { file, config })
    }
}

/// What can be told of a transformer before it is loaded.
#[derive(Clone, Copy)]
pub struct TransformerInfo {
    pub kind: Kind,
    pub width: usize,
    /// Whether it needs the input layers and embedders of another checkpoint.
    pub lacks_embedders: bool,
}

impl TransformerInfo {
    pub fn of(file: &mut Checkpoint) -> Result<Self> {
        let Identity::Transformer(kind) = Identity::expect(file, Part::Transformer)? else {
            unreachable!("only a transformer can play that part")
        };
        file.require_all_shards()?;
        let names = kind.spec().transformer.names_in(file);
        let has = |layer| file.has_prefix(&format!("{layer}."));
        let lacks_embedders = kind == Kind::Dev1 && ![names.image_in, names.time_in].into_iter().any(has);
        let first = if lacks_embedders { names.text_in } else { names.image_in };
        Ok(Self { kind, width: file.dimensions(&format!("{first}.weight"))?.0, lacks_embedders })
    }
}

/// Loads a transformer as a model of `kind`, which its tensors must allow. A control adapter makes Canny or Depth of dev.
/// If the file lacks its embedders, `embedders` is called to open a checkpoint that has them.
pub fn transformer(
    mut stored: Pretrained,
    kind: Kind,
    embedders: impl FnOnce() -> Result<Checkpoint>,
) -> Result<Transformer> {
    let TransformerInfo { kind: stored_kind, width, lacks_embedders } = TransformerInfo::of(&mut stored.file)?;
    let embedders = lacks_embedders.then(|| embedders().and_then(check_embedder_source)).transpose()?;
    let (spec, published) = (kind.spec(), Some(&Model::like(kind, width).sizes).filter(|sizes| sizes.width == width));
    let blocks = published.map(|sizes| &sizes.blocks[..]);
    let mut loaded = Transformer::load(&stored, &spec.transformer, width, embedders.as_ref(), blocks)?;
    let (inputs, outputs) = (loaded.input_channels(), loaded.latent_channels());
    if inputs != stored_kind.spec().input_channels(outputs) {
        let name = spec.transformer.names_in(&stored.file).image_out;
        let cause = format!("has a shape with {outputs} rows, but the model's input has {inputs} channels");
        return Err(stored.file.error(format_args!("tensor {name}.weight {cause}")).and(crate::io::OTHER_FILE));
    }
    if inputs < spec.input_channels(outputs) {
        loaded.widen_input(spec.input_channels(outputs));
    }
    Ok(loaded)
}

pub fn controlnet(mut stored: Pretrained) -> Result<ControlNet> {
    Identity::expect(&mut stored.file, Part::ControlNet)?;
    let is_guided = stored.file.listing().any(|(name, ..)| name.contains("guidance_"));
    ControlNet::load(&stored, &if is_guided { Kind::Dev1 } else { Kind::Schnell }.spec().transformer)
}

fn check_embedder_source(mut file: Checkpoint) -> Result<Checkpoint> {
    match TransformerInfo::of(&mut file)? {
        TransformerInfo { kind: Kind::Dev1, lacks_embedders: false, .. } => Ok(file),
        _ => Err(file.error("does not have the embedders of FLUX.1 dev. Pass a flux-dev checkpoint with --embedders")),
    }
}

pub fn text_encoder(mut stored: Pretrained, part: Part) -> Result<Arc<dyn TextEncoder>> {
    Ok(match Identity::expect(&mut stored.file, part)? {
        Identity::Encoder(EncoderNetwork::Language(spec)) => Arc::new(LanguageModel::load(stored, spec)?),
        Identity::Encoder(EncoderNetwork::Clip) => Arc::new(Clip::load(stored)?),
        _ => Arc::new(T5::load(stored)?),
    })
}

/// Loads one half of a VAE. `half` is the `load` of its encoder, or of its decoder.
pub fn vae<T>(mut stored: Pretrained, half: fn(Pretrained, &'static VaeSpec) -> Result<T>) -> Result<T> {
    let Identity::Vae(spec) = Identity::expect(&mut stored.file, Part::Vae)? else {
        unreachable!("only a VAE can play that part")
    };
    half(stored, spec)
}
