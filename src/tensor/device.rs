//! What the rest of the engine needs from a back end: memory, and a way to run a list of operations.

use std::any::Any;

use super::op::{Op, Precision};
use super::{ByteSize, View};
use crate::Result;

/// A location in a device's address space.
pub type Address = u64;

/// A back end. Its work runs in the order in which it is asked for, but may run later.
pub trait Device: Any + Send + Sync {
    /// Returns the name to show to users and to record in images.
    fn name(&self) -> &str;

    /// Refuses a precision that the device has no kernels for.
    fn check_precision(&self, _precision: Precision) -> Result<()> {
        Ok(())
    }

    /// Returns how much more can be allocated, where that has a hard limit.
    fn free_memory(&self) -> Result<Option<ByteSize>>;

    /// Allocates memory with undefined contents.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Prepares `ops` to be run any number of times.
    ///
    /// # Safety
    ///
    /// Each binding must lie in memory of this device that outlives the executable, and is writable if an operation
    /// writes to it. An operation's output must not overlap its inputs, except where that operation allows it.
    unsafe fn compile(&self, ops: &[Op], bindings: &Bindings) -> Result<Box<dyn Executable>>;

    /// Waits for all work so far, and reports any that failed.
    fn synchronize(&self) -> Result<()>;
}

/// An allocation, freed on drop. Offsets are in bytes and are checked.
pub trait Memory: Send {
    fn address(&self) -> Address;

    /// Writes `rows` from `bytes`, which holds them with no gaps.
    fn write_rows(&mut self, rows: Rows, bytes: &[u8]) -> Result<()>;

    /// Starts what [`Self::write_rows`] does, and does not wait for it.
    ///
    /// # Safety
    ///
    /// `bytes` must stay as they are until the device has been synchronised.
    unsafe fn start_writing_rows(&mut self, rows: Rows, bytes: &[u8]) -> Result<()> {
        self.write_rows(rows, bytes)
    }

    /// Reads `rows` into `bytes` with no gaps, after waiting for earlier work.
    fn read_rows(&self, rows: Rows, bytes: &mut [u8]) -> Result<()>;

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.write_rows(Rows::one(offset, bytes.len()), bytes)
    }

    /// Copies `bytes` from an address of the same device.
    ///
    /// # Safety
    ///
    /// The source must be live memory that does not overlap the target.
    unsafe fn copy_from(&mut self, offset: usize, source: Address, bytes: usize) -> Result<()>;
}

/// Evenly spaced rows of bytes in an allocation.
#[derive(Clone, Copy)]
pub struct Rows {
    pub offset: usize,
    pub count: usize,
    /// The size of each row.
    pub bytes: usize,
    pub pitch: usize,
}

impl Rows {
    pub fn one(offset: usize, bytes: usize) -> Self {
        Self { offset, count: 1, bytes, pitch: bytes }
    }

    pub fn is_dense(self) -> bool {
        self.count == 1 || self.pitch == self.bytes
    }

    /// Returns the distance from the first byte to the last, gaps included.
    pub fn span(self) -> usize {
        (self.count - 1) * self.pitch + self.bytes
    }
}

/// A compiled list of operations.
pub trait Executable: Send {
    /// Starts the operations. It neither allocates device memory nor waits for a GPU.
    fn run(&mut self) -> Result<()>;
}

/// The address and size of each buffer, in the order of their ids.
#[derive(Clone, Debug, Default)]
pub struct Bindings(pub Vec<(Address, usize)>);

impl Bindings {
    /// Returns where `view` starts. Panics if it leaves its buffer, which would be a fault in a model's description.
    pub fn address(&self, view: View) -> Address {
        let (address, size) = self.0[view.buffer.0];
        assert!(view.extent().end <= size, "{view:?} leaves its buffer of {size} bytes");
        address + view.offset as Address
    }
}
