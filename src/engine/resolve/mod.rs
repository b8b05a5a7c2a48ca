//! From a request to all that is needed to run it: the model's files, its networks, the adapters and the pictures.
//!
//! Nothing here touches a device or downloads a file.

mod adapters;
mod add_ons;
mod calibration;
mod conditions;
mod controls;
mod expected_parts;
mod image_inputs;
pub mod inspect;
mod location;
mod model_cache;
mod model_files;
mod networks;
mod parameters;
pub mod range;
mod recognise;
mod request;
pub mod settings;
mod sigmas;
mod source;
mod stand_ins;

pub use calibration::calibrated_format;
pub use image_inputs::DEFAULT_STRENGTH;
pub use model_cache::ModelCache;
pub use model_files::ModelFiles;
pub use request::ResolvedRequest;
pub use source::{Source, is_pipeline, is_same_model};
pub use stand_ins::with_stand_ins;
