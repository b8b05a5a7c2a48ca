//! Block scales in tensor memory: `tcgen05.cp`, which puts them there, and how an MMA finds them.
//!
//! One word holds the scales of a row of A, or of a column of B. Line `i` has its word in column `i / 32` from the
//! address, in lane `i % 32` of every quarter of the lanes. In a pair, each block holds the scales of its own 128 rows
//! of A, and those of all N columns of B.

use std::ops::Range;

use super::tcgen05_pipeline::Issued;
use crate::exec::memory::{Address, LANE_GROUPS, TmemAccess};
use crate::exec::mma::{ElementType, OperandFormat, TILE_M};
use crate::exec::{LANES, Outcome, Reg, WarpContext, each_lane};

/// One copy fills this many columns.
const COPIED_COLUMNS: usize = 4;
const GROUPS_PER_QUARTER: usize = LANES / TILE_M;

/// These are the scales of up to 256 lines, each with its first in the lowest byte.
pub type ScaleWords = [u32; 256];

/// This says where the scales of one operand are.
pub struct ScaleTile {
    first: usize,
    lines: usize,
    /// The MMA uses these bytes of each word.
    bytes: Range<usize>,
}

impl ScaleTile {
    /// Locates the scales of A (side 0) or of B (side 1).
    pub fn at(address: u64, side: usize, lines: usize, bytes: Range<usize>) -> Result<Self, String> {
        // CUTLASS leaves a copy of the descriptor's scale factor ID in the top two bits.
        let address = if address as u32 >> 30 == bytes.start as u32 { address & !(3 << 30) } else { address };
        Ok(Self { first: first_column(address, [COPIED_COLUMNS, 2][side])?, lines, bytes })
    }

    pub fn columns(&self) -> Range<usize> {
        self.first..self.first + self.lines.div_ceil(LANES)
    }
}

/// The ISA gives no alignment, so only those that CUTLASS uses are accepted.
fn first_column(address: u64, alignment: usize) -> Result<usize, String> {
    let (lane, column) = (address as u32 >> 16, address as usize & 0xffff);
    if lane != 0 || !column.is_multiple_of(alignment) {
        let rule = format!("these scales must start at lane 0 and at a multiple of {alignment} columns");
        return Err(format!("{rule}, not at lane {lane}, column {column}"));
    }
    Ok(column)
}

impl WarpContext<'_> {
    /// Runs `tcgen05.cp.32x128b.warpx4`. Each block of a pair copies from its own shared memory.
    pub fn copy_scales(&mut self, target: Address, source: Reg, cta_pair: bool) -> Outcome {
        for lane in each_lane(self.active) {
            let issued = self.issue_tcgen05("tcgen05.cp read", cta_pair, lane)?;
            let source = self.tcgen05_matrix(source, OperandFormat::k_major(ElementType::U8), &issued)?;
            let first =
                first_column(self.addresses(target)[lane], COPIED_COLUMNS).map_err(|cause| issued.refuse(cause))?;
            for rank in issued.ranks.clone() {
                let rows: [[[u32; COPIED_COLUMNS]; TILE_M]; GROUPS_PER_QUARTER] =
                    bytemuck::cast(self.tcgen05_loader(&issued, rank).first_chunks(&source)?);
                let tensor = &mut self.blocks.get(rank).tensor;
                for group in 0..LANE_GROUPS {
                    let columns = first..first + COPIED_COLUMNS;
                    let access = TmemAccess { group, columns, token: issued.token, clock: self.clock, lane };
                    tensor.write(&access, false).map_err(|cause| issued.refuse(cause))?;
                    for (column, cell) in tensor.cells_from(group, first)[..COPIED_COLUMNS].iter_mut().enumerate() {
                        *cell = rows[group % GROUPS_PER_QUARTER].map(|row| row[column]);
                    }
                }
            }
        }
        Ok(())
    }

    /// Reads the scales in one block. The ISA requires the four quarters to hold the same ones.
    pub(super) fn read_scales(&mut self, tile: &ScaleTile, issued: &Issued, rank: usize) -> Outcome<ScaleWords> {
        let (mut words, keep) = ([0; _], u32::MAX >> (32 - 8 * tile.bytes.len()));
        for group in 0..LANE_GROUPS {
            let first_line = group % GROUPS_PER_QUARTER * TILE_M;
            let columns = tile.first..tile.first + tile.lines.saturating_sub(first_line).div_ceil(LANES);
            let access = TmemAccess { group, columns, token: issued.token, clock: self.clock, lane: issued.lane };
            let cells = self.blocks.get(rank).tensor.read(&access).map_err(|cause| issued.refuse(cause))?;
            for (column, cell) in cells.iter().enumerate() {
                let line = LANES * column + first_line;
                let known = &mut words[line..tile.lines.min(line + TILE_M)];
                let found = &cell.map(|word| word >> (8 * tile.bytes.start) & keep)[..known.len()];
                if group < GROUPS_PER_QUARTER {
                    known.copy_from_slice(found);
                } else if known != found {
                    return Err(issued.refuse(format!(
                        "the scales in column {} of tensor memory differ between the quarters of its lanes",
                        tile.first + column
                    )));
                }
            }
        }
        Ok(words)
    }
}
