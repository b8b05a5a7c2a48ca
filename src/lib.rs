//! Turns prompts into images with FLUX.1, FLUX.2 and FLUX 3, on hand-written CUDA kernels or on the CPU.
//!
//! ```
//! use fluxcore::{DeviceChoice, Engine, ImageFormat, Options, Request};
//!
//! let mut options = Options::default();
//! options.device = DeviceChoice::Cpu;
//! let engine = Engine::new(options);
//!
//! let mut request = Request::new("demo", "a red circle on a blue background");
//! request.seed = Some(7);
//! let images = engine.render(&request)?;
//!
//! let png = images[0].encode(ImageFormat::Png)?;
//! assert!(png.starts_with(b"\x89PNG"));
//! assert_eq!((images[0].parameters().width, images[0].parameters().seed), (128, 7));
//! # Ok::<(), fluxcore::Error>(())
//! ```
//!
//! `demo` is tiny and built in. For a real model, leave the device at its default, which is the first GPU, and name a
//! tag such as `flux2-klein:q8` that [`Engine::pull`] has downloaded.
//!
//! Notices that belong to no request, such as a fall back to the CPU, and each decision about memory go to the
//! [`log`] crate.
//!
//! The items on this page are the supported API. The hidden modules are public only for the command, the tests and
//! the benchmarks.

#![warn(missing_docs)]
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports, reason = "some items serve only the command"))]

mod api;
mod boxes;
#[cfg(feature = "cli")]
mod config;
mod engine;
mod expand;
#[cfg(feature = "cli")]
mod json;
#[cfg(feature = "cli")]
mod pool;
#[cfg(feature = "cli")]
mod remote;
mod store;

#[doc(hidden)]
pub mod base;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod batch;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod flux;
#[doc(hidden)]
pub mod graph;
#[doc(hidden)]
pub mod io;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod serve;
#[doc(hidden)]
pub mod tensor;
#[doc(hidden)]
pub mod verify;

pub use api::{
    AppliedControl, AppliedLora, AppliedRedux, BoundingBox, Control, DeviceChoice, ExpandOptions, Image, ImageFormat,
    KernelOptions, Lora, MemoryOptions, Options, Parameters, Preprocess, Preview, Progress, Redux, ReferenceSize,
    Request, Stage,
};
pub use base::error::{Error, ErrorKind, Result};
pub use base::switch::Switch;
pub use engine::{Engine, Images, Job};
pub use flux::models::{Branches, Kind, Padding};
pub use io::hub::{Download, HubOptions};
pub use io::{Margins, MaskMarks, Picture};
pub use tensor::ByteSize;
pub use tensor::cuda::{AttentionPath, ConvPath, Effort};
pub use tensor::op::Precision;
