//! An open adapter: its buffers, its pipelines and its one queue, with wgpu's errors as ours.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};

use anyhow::{Context, Error, Result};
use m3_message::{Field, message};
use wgpu::{BindingType, Buffer, BufferBindingType, BufferUsages, ErrorFilter, Features};

use super::adapter::{GpuAdapter, limits_of};
use super::form::{Bounds, Form};
use super::shader::Variant;
use super::tally::{Tally, Work};
use crate::packing::PIECE_BYTES;

#[derive(Clone)]
pub struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

pub struct Gpu {
    pub adapter: GpuAdapter,
    pub form: Form,
    pub device: wgpu::Device,
    queue: wgpu::Queue,
    tally: Tally,
    /// Why the device can do no more work.
    fault: Arc<OnceLock<String>>,
    pipelines: Mutex<HashMap<Variant, Pipeline>>,
    /// What reads come through.
    readback: Mutex<Option<Buffer>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    pub fn open(adapter: &GpuAdapter, form: Form) -> Result<Self> {
        let mut required_features = Features::empty();
        required_features.set(Features::SHADER_F16, form.halves);
        required_features.set(Features::SUBGROUP, form.subgroups.is_some());
        required_features.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, form.matrices.is_some());
        let block = Bounds::LEAST.block_bytes;
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            required_limits: limits_of(&form.bounds),
            // SAFETY: the one such feature is cooperative matrices, which only our own shaders use.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: block..block },
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.raw.request_device(&descriptor)).map_err(|cause| {
            message!(
                Backend,
                format!("cannot open {adapter}: {cause}; update its driver, or use "),
                (Field::Backend, "cpu")
            )
        })?;
        let fault = Arc::new(OnceLock::new());
        let (lost, uncaught) = (fault.clone(), fault.clone());
        device.set_device_lost_callback(move |reason, cause| {
            let _ = lost.set(if cause.is_empty() { format!("{reason:?}") } else { cause });
        });
        // wgpu's own handler would panic.
        device.on_uncaptured_error(Arc::new(move |error| drop(uncaught.set(error.to_string()))));
        let ((pipelines, readback), tally) = (Default::default(), Tally::new(&device, &queue));
        Ok(Self { adapter: adapter.clone(), form, device, queue, tally, fault, pipelines, readback })
    }

    fn lost(&self, cause: impl ToString) -> Error {
        let cause = self.fault.get_or_init(|| cause.to_string());
        let what = format!("{} was lost ({cause})", self.adapter);
        message!(Backend, what, "; start m3 again, or use ", (Field::Backend, "cpu")).into()
    }

    pub fn shortage(&self, why: &str) -> Error {
        let what = format!("{} is out of memory{why}; close other programs, or choose a smaller variant", self.adapter);
        message!(OutOfMemory, what, " or a shorter ", Field::Duration).into()
    }

    /// Makes some calls to wgpu, and fails if one of them did or the device is lost.
    pub fn checked<T>(&self, calls: impl FnOnce() -> T) -> Result<T> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let result = calls();
        // A lack of memory comes first, as it makes the calls after it invalid.
        let errors = Vec::from_iter(scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())));
        match (self.fault.get(), errors.first()) {
            (Some(cause), _) => Err(self.lost(cause)),
            (None, Some(wgpu::Error::OutOfMemory { .. })) => Err(self.shortage("")),
            (None, Some(error)) => {
                Err(message!(Backend, format!("{} refused some work: {error}", self.adapter)).into())
            }
            (None, None) => Ok(result),
        }
    }

    /// A buffer of zeros. One that the host can write starts out mapped.
    pub fn buffer(&self, words: usize, usage: BufferUsages) -> Result<Buffer> {
        let (size, mapped_at_creation) =
            (4 * words.next_multiple_of(4) as u64, usage.contains(BufferUsages::MAP_WRITE));
        let usage = usage | if mapped_at_creation { BufferUsages::COPY_SRC } else { BufferUsages::COPY_DST };
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation };
        let create = || self.checked(|| self.device.create_buffer(&descriptor));
        // What was dropped is freed only once the work that used it is seen to be over.
        create().or_else(|_| self.submit(Work::NOTHING).and_then(|()| self.wait()).and_then(|()| create()))
    }

    pub fn storage(&self, words: usize) -> Result<Buffer> {
        self.buffer(words, BufferUsages::STORAGE | BufferUsages::COPY_SRC)
    }

    pub fn submit(&self, work: Work) -> Result<()> {
        self.submit_reporting(work, None).map(drop)
    }

    fn submit_reporting(&self, work: Work, report: Option<(&Buffer, u64)>) -> Result<u32> {
        self.checked(|| {
            self.tally.submit(&self.queue, self.device.create_command_encoder(&Default::default()), work, report)
        })
    }

    /// Goes ahead of the next submission.
    pub fn write(&self, buffer: &Buffer, offset: usize, words: &[u32]) -> Result<()> {
        self.checked(|| self.tally.write(&self.queue, buffer, 4 * offset as u64, bytemuck::cast_slice(words)))
    }

    /// Waits for the last piece's copy before it starts the next, so that weights are never held twice. It has its own
    /// staging buffers, as wgpu gives up the device if it lacks memory for one of its own.
    pub fn upload(&self, buffer: &Buffer, offset: usize, words: &[u32]) -> Result<()> {
        for (start, piece) in (offset..).step_by(PIECE_BYTES / 4).zip(words.chunks(PIECE_BYTES / 4)) {
            self.wait()?;
            let (staging, bytes) = (self.buffer(piece.len(), BufferUsages::MAP_WRITE)?, size_of_val(piece) as u64);
            let mut view = staging.get_mapped_range_mut(..bytes).map_err(|cause| self.lost(cause))?;
            view.copy_from_slice(bytemuck::cast_slice(piece));
            drop(view);
            staging.unmap();
            self.submit(Work::Copy { from: (&staging, 0), to: (buffer, 4 * start as u64), bytes })?;
        }
        Ok(())
    }

    pub fn read(&self, buffer: &Buffer, offset: usize, words: &mut [u32]) -> Result<()> {
        let mut pieces = (offset..).step_by(PIECE_BYTES / 4).zip(words.chunks_mut(PIECE_BYTES / 4));
        pieces.try_for_each(|(start, piece)| self.fetch(Some((buffer, start)), piece))
    }

    /// Waits for the writes and for all that was submitted.
    pub fn finish(&self) -> Result<()> {
        self.fetch(None, &mut [])
    }

    /// Waits for the queue, checks that all its work was done, and fills `words` from a place in a buffer.
    fn fetch(&self, from: Option<(&Buffer, usize)>, words: &mut [u32]) -> Result<()> {
        let (mut held, bytes) = (lock(&self.readback), size_of_val(words) as u64);
        let large_enough = held.take().filter(|readback| readback.size() > bytes);
        let readback = large_enough.map_or_else(|| self.buffer(words.len() + 1, BufferUsages::MAP_READ), Ok)?;
        let copy = |(buffer, start)| Work::Copy { from: (buffer, 4 * start as u64), to: (&readback, 0), bytes };
        let expected = self.submit_reporting(from.map_or(Work::NOTHING, copy), Some((&readback, bytes)))?;
        let (sender, mapped) = mpsc::channel();
        self.checked(|| readback.map_async(wgpu::MapMode::Read, ..bytes + 4, move |result| drop(sender.send(result))))?;
        self.wait()?;
        mapped.recv().map_err(|cause| self.lost(cause))?.map_err(|cause| self.lost(cause))?;
        let view = readback.get_mapped_range(..bytes + 4).map_err(|cause| self.lost(cause))?;
        let (contents, count) = view.split_at(bytes as usize);
        if count != expected.to_ne_bytes() {
            return Err(self.lost("it dropped some work, perhaps for lack of memory"));
        }
        bytemuck::cast_slice_mut(words).copy_from_slice(contents);
        drop(view);
        readback.unmap();
        *held = Some(readback);
        Ok(())
    }

    pub fn wait(&self) -> Result<()> {
        // `wgpu::Device::poll` panics if the device is lost.
        let core = self.device.as_core().context("wgpu runs on wgpu-core")?;
        self.checked(|| core.poll(wgpu::wgt::PollType::wait_indefinitely()))?
            .map(drop)
            .map_err(|cause| self.lost(cause))
    }

    pub fn pipeline(&self, variant: &Variant) -> Result<Pipeline> {
        if let Some(known) = lock(&self.pipelines).get(variant) {
            return Ok(known.clone());
        }
        let text = variant.wgsl()?;
        let pipeline = self.checked(|| self.compile(variant, text))?;
        lock(&self.pipelines).insert(variant.clone(), pipeline.clone());
        Ok(pipeline)
    }

    fn compile(&self, variant: &Variant, text: String) -> Pipeline {
        let label = Some(variant.kernel);
        let source = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(text.into()) };
        // SAFETY: our shaders' loops end, their divisors are sizes above zero, and they index within shapes that were
        // checked when the ops were recorded. The checks would cost a comparison at every read of every inner loop.
        let module =
            unsafe { self.device.create_shader_module_trusted(source, wgpu::ShaderRuntimeChecks::unchecked()) };

        let storage = variant.bindings.iter().map(|binding| BufferBindingType::Storage { read_only: !binding.written });
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let entries = Vec::from_iter((0..).zip([BufferBindingType::Uniform].into_iter().chain(storage)).map(entry));
        let layout =
            self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let layouts = wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
        let raw = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&self.device.create_pipeline_layout(&layouts)),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        Pipeline { raw, layout }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_submission_that_never_ran_loses_the_device() {
        let Some(adapter) = crate::wgpu::adapters().into_iter().next() else {
            return m3_cuda_sim::skip("this machine has no wgpu adapter");
        };
        let gpu = Gpu::open(&adapter, Form::plain(Default::default())).unwrap();
        gpu.finish().unwrap();
        lock(&gpu.tally.expected).count += 1;
        assert!(gpu.finish().unwrap_err().to_string().contains("dropped some work") && gpu.storage(1).is_err());
    }
}
