//! Which models there are, what each is made of, and how it is sampled.
//!
//! [`flux1`], [`flux2`] and [`flux3`] each describe a family as a [`ModelSpec`]. The other files read those descriptions.

pub mod adapter;
mod canvas;
pub mod catalogue;
pub mod colour_map;
mod conditioning;
mod controls;
pub mod demo;
pub mod edit;
pub mod flux1;
pub mod flux2;
pub mod flux3;
pub mod gguf_tokenizer;
pub mod identify;
pub mod index;
pub mod inpaint;
mod kind;
pub mod load;
pub mod lookalikes;
pub mod noise;
pub mod package;
mod part;
pub mod pipeline;
mod published;
mod sampling;
pub mod schedule;
mod spec;
pub mod synthetic;
pub mod tokenizer;

pub use canvas::Canvas;
pub use conditioning::{Condition, Conditioning, ControlInput, Pixels};
pub use kind::Kind;
pub use part::Part;
pub use sampling::{Branches, Sampling};
pub use spec::{EncoderNetwork, EncoderSpec, Guidance, InputChannels, MAX_SIDE, ModelSpec, Profile, ReferenceFit};
pub use tokenizer::Padding;
