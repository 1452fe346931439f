//! The networks. Each loads its weights onto a device and records its forward pass as ops, for any back end.

pub mod condition;
pub mod conv;
pub mod dac;
pub mod depth;
pub mod dit;
pub mod hubert;
mod loader;
pub mod overlay;
pub mod qwen3;
pub mod rvq;
pub mod stack;

use std::time::Instant;

use anyhow::{Error, Result};
pub use loader::Loader;
use m3_kernels::{Device, Program, Workload};
use m3_message::{Field, message};

/// Records a part of an encoder and runs it. Weights that were loaded for it alone are then freed.
pub fn once<T>(device: &Device, record: impl FnOnce(&mut Program) -> Result<T>) -> Result<T> {
    let mut program = Program::new(Workload::Bulk);
    program.enter("encoder");
    let result = record(&mut program)?;
    device.run_once(program).map(|()| result)
}

/// Adds the time of some work to `seconds`.
pub fn timed<T>(seconds: &mut f64, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *seconds += start.elapsed().as_secs_f64();
    result
}

/// The error for a network that gave NaN or infinity.
pub fn non_finite(network: &str) -> Error {
    let fault = format!("the {network} gave a non-finite value, so there is no audio");
    let cure = "; check the package with `m3-convert verify`, and if it is sound try ";
    message!(NonFinite, fault, cure, (Field::Precision, "exact")).into()
}
