//! [`Attention`]: store the new keys and values, then for each cache head and band of queries, two GEMMs around a
//! softmax. Every sum runs in order of position, so results do not depend on bands or spans.

use std::ops::Range;

use rayon::prelude::*;

use super::buffer::{Aligned, Input, Output, Tile, pieces, row_norm};
use super::cache::{Cell, Entry, Head, Heads};
use super::gemm::{DEPTH_BLOCK, Strided, gemm};
use super::math::{self, RowNorm};
use super::simd::Simd;
use crate::ops::{Attention, Span};

/// The queries that share one pass over the cache.
const QUERIES: usize = 48;

const ROWS_AHEAD: usize = 8;

/// The cells of a sequence's first `len` positions.
fn cells(span: &Span, len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let [shared_start, shared_len, own_start] =
        [span.shared_start, span.shared_len, span.own_start].map(|n| n as usize);
    [shared_start..shared_start + shared_len, own_start..own_start + len - shared_len]
        .into_iter()
        .filter(|cells| !cells.is_empty())
}

/// The position of a sequence's first new token.
fn past(span: &Span) -> usize {
    (span.shared_len + span.own_len) as usize
}

/// What turns a raw head into a query, a key or a value.
struct Preparation<'a> {
    norm: Option<RowNorm>,
    rope: Option<&'a Input<'a>>,
    scale: f32,
}

impl Preparation<'_> {
    fn apply<S: Simd>(&self, simd: S, raw: &[f32], position: usize, head: &mut [f32]) {
        simd.run(
            #[inline(always)]
            || {
                math::normalize(self.norm.as_ref(), raw, head);
                if let Some(rope) = self.rope {
                    let angles = rope.row(position);
                    let (cos, sin) = angles.split_at(angles.len() / 2);
                    let (first, second) = head.split_at_mut(cos.len());
                    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                    }
                }
                for value in head {
                    *value *= self.scale;
                }
            },
        )
    }
}

pub fn run<S: Simd, C: Cell>(simd: S, op: &Attention) {
    let (head_dim, tokens) = (op.cache.head_dim, op.tokens());
    let group = op.heads() / op.cache.heads;
    let (qkv, spans, rope) = (Input::new(&op.qkv), Input::new(&op.spans), op.rope.as_ref().map(Input::new));
    let spans: &[Span] = bytemuck::cast_slice(spans.all());
    let raw = |row: usize, head: usize| {
        let of = |row| &qkv.row(row)[head * head_dim..][..head_dim];
        // A head's rows lie too far apart for the processor to fetch them ahead by itself.
        of((row + ROWS_AHEAD).min(op.qkv.rows - 1)).chunks(16).for_each(|line| simd.prefetch(line.as_ptr().cast()));
        of(row)
    };
    let norm = |index: usize| op.qk_norm.as_ref().map(|norms| row_norm(&norms[index]));
    let query = Preparation { norm: norm(0), rope: rope.as_ref(), scale: C::SCALE / (head_dim as f32).sqrt() };
    let key = Preparation { norm: norm(1), rope: rope.as_ref(), scale: C::SCALE.recip() };
    let value = Preparation { norm: None, rope: None, scale: C::SCALE.recip() };

    let mut heads = Heads::<C>::of(&op.cache);
    heads.par_iter_mut().enumerate().for_each(|(index, head)| {
        let (mut wide, mut entry) = (vec![0.0; 2 * head_dim], Entry::new(head_dim));
        for row in 0..op.qkv.rows {
            let (span, token) = (&spans[row / tokens], row % tokens);
            key.apply(simd, raw(row, op.heads() + index), past(span) + token, &mut wide[..head_dim]);
            value.apply(simd, raw(row, op.heads() + op.cache.heads + index), 0, &mut wide[head_dim..]);
            entry.set(&wide);
            head.store((span.own_start + span.own_len) as usize + token, &entry);
        }
    });

    let heads = &heads[..];
    let bands = spans.iter().flat_map(|_| pieces(tokens, QUERIES.div_ceil(group)).map(|band| band.len()));
    let mut output = Output::new(&op.output);
    let mut tiles = output.tiles(bands, &vec![group * head_dim; op.cache.heads]);
    // A thread that stays with one head keeps it in cache.
    tiles.sort_by_key(|tile| tile.part);
    tiles.into_par_iter().for_each_init(<[Aligned; 4]>::default, |[queries, scores, sums, panel], tile| {
        let Tile { first_row, part, mut rows } = tile;
        let span = &spans[first_row / tokens];
        let first_position = past(span) + first_row % tokens;
        let count = rows.len() * group;
        let visible = |query: usize| if op.causal { first_position + query / group + 1 } else { past(span) + tokens };

        let queries = queries.get(count * head_dim);
        for (index, head) in queries.chunks_exact_mut(head_dim).enumerate() {
            let token = index / group;
            query.apply(simd, raw(first_row + token, part * group + index % group), first_position + token, head);
        }
        let len = visible(count - 1);
        let scores =
            score(simd, Strided { data: queries, stride: head_dim }, &heads[part], cells(span, len), scores, panel);
        let mut totals = Vec::with_capacity(count);
        for (index, scores) in scores.data.chunks_exact_mut(scores.stride).enumerate() {
            let (seen, hidden) = scores[..len].split_at_mut(visible(index));
            totals.push(simd.run(
                #[inline(always)]
                || math::exponentiate(simd, seen),
            ));
            hidden.fill(0.0);
        }

        let sums = Strided { data: sums.zeroed(count * head_dim), stride: head_dim };
        let sums = weigh(
            simd,
            Strided { data: scores.data, stride: scores.stride },
            &heads[part],
            cells(span, len),
            sums,
            panel,
        );
        let outputs = rows.iter_mut().flat_map(|row| row.chunks_exact_mut(head_dim));
        for ((output, sums), total) in outputs.zip(sums.chunks_exact(head_dim)).zip(totals) {
            let scale = C::SCALE / total;
            output.iter_mut().zip(sums).for_each(|(output, sum)| *output = sum * scale);
        }
    });
}

/// The products of each query with the keys in `cells`, in order of position.
fn score<'a, S: Simd, C: Cell>(
    simd: S,
    queries: Strided<&[f32]>,
    head: &Head<C>,
    cells: impl Iterator<Item = Range<usize>> + Clone,
    scores: &'a mut Aligned,
    panel: &mut Aligned,
) -> Strided<&'a mut [f32]> {
    let (head_dim, count) = (queries.stride, queries.data.len() / queries.stride);
    // Whole panels of keys are scored, so each run of cells needs some room at either end.
    let widen =
        |cells: &Range<usize>| cells.start / S::TILE_COLS * S::TILE_COLS..cells.end.next_multiple_of(S::TILE_COLS);
    let stride = cells.clone().map(|cells| widen(&cells).len()).sum();
    let scores = scores.zeroed(count * stride);
    let (mut column, mut position) = (0, 0);
    for cells in cells {
        let wide = widen(&cells);
        for first in wide.clone().step_by(S::TILE_COLS) {
            let c = Strided { data: &mut scores[column + first - wide.start..], stride };
            gemm(simd, [count, S::TILE_COLS, head_dim], queries, head.keys(simd, first, panel), c);
        }
        let found = column + cells.start - wide.start;
        if found != position {
            scores.chunks_exact_mut(stride).for_each(|row| row.copy_within(found..found + cells.len(), position));
        }
        (column, position) = (column + wide.len(), position + cells.len());
    }
    Strided { data: scores, stride }
}

/// Adds the values in `cells`, by their `weights`, to `sums`.
fn weigh<'a, S: Simd, C: Cell>(
    simd: S,
    weights: Strided<&[f32]>,
    head: &Head<C>,
    cells: impl Iterator<Item = Range<usize>>,
    sums: Strided<&'a mut [f32]>,
    panel: &mut Aligned,
) -> &'a [f32] {
    let (head_dim, count) = (sums.stride, sums.data.len() / sums.stride);
    let mut position = 0;
    for cells in cells {
        for block in pieces(cells.len(), DEPTH_BLOCK) {
            let a = Strided { data: &weights.data[position + block.start..], ..weights };
            for cols in pieces(head_dim, S::TILE_COLS) {
                let values = head.values(simd, cells.start + block.start..cells.start + block.end, cols.start, panel);
                let c = Strided { data: &mut sums.data[cols.start..], stride: head_dim };
                gemm(simd, [count, cols.len(), block.len()], a, values, c);
            }
        }
        position += cells.len();
    }
    sums.data
}
