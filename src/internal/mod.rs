//! What the binaries need beyond the public API. It may change in any release.

use anyhow::{Context, Result};
use m3_convert::synthetic;
use m3_kernels::Device;
use m3_runtime::music3::Devices;
use tempfile::TempDir;

use crate::Options;

pub fn open_device(options: &Options, notify: &mut dyn FnMut(&str)) -> Result<Device> {
    options.open_device(notify)
}

pub fn open_devices(options: &Options, notify: &mut dyn FnMut(&str)) -> Result<Devices> {
    options.open_devices(notify)
}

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
