//! A request that is ready to run, and the iterator over its images.

use std::ops::{ControlFlow, Range};

use super::execute::{Denoiser, Executor, Reporter};
use super::resolve::ResolvedRequest;
use crate::base::message::{Audience, Spell};
use crate::{Error, Image, Preview, Progress, Result};

/// A request that has passed every check that needs no device.
pub struct Job<'a> {
    executor: &'a Executor,
    pub(crate) resolved: ResolvedRequest,
    warnings: Vec<String>,
}

impl<'a> Job<'a> {
    pub(crate) fn new(executor: &'a Executor, resolved: ResolvedRequest) -> Self {
        let warnings = resolved.warnings.iter().map(|warning| warning.spell(Audience::Command)).collect();
        Self { executor, resolved, warnings }
    }

    /// Returns the model's full tag, or the name of its file or folder.
    pub fn model_name(&self) -> &str {
        &self.resolved.parameters.model
    }

    /// Returns the ways in which the result will not be quite what was asked for.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Plans the memory, encodes the prompt and loads the model. Each image is then rendered when the iterator is asked
    /// for it. A request that has `expand` must have been through [`Engine::expand`](crate::Engine::expand).
    ///
    /// `progress` stops the render, with [`ErrorKind::Cancelled`], by returning [`ControlFlow::Break`].
    ///
    /// [`ErrorKind::Cancelled`]: crate::ErrorKind::Cancelled
    pub fn start(self, progress: impl FnMut(Progress) -> ControlFlow<()> + 'a) -> Result<Images<'a>> {
        if self.resolved.question.is_some() {
            return Err(Error::request(
                "the prompt is not expanded yet. Prepare the request that Engine::expand returns",
            ));
        }
        let remaining = 0..self.resolved.batch;
        Ok(Images { denoiser: Denoiser::load(self.executor, self.resolved, Reporter(Box::new(progress)))?, remaining })
    }
}

/// The images of a batch, rendered one at a time. It ends after an error. Dropping it hands the device back to the
/// engine.
pub struct Images<'a> {
    pub(crate) denoiser: Denoiser<'a>,
    remaining: Range<u32>,
}

impl<'a> Images<'a> {
    /// Has `show` called after each step of each image. That costs a copy of the latent from the device and whatever time
    /// `show` takes, and does not change the images.
    #[must_use]
    pub fn with_previews(mut self, show: impl FnMut(Preview) + 'a) -> Self {
        self.denoiser.on_preview = Some(Box::new(show));
        self
    }
}

impl Iterator for Images<'_> {
    type Item = Result<Image>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.denoiser.render(self.remaining.next()?).inspect_err(|_| self.remaining = 0..0))
    }
}
