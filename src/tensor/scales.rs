//! The scales that a checkpoint stores beside an FP8 weight.

use super::{Bytes, DType};

/// A factor for each block of a matrix. One block may be the whole matrix, a row, or a tile.
#[derive(Clone)]
pub struct Scales {
    /// The factors, as a row of `per_row` for each row of blocks.
    pub factors: Bytes,
    pub dtype: DType,
    pub per_row: usize,
    pub block_rows: usize,
    pub block_cols: usize,
    /// Where a slice starts in the matrix that the factors cover.
    pub first_row: usize,
}

impl Scales {
    /// Returns the factor of a row's block number `block`.
    pub fn factor(&self, row: usize, block: usize) -> f32 {
        let (mut factor, size) = ([0.0], self.dtype.bytes(1));
        let index = (self.first_row + row) / self.block_rows * self.per_row + block;
        self.dtype.decode(&self.factors[index * size..][..size], &mut factor);
        factor[0]
    }

    pub fn apply(&self, row: usize, values: &mut [f32]) {
        for (block, values) in values.chunks_mut(self.block_cols).enumerate() {
            let factor = self.factor(row, block);
            values.iter_mut().for_each(|x| *x *= factor);
        }
    }
}
