//! The command line: a thin front end over the engine. Results go to stdout, and all else to stderr.

mod args;
mod batch;
mod bench;
mod commands;
mod console;
mod edit_args;
mod host_args;
mod info;
mod kernel_args;
mod list;
mod manual;
mod memory_args;
mod models_args;
mod mold;
mod output;
mod picture_arg;
mod plan;
mod process;
mod prompt_args;
mod pull;
mod rm;
mod run;
mod serve;
mod steering_args;
mod tune;
mod variables;
mod verify;

use std::process::ExitCode;

pub use self::commands::command;
use self::commands::{Bench, Cli, Command};
use crate::ErrorKind;

const FAILURE: u8 = 1;
const BAD_REQUEST: u8 = 2;

pub fn main() -> ExitCode {
    process::age();
    let cli: Cli = variables::parse(command()).unwrap_or_else(|error| mold::explain_flag(error).exit());
    console::install(cli.quiet);
    process::handle_signals();

    let outcome = match cli.command {
        Command::Run(args) => run::run(*args),
        Command::Batch(args) => batch::batch(*args),
        Command::Serve(args) => serve::serve(*args),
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
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    console::clear();
    log::error!("{error}");
    ExitCode::from(match error.kind() {
        ErrorKind::InvalidRequest | ErrorKind::InvalidFile | ErrorKind::OutOfMemory => BAD_REQUEST,
        ErrorKind::Device | ErrorKind::NonFinite | ErrorKind::Io | ErrorKind::Cancelled => FAILURE,
        ErrorKind::Download | ErrorKind::Expansion | ErrorKind::ExpansionTimeout => FAILURE,
    })
}
