//! The matrices that `wgmma` and `tcgen05` read from shared memory, as their descriptors lay them out.
//!
//! One instruction is 32 bytes deep in k. Here a "row" is one m of A or one n of B. With `W` the span of the swizzle,
//! the chunk of 16 bytes that holds an element is this far from the start, before its address is swizzled:
//!
//! ```text
//!                                       no swizzle                       swizzled
//! K-major   row r, chunk c of its 2   r / 8 SBO + r % 8 * 16 + c LBO   r / 8 SBO + r % 8 W + 16 c
//! MN-major  k, chunk j of the rows    k / 8 LBO + k % 8 * 16 + j SBO   k / 8 SBO + k % 8 W + 16j % W + 16j / W LBO
//! ```

use super::shared::{CHUNK, SHARED_BASE, SharedMemory, Swizzle};
use crate::exec::mma::{K_BYTES, OperandFormat, RawTile, TILE_BYTES, TILE_N};
use crate::exec::{AsyncToken, Clock, LANES, Outcome};

#[derive(Clone, Copy)]
pub struct MatrixDescriptor {
    format: OperandFormat,
    /// This offset into shared memory wraps if the descriptor points below it.
    start: usize,
    /// These are the leading-dimension byte offset (LBO) and the stride byte offset (SBO).
    leading: usize,
    stride: usize,
    swizzle: Swizzle,
}

/// Both kinds of descriptor have three 14-bit fields, in units of 16 bytes, and a base offset.
const COMMON_FIELDS: u64 = 0x3fff | 0x3fff << 16 | 0x3fff << 32 | 7 << 49;

impl MatrixDescriptor {
    pub fn of_wgmma(descriptor: u64, format: OperandFormat) -> Result<Self, String> {
        Self::new(descriptor, descriptor & !(COMMON_FIELDS | 3 << 62), format)
    }

    pub fn of_tcgen05(descriptor: u64, format: OperandFormat) -> Result<Self, String> {
        // Bit 46 is a version that must be set. Bit 61 would select a swizzle with 32-byte atoms.
        Self::new(descriptor, descriptor & !(COMMON_FIELDS | 3 << 62) ^ 1 << 46, format)
    }

    fn new(descriptor: u64, wrong_bits: u64, format: OperandFormat) -> Result<Self, String> {
        let span = [16, 128, 64, 32][(descriptor >> 62) as usize];
        let field = |first_bit: u32| (descriptor >> first_bit & 0x3fff) as usize * CHUNK;
        // The base offset shifts the pattern of a swizzle, and has no effect without one.
        let wrong_bits = wrong_bits | if span > CHUNK { descriptor & 7 << 49 } else { 0 };
        if wrong_bits != 0 {
            return Err(format!("bits {wrong_bits:#x} of the descriptor {descriptor:#x} are wrong or not implemented"));
        }
        let (start, swizzle) = (field(0).wrapping_sub(SHARED_BASE as usize), Swizzle::spanning(span));
        Ok(Self { format, start, leading: field(16), stride: field(32), swizzle })
    }

    /// Returns the offsets of the chunks that hold the eight rows from `8 * tile`, in ascending k within a row.
    #[inline(always)]
    fn chunks<const N: usize>(&self, tile: usize) -> [usize; N] {
        let (Self { leading, stride, .. }, span) = (*self, self.swizzle.span());
        let along = tile * TILE_N * self.format.element.bytes() / CHUNK * CHUNK;
        // These are the tile's start, and the step to its second chunk in k or to its next eight k.
        let (first, step) = match (self.format.mn_major, span == CHUNK) {
            (false, true) => (tile * stride, leading),
            (false, false) => (tile * stride, CHUNK),
            (true, true) => (along / CHUNK * stride, leading),
            (true, false) => ((along & (span - 1)) + (along >> span.ilog2()) * leading, stride),
        };
        let mut offsets = [self.start.wrapping_add(first); N];
        for (index, offset) in offsets.iter_mut().enumerate() {
            let (spans, steps) = if self.format.mn_major { (index % 8, index / 8) } else { (index / 2, index % 2) };
            *offset = self.swizzle.apply(offset.wrapping_add(spans * span + steps * step));
        }
        offsets
    }
}

/// The loader reads one instruction's operands from the shared memory of one block.
pub struct MatrixLoader<'a> {
    pub name: &'static str,
    pub shared: &'a mut SharedMemory,
    pub clock: &'a Clock,
    pub token: AsyncToken,
    pub lane: usize,
}

impl MatrixLoader<'_> {
    /// Reads as many of a matrix's first rows as `tiles` holds.
    pub fn read(&mut self, matrix: &MatrixDescriptor, tiles: &mut [RawTile]) -> Outcome {
        for (index, RawTile(bytes)) in tiles.iter_mut().enumerate() {
            if matrix.format.mn_major && matrix.format.element.bytes() == 1 {
                // A chunk holds one k of two tiles.
                let mut pairs = [[0; CHUNK]; K_BYTES];
                self.gather(&matrix.chunks::<K_BYTES>(index), &mut pairs)?;
                *bytes = bytemuck::cast(pairs.map(|pair| pair.as_chunks::<TILE_N>().0[index % 2]));
            } else {
                self.gather(&matrix.chunks::<{ TILE_BYTES / CHUNK }>(index), bytes.as_chunks_mut().0)?;
            }
        }
        Ok(())
    }

    /// Reads the first 16 bytes of each of the first 32 rows of a K-major matrix.
    pub fn first_chunks(&mut self, matrix: &MatrixDescriptor) -> Outcome<[[u8; CHUNK]; LANES]> {
        let mut rows = [[0; CHUNK]; LANES];
        for (tile, rows) in rows.chunks_mut(TILE_N).enumerate() {
            let both = matrix.chunks::<{ 2 * TILE_N }>(tile);
            self.gather(&std::array::from_fn::<_, TILE_N, _>(|row| both[2 * row]), rows)?;
        }
        Ok(rows)
    }

    #[inline(always)]
    fn gather(&mut self, offsets: &[usize], values: &mut [[u8; CHUNK]]) -> Outcome {
        let chunks = offsets.iter().copied().zip(values);
        let outcome = self.shared.read_async(chunks, CHUNK, self.token, self.clock, self.lane);
        outcome.map_err(|(offset, hazard)| self.shared.fault(self.name, offset, self.lane % LANES, hazard))
    }
}
