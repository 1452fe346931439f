//! The KV cache, laid out so that both halves of attention are GEMMs that read it in place.

use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::simd::Element;
use crate::Cache;
use crate::ops::{CACHE_HEADROOM, CopyCache};

/// The cells of a page of keys.
pub const PAGE: usize = 64;

/// A type that a cache can be kept in.
pub trait Cell: Element + Pod {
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

/// One head's keys, `[pages, head_dim, PAGE]`, and values, `[cells, head_dim]`.
pub struct Head<C> {
    pub keys: Vec<C>,
    pub values: Vec<C>,
}

impl<C: Cell> Head<C> {
    /// Where a cell's key starts. Its values are [`PAGE`] apart.
    fn key_at(cell: usize, head_dim: usize) -> usize {
        cell / PAGE * PAGE * head_dim + cell % PAGE
    }

    pub fn store(&mut self, cell: usize, key: &[C], value: &[C]) {
        let head_dim = key.len();
        for (stored, &key) in self.keys[Self::key_at(cell, head_dim)..].iter_mut().step_by(PAGE).zip(key) {
            *stored = key;
        }
        self.values[cell * head_dim..][..head_dim].copy_from_slice(value);
    }
}

pub struct Heads<C>(RwLock<Vec<Head<C>>>);

impl<C: Cell> Heads<C> {
    /// The system provides the zeroed pages when they are first written, so a short song costs little.
    pub fn new(cells: usize, heads: usize, head_dim: usize) -> Self {
        let zeros = || bytemuck::zeroed_vec(cells.next_multiple_of(PAGE) * head_dim);
        Self(RwLock::new((0..heads).map(|_| Head { keys: zeros(), values: zeros() }).collect()))
    }

    pub fn of(cache: &Cache) -> RwLockWriteGuard<'_, Vec<Head<C>>> {
        cache.handle.get::<Self>().0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn copy<C: Cell>(op: &CopyCache) {
    let head_dim = op.from.head_dim;
    let mut key = Vec::new();
    for (from, to) in Heads::<C>::of(&op.from).iter().zip(Heads::<C>::of(&op.to).iter_mut()) {
        for (from_cell, to_cell) in (op.from_cell..).zip(op.to_cell..).take(op.cells) {
            key.clear();
            key.extend(from.keys[Head::<C>::key_at(from_cell, head_dim)..].iter().step_by(PAGE).take(head_dim));
            to.store(to_cell, &key, &from.values[from_cell * head_dim..][..head_dim]);
        }
    }
}
