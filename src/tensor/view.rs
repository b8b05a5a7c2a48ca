//! Views: matrices inside buffers that need not exist yet.

use std::ops::Range;

use super::DType;

/// Names a buffer. [`Bindings`](super::Bindings) says where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// Rows of plain types start on this boundary, the width of a kernel's loads.
pub(super) const ROW_ALIGNMENT: usize = 16;

/// A row-major matrix within a buffer. Slicing is free, and replaces every split and concatenation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub buffer: BufferId,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    /// The number of bytes from the start of the buffer.
    pub offset: usize,
    /// The number of bytes from one row to the next.
    pub pitch: usize,
}

impl View {
    /// Views a whole buffer with no gaps, as weights lie in a file.
    pub fn dense(buffer: BufferId, dtype: DType, rows: usize, cols: usize) -> Self {
        Self { buffer, dtype, rows, cols, offset: 0, pitch: dtype.bytes(cols) }
    }

    /// Views a whole buffer with rows padded so that kernels can take any number of columns.
    pub fn padded(buffer: BufferId, dtype: DType, rows: usize, cols: usize) -> Self {
        Self { pitch: dtype.bytes(cols).next_multiple_of(ROW_ALIGNMENT), ..Self::dense(buffer, dtype, rows, cols) }
    }

    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows {rows:?} of {self:?}");
        Self { rows: rows.len(), offset: self.offset + rows.start * self.pitch, ..self }
    }

    pub fn slice_cols(self, cols: Range<usize>) -> Self {
        assert!(cols.start <= cols.end && cols.end <= self.cols, "columns {cols:?} of {self:?}");
        Self { cols: cols.len(), offset: self.offset + self.dtype.bytes(cols.start), ..self }
    }

    pub fn row(self, row: usize) -> Self {
        self.slice_rows(row..row + 1)
    }

    /// Broadcasts a single row to `rows` rows. The result is only for reading.
    pub fn repeated(self, rows: usize) -> Self {
        assert_eq!(self.rows, 1);
        Self { rows, pitch: 0, ..self }
    }

    /// Splits the columns into consecutive runs of the given widths.
    pub fn split_cols<const N: usize>(self, widths: [usize; N]) -> [Self; N] {
        assert_eq!(widths.iter().sum::<usize>(), self.cols);
        let mut end = 0;
        widths.map(|width| {
            end += width;
            self.slice_cols(end - width..end)
        })
    }

    /// Splits the columns into `N` equal runs.
    pub fn chunks<const N: usize>(self) -> [Self; N] {
        self.split_cols([self.cols / N; N])
    }

    pub fn shape(self) -> (usize, usize) {
        (self.rows, self.cols)
    }

    /// Views the same memory as bytes.
    pub fn as_bytes(self) -> Self {
        Self { dtype: DType::U8, cols: self.row_bytes(), ..self }
    }

    pub fn row_bytes(self) -> usize {
        self.dtype.bytes(self.cols)
    }

    /// Returns the bytes of the buffer from the first value to the last, gaps included.
    pub fn extent(self) -> Range<usize> {
        self.offset..self.offset + self.rows.checked_sub(1).map_or(0, |last| last * self.pitch + self.row_bytes())
    }

    pub fn is_dense(self) -> bool {
        self.rows <= 1 || self.pitch == self.row_bytes()
    }

    /// Whether kernels can address it: packed views are read as one run of bytes, and others row by row.
    pub fn is_aligned(self) -> bool {
        let rows = match self.dtype {
            DType::U8 => self.is_dense(),
            dtype if dtype.is_packed() && !dtype.is_low_bit() => self.is_dense(),
            _ => self.rows <= 1 || self.pitch.is_multiple_of(ROW_ALIGNMENT),
        };
        rows && self.offset.is_multiple_of(ROW_ALIGNMENT)
    }
}
