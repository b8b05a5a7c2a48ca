//! How a warp's instructions address shared memory: its block's own, and that of the others in its cluster.

use super::access::{Access, Addresses, window};
use super::history::State;
use super::ordering::{Clock, WHOLE_WARP};
use super::shared::{RANK_SHIFT, SharedMemory};
use super::{Address, Fault, LANES, Machine, Mask, Outcome, Reg, Words, each_lane, mask_of};
use crate::error::Code;
use crate::ptx::Space;

/// A warp's `ld.shared`. As arguments the memory and the clock are known not to alias, which keeps the loop tight.
#[inline(never)]
pub(super) fn read_lanes<const N: usize>(
    shared: &mut SharedMemory,
    clock: &Clock,
    at: &Addresses,
    lanes: Mask,
    out: &mut [[u8; 16]; LANES],
) -> Outcome {
    for access in Access::each("read", Space::Shared, at, lanes, N) {
        match shared.read::<N>(access.offset_in(shared)?, clock, access.lane) {
            Ok(bytes) => out[access.lane][..N].copy_from_slice(bytes),
            Err(hazard) => return Err(access.fails(Code::LaunchFailed, hazard)),
        }
    }
    Ok(())
}

/// A warp's `st.shared`.
#[inline(never)]
pub(super) fn write_lanes<const N: usize>(
    shared: &mut SharedMemory,
    clock: &Clock,
    at: &Addresses,
    lanes: Mask,
    values: &[[u8; 16]; LANES],
) -> Outcome {
    for access in Access::each("write", Space::Shared, at, lanes, N) {
        let (offset, value) = (access.offset_in(shared)?, &values[access.lane]);
        if let Err(hazard) = shared.write::<N>(offset, value, State::Written, clock, access.lane) {
            return Err(access.fails(Code::LaunchFailed, hazard));
        }
    }
    Ok(())
}

impl Machine<'_> {
    /// Reads the 16-byte rows that the first `rows` lanes address, for `ldmatrix`.
    #[inline(always)]
    pub fn load_rows(&mut self, address: Address, rows: usize, out: &mut Words) -> Outcome {
        let addresses = self.row_addresses(address, rows);
        for lane in 0..rows.min(LANES) {
            let access = Access { verb: "read", space: Space::Shared, lane, address: addresses[lane], bytes: 16 };
            out[lane] = bytemuck::pod_read_unaligned(self.read_shared::<16>(access, WHOLE_WARP)?);
        }
        Ok(())
    }

    /// Writes the 16-byte rows that the first `rows` lanes address, for `stmatrix`.
    pub fn store_rows(&mut self, address: Address, rows: usize, values: &Words) -> Outcome {
        let addresses = self.row_addresses(address, rows);
        for access in Access::each("write", Space::Shared, &addresses, mask_of(|lane| lane < rows), 16) {
            self.write_shared::<16>(access, bytemuck::bytes_of(&values[access.lane]), State::Written, WHOLE_WARP)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn row_addresses(&mut self, mut address: Address, rows: usize) -> Addresses {
        if address.space.is_none() {
            address.offset = address.offset.wrapping_sub_unsigned(window(Space::Shared));
        }
        let addresses = self.addresses(address);
        self.count_shared(&addresses, Mask::MAX >> (LANES - rows), 16);
        addresses
    }

    #[inline(always)]
    fn read_shared<const N: usize>(&mut self, access: Access, by: usize) -> Outcome<&[u8]> {
        let offset = access.offset_in(&self.blocks.own.shared)?;
        match self.blocks.own.shared.read::<N>(offset, self.clock, by) {
            Ok(bytes) => Ok(bytes),
            Err(hazard) => Err(access.fails(Code::LaunchFailed, hazard)),
        }
    }

    #[inline(always)]
    pub(super) fn write_shared<const N: usize>(
        &mut self,
        access: Access,
        value: &[u8],
        state: State,
        by: usize,
    ) -> Outcome {
        let offset = access.offset_in(&self.blocks.own.shared)?;
        match self.blocks.own.shared.write::<N>(offset, value, state, self.clock, by) {
            Ok(()) => Ok(()),
            Err(hazard) => Err(access.fails(Code::LaunchFailed, hazard)),
        }
    }

    /// Reads through `.shared::cluster`.
    #[inline(never)]
    pub(super) fn read_cluster<const N: usize>(&mut self, access: Access, out: &mut [u8]) -> Outcome {
        let site = self.site(access, N)?;
        self.visit(site.rank, access.lane);
        let bytes = self.blocks.get(site.rank).shared.read::<N>(site.offset, self.clock, access.lane);
        out[..N].copy_from_slice(bytes.map_err(|hazard| access.fails(Code::LaunchFailed, hazard))?);
        Ok(())
    }

    /// Writes through `.shared::cluster`.
    #[inline(never)]
    pub(super) fn write_cluster<const N: usize>(&mut self, access: Access, value: &[u8]) -> Outcome {
        let site = self.site(access, N)?;
        self.visit(site.rank, access.lane);
        let shared = &mut self.blocks.get(site.rank).shared;
        let outcome = shared.write::<N>(site.offset, value, State::Written, self.clock, access.lane);
        outcome.map_err(|hazard| access.fails(Code::LaunchFailed, hazard))
    }

    /// One lane's operand of an instruction that reaches only shared memory, even through a generic address.
    pub(super) fn shared_access(&self, verb: &'static str, at: Address, lane: usize, bytes: usize) -> Access {
        let address = self.addresses(at)[lane];
        match at.space {
            Some(space) => Access { verb, space, lane, address, bytes },
            None => {
                let address = address.wrapping_sub(window(Space::Shared));
                Access { verb, space: Space::Cluster, lane, address, bytes }
            }
        }
    }

    /// `mapa`: the same place in the block of another rank.
    pub fn map_to_rank(&mut self, d: Reg, address: Reg, rank: Reg) -> Outcome {
        let (mut addresses, ranks) = (self.registers.widened(address), self.registers.widened(rank));
        for lane in each_lane(self.active) {
            if ranks[lane] >= self.launch.cluster_size() as u64 {
                return Err(Fault::misuse(lane, format!("the cluster has no block of rank {}", ranks[lane])));
            }
            addresses[lane] = addresses[lane] & !(0xff << RANK_SHIFT) | ranks[lane] << RANK_SHIFT;
        }
        self.registers.write_narrowed(d, &addresses, self.active);
        Ok(())
    }
}
