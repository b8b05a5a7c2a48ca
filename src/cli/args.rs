//! The flags. Each also has a variable; see `variables`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::config;
use super::edit_args::EditArgs;
use super::kernel_args::{EffortArgs, KernelArgs};
use super::memory_args::MemoryArgs;
use super::models_args::{FileArgs, StoreArgs};
use super::original::Original;
use super::prompt_args::PromptArgs;
use super::server_args::ServerArgs;
use super::view_args::ViewArgs;
use crate::boxes::unescaped;
use crate::json::Steering;
use crate::tensor::cuda::GpuSpec;
use crate::{ByteSize, DeviceChoice, Options, Padding, Precision, Request, Result, Switch};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct PlanArgs {
    /// A tag, demo, a diffusers folder or a transformer file
    pub model: String,

    /// The card to plan for [default: the GPU at hand, or l40s with --vram]
    #[arg(long, ignore_case = true, value_parser = Vec::from_iter(GpuSpec::known().map(|card| card.0)))]
    pub card: Option<String>,

    /// The size of the card, as in 24GB or 24GiB [default: that of --card, or what is free on the GPU at hand]
    #[arg(long, value_name = "SIZE")]
    pub vram: Option<ByteSize>,

    /// The host's RAM [default: what is available here]
    #[arg(long, value_name = "SIZE")]
    pub ram: Option<ByteSize>,

    /// Also list the launches of a step
    #[arg(long)]
    pub launches: bool,

    /// The length of the prompt, for FLUX 3; other models pad every prompt to one length
    #[arg(long, value_name = "N", default_value_t = Request::FILLER_TOKENS)]
    pub text_tokens: usize,

    /// As for run; with more than one image, the encoder stays resident if it fits
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub batch: u32,

    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub render: RenderArgs,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct BenchKernelsArgs {
    /// A tag, demo, a diffusers folder or a transformer file
    #[arg(default_value = "flux-dev:q8")]
    pub model: String,

    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub render: RenderArgs,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct TuneArgs {
    /// A tag, demo, a diffusers folder or a transformer file; it needs no download
    pub model: String,

    #[command(flatten)]
    pub render: RenderArgs,
}

#[derive(Args)]
pub struct BenchLoadArgs {
    /// Any file, or a tag whose transformer is installed
    #[arg(value_name = "FILE")]
    pub model: String,

    /// Times to read it with each method
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub repeats: u32,

    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub store: StoreArgs,

    #[command(flatten)]
    pub device: DeviceArgs,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct BenchRenderArgs {
    /// A tag, demo, a diffusers folder or a transformer file
    pub model: String,

    /// The prompt, which has little effect on the time
    pub prompt: Option<String>,

    /// Generate weights of the tag's real sizes, so that no files are needed
    #[arg(long)]
    pub synthetic: bool,

    /// Renders to run first and leave out
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(0..=1000))]
    pub warmup: u32,

    /// Renders to time
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub repeats: u32,

    /// Time more renders until their steps add up to this many seconds, up to 1000 renders
    #[arg(long, value_name = "SECONDS", default_value_t = 0, value_parser = clap::value_parser!(u32).range(0..=3600))]
    pub min_seconds: u32,

    /// Also render with --native-kernels 0, and report how far apart the two latents are
    #[arg(long)]
    pub against_portable: bool,

    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub render: RenderArgs,
}

#[derive(Args)]
#[command(override_usage = "fluxcore run [MODEL] [PROMPT]... [OPTIONS]", allow_negative_numbers = true)]
pub struct RunArgs {
    /// A tag, demo, a folder or a file; then the prompt, or else stdin is read
    #[arg(value_name = "MODEL PROMPT")]
    pub words: Vec<String>,

    /// The model, unless the first word names one [default: flux2-klein]
    #[arg(short, long)]
    pub model: Option<String>,

    /// Repeat the request that this image records; a model, a prompt or other flags change parts of it
    #[arg(long, value_name = "IMAGE", help_heading = "Image")]
    pub from: Option<PathBuf>,

    /// Render N images, with consecutive seeds and numbered names
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub batch: u32,

    /// The GPUs that may be used, as in 1,2; the lowest renders, unless --device names one
    #[arg(long, value_name = "LIST", help_heading = "Device")]
    pub gpus: Option<String>,

    #[command(flatten)]
    pub server: ServerArgs,

    /// Render in this process, even if a variable names a server
    #[arg(long, overrides_with = "local", hide_short_help = true)]
    pub local: bool,

    #[command(flatten)]
    pub output: OutputArgs,

    #[command(flatten)]
    pub view: ViewArgs,

    #[command(flatten)]
    pub prompt: PromptArgs,

    #[command(flatten)]
    pub render: RenderArgs,
}

/// What every command that renders takes.
#[derive(Args)]
pub struct RenderArgs {
    /// Width in pixels [default: 1024, or the picture's]
    ///
    /// Any will do: the next multiple of 16 is rendered, and cropped at the centre. The demo's default is 128.
    #[arg(long, help_heading = "Image")]
    pub width: Option<u32>,

    /// Height in pixels [default: 1024, or the picture's]
    ///
    /// Any will do: the next multiple of 16 is rendered, and cropped at the centre. The demo's default is 128.
    #[arg(long, help_heading = "Image")]
    pub height: Option<u32>,

    /// Denoising steps, 1 to 100 [default: the model's]
    #[arg(long, help_heading = "Image")]
    pub steps: Option<u32>,

    /// The time of each step, falling from at most 1, in place of even steps; they are still shifted
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Image")]
    pub sigmas: Vec<f64>,

    /// Replace the model's shift S, which makes a time t the noise level S t / (1 + (S - 1) t)
    ///
    /// 1 keeps --sigmas as they are. ComfyUI's shift for FLUX is the logarithm of this.
    #[arg(long, value_name = "S", help_heading = "Image")]
    pub shift: Option<f64>,

    /// Guidance, 0 to 100 [default: the model's]
    ///
    /// FLUX.1 schnell and distilled Klein ignore it.
    #[arg(long, help_heading = "Image")]
    pub guidance: Option<f32>,

    /// What to steer away from, on a Base model
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Image")]
    pub negative_prompt: Option<String>,

    /// Ignore any negative prompt, such as one from a variable or from mold's config
    #[arg(long, help_heading = "Image")]
    pub no_negative: bool,

    /// Use the fastest precision and attention that the card and the file allow, which changes the picture
    #[arg(long, help_heading = "Image")]
    pub fast: bool,

    /// The arithmetic of the transformer's blocks; all but exact are meant to be faster, and change the picture
    #[arg(long, default_value = "exact", ignore_case = true, help_heading = "Image")]
    pub precision: Precision,

    /// Skip the rest of a step when its first block has changed by less than this share, such as 0.08; for long schedules
    #[arg(long, value_name = "T", allow_negative_numbers = true, help_heading = "Image")]
    pub step_cache: Option<f32>,

    /// Where FLUX.2 Dev's prompt is padded
    #[arg(long, value_name = "SIDE", default_value = "auto", ignore_case = true, help_heading = "Image")]
    pub dev_padding: Padding,

    /// The seed, as in torch's CPU generator [default: random]
    #[arg(long, help_heading = "Image")]
    pub seed: Option<u64>,

    #[command(flatten)]
    pub edit: EditArgs,

    #[command(flatten)]
    pub files: FileArgs,

    #[command(flatten)]
    pub device: DeviceArgs,

    /// Where the text encoder runs [default: on --device]
    #[arg(long, value_name = "WHERE", ignore_case = true, help_heading = "Device")]
    pub device_text_encoders: Option<Place>,

    /// Check for non-finite values after each step, to name the first that has them
    #[arg(long, help_heading = "Device")]
    pub flux_debug_nonfinite: bool,

    #[command(flatten)]
    pub memory: MemoryArgs,

    #[command(flatten)]
    pub kernels: KernelArgs,
}

impl RenderArgs {
    /// Returns options that have only the folders in which names are looked up.
    pub fn folders(&self) -> Options {
        let defaults = config::default_options();
        Options {
            models_dir: self.files.store.models_dir.clone().unwrap_or(defaults.models_dir),
            cache_dir: self.device.cache_dir.clone().or(defaults.cache_dir),
            lora_dir: self.edit.lora_dir.clone(),
            ..defaults
        }
    }

    pub fn resolve(self, model: &str, prompt: &str) -> Result<(Request, Options)> {
        let (mut request, steering, options) = self.resolve_apart(model, prompt)?;
        steering.add_to(&mut request).map(|()| (request, options))
    }

    /// Keeps the control and Redux flags apart, since the pictures for them may come with later requests.
    pub fn resolve_apart(self, model: &str, prompt: &str) -> Result<(Request, Steering, Options)> {
        let Self { width, height, steps, guidance, seed, precision, dev_padding, .. } = self;
        let (mut base, mut options) = self.files.resolve(model, &unescaped(prompt), self.device.options());
        let negative_prompt = if self.no_negative { Some(String::new()) } else { self.negative_prompt };
        let negative_prompt = negative_prompt.as_deref().map(unescaped);
        options.check_each_step = self.flux_debug_nonfinite;
        (options.memory, options.kernels) = (self.memory.into(), self.kernels.into());
        options.text_encoders_on_cpu = self.device_text_encoders == Some(Place::Cpu);
        (base.step_cache, base.fast) = (self.step_cache, self.fast);
        (base.sigmas, base.shift) = (self.sigmas, self.shift);
        let steering = self.edit.add_to(&mut base, &mut options)?;
        Ok((
            Request { negative_prompt, width, height, steps, guidance, seed, precision, dev_padding, ..base },
            steering,
            options,
        ))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// A file, a folder, or - for stdout [default: fluxcore-MODEL-TIME.png]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// The file format [default: by the extension, or png]
    #[arg(long, ignore_case = true)]
    pub format: Option<Format>,

    /// Replace the file that --output names, if it exists
    #[arg(long)]
    pub overwrite: bool,

    /// Leave the prompt and settings out of the file
    #[arg(long)]
    pub no_metadata: bool,

    /// The image that `--from` repeats.
    #[arg(skip)]
    pub original: Option<Original>,
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    pub device: NamedDevice,

    /// Where compiled kernels, tuning and the self-check's results are kept [default: ~/.cache/fluxcore]
    #[arg(long, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,

    /// The NVRTC library, or a folder that holds it, for kernels that this binary lacks
    #[arg(long, value_name = "PATH")]
    pub nvrtc: Option<PathBuf>,

    /// Compile the kernels at run time even if this binary holds them
    #[arg(long)]
    pub jit: bool,

    /// Download nothing, not even NVRTC when there is a card and no compiler
    #[arg(long)]
    pub offline: bool,
}

#[derive(Clone, Copy)]
pub struct NamedDevice {
    choice: DeviceChoice,
    /// Whether it was `cuda`, which is the first GPU to a render, and every GPU to a batch or a server.
    pub is_any_gpu: bool,
}

impl std::str::FromStr for NamedDevice {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self { choice: text.parse()?, is_any_gpu: text.trim().eq_ignore_ascii_case("cuda") })
    }
}

impl DeviceArgs {
    pub fn options(self) -> Options {
        let mut defaults = config::default_options();
        defaults.hub.offline |= self.offline;
        let Self { device: NamedDevice { choice: device, .. }, nvrtc, jit, .. } = self;
        let cache_dir = self.cache_dir.or(defaults.cache_dir.clone());
        Options { device, cache_dir, nvrtc, jit, fetch_nvrtc: !self.offline, ..defaults }
    }
}

#[derive(Args)]
pub struct VerifyArgs {
    /// Run only the cases whose names contain this
    pub filter: Option<String>,

    /// How many random shapes to try for each case
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=1000))]
    pub rounds: u64,

    /// Spread each tensor over 9 GB, to check offsets past 32 bits; needs 60 GB of VRAM
    #[arg(long)]
    pub far: bool,

    /// With 0, leave out the wgmma and tcgen05 kernels
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    pub native_kernels: Switch,

    #[command(flatten)]
    pub effort: EffortArgs,

    #[command(flatten)]
    pub device: DeviceArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Png,
    #[value(alias = "jpg")]
    Jpeg,
    Webp,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Place {
    Cpu,
    #[value(alias = "auto", alias = "gpu:0")]
    Gpu,
}
