//! The KV cache, laid out so that both halves of attention are GEMMs that read it in place.

use std::ops::Range;
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use bytemuck::{Pod, zeroed_vec};
use half::f16;
use half::slice::HalfFloatSliceExt;
use m3_quant::unpack::RUN;

use super::buffer::Aligned;
use super::simd::{Element, Simd};
use crate::Cache;
use crate::ops::{CACHE_HEADROOM, CopyCache};

/// A type that a cache can be kept in.
pub trait Cell: Pod + Send + Sync {
    /// Stored values are the true ones divided by this.
    const SCALE: f32 = 1.0;
    /// Whether each [`RUN`] of values has a scale too.
    const HAS_SCALES: bool = false;
    /// What the GEMM takes.
    type Operand: Element;

    fn narrow(values: &[f32], stored: &mut [Self], scales: &mut [f32]);

    /// A panel as the GEMM takes it. `scale` gives the scales of one of its vectors, by its row and first column.
    fn widen<'a, S: Simd>(
        _simd: S,
        panel: &'a [Self],
        _scale: impl Fn(usize, usize) -> S::Floats,
        _scratch: &'a mut Aligned,
    ) -> &'a [Self::Operand] {
        bytemuck::cast_slice(panel)
    }
}

impl Cell for f32 {
    type Operand = f32;

    fn narrow(values: &[f32], stored: &mut [f32], _: &mut [f32]) {
        stored.copy_from_slice(values);
    }
}

impl Cell for f16 {
    const SCALE: f32 = CACHE_HEADROOM;
    type Operand = f16;

    fn narrow(values: &[f32], stored: &mut [f16], _: &mut [f32]) {
        stored.convert_from_f32_slice(values);
    }
}

impl Cell for i8 {
    const HAS_SCALES: bool = true;
    type Operand = f32;

    fn narrow(values: &[f32], stored: &mut [i8], scales: &mut [f32]) {
        for ((values, codes), scale) in values.chunks(RUN).zip(stored.chunks_mut(RUN)).zip(scales) {
            // Compared as bits, NaN is the highest magnitude, and so reaches the result through the scale.
            let peak = f32::from_bits(values.iter().fold(0, |peak, value| value.abs().to_bits().max(peak)));
            *scale = f16::from_f32(peak / 127.0).to_f32();
            codes.iter_mut().zip(values).for_each(|(code, value)| *code = (value / *scale).round_ties_even() as i8);
        }
    }

    fn widen<'a, S: Simd>(
        simd: S,
        panel: &'a [i8],
        scale: impl Fn(usize, usize) -> S::Floats,
        scratch: &'a mut Aligned,
    ) -> &'a [f32] {
        let decoded = scratch.get(panel.len());
        simd.run(
            #[inline(always)]
            || {
                let rows = bytemuck::cast_slice::<_, u8>(panel).chunks_exact(S::TILE_COLS);
                for (row, (codes, values)) in rows.zip(decoded.chunks_exact_mut(S::TILE_COLS)).enumerate() {
                    for col in (0..S::TILE_VECTORS).map(|vector| vector * S::LANES) {
                        simd.store(simd.mul(simd.load_i8(&codes[col..]), scale(row, col)), &mut values[col..]);
                    }
                }
            },
        );
        decoded
    }
}

/// One head's keys and values, both as panels of the GEMM's `width`.
pub struct Head<C> {
    width: usize,
    dim: usize,
    /// `[cells / width, dim, width]`
    keys: Vec<C>,
    /// `[dim / width][cells, width]`
    values: Vec<Vec<C>>,
    /// `[cells / width, runs, width]` and `[cells, runs]`
    key_scales: Vec<f32>,
    value_scales: Vec<f32>,
}

/// A key and then a value, as they are stored.
pub struct Entry<C> {
    values: Vec<C>,
    scales: Vec<f32>,
}

/// The scales of one key or value.
fn runs<C: Cell>(dim: usize) -> usize {
    if C::HAS_SCALES { dim / RUN } else { 0 }
}

impl<C: Cell> Entry<C> {
    pub fn new(dim: usize) -> Self {
        Self { values: zeroed_vec(2 * dim), scales: vec![0.0; 2 * runs::<C>(dim)] }
    }

    pub fn set(&mut self, key_and_value: &[f32]) {
        C::narrow(key_and_value, &mut self.values, &mut self.scales);
    }
}

impl<C: Cell> Head<C> {
    /// The panel of the keys of `width` cells from `first`, which is a multiple of `width`.
    pub fn keys<'a, S: Simd>(&'a self, simd: S, first: usize, scratch: &'a mut Aligned) -> &'a [C::Operand] {
        let scales = &self.key_scales[first * runs::<C>(self.dim)..];
        C::widen(
            simd,
            &self.keys[first * self.dim..][..self.dim * self.width],
            #[inline(always)]
            |row, col| simd.load(&scales[row / RUN * S::TILE_COLS + col..]),
            scratch,
        )
    }

    /// The panel of some cells' `width` values from `first`, which is a multiple of `width`.
    pub fn values<'a, S: Simd>(
        &'a self,
        simd: S,
        cells: Range<usize>,
        first: usize,
        scratch: &'a mut Aligned,
    ) -> &'a [C::Operand] {
        let runs = runs::<C>(self.dim);
        C::widen(
            simd,
            &self.values[first / self.width][cells.start * self.width..cells.end * self.width],
            // A panel may be wider than the head.
            #[inline(always)]
            |row, col| simd.splat(self.value_scales[(cells.start + row) * runs + ((first + col) / RUN).min(runs - 1)]),
            scratch,
        )
    }

    /// Where a cell's `len` values lie, in panels like those of the keys.
    fn across(&self, cell: usize, len: usize) -> impl Iterator<Item = usize> + use<C> {
        let (width, lane) = (self.width, cell % self.width);
        (0..len).map(move |index| (cell - lane) * len + index * width + lane)
    }

    pub fn store(&mut self, cell: usize, entry: &Entry<C>) {
        let runs = runs::<C>(self.dim);
        let ((key, value), (key_scales, value_scales)) = (entry.values.split_at(self.dim), entry.scales.split_at(runs));
        self.across(cell, self.dim).zip(key).for_each(|(index, &key)| self.keys[index] = key);
        self.across(cell, runs).zip(key_scales).for_each(|(index, &scale)| self.key_scales[index] = scale);
        for (panel, value) in self.values.iter_mut().zip(value.chunks(self.width)) {
            panel[cell * self.width..][..value.len()].copy_from_slice(value);
        }
        self.value_scales[cell * runs..][..runs].copy_from_slice(value_scales);
    }

    fn entry(&self, cell: usize) -> Entry<C> {
        let runs = runs::<C>(self.dim);
        let key = self.across(cell, self.dim).map(|index| &self.keys[index]);
        let value = self.values.iter().flat_map(|panel| &panel[cell * self.width..][..self.width]).take(self.dim);
        let key_scales = self.across(cell, runs).map(|index| &self.key_scales[index]);
        let scales = key_scales.chain(&self.value_scales[cell * runs..][..runs]).copied().collect();
        Entry { values: key.chain(value).copied().collect(), scales }
    }
}

pub struct Heads<C>(RwLock<Vec<Head<C>>>);

impl<C: Cell> Heads<C> {
    pub fn head_bytes(cells: usize, dim: usize, width: usize) -> usize {
        let padded = cells.next_multiple_of(width);
        (padded * dim + cells * dim.next_multiple_of(width)) * size_of::<C>() + 4 * (padded + cells) * runs::<C>(dim)
    }

    /// The system provides the zeroed pages when they are first written, so a short song costs little.
    pub fn new(cells: usize, heads: usize, dim: usize, width: usize) -> Self {
        let head = |_| Head {
            width,
            dim,
            keys: zeroed_vec(cells.next_multiple_of(width) * dim),
            values: (0..dim.div_ceil(width)).map(|_| zeroed_vec(cells * width)).collect(),
            key_scales: vec![0.0; cells.next_multiple_of(width) * runs::<C>(dim)],
            value_scales: vec![0.0; cells * runs::<C>(dim)],
        };
        Self(RwLock::new((0..heads).map(head).collect()))
    }

    pub fn of(cache: &Cache) -> RwLockWriteGuard<'_, Vec<Head<C>>> {
        cache.handle.get::<Self>().0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn copy<C: Cell>(op: &CopyCache) {
    for (from, to) in Heads::<C>::of(&op.from).iter().zip(Heads::<C>::of(&op.to).iter_mut()) {
        for (from_cell, to_cell) in (op.from_cell..).zip(op.to_cell..).take(op.cells) {
            to.store(to_cell, &from.entry(from_cell));
        }
    }
}
