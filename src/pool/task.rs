//! A task in the queue, and the events that its owner receives.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::previews::PendingPreview;
use crate::engine::resolve::ResolvedRequest;
use crate::{Image, Progress, Result};

/// An event for a task's owner, which is delivered on the worker's thread.
pub enum Event {
    /// The task was queued behind this many others.
    Queued(usize),
    Started(Start),
    Progress(Progress),
    Preview(PendingPreview),
    Image(Box<Image>),
    /// The task has ended. This is the last event, unless the task was cancelled.
    Finished(Result<()>),
}

/// Where a task has started.
#[derive(Clone, Copy)]
pub struct Start {
    /// The GPU's ordinal, or `None` for the CPU.
    pub gpu: Option<usize>,
    /// Whether the device's last task had the same weights.
    pub holds_model: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Render,
    RenderWithPreviews,
    /// Only load the weights, onto any device or onto this GPU.
    Load(Option<usize>),
}

pub struct Task {
    pub job: ResolvedRequest,
    pub purpose: Purpose,
    pub is_cancelled: Arc<AtomicBool>,
    pub notify: Box<dyn FnMut(Event) + Send>,
}
