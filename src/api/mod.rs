//! The plain data of the supported API: what a caller asks for, and what comes back.

mod boxes;
mod expand_options;
mod image;
pub(crate) mod lora_tags;
mod options;
mod parameters;
mod pictures;
mod progress;
mod request;

pub use boxes::BoundingBox;
pub use expand_options::ExpandOptions;
pub(crate) use image::Encoding;
pub use image::{Image, ImageFormat};
pub use options::{DeviceChoice, KernelOptions, MemoryOptions, Options};
pub use parameters::{AppliedControl, AppliedLora, AppliedRedux, METADATA_FORMAT, Parameters};
pub use pictures::{Control, Preprocess, Redux, ReferenceSize};
pub use progress::{Progress, Stage};
pub(crate) use request::Preferences;
pub use request::{Lora, Request};
