//! A recorded list of ops. Shapes and aliasing are checked as each is recorded, so back ends can trust them.

use m3_quant::{DType, moments};
use serde::{Deserialize, Serialize};

use crate::View;
use crate::ops::*;

/// What bounds a program's speed, which decides the kernels that run it.
///
/// Within one workload, a row's result never depends on the rows that go with it, on how tokens are divided between
/// runs, or on how a [`Span`] divides its cells: not by a single bit. That is why a take equals a run of its own,
/// and a kept prompt equals a fresh one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Workload {
    /// Decoding: usually 2 to 64 rows, bound by reading the weights.
    Step,
    /// Prompts, the DiT, the vocoder: usually hundreds of rows or more, bound by arithmetic.
    Bulk,
}

/// Ops that run in order.
#[derive(Clone)]
pub struct Program {
    workload: Workload,
    ops: Vec<Op>,
    /// Each section's first op, and its name.
    sections: Vec<(usize, &'static str)>,
}

impl Program {
    pub fn new(workload: Workload) -> Self {
        Self { workload, ops: Vec::new(), sections: Vec::new() }
    }

    /// Names the network that the next ops belong to, for a profile.
    pub fn enter(&mut self, section: &'static str) {
        self.sections.push((self.ops.len(), section));
    }

    /// The section of op number `index`.
    pub fn section(&self, index: usize) -> &'static str {
        self.sections.iter().rfind(|(first, _)| *first <= index).map_or("", |(_, name)| name)
    }

    /// Records an op.
    ///
    /// # Panics
    ///
    /// If the op's shapes disagree or its buffers alias, which is a bug in the network.
    pub fn push(&mut self, op: impl Into<Op>) {
        let op = op.into();
        check(&op);
        self.ops.push(op);
    }

    pub fn workload(&self) -> Workload {
        self.workload
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }
}

#[track_caller]
fn has_shape(view: &View, rows: usize, cols: usize) {
    assert_eq!([view.rows, view.cols], [rows, cols], "an op's shapes disagree");
}

#[track_caller]
fn apart(input: &View, output: &View) {
    assert!(!input.buffer.is(&output.buffer), "an op writes to a buffer that it reads");
}

#[track_caller]
fn same_or_apart(input: &View, output: &View) {
    if input != output {
        apart(input, output);
    }
}

fn check_norm(norm: &Norm, width: usize) {
    let (Norm::Rms { weight, .. } | Norm::Layer { weight, .. }) = norm;
    has_shape(weight, 1, width);
    if let Norm::Layer { bias, .. } = norm {
        has_shape(bias, 1, width);
    }
}

fn check_linear(Linear { input, norm, projections, activation, residual, output, .. }: &Linear) {
    assert!((1..=MAX_PROJECTIONS).contains(&projections.len()));
    for Projection { matrix, bias } in projections {
        assert_eq!(matrix.inputs, input.cols);
        bias.iter().for_each(|bias| has_shape(bias, 1, matrix.outputs));
    }
    match projections.iter().filter(|projection| projection.matrix.dtype == DType::Q8R).count() {
        0 => {}
        count => {
            assert_eq!(count, projections.len());
            assert!(matches!((activation, residual), (Activation::None, _) | (Activation::SwiGlu, None)));
        }
    }
    let widths: Vec<usize> = projections.iter().map(|projection| projection.matrix.outputs).collect();
    match activation {
        Activation::SwiGlu => assert_eq!(widths, [output.cols; 2]),
        _ => assert_eq!(widths.iter().sum::<usize>(), output.cols),
    }
    assert_eq!(input.rows, output.rows);
    norm.iter().for_each(|norm| check_norm(norm, input.cols));
    apart(input, output);
    if let Some(residual) = residual {
        assert!(residual.cols == output.cols && output.rows.is_multiple_of(residual.rows));
        same_or_apart(residual, output);
    }
}

fn check_attention(op: &Attention) {
    let Attention { qkv, qk_norm, rope, cache, spans, output, .. } = op;
    assert!(op.heads().is_multiple_of(cache.heads) && spans.is_contiguous() && spans.cols == Span::WORDS);
    has_shape(qkv, spans.rows * op.tokens(), (op.heads() + 2 * cache.heads) * cache.head_dim);
    has_shape(output, qkv.rows, op.heads() * cache.head_dim);
    for norm in qk_norm.iter().flatten() {
        assert!(matches!(norm, Norm::Rms { .. }));
        check_norm(norm, cache.head_dim);
    }
    assert!(rope.iter().all(|rope| rope.cols.is_multiple_of(2) && rope.cols <= cache.head_dim));
    apart(qkv, output);
}

fn check(op: &Op) {
    match op {
        Op::Linear(op) => check_linear(op),
        Op::Attention(op) => check_attention(op),
        Op::Normalize(Normalize { input, norm, output }) => {
            has_shape(output, input.rows, input.cols);
            check_norm(norm, input.cols);
            apart(input, output);
        }
        Op::Activate(Activate { input, output, .. }) => {
            has_shape(output, input.rows, input.cols);
            same_or_apart(input, output);
        }
        Op::Gate(Gate { gate, up, output }) => {
            for input in [gate, up] {
                has_shape(input, output.rows, output.cols);
                apart(input, output);
            }
        }
        Op::Conv(Conv { input, snake, filter, bias, residual, output, .. }) => {
            assert_eq!([input.cols, output.cols], [filter.inputs, filter.outputs]);
            snake.iter().for_each(|alpha| has_shape(alpha, 1, filter.inputs));
            has_shape(bias, 1, filter.outputs);
            apart(input, output);
            if let Some(residual) = residual {
                has_shape(residual, output.rows, output.cols);
                same_or_apart(residual, output);
            }
        }
        Op::Embed(Embed { lookups, output, .. }) => {
            assert!((1..=MAX_TERMS).contains(&lookups.len()));
            for Lookup { table, first_row, indices } in lookups {
                assert!(table.width == output.cols && *first_row < table.rows);
                has_shape(indices, output.rows, 1);
                apart(indices, output);
            }
        }
        Op::Gather(Gather { input, indices, output }) => {
            has_shape(output, indices.rows, input.cols);
            has_shape(indices, output.rows, 1);
            [input, indices].into_iter().for_each(|input| apart(input, output));
        }
        Op::Blend(Blend { terms, weights, output }) => {
            assert!((1..=MAX_TERMS).contains(&terms.len()));
            has_shape(weights, 1, terms.len());
            for term in terms {
                has_shape(term, output.rows, output.cols);
                same_or_apart(term, output);
            }
        }
        Op::Sample(Sample { logits, top_k, has_stop, samplers, forced, codes, .. }) => {
            assert!(samplers.is_contiguous() && samplers.cols == Sampler::WORDS);
            assert!(logits.rows == top_k.rows() * samplers.rows && logits.cols > usize::from(*has_stop));
            has_shape(forced, samplers.rows, 1);
            has_shape(codes, logits.rows, 1);
            [logits, samplers, forced].into_iter().for_each(|input| apart(input, codes));
        }
        Op::Record(Record { input, steps, ring }) => {
            assert!(ring.rows == input.rows && ring.cols.is_multiple_of(input.cols));
            has_shape(steps, input.rows, 1);
            apart(input, ring);
        }
        Op::Correlate(Correlate { input, sums }) => {
            has_shape(sums, input.cols.div_ceil(moments::RUN), moments::triangle(input.cols.min(moments::RUN)));
            apart(input, sums);
        }
        Op::Increment(Increment { counters }) => assert_eq!(counters.cols, 1),
        Op::CopyCache(CopyCache { from, from_cell, to, to_cell, cells }) => {
            assert_eq!((from.heads, from.head_dim, from.quantized), (to.heads, to.head_dim, to.quantized));
            assert!(!from.handle.is(&to.handle));
            assert!(*cells > 0 && from_cell + cells <= from.cells && to_cell + cells <= to.cells);
        }
    }
}
