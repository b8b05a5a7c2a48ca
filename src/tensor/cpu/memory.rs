//! Host memory behind the device interface. All raw pointers of the CPU back end are here.

use std::ops::Range;
use std::{ptr, slice};

use rayon::prelude::*;

use super::simd::{Simd, vectorised};
use crate::Result;
use crate::tensor::{Address, Bindings, DType, Memory, Pages, Rows, View};

pub struct Allocation(pub Pages);

impl Allocation {
    fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is ours, and operations use it only within `Executable::run`, which does not overlap this.
        unsafe { slice::from_raw_parts_mut(self.0.start(), self.0.size()) }
    }
}

impl Memory for Allocation {
    fn address(&self) -> Address {
        self.0.start().expose_provenance() as Address
    }

    fn write_rows(&mut self, rows: Rows, bytes: &[u8]) -> Result<()> {
        for row in 0..rows.count {
            let to = &mut self.bytes_mut()[rows.offset + row * rows.pitch..][..rows.bytes];
            to.copy_from_slice(&bytes[row * rows.bytes..][..rows.bytes]);
        }
        Ok(())
    }

    fn read_rows(&self, rows: Rows, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as in `bytes_mut`.
        let all = unsafe { slice::from_raw_parts(self.0.start(), self.0.size()) };
        for row in 0..rows.count {
            bytes[row * rows.bytes..][..rows.bytes]
                .copy_from_slice(&all[rows.offset + row * rows.pitch..][..rows.bytes]);
        }
        Ok(())
    }

    unsafe fn copy_from(&mut self, offset: usize, source: Address, bytes: usize) -> Result<()> {
        // SAFETY: by this function's contract.
        let source = unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(source as usize), bytes) }.to_vec();
        self.write(offset, &source)
    }
}

/// Bindings that are known to be valid host memory.
pub struct Operands(Bindings);

impl Operands {
    /// # Safety
    ///
    /// As for [`Device::compile`](crate::tensor::Device::compile).
    pub unsafe fn new(bindings: Bindings) -> Self {
        Self(bindings)
    }

    pub fn matrix(&self, view: View) -> Matrix {
        Matrix { address: self.0.address(view) as usize, view }
    }

    /// Reads the only row of `view`.
    pub fn vector(&self, view: View) -> Vec<f32> {
        let mut values = vec![0.0; view.cols];
        self.matrix(view).read(0, 0, &mut values);
        values
    }
}

/// A bound view, with every access checked against its shape.
///
/// As on a GPU, threads write through copies of one `Matrix`. Each operation gives its threads disjoint parts of the
/// output, and a thread reads from the output only its own part.
#[derive(Clone, Copy)]
pub struct Matrix {
    address: usize,
    view: View,
}

impl Matrix {
    #[inline(always)]
    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    #[inline(always)]
    fn locate(&self, row: usize, cols: Range<usize>) -> (*mut u8, usize) {
        assert!(row < self.view.rows && cols.end <= self.view.cols);
        let address = self.address + row * self.view.pitch + self.dtype().bytes(cols.start);
        (ptr::with_exposed_provenance_mut(address), self.dtype().bytes(cols.len()))
    }

    #[inline(always)]
    pub fn bytes(&self, row: usize, cols: Range<usize>) -> &[u8] {
        let (start, len) = self.locate(row, cols);
        // SAFETY: the range is inside the view, the view is inside a valid binding, and no other thread writes it.
        unsafe { slice::from_raw_parts(start, len) }
    }

    pub fn row(&self, row: usize) -> &[u8] {
        self.bytes(row, 0..self.view.cols)
    }

    /// Returns the bytes of a quantised row's scale.
    pub fn trailer(&self, row: usize) -> Option<&[u8]> {
        self.dtype().has_trailer().then(|| self.bytes(row, self.view.depth()..self.view.depth() + size_of::<f32>()))
    }

    #[inline(always)]
    pub fn read(&self, row: usize, first_col: usize, values: &mut [f32]) {
        self.dtype().decode(self.bytes(row, first_col..first_col + values.len()), values);
    }

    #[inline(always)]
    pub fn write(&self, row: usize, first_col: usize, values: &[f32]) {
        let (start, len) = self.locate(row, first_col..first_col + values.len());
        // SAFETY: the range is inside an output, which is writable, and no other thread touches it.
        self.dtype().encode(values, unsafe { slice::from_raw_parts_mut(start, len) });
    }

    /// Writes bytes as they are, from an offset in a row.
    #[inline(always)]
    pub fn write_bytes(&self, row: usize, offset: usize, bytes: &[u8]) {
        let (start, len) = Self { view: self.view.as_bytes(), ..*self }.locate(row, offset..offset + bytes.len());
        // SAFETY: as in `write`.
        unsafe { slice::from_raw_parts_mut(start, len) }.copy_from_slice(bytes);
    }

    /// Writes every row, in parallel, with what `fill(row, values)` computes. Pass it with `#[inline(always)]`.
    #[inline(always)]
    pub fn write_rows(&self, simd: impl Simd, fill: impl Fn(usize, &mut [f32]) + Sync) {
        let (rows, cols) = self.view.shape();
        let batch = (32_768 / cols).max(1);
        (0..rows.div_ceil(batch)).into_par_iter().for_each(|index| {
            let mut values = vec![0.0; cols];
            vectorised!(simd, {
                for row in index * batch..rows.min((index + 1) * batch) {
                    fill(row, &mut values);
                    self.write(row, 0, &values);
                }
            });
        });
    }
}
