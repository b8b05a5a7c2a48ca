//! A graph on a device: its arena allocated and its segments compiled.

use std::collections::HashMap;

use super::WeightCache;
use super::slots::{SlotUse, Slots};
use crate::Result;
use crate::graph::phase::Marks;
use crate::graph::{Buffer, Graph, Phase, Plan, Segment};
use crate::tensor::op::Op;
use crate::tensor::{Address, Bindings, Bytes, Device, Executable, Memory, Rows, View};

type Report<'a> = &'a mut dyn FnMut(usize) -> Result<()>;

/// Each field is dropped before the memory that it uses.
#[derive(Default)]
pub struct Program {
    slots: Option<Slots>,
    segments: Vec<Vec<Piece>>,
    memories: Vec<Box<dyn Memory>>,
    cache: WeightCache,
    /// For each buffer: the index of its allocation in `memories`, its offset there, and its size.
    places: Vec<(usize, usize, usize)>,
    /// What the program was compiled from. An isolated program has none.
    origin: Option<Origin>,
}

/// All that a program was compiled from, but for the values of its constants.
struct Origin {
    segments: Vec<Vec<Op>>,
    marks: HashMap<usize, Marks>,
    plan: Plan,
}

/// A compiled run of operations. A segment is cut where it starts or stops needing a slot, and between its phases.
struct Piece {
    executable: Box<dyn Executable>,
    phase: Phase,
    slot_use: Option<SlotUse>,
}

impl Program {
    /// Compiles a graph. `cache` must hold the plan's resident weights, which a program takes until it is unloaded.
    pub fn new(device: &dyn Device, graph: &Graph, plan: &Plan, cache: &mut WeightCache) -> Result<Self> {
        let arena = device.allocate(plan.arena_bytes())?;
        let base = arena.address();
        let places =
            Vec::from_iter(graph.buffers.iter().zip(&plan.layout.offsets).map(|(b, &offset)| (0, offset, b.bytes())));
        let mut bindings = Bindings(places.iter().map(|&(_, offset, size)| (base + offset as Address, size)).collect());
        for group in plan.resident().map(|index| &plan.groups[index]) {
            for ((buffer, ..), address) in group.entries.iter().zip(cache.addresses(group)) {
                bindings.0[buffer.0].0 = address;
            }
        }
        let origin = Origin { segments: graph.segments.clone(), marks: graph.marks.clone(), plan: plan.clone() };
        let mut program = Self { memories: vec![arena], places, origin: Some(origin), ..Self::default() };
        program.write_constants(graph)?;

        for (segment, ops) in (0..).map(Segment).zip(&graph.segments) {
            let (mut pieces, slot_bytes) = (Vec::new(), plan.slot_bytes(segment));
            let mut streamed_spans = [0, 1].into_iter().cycle().zip(plan.streamed_spans(graph, segment)).peekable();
            for (phase, range) in graph.phases(segment, ops.len()) {
                let mut done = range.start;
                while let Some((slot, span)) = streamed_spans.next_if(|(_, span)| span.ops.end <= range.end) {
                    let (group, placement) = (plan.groups[span.group].clone(), plan.placements[span.group]);
                    let address = base + (plan.layout.ends[segment.0] + slot * slot_bytes) as Address;
                    for (buffer, offset, _) in &group.entries {
                        bindings.0[buffer.0].0 = address + *offset as Address;
                    }
                    let slot_use = Some(SlotUse { group, placement, slot, address });
                    pieces.extend(Piece::compile(device, &ops[done..span.ops.start], &bindings, phase)?);
                    let streamed = Piece::compile(device, &ops[span.ops.clone()], &bindings, phase)?;
                    pieces.extend(streamed.map(|piece| Piece { slot_use, ..piece }));
                    done = span.ops.end;
                }
                pieces.extend(Piece::compile(device, &ops[done..range.end], &bindings, phase)?);
            }
            program.segments.push(pieces);
            if slot_bytes > 0 && program.slots.is_none() {
                let compute = device.stream().expect("only a GPU streams");
                program.slots = Some(Slots::new(compute, cache)?);
            }
        }
        program.cache = std::mem::take(cache);
        Ok(program)
    }

    /// Makes a program with an allocation for each buffer, so that a memory checker sees any access out of bounds.
    pub fn isolated(device: &dyn Device, graph: &Graph) -> Result<Self> {
        let mut program = Self::default();
        let mut bindings = Bindings::default();
        for buffer in &graph.buffers {
            let mut memory = device.allocate(buffer.bytes())?;
            match buffer {
                Buffer::Weight(entry) => memory.write(0, &entry.tensor().bytes())?,
                Buffer::Constant(tensor) => memory.write(0, &tensor.bytes())?,
                Buffer::State { .. } | Buffer::Temporary { .. } => {}
            }
            bindings.0.push((memory.address(), buffer.bytes()));
            program.places.push((program.memories.len(), 0, buffer.bytes()));
            program.memories.push(memory);
        }
        for ops in &graph.segments {
            program.segments.push(Vec::from_iter(Piece::compile(device, ops, &bindings, Phase::Opening)?));
        }
        Ok(program)
    }

    /// Returns whether it runs the very operations of `graph`, on the same weights in the same places. It can then
    /// stand for that graph, after [`Self::write_constants`].
    pub fn runs(&self, graph: &Graph, plan: &Plan) -> bool {
        let sizes = self.places.iter().map(|&(.., size)| size);
        self.origin.as_ref().is_some_and(|origin| {
            (&origin.segments, &origin.marks) == (&graph.segments, &graph.marks)
                && origin.plan.is_like(plan)
                && sizes.eq(graph.buffers.iter().map(Buffer::bytes))
        })
    }

    /// Uploads the constants of `graph`, which must be one that the program [runs](Self::runs).
    pub fn write_constants(&mut self, graph: &Graph) -> Result<()> {
        for (buffer, &(memory, offset, _)) in graph.buffers.iter().zip(&self.places) {
            if let Buffer::Constant(tensor) = buffer {
                self.memories[memory].write(offset, &tensor.bytes())?;
            }
        }
        Ok(())
    }

    pub fn cache(&self) -> &WeightCache {
        &self.cache
    }

    /// Returns the device memory that unloading it would free.
    pub fn arena_allocation(&self) -> usize {
        self.origin.as_ref().map_or(0, |Origin { plan, .. }| plan.allocated_bytes(plan.arena_bytes()))
    }

    /// Frees the arena, and hands back the weights.
    pub fn unload(self) -> WeightCache {
        drop((self.slots, self.segments, self.memories));
        self.cache
    }

    /// Starts a segment. On a GPU it returns as soon as the last of its weights has been read.
    pub fn run(&mut self, segment: Segment) -> Result<()> {
        self.run_reporting(segment, |_| Ok(()))
    }

    /// Starts a segment. `streamed` receives the bytes streamed so far, and may stop the segment with an error.
    pub fn run_reporting(&mut self, segment: Segment, mut streamed: impl FnMut(usize) -> Result<()>) -> Result<()> {
        self.run_pieces(segment, &|_| true, &mut streamed)
    }

    /// Starts some phases of a segment, and copies only the weights that they need.
    pub fn run_phases(&mut self, segment: Segment, is_wanted: impl Fn(Phase) -> bool) -> Result<()> {
        self.run_pieces(segment, &is_wanted, &mut |_| Ok(()))
    }

    fn run_pieces(&mut self, segment: Segment, is_wanted: &dyn Fn(Phase) -> bool, streamed: Report) -> Result<()> {
        let mut done = 0;
        self.slots.iter_mut().try_for_each(|slots| slots.enter(segment))?;
        for Piece { executable, slot_use, .. } in self.segments[segment.0].iter_mut().filter(|it| is_wanted(it.phase)) {
            let Some((slot_use, slots)) = slot_use.as_ref().zip(self.slots.as_mut()) else {
                executable.run()?;
                continue;
            };
            // All earlier pieces have been launched, so the GPU has work while this waits for a disk.
            slots.fill(slot_use, &mut self.cache)?;
            slots.using(slot_use, || executable.run())?;
            done += slot_use.group.bytes;
            streamed(done)?;
        }
        Ok(())
    }

    /// Starts the first copy of a segment that is about to run again, so that it overlaps the end of this run.
    pub fn prefetch(&mut self, segment: Segment) -> Result<()> {
        let first = self.segments[segment.0].iter().find_map(|piece| piece.slot_use.as_ref());
        let Some((slot_use, slots)) = first.zip(self.slots.as_mut()) else { return Ok(()) };
        slots.enter(segment)?;
        slots.fill(slot_use, &mut self.cache)
    }

    /// Fills `view` from rows that have no gaps between them.
    pub fn write(&mut self, view: View, bytes: &[u8]) -> Result<()> {
        let (memory, start) = self.locate(view);
        self.memories[memory].write_rows(rows_of(view, start), bytes)
    }

    /// Does what [`Self::write`] does for many views, and waits for `device` only once.
    pub fn write_all(&mut self, device: &dyn Device, contents: &[(View, Bytes)]) -> Result<()> {
        let started = contents.iter().try_for_each(|(view, bytes)| {
            let (memory, start) = self.locate(*view);
            // SAFETY: the contents stay borrowed until after the wait below, which follows even a failure.
            unsafe { self.memories[memory].start_writing_rows(rows_of(*view, start), bytes) }
        });
        started.and(device.synchronize())
    }

    /// Waits for earlier work, and returns the rows of `view` with no gaps between them.
    pub fn read(&self, view: View) -> Result<Vec<u8>> {
        let (memory, start) = self.locate(view);
        let mut bytes = vec![0; view.rows * view.row_bytes()];
        self.memories[memory].read_rows(rows_of(view, start), &mut bytes).map(|()| bytes)
    }

    /// Reads `view` as [`Self::read`] does, and converts its values to FP32.
    pub fn read_values(&self, view: View) -> Result<Vec<f32>> {
        let mut values = vec![0.0; view.rows * view.cols];
        view.dtype.decode(&self.read(view)?, &mut values);
        Ok(values)
    }

    /// Copies between dense views of two buffers, in order with the segments.
    pub fn copy(&mut self, from: View, to: View) -> Result<()> {
        assert!(from.buffer != to.buffer && from.is_dense() && to.is_dense());
        assert_eq!((from.dtype, from.shape()), (to.dtype, to.shape()));
        let ((source, source_offset), (target, offset)) = (self.locate(from), self.locate(to));
        let source = self.memories[source].address() + source_offset as Address;
        // SAFETY: the source lies in one of our allocations, and buffers that the host uses are never overlaid.
        unsafe { self.memories[target].copy_from(offset, source, to.extent().len()) }
    }

    fn locate(&self, view: View) -> (usize, usize) {
        let (memory, offset, size) = self.places[view.buffer.0];
        assert!(view.extent().end <= size);
        (memory, offset + view.offset)
    }
}

impl Piece {
    fn compile(device: &dyn Device, ops: &[Op], bindings: &Bindings, phase: Phase) -> Result<Option<Self>> {
        if ops.is_empty() {
            return Ok(None);
        }
        // SAFETY: the bindings lie in a program's memories and cache, which outlive its pieces. `Graph::push` lets no
        // operation write a weight, and the layout keeps apart any two buffers that one operation uses.
        Ok(Some(Self { executable: unsafe { device.compile(ops, bindings) }?, phase, slot_use: None }))
    }
}

fn rows_of(view: View, offset: usize) -> Rows {
    Rows { offset, count: view.rows, bytes: view.row_bytes(), pitch: view.pitch }
}
