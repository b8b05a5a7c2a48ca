//! The conventions by which FP8 files scale their weights. In each, the weight is the stored value times a scale.

use super::header::{HINTS, SCALES};
use super::{Checkpoint, OTHER_FILE};
use crate::Result;
use crate::tensor::HostTensor;

impl Checkpoint {
    /// Returns `layer.weight` times its scale: one number, one for each row, or a grid with one for each block.
    pub fn scaled_weight(&self, layer: &str, shape: &[usize]) -> Result<HostTensor> {
        let weight = self.tensor(&format!("{layer}.weight"), shape)?;
        let description = self.description(layer)?;
        if description.as_ref().is_some_and(|it| it.convrot) {
            let cause = format!("is {} with ConvRot, which is not supported. Use an INT8 ConvRot file", weight.dtype);
            return Err(self.tensor_error(&format!("{layer}.weight"), cause));
        }
        let present = |suffixes: [&str; 3]| suffixes.into_iter().map(|s| format!("{layer}.{s}")).find(|n| self.has(n));
        let Some(name) = present(SCALES) else {
            if weight.dtype.is_fp8() && (present(HINTS).is_some() || description.is_some()) {
                return Err(self.tensor_error(&format!("{layer}.weight_scale"), "is missing").and(OTHER_FILE));
            }
            return Ok(weight);
        };
        let shape = &self.entry(&name)?.shape;
        let grid = [0, 1].map(|axis| shape.get(axis).copied().unwrap_or(1));
        let fits = shape.iter().skip(2).all(|&size| size == 1);
        let (Some(rows), Some(cols), true) = (block_size(weight.rows, grid[0]), block_size(weight.cols, grid[1]), fits)
        else {
            let cause =
                format!("has shape {shape:?}, which does not divide a weight of {}x{}", weight.rows, weight.cols);
            return Err(self.tensor_error(&name, cause));
        };
        let scales = self.tensor(&name, &shape[..shape.len().min(2)])?;
        if scales.dtype.block().0 > 1 {
            return Err(self.tensor_error(&name, "is itself quantised, which is not supported"));
        }
        let mut scaled = weight.scaled(scales.reshaped(grid[0], grid[1]), [rows, cols]);
        let is_calibrated = present(HINTS).is_some() || description.is_some();
        let may_quantise = is_calibrated && !description.is_some_and(|it| it.full_precision_matrix_mult);
        scaled.calibration = may_quantise.then(Default::default);
        Ok(scaled)
    }
}

/// Returns the size of each of `blocks` along a dimension. No file states it, so the usual 128 is tried first, then
/// an even division, and then a power of two with a ragged last block.
fn block_size(size: usize, blocks: usize) -> Option<usize> {
    if blocks == 1 {
        return Some(size);
    }
    let even = size.checked_div(blocks).filter(|even| even * blocks == size);
    let ragged = size.div_ceil(blocks.max(1)).next_power_of_two();
    [Some(128), even, Some(ragged)].into_iter().flatten().find(|&block| size.div_ceil(block) == blocks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn block_sizes_follow_from_the_grid() {
        for (size, blocks, expected) in [
            (3072, 1, Some(3072)),
            (3072, 3072, Some(1)),
            (3072, 24, Some(128)),
            (9216, 3, Some(3072)),
            (192, 2, Some(128)),
            (200, 7, Some(32)),
            (3072, 5, None),
            (64, 65, None),
            (64, 0, None),
        ] {
            assert_eq!(block_size(size, blocks), expected, "{size} in {blocks}");
        }
    }
}
