//! The wgpu back end, for Metal, Vulkan and DX12: it plans a program as a list of dispatches of our own shaders, binds
//! them once, and encodes them for each run. `docs/dev/kernels.md` describes the shaders.

mod adapter;
mod attention;
mod bound;
mod budget;
mod contest;
mod conv;
mod dispatch;
mod excerpts;
mod form;
mod gpu;
mod layout;
mod linear;
pub mod paper;
mod plan;
mod planner;
mod probe;
mod rowwise;
mod shader;
mod tally;
mod tiling;
mod weights;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use m3_quant::Tensor;

pub use self::adapter::{Api, GpuAdapter, Kind, adapters};
use self::bound::{Bound, Parts};
pub use self::budget::Memory;
pub use self::contest::Contest;
pub use self::excerpts::excerpts;
pub use self::form::{Bounds, Form, Matrices, Subgroups};
use self::gpu::Gpu;
use self::layout::Layout;
use self::plan::Plan;
pub use self::shader::Variant;
use self::tally::Work;
pub use self::tiling::Tiling;
use crate::resource::Resource;
use crate::{Backend, Capabilities, Device, Executable, Limits, Precision, Program, Storage, View};

/// Opens an adapter, with [its own form](GpuAdapter::form) or one that asks less of it.
pub fn open(adapter: &GpuAdapter, form: Form) -> Result<Device> {
    Ok(Wgpu::open(adapter, form)?.device())
}

/// An open adapter. Clones and forks share its one queue.
#[derive(Clone)]
pub struct Wgpu {
    gpu: Arc<Gpu>,
    guard: Option<Arc<Guard>>,
}

type Guard = dyn Fn(&Program) -> Result<Tiling> + Send + Sync;

impl Wgpu {
    pub fn open(adapter: &GpuAdapter, form: Form) -> Result<Self> {
        Ok(Self { gpu: Arc::new(Gpu::open(adapter, form)?), guard: None })
    }

    /// `guard` sees each program before the driver sees its shaders, and refuses it or gives its tiling.
    pub fn guarded(self, guard: impl Fn(&Program) -> Result<Tiling> + Send + Sync + 'static) -> Self {
        Self { guard: Some(Arc::new(guard)), ..self }
    }

    fn bind(&self, program: &Program) -> Result<Bound> {
        let form = self.gpu.form;
        let tiling = self.guard.as_ref().map_or(Ok(form.tiling), |guard| guard(program))?;
        Bound::new(&self.gpu, &Plan::new(&Form { tiling, ..form }, program))
    }

    /// Has the driver compile a shader, as a program that needs it would.
    pub fn compile(&self, variant: &Variant) -> Result<()> {
        self.gpu.pipeline(variant).map(drop)
    }

    pub fn device(&self) -> Device {
        Device::new(Arc::new(self.clone()))
    }

    /// Gives up the adapter, which is then as lost as after a reset of its driver.
    pub fn destroy(&self) {
        self.gpu.device.destroy();
        // wgpu announces a real loss at once, and this one only when it is polled.
        let _ = self.gpu.wait();
    }
}

fn buffer_of(view: &View) -> &wgpu::Buffer {
    &view.buffer.get::<Parts>().0[0]
}

impl Backend for Wgpu {
    fn name(&self) -> &'static str {
        "wgpu"
    }

    fn description(&self) -> String {
        self.gpu.adapter.to_string()
    }

    fn precision(&self) -> Precision {
        self.gpu.form.precision
    }

    fn capabilities(&self) -> Capabilities {
        self.gpu.form.capabilities()
    }

    fn fork(&self) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.clone()))
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        self.gpu.finish()?;
        Ok(self.gpu.adapter.memory().map(|memory| memory.free()))
    }

    fn footprint(&self, resource: &Resource) -> u64 {
        Layout::new(&self.gpu.form, resource).bytes(&self.gpu.form)
    }

    fn workspace(&self, program: &Program) -> u64 {
        Plan::new(&self.gpu.form, program).bytes()
    }

    fn allocate(&self, resource: &Resource, contents: Option<Tensor>) -> Result<Storage> {
        let (gpu, layout) = (&self.gpu, Layout::new(&self.gpu.form, resource));
        let parts = layout.parts().into_iter().map(|words| gpu.storage(words)).collect::<Result<Vec<_>>>()?;
        let tensor = || contents.as_ref().context("weights come with their contents");
        match layout {
            Layout::Buffer { .. } | Layout::Cache { .. } => {}
            Layout::Weights(layout) => {
                for (rows, part) in layout.parts().zip(&parts) {
                    layout.pack(&tensor()?.slice_rows(rows), |offset, words| gpu.upload(part, offset, words))?;
                }
            }
            Layout::Filter(layout) => {
                let weights = tensor()?.to_f32();
                for (outputs, part) in layout.parts().zip(&parts) {
                    gpu.upload(part, 0, bytemuck::cast_slice(&layout.pack(&weights, outputs)))?;
                }
            }
        }
        // Where memory is unified, the file's pages would be a second copy in the same memory.
        contents.iter().for_each(Tensor::release);
        Ok(Box::new(Parts(parts)))
    }

    fn write(&self, view: &View, words: &[u32]) -> Result<()> {
        self.gpu.write(buffer_of(view), view.offset, words)
    }

    fn read(&self, view: &View, words: &mut [u32]) -> Result<()> {
        self.gpu.read(buffer_of(view), view.offset, words)
    }

    fn prepare(&self, program: &Program) -> Result<Box<dyn Executable>> {
        Ok(Box::new(self.bind(program)?))
    }

    fn measure_limits(&self) -> Result<Limits> {
        probe::measure_limits(&self.gpu)
    }

    /// The trip to the GPU and back takes longer than most ops of a frame, so it is taken off.
    fn time(&self, program: &Program) -> Result<f64> {
        let bound = self.bind(program)?;
        let timed = |work: &dyn Fn() -> Result<()>| {
            let start = Instant::now();
            work().and_then(|()| self.finish()).map(|()| start.elapsed().as_secs_f64())
        };
        self.finish()?;
        let (trip, whole) = (timed(&|| self.gpu.submit(Work::NOTHING))?, timed(&|| bound.submit())?);
        // Trips vary, and no op takes no time.
        Ok((whole - trip).max(whole / 100.0))
    }

    fn finish(&self) -> Result<()> {
        self.gpu.finish()
    }
}
