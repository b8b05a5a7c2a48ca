//! The command line: a thin front end over the engine. Results go to stdout, and all else to stderr.

mod args;
mod batch;
mod bench;
mod commands;
mod config;
mod console;
mod edit_args;
mod host_args;
mod image_info;
mod info;
mod kernel_args;
mod list;
mod manual;
mod memory_args;
mod model_word;
mod models_args;
mod mold;
mod original;
mod output;
mod picture_arg;
mod plan;
mod process;
mod prompt_args;
mod ps;
mod pull;
mod record;
mod replay;
mod rm;
mod run;
mod run_local;
mod run_remote;
mod serve;
mod server_args;
mod server_flags;
mod steering_args;
mod terminal;
mod tune;
mod variables;
mod verify;
mod view;
mod view_args;

use std::process::ExitCode;

use clap::FromArgMatches;

pub use self::commands::command;
use self::commands::{Bench, Cli, Command};
use crate::{ErrorKind, Result};

const FAILURE: u8 = 1;
const BAD_REQUEST: u8 = 2;

pub fn main() -> ExitCode {
    process::age();
    let parse = |command| variables::parse(command).unwrap_or_else(|error| mold::explain_flag(error).exit());
    let matches = parse(command());
    console::install(&matches);
    process::handle_signals();

    // Only a command line that is known to need the config waits for it, or fails with it.
    let outcome = config::load(&matches).and_then(|()| dispatch(&parse(config::with_defaults(command()))));
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    console::clear();
    log::error!("{error}");
    ExitCode::from(match error.kind() {
        ErrorKind::InvalidRequest | ErrorKind::InvalidFile | ErrorKind::OutOfMemory => BAD_REQUEST,
        ErrorKind::Device | ErrorKind::NonFinite | ErrorKind::Io | ErrorKind::Cancelled => FAILURE,
        ErrorKind::Download | ErrorKind::Expansion | ErrorKind::ExpansionTimeout => FAILURE,
    })
}

fn dispatch(matches: &clap::ArgMatches) -> Result<()> {
    let own = matches.subcommand().map_or(matches, |(_, own)| own);
    match Cli::from_arg_matches(matches).unwrap_or_else(|error| error.exit()).command {
        Command::Run(args) => run::run(*args, own),
        Command::Batch(args) => batch::batch(*args),
        Command::Serve(args) => serve::serve(*args, own),
        Command::Ps(args) => ps::ps(args),
        Command::Unload(args) => ps::unload(args),
        Command::Plan(args) => plan::plan(*args),
        Command::Info(args) => info::info(*args),
        Command::Pull(args) => pull::pull(args),
        Command::List(args) => list::list(args),
        Command::Rm(args) => rm::rm(args),
        Command::Verify(args) => verify::verify(args),
        Command::CheckNative { groups, effort, device } => verify::check_native(&groups, effort, device),
        Command::CheckCases { first, args } => verify::check_cases(first, args),
        Command::Tune(args) => tune::tune(*args),
        Command::Bench(Bench::Render(args)) => bench::render(*args),
        Command::Bench(Bench::Kernels(args)) => bench::kernels(*args),
        Command::Bench(Bench::Load(args)) => bench::load(*args),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { folder } => manual::man_pages(&folder),
    }
}
