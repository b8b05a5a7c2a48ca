//! `wgmma.mma_async`. Each warp of a warpgroup computes its own 16 rows, and waits only for those.
//!
//! Fragments are those of [`crate::exec::mma::fragments`]: A is one of them, and D is one for every 8 columns.

use crate::exec::memory::{MatrixDescriptor, MatrixLoader};
use crate::exec::mma::{ATile, Accumulation, Accumulators, BTile, MAX_B_TILES, OperandFormat, RawTile, regroup};
use crate::exec::state::{OperandRole, Slot};
use crate::exec::{ALL_LANES, AsyncQueue, Outcome, Reg, WARPGROUP, WHOLE_WARP, WarpContext};

pub struct Wgmma {
    pub d: Vec<Reg>,
    pub d_slots: Vec<Slot>,
    pub a: WgmmaOperandA,
    pub b: Reg,
    /// The format of A comes first, and then that of B.
    pub formats: [OperandFormat; 2],
    pub accumulation: Accumulation,
    /// The predicate `scale-d` says whether to add to D or to replace it.
    pub scale_d: Reg,
}

pub enum WgmmaOperandA {
    Descriptor(Reg),
    Fragment(Vec<Reg>, Vec<Slot>),
}

impl WarpContext<'_> {
    #[inline(always)]
    pub fn wgmma(&mut self, op: &Wgmma) -> Outcome {
        let token = self.clock.token(AsyncQueue::Wgmma);
        let (b, scale_d) = (self.matrix(op.b, op.formats[1])?, self.uniform(op.scale_d)? != 0);
        self.reserve_registers(&op.d_slots, OperandRole::Accumulator(2 * op.d.len() as u16), token)?;
        let (mut a_tile, accumulation) = (ATile::default(), self.accumulation(op.accumulation, op.formats));
        let a = match &op.a {
            WgmmaOperandA::Descriptor(descriptor) => Some(self.matrix(*descriptor, op.formats[0])?),
            WgmmaOperandA::Fragment(a, slots) => {
                self.reserve_registers(slots, OperandRole::AFragment, token)?;
                let a = [a[0], a[1], a[2], a[3]].map(|reg| self.registers.cells::<u32>(reg));
                a_tile.load_fragment(op.formats[0], a);
                None
            }
        };

        let (quarter, block) = (self.warp_in_block() % WARPGROUP, &mut *self.blocks.own);
        block.outstanding.add(token);
        let mut loader =
            MatrixLoader { name: "wgmma read", shared: &mut block.shared, clock: self.clock, token, lane: WHOLE_WARP };
        let (mut raw, mut tile) = ([RawTile::EMPTY; MAX_B_TILES], BTile::default());
        if let Some(a) = a {
            // The ISA does not say which warp reads which rows, so all 64 must be safe for each to read.
            loader.read(&a, &mut raw[..2 * WARPGROUP])?;
            a_tile.load_tiles(&raw[2 * quarter..], op.formats[0]);
        }
        loader.read(&b, &mut raw[..op.d.len() / 4])?;
        for (raw, d) in raw.iter().zip(op.d.as_chunks::<4>().0) {
            tile.fill(raw, op.formats[1]);
            let cells = |index: usize| self.registers.cells::<u32>(d[index]);
            let mut acc = if scale_d {
                regroup::accumulators([cells(0), cells(1), cells(2), cells(3)])
            } else {
                Accumulators::default()
            };
            a_tile.multiply(&tile, accumulation, &mut acc);
            for (&reg, values) in d.iter().zip(&regroup::fragment(&acc)) {
                self.registers.write(reg, values, ALL_LANES);
            }
        }
        self.status.wgmmas += 1;
        self.counters.wgmma += 1;
        Ok(())
    }

    pub fn commit_wgmmas(&mut self) {
        self.clock.commit(AsyncQueue::Wgmma);
    }

    pub fn wait_for_wgmmas(&mut self, newest: u32) {
        self.clock.wait(AsyncQueue::Wgmma, newest);
    }

    fn matrix(&self, descriptor: Reg, format: OperandFormat) -> Outcome<MatrixDescriptor> {
        MatrixDescriptor::of_wgmma(self.uniform(descriptor)?, format).map_err(|cause| self.misuse(cause))
    }
}
