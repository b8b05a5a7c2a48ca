//! The previews that a task's owner has yet to take. A slow owner loses the oldest, and never holds up a worker.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::Preview;
use crate::base::lock;

const MAX_WAITING: usize = 8;

/// A preview on its way to a task's owner.
#[derive(Clone)]
pub struct PendingPreview(Arc<Mutex<Option<Preview>>>);

impl PendingPreview {
    /// Returns the preview, unless newer ones have pushed it out.
    pub fn take(&self) -> Option<Preview> {
        lock(&self.0).take()
    }
}

/// The newest previews of one task.
#[derive(Default)]
pub struct Backlog(VecDeque<PendingPreview>);

impl Backlog {
    pub fn push(&mut self, preview: Preview) -> PendingPreview {
        if self.0.len() == MAX_WAITING {
            self.0.pop_front().and_then(|oldest| oldest.take());
        }
        let pending = PendingPreview(Arc::new(Mutex::new(Some(preview))));
        self.0.push_back(pending.clone());
        pending
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_who_takes_nothing_until_the_end_finds_only_the_newest_previews() {
        let mut backlog = Backlog::default();
        let preview = |step| Preview { step, steps: 100, width: 1, height: 1, rgb: vec![0; 3] };
        let sent = Vec::from_iter((1..=100).map(|step| backlog.push(preview(step))));
        assert!(sent.iter().filter_map(PendingPreview::take).map(|preview| preview.step).eq(93..=100));
    }
}
