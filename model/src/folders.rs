//! Where m3 keeps things unless it is told otherwise.

use std::env;
use std::path::{Path, PathBuf};

use crate::Family;

/// A folder under `m3` in the user's cache folder, which `XDG_CACHE_HOME` overrides on every system.
pub fn cache(name: &str) -> PathBuf {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    chosen.or_else(dirs::cache_dir).unwrap_or_default().join("m3").join(name)
}

/// The package that `m3-convert` writes and `m3-run` reads.
pub fn package(family: Family) -> PathBuf {
    cache(family.name())
}

/// `OWNER/NAME@COMMIT`, if a folder is a snapshot in the hub's cache.
pub fn hub_address(snapshot: &Path) -> Option<String> {
    let mut parts = snapshot.iter().rev().map(|part| part.to_str());
    let [commit, "snapshots", repository] = [parts.next()??, parts.next()??, parts.next()??] else { return None };
    let (owner, name) = repository.strip_prefix("models--")?.split_once("--")?;
    Some(format!("{owner}/{name}@{commit}"))
}
