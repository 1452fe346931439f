//! Which allocations a device grants. Memory that is freed in a stream's order serves that stream at once, and anything
//! else only when the host has waited for the free.

use std::collections::HashSet;

use super::device::Device;
use crate::fault::{Result, fail};

#[derive(Default)]
pub struct Heap {
    requests: u64,
    loads: u64,
    /// Whether the request that `fail_alloc` names is still being refused.
    refusing: bool,
    /// What came from the pool, and its bytes.
    pooled: HashSet<u64>,
    pooled_bytes: u64,
    frees: Vec<QueuedFree>,
}

struct QueuedFree {
    stream: u64,
    position: u64,
    bytes: u64,
}

impl Device {
    /// Modules and graphs take memory that the caller does not ask for.
    pub fn make_room_for_code(&mut self) -> Result {
        self.report.loads += 1;
        self.heap.loads += 1;
        if self.config.fail_load == Some(self.heap.loads) {
            fail!(OutOfMemory, "out of memory");
        }
        Ok(())
    }

    /// The bytes that seem free to a stream, or with none to the host.
    pub fn free_bytes(&mut self, stream: Option<u64>) -> u64 {
        self.settle_frees();
        let held = self.heap.frees.iter().filter(|free| Some(free.stream) != stream).map(|free| free.bytes);
        let kept = if stream.is_some() { 0 } else { self.report.kept_bytes };
        self.config.memory.saturating_sub(self.report.allocated_bytes + held.sum::<u64>() + kept)
    }

    /// Ends the frees that the host has waited for.
    pub fn settle_frees(&mut self) {
        let settled = self.heap.frees.extract_if(.., |free| free.position <= self.host.get(free.stream));
        let bytes: u64 = settled.map(|free| free.bytes).sum();
        self.report.kept_bytes += if self.config.pool_keeps { bytes } else { 0 };
    }

    pub fn trim_pool(&mut self, bytes_to_keep: u64) -> Result {
        self.settle_frees();
        self.report.kept_bytes = self.report.kept_bytes.min(bytes_to_keep.saturating_sub(self.heap.pooled_bytes));
        Ok(())
    }

    /// Allocates from the pool in a stream's order, or with none, directly.
    pub fn allocate(&mut self, bytes: usize, stream: Option<u64>) -> Result<u64> {
        match stream {
            Some(stream) => self.enqueue(stream, "cuMemAllocAsync").map(drop)?,
            None => self.forbid_in_capture("cuMemAlloc")?,
        }
        if bytes == 0 {
            fail!(InvalidValue, "cuMemAlloc of no bytes");
        }
        self.report.allocations += 1;
        self.heap.requests += 1;
        let refused = self.heap.refusing || self.config.fail_alloc == Some(self.heap.requests);
        self.heap.refusing = refused && stream.is_some();
        let mut room = self.free_bytes(stream).saturating_sub(self.config.withheld);
        if let (Some(_), Some(pool)) = (stream, self.config.pool) {
            room = room.min(pool - self.heap.pooled_bytes);
        }
        let excess = (bytes as u64).saturating_sub(room);
        if refused || excess > 0 && !self.config.spills {
            fail!(OutOfMemory, "out of memory");
        }

        self.report.spilled_bytes += excess;
        self.report.allocated_bytes += bytes as u64;
        self.report.peak_bytes = self.report.peak_bytes.max(self.report.allocated_bytes);
        let pointer = self.memory.allocate(bytes);
        if let Some(stream) = stream {
            self.heap.pooled.insert(pointer);
            self.heap.pooled_bytes += bytes as u64;
            self.reuse(stream, bytes as u64);
        }
        Ok(pointer)
    }

    fn reuse(&mut self, stream: u64, mut bytes: u64) {
        for free in self.heap.frees.iter_mut().filter(|free| free.stream == stream) {
            let taken = free.bytes.min(bytes);
            free.bytes -= taken;
            bytes -= taken;
        }
        self.report.kept_bytes = self.report.kept_bytes.saturating_sub(bytes);
    }

    /// Frees in a stream's order, or with none, once the device is idle.
    pub fn free(&mut self, pointer: u64, stream: Option<u64>) -> Result {
        let order = stream.map(|stream| self.enqueue(stream, "cuMemFreeAsync")).transpose()?;
        if let Some(order) = &order {
            self.memory.write(pointer, &[], order)?;
        } else {
            self.forbid_in_capture("cuMemFree")?;
            self.report.host_waits += 1;
        }
        let bytes = self.memory.free(pointer)? as u64;
        self.report.allocated_bytes -= bytes;
        if self.heap.pooled.remove(&pointer) {
            self.heap.pooled_bytes -= bytes;
        }
        let queued =
            order.map(|order| QueuedFree { stream: order.stream, position: order.clock.get(order.stream), bytes });
        self.heap.frees.extend(queued);
        Ok(())
    }
}
