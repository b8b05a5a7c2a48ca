//! Contact sheets: the images of a batch in a grid, each above its label.

mod file;
mod of_folder;
mod of_run;
mod sheet;

pub use self::of_folder::write_for_folder;
pub use self::of_run::RunSheets;
