//! Launches for the norms of `kernels/norm.cu`, `group_norm.cu` and `quantise*.cu`.

use super::Launch;
use super::arguments::Matrix;
use super::quantise::{BlockStore, Format, quantiser, smallest, written_rows};
use crate::tensor::cuda::driver::LaunchShape;
use crate::tensor::op::{Activation, GroupNorm, MAX_NORM_COLS, NormKind, RowNorm};
use crate::tensor::{Address, Bindings};

/// The number of FP32 values in a 32-byte sector.
const SECTOR: usize = 8;

pub(super) fn row_norm(op: &RowNorm, at: &Bindings) -> Launch {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Arguments {
        x: Matrix,
        out: Matrix,
        scale: Address,
        shift: Address,
        epsilon: f32,
    }
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct QuantisingNorm<F>(Arguments, F);

    let (name, scale, shift) = match op.kind {
        NormKind::Modulated { shift, scale } => ("layer_norm", scale, Some(shift)),
        NormKind::Rms { gain } => ("rms_norm", gain, None),
    };
    let arguments = Arguments {
        x: at.matrix(op.x),
        out: at.matrix(op.out),
        scale: at.address(scale),
        shift: at.address_or_null(shift),
        epsilon: op.epsilon,
    };
    let shape = LaunchShape::blocks(op.quantisation().as_ref().map_or(op.x.rows, written_rows), 128);
    let Some(rounding) = op.quantisation() else {
        let capacity = smallest(&[1024, 4096, MAX_NORM_COLS], op.x.cols);
        return Launch::pair("norm.cu", format!("{name}_{capacity}"), shape, arguments);
    };
    let ((module, format), capacity) = (quantiser(op.out.dtype), smallest(&[4096, MAX_NORM_COLS], op.x.cols));
    let kernel = format!("{name}_{format}_{capacity}");
    match rounding.scheme.blocks() {
        Some(scales) => {
            Launch::pair(module, kernel, shape, QuantisingNorm(arguments, BlockStore::new(op.out, scales, at)))
        }
        None => Launch::pair(module, kernel, shape, QuantisingNorm(arguments, Format::of(&rounding))),
    }
}

pub(super) fn group_norm(op: &GroupNorm, at: &Bindings) -> Vec<Launch> {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Arguments {
        x_out_moments_workspace: [Matrix; 4],
        gain: Address,
        bias: Address,
        image_and_tile: [[u32; 2]; 2],
        group_channels: u32,
        merged_channels: u32,
        epsilon: f32,
        activation: Activation,
    }
    let (tiles, group_channels) = (op.moments.tiles, op.x.cols / op.groups);
    let groups_fill_sectors = SECTOR.is_multiple_of(group_channels) && op.x.cols.is_multiple_of(SECTOR);
    let merged_channels = if groups_fill_sectors { SECTOR } else { group_channels };
    let arguments = Arguments {
        x_out_moments_workspace: [op.x, op.out, op.moments.values, op.workspace].map(|view| at.matrix(view)),
        gain: at.address(op.gain),
        bias: at.address(op.bias),
        image_and_tile: [tiles.image, tiles.tile].map(|sides| sides.map(|side| side as u32)),
        group_channels: group_channels as u32,
        merged_channels: merged_channels as u32,
        epsilon: op.epsilon,
        activation: op.activation,
    };
    let passes = [
        ("group_norm_measure", LaunchShape::blocks(tiles.count(), 256)),
        ("group_norm_merge", LaunchShape::blocks(op.x.cols / merged_channels, 1024)),
        ("group_norm_apply", LaunchShape::per_vec8(op.out)),
    ];
    let needed = passes.into_iter().skip(op.is_measured.into());
    needed.map(|(kernel, shape)| Launch::new("group_norm.cu", kernel, shape, arguments)).collect()
}
