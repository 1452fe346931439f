//! Which of some programs' ops it takes to run each of their shaders once.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::slice;

use super::dispatch::Dispatch;
use super::form::Form;
use super::plan::Plan;
use crate::Program;
use crate::suite::Excerpt;

/// The cheapest ops that run all the shaders which `seen` lacks. Those are added to it, as numbers that hold for this build.
pub fn excerpts<'a>(
    form: &Form,
    programs: impl IntoIterator<Item = &'a Program>,
    seen: &mut BTreeSet<u64>,
) -> Vec<Excerpt> {
    let shader = |dispatch: &Dispatch| BuildHasherDefault::<DefaultHasher>::new().hash_one(&dispatch.variant);
    let mut candidates = Vec::new();
    for program in programs {
        for (index, op) in program.ops().iter().enumerate() {
            let plan = Plan::of_ops(form, slice::from_ref(op), program.workload());
            let unseen = Vec::from_iter(plan.dispatches().map(shader).filter(|shader| !seen.contains(shader)));
            if !unseen.is_empty() {
                let cost: u64 = plan.dispatches().map(|dispatch| dispatch.work + dispatch.read_bytes()).sum();
                candidates.push((cost, unseen, program, index));
            }
        }
    }
    candidates.sort_by_key(|(cost, ..)| *cost);
    let mut excerpts = Vec::new();
    for (_, mut shaders, program, index) in candidates {
        shaders.retain(|&shader| seen.insert(shader));
        if !shaders.is_empty() {
            excerpts.push(Excerpt::of(program, index, shaders));
        }
    }
    excerpts
}
