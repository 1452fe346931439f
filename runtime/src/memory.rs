//! What every family's memory plan needs.

use anyhow::Result;
use m3_kernels::Device;

pub use crate::music3::{DoesNotFit, Size};

/// Free memory that a plan leaves alone, for the driver's own modules and graphs, or for the rest of the process.
const RESERVE: u64 = 192 << 20;

/// What is free on a device or ours already, or the `limit` if that is lower, where either is known.
pub fn available(device: &Device, limit: Option<u64>) -> Result<Option<u64>> {
    let free = device.backend().free_bytes()?.map(|free| (free + device.live_bytes()).saturating_sub(RESERVE));
    Ok(free.into_iter().chain(limit).min())
}
