//! Device memory, and copies between it and the host's.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUDA_MEMCPY2D;
use cudarc::driver::sys::CUmemorytype::{CU_MEMORYTYPE_DEVICE as DEVICE, CU_MEMORYTYPE_HOST as HOST};

use super::{Stream, api};
use crate::Result;
use crate::tensor::{Address, Memory, Rows};

/// Device memory whose copies are ordered on one stream.
pub struct Allocation {
    stream: Arc<Stream>,
    address: Address,
    size: usize,
}

impl Allocation {
    pub fn new(stream: &Arc<Stream>, size: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a live local.
        unsafe { call!(stream.context => cuMemAlloc_v2(&mut address, size.max(1)))? };
        Ok(Self { stream: stream.clone(), address, size })
    }

    /// Binds the context, and returns the address of a range after checking it.
    fn locate(&self, offset: usize, bytes: usize) -> Result<Address> {
        assert!(offset + bytes <= self.size, "{bytes} bytes at {offset} leave an allocation of {}", self.size);
        self.stream.context.bind().map(|()| self.address + offset as Address)
    }

    /// Does what [`Self::locate`] does, for rows that take `host_bytes` without their gaps.
    fn locate_rows(&self, rows: Rows, host_bytes: usize) -> Result<Address> {
        assert_eq!(rows.count * rows.bytes, host_bytes);
        self.locate(rows.offset, rows.span())
    }
}

/// Describes a strided copy whose two ends are still to be filled in. Each starts as host memory with no gaps.
fn copy_of(rows: Rows) -> CUDA_MEMCPY2D {
    CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: HOST,
        srcHost: ptr::null(),
        srcDevice: 0,
        srcArray: ptr::null_mut(),
        srcPitch: rows.bytes,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: HOST,
        dstHost: ptr::null_mut(),
        dstDevice: 0,
        dstArray: ptr::null_mut(),
        dstPitch: rows.bytes,
        WidthInBytes: rows.bytes,
        Height: rows.count,
    }
}

impl Memory for Allocation {
    fn address(&self) -> Address {
        self.address
    }

    fn write_rows(&mut self, rows: Rows, bytes: &[u8]) -> Result<()> {
        // SAFETY: `bytes` stays borrowed until the stream has finished.
        unsafe { self.start_writing_rows(rows, bytes) }?;
        self.stream.synchronize()
    }

    unsafe fn start_writing_rows(&mut self, rows: Rows, bytes: &[u8]) -> Result<()> {
        let (to, stream) = (self.locate_rows(rows, bytes.len())?, self.stream.handle.0);
        let (from, dense) = (bytes.as_ptr().cast(), copy_of(rows));
        let copy = CUDA_MEMCPY2D { srcHost: from, dstMemoryType: DEVICE, dstDevice: to, dstPitch: rows.pitch, ..dense };
        // SAFETY: both ranges are checked, and the caller keeps `bytes`.
        unsafe {
            match rows.is_dense() {
                true => call!(cuMemcpyHtoDAsync_v2(to, from, bytes.len(), stream)),
                false => call!(cuMemcpy2DAsync_v2(&copy, stream)),
            }
        }
    }

    fn read_rows(&self, rows: Rows, bytes: &mut [u8]) -> Result<()> {
        let (from, stream) = (self.locate_rows(rows, bytes.len())?, self.stream.handle.0);
        let (to, dense) = (bytes.as_mut_ptr().cast(), copy_of(rows));
        let copy = CUDA_MEMCPY2D { dstHost: to, srcMemoryType: DEVICE, srcDevice: from, srcPitch: rows.pitch, ..dense };
        // SAFETY: both ranges are checked, and `bytes` stays borrowed until the stream has finished.
        unsafe {
            match rows.is_dense() {
                true => call!(cuMemcpyDtoHAsync_v2(to, from, bytes.len(), stream))?,
                false => call!(cuMemcpy2DAsync_v2(&copy, stream))?,
            }
        }
        self.stream.synchronize()
    }

    unsafe fn copy_from(&mut self, offset: usize, source: Address, bytes: usize) -> Result<()> {
        let to = self.locate(offset, bytes)?;
        // SAFETY: the target is checked, and the source stays live because freeing memory waits for this stream.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, source, bytes, self.stream.handle.0)) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the handles are live, and the stream that computes on the memory is synchronised first. Whoever
        // copies into it on another stream synchronises that one.
        self.stream.context.release(|| unsafe {
            (api().cuStreamSynchronize)(self.stream.handle.0);
            (api().cuMemFree_v2)(self.address)
        });
    }
}
