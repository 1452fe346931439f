//! A stand-in CUDA driver with a PTX interpreter behind it, for development only.
//!
//! Loaded as `libcuda.so.1`, it runs unmodified host code and the very PTX that ships, refuses what a real card would
//! get wrong in silence, and counts what a profiler would. `docs/dev/kernels.md` lists its limits.
//!
//! Each of these mistakes is a fault that names the line of PTX, and `tests/sim` plants a bug for each:
//!
//! - An address is out of bounds, misaligned, freed or another device's, or nothing has written what is read.
//! - Lanes, warps, blocks or streams race, a fence is missing, or a copy's source or target is used before its wait.
//! - Lanes miss a shuffle, a vote or an `mma`, or warps wait at different barriers.
//! - An overlapped kernel writes, or reads an earlier kernel's output, before its wait, or never waits.
//! - A launch exceeds the architecture's limits, a capture does what its mode forbids, or a kernel uses local memory or
//!   unknown PTX.
//!
//! A test calls [`Gpu::new`] for a device in its own process, or [`environment`] for a child process.

mod config;
mod driver;
mod fault;
mod harness;
mod machine;
mod ptx;
mod report;

pub use config::{Config, Defect};
pub use harness::{Gpu, environment, skip, skips_on_a_card, uses_real_driver};
pub use report::{KernelCounters, LaunchRecord, Report};
