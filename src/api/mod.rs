//! The plain data of the supported API: what a caller asks for, and what comes back.

mod boxes;
mod expand_options;
mod format;
mod image;
mod infotext;
pub(crate) mod lora_tags;
mod options;
mod parameters;
mod pictures;
mod preview;
mod progress;
mod request;

pub use boxes::BoundingBox;
pub use expand_options::ExpandOptions;
pub(crate) use format::Encoding;
pub use format::ImageFormat;
pub use image::Image;
pub use options::{DeviceChoice, KernelOptions, MemoryOptions, Options};
pub(crate) use parameters::{A1111_KEY, METADATA_KEY, METADATA_REVISION, MOLD_KEY};
pub use parameters::{AppliedControl, AppliedLora, AppliedRedux, METADATA_FORMAT, Parameters};
pub use pictures::{Control, Preprocess, Redux, ReferenceSize};
pub use preview::Preview;
pub use progress::{Progress, Stage};
pub(crate) use request::Preferences;
pub use request::{Lora, Request};
