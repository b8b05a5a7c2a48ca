//! `fluxcore batch`.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Instant;

use indicatif::ProgressBar;

use super::host_args::BatchArgs;
use super::{console, process, pull, variables};
use crate::base::lock;
use crate::batch::{self, Folder, Jobs, Pace, Shard, Unit, WorkList, grid, manifest};
use crate::pool::Pool;
use crate::{Error, ErrorKind, Result};

pub fn batch(args: BatchArgs) -> Result<()> {
    let shard = args.shard.map_or_else(|| Shard::scheduled(&variables::text, args.shard_count), Ok)?;
    let mut host = args.host.resolve()?;
    host.defaults.request.batch = args.batch;
    let (engine, folder) = (&host.engine, Folder::new(&args.out_dir, args.overwrite));

    let jobs = Jobs::read(&args.jobs, host.defaults.clone())?.with_folders(engine.options())?;
    folder.check(&args.jobs)?;
    let WorkList { mut units, inputs, .. } = jobs.work_list(engine, |missing| {
        if args.check {
            let cause = format!("{} is not downloaded, so its jobs cannot be checked", missing[0].path.display());
            return Err(Error::request(cause).and("Run `fluxcore pull` for each model, or leave out --check"));
        }
        // A device that cannot be used is not worth a download.
        Pool::open(engine, &host.devices()?, 0).map(drop).and_then(|()| pull::download(engine.options(), missing))
    })?;
    units.iter_mut().for_each(|unit| folder.rename_if_stale(unit));
    let own = shard.own(&units, Unit::shares_weights);
    let left = Vec::from_iter(own.iter().copied().filter(|unit| !folder.has(unit)));
    let clash = |unit: &Unit| Some((unit.line, folder.check_name(unit, &inputs).err()?));
    jobs.refuse(own.iter().copied().filter_map(clash).collect())?;
    let share = if shard == Shard::WHOLE { String::new() } else { format!("shard {shard} has {} of ", own.len()) };
    log::info!("{share}{} images: {} done, and {} to render", units.len(), own.len() - left.len(), left.len());
    if args.check {
        return Ok(());
    }

    let open = || {
        let devices = host.devices()?;
        let pool = Pool::open(engine, &devices, batch::threads_per_device(&left) * devices.len())?;
        batch::check_fit(&jobs, &left, engine, &pool).map(|()| pool)
    };
    let pool = (!left.is_empty()).then(open).transpose()?;
    folder.create()?;
    own.iter().try_for_each(|unit| folder.complete_receipt(unit))?;
    let tracker = Tracker::new(left.len(), pool.as_ref().map_or(0, |pool| pool.statuses().len()));
    let ended = |unit: &Unit, outcome| tracker.count(&jobs, unit, outcome);
    let is_terminated = process::defer_termination();
    let rendered =
        pool.map_or(Ok(()), |pool| batch::render(&jobs, &left, &is_terminated, (engine, &pool), &folder, ended));
    tracker.bar.finish_and_clear();
    let failures = lock(&tracker.failures);
    let done = manifest::write(&folder, &args.jobs, &units, &failures);
    let done = rendered.and(done)?;

    log::info!("{done} of {} images are in {}, after {:.1} s", units.len(), args.out_dir.display(), process::age());
    console::print(&folder.manifest().display().to_string())?;
    if args.grid && !is_terminated() {
        grid::write_for_folder(&folder, &args.jobs, &units, &failures, &is_terminated)?;
    }
    match failures.len() {
        0 if lock(&tracker.pace).ended() < left.len() || args.grid && is_terminated() => {
            Err(Error::new(ErrorKind::Cancelled, "a signal stopped the batch. Run it again to render the rest"))
        }
        0 => Ok(()),
        failed => Err(Error::io(format_args!("{failed} of {} renders failed", left.len()))
            .and("The manifest says why. Run the batch again to try only those")),
    }
}

struct Tracker {
    bar: ProgressBar,
    total: usize,
    started: Instant,
    pace: Mutex<Pace>,
    /// The error of each render that failed, by its file name.
    failures: Mutex<HashMap<String, String>>,
}

impl Tracker {
    fn new(total: usize, devices: usize) -> Self {
        let bar = console::new_bar("{bar:20} {pos} of {len}, {elapsed}{msg}", total as u64, 0);
        let pace = Mutex::new(Pace::new(total, devices));
        Self { bar, total, started: Instant::now(), pace, failures: Mutex::default() }
    }

    fn count(&self, jobs: &Jobs, unit: &Unit, outcome: Result<(), String>) {
        // The lock also keeps the lines in order.
        let mut pace = lock(&self.pace);
        let (outlook, ended) = (pace.count(self.started.elapsed()), pace.ended());
        self.bar.set_message(format!(", {outlook}"));
        self.bar.inc(1);
        match outcome {
            // A scheduler's log has no bar.
            Ok(()) if self.bar.is_hidden() => log::info!("{ended} of {}: {} ({outlook})", self.total, unit.file),
            Ok(()) => {}
            Err(error) => {
                log::warn!("{}: {error}", jobs.place(unit.line));
                lock(&self.failures).insert(unit.file.clone(), error);
            }
        }
    }
}
