//! Launches for `kernels/quantise_heads.cu` and `kernels/attention_int8*.cu`.

use super::Launch;
use super::arguments::Matrix;
use crate::tensor::cuda::driver::LaunchShape;
use crate::tensor::cuda::{Dispatcher, KernelGroup, native};
use crate::tensor::op::{HEAD_SIZE, Int8Attention, QuantiseHeads};
use crate::tensor::{Address, Bindings, DType, View};

const TILE: usize = QuantiseHeads::TILE;

/// Mirrors `kernels/include/formats/quantised_heads.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct QuantisedHeads {
    tiles: Address,
    query_and_key_tiles: [u32; 2],
}

impl QuantisedHeads {
    fn new(tiles: Address, query_tiles: usize, key_tiles: usize) -> Self {
        Self { tiles, query_and_key_tiles: [query_tiles as u32, key_tiles as u32] }
    }
}

pub(super) fn quantise_heads(op: &QuantiseHeads, at: &Bindings) -> Vec<Launch> {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Arguments {
        q_k_v: [Matrix; 3],
        out: QuantisedHeads,
        statistics: Address,
        bands: u32,
        band_tokens: u32,
        inverse_keys: f32,
    }
    let (tiles, band) = (op.tiles(), QuantiseHeads::band(op.k));
    let arguments = Arguments {
        q_k_v: [op.q, op.k, op.v].map(|view| at.matrix(view)),
        out: QuantisedHeads::new(at.address(op.out), tiles.query_tiles, tiles.key_tiles),
        statistics: at.address(op.workspace),
        bands: op.k.rows.div_ceil(band) as u32,
        band_tokens: band as u32,
        inverse_keys: (op.k.rows as f32).recip(),
    };
    let launch = |kernel, blocks_per_head, threads| {
        let shape = LaunchShape { grid: [blocks_per_head, (op.q.cols / HEAD_SIZE) as u32], threads, shared_bytes: 0 };
        Launch::new("quantise_heads.cu", kernel, shape, arguments)
    };
    vec![
        launch("quantise_heads_measure", arguments.bands, 256),
        launch("quantise_heads_round", tiles.per_head() as u32, 128),
    ]
}

impl Dispatcher {
    pub(super) fn int8_attention(&self, op: &Int8Attention, at: &Bindings) -> Launch {
        /// Mirrors `kernels/include/ops/int8_attention.cuh`.
        #[repr(C)]
        struct Arguments {
            out: Matrix,
            heads: QuantisedHeads,
            keys_in_last_tile: u32,
            scale_log2e: f32,
        }
        let (tiles, heads, group) = (op.tiles(), op.out.cols / HEAD_SIZE, KernelGroup::Int8Attention);
        let arguments = Arguments {
            out: at.matrix(op.out),
            heads: QuantisedHeads::new(at.address(op.heads), tiles.query_tiles, tiles.key_tiles),
            keys_in_last_tile: ((op.keys - 1) % TILE + 1) as u32,
            scale_log2e: op.scale_log2e(),
        };
        let launch = if let Some(instruction) = self.native.get(group) {
            let tasks = tiles.query_tiles * heads;
            let grid = [tasks.min(self.spec.multiprocessors) as u32, 1];
            let shape = LaunchShape { grid, threads: native::THREADS, shared_bytes: native::SHARED_BYTES };
            // TMA moves pairs of bytes as it would BF16 values.
            let pairs = View { dtype: DType::BF16, cols: HEAD_SIZE / 2, ..op.heads };
            Launch::new(instruction.module(group), format!("attention_int8_{}", instruction.name()), shape, arguments)
                .native(group, tasks, vec![Some(at.map(pairs, QuantiseHeads::TILE_ROWS))])
        } else {
            // A tile of values has no trailer there.
            let shared_bytes = ((2 * QuantiseHeads::TILE_ROWS + TILE) * HEAD_SIZE) as u32;
            let shape = LaunchShape { grid: [tiles.query_tiles as u32, heads as u32], threads: 128, shared_bytes };
            Launch::new("attention_int8.cu", "attention_int8_128x128", shape, arguments)
        };
        launch.issuing(4 * TILE * tiles.key_tiles * TILE * HEAD_SIZE)
    }
}
