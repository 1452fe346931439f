//! What every family's memory plan needs.

use std::fmt;

use anyhow::Result;
use bytesize::ByteSize;
use m3_kernels::Device;

/// Free memory that a plan leaves alone, for the driver's own modules and graphs, or for the rest of the process.
const RESERVE: u64 = 192 << 20;

/// What is free on a device or ours already, or the `limit` if that is lower, where either is known. A request that needs
/// more is refused.
pub fn available(device: &Device, limit: Option<u64>) -> Result<Option<u64>> {
    leaving(RESERVE, device, limit)
}

/// The part of what is [`available`] that can be counted on. Where there is a choice, take what fits in this.
pub fn dependable(device: &Device, limit: Option<u64>) -> Result<Option<u64>> {
    leaving(RESERVE.max(device.backend().capabilities().spare_bytes), device, limit)
}

/// Between the two: what a cache may fill when it takes all that it can, as a desktop's needs vary from moment to moment.
pub fn fillable(device: &Device, limit: Option<u64>) -> Result<Option<u64>> {
    leaving(RESERVE + device.backend().capabilities().spare_bytes / 4, device, limit)
}

/// Whether less is free than any plan leaves.
pub fn is_full(device: &Device) -> Result<bool> {
    Ok(device.backend().free_bytes()?.is_some_and(|free| free < RESERVE))
}

fn leaving(reserve: u64, device: &Device, limit: Option<u64>) -> Result<Option<u64>> {
    let free = device.backend().free_bytes()?.map(|free| (free + device.live_bytes()).saturating_sub(reserve));
    Ok(free.into_iter().chain(limit).min())
}

/// `bytes`, unless the device keeps them in the host's memory.
pub fn off_host(device: &Device, bytes: u64) -> u64 {
    if device.backend().capabilities().uses_host_memory { 0 } else { bytes }
}

/// Bytes, for people.
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let decimals = if self.0 < 1 << 30 { 1 } else { 2 };
        write!(formatter, "{:.decimals$}", ByteSize(self.0).display().iec())
    }
}
