//! `fluxcore pull`, and how any download is shown.

use std::ops::ControlFlow;
use std::path::Path;

use indicatif::ProgressBar;

use super::console;
use super::models_args::{self, PullArgs};
use crate::flux::models::catalogue::{File, Tag};
use crate::store::{EMBEDDER_SOURCES, Store, Variants};
use crate::{ByteSize, Download, Engine, ErrorKind, Options, Request, Result};

pub fn pull(args: PullArgs) -> Result<()> {
    let tags = models_args::tags(&args.models, "pull")?;
    let variants = Variants { t5: args.variants.t5_variant, qwen3: args.variants.qwen3_variant };
    let mut options = args.store.options();
    options.hub.offline |= args.offline;
    let store = Store::new(&options);

    let mut files = Vec::new();
    for &tag in &tags {
        files.extend(store.files_to_pull(tag, &variants)?);
    }
    download(&options, &files)?;
    for tag in tags {
        log::info!("{tag} is installed (licence: {})", tag.model.licence);
        if tag.model.lacks_embedders && store.embedder_source().is_none() {
            warn_of_no_embedders(tag);
        }
    }
    Ok(())
}

pub fn warn_of_no_embedders(tag: Tag) {
    let sources = EMBEDDER_SOURCES.join(" or ");
    log::warn!("{tag} borrows its embedders from {sources}, and neither is installed. Pull one, or pass --embedders");
}

/// Downloads a request's missing files, after checking that the device can run the request.
pub fn download_for(engine: &Engine, request: &Request, missing: &[&File]) -> Result<()> {
    if !missing.is_empty() && !engine.options().hub.offline {
        engine.executor.device()?.check_precision(request.precision)?;
    }
    download(engine.options(), missing)
}

/// Downloads those of `files` that are missing, with a bar on a terminal and a line for each file.
pub fn download(options: &Options, files: &[&File]) -> Result<()> {
    let (store, mut display) = (Store::new(options), DownloadDisplay { models_dir: &options.models_dir, phase: None });
    let outcome = store.pull(files, |event| {
        display.show(event);
        ControlFlow::Continue(())
    });
    outcome.map_err(|error| match error.kind() {
        ErrorKind::Download if super::variables::withholds_token() => {
            error.and("No token is sent while HF_HUB_DISABLE_IMPLICIT_TOKEN is set")
        }
        _ => error,
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Waiting,
    Checking,
    Running,
    /// A file of unknown size is arriving.
    Unsized,
}

struct DownloadDisplay<'a> {
    models_dir: &'a Path,
    /// The current file's name, what is being done for it, and its bar.
    phase: Option<(String, Phase, ProgressBar)>,
}

impl DownloadDisplay<'_> {
    fn show(&mut self, event: Download) {
        match event {
            Download::Planned { files, bytes, has_all_sizes } => {
                let files = if files == 1 { "1 file".into() } else { format!("{files} files") };
                let size = if has_all_sizes { ByteSize(bytes).to_string() } else { "of unknown size".into() };
                log::info!("downloading {files}, {size}, into {}", self.models_dir.display());
            }
            Download::Waiting { path } => self.advance(path, Phase::Waiting, 0, 0),
            Download::Checking { path, done, total } => self.advance(path, Phase::Checking, done, total),
            Download::Running { path, done, total, has_size } => {
                self.advance(path, if has_size { Phase::Running } else { Phase::Unsized }, done, total);
            }
            Download::Finished { path, bytes, elapsed } => {
                self.clear();
                let name = path.strip_prefix(self.models_dir).unwrap_or(path).display();
                log::info!("downloaded {name}, {}, in {:.1} s", ByteSize(bytes), elapsed.as_secs_f64());
            }
            Download::Paused => {}
        }
    }

    fn advance(&mut self, path: &Path, phase: Phase, done: u64, total: u64) {
        let name = path.strip_prefix(self.models_dir).unwrap_or(path).to_string_lossy();
        if let Some((_, _, bar)) = self.phase.as_ref().filter(|shown| (&*shown.0, shown.1) == (&*name, phase)) {
            bar.set_length(total);
            return bar.set_position(done);
        }
        self.clear();
        match phase {
            Phase::Waiting => log::info!("waiting for another process, which is downloading {name}"),
            Phase::Running | Phase::Unsized if done > 0 => log::info!("resuming {name} after {}", ByteSize(done)),
            _ => {}
        }
        let bar = new_bar(phase, done, total);
        bar.set_message(path.file_name().unwrap_or_default().to_string_lossy().into_owned());
        self.phase = Some((name.into_owned(), phase, bar));
    }

    fn clear(&mut self) {
        self.phase.take().into_iter().for_each(|(_, _, bar)| console::remove_bar(bar));
    }
}

impl Drop for DownloadDisplay<'_> {
    fn drop(&mut self) {
        self.clear();
    }
}

fn new_bar(phase: Phase, done: u64, total: u64) -> ProgressBar {
    let template = match phase {
        Phase::Waiting => "{spinner} {elapsed} {wide_msg}",
        Phase::Checking => "{bar:16} checking {decimal_bytes} of {decimal_total_bytes}  {wide_msg}",
        Phase::Running => {
            "{bar:16} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left  {wide_msg}"
        }
        Phase::Unsized => "{spinner} {decimal_bytes}, {decimal_bytes_per_sec}  {wide_msg}",
    };
    let bar = console::new_bar(template, total, done);
    // Bytes that were here already say nothing of the rate.
    bar.reset_eta();
    console::animated(bar)
}
