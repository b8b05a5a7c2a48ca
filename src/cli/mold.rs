//! The flags, models and settings of mold that fluxcore does not support. None is ignored silently.

use clap::error::{ContextKind, ErrorKind};

use super::variables;
use crate::{Error, Result};

const ONE_DEVICE: &str = "Only the text encoders can be placed, with --device-text-encoders";

/// The unsupported flags, each with what to do instead.
const FLAGS: [(&str, &str); 7] = [
    ("--scheduler", "FLUX has one schedule, so leave it out"),
    ("--skip-verify", "Each download is checked against the hub's own hash, so leave it out"),
    ("--device-transformer", ONE_DEVICE),
    ("--device-vae", ONE_DEVICE),
    ("--device-t5", ONE_DEVICE),
    ("--device-clip-l", ONE_DEVICE),
    ("--device-qwen", ONE_DEVICE),
];

/// How the names of mold's other models start.
const OTHER_MODELS: [&str; 9] = ["sd15", "sd3", "sdxl", "z-image", "qwen-image", "ltx-", "wuerstchen", "cv:", "hf:"];

/// Explains a flag of mold's. clap would only suggest whichever of our flags is spelt most like it.
pub fn explain_flag(error: clap::Error) -> clap::Error {
    let unknown = error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument);
    match FLAGS.iter().find(|(flag, _)| unknown.is_some_and(|given| given.to_string() == *flag)) {
        Some((flag, fix)) => clap::Error::raw(error.kind(), format!("mold's {flag} is not supported. {fix}\n")),
        None => error,
    }
}

/// Refuses a first word that names one of mold's other models, and would otherwise start the prompt.
pub fn refuse_other_model(word: &str) -> Result<()> {
    if word.contains(char::is_whitespace) || !OTHER_MODELS.iter().any(|start| word.starts_with(start)) {
        return Ok(());
    }
    Err(Error::request(format_args!("{word:?} is one of mold's models, and not a FLUX tag"))
        .and("Name a tag from `fluxcore list` or a file, or put the whole prompt in quotes"))
}

pub fn warn_of_expansion_settings() {
    let settings = [
        ("MOLD_EXPAND_SYSTEM_PROMPT", "Put it in a file, with its placeholders filled in, for --expand-system"),
        ("MOLD_EXPAND_BATCH_PROMPT", "All the images of a batch share one expansion"),
        ("MOLD_EXPAND_TEMPERATURE", "The temperature is always 0"),
        ("MOLD_EXPAND_THINKING", "Thinking is always turned off"),
    ];
    for (name, instead) in settings.into_iter().filter(|(name, _)| variables::text(name).is_some()) {
        log::warn!("{name} is set, but is not read. {instead}");
    }
}
