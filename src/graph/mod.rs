//! A model's work as a list of operations, the memory plan that follows from it, and its execution.
//!
//! Models describe and the graph runs. A [`Graph`] touches no device and reads no weights, so its [`Plan`] is exact and
//! needs no GPU. Loading it on a device gives a [`Program`], whose weights outlive it in a [`WeightCache`].

pub mod adapters;
mod attention;
mod conversion;
mod dequantise;
mod fusion;
mod grouping;
mod layout;
mod linear;
mod marking;
mod moments;
mod pair;
mod phase;
mod plan;
mod quantise;
mod runtime;
mod weights;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use self::adapters::Adapters;
pub use self::conversion::Conversion;
use self::phase::Marks;
pub use self::phase::Phase;
pub use self::plan::{Placement, Plan};
pub use self::runtime::{Loader, Program, WeightCache};
pub use self::weights::{AtLoad, Segment};
use self::weights::{Form, GroupSpan, LayerUse, WeightEntry, WeightGroup};
use crate::tensor::op::{Convert, Op};
use crate::tensor::{Backend, BufferId, DType, HostTensor, View};
use crate::{AttentionPath, Precision};

enum Buffer {
    /// A part of the model, which belongs to a weight group.
    Weight(WeightEntry),
    /// A table that is made for this graph.
    Constant(HostTensor),
    /// A tensor that the host reads or writes. It keeps its place for the life of the program.
    State { bytes: usize },
    /// A tensor that shares arena memory with others whose live ranges do not overlap its own.
    Temporary { bytes: usize },
}

impl Buffer {
    fn bytes(&self) -> usize {
        match self {
            Self::Weight(entry) => entry.bytes(),
            Self::Constant(tensor) => tensor.byte_len(),
            Self::State { bytes } | Self::Temporary { bytes } => *bytes,
        }
    }
}

#[derive(Default)]
pub struct Graph {
    backend: Backend,
    /// Overrides how much of a layer is dequantised at a time.
    dequantisation_scratch: Option<usize>,
    at_load: AtLoad,
    /// What each weight that is held as it is stored could have become.
    convertible: HashMap<BufferId, Form>,
    precision: Precision,
    adapters: Arc<Adapters>,
    buffers: Vec<Buffer>,
    /// The view of each weight that has been added, so that a layer that runs twice is loaded once.
    entries: HashMap<(usize, Form), View>,
    groups: Vec<Arc<WeightGroup>>,
    segments: Vec<Vec<Op>>,
    /// For each segment, which operations need which weight group.
    spans: Vec<Vec<GroupSpan>>,
    /// The phases of each segment that has any, by the segment's index.
    marks: HashMap<usize, Marks>,
    /// The segment that is being described.
    open: Vec<Op>,
    uses: Vec<LayerUse>,
    layer_inputs: HashSet<BufferId>,
    /// Whether lowering is put off until [`Self::together`] has seen all its parts.
    is_deferring: bool,
}

impl Graph {
    pub fn new(backend: Backend) -> Self {
        Self { backend, ..Self::default() }
    }

    /// Returns what `backend` runs for operations that are taken from another graph.
    pub fn lowered(backend: Backend, ops: &[Op]) -> Vec<Op> {
        let mut graph = Self::new(backend);
        let buffers = ops.iter().flat_map(Op::views).map(|view| view.buffer.0 + 1).max().unwrap_or(0);
        graph.buffers.resize_with(buffers, || Buffer::State { bytes: 0 });
        ops.iter().for_each(|op| _ = graph.push(op.clone()));
        graph.open
    }

    pub fn set_dequantisation_scratch(&mut self, bytes: usize) {
        self.dequantisation_scratch = Some(bytes);
    }

    /// Sets the precision of the layers that [`Self::linear_into`] adds from now on.
    pub fn set_precision(&mut self, precision: Precision) {
        self.precision = precision;
    }

    /// Sets the adapters of the weights and vectors that are added from now on.
    pub fn set_adapters(&mut self, adapters: Arc<Adapters>) {
        self.adapters = adapters;
    }

    /// Returns a bias, a gain or an embedding table, as the adapters leave it.
    pub fn adapted(&self, vector: &HostTensor) -> HostTensor {
        self.adapters.adapted(vector)
    }

    /// Adds a tensor that is no part of the model, exactly as it is.
    pub fn constant(&mut self, tensor: HostTensor) -> View {
        let view = View::dense(self.next_id(), tensor.dtype, tensor.rows, tensor.cols);
        self.buffers.push(Buffer::Constant(tensor));
        view
    }

    /// Adds a bias or a gain, in FP32.
    pub fn vector(&mut self, tensor: &HostTensor) -> View {
        self.entry(&self.adapted(tensor), Form::Cast(DType::F32))
    }

    /// Adds weights that are rounded to BF16 on the host, and never stream.
    pub fn rounded(&mut self, tensor: &HostTensor) -> View {
        self.entry(tensor, Form::Cast(DType::BF16))
    }

    fn entry(&mut self, tensor: &HostTensor, form: Form) -> View {
        let (entry, id) = (WeightEntry { source: tensor.clone(), form }, self.next_id());
        *self.entries.entry(entry.key()).or_insert_with(|| {
            let HostTensor { dtype, rows, cols, .. } = entry.tensor();
            self.buffers.push(Buffer::Weight(entry));
            View::dense(id, dtype, rows, cols)
        })
    }

    /// Adds a constant of FP32 rows of any width.
    pub fn table(&mut self, cols: usize, values: Vec<f32>) -> View {
        let (rows, padded) = (values.len() / cols, cols.next_multiple_of(4));
        let fill = move |row: usize, out: &mut [f32]| out[..cols].copy_from_slice(&values[row * cols..][..cols]);
        self.constant(HostTensor::from_rows(DType::F32, rows, padded, fill)).slice_cols(0..cols)
    }

    /// Adds a tensor that the host will read or write.
    pub fn state(&mut self, dtype: DType, rows: usize, cols: usize) -> View {
        let layout = if dtype == DType::U8 { View::dense } else { View::padded };
        let view = layout(self.next_id(), dtype, rows, cols);
        self.buffers.push(Buffer::State { bytes: view.extent().end });
        view
    }

    /// Adds a tensor that lives from its first use to its last, or throughout if several segments use it.
    pub fn temporary(&mut self, dtype: DType, rows: usize, cols: usize) -> View {
        let view = View::padded(self.next_id(), dtype, rows, cols);
        self.buffers.push(Buffer::Temporary { bytes: view.extent().end });
        view
    }

    /// Adds a BF16 temporary.
    pub fn activation(&mut self, rows: usize, cols: usize) -> View {
        self.temporary(DType::BF16, rows, cols)
    }

    /// Appends a copy of `x` into a new activation.
    pub fn rounded_copy(&mut self, x: View) -> View {
        let out = self.activation(x.rows, x.cols);
        self.push(Convert { x, out })
    }

    /// Adds an activation that is written once, and that only this segment's linear layers read. If they quantise it,
    /// its producer may do so for them, and it then never exists in BF16.
    pub fn layer_input(&mut self, rows: usize, cols: usize) -> View {
        let view = self.activation(rows, cols);
        self.layer_inputs.insert(view.buffer);
        view
    }

    /// Appends an operation to the open segment, and returns its output.
    pub fn push(&mut self, op: impl Into<Op>) -> View {
        let op = op.into();
        let output = op.output();
        if let Op::Pair(pair) = op {
            self.together(*pair, |g, op| _ = g.push(op));
            return output;
        }
        assert!(matches!(self.buffers[output.buffer.0], Buffer::State { .. } | Buffer::Temporary { .. }), "read-only");
        op.check();
        let (first, matrices) = (self.open.len(), self.matrices_of(&op));
        if self.is_deferring {
            self.open.push(op);
        } else {
            self.lower(op, output.rows);
        }
        self.uses.extend((!matrices.is_empty()).then_some(LayerUse { matrices, ops: first..self.open.len() }));
        output
    }

    /// Appends what the device runs for `op`, whose launch has so many `rows`.
    fn lower(&mut self, op: Op, rows: usize) {
        match (op, &self.backend) {
            (Op::Linear(layer), _) => self.push_linear(layer, rows),
            (Op::Attention(op), _) if op.is_int8 => self.push_int8_attention(op),
            (Op::Attention(op), Backend::Cuda(gpu)) if gpu.paths.attention == AttentionPath::Math => {
                self.push_plain_attention(op);
            }
            (Op::GroupNorm(norm), _) => self.push_group_norm(norm),
            (op, _) => self.open.push(op),
        }
    }

    /// Closes the operations pushed since the last call.
    pub fn end_segment(&mut self) -> Segment {
        let segment = Segment(self.segments.len());
        self.fuse_quantisations();
        let spans = self.group(segment);
        self.spans.push(spans);
        self.segments.push(std::mem::take(&mut self.open));
        segment
    }

    pub fn ops(&self, segment: Segment) -> &[Op] {
        &self.segments[segment.0]
    }

    pub fn all_ops(&self) -> impl Iterator<Item = &Op> {
        self.segments.iter().flatten()
    }

    pub fn flop(&self, segment: Segment) -> u64 {
        self.ops(segment).iter().map(Op::flop).sum()
    }

    fn next_id(&self) -> BufferId {
        BufferId(self.buffers.len())
    }
}
