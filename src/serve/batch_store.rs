//! The batches of mold's clients, whose images wait in memory until they are fetched.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::body::Bytes;

use super::failure::Failure;
use super::jobs::Job;
use crate::base::lock;
use crate::{ImageFormat, Parameters};

/// mold's client fetches nothing until the last image of its last batch is rendered.
const KEPT: Duration = Duration::from_secs(3600);
/// This leaves time to try a broken download again.
const KEPT_ONCE_FETCHED: Duration = Duration::from_secs(60);
/// New batches are refused past either of these. An image that is waited for is never dropped to make room.
const MAX_BYTES: usize = 1 << 30;
const MAX_BATCHES: usize = 1000;

pub struct Batch {
    pub id: String,
    pub client_id: String,
    pub children: Vec<Child>,
}

/// One image of a batch.
pub struct Child {
    pub job: Arc<Job>,
    /// The result, and when it is to be forgotten.
    ended: Option<(Result<Output, Failure>, Instant)>,
}

pub struct Output {
    /// The name cannot be guessed, and only the batch's own status gives it.
    pub name: String,
    pub file: Bytes,
    pub format: ImageFormat,
    pub parameters: Parameters,
    pub time: Duration,
}

impl Child {
    pub fn new(job: Arc<Job>) -> Self {
        Self { job, ended: None }
    }

    pub fn result(&self) -> Option<&Result<Output, Failure>> {
        self.ended.as_ref().map(|(result, _)| result)
    }

    pub fn output(&self) -> Option<&Output> {
        self.result()?.as_ref().ok()
    }

    pub fn end(&mut self, result: Result<Output, Failure>) {
        self.ended = Some((result, Instant::now() + KEPT));
    }

    pub fn note_fetch(&mut self) {
        self.ended.iter_mut().for_each(|(_, until)| *until = Instant::now() + KEPT_ONCE_FETCHED);
    }
}

pub struct BatchStore {
    /// This tells a client that the server was started again, and has lost its batches.
    pub instance: String,
    batches: Mutex<Vec<Batch>>,
}

impl BatchStore {
    pub fn new(instance: String) -> Self {
        Self { instance, batches: Mutex::default() }
    }

    /// Returns the batches, after forgetting each one whose images have all had their time.
    pub fn lock(&self) -> MutexGuard<'_, Vec<Batch>> {
        let (mut batches, now) = (lock(&self.batches), Instant::now());
        batches.retain(|batch| batch.children.iter().any(|child| child.ended.as_ref().is_none_or(|end| now < end.1)));
        batches
    }

    pub fn check_room(&self) -> Result<(), Failure> {
        let batches = self.lock();
        let outputs = batches.iter().flat_map(|batch| &batch.children).filter_map(Child::output);
        let has_room =
            batches.len() < MAX_BATCHES && outputs.map(|output| output.file.len()).sum::<usize>() < MAX_BYTES;
        let full =
            || Failure::busy("too many images of batches wait to be fetched. Try again, or send single requests");
        has_room.then_some(()).ok_or_else(full)
    }
}
