//! Tells the model from the prompt in the words of `run`.

use std::path::Path;

use super::args::RenderArgs;
use super::{config, mold, variables};
use crate::engine::resolve::is_pipeline;
use crate::flux::models::catalogue::{DEFAULT_MODEL, Tag};
use crate::flux::models::demo;
use crate::io::file_names::{has_weights_extension, weights_stem};
use crate::remote::Client;
use crate::store::Store;
use crate::{Error, Result};

/// Returns the model that the first word or `--model` names, if either does, and the words of the prompt.
pub fn split<'a>(
    words: &'a [String],
    flag: Option<&'a str>,
    args: &RenderArgs,
    server: Option<&Client>,
) -> Result<(Option<&'a str>, &'a [String])> {
    // A variable names the model of every run, so it does not show that this one starts with its prompt.
    let typed = flag.filter(|model| variables::source_of("model", model).is_none());
    let is_model = match words.split_first() {
        Some((first, rest)) => names_a_model(first) || names_a_file(first, rest, typed.is_some(), args, server)?,
        None => false,
    };
    match (words.split_first(), typed) {
        (Some((first, _)), Some(other)) if is_model && other != first => {
            Err(Error::request(format!("both {first:?} and --model {other:?} name a model. Give one")))
        }
        (Some((first, rest)), _) if is_model => Ok((Some(first), rest)),
        (Some((first, rest)), None) => refuse_likely_model(first, rest).map(|()| (flag, words)),
        _ => Ok((flag, words)),
    }
}

/// Returns whether a first word is a model. One that is mistyped or missing must be reported, not drawn as part of
/// the prompt. A word that merely happens to name some file or folder is not a model.
fn names_a_model(word: &str) -> bool {
    let path = Path::new(word);
    let spelt_as_path = ["/", "./", "../", "~/"].iter().any(|start| word.starts_with(start))
        || has_weights_extension(word)
        || [".ckpt", ".pt", ".pth", ".bin"].iter().any(|end| word.ends_with(end));
    // `models/klein` and `owner/FLUX.2-klein-4B` are models, but `black/white` starts a prompt.
    let probably_a_path = word.split_once('/').is_some_and(|(top, _)| {
        Path::new(top).is_dir() || ["flux", "klein", "model"].iter().any(|hint| word.to_lowercase().contains(hint))
    });
    word == demo::NAME
        || Tag::is_intended_by(word)
        || config::get().defines(word)
        || is_pipeline(path) && !word.is_empty()
        || (spelt_as_path || probably_a_path) && (path.exists() || !word.contains(' '))
}

/// Returns whether a first word names a model in ComfyUI's or Forge's folders, or on the server. One such as `portrait`
/// may as well start the prompt, so it is refused where the rest does not settle that.
fn names_a_file(
    word: &str,
    rest: &[String],
    has_model: bool,
    args: &RenderArgs,
    server: Option<&Client>,
) -> Result<bool> {
    let is_plain = word.chars().all(|c| c.is_alphabetic() || c == ' ');
    if is_plain && has_model {
        return Ok(false);
    }
    let is_quoted = rest.first().is_some_and(|next| next.contains(char::is_whitespace));
    let name = match (Store::new(&args.folders()).scan()?.model(word)?, server) {
        (Some(found), _) if is_plain && found.transformer().is_none() => return Ok(is_quoted),
        (Some(found), _) => Some(found.name.clone()),
        // A whole prompt in quotes is not worth a question.
        (None, Some(server)) if !(rest.is_empty() && word.contains(' ')) => {
            server.models()?.into_iter().find(|name| stem(name).eq_ignore_ascii_case(stem(word)))
        }
        (None, _) => None,
    };
    match name {
        Some(name) if is_plain && rest.len() > 1 && !is_quoted => {
            let cause = format!("{word:?} may be the model {name}, or the prompt's first word");
            Err(Error::request(cause).and("Put the whole prompt in quotes"))
        }
        name => Ok(name.is_some()),
    }
}

/// Returns a model's name without its folders or its extension.
fn stem(name: &str) -> &str {
    weights_stem(name.rsplit(['/', '\\']).next().unwrap_or(name))
}

/// Refuses a first word that would start the prompt but is probably meant as a model: part of a tag, or a lone word
/// before a prompt in quotes.
fn refuse_likely_model(word: &str, rest: &[String]) -> Result<()> {
    mold::refuse_other_model(word)?;
    let stands_apart =
        !word.contains(char::is_whitespace) && rest.first().is_some_and(|next| next.contains(char::is_whitespace));
    let fix = match Tag::abbreviated_by(word) {
        Some(tag) => format!("Did you mean {}?", tag.model.name),
        None if stands_apart => "`fluxcore list` shows the tags.".into(),
        None => return Ok(()),
    };
    Err(Error::request(format_args!(
        "{word:?} looks like a model, but is not a known tag, a folder or a file. {fix} If it starts the prompt, put \
         {DEFAULT_MODEL} before it"
    )))
}
