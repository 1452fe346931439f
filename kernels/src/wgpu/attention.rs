//! Plans [`Attention`] and [`CopyCache`], and lays out the KV cache.
//!
//! A cache holds one head after another, and a large one is split between heads. A head has its keys, then its values,
//! in vectors of 16 bytes. Keys are by vector and then by cell, so that threads that each score one position read side
//! by side. Values are by cell and then by vector, as threads each sum some columns.
//!
//! A q8_0 cache has single words for vectors: those of a key's or a value's codes, and then those of its f16 scales.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::dispatch::{Dispatch, Grid, Scratch};
use super::form::{Form, MOST_GROUPS, WORK_OF_A_BYTE, pieces, runs};
use super::planner::Planner;
use super::shader::Element::{self, Float, Integer, Packed, Quad};
use crate::ops::{Attention, CACHE_HEADROOM, CopyCache, Norm};
use crate::{Cache, Precision, View, Workload};

const THREADS: usize = 128;
/// The workgroups that share a row's positions in decoding. With two rows of eight heads, that makes 256.
const SPLITS: usize = 16;
/// The queries of one workgroup of flash.wgsl and flash_matrices.wgsl.
const FLASH_TOKENS: usize = 64;

pub struct Layout {
    /// Of one key or value.
    vectors: usize,
    vector: Element,
    pub head_words: usize,
    /// The heads of each part but the last.
    pub part_heads: usize,
}

impl Layout {
    pub fn new(form: &Form, cells: usize, head_dim: usize, quantized: bool) -> Self {
        let (vectors, vector, words) = match form.precision {
            _ if quantized => (head_dim / 4 + head_dim.div_ceil(64), Integer, 1),
            Precision::Fast => (head_dim / 8, Packed, 4),
            Precision::Exact => (head_dim / 4, Packed, 4),
        };
        let head_words = (2 * cells * words * vectors).next_multiple_of(4);
        Self { vectors, vector, head_words, part_heads: form.per_part(head_words) }
    }

    fn of(form: &Form, cache: &Cache) -> Self {
        Self::new(form, cache.cells, cache.head_dim, cache.quantized)
    }

    fn heads(&self, cache: &Cache, heads: Range<usize>) -> Grid {
        Grid::of_parts(&cache.handle, self.part_heads, heads, self.head_words)
    }
}

pub fn plan(planner: &mut Planner, op: &Attention, workload: Workload) {
    let (form, cache, tokens) = (planner.form, &op.cache, op.tokens());
    let layout = Layout::of(form, cache);
    // The positions are known only on the device, so this plans for the most that there can be.
    let positions = op.rope.as_ref().map_or(cache.cells, |rope| rope.rows.min(cache.cells));
    let splits = if workload == Workload::Step { positions.div_ceil(THREADS).min(SPLITS) } else { 1 };
    let sharing = op.heads() / cache.heads;
    // Of one sequence and one head of the cache.
    let work = (positions
        * (4 * tokens * sharing * cache.head_dim).max(WORK_OF_A_BYTE * 4 * layout.head_words / cache.cells))
        as u64;
    let most_heads = layout.part_heads.min(1 << form.most_rows(1, work).ilog2());
    let stride = op.qkv.stride.max(op.output.stride).max(op.heads() * splits * (cache.head_dim + 2));
    let most = form.most_rows(tokens * stride, work * most_heads.min(cache.heads) as u64);

    let mut all = Vec::new();
    for sequences in pieces(op.spans.rows, most.min(MOST_GROUPS / tokens).max(1), 1) {
        for heads in runs(cache.heads, most_heads) {
            let work = work * (sequences.len() * heads.len()) as u64;
            all.push(Piece {
                form,
                op,
                cache: layout.heads(cache, heads.clone()),
                vector: layout.vector,
                sequences: sequences.clone(),
                heads,
                work,
            });
        }
    }
    planner.dispatches.extend(all.iter().map(Piece::store));
    for piece in &all {
        match workload {
            Workload::Step => piece.attend(planner, splits),
            Workload::Bulk => planner.dispatches.push(piece.flash()),
        }
    }
}

/// Some sequences, and some heads of the cache with the query heads that read them.
struct Piece<'a> {
    form: &'a Form,
    op: &'a Attention,
    sequences: Range<usize>,
    heads: Range<usize>,
    cache: Grid,
    vector: Element,
    work: u64,
}

impl Piece<'_> {
    fn sharing(&self) -> usize {
        self.op.heads() / self.op.cache.heads
    }

    fn rows(&self) -> usize {
        self.sequences.len() * self.op.tokens()
    }

    /// Its share of a view in which, from head `first` on, each head of the cache has `sharing` heads.
    fn share(&self, view: &View, first: usize, sharing: usize) -> View {
        let col = |head: usize| (first + head * sharing) * self.op.cache.head_dim;
        let first_row = self.sequences.start * self.op.tokens();
        view.slice_rows(first_row..first_row + self.rows()).slice_cols(col(self.heads.start)..col(self.heads.end))
    }

    fn queries(&self) -> View {
        self.share(&self.op.qkv, 0, self.sharing())
    }

    fn output(&self) -> View {
        self.share(&self.op.output, 0, self.sharing())
    }

    /// With all that cache.wgsl needs but the cache itself.
    fn dispatch(&self, kernel: &'static str, threads: usize) -> Dispatch {
        let (op, halves) = (self.op, self.form.precision == Precision::Fast && !self.op.cache.quantized);
        let headroom = if halves { CACHE_HEADROOM } else { 1.0 };
        Dispatch::new(kernel, kernel, threads)
            .constant("DIM", op.cache.head_dim)
            .constant("CACHE_HALVES", halves)
            .constant("CACHE_CODES", op.cache.quantized)
            .number("tokens", op.tokens())
            .number("causal", op.causal.into())
            .number("cells", op.cache.cells)
            .number("sharing", self.sharing())
            .float("headroom", headroom)
            .float("scale", headroom * LOG2_E / (op.cache.head_dim as f32).sqrt())
            .read("spans", Integer, op.spans.slice_rows(self.sequences.clone()))
    }

    fn store(&self) -> Dispatch {
        let op = self.op;
        let mut dispatch = (self.dispatch("store", THREADS))
            .write("queries", Quad, self.queries())
            .read("keys", Quad, self.share(&op.qkv, op.heads(), 1))
            .read("values", Quad, self.share(&op.qkv, op.heads() + op.cache.heads, 1))
            .write("cache", self.vector, self.cache.clone())
            .reads("rope", Float, op.rope.clone());
        for (kind, norm) in ["query", "key"].into_iter().zip(op.qk_norm.iter().flatten()) {
            let (Norm::Rms { weight, eps } | Norm::Layer { weight, eps, .. }) = norm;
            dispatch = dispatch.read(format!("{kind}_gain"), Quad, weight.clone()).float(format!("{kind}_eps"), *eps);
        }
        let octets = self.heads.len() * (self.sharing() + 2) * op.cache.head_dim / 8;
        dispatch.sized([octets.div_ceil(THREADS), self.rows(), 1], 0)
    }

    fn attend(&self, planner: &mut Planner, splits: usize) {
        let attend = (self.dispatch("attend", THREADS))
            .constant("CLUSTER", self.form.cluster())
            .number("splits", splits)
            .read("queries", Quad, self.queries())
            .read("cache", self.vector, self.cache.clone())
            .sized([splits, self.heads.len() * self.sharing().div_ceil(4), self.rows()], self.work);
        if splits == 1 {
            return planner.dispatches.push(attend.write("output", Float, self.output()));
        }
        let heads = self.heads.len() * self.sharing();
        let partial = Grid::scratch(Scratch::Values, self.rows(), heads * splits * (self.op.cache.head_dim + 2));
        let merge = (self.dispatch("merge", self.op.cache.head_dim))
            .constant("TILE", THREADS)
            .number("splits", splits)
            .read("partial", Float, partial.clone())
            .write("output", Float, self.output())
            .sized([heads, self.rows(), 1], 0);
        planner.dispatches.extend([attend.write("partial", Float, partial), merge]);
    }

    fn flash(&self) -> Dispatch {
        let groups = [self.op.tokens().div_ceil(FLASH_TOKENS), self.heads.len() * self.sharing(), self.sequences.len()];
        let Cache { head_dim, quantized, .. } = self.op.cache;
        // Wider heads would not fit workgroup memory. Only prompts have them, and those take little time.
        let flash = match self.form.matrices.is_some() && head_dim <= 64 && !quantized {
            true => self.dispatch("flash_matrices", THREADS).with_halves_and_matrices(self.form),
            // With parameters for their bounds, its loops are not unrolled beyond what an instruction cache holds.
            false => self.dispatch("flash", THREADS).number("slices", head_dim / 32).number("tile", 32),
        };
        flash
            .read("queries", Quad, self.queries())
            .read("cache", self.vector, self.cache.clone())
            .write("output", Quad, self.output())
            .sized(groups, self.work)
    }
}

pub fn copy(planner: &mut Planner, op: &CopyCache) {
    let (from, to) = (Layout::of(planner.form, &op.from), Layout::of(planner.form, &op.to));
    for heads in runs(op.from.heads, from.part_heads.min(to.part_heads)) {
        let dispatch = Dispatch::new("copy_cache", "copy_cache", THREADS)
            .number("cells", op.cells)
            .number("vectors", from.vectors)
            .number("from_cell", op.from_cell)
            .number("from_cells", op.from.cells)
            .number("to_cell", op.to_cell)
            .number("to_cells", op.to.cells)
            .read("original", from.vector, from.heads(&op.from, heads.clone()))
            .write("copy", to.vector, to.heads(&op.to, heads.clone()));
        planner.dispatches.push(dispatch.sized([op.cells.div_ceil(THREADS), from.vectors, heads.len()], 0));
    }
}
