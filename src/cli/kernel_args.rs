//! The flags that choose and check a GPU's kernels. Three have the names of mold's variables.

use clap::Args;

use crate::{AttentionPath, ConvPath, Effort, KernelOptions, Switch};

/// This path names the running program even after an upgrade has replaced its file.
pub const OWN_PROGRAM: &str = "/proc/self/exe";

#[derive(Args)]
pub struct EffortArgs {
    /// How much work goes into checking and timing kernels
    #[arg(long, value_name = "HOW", default_value = "full", ignore_case = true, hide_short_help = true)]
    pub effort: Effort,
}

#[derive(Args)]
#[command(next_help_heading = "Kernels")]
pub struct KernelArgs {
    /// How attention is computed; int8 is meant to be faster, and changes the picture a little
    #[arg(long, value_name = "PATH", default_value = "flash", ignore_case = true)]
    attn: AttentionPath,

    /// How convolutions are computed
    #[arg(long, value_name = "PATH", default_value = "tiled", ignore_case = true)]
    conv: ConvPath,

    /// Dequantise GGUF and FP8 weights inside the GEMM: 1, 0 to dequantise them first, or auto by shape and card
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    flux2_qmatmul: Switch,

    /// Check kernels against the CPU before using them: 1 in each process, 0 never, auto once for each card
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    self_check: Switch,

    /// Use wgmma on sm_90 and tcgen05 on sm_100: 1 or else fail, 0 never, auto where they pass the self-check
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    native_kernels: Switch,

    #[command(flatten)]
    effort: EffortArgs,
}

impl From<KernelArgs> for KernelOptions {
    fn from(args: KernelArgs) -> Self {
        Self {
            attention: args.attn,
            conv: args.conv,
            qmatmul: args.flux2_qmatmul,
            self_check: args.self_check,
            native: args.native_kernels,
            effort: args.effort.effort,
            checker: Some(OWN_PROGRAM.into()),
        }
    }
}
