//! Expands a request's prompt before it is queued, within the server's limits.

use std::sync::Arc;

use tokio::sync::{Semaphore, oneshot};

use super::Server;
use super::failure::Failure;
use crate::Request;
use crate::pool::SubmitError;

/// Expands a request that wants it, once it is known that it could be rendered. `pixels` is the size of its pictures.
pub async fn expanded(server: &Arc<Server>, request: Request, pixels: u64) -> Result<Request, Failure> {
    if !request.expand {
        return Ok(request);
    }
    let (shared, checked) = (server.clone(), request.clone());
    // Requests that wait for the endpoint count as queued, so it is not asked for what a full queue would refuse.
    let capacity = server.pool.capacity;
    let has_room = |_: &_| server.pool.waiting() <= server.expanding.available_permits();
    let _place = server.expanding.try_acquire().ok().filter(has_room).ok_or(SubmitError::Full(capacity))?;
    let draft = server.throttle.run(pixels, move || {
        let job = shared.registry.engine.prepare(&checked)?.resolved;
        shared.pool.eligible(&job)?;
        Ok(job.question.map(|question| question.draft()).transpose()?)
    });
    let Some(draft) = draft.await? else { return Ok(request) };

    let turn = Semaphore::acquire_owned(server.asking.clone()).await;
    let (server, (sender, answer)) = (server.clone(), oneshot::channel());
    // The runtime would wait for a blocking task of its own when it stops, even if the client has gone.
    let asked = std::thread::Builder::new().spawn(move || {
        drop(sender.send(server.registry.engine.ask(&draft)));
        drop(turn);
    });
    asked.map_err(|_| Failure::busy("the server has too many threads. Try again"))?;
    let panicked = |_| Failure::internal("the expansion met a fault in fluxcore itself. Please report the log");
    Ok(request.with_caption(answer.await.map_err(panicked)??))
}
