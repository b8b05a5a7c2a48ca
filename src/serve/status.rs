//! What the server and its devices are doing, and what it can do.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::compat::MAX_IMAGES;
use super::failure::Failure;
use super::server::Shared;
use super::throttle::run_blocking;
use super::{Server, metrics};
use crate::pool::{Status, Vram};

/// `/health` needs no key, so it says no more than it must.
#[derive(Serialize, JsonSchema)]
pub struct Health {
    /// Only `ok` comes with the status 200. The others come with 503.
    #[schemars(extend("enum" = ["ok", "loading", "degraded", "down"]))]
    status: &'static str,
    devices: Vec<String>,
    default_model: DefaultModel,
    lost_gpus: Vec<usize>,
}

#[derive(Serialize, JsonSchema)]
struct DefaultModel {
    name: String,
    installed: bool,
}

/// A server that was given no `--model` may be there for other models, so it is healthy without the default one.
async fn check(server: Arc<Server>) -> Result<Health, Failure> {
    run_blocking(move || {
        let (all, (name, installed, is_chosen)) = (server.pool.statuses(), server.registry.default_model());
        let lost_gpus = Vec::from_iter(all.iter().filter(|own| own.lost.is_some()).filter_map(|own| own.gpu));
        let status = match lost_gpus.len() {
            0 if server.is_preloading.load(Ordering::Relaxed) => "loading",
            0 if installed || !is_chosen => "ok",
            some if some < all.len() => "degraded",
            _ => "down",
        };
        let devices = all.into_iter().map(|own| own.name).collect();
        Ok(Health { status, devices, default_model: DefaultModel { name: name.into(), installed }, lost_gpus })
    })
    .await
}

pub async fn health(State(server): Shared) -> Result<(StatusCode, Json<Health>), Failure> {
    let health = check(server).await?;
    Ok((if health.status == "ok" { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(health)))
}

pub async fn metrics(State(server): Shared) -> Result<Response, Failure> {
    let is_ready = check(server.clone()).await?.status == "ok";
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], server.metrics.scrape(&server.pool, is_ready)).into_response())
}

#[derive(Serialize, JsonSchema)]
pub struct ServerStatus {
    version: &'static str,
    hostname: String,
    uptime_secs: u64,
    models_loaded: BTreeSet<String>,
    busy: bool,
    current_generation: Option<Generation>,
    queue_depth: usize,
    queue_capacity: usize,
    /// The first GPU, as mold's older clients read it.
    gpu_info: Option<GpuSummary>,
    gpus: Vec<GpuStatus>,
}

#[derive(Serialize, JsonSchema)]
struct Generation {
    model: String,
    prompt_sha256: String,
    started_at_unix_ms: u64,
    elapsed_ms: u64,
}

#[derive(Serialize, JsonSchema)]
struct GpuSummary {
    name: String,
    vram_total_mb: u64,
    vram_used_mb: u64,
}

#[derive(Serialize, JsonSchema)]
struct GpuStatus {
    ordinal: usize,
    name: String,
    vram_total_bytes: u64,
    vram_used_bytes: u64,
    loaded_model: Option<String>,
    #[schemars(extend("enum" = ["idle", "generating", "degraded"]))]
    state: &'static str,
    error: Option<String>,
}

fn gpu_status(worker: &Status) -> Option<GpuStatus> {
    let Vram { used, total } = worker.vram?;
    Some(GpuStatus {
        ordinal: worker.gpu?,
        name: worker.name.clone(),
        vram_total_bytes: total,
        vram_used_bytes: used,
        loaded_model: worker.model.clone(),
        state: match (&worker.lost, &worker.activity) {
            (Some(_), _) => "degraded",
            (_, Some(_)) => "generating",
            _ => "idle",
        },
        error: worker.lost.as_ref().map(ToString::to_string),
    })
}

pub async fn status(State(server): Shared) -> Json<ServerStatus> {
    let all = server.pool.statuses();
    let gpus = Vec::from_iter(all.iter().filter_map(gpu_status));
    let current_generation = all.iter().find_map(|own| own.activity.clone()).map(|task| Generation {
        model: task.model,
        prompt_sha256: task.prompt_sha256,
        started_at_unix_ms: task.started_unix_ms,
        elapsed_ms: task.started.elapsed().as_millis() as u64,
    });
    Json(ServerStatus {
        version: env!("CARGO_PKG_VERSION"),
        hostname: rustix::system::uname().nodename().to_string_lossy().into(),
        uptime_secs: server.started.elapsed().as_secs(),
        models_loaded: all.into_iter().filter_map(|own| own.model).collect(),
        busy: current_generation.is_some(),
        current_generation,
        queue_depth: server.pool.waiting(),
        queue_capacity: server.pool.capacity,
        gpu_info: gpus.first().map(|gpu| GpuSummary {
            name: gpu.name.clone(),
            vram_total_mb: gpu.vram_total_bytes >> 20,
            vram_used_mb: gpu.vram_used_bytes >> 20,
        }),
        gpus,
    })
}

/// Describes the server to mold's clients, which take whatever is left out to be absent.
pub fn features(can_expand: bool, queue_capacity: usize) -> Value {
    json!({
        "generation_profile_v1": true,
        "gallery": {"can_delete": false},
        "catalog": {"available": false, "families": []},
        "queue": {
            "can_pause": false, "can_cancel_all": false, "cooperative_cancellation": true, "durable_queue": false,
            "heterogeneous_batch_max_outputs": queue_capacity.min(MAX_IMAGES as usize),
        },
        "expand": {"configured": can_expand, "backend": "api"},
    })
}

pub async fn capabilities(State(server): Shared) -> Json<Value> {
    Json(features(server.registry.engine.options().expand.url.is_some(), server.pool.capacity))
}
