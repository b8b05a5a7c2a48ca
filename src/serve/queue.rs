//! mold's routes for looking at the queue, and for cancelling what is in it.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use super::Server;
use super::failure::Failure;
use super::jobs::{Job, JobState};
use super::server::Shared;

#[derive(Serialize, JsonSchema)]
pub struct Queue {
    entries: Vec<QueueEntry>,
}

#[derive(Serialize, JsonSchema)]
struct QueueEntry {
    /// The request's `x-request-id`, or the `job_id` of an image in a batch.
    id: String,
    model: String,
    #[schemars(extend("enum" = ["queued", "running"]))]
    state: &'static str,
    /// When the job was queued.
    started_at_unix_ms: u64,
    /// The jobs that run come first, and then the others in the order of their coming.
    position: usize,
    gpu: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub struct QueueDetail {
    job: QueueEntry,
}

#[derive(Serialize, JsonSchema)]
pub struct JobProgress {
    stage: Option<String>,
    /// The steps that are done.
    step: Option<u64>,
    total: Option<u64>,
    updated_at_ms: u64,
}

type Placed = (usize, (Arc<Job>, JobState));

fn entry((position, (job, JobState { wait, gpu, .. })): Placed) -> QueueEntry {
    let (id, model, state) = (job.id.clone(), job.model.clone(), if wait.is_some() { "running" } else { "queued" });
    QueueEntry { id, model, state, started_at_unix_ms: job.queued_unix_ms, position, gpu }
}

fn find(server: &Server, id: &str) -> Result<Placed, Failure> {
    let found = server.jobs.all().into_iter().enumerate().find(|(_, (job, _))| job.id == id);
    found.ok_or_else(|| Failure::absent("no such job is queued or running. /api/queue lists those that are"))
}

pub async fn list(State(server): Shared) -> Json<Queue> {
    Json(Queue { entries: server.jobs.all().into_iter().enumerate().map(entry).collect() })
}

pub async fn detail(State(server): Shared, Path(id): Path<String>) -> Result<Json<QueueDetail>, Failure> {
    Ok(Json(QueueDetail { job: entry(find(&server, &id)?) }))
}

pub async fn progress(State(server): Shared, Path(id): Path<String>) -> Result<Json<JobProgress>, Failure> {
    let (_, (_, JobState { stage, steps, updated_unix_ms, .. })) = find(&server, &id)?;
    let [step, total] = steps.map_or([None; 2], |steps| steps.map(Some));
    Ok(Json(JobProgress { stage: stage.map(|stage| stage.to_string()), step, total, updated_at_ms: updated_unix_ms }))
}

pub async fn cancel(State(server): Shared, Path(id): Path<String>) -> Result<StatusCode, Failure> {
    let (_, (job, _)) = find(&server, &id)?;
    job.cancel.notify_one();
    Ok(StatusCode::NO_CONTENT)
}
