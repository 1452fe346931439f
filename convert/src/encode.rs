//! Writes one GGUF in one pass: while a batch of rows is hashed and written, all other threads encode the next.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use m3_files::atomic::AtomicFile;
use m3_model::lora::{Delta, Deltas};
use m3_model::rows::{Rows, Run, sum_of_squares};
use m3_model::source::Tensors;
use m3_model::{Event, Listener};
use m3_quant::gguf::ALIGNMENT;
use m3_quant::{DType, Tensor, feedback};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::importance::{Guide, Importance};
use crate::plan::{PlannedFile, PlannedTensor};

/// Values in a piece: few enough to stay in a core's cache through decoding, merging, encoding and measuring.
const PIECE: usize = 1 << 16;

/// Pieces in a batch. Two batches are in memory at once, 128 MB of f32 at most.
const BATCH: usize = 256;

/// Sums of squares, from which the errors and norms in the report come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Energy {
    /// Of the values stored as each type, and of the errors in storing them.
    pub by_type: BTreeMap<String, [f64; 2]>,
    /// Of each adapter's delta.
    pub deltas: Vec<f64>,
}

impl Energy {
    /// For each type that lost anything, as a share of its values' RMS.
    pub fn rms_errors(&self) -> BTreeMap<String, f64> {
        let lossy = self.by_type.iter().filter(|(_, [_, error])| *error > 0.0);
        lossy.map(|(dtype, [signal, error])| (dtype.clone(), (error / signal).sqrt())).collect()
    }

    fn add(&mut self, other: &Self) {
        for (dtype, [signal, error]) in &other.by_type {
            let sums = self.by_type.entry(dtype.clone()).or_default();
            *sums = [sums[0] + signal, sums[1] + error];
        }
        self.deltas.resize(other.deltas.len(), 0.0);
        self.deltas.iter_mut().zip(&other.deltas).for_each(|(sum, more)| *sum += more);
    }
}

/// What is known of a finished file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub sha256: String,
    pub energy: Energy,
}

/// Some rows of one tensor.
struct Piece<'a> {
    tensor: &'a PlannedTensor,
    guide: Arc<Guide>,
    /// For each adapter.
    deltas: Arc<[Option<Delta>]>,
    first_row: usize,
    run: Run,
}

/// A thread's buffers.
#[derive(Default)]
struct Scratch {
    values: Vec<f32>,
    other: Vec<f32>,
    /// The values before any adapter.
    base: Vec<f32>,
}

pub fn write_file(
    path: &Path,
    plan: &PlannedFile,
    tensors: &Tensors,
    adapters: &[Deltas],
    importance: &Importance,
    listener: Listener,
) -> Result<Receipt> {
    let cannot_write = || format!("cannot write {}", plan.name);
    let mut file = BufWriter::with_capacity(1 << 20, AtomicFile::create(path)?);
    let (mut hasher, mut energy) = (Sha256::new(), Energy::default());
    let mut pieces = plan.tensors.iter().flat_map(|tensor| match importance.guide(tensor) {
        Ok(guide) => Vec::from_iter(pieces(tensor, guide.into(), &tensors[&tensor.name], adapters).map(Ok)),
        Err(error) => vec![Err(error)],
    });
    let mut ready = vec![plan.header.clone()];
    // Of the tensor under way: the bytes so far, and any scales, which follow all its codes.
    let (mut len, mut scales) = (0, Vec::new());
    while !ready.is_empty() {
        let batch = pieces.by_ref().take(BATCH).collect::<Result<Vec<_>>>()?;
        let write = || {
            ready.iter().try_for_each(|bytes| {
                hasher.update(bytes);
                file.write_all(bytes)
            })
        };
        let encode = || batch.par_iter().map_init(Scratch::default, |scratch, piece| piece.encode(scratch)).collect();
        let (written, encoded): (_, Vec<_>) = rayon::join(write, encode);
        written.with_context(cannot_write)?;
        listener(Event::Advance {
            file: plan.name.clone(),
            bytes: ready.drain(..).map(|bytes| bytes.len() as u64).sum(),
        });
        for (piece, result) in batch.iter().zip(encoded) {
            let (stored, more) = result.with_context(|| format!("{} of the {}", piece.tensor.name, plan.component))?;
            let mut bytes = stored.bytes().to_vec();
            len += bytes.len();
            scales.extend(stored.scale_bytes());
            if piece.first_row + piece.run.rows() == piece.tensor.shape[0] {
                bytes.resize(bytes.len() + len.next_multiple_of(ALIGNMENT) - len, 0);
                scales.resize(scales.len().next_multiple_of(ALIGNMENT), 0);
                bytes.append(&mut scales);
                len = 0;
            }
            piece.run.release();
            energy.add(&more);
            ready.push(bytes);
        }
    }
    file.into_inner().map_err(|failure| failure.into_error()).with_context(cannot_write)?.commit()?;
    Ok(Receipt { sha256: hex::encode(hasher.finalize()), energy })
}

fn pieces<'a>(
    tensor: &'a PlannedTensor,
    guide: Arc<Guide>,
    rows: &'a Rows,
    adapters: &[Deltas],
) -> impl Iterator<Item = Piece<'a>> + use<'a> {
    let delta = |adapter: &Deltas| Some(adapter.delta(tensor.component, &tensor.name)?.against(|| Some(rows.to_f32())));
    let deltas = Arc::from_iter(adapters.iter().map(delta));
    let step = PIECE.div_ceil(tensor.shape[1..].iter().product());
    let step = if let Guide::Feedback(_) = *guide { step.next_multiple_of(feedback::ROWS) } else { step };
    let runs = rows
        .runs()
        .iter()
        .flat_map(move |run| (0..run.rows()).step_by(step).map(move |row| run.slice(row..run.rows().min(row + step))));
    runs.scan(0, move |next_row, run| {
        let first_row = std::mem::replace(next_row, *next_row + run.rows());
        Some(Piece { tensor, guide: guide.clone(), deltas: deltas.clone(), first_row, run })
    })
}

impl Piece<'_> {
    fn encode(&self, Scratch { values, other, base }: &mut Scratch) -> Result<(Tensor, Energy)> {
        let PlannedTensor { name, shape, dtype, .. } = self.tensor;
        let (rows, width) = (self.first_row..self.first_row + self.run.rows(), shape[1..].iter().product::<usize>());
        values.resize(rows.len() * width, 0.0);
        other.resize(values.len(), 0.0);
        self.run.decode(values);

        if self.deltas.iter().any(Option::is_some) {
            base.clone_from(values);
        }
        let mut energy = Energy { deltas: vec![0.0; self.deltas.len()], ..Energy::default() };
        for (delta, sum) in self.deltas.iter().zip(&mut energy.deltas) {
            if let Some(delta) = delta {
                delta.compute(rows.clone(), base, other);
                *sum = sum_of_squares(other);
                values.iter_mut().zip(&*other).for_each(|(value, delta)| *value += delta);
            }
        }
        let signal = sum_of_squares(values);
        ensure!(signal.is_finite(), "it holds NaN or infinity, so the source is damaged; download it again");

        let stored = match &self.run {
            // Quantizing twice would only add error.
            Run::Stored(stored) if stored.dtype() == *dtype && energy.deltas.iter().all(|&sum| sum == 0.0) => {
                stored.clone()
            }
            _ => self.guide.encode(*dtype, &[rows.len(), width], values),
        };
        if *dtype != DType::F32 {
            stored.decode(other);
            other.iter_mut().zip(&*values).for_each(|(decoded, value)| *decoded -= value);
            let error = sum_of_squares(other);
            energy.by_type.insert(dtype.to_string(), [signal, error]);
            // Rounding loses far less than this; values too small for any scale lose everything, and harmlessly.
            let fits = error <= 0.1 * signal || error < 1.0;
            ensure!(fits, "its values are too large for {dtype}; add --keep-type '{name}=f32'");
        }
        Ok((stored, energy))
    }
}
