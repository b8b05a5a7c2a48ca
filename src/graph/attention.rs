//! Attention as several operations: in 8 bits, and on the plain path.

use super::Graph;
use crate::tensor::op::{Attention, Epilogue, HEAD_SIZE, Int8Attention, Linear, LowRank, QuantiseHeads, Softmax};
use crate::tensor::{DType, HostTensor, View};

/// The most queries whose scores exist at a time.
const QUERY_TILE: usize = 2048;

impl Graph {
    pub(super) fn push_int8_attention(&mut self, op: Attention) {
        let Attention { q, k, v, scale, out, .. } = op;
        assert!(op.head_size == HEAD_SIZE && !op.causal && k.cols == q.cols, "no 8-bit kernel takes {op:?}");
        let mut temporary = |dtype, (rows, cols)| self.temporary(dtype, rows, cols);
        let workspace = temporary(DType::F32, QuantiseHeads::workspace_shape(k));
        let heads = temporary(DType::U8, QuantiseHeads::out_shape(q, k));
        self.open.push(QuantiseHeads { q, k, v, workspace, out: heads }.into());
        self.open.push(Int8Attention { heads, keys: k.rows, scale, out }.into());
    }

    /// Appends a GEMM, a softmax and a GEMM, for each head and tile of queries.
    pub(super) fn push_plain_attention(&mut self, op: Attention) {
        let Attention { q, k, v, head_size, scale, .. } = op;
        let head_of = |view: View, head: usize| view.slice_cols(head * head_size..(head + 1) * head_size);
        let tile = q.rows.min(QUERY_TILE);
        let scores = self.temporary(DType::F32, tile, k.rows);
        let [probabilities, rest] = [(); 2].map(|()| self.activation(tile, k.rows));

        // The second GEMM needs V transposed, which is the identity times V^T.
        let identity = self.constant(HostTensor::from_rows(DType::BF16, head_size, head_size, |row, out| {
            out.fill(0.0);
            out[row] = 1.0;
        }));
        let transposed = self.activation(head_size, k.rows);

        let group = q.cols / k.cols;
        for head in 0..q.cols / head_size {
            if head % group == 0 {
                self.open.push(Linear::new(identity, [head_of(v, head / group)], Epilogue::NONE, transposed).into());
            }
            for first in (0..q.rows).step_by(tile) {
                let rows = tile.min(q.rows - first);
                let [queries, out] = [q, op.out].map(|view| head_of(view, head).slice_rows(first..first + rows));
                let [scores, probabilities, rest] = [scores, probabilities, rest].map(|view| view.slice_rows(0..rows));
                let bias = op.bias.map(|bias| (bias.row(head), q.rows - 1 - first));
                // Flash attention's largest weight is exactly one. To be as accurate, `rest` holds the rounding errors.
                let low_rank = Some(LowRank { x: rest, up: vec![transposed] });
                let diagonal = op.causal.then_some(first);
                self.open.extend([
                    Linear::new(queries, [head_of(k, head / group)], Epilogue::NONE, scores).into(),
                    Softmax { scores, scale, diagonal, bias, out: probabilities, rest: Some(rest) }.into(),
                    Linear { low_rank, ..Linear::new(probabilities, [transposed], Epilogue::NONE, out) }.into(),
                ]);
            }
        }
    }
}
