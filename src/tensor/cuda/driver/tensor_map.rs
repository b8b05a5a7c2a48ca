//! Descriptors of tensors of 16-bit values for the Tensor Memory Accelerator (TMA).

use std::ptr;

use cudarc::driver::sys;

use super::{Context, EncodedMaps, api};
use crate::Result;
use crate::tensor::Address;

/// The values in a row of an operand's box, which fill one span of the 128-byte swizzle.
const BOX_COLS: u32 = 64;
/// Bit 85 of a map lets Blackwell reach this far into a tensor, whatever its size. Drivers up to CUDA 13.1 set it for
/// smaller tensors too, and a copy may then fault. NVIDIA's release notes say to clear it; Hopper ignores it.
const OVERREACH_BYTES: usize = 128 << 10;
const OVERREACH: u64 = 1 << (85 - 64);
const LAST_OVERREACHING_DRIVER: u32 = 13_010;

/// A stack of matrices, called layers. Anything outside it reads as zero.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap {
    pub address: Address,
    pub cols: usize,
    pub rows: usize,
    pub layers: usize,
    /// The number of bytes from one row to the next.
    pub pitch: usize,
    /// The rows and layers of the box that one copy moves.
    pub box_shape: [usize; 2],
    /// This is set only for block scales, to the bytes from one band to the next. A layer is then a band and a row is a
    /// tile, which is copied whole and with no swizzle. Other layers are contiguous.
    pub band_pitch: Option<usize>,
}

impl Context {
    pub fn encode(&self, maps: &[Option<TensorMap>]) -> Result<EncodedMaps> {
        let mut encoded = vec![sys::CUtensorMap { opaque: [0; 16] }; maps.len()];
        for (to, map) in encoded.iter_mut().zip(maps).filter_map(|(to, map)| Some((to, map.as_ref()?))) {
            let sizes = [map.cols, map.rows, map.layers].map(|size| size as u64);
            let layer_pitch = map.band_pitch.unwrap_or(map.pitch * map.rows);
            let strides = [map.pitch, layer_pitch].map(|stride| stride as u64);
            let (box_cols, swizzle) = match map.band_pitch {
                Some(_) => (map.cols as u32, sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE),
                None => (BOX_COLS, sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B),
            };
            let box_shape = [box_cols, map.box_shape[0] as u32, map.box_shape[1] as u32];
            self.bind()?;
            // SAFETY: the arrays are live, and as long as a rank of three calls for. The address is only recorded.
            unsafe {
                call!(cuTensorMapEncodeTiled(
                    to,
                    sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                    3,
                    ptr::without_provenance_mut(map.address as usize),
                    sizes.as_ptr(),
                    strides.as_ptr(),
                    box_shape.as_ptr(),
                    [1; 3].as_ptr(),
                    sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzle,
                    sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                    sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                ))?;
            }
            let span = (map.layers - 1) * layer_pitch + (map.rows - 1) * map.pitch + 2 * map.cols;
            if self.cuda_version <= LAST_OVERREACHING_DRIVER && span < OVERREACH_BYTES {
                to.opaque[1] &= !OVERREACH;
            }
        }
        Ok(EncodedMaps(encoded))
    }
}
