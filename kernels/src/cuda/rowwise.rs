//! Launches the small ops, from `rowwise.cu` and `sample.cu`. Each struct mirrors its namesake there.

use bytemuck::{Pod, Zeroable};
use m3_quant::moments::RUN;

use super::kernel::{Output, Rows, cell_bytes, threads_for};
use super::planner::Planner;
use super::product::ProductKernel;
use super::ptx::{ROWWISE, SAMPLE};
use super::staging;
use super::weights::{Layout, Weights};
use crate::Cache;
use crate::ops::{self, Function, MAX_TERMS, TopK};

/// Launches a kernel whose threads stride along each row.
fn each_word(planner: &mut Planner, name: &'static str, rows: usize, width: usize, arguments: &impl Pod) {
    let threads = threads_for(width, 256);
    planner.push(ROWWISE.kernel(name).call([rows, width.div_ceil(threads).min(1024), 1], threads, arguments));
}

pub fn normalize(planner: &mut Planner, op: &ops::Normalize) {
    staging::stage_rows(planner, &op.input, Some(&op.norm), planner.rows(&op.output), op.input.cols, 0);
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Activate {
    input: Rows,
    output: Rows,
    is_gelu: u32,
    width: u32,
}

pub fn activate(planner: &mut Planner, ops::Activate { input, function, output }: &ops::Activate) {
    let is_gelu = (*function == Function::Gelu).into();
    let width = input.cols as u32;
    let arguments = Activate { input: planner.rows(input), output: planner.rows(output), is_gelu, width };
    each_word(planner, "activate", input.rows, input.cols, &arguments);
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Gate {
    gate: Rows,
    up: Rows,
    output: Rows,
    width: u32,
    padding: u32,
}

pub fn gate(planner: &mut Planner, ops::Gate { gate, up, output }: &ops::Gate) {
    let (rows, cols) = (output.rows, output.cols);
    let [gate, up, output] = [gate, up, output].map(|view| planner.rows(view));
    each_word(planner, "gate", rows, cols, &Gate { gate, up, output, width: cols as u32, padding: 0 });
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Lookup {
    table: Weights,
    indices: Rows,
    first_row: u32,
    last_row: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Embed {
    lookups: [Lookup; MAX_TERMS],
    output: Output,
    scale: f32,
    width: u32,
}

pub fn embed(planner: &mut Planner, op: &ops::Embed) {
    let output = staging::offer(planner, &op.output, ProductKernel::Gemv);
    let width = op.output.cols;
    let threads = 32 * op.lookups.len();
    let mut arguments = Embed { output, scale: op.scale, width: width as u32, ..Zeroable::zeroed() };
    for (slot, ops::Lookup { table, first_row, indices }) in arguments.lookups.iter_mut().zip(&op.lookups) {
        *slot = Lookup {
            table: Layout::new(table.dtype, table.rows, table.width).at(planner.resource(&table.handle)),
            indices: planner.rows(indices),
            first_row: *first_row as u32,
            last_row: table.rows as u32 - 1,
        };
    }
    planner.push(ROWWISE.kernel("embed").call([op.output.rows, width.div_ceil(32), 1], threads, &arguments));
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Blend {
    terms: [Rows; MAX_TERMS],
    output: Rows,
    weights: u64,
    count: u32,
    width: u32,
}

pub fn blend(planner: &mut Planner, op: &ops::Blend) {
    let arguments = Blend {
        terms: std::array::from_fn(|index| planner.rows(op.terms.get(index))),
        output: planner.rows(&op.output),
        weights: planner.address(&op.weights),
        count: op.terms.len() as u32,
        width: op.output.cols as u32,
    };
    each_word(planner, "blend", op.output.rows, op.output.cols, &arguments);
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Copy {
    input: Rows,
    output: Rows,
    steps: Rows,
    indices: Rows,
    slots: u32,
    width: u32,
    last_row: u32,
    padding: u32,
}

pub fn record(planner: &mut Planner, ops::Record { input, steps, ring }: &ops::Record) {
    let arguments = Copy {
        input: planner.rows(input),
        output: planner.rows(ring),
        steps: planner.rows(steps),
        slots: (ring.cols / input.cols) as u32,
        width: input.cols as u32,
        ..Zeroable::zeroed()
    };
    each_word(planner, "copy", input.rows, input.cols, &arguments);
}

pub fn gather(planner: &mut Planner, ops::Gather { input, indices, output }: &ops::Gather) {
    let arguments = Copy {
        input: planner.rows(input),
        output: planner.rows(output),
        indices: planner.rows(indices),
        width: input.cols as u32,
        last_row: input.rows as u32 - 1,
        ..Zeroable::zeroed()
    };
    each_word(planner, "copy", output.rows, input.cols, &arguments);
}

pub fn copy_cache(planner: &mut Planner, op: &ops::CopyCache) {
    // Each head's keys, and its values, are one row of words.
    let cell_words = cell_bytes(planner.precision, op.from.head_dim, op.from.quantized) / 4;
    let rows = |cache: &Cache, first: usize| Rows {
        address: planner.resource(&cache.handle) + (4 * first * cell_words) as u64,
        stride: (cache.cells * cell_words) as u64,
    };
    let input = rows(&op.from, op.from_cell);
    let output = rows(&op.to, op.to_cell);
    let width = op.cells * cell_words;
    let arguments = Copy { input, output, width: width as u32, ..Zeroable::zeroed() };
    each_word(planner, "copy", 2 * op.from.heads, width, &arguments);
}

pub fn increment(planner: &mut Planner, op: &ops::Increment) {
    each_word(planner, "increment", op.counters.rows, 1, &planner.rows(&op.counters));
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Correlate {
    input: Rows,
    sums: Rows,
    rows: u32,
    width: u32,
}

pub fn correlate(planner: &mut Planner, ops::Correlate { input, sums }: &ops::Correlate) {
    /// `LINES` in the kernel.
    const LINES: usize = 8;
    let (rows, width, longest) = (input.rows as u32, input.cols as u32, input.cols.min(RUN));
    let arguments = Correlate { input: planner.rows(input), sums: planner.rows(sums), rows, width };
    let grid = [sums.rows, longest.div_ceil(LINES), 1];
    planner.push(ROWWISE.kernel("correlate").call(grid, threads_for(longest, RUN), &arguments));
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Sample {
    logits: Rows,
    forced: Rows,
    codes: Rows,
    samplers: u64,
    count: u32,
    ranks_guided: u32,
    has_stop: u32,
    codebook: u32,
    rows: u32,
    inverse_temperature: f32,
    top_p: f32,
    padding: u32,
}

pub fn sample(planner: &mut Planner, op: &ops::Sample) {
    let (temperature, top_p) = match op.top_k {
        TopK::Unguided { temperature, top_p } => (temperature, top_p),
        _ => (1.0, 1.0),
    };
    let arguments = Sample {
        logits: planner.rows(&op.logits),
        forced: planner.rows(&op.forced),
        codes: planner.rows(&op.codes),
        samplers: planner.address(&op.samplers),
        count: op.logits.cols as u32,
        ranks_guided: (op.top_k != TopK::Conditional).into(),
        has_stop: op.has_stop.into(),
        codebook: op.codebook,
        rows: op.top_k.rows() as u32,
        inverse_temperature: temperature.recip(),
        top_p,
        padding: 0,
    };
    let threads = threads_for(op.logits.cols.div_ceil(4), 1024);
    planner.push(SAMPLE.kernel("sample").call([op.samplers.rows, 1, 1], threads, &arguments));
}
