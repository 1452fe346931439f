//! Runs the quick part of the op suite on the CPU, with the instruction set that `M3_ISA` names. It builds far sooner than
//! `m3-run selftest`, for `tools/check-other-systems`.
//!
//! `cargo run -p m3-kernels --example quick_suite -- [exact]`

use anyhow::{Context, Result};
use m3_kernels::Precision;
use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::suite::{Scope, cases};

fn main() -> Result<()> {
    let precision = if std::env::args().any(|word| word == "exact") { Precision::Exact } else { Precision::Fast };
    let device = cpu::open(InstructionSet::chosen()?, precision, None)?;
    let cases = cases(Scope::Quick);
    for case in &cases {
        case.run(&device).with_context(|| case.name.clone())?;
    }
    println!("{} cases passed on {}, in {precision}", cases.len(), device.backend().description());
    Ok(())
}
