//! What the binaries need beyond the public API. It may change in any release.

pub mod bench;

use anyhow::{Context, Result};
use m3_convert::synthetic;
use tempfile::TempDir;

/// Converts the built-in demo model into a temporary package.
pub fn demo_package() -> Result<TempDir> {
    let scratch = || tempfile::tempdir().context("cannot create a temporary folder for the demo; check TMPDIR");
    let (checkpoint, package) = (scratch()?, scratch()?);
    synthetic::write_checkpoint(checkpoint.path(), &synthetic::tiny_configs(), &synthetic::tiny_tokenizer(), 0)?;
    let mut options = m3_convert::Options::new([checkpoint.path()], package.path());
    (options.spec, options.slim_head) = ("q8_0".into(), true);
    m3_convert::convert(&options, |_| {})?;
    Ok(package)
}
