//! The KV cache, laid out so that both halves of attention are GEMMs that read it in place.

use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use bytemuck::zeroed_vec;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::simd::Element;
use crate::Cache;
use crate::ops::{CACHE_HEADROOM, CopyCache};

/// A type that a cache can be kept in.
pub trait Cell: Element {
    /// Stored values are the true ones divided by this.
    const SCALE: f32;

    fn narrow(values: &[f32], stored: &mut [Self]);
}

impl Cell for f32 {
    const SCALE: f32 = 1.0;

    fn narrow(values: &[f32], stored: &mut [f32]) {
        stored.copy_from_slice(values);
    }
}

impl Cell for f16 {
    const SCALE: f32 = CACHE_HEADROOM;

    fn narrow(values: &[f32], stored: &mut [f16]) {
        stored.convert_from_f32_slice(values);
    }
}

/// One head's keys and values, both as panels of the GEMM's `width`.
pub struct Head<C> {
    width: usize,
    /// `[cells / width, head_dim, width]`
    keys: Vec<C>,
    /// `[head_dim / width][cells, width]`
    values: Vec<Vec<C>>,
}

impl<C: Cell> Head<C> {
    /// The panel of the keys of `width` cells from `first`, which is a multiple of `width`.
    pub fn keys(&self, first: usize, head_dim: usize) -> &[C] {
        &self.keys[first * head_dim..]
    }

    /// For each `width` of the head's values, the panel of the cells from `first` on.
    pub fn values(&self, first: usize) -> impl Iterator<Item = &[C]> {
        self.values.iter().map(move |panel| &panel[first * self.width..])
    }

    fn key_indices(&self, cell: usize, head_dim: usize) -> impl Iterator<Item = usize> + use<C> {
        let (width, lane) = (self.width, cell % self.width);
        (0..head_dim).map(move |index| (cell - lane) * head_dim + index * width + lane)
    }

    pub fn store(&mut self, cell: usize, key: &[C], value: &[C]) {
        self.key_indices(cell, key.len()).zip(key).for_each(|(index, &key)| self.keys[index] = key);
        for (panel, value) in self.values.iter_mut().zip(value.chunks(self.width)) {
            panel[cell * self.width..][..value.len()].copy_from_slice(value);
        }
    }
}

pub struct Heads<C>(RwLock<Vec<Head<C>>>);

/// The stored values of one head.
pub fn head_len(cells: usize, head_dim: usize, width: usize) -> usize {
    cells.next_multiple_of(width) * head_dim + cells * head_dim.next_multiple_of(width)
}

impl<C: Cell> Heads<C> {
    /// The system provides the zeroed pages when they are first written, so a short song costs little.
    pub fn new(cells: usize, heads: usize, head_dim: usize, width: usize) -> Self {
        let head = |_| Head {
            width,
            keys: zeroed_vec(cells.next_multiple_of(width) * head_dim),
            values: (0..head_dim.div_ceil(width)).map(|_| zeroed_vec(cells * width)).collect(),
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
            let key = Vec::from_iter(from.key_indices(from_cell, op.from.head_dim).map(|index| from.keys[index]));
            let value = Vec::from_iter(from.values(from_cell).flat_map(|panel| &panel[..from.width]).copied());
            to.store(to_cell, &key, &value[..key.len()]);
        }
    }
}
