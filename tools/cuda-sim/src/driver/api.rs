//! The exported C functions: the part of the CUDA driver API that m3 uses. Handles are numbers.
//!
//! Pointer arguments must be valid as NVIDIA's documentation requires; that is every function's safety contract.

#![allow(non_snake_case)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::{Arc, Mutex};

use super::device::Device;
use super::stream::Stream;
use super::{CURRENT, DRIVER, LAST_MESSAGE, device, initialise, lock, on_device, status};
use crate::fault::{Result, fail};
use crate::machine::{Kernel, Launch};

/// Exports functions whose bodies give a `Result`. With `=> out`, the value goes to that argument.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(=> $out:ident)? $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> u32 {
            status(|| {
                let result: Result<_> = $body;
                // SAFETY: the caller gives a place for the result.
                result$(.map(|value| unsafe { $out.write(value) }))?
            })
        }
    )*};
}

export! {
    fn cuInit(_flags: u32) { initialise() }
    fn cuDriverGetVersion(out: *mut u32) => out { Ok(DRIVER.config.driver) }
    fn cuDeviceGetCount(out: *mut u32) => out { device(0).map(|_| lock(&DRIVER.devices).len() as u32) }
    fn cuDeviceGet(out: *mut u32, ordinal: u32) => out { device(ordinal as usize).map(|_| ordinal) }
    fn cuDeviceGetAttribute(out: *mut u32, attribute: u32, ordinal: u32) => out {
        lock(&*device(ordinal as usize)?).attribute(attribute)
    }
    fn cuDeviceGetName(out: *mut u8, capacity: u32, ordinal: u32) {
        let config = lock(&*device(ordinal as usize)?).config.clone();
        let name = config.name.unwrap_or_else(|| format!("Simulated sm_{}", config.arch)) + "\0";
        // SAFETY: the caller's buffer holds `capacity` bytes.
        unsafe { out.copy_from(name.as_ptr(), name.len().min(capacity as usize)) };
        Ok(())
    }

    fn cuDevicePrimaryCtxRetain(out: *mut usize, ordinal: u32) => out {
        device(ordinal as usize).map(|_| ordinal as usize + 1)
    }
    fn cuDevicePrimaryCtxRelease_v2(ordinal: u32) { device(ordinal as usize).map(drop) }
    fn cuCtxSetCurrent(context: usize) {
        CURRENT.set(context.checked_sub(1));
        Ok(())
    }
    fn cuCtxSynchronize() { on_device(Device::synchronize_all) }
    fn cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) => greatest {
        // SAFETY: the caller gives a place for both ends.
        unsafe { least.write(0) };
        on_device(|_| Ok(-5))
    }

    fn cuMemGetInfo_v2(free: *mut u64, total: *mut u64) => free {
        on_device(|device| {
            // SAFETY: the caller gives a place for both figures.
            unsafe { total.write(device.config.memory) };
            Ok(device.free_bytes(None))
        })
    }
    fn cuMemAlloc_v2(out: *mut u64, bytes: usize) => out { on_device(|device| device.allocate(bytes, None)) }
    fn cuMemAllocAsync(out: *mut u64, bytes: usize, stream: u64) => out {
        on_device(|device| device.allocate(bytes, Some(stream)))
    }
    fn cuDeviceGetMemPool(out: *mut usize, ordinal: u32) => out {
        device(ordinal as usize).map(|_| ordinal as usize + 1)
    }
    fn cuMemPoolTrimTo(pool: usize, bytes_to_keep: u64) { lock(&*device(pool.wrapping_sub(1))?).trim_pool(bytes_to_keep) }
    fn cuMemHostAlloc(out: *mut usize, bytes: usize, _flags: u32) => out {
        on_device(|device| device.allocate_pinned(bytes))
    }
    fn cuMemFreeHost(address: usize) { on_device(|device| device.free_pinned(address)) }
    fn cuMemFree_v2(pointer: u64) { on_device(|device| device.free(pointer, None)) }
    fn cuMemFreeAsync(pointer: u64, stream: u64) { on_device(|device| device.free(pointer, Some(stream))) }
    fn cuMemsetD8Async(pointer: u64, value: u8, bytes: usize, stream: u64) {
        on_device(|device| {
            let order = device.enqueue_transfer(stream)?;
            device.memory.fill(pointer, value, bytes, &order)
        })
    }
    fn cuMemcpyHtoDAsync_v2(pointer: u64, source: *const u8, bytes: usize, stream: u64) {
        // SAFETY: the caller's buffer holds `bytes` bytes.
        let source = unsafe { std::slice::from_raw_parts(source, bytes) };
        on_device(|device| device.copy_to_device(pointer, source, stream))
    }
    fn cuMemcpyDtoHAsync_v2(target: usize, pointer: u64, bytes: usize, stream: u64) {
        on_device(|device| device.copy_to_host(target, pointer, bytes, stream))
    }

    fn cuStreamCreateWithPriority(out: *mut u64, _flags: u32, _priority: i32) => out {
        on_device(|device| Ok(device.streams.add(Stream::default())))
    }
    fn cuStreamDestroy_v2(stream: u64) { on_device(|device| device.streams.remove(stream).map(drop)) }
    fn cuStreamSynchronize(stream: u64) { on_device(|device| device.synchronize(stream)) }
    fn cuStreamWaitEvent(stream: u64, event: u64, _flags: u32) { on_device(|device| device.wait(Some(stream), event)) }

    fn cuEventCreate(out: *mut u64, _flags: u32) => out { on_device(|device| Ok(device.events.add(None))) }
    fn cuEventDestroy_v2(event: u64) { on_device(|device| device.events.remove(event).map(drop)) }
    fn cuEventRecord(event: u64, stream: u64) { on_device(|device| device.record(event, stream)) }
    fn cuEventSynchronize(event: u64) { on_device(|device| device.wait(None, event)) }
    fn cuEventElapsedTime(out: *mut f32, start: u64, end: u64) => out {
        on_device(|device| device.elapsed_milliseconds(start, end))
    }

    fn cuStreamBeginCapture_v2(stream: u64, mode: u32) { on_device(|device| device.begin_capture(stream, mode == 0)) }
    fn cuStreamEndCapture(stream: u64, out: *mut u64) => out { on_device(|device| device.end_capture(stream)) }
    fn cuGraphInstantiateWithFlags(out: *mut u64, graph: u64, _flags: u64) => out {
        on_device(|device| {
            device.make_room_for_code()?;
            device.graphs.get(graph).cloned().map(|launches| device.graphs.add(launches))
        })
    }
    fn cuGraphLaunch(graph: u64, stream: u64) { on_device(|device| device.launch_graph(graph, stream)) }
    fn cuGraphDestroy(graph: u64) { on_device(|device| device.graphs.remove(graph).map(drop)) }
    fn cuGraphExecDestroy(graph: u64) { on_device(|device| device.graphs.remove(graph).map(drop)) }

    fn cuModuleLoadData(out: *mut u64, text: *const c_char) => out {
        // SAFETY: PTX ends with a NUL.
        let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
        on_device(|device| device.make_room_for_code().and_then(|()| device.load_module(&text)))
    }
    fn cuModuleUnload(module: u64) { on_device(|device| device.unload_module(module)) }
    fn cuModuleGetFunction(out: *mut u64, module: u64, name: *const c_char) => out {
        // SAFETY: the name ends with a NUL.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        on_device(|device| device.function(module, &name))
    }
    fn cuFuncSetAttribute(function: u64, attribute: u32, value: u32) {
        on_device(|device| match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES => device.allow_shared(function, value),
            _ => fail!(InvalidValue, "function attribute {attribute} is not simulated"),
        })
    }
    fn cuLaunchKernelEx(config: &LaunchConfig, function: u64, parameters: *const c_void, extra: *const [usize; 5]) {
        on_device(|device| {
            if !parameters.is_null() {
                fail!(InvalidValue, "pass arguments in one buffer through `extra`, so that their size can be checked");
            }
            // SAFETY: with no `parameters`, the caller passes `extra`.
            let launch = unsafe { config.launch(device.functions.get(function)?.kernel.clone(), &*extra) }?;
            device.launch(config.stream, function, launch)
        })
    }
}

const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: u64,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: u32,
    rest: [std::mem::MaybeUninit<u32>; 15],
}

impl LaunchConfig {
    /// # Safety
    /// The pointers in `self` and `extra` must be valid.
    unsafe fn launch(&self, kernel: Arc<Kernel>, extra: &[usize; 5]) -> Result<Launch> {
        let [1, buffer, 2, size, 0] = *extra else { fail!(InvalidValue, "`extra` must give a buffer, then its size") };
        // SAFETY: the caller's promise.
        let arguments = unsafe { std::slice::from_raw_parts(buffer as *const u8, *(size as *const usize)) }.to_vec();
        let mut overlapped = false;
        for index in 0..self.attribute_count as usize {
            // SAFETY: the caller's promise.
            let attribute = unsafe { &*self.attributes.add(index) };
            match attribute.id {
                PROGRAMMATIC_STREAM_SERIALIZATION => overlapped = attribute.value != 0,
                id => fail!(InvalidValue, "launch attribute {id} is not simulated"),
            }
        }
        let shared_bytes = kernel.static_shared.saturating_add(self.shared_bytes);
        Ok(Launch { kernel, grid: self.grid, block: self.block, shared_bytes, arguments, overlapped })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(_status: u32, out: *mut *const c_char) -> u32 {
    status(|| {
        // SAFETY: the caller gives a place for the result. The text lasts until this thread's next failure.
        LAST_MESSAGE.with_borrow(|message| unsafe { out.write(message.as_ptr()) });
        Ok(())
    })
}

/// Adds a device from a JSON [`Config`](crate::Config), and returns its ordinal.
#[unsafe(no_mangle)]
unsafe extern "C" fn m3_sim_add_device(config: *const c_char) -> usize {
    // SAFETY: `Gpu::new` passes a C string.
    let config = serde_json::from_slice(unsafe { CStr::from_ptr(config) }.to_bytes()).expect("a configuration");
    let mut devices = lock(&DRIVER.devices);
    devices.push(Arc::new(Mutex::new(Device::new(config))));
    devices.len() - 1
}

/// Gives up a JSON [`Report`](crate::Report), and starts the counters again.
#[unsafe(no_mangle)]
extern "C" fn m3_sim_take_report(ordinal: usize) -> *mut c_char {
    let device = lock(&DRIVER.devices)[ordinal].clone();
    let json = serde_json::to_vec(&lock(&device).take_report()).expect("plain data");
    CString::new(json).expect("JSON has no NUL").into_raw()
}
