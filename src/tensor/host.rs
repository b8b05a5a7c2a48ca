//! Matrices on the host: slices of a mapped file, or values derived from them when they are first needed.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use super::low_bit::{ALIGNMENT, BAND_ROWS, RowDecoder};
use super::op::{Calibration, Weight, WeightPart};
use super::scales::Scales;
use super::{Bytes, DType};

/// A dense matrix. Its type and shape are known at once and its data only on request, so describing a model and
/// planning its memory read nothing but headers.
#[derive(Clone)]
pub struct HostTensor {
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    pub calibration: Option<Calibration>,
    data: Arc<Data>,
}

enum Data {
    Stored(Bytes),
    /// FP8 values with their scales.
    Scaled(Bytes, Scales),
    LowBit(Box<LowBit>),
    /// Rows of bytes that are gathered from a file's own order.
    Gathered(Arc<Gather>),
    Derived(Box<Fill>),
}

struct LowBit {
    parts: Weight<HostTensor>,
    /// SVDQuant's `[down, up]`, whose product is added to what the parts decode to.
    low_rank: Option<[HostTensor; 2]>,
    /// The decoder, and the values of `down`.
    decoder: OnceLock<(RowDecoder, Vec<f32>)>,
}

type Gather = dyn Fn(usize, &mut [u8]) + Send + Sync;
type Fill = dyn Fn(usize, &mut [f32]) + Send + Sync;

impl HostTensor {
    pub fn new(dtype: DType, rows: usize, cols: usize, bytes: Bytes) -> Self {
        assert_eq!(bytes.len(), rows * dtype.bytes(cols));
        Self::of(dtype, rows, cols, Data::Stored(bytes))
    }

    fn of(dtype: DType, rows: usize, cols: usize, data: Data) -> Self {
        Self { dtype, rows, cols, calibration: None, data: Arc::new(data) }
    }

    /// Makes a matrix whose rows `gather(row, bytes)` writes as they are.
    pub fn gathered(
        dtype: DType,
        rows: usize,
        cols: usize,
        gather: impl Fn(usize, &mut [u8]) + Send + Sync + 'static,
    ) -> Self {
        Self::of(dtype, rows, cols, Data::Gathered(Arc::new(gather)))
    }

    /// Makes a low-bit weight. One of a shape that kernels cannot take is small, and is decoded on the host instead.
    pub fn low_bit(parts: Weight<Self>, low_rank: Option<[Self; 2]>) -> Self {
        let Weight { values: Self { dtype, rows, cols, .. }, calibration, .. } = parts;
        let data = Data::LowBit(Box::new(LowBit { parts, low_rank, decoder: OnceLock::new() }));
        let packed = Self { calibration, ..Self::of(dtype, rows, cols, data) };
        if rows.is_multiple_of(ALIGNMENT) && cols.is_multiple_of(ALIGNMENT) { packed } else { packed.cast(DType::BF16) }
    }

    /// Makes a matrix whose rows `fill(row, values)` computes in FP32, to be rounded once to `dtype`.
    pub fn from_rows(
        dtype: DType,
        rows: usize,
        cols: usize,
        fill: impl Fn(usize, &mut [f32]) + Send + Sync + 'static,
    ) -> Self {
        Self::of(dtype, rows, cols, Data::Derived(Box::new(fill)))
    }

    pub fn from_values(dtype: DType, cols: usize, values: Vec<f32>) -> Self {
        Self::from_rows(dtype, values.len() / cols, cols, move |row, out| {
            out.copy_from_slice(&values[row * cols..][..cols]);
        })
    }

    /// Makes an FP32 vector that `f` computes from the values of `sources`.
    pub fn derive<const N: usize>(
        cols: usize,
        sources: [Self; N],
        f: impl Fn([Vec<f32>; N]) -> Vec<f32> + Send + Sync + 'static,
    ) -> Self {
        Self::from_rows(DType::F32, 1, cols, move |_, out| {
            out.copy_from_slice(&f(sources.each_ref().map(Self::values)))
        })
    }

    /// Joins vectors end to end.
    pub fn concatenate(parts: Vec<Self>) -> Self {
        Self::from_rows(DType::F32, 1, parts.iter().map(|part| part.cols).sum(), move |_, out| {
            out.copy_from_slice(&Vec::from_iter(parts.iter().flat_map(Self::values)));
        })
    }

    /// Multiplies each block of the matrix by its factor in `grid`. FP8 stays packed if kernels can take its blocks.
    pub fn scaled(&self, grid: Self, [block_rows, block_cols]: [usize; 2]) -> Self {
        let (factors, dtype, per_row) = (grid.bytes(), grid.dtype, grid.cols);
        let scales = Scales { factors, dtype, per_row, block_rows, block_cols, first_row: 0 };
        let whole_runs = block_cols.is_multiple_of(8) && self.cols.is_multiple_of(block_cols);
        if self.dtype.is_fp8() && whole_runs && self.rows.is_multiple_of(4) {
            return Self { data: Arc::new(Data::Scaled(self.bytes(), scales)), ..*self };
        }
        let source = self.clone();
        Self::from_rows(DType::BF16, self.rows, self.cols, move |row, out| {
            source.read_row(row, out);
            scales.apply(row, out);
        })
    }

    /// Returns the tensors that a device holds of this weight. [`Self::bytes`] gives only the values.
    pub fn parts(&self) -> Weight<Self> {
        let scales = match &*self.data {
            Data::LowBit(low_bit) => return low_bit.parts.clone(),
            Data::Scaled(_, scales) => scales.clone(),
            _ => return self.clone().into(),
        };
        let scales = Self::from_rows(DType::F32, scales.per_row, self.rows, move |run, out| {
            out.iter_mut().enumerate().for_each(|(row, x)| *x = scales.factor(row, run));
        });
        Weight { scales: Some(scales), ..self.clone().into() }
    }

    /// Returns the `[down, up]` of a low-rank branch that is part of this weight, and that [`Self::parts`] leaves out.
    pub fn low_rank(&self) -> Option<&[Self; 2]> {
        if let Data::LowBit(low_bit) = &*self.data { low_bit.low_rank.as_ref() } else { None }
    }

    /// Returns a vector with the sum of each row of a low-bit weight, without its low-rank branch.
    pub fn row_sums(&self) -> Self {
        let parts = self.parts();
        Self::from_rows(DType::F32, 1, self.rows, move |_, sums| {
            let decoder = parts.row_decoder(parts.values.dtype, Self::values);
            sums.par_chunks_mut(BAND_ROWS).enumerate().for_each(|(band, sums)| {
                let (words, mut values) = (parts.blocks.as_ref().map(|it| it.row(band)), vec![0.0; parts.values.cols]);
                for (row, sum) in (band * BAND_ROWS..).zip(sums) {
                    decoder.decode(row, &parts.values.row(row), words.as_deref(), &mut values);
                    *sum = values.chunks(8).map(|eight| eight.iter().sum::<f32>()).sum();
                }
            });
        })
    }

    /// Returns a number that all clones of a tensor share, and that no other tensor has while one of them lives.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.data).addr()
    }

    /// Returns the data, which is computed anew if it is derived.
    pub fn bytes(&self) -> Bytes {
        match &*self.data {
            Data::Stored(bytes) | Data::Scaled(bytes, _) => bytes.clone(),
            Data::LowBit(low_bit) => low_bit.parts.values.bytes(),
            Data::Gathered(gather) => {
                let mut bytes = vec![0; self.byte_len()];
                bytes.par_chunks_mut(self.pitch()).enumerate().for_each(|(row, bytes)| gather(row, bytes));
                Bytes::new(bytes)
            }
            Data::Derived(fill) => {
                let mut bytes = vec![0; self.byte_len()];
                bytes.par_chunks_mut(self.pitch()).enumerate().for_each_init(
                    || vec![0.0; self.cols],
                    |values, (row, bytes)| {
                        fill(row, values);
                        self.dtype.encode(values, bytes);
                    },
                );
                Bytes::new(bytes)
            }
        }
    }

    pub fn byte_len(&self) -> usize {
        self.rows * self.pitch()
    }

    pub fn values(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.cols];
        values.chunks_mut(self.cols).enumerate().for_each(|(row, out)| self.read_row(row, out));
        values
    }

    pub fn is_finite(&self) -> bool {
        let mut values = vec![0.0; self.cols];
        (0..self.rows).all(|row| {
            self.read_row(row, &mut values);
            values.iter().fold(true, |all, value| all & value.is_finite())
        })
    }

    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        match &*self.data {
            Data::Stored(_) | Data::Gathered(_) => self.dtype.decode(&self.row(row), out),
            Data::Scaled(_, scales) => {
                self.dtype.decode(&self.row(row), out);
                scales.apply(row, out);
            }
            Data::LowBit(low_bit) => low_bit.read_row(row, out),
            Data::Derived(fill) => {
                let mut rounded = vec![0; self.pitch()];
                fill(row, out);
                self.dtype.encode(out, &mut rounded);
                self.dtype.decode(&rounded, out);
            }
        }
    }

    /// Returns the bytes of one row.
    fn row(&self, row: usize) -> Cow<'_, [u8]> {
        match &*self.data {
            Data::Stored(bytes) | Data::Scaled(bytes, _) => bytes[row * self.pitch()..][..self.pitch()].into(),
            _ => self.slice_rows(row..row + 1).bytes().to_vec().into(),
        }
    }

    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        let (first, whole) = (rows.start, self.clone());
        let part = |bytes: &Bytes| bytes.slice(first * self.pitch()..rows.end * self.pitch());
        let data = match &*self.data {
            Data::Stored(bytes) => Data::Stored(part(bytes)),
            Data::Scaled(values, scales) => {
                Data::Scaled(part(values), Scales { first_row: scales.first_row + first, ..scales.clone() })
            }
            Data::LowBit(low_bit) if first.is_multiple_of(BAND_ROWS) => return low_bit.slice_rows(rows),
            Data::LowBit(_) => return self.cast(DType::BF16).slice_rows(rows),
            Data::Gathered(gather) => {
                let gather = gather.clone();
                Data::Gathered(Arc::new(move |row, bytes| gather(first + row, bytes)))
            }
            Data::Derived(_) => Data::Derived(Box::new(move |row, out| whole.read_row(first + row, out))),
        };
        Self { rows: rows.len(), data: Arc::new(data), ..*self }
    }

    /// Returns some columns in FP32. It suits vectors, since each row is decoded whole.
    pub fn slice_cols(&self, cols: Range<usize>) -> Self {
        let whole = self.clone();
        Self::from_rows(DType::F32, self.rows, cols.len(), move |row, out| {
            out.copy_from_slice(&whole.slice_rows(row..row + 1).values()[cols.clone()]);
        })
    }

    /// Pads each row with zeros to `cols` values, of which the original ones start at column `first`.
    pub fn placed(&self, dtype: DType, first: usize, cols: usize) -> Self {
        let source = self.clone();
        Self::from_rows(dtype, self.rows, cols, move |row, out| {
            out.fill(0.0);
            source.read_row(row, &mut out[first..][..source.cols]);
        })
    }

    /// Returns the transpose in FP32. The whole matrix is decoded when the first row is asked for, and kept.
    pub fn transposed(&self) -> Self {
        let (source, values) = (self.clone(), OnceLock::new());
        Self::from_rows(DType::F32, self.cols, self.rows, move |row, out| {
            let column = values.get_or_init(|| source.values()).iter().skip(row).step_by(source.cols);
            out.iter_mut().zip(column).for_each(|(x, value)| *x = *value);
        })
    }

    /// Returns the same values in rows of another length. They stay packed if those rows are whole blocks.
    pub fn reshaped(&self, rows: usize, cols: usize) -> Self {
        assert!(rows * cols == self.rows * self.cols && self.parts().scales.is_none());
        let (dtype, bytes, block) = (self.dtype, self.bytes(), self.dtype.block().0);
        if cols.is_multiple_of(block) {
            return Self::new(dtype, rows, cols, bytes);
        }
        Self::from_rows(DType::BF16, rows, cols, move |row, out| {
            let (start, end) = (row * cols / block * block, ((row + 1) * cols).next_multiple_of(block));
            let mut values = vec![0.0; end - start];
            dtype.decode(&bytes[dtype.bytes(start)..dtype.bytes(end)], &mut values);
            out.copy_from_slice(&values[row * cols - start..][..cols]);
        })
    }

    /// Converts the values to `dtype`, which must not be a packed format.
    pub fn cast(&self, dtype: DType) -> Self {
        let source = self.clone();
        if dtype == self.dtype {
            return source;
        }
        Self::from_rows(dtype, self.rows, self.cols, move |row, out| source.read_row(row, out))
    }

    fn pitch(&self) -> usize {
        self.dtype.bytes(self.cols)
    }
}

impl LowBit {
    fn read_row(&self, row: usize, out: &mut [f32]) {
        let Self { parts, low_rank, .. } = self;
        let (decoder, down) = self.decoder.get_or_init(|| {
            let down = low_rank.as_ref().map(|[down, _]| down.values());
            (parts.row_decoder(parts.values.dtype, HostTensor::values), down.unwrap_or_default())
        });
        let band = parts.blocks.as_ref().map(|blocks| blocks.row(row / BAND_ROWS));
        decoder.decode(row, &parts.values.row(row), band.as_deref(), out);
        let up = low_rank.iter().flat_map(|[_, up]| up.slice_rows(row..row + 1).values());
        for (factor, down) in up.zip(down.chunks(out.len())) {
            out.iter_mut().zip(down).for_each(|(x, down)| *x += factor * down);
        }
    }

    fn slice_rows(&self, rows: Range<usize>) -> HostTensor {
        let parts = self.parts.map(|part, tensor| match part {
            WeightPart::Values => tensor.slice_rows(rows.clone()),
            WeightPart::Scales => tensor.slice_cols(rows.clone()),
            WeightPart::Blocks => tensor.slice_rows(rows.start / BAND_ROWS..rows.end.div_ceil(BAND_ROWS)),
            WeightPart::Columns | WeightPart::Levels => tensor.clone(),
        });
        HostTensor::low_bit(parts, self.low_rank.as_ref().map(|[down, up]| [down.clone(), up.slice_rows(rows)]))
    }
}
