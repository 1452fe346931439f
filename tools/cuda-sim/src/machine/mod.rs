//! The simulated processor: runs a grid block by block, and a block warp by warp from barrier to barrier.

mod global;
mod memory;
mod shared;
mod warp;

use std::ops::Range;
use std::sync::Arc;

use global::Global;
pub use memory::{Clock, Memory, Order};
pub use shared::PendingCopy;
use shared::Shared;
pub use warp::{ALL_LANES, Lanes, Slot, Warp, lanes_in, with_stand_ins};

use crate::KernelCounters;
use crate::fault::{Result, fail};

/// These fill the first slots of every register file.
pub const SPECIAL_REGISTERS: [&str; 13] = [
    "%tid.x",
    "%tid.y",
    "%tid.z",
    "%ntid.x",
    "%ntid.y",
    "%ntid.z",
    "%nctaid.x",
    "%nctaid.y",
    "%nctaid.z",
    "%laneid",
    "%ctaid.x",
    "%ctaid.y",
    "%ctaid.z",
];

const SAMPLED_BLOCKS: u64 = 8;

/// The 4-byte words that an access of `N` bytes covers. Checks keep their records by the word.
#[inline(always)]
fn words<const N: usize>(offset: u64) -> Range<usize> {
    offset as usize / 4..offset as usize / 4 + N.div_ceil(4)
}

/// Runs an instruction in the lanes of a mask.
pub type Operation = Box<dyn Fn(&mut Warp, &mut Block, u32) -> Result + Send + Sync>;

pub enum Action {
    Lanes(Operation),
    /// Waits for all 32 lanes.
    Collective(Operation),
    Branch(usize),
    Barrier,
    Exit,
}

pub struct Step {
    /// A predicate, and whether it is negated.
    pub guard: Option<(Slot, bool)>,
    pub action: Action,
    pub line: usize,
}

pub struct Kernel {
    pub name: String,
    /// Where each parameter lies in the argument buffer.
    pub parameters: Vec<Range<usize>>,
    pub static_shared: u32,
    pub max_threads: u32,
    pub min_blocks: u32,
    pub slots: usize,
    pub constants: Vec<(u64, Slot)>,
    pub steps: Vec<Step>,
}

/// A kernel with its arguments.
#[derive(Clone)]
pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub arguments: Vec<u8>,
    /// Whether it may start before the kernel ahead of it ends.
    pub overlapped: bool,
}

/// What the warps of a block have in common.
pub struct Block<'a> {
    pub parameters: &'a [u8],
    pub shared: Shared,
    pub global: Global<'a>,
    /// Whether any thread of the grid has run `griddepcontrol.wait`.
    pub waited: bool,
    pub f16_products: u64,
    pub int8_products: u64,
    instructions: u64,
    reached: &'a mut [bool],
}

impl Launch {
    pub fn threads(&self) -> u32 {
        self.block.iter().product()
    }

    pub fn blocks(&self) -> u64 {
        self.grid.iter().map(|&size| u64::from(size)).product()
    }

    pub fn run(&self, memory: &mut Memory, order: &Order, counters: &mut KernelCounters) -> Result {
        self.run_blocks(0..self.blocks(), memory, order, counters)
    }

    /// What the whole grid would do, going by a few blocks that are spread over it.
    pub fn sample(&self, memory: &mut Memory, order: &Order) -> Result<KernelCounters> {
        let count = self.blocks().min(SAMPLED_BLOCKS);
        // Steps of the golden ratio, so that the blocks do not all fall on one edge of the grid.
        let place = |index: u64| (index as f64 + (index as f64 * 0.618).fract()) / count as f64;
        let (mut some, mut all) = (KernelCounters::default(), KernelCounters::default());
        self.run_blocks(
            (0..count).map(|index| (place(index) * self.blocks() as f64) as u64),
            memory,
            order,
            &mut some,
        )?;
        all.add(&some, self.blocks() as f64 / count as f64);
        Ok(all)
    }

    fn run_blocks(
        &self,
        indices: impl Iterator<Item = u64>,
        memory: &mut Memory,
        order: &Order,
        counters: &mut KernelCounters,
    ) -> Result {
        let mut warps: Vec<Warp> = (0..self.threads().div_ceil(32)).map(|index| Warp::new(self, index)).collect();
        let mut reached = std::mem::take(&mut counters.reached);
        reached.resize(self.kernel.steps.len(), false);
        let mut block = Block {
            parameters: &self.arguments,
            shared: Shared::new(self.shared_bytes),
            global: Global::new(memory, order),
            waited: false,
            f16_products: 0,
            int8_products: 0,
            instructions: 0,
            reached: &mut reached,
        };
        let [width, height, _] = self.grid.map(u64::from);
        for index in indices {
            let id = [index % width, index / width % height, index / width / height].map(|part| part as u32);
            self.run_block(id, &mut warps, &mut block).map_err(|fault| fault.at(format_args!("block {id:?}")))?;
        }
        if self.overlapped && !block.waited {
            fail!(LaunchFailed, "an overlapped launch never ran griddepcontrol.wait, so it orders nothing after it");
        }
        counters.instructions += block.instructions;
        counters.f16_products += block.f16_products;
        counters.int8_products += block.int8_products;
        block.global.add_counts(counters);
        block.shared.add_counts(counters);
        drop(block);
        counters.coverage = reached.iter().filter(|reached| **reached).count() as f64 / reached.len() as f64;
        counters.reached = reached;
        Ok(())
    }

    fn run_block(&self, id: [u32; 3], warps: &mut [Warp], block: &mut Block) -> Result {
        warps.iter_mut().for_each(|warp| warp.restart(self, id));
        block.shared.begin_block();
        block.global.begin_block();
        loop {
            let mut barrier = None;
            for warp in warps.iter_mut() {
                block.global.begin_warp();
                let Some(reached) = warp.run(&self.kernel, block)? else { continue };
                if *barrier.get_or_insert(reached) != reached {
                    fail!(LaunchFailed, "warps wait at different barriers");
                }
            }
            if barrier.is_none() {
                return Ok(());
            }
            block.shared.barrier();
            block.global.barrier();
        }
    }
}
