//! The one place where settings are read from the environment. Each flag `--some-name` has the variable
//! `FLUXCORE_SOME_NAME`, and then mold's name for the same setting. An empty variable counts as unset.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ContextValue};
use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::base::files;
use crate::{HubOptions, Options, Switch};

/// A flag, and mold's variable for it.
const MOLD_NAMES: [(&str, &str); 33] = [
    ("host", "MOLD_HOST"),
    ("model", "MOLD_DEFAULT_MODEL"),
    ("models-dir", "MOLD_MODELS_DIR"),
    ("t5-variant", "MOLD_T5_VARIANT"),
    ("qwen3-variant", "MOLD_QWEN3_VARIANT"),
    ("device", "MOLD_DEVICE"),
    ("device-text-encoders", "MOLD_PLACE_TEXT_ENCODERS"),
    ("offload", "MOLD_OFFLOAD"),
    ("eager", "MOLD_EAGER"),
    ("keep-te-ram", "MOLD_KEEP_TE_RAM"),
    ("flux-keep-transformer", "MOLD_FLUX_KEEP_TRANSFORMER"),
    ("flux2-fp8-cache", "MOLD_FLUX2_FP8_CACHE"),
    ("flux-debug-nonfinite", "MOLD_FLUX_DEBUG_NONFINITE"),
    ("flux2-qmatmul", "MOLD_FLUX2_QMATMUL"),
    ("expand", "MOLD_EXPAND"),
    ("expand-url", "MOLD_EXPAND_BACKEND"),
    ("expand-model", "MOLD_EXPAND_MODEL"),
    ("preview", "MOLD_PREVIEW"),
    ("port", "MOLD_PORT"),
    ("api-key", "MOLD_API_KEY"),
    ("queue-size", "MOLD_QUEUE_SIZE"),
    ("gpus", "MOLD_GPUS"),
    ("cors-origin", "MOLD_CORS_ORIGIN"),
    ("rate-limit", "MOLD_RATE_LIMIT"),
    ("attn", "MOLD_ATTN"),
    ("conv", "MOLD_CONV"),
    ("transformer", "MOLD_TRANSFORMER_PATH"),
    ("vae", "MOLD_VAE_PATH"),
    ("t5", "MOLD_T5_PATH"),
    ("clip", "MOLD_CLIP_PATH"),
    ("t5-tokenizer", "MOLD_T5_TOKENIZER_PATH"),
    ("clip-tokenizer", "MOLD_CLIP_TOKENIZER_PATH"),
    ("tokenizer", "MOLD_TEXT_TOKENIZER_PATH"),
];

fn get(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

pub fn path(name: &str) -> Option<PathBuf> {
    get(name).map(PathBuf::from)
}

pub fn text(name: &str) -> Option<String> {
    get(name).map(|value| value.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}

/// Parses the arguments and the environment.
pub fn parse(command: Command) -> Result<ArgMatches, clap::Error> {
    with_variables(command).try_get_matches().map_err(blame_variable)
}

/// Names the variable that a bad value came from, since clap names only the flag.
fn blame_variable(mut error: clap::Error) -> clap::Error {
    let text = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let (usage, value) = (text(ContextKind::InvalidArg), text(ContextKind::InvalidValue));
    let flag = usage.trim_start_matches('-').split(' ').next().unwrap_or_default();
    if let Some(variable) = source_of(flag, &value) {
        error.insert(ContextKind::InvalidArg, ContextValue::String(format!("{variable}, the variable for --{flag}")));
    }
    error
}

/// Returns the flag's variable that holds `value`, if one does.
pub fn source_of(flag: &str, value: &str) -> Option<String> {
    names(flag).find(|name| get(name).is_some_and(|set| set == *value))
}

/// Returns whether one of the flag's variables is set.
pub fn is_set(flag: &str) -> bool {
    names(flag).any(|name| get(&name).is_some())
}

/// Returns the names of a flag's variables: ours, and then mold's.
fn names(flag: &str) -> impl Iterator<Item = String> {
    let molds = MOLD_NAMES.iter().filter(move |(name, _)| *name == flag).map(|(_, variable)| variable.to_string());
    [our_name(flag)].into_iter().chain(molds)
}

fn our_name(flag: &str) -> String {
    format!("FLUXCORE_{}", flag.to_uppercase().replace('-', "_"))
}

/// Gives each flag its variable.
pub fn with_variables(command: Command) -> Command {
    command.mut_args(with_variable).mut_subcommands(with_variables)
}

fn with_variable(arg: Arg) -> Arg {
    let Some(flag) = arg.get_long() else { return arg };
    let ours = our_name(flag);
    let set = names(flag).find(|name| get(name).is_some());
    let variable = match set {
        Some(set) => set,
        None if env::var_os(&ours).is_some() => return arg,
        None => ours,
    };
    let arg = arg.env(variable).hide_env_values(true).hide_env(env::args_os().any(|word| word == "-h"));
    if matches!(arg.get_action(), ArgAction::SetTrue) { arg.value_parser(BoolishValueParser::new()) } else { arg }
}

/// Returns the engine's defaults, with the folders that `MOLD_HOME` and similar variables name.
pub fn default_options() -> Options {
    let under = |variable, folder| get(variable).map(|home| PathBuf::from(home).join(folder));
    let defaults = Options::default();
    let molds = get("MOLD_MODELS_DIR").map(PathBuf::from).or_else(|| under("MOLD_HOME", "models"));
    Options {
        models_dir: under("MOLD_HOME", "models").unwrap_or(defaults.models_dir.clone()),
        cache_dir: under("XDG_CACHE_HOME", "fluxcore").or(defaults.cache_dir.clone()),
        mold_models_dir: molds.or(defaults.mold_models_dir.clone()),
        hub: hub_options(),
        ..defaults
    }
}

/// Reads the variables of Hugging Face's own client, and the token that its `hf auth login` stores.
fn hub_options() -> HubOptions {
    // That client expands a `~` that no shell has, as in a unit file.
    let path = |name| {
        let path = PathBuf::from(get(name)?);
        Some(path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).unwrap_or(path))
    };
    let cache = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = path("HF_HOME").or(cache.map(|cache| cache.join("huggingface")));
    let in_home = |name| home.as_ref().map(|home| home.join(name));
    let stored_token = || files::read_text(&path("HF_TOKEN_PATH").or(in_home("token"))?).ok();
    let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok()).filter(|&n| n > 0);
    let defaults = HubOptions::default();
    HubOptions {
        endpoint: text("HF_ENDPOINT").unwrap_or(defaults.endpoint),
        token: text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(stored_token).filter(|_| !withholds_token()),
        cache_dir: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub")),
        offline: is_on("HF_HUB_OFFLINE"),
        timeout: seconds.map_or(defaults.timeout, |seconds| Duration::from_secs(seconds.into())),
    }
}

pub fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| matches!(value.parse(), Ok(Switch::On)))
}

pub fn withholds_token() -> bool {
    is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")
}
