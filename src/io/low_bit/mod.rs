//! Reads the layers of 4- and 8-bit checkpoints into the one [low-bit layout](crate::tensor::low_bit).
//!
//! One file may mix schemes, so each layer is told by its own tensors. Whatever is in that layout already is used where
//! it lies in the file. The rest is gathered when it is loaded.

mod bitsandbytes;
mod layer;
mod nunchaku;
mod scaled;

use self::layer::{LowBitLayer, StoredLayer};
use super::Checkpoint;
use crate::Result;

impl Checkpoint {
    /// Whether it has the fused layers of Nunchaku's own FLUX.1 files. Nunchaku Lite keeps diffusers' layers instead.
    pub fn is_nunchaku(&self) -> bool {
        self.has_prefix("transformer_blocks.0.qkv_proj.")
    }

    /// Reads a layer if it is in a low-bit scheme.
    pub(super) fn low_bit_layer(&self, name: &str) -> Result<Option<LowBitLayer>> {
        let layer = StoredLayer { file: self, name };
        if layer.has("qweight") {
            nunchaku::read(layer, self.is_nunchaku()).map(Some)
        } else if self.has_prefix(&format!("{name}.weight.")) {
            bitsandbytes::read(layer).map(Some)
        } else {
            scaled::read(layer)
        }
    }
}
