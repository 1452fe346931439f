//! Global memory as one launch sees it, with its checks and its count of sectors.
//!
//! Each stretch of a warp's work between barriers gets the next stamp, so comparing a word's stamps with those at which
//! the launch, the block and the stretch began tells who touched it, and whether anything orders them before us.

use std::ops::Range;

use super::lanes_in;
use super::memory::{Allocation, Memory, OFFSET_BITS, Order};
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

    fn check(&self, stamps: &[u32], verb: &str) -> Result {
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

    /// Checks a request as a whole. Returns the first lane's allocation, and the lanes that point into it.
    #[inline(always)]
    fn request(&mut self, addresses: &[u64; 32], mask: u32, early: bool, writes: bool) -> Result<(usize, u32)> {
        let first = addresses[mask.trailing_zeros() as usize];
        let index = self.find(first)?;
        let open = &mut self.open[index];
        if early && (writes || open.unsettled) {
            fail!(LaunchFailed, "memory that the previous kernel may be using is touched before griddepcontrol.wait");
        }
        if !std::mem::replace(if writes { &mut open.written } else { &mut open.read }, true) {
            open.allocation.access(self.order, writes)?;
        }
        let strays = addresses.iter().fold(0, |bits, address| bits | address ^ first) >> OFFSET_BITS != 0;
        let same = |lane: &usize| (addresses[*lane] ^ first) >> OFFSET_BITS == 0;
        Ok((index, if strays { lanes_in(mask).filter(same).fold(0, |set, lane| set | 1 << lane) } else { mask }))
    }

    /// `early` says that the warp has not yet waited for the previous kernel.
    #[inline(always)]
    pub fn load<const N: usize>(
        &mut self,
        addresses: &[u64; 32],
        mask: u32,
        early: bool,
        read_only: bool,
    ) -> Result<[[u8; N]; 32]> {
        let (mut data, mut left) = ([[0; N]; 32], mask);
        while left != 0 {
            let (index, lanes) = self.request(addresses, left, early, false)?;
            let Open { allocation, unsettled, written, .. } = &mut self.open[index];
            if read_only && (*unsettled || *written) {
                // The assembler is free to move an `ld.global.nc` above `griddepcontrol.wait`.
                fail!(LaunchFailed, "a read-only load is from memory that changes while the kernel runs");
            }
            let (launch, now) = (self.stamps.launch, self.stamps.now);
            for lane in lanes_in(lanes) {
                let (at, words) = locate::<N>(allocation, addresses[lane])?;
                if !allocation.defined && allocation.writers[words.clone()].iter().fold(false, |any, w| any | (*w == 0))
                {
                    fail!(LaunchFailed, "read of uninitialised global memory at offset {at}");
                }
                if *written {
                    self.stamps.check(&allocation.writers[words.clone()], "written")?;
                }
                if !read_only {
                    // The launch's first reader stays: it is the one that a later writer can miss.
                    allocation.readers[words].iter_mut().for_each(|old| *old = if *old < launch { now } else { *old });
                }
                data[lane].copy_from_slice(&allocation.bytes[at..at + N]);
            }
            left &= !lanes;
        }
        let bytes = sector_bytes(addresses, mask);
        self.counters.bytes_read += bytes;
        self.counters.weight_bytes_read += if read_only { bytes } else { 0 };
        Ok(data)
    }

    #[inline(always)]
    pub fn store<const N: usize>(
        &mut self,
        addresses: &[u64; 32],
        mask: u32,
        early: bool,
        data: &[[u8; N]; 32],
    ) -> Result {
        let mut left = mask;
        while left != 0 {
            let (index, lanes) = self.request(addresses, left, early, true)?;
            let allocation = &mut self.open[index].allocation;
            for lane in lanes_in(lanes) {
                let (at, words) = locate::<N>(allocation, addresses[lane])?;
                if N >= 4 {
                    self.stamps.check(&allocation.writers[words.clone()], "written")?;
                }
                self.stamps.check(&allocation.readers[words.clone()], "read")?;
                allocation.writers[words].fill(self.stamps.now);
                allocation.bytes[at..at + N].copy_from_slice(&data[lane]);
            }
            left &= !lanes;
        }
        self.counters.bytes_written += sector_bytes(addresses, mask);
        Ok(())
    }

    /// After a fence, an atomic publishes what the block did before its last barrier.
    pub fn atomic(&mut self, address: u64, early: bool, update: impl Fn(u32) -> u32) -> Result<u32> {
        let (index, _) = self.request(&[address; 32], 1, early, true)?;
        let (allocation, stamps) = (&mut self.open[index].allocation, &mut self.stamps);
        let (at, words) = locate::<4>(allocation, address)?;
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

    pub fn prefetch(&mut self, address: u64, bytes: u32) -> Result {
        if !address.is_multiple_of(16) || !bytes.is_multiple_of(16) {
            fail!(MisalignedAddress, "misaligned prefetch of {bytes} bytes at {address:#x}");
        }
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

/// Checks an address, and returns its offset with the words it covers.
#[inline(always)]
fn locate<const N: usize>(allocation: &Allocation, address: u64) -> Result<(usize, Range<usize>)> {
    let at = allocation.range(address, N)?.start;
    if !at.is_multiple_of(N) {
        fail!(MisalignedAddress, "misaligned global access of {N} bytes at offset {at}");
    }
    Ok((at, at / 4..at / 4 + N.div_ceil(4)))
}

/// The size of the distinct 32-byte sectors that a request touches.
#[inline(always)]
fn sector_bytes(addresses: &[u64; 32], mask: u32) -> u64 {
    let (mut sectors, mut count, mut highest) = ([0; 32], 0, 0);
    for sector in lanes_in(mask).map(|lane| addresses[lane] / 32) {
        if sector > highest || (sector != highest && !sectors[..count].contains(&sector)) {
            sectors[count] = sector;
            count += 1;
            highest = highest.max(sector);
        }
    }
    32 * count as u64
}
