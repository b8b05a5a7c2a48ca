//! Attention in 8 bits: the rounding of its operands, and the attention itself. `docs/internals/int8-attention.md` has the
//! method.

use std::ops::Range;

use super::attention::HEAD_SIZE;
use crate::tensor::{DType, View};

/// Rounds queries, keys and values to [`HeadTiles`]. Keys lose their mean, and queries and keys are rotated by a
/// Hadamard matrix of ones and minus ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantiseHeads {
    pub q: View,
    pub k: View,
    pub v: View,
    /// FP32, of [`Self::workspace_shape`].
    pub workspace: View,
    /// Bytes, of [`Self::out_shape`].
    pub out: View,
}

impl QuantiseHeads {
    /// The number of tokens in a tile.
    pub const TILE: usize = 128;
    /// The number of rows that a tile takes with its trailer.
    pub const TILE_ROWS: usize = Self::TILE + size_of::<f32>();
    /// Each tile merges what its head's bands have measured, so there are few of them.
    const MOST_BANDS: usize = 16;

    pub fn out_shape(q: View, k: View) -> (usize, usize) {
        (Self::rows([q.rows, k.rows], q.cols), HEAD_SIZE)
    }

    fn rows([queries, keys]: [usize; 2], cols: usize) -> usize {
        cols / HEAD_SIZE * (queries.div_ceil(Self::TILE) + 2 * keys.div_ceil(Self::TILE)) * Self::TILE_ROWS
    }

    /// Each band of each head has a row: its sum of keys, its least values and its greatest.
    pub fn workspace_shape(k: View) -> (usize, usize) {
        (k.cols / HEAD_SIZE * k.rows.div_ceil(Self::band(k)), 3 * HEAD_SIZE)
    }

    /// Returns how many tokens of `k` are measured together.
    pub fn band(k: View) -> usize {
        k.rows.div_ceil(Self::MOST_BANDS).next_multiple_of(Self::TILE)
    }

    pub fn tiles(&self) -> HeadTiles {
        HeadTiles::new(self.out, self.q.rows, self.k.rows)
    }

    pub(super) fn operands(&self) -> Vec<View> {
        vec![self.q, self.k, self.v, self.workspace]
    }

    pub(super) fn check(&self) {
        let Self { q, k, v, workspace, out } = *self;
        assert!([q, k, v].iter().all(|view| view.dtype == DType::BF16 && view.cols == q.cols));
        assert!(q.cols.is_multiple_of(HEAD_SIZE) && k.rows == v.rows && workspace.is_dense());
        assert_eq!((workspace.dtype, workspace.shape()), (DType::F32, Self::workspace_shape(k)));
        assert_eq!((out.dtype, out.shape()), (DType::U8, Self::out_shape(q, k)));
    }
}

/// `softmax(scale * q k^T) v` for each head, from the output of [`QuantiseHeads`]. The softmax's weights are rounded to
/// bytes, of which the largest in each tile of keys is 255.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Int8Attention {
    pub heads: View,
    pub keys: usize,
    pub scale: f32,
    pub out: View,
}

impl Int8Attention {
    pub fn tiles(&self) -> HeadTiles {
        HeadTiles::new(self.heads, self.out.rows, self.keys)
    }

    /// Returns the factor that takes scores to powers of two. The rotation has multiplied them by the size of a head.
    pub fn scale_log2e(&self) -> f32 {
        self.scale * std::f32::consts::LOG2_E / HEAD_SIZE as f32
    }

    pub(super) fn operands(&self) -> Vec<View> {
        vec![self.heads]
    }

    pub(super) fn check(&self) {
        let Self { heads, keys, scale, out } = *self;
        assert!(out.dtype == DType::BF16 && out.cols.is_multiple_of(HEAD_SIZE) && keys > 0 && scale > 0.0);
        assert_eq!(
            (heads.dtype, heads.shape()),
            (DType::U8, (QuantiseHeads::rows([out.rows, keys], out.cols), HEAD_SIZE))
        );
    }
}

/// Each head's tiles of queries, then of keys, then of values. Mirrors `kernels/include/formats/quantised_heads.cuh`.
#[derive(Clone, Copy, Debug)]
pub struct HeadTiles {
    pub view: View,
    pub query_tiles: usize,
    pub key_tiles: usize,
}

impl HeadTiles {
    fn new(view: View, queries: usize, keys: usize) -> Self {
        let [query_tiles, key_tiles] = [queries, keys].map(|tokens| tokens.div_ceil(QuantiseHeads::TILE));
        Self { view, query_tiles, key_tiles }
    }

    pub fn per_head(self) -> usize {
        self.query_tiles + 2 * self.key_tiles
    }

    /// Returns the numbers of a head's tiles of queries, of keys and of values.
    pub fn of_head(self, head: usize) -> [Range<usize>; 3] {
        let queries = head * self.per_head();
        let (keys, values) = (queries + self.query_tiles, queries + self.query_tiles + self.key_tiles);
        [queries..keys, keys..values, values..values + self.key_tiles]
    }

    /// Returns a tile's codes, and its trailer as one row of `dtype`.
    pub fn tile(self, number: usize, dtype: DType) -> [View; 2] {
        let first = number * QuantiseHeads::TILE_ROWS;
        let rest = self.view.slice_rows(first + QuantiseHeads::TILE..first + QuantiseHeads::TILE_ROWS);
        let trailer = View::dense(rest.buffer, dtype, 1, rest.extent().len() / dtype.bytes(1));
        [self.view.slice_rows(first..first + QuantiseHeads::TILE), View { offset: rest.offset, ..trailer }]
    }
}
