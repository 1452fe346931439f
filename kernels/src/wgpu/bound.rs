//! A plan with its pipelines compiled and its buffers bound, so that a run has only to encode and submit it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use wgpu::{BindGroup, BindingResource, Buffer, BufferSize, BufferUsages, ComputePipeline};

use super::dispatch::{Dispatch, Place};
use super::form::BINDING_ALIGNMENT;
use super::gpu::Gpu;
use super::plan::Plan;
use super::tally::Work;
use crate::{Executable, Program};

/// The storage of every resource.
pub struct Parts(pub Vec<Buffer>);

struct Call {
    pipeline: ComputePipeline,
    bindings: BindGroup,
    groups: [u32; 3],
}

pub struct Bound {
    gpu: Arc<Gpu>,
    submissions: Vec<Vec<Call>>,
}

impl Bound {
    pub fn new(gpu: &Arc<Gpu>, plan: &Plan) -> Result<Self> {
        let (mut words, mut ranges) = (Vec::new(), Vec::new());
        for dispatch in plan.dispatches() {
            let start = words.len();
            words.extend(dispatch.uniforms());
            words.resize(words.len().next_multiple_of(BINDING_ALIGNMENT), 0);
            ranges.push(start..words.len());
        }
        let uniforms = gpu.buffer(words.len(), BufferUsages::UNIFORM)?;
        gpu.write(&uniforms, 0, &words)?;
        let scratch = [gpu.storage(plan.scratch_words[0])?, gpu.storage(plan.scratch_words[1])?];

        let (mut ranges, mut submissions) = (ranges.iter(), Vec::new());
        for dispatches in &plan.submissions {
            let calls = dispatches.iter().zip(&mut ranges);
            let calls = calls.map(|(dispatch, words)| Call::new(gpu, dispatch, range_of(&uniforms, words), &scratch));
            submissions.push(calls.collect::<Result<_>>()?);
        }
        Ok(Self { gpu: gpu.clone(), submissions })
    }

    pub fn submit(&self) -> Result<()> {
        self.submissions.iter().try_for_each(|calls| {
            self.gpu.submit(Work::Dispatches(&|pass| {
                for Call { pipeline, bindings, groups: [x, y, z] } in calls {
                    pass.set_pipeline(pipeline);
                    pass.set_bind_group(0, bindings, &[]);
                    pass.dispatch_workgroups(*x, *y, *z);
                }
            }))
        })
    }
}

impl Executable for Bound {
    fn run(&mut self, _: &Program) -> Result<()> {
        self.submit()
    }
}

fn range_of<'a>(buffer: &'a Buffer, words: &Range<usize>) -> BindingResource<'a> {
    let (offset, size) = (4 * words.start as u64, BufferSize::new(4 * words.len() as u64));
    BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size })
}

impl Call {
    fn new(gpu: &Gpu, dispatch: &Dispatch, uniforms: BindingResource, scratch: &[Buffer; 2]) -> Result<Self> {
        let mut entries = vec![wgpu::BindGroupEntry { binding: 0, resource: uniforms }];
        for (index, binding) in (1..).zip(&dispatch.bindings) {
            let (bytes, most) = (4 * binding.words.len(), gpu.form.bounds.binding_bytes);
            if bytes > most {
                return Err(gpu.shortage(&format!(": one op needs {bytes} bytes at once, and it binds at most {most}")));
            }
            let buffer = match &binding.place {
                Place::Part(handle, part) => &handle.get::<Parts>().0[*part],
                Place::Scratch(which) => &scratch[*which as usize],
            };
            entries.push(wgpu::BindGroupEntry { binding: index, resource: range_of(buffer, &binding.words) });
        }
        let pipeline = gpu.pipeline(&dispatch.variant)?;
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries };
        let bindings = gpu.checked(|| gpu.device.create_bind_group(&descriptor))?;
        Ok(Self { pipeline: pipeline.raw, bindings, groups: dispatch.groups.map(|count| count as u32) })
    }
}
