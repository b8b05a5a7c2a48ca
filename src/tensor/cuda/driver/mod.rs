//! Owning wrappers over the CUDA driver API. Nothing else calls the driver.
//!
//! They sit on cudarc's raw bindings, because its safe layer tracks events for each buffer, which graph capture
//! forbids, and panics in `Drop`. Every wrapper makes its context current before a call, so any thread may use it.

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::tensor::{Address, ByteSize, Executable, Memory};
use crate::{Error, ErrorKind, Result};

/// The oldest driver API that has every function used here, as `cuDriverGetVersion` writes it.
const OLDEST_DRIVER: i32 = 12_000;

/// Calls a driver function and turns its status into a `Result` that names it. The caller supplies the `unsafe`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

mod tensor_map;
mod transfer;

pub use tensor_map::{EncodedMaps, TensorMap};
pub use transfer::{Event, Pinned};

fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: on success the driver stores a pointer to a static C string.
    let cause = unsafe {
        match sys::cuGetErrorString(status, &mut text) {
            CUresult::CUDA_SUCCESS => CStr::from_ptr(text).to_string_lossy(),
            _ => "unknown error".into(),
        }
    };
    let message = format!("CUDA: {function} failed: {cause} (error {})", status as u32);
    Err(match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::new(ErrorKind::OutOfMemory, message),
        _ => Error::device(message).and("Check the card with `nvidia-smi`"),
    })
}

/// A driver handle. The driver is thread-safe, and a handle is only ever passed back to it.
#[derive(Clone, Copy)]
struct Handle<T>(*mut T);
// SAFETY: as above.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// Loads and initialises the driver, and counts its devices.
pub fn device_count() -> Result<usize> {
    // SAFETY: loading the driver has no preconditions. This comes first because cudarc panics if it is missing.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::device(
            "no NVIDIA driver was found (libcuda.so.1). Install driver 525 or later, or start the container with \
             `--gpus all`",
        ));
    }
    let (mut version, mut count) = (0, 0);
    // SAFETY: the pointers are to live locals.
    unsafe {
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
            CUresult::CUDA_ERROR_STUB_LIBRARY => {
                return Err(Error::device(
                    "the libcuda.so found is the toolkit's stub. Take its `stubs` folder out of LD_LIBRARY_PATH",
                ));
            }
            status => check("cuInit", status).map_err(Error::device)?,
        }
        call!(cuDriverGetVersion(&mut version))?;
        call!(cuDeviceGetCount(&mut count))?;
    }
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Error::device(format_args!("the NVIDIA driver is for CUDA {major}.{minor}. Install 525 or later")));
    }
    Ok(count as usize)
}

/// A GPU, before any memory is spent on it.
#[derive(Clone, Debug)]
pub struct Card {
    device: sys::CUdevice,
    pub ordinal: usize,
    pub name: String,
    /// Major and minor compute capability.
    pub capability: (u32, u32),
    pub multiprocessors: usize,
    /// The version of CUDA that its driver offers, and the driver's own where the kernel gives it.
    pub driver: String,
    /// The major part of the former.
    pub cuda_major: i32,
}

impl Card {
    /// `ordinal` must be below [`device_count`].
    pub fn get(ordinal: usize) -> Result<Self> {
        let (mut device, mut version, mut name) = (0, 0, [0u8; 256]);
        // SAFETY: the pointers are to live locals, and the name's length leaves its last byte zero.
        unsafe {
            call!(cuDriverGetVersion(&mut version))?;
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a live local.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
        };
        let release = std::fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
        Ok(Self {
            device,
            ordinal,
            cuda_major: version / 1000,
            driver: format!("CUDA {}.{} {release}", version / 1000, version % 1000 / 10).trim().into(),
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        })
    }
}

/// A card's primary context.
pub struct Context {
    device: sys::CUdevice,
    handle: Handle<sys::CUctx_st>,
}

impl Context {
    pub fn new(card: &Card) -> Result<Arc<Self>> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, card.device))? };
        Ok(Arc::new(Self { device: card.device, handle: Handle(handle) }))
    }

    fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` drops.
        unsafe { call!(cuCtxSetCurrent(self.handle.0)) }
    }

    /// Runs a destructor. Its failure can only repeat an error that has already been reported.
    fn release(&self, destroy: impl FnOnce() -> CUresult) {
        if self.bind().is_ok() {
            destroy();
        }
    }

    /// What is free, and all that there is.
    pub fn memory(&self) -> Result<[ByteSize; 2]> {
        let (mut free, mut total) = (0, 0);
        self.bind()?;
        // SAFETY: the pointers are to live locals.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok([free, total].map(Into::into))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it balances the retain in `new`, and all that lives in the context holds an `Arc` of it.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

pub struct Stream {
    context: Arc<Context>,
    handle: Handle<sys::CUstream_st>,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        let mut handle = ptr::null_mut();
        context.bind()?;
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuStreamCreate(&mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Arc::new(Self { context: context.clone(), handle: Handle(handle) }))
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub fn synchronize(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.handle.0)) }
    }

    /// # Safety
    ///
    /// `arguments` must have the layout of the kernel's first parameter, and `maps` that of its second if it has one.
    /// They must describe memory that is valid for all that the kernel does with it, whenever it runs.
    pub unsafe fn launch<A: ?Sized>(
        &self,
        function: &Function,
        shape: LaunchShape,
        arguments: &A,
        maps: &EncodedMaps,
    ) -> Result<()> {
        let LaunchShape { grid: [x, y], threads, shared_bytes } = shape;
        let mut parameters =
            [ptr::from_ref(arguments).cast::<c_void>(), maps.0.as_ptr().cast()].map(<*const _>::cast_mut);
        let (function, stream, parameters) = (function.handle.0, self.handle.0, parameters.as_mut_ptr());
        self.context.bind()?;
        // SAFETY: by this function's contract. The driver copies the arguments before it returns.
        unsafe {
            call!(cuLaunchKernel(function, x, y, 1, threads, 1, 1, shared_bytes, stream, parameters, ptr::null_mut()))
        }
    }

    /// Records the launches of `functions` that `record` makes, without running them, as a graph for this stream.
    ///
    /// They go to a stream of their own, so other threads may go on using this one.
    pub fn capture(
        self: &Arc<Self>,
        functions: Vec<Vec<Function>>,
        record: impl FnOnce(&Self, &[Vec<Function>]) -> Result<()>,
    ) -> Result<Graph> {
        let recorder = Self::new(&self.context)?;
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the handles are live and the pointers are to live locals. Capture ends even if recording fails.
        unsafe {
            call!(cuStreamBeginCapture_v2(
                recorder.handle.0,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            ))?;
            let recorded = record(&recorder, &functions);
            let ended = call!(cuStreamEndCapture(recorder.handle.0, &mut graph));
            let built =
                recorded.and(ended).and_then(|()| call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            built?;
        }
        Ok(Graph { stream: self.clone(), handle: Handle(executable), _functions: functions })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is live, and the driver defers the release until its work is done.
        self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.handle.0) });
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LaunchShape {
    pub grid: [u32; 2],
    pub threads: u32,
    pub shared_bytes: u32,
}

pub struct Graph {
    stream: Arc<Stream>,
    handle: Handle<sys::CUgraphExec_st>,
    _functions: Vec<Vec<Function>>,
}

impl Executable for Graph {
    fn run(&mut self) -> Result<()> {
        self.stream.context.bind()?;
        // SAFETY: the handles are live, and whoever recorded each launch vouched for its memory.
        unsafe { call!(cuGraphLaunch(self.handle.0, self.stream.handle.0)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handles are live, and the stream is drained first.
        self.stream.context.release(|| unsafe {
            sys::cuStreamSynchronize(self.stream.handle.0);
            sys::cuGraphExecDestroy(self.handle.0)
        });
    }
}

/// Device memory whose copies are ordered on one stream.
pub struct Allocation {
    stream: Arc<Stream>,
    address: Address,
    size: usize,
}

impl Allocation {
    pub fn new(stream: &Arc<Stream>, size: usize) -> Result<Self> {
        let mut address = 0;
        stream.context.bind()?;
        // SAFETY: the pointer is to a live local.
        unsafe { call!(cuMemAlloc_v2(&mut address, size.max(1)))? };
        Ok(Self { stream: stream.clone(), address, size })
    }

    /// Binds the context, and returns the address of a range after checking it.
    fn locate(&self, offset: usize, bytes: usize) -> Result<Address> {
        assert!(offset + bytes <= self.size, "{bytes} bytes at {offset} leave an allocation of {}", self.size);
        self.stream.context.bind().map(|()| self.address + offset as Address)
    }
}

impl Memory for Allocation {
    fn address(&self) -> Address {
        self.address
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.locate(offset, bytes.len())?;
        // SAFETY: the range is checked, and `bytes` stays borrowed until the stream has finished.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.stream.handle.0))? };
        self.stream.synchronize()
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self.locate(offset, bytes.len())?;
        // SAFETY: the range is checked, and `bytes` stays borrowed until the stream has finished.
        unsafe { call!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), self.stream.handle.0))? };
        self.stream.synchronize()
    }

    unsafe fn copy_from(&mut self, offset: usize, source: Address, bytes: usize) -> Result<()> {
        let to = self.locate(offset, bytes)?;
        // SAFETY: the target is checked, and the source stays live because freeing memory drains this stream first.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, source, bytes, self.stream.handle.0)) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the handles are live, and the stream that computes on the memory is drained first. Whoever copies
        // into it on another stream drains that one.
        self.stream.context.release(|| unsafe {
            sys::cuStreamSynchronize(self.stream.handle.0);
            sys::cuMemFree_v2(self.address)
        });
    }
}

pub struct Module {
    context: Arc<Context>,
    handle: Handle<sys::CUmod_st>,
}

impl Module {
    /// `None` if the driver does not take this code, as when it is from a newer major version of CUDA.
    ///
    /// `cubin` must be whole: the driver is not told its length.
    pub fn load(context: &Arc<Context>, cubin: &[u8]) -> Result<Option<Arc<Self>>> {
        let mut handle = ptr::null_mut();
        context.bind()?;
        // SAFETY: cubins come straight from the compiler, or from a cache that checks their hash.
        match unsafe { sys::cuModuleLoadData(&mut handle, cubin.as_ptr().cast()) } {
            CUresult::CUDA_ERROR_INVALID_IMAGE
            | CUresult::CUDA_ERROR_INVALID_SOURCE
            | CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU
            | CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => return Ok(None),
            status => check("cuModuleLoadData", status)?,
        }
        Ok(Some(Arc::new(Self { context: context.clone(), handle: Handle(handle) })))
    }

    /// Finds a kernel, and lets it have `shared_bytes` of dynamic shared memory.
    pub fn function(self: &Arc<Self>, name: &str, shared_bytes: u32) -> Result<Function> {
        let (mut handle, name) = (ptr::null_mut(), CString::new(name).map_err(Error::device)?);
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        self.context.bind()?;
        // SAFETY: the module is live, and the pointers are to live locals.
        unsafe {
            call!(cuModuleGetFunction(&mut handle, self.handle.0, name.as_ptr()))?;
            if shared_bytes > 0 {
                call!(cuFuncSetAttribute(handle, limit, shared_bytes as i32))?;
            }
        }
        Ok(Function { handle: Handle(handle), _module: self.clone() })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: each function holds an `Arc` of its module, and a graph keeps its functions until it has run.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.handle.0) });
    }
}

pub struct Function {
    handle: Handle<sys::CUfunc_st>,
    _module: Arc<Module>,
}
