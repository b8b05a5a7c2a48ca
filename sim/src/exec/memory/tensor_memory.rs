//! Tensor memory: 128 lanes by 512 columns of 32 bits, with its allocations and the history of who used it.
//!
//! An address is `lane << 16 | column`. No instruction touches less of a column than a cell of 16 lanes, so that is the
//! unit of both storage and history. The 128 lanes therefore form eight lane groups.

use std::ops::Range;

use super::async_reads::{AsyncReadLog, AsyncReads};
use crate::exec::mma::{Column, TILE_M};
use crate::exec::{AsyncQueue, AsyncToken, Clock, Timestamp};

const COLUMNS: usize = 512;
pub const LANE_GROUPS: usize = 8;

type Cell = Column;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct History {
    /// The token is the default if the cell is unwritten.
    writer: AsyncToken,
    readers: AsyncReads,
}

impl History {
    fn writer(self) -> Option<AsyncToken> {
        (self.writer != AsyncToken::default()).then_some(self.writer)
    }
}

struct Allocation {
    columns: Range<usize>,
    allocated_at: Timestamp,
}

#[derive(Default)]
pub struct TensorMemory {
    /// The cells are stored one lane group after another. There are none until a kernel allocates.
    cells: Vec<Cell>,
    history: Vec<History>,
    lists: AsyncReadLog,
    allocations: Vec<Allocation>,
    last_size: Option<usize>,
    relinquished: bool,
}

/// An access covers some columns of one lane group, on behalf of the operation `token`.
#[derive(Clone)]
pub struct TmemAccess<'a> {
    pub group: usize,
    pub columns: Range<usize>,
    pub token: AsyncToken,
    pub clock: &'a Clock,
    pub lane: usize,
}

impl TmemAccess<'_> {
    /// The MMAs and copies of one warp form a pipeline, and take effect in the order of their issue.
    fn is_queued_behind(&self, other: AsyncToken) -> bool {
        other.shares_queue_with(self.token) && other.queue() == AsyncQueue::Tcgen05Mma
    }

    fn comes_after(&self, other: AsyncToken) -> bool {
        self.is_queued_behind(other) || self.clock.has_completed(other)
    }

    fn refuse(&self, verb: &str, column: usize, cause: impl std::fmt::Display) -> String {
        let first = self.group * TILE_M;
        format!("tensor memory {verb} of column {column}, lanes {first} to {}: {cause}", first + TILE_M - 1)
    }
}

impl TensorMemory {
    pub fn reset(&mut self) {
        self.lists.clear();
        self.allocations.clear();
        (self.last_size, self.relinquished) = (None, false);
    }

    pub fn is_in_use(&self) -> bool {
        !self.allocations.is_empty()
    }

    pub fn relinquish(&mut self) {
        self.relinquished = true;
    }

    /// Returns the first column, or `None` if there is no room. It is the highest that fits, since 0 is not promised.
    pub fn allocate(&mut self, size: usize, now: Timestamp) -> Result<Option<usize>, String> {
        if !size.is_power_of_two() || !(32..=COLUMNS).contains(&size) {
            return Err(format!("{size} columns are not a power of two from 32 to 512"));
        } else if self.relinquished {
            return Err("the block has relinquished its permit to allocate".into());
        } else if self.last_size.is_some_and(|last| size > last) {
            return Err("an allocation of tensor memory cannot be larger than an earlier one".into());
        }
        let is_free = |&first: &usize| {
            self.allocations.iter().all(|taken| taken.columns.end <= first || first + size <= taken.columns.start)
        };
        let Some(first) = (0..COLUMNS).step_by(size).rfind(is_free) else { return Ok(None) };
        self.cells.resize(LANE_GROUPS * COLUMNS, Cell::default());
        self.history.resize(LANE_GROUPS * COLUMNS, History::default());
        self.history.chunks_mut(COLUMNS).for_each(|group| group[first..first + size].fill(History::default()));
        self.allocations.push(Allocation { columns: first..first + size, allocated_at: now });
        self.last_size = Some(size);
        Ok(Some(first))
    }

    pub fn free(&mut self, columns: Range<usize>, clock: &Clock) -> Result<(), String> {
        let index = self.allocations.iter().position(|allocation| allocation.columns == columns);
        self.allocations.swap_remove(index.ok_or_else(|| format!("columns {columns:?} are not an allocation"))?);
        for history in self.history.chunks(COLUMNS).flat_map(|group| &group[columns.clone()]) {
            let writer = history.writer().filter(|&writer| !clock.has_completed(writer));
            if let Some(token) = writer.or(self.lists.check(history.readers, clock, |_| false).err()) {
                return Err(format!("the tensor memory is freed too early: {token}"));
            }
        }
        Ok(())
    }

    pub fn read(&mut self, access: &TmemAccess) -> Result<&[Cell], String> {
        let range = self.locate("read", access)?;
        for (column, history) in access.columns.clone().zip(&mut self.history[range.clone()]) {
            match history.writer() {
                None => return Err(access.refuse("read", column, "the memory is unwritten")),
                Some(writer) if !access.comes_after(writer) => return Err(access.refuse("read", column, writer)),
                Some(_) => history.readers = self.lists.with(history.readers, access.token),
            }
        }
        Ok(&self.cells[range])
    }

    /// Claims cells for a store or a copy, or for an MMA that `adds` to them or not.
    pub fn write(&mut self, access: &TmemAccess, adds: bool) -> Result<(), String> {
        let range = self.locate("write", access)?;
        // Neighbours mostly have the same history, and then the same verdict.
        let (claimed, mut safe) = (History { writer: access.token, readers: AsyncReads::default() }, None);
        for (column, slot) in access.columns.clone().zip(&mut self.history[range]) {
            let history = std::mem::replace(slot, claimed);
            if safe.replace(history) == Some(history) {
                continue;
            }
            match history.writer() {
                None if adds => return Err(access.refuse("read", column, "the accumulator is unwritten")),
                Some(writer) if !access.comes_after(writer) => return Err(access.refuse("write", column, writer)),
                _ => {}
            }
            let readers = self.lists.check(history.readers, access.clock, |reader| access.is_queued_behind(reader));
            readers.map_err(|reader| access.refuse("write", column, reader))?;
        }
        Ok(())
    }

    /// Returns the cells of a lane group from `column` on, which [`Self::write`] has claimed.
    #[inline(always)]
    pub fn cells_from(&mut self, group: usize, column: usize) -> &mut [Cell] {
        &mut self.cells[group * COLUMNS + column..]
    }

    fn locate(&self, verb: &str, access: &TmemAccess) -> Result<Range<usize>, String> {
        let mut column = access.columns.start;
        while column < access.columns.end {
            let allocation = self.allocations.iter().find(|allocation| allocation.columns.contains(&column));
            let allocation = allocation.ok_or_else(|| access.refuse(verb, column, "the column is not allocated"))?;
            if !access.clock.orders(allocation.allocated_at, access.clock.stamp(access.lane)) {
                let cause =
                    format!("it races with the tcgen05.alloc by {}; a barrier is missing", allocation.allocated_at);
                return Err(access.refuse(verb, column, cause));
            }
            column = allocation.columns.end;
        }
        Ok(access.group * COLUMNS + access.columns.start..access.group * COLUMNS + access.columns.end)
    }
}
