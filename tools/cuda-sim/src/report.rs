//! What the simulator counts: a profiler that needs no clock.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One device's counters.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Bytes allocated now.
    pub allocated_bytes: u64,
    /// The most bytes that were allocated at once.
    pub peak_bytes: u64,
    /// Freed bytes that the pool keeps from other users of the card.
    pub kept_bytes: u64,
    /// Bytes that went to the host's memory, as they did not fit.
    pub spilled_bytes: u64,
    /// Calls that asked for memory.
    pub allocations: u64,
    /// Calls that loaded a module or a graph.
    pub loads: u64,
    /// Calls that made the host wait for the device: synchronisations and frees.
    pub host_waits: u64,
    /// Whether there are kernels that the host has not waited for, which on a card might still be running.
    pub busy: bool,
    /// Kernels run, alone or from a graph.
    pub launches: u64,
    /// Graphs replayed.
    pub graph_launches: u64,
    /// Counters by kernel name.
    pub kernels: BTreeMap<String, KernelCounters>,
    /// In a sampled run, the same by the blocks of a launch, from which its waves follow.
    pub by_blocks: BTreeMap<String, BTreeMap<u64, KernelCounters>>,
    /// Each distinct launch, in order of first appearance.
    pub grids: Vec<LaunchRecord>,
    /// Every broken rule.
    pub faults: Vec<String>,
}

impl Report {
    /// [`KernelCounters::weight_bytes_read`] over all kernels.
    pub fn weight_bytes_read(&self) -> u64 {
        self.kernels.values().map(|kernel| kernel.weight_bytes_read).sum()
    }
}

/// Totals over a kernel's launches. Bytes are the 32-byte sectors that each warp's requests touch, with no cache.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KernelCounters {
    /// Times run.
    pub launches: u64,
    /// Instructions, counted once a warp.
    pub instructions: u64,
    /// Multiply-adds on the tensor cores, of halves.
    pub f16_products: u64,
    /// The same, of bytes.
    pub int8_products: u64,
    /// The share of the kernel's instructions that some thread has run.
    pub coverage: f64,
    #[serde(skip)]
    pub(crate) reached: Vec<bool>,
    /// Global memory read.
    pub bytes_read: u64,
    /// The part of `bytes_read` marked `.nc` or `.L1::no_allocate`, which our kernels keep for weights.
    pub weight_bytes_read: u64,
    /// Global memory written.
    pub bytes_written: u64,
    /// Shared-memory requests, counted once a warp.
    pub shared_requests: u64,
    /// Extra passes that those requests took because lanes met in a bank.
    pub bank_conflicts: u64,
}

impl KernelCounters {
    /// Adds the work of `other`, times `factor`.
    pub fn add(&mut self, other: &Self, factor: f64) {
        let pairs = [
            (&mut self.launches, other.launches),
            (&mut self.instructions, other.instructions),
            (&mut self.f16_products, other.f16_products),
            (&mut self.int8_products, other.int8_products),
            (&mut self.bytes_read, other.bytes_read),
            (&mut self.weight_bytes_read, other.weight_bytes_read),
            (&mut self.bytes_written, other.bytes_written),
            (&mut self.shared_requests, other.shared_requests),
            (&mut self.bank_conflicts, other.bank_conflicts),
        ];
        for (count, more) in pairs {
            *count = count.saturating_add_signed((more as f64 * factor).round() as i64);
        }
    }
}

/// The shape of a launch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaunchRecord {
    /// The kernel's name.
    pub kernel: String,
    /// Blocks in the grid.
    pub blocks: u64,
    /// Threads in a block.
    pub threads: u32,
    /// Shared bytes in a block, static and dynamic.
    pub shared_bytes: u32,
    /// Whether it may start before the kernel ahead of it ends (programmatic dependent launch).
    pub overlapped: bool,
    /// The blocks that the kernel was compiled to have on a multiprocessor at once.
    pub wanted_blocks: u32,
    /// The blocks that a multiprocessor has threads and shared memory for. Registers are the assembler's to fit.
    pub resident_blocks: u32,
}
