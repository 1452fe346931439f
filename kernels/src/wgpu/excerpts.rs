//! Which of some programs' ops it takes to run each of their shaders once.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::slice;

use super::form::Form;
use super::plan::Plan;
use crate::ops::{Linear, Op};
use crate::suite::Excerpt;
use crate::{Program, View, Workload};

/// The cheapest ops that run all the shaders which `seen` lacks. Those are added to it, as numbers that hold for this build.
pub fn excerpts<'a>(
    form: &Form,
    programs: impl IntoIterator<Item = &'a Program>,
    seen: &mut BTreeSet<u64>,
) -> Vec<Excerpt> {
    let mut candidates = Vec::new();
    for program in programs {
        let plan = |op: &Op| Plan::of_ops(form, slice::from_ref(op), program.workload());
        for (index, op) in program.ops().iter().enumerate() {
            let shaders = shaders_of(&plan(op));
            if shaders.is_subset(seen) {
                continue;
            }
            let op = shortened(op, program.workload())
                .filter(|short| shaders_of(&plan(short)) == shaders)
                .unwrap_or(op.clone());
            let cost: u64 = plan(&op).dispatches().map(|dispatch| dispatch.work + dispatch.read_bytes()).sum();
            candidates
                .push((cost, Excerpt::new(program.section(index), program.workload(), op, Vec::from_iter(shaders))));
        }
    }
    candidates.sort_by_key(|(cost, ..)| *cost);
    let mut excerpts = Vec::from_iter(candidates.into_iter().map(|(_, excerpt)| excerpt));
    excerpts.retain_mut(|excerpt| {
        excerpt.shaders.retain(|&shader| seen.insert(shader));
        !excerpt.shaders.is_empty()
    });
    excerpts
}

fn shaders_of(plan: &Plan) -> BTreeSet<u64> {
    plan.dispatches().map(|dispatch| BuildHasherDefault::<DefaultHasher>::new().hash_one(&dispatch.variant)).collect()
}

/// A product with only a whole tile of rows and a part of one, as the CPU must compute it too.
fn shortened(op: &Op, workload: Workload) -> Option<Op> {
    let rows = if workload == Workload::Step { 20 } else { 150 };
    let Op::Linear(op) = op else { return None };
    let repeats = op.residual.as_ref().is_some_and(|residual| residual.rows < op.output.rows);
    let cut = |view: &View| view.slice_rows(0..rows);
    (op.input.rows > rows && !repeats).then(|| {
        let residual = op.residual.as_ref().map(cut);
        Linear { input: cut(&op.input), output: cut(&op.output), residual, ..op.clone() }.into()
    })
}
