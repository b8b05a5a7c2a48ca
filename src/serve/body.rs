//! Reads a request's body within the limits of size, time and memory.

use std::sync::Arc;

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::{Failure, Server};
use crate::engine::fields::{self, Fields};

/// Four phone photos in base64, with room to spare.
const MAX_BYTES: usize = 64 << 20;
/// By all requests that have not yet been queued.
pub const MAX_BYTES_HELD: usize = 16 * MAX_BYTES;
/// A whole body may take this many of the client's timeouts.
const TIMEOUTS: u32 = 10;
const MOST_ITEMS: usize = 64;

pub struct Body {
    pub bytes: Bytes,
    _held: Option<OwnedSemaphorePermit>,
}

/// What mold can do and we cannot. To pass over one of these would give another picture than was asked for.
#[derive(Deserialize)]
struct Foreign {
    control_image: Option<IgnoredAny>,
    id_image: Option<IgnoredAny>,
    id_images: Option<Vec<IgnoredAny>>,
    references: Option<Vec<IgnoredAny>>,
    upscale_model: Option<IgnoredAny>,
    source_video: Option<IgnoredAny>,
    expand: Option<bool>,
    /// These two are ours. Here they are only counted, which takes no memory.
    edit_images: Option<Vec<IgnoredAny>>,
    loras: Option<Vec<IgnoredAny>>,
}

impl Body {
    pub fn fields(&self) -> Result<Fields, Failure> {
        let foreign: Foreign = self.json()?;
        let has_any = |list: Option<Vec<_>>| list.is_some_and(|list| !list.is_empty());
        for (is_given, field, instead) in [
            (foreign.control_image.is_some(), "control_image", "Use edit_images on a FLUX.2 model"),
            (foreign.id_image.is_some() || has_any(foreign.id_images), "id_image", "Use edit_images on a FLUX.2 model"),
            (has_any(foreign.references), "references", "Send the pictures as edit_images"),
            (foreign.upscale_model.is_some(), "upscale_model", "Leave it out"),
            (foreign.source_video.is_some(), "source_video", "Leave it out"),
            (foreign.expand == Some(true), "expand", "Send the final prompt"),
        ] {
            if is_given {
                return Err(Failure::invalid(format_args!("{field} is not supported. {instead}")));
            }
        }
        if [foreign.edit_images, foreign.loras].iter().flatten().any(|list| list.len() > MOST_ITEMS) {
            return Err(Failure::invalid("edit_images or loras is far too long. A model takes 4 and 16 at most"));
        }
        self.json()
    }

    /// Fields that `T` lacks are passed over.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        let text = str::from_utf8(&self.bytes).map_err(|_| Failure::invalid("the body is not UTF-8"))?;
        Ok(fields::parse(text.trim_start_matches('\u{feff}'), |_| ())?)
    }
}

impl FromRequest<Arc<Server>> for Body {
    type Rejection = Failure;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, Failure> {
        let too_large = || {
            let message = "the body is over the limit of 64 MiB. Send smaller pictures";
            Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "PAYLOAD_TOO_LARGE", message)
        };
        if request.body().size_hint().lower() > MAX_BYTES as u64 {
            return Err(too_large());
        }
        let too_slow = |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "REQUEST_TIMEOUT", "the body came too slowly");
        let (mut chunks, end) =
            (request.into_body().into_data_stream(), Instant::now() + TIMEOUTS * server.client_timeout);
        let (mut bytes, mut held) = (Vec::new(), None::<OwnedSemaphorePermit>);
        while let Some(chunk) =
            timeout_at(end.min(Instant::now() + server.client_timeout), chunks.next()).await.map_err(too_slow)?
        {
            let chunk = chunk.map_err(|error| Failure::invalid(format_args!("the body is broken: {error}")))?;
            if bytes.len() + chunk.len() > MAX_BYTES {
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
        Ok(Self { bytes: bytes.into(), _held: held })
    }
}
