//! Where packages live.

use std::env;
use std::path::PathBuf;

use crate::Family;

/// The package folder that `m3-convert` writes and `m3-run` reads unless told otherwise: `m3/music3` in the user's
/// cache folder, which `XDG_CACHE_HOME` overrides on every system.
pub fn default_dir() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let in_home = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    let cache = variable("XDG_CACHE_HOME")
        .or_else(|| variable("LOCALAPPDATA").filter(|_| cfg!(windows)))
        .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(in_home));
    cache.join("m3").join(Family::Music3.name())
}

/// The same for any family: a folder of its name beside that one.
pub fn default_dir_of(family: Family) -> PathBuf {
    default_dir().with_file_name(family.name())
}
