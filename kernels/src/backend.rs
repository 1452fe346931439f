//! What a back end implements. Networks use it through [`Device`](crate::Device).

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use m3_quant::Tensor;
use serde::{Deserialize, Serialize};

use crate::ops::Op;
use crate::resource::Resource;
use crate::{Capabilities, Program, Queues, View};

/// The arithmetic of a back end. Sums, norms, RoPE, the residual stream and the values between ops are f32 in both.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema, strum::Display,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// 8-bit activations against quantized weights, an f16 KV cache, f16 tensor cores.
    #[default]
    Fast,
    /// Weights decoded to f32, f32 activations and KV cache: the reference's arithmetic.
    Exact,
}

/// What a processor can do at best, as measured.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Reading its memory.
    pub bytes_per_second: f64,
    /// A multiply-add counts as two. With matrix units, halves with f32 sums; without, f32 FMA.
    pub flops_per_second: f64,
}

/// A back end's own representation of a resource. Dropping it frees the resource.
pub type Storage = Box<dyn Any + Send + Sync>;

/// One in-order queue of work on one processor, used by one thread at a time.
///
/// `write` and [`Executable::run`] may return before their work is done; `read` and `finish` wait for all of it.
/// A resource is only ever used on the queue that allocated it.
pub trait Backend: Send + Sync {
    /// `cpu`, `cuda` or `wgpu`, for reports. Decisions come from [`capabilities`](Self::capabilities).
    fn name(&self) -> &'static str;

    /// The processor, in words for the user.
    fn description(&self) -> String;

    fn precision(&self) -> Precision;

    fn capabilities(&self) -> Capabilities;

    /// Whether work goes on while the host does something else. Then it pays to queue ahead.
    fn is_asynchronous(&self) -> bool {
        self.capabilities().queues != Queues::Immediate
    }

    /// The threads to which the host's work is held, if not all of them.
    fn pool(&self) -> Option<&rayon::ThreadPool> {
        None
    }

    /// Another queue on the same processor, for a second worker.
    fn fork(&self) -> Result<Arc<dyn Backend>>;

    /// The memory that can be allocated now, where that is known.
    fn free_bytes(&self) -> Result<Option<u64>>;

    /// The bytes that [`allocate`](Self::allocate) takes for a resource.
    fn footprint(&self, resource: &Resource) -> u64;

    /// The bytes that [`prepare`](Self::prepare) takes for a program. Looks at shapes only, never at storage.
    fn workspace(&self, program: &Program) -> u64;

    /// Matrices, tables and filters come with their `contents`. Buffers start as zeros. A cache starts undefined.
    /// A refusal for lack of memory is a message of [`m3_message::Kind::OutOfMemory`].
    fn allocate(&self, resource: &Resource, contents: Option<Tensor>) -> Result<Storage>;

    /// Fills a contiguous view.
    fn write(&self, view: &View, words: &[u32]) -> Result<()>;

    /// Reads a contiguous view.
    fn read(&self, view: &View, words: &mut [u32]) -> Result<()>;

    /// Makes a program ready to run, without changing any resource. The caller keeps the program, and so its
    /// resources, alive for longer than the result.
    fn prepare(&self, program: &Program) -> Result<Box<dyn Executable>>;

    /// Waits for all queued work.
    fn finish(&self) -> Result<()>;

    /// Measures the idle processor, in about a second.
    fn measure_limits(&self) -> Result<Limits>;

    /// Runs a program once, on an idle queue, and returns the seconds until it has finished.
    fn time(&self, program: &Program) -> Result<f64> {
        let mut executable = self.prepare(program)?;
        self.finish()?;
        let start = Instant::now();
        executable.run(program)?;
        self.finish()?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// Runs a program once, and returns the seconds of each op.
    fn time_each_op(&self, program: &Program) -> Result<Vec<f64>> {
        let alone = |op: &Op| {
            let mut alone = Program::new(program.workload());
            alone.push(op.clone());
            self.time(&alone)
        };
        program.ops().iter().map(alone).collect()
    }
}

/// A prepared program. It stays on the thread that prepared it.
pub trait Executable {
    /// Queues one run of `program`, which is the one that was prepared.
    fn run(&mut self, program: &Program) -> Result<()>;
}
