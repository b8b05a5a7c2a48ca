//! `fluxcore run --host`.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::args::OutputArgs;
use super::console::{self, StageDisplay};
use super::output::Output;
use super::view::{self, View};
use super::view_args::ViewArgs;
use crate::base::message::Setting;
use crate::engine::resolve::range::within;
use crate::engine::resolve::settings::BATCH;
use crate::io::thumbnail::Thumbnail;
use crate::remote::{Client, RenderedImage, RunEvent, Submission, served_name};
use crate::{Error, Picture, Preview, Request, Result};

/// Has a server render a request, if it was started with these `flags`.
pub fn render(
    client: &Client,
    request: &Request,
    flags: BTreeMap<String, String>,
    output: OutputArgs,
    view: ViewArgs,
) -> Result<()> {
    let batch = within(Setting::BATCH, request.batch, BATCH)?;
    let mut view = View::new(view, Output::new(output, &served_name(&request.model), batch)?, batch);
    let mut submission = Submission::new(request, view.output.encoding, flags)?;
    if view.terminal.is_some() {
        submission.ask_for_previews();
    }
    let (mut display, mut indices) = (StageDisplay::default(), 0..batch as usize);
    let faulty = |what| Error::io(format_args!("{} sent {what}. Check that it is a fluxcore server", client.name()));
    client.run(&submission, |event| {
        match event {
            RunEvent::Accepted { warnings, expanded_prompt } => {
                log::info!("rendering on {}", client.name());
                expanded_prompt.iter().for_each(|caption| console::show_expansion(caption));
                warnings.iter().for_each(|warning| log::warn!("{warning}"));
            }
            RunEvent::Queued(ahead @ 1..) => log::info!("waiting behind {ahead} in the queue"),
            RunEvent::Progress(progress) => display.show(progress),
            RunEvent::Preview(file) => {
                let picture = read_preview(&file).ok_or_else(|| faulty("a damaged preview"))?;
                view.terminal.into_iter().for_each(|terminal| view::show(terminal, &picture));
            }
            RunEvent::Image(RenderedImage { file, seed, summary }) => {
                let file = BASE64_STANDARD.decode(file).map_err(|_| faulty("a damaged image"))?;
                view.finish(indices.next().ok_or_else(|| faulty("too many images"))?, &file, seed, &summary)?;
            }
            RunEvent::Queued(0) | RunEvent::Failed { .. } | RunEvent::Done => {}
        }
        Ok(())
    })?;
    indices.next().map_or(Ok(()), |_| Err(faulty("too few images")))
}

fn read_preview(file: &str) -> Option<Thumbnail> {
    let picture = Picture::read("a preview", &BASE64_STANDARD.decode(file).ok()?[..]).ok()?;
    let is_small = picture.size().iter().all(|&side| side <= Preview::MAX_SIDE);
    is_small.then(|| Thumbnail::of(&picture, Preview::MAX_SIDE).ok())?
}
