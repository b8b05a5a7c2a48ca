//! Turns prompts into images with FLUX.1 and FLUX.2, on hand-written CUDA kernels or on the CPU.
//!
//! ```no_run
//! use fluxcore::{Engine, ImageFormat, Options, Request};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let engine = Engine::new(Options::default());
//! let mut request = Request::new("flux2-klein:q8", "a lighthouse in fog");
//! request.seed = Some(7);
//! for image in engine.render(&request)? {
//!     std::fs::write("lighthouse.png", image.encode(ImageFormat::Png)?)?;
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Notices that belong to no request, such as a fall back to the CPU, and each decision about memory go to the [`log`] crate.
//!
//! The items on this page are the supported API. The hidden modules are public for tests and benchmarks only.

#![warn(missing_docs)]

mod engine;
mod error;
mod switch;

#[doc(hidden)]
pub mod batch;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod files;
#[doc(hidden)]
pub mod flux;
#[doc(hidden)]
pub mod graph;
#[doc(hidden)]
pub mod io;
#[doc(hidden)]
pub mod serve;
#[doc(hidden)]
pub mod tensor;
#[doc(hidden)]
pub mod verify;

pub use engine::{
    AppliedLora, Branches, DeviceChoice, Engine, Image, ImageFormat, Images, Job, KernelOptions, Lora, MemoryOptions,
    Options, Padding, Parameters, Progress, Request, Stage,
};
pub use error::{Error, ErrorKind, Result};
pub use io::Picture;
pub use io::hub::{Download, HubOptions};
pub use switch::Switch;
pub use tensor::ByteSize;
pub use tensor::cuda::{AttentionPath, ConvPath};
pub use tensor::op::Precision;
