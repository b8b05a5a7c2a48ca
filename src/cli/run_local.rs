//! `fluxcore run` in its own process.

use std::ops::ControlFlow;

use super::args::OutputArgs;
use super::console::{self, StageDisplay};
use super::output::Output;
use super::view::{self, View};
use super::view_args::ViewArgs;
use super::{host_args, pull};
use crate::io::thumbnail::Thumbnail;
use crate::tensor::cuda::Gpu;
use crate::{DeviceChoice, Engine, Job, Options, Request, Result, expand};

pub fn render(request: Request, options: Options, output: OutputArgs, view: ViewArgs) -> Result<()> {
    if request.expand {
        expand::check_if_named(&options.expand)?;
    }

    let engine = Engine::new(options);
    let (name, missing) = engine.missing(&request)?;
    let mut view = View::new(view, Output::new(output, &name, request.batch)?, request.batch);
    pull::download_for(&engine, &request, &missing)?;
    let job = prepare(&engine, request)?;
    view.output.encoding.check_size(job.resolved.parameters.width, job.resolved.parameters.height)?;
    for note in job.resolved.notes.iter().map(String::as_str).chain(job.resolved.hint) {
        log::info!("{note}");
    }
    for warning in job.warnings() {
        log::warn!("{warning}");
    }

    let mut display = StageDisplay::default();
    let mut images = job.start(move |progress| {
        display.show(progress);
        ControlFlow::Continue(())
    })?;
    if let Some(terminal) = view.terminal {
        images = images
            .with_previews(move |it| view::show(terminal, &Thumbnail { size: [it.width, it.height], rgb: it.rgb }));
    }
    for (index, image) in images.enumerate() {
        let image = image?;
        let (file, parameters) = (image.encode_with(view.output.encoding)?, image.parameters());
        view.finish(index, &file, parameters.seed, &parameters.summary())?;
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
    console::show_expansion(&caption);
    engine.prepare(&request.with_caption(caption))
}

/// Returns the first of `--gpus`. Its default is often set for a whole fleet, so a bad value there is only a warning.
pub fn first_of(list: Option<&str>, is_typed: bool) -> Result<Option<DeviceChoice>> {
    match host_args::ordinals(list) {
        Ok(Some(listed)) if !is_typed => {
            let usable = listed.into_iter().find(|&ordinal| Gpu::find(ordinal).is_ok());
            if usable.is_none() {
                log::warn!("the default for --gpus, from a variable or mold's config, names no GPU that can be used");
            }
            Ok(usable.map(DeviceChoice::Cuda))
        }
        Err(error) if !is_typed => {
            log::warn!("{error}. That default, from a variable or mold's config, is ignored");
            Ok(None)
        }
        listed => Ok(listed?.map(|ordinals| DeviceChoice::Cuda(ordinals[0]))),
    }
}
