//! The terminal: results on stdout, and on stderr log lines with a progress bar below them.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, SystemTime};

use clap::{ArgMatches, ValueEnum};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use log::{Level, LevelFilter, Log, Metadata, Record, kv};
use serde_json::{Value, json};

use super::terminal::live;
use crate::base::{RENDER_LOG, lock};
use crate::{Error, Progress, Result, Stage};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub const SIMULATED: &str = "THIS GPU IS SIMULATED: the times say nothing about a real card";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

struct Console(LogFormat);

static HIDES_EACH_RENDER: AtomicBool = AtomicBool::new(false);

/// Leaves out the lines that every render would repeat, but not their warnings.
pub fn hide_each_render() {
    HIDES_EACH_RENDER.store(true, Ordering::Relaxed);
}

/// Starts the log before anything is read, so that even the first warning has the form that was asked for.
pub fn install(matches: &ArgMatches) {
    let format = matches.subcommand_matches("serve").and_then(|serve| serve.get_one("log_format"));
    let console = if format == Some(&LogFormat::Json) { &Console(LogFormat::Json) } else { &Console(LogFormat::Text) };
    if log::set_logger(console).is_ok() {
        log::set_max_level(if matches.get_flag("quiet") { LevelFilter::Warn } else { LevelFilter::Info });
    }
}

static BACKLOG: Mutex<Option<SyncSender<String>>> = Mutex::new(None);

/// Runs `work` with a log that never waits. While nobody reads stderr, lines past the first thousands are dropped.
pub fn without_waiting<T>(work: impl FnOnce() -> T) -> T {
    let ((backlog, lines), (finished, has_finished)) = (mpsc::sync_channel::<String>(4096), mpsc::channel());
    *lock(&BACKLOG) = Some(backlog);
    std::thread::spawn(move || finished.send(lines.into_iter().map(|line| write_line(&line)).count()));
    let result = work();
    *lock(&BACKLOG) = None;
    has_finished.recv_timeout(Duration::from_secs(1)).ok();
    result
}

fn write_line(line: &str) {
    // A closed stderr is no reason to lose a render.
    without_bars(|| live::write_above(|| writeln!(io::stderr(), "{line}").ok()));
}

/// Takes the bars off the screen while `write` runs.
pub fn without_bars<T>(write: impl FnOnce() -> T) -> T {
    BARS.suspend(write)
}

/// Takes any bar off the screen for good.
pub fn clear() {
    live::close();
    BARS.clear().ok();
    BARS.set_draw_target(indicatif::ProgressDrawTarget::hidden());
}

/// Writes `text` and a newline to stdout. A reader that has seen enough, as `head` does, is no failure.
pub fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::io(format_args!("cannot write stdout: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn print_json(report: &impl serde::Serialize) -> Result<()> {
    print(&serde_json::to_string_pretty(report).expect("strings and numbers always serialise"))
}

pub fn show_expansion(caption: &str) {
    log::info!("expanded prompt: {}", caption.replace(char::is_control, " "));
}

/// Escapes control characters. Messages quote file names and headers, which must not be able to drive the terminal.
pub fn escaped(text: &str) -> String {
    let mut safe = String::new();
    for c in text.chars() {
        if c.is_control() && c != '\n' { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

impl Log for Console {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
            && !(metadata.target() == RENDER_LOG && HIDES_EACH_RENDER.load(Ordering::Relaxed))
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let line = if self.0 == LogFormat::Json { json_line(record) } else { text_line(record) };
        match &*lock(&BACKLOG) {
            Some(backlog) => drop(backlog.try_send(line)),
            None => write_line(&line),
        }
    }

    fn flush(&self) {}
}

fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

/// A record that has pairs is a request's, and starts with the time. Its sentence already says what the pairs do.
fn text_line(record: &Record) -> String {
    let label = match record.level() {
        Level::Error => "error: ".into(),
        Level::Warn => "warning: ".into(),
        _ if record.key_values().count() > 0 => now() + " ",
        _ => String::new(),
    };
    escaped(&format!("{label}{}", record.args()))
}

fn json_line(record: &Record) -> String {
    struct Object(Value);

    impl<'a> kv::VisitSource<'a> for Object {
        fn visit_pair(&mut self, key: kv::Key<'a>, value: kv::Value<'a>) -> Result<(), kv::Error> {
            let number = value.to_u64().map(Value::from).or(value.to_f64().map(Value::from));
            self.0[key.as_str()] = number.unwrap_or_else(|| escaped(&value.to_string()).into());
            Ok(())
        }
    }

    let (level, message) = (record.level().as_str().to_lowercase(), escaped(&record.args().to_string()));
    let mut object = Object(json!({"time": now(), "level": level, "message": message}));
    record.key_values().visit(&mut object).ok();
    object.0.to_string()
}

/// Shows a bar while a stage runs, and leaves its time behind.
#[derive(Default)]
pub struct StageDisplay {
    bar: Option<ProgressBar>,
    total: u64,
    /// The text that ends the denoising line.
    guidance: String,
}

impl StageDisplay {
    pub fn show(&mut self, progress: Progress) {
        match progress {
            Progress::Running { stage, done, total } if log::log_enabled!(Level::Info) => {
                self.total = total;
                let new_bar = || stage_bar(stage, total).with_prefix(self.guidance.clone());
                self.bar.get_or_insert_with(new_bar).set_position(done);
            }
            Progress::Running { .. } => {}
            Progress::Guided { branches } => self.guidance = format!(", {branches}"),
            Progress::Finished { stage, elapsed } => {
                self.bar.take().into_iter().for_each(remove_bar);
                let seconds = elapsed.as_secs_f64();
                match stage {
                    Stage::Denoise => {
                        let (step, guidance) = (seconds / self.total as f64, &self.guidance);
                        log::info!("{stage:<12} {seconds:8.3} s  ({step:.3} s a step{guidance})")
                    }
                    _ => log::info!("{stage:<12} {seconds:8.3} s"),
                }
            }
        }
    }
}

fn stage_bar(stage: Stage, total: u64) -> ProgressBar {
    let template = match stage {
        Stage::LoadEncoder | Stage::Encode | Stage::LoadModel if total > 1 => {
            "{msg:12} {bar:32} {decimal_bytes} of {decimal_total_bytes}"
        }
        Stage::Denoise => "{msg:12} {bar:32} step {pos} of {len}, {elapsed}{prefix}",
        _ => "{msg:12} {spinner} {elapsed}",
    };
    animated(new_bar(template, total, 0).with_message(stage.to_string()))
}

/// Adds a progress bar below the log. With `--quiet` it is hidden.
pub fn new_bar(template: &str, total: u64, done: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    let add = || BARS.add(ProgressBar::new(total).with_style(style).with_position(done));
    if log::log_enabled!(Level::Info) { add() } else { ProgressBar::hidden() }
}

/// Keeps a bar's spinner and clock moving between updates.
pub fn animated(bar: ProgressBar) -> ProgressBar {
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

pub fn remove_bar(bar: ProgressBar) {
    bar.finish_and_clear();
    BARS.remove(&bar);
}
