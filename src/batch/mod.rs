//! Renders a file of jobs into a folder, on every device, and resumes where an earlier run stopped.

mod captions;
mod folder;
pub(crate) mod grid;
mod jobs;
pub mod manifest;
mod naming;
mod pace;
mod shard;
mod table;
mod units;

use std::collections::BTreeMap;
use std::sync::{Mutex, mpsc};
use std::thread;

use self::captions::{Caption, Captions};
pub use self::folder::Folder;
pub use self::jobs::Jobs;
pub use self::pace::Pace;
pub use self::shard::Shard;
pub use self::units::{Unit, WorkList};
use crate::base::lock;
use crate::base::message::{Audience, Spell};
use crate::engine::resolve::ResolvedRequest;
pub use crate::json::Defaults;
use crate::json::ImageSpec;
use crate::pool::{Event, Pool, Purpose, SubmitError};
use crate::{Engine, Error, Image, Result};

type Prepared = (ImageSpec, ResolvedRequest);

/// Returns the threads that drive each device: for one image being rendered, one waiting, and one being written. Where
/// prompts are expanded, as many again wait for the endpoint, so that the device does not.
pub fn threads_per_device(units: &[&Unit]) -> usize {
    if units.iter().any(|unit| unit.is_expanded) { 6 } else { 3 }
}

/// Refuses, by their lines, the units that no device has the memory for, or whose system prompts cannot be had.
pub fn check_fit(jobs: &Jobs, units: &[&Unit], engine: &Engine, pool: &Pool) -> Result<()> {
    let mut checks = BTreeMap::new();
    let problems = units.iter().filter_map(|unit| {
        let check = || {
            let job = jobs.prepare(unit, engine)?.1;
            pool.eligible(&job)?;
            job.question
                .iter()
                .try_for_each(|question| engine.expander.system_prompt(engine.options(), question).map(drop))
        };
        Some((unit.line, checks.entry((&unit.footprint, unit.is_expanded)).or_insert_with(check).clone().err()?))
    });
    jobs.refuse(problems.collect())
}

/// Renders `units` in order until `is_stopped`, and calls `ended` for each. One that fails does not stop the rest, unless
/// every device is lost or the folder cannot be written.
pub fn render(
    jobs: &Jobs,
    units: &[&Unit],
    is_stopped: impl Fn() -> bool + Sync,
    (engine, pool): (&Engine, &Pool),
    folder: &Folder,
    ended: impl Fn(&Unit, Result<(), String>) + Sync,
) -> Result<()> {
    let (remaining, captions) = (Mutex::new(units.iter().take_while(|_| !is_stopped())), Captions::new(units));
    let stop = |error| {
        lock(&remaining).by_ref().for_each(drop);
        Err(error)
    };
    let run_units = || loop {
        // The lock is held until the task is queued, so that the order holds, but not while an endpoint answers.
        let mut queue = lock(&remaining);
        let Some(unit) = queue.next() else { return Ok(()) };
        let queue = (!unit.is_expanded).then_some(queue);
        let prepared = jobs
            .prepare(unit, engine)
            .and_then(|it| expanded(it, captions.take(unit), engine, || jobs.place(unit.line)));
        let started = prepared.and_then(|prepared| start(prepared, pool));
        drop(queue);

        let outcome = match started.and_then(|finish| finish()) {
            Ok((image, bytes)) => folder.store(unit, &image, &bytes).or_else(|error| stop(error).map(Ok))?,
            Err(error) => Err(error),
        };
        let outcome = outcome.map_err(|error| error.spell(Audience::JobFile));
        if let Err(error) = &outcome {
            folder.note_failure(unit, error.clone()).or_else(stop)?;
        }
        let lost: Option<Vec<_>> = pool.statuses().into_iter().map(|status| status.lost).collect();
        let lost = lost.filter(|_| outcome.is_err());
        ended(unit, outcome);
        if let Some(lost) = lost {
            return stop(lost[0].clone());
        }
    };
    thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..threads_per_device(units) * pool.statuses().len()).map(|_| scope.spawn(run_units)));
        threads.into_iter().try_for_each(|own| own.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// Prepares a unit again with its job's caption, if it is to have one. `place` names the job in a warning.
fn expanded(
    (mut spec, mut job): Prepared,
    caption: Caption,
    engine: &Engine,
    place: impl Fn() -> String,
) -> Result<Prepared> {
    let Some(question) = job.question.take() else { return Ok((spec, job)) };
    let mut has_asked = false;
    let caption = caption.get_or_init(|| {
        has_asked = true;
        engine.ask(&question.draft()?)
    });
    spec.request = spec.request.with_caption(caption.clone()?);
    let expanded = engine.prepare(&spec.request)?.resolved;
    if expanded.files_digest() != job.files_digest() {
        return Err(units::changed());
    }
    // The check of the file has given the warnings that are not about the caption.
    let [known, all] =
        [&job, &expanded].map(|job| Vec::from_iter(job.warnings.iter().map(|it| it.spell(Audience::JobFile))));
    all.iter()
        .filter(|warning| has_asked && !known.contains(warning))
        .for_each(|warning| log::warn!("{}: {warning}", place()));
    Ok((spec, expanded))
}

/// Queues a unit, and returns a function that waits for its image and encodes it.
fn start((spec, job): Prepared, pool: &Pool) -> Result<impl FnOnce() -> Result<(Image, Vec<u8>)>> {
    let (sender, events) = mpsc::channel();
    let handle =
        pool.submit(job, Purpose::Render, move |event| drop(sender.send(event))).map_err(|refusal| match refusal {
            SubmitError::Unfit(error) => error,
            SubmitError::Full(_) => unreachable!("the queue has a place for each thread"),
        })?;
    Ok(move || {
        let (_handle, mut image) = (handle, None);
        for event in events {
            match event {
                Event::Image(made) => image = Some(*made),
                Event::Finished(outcome) => outcome?,
                _ => {}
            }
        }
        let image = image.ok_or_else(|| Error::device("the render ended without an image"))?;
        image.encode_with(spec.encoding).map(|bytes| (image, bytes))
    })
}
