//! Loads, stores and atomics in every state space, each checked for bounds, alignment and unwritten bytes.

use std::fmt::Display;

use super::counters::Direction;
use super::defect::{Defect, spoil};
use super::global::{Allocation, FIRST_RESERVED_ID, GlobalMemory, ID_SHIFT};
use super::history::State;
use super::shared::{RANK_SHIFT, SharedMemory};
use super::shared_access::{read_lanes, write_lanes};
use super::{Fault, LANES, Machine, Mask, Outcome, Reg, each_lane, mask_of};
use crate::error::Code;
use crate::ptx::Space;

/// Up to 16 bytes for each lane.
pub type Words = [[u32; 4]; LANES];
pub(super) type Addresses = [u64; LANES];

/// A decoded `[base + offset]`.
#[derive(Clone, Copy)]
pub struct Address {
    /// `None` for a generic address.
    pub space: Option<Space>,
    pub base: Reg,
    pub offset: i64,
}

/// Where a state space appears among generic addresses.
pub const fn window(space: Space) -> u64 {
    match space {
        Space::Global => 0,
        Space::Cluster => window(Space::Shared),
        _ => (FIRST_RESERVED_ID + space as u64) << ID_SHIFT,
    }
}

/// The state space that a generic address points into.
pub fn space_of(address: u64) -> Space {
    let mut windowed = [Space::Shared, Space::Local, Space::Const, Space::Param].into_iter();
    windowed.find(|&space| address >> ID_SHIFT == window(space) >> ID_SHIFT).unwrap_or(Space::Global)
}

/// One lane's access, which knows how to describe itself when it goes wrong.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub verb: &'static str,
    pub space: Space,
    pub lane: usize,
    pub address: u64,
    pub bytes: usize,
}

impl Access {
    /// The accesses of the lanes in a mask.
    #[inline(always)]
    pub fn each(
        verb: &'static str,
        space: Space,
        addresses: &Addresses,
        lanes: Mask,
        bytes: usize,
    ) -> impl Iterator<Item = Self> {
        each_lane(lanes).map(move |lane| Self { verb, space, lane, address: addresses[lane], bytes })
    }

    #[cold]
    #[inline(never)]
    fn fault(verb: &str, space: Space, lane: usize, at: (u64, usize), code: Code, cause: &dyn Display) -> Box<Fault> {
        let (space, (address, bytes)) = (format!("{space:?}").to_lowercase(), at);
        Fault::new(code, lane, format!("{space} {verb} of {bytes} bytes at {address:#x}: {cause}"))
    }

    /// Passes the fields one by one, so that the hot path never has to lay an `Access` out in memory.
    #[inline(always)]
    pub fn fails(self, code: Code, cause: impl Display) -> Box<Fault> {
        Self::fault(self.verb, self.space, self.lane, (self.address, self.bytes), code, &cause)
    }

    #[inline(always)]
    pub fn aligned(self, alignment: usize) -> Outcome<Self> {
        if self.address.is_multiple_of(alignment as u64) {
            Ok(self)
        } else {
            Err(self.fails(Code::MisalignedAddress, "the address is misaligned"))
        }
    }

    /// The offset into the local, constant or parameter space, which has `len` bytes.
    #[inline(always)]
    fn offset_within(self, len: usize) -> Outcome<usize> {
        self.aligned(self.bytes)?.offset_from(0, len)
    }

    #[inline(always)]
    pub fn offset_in(self, shared: &SharedMemory) -> Outcome<usize> {
        self.aligned(self.bytes)?.offset_from(shared.address_of(0), shared.bytes().len())
    }

    /// The offset into the `len` bytes at `base`, however it is aligned.
    #[inline(always)]
    pub fn offset_from(self, base: u64, len: usize) -> Outcome<usize> {
        let offset = self.address.wrapping_sub(base) as usize;
        if offset < len && self.bytes <= len - offset {
            Ok(offset)
        } else {
            Err(self.fails(Code::IllegalAddress, out_of_bounds(offset, len)))
        }
    }
}

#[cold]
fn out_of_bounds(offset: usize, len: usize) -> String {
    format!("out of bounds: offset {} in a space of {len} bytes", offset as isize)
}

/// Finds allocations, remembering the last: the lanes of a warp nearly always share one.
pub(super) struct GlobalCursor<'a> {
    memory: &'a GlobalMemory,
    last: Option<&'a Allocation>,
}

impl<'a> GlobalCursor<'a> {
    pub fn new(memory: &'a GlobalMemory) -> Self {
        Self { memory, last: None }
    }

    /// Overlaps the host's cache misses: the rows of a tile lie far apart, and checks keep their loads far apart too.
    #[inline(always)]
    pub fn prefetch(&mut self, addresses: &Addresses, lanes: Mask) {
        self.last = each_lane(lanes).next().and_then(|lane| self.memory.near(addresses[lane]));
        if let Some(allocation) = self.last {
            addresses.iter().step_by(4).for_each(|&address| allocation.prefetch(address));
        }
    }

    #[inline(always)]
    fn locate(&mut self, access: Access) -> Outcome<(&'a Allocation, usize)> {
        if let Some(allocation) = self.last
            && let Some(offset) = allocation.offset_of(access.address, access.bytes)
        {
            return Ok((allocation, offset));
        }
        match self.memory.locate(access.address, access.bytes) {
            Ok((allocation, offset)) => Ok((self.last.insert(allocation), offset)),
            Err(cause) => Err(access.fails(Code::IllegalAddress, cause)),
        }
    }

    #[inline(always)]
    pub fn load(&mut self, access: Access, out: &mut [u8]) -> Outcome {
        let (allocation, offset) = self.locate(access)?;
        if allocation.load(offset, &mut out[..access.bytes]) || self.memory.is_hollow {
            Ok(())
        } else {
            Err(access.fails(Code::LaunchFailed, unwritten(offset)))
        }
    }

    #[inline(always)]
    pub fn store(&mut self, access: Access, value: &[u8]) -> Outcome {
        let (allocation, offset) = self.locate(access)?;
        allocation.store(offset, &value[..access.bytes]);
        Ok(())
    }
}

#[cold]
fn unwritten(offset: usize) -> String {
    format!("the memory is unwritten (offset {offset} in its allocation)")
}

impl Machine<'_> {
    #[inline(always)]
    pub(super) fn addresses(&self, address: Address) -> Addresses {
        let wrap = if address.base.is_wide() { u64::MAX } else { u32::MAX.into() };
        let mut addresses = self.registers.widened(address.base);
        for value in &mut addresses {
            *value = value.wrapping_add_signed(address.offset) & wrap;
        }
        addresses
    }

    /// Calls `access` for each state space that the active lanes address, with addresses in that space.
    #[inline(always)]
    fn route(
        &mut self,
        direction: Direction,
        address: Address,
        bytes: usize,
        mut access: impl FnMut(&mut Self, Space, &Addresses, Mask) -> Outcome,
    ) -> Outcome {
        let mut addresses = self.addresses(address);
        let mut remaining = self.active;
        while remaining != 0 {
            let (space, lanes) = match address.space {
                Some(space) => (space, remaining),
                None => resolve_generic(&mut addresses, remaining, self.blocks.rank()),
            };
            access(self, space, &addresses, lanes)?;
            match space {
                Space::Global => self.count_global(direction, &addresses, lanes, |_| bytes as u32),
                Space::Shared | Space::Cluster => self.count_shared(&addresses, lanes, bytes),
                _ => {}
            }
            remaining &= !lanes;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn count_global(
        &mut self,
        direction: Direction,
        at: &Addresses,
        lanes: Mask,
        bytes: impl Fn(usize) -> u32,
    ) {
        if self.launch.count_traffic {
            self.counters.global_access(&mut self.footprints[direction as usize], at, lanes, bytes);
        }
    }

    #[inline(always)]
    pub(super) fn count_shared(&mut self, at: &Addresses, lanes: Mask, bytes: usize) {
        if self.launch.count_traffic {
            self.counters.shared_access(at, lanes, bytes, self.in_main_loop);
        }
    }

    /// The alignment of a load that is made in parts.
    pub fn check_alignment(&self, address: Address, bytes: usize) -> Outcome {
        let addresses = self.addresses(address);
        each_lane(self.active).try_for_each(|lane| {
            let space = address.space.unwrap_or_else(|| space_of(addresses[lane]));
            Access { verb: "read", space, lane, address: addresses[lane], bytes }.aligned(bytes).map(drop)
        })
    }

    #[inline(always)]
    pub fn load<const N: usize>(&mut self, address: Address, out: &mut Words) -> Outcome {
        self.route(Direction::Load, address, N, |machine, space, addresses, lanes| {
            machine.load_from::<N>(space, addresses, lanes, out)
        })
    }

    #[inline(always)]
    pub fn store<const N: usize>(&mut self, address: Address, values: &Words) -> Outcome {
        self.route(Direction::Store, address, N, |machine, space, addresses, lanes| {
            if space == Space::Global && machine.launch.defect == Some(Defect::Wrong) {
                return machine.store_to::<N>(space, addresses, lanes, &spoil(values));
            }
            machine.store_to::<N>(space, addresses, lanes, values)
        })
    }

    #[inline(never)]
    fn load_from<const N: usize>(&mut self, space: Space, at: &Addresses, lanes: Mask, out: &mut Words) -> Outcome {
        let out: &mut [[u8; 16]; LANES] = bytemuck::cast_mut(out);
        match space {
            Space::Global => {
                let mut cursor = GlobalCursor::new(self.launch.memory);
                for access in Access::each("read", Space::Global, at, lanes, N) {
                    cursor.load(access.aligned(N)?, &mut out[access.lane])?;
                }
            }
            Space::Shared => read_lanes::<N>(&mut self.blocks.own.shared, self.clock, at, lanes, out)?,
            Space::Cluster => {
                for access in Access::each("read", space, at, lanes, N) {
                    self.read_cluster::<N>(access, &mut out[access.lane])?;
                }
            }
            Space::Local | Space::Const | Space::Param => {
                for access in Access::each("read", space, at, lanes, N) {
                    let bytes = match space {
                        Space::Const => self.launch.constants,
                        Space::Param => self.launch.parameters,
                        _ => self.local_of(access.lane),
                    };
                    out[access.lane][..N].copy_from_slice(&bytes[access.offset_within(bytes.len())?..][..N]);
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn store_to<const N: usize>(&mut self, space: Space, at: &Addresses, lanes: Mask, values: &Words) -> Outcome {
        let values: &[[u8; 16]; LANES] = bytemuck::cast_ref(values);
        if space == Space::Shared {
            // The only space whose stores are worth a loop of their own.
            return write_lanes::<N>(&mut self.blocks.own.shared, self.clock, at, lanes, values);
        }
        let mut cursor = GlobalCursor::new(self.launch.memory);
        for access in Access::each("write", space, at, lanes, N) {
            let value = &values[access.lane][..N];
            match space {
                Space::Global => cursor.store(access.aligned(N)?, value)?,
                Space::Shared | Space::Cluster => self.write_cluster::<N>(access, value)?,
                Space::Local => {
                    let bytes = self.local_of(access.lane);
                    let offset = access.offset_within(bytes.len())?;
                    bytes[offset..offset + N].copy_from_slice(value);
                }
                Space::Const | Space::Param => return Err(access.fails(Code::IllegalAddress, "the space is read-only")),
            }
        }
        Ok(())
    }

    /// Replaces each lane's `N` bytes with `change(lane, old)`, lane by lane, and returns the old values.
    pub fn atomic<const N: usize>(
        &mut self,
        address: Address,
        change: impl Fn(usize, u64) -> u64,
    ) -> Outcome<[u64; LANES]> {
        let mut old = [0; LANES];
        self.route(Direction::Store, address, N, |machine, space, addresses, lanes| {
            let memory = machine.launch.memory;
            let _exclusive = (space == Space::Global).then(|| memory.atomics.lock());
            let mut cursor = GlobalCursor::new(memory);
            for access in Access::each("atomic", space, addresses, lanes, N) {
                let (lane, mut bytes) = (access.lane, [0; 8]);
                let mut changed = |bytes| {
                    old[lane] = u64::from_le_bytes(bytes);
                    change(lane, old[lane]).to_le_bytes()
                };
                match space {
                    Space::Global => {
                        cursor.load(access.aligned(N)?, &mut bytes)?;
                        cursor.store(access, &changed(bytes))?;
                    }
                    Space::Shared => {
                        let shared = &machine.blocks.own.shared;
                        bytes[..N].copy_from_slice(&shared.bytes()[access.offset_in(shared)?..][..N]);
                        machine.write_shared::<N>(access, &changed(bytes), State::Atomic, lane)?;
                    }
                    _ => return Err(access.fails(Code::IllegalAddress, "this space has no atomics here")),
                }
            }
            Ok(())
        })?;
        Ok(old)
    }

    /// The kernel's parameters, for loads whose offset is known and checked when decoding.
    pub fn parameters(&self) -> &[u8] {
        self.launch.parameters
    }

    fn local_of(&mut self, lane: usize) -> &mut [u8] {
        let bytes = self.local.len() / LANES;
        &mut self.local[lane * bytes..][..bytes]
    }
}

/// Finds the space of the first of `lanes` and the lanes that share it, and makes their addresses relative to it.
fn resolve_generic(addresses: &mut Addresses, lanes: Mask, rank: usize) -> (Space, Mask) {
    let space_of = |address: u64| match space_of(address) {
        Space::Shared if (address - window(Space::Shared)) >> RANK_SHIFT != rank as u64 => Space::Cluster,
        space => space,
    };
    let space = space_of(addresses[lanes.trailing_zeros() as usize]);
    let lanes = lanes & mask_of(|lane| space_of(addresses[lane]) == space);
    each_lane(lanes).for_each(|lane| addresses[lane] -= window(space));
    (space, lanes)
}
