//! Reads the layers of 4- and 8-bit checkpoints into the one [low-bit layout](crate::tensor::low_bit).
//!
//! One file may mix schemes, so each layer is told by its own tensors. Whatever is in that layout already is used where
//! it lies in the file. The rest is gathered when it is loaded.

mod bitsandbytes;
mod layer;
mod nunchaku;
mod scaled;

use std::collections::{BTreeMap, HashSet};

use self::layer::{LowBitLayer, StoredLayer, first_non_finite};
use super::{Checkpoint, is_companion};
use crate::Result;
use crate::tensor::DType;

/// The ends of the names of the tensors that are too large to check whole when their layer is read.
const LARGE_COMPANIONS: [&str; 8] =
    ["weight_scale", "absmax", "wscales", "wzeros", "lora_down", "lora_up", "proj_down", "proj_up"];

impl Checkpoint {
    /// Whether it has the fused layers of Nunchaku's own FLUX.1 files. Nunchaku Lite keeps diffusers' layers instead.
    pub fn is_nunchaku(&self) -> bool {
        self.has_prefix("transformer_blocks.0.qkv_proj.")
    }

    /// Counts its parameters in each format. A low-bit layer counts as its matrix, and its scales as nothing.
    pub fn parameters(&self) -> BTreeMap<String, u64> {
        let (mut counts, mut packed) = (BTreeMap::<_, u64>::new(), HashSet::new());
        let mut add = |format: String, shape: &[usize]| {
            let count = counts.entry(format).or_default();
            *count = count.saturating_add(shape.iter().fold(1, |product, &size| product.saturating_mul(size as u64)));
        };
        for layer in
            self.listing().filter_map(|(name, ..)| name.strip_suffix(".weight").or(name.strip_suffix(".qweight")))
        {
            let Ok(Some(LowBitLayer { weight, format, tensors, .. })) = self.low_bit_layer(layer) else { continue };
            add(format.to_string(), &[weight.rows, weight.cols]);
            let prefix = format!("{layer}.");
            let own = self.under(&prefix).filter(|leaf| tensors.contains(leaf) || is_companion(leaf));
            packed.extend(own.map(|leaf| format!("{prefix}{leaf}")));
        }
        for (_, shape, dtype) in self.listing().filter(|(name, ..)| !packed.contains(*name)) {
            add(dtype.map_or_else(str::to_owned, |dtype| dtype.to_string()), shape);
        }
        counts
    }

    /// Returns the name of a layer's scales or low-rank branch that is not finite. It reads all of them.
    pub(super) fn non_finite_companion(&self) -> Option<&str> {
        let companions = self.listing().filter(|(name, ..)| LARGE_COMPANIONS.iter().any(|end| name.ends_with(end)));
        let mut damaged = companions.filter(|&(name, _, dtype)| {
            let packed = || self.low_bit_layer(name.strip_suffix(".weight_scale")?).ok()?;
            // Scales that are typed as bytes are told by their layer.
            let dtype = dtype.ok().or_else(|| {
                packed().map(|layer| if layer.format == DType::MXFP8 { layer.format } else { DType::F8_E4M3 })
            });
            let numbers = dtype.filter(|dtype| dtype.block().0 == 1).zip(self.entry(name).ok());
            numbers.is_some_and(|(dtype, entry)| first_non_finite(dtype, &entry.bytes).is_some())
        });
        damaged.next().map(|(name, ..)| name)
    }

    /// Reads a layer if it is in a low-bit scheme.
    pub(super) fn low_bit_layer(&self, name: &str) -> Result<Option<LowBitLayer>> {
        let layer = StoredLayer { file: self, name };
        if layer.has("qweight") || layer.has("wscales") {
            nunchaku::read(layer, self.is_nunchaku()).map(Some)
        } else if self.has_prefix(&format!("{name}.weight.")) {
            bitsandbytes::read(layer).map(Some)
        } else {
            scaled::read(layer)
        }
    }
}
