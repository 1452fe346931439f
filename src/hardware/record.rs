//! Small files in which a run leaves what it found out about the hardware.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};

/// A file that stands for this build and these `facts`.
pub fn path(folder: &Path, facts: [&str; 2]) -> PathBuf {
    // Nothing here is the running program's own, as that may be Python. A debug build has other speeds.
    let build = (crate::internal::VERSION, m3_kernels::FINGERPRINT, cfg!(debug_assertions));
    let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((build, facts));
    folder.join(format!("{key:016x}"))
}

/// Where the folder cannot be written, the next run finds it out again.
pub fn write(file: &Path, contents: &str) {
    let _ = file.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(file, contents));
}

pub fn number(file: &Path) -> Option<f64> {
    fs::read_to_string(file).ok()?.parse().ok()
}
