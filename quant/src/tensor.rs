//! Shared, read-only bytes, and tensors that view them.

use std::fmt;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;

use crate::lanes::Isa;
use crate::mapping::{Mapping, Overwritten};
use crate::{DType, rotated};

enum Storage {
    Mapped(Mapping),
    Zeros(MmapMut),
    Owned(Vec<u8>),
    Floats(Vec<f32>),
}

/// A span of a mapped file or of memory. Cheap to clone.
#[derive(Clone)]
pub struct Bytes {
    storage: Arc<Storage>,
    span: Range<usize>,
}

impl Bytes {
    /// Maps a whole file.
    pub fn map(path: &Path) -> Result<Self> {
        let map = Mapping::open(path)?;
        Ok(Self { span: 0..map.len(), storage: Arc::new(Storage::Mapped(map)) })
    }

    /// Zeros that take no memory until they are read.
    pub fn zeros(len: usize) -> Result<Self> {
        let map = MmapMut::map_anon(len).with_context(|| format!("cannot reserve {len} bytes"))?;
        Ok(Self { span: 0..len, storage: Arc::new(Storage::Zeros(map)) })
    }

    /// The `len` bytes from `start`, if they are all there.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= self.span.len())?;
        Some(Self { storage: self.storage.clone(), span: self.span.start + start..self.span.start + end })
    }

    /// Drops mapped pages from resident memory. They are read again if needed.
    pub fn release(&self) {
        if let Storage::Mapped(map) = &*self.storage {
            map.release(self.span.clone());
        }
    }

    /// Fails if these are bytes of a file that has been written over since it was mapped.
    pub fn check(&self) -> Result<(), Overwritten> {
        if let Storage::Mapped(map) = &*self.storage { map.check() } else { Ok(()) }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { span: 0..bytes.len(), storage: Arc::new(Storage::Owned(bytes)) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all: &[u8] = match &*self.storage {
            Storage::Mapped(map) => map,
            Storage::Zeros(map) => map,
            Storage::Owned(bytes) => bytes,
            Storage::Floats(values) => bytemuck::cast_slice(values),
        };
        &all[self.span.clone()]
    }
}

/// Row-major values of one type, whose innermost dimension is whole blocks. Cheap to clone.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Bytes,
    /// For q8_r, an f32 for each row.
    scales: Option<Bytes>,
}

impl Tensor {
    /// Fails unless `bytes` is exactly a tensor of this type and shape. For q8_r, the scales follow all the codes.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes = bytes.into();
        let size = Self::size_of(dtype, shape)?;
        ensure!(bytes.len() == size, "a {dtype} tensor of shape {shape:?} takes {size} bytes, not {}", bytes.len());
        if let (DType::Q8R, &[rows, cols]) = (dtype, shape) {
            let part = |start, len| bytes.slice(start, len).expect("the size was checked");
            return Self::rotated([rows, cols], part(0, rows * cols), part(rows * cols, 4 * rows));
        }
        Ok(Self { dtype, shape: shape.to_vec(), bytes, scales: None })
    }

    /// A q8_r matrix, from its codes and its rows' f32 scales.
    pub fn rotated(shape: [usize; 2], codes: Bytes, scales: Bytes) -> Result<Self> {
        let size = Self::size_of(DType::Q8R, &shape)?;
        ensure!(scales.len() == 4 * shape[0], "it has {} scales for {} rows", scales.len() / 4, shape[0]);
        ensure!(codes.len() == size - scales.len(), "it has {} codes for the shape {shape:?}", codes.len());
        Ok(Self { dtype: DType::Q8R, shape: shape.to_vec(), bytes: codes, scales: Some(scales) })
    }

    /// The bytes that a tensor takes. Fails if no tensor can have this type and shape.
    pub fn size_of(dtype: DType, shape: &[usize]) -> Result<usize> {
        let (cols, block) = (shape.last().copied().unwrap_or(1), dtype.block_len());
        ensure!(cols.is_multiple_of(block), "rows of {cols} are not whole {dtype} blocks of {block}");
        let f32_bytes = shape.iter().try_fold(4usize, |size, &dim| size.checked_mul(dim));
        let bytes = dtype.row_bytes(f32_bytes.with_context(|| format!("the shape {shape:?} is too large"))? / 4);
        ensure!(dtype != DType::Q8R || matches!(shape, [_, (1..)]), "only matrices can be {dtype}");
        Ok(bytes + if dtype == DType::Q8R { 4 * shape[0] } else { 0 })
    }

    /// # Panics
    /// If `values` does not fill `shape`.
    pub fn from_f32(shape: &[usize], values: &[f32]) -> Self {
        let bytes = Bytes { span: 0..size_of_val(values), storage: Arc::new(Storage::Floats(values.to_vec())) };
        Self::from_bytes(DType::F32, shape, bytes).expect("the values fill the shape")
    }

    /// # Panics
    /// If `values` does not fill `shape`, or its rows are not whole blocks.
    pub fn encode(dtype: DType, shape: &[usize], values: &[f32]) -> Self {
        Self::encode_weighted(dtype, shape, values, None)
    }

    /// The same, with each column's `importance` as [`DType::quantize`] takes it. q8_r mixes the columns, and ignores it.
    pub fn encode_weighted(dtype: DType, shape: &[usize], values: &[f32], importance: Option<&[f32]>) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>(), "the values fill the shape");
        let mut bytes = vec![0; Self::size_of(dtype, shape).expect("the shape suits the type")];
        if dtype == DType::Q8R {
            let ((codes, scales), mut row) = (bytes.split_at_mut(values.len()), vec![0.0; shape[1]]);
            let rows = values.chunks(shape[1]).zip(codes.chunks_mut(shape[1]));
            for ((values, codes), scale) in rows.zip(scales.as_chunks_mut().0) {
                row.copy_from_slice(values);
                Isa::chosen().run(
                    #[inline(always)]
                    || *scale = rotated::quantize(&mut row, codes).to_le_bytes(),
                );
            }
        } else {
            dtype.quantize(values, importance, &mut bytes);
        }
        Self::from_bytes(dtype, shape, bytes).expect("as many bytes as the shape needs")
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Outermost dimension first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// With no promise of alignment. Of q8_r, only the codes.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The bytes of a q8_r matrix's scales. Other types have none.
    pub fn scale_bytes(&self) -> &[u8] {
        self.scales.as_deref().unwrap_or_default()
    }

    pub fn scales(&self) -> impl Iterator<Item = f32> {
        self.scale_bytes().as_chunks().0.iter().copied().map(f32::from_le_bytes)
    }

    /// A range of dimension 0, without copying.
    ///
    /// # Panics
    /// If the range is out of bounds, or cuts a block.
    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.shape[0], "rows {rows:?} of {self:?}");
        let row: usize = self.shape[1..].iter().product();
        let (start, len) = (self.dtype.row_bytes(rows.start * row), self.dtype.row_bytes(rows.len() * row));
        let bytes = self.bytes.slice(start, len).expect("the rows are in bounds");
        let scales = self.scales.as_ref().and_then(|scales| scales.slice(4 * rows.start, 4 * rows.len()));
        Self { dtype: self.dtype, shape: [&[rows.len()], &self.shape[1..]].concat(), bytes, scales }
    }

    /// The same values under another shape, without copying.
    ///
    /// # Panics
    /// If the number of values differs, the new rows are not whole blocks, or the type is q8_r.
    pub fn reshape(&self, shape: &[usize]) -> Self {
        Self::from_bytes(self.dtype, shape, self.bytes.clone()).expect("the new shape holds the same values")
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.decode(&mut values);
        values
    }

    /// # Panics
    /// If `values` has another length than the tensor.
    pub fn decode(&self, values: &mut [f32]) {
        let (DType::Q8R, &[_, cols]) = (self.dtype, &self.shape[..]) else {
            return self.dtype.dequantize(&self.bytes, values);
        };
        assert_eq!(values.len(), self.bytes.len());
        for ((row, codes), scale) in values.chunks_mut(cols).zip(self.bytes.chunks(cols)).zip(self.scales()) {
            Isa::chosen().run(
                #[inline(always)]
                || rotated::dequantize(codes, scale, rotated::group(cols), row),
            );
        }
    }

    /// See [`Bytes::check`].
    pub fn check(&self) -> Result<(), Overwritten> {
        self.bytes.check()
    }

    /// See [`Bytes::release`].
    pub fn release(&self) {
        self.bytes.release();
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}
