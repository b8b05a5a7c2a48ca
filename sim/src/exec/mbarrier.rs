//! mbarriers: counters in shared memory whose phase ends when every arrival and every expected byte has come.
//!
//! Their state is kept beside the memory, whose eight bytes are only marked as taken. A copy reports its bytes as soon
//! as it is issued; what it wrote carries the ticket of that phase, and so stays out of reach until a wait has seen it.

use super::access::Access;
use super::block::{Awaited, Block, Site};
use super::history::State;
use super::ordering::{Clock, Horizon, MAX_MBARRIERS, Queue, Stamp, Ticket};
use super::{Address, Counters, Fault, LANES, Machine, Mask, Outcome, Reg, each_lane, mask_of};
use crate::error::Code;

const BYTES: usize = 8;
/// The limit of the arrival count, and of the tx-count in either direction.
const MAX_COUNT: u32 = (1 << 20) - 1;

#[derive(Default)]
struct Mbarrier {
    offset: usize,
    /// `None` once it has been invalidated.
    initialised: Option<Stamp>,
    expected: u32,
    pending: u32,
    /// The tx-count: bytes that are expected and have not come.
    bytes: i64,
    phase: u32,
    /// The phases that have ended at this address. Unlike `phase` it survives an `init`, as old tickets do.
    turns: u32,
    /// What all arrivals have handed on, and what of that a wait receives.
    gathered: Horizon,
    completed: Horizon,
}

/// Those of one block.
pub struct Mbarriers {
    all: Vec<Mbarrier>,
    rank: usize,
    cluster_size: usize,
}

/// One step towards the end of a phase.
#[derive(Clone, Copy, Default)]
pub(super) struct Signal {
    pub arrivals: u32,
    /// Positive for bytes to expect, and negative for those that have come.
    pub bytes: i64,
}

/// A live mbarrier that the warp may use.
#[derive(Clone, Copy)]
pub(super) struct Found {
    pub rank: usize,
    index: usize,
}

impl Mbarriers {
    pub fn new(rank: usize, cluster_size: usize) -> Self {
        Self { all: Vec::new(), rank, cluster_size }
    }

    pub fn reset(&mut self) {
        self.all.clear();
    }

    pub fn describe(&self, offset: usize) -> String {
        let Some(index) = self.position(offset) else { return "which does not exist".into() };
        let Mbarrier { phase, pending, expected, bytes, .. } = self.all[index];
        format!("whose phase {phase} lacks {pending} of {expected} arrivals and has a tx-count of {bytes}")
    }

    fn position(&self, offset: usize) -> Option<usize> {
        self.all.iter().position(|barrier| barrier.offset == offset)
    }

    /// Numbers the mbarriers of a cluster.
    fn owner(&self, index: usize) -> usize {
        index * self.cluster_size + self.rank
    }

    fn ticket(&self, index: usize) -> Ticket {
        Ticket::new(Queue::Mbarrier, self.owner(index), self.all[index].turns + 1)
    }

    fn initialise(&mut self, offset: usize, count: u32, now: Stamp) -> Result<(), String> {
        let index = self.position(offset).unwrap_or(self.all.len());
        if !(1..=MAX_COUNT).contains(&count) {
            return Err(format!("an mbarrier cannot expect {count} arrivals"));
        } else if self.owner(index) >= MAX_MBARRIERS {
            return Err(format!("more than {MAX_MBARRIERS} mbarriers in a cluster are not implemented"));
        }
        self.all.resize_with(self.all.len().max(index + 1), Mbarrier::default);
        let (initialised, turns) = (Some(now), self.all[index].turns + 1);
        self.all[index] =
            Mbarrier { offset, initialised, expected: count, pending: count, turns, ..Default::default() };
        Ok(())
    }

    fn find(&self, offset: usize, clock: &Clock, lane: usize) -> Result<usize, String> {
        let live = self.position(offset).and_then(|index| Some((index, self.all[index].initialised?)));
        match live {
            None => Err("no mbarrier is initialised there".into()),
            Some((index, init)) if clock.orders(init, clock.stamp(lane)) => Ok(index),
            Some((_, init)) => Err(format!("it races with the mbarrier.init by {init}; a barrier is missing")),
        }
    }
}

impl Block {
    fn signal(&mut self, index: usize, signal: Signal, counters: &mut Counters) -> Result<(), String> {
        let (ticket, barrier) = (self.mbarriers.ticket(index), &mut self.mbarriers.all[index]);
        let (arrivals, pending) = (signal.arrivals, barrier.pending);
        barrier.bytes += signal.bytes;
        if barrier.bytes.unsigned_abs() > MAX_COUNT.into() {
            return Err(format!("the mbarrier's tx-count overflows: {} is beyond 2^20 - 1", barrier.bytes));
        }
        barrier.pending = pending.checked_sub(arrivals).ok_or_else(|| {
            format!("the mbarrier's arrival count underflows: {arrivals} arrive, and its phase lacks only {pending}")
        })?;
        if barrier.pending == 0 && barrier.bytes == 0 {
            barrier.gathered.over.add(ticket);
            barrier.completed.join(&barrier.gathered);
            (barrier.pending, barrier.phase, barrier.turns) = (barrier.expected, barrier.phase + 1, barrier.turns + 1);
            self.wakeups += 1;
            counters.mbarrier_phases += 1;
        }
        Ok(())
    }
}

/// How a wait names the phase that it wants to be over.
#[derive(Clone, Copy)]
pub enum Phase {
    /// Only its lowest bit counts: compilers flip it with `not`.
    Parity(Reg),
    /// What an `arrive` returned.
    Token(Reg),
}

impl Machine<'_> {
    pub fn initialise_mbarrier(&mut self, address: Address, count: Reg) -> Outcome {
        for lane in each_lane(self.active) {
            let (access, count) = (self.mbarrier_access(address, lane), self.registers.cells::<u32>(count)[lane]);
            self.write_shared::<BYTES>(access, &u64::from(count).to_le_bytes(), State::Mbarrier, lane)?;
            let offset = self.site(access, BYTES)?.offset;
            let outcome = self.blocks.own.mbarriers.initialise(offset, count, self.clock.stamp(lane));
            outcome.map_err(|cause| Fault::misuse(lane, cause))?;
        }
        Ok(())
    }

    pub fn invalidate_mbarrier(&mut self, address: Address) -> Outcome {
        self.each_mbarrier(address, |machine, found, lanes| {
            let lane = lanes.trailing_zeros() as usize;
            machine.blocks.get(found.rank).mbarriers.all[found.index].initialised = None;
            machine.write_shared::<BYTES>(machine.mbarrier_access(address, lane), &[0; BYTES], State::Unwritten, lane)
        })
    }

    /// Each lane expects `bytes` more and then arrives `count` times. Returns the phases in which they did.
    pub fn arrive(&mut self, address: Address, count: Option<Reg>, bytes: Option<Reg>) -> Outcome<[u64; LANES]> {
        let mut tokens = [0; LANES];
        self.each_mbarrier(address, |machine, found, lanes| {
            machine.visit(found.rank, lanes.ilog2() as usize);
            if count.is_some() {
                machine.release_to(found, lanes, None);
            }
            for lane in each_lane(lanes) {
                let [arrivals, bytes] =
                    [count, bytes].map(|reg| reg.map_or(0, |reg| machine.registers.cells::<u32>(reg)[lane]));
                if count.is_some() && arrivals == 0 {
                    return Err(Fault::misuse(lane, "an arrival's count cannot be 0"));
                }
                tokens[lane] = machine.blocks.get(found.rank).mbarriers.all[found.index].phase.into();
                machine.signal(found, Signal { arrivals, bytes: bytes.into() }, lane)?;
            }
            Ok(())
        })?;
        Ok(tokens)
    }

    /// `cp.async.mbarrier.arrive`: the lanes' copies now belong to the barrier's phase, and no longer to a group.
    pub fn arrive_after_copies(&mut self, address: Address, arrivals: u32) -> Outcome {
        self.each_mbarrier(address, |machine, found, lanes| {
            machine.release_to(found, lanes, None);
            for lane in each_lane(lanes) {
                let ticket = machine.phase_ticket(found);
                machine.hand_copies_to(ticket, lane);
                machine.signal(found, Signal { arrivals, bytes: 0 }, lane)?;
            }
            Ok(())
        })
    }

    /// `test_wait` and `try_wait`, which block until their phase is over or nothing else can run.
    pub fn wait_for_phase(&mut self, address: Address, phase: Phase, done: Reg) -> Outcome {
        let (Phase::Parity(reg) | Phase::Token(reg)) = phase;
        let (wanted, mut over, mut awaited) = (self.registers.widened(reg), 0, None);
        self.each_mbarrier(address, |machine, found, lanes| {
            if found.rank != machine.blocks.rank() {
                return Err(machine.misuse("only a block's own mbarriers can be waited for"));
            }
            let mbarriers = &machine.blocks.own.mbarriers;
            let barrier = &mbarriers.all[found.index];
            let present = u64::from(barrier.phase);
            let passing = lanes
                & match phase {
                    Phase::Parity(_) => mask_of(|lane| wanted[lane] % 2 != present % 2),
                    Phase::Token(_) => mask_of(|lane| wanted[lane] < present),
                };
            if passing != 0 {
                // A parity also matches while the phase before the wanted one lasts, so that must be known to be over.
                let before = Ticket::new(Queue::Mbarrier, mbarriers.owner(found.index), barrier.turns - 1);
                if matches!(phase, Phase::Parity(_)) && present >= 2 && !machine.clock.outlasts(before) {
                    return Err(
                        machine.misuse("the wait may pass two phases early; a wait for the one between is missing")
                    );
                }
                machine.clock.horizon.join(&barrier.completed);
            }
            over |= passing;
            awaited = awaited.or((passing != lanes).then_some(Awaited::Phase(barrier.offset)));
            Ok(())
        })?;
        if awaited.is_some() && !std::mem::take(&mut self.time_is_up) {
            self.awaited = awaited;
        } else {
            self.registers.write(done, &std::array::from_fn(|lane| over >> lane & 1), self.active);
        }
        Ok(())
    }

    pub(super) fn mbarrier_site(&mut self, address: Address, lane: usize) -> Outcome<Site> {
        self.site(self.mbarrier_access(address, lane), BYTES)
    }

    pub(super) fn find_mbarrier(&mut self, Site { rank, offset }: Site, lane: usize) -> Outcome<Found> {
        self.blocks.check(rank).map_err(|cause| Fault::new(Code::IllegalAddress, lane, cause))?;
        let Block { mbarriers, shared, .. } = self.blocks.get(rank);
        let refuse = |cause| Fault::misuse(lane, format!("mbarrier at {:#x}: {cause}", shared.address_of(offset)));
        Ok(Found { rank, index: mbarriers.find(offset, self.clock, lane).map_err(refuse)? })
    }

    /// The ticket of the barrier's present phase.
    pub(super) fn phase_ticket(&mut self, found: Found) -> Ticket {
        self.blocks.get(found.rank).mbarriers.ticket(found.index)
    }

    /// Those who see the present phase end will come after all that `lanes` have done, and after `operation`.
    pub(super) fn release_to(&mut self, found: Found, lanes: Mask, operation: Option<Ticket>) {
        let gathered = &mut self.blocks.get(found.rank).mbarriers.all[found.index].gathered;
        self.clock.release(lanes, gathered);
        gathered.over.add(operation.unwrap_or_default());
    }

    pub(super) fn signal(&mut self, found: Found, signal: Signal, lane: usize) -> Outcome {
        let outcome = self.blocks.get(found.rank).signal(found.index, signal, self.counters);
        outcome.map_err(|cause| Fault::misuse(lane, cause))
    }

    fn mbarrier_access(&self, address: Address, lane: usize) -> Access {
        self.shared_access("mbarrier access", address, lane, BYTES)
    }

    /// Calls `action` for each mbarrier that the active lanes address, with the lanes that do.
    fn each_mbarrier(&mut self, at: Address, mut action: impl FnMut(&mut Self, Found, Mask) -> Outcome) -> Outcome {
        let (addresses, mut remaining) = (self.addresses(at), self.active);
        while remaining != 0 {
            // The highest lane is the least likely to be the one that initialised it.
            let lane = remaining.ilog2() as usize;
            let lanes = remaining & mask_of(|other| addresses[other] == addresses[lane]);
            let site = self.mbarrier_site(at, lane)?;
            let found = self.find_mbarrier(site, lane)?;
            action(self, found, lanes)?;
            remaining &= !lanes;
        }
        Ok(())
    }
}
