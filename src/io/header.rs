//! What the header of a GGUF or safetensors file lists, and the ways in which it can be wrong.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde_json::Value;

use crate::Result;
use crate::tensor::{Bytes, DType};

/// The largest real files have a few thousand tensors, with names of some 120 bytes.
pub const MAX_TENSORS: usize = 65_536;

pub const MAX_RANK: usize = 8;

/// A tensor as a header describes it.
#[derive(Clone)]
pub struct Entry {
    /// The dimensions, outermost first.
    pub shape: Vec<usize>,
    /// Its type, or the name of a type that means nothing alone. That is an error only if its values are needed.
    pub dtype: Result<DType, String>,
    pub bytes: Bytes,
}

/// What a container holds.
#[derive(Default)]
pub struct Contents {
    pub tensors: Vec<(String, Entry)>,
    pub metadata: BTreeMap<String, Value>,
}

/// Why a container cannot be read.
pub enum Fault {
    Damaged(String),
    Unsupported(String),
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self::Damaged(cause)
    }
}

/// Returns the cause to give for a file that ends too soon.
pub fn truncated(has: usize, needs: impl Display) -> String {
    format!("is truncated: it has {has} bytes and its header needs {needs}")
}

/// The names of a weight's scale: in Black Forest Labs' files and newer ComfyUI, in older ComfyUI, and in transformers.
pub const SCALES: [&str; 3] = ["weight_scale", "scale_weight", "weight_scale_inv"];

/// These tensors matter only to an engine that quantises activations, but show that a layer was meant to have a scale.
pub const HINTS: [&str; 3] = ["input_scale", "scale_input", DESCRIPTION];

/// ComfyUI's tensor of JSON that names a layer's format. The container also hands it on as metadata.
pub const DESCRIPTION: &str = "comfy_quant";

/// Returns whether this last part of a name belongs to a layer's quantisation.
pub fn is_companion(suffix: &str) -> bool {
    SCALES.contains(&suffix) || HINTS.contains(&suffix)
}
