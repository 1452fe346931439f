//! An adapter that exists only as a form. It notes how each program would be dispatched, for checks that need no driver.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use m3_quant::Tensor;

use super::form::Form;
use super::layout::Layout;
use super::plan::Plan;
use super::probe;
use super::shader::Variant;
use crate::resource::Resource;
use crate::{Backend, Capabilities, Device, Executable, Limits, Precision, Program, Storage, View};

/// What one dispatch would do.
pub struct Count {
    pub variant: Variant,
    /// Which of its program's submissions it is in.
    pub submission: usize,
    pub groups: [usize; 3],
    /// Of the operands that it only reads, each counted once.
    pub read_bytes: u64,
    /// The name, the rows and the columns of each operand, in words.
    pub operands: Vec<(String, [usize; 2])>,
    pub largest_binding: usize,
    pub bindings: usize,
    pub work: u64,
}

/// The programs that a device on paper has been given, each with its dispatches.
#[derive(Default)]
pub struct Ledger(Mutex<Vec<(Program, Vec<Count>)>>);

impl Ledger {
    /// Those since the last call.
    pub fn take(&self) -> Vec<(Program, Vec<Count>)> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// A device that computes nothing, and whose buffers read as zeros.
pub fn on_paper(form: Form) -> (Device, Arc<Ledger>) {
    let ledger = Arc::<Ledger>::default();
    (Device::new(Arc::new(Paper { form, ledger: ledger.clone() })).dry_run(), ledger)
}

/// The shaders that measure an adapter, which no program has.
pub fn probes(form: &Form) -> [Variant; 2] {
    [probe::reading(0).variant, probe::multiplying(form, 1).variant]
}

#[derive(Clone)]
struct Paper {
    form: Form,
    ledger: Arc<Ledger>,
}

impl Paper {
    /// A dry run never asks for work, so only a caller that goes past the device gets this.
    fn refusal<T>(&self) -> Result<T> {
        Err(m3_message::message!(Backend, "an adapter on paper only counts").into())
    }
}

impl Backend for Paper {
    fn name(&self) -> &'static str {
        "wgpu"
    }

    fn description(&self) -> String {
        format!("an adapter on paper, {:?}", self.form)
    }

    fn precision(&self) -> Precision {
        self.form.precision
    }

    fn capabilities(&self) -> Capabilities {
        self.form.capabilities()
    }

    fn fork(&self) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(self.clone()))
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    fn footprint(&self, resource: &Resource) -> u64 {
        Layout::new(&self.form, resource).bytes(&self.form)
    }

    fn workspace(&self, program: &Program) -> u64 {
        let (plan, mut counts) = (Plan::new(&self.form, program), Vec::new());
        for (submission, dispatches) in plan.submissions.iter().enumerate() {
            counts.extend(dispatches.iter().map(|dispatch| Count {
                variant: dispatch.variant.clone(),
                submission,
                groups: dispatch.groups,
                read_bytes: dispatch.read_bytes(),
                operands: dispatch.shapes().collect(),
                largest_binding: dispatch.bindings.iter().map(|binding| 4 * binding.words.len()).fold(0, usize::max),
                bindings: dispatch.bindings.len(),
                work: dispatch.work,
            }));
        }
        self.ledger.0.lock().unwrap_or_else(PoisonError::into_inner).push((program.clone(), counts));
        plan.bytes()
    }

    fn allocate(&self, _: &Resource, _: Option<Tensor>) -> Result<Storage> {
        self.refusal()
    }

    fn write(&self, _: &View, _: &[u32]) -> Result<()> {
        self.refusal()
    }

    fn read(&self, _: &View, _: &mut [u32]) -> Result<()> {
        self.refusal()
    }

    fn prepare(&self, _: &Program) -> Result<Box<dyn Executable>> {
        self.refusal()
    }

    fn measure_limits(&self) -> Result<Limits> {
        self.refusal()
    }

    fn finish(&self) -> Result<()> {
        Ok(())
    }
}
