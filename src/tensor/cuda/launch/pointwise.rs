//! Launches for `convert*.cu`, `patch.cu`, `rope.cu`, `difference.cu` and `latent.cu` in `kernels`.

use super::Launch;
use super::arguments::Matrix;
use crate::tensor::cuda::driver::LaunchShape;
use crate::tensor::op::{AddScaled, Convert, Dequantise, Distance, EulerStep, Patch, RopeTable, Unpatchify, Weight};
use crate::tensor::{Address, Bindings};

const VALUES_PER_BLOCK: usize = 8192;

pub(super) fn convert(op: &Convert, at: &Bindings) -> Launch {
    let kernel = format!("convert_{}", op.x.dtype).to_lowercase();
    Launch::new("convert.cu", kernel, LaunchShape::per_vec8(op.out), [op.x, op.out].map(|view| at.matrix(view)))
}

pub(super) fn dequantise(op: &Dequantise, at: &Bindings) -> Launch {
    #[repr(C)]
    struct Dequantisation {
        packed: Address,
        out: Address,
        values: u64,
    }
    #[repr(C)]
    struct LowBitDequantisation {
        codes_blocks_out: [Matrix; 3],
        scales_columns_levels: [Address; 3],
        rotation: u32,
        normalisation: f32,
    }
    let Weight { values: packed, scales, blocks, columns, levels, rotation, .. } = op.weight;
    let kernel = format!("expand_{}", packed.dtype).to_lowercase();
    if packed.dtype.is_low_bit() {
        let arguments = LowBitDequantisation {
            codes_blocks_out: [Some(packed), blocks, Some(op.out)].map(|view| at.matrix_or_null(view)),
            scales_columns_levels: [scales, columns, levels].map(|view| at.address_or_null(view)),
            rotation: rotation.unwrap_or(1) as u32,
            normalisation: (rotation.unwrap_or(1).isqrt() as f32).recip(),
        };
        return Launch::new("convert_low_bit.cu", kernel, LaunchShape::per_vec8(op.out), arguments);
    }
    if packed.dtype.is_fp8() {
        let arguments = [at.matrix(packed), at.matrix_or_null(scales), at.matrix(op.out)];
        return Launch::new("convert.cu", kernel, LaunchShape::per_vec8(op.out), arguments);
    }
    let values = packed.rows * packed.cols;
    let arguments = Dequantisation { packed: at.address(packed), out: at.address(op.out), values: values as u64 };
    Launch::new("convert.cu", kernel, LaunchShape::blocks(values.div_ceil(VALUES_PER_BLOCK), 256), arguments)
}

pub(super) fn patch(op: &Patch, at: &Bindings) -> Launch {
    #[repr(C)]
    struct Arguments([Matrix; 5], u32, f32);
    let views = [Some(op.x), Some(op.outer), Some(op.inner), op.gain, Some(op.out)];
    let arguments = Arguments(views.map(|view| at.matrix_or_null(view)), op.first_row as u32, op.strength);
    Launch::new("patch.cu", "patch", LaunchShape::per_vec8(op.out), arguments)
}

pub(super) fn rope_table(op: &RopeTable, at: &Bindings) -> Launch {
    let arguments = [op.positions, op.frequencies, op.out].map(|view| at.matrix(view));
    Launch::new("rope.cu", "rope_table", LaunchShape::per_vec8(op.out), arguments)
}

pub(super) fn add_scaled(op: &AddScaled, at: &Bindings) -> Launch {
    #[repr(C)]
    struct Arguments([Matrix; 3], f32);
    let arguments = Arguments([op.x, op.y, op.out].map(|view| at.matrix(view)), op.factor);
    Launch::new("difference.cu", "add_scaled", LaunchShape::per_vec8(op.out), arguments)
}

pub(super) fn distance(op: &Distance, at: &Bindings) -> Launch {
    const WARPS: usize = 8;
    let arguments = [op.x, op.reference, op.out].map(|view| at.matrix(view));
    Launch::new("difference.cu", "row_distance", LaunchShape::blocks(op.x.rows.div_ceil(WARPS), 256), arguments)
}

pub(super) fn euler_step(op: &EulerStep, at: &Bindings) -> Launch {
    #[repr(C)]
    struct Arguments {
        latent: Matrix,
        velocity: Matrix,
        negative: Matrix,
        inpainting: [Matrix; 3],
        step: Address,
        guidance: f32,
    }
    let arguments = Arguments {
        latent: at.matrix(op.latent),
        velocity: at.matrix(op.velocity),
        negative: at.matrix_or_null(op.guidance.map(|(negative, _)| negative)),
        inpainting: op.inpainting.map(|inputs| inputs.views().map(|view| at.matrix(view))).unwrap_or_default(),
        step: at.address(op.step),
        guidance: op.guidance.map_or(1.0, |(_, scale)| scale),
    };
    Launch::new("latent.cu", "euler_step", LaunchShape::per_vec8(op.latent), arguments)
}

pub(super) fn unpatchify(op: &Unpatchify, at: &Bindings) -> Launch {
    #[repr(C)]
    struct Arguments {
        latent: Matrix,
        image: Matrix,
        scale: Address,
        shift: Address,
        width: u32,
    }
    let arguments = Arguments {
        latent: at.matrix(op.latent),
        image: at.matrix(op.out),
        scale: at.address(op.scale),
        shift: at.address(op.shift),
        width: op.width as u32,
    };
    Launch::new("latent.cu", "unpatchify", LaunchShape::per_vec8(op.out.slice_rows(0..op.latent.rows)), arguments)
}
