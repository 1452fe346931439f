//! A block's shared memory, with its checks and its count of bank conflicts.
//!
//! Each 4-byte word remembers who wrote it and who read it: an epoch, which every barrier advances, above a thread.

use std::ops::Range;

use super::{ALL_LANES, lanes_in, with_stand_ins, words};
use crate::KernelCounters;
use crate::fault::{Result, fail};

const THREAD_BITS: u32 = 10;
/// In place of a writer: the word awaits an asynchronous copy.
const IN_FLIGHT: u32 = u32::MAX;

/// One `cp.async` instruction that has not been waited for.
pub struct PendingCopy {
    pub group: u32,
    pub targets: [u64; 32],
    pub mask: u32,
    pub data: [[u8; 16]; 32],
}

pub struct Shared {
    bytes: Vec<u8>,
    /// Zero for a word that was never written.
    writers: Vec<u32>,
    readers: Vec<u32>,
    /// Marks below this were made before the last barrier.
    block_floor: u32,
    /// The same for each warp's last `__syncwarp`.
    warp_floors: [u32; 32],
    now: u32,
    requests: u64,
    conflicts: u64,
}

impl Shared {
    pub(super) fn new(bytes: u32) -> Shared {
        let words = vec![0; bytes.div_ceil(4) as usize];
        Shared {
            bytes: vec![0; bytes as usize],
            writers: words.clone(),
            readers: words,
            block_floor: 0,
            warp_floors: [0; 32],
            now: 0,
            requests: 0,
            conflicts: 0,
        }
    }

    pub(super) fn add_counts(&self, counters: &mut KernelCounters) {
        counters.shared_requests += self.requests;
        counters.bank_conflicts += self.conflicts;
    }

    pub(super) fn begin_block(&mut self) {
        self.writers.fill(0);
        self.readers.fill(0);
        (self.now, self.warp_floors) = (0, [0; 32]);
        self.barrier();
    }

    pub(super) fn barrier(&mut self) {
        self.now += 1 << THREAD_BITS;
        self.block_floor = self.now;
    }

    pub fn synchronize_warp(&mut self, warp: usize) {
        self.now += 1 << THREAD_BITS;
        self.warp_floors[warp] = self.now;
    }

    fn mark(&self, warp: usize, lane: usize) -> u32 {
        self.now | (32 * warp + lane) as u32
    }

    /// Whether the access that left `earlier` is sure to come before the one marked `mark`.
    fn ordered(&self, earlier: u32, mark: u32) -> bool {
        let [other, thread] = [earlier, mark].map(|mark| mark as usize % (1 << THREAD_BITS));
        earlier < self.block_floor
            || other == thread
            || (other / 32 == thread / 32 && earlier < self.warp_floors[thread / 32])
    }

    /// Checks and counts a request, and returns its addresses with stand-ins for the inactive lanes.
    #[inline(always)]
    fn request<const N: usize>(&mut self, addresses: &[u64; 32], mask: u32) -> Result<[u64; 32]> {
        let (addresses, size) = (with_stand_ins(addresses, mask), self.bytes.len() as u64);
        let (beyond, misaligned) =
            (|at: u64| at.saturating_add(N as u64) > size, |at: u64| !at.is_multiple_of(N as u64));
        if addresses.iter().fold(false, |wrong, at| wrong | beyond(*at) | misaligned(*at)) {
            if let Some(at) = addresses.into_iter().find(|at| beyond(*at)) {
                fail!(IllegalAddress, "shared access at {at} is out of bounds of {size} bytes");
            }
            fail!(MisalignedAddress, "misaligned shared access of {N} bytes");
        }
        self.requests += 1;
        self.conflicts += conflicts::<N>(&addresses, mask);
        Ok(addresses)
    }

    #[cold]
    fn check_read(&self, words: Range<usize>, mark: u32) -> Result {
        for word in words {
            match self.writers[word] {
                0 => fail!(LaunchFailed, "read of uninitialised shared memory at {}", 4 * word),
                IN_FLIGHT => fail!(LaunchFailed, "shared memory at {} is read before its cp.async wait", 4 * word),
                writer if !self.ordered(writer, mark) => return race(word, "written", writer),
                _ => {}
            }
        }
        Ok(())
    }

    /// Checks a write by `mark`, and files it under `writer`. Threads may write a word together if it is `harmless`:
    /// the value is the same, or each has its own part.
    #[inline(always)]
    fn claim(&mut self, words: Range<usize>, mark: u32, writer: u32, harmless: bool) -> Result {
        let earlier = self.writers[words.clone()].iter().zip(&self.readers[words.clone()]);
        if earlier.fold(false, |recent, (writer, reader)| recent | (*writer.max(reader) >= self.block_floor)) {
            self.check_write(words.clone(), mark, harmless)?;
        }
        self.writers[words].fill(writer);
        Ok(())
    }

    fn check_write(&self, words: Range<usize>, mark: u32, harmless: bool) -> Result {
        for word in words {
            let (writer, reader) = (self.writers[word], self.readers[word]);
            if writer == IN_FLIGHT {
                fail!(LaunchFailed, "shared memory at {} is written before its cp.async wait", 4 * word);
            } else if !harmless && !self.ordered(writer, mark) {
                return race(word, "written", writer);
            } else if !self.ordered(reader, mark) {
                return race(word, "read", reader);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn load<const N: usize>(&mut self, warp: usize, addresses: &[u64; 32], mask: u32) -> Result<[[u8; N]; 32]> {
        let addresses = self.request::<N>(addresses, mask)?;
        let (mut data, floor, first_mark) = ([[0; N]; 32], self.block_floor, self.mark(warp, 0));
        let (items, writers, readers) = (self.bytes.as_chunks::<N>().0, &self.writers[..], &mut self.readers[..]);
        // The latest writer of each part of an access, less one, so that "never" comes last.
        let mut latest = [0; 4];
        for lane in lanes_in(mask) {
            let (at, mark) = (addresses[lane], first_mark + lane as u32);
            latest.iter_mut().zip(&writers[words::<N>(at)]).for_each(|(a, b)| *a = b.wrapping_sub(1).max(*a));
            // The first reader since the barrier stays: warps run in order, so it is the one a later warp can miss.
            readers[words::<N>(at)].iter_mut().for_each(|old| *old = if *old < floor { mark } else { *old });
            data[lane] = items[at as usize / N];
        }
        if latest.iter().any(|writer| *writer >= floor - 1) {
            lanes_in(mask).try_for_each(|lane| self.check_read(words::<N>(addresses[lane]), self.mark(warp, lane)))?;
        }
        Ok(data)
    }

    #[inline(always)]
    pub fn store<const N: usize>(
        &mut self,
        warp: usize,
        addresses: &[u64; 32],
        mask: u32,
        data: &[[u8; N]; 32],
    ) -> Result {
        let addresses = self.request::<N>(addresses, mask)?;
        for lane in lanes_in(mask) {
            let (at, mark) = (addresses[lane], self.mark(warp, lane));
            let old = std::mem::replace(&mut self.bytes.as_chunks_mut().0[at as usize / N], data[lane]);
            self.claim(words::<N>(at), mark, mark, N < 4 || old == data[lane])?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn begin_copy(&mut self, warp: usize, targets: &[u64; 32], mask: u32) -> Result {
        let targets = self.request::<16>(targets, mask)?;
        for lane in lanes_in(mask) {
            self.claim(words::<16>(targets[lane]), self.mark(warp, lane), IN_FLIGHT, false)?;
        }
        Ok(())
    }

    pub fn finish_copy(&mut self, warp: usize, copy: &PendingCopy) {
        for lane in lanes_in(copy.mask) {
            let (at, mark) = (copy.targets[lane] as usize, self.mark(warp, lane));
            self.bytes[at..at + 16].copy_from_slice(&copy.data[lane]);
            self.writers[at / 4..at / 4 + 4].fill(mark);
        }
    }

    /// Atomics race with plain accesses but not with each other, so they are filed as reads.
    pub fn atomic(&mut self, warp: usize, lane: usize, address: u64, update: impl Fn(u32) -> u32) -> Result<u32> {
        let (at, mark) = (self.request::<4>(&[address; 32], ALL_LANES)?[0] as usize, self.mark(warp, lane));
        self.check_read(words::<4>(address), mark)?;
        self.readers[at / 4] = mark;
        let old = bytemuck::pod_read_unaligned(&self.bytes[at..at + 4]);
        self.bytes[at..at + 4].copy_from_slice(&update(old).to_le_bytes());
        Ok(old)
    }
}

/// The hardware serves 128 bytes' worth of lanes at a time, in one pass for each distinct row in its busiest bank.
#[inline(always)]
fn conflicts<const N: usize>(addresses: &[u64; 32], mask: u32) -> u64 {
    let together = 128 / N.max(4);
    let units: [u32; 32] = std::array::from_fn(|lane| addresses[lane] as u32 / N.max(4) as u32);
    let mut conflicts = 0;
    for (index, units) in units.chunks_exact(together).enumerate() {
        // The common cases are quick to see: all in one row, or each in a bank of its own.
        let differences = units.iter().fold(0, |bits, unit| bits | unit ^ units[0]);
        let banks = units.iter().fold(0_u32, |banks, unit| banks | 1 << (*unit as usize % together));
        if differences as usize >= together && banks.count_ones() as usize != together {
            conflicts += extra_passes(units, mask >> (index * together));
        }
    }
    conflicts
}

fn extra_passes(units: &[u32], mask: u32) -> u64 {
    let (mut seen, mut depths) = ([u32::MAX; 32], [0; 32]);
    for (lane, unit) in units.iter().enumerate().filter(|(lane, _)| mask >> lane & 1 == 1) {
        depths[*unit as usize % units.len()] += u32::from(!seen.contains(unit));
        seen[lane] = *unit;
    }
    depths.into_iter().fold(1, u32::max) as u64 - 1
}

#[cold]
fn race(word: usize, verb: &str, mark: u32) -> Result {
    let thread = mark % (1 << THREAD_BITS);
    fail!(LaunchFailed, "shared-memory race at {}: {verb} by thread {thread} with no barrier since", 4 * word)
}
