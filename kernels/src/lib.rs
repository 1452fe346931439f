//! The seam between networks and hardware.
//!
//! A network allocates [resources](resource) on a [`Device`] and records a [`Program`]: a flat list of wide
//! [ops](ops) over them. The device's [`Backend`] prepares that list once and runs it many times. Whatever changes
//! between runs (positions, codes, seeds, step sizes) lives in buffers, so a run needs nothing from the host.
//!
//! This crate is internal to `m3-music`: its items may change in any release.

mod backend;
mod capabilities;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
#[cfg(test)]
mod fingerprint;
pub mod host;
pub mod moments;
pub mod ops;
mod pace;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod packing;
pub mod profile;
mod program;
pub mod random;
pub mod resource;
pub mod suite;
#[cfg(feature = "wgpu")]
pub mod wgpu;

pub use backend::{Backend, Executable, Limits, Precision, Storage};
pub use capabilities::{Accuracy, Arithmetic, Capabilities, Operand, Queues};
pub use device::{Device, Prepared};
pub use pace::{Pace, Work};
pub use program::{Program, Workload};
pub use resource::{Cache, Filter, Matrix, Table, View};

/// Changes with any kernel, shader or launcher, whether or not the change is committed.
pub const FINGERPRINT: &str = env!("M3_KERNELS_FINGERPRINT");
