//! Runs the command in a sandbox, and judges what comes out.

pub mod client;
pub mod drawing;
mod golden;
pub mod hub;
pub mod kernels;
mod outcome;
mod picture;
mod render;
mod run;
pub mod server;

pub use golden::{Golden, PASS_MARK};
pub use outcome::Outcome;
pub use picture::Picture;
pub use render::Render;
pub use run::{Run, Running};

/// A path as the command prints it.
pub fn shown(path: &std::path::Path) -> &str {
    path.to_str().unwrap()
}
