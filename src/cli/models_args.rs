//! The flags that name models and their files, and those of the commands that manage them.

use std::path::{Path, PathBuf};

use clap::Args;

use super::config;
use crate::flux::models::catalogue::Tag;
use crate::flux::models::demo;
use crate::io::file_names::has_weights_extension;
use crate::store::Store;
use crate::{Error, Kind, Options, Request, Result};

#[derive(Args)]
pub struct InfoArgs {
    /// A tag, demo, a diffusers folder, any GGUF or safetensors file, or an image
    pub model: String,

    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub files: FileArgs,
}

#[derive(Args)]
pub struct PullArgs {
    /// Tags, as `fluxcore list` shows them
    #[arg(value_name = "MODEL", required = true)]
    pub models: Vec<String>,

    /// Download nothing, and fail if a file is missing
    #[arg(long)]
    pub offline: bool,

    #[command(flatten)]
    pub store: StoreArgs,

    #[command(flatten)]
    pub variants: VariantArgs,
}

#[derive(Args)]
pub struct ListArgs {
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,

    /// List this folder's LoRAs [default: ComfyUI's or Forge's own, in --models-dir]
    #[arg(long, value_name = "DIR")]
    pub lora_dir: Option<PathBuf>,

    #[command(flatten)]
    pub store: StoreArgs,
}

#[derive(Args)]
pub struct RmArgs {
    /// Tags, as `fluxcore list` shows them
    #[arg(value_name = "MODEL", required = true)]
    pub models: Vec<String>,

    /// Accepted as in mold; rm never asks
    #[arg(short, long)]
    pub force: bool,

    #[command(flatten)]
    pub store: StoreArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Model files")]
pub struct FileArgs {
    #[command(flatten)]
    pub store: StoreArgs,

    #[command(flatten)]
    pub variants: VariantArgs,

    /// What the transformer is, where several kinds have its tensors [default: by its name]
    #[arg(long, ignore_case = true)]
    pub kind: Option<Kind>,

    /// Use this transformer: a file, any one shard, or a folder
    #[arg(long, value_name = "PATH")]
    pub transformer: Option<PathBuf>,

    /// Use this VAE
    #[arg(long, value_name = "PATH")]
    pub vae: Option<PathBuf>,

    /// Use this Qwen3, Qwen3-VL or Mistral: a file, any one shard, or a folder
    #[arg(long, value_name = "PATH")]
    pub text_encoder: Option<PathBuf>,

    /// Use this tokenizer.json, or that in an encoder's GGUF file, for FLUX.2 or FLUX 3
    #[arg(long, value_name = "PATH")]
    pub tokenizer: Option<PathBuf>,

    /// Use this T5, for FLUX.1
    #[arg(long, value_name = "PATH")]
    pub t5: Option<PathBuf>,

    /// Use this CLIP, for FLUX.1
    #[arg(long, value_name = "PATH")]
    pub clip: Option<PathBuf>,

    /// Use this tokenizer.json, or that in a GGUF file, for T5
    #[arg(long, value_name = "PATH")]
    pub t5_tokenizer: Option<PathBuf>,

    /// Use this tokenizer.json or vocab.json for CLIP
    #[arg(long, value_name = "PATH")]
    pub clip_tokenizer: Option<PathBuf>,

    /// Use this Redux: a file, or a diffusers folder, which holds SigLIP too [default: that of flux-redux]
    #[arg(long, value_name = "PATH")]
    pub redux_model: Option<PathBuf>,

    /// Use this SigLIP, for Redux
    #[arg(long, value_name = "PATH")]
    pub redux_encoder: Option<PathBuf>,

    /// Borrow from this FLUX.1 dev, for a transformer that has no embedders [default: an installed one]
    #[arg(long, value_name = "PATH")]
    pub embedders: Option<PathBuf>,
}

impl FileArgs {
    pub fn resolve(self, model: &str, prompt: &str, mut options: Options) -> (Request, Options) {
        options.models_dir = self.store.models_dir.unwrap_or(options.models_dir);
        let mut request = Request {
            kind: self.kind,
            transformer: self.transformer,
            vae: self.vae,
            text_encoder: self.text_encoder,
            tokenizer: self.tokenizer,
            t5: self.t5,
            clip: self.clip,
            t5_tokenizer: self.t5_tokenizer,
            clip_tokenizer: self.clip_tokenizer,
            t5_variant: self.variants.t5_variant,
            qwen3_variant: self.variants.qwen3_variant,
            redux_model: self.redux_model,
            redux_encoder: self.redux_encoder,
            embedders: self.embedders,
            ..Request::new(model, prompt)
        };
        config::get().locate(&mut request, Store::new(&options));
        // A name that fails here fails again when the request is resolved.
        let model = &request.model;
        if model != demo::NAME && Tag::parse(model).is_err() && !Path::new(model).exists() {
            request.model = Store::new(&options).listed_model(model).ok().flatten().unwrap_or(request.model);
        }
        (request, options)
    }
}

#[derive(Args)]
pub struct StoreArgs {
    /// Where tags are found and downloaded to, in mold's layout; ComfyUI's or Forge's models folder will do [default: ~/.mold/models]
    #[arg(long, value_name = "DIR")]
    pub models_dir: Option<PathBuf>,
}

impl StoreArgs {
    pub fn options(self) -> Options {
        let defaults = config::default_options();
        Options { models_dir: self.models_dir.unwrap_or(defaults.models_dir), ..defaults }
    }
}

#[derive(Args)]
pub struct VariantArgs {
    /// FLUX.1's T5: auto, fp16, q8, q6, q5, q4 or q3 [default: auto, the best that is installed, or else fp16]
    #[arg(long, value_name = "VARIANT")]
    pub t5_variant: Option<String>,

    /// Klein's Qwen3: auto, bf16, q8, q6, iq4 or q3; on FLUX 3, bf16, q8 or q4 [default: auto, the best that is installed, or else bf16]
    #[arg(long, value_name = "VARIANT")]
    pub qwen3_variant: Option<String>,
}

/// Returns the tags that `models` name, each once. For the demo it only logs that there is nothing to `verb`.
pub fn tags(models: &[String], verb: &str) -> Result<Vec<Tag>> {
    let mut tags = Vec::new();
    for model in models {
        if model == demo::NAME {
            log::info!("{model} is built in, so there is nothing to {verb}");
        } else if model.contains('/') || has_weights_extension(model) {
            let cause = format!("cannot {verb} {model:?}: it is a path or a repository, not a tag");
            return Err(Error::request(cause).and("`fluxcore list` shows the tags"));
        } else {
            let tag = Tag::parse(model)?;
            if !tags.contains(&tag) {
                tags.push(tag);
            }
        }
    }
    Ok(tags)
}
