//! Seeded inputs for one operation, each in an allocation of its own with a guard at the end of every row.

use std::ops::RangeBounds;

use super::outcome::Tolerance;
use super::{Outcome, block_scaled};
use crate::graph::{Graph, Program, Segment};
use crate::tensor::cpu::Cpu;
use crate::tensor::op::{Attention, Calibration, Op, Weight};
use crate::tensor::{Backend, BufferId, Bytes, DType, Device, HostTensor, View, low_bit, random};
use crate::{Error, Result};

/// NaNs beside each row: reading one spoils the result, and writing one is noticed.
const GUARD_COLS: usize = 8;

/// How far apart the rows of a tensor lie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Spacing {
    #[default]
    Near,
    /// The last row lies past 2^32 bytes and 2^31 elements. That takes 9 GB of address space for each tensor.
    Far,
}

/// A case's tensors and operations, for any device.
#[derive(Default)]
pub struct Fixture {
    rng: fastrand::Rng,
    spacing: Spacing,
    is_coarse: bool,
    /// The size of each buffer.
    sizes: Vec<usize>,
    /// Each tensor with its guard, and what to write there first.
    contents: Vec<(View, HostTensor)>,
    /// The operations, of which the last is the one that is checked.
    ops: Vec<Op>,
    has_narrow_panels: bool,
}

/// A fixture as one kind of device runs it.
pub struct Lowered {
    graph: Graph,
    segment: Segment,
}

impl Lowered {
    pub fn ops(&self) -> &[Op] {
        self.graph.ops(self.segment)
    }
}

impl Fixture {
    pub(super) fn new(seed: u64, spacing: Spacing, build: impl Fn(&mut Self) -> Op) -> Self {
        let mut fixture = Self { rng: fastrand::Rng::with_seed(seed), spacing, ..Self::default() };
        let op = build(&mut fixture);
        fixture.ops.push(op);
        fixture
    }

    /// Returns the operation that is checked, before lowering.
    pub fn op(&self) -> &Op {
        self.ops.last().expect("added in `new`")
    }

    pub(super) fn lower(&self, backend: Backend) -> Lowered {
        let mut graph = Graph::new(backend);
        if self.has_narrow_panels {
            graph.set_dequantisation_scratch(1);
        }
        self.sizes.iter().for_each(|&bytes| _ = graph.state(DType::U8, 1, bytes));
        self.ops.iter().for_each(|op| _ = graph.push(op.clone()));
        Lowered { segment: graph.end_segment(), graph }
    }

    /// Returns what a view holds before the operation, row by row.
    pub fn initial(&self, view: View) -> Vec<Vec<f32>> {
        let (whole, tensor) =
            self.contents.iter().find(|(whole, _)| whole.buffer == view.buffer).expect("a fixture's view");
        let (first_row, first_col) = (view.offset / whole.pitch, view.offset % whole.pitch / view.dtype.block().1);
        let visible = |row: &[f32]| row[first_col..][..view.cols].to_vec();
        tensor.values().chunks(tensor.cols).skip(first_row).take(view.rows).map(visible).collect()
    }

    /// Returns the bytes of a whole tensor that has no guard.
    pub fn initial_bytes(&self, view: View) -> Bytes {
        self.contents.iter().find(|(whole, _)| whole.buffer == view.buffer).expect("a fixture's view").1.bytes()
    }

    pub(super) fn run(&self, device: &dyn Device, lowered: &Lowered) -> Result<Outcome> {
        let mut program = Program::isolated(device, &lowered.graph)?;
        program
            .write_all(device, &Vec::from_iter(self.contents.iter().map(|(view, tensor)| (*view, tensor.bytes()))))?;
        program.run(lowered.segment)?;

        // The parts of a pair write consecutive rows of one tensor.
        let parts = self.op().parts();
        if let Some(each) = parts.iter().map(|part| block_scaled::read(&program, part)).collect::<Option<Vec<_>>>() {
            let rows = each.into_iter().collect::<Result<Vec<_>>>()?.concat();
            return Ok(Outcome { cols: rows[0].len(), values: rows.concat(), tolerance: Tolerance::EXACT });
        }
        let out = View { rows: self.op().rows(), ..parts[0].output() };
        // An output that must be dense has no guard, but ends where its allocation does.
        let values = match self.contents.iter().find(|(whole, _)| whole.buffer == out.buffer) {
            Some(&(whole, _)) => without_guard(&program.read_values(whole)?, whole.cols, out.cols)?,
            None if out.dtype.has_trailer() => dequantised(&program, out)?,
            None => program.read_values(out)?,
        };
        Ok(Outcome { values, cols: out.depth(), tolerance: Tolerance::of(&parts[0]) })
    }

    /// Returns the CPU's result.
    pub(super) fn expected(&self) -> Result<Vec<f32>> {
        Ok(self.run(&Cpu::detect(), &self.lower(Backend::Cpu))?.values)
    }

    /// Returns the CPU's result for exact attention, if the operation is attention in 8 bits.
    pub(super) fn exact_attention(&self) -> Result<Option<Vec<f32>>> {
        let &Op::Attention(op @ Attention { is_int8: true, .. }) = self.op() else { return Ok(None) };
        let ops = vec![Attention { is_int8: false, ..op }.into()];
        Self { sizes: self.sizes.clone(), contents: self.contents.clone(), ops, ..Self::default() }.expected().map(Some)
    }

    /// Adds an operation that runs before the one that is checked.
    pub(super) fn first(&mut self, op: impl Into<Op>) {
        self.ops.push(op.into());
    }

    /// Makes the graph dequantise weights in the narrowest panels.
    pub(super) fn narrow_panels(&mut self) {
        self.has_narrow_panels = true;
    }

    /// Adds a tensor with no guard and no contents.
    pub(super) fn bare(&mut self, dtype: DType, rows: usize, cols: usize) -> View {
        let layout = if dtype == DType::U8 { View::dense } else { View::padded };
        let view = layout(BufferId(self.sizes.len()), dtype, rows, cols);
        self.sizes.push(view.extent().end);
        view
    }

    /// Makes later inputs multiples of 2^-10. A Hadamard block of them then sums exactly in any order, so no value can
    /// fall on different sides of a rounding.
    pub(super) fn coarsen(&mut self) {
        self.is_coarse = true;
    }

    /// Gives [`Spacing::Near`] to what `make` adds, in a case that has too many tensors for all to be spread.
    pub(super) fn near<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> T {
        let spacing = std::mem::replace(&mut self.spacing, Spacing::Near);
        let made = make(self);
        self.spacing = spacing;
        made
    }

    pub(super) fn size(&mut self, range: impl RangeBounds<usize>) -> usize {
        self.rng.usize(range)
    }

    /// Adds a tensor of `value(noise, row, col)`, where the noise has mean 0 and variance 1.
    pub fn input(&mut self, dtype: DType, shape: (usize, usize), value: impl Fn(f32, usize, usize) -> f32) -> View {
        let (rows, cols) = shape;
        let guarded = cols + GUARD_COLS;
        let mut values = vec![f32::NAN; rows * guarded];
        for (row, values) in values.chunks_mut(guarded).enumerate() {
            for (col, x) in values[..cols].iter_mut().enumerate() {
                *x = value(random::noise(&mut self.rng), row, col);
                *x = if self.is_coarse { (*x * 1024.0).round() / 1024.0 } else { *x };
            }
        }
        let stride = match self.spacing {
            Spacing::Far if rows > 5 => (1usize << 33).div_ceil(dtype.bytes(rows - 1)),
            _ => guarded,
        };
        let whole = self.bare(dtype, rows, stride).slice_cols(0..guarded);
        let mut bytes = vec![0; dtype.bytes(values.len())];
        dtype.encode(&values, &mut bytes);
        self.contents.push((whole, HostTensor::new(dtype, rows, guarded, Bytes::new(bytes))));
        whole.slice_cols(0..cols)
    }

    pub(super) fn noise(&mut self, rows: usize, cols: usize) -> View {
        self.input(DType::BF16, (rows, cols), |noise, _, _| noise)
    }

    pub(super) fn vector(&mut self, cols: usize, mean: f32) -> View {
        self.input(DType::F32, (1, cols), |noise, _, _| mean + 0.5 * noise)
    }

    pub(super) fn output(&mut self, dtype: DType, rows: usize, cols: usize) -> View {
        self.input(dtype, (rows, cols), |_, _, _| f32::NAN)
    }

    /// Adds a weight matrix that preserves the variance of what it multiplies.
    pub(super) fn weights(&mut self, dtype: DType, rows: usize, cols: usize) -> Weight {
        let deviation = (cols as f32).sqrt().recip();
        if dtype.is_low_bit() {
            return self.low_bit(dtype, rows, cols, deviation);
        }
        if dtype.is_packed() {
            return self.packed(dtype, rows, cols, deviation).into();
        }
        self.input(dtype, (rows, cols), |noise, _, _| noise * deviation).into()
    }

    /// Adds such a matrix as FP8 values that reach the top of E4M3's range, with `runs` scales in each row.
    pub(super) fn scaled_weights(&mut self, dtype: DType, rows: usize, cols: usize, runs: usize) -> Weight {
        const DEVIATION: f32 = 224.0;
        let scale = |noise: f32, _, _| (1.0 + 0.3 * noise) / DEVIATION / (cols as f32).sqrt();
        let scales = Some(self.input(DType::F32, (runs, rows), scale));
        Weight { scales, ..self.packed(dtype, rows, cols, DEVIATION).into() }
    }

    /// Adds random codes, with scales that give them about that deviation. If inputs are coarse, every scale is a power
    /// of two, so that sums are exact.
    pub(super) fn low_bit(&mut self, dtype: DType, rows: usize, cols: usize, deviation: f32) -> Weight {
        let (values, (bands, words)) = (self.packed(dtype, rows, cols, 4.0), low_bit::scales_shape(dtype, rows, cols));
        let tiles = random::scale_words(&mut self.rng, dtype, bands * words, self.is_coarse);
        let blocks = (dtype != DType::INT8).then(|| self.stored(DType::F32, bands, words, tiles));
        let (size, is_coarse) = (deviation / if dtype == DType::INT8 { 74.0 } else { 4.0 }, self.is_coarse);
        let scales = Vec::from_iter((0..rows).map(|_| size * (0.5 + self.rng.f32())));
        let scales = scales.into_iter().map(|scale| if is_coarse { scale.log2().round().exp2() } else { scale });
        let scales = Some(self.stored(DType::F32, 1, rows, scales.flat_map(f32::to_le_bytes).collect()));
        let levels = (dtype == DType::NF4).then(|| self.vector(16, 0.0));
        let calibration = Some(Calibration { input_scale: Some(1.0), shift: 0.0 });
        Weight { values, scales, blocks, columns: None, levels, rotation: None, calibration }
    }

    fn packed(&mut self, dtype: DType, rows: usize, cols: usize, deviation: f32) -> View {
        let bytes = random::weights(&mut self.rng, dtype, rows * cols, deviation);
        self.stored(dtype, rows, cols, bytes)
    }

    fn stored(&mut self, dtype: DType, rows: usize, cols: usize, bytes: Vec<u8>) -> View {
        let view = View::dense(self.bare(DType::U8, 1, bytes.len()).buffer, dtype, rows, cols);
        self.contents.push((view, HostTensor::new(dtype, rows, cols, Bytes::new(bytes))));
        view
    }
}

fn without_guard(guarded: &[f32], guarded_cols: usize, cols: usize) -> Result<Vec<f32>> {
    let rows = Vec::from_iter(guarded.chunks(guarded_cols).map(|row| row.split_at(cols)));
    if rows.iter().flat_map(|row| row.1).any(|x| !x.is_nan()) {
        return Err(Error::device("it wrote past the end of a row"));
    }
    Ok(Vec::from_iter(rows.into_iter().map(|row| row.0)).concat())
}

/// Returns each value times its row's scale.
fn dequantised(program: &Program, out: View) -> Result<Vec<f32>> {
    let [values, trailers] = out.split_cols([out.depth(), out.cols - out.depth()]);
    let scales = program.read_values(View { dtype: DType::F32, cols: 1, ..trailers })?;
    let scaled = |(index, value): (usize, f32)| value * scales[index / values.cols];
    Ok(program.read_values(values)?.into_iter().enumerate().map(scaled).collect())
}
