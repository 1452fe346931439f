//! Device allocations, and the order in which streams may touch them.
//!
//! A pointer is an allocation's number above a 40-bit offset. Numbers are never reused, nor shared between devices, so
//! bounds are exact and a stale or foreign pointer is always caught.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::fault::{Result, fail};

pub const OFFSET_BITS: u32 = 40;
/// The stamp of a word written by the host. Kernels' stamps are higher, and zero is "never written".
const HOST: u32 = 1;
/// A dry device keeps copies up to this size, so that a program reads back the state that it set.
const DRY_COPY_BYTES: usize = 4096;

/// A vector clock: for each stream, how many of its operations are known to be complete.
#[derive(Clone, Default)]
pub struct Clock(HashMap<u64, u64>);

impl Clock {
    pub fn get(&self, stream: u64) -> u64 {
        self.0.get(&stream).copied().unwrap_or(0)
    }

    pub fn tick(&mut self, stream: u64) {
        *self.0.entry(stream).or_default() += 1;
    }

    pub fn merge(&mut self, other: &Clock) {
        for (stream, count) in &other.0 {
            self.0.insert(*stream, self.get(*stream).max(*count));
        }
    }
}

/// Where an operation stands among the others.
pub struct Order {
    pub stream: u64,
    /// What comes before it, and itself.
    pub clock: Clock,
    /// How many operations of its stream were complete when it began. Overlapped launches leave this behind.
    pub settled: u64,
}

pub struct Allocation {
    pub bytes: Vec<u8>,
    /// For each 4-byte word, the stamps of its writer and of a reader. Pages stay unmapped until they are touched.
    pub writers: Vec<u32>,
    pub readers: Vec<u32>,
    /// Whether the host has set all of it at once, in which case `writers` does not say so.
    pub defined: bool,
    /// The stream and position of the last write, and of each stream's last read.
    last_write: Option<(u64, u64)>,
    last_reads: Clock,
}

impl Allocation {
    pub fn range(&self, pointer: u64, length: usize) -> Result<Range<usize>> {
        let start = (pointer % (1 << OFFSET_BITS)) as usize;
        if start.saturating_add(length) > self.bytes.len() {
            fail!(
                IllegalAddress,
                "{length} bytes at {start} are out of bounds of an allocation of {}",
                self.bytes.len()
            );
        }
        Ok(start..start + length)
    }

    /// Whether a kernel that may still be running when `order` begins wrote here.
    pub fn unsettled(&self, order: &Order) -> bool {
        self.last_write.is_some_and(|(stream, position)| stream == order.stream && position > order.settled)
    }

    /// Files an access, which must be ordered after any conflicting one by another stream.
    pub fn access(&mut self, order: &Order, writes: bool) -> Result {
        let unordered = |(stream, position): (u64, u64)| position > order.clock.get(stream);
        let mut reads = self.last_reads.0.iter().map(|(stream, position)| (*stream, *position));
        if self.last_write.is_some_and(unordered) || (writes && reads.any(unordered)) {
            fail!(LaunchFailed, "race between streams: no event or wait orders their uses of an allocation");
        }
        let position = order.clock.get(order.stream);
        if writes {
            self.last_write = Some((order.stream, position));
        } else {
            self.last_reads.0.insert(order.stream, position);
        }
        Ok(())
    }

    fn define(&mut self, range: Range<usize>) {
        if range.len() == self.bytes.len() {
            self.defined = true;
        } else if !self.defined {
            self.writers[range.start / 4..range.end.div_ceil(4)].fill(HOST);
        }
    }
}

pub struct Memory {
    pub(super) allocations: HashMap<u64, Allocation>,
    /// The last stamp given to a stretch of a warp's work.
    pub(super) stamp: u32,
    /// Check transfers, but move only small ones. A kernel then finds nothing undefined, and its stores are dropped.
    pub(super) dry: bool,
}

impl Memory {
    pub fn new(dry: bool) -> Memory {
        Memory { allocations: HashMap::new(), stamp: HOST, dry }
    }

    pub fn allocate(&mut self, length: usize) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let (id, words) = (NEXT.fetch_add(1, Ordering::Relaxed), length.div_ceil(4));
        let allocation = Allocation {
            bytes: vec![0; length],
            writers: vec![0; words],
            readers: vec![0; words],
            defined: false,
            last_write: None,
            last_reads: Clock::default(),
        };
        self.allocations.insert(id, allocation);
        id << OFFSET_BITS
    }

    /// Returns the bytes freed.
    pub fn free(&mut self, pointer: u64) -> Result<usize> {
        if !pointer.is_multiple_of(1 << OFFSET_BITS) {
            fail!(InvalidValue, "{pointer:#x} is not the start of an allocation");
        }
        Ok(self.take(pointer)?.bytes.len())
    }

    pub(super) fn take(&mut self, pointer: u64) -> Result<Allocation> {
        self.allocations.remove(&(pointer >> OFFSET_BITS)).map_or_else(|| missing(pointer), Ok)
    }

    fn open(
        &mut self,
        pointer: u64,
        length: usize,
        order: &Order,
        writes: bool,
    ) -> Result<(&mut Allocation, Range<usize>)> {
        let Some(allocation) = self.allocations.get_mut(&(pointer >> OFFSET_BITS)) else { return missing(pointer) };
        let range = allocation.range(pointer, length)?;
        allocation.access(order, writes)?;
        Ok((allocation, range))
    }

    pub fn write(&mut self, pointer: u64, data: &[u8], order: &Order) -> Result {
        let dry = self.dry;
        let (allocation, range) = self.open(pointer, data.len(), order, true)?;
        if !dry || data.len() <= DRY_COPY_BYTES {
            allocation.bytes[range.clone()].copy_from_slice(data);
            allocation.define(range);
        }
        Ok(())
    }

    pub fn fill(&mut self, pointer: u64, value: u8, length: usize, order: &Order) -> Result {
        let dry = self.dry;
        let (allocation, range) = self.open(pointer, length, order, true)?;
        if value == 0 && length == allocation.bytes.len() {
            // Fresh pages cost nothing until they are used, so tests can hold gigabytes.
            (allocation.bytes, allocation.defined) = (vec![0; length], true);
        } else if !dry {
            allocation.bytes[range.clone()].fill(value);
            allocation.define(range);
        }
        Ok(())
    }

    pub fn read(&mut self, pointer: u64, length: usize, order: &Order) -> Result<&[u8]> {
        let dry = self.dry;
        let (allocation, range) = self.open(pointer, length, order, false)?;
        if !dry && !allocation.defined && allocation.writers[range.start / 4..range.end.div_ceil(4)].contains(&0) {
            fail!(LaunchFailed, "copy from uninitialised device memory");
        }
        Ok(&allocation.bytes[range])
    }

    /// Forgets old stamps before they can wrap. Only their order within one launch matters.
    pub(super) fn renumber(&mut self) {
        if self.stamp > u32::MAX / 2 {
            for allocation in self.allocations.values_mut() {
                allocation.writers.iter_mut().for_each(|stamp| *stamp = HOST.min(*stamp));
                allocation.readers.fill(0);
            }
            self.stamp = HOST;
        }
    }
}

fn missing<T>(pointer: u64) -> Result<T> {
    fail!(IllegalAddress, "{pointer:#x} is freed, or was never allocated on this device")
}
