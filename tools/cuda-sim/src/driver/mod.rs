//! The driver's process-wide state: its devices, each thread's current context, and how calls report failure.

mod api;
mod device;
mod heap;
mod stream;
mod transfer;

use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use device::Device;

use crate::fault::{Fault, Result, Status, fail};
use crate::{Config, Defect, Report};

struct Driver {
    config: Config,
    initialised: AtomicBool,
    /// A lock each, so that devices run side by side.
    devices: Mutex<Vec<Arc<Mutex<Device>>>>,
}

static DRIVER: LazyLock<Driver> = LazyLock::new(|| {
    let config = Config::from_environment().unwrap_or_else(|message| {
        eprintln!("cuda-sim: {message}");
        std::process::exit(2)
    });
    if config.report.is_some() {
        // SAFETY: the C library runs the handler at exit or when this library is unloaded, whichever is first.
        unsafe { atexit(write_report) };
    }
    let devices = (0..config.devices).map(|_| Arc::new(Mutex::new(Device::new(config.clone())))).collect();
    Driver { config, initialised: AtomicBool::new(false), devices: Mutex::new(devices) }
});

unsafe extern "C" {
    fn atexit(handler: extern "C" fn()) -> i32;
}

thread_local! {
    /// The ordinal of the device whose context is current.
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
    /// What `cuGetErrorString` gives: the whole story of this thread's last failure.
    static LAST_MESSAGE: RefCell<CString> = RefCell::default();
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn write_report() {
    let reports: Vec<Report> = lock(&DRIVER.devices).iter().map(|device| lock(device).report.clone()).collect();
    if let Some(path) = &DRIVER.config.report
        && let Err(error) = std::fs::write(path, serde_json::to_vec_pretty(&reports).expect("plain data"))
    {
        eprintln!("cuda-sim: cannot write {}: {error}", path.display());
    }
}

/// Answers like the toolkit's stub if asked to, or if this copy of the library was loaded from a `stubs` folder.
static IS_STUB: LazyLock<bool> = LazyLock::new(|| {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let holds_this_code = |line: &&str| {
        let ends = line.split([' ', '-']).take(2).filter_map(|end| usize::from_str_radix(end, 16).ok());
        matches!(Vec::from_iter(ends)[..], [start, end] if (start..end).contains(&(initialise as *const () as usize)))
    };
    DRIVER.config.stub || maps.lines().find(holds_this_code).is_some_and(|line| line.contains("/stubs/"))
});

/// As a driver does whose assertion fails.
fn crash() -> ! {
    eprintln!("cuda-sim: an assertion failed");
    std::process::abort()
}

fn initialise() -> Result {
    if DRIVER.config.defect == Some(Defect::StartCrashes) {
        crash();
    }
    #[cfg(target_arch = "x86_64")]
    if !(is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")) {
        fail!(NoDevice, "the simulator needs a processor with AVX2");
    }
    if lock(&DRIVER.devices).is_empty() {
        fail!(NoDevice, "no CUDA-capable device is detected");
    }
    DRIVER.initialised.store(true, Ordering::Relaxed);
    Ok(())
}

fn device(ordinal: usize) -> Result<Arc<Mutex<Device>>> {
    if !DRIVER.initialised.load(Ordering::Relaxed) {
        fail!(NotInitialized, "cuInit has not been called");
    }
    let Some(device) = lock(&DRIVER.devices).get(ordinal).cloned() else { fail!(InvalidDevice, "no device {ordinal}") };
    Ok(device)
}

/// Runs a call on the current context's device. As on a card, a kernel's fault fails every later call.
fn on_device<T>(call: impl FnOnce(&mut Device) -> Result<T>) -> Result<T> {
    let Some(ordinal) = CURRENT.get() else { fail!(InvalidContext, "this thread has no current context") };
    let device = device(ordinal)?;
    let mut device = lock(&device);
    if let Some(fault) = &device.broken {
        return Err(fault.clone());
    }
    call(&mut device).inspect_err(|fault| {
        if fault.status != Status::OutOfMemory {
            eprintln!("cuda-sim: {}", fault.message);
            device.report.faults.push(fault.message.clone());
        }
    })
}

/// Runs a call and gives its `CUresult`.
fn status(call: impl FnOnce() -> Result) -> u32 {
    let stub = || Err(Fault::new(Status::StubLibrary, "CUDA driver is a stub library".into()));
    let Err(fault) = (if *IS_STUB { stub() } else { call() }) else { return 0 };
    // A call from a thread's last destructors finds no message to set.
    let _ = LAST_MESSAGE.try_with(|last| last.replace(CString::new(&*fault.message).unwrap_or_default()));
    match (fault.status, DRIVER.config.fault_status) {
        (Status::LaunchFailed, Some(status)) => status,
        (status, _) => status as u32,
    }
}
