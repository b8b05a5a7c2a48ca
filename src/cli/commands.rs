//! The commands, and the text around their help.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::{Arg, CommandFactory, Parser, Subcommand};

use super::args::{
    BenchKernelsArgs, BenchLoadArgs, BenchRenderArgs, DeviceArgs, PlanArgs, RunArgs, TuneArgs, VerifyArgs,
};
use super::host_args::{BatchArgs, ServeArgs};
use super::kernel_args::EffortArgs;
use super::models_args::{InfoArgs, ListArgs, PullArgs, RmArgs};
use super::server_args::{PsArgs, UnloadArgs};
use crate::tensor::cuda::{KernelGroup, cubins};
use crate::verify::{arch_check, suite};

const EXAMPLES: &str = "\
Examples:
  fluxcore run demo \"a red circle on a blue background\"    # built in; needs no GPU and no download
  fluxcore run flux2-klein:q8 \"a lighthouse in fog\"
  fluxcore run flux2-klein-9b:q4 \"an owl\" --width 768 --seed 7 --batch 4 -o owl.png
  fluxcore run flux-dev:q4 \"a tea house at dusk\" --t5-variant q8
  fluxcore run flux2-klein-base \"a diving helmet\" --negative-prompt \"blurry, plastic\"
  fluxcore run flux2-klein \"give her the glasses\" --reference person.jpg --reference glasses.jpg
  fluxcore run flux-dev:q4 \"a portrait\" --lora style.safetensors --lora-scale 0.8
  fluxcore run ./FLUX.2-klein-4B \"a diffusers folder works too\" -o - > out.png
  fluxcore batch prompts.txt --out-dir pictures
  fluxcore serve --port 7680
  fluxcore run \"a heron\" --host localhost                   # the server keeps the model loaded
  fluxcore plan flux2-dev:q4 --vram 16GB
  fluxcore bench render flux2-klein:q8 --synthetic
  fluxcore verify";

const SHORT_EXAMPLES: &str = "\
Example: fluxcore run flux2-klein:q8 \"a lighthouse in fog\" --seed 7 -o lighthouse.png
--help lists every flag.";
/// Of the flags that stand under a heading, `-h` shows only these.
const COMMON_FLAGS: &str = "output expand expand_url width height steps guidance seed image strength mask reference \
                            lora lora_scale control device max_vram";

/// Returns the definition of every command and flag.
pub fn command() -> clap::Command {
    fn shorten(command: clap::Command) -> clap::Command {
        let is_rare =
            |arg: &Arg| arg.get_help_heading().is_some() && COMMON_FLAGS.split(' ').all(|id| arg.get_id() != id);
        command.mut_args(|arg| if is_rare(&arg) { arg.hide_short_help(true) } else { arg }).mut_subcommands(shorten)
    }
    shorten(Cli::command())
}

fn long_version() -> String {
    let builds = BTreeSet::from_iter(cubins::EMBEDDED.iter().map(|module| (module.target, module.release)));
    let targets = |release: Option<_>| {
        let own = builds.iter().filter(|build| release.is_none_or(|release| build.1 == release));
        Vec::from_iter(BTreeSet::from_iter(own.map(|build| build.0)).iter().map(ToString::to_string)).join(", ")
    };
    let kernels = if builds.is_empty() { "none; they are compiled on first use".into() } else { targets(None) };
    let releases = BTreeSet::from_iter(builds.iter().map(|build| build.1)).into_iter();
    let compilers = releases.map(|release| format!("\n  from CUDA compiler {release}: {}", targets(Some(release))));
    format!("{}\nembedded kernels: {kernels}{}", env!("CARGO_PKG_VERSION"), String::from_iter(compilers))
}

#[derive(Parser)]
#[command(version, long_version = long_version(), about = "Turns prompts into images with FLUX.1, FLUX.2 and FLUX 3", after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// Print only results, warnings and errors
    #[arg(short, long, global = true)]
    pub quiet: bool,

    /// Do not read mold's config.toml and mold.db
    #[arg(long, global = true, hide_short_help = true)]
    pub no_config: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Render a prompt
    #[command(after_help = SHORT_EXAMPLES, after_long_help = EXAMPLES)]
    Run(Box<RunArgs>),
    /// Render a file of jobs into a folder, on every GPU; run again, it renders what is missing
    Batch(Box<BatchArgs>),
    /// Answer mold's and OpenAI's image APIs over HTTP
    Serve(Box<ServeArgs>),
    /// Show what a server has loaded, and what it is doing
    Ps(PsArgs),
    /// Have a server free its models' memory
    Unload(UnloadArgs),
    /// Show what would be resident and what would stream; it needs no GPU and no download
    Plan(Box<PlanArgs>),
    /// Say what a model or a checkpoint is, and whether it would load, or how an image was made
    Info(Box<InfoArgs>),
    /// Download models
    Pull(PullArgs),
    /// Show every tag, and which are installed
    List(ListArgs),
    /// Remove the files that fluxcore downloaded for models
    Rm(RmArgs),
    /// Check every kernel against the CPU, on the GPU at hand
    Verify(VerifyArgs),
    /// Time a model's layers on the GPU at hand, and remember the fastest kernels; images stay the same
    Tune(Box<TuneArgs>),
    /// Measure speed and memory
    #[command(subcommand)]
    Bench(Bench),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
    /// Check groups of native kernels for the process that started this one
    #[command(hide = true, name = arch_check::COMMAND)]
    CheckNative {
        groups: Vec<KernelGroup>,
        #[command(flatten)]
        effort: EffortArgs,
        #[command(flatten)]
        device: DeviceArgs,
    },
    /// Run cases of verify for the process that started this one
    #[command(hide = true, name = suite::COMMAND)]
    CheckCases {
        #[arg(long)]
        first: usize,
        #[command(flatten)]
        args: VerifyArgs,
    },
}

#[derive(Subcommand)]
pub enum Bench {
    /// Time whole renders, stage by stage
    Render(Box<BenchRenderArgs>),
    /// Time each kernel of a render on its real shapes; it needs no files
    Kernels(Box<BenchKernelsArgs>),
    /// Compare the ways of reading a checkpoint
    Load(Box<BenchLoadArgs>),
}
