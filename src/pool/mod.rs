//! A worker for each device, behind one bounded queue. The server and batches both run on it.

mod previews;
mod queue;
mod task;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use self::queue::{Entry, Queue};
use self::task::Task;
pub use self::task::{Event, Purpose};
use self::worker::{Shared, State, Worker};
pub use self::worker::{Status, Vram};
use crate::base::lock;
use crate::engine::execute::Executor;
use crate::engine::resolve::ResolvedRequest;
use crate::io::Ram;
use crate::tensor::cuda::Gpu;
use crate::{ByteSize, DeviceChoice, Engine, Error, Options, Result};

/// Why a task was not queued.
pub enum SubmitError {
    /// The queue already holds this many tasks, which is its capacity.
    Full(usize),
    /// No device that is left can run it.
    Unfit(Error),
}

/// The workers and their queue. Dropping the pool waits for the tasks that are queued.
pub struct Pool {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    pub(crate) capacity: usize,
}

/// A submitted task. Dropping the handle cancels it: in the queue at once, and on a device at the next step.
pub struct TaskHandle {
    shared: Arc<Shared>,
    is_cancelled: Arc<AtomicBool>,
}

/// Returns the devices that `choice` stands for, where several may be used. `Auto` is every GPU, or else the CPU.
pub fn devices(choice: DeviceChoice) -> Vec<DeviceChoice> {
    match choice {
        DeviceChoice::Auto => Gpu::all().map_or(vec![choice], |all| all.into_iter().map(DeviceChoice::Cuda).collect()),
        one => vec![one],
    }
}

impl Pool {
    /// Opens the devices, with the options of `checker`. Tasks must come from that engine.
    pub fn open(checker: &Engine, devices: &[DeviceChoice], capacity: usize) -> Result<Self> {
        let mut options = checker.options().clone();
        if devices.len() > 1 {
            // Workers plan at the same time, and would each count on all the RAM.
            let ram = Ram::now();
            let all = options.memory.max_pinned_ram.map_or(ram.available.saturating_sub(ram.floor()), |most| most.0);
            options.memory.max_pinned_ram = Some(ByteSize(all / devices.len() as u64));
        }
        // Devices open one at a time, so that identical cards share a compilation and a check of their kernels.
        let open = |&device| Worker::open(Executor::new(Options { device, ..options.clone() }));
        let (workers, statuses) = devices.iter().map(open).collect::<Result<Vec<_>>>()?.into_iter().unzip();
        let state = Mutex::new(State { queue: Queue::new(), statuses, is_closing: false });
        let shared = Arc::new(Shared { workers, state, changed: Condvar::new() });
        let start = |index| {
            let shared = shared.clone();
            thread::spawn(move || worker::serve(&shared, index))
        };
        Ok(Self { threads: (0..devices.len()).map(start).collect(), shared, capacity })
    }

    /// Returns the number of tasks that no worker has begun.
    pub(crate) fn waiting(&self) -> usize {
        lock(&self.shared.state).queue.len()
    }

    pub(crate) fn statuses(&self) -> Vec<Status> {
        lock(&self.shared.state).statuses.clone()
    }

    /// Returns which workers have the memory and the kernels for a job. It fails if none has.
    pub(crate) fn eligible(&self, job: &ResolvedRequest) -> Result<Vec<bool>> {
        let checks = Vec::from_iter(self.shared.workers.iter().map(|worker| worker.check_fit(job)));
        let eligible = Vec::from_iter(checks.iter().map(Result::is_ok));
        if eligible.contains(&true) {
            Ok(eligible)
        } else {
            checks.into_iter().collect::<Result<()>>().map(|()| eligible)
        }
    }

    pub(crate) fn submit(
        &self,
        job: ResolvedRequest,
        purpose: Purpose,
        mut notify: impl FnMut(Event) + Send + 'static,
    ) -> Result<TaskHandle, SubmitError> {
        let mut eligible = self.eligible(&job).map_err(SubmitError::Unfit)?;
        let mut state = lock(&self.shared.state);
        if let Purpose::Load(Some(gpu)) = purpose {
            eligible.iter_mut().zip(&state.statuses).for_each(|(takes, status)| *takes &= status.gpu == Some(gpu));
            if !eligible.contains(&true) {
                let cause = format!("there is no GPU {gpu} with enough memory for that model");
                return Err(SubmitError::Unfit(Error::request(cause)));
            }
        }
        let eligible_workers = state.statuses.iter().zip(&eligible).filter(|(_, takes)| **takes);
        if let Some(mut losses) = eligible_workers.map(|(status, _)| status.lost.clone()).collect::<Option<Vec<_>>>() {
            return Err(SubmitError::Unfit(losses.remove(0)));
        }
        if state.queue.len() >= self.capacity {
            return Err(SubmitError::Full(self.capacity));
        }
        notify(Event::Queued(state.queue.len()));
        let (weights, is_cancelled) = (job.weights(), Arc::<AtomicBool>::default());
        let task = Task { job, purpose, is_cancelled: is_cancelled.clone(), notify: Box::new(notify) };
        state.queue.push(Entry::new(task, weights, eligible));
        self.shared.changed.notify_all();
        Ok(TaskHandle { shared: self.shared.clone(), is_cancelled })
    }

    /// Frees the weights of the workers that `matches` picks, each after its current task. It waits for that, and
    /// returns the models that they held.
    pub(crate) fn unload(&self, matches: impl Fn(&Status) -> bool) -> Vec<String> {
        let mut state = lock(&self.shared.state);
        let chosen = state.statuses.iter_mut().filter(|status| status.lost.is_none() && matches(status));
        let models = Vec::from_iter(chosen.filter_map(|status| {
            status.must_unload = true;
            status.model.clone()
        }));
        self.shared.changed.notify_all();
        let is_pending = |state: &mut State| state.statuses.iter().any(|own| own.must_unload && own.lost.is_none());
        drop(self.shared.changed.wait_while(state, is_pending).unwrap_or_else(PoisonError::into_inner));
        models
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        lock(&self.shared.state).is_closing = true;
        self.shared.changed.notify_all();
        // A worker catches its own panics.
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
        let is_own = |entry: &Entry<Task>| Arc::ptr_eq(&entry.task.is_cancelled, &self.is_cancelled);
        let cancelled = lock(&self.shared.state).queue.remove(is_own);
        if !cancelled.is_empty() {
            self.shared.changed.notify_all();
        }
    }
}
