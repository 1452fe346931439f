//! From a program to launches. The ops are walked twice: once for the size of their workspace, looking at shapes only,
//! and once more with addresses.

use std::sync::Arc;

use anyhow::Result;

use super::allocation::Allocation;
use super::card::Launch;
use super::chip::Chip;
use super::kernel::Call;
use super::planner::{Placement, Planner, Workspace};
use super::stream::Stream;
use super::tuning::Tuner;
use super::{Options, attention, conv, linear, rowwise};
use crate::ops::Op;
use crate::{Precision, Program, Workload};

pub fn measure(chip: &Chip, precision: Precision, program: &Program) -> Workspace {
    let mut planner = Planner::new(chip, precision, program.workload());
    // An op that cannot be planned says so when the program is prepared.
    let _ = walk(&mut planner, program);
    planner.workspace
}

/// A program's launches, and the workspace that they use.
pub fn launches(
    stream: &Arc<Stream>,
    tuner: &Tuner,
    options: &Options,
    program: &Program,
) -> Result<(Vec<Launch>, Option<Allocation>)> {
    let card = stream.card();
    let workspace = measure(&card.chip, options.precision, program);
    let allocation = (workspace.bytes() > 0).then(|| Allocation::new(stream, workspace.bytes())).transpose()?;
    allocation.iter().try_for_each(Allocation::clear)?;
    let workspace_address = allocation.as_ref().map_or(0, Allocation::address);
    // Bulk kernels are long enough not to gain, and their waiting blocks would crowd out another stream's.
    let overlap = options.overlap && card.can_overlap() && program.workload() == Workload::Step;
    let placement = Some(Placement { stream, tuner, workspace_address, overlap });
    let mut planner =
        Planner { placement, workspace, ..Planner::new(&card.chip, options.precision, program.workload()) };
    walk(&mut planner, program)?;

    let load = |(index, call): (usize, Call)| {
        let overlapped = overlap && index > 0 && call.kernel.module.can_overlap();
        Ok(Launch { overlapped, ..card.load(call)? })
    };
    Ok((planner.calls.into_iter().enumerate().map(load).collect::<Result<_>>()?, allocation))
}

fn walk<'a>(planner: &mut Planner<'a>, program: &'a Program) -> Result<()> {
    for (index, op) in program.ops().iter().enumerate() {
        planner.received = planner.handed.take();
        planner.later = &program.ops()[index + 1..];
        match op {
            Op::Linear(op) => linear::plan(planner, op)?,
            Op::Attention(op) => attention::plan(planner, op),
            Op::Conv(op) => conv::plan(planner, op)?,
            Op::Normalize(op) => rowwise::normalize(planner, op),
            Op::Gate(op) => rowwise::gate(planner, op),
            Op::Activate(op) => rowwise::activate(planner, op),
            Op::Embed(op) => rowwise::embed(planner, op),
            Op::Gather(op) => rowwise::gather(planner, op),
            Op::Blend(op) => rowwise::blend(planner, op),
            Op::Sample(op) => rowwise::sample(planner, op),
            Op::Record(op) => rowwise::record(planner, op),
            Op::Correlate(op) => rowwise::correlate(planner, op),
            Op::Increment(op) => rowwise::increment(planner, op),
            Op::CopyCache(op) => rowwise::copy_cache(planner, op),
        }
    }
    Ok(())
}
