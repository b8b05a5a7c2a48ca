//! What one adapter does to one layer, and how that is laid over the layer's tensors.

use std::sync::{Arc, LazyLock};

use super::Target;
use super::target::{Run, length, starts};
use crate::graph::adapters::{Adapters, Difference, Inner, LowRank, Padded, Placed};
use crate::tensor::op::HEAD_SIZE;
use crate::tensor::{DType, HostTensor};

/// A matrix, as it is stored.
#[derive(Clone)]
pub enum Factor {
    Whole(HostTensor),
    /// The matrix product `left right`.
    LowRank([HostTensor; 2]),
    /// The elementwise product of two such matrix products.
    Hadamard([[HostTensor; 2]; 2]),
}

/// The change `scale * kron(outer, inner)`.
#[derive(Clone)]
pub struct Delta {
    pub outer: Option<Factor>,
    pub inner: Factor,
    pub scale: f32,
}

#[derive(Default)]
pub struct Change {
    pub weight: Option<Delta>,
    /// DoRA's magnitudes: a column with a norm for each row of the adapted weight, or a row with one for each column.
    pub magnitudes: Option<HostTensor>,
    /// The change to a norm's gain.
    pub gain: Option<HostTensor>,
    /// The gain that replaces a norm's own, whatever the adapter's strength.
    pub whole_gain: Option<HostTensor>,
    /// The changes to the bias, each with its scale.
    pub biases: Vec<(HostTensor, f32)>,
}

impl Factor {
    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::Whole(matrix) => [matrix.rows, matrix.cols],
            Self::LowRank([left, right]) | Self::Hadamard([[left, right], _]) => [left.rows, right.cols],
        }
    }

    /// Returns the matrix, multiplied out on the host, a row at a time.
    fn on_host(&self) -> HostTensor {
        let [rows, cols] = self.shape();
        match self.clone() {
            Self::Whole(matrix) => matrix,
            Self::LowRank([left, right]) => {
                let right = LazyLock::new(move || right.values());
                HostTensor::from_rows(DType::F32, rows, cols, move |row, out| {
                    out.fill(0.0);
                    for (factor, right) in row_of(&left, row).into_iter().zip(right.chunks(cols)) {
                        out.iter_mut().zip(right).for_each(|(x, right)| *x += factor * right);
                    }
                })
            }
            Self::Hadamard(products) => {
                let [first, second] = products.map(|product| Self::LowRank(product).on_host());
                HostTensor::from_rows(DType::F32, rows, cols, move |row, out| {
                    first.read_row(row, out);
                    out.iter_mut().zip(row_of(&second, row)).for_each(|(x, other)| *x *= other);
                })
            }
        }
    }

    /// Returns the operands for the device to multiply. Two products share one left operand, each using its own ranks.
    fn on_device(&self) -> Inner {
        let products = match self {
            Self::Whole(matrix) => return Inner::Stored(Padded::new(DType::BF16, matrix)),
            Self::LowRank(product) => vec![product.clone()],
            Self::Hadamard(products) => products.to_vec(),
        };
        let each = products.iter().map(|[left, _]| left.cols).max().unwrap_or(0).next_multiple_of(8);
        let ranks = each * products.len();
        let placed = |(index, [_, right]): (usize, &[HostTensor; 2])| {
            right.transposed().placed(DType::BF16, index * each, ranks)
        };
        let right = products.iter().enumerate().map(placed).collect();
        let left = HostTensor::from_rows(DType::BF16, self.shape()[0], ranks, move |row, out| {
            out.fill(0.0);
            out.chunks_mut(each).zip(&products).for_each(|(out, [left, _])| left.read_row(row, &mut out[..left.cols]));
        });
        Inner::Factored { left, right }
    }
}

fn row_of(matrix: &HostTensor, row: usize) -> Vec<f32> {
    let mut values = vec![0.0; matrix.cols];
    matrix.read_row(row, &mut values);
    values
}

/// Returns the matrix reordered, so that row `2i + h` of each head is row `i` of its half `h`.
fn interleaved(matrix: &HostTensor) -> HostTensor {
    let source = matrix.clone();
    HostTensor::from_rows(DType::F32, matrix.rows, matrix.cols, move |row, out| {
        let (head, within) = (row / HEAD_SIZE, row % HEAD_SIZE);
        source.read_row(head * HEAD_SIZE + within % 2 * (HEAD_SIZE / 2) + within / 2, out);
    })
}

impl Delta {
    pub fn shape(&self) -> [usize; 2] {
        let ([a, b], [c, d]) = (self.outer.as_ref().map_or([1, 1], Factor::shape), self.inner.shape());
        [a.saturating_mul(c), b.saturating_mul(d)]
    }

    /// Returns the change, multiplied out on the host a row at a time, with the scale in it.
    fn on_host(&self) -> HostTensor {
        let (outer, inner, [rows, cols]) = (self.outer(), self.inner.on_host(), self.shape());
        HostTensor::from_rows(DType::F32, rows, cols, move |row, out| {
            let values = row_of(&inner, row % inner.rows);
            for (out, factor) in out.chunks_mut(inner.cols).zip(row_of(&outer, row / inner.rows)) {
                out.iter_mut().zip(&values).for_each(|(x, value)| *x = factor * value);
            }
        })
    }

    /// Reorders the rows for an interleaved target. A Kronecker product has no rows to move until it is multiplied out.
    fn interleaved(&self) -> Self {
        let left_of = |[left, right]: &[HostTensor; 2]| [interleaved(left), right.clone()];
        let inner = match &self.inner {
            _ if self.outer.is_some() => {
                return Self { outer: None, inner: Factor::Whole(interleaved(&self.on_host())), scale: 1.0 };
            }
            Factor::Whole(matrix) => Factor::Whole(interleaved(matrix)),
            Factor::LowRank(product) => Factor::LowRank(left_of(product)),
            Factor::Hadamard(products) => Factor::Hadamard(products.each_ref().map(left_of)),
        };
        Self { outer: None, inner, scale: self.scale }
    }

    /// Returns the change with its columns cut or padded by `f`. A Kronecker product must be multiplied out first.
    fn map_cols(&self, f: impl Fn(&HostTensor) -> HostTensor) -> Self {
        let right_of = |[left, right]: &[HostTensor; 2]| [left.clone(), f(right)];
        let inner = match &self.inner {
            _ if self.outer.is_some() => {
                return Self { outer: None, inner: Factor::Whole(f(&self.on_host())), scale: 1.0 };
            }
            Factor::Whole(matrix) => Factor::Whole(f(matrix)),
            Factor::LowRank(product) => Factor::LowRank(right_of(product)),
            Factor::Hadamard(products) => Factor::Hadamard(products.each_ref().map(right_of)),
        };
        Self { outer: None, inner, scale: self.scale }
    }

    /// Lays the change over a target's matrices, with DoRA's `gain` if there is one.
    fn add_to(&self, target: &Target, gain: Option<HostTensor>, strength: f32, adapters: &mut Adapters) {
        if let (Self { outer: None, inner: Factor::LowRank([up, down]), scale }, None) = (self, &gain) {
            let change = LowRank { up: up.clone(), down: down.clone(), scale: strength * scale };
            return place(change, target).for_each(|(matrix, placed)| adapters.add_low_rank(matrix, placed));
        }
        let padded = |tensor: HostTensor| Padded::new(DType::F32, &tensor);
        let (outer, inner) = (padded(self.outer()), self.inner.on_device());
        let change = Difference { outer, inner, gain: gain.map(padded), strength };
        place(change, target).for_each(|(matrix, placed)| adapters.add_difference(matrix, placed));
    }

    /// Returns the outer factor, multiplied by the scale.
    fn outer(&self) -> HostTensor {
        let (outer, scale) = (self.outer.as_ref().map(Factor::on_host), self.scale);
        let outer = outer.unwrap_or_else(|| HostTensor::from_values(DType::F32, 1, vec![1.0]));
        HostTensor::from_rows(DType::F32, outer.rows, outer.cols, move |row, out| {
            outer.read_row(row, out);
            out.iter_mut().for_each(|x| *x *= scale);
        })
    }

    /// Returns the gains that bring each row or column of the adapted weight to its magnitude. This alone reads the
    /// base weights, once, when it is first needed.
    fn gains(&self, magnitudes: &HostTensor, matrices: &[Run]) -> HostTensor {
        let (outer, inner, matrices) = (self.outer(), self.inner.on_host(), matrices.to_vec());
        let (wanted, [rows, cols]) = (magnitudes.clone(), self.shape());
        let gains = LazyLock::new(move || {
            let mut squares = vec![0.0; wanted.rows * wanted.cols];
            let base = matrices.iter().flat_map(|run| run.range.clone().map(|row| row_of(&run.tensor, row)));
            for (row, mut values) in (0..rows).zip(base) {
                let differences = row_of(&inner, row % inner.rows);
                for (values, factor) in values.chunks_mut(inner.cols).zip(row_of(&outer, row / inner.rows)) {
                    values.iter_mut().zip(&differences).for_each(|(x, d)| *x = (*x + factor * d).powi(2));
                }
                match wanted.cols == cols {
                    true => squares.iter_mut().zip(values).for_each(|(sum, square)| *sum += square),
                    false => squares[row] = values.iter().sum(),
                }
            }
            let gain = |(wanted, squares): (f32, f32)| wanted / (squares.sqrt() + f32::EPSILON);
            Vec::from_iter(wanted.values().into_iter().zip(squares).map(gain))
        });
        let width = magnitudes.cols;
        HostTensor::from_rows(DType::F32, magnitudes.rows, width, move |row, out| {
            out.copy_from_slice(&gains[row * width..][..width])
        })
    }
}

impl Change {
    /// Returns the change to the weight. One to the latent's columns alone leaves those of the conditioning as they are.
    fn weight_for(&self, target: &Target) -> Option<Delta> {
        let delta = self.weight.clone()?;
        let is_narrow =
            |&[_, cols]: &[usize; 2]| target.latent_cols == Some(delta.shape()[1]) && cols > delta.shape()[1];
        let wider = target.shape().filter(is_narrow).filter(|_| self.magnitudes.is_none());
        Some(wider.map_or(delta.clone(), |[_, cols]| delta.map_cols(|matrix| matrix.placed(DType::F32, 0, cols))))
    }

    /// Returns its size and the target's, in words, if they differ.
    pub fn shape_mismatch(&self, target: &Target) -> Option<[String; 2]> {
        let describe =
            |shape: Option<[usize; 2]>| shape.map_or("a norm".into(), |[rows, cols]| format!("{rows}x{cols}"));
        if let Some(delta) = self.weight_for(target).filter(|delta| Some(delta.shape()) != target.shape()) {
            return Some([describe(Some(delta.shape())), describe(target.shape())]);
        }
        let biases = self.biases.iter().filter(|_| !target.biases.is_empty()).map(|(bias, _)| (bias, &target.biases));
        let mut vectors = self.gain.iter().chain(&self.whole_gain).map(|gain| (gain, &target.gains)).chain(biases);
        let (vector, runs) = vectors.find(|(vector, runs)| vector.cols != length(runs))?;
        Some([vector.cols, length(runs)].map(|length| format!("a vector of {length}")))
    }

    /// Returns false for a DoRA of an embedding, which has norms that its trainers do not agree on.
    pub fn can_change(&self, target: &Target) -> bool {
        !(target.is_table && self.magnitudes.is_some())
    }

    /// Adds the change to `adapters`. Its shapes must fit the target.
    pub fn apply(&self, target: &Target, strength: f32, adapters: &mut Adapters) {
        for (gain, Run { tensor, .. }) in self.whole_gain.iter().zip(&target.gains) {
            adapters.replace_vector(tensor, gain);
        }
        if strength == 0.0 {
            return;
        }
        let gain = self.gain.iter().map(|gain| (gain, 1.0, &target.gains));
        let biases = self.biases.iter().map(|(bias, scale)| (bias, *scale, &target.biases));
        for (vector, scale, runs) in gain.chain(biases) {
            for (start, Run { tensor, range }) in starts(runs) {
                let change = vector.slice_cols(start..start + range.len());
                adapters.add_to_vector(tensor, range.start, change, strength * scale);
            }
        }
        let (mut weight, mut magnitudes) = (self.weight_for(target), self.magnitudes.clone());
        if target.is_interleaved {
            weight = weight.map(|delta| delta.interleaved());
            magnitudes = magnitudes.map(|wanted| if wanted.rows > 1 { interleaved(&wanted) } else { wanted });
        }
        let Some(delta) = weight else { return };
        if target.is_table {
            return adapters.add_to_table(&target.matrices[0].tensor, delta.on_host(), strength);
        }
        let gain = magnitudes.map(|wanted| delta.gains(&wanted, &target.matrices));
        if target.column_parts.is_empty() {
            return delta.add_to(target, gain, strength, adapters);
        }
        let mut end = 0;
        for part in &target.column_parts {
            let cols = end..end + part.cols;
            end = cols.end;
            let gain = gain.as_ref().map(|all| if all.cols > 1 { all.slice_cols(cols.clone()) } else { all.clone() });
            delta.map_cols(|matrix| matrix.slice_cols(cols.clone())).add_to(
                &Target::matrix(part),
                gain,
                strength,
                adapters,
            );
        }
    }
}

fn place<T>(change: T, target: &Target) -> impl Iterator<Item = (&HostTensor, Placed<T>)> {
    let change = Arc::new(change);
    starts(&target.matrices).map(move |(first_row, run)| {
        (&run.tensor, Placed { rows: run.range.clone(), first_row, change: change.clone() })
    })
}
