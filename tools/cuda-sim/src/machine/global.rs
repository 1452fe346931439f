//! Global memory as one launch sees it, with its checks and its count of sectors.
//!
//! Each stretch of a warp's work between barriers gets the next stamp, so comparing a word's stamps with those at which
//! the launch, the block and the stretch began tells who touched it, and whether anything orders them before us.

use std::ops::Range;

use super::memory::{Allocation, Memory, OFFSET_BITS, Order};
use super::{lanes_in, with_stand_ins, words};
use crate::KernelCounters;
use crate::fault::{Result, fail};

/// An allocation that the launch has touched, moved out of the map so that finding it again is quick.
struct Open {
    id: u64,
    allocation: Allocation,
    unsettled: bool,
    read: bool,
    written: bool,
}

/// Who may be racing with the running warp.
#[derive(Default)]
struct Stamps {
    launch: u32,
    block: u32,
    barrier: u32,
    now: u32,
    /// Work that a fence and then an atomic have made visible to other blocks.
    published: Vec<Range<u32>>,
    fenced: bool,
    used_atomic: bool,
    /// Whether this block has run an atomic and then a fence, and so sees what is published.
    acquired: bool,
}

impl Stamps {
    fn ordered(&self, stamp: u32) -> bool {
        let published = || {
            let next = self.published.partition_point(|range| range.end <= stamp);
            self.published.get(next).is_some_and(|range| range.contains(&stamp))
        };
        stamp < self.launch
            || stamp == self.now
            || (self.block..self.barrier).contains(&stamp)
            || (self.acquired && published())
    }

    #[inline(always)]
    fn check(&self, stamps: &[u32], verb: &str) -> Result {
        let plainly = stamps.iter().fold(true, |all, stamp| all & ((*stamp < self.launch) | (*stamp == self.now)));
        if plainly { Ok(()) } else { self.examine(stamps, verb) }
    }

    fn examine(&self, stamps: &[u32], verb: &str) -> Result {
        match stamps.iter().find(|stamp| !self.ordered(**stamp)) {
            None => Ok(()),
            Some(stamp) if *stamp < self.block => fail!(LaunchFailed, "global race: {verb} by another block"),
            Some(_) => fail!(LaunchFailed, "global race: {verb} by another warp with no barrier since"),
        }
    }
}

pub struct Global<'a> {
    memory: &'a mut Memory,
    order: &'a Order,
    open: Vec<Open>,
    stamps: Stamps,
    counters: KernelCounters,
}

impl<'a> Global<'a> {
    pub(super) fn new(memory: &'a mut Memory, order: &'a Order) -> Self {
        memory.renumber();
        let stamps = Stamps { launch: memory.stamp + 1, now: memory.stamp, ..Stamps::default() };
        Global { memory, order, open: Vec::new(), stamps, counters: KernelCounters::default() }
    }

    pub(super) fn add_counts(&self, counters: &mut KernelCounters) {
        counters.bytes_read += self.counters.bytes_read;
        counters.weight_bytes_read += self.counters.weight_bytes_read;
        counters.bytes_written += self.counters.bytes_written;
    }

    pub(super) fn begin_block(&mut self) {
        let stamps = &mut self.stamps;
        (stamps.block, stamps.barrier) = (stamps.now + 1, stamps.now + 1);
        (stamps.fenced, stamps.used_atomic, stamps.acquired) = (false, false, false);
    }

    pub(super) fn begin_warp(&mut self) {
        self.stamps.now += 1;
    }

    pub(super) fn barrier(&mut self) {
        self.stamps.barrier = self.stamps.now + 1;
    }

    pub fn fence(&mut self) {
        self.stamps.fenced = true;
        self.stamps.acquired |= self.stamps.used_atomic;
    }

    /// The index in `open` of a pointer's allocation.
    fn find(&mut self, pointer: u64) -> Result<usize> {
        let id = pointer >> OFFSET_BITS;
        if let Some(index) = self.open.iter().position(|open| open.id == id) {
            return Ok(index);
        }
        let allocation = self.memory.take(pointer)?;
        let unsettled = allocation.unsettled(self.order);
        self.open.push(Open { id, allocation, unsettled, read: false, written: false });
        Ok(self.open.len() - 1)
    }

    /// Checks the lanes of a request that point into the same allocation as its first.
    #[inline(always)]
    fn request<const N: usize>(
        &mut self,
        addresses: &[u64; 32],
        mask: u32,
        early: bool,
        writes: bool,
    ) -> Result<Request> {
        let first = addresses[mask.trailing_zeros() as usize];
        let index = self.find(first)?;
        let open = &mut self.open[index];
        if early && (writes || open.unsettled) {
            fail!(LaunchFailed, "memory that the previous kernel may be using is touched before griddepcontrol.wait");
        }
        if !std::mem::replace(if writes { &mut open.written } else { &mut open.read }, true) {
            open.allocation.access(self.order, writes)?;
        }

        let mut request = Request { index, lanes: mask, offsets: with_stand_ins(addresses, mask) };
        let mut bits = 0;
        for offset in &mut request.offsets {
            *offset ^= open.id << OFFSET_BITS;
            bits |= *offset;
        }
        if bits >> OFFSET_BITS != 0 {
            request.lanes =
                lanes_in(mask).filter(|i| request.offsets[*i] >> OFFSET_BITS == 0).fold(0, |set, i| set | 1 << i);
            request.offsets = with_stand_ins(&request.offsets, request.lanes);
        }
        let last = open.allocation.bytes.len() as i64 - N as i64;
        if request.offsets.iter().fold(false, |wrong, at| wrong | (*at as i64 > last) | !at.is_multiple_of(N as u64)) {
            for at in request.offsets {
                if open.allocation.range(at, N)?.start % N != 0 {
                    fail!(MisalignedAddress, "misaligned global access of {N} bytes at offset {at}");
                }
            }
        }
        Ok(request)
    }

    /// `early` says that the warp has not yet waited for the previous kernel.
    #[inline(always)]
    pub fn load<const N: usize>(
        &mut self,
        addresses: &[u64; 32],
        mut mask: u32,
        early: bool,
        read_only: bool,
    ) -> Result<[[u8; N]; 32]> {
        let mut data = [[0; N]; 32];
        while mask != 0 {
            let request = self.request::<N>(addresses, mask, early, false)?;
            let Open { allocation, unsettled, written, .. } = &mut self.open[request.index];
            if read_only && (*unsettled || *written) {
                // The assembler is free to move an `ld.global.nc` above `griddepcontrol.wait`.
                fail!(LaunchFailed, "a read-only load is from memory that changes while the kernel runs");
            }
            if !self.memory.dry && (*written || !allocation.defined) {
                for at in request.offsets {
                    let writers = &allocation.writers[words::<N>(at)];
                    if !allocation.defined && writers.iter().fold(false, |any, writer| any | (*writer == 0)) {
                        fail!(LaunchFailed, "read of uninitialised global memory at offset {at}");
                    }
                    self.stamps.check(writers, "written")?;
                }
            }
            if !read_only && !self.memory.dry {
                // The launch's first reader stays: it is the one that a later writer can miss.
                let (readers, launch, now) = (&mut allocation.readers[..], self.stamps.launch, self.stamps.now);
                for at in request.offsets {
                    readers[words::<N>(at)].iter_mut().for_each(|old| *old = if *old < launch { now } else { *old });
                }
            }
            let items = allocation.bytes.as_chunks::<N>().0;
            lanes_in(request.lanes).for_each(|lane| data[lane] = items[request.offsets[lane] as usize / N]);
            let bytes = request.sector_bytes();
            self.counters.bytes_read += bytes;
            self.counters.weight_bytes_read += if read_only { bytes } else { 0 };
            mask &= !request.lanes;
        }
        Ok(data)
    }

    #[inline(always)]
    pub fn store<const N: usize>(
        &mut self,
        addresses: &[u64; 32],
        mut mask: u32,
        early: bool,
        data: &[[u8; N]; 32],
    ) -> Result {
        while mask != 0 {
            let request = self.request::<N>(addresses, mask, early, true)?;
            let Allocation { bytes, writers, readers, .. } = &mut self.open[request.index].allocation;
            let (items, writers, readers) = (bytes.as_chunks_mut::<N>().0, &mut writers[..], &readers[..]);
            for lane in lanes_in(if self.memory.dry { 0 } else { request.lanes }) {
                let at = request.offsets[lane];
                // The parts of a word may have different writers.
                if N >= 4 {
                    self.stamps.check(&writers[words::<N>(at)], "written")?;
                }
                self.stamps.check(&readers[words::<N>(at)], "read")?;
                writers[words::<N>(at)].fill(self.stamps.now);
                items[at as usize / N] = data[lane];
            }
            self.counters.bytes_written += request.sector_bytes();
            mask &= !request.lanes;
        }
        Ok(())
    }

    /// After a fence, an atomic publishes what the block did before its last barrier.
    pub fn atomic(&mut self, address: u64, early: bool, update: impl Fn(u32) -> u32) -> Result<u32> {
        let Request { index, offsets, .. } = self.request::<4>(&[address; 32], 1, early, true)?;
        if self.memory.dry {
            return Ok(0);
        }
        let (allocation, stamps) = (&mut self.open[index].allocation, &mut self.stamps);
        let (at, words) = (offsets[0] as usize, words::<4>(offsets[0]));
        if !allocation.defined && allocation.writers[words.start] == 0 {
            fail!(LaunchFailed, "atomic on uninitialised global memory at offset {at}");
        }
        stamps.check(&allocation.writers[words], "written")?;
        if stamps.fenced {
            stamps.published.push(stamps.block..stamps.barrier);
        }
        stamps.used_atomic = true;
        let old = bytemuck::pod_read_unaligned(&allocation.bytes[at..at + 4]);
        allocation.bytes[at..at + 4].copy_from_slice(&update(old).to_le_bytes());
        Ok(old)
    }

    pub fn prefetch_bulk(&mut self, address: u64, bytes: u32) -> Result {
        if !address.is_multiple_of(16) || !bytes.is_multiple_of(16) {
            fail!(MisalignedAddress, "misaligned prefetch of {bytes} bytes at {address:#x}");
        }
        self.prefetch(address, bytes)
    }

    pub fn prefetch(&mut self, address: u64, bytes: u32) -> Result {
        let index = self.find(address)?;
        self.open[index].allocation.range(address, bytes as usize).map(drop)
    }
}

impl Drop for Global<'_> {
    fn drop(&mut self) {
        self.memory.stamp = self.stamps.now;
        self.memory.allocations.extend(self.open.drain(..).map(|open| (open.id, open.allocation)));
    }
}

/// A checked request to one allocation.
struct Request {
    /// In `Global::open`.
    index: usize,
    lanes: u32,
    /// With stand-ins for the other lanes.
    offsets: [u64; 32],
}

impl Request {
    /// The size of the distinct 32-byte sectors that it touches.
    #[inline(always)]
    fn sector_bytes(&self) -> u64 {
        let mut sectors: [u32; 32] = std::array::from_fn(|lane| (self.offsets[lane] / 32) as u32);
        if !sectors.iter().zip(&sectors[1..]).fold(true, |sorted, (a, b)| sorted & (a <= b)) {
            sectors.sort_unstable();
        }
        32 * u64::from(sectors.iter().zip(&sectors[1..]).fold(1, |count, (a, b)| count + u32::from(a != b)))
    }
}
