//! A block's shared memory, with its checks and its count of bank conflicts.
//!
//! Each 4-byte word remembers who wrote it and who read it: an epoch, which every barrier advances, above a thread.

use super::lanes_in;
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

    /// Checks an address, and returns it with the words it covers.
    #[inline(always)]
    fn locate<const N: usize>(&self, address: u64) -> Result<(usize, std::ops::Range<usize>)> {
        let at = address as usize;
        if at.saturating_add(N) > self.bytes.len() {
            fail!(IllegalAddress, "shared access at {at} is out of bounds of {} bytes", self.bytes.len());
        }
        if !at.is_multiple_of(N) {
            fail!(MisalignedAddress, "misaligned shared access of {N} bytes at {at}");
        }
        Ok((at, at / 4..at / 4 + N.div_ceil(4)))
    }

    #[cold]
    fn check_read(&self, words: std::ops::Range<usize>, mark: u32) -> Result {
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

    /// Threads may write the same word together if `harmless`: the value is the same, or each has its own part.
    #[inline(always)]
    fn check_write(&self, words: std::ops::Range<usize>, mark: u32, harmless: bool) -> Result {
        for word in words {
            let (writer, reader) = (self.writers[word], self.readers[word]);
            if writer.max(reader) < self.block_floor {
                continue;
            } else if writer == IN_FLIGHT {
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
        let (mut data, floor) = ([[0; N]; 32], self.block_floor);
        let mut previous = None;
        for lane in lanes_in(mask) {
            if let Some((address, bytes)) = previous
                && address == addresses[lane]
            {
                data[lane] = bytes;
                continue;
            }
            let ((at, words), mark) = (self.locate::<N>(addresses[lane])?, self.mark(warp, lane));
            if !self.writers[words.clone()].iter().fold(true, |old, writer| old & (writer.wrapping_sub(1) < floor - 1))
            {
                self.check_read(words.clone(), mark)?;
            }
            // The first reader since the barrier stays: warps run in order, so it is the one a later warp can miss.
            self.readers[words].iter_mut().for_each(|reader| *reader = if *reader < floor { mark } else { *reader });
            data[lane].copy_from_slice(&self.bytes[at..at + N]);
            previous = Some((addresses[lane], data[lane]));
        }
        self.count::<N>(addresses, mask);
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
        for lane in lanes_in(mask) {
            let ((at, words), mark) = (self.locate::<N>(addresses[lane])?, self.mark(warp, lane));
            self.check_write(words.clone(), mark, N < 4 || self.bytes[at..at + N] == data[lane])?;
            self.writers[words].fill(mark);
            self.bytes[at..at + N].copy_from_slice(&data[lane]);
        }
        self.count::<N>(addresses, mask);
        Ok(())
    }

    pub fn begin_copy(&mut self, warp: usize, targets: &[u64; 32], mask: u32) -> Result {
        for lane in lanes_in(mask) {
            let (_, words) = self.locate::<16>(targets[lane])?;
            self.check_write(words.clone(), self.mark(warp, lane), false)?;
            self.writers[words].fill(IN_FLIGHT);
        }
        self.count::<16>(targets, mask);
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
        let ((at, words), mark) = (self.locate::<4>(address)?, self.mark(warp, lane));
        self.check_read(words, mark)?;
        self.readers[at / 4] = mark;
        let old = bytemuck::pod_read_unaligned(&self.bytes[at..at + 4]);
        self.bytes[at..at + 4].copy_from_slice(&update(old).to_le_bytes());
        Ok(old)
    }

    /// The hardware serves 128 bytes' worth of lanes at a time, in one pass for each distinct row in its busiest bank.
    #[inline(always)]
    fn count<const N: usize>(&mut self, addresses: &[u64; 32], mask: u32) {
        let unit = N.max(4) as u64;
        let together = (128 / unit) as u32;
        self.requests += 1;
        for first in (0..32).step_by(together as usize) {
            let group = mask & (!u32::MAX.unbounded_shl(together) << first);
            let (mut used, mut rows, mut clash) = (0_u32, [0; 32], false);
            for lane in lanes_in(group) {
                let (bank, row) = ((addresses[lane] % 128 / unit) as usize, addresses[lane] / 128);
                clash |= used >> bank & 1 == 1 && rows[bank] != row as u16;
                (used, rows[bank]) = (used | 1 << bank, row as u16);
            }
            if clash {
                self.conflicts += passes(lanes_in(group).map(|lane| addresses[lane] / unit).collect(), together) - 1;
            }
        }
    }
}

#[cold]
fn passes(mut units: Vec<u64>, banks: u32) -> u64 {
    units.sort_unstable();
    units.dedup();
    let mut depths = [0; 32];
    units.iter().for_each(|unit| depths[(unit % u64::from(banks)) as usize] += 1);
    depths.into_iter().max().unwrap_or(1)
}

#[cold]
fn race(word: usize, verb: &str, mark: u32) -> Result {
    let thread = mark % (1 << THREAD_BITS);
    fail!(LaunchFailed, "shared-memory race at {}: {verb} by thread {thread} with no barrier since", 4 * word)
}
