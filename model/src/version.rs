//! The version of the package format, which GGUFs and variant files both state.

use anyhow::{Result, ensure};

/// Of the `m3.*` keys in the GGUFs, and of a plain variant's file.
pub const VERSION: usize = 1;

/// Of a DiT's GGUF that has q8_r tensors. The others keep the earlier version, so that earlier releases still run them.
pub const ROTATED_VERSION: usize = 2;

pub fn check(version: usize, newest: usize) -> Result<()> {
    ensure!(
        (1..=newest).contains(&version),
        "its format is version {version}, and this m3 reads up to version {newest}; update m3"
    );
    Ok(())
}
