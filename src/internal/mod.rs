//! What the binaries need beyond the public API. It may change in any release.

use anyhow::Result;
use m3_kernels::Device;
use m3_runtime::music3::Devices;

use crate::Options;

pub fn open_device(options: &Options, notify: &mut dyn FnMut(&str)) -> Result<Device> {
    options.open_device(notify)
}

pub fn open_devices(options: &Options, notify: &mut dyn FnMut(&str)) -> Result<Devices> {
    options.open_devices(notify)
}
