//! [`Attention`] and [`CopyCache`].

use std::collections::HashMap;

use anyhow::{Result, ensure};

use super::{Bench, Case, NaiveNorm, NormKind, Scope, agree, dot, identical, widen};
use crate::ops::{Attention, CopyCache, Norm, Span};
use crate::{Accuracy, Cache, View, Workload};

#[derive(Clone, Copy, Debug)]
struct Heads {
    queries: usize,
    cached: usize,
    dim: usize,
    /// 0 for no RoPE.
    rotary: usize,
    qk_norm: bool,
    causal: bool,
    quantized: bool,
}

const LM: Heads = Heads { queries: 8, cached: 2, dim: 128, rotary: 128, qk_norm: true, causal: true, quantized: false };
const DEPTH: Heads = Heads { queries: 2, cached: 2, dim: 256, rotary: 0, qk_norm: false, ..LM };
const WIDE: Heads = Heads { rotary: 256, qk_norm: true, ..DEPTH };
const DIT: Heads = Heads { dim: 64, rotary: 32, causal: false, ..DEPTH };
const TINY: Heads = Heads { queries: 3, cached: 1, dim: 32, rotary: 16, ..LM };
const PLAIN: Heads = Heads { queries: 4, cached: 2, dim: 64, ..DEPTH };

/// An attention layer on the device, and its naive twin.
struct Layer<'a> {
    bench: &'a Bench<'a>,
    heads: Heads,
    norms: Option<([Norm; 2], [NaiveNorm; 2])>,
    rope: Option<(View, Vec<f32>)>,
    cache: Cache,
    /// The key and value of each cell and head.
    stored: HashMap<(usize, usize), [Vec<f64>; 2]>,
}

impl<'a> Layer<'a> {
    fn new(bench: &'a Bench<'a>, heads: Heads, cells: usize) -> Result<Self> {
        let norm = || bench.norm(NormKind::Rms, heads.dim);
        let norms = if heads.qk_norm { Some((norm()?, norm()?)) } else { None };
        let norms = norms.map(|((query, naive_query), (key, naive_key))| ([query, key], [naive_query, naive_key]));
        let half = heads.rotary / 2;
        let angles = |position: usize| (0..half).map(move |i| position as f32 * 0.7f32.powi(i as i32));
        let table: Vec<f32> =
            (0..cells).flat_map(|at| angles(at).map(f32::cos).chain(angles(at).map(f32::sin))).collect();
        let rope = if half > 0 { Some((bench.device.upload(&table, heads.rotary)?, table)) } else { None };
        let cache = bench.device.cache(cells, heads.cached, heads.dim, heads.quantized)?;
        Ok(Self { bench, heads, norms, rope, cache, stored: HashMap::new() })
    }

    fn width(&self) -> usize {
        (self.heads.queries + 2 * self.heads.cached) * self.heads.dim
    }

    fn tokens(&self, count: usize) -> Vec<f32> {
        self.bench.noise(count * self.width(), 1.0)
    }

    fn run(&self, workload: Workload, qkv: &[f32], spans: &[Span]) -> Result<Vec<f32>> {
        let output = self.bench.output(qkv.len() / self.width(), self.heads.queries * self.heads.dim, 4)?;
        let op = Attention {
            qkv: self.bench.guarded(qkv, self.width(), 4)?.view,
            qk_norm: self.norms.as_ref().map(|(norms, _)| norms.clone()),
            rope: self.rope.as_ref().map(|(view, _)| view.clone()),
            cache: self.cache.clone(),
            spans: self.bench.device.upload(spans, Span::WORDS)?,
            causal: self.heads.causal,
            output: output.view.clone(),
            transient: false,
        };
        self.bench.run(workload, op)?;
        self.bench.collect(&output)
    }

    /// A query (`which` = 0) or a key (1), normalised and rotated.
    fn prepare(&self, raw: &[f32], which: usize, position: usize) -> Vec<f64> {
        let mut head = self.norms.as_ref().map_or_else(|| widen(raw), |(_, norms)| norms[which].apply(raw));
        if let Some((_, table)) = &self.rope {
            let (half, angles) =
                (self.heads.rotary / 2, widen(&table[position * self.heads.rotary..][..self.heads.rotary]));
            for i in 0..half {
                let (cos, sin, a, b) = (angles[i], angles[half + i], head[i], head[half + i]);
                (head[i], head[half + i]) = (a * cos - b * sin, a * sin + b * cos);
            }
        }
        head
    }

    fn naive(&mut self, qkv: &[f32], spans: &[Span]) -> Vec<f64> {
        let Heads { queries, cached, dim, causal, .. } = self.heads;
        let tokens = qkv.len() / self.width() / spans.len();
        let mut output = Vec::new();
        for (span, rows) in spans.iter().zip(qkv.chunks(tokens * self.width())) {
            let rows: Vec<Vec<&[f32]>> = rows.chunks(self.width()).map(|row| row.chunks(dim).collect()).collect();
            let own = span.own_start..span.own_start + span.own_len + tokens as u32;
            let cells = (span.shared_start..span.shared_start + span.shared_len).chain(own);
            let cells: Vec<usize> = cells.map(|cell| cell as usize).collect();
            let past = cells.len() - tokens;
            for (position, row) in (past..).zip(&rows) {
                for head in 0..cached {
                    let entry = [self.prepare(row[queries + head], 1, position), widen(row[queries + cached + head])];
                    self.stored.insert((cells[position], head), entry);
                }
            }
            for (position, row) in (past..).zip(&rows) {
                for (head, raw) in row[..queries].iter().enumerate() {
                    let query = self.prepare(raw, 0, position);
                    let (mut total, mut sums) = (0.0, vec![0.0; dim]);
                    for &cell in &cells[..if causal { position + 1 } else { cells.len() }] {
                        let [key, value] = &self.stored[&(cell, head / (queries / cached))];
                        let weight = (dot(&query, key) / (dim as f64).sqrt()).exp();
                        total += weight;
                        sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
                    }
                    output.extend(sums.into_iter().map(|sum| sum / total));
                }
            }
        }
        output
    }

    fn check(&mut self, workload: Workload, qkv: &[f32], spans: &[Span]) -> Result<f64> {
        let expected = self.naive(qkv, spans);
        let needed_db =
            if self.heads.quantized { Accuracy::QUANTIZED_CACHE_DB } else { self.bench.accuracy.attention_db };
        agree(&expected, &self.run(workload, qkv, spans)?, needed_db)
    }
}

fn sharing(shared: Span, own_start: usize, own_len: usize) -> Span {
    Span { shared_start: shared.own_start, shared_len: shared.own_len, ..Span::own(own_start, own_len) }
}

/// Two sequences take `tokens` each, then go on; a third goes on from the first one's cells.
fn sequences(bench: &Bench, heads: Heads, workload: Workload, tokens: usize) -> Result<f64> {
    let starts = [3, tokens + 11, 2 * tokens + 20];
    let mut layer = Layer::new(bench, heads, starts[2] + 2)?;
    let first =
        layer.check(workload, &layer.tokens(2 * tokens), &[Span::own(starts[0], 0), Span::own(starts[1], 0)])?;
    let spans = [Span::own(starts[0], tokens), Span::own(starts[1], tokens)];
    let second = layer.check(workload, &layer.tokens(6), &[spans[0], spans[1], sharing(spans[0], starts[2], 0)])?;
    Ok(first.min(second))
}

/// One step at each of several long positions, where a back end splits the work.
fn long(bench: &Bench, workload: Workload, positions: [usize; 3], quantized: bool) -> Result<f64> {
    let (heads, cells) = (Heads { queries: 2, cached: 1, quantized, ..LM }, positions[2] + 1);
    let mut layer = Layer::new(bench, heads, cells + 10)?;
    // Many short sequences fill the cache without the quadratic work of one long one.
    let spans: Vec<Span> = (0..cells).step_by(4).map(|cell| Span::own(cell, 0)).collect();
    layer.check(Workload::Bulk, &layer.tokens(cells), &spans)?;
    let spans = [0, 1, 2].map(|index| sharing(Span::own(1, positions[index]), cells + 1 + 2 * index, 0));
    layer.check(workload, &layer.tokens(3), &spans)
}

/// Values far beyond f16's range come through, and a NaN is not hidden.
fn extremes(bench: &Bench, heads: Heads, workload: Workload) -> Result<f64> {
    let mut layer = Layer::new(bench, heads, 9)?;
    let mut qkv = layer.tokens(9);
    let values = (heads.queries + heads.cached) * heads.dim;
    qkv.chunks_mut(layer.width()).for_each(|row| row[values..].iter_mut().for_each(|value| *value *= 1e5));
    let snr = layer.check(workload, &qkv, &[Span::own(0, 0)])?;
    qkv[values - 1] = f32::NAN;
    let output = layer.run(workload, &qkv, &[Span::own(0, 0)])?;
    ensure!(output.last().is_some_and(|value| !value.is_finite()), "a NaN in a key was hidden");
    Ok(snr)
}

/// For some queries the scores leap every 32 positions, so that what was summed before must fade. It is larger, and still
/// counts. The leaps are exact in f16.
fn leaps(bench: &Bench) -> Result<f64> {
    let heads = Heads { queries: 1, cached: 1, causal: false, ..PLAIN };
    let mut layer = Layer::new(bench, heads, 96)?;
    let mut qkv = layer.tokens(96);
    for (token, row) in qkv.chunks_mut(layer.width()).enumerate() {
        row[0] = [8.0, 0.0, 8.0][token % 3];
        row[heads.dim] = 8.0 * (token / 32) as f32;
        row[2 * heads.dim..].iter_mut().for_each(|value| *value *= [1.0, 256.0, 1.0][token / 32]);
    }
    let expected = layer.naive(&qkv, &[Span::own(0, 0)]);
    let output = layer.run(Workload::Bulk, &qkv, &[Span::own(0, 0)])?;
    // Each row is held to the bound, as those with no leaps are far larger.
    expected.chunks(heads.dim).zip(output.chunks(heads.dim)).try_fold(f64::INFINITY, |least, (expected, row)| {
        Ok(least.min(agree(expected, row, bench.accuracy.attention_db)?))
    })
}

/// A query whose squares overflow has no norm, and must not pass for zeros.
fn overflow_shows(bench: &Bench, workload: Workload) -> Result<f64> {
    let layer = Layer::new(bench, TINY, 2)?;
    let mut qkv = layer.tokens(2);
    qkv[layer.width()] = 1e20;
    let output = layer.run(workload, &qkv, &[Span::own(0, 0)])?;
    ensure!(!output[TINY.queries * TINY.dim].is_finite(), "an overflow in a query's norm was hidden");
    Ok(f64::INFINITY)
}

/// The same tokens in one run; and in two, the second after a copy of the first one's cells, in other company.
fn divisions(bench: &Bench, heads: Heads, workload: Workload, tokens: usize) -> Result<f64> {
    let mut layer = Layer::new(bench, heads, 2 * tokens + 9)?;
    let (qkv, cut) = (layer.tokens(tokens), tokens * 4 / 7);
    let whole = layer.run(workload, &qkv, &[Span::own(0, 0)])?;

    let (head, tail) = qkv.split_at(cut * layer.width());
    let mut pieces = layer.run(workload, head, &[Span::own(tokens, 0)])?;
    let to = bench.device.cache(2 * tokens + 9, heads.cached, heads.dim, heads.quantized)?;
    let from = std::mem::replace(&mut layer.cache, to.clone());
    bench.run(workload, CopyCache { from, from_cell: tokens, to, to_cell: 5, cells: cut })?;
    let spans = [sharing(Span::own(5, cut), tokens + 9, 0), Span::own(5 + cut, 0)];
    let both = layer.run(workload, &[tail, tail].concat(), &spans)?;
    pieces.extend_from_slice(&both[..both.len() / 2]);
    identical(&whole, &pieces, "dividing a sequence")
}

fn quantized_cases(workload: Workload, positions: [usize; 3]) -> Vec<Case> {
    let name = |what: &str| format!("attention {workload:?}, q8_0 cache: {what}");
    let [lm, tiny, plain, wide] = [LM, TINY, PLAIN, WIDE].map(|heads| Heads { quantized: true, ..heads });
    vec![
        Case::new(name("heads of 128"), move |bench| sequences(bench, lm, workload, 9)),
        Case::new(name("heads of 256"), move |bench| sequences(bench, wide, workload, 8)),
        Case::new(name("chunks, spans and copies"), move |bench| divisions(bench, tiny, workload, 40)),
        Case::new(name("extreme values"), move |bench| extremes(bench, plain, workload)),
        Case::new(name(&format!("positions {positions:?}")), move |bench| long(bench, workload, positions, true)),
    ]
}

pub fn cases(scope: Scope) -> Vec<Case> {
    let mut cases = vec![Case::new("attention Bulk: scores that leap", leaps)];
    for workload in [Workload::Step, Workload::Bulk] {
        let mut shapes = vec![("LM", LM, 19), ("depth", DEPTH, 2), ("DiT", DIT, 67), ("tiny", TINY, 70)];
        shapes.push(("normalised and rotated", WIDE, 8));
        shapes.push(("plain", PLAIN, 11));
        if scope == Scope::Full && workload == Workload::Bulk {
            shapes.extend([("DiT", Heads { queries: 1, cached: 1, ..DIT }, 690), ("LM", LM, 131)]);
        }
        for (name, heads, tokens) in shapes {
            let name = format!("attention {workload:?}: {name} heads of {}, {tokens} tokens", heads.dim);
            cases.push(Case::new(name, move |bench| sequences(bench, heads, workload, tokens)));
        }
        let tokens = if scope == Scope::Full { 300 } else { 75 };
        let name = |what: &str| format!("attention {workload:?}: {what}");
        cases.push(Case::new(name("chunks, spans and copies"), move |bench| divisions(bench, TINY, workload, tokens)));
        cases.push(Case::new(name("plain chunks"), move |bench| divisions(bench, PLAIN, workload, 20)));
        cases.push(Case::new(name("extreme values"), move |bench| extremes(bench, DIT, workload)));
        cases.push(Case::new(name("plain extreme values"), move |bench| extremes(bench, PLAIN, workload)));
        cases.push(Case::new(name("an overflow shows"), move |bench| overflow_shows(bench, workload)));
        let positions = if scope == Scope::Full { [1000, 5000, 13_999] } else { [70, 300, 1099] };
        cases.push(Case::new(name(&format!("positions {positions:?}")), move |bench| {
            long(bench, workload, positions, false)
        }));
        cases.extend(quantized_cases(workload, positions));
    }
    cases
}
