//! mold's routes for rendering, loading and unloading.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::body::Body;
use super::failure::Failure;
use super::render::{Render, base64};
use super::server::Shared;
use super::throttle::run_blocking;
use super::{Server, compat};
use crate::api::Encoding;
use crate::boxes::{Layout, holds_boxes};
use crate::engine::resolve::DEFAULT_STRENGTH;
use crate::flux::models::{InputChannels, demo};
use crate::json::{self, Fields, ImageSpec};
use crate::pool::{Event, Purpose};
use crate::{Parameters, Progress, Stage};

fn read_spec(server: &Server, body: &Body) -> Result<ImageSpec, Failure> {
    let mut fields = compat::fields(body.pairs()?)?;
    if fields.batch_size.is_some_and(|size| size != 1) {
        return Err(Failure::invalid("a batch_size other than 1 is not supported. Send a request for each image"));
    }
    // mold's clients always send a strength and a control scale. A strength counts with a source picture. It counts with
    // references, and for Fill, whose own default is another, only if it was chosen.
    let has_references = fields.edit_images.as_ref().is_some_and(|all| !all.is_empty());
    let profile = server.registry.kind_for(&fields)?.profile();
    let starts_from_picture = profile.source_image && profile.input_channels != Some(InputChannels::Fill);
    let applies = match &fields.source_image {
        Some(_) if starts_from_picture => true,
        source => (source.is_some() || has_references) && fields.strength != Some(DEFAULT_STRENGTH),
    };
    fields.strength = fields.strength.filter(|_| applies);
    if fields.control_image.is_empty() {
        fields.control_scale.clear();
    }
    (fields.prompt, fields.negative_prompt) = (fields.prompt.map(unescaped), fields.negative_prompt.map(unescaped));
    server.registry.resolve(&fields)
}

/// mold's clients double each backslash, and its server reads a line break in any spelling as one newline.
///
/// JSON has escapes of its own, so a prompt with boxes stays as it is, unless doubling has made them invalid.
pub fn unescaped(prompt: String) -> String {
    if holds_boxes(&prompt) {
        let halved = prompt.replace("\\\\", "\\");
        return if Layout::parse(&prompt).is_none() && Layout::parse(&halved).is_some() { halved } else { prompt };
    }
    let lines = |text: &str| {
        ["\r\n", "\r", "\\r\\n", "\\r", "\\n"].iter().fold(text.to_owned(), |text, end| text.replace(end, "\n"))
    };
    Vec::from_iter(prompt.split("\\\\").map(lines)).join("\\")
}

pub async fn submit(server: Arc<Server>, body: Body) -> Result<Render, Failure> {
    Ok(Render::submit(server, Purpose::Render, body, |server, body| Ok((read_spec(server, body)?, ()))).await?.0)
}

pub async fn generate(State(server): Shared, body: Body) -> Result<Response, Failure> {
    let mut render = submit(server, body).await?;
    let (seed, file) = render.files(|file| file).await?.pop().ok_or_else(|| Failure::internal("no image was made"))?;
    let media = [(header::CONTENT_TYPE, format!("image/{}", render.encoding.format.name()))];
    let gpu = render.gpu.map(|gpu| [("x-mold-gpu", gpu)]);
    Ok((media, [("x-mold-seed-used", seed)], gpu, render.warning_headers(), file).into_response())
}

pub async fn stream(State(server): Shared, body: Body) -> Result<Response, Failure> {
    let render = submit(server, body).await?;
    let warnings = render.warning_headers();
    let stream = EventStream { render, stage: (None, Instant::now()) };
    let events = futures_util::stream::unfold(Some(stream), async |state| {
        let mut stream = state?;
        let (name, data) = stream.next().await.unwrap_or_else(|failure| {
            stream.render.record.failed(&failure);
            ("error", json!({"message": failure.message, "code": failure.code}))
        });
        let event = sse::Event::default().event(name).data(data.to_string());
        Some((Ok::<_, Infallible>(event), (name == "progress").then_some(stream)))
    });
    Ok((warnings, [("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response())
}

/// A render, as a stream of mold's events.
struct EventStream {
    render: Render,
    /// The stage that is running, and when it began.
    stage: (Option<Stage>, Instant),
}

impl EventStream {
    async fn next(&mut self) -> Result<(&'static str, Value), Failure> {
        loop {
            let progress = match self.render.next().await?.ok_or_else(|| Failure::internal("no image was made"))? {
                Event::Queued(position) => json!({"type": "queued", "position": position, "id": self.render.record.id}),
                Event::Progress(progress) => self.describe(progress),
                Event::Preview(pending) => {
                    let Some(preview) = pending.take() else { continue };
                    let image = base64(preview.png().map_err(Failure::of_render)?);
                    json!({"type": "preview", "image": image, "step": preview.step, "total": preview.steps})
                }
                Event::Image(image) => {
                    let Parameters { width, height, seed, model, .. } = image.parameters().clone();
                    let Render { encoding: Encoding { format, .. }, gpu, started, .. } = &self.render;
                    let warnings = self.render.warnings_for_client();
                    let mut complete = json!({
                        "format": format.name(), "width": width, "height": height, "seed_used": seed, "model": model,
                        "generation_time_ms": started.elapsed().as_millis(), "request_warnings": warnings, "gpu": gpu,
                    });
                    complete["image"] = self.render.encode(image, base64).await?.into();
                    self.render.record.delivered();
                    return Ok(("complete", complete));
                }
                Event::Started(_) | Event::Finished(_) => continue,
            };
            return Ok(("progress", progress));
        }
    }

    fn describe(&mut self, progress: Progress) -> Value {
        match progress {
            Progress::Running { stage, .. } if self.stage.0 != Some(stage) => {
                self.stage = (Some(stage), Instant::now());
                json!({"type": "stage_start", "name": stage.to_string()})
            }
            Progress::Running { stage: Stage::Denoise, done, total } => {
                json!({"type": "denoise_step", "step": done, "total": total, "elapsed_ms": self.stage.1.elapsed().as_millis()})
            }
            Progress::Running { stage: stage @ (Stage::LoadEncoder | Stage::LoadModel), done, total } => {
                let component = if stage == Stage::LoadModel { "transformer" } else { "text encoder" };
                json!({"type": "weight_load", "bytes_loaded": done, "bytes_total": total, "component": component})
            }
            Progress::Running { stage, done, total } => {
                json!({"type": "stage_progress", "name": stage.to_string(), "current": done, "total": total})
            }
            Progress::Finished { stage, elapsed } => {
                json!({"type": "stage_done", "name": stage.to_string(), "elapsed_ms": elapsed.as_millis()})
            }
            Progress::Guided { branches } => json!({"type": "info", "message": format!("guidance takes {branches}")}),
        }
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Target {
    model: Option<String>,
    gpu: Option<usize>,
}

/// Returns a request that loads a model, or else the default one, with stand-ins for its prompt and pictures.
pub fn spec_for_loading(server: &Server, model: Option<String>) -> Result<ImageSpec, Failure> {
    let (prompt, expand) = (Some(demo::EXAMPLE.into()), Some(false));
    let spec = server.registry.resolve(&Fields { model, prompt, expand, ..Fields::default() })?;
    Ok(ImageSpec { request: server.registry.engine.with_stand_ins(&spec.request)?, ..spec })
}

pub async fn load(State(server): Shared, body: Body) -> Result<String, Failure> {
    let (Target { model, gpu }, body) = run_blocking(move || Ok((json::typed(body.pairs()?)?, body))).await?;
    let read = move |server: &Server, _: &Body| {
        let model = model.ok_or_else(|| Failure::invalid("there is no `model`. Name one"))?;
        Ok((spec_for_loading(server, Some(model.clone()))?, model))
    };
    let (mut render, model) = Render::submit(server, Purpose::Load(gpu), body, read).await?;
    render.files(drop).await?;
    Ok(format!("loaded {model}{}", render.gpu.map(|gpu| format!(" on GPU {gpu}")).unwrap_or_default()))
}

pub async fn unload(State(server): Shared, body: Body) -> Result<String, Failure> {
    run_blocking(move || {
        let Target { model, gpu } = if body.bytes.is_empty() { Target::default() } else { json::typed(body.pairs()?)? };
        let model = model.map(|name| server.registry.find(Some(&name))).transpose()?.map(|served| served.name);
        let models =
            server.pool.unload(|own| (model.is_none() || own.model == model) && (gpu.is_none() || own.gpu == gpu));
        Ok(if models.is_empty() { "no model was loaded".into() } else { format!("unloaded {}", models.join(", ")) })
    })
    .await
}

pub async fn pull() -> Failure {
    Failure::new(StatusCode::FORBIDDEN, "FORBIDDEN", "this server downloads nothing. Run `fluxcore pull` on its host")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubled_backslash_is_one_and_guards_what_follows() {
        assert_eq!(unescaped(r"C:\\new\nline \d \\\n".into()), "C:\\new\nline \\d \\\n");
        assert_eq!(unescaped("a\r\nb\\r\\nc".into()), "a\nb\nc");
    }
}
