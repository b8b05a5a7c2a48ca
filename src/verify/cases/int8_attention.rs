//! Attention in 8 bits.

use super::attention::attention;
use super::table::Table;
use crate::tensor::DType::{BF16, F32, U8};
use crate::tensor::View;
use crate::tensor::op::{Attention, HEAD_SIZE, QuantiseHeads};
use crate::verify::Fixture;
use crate::verify::Kind::{Extreme, Ragged, Real};

fn on_noise(f: &mut Fixture, tokens: [usize; 2], heads: usize, spread: f32) -> Attention {
    Attention { is_int8: true, ..attention(f, tokens, [heads; 2], false, spread) }
}

fn on(f: &mut Fixture, qkv @ [q, ..]: [View; 3]) -> Attention {
    Attention { is_int8: true, ..Attention::new(qkv, HEAD_SIZE, f.output(BF16, q.rows, q.cols)) }
}

/// The inputs are coarse, and so is a mean key that lies this far from zero. Every sum is then exact in any order.
fn quantise_heads(f: &mut Fixture, [queries, keys]: [usize; 2], heads: usize) -> QuantiseHeads {
    f.coarsen();
    let cols = heads * HEAD_SIZE;
    let q = f.noise(queries, cols);
    let k = f.input(BF16, (keys, cols), |noise, _, col| noise + 1.0 + (col % 3) as f32);
    let v = f.input(BF16, (keys, cols), |noise, _, col| noise * (col % 5) as f32 + (col % 7) as f32);
    let mut bare = |dtype, (rows, cols)| f.bare(dtype, rows, cols);
    let (workspace, out) = (bare(F32, QuantiseHeads::workspace_shape(k)), bare(U8, QuantiseHeads::out_shape(q, k)));
    QuantiseHeads { q, k, v, workspace, out }
}

pub(super) fn add(t: &mut Table) {
    t.add(Ragged, "INT8 attention: codes and scales", |f| {
        let sizes = [f.size(1..200), f.size(129..300)];
        quantise_heads(f, sizes, 2)
    });
    t.add(Ragged, "INT8 attention: many tiles", |f| {
        let sizes = [f.size(257..300), f.size(257..400)];
        on_noise(f, sizes, 2, 2.0)
    });
    t.add(Ragged, "INT8 attention: fewer keys than a tile", |f| {
        let sizes = [f.size(1..70), f.size(1..64)];
        on_noise(f, sizes, 1, 2.0)
    });
    t.add(Real, "INT8 attention: normal inputs", |f| on_noise(f, [16, 4608], 1, 1.0));
    t.add(Real, "INT8 attention: 50 added to every key", |f| {
        let k = f.input(BF16, (1536, HEAD_SIZE), |noise, _, _| noise + 50.0);
        let qkv = [f.noise(16, HEAD_SIZE), k, f.noise(k.rows, HEAD_SIZE)];
        on(f, qkv)
    });
    t.add(Extreme, "INT8 attention: logits of 300", |f| on_noise(f, [40, 300], 1, 100.0));
    // One channel rotates to 127 in all of them, and a tile's weights are all 255. Both sums are as large as can be.
    t.add(Extreme, "INT8 attention: saturated codes", |f| {
        let sign = |index: usize| if index.is_multiple_of(2) { 3.0 } else { -3.0 };
        let tile = |key: usize| key / QuantiseHeads::TILE;
        let q = f.input(BF16, (8, HEAD_SIZE), |_, query, col| if col == 0 { sign(query) } else { 0.0 });
        let k = f.input(BF16, (256, HEAD_SIZE), |_, key, col| if col == 0 { sign(tile(key)) } else { 0.0 });
        let v = f.input(BF16, k.shape(), |_, key, col| sign(tile(key) + col));
        on(f, [q, k, v])
    });
    // Each key of the tail has a thousandth of the dominant key's weight, and all of them together have twice as much.
    t.add(Extreme, "INT8 attention: one key above a flat tail", |f| {
        let q = f.input(BF16, (8, HEAD_SIZE), |noise, _, col| if col == 0 { 8.0 } else { 0.1 * noise });
        let k =
            f.input(BF16, (2200, HEAD_SIZE), |noise, key, col| if (key, col) == (700, 0) { 10.0 } else { 0.1 * noise });
        let v = f.input(BF16, k.shape(), |noise, key, _| if key == 700 { noise } else { noise + 1.0 });
        on(f, [q, k, v])
    });
}
