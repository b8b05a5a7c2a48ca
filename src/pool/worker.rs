//! One device's thread: it takes tasks, runs them, and notices when its GPU is lost.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use sha2::{Digest, Sha256};

use super::previews::Backlog;
use super::queue::{Queue, WorkerView};
use super::task::{Start, Task};
use super::{Event, Purpose};
use crate::base::lock;
use crate::engine::execute::Executor;
use crate::engine::plan::{MemoryBudget, RenderPlan};
use crate::engine::resolve::ResolvedRequest;
use crate::io::Ram;
use crate::tensor::Device;
use crate::{DeviceChoice, Error, ErrorKind, Job, Result};

/// How often an idle worker checks whether its GPU is still there.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_FOOTPRINTS: usize = 1024;

#[derive(Clone, Default)]
pub struct Status {
    pub name: String,
    /// The GPU's ordinal, or `None` for the CPU.
    pub gpu: Option<usize>,
    /// The GPU's memory, as it was measured between tasks.
    pub vram: Option<Vram>,
    pub model: Option<String>,
    pub last_used_unix_ms: Option<u64>,
    pub activity: Option<Activity>,
    /// Why the worker takes no more tasks.
    pub lost: Option<Error>,
    pub(super) weights: Option<String>,
    pub(super) must_unload: bool,
}

#[derive(Clone, Copy)]
pub struct Vram {
    pub used: u64,
    pub total: u64,
}

fn vram(device: &dyn Device) -> Result<Option<Vram>> {
    let memory = device.as_gpu().map(|gpu| gpu.memory()).transpose()?;
    Ok(memory.map(|[free, total]| Vram { used: total.0 - free.0, total: total.0 }))
}

#[derive(Clone)]
pub struct Activity {
    pub model: String,
    pub prompt_sha256: String,
    pub started: Instant,
    pub started_unix_ms: u64,
}

pub struct Worker {
    executor: Executor,
    gpu: Option<usize>,
    /// The memory that the device had when it was opened, with nothing loaded.
    budget: MemoryBudget,
    /// The footprints of the requests that are known to fit. They are cached, since a plan takes a while.
    footprints: Mutex<HashSet<String>>,
}

impl Worker {
    pub fn open(executor: Executor) -> Result<(Self, Status)> {
        let device = executor.device()?;
        let gpu = if let DeviceChoice::Cuda(ordinal) = executor.options.device { Some(ordinal) } else { None };
        let (name, vram) = (device.name().to_owned(), vram(device)?);
        let budget = MemoryBudget::on(device, Ram::now(), &executor.options.memory)?;
        let status = Status { name, gpu, vram, ..Status::default() };
        Ok((Self { executor, gpu, budget, footprints: Mutex::default() }, status))
    }

    pub fn check_fit(&self, job: &ResolvedRequest) -> Result<()> {
        let (device, footprint) = (self.executor.device()?, job.footprint());
        device.check_precision(job.sampling.precision)?;
        if self.budget.vram.is_none() || lock(&self.footprints).contains(&footprint) {
            return Ok(());
        }
        RenderPlan::new(job, &self.executor.options, &self.budget, device.backend()).refusal.map_or(Ok(()), Err)?;
        let mut known = lock(&self.footprints);
        if known.len() >= MAX_FOOTPRINTS {
            known.clear();
        }
        known.insert(footprint);
        Ok(())
    }

    /// Runs a task. Returns its outcome, and the callback that is to receive it.
    fn run(
        &self,
        Task { job, purpose, is_cancelled, notify }: Task,
        start: Start,
    ) -> (Result<()>, Box<dyn FnMut(Event) + Send>) {
        let notify = std::cell::RefCell::new(notify);
        let render = || {
            notify.borrow_mut()(Event::Started(start));
            let mut images = Job::new(&self.executor, job).start(|progress| {
                notify.borrow_mut()(Event::Progress(progress));
                if is_cancelled.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
            if purpose == Purpose::RenderWithPreviews {
                let (notify, mut backlog) = (&notify, Backlog::default());
                images = images.with_previews(move |it| notify.borrow_mut()(Event::Preview(backlog.push(it))));
            }
            let mut wanted = images.take(if matches!(purpose, Purpose::Load(_)) { 0 } else { usize::MAX });
            wanted.try_for_each(|image| image.map(|image| notify.borrow_mut()(Event::Image(Box::new(image)))))
        };
        // An engine is consistent at every point where it could panic.
        let panicked = |_| Err(Error::device("the render met a fault in fluxcore itself. Please report the log"));
        (catch_unwind(AssertUnwindSafe(render)).unwrap_or_else(panicked), notify.into_inner())
    }

    /// Checks that the device works. A fault on a GPU fails every later call on its context, until the process ends.
    fn probe(&self) -> Result<Option<Vram>> {
        let device = self.executor.device()?;
        device.synchronize().and_then(|()| vram(device))
    }
}

enum Action {
    Run(Box<Task>, Start),
    Unload,
    Probe,
}

/// Runs until the pool closes or the GPU is lost.
pub fn serve(shared: &Shared, index: usize) {
    let worker = &shared.workers[index];
    while let Some(action) = next_action(shared, index) {
        let unloads = matches!(action, Action::Unload);
        if unloads {
            worker.executor.unload();
        }
        let ended = if let Action::Run(task, start) = action { Some(worker.run(*task, start)) } else { None };
        let probed = worker.probe();

        let mut state = lock(&shared.state);
        let status = &mut state.statuses[index];
        status.activity = None;
        status.must_unload &= !unloads;
        let is_refused = matches!(&ended, Some((Err(error), _)) if error.kind() == ErrorKind::OutOfMemory);
        if unloads || is_refused || probed.is_err() {
            (status.model, status.weights) = (None, None);
        }
        match &probed {
            Ok(vram) => status.vram = *vram,
            Err(cause) => {
                let lost = format!("GPU {} ({}) is lost: {cause}", worker.gpu.unwrap_or(0), status.name);
                status.lost = Some(Error::device(lost).and("Check `nvidia-smi`, and start fluxcore again"));
                status.lost.iter().for_each(|lost| log::error!("{lost}"));
            }
        }
        // The task's owner is notified last, so that the status is up to date if it then asks.
        let (mut orphaned, lost) = (Vec::new(), status.lost.clone());
        if lost.is_some() {
            let alive = Vec::from_iter(state.statuses.iter().map(|status| status.lost.is_none()));
            orphaned =
                state.queue.remove(|entry| !entry.eligible.iter().zip(&alive).any(|(takes, lives)| takes & lives));
        }
        drop(state);
        shared.changed.notify_all();
        if let Some((outcome, mut notify)) = ended {
            notify(Event::Finished(outcome));
        }
        if let Some(lost) = lost {
            return orphaned.into_iter().for_each(|mut entry| (entry.task.notify)(Event::Finished(Err(lost.clone()))));
        }
    }
}

fn next_action(shared: &Shared, index: usize) -> Option<Action> {
    let (mut guard, since) = (lock(&shared.state), Instant::now());
    loop {
        let state = &mut *guard;
        if state.statuses[index].must_unload {
            return Some(Action::Unload);
        }
        let views = Vec::from_iter(state.statuses.iter().map(|status| WorkerView {
            weights: status.weights.as_deref(),
            is_idle: status.activity.is_none() && status.lost.is_none(),
        }));
        if let Some(entry) = state.queue.take(index, &views) {
            let (status, parameters) = (&mut state.statuses[index], &entry.task.job.parameters);
            let start = Start { gpu: status.gpu, holds_model: status.weights.as_ref() == Some(&entry.weights) };
            if !start.holds_model {
                let place = status.gpu.map_or("the CPU".into(), |ordinal| format!("GPU {ordinal}"));
                let parts = parameters.replaced.iter().map(|(part, name)| format!(", {part} {name}"));
                log::info!("loading {} on {place}{}", parameters.model, String::from_iter(parts));
            }
            let model = parameters.model.clone();
            let started_unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
            (status.model, status.weights) = (Some(model.clone()), Some(entry.weights));
            status.last_used_unix_ms = Some(started_unix_ms);
            let prompt_sha256 = format!("{:x}", Sha256::digest(&parameters.prompt));
            status.activity = Some(Activity { model, prompt_sha256, started: Instant::now(), started_unix_ms });
            // What was left to this worker is now open to the others.
            shared.changed.notify_all();
            return Some(Action::Run(Box::new(entry.task), start));
        }
        if state.is_closing && state.queue.len() == 0 {
            return None;
        }
        let Some(left) = PROBE_INTERVAL.checked_sub(since.elapsed()) else { return Some(Action::Probe) };
        guard = shared.changed.wait_timeout(guard, left).unwrap_or_else(PoisonError::into_inner).0;
    }
}

pub struct State {
    pub queue: Queue<Task>,
    pub statuses: Vec<Status>,
    pub is_closing: bool,
}

pub struct Shared {
    pub workers: Vec<Worker>,
    pub state: Mutex<State>,
    pub changed: Condvar,
}
