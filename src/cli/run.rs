//! `fluxcore run`: from the command line to a request, and where it is rendered.

use std::io::{self, IsTerminal, Read};

use clap::ArgMatches;
use clap::parser::ValueSource;

use super::args::RunArgs;
use super::replay::Replay;
use super::{config, edit_args, model_word, run_local, run_remote, server_flags};
use crate::base::files;
use crate::{DeviceChoice, Error, Request, Result};

pub fn run(mut args: RunArgs, matches: &ArgMatches) -> Result<()> {
    let is_typed = |flag| matches.value_source(flag) == Some(ValueSource::CommandLine);
    let is_local = args.local && (is_typed("local") || !is_typed("host"));
    let client = (args.server.host.is_some() && !is_local).then(|| args.server.client()).transpose()?;

    let replay = args.from.take().map(|image| Replay::new(&image, &mut args, matches, client.as_ref())).transpose()?;
    let matches = replay.as_ref().map_or(matches, |replay| &replay.matches);

    let (model, words) = model_word::split(&args.words, args.model.as_deref(), &args.render, client.as_ref())?;
    let (is_picture_piped, needs_prompt) = (args.render.edit.piped() > 0, !args.render.edit.steering.has_redux());
    let reads_prompt =
        words.is_empty() && replay.is_none() && (needs_prompt || !is_picture_piped && !io::stdin().is_terminal());
    if reads_prompt && is_picture_piped {
        return Err(Error::request("a picture is to come from stdin, so the prompt cannot. Give it after the model"));
    }
    let prompt = if reads_prompt { read_prompt()? } else { words.join(" ") };
    let model = match (model.or(config::get().default_model()), &client) {
        (None, Some(client)) => client.models()?.swap_remove(0),
        (model, _) => model.unwrap_or(config::default_model()).into(),
    };

    let is_any_gpu = args.render.device.device.is_any_gpu;
    let (mut request, mut options) = args.render.resolve(&model, &prompt)?;
    args.prompt.or_expanding(replay.is_none() && config::get().expands()).add_to(&mut request, &mut options);
    match &replay {
        Some(replay) => args.output.original = Some(replay.complete(&mut request, &options)?),
        None => config::prefer(&mut request),
    }
    edit_args::apply_lora_tags(&mut request, &options, client.is_some())?;
    (request.batch, options.memory.renders_once) = (args.batch, args.batch == 1);
    if let Some(client) = client {
        let flags = server_flags::of_run(matches, request.expand);
        return run_remote::render(&client, &request, flags, args.output, args.view);
    }
    if is_any_gpu || options.device == DeviceChoice::Auto {
        options.device = run_local::first_of(args.gpus.as_deref(), is_typed("gpus"))?.unwrap_or(options.device);
    }
    run_local::render(request, options, args.output, args.view)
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
