//! The driver's library, and the functions of it that we call.
//!
//! Only the types come from cudarc. Its loader takes a toolkit's stub before the driver, and it returns each status as
//! an enum, for which a newer driver's unlisted value would be undefined behaviour.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

pub use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUgraph, CUgraphExec, CUlaunchAttribute,
    CUlaunchAttributeID, CUlaunchConfig, CUmemoryPool, CUmodule, CUstream, CUstream_flags, CUstreamCaptureMode,
};
use libloading::Library;

/// The driver installs `libcuda.so.1`. Plain `libcuda.so` is for linking, and may be the toolkit's stub.
const LIBRARY_NAMES: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

/// A `CUresult`.
#[repr(transparent)]
#[must_use]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status(pub u32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const STUB_LIBRARY: Self = Self(34);
    pub const NO_DEVICE: Self = Self(100);
    /// Also ours, for a function that the library lacks.
    pub const NOT_FOUND: Self = Self(500);
    pub const SYSTEM_DRIVER_MISMATCH: Self = Self(803);
}

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: the driver's library is made to be loaded at any time, and it is never unloaded.
    LIBRARY_NAMES.iter().find_map(|name| unsafe { Library::new(*name) }.ok())
});

pub fn is_present() -> bool {
    LIBRARY.is_some()
}

/// Declares functions that are looked up when first called. Each is as unsafe as NVIDIA documents it to be.
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $kind:ty),*);)*) => {$(
        pub unsafe fn $name($($argument: $kind),*) -> Status {
            static FUNCTION: LazyLock<Option<unsafe extern "system" fn($($kind),*) -> Status>> = LazyLock::new(|| {
                // SAFETY: the signature is that of `cuda.h`.
                unsafe { LIBRARY.as_ref()?.get(stringify!($name)) }.ok().map(|symbol| *symbol)
            });
            // SAFETY: the caller keeps the function's contract.
            FUNCTION.map_or(Status::NOT_FOUND, |function| unsafe { function($($argument),*) })
        }
    )*};
}

functions! {
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuGetErrorString(status: Status, text: *mut *const c_char);

    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    fn cuCtxSetCurrent(context: CUcontext);
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAlloc_v2(address: *mut u64, bytes: usize);
    fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: CUstream);
    fn cuMemFree_v2(address: u64);
    fn cuMemFreeAsync(address: u64, stream: CUstream);
    fn cuDeviceGetMemPool(pool: *mut CUmemoryPool, device: CUdevice);
    fn cuMemPoolTrimTo(pool: CUmemoryPool, bytes_to_keep: usize);
    fn cuMemHostAlloc(start: *mut *mut c_void, bytes: usize, flags: c_uint);
    fn cuMemFreeHost(start: *mut c_void);
    fn cuMemsetD8Async(address: u64, value: u8, bytes: usize, stream: CUstream);
    fn cuMemcpyHtoDAsync_v2(address: u64, source: *const c_void, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoHAsync_v2(target: *mut c_void, address: u64, bytes: usize, stream: CUstream);

    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventSynchronize(event: CUevent);
    fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);

    fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    fn cuGraphDestroy(graph: CUgraph);
    fn cuGraphExecDestroy(executable: CUgraphExec);

    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleUnload(module: CUmodule);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuLaunchKernelEx(config: *const CUlaunchConfig, function: CUfunction, list: *mut *mut c_void, extra: *mut *mut c_void);
}
