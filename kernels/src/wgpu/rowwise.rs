//! Plans the ops that take one cheap pass over their rows, with normalize.wgsl, rowwise.wgsl and sample.wgsl.

use std::ops::Range;

use m3_quant::moments::RUN;

use super::dispatch::{Dispatch, Grid, Scratch};
use super::form::{Form, MOST_GROUPS, pieces};
use super::planner::Planner;
use super::shader::Element::{Float, Integer, Quad};
use super::weights::Layout;
use crate::View;
use crate::ops::{
    Activate, Blend, Correlate, Embed, Function, Gate, Gather, Increment, Norm, Normalize, Record, Sample, TopK,
};

const THREADS: usize = 256;

/// The rows of some views, in pieces that fit a binding and a dispatch.
fn rows_of<'a>(form: &Form, views: impl IntoIterator<Item = &'a View>) -> impl Iterator<Item = Range<usize>> {
    let (rows, words) = views.into_iter().fold((0, 1), |(_, words), view| (view.rows, view.stride.max(words)));
    pieces(rows, form.most_rows(words, 0).min(MOST_GROUPS * THREADS / words).clamp(1, MOST_GROUPS), 1)
}

/// A thread for each of `width` places in each row.
fn each_place(kernel: &'static str, rows: &Range<usize>, width: usize) -> Dispatch {
    let groups = [(rows.len() * width).div_ceil(THREADS), 1, 1];
    Dispatch::new("rowwise", kernel, THREADS).number("width", width).sized(groups, 0)
}

/// It lacks only its output.
pub fn normalizing(form: &Form, input: View, norm: Option<&Norm>) -> Dispatch {
    let (gain, shift, eps) = match norm.cloned() {
        None => (None, None, 0.0),
        Some(Norm::Rms { weight, eps }) => (Some(weight), None, eps),
        Some(Norm::Layer { weight, bias, eps }) => (Some(weight), Some(bias), eps),
    };
    Dispatch::new("normalize", "normalize", THREADS)
        .constant("CLUSTER", form.cluster())
        .float("eps", eps)
        .sized([input.rows, 1, 1], 0)
        .read("input", Quad, input)
        .reads("gain", Quad, gain)
        .reads("shift", Quad, shift)
}

pub fn normalize(planner: &mut Planner, Normalize { input, norm, output }: &Normalize) {
    for rows in rows_of(planner.form, [input, output]) {
        let dispatch = normalizing(planner.form, input.slice_rows(rows.clone()), Some(norm));
        planner.dispatches.push(dispatch.write("output", Quad, output.slice_rows(rows)));
    }
}

pub fn activate(planner: &mut Planner, Activate { input, function, output }: &Activate) {
    for rows in rows_of(planner.form, [input, output]) {
        let kernel = if *function == Function::Gelu { "gelu" } else { "elu" };
        let dispatch = each_place(kernel, &rows, output.cols.div_ceil(4));
        let dispatch = dispatch.read("input", Quad, input.slice_rows(rows.clone()));
        planner.dispatches.push(dispatch.write("output", Quad, output.slice_rows(rows)));
    }
}

pub fn gate(planner: &mut Planner, Gate { gate, up, output }: &Gate) {
    for rows in rows_of(planner.form, [gate, up, output]) {
        let dispatch = each_place("gate", &rows, output.cols.div_ceil(4));
        let dispatch =
            dispatch.read("gate", Quad, gate.slice_rows(rows.clone())).read("up", Quad, up.slice_rows(rows.clone()));
        planner.dispatches.push(dispatch.write("output", Quad, output.slice_rows(rows)));
    }
}

/// A sum of `terms` that one dispatch may not be able to bind. It is then carried from one to the next, and only the
/// last writes the output, which may be a term.
fn summing(kernel: &'static str, output: &View, rows: &Range<usize>, some: &Range<usize>, terms: usize) -> Dispatch {
    let carried = Grid::scratch(Scratch::Values, rows.len(), output.cols);
    each_place(kernel, rows, output.cols.div_ceil(4))
        .reads("carried", Quad, (some.start > 0).then(|| carried.clone()))
        .write("output", Quad, if some.end < terms { carried } else { output.slice_rows(rows.clone()).into() })
}

pub fn blend(planner: &mut Planner, Blend { terms, weights, output }: &Blend) {
    for rows in rows_of(planner.form, terms.iter().chain([output])) {
        planner.pack(terms.len(), |some| {
            let dispatch = summing("blend", output, &rows, &some, terms.len()).constant("TERMS", some.len()).read(
                "weights",
                Float,
                weights.slice_cols(some.clone()),
            );
            terms[some].iter().enumerate().fold(dispatch, |dispatch, (index, term)| {
                dispatch.read(format!("term_{index}"), Quad, term.slice_rows(rows.clone()))
            })
        });
    }
}

pub fn embed(planner: &mut Planner, Embed { lookups, scale, output }: &Embed) {
    let terms = Vec::from_iter(lookups.iter().flat_map(|lookup| {
        let layout = Layout::of_table(planner.form, &lookup.table);
        layout.parts().map(move |part| (lookup, layout, part))
    }));
    for rows in rows_of(planner.form, lookups.iter().map(|lookup| &lookup.indices).chain([output])) {
        planner.pack(terms.len(), |some| {
            let dispatch = summing("embed", output, &rows, &some, terms.len())
                .number("octets", terms[0].1.octets)
                .float("scale", if some.end < terms.len() { 1.0 } else { *scale });
            terms[some].iter().enumerate().fold(dispatch, |dispatch, (index, (lookup, layout, part))| {
                dispatch
                    .weights(layout.dtype, layout.strips(&lookup.table.handle, part))
                    .number(format!("first_row_{index}"), lookup.first_row.wrapping_sub(part.start))
                    .read(format!("indices_{index}"), Integer, lookup.indices.slice_rows(rows.clone()))
            })
        });
    }
}

/// An input that is too large for one binding takes a dispatch for each piece, which copies the rows that it has.
pub fn gather(planner: &mut Planner, Gather { input, indices, output }: &Gather) {
    for rows in rows_of(planner.form, [indices, output]) {
        for piece in pieces(input.rows, planner.form.most_rows(input.stride, 0), 1) {
            let dispatch = each_place("gather", &rows, input.cols)
                .number("first_row", piece.start)
                .read("input", Integer, input.slice_rows(piece))
                .read("indices", Integer, indices.slice_rows(rows.clone()));
            planner.dispatches.push(dispatch.write("output", Integer, output.slice_rows(rows.clone())));
        }
    }
}

pub fn record(planner: &mut Planner, Record { input, steps, ring }: &Record) {
    for rows in rows_of(planner.form, [input, steps, ring]) {
        let dispatch = each_place("record", &rows, input.cols)
            .read("input", Integer, input.slice_rows(rows.clone()))
            .read("steps", Integer, steps.slice_rows(rows.clone()));
        planner.dispatches.push(dispatch.write("output", Integer, ring.slice_rows(rows)));
    }
}

pub fn increment(planner: &mut Planner, Increment { counters }: &Increment) {
    for rows in rows_of(planner.form, [counters]) {
        planner.dispatches.push(each_place("increment", &rows, 1).write("output", Integer, counters.slice_rows(rows)));
    }
}

/// A dispatch for each few runs and rows, so that none is too large to bind or runs for long.
pub fn correlate(planner: &mut Planner, Correlate { input, sums }: &Correlate) {
    let longest = input.cols.min(RUN);
    for runs in pieces(sums.rows, planner.form.most_rows(sums.stride, 0).min(MOST_GROUPS / RUN), 1) {
        let input = input.slice_cols(runs.start * RUN..input.cols.min(runs.end * RUN));
        for rows in pieces(input.rows, planner.form.most_rows(input.stride, 0).min(256), 1) {
            let dispatch =
                each_place("correlate", &runs, longest * longest).constant("RUN", RUN).number("side", longest);
            // These loads hit the cache, but each feeds one product, where a GEMM's feeds many.
            let (groups, work) = (dispatch.groups, 16 * rows.len() * runs.len() * sums.cols);
            let dispatch = dispatch.sized(groups, work as u64).read("input", Float, input.slice_rows(rows));
            planner.dispatches.push(dispatch.write("output", Float, sums.slice_rows(runs.clone())));
        }
    }
}

pub fn sample(planner: &mut Planner, op: &Sample) {
    let (temperature, top_p) = match op.top_k {
        TopK::Unguided { temperature, top_p } => (temperature, top_p),
        _ => (1.0, 1.0),
    };
    let words =
        [&op.logits, &op.codes, &op.samplers, &op.forced].map(|view| view.stride).into_iter().fold(1, usize::max);
    let most = planner.form.most_rows(op.top_k.rows() * words, 0).min(MOST_GROUPS);
    for takes in pieces(op.samplers.rows, most, 1) {
        let rows = takes.start * op.top_k.rows()..takes.end * op.top_k.rows();
        let dispatch = Dispatch::new("sample", "sample", THREADS)
            .constant("GUIDED", op.top_k.rows() - 1)
            .constant("RANKS_CONDITIONAL", op.top_k == TopK::Conditional)
            .constant("NUCLEUS", top_p < 1.0)
            .number("has_stop", op.has_stop.into())
            .number("codebook", op.codebook as usize)
            .float("inverse_temperature", temperature.recip())
            .float("top_p", top_p)
            .read("logits", Float, op.logits.slice_rows(rows.clone()))
            .read("forced", Integer, op.forced.slice_rows(takes.clone()))
            .write("samplers", Integer, op.samplers.slice_rows(takes.clone()))
            .write("codes", Integer, op.codes.slice_rows(rows));
        planner.dispatches.push(dispatch.sized([takes.len(), 1, 1], 0));
    }
}
