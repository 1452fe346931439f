//! A device that shows each matrix product to a watcher before it runs, for the values that no trace has.

use std::sync::Arc;

use m3::Result;
use m3_kernels::ops::{Linear, Op};
use m3_kernels::resource::Resource;
use m3_kernels::{Backend, Capabilities, Device, Executable, Limits, Precision, Program, Storage, View, Workload};
use m3_quant::Tensor;

type Watcher = dyn Fn(&Linear, Workload) -> Result<()> + Send + Sync;

/// Another queue of `cpu`. The watcher may read the product's operands through `cpu`, and run ops on them.
pub fn watched(cpu: &Device, watcher: impl Fn(&Linear, Workload) -> Result<()> + Send + Sync + 'static) -> Device {
    assert!(!cpu.backend().is_asynchronous(), "only the CPU's queues share their resources");
    Device::new(Arc::new(Watched { cpu: cpu.clone(), watcher: Arc::new(watcher) }))
}

/// The values of a view, which need not be contiguous.
pub fn values(device: &Device, view: &View) -> Result<Vec<f32>> {
    let rows = (0..view.rows).map(|row| device.read::<f32>(&view.row(row)));
    Ok(rows.collect::<Result<Vec<_>>>()?.concat())
}

pub fn run_alone(device: &Device, op: impl Into<Op>, workload: Workload) -> Result<()> {
    let mut program = Program::new(workload);
    program.push(op);
    device.run_once(program)
}

#[derive(Clone)]
struct Watched {
    cpu: Device,
    watcher: Arc<Watcher>,
}

impl Executable for Watched {
    fn run(&mut self, program: &Program) -> Result<()> {
        for op in program.ops() {
            if let Op::Linear(product) = op {
                (self.watcher)(product, program.workload())?;
            }
            run_alone(&self.cpu, op.clone(), program.workload())?;
        }
        Ok(())
    }
}

impl Backend for Watched {
    fn name(&self) -> &'static str {
        self.cpu.backend().name()
    }

    fn description(&self) -> String {
        self.cpu.backend().description()
    }

    fn precision(&self) -> Precision {
        self.cpu.precision()
    }

    fn capabilities(&self) -> Capabilities {
        self.cpu.backend().capabilities()
    }

    fn fork(&self) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.clone()))
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        self.cpu.backend().free_bytes()
    }

    fn footprint(&self, resource: &Resource) -> u64 {
        self.cpu.backend().footprint(resource)
    }

    fn workspace(&self, program: &Program) -> u64 {
        self.cpu.backend().workspace(program)
    }

    fn allocate(&self, resource: &Resource, contents: Option<Tensor>) -> Result<Storage> {
        self.cpu.backend().allocate(resource, contents)
    }

    fn write(&self, view: &View, words: &[u32]) -> Result<()> {
        self.cpu.backend().write(view, words)
    }

    fn read(&self, view: &View, words: &mut [u32]) -> Result<()> {
        self.cpu.backend().read(view, words)
    }

    fn prepare(&self, _program: &Program) -> Result<Box<dyn Executable>> {
        Ok(Box::new(self.clone()))
    }

    fn finish(&self) -> Result<()> {
        self.cpu.finish()
    }

    fn measure_limits(&self) -> Result<Limits> {
        self.cpu.backend().measure_limits()
    }
}
