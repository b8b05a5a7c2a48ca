//! A request on its way through the pool, as both APIs see it.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::body::Body;
use super::failure::Failure;
use super::jobs::{Job, Listed};
use super::record::Record;
use super::throttle::run_blocking;
use super::{Server, expansion};
use crate::api::Encoding;
use crate::base::message::{Audience, Message, Spell};
use crate::json::ImageSpec;
use crate::pool::{Event, Purpose, TaskHandle};
use crate::{Image, Picture};

/// A render that has been queued. Dropping it cancels the render.
pub struct Render {
    server: Arc<Server>,
    events: UnboundedReceiver<Event>,
    _handle: TaskHandle,
    listed: Listed,
    pub record: Arc<Record>,
    _held: Option<OwnedSemaphorePermit>,
    /// The size of the pictures that are decoded again for each image.
    pasted_pixels: u64,
    pub encoding: Encoding,
    pub warnings: Vec<Message>,
    /// The prompt that the model reads, if it is an expansion.
    pub expanded_prompt: Option<String>,
    pub gpu: Option<usize>,
    /// When a worker took the task.
    pub started: Instant,
}

impl Render {
    /// Checks and queues the request that `read` parses from a body. Whatever else `read` returns is passed back.
    pub async fn submit<T: Send + 'static>(
        server: Arc<Server>,
        purpose: Purpose,
        body: Body,
        read: impl FnOnce(&Server, &Body) -> Result<(ImageSpec, T), Failure> + Send + 'static,
    ) -> Result<(Self, T), Failure> {
        let ([reader, shared], record) = ([server.clone(), server.clone()], body.record.clone());
        let ((mut spec, found), held) = server.throttle.run(0, move || Ok((read(&reader, &body)?, body.held))).await?;
        let pixels = spec.request.pictures().map(Picture::pixel_count).sum();
        spec.request = expansion::expanded(&server, spec.request, pixels).await?;
        let expanded_prompt = spec.request.original_prompt.as_ref().map(|_| spec.request.prompt.clone());
        let queue = move || {
            let job = server.registry.engine.prepare(&spec.request)?.resolved;
            spec.encoding.check_size(job.parameters.width, job.parameters.height)?;
            let warnings = job.warnings.clone();
            let (pasted_pixels, _held) = if job.holds_pictures() { (pixels, held) } else { (0, None) };
            let (sender, events) = mpsc::unbounded_channel();
            let purpose = if spec.has_previews { Purpose::RenderWithPreviews } else { purpose };
            let watched = Arc::new(Job::new(record.id.clone(), &job, purpose));
            let (observer, metrics) = (watched.clone(), server.metrics.clone());
            let listed = server.jobs.add(watched.clone());
            let _handle = server.pool.submit(job, purpose, move |event| {
                observer.observe(&event, &metrics);
                drop(sender.send(event));
            })?;
            record.queued(watched);
            let (encoding, started) = (spec.encoding, Instant::now());
            Ok(Self {
                server,
                events,
                _handle,
                listed,
                record,
                _held,
                pasted_pixels,
                encoding,
                warnings,
                expanded_prompt,
                gpu: None,
                started,
            })
        };
        Ok((shared.throttle.run(pixels, queue).await?, found))
    }

    pub fn job(&self) -> &Arc<Job> {
        &self.listed.job
    }

    /// Returns the next event, or `None` once the render has succeeded.
    pub async fn next(&mut self) -> Result<Option<Event>, Failure> {
        let event = tokio::select! {
            biased;
            () = self.listed.job.cancel.notified() => return Err(Failure::cancelled()),
            event = self.events.recv() => event.ok_or_else(|| Failure::internal("the worker has stopped"))?,
        };
        match event {
            Event::Finished(outcome) => return outcome.map(|()| None).map_err(Failure::of_render),
            Event::Started(start) => (self.gpu, self.started) = (start.gpu, Instant::now()),
            _ => {}
        }
        Ok(Some(event))
    }

    /// Waits for all the images, and returns each one's seed with the result of `finish` on its file.
    pub async fn files<T: Send + 'static>(&mut self, finish: fn(Vec<u8>) -> T) -> Result<Vec<(u64, T)>, Failure> {
        let mut files = Vec::new();
        while let Some(event) = self.next().await? {
            if let Event::Image(image) = event {
                files.push((image.parameters().seed, self.encode(image, finish).await?));
            }
        }
        self.record.delivered();
        Ok(files)
    }

    /// Encodes an image on another thread, while the worker goes on rendering.
    pub fn encode<T: Send + 'static>(
        &self,
        image: Box<Image>,
        finish: fn(Vec<u8>) -> T,
    ) -> impl Future<Output = Result<T, Failure>> + use<T> {
        let Self { encoding, pasted_pixels, .. } = *self;
        let work = move || image.encode_with(encoding).map(finish).map_err(Failure::of_render);
        let server = self.server.clone();
        async move {
            if pasted_pixels > 0 { server.throttle.run(pasted_pixels, work).await } else { run_blocking(work).await }
        }
    }

    pub fn warnings_for_client(&self) -> Vec<String> {
        self.warnings.iter().map(|warning| warning.spell(Audience::Client)).collect()
    }

    /// Returns a header for each warning, in ASCII.
    pub fn warning_headers(&self) -> axum::response::AppendHeaders<Vec<(&'static str, String)>> {
        let plain = |c: char| if matches!(c, ' '..='~') { c.to_string() } else { c.escape_default().to_string() };
        let header = |warning: &String| ("x-mold-request-warning", warning.chars().take(300).map(plain).collect());
        axum::response::AppendHeaders(self.warnings_for_client().iter().take(8).map(header).collect())
    }
}

pub fn base64(bytes: Vec<u8>) -> String {
    base64::Engine::encode(&base64::prelude::BASE64_STANDARD, bytes)
}
