//! `fluxcore ps` and `fluxcore unload`.

use serde::Deserialize;
use serde_json::json;

use super::console;
use super::server_args::{PsArgs, UnloadArgs};
use crate::{ByteSize, Error, Result};

/// The part of `/api/status` that is shown.
#[derive(Deserialize)]
struct Status {
    version: String,
    uptime_secs: u64,
    models_loaded: Vec<String>,
    current_generation: Option<Generation>,
    queue_depth: Option<usize>,
    gpus: Option<Vec<GpuStatus>>,
}

#[derive(Deserialize)]
struct Generation {
    model: String,
    elapsed_ms: u64,
}

#[derive(Deserialize)]
struct GpuStatus {
    ordinal: usize,
    name: String,
    vram_used_bytes: u64,
    vram_total_bytes: u64,
    loaded_model: Option<String>,
    state: String,
}

pub fn ps(args: PsArgs) -> Result<()> {
    let client = args.server.client()?;
    let answer = client.get("/api/status")?;
    if args.json {
        return console::print_json(&answer);
    }
    let strange = |error| Error::io(format_args!("{} gives no server's status: {error}. Check --host", client.name()));
    let status = Status::deserialize(answer).map_err(strange)?;
    let or_none = |text: String| if text.is_empty() { "none".into() } else { text };
    let current = status.current_generation.map(|it| format!("{}, for {:.1} s", it.model, it.elapsed_ms as f64 / 1e3));
    let uptime = indicatif::HumanDuration(std::time::Duration::from_secs(status.uptime_secs));
    let mut lines = vec![
        format!("server     {}, version {}, up for {uptime}", client.name(), status.version),
        format!("loaded     {}", or_none(status.models_loaded.join(", "))),
        format!("rendering  {}", or_none(current.unwrap_or_default())),
        format!("waiting    {}", status.queue_depth.unwrap_or(0)),
    ];
    lines.extend(status.gpus.into_iter().flatten().map(
        |GpuStatus { ordinal, name, state, loaded_model, vram_used_bytes, vram_total_bytes }| {
            let ([used, total], model) = ([vram_used_bytes, vram_total_bytes].map(ByteSize), loaded_model);
            format!("GPU {ordinal:<7}{name}: {state}, {used} of {total}, {}", model.as_deref().unwrap_or("no model"))
        },
    ));
    console::print(&console::escaped(&lines.join("\n")))
}

pub fn unload(UnloadArgs { model, gpu, server }: UnloadArgs) -> Result<()> {
    let answer = server.client()?.delete("/api/models/unload", &json!({"model": model, "gpu": gpu}))?;
    console::print(&console::escaped(&answer))
}
