//! A canonical tensor: runs of rows that stay where the source keeps them until they are read.

use std::ops::Range;

use anyhow::{Result, ensure};
use m3_quant::fp8::Fp8;
use m3_quant::{Bytes, DType, Overwritten, Tensor, rotated};

/// Consecutive rows, stored in one way. A row is a step along dimension 0.
#[derive(Clone)]
pub enum Run {
    Stored(Tensor),
    /// Like q8_r, but rotated in groups of another size (1 for no rotation), or of a width that q8_r does not take.
    Int8 {
        codes: Bytes,
        scales: Tensor,
        group: usize,
    },
    /// The `scales` have a column for each `group` of columns, and a row for each row, or one for all.
    Fp8 {
        kind: Fp8,
        codes: Bytes,
        width: usize,
        scales: Tensor,
        group: usize,
    },
    /// Rows that the source left out because nothing reads them.
    Zeros(usize),
}

impl Run {
    pub fn rows(&self) -> usize {
        match self {
            Self::Stored(tensor) | Self::Int8 { scales: tensor, .. } => tensor.shape()[0],
            Self::Fp8 { codes, width, .. } => codes.len() / width,
            Self::Zeros(rows) => *rows,
        }
    }

    pub fn dtype(&self) -> Option<DType> {
        if let Self::Stored(tensor) = self { Some(tensor.dtype()) } else { None }
    }

    pub fn is_quantized(&self) -> bool {
        matches!(self, Self::Int8 { .. } | Self::Fp8 { .. }) || self.dtype().is_some_and(DType::is_quantized)
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        match self {
            Self::Stored(tensor) => Self::Stored(tensor.slice_rows(rows)),
            Self::Int8 { codes, scales, group } => {
                let width = codes.len() / self.rows();
                let codes = codes.slice(rows.start * width, rows.len() * width).expect("the rows are in bounds");
                Self::Int8 { codes, scales: scales.slice_rows(rows), group: *group }
            }
            &Self::Fp8 { kind, ref codes, width, ref scales, group } => {
                let codes = codes.slice(rows.start * width, rows.len() * width).expect("the rows are in bounds");
                let scales = if scales.shape()[0] == 1 { scales.clone() } else { scales.slice_rows(rows) };
                Self::Fp8 { kind, codes, width, scales, group }
            }
            Self::Zeros(_) => Self::Zeros(rows.len()),
        }
    }

    pub fn decode(&self, out: &mut [f32]) {
        match self {
            Self::Stored(tensor) => tensor.decode(out),
            Self::Int8 { codes, scales, group } => {
                let width = codes.len() / self.rows();
                for ((out, codes), scale) in out.chunks_mut(width).zip(codes.chunks(width)).zip(scales.to_f32()) {
                    rotated::dequantize(codes, scale, *group, out);
                }
            }
            Self::Fp8 { kind, codes, width, scales, group } => {
                let (values, across, scales) = (kind.values(), scales.shape()[1], scales.to_f32());
                out.iter_mut().zip(codes.iter()).for_each(|(out, &code)| *out = values[usize::from(code)]);
                for (row, scales) in out.chunks_mut(*width).zip(scales.chunks(across).cycle()) {
                    row.chunks_mut(*group)
                        .zip(scales)
                        .for_each(|(out, scale)| out.iter_mut().for_each(|it| *it *= scale));
                }
            }
            Self::Zeros(_) => out.fill(0.0),
        }
    }

    /// Fails if the rows' file has been written over.
    pub fn check(&self) -> Result<(), Overwritten> {
        match self {
            Self::Stored(tensor) => tensor.check(),
            Self::Int8 { codes, .. } | Self::Fp8 { codes, .. } => codes.check(),
            Self::Zeros(_) => Ok(()),
        }
    }

    /// Drops the rows' mapped pages from resident memory.
    pub fn release(&self) {
        match self {
            Self::Stored(tensor) => tensor.release(),
            Self::Int8 { codes, .. } | Self::Fp8 { codes, .. } => codes.release(),
            Self::Zeros(_) => {}
        }
    }
}

/// A tensor of at least one dimension, none of them zero.
#[derive(Clone)]
pub struct Rows {
    shape: Vec<usize>,
    runs: Vec<Run>,
}

impl Rows {
    /// `row_shape` is the shape without dimension 0.
    pub fn new(row_shape: &[usize], runs: Vec<Run>) -> Self {
        Self { shape: [&[runs.iter().map(Run::rows).sum()], row_shape].concat(), runs }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn len(&self) -> usize {
        self.shape[0]
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Values in a row.
    pub fn width(&self) -> usize {
        self.shape[1..].iter().product()
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.len() * self.width()];
        let mut rest = &mut values[..];
        for run in &self.runs {
            run.decode(rest.split_off_mut(..run.rows() * self.width()).expect("the runs make up the rows"));
        }
        values
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        let (mut runs, mut first) = (Vec::new(), 0);
        for run in &self.runs {
            let (start, end) = (rows.start.max(first), rows.end.min(first + run.rows()));
            if start < end {
                runs.push(run.slice(start - first..end - first));
            }
            first += run.rows();
        }
        Self::new(&self.shape[1..], runs)
    }

    pub fn then(mut self, other: Self) -> Result<Self> {
        ensure!(self.shape[1..] == other.shape[1..], "cannot join the shapes {:?} and {:?}", self.shape, other.shape);
        self.runs.extend(other.runs);
        Ok(Self::new(&other.shape[1..], self.runs))
    }

    /// Adds rows of zeros until there are `len` rows.
    pub fn padded(mut self, len: usize) -> Self {
        if len > self.len() {
            self.runs.push(Run::Zeros(len - self.len()));
            self.shape[0] = len;
        }
        self
    }

    /// The tensor, if it is stored whole in a type that the runtime reads.
    pub fn stored(&self) -> Option<&Tensor> {
        if let [Run::Stored(tensor)] = &self.runs[..] { Some(tensor) } else { None }
    }
}

impl From<Tensor> for Rows {
    fn from(tensor: Tensor) -> Self {
        Self { shape: tensor.shape().to_vec(), runs: vec![Run::Stored(tensor)] }
    }
}

/// Finite exactly when all the values are.
pub fn sum_of_squares(values: &[f32]) -> f64 {
    let (chunks, rest) = values.as_chunks::<16>();
    let mut sums = [0.0f32; 16];
    for chunk in chunks {
        sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += value * value);
    }
    let in_f64 = |values: &[f32]| values.iter().map(|&value| f64::from(value) * f64::from(value)).sum::<f64>();
    let sum = sums.into_iter().map(f64::from).sum::<f64>() + in_f64(rest);
    if sum.is_finite() { sum } else { in_f64(values) }
}
