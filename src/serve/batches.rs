//! The routes of mold's `run --batch`. Its client hands in some requests, polls them, and then fetches each image.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::batch_store::{Batch, Child, Output};
use super::body::Body;
use super::compat::MAX_IMAGES;
use super::failure::Failure;
use super::record::{Record, random_id};
use super::render::Render;
use super::server::Shared;
use super::{Server, mold, schemas};
use crate::pool::Event;
use crate::{Parameters, json};

const MAX_ID_BYTES: usize = 128;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BatchRequest {
    /// The client's own name for the batch. A second batch of the same name is answered with the first.
    #[schemars(length(min = 1, max = MAX_ID_BYTES))]
    client_batch_id: String,
    #[schemars(with = "Vec<schemas::RenderRequest>", length(min = 1, max = MAX_IMAGES))]
    requests: Vec<Value>,
}

#[derive(Serialize, JsonSchema)]
pub struct BatchStatus {
    id: String,
    client_batch_id: String,
    instance_id: String,
    /// mold's client needs this to be true. A batch outlives its connection, but not the server.
    durable: bool,
    children: Vec<BatchChild>,
}

#[derive(Serialize, JsonSchema)]
struct BatchChild {
    /// The request's place in the batch, from 1.
    index: usize,
    job_id: String,
    #[schemars(extend("enum" = ["accepted", "running", "complete", "failed", "cancelled"]))]
    state: &'static str,
    error: Option<String>,
    error_code: Option<&'static str>,
    result: Option<BatchResult>,
}

#[derive(Serialize, JsonSchema)]
struct BatchResult {
    filename: String,
    seed: u64,
    generation_time_ms: u64,
    gpu: Option<usize>,
}

fn status(server: &Server, batch: &Batch) -> Json<BatchStatus> {
    let describe = |(index, child): (usize, &Child)| {
        let (progress, failure) = (child.job.state(), child.result().and_then(|result| result.as_ref().err()));
        BatchChild {
            index,
            job_id: child.job.id.clone(),
            state: match child.result() {
                None if progress.wait.is_none() => "accepted",
                None => "running",
                Some(Ok(_)) => "complete",
                Some(Err(failure)) if failure.code == "CANCELLED" => "cancelled",
                Some(Err(_)) => "failed",
            },
            error: failure.map(|failure| failure.message.clone()),
            error_code: failure.map(|failure| failure.code),
            result: child.output().map(|output| BatchResult {
                filename: output.name.clone(),
                seed: output.parameters.seed,
                generation_time_ms: output.time.as_millis() as u64,
                gpu: progress.gpu,
            }),
        }
    };
    Json(BatchStatus {
        id: batch.id.clone(),
        client_batch_id: batch.client_id.clone(),
        instance_id: server.batches.instance.clone(),
        durable: true,
        children: (1..).zip(&batch.children).map(describe).collect(),
    })
}

fn find(server: &Server, matches: impl Fn(&Batch) -> bool) -> Result<Json<BatchStatus>, Failure> {
    let found = server.batches.lock().iter().find(|batch| matches(batch)).map(|batch| status(server, batch));
    found.ok_or_else(|| Failure::absent("there is no such batch. One is kept for an hour at most, so send it again"))
}

/// Returns the client's name for a batch, and a body for each of its requests.
fn split(server: &Server, mut body: Body) -> Result<(String, Vec<Body>), Failure> {
    let BatchRequest { client_batch_id, requests } = json::typed(body.pairs()?)?;
    if !(1..=MAX_ID_BYTES).contains(&client_batch_id.len()) {
        return Err(Failure::invalid(format_args!("client_batch_id takes 1 to {MAX_ID_BYTES} bytes. Send a UUID")));
    }
    if !(1..=MAX_IMAGES as usize).contains(&requests.len()) {
        return Err(Failure::invalid(format_args!("a batch takes 1 to {MAX_IMAGES} requests. Send several batches")));
    }
    let part = |request: Value| {
        let bytes = request.to_string();
        let held = body.held.as_mut().and_then(|held| held.split(bytes.len().min(held.num_permits())));
        Body { bytes: bytes.into(), held, record: Record::new(random_id(), None, &server.metrics) }
    };
    Ok((client_batch_id, requests.into_iter().map(part).collect()))
}

/// Queues all of a batch, or none of it.
pub async fn admit(State(server): Shared, body: Body) -> Result<(StatusCode, Json<BatchStatus>), Failure> {
    let (record, shared, accepted) = (body.record.clone(), server.clone(), StatusCode::ACCEPTED);
    let (client_id, bodies) = server.throttle.run(0, move || split(&shared, body)).await?;
    let earlier = || find(&server, |batch| batch.client_id == client_id);
    if let Ok(earlier) = earlier() {
        return Ok((accepted, earlier));
    }
    server.batches.check_room()?;
    let mut renders = Vec::new();
    for body in bodies {
        renders.push(mold::submit(server.clone(), body).await?);
    }
    // The same batch may have come again in the meantime.
    if let Ok(earlier) = earlier() {
        return Ok((accepted, earlier));
    }
    record.hand_over(renders.iter().map(|render| &*render.record), accepted);
    let children = renders.iter().map(|render| Child::new(render.job().clone())).collect();
    let batch = Batch { id: random_id(), client_id, children };
    let answer = status(&server, &batch);
    server.batches.lock().push(batch);
    renders.into_iter().for_each(|render| drop(tokio::spawn(keep(server.clone(), render))));
    Ok((accepted, answer))
}

async fn keep(server: Arc<Server>, mut render: Render) {
    let result = output(&mut render).await;
    result.as_ref().map_or_else(|failure| render.record.failed(failure), |_| render.record.delivered());
    let mut batches = server.batches.lock();
    let mut children = batches.iter_mut().flat_map(|batch| &mut batch.children);
    if let Some(child) = children.find(|child| Arc::ptr_eq(&child.job, render.job())) {
        child.end(result);
    }
}

async fn output(render: &mut Render) -> Result<Output, Failure> {
    while let Some(event) = render.next().await? {
        if let Event::Image(image) = event {
            let (parameters, format, time) =
                (image.parameters().clone(), render.encoding.format, render.started.elapsed());
            let name = format!("{}.{}", random_id(), format.name());
            return Ok(Output { name, file: render.encode(image, Into::into).await?, format, parameters, time });
        }
    }
    Err(Failure::internal("no image was made"))
}

pub async fn by_id(State(server): Shared, Path(id): Path<String>) -> Result<Json<BatchStatus>, Failure> {
    find(&server, |batch| batch.id == id)
}

pub async fn by_client_id(State(server): Shared, Path(id): Path<String>) -> Result<Json<BatchStatus>, Failure> {
    find(&server, |batch| batch.client_id == id)
}

fn with_file<T>(server: &Server, name: &str, read: impl FnOnce(&mut Child) -> Option<T>) -> Option<T> {
    let mut batches = server.batches.lock();
    let mut children = batches.iter_mut().flat_map(|batch| &mut batch.children);
    children.find(|child| child.output().is_some_and(|output| output.name == name)).and_then(read)
}

pub async fn image(State(server): Shared, Path(name): Path<String>) -> Result<Response, Failure> {
    let found = with_file(&server, &name, |child| {
        child.note_fetch();
        let Output { file, format, .. } = child.output()?;
        Some(([(header::CONTENT_TYPE, format!("image/{}", format.name()))], file.clone()).into_response())
    });
    found.ok_or_else(|| Failure::absent("there is no such image. One is kept for an hour at most, so render it again"))
}

#[derive(Serialize, JsonSchema)]
pub struct GalleryItem {
    filename: String,
    timestamp: u64,
    metadata: GalleryMetadata,
}

#[derive(Serialize, JsonSchema)]
struct GalleryMetadata {
    job_id: String,
    prompt: String,
    model: String,
    seed: u64,
    steps: u32,
    guidance: f32,
    width: u32,
    height: u32,
    version: &'static str,
}

/// Describes the one image that the query names. A list of all would show each client the others' prompts.
pub async fn gallery(State(server): Shared, uri: Uri) -> Result<Json<Vec<GalleryItem>>, Failure> {
    let mut query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let unnamed = || Failure::invalid("this server keeps no gallery. Give the `filename` of an image in your batch");
    let (_, name) = query.find(|(key, _)| key == "filename").ok_or_else(unnamed)?;
    let item = with_file(&server, &name, |child| {
        let Parameters { prompt, model, seed, steps, guidance, width, height, version, .. } =
            child.output()?.parameters.clone();
        let (job_id, timestamp) = (child.job.id.clone(), child.job.state().updated_unix_ms / 1000);
        let metadata = GalleryMetadata { job_id, prompt, model, seed, steps, guidance, width, height, version };
        Some(GalleryItem { filename: name.to_string(), timestamp, metadata })
    });
    Ok(Json(Vec::from_iter(item)))
}
