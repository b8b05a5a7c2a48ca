//! Changes that are laid over a model's tensors as a graph is described. The tensors themselves are never touched, so
//! they stay packed, stream, and remain loaded when the adapters change.
//!
//! | Change | Becomes |
//! |---|---|
//! | [`LowRank`] | one narrow GEMM, and a few more columns of K in the layer's own |
//! | [`Difference`] | a patch to the weight, in the scratch that it is dequantised into |
//! | to a vector or an embedding table | another, which the host derives |
//!
//! The low-rank branch of an SVDQuant weight joins its LoRAs, as one more of them.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use crate::tensor::{DType, HostTensor};

/// The change `scale * up down`.
pub struct LowRank {
    pub up: HostTensor,
    pub down: HostTensor,
    pub scale: f32,
}

/// A change to a whole weight, in the form that [`Patch`](crate::tensor::op::Patch) takes.
pub struct Difference {
    pub outer: Padded,
    pub inner: Inner,
    pub gain: Option<Padded>,
    pub strength: f32,
}

impl Difference {
    fn of([down, up]: &[HostTensor; 2]) -> Self {
        let outer = Padded::new(DType::F32, &HostTensor::from_values(DType::F32, 1, vec![1.0]));
        Self {
            outer,
            inner: Inner::Factored { left: up.clone(), right: vec![down.transposed()] },
            gain: None,
            strength: 1.0,
        }
    }
}

pub enum Inner {
    Stored(Padded),
    /// `left right^T`, or with two `right` the elementwise product of both. Their columns are a multiple of eight.
    Factored {
        left: HostTensor,
        right: Vec<HostTensor>,
    },
}

/// A matrix with zeros after its `cols`, so that kernels can address its rows.
pub struct Padded {
    pub tensor: HostTensor,
    pub cols: usize,
}

impl Padded {
    pub fn new(dtype: DType, matrix: &HostTensor) -> Self {
        Self { tensor: matrix.placed(dtype, 0, matrix.cols.next_multiple_of(8)), cols: matrix.cols }
    }
}

/// A change, and the part of one matrix that it covers.
pub struct Placed<T> {
    pub rows: Range<usize>,
    /// The change's own row that goes with the first of those.
    pub first_row: usize,
    pub change: Arc<T>,
}

/// Tensors are known by their identity, which stays theirs because they are held here.
#[derive(Default)]
pub struct Adapters {
    held: Vec<HostTensor>,
    low_rank: HashMap<usize, Vec<Placed<LowRank>>>,
    differences: HashMap<usize, Vec<Placed<Difference>>>,
    derived: HashMap<usize, HostTensor>,
    /// The values that have taken the place of a vector's own.
    replaced: HashMap<usize, HostTensor>,
    /// The results of [`Self::stacked`], kept so that a later graph has the same tensors and finds them loaded.
    stacks: Mutex<HashMap<Vec<usize>, [HostTensor; 2]>>,
    /// The results of [`Self::with_shift`], which are kept likewise.
    shifted: Mutex<HashMap<usize, HostTensor>>,
    /// The matrices whose own low-rank branch has become their first difference.
    merged: HashSet<usize>,
}

impl Adapters {
    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    fn hold(&mut self, tensor: &HostTensor) -> usize {
        self.held.push(tensor.clone());
        tensor.identity()
    }

    pub fn add_low_rank(&mut self, matrix: &HostTensor, placed: Placed<LowRank>) {
        let identity = self.hold(matrix);
        self.low_rank.entry(identity).or_default().push(placed);
    }

    pub fn add_difference(&mut self, matrix: &HostTensor, placed: Placed<Difference>) {
        let identity = self.hold(matrix);
        let patches = self.differences.entry(identity).or_default();
        // A gain scales the whole base weight, so a low-rank branch of that must be in the scratch by then.
        if let Some(branch) = matrix.low_rank().filter(|_| placed.change.gain.is_some() && self.merged.insert(identity))
        {
            patches.insert(0, Placed { rows: 0..matrix.rows, first_row: 0, change: Arc::new(Difference::of(branch)) });
        }
        // A gain was worked out for the base weight, so it must not scale what other adapters add. Those that
        // have one keep their order, as in PEFT.
        let base = usize::from(self.merged.contains(&identity));
        let gained = base + patches[base..].partition_point(|patch| patch.change.gain.is_some());
        patches.insert(if placed.change.gain.is_some() { gained } else { patches.len() }, placed);
    }

    /// Adds `scale * change` to the columns of `vector` from `first` on.
    pub fn add_to_vector(&mut self, vector: &HostTensor, first: usize, change: HostTensor, scale: f32) {
        let sum = HostTensor::derive(vector.cols, [self.adapted(vector), change], move |[mut sum, change]| {
            sum[first..].iter_mut().zip(change).for_each(|(sum, change)| *sum += scale * change);
            sum
        });
        let identity = self.hold(vector);
        self.derived.insert(identity, sum);
    }

    /// Puts `new` in the place of a vector's own values. What adapters add to it stays, whatever their order.
    pub fn replace_vector(&mut self, vector: &HostTensor, new: &HostTensor) {
        let before = self.replaced.insert(vector.identity(), new.clone());
        self.add_to_vector(vector, 0, before.unwrap_or_else(|| vector.clone()), -1.0);
        self.add_to_vector(vector, 0, new.clone(), 1.0);
    }

    /// Adds `scale * change` to each row of `table` that is looked up.
    pub fn add_to_table(&mut self, table: &HostTensor, change: HostTensor, scale: f32) {
        let (before, identity) = (self.adapted(table), self.hold(table));
        let sum = HostTensor::from_rows(DType::F32, table.rows, table.cols, move |row, out| {
            before.read_row(row, out);
            out.iter_mut().zip(change.slice_rows(row..row + 1).values()).for_each(|(x, change)| *x += scale * change);
        });
        self.derived.insert(identity, sum);
    }

    pub(super) fn adapted(&self, tensor: &HostTensor) -> HostTensor {
        self.derived.get(&tensor.identity()).unwrap_or(tensor).clone()
    }

    /// Returns a bias plus what it would add to the output to add `shift` to every input of a low-bit matrix.
    pub(super) fn with_shift(&self, bias: &HostTensor, matrix: &HostTensor, shift: f32) -> HostTensor {
        let add =
            move |[bias, sums]: [Vec<f32>; 2]| bias.iter().zip(sums).map(|(bias, sum)| bias + shift * sum).collect();
        let derive = || HostTensor::derive(bias.cols, [self.adapted(bias), matrix.row_sums()], add);
        self.shifted
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(bias.identity())
            .or_insert_with(derive)
            .clone()
    }

    /// Returns a matrix's low-rank terms: its own branch, and then its LoRAs.
    fn terms(&self, matrix: &HostTensor) -> Vec<Placed<LowRank>> {
        let own = matrix.low_rank().filter(|_| !self.merged.contains(&matrix.identity())).map(|[down, up]| {
            let change = Arc::new(LowRank { up: up.clone(), down: down.clone(), scale: 1.0 });
            Placed { rows: 0..matrix.rows, first_row: 0, change }
        });
        let loras = self.low_rank.get(&matrix.identity()).into_iter().flatten();
        let copy = |it: &Placed<LowRank>| Placed { rows: it.rows.clone(), change: it.change.clone(), ..*it };
        own.into_iter().chain(loras.map(copy)).collect()
    }

    /// Returns the differences that touch `rows` of the matrix, cut to them and counted from the first of them.
    pub(super) fn differences(&self, matrix: &HostTensor, rows: Range<usize>) -> Vec<Placed<Difference>> {
        let cut = |placed: &Placed<Difference>| {
            let (start, end) = (placed.rows.start.max(rows.start), placed.rows.end.min(rows.end));
            (start < end).then(|| Placed {
                rows: start - rows.start..end - rows.start,
                first_row: placed.first_row + start - placed.rows.start,
                change: placed.change.clone(),
            })
        };
        self.differences.get(&matrix.identity()).into_iter().flatten().filter_map(cut).collect()
    }

    /// Returns one `down` and one `up`, in BF16, for all the low-rank terms of a layer that is these matrices stacked.
    ///
    /// ```text
    /// down = | A_q |      up = | B_q  0    B[q] |     q and k have adapters of their own,
    ///        | A_k |           | 0    B_k  B[k] |     and another covers the fused matrix
    ///        | A   |           | 0    0    B[v] |
    /// ```
    pub(super) fn stacked(&self, matrices: &[&HostTensor]) -> Option<[HostTensor; 2]> {
        let identities = Vec::from_iter(matrices.iter().map(|matrix| matrix.identity()));
        matrices.iter().any(|matrix| !self.terms(matrix).is_empty()).then(|| {
            let mut stacks = self.stacks.lock().unwrap_or_else(PoisonError::into_inner);
            stacks.entry(identities).or_insert_with(|| self.stack(matrices)).clone()
        })
    }

    fn stack(&self, matrices: &[&HostTensor]) -> [HostTensor; 2] {
        // These list each adapter once, and each block of `up`, with their first ranks.
        let (mut terms, mut blocks) = (Vec::<(usize, Arc<LowRank>)>::new(), Vec::new());
        let (mut rows, mut ranks) = (0, 0);
        for matrix in matrices {
            for Placed { rows: own, first_row, change } in &self.terms(matrix) {
                let is_same = |term: &LowRank| term.down.identity() == change.down.identity();
                let known = terms.iter().find(|(_, term)| is_same(term)).map(|(first, _)| *first);
                if known.is_none() {
                    terms.push((ranks, change.clone()));
                }
                let rows = rows + own.start..rows + own.end;
                blocks.push((known.unwrap_or(ranks), Placed { rows, first_row: *first_row, change: change.clone() }));
                ranks += if known.is_none() { change.down.rows } else { 0 };
            }
            rows += matrix.rows;
        }
        let ranks = ranks.next_multiple_of(8);
        let down = HostTensor::from_rows(DType::BF16, ranks, matrices[0].cols, move |rank, out| {
            match terms.iter().find(|(first, term)| (*first..first + term.down.rows).contains(&rank)) {
                Some((first, term)) => term.down.read_row(rank - first, out),
                None => out.fill(0.0),
            }
        });
        let up = HostTensor::from_rows(DType::BF16, rows, ranks, move |row, out| {
            out.fill(0.0);
            for (first, Placed { rows, first_row, change }) in blocks.iter().filter(|block| block.1.rows.contains(&row))
            {
                let out = &mut out[*first..][..change.up.cols];
                change.up.read_row(first_row + row - rows.start, out);
                out.iter_mut().for_each(|x| *x *= change.scale);
            }
        });
        [down, up]
    }
}
