//! The second moments of each named matrix's inputs: what calibration measures.
//!
//! An [observed](crate::Device::observed) device follows each product with a [`Correlate`], so the sums stay on the
//! device until they are [collected](Moments::collect).

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use m3_quant::moments::{self, RUN, triangle};

use crate::ops::{Attention, Correlate, Linear, Normalize, Op};
use crate::{Backend, Device, Program, View};

/// The matrices that read one input.
pub type Names = Vec<Arc<str>>;

/// What has been seen of one input.
pub struct Total {
    pub columns: usize,
    pub samples: f64,
    /// In the layout of [`m3_quant::moments`].
    pub sums: Vec<f32>,
}

/// One input's sums on a device.
pub(crate) struct Running {
    backend: Arc<dyn Backend>,
    columns: usize,
    sums: View,
    rows: AtomicUsize,
}

/// The rows that one run of a program adds to each input's sums.
pub(crate) type Tallies = Vec<(Arc<Running>, usize)>;

/// Sums from any number of queues.
#[derive(Default)]
pub struct Moments(Mutex<BTreeMap<Names, Arc<Running>>>);

impl Moments {
    fn running(&self) -> MutexGuard<'_, BTreeMap<Names, Arc<Running>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds what has been summed to `totals`, times `weight`, and frees it on the devices.
    ///
    /// # Panics
    /// If a program that adds to the sums is still prepared.
    pub fn collect(&self, weight: f32, totals: &mut BTreeMap<Names, Total>) -> Result<()> {
        for (names, running) in std::mem::take(&mut *self.running()) {
            let Running { backend, columns, sums, rows } = Arc::into_inner(running).expect("no program is left");
            let (mut values, rows) = (vec![0.0f32; sums.words()], rows.into_inner());
            if rows > 0 {
                backend.read(&sums, bytemuck::cast_slice_mut(&mut values))?;
                let empty = || Total { columns, samples: 0.0, sums: vec![0.0; moments::len(columns)] };
                let total = totals.entry(names).or_insert_with(empty);
                total.samples += f64::from(weight) * rows as f64;
                total.sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        Ok(())
    }

    /// The same program with the ops that observe it.
    pub(crate) fn observe(&self, device: &Device, program: &Program) -> Result<(Program, Tallies)> {
        let normed_words =
            |op: &Op| if let Op::Linear(Linear { input, norm: Some(_), .. }) = op { input.words() } else { 1 };
        let normed = device.buffer(1, program.ops().iter().map(normed_words).max().unwrap_or(1))?;
        let (mut observed, mut tallies) = (Program::new(program.workload()), Vec::new());
        for (index, op) in program.ops().iter().enumerate() {
            observed.enter(program.section(index));
            // An output now has two readers, so it must be written.
            observed.push(match op.clone() {
                Op::Linear(op) => Linear { transient: false, ..op }.into(),
                Op::Attention(op) => Attention { transient: false, ..op }.into(),
                other => other,
            });
            let Op::Linear(Linear { input, norm, projections, .. }) = op else { continue };
            let mut names = Names::from_iter(projections.iter().filter_map(|it| it.matrix.name.clone()));
            names.dedup();
            if names.is_empty() {
                continue;
            }
            let (running, mut input) = (self.sums_for(device, names, input.cols)?, input.clone());
            if let Some(norm) = norm.clone() {
                let output = normed.reshape(input.rows, input.cols);
                observed.push(Normalize { input: std::mem::replace(&mut input, output.clone()), norm, output });
            }
            tallies.push((running.clone(), input.rows));
            observed.push(Correlate { input, sums: running.sums.clone() });
        }
        Ok((observed, tallies))
    }

    fn sums_for(&self, device: &Device, names: Names, columns: usize) -> Result<Arc<Running>> {
        let mut all = self.running();
        if let Some(running) = all.get(&names) {
            return Ok(running.clone());
        }
        let sums = device.buffer(columns.div_ceil(RUN), triangle(columns.min(RUN)))?;
        let running = Running { backend: device.queue(), columns, sums, rows: 0.into() };
        Ok(all.entry(names).or_insert(running.into()).clone())
    }
}

impl Running {
    pub fn count(&self, rows: usize) {
        self.rows.fetch_add(rows, Relaxed);
    }
}
