//! `fluxcore run --host`.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::args::OutputArgs;
use super::console::{self, StageDisplay};
use super::output::Output;
use super::process;
use crate::base::message::Setting;
use crate::engine::resolve::range::within;
use crate::engine::resolve::settings::BATCH;
use crate::remote::{Client, RenderedImage, RunEvent, Submission, served_name};
use crate::{Error, Request, Result};

/// Has a server render a request, if it was started with these `flags`.
pub fn render(client: &Client, request: &Request, flags: BTreeMap<String, String>, output: OutputArgs) -> Result<()> {
    let batch = within(Setting::BATCH, request.batch, BATCH)?;
    let output = Output::new(output, &served_name(&request.model), batch)?;
    let (mut display, mut indices) = (StageDisplay::default(), 0..batch as usize);
    let faulty = |what| Error::io(format_args!("{} sent {what}. Check that it is a fluxcore server", client.name()));
    client.run(&Submission::new(request, output.encoding, flags)?, |event| {
        match event {
            RunEvent::Accepted { warnings, expanded_prompt } => {
                log::info!("rendering on {}", client.name());
                expanded_prompt.iter().for_each(|caption| console::show_expansion(caption));
                warnings.iter().for_each(|warning| log::warn!("{warning}"));
            }
            RunEvent::Queued(ahead @ 1..) => log::info!("waiting behind {ahead} in the queue"),
            RunEvent::Progress(progress) => display.show(progress),
            RunEvent::Image(RenderedImage { file, summary }) => {
                let file = BASE64_STANDARD.decode(file).map_err(|_| faulty("a damaged image"))?;
                output.write(indices.next().ok_or_else(|| faulty("too many images"))?, &file)?;
                log::info!("{summary}, after {:.3} s", process::age());
            }
            RunEvent::Queued(0) | RunEvent::Failed { .. } | RunEvent::Done => {}
        }
        Ok(())
    })?;
    indices.next().map_or(Ok(()), |_| Err(faulty("too few images")))
}
