//! Allocations on the card.

use std::sync::Arc;

use anyhow::{Result, bail};
use m3_message::{Field, message};

use super::api::{self, Status};
use super::driver::check;
use super::stream::Stream;
use crate::View;

/// An allocation, which is freed after the work queued on its stream.
pub struct Allocation {
    address: u64,
    bytes: usize,
    /// Whether it came from the stream-ordered pool.
    pooled: bool,
    stream: Arc<Stream>,
}

impl Allocation {
    /// A refusal from the pool is not final: what another stream has freed comes back only at a wait, and the pool may
    /// be unable to grow while the card has room.
    pub fn new(stream: &Arc<Stream>, bytes: u64) -> Result<Allocation> {
        let card = stream.card();
        let attempts: &[bool] = if card.has_pools { &[true, true, false] } else { &[false] };
        for &pooled in attempts {
            // On Windows the driver grants what is not free, from the host's memory, which is many times slower.
            if bytes <= card.memory()?.free
                && let Some(allocation) = Self::attempt(stream, bytes as usize, pooled)?
            {
                return Ok(allocation);
            }
            card.finish()?;
        }
        let memory = card.memory()?;
        let [wanted, free, total] = [bytes, memory.free, memory.total].map(|bytes| bytes.div_ceil(1 << 20));
        bail!(message!(
            OutOfMemory,
            format!("{card} is out of memory: {wanted} MiB more are needed, and {free} of {total} MiB are free"),
            "; close other programs that use the card, or choose a smaller variant or a shorter ",
            Field::Duration
        ))
    }

    fn attempt(stream: &Arc<Stream>, bytes: usize, pooled: bool) -> Result<Option<Allocation>> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        let status = stream.with(|stream| unsafe {
            Ok(match pooled {
                true => api::cuMemAllocAsync(&mut address, bytes, stream),
                false => api::cuMemAlloc_v2(&mut address, bytes),
            })
        })?;
        if status == Status::OUT_OF_MEMORY {
            return Ok(None);
        }
        check(status, "allocating memory")?;
        Ok(Some(Allocation { address, bytes, pooled, stream: stream.clone() }))
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn clear(&self) -> Result<()> {
        // SAFETY: the range is this allocation.
        self.stream
            .with(|stream| check(unsafe { api::cuMemsetD8Async(self.address, 0, self.bytes, stream) }, "clearing"))
    }
}

pub fn address_of(view: &View) -> u64 {
    view.buffer.get::<Allocation>().address() + 4 * view.offset as u64
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: only this stream uses the memory, and either way its queued work comes first.
        let _ = self.stream.with(|stream| unsafe {
            if self.pooled {
                return check(api::cuMemFreeAsync(self.address, stream), "freeing");
            }
            check(api::cuStreamSynchronize(stream), "freeing")?;
            check(api::cuMemFree_v2(self.address), "freeing")
        });
    }
}
