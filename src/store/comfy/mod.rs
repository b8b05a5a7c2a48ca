//! The folders in which ComfyUI and Forge keep models, encoders, VAEs and LoRAs. Nothing here writes to them.

mod header;
mod loras;
mod names;
mod originals;
mod recent;
mod scan;
mod stand_ins;
mod walk;

pub(crate) use header::{Content, Transformer};
pub(crate) use loras::LoraFolder;
pub(crate) use scan::Found;
pub(crate) use stand_ins::StandIns;
