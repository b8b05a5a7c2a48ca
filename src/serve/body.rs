//! Reads a request's body within the limits of size, time and memory.

use std::sync::Arc;

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::Server;
use super::failure::Failure;
use super::record::Record;
use crate::json::{self, Pairs};
use crate::remote::MAX_BODY_BYTES;

/// A whole body may take this many of the client's timeouts.
const TIMEOUTS: u32 = 10;

pub struct Body {
    pub bytes: Bytes,
    /// The body's share of [`MAX_BYTES_HELD`](super::server::MAX_BYTES_HELD).
    pub held: Option<OwnedSemaphorePermit>,
    pub record: Arc<Record>,
}

impl Body {
    pub fn pairs(&self) -> Result<Pairs, Failure> {
        let text = str::from_utf8(&self.bytes).map_err(|_| Failure::invalid("the body is not UTF-8"))?;
        Ok(json::pairs(text.trim_start_matches('\u{feff}'))?)
    }
}

impl FromRequest<Arc<Server>> for Body {
    type Rejection = Failure;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, Failure> {
        let record =
            request.extensions().get().cloned().ok_or_else(|| Failure::internal("the request has no record"))?;
        let too_large = || {
            let message = "the body is over the limit of 64 MiB. Send smaller pictures";
            Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "PAYLOAD_TOO_LARGE", message)
        };
        if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let too_slow = |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "REQUEST_TIMEOUT", "the body came too slowly");
        let mut chunks = request.into_body().into_data_stream();
        let end = Instant::now() + TIMEOUTS * server.client_timeout;
        let deadline = || end.min(Instant::now() + server.client_timeout);
        let (mut bytes, mut held) = (Vec::new(), None::<OwnedSemaphorePermit>);
        while let Some(chunk) = timeout_at(deadline(), chunks.next()).await.map_err(too_slow)? {
            let chunk = chunk.map_err(|error| Failure::invalid(format_args!("the body is broken: {error}")))?;
            if bytes.len() + chunk.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            let more = server.body_bytes.clone().try_acquire_many_owned(chunk.len() as u32);
            let more = more.map_err(|_| Failure::busy("too many large requests are arriving at once. Try again"))?;
            match &mut held {
                Some(held) => held.merge(more),
                None => held = Some(more),
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(Self { bytes: bytes.into(), held, record })
    }
}
