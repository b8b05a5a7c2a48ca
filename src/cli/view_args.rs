//! The flags for what a `run` gives to look at.

use clap::Args;

#[derive(Args)]
pub struct ViewArgs {
    /// Draw each step, and then the image, in the terminal
    #[arg(long, help_heading = "Output")]
    pub preview: bool,

    /// Also write a contact sheet of the --batch, as NAME-grid.jpg
    #[arg(long, help_heading = "Output")]
    pub grid: bool,
}
