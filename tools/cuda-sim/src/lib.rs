//! A stand-in CUDA driver with a PTX interpreter behind it, for development only.
//!
//! Loaded as `libcuda.so.1`, it runs unmodified host code and the very PTX that ships, refuses what a real card would
//! get wrong in silence, and counts what a profiler would. `docs/dev/kernels.md` lists the checks and their limits.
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
