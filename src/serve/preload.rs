//! Loads the default model onto every device while the server already listens, so that a probe can tell it is not ready.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::body::Body;
use super::failure::Failure;
use super::record::Record;
use super::render::Render;
use super::{Server, mold};
use crate::pool::Purpose;
use crate::{Error, ErrorKind, Result};

const FULL_QUEUE_PAUSE: Duration = Duration::from_millis(100);

/// Fails if no device can load the model. One card that is too small for it may still serve other models.
pub async fn preload(server: &Arc<Server>) -> Result<()> {
    if !server.is_preloading.load(Ordering::Relaxed) {
        return Ok(());
    }
    let loads = server.pool.statuses().into_iter().map(|status| tokio::spawn(load(server.clone(), status.gpu)));
    let (mut model, mut failures) = (None, Vec::new());
    for load in Vec::from_iter(loads) {
        match load.await.unwrap_or_else(|_| Err(Failure::internal("it met a fault in fluxcore itself"))) {
            Ok(name) => model = Some(name),
            Err(failure) => failures.push(failure),
        }
    }
    let Some(model) = model else {
        let Failure { code, status, for_log, .. } = failures.remove(0);
        // A service manager does not start a server again after a mistake in its settings.
        let is_mistake = status.is_client_error() || code == "INSUFFICIENT_MEMORY";
        let kind = if is_mistake { ErrorKind::InvalidRequest } else { ErrorKind::Device };
        return Err(Error::new(kind, format_args!("--preload: {for_log}")));
    };
    failures.iter().for_each(|failure| log::warn!("--preload: {}", failure.for_log));
    server.is_preloading.store(false, Ordering::Relaxed);
    log::info!("ready: {model} is loaded");
    Ok(())
}

async fn load(server: Arc<Server>, gpu: Option<usize>) -> Result<String, Failure> {
    loop {
        let body = Body {
            bytes: Default::default(),
            held: None,
            record: Record::new("preload".into(), None, &server.metrics),
        };
        let read = |server: &Server, _: &Body| Ok((mold::spec_for_loading(server, None)?, ()));
        match Render::submit(server.clone(), Purpose::Load(gpu), body, read).await {
            Err(failure) if failure.code == "QUEUE_FULL" => tokio::time::sleep(FULL_QUEUE_PAUSE).await,
            submitted => {
                let (mut render, ()) = submitted?;
                return render.files(drop).await.map(|_| render.job().model.clone());
            }
        }
    }
}
