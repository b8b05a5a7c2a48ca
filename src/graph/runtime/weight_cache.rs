//! The weights that are in device memory or in pinned RAM. They outlive any one program.

use std::sync::Arc;

use rayon::prelude::*;

use super::Loader;
use crate::Result;
use crate::graph::plan::GRANULE;
use crate::graph::weights::{Form, WeightEntry, WeightGroup};
use crate::graph::{Placement, Plan};
use crate::io::reader::Method;
use crate::tensor::cuda::{Pinned, Stream};
use crate::tensor::op::{Op, Quantise, Repack, Scheme};
use crate::tensor::{Address, Bindings, BufferId, Bytes, Device, HostTensor, Memory, Pages, View};

pub struct WeightCache {
    /// How files are read. Only `direct` may change after the first read.
    pub method: Method,
    /// The loader is declared before the memory that it copies into, since dropping it synchronises its stream.
    loader: Option<Loader>,
    resident: Vec<(Arc<WeightGroup>, Storage)>,
    /// Scratch for converting weights, which is held until the reserved groups are loaded.
    scratch: Option<Box<dyn Memory>>,
    pinned: Vec<(Arc<WeightGroup>, Pinned)>,
    /// This is true until the driver refuses to pin more RAM.
    may_pin: bool,
}

enum Storage {
    /// The group is not yet loaded. A CPU needs no memory for it.
    Reserved(Option<Box<dyn Memory>>),
    Device(Box<dyn Memory>),
    /// The bytes of each entry where they already lie, which for most is in a mapped file.
    InPlace(Vec<Bytes>),
}

impl Default for WeightCache {
    fn default() -> Self {
        let method = Method { io_uring: true, direct: false };
        Self { method, loader: None, resident: vec![], scratch: None, pinned: vec![], may_pin: true }
    }
}

impl WeightCache {
    /// Returns the size of the resident weights that are loaded.
    pub fn loaded_bytes(&self) -> usize {
        self.resident.iter().filter(|(_, storage)| !matches!(storage, Storage::Reserved(_))).map(|(b, _)| b.bytes).sum()
    }

    /// Returns the device memory that dropping it would free.
    pub fn allocated_bytes(&self) -> usize {
        let on_device = self.resident.iter().filter(|(_, storage)| matches!(storage, Storage::Device(_)));
        on_device.map(|(group, _)| group.bytes.next_multiple_of(GRANULE)).sum()
    }

    /// Returns the identities of the weights that it holds upcast to BF16.
    pub fn upcast_weights(&self) -> impl Iterator<Item = usize> {
        let entries = self.resident.iter().flat_map(|(group, _)| &group.entries).map(|(.., entry)| entry);
        entries.filter(|entry| entry.form == Form::Upcast).map(|entry| entry.source.identity())
    }

    pub fn pinned_bytes(&self) -> usize {
        self.pinned.iter().map(|(group, _)| group.bytes).sum()
    }

    /// Frees every weight, and keeps the staging buffers.
    pub fn clear(&mut self) {
        (self.resident, self.scratch, self.pinned) = (vec![], None, vec![]);
    }

    /// Frees all but the plan's pinned groups and those of its resident ones that are `wanted`.
    pub fn trim(&mut self, plan: &Plan, wanted: &[usize]) {
        self.resident.retain(|(held, _)| wanted.iter().any(|&index| plan.groups[index].is_like(held)));
        let pinned = plan.groups.iter().zip(&plan.placements).filter(|(_, placement)| **placement == Placement::Host);
        self.pinned.retain(|(held, _)| pinned.clone().any(|(group, _)| group.is_like(held)));
        self.may_pin = true;
    }

    fn forget_reserved(&mut self) {
        self.resident.retain(|(_, storage)| !matches!(storage, Storage::Reserved(_)));
        self.scratch = None;
    }

    /// Allocates for all of `wanted` that are not here yet, or for none.
    pub fn reserve(&mut self, device: &dyn Device, plan: &Plan, wanted: &[usize]) -> Result<()> {
        self.allocate(device, plan, wanted).inspect_err(|_| self.forget_reserved())
    }

    fn allocate(&mut self, device: &dyn Device, plan: &Plan, wanted: &[usize]) -> Result<()> {
        let mut scratch = 0;
        for group in wanted.iter().map(|&index| &plan.groups[index]) {
            if !self.resident.iter().any(|(held, _)| held.is_like(group)) {
                let memory = device.stream().map(|_| device.allocate(group.bytes)).transpose()?;
                self.resident.push((group.clone(), Storage::Reserved(memory)));
                scratch = group.scratch_bytes().max(scratch);
            }
        }
        if scratch > 0 {
            self.scratch = Some(device.allocate(scratch)?);
        }
        Ok(())
    }

    /// Loads what was reserved. `loaded` receives the bytes so far, and may stop it with an error that frees the rest.
    pub fn load(&mut self, device: &dyn Device, loaded: impl FnMut(usize) -> Result<()>) -> Result<()> {
        let outcome = self.fill(device, loaded);
        let synchronised = self.loader.as_ref().map_or(Ok(()), |loader| loader.uploads.stream.synchronize());
        if synchronised.is_ok() {
            self.forget_reserved()
        } else {
            self.clear()
        }
        outcome.and(synchronised)
    }

    fn fill(&mut self, device: &dyn Device, mut loaded: impl FnMut(usize) -> Result<()>) -> Result<()> {
        let mut done = 0;
        for index in 0..self.resident.len() {
            let (group, Storage::Reserved(memory)) = &self.resident[index] else { continue };
            let (group, address) = (group.clone(), memory.as_ref().map(|memory| memory.address()));
            if let Some((compute, address)) = device.stream().zip(address) {
                self.read(compute, &group, address)?;
                for (_, offset, entry) in &group.entries {
                    self.convert(device, compute, entry, address + *offset as Address)?;
                }
            }
            let storage = &mut self.resident[index].1;
            *storage = match std::mem::replace(storage, Storage::Reserved(None)) {
                Storage::Reserved(Some(memory)) => Storage::Device(memory),
                _ => Storage::InPlace(group.entries.par_iter().map(|(.., entry)| entry.tensor().bytes()).collect()),
            };
            done += group.bytes;
            loaded(done)?;
        }
        Ok(())
    }

    /// If the entry is converted at load, loads it as it is stored and has the device write it to `to`.
    fn convert(&mut self, device: &dyn Device, compute: &Stream, entry: &WeightEntry, to: Address) -> Result<()> {
        let Some(stored) = entry.before_conversion() else { return Ok(()) };
        let scratch = self.scratch.as_ref().expect("it was reserved with the group").address();
        self.read(compute, &stored, scratch)?;
        self.stream(compute)?.synchronize()?;

        let mut bindings = Bindings::default();
        let mut bind = |address: Address, tensor: HostTensor| {
            bindings.0.push((address, tensor.byte_len()));
            View::dense(BufferId(bindings.0.len() - 1), tensor.dtype, tensor.rows, tensor.cols)
        };
        let views = stored.entries.iter().map(|(_, at, own)| (own.form, bind(scratch + *at as Address, own.tensor())));
        let (views, out) = (Vec::from_iter(views), bind(to, entry.tensor()));
        let view = |wanted| views.iter().find(|(form, _)| *form == wanted).map(|(_, view)| *view);
        let weight = entry.source.parts().map(|part, _| view(Form::Stored(part)).expect("the group has every part"));
        let ops = match (entry.form, view(Form::Upcast)) {
            (Form::Upcast, _) => vec![Op::upcast(weight, out)],
            (Form::Repacked(_), _) => vec![Repack { weight, out }.into()],
            (_, Some(x)) => vec![Op::upcast(weight, x), Quantise::new(x, Scheme::ROWS, out).into()],
            (_, None) => vec![Quantise::new(weight.values, Scheme::ROWS, out).into()],
        };
        // SAFETY: the scratch and the group are separate allocations, and both outlive the wait below.
        unsafe { device.compile(&ops, &bindings) }?.run()?;
        device.synchronize()
    }

    /// Returns the address of each entry of a group that is loaded.
    pub(super) fn addresses(&self, group: &WeightGroup) -> Vec<Address> {
        let offsets = group.entries.iter().map(|(_, offset, _)| *offset as Address);
        match self.resident.iter().find(|(held, _)| held.is_like(group)).map(|(_, storage)| storage) {
            Some(Storage::Device(memory)) => offsets.map(|offset| memory.address() + offset).collect(),
            Some(Storage::InPlace(all)) => all.iter().map(|it| it.as_ptr().expose_provenance() as Address).collect(),
            _ => panic!("a program is made after its resident weights are loaded"),
        }
    }

    /// Returns the stream that every copy of weights is on.
    pub(super) fn stream(&mut self, compute: &Stream) -> Result<Arc<Stream>> {
        Ok(self.loader(compute)?.uploads.stream.clone())
    }

    fn loader(&mut self, compute: &Stream) -> Result<&mut Loader> {
        let loader = self.loader.take().map_or_else(|| Loader::new(compute, self.method.io_uring), Ok)?;
        Ok(self.loader.insert(loader))
    }

    fn read(&mut self, compute: &Stream, group: &WeightGroup, to: Address) -> Result<()> {
        let direct = self.method.direct;
        self.loader(compute)?.upload(group, to, direct)
    }

    /// Puts the copy of a streamed group on the stream. Only a read from its file keeps the caller waiting.
    ///
    /// # Safety
    ///
    /// `slot` must be large enough for the group, and outlive the stream's work.
    pub(super) unsafe fn fetch(&mut self, compute: &Stream, group: &WeightGroup, slot: Address) -> Result<()> {
        let stream = self.stream(compute)?;
        match self.pinned.iter().find(|(held, _)| held.is_like(group)) {
            // SAFETY: by this function's contract, and a `Pinned` synchronises the stream before it goes.
            Some((_, pinned)) => unsafe { stream.upload(slot, pinned.start(), group.bytes) },
            None => self.read(compute, group, slot),
        }
    }

    /// Keeps a group that has just been fetched in pinned RAM, by copying it back. So the first pass waits for no
    /// separate read, and the host copies nothing.
    ///
    /// # Safety
    ///
    /// As for [`Self::fetch`].
    pub(super) unsafe fn pin(&mut self, compute: &Stream, group: &Arc<WeightGroup>, slot: Address) -> Result<()> {
        if !self.may_pin || self.pinned.iter().any(|(held, _)| held.is_like(group)) {
            return Ok(());
        }
        let stream = self.stream(compute)?;
        match Pages::new(group.bytes).and_then(|pages| Pinned::new(&stream, Arc::new(pages))) {
            Ok(pinned) => {
                for (_, offset, entry) in &group.entries {
                    // SAFETY: as in `fetch`, and each entry lies within the group's size.
                    unsafe { stream.download(pinned.start().add(*offset), slot + *offset as Address, entry.bytes()) }?;
                }
                self.pinned.push((group.clone(), pinned));
            }
            Err(error) => {
                log::info!("the rest streams from disk: no more host memory can be page-locked: {error}");
                self.may_pin = false;
            }
        }
        Ok(())
    }
}
