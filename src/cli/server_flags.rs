//! The flags that belong to a server and not to a request. `run --host` may have one only if the server has it too.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches};

use super::commands::command;
use super::config;
use crate::remote::text_digest;
use crate::serve::FlagDigests;

/// The flags that change the picture. The rest only say how a host is used, so their variables are for local renders.
const CHANGE_THE_PICTURE: [&str; 3] = ["t5_variant", "qwen3_variant", "attn"];

/// Returns `run`'s flags that are the server's. Those that name a part's file are compared by its content instead.
fn server_flags() -> Vec<Arg> {
    let is_servers = |arg: &&Arg| {
        let id = arg.get_id().as_str();
        let is_hosts = matches!(arg.get_help_heading(), Some("Device" | "Memory" | "Kernels")) && id != "offline";
        is_hosts || id == "models_dir" || id.starts_with("expand_") || CHANGE_THE_PICTURE.contains(&id)
    };
    command()
        .find_subcommand("run")
        .into_iter()
        .flat_map(|run| run.get_arguments().filter(is_servers))
        .cloned()
        .collect()
}

/// Returns a flag and the digest of its value. A flag that is left to be chosen has none.
fn digest(arg: &Arg, matches: &ArgMatches) -> Option<(String, String)> {
    let id = arg.get_id().as_str();
    let value = match matches.try_get_one::<PathBuf>(id) {
        _ if matches!(arg.get_action(), ArgAction::SetTrue) => matches.get_flag(id).to_string(),
        Ok(path) => path.map(|path| path.canonicalize().unwrap_or(path.clone()))?.display().to_string(),
        Err(_) => matches.get_raw(id)?.next()?.to_string_lossy().trim().to_lowercase(),
    };
    (value != "auto").then(|| (format!("--{}", arg.get_long().unwrap_or(id)), text_digest(value)))
}

/// Returns the flags that a `run` has been given, and that its server must therefore have.
pub fn of_run(matches: &ArgMatches, expands: bool) -> BTreeMap<String, String> {
    let counts = |arg: &&Arg| {
        let id = arg.get_id().as_str();
        let changes_picture = CHANGE_THE_PICTURE.contains(&id) || expands && id.starts_with("expand_");
        match matches.value_source(id) {
            Some(ValueSource::CommandLine) => true,
            Some(ValueSource::EnvVariable) => changes_picture && !["expand_key", "expand_timeout"].contains(&id),
            Some(ValueSource::DefaultValue) => {
                CHANGE_THE_PICTURE.contains(&id) && arg.get_long().and_then(|flag| config::get().flag(flag)).is_some()
            }
            _ => false,
        }
    };
    server_flags().iter().filter(counts).filter_map(|arg| digest(arg, matches)).collect()
}

/// Returns the flags of a `serve`, with each value of `--device` that is true of all its devices.
pub fn of_server(matches: &ArgMatches, gpus: &[Option<usize>]) -> FlagDigests {
    let given = server_flags().into_iter().filter_map(|arg| digest(&arg, matches));
    let mut flags = FlagDigests::from_iter(given.map(|(flag, digest)| (flag, vec![digest])));
    let devices = match *gpus {
        [None] => vec!["cpu".into()],
        [Some(only)] => vec!["cuda".into(), format!("cuda:{only}")],
        _ => vec!["cuda".into()],
    };
    flags.insert("--device".into(), devices.iter().map(text_digest).collect());
    flags
}
