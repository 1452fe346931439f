//! Counts the submissions that a GPU has run to their end. wgpu does not report a command buffer that Metal has given
//! up on, for lack of memory or of time, and what it was to compute would pass for a result.
//!
//! wgpu gives each pass a Metal command buffer of its own, the copies before it another, and the queue's
//! writes a third. Metal may drop one and run
//! the next, so each leaves its mark from inside.

use std::sync::{Mutex, PoisonError};

use wgpu::{BindGroup, Buffer, BufferUsages, CommandEncoder, ComputePass, ComputePipeline, Device, Queue};

const SHADER: &str = "
    struct Tally { count: u32, copied: u32, written: u32 }
    @group(0) @binding(0) var<storage, read_write> tally: Tally;
    @compute @workgroup_size(1) fn main() { tally = Tally(tally.count + 1u + tally.copied + tally.written, 0u, 0u); }";

/// What one submission does.
pub enum Work<'a> {
    Dispatches(&'a dyn Fn(&mut ComputePass)),
    Copy { from: (&'a Buffer, u64), to: (&'a Buffer, u64), bytes: u64 },
}

impl Work<'_> {
    pub const NOTHING: Self = Self::Dispatches(&|_| ());
}

pub struct Tally {
    counter: Buffer,
    /// Holds 1, which a copy takes along to `copied`.
    mark: Buffer,
    pipeline: ComputePipeline,
    bindings: BindGroup,
    pub(super) expected: Mutex<Expected>,
}

#[derive(Default)]
pub struct Expected {
    pub count: u32,
    /// Whether there have been writes since the last submission.
    is_written: bool,
}

impl Tally {
    pub fn new(device: &Device, queue: &Queue) -> Self {
        let label = Some("tally");
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer =
            |size| device.create_buffer(&wgpu::BufferDescriptor { label, size, usage, mapped_at_creation: false });
        let counter = buffer(12);
        let mark = buffer(4);
        queue.write_buffer(&mark, 0, &1_u32.to_ne_bytes());
        let source = wgpu::ShaderSource::Wgsl(SHADER.into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: None,
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let entries = &[wgpu::BindGroupEntry { binding: 0, resource: counter.as_entire_binding() }];
        let layout = &pipeline.get_bind_group_layout(0);
        let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor { label, layout, entries });
        Self { counter, mark, pipeline, bindings, expected: Mutex::default() }
    }

    /// Goes ahead of the next submission, which counts it.
    pub fn write(&self, queue: &Queue, buffer: &Buffer, offset: u64, bytes: &[u8]) {
        let mut expected = self.expected.lock().unwrap_or_else(PoisonError::into_inner);
        queue.write_buffer(buffer, offset, bytes);
        if !std::mem::replace(&mut expected.is_written, true) {
            queue.write_buffer(&self.counter, 8, &1_u32.to_ne_bytes());
        }
    }

    /// Submits some work, and counts it. With a `report`, it copies the counter to that place, and returns what should
    /// arrive there.
    pub fn submit(
        &self,
        queue: &Queue,
        mut encoder: CommandEncoder,
        work: Work,
        report: Option<(&Buffer, u64)>,
    ) -> u32 {
        let mut marks = 1;
        if let Work::Copy { from, to, bytes } = work {
            encoder.copy_buffer_to_buffer(from.0, from.1, to.0, to.1, bytes);
            encoder.copy_buffer_to_buffer(&self.mark, 0, &self.counter, 4, 4);
            marks += 1;
        }
        let mut pass = encoder.begin_compute_pass(&Default::default());
        if let Work::Dispatches(record) = work {
            record(&mut pass);
        }
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        drop(pass);
        if let Some((buffer, offset)) = report {
            encoder.copy_buffer_to_buffer(&self.counter, 0, buffer, offset, 4);
        }
        let mut expected = self.expected.lock().unwrap_or_else(PoisonError::into_inner);
        queue.submit([encoder.finish()]);
        marks += u32::from(std::mem::take(&mut expected.is_written));
        expected.count = expected.count.wrapping_add(marks);
        expected.count
    }
}
