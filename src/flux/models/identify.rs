//! Says what a checkpoint is, from the names and shapes of its tensors.

use std::fmt;

use super::{EncoderNetwork, Kind, Part, flux1, flux2, flux3};
use crate::Result;
use crate::flux::nn::vae::VaeSpec;
use crate::io::Checkpoint;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Identity {
    /// A transformer. Of the kinds that have the same tensors, it names the first.
    Transformer(Kind),
    Vae(&'static VaeSpec),
    Encoder(EncoderNetwork),
    /// A ControlNet, Redux's projector or SigLIP.
    AddOn(Part),
    Adapter,
    /// A checkpoint that cannot be run: what it is, and what to use instead.
    Unsupported(&'static str, &'static str),
    Unknown,
}

const OTHER_FORMAT: &str = "Use a GGUF, NVFP4, INT8, FP8 or BF16 file of the same model";
const OTHER_MODEL: &str = "Use a FLUX.1, FLUX.2 or FLUX 3 text-to-image model; `fluxcore list` shows some";
const OTHER_CONTROLNET: &str = "Use one in InstantX's layout, such as flux-controlnet";
const BY_REFERENCE: &str =
    "To draw from a picture, give it to FLUX.1 with --redux, or to a FLUX.2 model as a reference";

/// Parts of tensor names. The first match wins, so the more particular come first.
const SIGNATURES: [(&[&str], Identity); 26] = {
    use Identity::*;
    [
        (&["ip_adapter", "image_proj.", "_k_ip."], Unsupported("an IP-Adapter", BY_REFERENCE)),
        (&["pulid_"], Unsupported("a PuLID adapter", BY_REFERENCE)),
        (&["redux_up."], AddOn(Part::Redux)),
        (&["positional_embedding_res"], Unsupported("Long-CLIP in its own layout", "Use its transformers file")),
        (&["lora_A", "lora_B", "lora_down", "lora_up", ".down.weight", "lokr_w1", "hada_w1"], Adapter),
        (&[".SCB"], Unsupported("an 8-bit bitsandbytes checkpoint", OTHER_FORMAT)),
        (
            &["input_hint_block.", "controlnet_cond_embedding."],
            Unsupported("a ControlNet that reads pixels, as XLabs' do", OTHER_CONTROLNET),
        ),
        (&["controlnet_x_embedder."], AddOn(Part::ControlNet)),
        (&["controlnet_"], Unsupported("a ControlNet of an unknown layout", OTHER_CONTROLNET)),
        (&["distilled_guidance_layer."], Unsupported("a Chroma model", OTHER_MODEL)),
        (&["token_refiner."], Unsupported("a Hunyuan model", OTHER_MODEL)),
        (&["mode_blocks.video"], Unsupported("a FLUX 3 video or action model", OTHER_MODEL)),
        (&["txt_mode_blocks."], Transformer(Kind::KleinBase3)),
        (&["double_stream_modulation_"], Transformer(Kind::Klein)),
        (&["double_blocks.", "single_transformer_blocks."], Transformer(Kind::Schnell)),
        (&["label_emb.", "add_embedding."], Unsupported("an SDXL model", OTHER_MODEL)),
        (&["input_blocks.", "joint_blocks.", "time_embedding."], Unsupported("a Stable Diffusion model", OTHER_MODEL)),
        (&["transformer_blocks.", "noise_refiner."], Unsupported("a transformer other than FLUX's", OTHER_MODEL)),
        (&["bn.running_mean"], Vae(&flux2::VAE)),
        (&["post_quant_conv."], Unsupported("a VAE of another model", "Use the VAE that came with the model")),
        (&["decoder.conv_in."], Vae(&flux1::VAE)),
        (&["encoder.block.", "enc.blk."], Encoder(EncoderNetwork::T5)),
        (&["embeddings.patch_embedding.bias"], AddOn(Part::ReduxEncoder)),
        (&["embeddings.token_embedding.", "text_model.", "resblocks."], Encoder(EncoderNetwork::Clip)),
        (&["self_attn.q_norm.", "attn_q_norm."], Encoder(EncoderNetwork::Language(&flux2::QWEN3))),
        (&["self_attn.q_proj.", "attn_q."], Encoder(EncoderNetwork::Language(&flux2::MISTRAL))),
    ]
};

/// Returns what a network's names may start with, in a file of its own or in one that holds a whole model.
fn wrappers(part: Part) -> &'static [&'static str] {
    match part {
        Part::Transformer => &["model.diffusion_model.", "diffusion_model.", "transformer."],
        Part::Vae => &["vae.", "first_stage_model."],
        Part::T5 => &["text_encoders.t5xxl.transformer."],
        Part::Clip => &["text_encoders.clip_l.transformer."],
        Part::TextEncoder => &[
            "text_encoders.qwen3_4b.transformer.",
            "text_encoders.qwen3vl_4b.transformer.",
            "text_encoders.qwen3_8b.transformer.",
            "text_encoders.mistral3_24b.transformer.",
        ],
        _ => &[],
    }
}

/// Returns the networks that an all-in-one checkpoint holds beside its transformer.
pub fn bundled(file: &Checkpoint) -> Vec<Part> {
    let parts = [Part::TextEncoder, Part::T5, Part::Clip, Part::Vae].into_iter();
    parts.filter(|&part| wrappers(part).iter().any(|wrapper| file.has_prefix(wrapper))).collect()
}

impl Identity {
    /// Narrows the checkpoint to `part` if it holds several networks, and says what is left.
    pub fn of(file: &mut Checkpoint, part: Part) -> Self {
        if file.listing().any(|(name, ..)| name.ends_with(".diff") || name.ends_with(".diff_b")) {
            return Self::Adapter;
        }
        file.descend(wrappers(part));
        let has = |parts: &[&str]| file.listing().any(|(name, ..)| parts.iter().any(|part| name.contains(part)));
        let guided = || has(&["guidance_in.", "guidance_embedder."]);
        let architecture = file.metadata("general.architecture").and_then(|name| name.as_str());
        let sees_pictures = || {
            has(&["visual.", "language_model."])
                || architecture.is_some_and(|name| flux3::QWEN3_VL.architectures.contains(&name))
        };
        // Nunchaku calls its own low-rank branches `lora_down` and `lora_up`.
        let matches =
            |(parts, identity): &&(&[&str], Self)| has(parts) && !(*identity == Self::Adapter && has(&[".qweight"]));
        match SIGNATURES.iter().find(matches).map_or(Self::Unknown, |(_, identity)| *identity) {
            Self::Transformer(Kind::Klein) if guided() => Self::Transformer(Kind::Dev2),
            Self::Transformer(Kind::KleinBase3) if has(&["ref_time_in.", "target_timestep_embedder."]) => {
                Self::Transformer(Kind::Klein3)
            }
            // Qwen3-VL's language model has the shapes of Qwen3's, and would give a wrong picture in its place.
            Self::Encoder(EncoderNetwork::Language(spec)) if spec.has_qk_norms && sees_pictures() => {
                Self::Encoder(EncoderNetwork::Language(&flux3::QWEN3_VL))
            }
            Self::Transformer(Kind::Schnell) => match conditioned_kind(file) {
                Some(kind) if guided() => Self::Transformer(kind),
                Some(_) => Self::Unsupported("a Fill or control model with no guidance embedder", OTHER_MODEL),
                // Some fine-tunes of dev have lost all their embedders.
                None if guided() || !has(&["time_in.", "timestep_embedder."]) => Self::Transformer(Kind::Dev1),
                None => Self::Transformer(Kind::Schnell),
            },
            identity => identity,
        }
    }

    /// Refuses a checkpoint that is not one that can be `part`.
    pub fn expect(file: &mut Checkpoint, part: Part) -> Result<Self> {
        let found = Self::of(file, part);
        if found.part() != Some(part) {
            return Err(found.refusal(file, part, wanted(part)));
        }
        let Some(format) = file.unsupported_format() else { return Ok(found) };
        Err(file.error(format_args!("has layers in {format:?}, which fluxcore cannot read. {OTHER_FORMAT}")))
    }

    pub fn refusal(self, file: &Checkpoint, part: Part, wanted: impl fmt::Display) -> crate::Error {
        let flag = part.flag();
        file.error(match self {
            Self::Unsupported(what, fix) => format!("is {what}, which fluxcore cannot run. {fix}"),
            Self::Adapter => format!("is {self}, not {wanted}. Name a model, and pass this with --lora"),
            Self::AddOn(own) if part == Part::Transformer => {
                format!("is {self}, not {wanted}. Name a FLUX.1 model, and pass this with {}", own.flag())
            }
            Self::Unknown => format!("is not {wanted}. Pass the right file with {flag}"),
            _ => format!("is {self}, not {wanted}. Pass the right file with {flag}"),
        })
    }

    /// Returns the role that it can play.
    pub fn part(self) -> Option<Part> {
        Some(match self {
            Self::Transformer(_) => Part::Transformer,
            Self::Vae(_) => Part::Vae,
            Self::Encoder(network) => network.part(),
            Self::AddOn(part) => part,
            Self::Adapter | Self::Unsupported(..) | Self::Unknown => return None,
        })
    }
}

fn wanted(part: Part) -> &'static str {
    match part {
        Part::Transformer => "a FLUX transformer",
        Part::TextEncoder => "a Qwen3, Qwen3-VL or Mistral text encoder",
        Part::T5 => "a T5 text encoder",
        Part::Clip => "a CLIP text encoder",
        Part::Vae => "a FLUX VAE",
        Part::Tokenizer | Part::T5Tokenizer | Part::ClipTokenizer => "a tokenizer",
        Part::ControlNet => "a FLUX.1 ControlNet",
        Part::Redux => "FLUX.1 Redux",
        Part::ReduxEncoder => "a SigLIP vision encoder",
    }
}

/// Returns the kind of a FLUX.1 transformer that takes a picture in extra channels of its input.
fn conditioned_kind(file: &Checkpoint) -> Option<Kind> {
    let shape = |names: [&str; 2]| names.iter().find_map(|name| file.dimensions(&format!("{name}.weight")).ok());
    match (shape(["img_in", "x_embedder"])?.1, shape(["final_layer.linear", "proj_out"])?.0) {
        (384, 64) => Some(Kind::Fill),
        (128, 64) => Some(Kind::Canny),
        _ => None,
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Transformer(kind) => return write!(f, "a {kind} transformer"),
            Self::Vae(spec) => return write!(f, "a {} VAE", spec.family),
            Self::Encoder(EncoderNetwork::Language(spec)) => return write!(f, "a {} text encoder", spec.name),
            Self::Encoder(network) => wanted(network.part()),
            Self::AddOn(part) => wanted(*part),
            Self::Adapter => "a LoRA adapter",
            Self::Unsupported(what, _) => what,
            Self::Unknown => "a checkpoint of an unknown model",
        })
    }
}
