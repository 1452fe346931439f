//! A warp: its registers, and the paths its lanes take. The path with the lowest program counter runs first, and
//! paths that meet merge.

use std::array::from_fn;
use std::collections::VecDeque;

use super::{Action, Block, Kernel, Launch, PendingCopy};
use crate::fault::{Result, fail};

pub const ALL_LANES: u32 = u32::MAX;

/// What a register holds until it is written: a NaN, and no valid index.
const UNSET: u32 = 0x7fde_7ead;

/// One 32-bit register across a warp.
pub type Lanes = [u32; 32];

/// A place in the register file.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub index: u32,
    /// Whether the next place holds an upper half.
    pub wide: bool,
}

impl Slot {
    #[inline(always)]
    pub fn high(self) -> Slot {
        Slot { index: self.index + 1, wide: false }
    }
}

const LANE_BITS: Lanes = {
    let (mut bits, mut lane) = ([0; 32], 0);
    while lane < 32 {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

/// `values`, with those of inactive lanes replaced by the first active one's, so that all 32 can be treated alike.
#[inline(always)]
pub fn with_stand_ins<T: Copy>(values: &[T; 32], mask: u32) -> [T; 32] {
    let (first, mut values) = (values[mask.trailing_zeros() as usize], *values);
    if mask != ALL_LANES {
        lanes_in(!mask).for_each(|lane| values[lane] = first);
    }
    values
}

/// The set bits of a mask.
#[inline(always)]
pub fn lanes_in(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize & 31)?;
        mask &= mask - 1;
        Some(lane)
    })
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Register(Lanes);

#[derive(Clone, Copy)]
struct Path {
    pc: usize,
    mask: u32,
    /// Stopped at an instruction that needs the other lanes.
    parked: bool,
}

pub struct Warp {
    pub index: usize,
    /// Lanes that may be running ahead of the previous kernel's end.
    pub early: u32,
    /// Asynchronous copies in flight, and how many groups of them have been committed.
    pub copies: VecDeque<PendingCopy>,
    pub committed: u32,
    registers: Vec<Register>,
    paths: Vec<Path>,
}

impl Warp {
    pub(super) fn new(launch: &Launch, index: u32) -> Warp {
        let mut registers = vec![Register([UNSET; 32]); launch.kernel.slots];
        let [width, height, _] = launch.block;
        let threads: Lanes = from_fn(|lane| 32 * index + lane as u32);
        registers[0].0 = threads.map(|thread| thread % width);
        registers[1].0 = threads.map(|thread| thread / width % height);
        registers[2].0 = threads.map(|thread| thread / width / height);
        for (register, size) in registers[3..9].iter_mut().zip(launch.block.iter().chain(&launch.grid)) {
            register.0 = [*size; 32];
        }
        registers[9].0 = threads.map(|thread| thread % 32);
        for (value, slot) in &launch.kernel.constants {
            registers[slot.index as usize].0 = [*value as u32; 32];
            registers[slot.index as usize + 1].0 = [(value >> 32) as u32; 32];
        }
        Warp { index: index as usize, early: 0, copies: VecDeque::new(), committed: 0, registers, paths: Vec::new() }
    }

    pub(super) fn restart(&mut self, launch: &Launch, block: [u32; 3]) {
        for (register, part) in self.registers[10..13].iter_mut().zip(block) {
            register.0 = [part; 32];
        }
        let mask = !ALL_LANES.unbounded_shl(launch.threads() - 32 * self.index as u32);
        self.paths = vec![Path { pc: 0, mask, parked: false }];
        self.early = if launch.overlapped { ALL_LANES } else { 0 };
        self.copies.clear();
    }

    #[inline(always)]
    pub fn get(&self, slot: Slot) -> &Lanes {
        &self.registers[slot.index as usize].0
    }

    #[inline(always)]
    pub fn set(&mut self, slot: Slot, values: &Lanes, mask: u32) {
        let register = &mut self.registers[slot.index as usize].0;
        if mask == ALL_LANES {
            *register = *values;
        } else {
            for lane in 0..32 {
                let take = if mask & (1 << lane) != 0 { u32::MAX } else { 0 };
                register[lane] = values[lane] & take | register[lane] & !take;
            }
        }
    }

    /// A register of either width, plus an offset.
    #[inline(always)]
    pub fn addresses(&self, base: Slot, offset: i64) -> [u64; 32] {
        let (low, high) = (self.get(base), if base.wide { self.get(base.high()) } else { &[0; 32] });
        let (mut addresses, width) = ([0; 32], if base.wide { u64::MAX } else { u32::MAX.into() });
        for lane in 0..32 {
            addresses[lane] = (u64::from(high[lane]) << 32 | u64::from(low[lane])).wrapping_add_signed(offset) & width;
        }
        addresses
    }

    #[inline(always)]
    pub fn lanes_where(&self, predicate: Slot) -> u32 {
        self.get(predicate).iter().zip(LANE_BITS).fold(0, |mask, (value, bit)| mask | value & bit)
    }

    /// Runs to the next barrier and returns its place, or to the end.
    pub(super) fn run(&mut self, kernel: &Kernel, block: &mut Block) -> Result<Option<usize>> {
        while !self.paths.is_empty() {
            let runnable = self.paths.iter().enumerate().filter(|(_, path)| !path.parked);
            let Some((index, _)) = runnable.min_by_key(|(_, path)| path.pc) else {
                let line = kernel.steps[self.paths[0].pc].line;
                fail!(
                    LaunchFailed,
                    "line {line}: lanes of warp {} wait for each other in different places",
                    self.index
                );
            };
            let mut path = self.paths.swap_remove(index);
            let at_barrier = self
                .follow(&mut path, kernel, block)
                .map_err(|fault| fault.at(format_args!("warp {}, line {}", self.index, kernel.steps[path.pc].line)))?;
            self.add_path(path);
            if at_barrier {
                return Ok(Some(path.pc));
            }
        }
        Ok(None)
    }

    fn add_path(&mut self, path: Path) {
        if path.mask == 0 {
            // The lanes that others were parked for may just have left.
            self.paths.iter_mut().for_each(|other| other.parked = false);
        } else if let Some(other) = self.paths.iter_mut().find(|other| other.pc == path.pc) {
            *other = Path { pc: path.pc, mask: other.mask | path.mask, parked: false };
        } else {
            self.paths.push(path);
        }
    }

    /// Runs one path until it splits, ends, parks or catches up with another. Returns whether it passed a barrier.
    fn follow(&mut self, path: &mut Path, kernel: &Kernel, block: &mut Block) -> Result<bool> {
        let alone = self.paths.is_empty();
        let next_path = self.paths.iter().map(|other| other.pc).filter(|pc| *pc > path.pc).min().unwrap_or(usize::MAX);
        while path.pc < next_path {
            let step = &kernel.steps[path.pc];
            let active = match step.guard {
                None => path.mask,
                Some((predicate, false)) => path.mask & self.lanes_where(predicate),
                Some((predicate, true)) => path.mask & !self.lanes_where(predicate),
            };
            block.instructions += 1;
            block.reached[path.pc] |= active != 0;
            match &step.action {
                _ if active == 0 => {}
                Action::Lanes(operation) => operation(self, block, active)?,
                Action::Collective(operation) if active == ALL_LANES => operation(self, block, active)?,
                Action::Collective(_) | Action::Barrier if !alone => {
                    path.parked = true;
                    return Ok(false);
                }
                Action::Barrier if active == path.mask => {
                    path.pc += 1;
                    return Ok(true);
                }
                Action::Collective(_) | Action::Barrier => {
                    fail!(LaunchFailed, "only lanes {active:#010x} reach an instruction for the whole warp")
                }
                Action::Branch(target) if alone && active == path.mask => {
                    path.pc = *target;
                    continue;
                }
                Action::Branch(_) | Action::Exit => {
                    if let Action::Branch(target) = step.action {
                        self.add_path(Path { pc: target, mask: active, parked: false });
                    }
                    *path = Path { pc: path.pc + 1, mask: path.mask & !active, parked: false };
                    return Ok(false);
                }
            }
            path.pc += 1;
        }
        Ok(false)
    }
}
