//! A call of a kernel, and the parts of its argument that several kernels share.

use bytemuck::{Pod, Zeroable};

use super::ptx::Kernel;
use crate::Precision;

/// A kernel with its grid and its one argument.
pub struct Call {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    pub argument: Vec<u8>,
}

impl Kernel {
    /// `argument` must mirror the struct that the kernel takes.
    pub fn call(self, grid: [usize; 3], threads: usize, argument: &impl Pod) -> Call {
        Call { kernel: self, grid, threads, shared_bytes: 0, argument: bytemuck::bytes_of(argument).to_vec() }
    }
}

/// `Rows` in `common.cuh`. All zeros stands for none.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Rows {
    pub address: u64,
    /// In the kernel's own elements.
    pub stride: u64,
}

/// `Staged` in `output.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Staged {
    /// Halves; in the exact precision, floats.
    pub rows: Rows,
    pub runs: u64,
    pub weight: u64,
}

/// `Output` in `output.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Output {
    pub values: Rows,
    pub handover: Staged,
}

/// The bytes of a value in a cache, or in a staged input.
pub fn value_bytes(precision: Precision) -> usize {
    if precision == Precision::Fast { 2 } else { 4 }
}

/// The bytes of one head's key or value in a cache. Those of q8_0 are read eight at a time.
pub fn cell_bytes(precision: Precision, head_dim: usize, quantized: bool) -> usize {
    if quantized { head_dim + (head_dim / 16).max(8) } else { head_dim * value_bytes(precision) }
}

/// Whole warps for `items`, up to `limit` threads.
pub fn threads_for(items: usize, limit: usize) -> usize {
    items.next_multiple_of(32).min(limit)
}
