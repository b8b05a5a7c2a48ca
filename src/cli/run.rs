//! `fluxcore run`.

use std::io::{self, IsTerminal, Read};
use std::ops::ControlFlow;
use std::path::Path;

use super::args::RunArgs;
use super::console::StageDisplay;
use super::output::Output;
use super::{host_args, mold, process, pull, variables};
use crate::base::files;
use crate::engine::resolve::is_pipeline;
use crate::flux::models::catalogue::{DEFAULT_MODEL, Tag};
use crate::flux::models::demo;
use crate::tensor::cuda::Gpu;
use crate::{DeviceChoice, Engine, Error, Job, Parameters, Request, Result, expand};

pub fn run(args: RunArgs) -> Result<()> {
    let (model, words) = match args.words.split_first() {
        Some((first, rest)) if names_a_model(first) => match &args.model {
            Some(other) if other != first && variables::source_of("model", other).is_none() => {
                return Err(Error::request(format!("both {first:?} and --model {other:?} name a model. Give one")));
            }
            _ => (first.as_str(), rest),
        },
        other => {
            // A variable names the model of every run, so it does not show that this one starts with its prompt.
            let is_named = args.model.as_ref().is_some_and(|model| variables::source_of("model", model).is_none());
            other.filter(|_| !is_named).map_or(Ok(()), |(first, rest)| refuse_likely_model(first, rest))?;
            (args.model.as_deref().unwrap_or(DEFAULT_MODEL), &args.words[..])
        }
    };
    let (is_picture_piped, needs_prompt) = (args.render.edit.piped() > 0, !args.render.edit.steering.has_redux());
    let reads_prompt = words.is_empty() && (needs_prompt || !is_picture_piped && !io::stdin().is_terminal());
    if reads_prompt && is_picture_piped {
        return Err(Error::request("a picture is to come from stdin, so the prompt cannot. Give it after the model"));
    }
    let prompt = if reads_prompt { read_prompt()? } else { words.join(" ") };
    let is_any_gpu = args.render.device.device.is_any_gpu;
    let (mut request, mut options) = args.render.resolve(model, &prompt)?;
    args.prompt.add_to(&mut request, &mut options);
    (request.batch, options.memory.renders_once) = (args.batch, args.batch == 1);
    if is_any_gpu || options.device == DeviceChoice::Auto {
        options.device = first_of(args.gpus.as_deref())?.unwrap_or(options.device);
    }
    mold::warn_of_host();

    if request.expand {
        expand::check_if_named(&options.expand)?;
    }

    let engine = Engine::new(options);
    let (name, missing) = engine.missing(&request)?;
    let output = Output::new(args.output, &name, request.batch)?;
    pull::download_for(&engine, &request, &missing)?;
    let job = prepare(&engine, request)?;
    for note in job.resolved.notes.iter().map(String::as_str).chain(job.resolved.hint) {
        log::info!("{note}");
    }
    for warning in job.warnings() {
        log::warn!("{warning}");
    }

    let mut display = StageDisplay::default();
    let images = job.start(move |progress| {
        display.show(progress);
        ControlFlow::Continue(())
    })?;
    for (index, image) in images.enumerate() {
        let image = image?;
        output.write(index, &image)?;
        let Parameters { model, width, height, seed, device, .. } = image.parameters();
        log::info!("{model}, {width}x{height}, seed {seed}, on {device}, after {:.3} s", process::age());
    }
    Ok(())
}

/// Prepares a request, with its prompt expanded if it wants that.
fn prepare(engine: &Engine, request: Request) -> Result<Job<'_>> {
    let mut job = engine.prepare(&request)?;
    let Some(question) = job.resolved.question.take() else { return Ok(job) };
    drop(job);
    // A device that cannot be used is not worth an answer, which may be slow or cost money.
    engine.executor.device()?.check_precision(request.precision)?;
    log::info!("expanding the prompt");
    let caption = engine.ask(&question.draft()?)?;
    // The endpoint's text could otherwise drive the terminal.
    log::info!("expanded prompt: {}", caption.replace(char::is_control, " "));
    engine.prepare(&request.with_caption(caption))
}

/// Returns the first of `--gpus`. Its variable is often set for a whole fleet, so a bad value there is only a warning.
fn first_of(list: Option<&str>) -> Result<Option<DeviceChoice>> {
    let is_variable = list.is_some_and(|list| variables::source_of("gpus", list).is_some());
    match host_args::ordinals(list) {
        Ok(Some(listed)) if is_variable => {
            let usable = listed.into_iter().find(|&ordinal| Gpu::find(ordinal).is_ok());
            if usable.is_none() {
                log::warn!("the variable for --gpus names no GPU that can be used, and is ignored");
            }
            Ok(usable.map(DeviceChoice::Cuda))
        }
        Err(error) if is_variable => {
            log::warn!("{error}. Its variable is ignored");
            Ok(None)
        }
        listed => Ok(listed?.map(|ordinals| DeviceChoice::Cuda(ordinals[0]))),
    }
}

/// Returns whether a first word is a model. One that is mistyped or missing must be reported, not drawn as part of
/// the prompt. A word that merely happens to name some file or folder is not a model.
fn names_a_model(word: &str) -> bool {
    let path = Path::new(word);
    let spelt_as_path = ["/", "./", "../", "~/"].iter().any(|start| word.starts_with(start))
        || [".gguf", ".safetensors", ".ckpt", ".pt", ".pth", ".bin"].iter().any(|end| word.ends_with(end));
    // `models/klein` and `owner/FLUX.2-klein-4B` are models, but `black/white` starts a prompt.
    let probably_a_path = word.split_once('/').is_some_and(|(top, _)| {
        Path::new(top).is_dir() || ["flux", "klein", "model"].iter().any(|hint| word.to_lowercase().contains(hint))
    });
    word == demo::NAME
        || Tag::is_intended_by(word)
        || is_pipeline(path) && !word.is_empty()
        || (spelt_as_path || probably_a_path) && (path.exists() || !word.contains(' '))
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

fn read_prompt() -> Result<String> {
    if io::stdin().is_terminal() {
        return Err(Error::request("there is no prompt. Give one after the model, or pipe one in"));
    }
    // UTF-16 takes up to two bytes for each that it has in UTF-8.
    let (mut bytes, limit) = (Vec::new(), 2 * Request::MAX_PROMPT_BYTES as u64 + 8);
    let unreadable = |error| Error::request(format_args!("cannot read the prompt from stdin: {error}"));
    if io::stdin().take(limit).read_to_end(&mut bytes).map_err(unreadable)? as u64 == limit {
        let cause = format!("the prompt on stdin is longer than the limit of {} bytes", Request::MAX_PROMPT_BYTES);
        return Err(Error::request(cause).and("Shorten it"));
    }
    let text = files::decode_text(&bytes).map_err(|cause| Error::request(format!("the prompt on stdin: {cause}")))?;
    Ok(text.replace("\r\n", "\n").trim().to_owned())
}
