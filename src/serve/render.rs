//! A request on its way through the pool, as both APIs see it.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::{Failure, Server, aside};
use crate::engine::fields::{Order, reworded};
use crate::engine::pool::{Event, Purpose, Refusal, Ticket};
use crate::{Image, ImageFormat};

/// Dropping it cancels the render.
pub struct Render {
    events: UnboundedReceiver<Event>,
    _ticket: Ticket,
    has_metadata: bool,
    pub format: ImageFormat,
    pub warnings: Vec<String>,
    pub gpu: Option<usize>,
    /// When a worker took it.
    pub started: Instant,
}

impl Render {
    /// Checks the order that `read` makes of a request, and queues it. What else `read` finds comes back too.
    pub async fn submit<T: Send + 'static>(
        server: Arc<Server>,
        purpose: Purpose,
        read: impl FnOnce(&Server) -> Result<(Order, T), Failure> + Send + 'static,
    ) -> Result<(Self, T), Failure> {
        let turn = server.checks.clone().acquire_owned().await;
        aside(move || {
            let (_turn, (Order { request, format, has_metadata }, found)) = (turn, read(&server)?);
            let job = server.library.engine().prepare(&request)?.checked;
            let warnings = job.warnings.iter().map(|warning| server.library.shortened(&reworded(warning))).collect();
            let (tell, events) = mpsc::unbounded_channel();
            let _ticket =
                server.pool.submit(job, purpose, move |event| drop(tell.send(event))).map_err(
                    |refusal| match refusal {
                        Refusal::Full => Failure::busy(format_args!(
                            "the queue is full, with {} waiting. Try again",
                            server.pool.capacity()
                        )),
                        Refusal::Unfit(error) => error.into(),
                    },
                )?;
            Ok((Self { events, _ticket, has_metadata, format, warnings, gpu: None, started: Instant::now() }, found))
        })
        .await
    }

    /// `None` once it has finished well.
    pub async fn next(&mut self) -> Result<Option<Event>, Failure> {
        match self.events.recv().await.ok_or_else(|| Failure::internal("the worker has stopped"))? {
            Event::Finished(outcome) => outcome.map(|()| None).map_err(Failure::of_render),
            event => {
                if let Event::Started(gpu) = event {
                    (self.gpu, self.started) = (gpu, Instant::now());
                }
                Ok(Some(event))
            }
        }
    }

    /// Waits for all its images, and gives each one's seed and `finish` of its file.
    pub async fn files<T: Send + 'static>(&mut self, finish: fn(Vec<u8>) -> T) -> Result<Vec<(u64, T)>, Failure> {
        let mut files = Vec::new();
        while let Some(event) = self.next().await? {
            if let Event::Image(image) = event {
                files.push((image.parameters().seed, self.encode(image, finish).await?));
            }
        }
        Ok(files)
    }

    /// The worker goes on meanwhile.
    pub fn encode<T: Send + 'static>(
        &self,
        image: Box<Image>,
        finish: fn(Vec<u8>) -> T,
    ) -> impl Future<Output = Result<T, Failure>> + use<T> {
        let (format, has_metadata) = (self.format, self.has_metadata);
        aside(move || image.encode_as(format, has_metadata).map(finish).map_err(Failure::of_render))
    }

    /// One for each warning, in ASCII.
    pub fn warning_headers(&self) -> axum::response::AppendHeaders<Vec<(&'static str, String)>> {
        let plain = |c: char| if matches!(c, ' '..='~') { c.to_string() } else { c.escape_default().to_string() };
        let header = |warning: &String| ("x-mold-request-warning", warning.chars().take(300).map(plain).collect());
        axum::response::AppendHeaders(self.warnings.iter().take(8).map(header).collect())
    }
}

pub fn base64(bytes: Vec<u8>) -> String {
    base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes)
}
