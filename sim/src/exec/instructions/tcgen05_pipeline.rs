//! The pipeline that a warp's `tcgen05.mma` and `tcgen05.cp` instructions share, and `tcgen05.commit`, which awaits it.

use std::ops::Range;

use super::shared::SharedLocation;
use crate::error::Code;
use crate::exec::memory::{Address, MatrixDescriptor, MatrixLoader};
use crate::exec::mma::OperandFormat;
use crate::exec::state::Signal;
use crate::exec::{AsyncQueue, AsyncToken, Fault, Outcome, Reg, WarpContext, each_lane};

/// This is an operation that one thread has issued for the blocks of `ranks`.
pub struct Issued {
    name: &'static str,
    pub ranks: Range<usize>,
    pub token: AsyncToken,
    pub lane: usize,
}

impl Issued {
    pub fn refuse(&self, cause: impl Into<String>) -> Box<Fault> {
        Fault::misuse(self.lane, cause.into())
    }
}

impl WarpContext<'_> {
    /// Adds an operation to the pipeline. Messages call its reads of shared memory `name`.
    pub(super) fn issue_tcgen05(&mut self, name: &'static str, cta_pair: bool, lane: usize) -> Outcome<Issued> {
        self.check_pair(cta_pair)?;
        let (own, token) = (self.blocks.rank(), self.clock.token(AsyncQueue::Tcgen05Mma));
        if cta_pair && own % 2 != 0 {
            return Err(Fault::misuse(
                lane,
                "an MMA or copy of a pair is implemented only from its block of even rank",
            ));
        }
        let ranks = own..own + 1 + usize::from(cta_pair);
        for rank in ranks.clone() {
            self.blocks.check(rank).map_err(|cause| Fault::new(Code::IllegalAddress, lane, cause))?;
            self.blocks.get(rank).outstanding.add(token);
        }
        self.status.mma_issuers |= 1 << lane;
        Ok(Issued { name, ranks, token, lane })
    }

    /// Arrives once at each mbarrier, on behalf of all the MMAs and copies that the thread has issued.
    pub fn commit_mmas(&mut self, mbarrier: Address, cta_mask: Option<Reg>) -> Outcome {
        for lane in each_lane(self.active) {
            let location = self.locate_mbarrier(mbarrier, lane)?;
            // It cannot speak for another lane's MMAs, which hold up the warp's queue until that lane commits.
            self.status.mma_issuers &= !(1 << lane);
            let covered = (self.status.mma_issuers == 0).then(|| self.clock.commit(AsyncQueue::Tcgen05Mma));
            for rank in self.cta_mask(cta_mask, location.rank, lane)? {
                let id = self.find_mbarrier(SharedLocation { rank, ..location }, lane)?;
                self.note_remote_access(rank, lane);
                self.release_to(id, 1 << lane, covered);
                self.signal(id, Signal { arrivals: 1, bytes: 0 }, lane)?;
            }
        }
        Ok(())
    }

    pub(super) fn tcgen05_matrix(&self, reg: Reg, format: OperandFormat, issued: &Issued) -> Outcome<MatrixDescriptor> {
        let descriptor = MatrixDescriptor::of_tcgen05(self.registers.cells::<u64>(reg)[issued.lane], format);
        descriptor.map_err(|cause| issued.refuse(cause))
    }

    pub(super) fn tcgen05_loader(&mut self, issued: &Issued, rank: usize) -> MatrixLoader<'_> {
        let (shared, &Issued { name, token, lane, .. }) = (&mut self.blocks.get(rank).shared, issued);
        MatrixLoader { name, shared, clock: self.clock, token, lane }
    }
}
