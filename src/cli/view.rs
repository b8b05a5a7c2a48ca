//! What a `run` gives to look at besides its files: pictures in the terminal, contact sheets, and the pace of a batch.

use std::time::Instant;

use super::console;
use super::output::Output;
use super::process;
use super::terminal::{Terminal, live};
use super::view_args::ViewArgs;
use crate::batch::Pace;
use crate::batch::grid::RunSheets;
use crate::io::thumbnail::Thumbnail;
use crate::{Picture, Result};

/// Takes a `run`'s images as they come, wherever they were rendered.
pub struct View {
    pub output: Output,
    /// The terminal that draws previews, if they are wanted and there is one.
    pub terminal: Option<Terminal>,
    sheets: Option<RunSheets>,
    count: usize,
    pace: Pace,
    started: Instant,
}

impl View {
    pub fn new(args: ViewArgs, output: Output, batch: u32) -> Self {
        let terminal = args.preview.then(Terminal::of_stderr).flatten();
        if args.preview && terminal.is_none() {
            log::info!("stderr is not a terminal that draws, so --preview shows nothing");
        }
        let stem = output.batch_stem().filter(|_| args.grid);
        if args.grid && stem.is_none() {
            log::warn!("one image makes no contact sheet. Give --grid a --batch of 2 or more");
        }
        let count = batch as usize;
        let sheets = stem.map(|stem| RunSheets::new(&stem, count, output.overwrite));
        Self { output, terminal, sheets, count, pace: Pace::new(count, 1), started: Instant::now() }
    }

    /// Writes the file of the image with this index in the batch, and shows it.
    pub fn finish(&mut self, index: usize, file: &[u8], seed: u64, summary: &str) -> Result<()> {
        // The path goes to stdout, which may be the same terminal.
        console::without_bars(|| live::replace(None));
        self.output.write(index, file)?;
        log::info!("{summary}, after {:.3} s", process::age());
        if index + 1 < self.count {
            log::info!("{} of {} images ({})", index + 1, self.count, self.pace.count(self.started.elapsed()));
        }
        if self.terminal.is_none() && self.sheets.is_none() {
            return Ok(());
        }
        let image = Picture::read("the image", file)?;
        if let Some(terminal) = self.terminal {
            show(terminal, &Thumbnail::of(&image, Terminal::MAX_SIDE)?);
            live::keep();
        }
        if let Some(path) = self.sheets.as_mut().map_or(Ok(None), |sheets| sheets.add(&image, seed))? {
            log::info!("the contact sheet is {}", path.display());
        }
        Ok(())
    }
}

/// Draws a picture in the place of the last preview. One that cannot be drawn is no reason to lose a render.
pub fn show(terminal: Terminal, picture: &Thumbnail) {
    let drawing = terminal.drawing(picture).ok();
    console::without_bars(|| live::replace(drawing));
}
