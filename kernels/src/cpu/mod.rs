//! The CPU back end: it walks a program's ops and spreads each over a pool of threads.

mod attention;
mod buffer;
mod cache;
mod conv;
mod gemm;
mod int8;
mod linear;
pub(crate) mod math;
mod packed;
mod probe;
mod qgemm;
mod rowwise;
mod sample;
mod simd;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use half::f16;
use m3_message::{Field, message};
use m3_quant::{DType, Tensor};
use rayon::{ThreadPool, ThreadPoolBuilder};

use self::buffer::{Buffer, Input, Output};
use self::cache::Heads;
use self::simd::Simd;
use crate::ops::Op;
use crate::resource::Resource;
use crate::{
    Accuracy, Arithmetic, Backend, Capabilities, Device, Executable, Limits, Operand, Precision, Program, Queues,
    Storage, View, Workload,
};

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct InstructionSet {
    name: &'static str,
    token: Token,
    /// Its sums are exact, so a processor can have a better one than its token implies, and give the same results.
    int8: int8::Kernel,
}

#[derive(Clone, Copy)]
enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon),
    Portable(simd::Portable),
}

/// Evaluates an expression with `$simd` bound to an instruction set's token.
macro_rules! with_simd {
    ($set:expr, |$simd:ident| $body:expr) => {
        match $set.token {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Token::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            Token::Neon($simd) => $body,
            Token::Portable($simd) => $body,
        }
    };
}

/// Evaluates an expression with `$cell` standing for the type in which a cache is kept.
macro_rules! with_cell {
    ($quantized:expr, $precision:expr, |$cell:ident| $body:expr) => {
        match ($quantized, $precision) {
            (true, _) => with_cell!($cell = i8, $body),
            (false, Precision::Fast) => with_cell!($cell = f16, $body),
            (false, Precision::Exact) => with_cell!($cell = f32, $body),
        }
    };
    ($cell:ident = $type:ty, $body:expr) => {{
        type $cell = $type;
        $body
    }};
}

impl InstructionSet {
    /// All that this processor has, the fastest first.
    pub fn available() -> Vec<Self> {
        use int8::Kernel;
        let sets = [
            #[cfg(target_arch = "x86_64")]
            ("avx512", simd::Avx512::detect().map(Token::Avx512), Kernel::avx512_vnni()),
            #[cfg(target_arch = "x86_64")]
            ("avx-vnni", simd::Avx2::detect().map(Token::Avx2), Kernel::avx_vnni()),
            #[cfg(target_arch = "x86_64")]
            ("avx512bw", simd::Avx2::detect().map(Token::Avx2), Kernel::avx512bw()),
            #[cfg(target_arch = "x86_64")]
            ("avx2", simd::Avx2::detect().map(Token::Avx2), Kernel::avx2()),
            #[cfg(target_arch = "aarch64")]
            ("i8mm", simd::Neon::detect().map(Token::Neon), Kernel::smmla()),
            #[cfg(target_arch = "aarch64")]
            ("neon", simd::Neon::detect().map(Token::Neon), Kernel::sdot()),
            ("portable", Some(Token::Portable(simd::Portable)), Some(Kernel::PORTABLE)),
        ];
        sets.into_iter().filter_map(|(name, token, int8)| Some(Self { name, token: token?, int8: int8? })).collect()
    }

    /// The one that `M3_ISA` names, or else the fastest.
    pub fn chosen() -> Result<Self> {
        let available = Self::available();
        let Some(name) = std::env::var_os("M3_ISA").filter(|name| !name.is_empty()) else { return Ok(available[0]) };
        let names: Vec<String> = available.iter().map(Self::to_string).collect();
        let index = names.iter().position(|known| name.eq_ignore_ascii_case(known));
        let index = index.with_context(|| format!("M3_ISA is {name:?}; this processor has {}", names.join(", ")))?;
        Ok(available[index])
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

fn pool(threads: Option<usize>) -> Result<ThreadPool> {
    let pool = ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).build();
    Ok(pool.map_err(|cause| {
        message!(Backend, format!("cannot start the threads: {cause}; try a lower "), Field::Threads)
    })?)
}

/// Opens the CPU, with `threads` threads or one for each core.
pub fn open(set: InstructionSet, precision: Precision, threads: Option<usize>) -> Result<Device> {
    let pool = Arc::new(pool(threads)?);
    Ok(with_simd!(set, |simd| Device::new(Arc::new(Cpu { simd, set, precision, pool }))))
}

#[derive(Clone)]
struct Cpu<S> {
    simd: S,
    set: InstructionSet,
    precision: Precision,
    pool: Arc<ThreadPool>,
}

impl<S: Simd> Backend for Cpu<S> {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn description(&self) -> String {
        let threads = self.pool.current_num_threads();
        format!("the CPU ({}, {threads} thread{})", self.set, if threads == 1 { "" } else { "s" })
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn capabilities(&self) -> Capabilities {
        let (products, accuracy) = match self.precision {
            Precision::Fast => (Operand::Int8, Accuracy::INT8),
            Precision::Exact => (Operand::F32, Accuracy::F32),
        };
        Capabilities {
            largest_buffer: isize::MAX as u64,
            spare_bytes: 0,
            uses_host_memory: true,
            queues: Queues::Immediate,
            arithmetic: Arithmetic {
                step_products: products,
                bulk_products: products,
                emulates_matrix_units: false,
                int8_is_faster: true,
            },
            accuracy,
        }
    }

    fn pool(&self) -> Option<&ThreadPool> {
        Some(&self.pool)
    }

    fn fork(&self) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.clone()))
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        Ok(crate::host::available_bytes())
    }

    fn footprint(&self, resource: &Resource) -> u64 {
        let bytes = match *resource {
            Resource::Buffer { words } => words * size_of::<f32>(),
            Resource::Matrix { dtype: DType::Q8R, outputs, inputs } => {
                int8::Weights::bytes(self.set.int8, outputs, inputs)
            }
            Resource::Matrix { dtype, outputs, inputs } if linear::is_integer(dtype, self.precision) => {
                packed::Layout::new(dtype, outputs, inputs).bytes()
            }
            Resource::Matrix { dtype, outputs: rows, inputs: width } | Resource::Table { dtype, rows, width } => {
                rows * dtype.row_bytes(width)
            }
            Resource::Filter { outputs, taps, inputs } => {
                outputs.next_multiple_of(S::TILE_COLS) * taps * inputs * size_of::<f32>()
            }
            Resource::Cache { cells, heads, head_dim, quantized } => {
                with_cell!(quantized, self.precision, |C| heads * Heads::<C>::head_bytes(cells, head_dim, S::TILE_COLS))
            }
        };
        bytes as u64
    }

    fn workspace(&self, program: &Program) -> u64 {
        let needs = program.ops().iter().map(|op| match op {
            Op::Linear(op) => linear::staging_bytes(op, self.precision),
            _ => [0; 3],
        });
        needs.fold([0; 3], |most, need| std::array::from_fn(|i| most[i].max(need[i]))).iter().sum::<usize>() as u64
    }

    fn allocate(&self, resource: &Resource, contents: Option<Tensor>) -> Result<Storage> {
        let contents = || contents.context("weights were allocated without their contents");
        Ok(match *resource {
            Resource::Buffer { words } => Box::new(Buffer::new(words)),
            Resource::Matrix { dtype: DType::Q8R, .. } => {
                let tensor = contents()?;
                Box::new(self.pool.install(|| int8::Weights::pack(self.set.int8, &tensor))?)
            }
            Resource::Matrix { .. } => Box::new(packed::Weights::new(contents()?)),
            Resource::Table { .. } => Box::new(contents()?),
            Resource::Filter { .. } => {
                let filter = contents()?;
                Box::new(self.pool.install(|| conv::Panels::new::<S>(&filter)))
            }
            Resource::Cache { cells, heads, head_dim, quantized } => {
                with_cell!(quantized, self.precision, |C| Box::new(Heads::<C>::new(
                    cells,
                    heads,
                    head_dim,
                    S::TILE_COLS
                )))
            }
        })
    }

    fn write(&self, view: &View, words: &[u32]) -> Result<()> {
        Output::new(view).all().copy_from_slice(bytemuck::cast_slice(words));
        Ok(())
    }

    fn read(&self, view: &View, words: &mut [u32]) -> Result<()> {
        words.copy_from_slice(bytemuck::cast_slice(Input::new(view).all()));
        Ok(())
    }

    fn prepare(&self, _program: &Program) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Walker::new(self)))
    }

    fn measure_limits(&self) -> Result<Limits> {
        probe::measure_limits(self.simd, &self.pool)
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }

    fn time_each_op(&self, program: &Program) -> Result<Vec<f64>> {
        let mut walker = Walker::new(self);
        let time = |op| {
            let start = Instant::now();
            walker.run_op(op, program.workload()).map(|()| start.elapsed().as_secs_f64())
        };
        self.pool.install(|| program.ops().iter().map(time).collect())
    }
}

struct Walker<S> {
    cpu: Cpu<S>,
    staging: linear::Staging,
}

impl<S: Simd> Executable for Walker<S> {
    fn run(&mut self, program: &Program) -> Result<()> {
        self.cpu.pool.clone().install(|| program.ops().iter().try_for_each(|op| self.run_op(op, program.workload())))
    }
}

impl<S: Simd> Walker<S> {
    fn new(cpu: &Cpu<S>) -> Self {
        Self { cpu: cpu.clone(), staging: linear::Staging::default() }
    }

    fn run_op(&mut self, op: &Op, workload: Workload) -> Result<()> {
        let Cpu { simd, set, precision, .. } = self.cpu;
        match op {
            Op::Linear(op) => linear::run(simd, set.int8, op, workload, precision, &mut self.staging)?,
            Op::Normalize(op) => rowwise::normalize(simd, op),
            Op::Gate(op) => rowwise::gate(simd, op),
            Op::Activate(op) => rowwise::activate(simd, op),
            Op::Attention(op) => with_cell!(op.cache.quantized, precision, |C| attention::run::<S, C>(simd, op)),
            Op::Conv(op) => conv::run(simd, op),
            Op::Embed(op) => rowwise::embed(op),
            Op::Gather(op) => rowwise::gather(op),
            Op::Blend(op) => rowwise::blend(op),
            Op::Sample(op) => sample::run(op),
            Op::Record(op) => rowwise::record(op),
            Op::Correlate(op) => rowwise::correlate(simd, op),
            Op::Increment(op) => rowwise::increment(op),
            Op::CopyCache(op) => with_cell!(op.from.quantized, precision, |C| cache::copy::<C>(op)),
        }
        Ok(())
    }
}
