//! One op of a real program as a case: the same shapes, types and layout, and so the same kernels, on seeded values,
//! against the CPU. It can be sent to another process.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use m3_quant::DType;
use serde::{Deserialize, Serialize};

use super::{Bench, Case, agree, widen};
use crate::cpu::{self, InstructionSet};
use crate::ops::*;
use crate::resource::{Handle, Outline, Resource};
use crate::{Device, Precision, View, Workload, random};

/// It tells a wrong kernel from a right one. The other cases hold a back end to its accuracy.
const NEEDED_DB: f64 = 25.0;
/// Attention runs this often, where its cache has room, so that a step's one token has others to attend to.
const PASSES: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Excerpt {
    name: String,
    /// Those that it is there to try, as its back end numbers them.
    pub shaders: Vec<u64>,
    workload: Workload,
    op: Op,
}

impl Excerpt {
    /// `section` names the network that the op is of.
    pub fn new(section: &str, workload: Workload, op: Op, shaders: Vec<u64>) -> Self {
        let name = format!("the model's {section} {}", crate::profile::describe(&op));
        Self { name: Vec::from_iter(name.split_whitespace()).join(" "), shaders, workload, op }
    }

    pub fn into_case(self) -> Case {
        Case::new(self.name.clone(), move |bench| {
            let values = self.run(bench)?;
            let cpu = cpu::open(InstructionSet::chosen()?, Precision::Exact, None)?;
            let reference = self.run(&Bench::on(&cpu))?;
            if !matches!(self.op, Op::Sample(_) | Op::Increment(_) | Op::Gather(_) | Op::Record(_)) {
                return agree(&widen(&reference), &values, NEEDED_DB);
            }
            let [reference, values] = [&reference, &values].map(|words| bytemuck::cast_slice::<f32, u32>(words));
            ensure!(reference == values, "its words are not the CPU's");
            Ok(f64::INFINITY)
        })
    }

    /// Fails unless it has the same bits on both devices.
    pub fn ensure_alike_on(&self, devices: [&Device; 2]) -> Result<()> {
        let [first, second] = devices.map(|device| self.run(&Bench::on(device)));
        let is_alike = bytemuck::cast_slice::<f32, u32>(&first?) == bytemuck::cast_slice::<f32, u32>(&second?);
        ensure!(is_alike, "{} has other bits in other tiles", self.name);
        Ok(())
    }

    /// The op with resources of its own on a device.
    pub fn placed_on(&self, device: &Device) -> Result<Op> {
        let mut op = self.op.clone();
        relocate(&Bench::on(device), &mut op).map(|()| op)
    }

    /// The op's output on a device. A copy between caches has none that can be read, and so is only run.
    fn run(&self, bench: &Bench) -> Result<Vec<f32>> {
        let mut op = self.placed_on(bench.device)?;
        let passes = match &op {
            Op::Attention(op) => (room(op) / op.tokens()).clamp(1, PASSES),
            _ => 1,
        };
        for pass in 0..passes {
            prepare_inputs(bench, &op, pass)?;
            bench.run(self.workload, op.clone())?;
        }
        let Some(output) = Operands::of(&mut op).output else { return Ok(Vec::new()) };
        let words: Vec<f32> = bench.device.read(&whole_of(output))?;
        Ok(words.chunks(output.stride.max(output.cols)).flat_map(|row| &row[..output.cols]).copied().collect())
    }
}

/// A view's words from the first to the last.
fn whole_of(view: &View) -> View {
    let cols = view.extent().len();
    View { rows: 1, cols, stride: cols, ..view.clone() }
}

/// The positions that each sequence can have.
fn room(op: &Attention) -> usize {
    (op.cache.cells / op.spans.rows).min(op.rope.as_ref().map_or(usize::MAX, |rope| rope.rows))
}

/// Gives an op resources of its own on the device, filled with noise. A buffer ends where the op's use of it does.
fn relocate(bench: &Bench, op: &mut Op) -> Result<()> {
    let Operands { mut views, output, mut others } = Operands::of(op);
    views.extend(output);
    let mut resources = BTreeMap::new();
    for view in &views {
        let Outline { id, .. } = view.buffer.outline();
        if let Resource::Buffer { words } = resources.entry(id).or_insert(Resource::Buffer { words: 0 }) {
            *words = view.extent().end.max(*words);
        }
    }
    resources.extend(others.iter().map(|handle| (handle.outline().id, handle.outline().resource)));
    let mut handles = BTreeMap::new();
    for (id, resource) in resources {
        handles.insert(id, allocate(bench, resource, handles.len() as u32)?);
    }
    others.extend(views.into_iter().map(|view| &mut view.buffer));
    for handle in others {
        *handle = handles[&handle.outline().id].clone();
    }
    Ok(())
}

fn allocate(bench: &Bench, resource: Resource, stream: u32) -> Result<Handle> {
    let device = bench.device;
    let noise =
        |dtype, shape: &[usize], terms: usize| random::tensor(dtype, shape, stream, 0.0, (terms as f32).powf(-0.5));
    Ok(match resource {
        Resource::Buffer { words } => device.upload(&noise(DType::F32, &[words], 1).to_f32(), words)?.buffer,
        Resource::Matrix { dtype, outputs, inputs } => bench.matrix(noise(dtype, &[outputs, inputs], inputs))?.handle,
        Resource::Table { dtype, rows, width } => device.table(noise(dtype, &[rows, width], 1))?.handle,
        Resource::Filter { outputs, taps, inputs } => {
            let shape = [outputs, taps, inputs];
            device.filter(shape, || noise(DType::F32, &shape, taps * inputs).to_f32())?.handle
        }
        Resource::Cache { cells, heads, head_dim, quantized } => {
            device.cache(cells, heads, head_dim, quantized)?.handle
        }
    })
}

/// Writes the inputs for which noise will not do, or which an earlier pass may have spoilt.
fn prepare_inputs(bench: &Bench, op: &Op, pass: usize) -> Result<()> {
    let device = bench.device;
    let column = |view: &View, value: &dyn Fn(usize) -> u32| {
        let mut words: Vec<u32> = device.read(&whole_of(view))?;
        for row in 0..view.rows {
            words[row * view.stride] = value(row);
        }
        device.write(&whole_of(view), &words)
    };
    let indices = |view: &View, count: usize| column(view, &|row| ((row + 1) * 7919 % count) as u32);
    match op {
        Op::Attention(op) => {
            let qkv = whole_of(&op.qkv);
            device.write(&qkv, &random::tensor(DType::F32, &[qkv.cols], u32::MAX - pass as u32, 0.0, 1.0).to_f32())?;
            let span = |sequence| Span::own(sequence * room(op), pass * op.tokens());
            device.write(&op.spans, &Vec::from_iter((0..op.spans.rows).map(span)))
        }
        Op::Embed(op) => op.lookups.iter().try_for_each(|it| indices(&it.indices, it.table.rows - it.first_row)),
        Op::Gather(op) => indices(&op.indices, op.input.rows),
        Op::Sample(op) => {
            let sampler = |take| Sampler { first_stop: 1, guidance: 1.5, ..Sampler::new(take as u64, 50) };
            device.write(&op.samplers, &Vec::from_iter((0..op.samplers.rows).map(sampler)))?;
            column(&op.forced, &|_| Sampler::NONE)
        }
        _ => Ok(()),
    }
}

/// Every resource that an op names.
#[derive(Default)]
struct Operands<'a> {
    views: Vec<&'a mut View>,
    output: Option<&'a mut View>,
    others: Vec<&'a mut Handle>,
}

impl<'a> Operands<'a> {
    fn of(op: &'a mut Op) -> Self {
        let mut all = Self::default();
        let output = match op {
            Op::Linear(Linear { input, norm, projections, residual, output, .. }) => {
                for Projection { matrix, bias } in projections {
                    all.others.push(&mut matrix.handle);
                    all.views.extend(bias);
                }
                all.norms(norm).views.extend([input].into_iter().chain(residual));
                output
            }
            Op::Attention(Attention { qkv, qk_norm, rope, cache, spans, output, .. }) => {
                all.others.push(&mut cache.handle);
                all.norms(qk_norm.iter_mut().flatten()).views.extend([qkv, spans].into_iter().chain(rope));
                output
            }
            Op::Conv(Conv { input, snake, filter, bias, residual, output, .. }) => {
                all.others.push(&mut filter.handle);
                all.views.extend([input, bias].into_iter().chain(snake).chain(residual));
                output
            }
            Op::Embed(Embed { lookups, output, .. }) => {
                for Lookup { table, indices, .. } in lookups {
                    all.others.push(&mut table.handle);
                    all.views.push(indices);
                }
                output
            }
            Op::Normalize(Normalize { input, norm, output }) => all.norms([norm]).reading([input], output),
            Op::Activate(Activate { input, output, .. }) => all.reading([input], output),
            Op::Gate(Gate { gate, up, output }) => all.reading([gate, up], output),
            Op::Gather(Gather { input, indices, output }) => all.reading([input, indices], output),
            Op::Blend(Blend { terms, weights, output }) => all.reading(terms.iter_mut().chain([weights]), output),
            Op::Sample(Sample { logits, samplers, forced, codes, .. }) => {
                all.reading([logits, samplers, forced], codes)
            }
            Op::Record(Record { input, steps, ring }) => all.reading([input, steps], ring),
            Op::Correlate(Correlate { input, sums }) => all.reading([input], sums),
            Op::Increment(Increment { counters }) => counters,
            Op::CopyCache(CopyCache { from, to, .. }) => {
                return Self { others: vec![&mut from.handle, &mut to.handle], ..all };
            }
        };
        Self { output: Some(output), ..all }
    }

    fn reading(&mut self, inputs: impl IntoIterator<Item = &'a mut View>, output: &'a mut View) -> &'a mut View {
        self.views.extend(inputs);
        output
    }

    fn norms(&mut self, norms: impl IntoIterator<Item = &'a mut Norm>) -> &mut Self {
        for norm in norms {
            match norm {
                Norm::Rms { weight, .. } => self.views.push(weight),
                Norm::Layer { weight, bias, .. } => self.views.extend([weight, bias]),
            }
        }
        self
    }
}
