//! mold's stored settings in the command line, where they come below flags and variables.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use clap::{ArgMatches, Command};

use super::variables;
use crate::api::Preferences;
use crate::base::files;
use crate::config::MoldConfig;
use crate::flux::models::catalogue::DEFAULT_MODEL;
use crate::{Options, Request, Result, Switch};

/// The commands that name a model or a server.
const COMMANDS: [&str; 12] =
    ["run", "batch", "serve", "plan", "info", "pull", "list", "rm", "ps", "unload", "tune", "bench"];

static CONFIG: OnceLock<Arc<MoldConfig>> = OnceLock::new();

/// Reads the config, unless the command has no use for it or `--no-config` is given.
pub fn load(matches: &ArgMatches) -> Result<()> {
    let is_used = matches.subcommand_name().is_some_and(|name| COMMANDS.contains(&name));
    let Some(home) = mold_home().filter(|_| is_used && !matches.get_flag("no_config")) else { return Ok(()) };
    let database = variables::path("MOLD_DB_PATH").unwrap_or(home.join("mold.db"));
    let database = (!variables::is_on("MOLD_DB_DISABLE")).then_some(&*database);
    let config = MoldConfig::read(&home.join("config.toml"), database, variables::text("MOLD_PROFILE").as_deref());
    CONFIG.set(Arc::new(config.map_err(|error| error.and("Or pass --no-config"))?)).ok();
    Ok(())
}

/// mold's desktop program may have moved the folder, and left its path in a file.
fn mold_home() -> Option<PathBuf> {
    let in_home = |name| Some(std::env::home_dir()?.join(name));
    let moved = || {
        let usual = || Some(variables::path("XDG_CONFIG_HOME").or(in_home(".config"))?.join("mold/home"));
        Some(files::read_text(&variables::path("MOLD_HOME_POINTER_PATH").or_else(usual)?).ok()?.trim().into())
    };
    variables::path("MOLD_HOME").or_else(moved).or_else(|| in_home(".mold"))
}

pub fn get() -> &'static Arc<MoldConfig> {
    CONFIG.get_or_init(Arc::default)
}

/// Makes each value of the config its flag's default.
pub fn with_defaults(command: Command) -> Command {
    let with_default = |arg: clap::Arg| match arg.get_long().and_then(|flag| get().flag(flag)) {
        Some(value) => arg.default_value(value),
        None => arg,
    };
    command.mut_args(with_default).mut_subcommands(with_defaults)
}

pub fn default_model() -> &'static str {
    get().default_model().unwrap_or(DEFAULT_MODEL)
}

/// Gives a request the config's defaults for its model, and says which they are.
pub fn prefer(request: &mut Request) {
    let had_loras = !request.loras.is_empty();
    get().prefer(request);
    let Preferences { width, height, steps, guidance, .. } = request.preferences;
    let unless_given =
        |flag: &str, value: Option<String>, is_given: bool| Some(format!("{flag} {}", value.filter(|_| !is_given)?));
    let lora = request.loras.first().map(|lora| lora.path.display().to_string());
    let taken = [
        unless_given("--width", width.map(|it| it.to_string()), request.width.is_some()),
        unless_given("--height", height.map(|it| it.to_string()), request.height.is_some()),
        unless_given("--steps", steps.map(|it| it.to_string()), request.steps.is_some()),
        unless_given("--guidance", guidance.map(|it| it.to_string()), request.guidance.is_some()),
        unless_given("--lora", lora, had_loras),
    ];
    let taken = Vec::from_iter(taken.into_iter().flatten());
    if !taken.is_empty() {
        log::info!("defaults from mold's config, which --no-config leaves out: {}", taken.join(" "));
    }
}

/// Returns the engine's defaults. Downloads go to the config's folder, and the usual one is still searched.
pub fn default_options() -> Options {
    let mut options = variables::default_options();
    if let Some(folder) = get().models_dir().filter(|_| variables::path("MOLD_MODELS_DIR").is_none()) {
        options.mold_models_dir = options.mold_models_dir.filter(|usual| usual.exists()).or(Some(folder.clone()));
        options.models_dir = folder;
    }
    options
}

/// Returns whether mold's switch for metadata is on. It is the opposite of our flag, whose variable wins over it.
pub fn embeds_metadata() -> bool {
    let set = variables::text("MOLD_EMBED_METADATA").map(|value| !matches!(value.parse(), Ok(Switch::Off)));
    variables::is_set("no-metadata") || set.unwrap_or_else(|| get().embeds_metadata())
}
