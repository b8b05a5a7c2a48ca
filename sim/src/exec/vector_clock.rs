//! Decides which accesses to on-chip memory happen before which, with a vector clock over the warps of a cluster.
//!
//! A warp's own entry ticks whenever it synchronises, with itself or with others. A barrier hands the entries of all
//! who arrive to all who wait. An earlier access is then ordered before the present one if the same thread made it,
//! or if its tick is older than the one known for its warp.
//!
//! An asynchronous operation does its work when it is issued, and leaves an [`AsyncToken`] on what it touched. The
//! clock has an entry for each [`AsyncQueue`] too, which only the proper wait advances and barriers then pass on. So an
//! operation counts as running for as long as hardware could be running it, whatever order the warps run in.

use std::fmt;

use super::registers::{ALL_LANES, LANES, Mask};

/// A cluster has at most this many warps. They are numbered through it, block after block.
pub const MAX_WARPS: usize = 64;
const LANE_BITS: u32 = 6;
/// A clock advances by this step. The bits below it name the warp and the lane.
const TICK: u32 = (MAX_WARPS as u32) << LANE_BITS;
/// A token's sequence number advances by this step. The bits below it name the queue and its owner.
const SEQUENCE_STEP: u32 = 1 << 11;
pub const MAX_MBARRIERS: usize = SEQUENCE_STEP as usize / AsyncQueue::ALL.len();

/// This stands for the lane in instructions that a warp performs as one, such as `ldmatrix`.
pub const WHOLE_WARP: usize = LANES;

/// A timestamp says who made an access and when, as `tick | warp | lane`. The default is before everything.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Timestamp(u32);

impl Timestamp {
    #[inline(always)]
    pub fn warp(self) -> usize {
        (self.0 >> LANE_BITS) as usize % MAX_WARPS
    }

    /// Returns the token that [`AsyncToken::as_stamp`] put here.
    #[inline(always)]
    pub fn as_token(self) -> AsyncToken {
        AsyncToken(self.0)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 as usize % (1 << LANE_BITS) {
            WHOLE_WARP => write!(f, "warp {}", self.warp()),
            lane => write!(f, "warp {} lane {lane}", self.warp()),
        }
    }
}

/// The operations in one queue are known to complete in order. Each warp has a queue of every kind but the last.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AsyncQueue {
    Wgmma,
    BulkStore,
    /// This queue also holds `tcgen05.cp`.
    Tcgen05Mma,
    Tcgen05Ld,
    Tcgen05St,
    /// This queue holds the phases of one mbarrier, and with them the copies that signal it.
    Mbarrier,
}

impl AsyncQueue {
    const ALL: [Self; 6] =
        [Self::Wgmma, Self::BulkStore, Self::Tcgen05Mma, Self::Tcgen05Ld, Self::Tcgen05St, Self::Mbarrier];
}

/// A token names a group of operations, as `sequence | owner and queue`. Sequence 0 is complete from the start.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct AsyncToken(u32);

impl AsyncToken {
    pub fn new(queue: AsyncQueue, owner: usize, sequence: u32) -> Self {
        let sequence =
            sequence.checked_mul(SEQUENCE_STEP).expect("a block waited for one queue over two million times");
        Self(sequence | (owner * AsyncQueue::ALL.len() + queue as usize) as u32)
    }

    /// Lets a token stand where a record has room only for a stamp.
    pub fn as_stamp(self) -> Timestamp {
        Timestamp(self.0)
    }

    pub fn queue(self) -> AsyncQueue {
        AsyncQueue::ALL[self.entry() % AsyncQueue::ALL.len()]
    }

    pub fn shares_queue_with(self, other: Self) -> bool {
        self.entry() == other.entry()
    }

    #[inline(always)]
    fn entry(self) -> usize {
        (self.0 % SEQUENCE_STEP) as usize
    }

    #[inline(always)]
    fn sequence(self) -> u32 {
        self.0 / SEQUENCE_STEP
    }
}

/// Says that the operation may be unfinished, and which wait would settle it.
impl fmt::Display for AsyncToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let warp = self.entry() / AsyncQueue::ALL.len();
        let (operation, wait) = match self.queue() {
            AsyncQueue::Wgmma => ("wgmma", "wgmma.wait_group"),
            AsyncQueue::BulkStore => ("TMA store", "cp.async.bulk.wait_group"),
            AsyncQueue::Tcgen05Mma => ("tcgen05.cp or tcgen05.mma", "wait on the mbarrier of its tcgen05.commit"),
            AsyncQueue::Tcgen05Ld => ("tcgen05.ld", "tcgen05.wait::ld"),
            AsyncQueue::Tcgen05St => ("tcgen05.st", "tcgen05.wait::st"),
            AsyncQueue::Mbarrier => {
                return write!(f, "an asynchronous copy may still be in flight; a wait on its mbarrier is missing");
            }
        };
        write!(f, "a {operation} by warp {warp} may still be running; a {wait}, or a barrier after it, is missing")
    }
}

/// A vector clock stands for a set of accesses and operations, and for everything that came before them.
#[derive(Clone)]
pub struct VectorClock {
    /// This holds, for each warp, the first timestamp that is not in the set.
    warps: [u32; MAX_WARPS],
    /// This holds, for each queue, the last sequence number in the set. It stays empty if a kernel has no queues.
    sequences: Vec<u32>,
}

impl Default for VectorClock {
    fn default() -> Self {
        Self { warps: [TICK; MAX_WARPS], sequences: Vec::new() }
    }
}

impl VectorClock {
    #[inline(always)]
    pub fn has_access(&self, stamp: Timestamp) -> bool {
        stamp.0 < self.warps[stamp.warp()]
    }

    #[inline(always)]
    pub fn has(&self, token: AsyncToken) -> bool {
        token.sequence() <= self.sequences.get(token.entry()).copied().unwrap_or(0)
    }

    pub fn add_access(&mut self, stamp: Timestamp) {
        let first_missing = &mut self.warps[stamp.warp()];
        *first_missing = (stamp.0 + 1).max(*first_missing);
    }

    pub fn add(&mut self, token: AsyncToken) {
        self.make_room(token.entry() + 1);
        let sequence = &mut self.sequences[token.entry()];
        *sequence = token.sequence().max(*sequence);
    }

    /// Finds an operation that is in this set and not in `other`.
    pub fn operation_beyond(&self, other: &Self) -> Option<AsyncToken> {
        (0..)
            .zip(&self.sequences)
            .map(|(entry, sequence)| AsyncToken(sequence * SEQUENCE_STEP + entry))
            .find(|&token| !other.has(token))
    }

    /// Finds an access that [`Self::add_access`] put in this set, and that is not in `other`.
    pub fn access_beyond(&self, other: &Self) -> Option<Timestamp> {
        self.warps.iter().zip(&other.warps).find(|(mine, theirs)| mine > theirs).map(|(mine, _)| Timestamp(mine - 1))
    }

    fn join(&mut self, other: &Self) {
        self.make_room(other.sequences.len());
        for (mine, theirs) in [(&mut self.warps[..], &other.warps[..]), (&mut self.sequences, &other.sequences)] {
            mine.iter_mut().zip(theirs).for_each(|(mine, &theirs)| *mine = theirs.max(*mine));
        }
    }

    fn make_room(&mut self, entries: usize) {
        self.sequences.resize(entries.max(self.sequences.len()), 0);
    }
}

/// This is what a warp knows to have completed. A barrier passes it from one warp to another.
#[derive(Clone, Default)]
pub struct HappensBefore {
    pub completed: VectorClock,
    /// This part lies before a `fence.proxy.async`, so TMA and the tensor cores see its writes.
    pub fenced: Option<Box<VectorClock>>,
}

impl HappensBefore {
    pub fn join(&mut self, other: &HappensBefore) {
        self.completed.join(&other.completed);
        if let Some(fenced) = &other.fenced {
            self.fenced.get_or_insert_default().join(fenced);
        }
    }
}

pub struct Clock {
    warp: usize,
    /// This runs ahead of the warp's own entry when lanes publish their accesses without waiting for each other.
    now: u32,
    /// This counts the groups that have been committed to each of the warp's queues.
    committed: [u32; AsyncQueue::ALL.len()],
    pub known: HappensBefore,
}

impl Clock {
    pub fn new(warp: usize) -> Self {
        Self { warp, now: TICK, committed: Default::default(), known: HappensBefore::default() }
    }

    pub fn warp(&self) -> usize {
        self.warp
    }

    /// Orders everything that the warp has done before everything that it will do.
    pub fn tick(&mut self) {
        self.advance();
        self.known.completed.warps[self.warp] = self.now;
    }

    /// Publishes what `lanes` have done and what they know.
    pub fn release(&mut self, lanes: Mask, to: &mut HappensBefore) {
        to.join(&self.known);
        to.completed.add_access(self.latest(lanes));
        self.advance();
    }

    /// Runs `fence.proxy.async` for `lanes`.
    pub fn fence_proxy(&mut self, lanes: Mask) {
        let (latest, fenced) = (self.latest(lanes), self.known.fenced.get_or_insert_default());
        fenced.join(&self.known.completed);
        fenced.add_access(latest);
        self.advance();
    }

    #[inline(always)]
    pub fn stamp(&self, lane: usize) -> Timestamp {
        Timestamp(self.now | (self.warp << LANE_BITS | lane) as u32)
    }

    /// Returns whether `earlier` is ordered before `now`, a fresh stamp of this clock.
    #[inline(always)]
    pub fn orders(&self, earlier: Timestamp, now: Timestamp) -> bool {
        self.known.completed.has_access(earlier) || (earlier.0 ^ now.0).is_multiple_of(TICK)
    }

    /// Returns whether an operation is known to have completed.
    #[inline(always)]
    pub fn has_completed(&self, token: AsyncToken) -> bool {
        self.known.completed.has(token)
    }

    /// Returns the token that newly issued operations share, until their group is committed.
    pub fn token(&self, queue: AsyncQueue) -> AsyncToken {
        AsyncToken::new(queue, self.warp, self.committed[queue as usize] + 1)
    }

    pub fn commit(&mut self, queue: AsyncQueue) -> AsyncToken {
        let token = self.token(queue);
        self.committed[queue as usize] += 1;
        token
    }

    /// Waits for all but the `newest` committed groups.
    pub fn wait(&mut self, queue: AsyncQueue, newest: u32) {
        let sequence = self.committed[queue as usize].saturating_sub(newest);
        self.known.completed.add(AsyncToken::new(queue, self.warp, sequence));
    }

    /// Returns a timestamp that covers `lanes`, and also the lower lanes, since one entry cannot name a set. It is
    /// exact for lane 0 and for all, except that it covers what any lane did before the last fence or arrival.
    fn latest(&self, lanes: Mask) -> Timestamp {
        self.stamp(if lanes == ALL_LANES { WHOLE_WARP } else { lanes.ilog2() as usize })
    }

    fn advance(&mut self) {
        self.now = self.now.checked_add(TICK).expect("a warp synchronised over a million times in one launch");
    }
}
