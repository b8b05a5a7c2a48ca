//! The renders that are queued or running, and how far each has come. Nothing here holds a prompt.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::Notify;

use super::metrics::{Cache, Metrics};
use crate::base::lock;
use crate::engine::resolve::ResolvedRequest;
use crate::pool::{Event, Purpose};
use crate::{Progress, Stage};

pub fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

pub struct Job {
    pub id: String,
    pub model: String,
    /// The seed of the first image. A job that only loads has none.
    pub seed: Option<u64>,
    pub queued_unix_ms: u64,
    /// The job's owner waits on this, and gives the job up when it is notified.
    pub cancel: Notify,
    queued: Instant,
    pictures: u64,
    state: Mutex<JobState>,
}

#[derive(Clone, Copy, Default)]
pub struct JobState {
    /// The time that the job waited, once a device has taken it.
    pub wait: Option<Duration>,
    pub gpu: Option<usize>,
    pub stage: Option<Stage>,
    /// The steps that are done, and the steps in all.
    pub steps: Option<[u64; 2]>,
    pub updated_unix_ms: u64,
    encoded_prompts: u64,
    encoded_pictures: u64,
}

impl Job {
    pub fn new(id: String, request: &ResolvedRequest, purpose: Purpose) -> Self {
        let queued_unix_ms = unix_ms();
        Self {
            id,
            model: request.parameters.model.clone(),
            seed: (!matches!(purpose, Purpose::Load(_))).then_some(request.parameters.seed),
            queued_unix_ms,
            cancel: Notify::new(),
            queued: Instant::now(),
            pictures: request.conditioning.pictures().count() as u64,
            state: Mutex::new(JobState { updated_unix_ms: queued_unix_ms, ..JobState::default() }),
        }
    }

    pub fn state(&self) -> JobState {
        *lock(&self.state)
    }

    /// Returns the time that the job waited for a device, or has waited so far.
    pub fn wait(&self) -> Duration {
        self.state().wait.unwrap_or_else(|| self.queued.elapsed())
    }

    /// Follows an event on the worker's thread, so that the figures do not depend on how fast a client reads.
    pub fn observe(&self, event: &Event, metrics: &Metrics) {
        let (mut state, is_render) = (lock(&self.state), self.seed.is_some());
        state.updated_unix_ms = unix_ms();
        match *event {
            Event::Started(start) => {
                let wait = self.queued.elapsed();
                (state.wait, state.gpu) = (Some(wait), start.gpu);
                if is_render {
                    metrics.wait_seconds.observe(wait.as_secs_f64());
                    metrics.look_up(Cache::Model, 1, (!start.holds_model).into());
                }
            }
            Event::Progress(Progress::Running { stage, done, total }) => {
                state.stage = Some(stage);
                match stage {
                    Stage::Encode => state.encoded_prompts = 1,
                    Stage::EncodePictures => state.encoded_pictures = total,
                    Stage::Denoise => state.steps = Some([done, total]),
                    _ => {}
                }
            }
            Event::Progress(Progress::Finished { stage, elapsed }) => {
                let name = stage.to_string().replace(' ', "_");
                metrics.stage_seconds.with_label_values(&[name]).observe(elapsed.as_secs_f64());
                // A render skips the stages of what is cached, and all of those come before this one.
                if stage == Stage::Prepare && is_render {
                    metrics.look_up(Cache::Prompt, 1, state.encoded_prompts);
                    metrics.look_up(Cache::Picture, self.pictures, state.encoded_pictures);
                }
            }
            Event::Image(_) => metrics.images.with_label_values(&[&self.model]).inc(),
            _ => {}
        }
    }
}

/// The jobs, in the order of their coming.
#[derive(Clone, Default)]
pub struct Jobs(Arc<Mutex<Vec<Arc<Job>>>>);

/// A job's place in the list, which it leaves when this is dropped.
pub struct Listed {
    jobs: Jobs,
    pub job: Arc<Job>,
}

impl Jobs {
    pub fn add(&self, job: Arc<Job>) -> Listed {
        lock(&self.0).push(job.clone());
        Listed { jobs: self.clone(), job }
    }

    /// Returns the jobs that run, and then those that wait.
    pub fn all(&self) -> Vec<(Arc<Job>, JobState)> {
        let mut all = Vec::from_iter(lock(&self.0).iter().map(|job| (job.clone(), job.state())));
        all.sort_by_key(|(_, state)| state.wait.is_none());
        all
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        lock(&self.jobs.0).retain(|job| !Arc::ptr_eq(job, &self.job));
    }
}
