//! How tests get the simulator, in their own process or in a child.

use std::ffi::{CString, OsString, c_char};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use libloading::Library;

use crate::{Config, Report};

/// Whether `M3_REAL_CUDA=1` asks for tests to run on the machine's own driver.
pub fn uses_real_driver() -> bool {
    std::env::var("M3_REAL_CUDA").is_ok_and(|value| value == "1")
}

/// Says that the running test checks nothing here, and why. It writes past the test harness, which hides what a passing
/// test prints and has no way to skip one that has begun.
pub fn skip(reason: &str) {
    let line = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// For a test that needs the simulator: whether a real card was asked for, in which case it is announced as skipped.
#[must_use]
pub fn skips_on_a_card() -> bool {
    if uses_real_driver() {
        skip("it needs the simulator's counters or settings, and M3_REAL_CUDA is 1");
    }
    uses_real_driver()
}

/// Cargo builds our shared library into the folder that holds the test executables, beside that of the examples.
fn library_path() -> PathBuf {
    let executable = std::env::current_exe().expect("the test's own path");
    executable.with_file_name("../deps").join(libloading::library_filename("m3_cuda_sim"))
}

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: this is our own library, and it runs nothing when loaded.
    unsafe { Library::new(library_path()) }.expect("the simulator's shared library lies beside the test")
});

/// A device for one test, with memory and counters of its own, so that tests can run side by side.
pub struct Gpu {
    ordinal: usize,
}

impl Gpu {
    /// Puts the simulator in the driver's place and adds a device to it. Call this before any CUDA function.
    /// If [`uses_real_driver`], or where the simulator cannot stand in (all but Linux), there is no such device.
    pub fn new(config: &Config) -> Option<Gpu> {
        if uses_real_driver() || !cfg!(target_os = "linux") {
            return None;
        }
        let config = CString::new(serde_json::to_string(config).expect("plain data")).expect("JSON has no NUL");
        // SAFETY: the signature is that of `driver::api::m3_sim_add_device`, which only reads the string.
        let ordinal = unsafe {
            let add = LIBRARY.get::<unsafe extern "C" fn(*const c_char) -> usize>("m3_sim_add_device");
            add.expect("exported")(config.as_ptr())
        };
        Some(Gpu { ordinal })
    }

    /// As [`new`](Self::new), for a test that can do nothing on a real card, and so is announced as skipped there.
    pub fn or_skip(config: &Config) -> Option<Gpu> {
        if skips_on_a_card() { None } else { Gpu::new(config) }
    }

    /// The number to open the device by.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The counters since the last call.
    pub fn take_report(&self) -> Report {
        // SAFETY: the signature is that of `driver::api::m3_sim_take_report`, which gives up a `CString`. Both sides
        // use the system allocator.
        let json = unsafe {
            let take = LIBRARY.get::<unsafe extern "C" fn(usize) -> *mut c_char>("m3_sim_take_report");
            CString::from_raw(take.expect("exported")(self.ordinal))
        };
        serde_json::from_slice(json.as_bytes()).expect("our own JSON")
    }
}

/// Variables under which a child process finds the simulator as its driver; none if [`uses_real_driver`].
/// The library is linked into `folder`, which must outlive the child.
pub fn environment(config: &Config, folder: &Path) -> std::io::Result<Vec<(&'static str, OsString)>> {
    if uses_real_driver() {
        return Ok(Vec::new());
    }
    let driver = folder.join("libcuda.so.1");
    if !driver.exists() && std::fs::hard_link(library_path(), &driver).is_err() {
        std::fs::copy(library_path(), &driver)?;
    }
    let mut variables = config.to_environment();
    variables.push(("LD_LIBRARY_PATH", folder.into()));
    // Timings and verdicts from the simulator must not land in the user's cache.
    variables.push(("XDG_CACHE_HOME", folder.into()));
    Ok(variables)
}
