//! The settings of an engine.

use std::path::PathBuf;
use std::str::FromStr;

use crate::tensor::cuda::{CompilerOptions, Paths};
use crate::{AttentionPath, ByteSize, ConvPath, Effort, Error, ExpandOptions, HubOptions, Result, Switch};

/// Settings that outlast a request. Start from the default and change what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The device to render on.
    pub device: DeviceChoice,
    /// Run the text encoder on the CPU whatever the device.
    pub text_encoders_on_cpu: bool,
    /// Check the latent for non-finite values after each step, and not only the last, to name the first that has them.
    pub check_each_step: bool,
    /// The limits on memory, and what stays loaded.
    pub memory: MemoryOptions,
    /// Which kernels a GPU runs.
    pub kernels: KernelOptions,
    /// The folder, in mold's layout, that tags are found in and downloaded to. The default is `~/.mold/models`.
    /// If it is ComfyUI's or Forge's, the models there go by their names, and their parts are not downloaded.
    pub models_dir: PathBuf,
    /// The folder in which the command and the server find LoRAs by name.
    pub(crate) lora_dir: Option<PathBuf>,
    /// mold's own models folder, which is searched next and never changed. The default is `~/.mold/models`.
    pub mold_models_dir: Option<PathBuf>,
    /// Where missing files come from.
    pub hub: HubOptions,
    /// Where prompts are expanded.
    pub expand: ExpandOptions,
    /// Where compiled kernels, tuning and the self-check's results are kept. The default is `~/.cache/fluxcore`;
    /// `None` keeps nothing.
    pub cache_dir: Option<PathBuf>,
    /// The NVRTC library or a folder that holds it. The default is to search for one.
    pub nvrtc: Option<PathBuf>,
    /// Compile the kernels at run time even if this binary holds them.
    pub jit: bool,
    /// Download NVRTC into the cache folder if a card needs kernels and there is no compiler. Off by default.
    pub fetch_nvrtc: bool,
}

impl Default for Options {
    fn default() -> Self {
        let home = std::env::home_dir();
        Self {
            device: DeviceChoice::Auto,
            text_encoders_on_cpu: false,
            check_each_step: false,
            memory: MemoryOptions::default(),
            kernels: KernelOptions::default(),
            models_dir: home.clone().unwrap_or_default().join(".mold/models"),
            lora_dir: None,
            mold_models_dir: home.as_ref().map(|home| home.join(".mold/models")),
            hub: HubOptions::default(),
            expand: ExpandOptions::default(),
            cache_dir: home.map(|home| home.join(".cache/fluxcore")),
            nvrtc: None,
            jit: false,
            fetch_nvrtc: false,
        }
    }
}

impl Options {
    pub(crate) fn compiler(&self) -> CompilerOptions {
        let (cache_dir, nvrtc) = (self.cache_dir.clone(), self.nvrtc.clone());
        CompilerOptions { cache_dir, nvrtc, jit: self.jit, fetch: self.fetch_nvrtc }
    }
}

/// The choice of a GPU's kernels, and the check on them. A CPU ignores these settings.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct KernelOptions {
    /// How attention is computed.
    pub attention: AttentionPath,
    /// How convolutions are computed.
    pub conv: ConvPath,
    /// Whether GGUF and FP8 weights are dequantised inside the GEMM, or before it. Both give the same bits.
    pub qmatmul: Switch,
    /// Whether kernels are checked against the CPU before their first use: by each engine, never, or once for each
    /// card, driver and version.
    pub self_check: Switch,
    /// Whether sm_90 and sm_100 use `wgmma` and `tcgen05` in place of `mma.sync`: or else fail, never, or where those
    /// kernels have passed the self-check on the card.
    pub native: Switch,
    /// How much work the self-check does.
    pub effort: Effort,
    /// A `fluxcore` program of the same build, which checks those kernels in a process of its own. Without one, they
    /// run only if the cache folder holds the result of an earlier check.
    pub checker: Option<PathBuf>,
}

impl KernelOptions {
    pub(crate) fn paths(&self) -> Paths {
        let qmatmul = (self.qmatmul != Switch::Auto).then_some(self.qmatmul == Switch::On);
        Paths { attention: self.attention, conv: self.conv, qmatmul }
    }
}

/// How memory is spent. Only a limit so low that the image is decoded in tiles changes the result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemoryOptions {
    /// The most VRAM for weights and workspace. The driver's context comes on top.
    pub max_vram: Option<ByteSize>,
    /// The most RAM to page-lock for weights. The default leaves 15% of it, and at least 8 GiB, available.
    pub max_pinned_ram: Option<ByteSize>,
    /// Whether the transformer streams: all of it, none of it, or what does not fit.
    pub offload: Switch,
    /// Keep the text encoder in VRAM, if the transformer fits beside it, even where that is not the default: for a
    /// single render, with `offload` on, or without `keep_transformer`.
    pub eager: bool,
    /// Whether only one request will come. Otherwise the text encoder, the workspace and the CUDA graphs stay in VRAM
    /// for the next, where they fit.
    pub renders_once: bool,
    /// Whether the text encoder is kept in pinned RAM, where it fits: at once, never, or from its second use.
    pub keep_encoder_in_ram: Switch,
    /// Whether the transformer stays loaded between renders. Only [`Switch::Off`] drops it.
    pub keep_transformer: Switch,
    /// Whether weights that each step would convert are converted once, at load: always, never, or where they fit.
    /// GGUF weights become BF16 only where they fit, even with [`Switch::On`].
    pub widen_fp8: Switch,
    /// Whether files are read through the page cache: always, never, or where they fit in RAM.
    pub page_cache: Switch,
    /// Whether files are read with io_uring, where it is allowed. Only [`Switch::Off`] forbids it.
    pub io_uring: Switch,
    /// The most RAM for encoded prompts and pictures. The default is 256 MB.
    pub prompt_cache: ByteSize,
}

impl MemoryOptions {
    /// Returns whether memory is spent for the sake of the next request.
    pub(crate) fn expects_more(&self) -> bool {
        !self.renders_once && self.keep_transformer != Switch::Off
    }
}

impl Default for MemoryOptions {
    fn default() -> Self {
        Self {
            max_vram: None,
            max_pinned_ram: None,
            offload: Switch::Auto,
            eager: false,
            renders_once: false,
            keep_encoder_in_ram: Switch::Auto,
            keep_transformer: Switch::Auto,
            widen_fp8: Switch::Auto,
            page_cache: Switch::Auto,
            io_uring: Switch::Auto,
            prompt_cache: ByteSize(256_000_000),
        }
    }
}

/// The device to render on. It parses from `auto`, `cpu`, `cuda` and `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first supported GPU. On a host that has no NVIDIA card, the CPU, with a warning.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this ordinal.
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_ascii_lowercase();
        match (text.as_str(), text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(ordinal)),
            _ => Err(Error::request("expected auto, cpu, cuda or cuda:N")),
        }
    }
}
