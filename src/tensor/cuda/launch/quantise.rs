//! Launches for `kernels/quantise*.cu`.

use super::Launch;
use super::arguments::Matrix;
use crate::tensor::cuda::driver::LaunchShape;
use crate::tensor::low_bit::BAND_ROWS;
use crate::tensor::op::{BlockScales, Quantise, Repack};
use crate::tensor::{Address, Bindings, DType, View};

/// The parameters of INT8 quantisation. FP8's struct is empty, and the kernel sees these bytes as padding.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Format {
    block: u16,
    is_convrot: u16,
    unit: f32,
}

impl Format {
    pub(super) fn of(op: &Quantise) -> Self {
        Self { block: op.block() as u16, is_convrot: op.convrot_group().is_some().into(), unit: op.unit() }
    }
}

/// Mirrors `kernels/include/formats/block_store.cuh`. The default stores nothing.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct BlockStore {
    codes: Matrix,
    blocks: Matrix,
    row_scales: Address,
    inverse_scale: f32,
}

impl BlockStore {
    pub(super) fn new(codes: View, scales: BlockScales, at: &Bindings) -> Self {
        let (row_scales, inverse_scale) = (at.address_or_null(scales.per_row()), scales.fixed().recip());
        Self { codes: at.matrix(codes), blocks: at.matrix(scales.blocks), row_scales, inverse_scale }
    }
}

/// Returns the module that quantises to `dtype`, and the format's name within the names of its kernels.
pub(super) fn quantiser(dtype: DType) -> (&'static str, &'static str) {
    match dtype {
        DType::I8 => ("quantise.cu", "int8"),
        DType::F8 => ("quantise_fp8.cu", "fp8"),
        DType::NVFP4 => ("quantise_fp4.cu", "fp4"),
        DType::INT4 => ("quantise_int4.cu", "int4"),
        _ => ("quantise_int4.cu", "uint4"),
    }
}

/// Block scales are also written for the rows that pad their last band.
pub(super) fn written_rows(op: &Quantise) -> usize {
    op.x.rows.next_multiple_of(if op.scheme.blocks().is_some() { BAND_ROWS } else { 1 })
}

/// The row stays in registers, so the smallest kernel that holds it fits the most blocks on an SM.
pub(super) fn smallest(capacities: &[usize], cols: usize) -> usize {
    *capacities.iter().find(|&&capacity| cols <= capacity).expect("the operation has been checked")
}

pub(super) fn quantise(op: &Quantise, at: &Bindings) -> Launch {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct InRows(Matrix, Matrix, Format);
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct InBlocks(Matrix, Address, BlockStore);

    let ((module, format), x) = (quantiser(op.out.dtype), at.matrix(op.x));
    let kernel = format!("quantise_{format}_{}", smallest(&[4096, 16_384, Quantise::MAX_COLS], op.x.cols));
    let shape = LaunchShape::blocks(written_rows(op), 256);
    match op.scheme.blocks().map(|scales| BlockStore::new(op.out, scales, at)) {
        None => Launch::pair(module, kernel, shape, InRows(x, at.matrix(op.out), Format::of(op))),
        Some(store) if op.projection.is_some() || op.out.dtype != DType::NVFP4 => projecting(op, store, at),
        Some(store) => Launch::pair(module, kernel, shape, InBlocks(x, at.address_or_null(op.columns), store)),
    }
}

fn projecting(op: &Quantise, store: BlockStore, at: &Bindings) -> Launch {
    /// Mirrors `kernels/include/formats/projecting_quantise.cuh`.
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Arguments {
        x_down_projected: [Matrix; 3],
        columns: Address,
        shift: f32,
        store: BlockStore,
    }
    /// A block takes this many rows, and this many ranks.
    const TILE: usize = 32;

    let (down, projected) = op.projection.map(|projection| (projection.down, projection.out)).unzip();
    let x_down_projected = [Some(op.x), down, projected].map(|view| at.matrix_or_null(view));
    let arguments = Arguments { x_down_projected, columns: at.address_or_null(op.columns), shift: op.shift, store };
    let blocks = written_rows(op) / TILE * down.map_or(1, |down| down.rows.div_ceil(TILE));
    let (module, format) = quantiser(op.out.dtype);
    Launch::pair(module, format!("quantise_{format}_projecting"), LaunchShape::blocks(blocks, 256), arguments)
}

pub(super) fn repack(op: &Repack, at: &Bindings) -> Launch {
    #[repr(C)]
    struct Arguments(Matrix, Matrix, Address);

    let arguments = Arguments(at.matrix(op.weight.values), at.matrix(op.out), at.address_or_null(op.weight.scales));
    let (module, format) = quantiser(op.out.dtype);
    let kernel = if op.weight.values.dtype == DType::INT4 { "repack_int4".into() } else { format!("repack_{format}") };
    Launch::new(module, kernel, LaunchShape::blocks(op.out.rows, 256), arguments)
}
