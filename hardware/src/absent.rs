//! Stand-ins for the GPU back ends that a build leaves out. They find nothing, and say why if a GPU is asked for.

use anyhow::Result;
use m3_kernels::Device;
use m3_message::{Field, message};

use super::{Notify, Options};

fn refusal<T>(feature: &str) -> Result<T> {
    Err(message!(Backend, format!("this build has no `{feature}` feature; use "), (Field::Backend, "cpu")).into())
}

#[cfg(not(feature = "cuda"))]
pub mod cards {
    use super::*;

    pub fn driver_is_present() -> bool {
        false
    }

    pub fn count(_: &Options) -> Result<usize> {
        Ok(0)
    }

    pub fn open(_: &Options, _: usize) -> Result<Device> {
        refusal("cuda")
    }

    pub fn open_checked(_: &Options, _: usize, _: Notify) -> Result<Device> {
        refusal("cuda")
    }
}

#[cfg(not(feature = "wgpu"))]
pub mod adapters {
    pub use self::open_checked as open_unless_given_up;
    use super::*;

    pub fn list() -> Vec<(String, &'static str)> {
        Vec::new()
    }

    pub fn hardware(_: Notify) -> Result<Vec<usize>> {
        Ok(Vec::new())
    }

    pub fn open(_: &Options, _: usize) -> Result<Device> {
        refusal("wgpu")
    }

    pub fn open_checked(_: &Options, _: usize, _: super::super::Rehearsal, _: Notify) -> Result<Device> {
        refusal("wgpu")
    }
}
