//! The escape sequences that draw a picture: kitty's graphics protocol, iTerm2's inline images, or coloured half blocks.

use std::io::{self, IsTerminal};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::termios::{Winsize, tcgetwinsize};

use crate::Result;
use crate::cli::variables;
use crate::io::image::png;
use crate::io::thumbnail::Thumbnail;

const MAX_ROWS: u16 = 24;
/// The rows that are left for the bar, the last log lines and the shell's prompt.
const SPARE_ROWS: u16 = 4;
const KITTY_CHUNK: usize = 4096;

#[derive(Clone, Copy)]
pub enum Terminal {
    Kitty,
    Iterm,
    Blocks { has_true_colour: bool },
}

/// A picture as text for a terminal. Each part starts and ends with the cursor at the start of a line.
pub struct Drawing {
    /// The text that draws it, and leaves the cursor below it.
    pub draw: String,
    /// The text that takes the cursor from there back to its top, so that another can be drawn over it.
    pub rewind: String,
    /// The text that ends a drawing that was cut short.
    pub abort: &'static str,
    /// Its columns and rows.
    pub cells: [u32; 2],
}

impl Terminal {
    /// The most pixels on a side that are worth sending. Even noise of this size is under iTerm2's limit of 1 MiB.
    pub const MAX_SIDE: u32 = 480;

    /// Says how stderr draws pictures, if it can. It goes by variables, since a query's answer would come on stdin.
    pub fn of_stderr() -> Option<Self> {
        let [term, program, forwarded, colours, tmux] = ["TERM", "TERM_PROGRAM", "LC_TERMINAL", "COLORTERM", "TMUX"]
            .map(|name| variables::text(name).unwrap_or_default().to_lowercase());
        let blocks = Self::Blocks { has_true_colour: ["truecolor", "24bit"].contains(&&*colours) };
        if !io::stderr().is_terminal() || ["", "dumb"].contains(&&*term) {
            None
        } else if !tmux.is_empty() || term.starts_with("screen") || term.starts_with("tmux") {
            // A multiplexer inherits the outer terminal's variables, but does not pass its images on.
            Some(blocks)
        } else if term.contains("kitty") || term.contains("ghostty") || program == "ghostty" {
            Some(Self::Kitty)
        } else if ["iterm.app", "wezterm", "mintty"].contains(&&*program) || program.is_empty() && forwarded == "iterm2"
        {
            Some(Self::Iterm)
        } else {
            Some(blocks)
        }
    }

    /// Draws a picture as large as the window allows, whatever its pixels.
    pub fn drawing(self, picture: &Thumbnail) -> Result<Drawing> {
        let cells @ [columns, rows] = cells_for(picture.size);
        let file = || png(picture.size[0], picture.size[1], &picture.rgb, &[]);
        // The rows are made first, so that the screen does not scroll while the cursor is saved.
        let placed = |image: String| format!("{}\x1b[{rows}A\x1b7{image}\x1b8\x1b[{rows}B", "\n".repeat(rows as usize));
        let rewind = format!("\r\x1b[{rows}A");
        Ok(match self {
            Self::Kitty => {
                // An id of its own leaves alone the pictures that are further up.
                let id = fastrand::u32(1..);
                let draw = placed(kitty(&file()?, format!("a=T,f=100,i={id},c={columns},r={rows},C=1,")));
                let rewind = format!("\x1b_Ga=d,d=I,i={id},q=2\x1b\\{rewind}");
                Drawing { draw, rewind, abort: "\x1b\\\x1b_Gq=2,m=0;\x1b\\", cells }
            }
            Self::Iterm => {
                let file = file()?;
                let keys = format!("inline=1;size={};width={columns};height={rows};preserveAspectRatio=0", file.len());
                let draw = placed(format!("\x1b]1337;File={keys}:{}\x07", BASE64_STANDARD.encode(file)));
                Drawing { draw, rewind, abort: "\x1b\\", cells }
            }
            Self::Blocks { has_true_colour } => {
                let draw = half_blocks(&picture.stretched([columns, 2 * rows]), has_true_colour);
                Drawing { draw, rewind, abort: "\x1b[0m", cells }
            }
        })
    }
}

/// Returns the columns and the rows that show a picture in its own shape.
fn cells_for([width, height]: [u32; 2]) -> [u32; 2] {
    let window = tcgetwinsize(io::stderr()).ok().filter(|window| window.ws_col > 0 && window.ws_row > 0);
    let Winsize { ws_row, ws_col, ws_xpixel, ws_ypixel } =
        window.unwrap_or(Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 });
    let tallness = match [ws_ypixel / ws_row, ws_xpixel / ws_col] {
        [0, _] | [_, 0] => 2.0,
        [height, width] => f64::from(height) / f64::from(width),
    };
    let columns_per_row = tallness * f64::from(width) / f64::from(height);
    let [most_columns, most_rows] = [ws_col - 1, ws_row.saturating_sub(SPARE_ROWS).min(MAX_ROWS)].map(f64::from);
    let rows = most_rows.min(most_columns / columns_per_row).floor().max(1.0);
    [(rows * columns_per_row).round().min(most_columns).max(1.0) as u32, rows as u32]
}

/// Sends a PNG in chunks, of which the first has the `keys`. With `q=2` the terminal gives no answer.
fn kitty(file: &[u8], mut keys: String) -> String {
    let chunks = file.chunks(KITTY_CHUNK / 4 * 3);
    let last = chunks.len() - 1;
    let packet = |(index, chunk)| {
        let (keys, has_more) = (std::mem::take(&mut keys), u8::from(index < last));
        format!("\x1b_G{keys}q=2,m={has_more};{}\x1b\\", BASE64_STANDARD.encode(chunk))
    };
    chunks.enumerate().map(packet).collect()
}

/// Draws two pixels in each cell: the upper as its background, and the lower as a half block.
fn half_blocks(picture: &Thumbnail, has_true_colour: bool) -> String {
    let colour = |&[r, g, b]: &[u8; 3]| match has_true_colour {
        true => format!("2;{r};{g};{b}"),
        false => format!("5;{}", ansi_256([r, g, b])),
    };
    let width = picture.size[0] as usize;
    let line = |rows: &[[u8; 3]]| {
        let cell = |(upper, lower)| format!("\x1b[48;{};38;{}m▄", colour(upper), colour(lower));
        String::from_iter(rows.iter().zip(&rows[width..]).map(cell)) + "\x1b[0m\n"
    };
    picture.rgb.as_chunks().0.chunks(2 * width).map(line).collect()
}

/// Returns the nearest of xterm's 6x6x6 colours and 24 greys.
fn ansi_256(rgb: [u8; 3]) -> u8 {
    const LEVELS: [u8; 6] = [0, 95, 135, 175, 215, 255];
    let [r, g, b] = rgb.map(|own| (0..6).min_by_key(|&index| LEVELS[index].abs_diff(own)).unwrap_or(0));
    let grey = (rgb.map(usize::from).iter().sum::<usize>() / 3).saturating_sub(3).min(239) as u8 / 10;
    let distance = |to: [u8; 3]| to.iter().zip(rgb).map(|(to, own)| u32::from(to.abs_diff(own)).pow(2)).sum::<u32>();
    let is_grey = distance([8 + 10 * grey; 3]) < distance([r, g, b].map(|index| LEVELS[index]));
    if is_grey { 232 + grey } else { (16 + 36 * r + 6 * g + b) as u8 }
}
