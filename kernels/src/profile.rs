//! Where the time goes: a back end that wraps another, and keeps a tally of each kind of op.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use m3_quant::Tensor;

use crate::ops::{Attention, Op};
use crate::resource::Resource;
use crate::{Backend, Capabilities, Executable, Limits, Precision, Program, Storage, View, Workload};

/// Work done, and the time that it took.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub calls: u64,
    pub seconds: f64,
    /// Of weights, as their file has them.
    pub bytes: u64,
    /// A multiply-add counts as two. Attention counts only the new tokens' keys, since positions are on the device.
    pub flops: u64,
}

impl Tally {
    pub fn add(&mut self, other: &Tally) {
        self.calls += other.calls;
        self.seconds += other.seconds;
        self.bytes += other.bytes;
        self.flops += other.flops;
    }
}

/// Ops that are alike enough to count together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    /// See [`Program::enter`].
    pub section: &'static str,
    pub workload: Workload,
    pub op: &'static str,
    pub shape: String,
}

/// One call's tally, with no time yet.
fn cost(op: &Op) -> (&'static str, String, Tally) {
    let (name, shape, bytes, products) = match op {
        Op::Linear(op) => {
            let matrices = || op.projections.iter().map(|projection| &projection.matrix);
            let outputs: usize = matrices().map(|matrix| matrix.outputs).sum();
            let bytes = matrices().map(|matrix| matrix.outputs * matrix.dtype.row_bytes(matrix.inputs)).sum();
            let shape = format!("{}x{} to {outputs} {}", op.input.rows, op.input.cols, op.projections[0].matrix.dtype);
            ("linear", shape, bytes, op.input.words() * outputs)
        }
        Op::Attention(op) => {
            let shape = format!("{} rows, {} heads of {}", op.qkv.rows, op.heads(), op.cache.head_dim);
            ("attention", shape, 0, op.output.words() * op.tokens() * if op.causal { 1 } else { 2 })
        }
        Op::Conv(op) => {
            let weights = op.filter.outputs * op.filter.taps * op.filter.inputs;
            let shape = format!("{} to {}, {} taps", op.filter.inputs, op.filter.outputs, op.filter.taps);
            ("conv", shape, weights * size_of::<f32>(), op.output.rows * weights)
        }
        Op::Sample(_) => ("sample", String::new(), 0, 0),
        _ => ("other", String::new(), 0, 0),
    };
    (name, shape, Tally { calls: 1, seconds: 0.0, bytes: bytes as u64, flops: 2 * products as u64 })
}

/// An op's kind and shape, in words.
pub(crate) fn describe(op: &Op) -> String {
    let (kind, shape, _) = cost(op);
    format!("{kind} {shape}")
}

/// The kind and the tally of each op.
fn costs(program: &Program) -> Vec<(Kind, Tally)> {
    let of = |(index, op)| {
        let (op, shape, tally) = cost(op);
        (Kind { section: program.section(index), workload: program.workload(), op, shape }, tally)
    };
    program.ops().iter().enumerate().map(of).collect()
}

/// Tallies from any number of queues.
#[derive(Default)]
pub struct Profile {
    /// Whether each op runs alone and is waited for. On a GPU that adds some microseconds to each.
    timed: bool,
    tallies: Mutex<BTreeMap<Kind, Tally>>,
    /// If not, the programs, to time afterwards.
    programs: Mutex<Vec<(Profiled, Program)>>,
}

impl Profile {
    /// Counts work, and leaves programs to run at full speed.
    pub fn counting() -> Arc<Self> {
        Arc::default()
    }

    pub fn timing() -> Arc<Self> {
        Arc::new(Self { timed: true, ..Self::default() })
    }

    /// The tallies since the last call. A counting profile keeps every program's buffers alive until then.
    pub fn take(&self) -> BTreeMap<Kind, Tally> {
        lock(&self.programs).clear();
        std::mem::take(&mut lock(&self.tallies))
    }

    /// Like [`take`](Self::take), with times for the products even of a counting profile. For those, each kind's ops
    /// run again as one program, so that they follow each other as closely as they did, over weights that are not in
    /// cache. That leaves nonsense in their buffers.
    pub fn take_with_times(&self) -> Result<BTreeMap<Kind, Tally>> {
        let programs = std::mem::take(&mut *lock(&self.programs));
        let mut tallies = self.take();
        for (kind, tally) in &mut tallies {
            // Causal attention would go on from positions that have run past its cache.
            let can_repeat =
                |op: &Op| matches!(op, Op::Linear(_) | Op::Conv(_) | Op::Attention(Attention { causal: false, .. }));
            for (queue, program) in &programs {
                let (mut alike, mut flops) = (Program::new(kind.workload), 0);
                for (op, (of_op, cost)) in program.ops().iter().zip(costs(program)) {
                    if of_op == *kind && can_repeat(op) {
                        flops += cost.flops;
                        alike.push(op.clone());
                    }
                }
                if flops > 0 {
                    tally.seconds = queue.inner.time(&alike)? * tally.flops as f64 / flops as f64;
                    break;
                }
            }
        }
        Ok(tallies)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone)]
pub(crate) struct Profiled {
    pub inner: Arc<dyn Backend>,
    pub profile: Arc<Profile>,
}

impl Backend for Profiled {
    fn name(&self) -> &'static str {
        self.inner.name()
    }

    fn description(&self) -> String {
        self.inner.description()
    }

    fn precision(&self) -> Precision {
        self.inner.precision()
    }

    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn fork(&self) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self { inner: self.inner.fork()?, ..self.clone() }))
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        self.inner.free_bytes()
    }

    fn footprint(&self, resource: &Resource) -> u64 {
        self.inner.footprint(resource)
    }

    fn workspace(&self, program: &Program) -> u64 {
        self.inner.workspace(program)
    }

    fn allocate(&self, resource: &Resource, contents: Option<Tensor>) -> Result<Storage> {
        self.inner.allocate(resource, contents)
    }

    fn write(&self, view: &View, words: &[u32]) -> Result<()> {
        self.inner.write(view, words)
    }

    fn read(&self, view: &View, words: &mut [u32]) -> Result<()> {
        self.inner.read(view, words)
    }

    fn prepare(&self, program: &Program) -> Result<Box<dyn Executable>> {
        let timed = self.profile.timed;
        if !timed {
            lock(&self.profile.programs).push((self.clone(), program.clone()));
        }
        let whole = (!timed).then(|| self.inner.prepare(program)).transpose()?;
        Ok(Box::new(Watched { whole, backend: self.clone(), costs: costs(program) }))
    }

    fn measure_limits(&self) -> Result<Limits> {
        self.inner.measure_limits()
    }

    fn finish(&self) -> Result<()> {
        self.inner.finish()
    }
}

struct Watched {
    /// None if each op is timed.
    whole: Option<Box<dyn Executable>>,
    backend: Profiled,
    costs: Vec<(Kind, Tally)>,
}

impl Executable for Watched {
    fn run(&mut self, program: &Program) -> Result<()> {
        match &mut self.whole {
            Some(whole) => whole.run(program)?,
            None => {
                let times = self.backend.inner.time_each_op(program)?;
                self.costs.iter_mut().zip(times).for_each(|((_, tally), seconds)| tally.seconds = seconds);
            }
        }
        let mut tallies = lock(&self.backend.profile.tallies);
        self.costs.iter().for_each(|(kind, tally)| tallies.entry(kind.clone()).or_default().add(tally));
        Ok(())
    }
}
