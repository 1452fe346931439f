//! Handles to what a back end stores. A handle keeps its storage alive, and a program holds the handles that it
//! uses, so a replayed graph cannot read freed memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use m3_quant::DType;
use serde::{Deserialize, Serialize};

use crate::Storage;
use crate::device::Charge;

/// The kind and shape of an allocation. The back end chooses its layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Resource {
    /// 32-bit words: f32 values, or integers where an op says so.
    Buffer { words: usize },
    /// The weights of a linear layer, `[outputs, inputs]`. `inputs` is a multiple of 32.
    Matrix { dtype: DType, outputs: usize, inputs: usize },
    /// An embedding, `[rows, width]`.
    Table { dtype: DType, rows: usize, width: usize },
    /// The f32 weights of a convolution, `[outputs, taps, inputs]`, of any sizes.
    Filter { outputs: usize, taps: usize, inputs: usize },
    /// One layer's keys and values, for `cells` tokens. `head_dim` is 32, 64, 128 or 256.
    ///
    /// They are f16 in the fast precision and f32 in the exact one, unless they are `quantized`: then each 32 values of
    /// a head are a block of q8_0, with 8-bit codes and an f16 scale.
    Cache { cells: usize, heads: usize, head_dim: usize, quantized: bool },
}

struct Allocation {
    outline: Outline,
    storage: Storage,
    _charge: Option<Charge>,
}

/// All that another process learns of an allocation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Outline {
    pub id: u64,
    pub resource: Resource,
}

/// Shared ownership of one allocation. One that is deserialized has no storage.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Outline", into = "Outline")]
pub struct Handle(Arc<Allocation>);

impl From<Outline> for Handle {
    fn from(outline: Outline) -> Self {
        Self(Arc::new(Allocation { outline, storage: Box::new(()), _charge: None }))
    }
}

impl From<Handle> for Outline {
    fn from(handle: Handle) -> Self {
        handle.outline()
    }
}

impl Handle {
    pub(crate) fn new(resource: Resource, storage: Storage, charge: Charge) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let outline = Outline { id: NEXT_ID.fetch_add(1, Relaxed), resource };
        Self(Arc::new(Allocation { outline, storage, _charge: Some(charge) }))
    }

    pub(crate) fn outline(&self) -> Outline {
        self.0.outline
    }

    /// The storage, as the type that the back end gave it.
    pub fn get<T: 'static>(&self) -> &T {
        self.0.storage.downcast_ref().expect("a resource is used on the back end that allocated it")
    }

    /// Whether both handles are of one allocation.
    pub fn is(&self, other: &Handle) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl PartialEq for Handle {
    fn eq(&self, other: &Self) -> bool {
        self.is(other)
    }
}

/// `rows` runs of `cols` words in a buffer, `stride` words apart. Nothing is promised about alignment.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct View {
    pub buffer: Handle,
    pub offset: usize,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
}

impl View {
    /// Some of the rows.
    pub fn slice_rows(&self, rows: Range<usize>) -> View {
        assert!(rows.start < rows.end && rows.end <= self.rows, "rows {rows:?} of {}", self.rows);
        View { offset: self.offset + rows.start * self.stride, rows: rows.len(), ..self.clone() }
    }

    /// One row.
    pub fn row(&self, row: usize) -> View {
        self.slice_rows(row..row + 1)
    }

    /// Some of the columns.
    pub fn slice_cols(&self, cols: Range<usize>) -> View {
        assert!(cols.start < cols.end && cols.end <= self.cols, "columns {cols:?} of {}", self.cols);
        View { offset: self.offset + cols.start, cols: cols.len(), ..self.clone() }
    }

    /// One column.
    pub fn col(&self, col: usize) -> View {
        self.slice_cols(col..col + 1)
    }

    /// Rows `first`, `first + step`, and so on.
    pub fn every(&self, first: usize, step: usize) -> View {
        let rest = self.slice_rows(first..self.rows);
        View { rows: rest.rows.div_ceil(step), stride: rest.stride * step, ..rest }
    }

    /// The leading words of a contiguous view, in another shape.
    pub fn reshape(&self, rows: usize, cols: usize) -> View {
        assert!(self.is_contiguous() && (1..=self.words()).contains(&(rows * cols)), "[{rows}, {cols}] does not fit");
        View { rows, cols, stride: cols, ..self.clone() }
    }

    pub fn words(&self) -> usize {
        self.rows * self.cols
    }

    pub fn is_contiguous(&self) -> bool {
        self.rows == 1 || self.stride == self.cols
    }

    /// The buffer's words from the view's first to its last.
    pub fn extent(&self) -> Range<usize> {
        self.offset..self.offset + (self.rows - 1) * self.stride + self.cols
    }
}

/// See [`Resource::Matrix`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Matrix {
    pub handle: Handle,
    /// Of the tensor that it came from, for [`Moments`](crate::moments::Moments).
    pub name: Option<Arc<str>>,
    pub dtype: DType,
    pub outputs: usize,
    pub inputs: usize,
}

/// See [`Resource::Table`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Table {
    pub handle: Handle,
    pub dtype: DType,
    pub rows: usize,
    pub width: usize,
}

/// See [`Resource::Filter`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Filter {
    pub handle: Handle,
    pub outputs: usize,
    pub taps: usize,
    pub inputs: usize,
}

/// See [`Resource::Cache`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Cache {
    pub handle: Handle,
    pub cells: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub quantized: bool,
}
