//! A program as dispatches, in submissions that are short enough for a GPU's watchdog. It needs no adapter.
//!
//! A submission holds at most 100 GFLOP, or 300 on a discrete GPU and on Apple silicon. A byte that is read counts as
//! six operations.

use super::dispatch::{Dispatch, Scratch};
use super::form::{BINDING_ALIGNMENT, Form};
use super::planner::Planner;
use super::{attention, conv, linear, rowwise};
use crate::ops::Op;
use crate::{Program, Workload};

pub struct Plan {
    pub submissions: Vec<Vec<Dispatch>>,
    /// By [`Scratch`].
    pub scratch_words: [usize; 2],
}

impl Plan {
    pub fn new(form: &Form, program: &Program) -> Self {
        Self::of_ops(form, program.ops(), program.workload())
    }

    pub fn of_ops(form: &Form, ops: &[Op], workload: Workload) -> Self {
        let mut planner = Planner { form, dispatches: Vec::new() };
        for op in ops {
            match op {
                Op::Linear(op) => linear::plan(&mut planner, op, workload),
                Op::Attention(op) => attention::plan(&mut planner, op, workload),
                Op::CopyCache(op) => attention::copy(&mut planner, op),
                Op::Conv(op) => conv::plan(&mut planner, op),
                Op::Normalize(op) => rowwise::normalize(&mut planner, op),
                Op::Gate(op) => rowwise::gate(&mut planner, op),
                Op::Activate(op) => rowwise::activate(&mut planner, op),
                Op::Embed(op) => rowwise::embed(&mut planner, op),
                Op::Gather(op) => rowwise::gather(&mut planner, op),
                Op::Blend(op) => rowwise::blend(&mut planner, op),
                Op::Sample(op) => rowwise::sample(&mut planner, op),
                Op::Record(op) => rowwise::record(&mut planner, op),
                Op::Correlate(op) => rowwise::correlate(&mut planner, op),
                Op::Increment(op) => rowwise::increment(&mut planner, op),
            }
        }
        planner.into()
    }

    pub fn dispatches(&self) -> impl Iterator<Item = &Dispatch> {
        self.submissions.iter().flatten()
    }

    /// What preparing it allocates.
    pub fn bytes(&self) -> u64 {
        let uniforms = self.dispatches().map(|dispatch| dispatch.uniforms().len().next_multiple_of(BINDING_ALIGNMENT));
        4 * uniforms.chain(self.scratch_words).sum::<usize>() as u64
    }
}

impl From<Planner<'_>> for Plan {
    fn from(planner: Planner) -> Self {
        let scratch_words = [Scratch::Values, Scratch::Scales].map(|scratch| planner.scratch_words(scratch));
        let (mut submissions, mut work) = (Vec::<Vec<Dispatch>>::new(), 0);
        for mut dispatch in planner.dispatches {
            dispatch.variant.constants.extend(planner.form.mirrored.then_some(("MIRRORED", 1)));
            work += dispatch.work;
            match submissions.last_mut() {
                Some(last) if work <= planner.form.bounds.submission_work => last.push(dispatch),
                _ => {
                    work = dispatch.work;
                    submissions.push(vec![dispatch]);
                }
            }
        }
        Self { submissions, scratch_words }
    }
}
