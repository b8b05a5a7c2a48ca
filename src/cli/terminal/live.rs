//! The picture that stays below the log and above the progress bar. The bar must be off the screen during each call.

use std::io::{self, Write};
use std::sync::Mutex;

use super::drawing::Drawing;
use crate::base::lock;

const CLEAR_BELOW: &str = "\x1b[J";

struct Live {
    shown: Option<Drawing>,
    is_closed: bool,
}

static LIVE: Mutex<Live> = Mutex::new(Live { shown: None, is_closed: false });

fn send(parts: &[&str]) {
    // A closed stderr is no reason to lose a render.
    io::stderr().write_all(parts.concat().as_bytes()).ok();
}

/// Replaces the picture, or with `None` takes it away.
pub fn replace(next: Option<Drawing>) {
    let mut live = lock(&LIVE);
    if live.is_closed {
        return;
    }
    // One of the same size is drawn over the last, which does not flicker.
    let is_covered = |shown: &Drawing| next.as_ref().is_some_and(|next| next.cells == shown.cells);
    let [rewind, clear] = match &live.shown {
        Some(shown) => [&*shown.rewind, if is_covered(shown) { "" } else { CLEAR_BELOW }],
        None => [""; 2],
    };
    send(&[rewind, clear, next.as_ref().map_or("", |next| &next.draw)]);
    live.shown = next;
}

/// Leaves the picture where it is, so that what follows goes below it.
pub fn keep() {
    lock(&LIVE).shown = None;
}

/// Moves any picture down, to below the lines that `write` writes.
pub fn write_above<T>(write: impl FnOnce() -> T) -> T {
    let live = lock(&LIVE);
    live.shown.iter().for_each(|shown| send(&[&shown.rewind, CLEAR_BELOW]));
    let result = write();
    live.shown.iter().for_each(|shown| send(&[&shown.draw]));
    result
}

/// Keeps the picture, and draws no more. Ctrl-C discards what the terminal has not read, perhaps in the midst of one.
pub fn close() {
    let mut live = lock(&LIVE);
    live.is_closed = true;
    live.shown.take().iter().for_each(|shown| send(&[shown.abort]));
}
