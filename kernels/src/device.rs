//! A back end as networks see it: typed allocation, transfers, and an account of memory.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use m3_message::{Field, message};
use m3_quant::{DType, Tensor};
use rayon::prelude::*;

use crate::moments::{Moments, Tallies};
use crate::ops::MAX_INT8_INPUTS;
use crate::profile::{Profile, Profiled};
use crate::resource::{Handle, Resource};
use crate::{Backend, Cache, Executable, Filter, Matrix, Pace, Precision, Program, Table, View};

#[derive(Default)]
struct Account {
    live: AtomicU64,
    peak: AtomicU64,
}

/// Bytes that count against an account until dropped.
pub(crate) struct Charge {
    account: Arc<Account>,
    bytes: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.live.fetch_sub(self.bytes, Relaxed);
    }
}

/// One queue of work. Clones are the same queue.
#[derive(Clone)]
pub struct Device {
    backend: Arc<dyn Backend>,
    account: Arc<Account>,
    dry: bool,
    moments: Option<Arc<Moments>>,
    pace: Option<Pace>,
}

impl Device {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, account: Arc::default(), dry: false, moments: None, pace: None }
    }

    pub fn with_pace(self, pace: Option<Pace>) -> Self {
        Self { pace, ..self }
    }

    /// If whoever opened it has had it measured.
    pub fn pace(&self) -> Option<Pace> {
        self.pace
    }

    /// A second queue on the same processor, with the same account of memory.
    pub fn fork(&self) -> Result<Self> {
        Ok(Self { backend: self.backend.fork()?, ..self.clone() })
    }

    /// A stand-in that counts memory but allocates and computes nothing, so that a memory plan comes from the very
    /// code that loads the model.
    pub fn dry_run(&self) -> Self {
        let moments = self.is_observed().then(Arc::default);
        Self { account: Arc::default(), dry: true, moments, ..self.clone() }
    }

    pub fn is_dry(&self) -> bool {
        self.dry
    }

    /// The same queue, with its work tallied in `profile`.
    pub fn profiled(&self, profile: &Arc<Profile>) -> Self {
        Self { backend: Arc::new(Profiled { inner: self.backend.clone(), profile: profile.clone() }), ..self.clone() }
    }

    /// The same queue, with its products' inputs summed in `moments`.
    pub fn observed(&self, moments: &Arc<Moments>) -> Self {
        Self { moments: Some(moments.clone()), ..self.clone() }
    }

    /// Whether its products' inputs are being summed, so that none may be skipped.
    pub fn is_observed(&self) -> bool {
        self.moments.is_some()
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub(crate) fn queue(&self) -> Arc<dyn Backend> {
        self.backend.clone()
    }

    pub fn precision(&self) -> Precision {
        self.backend.precision()
    }

    /// The bytes allocated now, by this device and its forks.
    pub fn live_bytes(&self) -> u64 {
        self.account.live.load(Relaxed)
    }

    /// The highest that [`live_bytes`](Self::live_bytes) has been.
    pub fn peak_bytes(&self) -> u64 {
        self.account.peak.load(Relaxed)
    }

    fn charge(&self, bytes: u64) -> Charge {
        let live = self.account.live.fetch_add(bytes, Relaxed) + bytes;
        self.account.peak.fetch_max(live, Relaxed);
        Charge { account: self.account.clone(), bytes }
    }

    fn allocate(&self, resource: Resource, contents: impl FnOnce() -> Option<Tensor>) -> Result<Handle> {
        let bytes = self.backend.footprint(&resource);
        if self.dry {
            return Ok(Handle::new(resource, Box::new(()), self.charge(bytes)));
        }
        let largest = self.backend.capabilities().largest_buffer;
        if bytes > largest && matches!(resource, Resource::Buffer { .. }) {
            let processor = self.backend.description();
            bail!(message!(
                OutOfMemory,
                format!(
                    "{processor} is out of memory: one buffer needs {bytes} bytes, and it holds none over {largest}"
                ),
                "; choose a smaller variant or a shorter ",
                Field::Duration
            ));
        }
        Ok(Handle::new(resource, self.backend.allocate(&resource, contents())?, self.charge(bytes)))
    }

    /// A buffer of zeros.
    pub fn buffer(&self, rows: usize, cols: usize) -> Result<View> {
        assert!(rows > 0 && cols > 0, "an empty buffer");
        let buffer = self.allocate(Resource::Buffer { words: rows * cols }, || None)?;
        Ok(View { buffer, offset: 0, rows, cols, stride: cols })
    }

    /// A buffer that holds `values`, in rows of `cols` words.
    pub fn upload<T: Pod>(&self, values: &[T], cols: usize) -> Result<View> {
        let view = self.buffer(size_of_val(values) / size_of::<u32>() / cols, cols)?;
        self.write(&view, values)?;
        Ok(view)
    }

    /// A buffer whose `values` take work to compute, which a dry run skips.
    pub fn derived_buffer(&self, rows: usize, cols: usize, values: impl FnOnce() -> Vec<f32>) -> Result<View> {
        if self.dry { self.buffer(rows, cols) } else { self.upload(&values(), cols) }
    }

    /// A matrix from a tensor `[outputs, inputs]`, for the precision's own arithmetic. That decodes q8_r to floats.
    pub fn matrix(&self, tensor: Tensor) -> Result<Matrix> {
        let dtype = match (tensor.dtype(), self.precision()) {
            (DType::Q8R, Precision::Fast) => DType::F16,
            (DType::Q8R, Precision::Exact) => DType::F32,
            (dtype, _) => dtype,
        };
        self.matrix_as(dtype, tensor)
    }

    /// A q8_r matrix from a tensor of any type, for [int8 arithmetic](crate::ops::Linear).
    pub fn int8_matrix(&self, tensor: Tensor) -> Result<Matrix> {
        let [_, inputs] = two_dimensions(&tensor);
        let too_wide = || format!("a layer has {inputs} inputs, and int8 takes up to {MAX_INT8_INPUTS}; use ");
        ensure!(inputs <= MAX_INT8_INPUTS, message!(Invalid, too_wide(), (Field::DitArithmetic, "stored")));
        self.matrix_as(DType::Q8R, tensor)
    }

    fn matrix_as(&self, dtype: DType, tensor: Tensor) -> Result<Matrix> {
        let [outputs, inputs] = two_dimensions(&tensor);
        self.matrix_from(dtype, outputs, inputs, || match self.backend.pool() {
            _ if dtype == tensor.dtype() => tensor,
            Some(pool) => pool.install(|| convert(&tensor, dtype)),
            None => convert(&tensor, dtype),
        })
    }

    /// An f32 matrix whose `values` take work to compute, which a dry run skips.
    pub fn derived_matrix(&self, outputs: usize, inputs: usize, values: impl FnOnce() -> Vec<f32>) -> Result<Matrix> {
        self.matrix_from(DType::F32, outputs, inputs, || Tensor::from_f32(&[outputs, inputs], &values()))
    }

    fn matrix_from(&self, dtype: DType, outputs: usize, inputs: usize, get: impl FnOnce() -> Tensor) -> Result<Matrix> {
        ensure!(inputs.is_multiple_of(32), "a layer has {inputs} inputs; m3 runs widths that are multiples of 32");
        let handle = self.allocate(Resource::Matrix { dtype, outputs, inputs }, || Some(get()))?;
        Ok(Matrix { handle, name: None, dtype, outputs, inputs })
    }

    /// A table from a tensor `[rows, width]`.
    pub fn table(&self, tensor: Tensor) -> Result<Table> {
        let dtype = tensor.dtype();
        let [rows, width] = two_dimensions(&tensor);
        let handle = self.allocate(Resource::Table { dtype, rows, width }, || Some(tensor))?;
        Ok(Table { handle, dtype, rows, width })
    }

    /// A filter of `shape` `[outputs, taps, inputs]`. A dry run does not compute the `values`.
    pub fn filter(&self, shape: [usize; 3], values: impl FnOnce() -> Vec<f32>) -> Result<Filter> {
        let [outputs, taps, inputs] = shape;
        let contents = || Some(Tensor::from_f32(&shape, &values()));
        let handle = self.allocate(Resource::Filter { outputs, taps, inputs }, contents)?;
        Ok(Filter { handle, outputs, taps, inputs })
    }

    pub fn cache(&self, cells: usize, heads: usize, head_dim: usize, quantized: bool) -> Result<Cache> {
        ensure!(
            matches!(head_dim, 32 | 64 | 128 | 256),
            "the model has attention heads of {head_dim} values; m3 runs heads of 32, 64, 128 or 256"
        );
        let handle = self.allocate(Resource::Cache { cells, heads, head_dim, quantized }, || None)?;
        Ok(Cache { handle, cells, heads, head_dim, quantized })
    }

    /// Fills a contiguous view, in order with the queued work.
    pub fn write<T: Pod>(&self, view: &View, values: &[T]) -> Result<()> {
        let words = bytemuck::cast_slice(values);
        assert!(view.is_contiguous() && view.words() == words.len(), "{} words for {}", words.len(), view.words());
        if self.dry { Ok(()) } else { self.backend.write(view, words) }
    }

    /// Waits for the queued work, then reads a contiguous view.
    pub fn read<T: Pod>(&self, view: &View) -> Result<Vec<T>> {
        assert!(view.is_contiguous(), "a strided read");
        let mut values = vec![T::zeroed(); view.words() * size_of::<u32>() / size_of::<T>()];
        if !self.dry {
            self.backend.read(view, bytemuck::cast_slice_mut(&mut values))?;
        }
        Ok(values)
    }

    pub fn prepare(&self, program: Program) -> Result<Prepared> {
        let (program, tallies) = match &self.moments {
            Some(moments) => moments.observe(self, &program)?,
            None => (program, Vec::new()),
        };
        let executable = (!self.dry).then(|| self.backend.prepare(&program)).transpose()?;
        Ok(Prepared { executable, _charge: self.charge(self.backend.workspace(&program)), program, tallies })
    }

    /// Prepares a program, runs it once and waits for it.
    pub fn run_once(&self, program: Program) -> Result<()> {
        let mut prepared = self.prepare(program)?;
        prepared.run()?;
        self.finish()
    }

    /// Waits for the queued work.
    pub fn finish(&self) -> Result<()> {
        if self.dry { Ok(()) } else { self.backend.finish() }
    }
}

fn two_dimensions(tensor: &Tensor) -> [usize; 2] {
    tensor.shape().try_into().expect("a tensor of two dimensions")
}

/// The same matrix in another type. It works in parallel, a few rows at a time, and releases the original's pages.
fn convert(tensor: &Tensor, dtype: DType) -> Tensor {
    const ROWS: usize = 8;
    let [rows, cols] = two_dimensions(tensor);
    let mut bytes = vec![0; Tensor::size_of(dtype, tensor.shape()).expect("a width that suits the type")];
    let pieces = bytes[..rows * dtype.row_bytes(cols)].par_chunks_mut(ROWS * dtype.row_bytes(cols)).enumerate();
    let scales = pieces.flat_map_iter(|(index, bytes)| {
        let piece = tensor.slice_rows(index * ROWS..rows.min((index + 1) * ROWS));
        let piece = Tensor::encode(dtype, piece.shape(), &piece.to_f32());
        bytes.copy_from_slice(piece.bytes());
        piece.scale_bytes().to_vec()
    });
    let scales: Vec<u8> = scales.collect();
    bytes[rows * dtype.row_bytes(cols)..].copy_from_slice(&scales);
    tensor.release();
    Tensor::from_bytes(dtype, tensor.shape(), bytes).expect("as many bytes as the shape needs")
}

/// A program that is ready to run.
pub struct Prepared {
    // Declared first, so that it is dropped before the resources that it points into.
    executable: Option<Box<dyn Executable>>,
    program: Program,
    tallies: Tallies,
    _charge: Charge,
}

impl Prepared {
    /// Queues one run.
    pub fn run(&mut self) -> Result<()> {
        self.tallies.iter().for_each(|(running, rows)| running.count(*rows));
        self.executable.as_mut().map_or(Ok(()), |executable| executable.run(&self.program))
    }

    pub fn program(&self) -> &Program {
        &self.program
    }
}
