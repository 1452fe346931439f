//! Small files in which a run leaves what it found out about the hardware.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn folder() -> PathBuf {
    m3_model::folders::cache("selftest")
}

/// Nothing in it is the running program's own, as that may be Python. A debug build has other speeds.
pub fn build() -> String {
    format!("{} {} {}", env!("CARGO_PKG_VERSION"), m3_kernels::FINGERPRINT, cfg!(debug_assertions))
}

/// A file that stands for this build and these `facts`.
pub fn path(folder: &Path, facts: impl Hash) -> PathBuf {
    folder.join(format!("{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one((build(), facts))))
}

/// Where the folder cannot be written, the next run finds it out again.
pub fn write(file: &Path, contents: &impl Serialize) {
    if file.parent().is_some_and(|folder| fs::create_dir_all(folder).is_ok()) {
        let _ = m3_files::atomic::write(file, serde_json::to_vec(contents).expect("plain data"));
    }
}

pub fn read<T: DeserializeOwned>(file: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}
