//! The route of `run --host`, which draws what a local `run` would or refuses.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};

use axum::extract::State;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;

use super::Server;
use super::body::Body;
use super::failure::Failure;
use super::render::{Render, base64};
use super::server::Shared;
use crate::base::message::{Audience, Spell};
use crate::json::{self, Fields, ImageSpec, Resolver};
use crate::pool::{Event, Purpose};
use crate::remote::{RenderedImage, RunEvent, Submission, digest_of, file_digests};

pub async fn run(State(server): Shared, body: Body) -> Result<Response, Failure> {
    let (render, ()) =
        Render::submit(server, Purpose::Render, body, |server, body| Ok((read(server, body)?, ()))).await?;
    let warnings = render.warnings.iter().map(|warning| warning.spell(Audience::RemoteCommand)).collect();
    let accepted = RunEvent::Accepted { warnings, expanded_prompt: render.expanded_prompt.clone() };
    let rest = futures_util::stream::unfold(Some(render), async |state| {
        let mut render = state?;
        let event = match next(&mut render).await {
            Ok(Some(event)) => return Some((event, Some(render))),
            Ok(None) => {
                render.record.delivered();
                RunEvent::Done
            }
            Err(failure) => {
                render.record.failed(&failure);
                RunEvent::Failed { error: failure.for_command, code: failure.code.into() }
            }
        };
        Some((event, None))
    });
    let events = futures_util::stream::iter([accepted]).chain(rest).map(|event| {
        let data = serde_json::to_string(&event).expect("strings and numbers always serialise");
        Ok::<_, Infallible>(sse::Event::default().data(data))
    });
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response())
}

async fn next(render: &mut Render) -> Result<Option<RunEvent>, Failure> {
    while let Some(event) = render.next().await? {
        return Ok(Some(match event {
            Event::Queued(position) => RunEvent::Queued(position),
            Event::Progress(progress) => RunEvent::Progress(progress),
            Event::Preview(pending) => match pending.take() {
                Some(preview) => RunEvent::Preview(base64(preview.png().map_err(Failure::of_render)?)),
                None => continue,
            },
            Event::Image(image) => {
                let (seed, summary) = (image.parameters().seed, image.parameters().summary());
                RunEvent::Image(RenderedImage { file: render.encode(image, base64).await?, seed, summary })
            }
            Event::Started(_) | Event::Finished(_) => continue,
        }));
    }
    Ok(None)
}

fn read(server: &Server, body: &Body) -> Result<ImageSpec, Failure> {
    let Submission { fields, images, original_prompt, preferences, expected_parts, files, flags } =
        json::typed(body.pairs()?)?;
    let is_shared = |flag, digest| server.flags.get(flag).is_some_and(|own| own.contains(digest));
    if let Some((flag, _)) = flags.iter().find(|&(flag, digest)| !is_shared(flag, digest)) {
        let fix = "Leave out the flag, its variable and its key in mold's config, or render here with --local";
        return Err(Failure::invalid(format_args!("the server was not started with this value of {flag}. {fix}")));
    }
    if images.len() > json::MAX_ITEMS {
        return Err(Failure::invalid("there are far too many of --image"));
    }
    let mut fields = Fields::new(fields.into_iter().collect())?;
    for (lora, number) in fields.loras.iter_mut().flatten().zip(1..) {
        if let Some(digest) = files.get(&format!("--lora {number}")) {
            lora.path = find_lora(server, &lora.path, digest)?;
        }
    }
    let mut spec = server.registry.resolve_alone(&fields)?;
    let request = &mut spec.request;
    request.images = images.iter().map(|image| server.registry.picture("--image", image)).collect::<Result<_, _>>()?;
    (request.original_prompt, request.preferences) = (original_prompt, preferences);
    request.expected_parts = expected_parts;
    check_files(&files, &file_digests(request)?)?;
    Ok(spec)
}

/// Returns the ending of a client's path under which the LoRA folder has that same file.
fn find_lora(server: &Server, path: &str, digest: &str) -> Result<String, Failure> {
    let parts = Vec::from_iter(Path::new(path).iter().rev().take(json::MAX_ITEMS));
    let mut endings =
        (1..=parts.len()).map(|count| PathBuf::from_iter(parts[..count].iter().rev()).display().to_string());
    let is_same =
        |ending: &String| server.registry.lora(ending).is_ok_and(|own| digest_of(&own).is_ok_and(|it| it == digest));
    endings.find(is_same).ok_or_else(|| {
        let name = Path::new(path).file_name().unwrap_or_default();
        let fix = "Copy it to the folder that the server's --lora-dir names, or render here with --local";
        Failure::invalid(format_args!(
            "the server does not have this --lora, {name:?}, or has another of that name. {fix}"
        ))
    })
}

fn check_files(clients: &BTreeMap<String, String>, own: &BTreeMap<String, String>) -> Result<(), Failure> {
    let Some((flag, _)) = clients.iter().find(|&(flag, digest)| own.get(flag) != Some(digest)) else { return Ok(()) };
    let flag = flag.split(' ').next().unwrap_or_default();
    let fix = "Start the server with that file, or render here with --local";
    Err(Failure::invalid(format_args!("the server would not use the file that {flag} names here. {fix}")))
}
