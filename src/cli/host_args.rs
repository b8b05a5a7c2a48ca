//! The flags of `batch` and `serve`, which run many renders.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;

use clap::Args;

use super::args::{Format, RenderArgs};
use super::console::LogFormat;
use super::prompt_args::PromptArgs;
use super::{config, console};
use crate::batch::Shard;
use crate::json::Defaults;
use crate::serve::RateLimit;
use crate::tensor::cuda::Gpu;
use crate::{DeviceChoice, Engine, Error, Result, expand, pool};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct BatchArgs {
    /// A prompt on each line, JSON Lines of requests, or a CSV or TSV table of them; - is stdin
    pub jobs: PathBuf,

    /// Where the images and manifest.jsonl go; what is there already is not rendered again
    #[arg(long, value_name = "DIR")]
    pub out_dir: PathBuf,

    /// Render only share I of N, counted from 0 [default: from Slurm or a Kubernetes indexed job, or all]
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,

    /// The number of shards, where the scheduler gives only an index
    #[arg(long, value_name = "N")]
    pub shard_count: Option<usize>,

    /// Images for each job, with consecutive seeds
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub batch: u32,

    /// Replace a file that has a job's name but is not that job's image as it stands
    #[arg(long)]
    pub overwrite: bool,

    /// Also write contact sheets of the images, into grid/ in the folder
    #[arg(long, help_heading = "Output")]
    pub grid: bool,

    /// Only check the jobs, and say what is left to render
    #[arg(long)]
    pub check: bool,

    #[command(flatten)]
    pub host: HostArgs,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct ServeArgs {
    /// The address to listen on; any but a loopback one needs --api-key
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = address)]
    pub bind: IpAddr,

    /// 0 takes any free port
    #[arg(long, default_value_t = 7680)]
    pub port: u16,

    /// A key, a comma list, or @FILE with one on each line; clients send it as X-Api-Key or as a bearer token
    #[arg(long, value_name = "KEYS")]
    pub api_key: Option<String>,

    /// How many requests may wait
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub queue_size: u16,

    /// Seconds that a client may take over its headers, or stay silent while it sends or receives
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..=3600))]
    pub client_timeout: u64,

    /// Renders that each address may ask for, as in 10/min [default: no limit]
    #[arg(long, value_name = "N/PERIOD")]
    pub rate_limit: Option<RateLimit>,

    /// A web page that may call the server, as in https://example.com, or * [default: none]
    #[arg(long, value_name = "ORIGIN")]
    pub cors_origin: Option<String>,

    /// Load the default model onto every device at the start; /health answers 503 until that is done
    #[arg(long)]
    pub preload: bool,

    /// The form of the lines on stderr
    #[arg(long, value_name = "FORMAT", ignore_case = true, default_value = "text")]
    pub log_format: LogFormat,

    #[command(flatten)]
    pub host: HostArgs,
}

/// The flags of `run` are the defaults of each request.
#[derive(Args)]
pub struct HostArgs {
    /// The model of a request that names none [default: flux2-klein]
    #[arg(short, long)]
    model: Option<String>,

    /// The GPUs to use, as in 0,2 [default: all, unless --device names one]
    #[arg(long, value_name = "LIST")]
    gpus: Option<String>,

    /// The file format
    #[arg(long, ignore_case = true, default_value = "png")]
    format: Format,

    /// Leave the prompt and settings out of each image
    #[arg(long)]
    no_metadata: bool,

    /// Also log each render's decisions about memory
    #[arg(long)]
    verbose: bool,

    #[command(flatten)]
    prompt: PromptArgs,

    #[command(flatten)]
    render: RenderArgs,
}

pub struct Host {
    /// The engine that checks requests. The pool's workers render them.
    pub engine: Engine,
    pub defaults: Defaults,
    gpus: Option<Vec<usize>>,
    /// Whether `--device` was `cuda`, with no ordinal.
    is_any_gpu: bool,
}

impl HostArgs {
    pub fn resolve(self) -> Result<Host> {
        if !self.verbose {
            console::hide_each_render();
        }
        let is_any_gpu = self.render.device.device.is_any_gpu;
        let (model, has_transformer) =
            (self.model.as_deref().unwrap_or(config::default_model()), self.render.files.transformer.is_some());
        let (mut request, steering, mut options) = self.render.resolve_apart(model, "")?;
        // The files that mold's config names are for that model alone.
        let is_located = request.model != model || request.transformer.is_some() != has_transformer;
        self.prompt.add_to(&mut request, &mut options);
        expand::check_if_named(&options.expand)?;
        let defaults = Defaults {
            request,
            steering,
            names_model: self.model.is_some() || is_located,
            config: config::get().clone(),
            format: self.format.into(),
            has_metadata: !self.no_metadata && config::embeds_metadata(),
        };
        Ok(Host { engine: Engine::new(options), defaults, gpus: ordinals(self.gpus.as_deref())?, is_any_gpu })
    }
}

impl Host {
    /// Returns the devices to render on. One that `--device` names wins over `--gpus`.
    pub fn devices(&self) -> Result<Vec<DeviceChoice>> {
        let device = self.engine.options().device;
        let ordinals = match &self.gpus {
            Some(listed) if self.is_any_gpu || device == DeviceChoice::Auto => listed.clone(),
            None if self.is_any_gpu => Gpu::all().map_err(|error| error.and("Or render with --device cpu"))?,
            _ => return Ok(pool::devices(device)),
        };
        Ok(ordinals.into_iter().map(DeviceChoice::Cuda).collect())
    }
}

/// Parses `--gpus` into ascending ordinals. `None` means all.
pub fn ordinals(list: Option<&str>) -> Result<Option<Vec<usize>>> {
    let Some(list) = list.filter(|list| !list.eq_ignore_ascii_case("all")) else { return Ok(None) };
    let parsed: Result<BTreeSet<_>, _> = list.split(',').map(|ordinal| ordinal.trim().parse()).collect();
    let invalid = |_| Error::request(format_args!("--gpus {list}: expected numbers, as in 0,2, or all"));
    Ok(Some(Vec::from_iter(parsed.map_err(invalid)?)))
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    let literal = if text.eq_ignore_ascii_case("localhost") { "127.0.0.1" } else { text.trim_matches(['[', ']']) };
    literal.parse().map_err(|_| "expected an IP address with no port, such as 127.0.0.1, 0.0.0.0 or ::")
}
