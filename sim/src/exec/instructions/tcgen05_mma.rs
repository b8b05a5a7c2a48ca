//! `tcgen05.mma`, which one thread issues for its block or for a pair of blocks.
//!
//! Column `n` of D is the `n`th column of tensor memory from its address. A in tensor memory is packed into 8 columns.
//!
//! ```text
//! M = 128   row m is lane m
//! M = 64    row m is lane 32 (m / 16) + m % 16, plus the 0 or 16 of the address
//! M = 256   .cta_group::2: each block has 128 rows of A and D, and half of the N rows of B
//! ```

use super::tcgen05_descriptor::{InstructionDescriptor, MmaKind};
use super::tcgen05_pipeline::Issued;
use super::tcgen05_scales::ScaleTile;
use crate::exec::memory::{Address, LANE_GROUPS, TmemAccess};
use crate::exec::mma::block_scales::{Fp4Columns, Fp4Rows, Fp4Scaling};
use crate::exec::mma::{ATile, Accumulators, BTile, K_BYTES, MAX_B_TILES, RawTile, TILE_M, TILE_N, regroup};
use crate::exec::{Outcome, Reg, WarpContext, each_lane};

pub enum Tcgen05OperandA {
    Descriptor(Reg),
    Tensor(Address),
}

pub struct Tcgen05Mma {
    pub kind: MmaKind,
    pub cta_pair: bool,
    pub d: Address,
    pub a: Tcgen05OperandA,
    pub b: Reg,
    pub idesc: Reg,
    /// These are the masks `disable-output-lane`, if they are given.
    pub disabled: Vec<Reg>,
    pub enable_input_d: Reg,
}

/// This is one thread's MMA, with its register operands read.
struct IssuedMma {
    issued: Issued,
    idesc: InstructionDescriptor,
    /// D lies in these lane groups of each block, from this column on.
    groups: Vec<usize>,
    first: usize,
    enable_input_d: bool,
}

impl WarpContext<'_> {
    #[inline(always)]
    pub fn tcgen05_mma(&mut self, op: &Tcgen05Mma) -> Outcome {
        for lane in each_lane(self.active) {
            let mma = self.issue_mma(op, lane)?;
            let IssuedMma { issued, idesc, groups, .. } = &mma;
            let mut a_tiles = vec![ATile::default(); issued.ranks.len() * groups.len()];
            for (rank, a_tiles) in issued.ranks.clone().zip(a_tiles.chunks_mut(groups.len())) {
                self.read_a(&op.a, &mma, rank, a_tiles)?;
            }
            self.claim_d(&mma)?;

            let accumulation = self.accumulation(idesc.accumulation, idesc.formats);
            let (mut raw, mut tile) = ([RawTile::EMPTY; MAX_B_TILES], BTile::default());
            for (index, raw) in self.read_b(op.b, &mma, &mut raw)?.iter().enumerate() {
                tile.fill(raw, idesc.formats[1]);
                for (rank, a_tiles) in issued.ranks.clone().zip(a_tiles.chunks(groups.len())) {
                    for (a_tile, &group) in a_tiles.iter().zip(groups) {
                        a_tile.multiply(&tile, accumulation, self.tile_of_d(&mma, rank, group, index));
                    }
                }
            }
        }
        Ok(())
    }

    /// Runs a block-scaled MMA. The `scales` of A come first, and then those of B.
    #[inline(always)]
    pub fn tcgen05_fp4_mma(&mut self, op: &Tcgen05Mma, scaling: Fp4Scaling, scales: [Address; 2]) -> Outcome {
        for lane in each_lane(self.active) {
            let mma = self.issue_mma(op, lane)?;
            let IssuedMma { issued, idesc, .. } = &mma;
            let Tcgen05OperandA::Descriptor(a) = op.a else {
                return Err(issued.refuse("an FP4 A in tensor memory is not implemented"));
            };
            let a = self.tcgen05_matrix(a, idesc.formats[0], issued)?;
            let a_scales = self.scale_tile(&mma, scaling, scales, 0)?;
            let b_scales = self.scale_tile(&mma, scaling, scales, 1)?;
            self.claim_d(&mma)?;

            let (mut raw_a, mut raw_b) = ([RawTile::EMPTY; 2 * LANE_GROUPS], [RawTile::EMPTY; MAX_B_TILES]);
            let raw_b = self.read_b(op.b, &mma, &mut raw_b)?;
            for rank in issued.ranks.clone() {
                self.tcgen05_loader(issued, rank).read(&a, &mut raw_a)?;
                let of_rows = self.read_scales(&a_scales, issued, rank)?;
                let of_columns = self.read_scales(&b_scales, issued, rank)?;
                for (group, [upper, lower]) in raw_a.as_chunks().0.iter().enumerate() {
                    let words = regroup::words_of_rows(&bytemuck::cast([upper.0, lower.0]));
                    let a = Fp4Rows { words, scales: of_rows.as_chunks().0[group] };
                    for (index, (raw, &scales)) in raw_b.iter().zip(of_columns.as_chunks().0).enumerate() {
                        let b = Fp4Columns { words: bytemuck::cast(raw.0), scales };
                        scaling.multiply(&a, &b, self.tile_of_d(&mma, rank, group, index));
                    }
                }
            }
        }
        Ok(())
    }

    fn issue_mma(&mut self, op: &Tcgen05Mma, lane: usize) -> Outcome<IssuedMma> {
        let issued = self.issue_tcgen05("tcgen05.mma read", op.cta_pair, lane)?;
        let (value, refuse) = (|reg: Reg| self.registers.cells::<u32>(reg)[lane], |cause| issued.refuse(cause));
        if op.disabled.iter().any(|&mask| value(mask) != 0) {
            return Err(issued.refuse("disabling output lanes is not implemented"));
        }
        let idesc = InstructionDescriptor::decode(value(op.idesc), op.kind, op.cta_pair).map_err(refuse)?;
        let (groups, first) = idesc.locate(self.addresses(op.d)[lane]).map_err(refuse)?;
        let enable_input_d = value(op.enable_input_d) != 0;
        self.counters.tcgen05_mma += 1;
        Ok(IssuedMma { issued, idesc, groups, first, enable_input_d })
    }

    fn claim_d(&mut self, mma: &IssuedMma) -> Outcome {
        let (&Issued { token, lane, .. }, columns) = (&mma.issued, mma.first..mma.first + mma.idesc.n);
        for rank in mma.issued.ranks.clone() {
            for &group in &mma.groups {
                let access = TmemAccess { group, columns: columns.clone(), token, clock: self.clock, lane };
                let claimed = self.blocks.get(rank).tensor.write(&access, mma.enable_input_d);
                claimed.map_err(|cause| mma.issued.refuse(cause))?;
            }
        }
        Ok(())
    }

    /// Returns eight columns of D, which are cleared if the MMA does not add to them.
    #[inline(always)]
    fn tile_of_d(&mut self, mma: &IssuedMma, rank: usize, group: usize, index: usize) -> &mut Accumulators {
        let acc = &mut self.blocks.get(rank).tensor.cells_from(group, mma.first).as_chunks_mut().0[index];
        if !mma.enable_input_d {
            *acc = Accumulators::default();
        }
        acc
    }

    #[inline(always)]
    fn read_a(&mut self, a: &Tcgen05OperandA, mma: &IssuedMma, rank: usize, a_tiles: &mut [ATile]) -> Outcome {
        let (issued @ &Issued { token, lane, .. }, format) = (&mma.issued, mma.idesc.formats[0]);
        let refuse = |cause| issued.refuse(cause);
        match *a {
            Tcgen05OperandA::Descriptor(descriptor) => {
                let a = self.tcgen05_matrix(descriptor, format, issued)?;
                let mut raw = [RawTile::EMPTY; 2 * LANE_GROUPS];
                self.tcgen05_loader(issued, rank).read(&a, &mut raw[..2 * a_tiles.len()])?;
                for (a_tile, halves) in a_tiles.iter_mut().zip(raw.chunks(2)) {
                    a_tile.load_tiles(halves, format);
                }
            }
            Tcgen05OperandA::Tensor(_) if format.mn_major => {
                return Err(issued.refuse("A in tensor memory must be K-major"));
            }
            Tcgen05OperandA::Tensor(address) => {
                let (groups, first) = mma.idesc.locate(self.addresses(address)[lane]).map_err(refuse)?;
                for (group, a_tile) in groups.into_iter().zip(a_tiles) {
                    let access =
                        TmemAccess { group, columns: first..first + K_BYTES / 4, token, clock: self.clock, lane };
                    let cells = self.blocks.get(rank).tensor.read(&access).map_err(refuse)?;
                    a_tile.load_words(format, |row, word| cells[word][row]);
                }
            }
        }
        Ok(())
    }

    /// Reads B into the start of `raw`, with an equal share from each block.
    fn read_b<'r>(&mut self, b: Reg, mma: &IssuedMma, raw: &'r mut [RawTile]) -> Outcome<&'r [RawTile]> {
        let IssuedMma { issued, idesc, .. } = mma;
        let (b, raw) = (self.tcgen05_matrix(b, idesc.formats[1], issued)?, &mut raw[..idesc.n / TILE_N]);
        for (rank, share) in issued.ranks.clone().zip(raw.chunks_mut(idesc.n / TILE_N / issued.ranks.len())) {
            self.tcgen05_loader(issued, rank).read(&b, share)?;
        }
        Ok(raw)
    }

    /// Locates the scales of A (side 0) or of B (side 1).
    fn scale_tile(
        &self,
        mma: &IssuedMma,
        scaling: Fp4Scaling,
        scales: [Address; 2],
        side: usize,
    ) -> Outcome<ScaleTile> {
        let IssuedMma { issued, idesc, first, .. } = mma;
        let (lines, byte) = ([LANE_GROUPS * TILE_M, idesc.n][side], idesc.scale_bytes[side]);
        let tile = ScaleTile::at(self.addresses(scales[side])[issued.lane], side, lines, byte..byte + scaling.count());
        let tile = tile.map_err(|cause| issued.refuse(cause))?;
        let columns = tile.columns();
        if columns.start < first + idesc.n && *first < columns.end {
            return Err(issued.refuse(format!("the scales in columns {columns:?} overlap the accumulator")));
        }
        Ok(tile)
    }
}
