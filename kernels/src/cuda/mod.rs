//! The CUDA back end: it plans a program as a list of launches of our own kernels, and replays them as one graph.
//!
//! Each `.cu` file lies beside the module that launches it, and its PTX is checked in under `kernels/ptx/`, so
//! building needs no toolkit and running needs only a CUDA 12 driver. `docs/dev/kernels.md` describes the kernels.

mod allocation;
mod api;
mod attention;
mod card;
mod chip;
mod conv;
mod driver;
mod event;
mod figures;
mod kernel;
mod linear;
mod paper;
mod plan;
mod planner;
mod probe;
mod product;
mod ptx;
mod ring;
mod rowwise;
mod staging;
mod stream;
mod tuning;
mod weights;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use m3_quant::Tensor;
use serde::{Deserialize, Serialize};

use self::allocation::{Allocation, address_of};
use self::card::{Card, Launch};
use self::chip::Chip;
pub use self::paper::on_paper;
use self::stream::{Graph, Priority, Stream};
use self::tuning::Tuner;
use self::weights::Layout;
use crate::packing::held_as;
use crate::resource::Resource;
use crate::{Backend, Capabilities, Device, Executable, Limits, Precision, Program, Storage, View};

/// How to use a card.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// Which card, from 0.
    pub ordinal: usize,
    pub precision: Precision,
    /// Replay each program as one graph, rather than launch by launch.
    pub graphs: bool,
    /// Let a decoding kernel start while the one before it ends, where the card and the driver can.
    pub overlap: bool,
    /// A folder in which the choice of tile shapes is kept between runs.
    #[serde(skip)]
    pub tiles: Option<PathBuf>,
}

impl Options {
    /// Everything on, unless `M3_CUDA_GRAPHS` or `M3_CUDA_OVERLAP` is 0. Neither changes a result.
    pub fn new(ordinal: usize, precision: Precision) -> Self {
        let enabled = |name| std::env::var_os(name).is_none_or(|value| value != "0");
        Self { ordinal, precision, graphs: enabled("M3_CUDA_GRAPHS"), overlap: enabled("M3_CUDA_OVERLAP"), tiles: None }
    }

    /// These options, then without overlap, then without graphs too; each only if it makes a difference on the card.
    pub fn fallbacks(&self) -> Result<Vec<Options>> {
        let overlaps = self.overlap && Card::open(self.ordinal)?.can_overlap();
        let without_overlap = overlaps.then(|| Self { overlap: false, ..self.clone() });
        let without_graphs = self.graphs.then(|| Self { overlap: false, graphs: false, ..self.clone() });
        Ok([Some(self.clone()), without_overlap, without_graphs].into_iter().flatten().collect())
    }
}

/// Whether the machine has a CUDA driver at all. If it has, [`open`] says what else is amiss.
pub fn driver_is_present() -> bool {
    api::is_present()
}

/// The cards that the driver finds.
pub fn count() -> Result<usize> {
    driver::start().and_then(|_| driver::count())
}

/// Opens a card, or explains why it cannot be used. The device's work goes ahead of that of its forks.
pub fn open(options: Options) -> Result<Device> {
    let stream = Stream::new(Card::open(options.ordinal)?, Priority::Urgent)?;
    let tuner = Tuner::open(options.tiles.as_ref().map(|folder| folder.join(tuning::file_name(stream.card()))));
    Ok(Device::new(Arc::new(Cuda { stream, options, tuner: Arc::new(tuner) })))
}

struct Cuda {
    stream: Arc<Stream>,
    options: Options,
    tuner: Arc<Tuner>,
}

impl Cuda {
    fn chip(&self) -> &Chip {
        &self.stream.card().chip
    }

    fn upload_weights(&self, allocation: &Allocation, layout: Layout, tensor: &Tensor) -> Result<()> {
        layout.pack(tensor, |offset, bytes| self.stream.write(allocation.address() + offset as u64, bytes))
    }
}

impl Backend for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn description(&self) -> String {
        self.stream.card().to_string()
    }

    fn precision(&self) -> Precision {
        self.options.precision
    }

    fn capabilities(&self) -> Capabilities {
        figures::capabilities(self.chip(), self.options.precision)
    }

    fn fork(&self) -> Result<Arc<dyn Backend>> {
        let stream = Stream::new(self.stream.card().clone(), Priority::Normal)?;
        Ok(Arc::new(Cuda { stream, options: self.options.clone(), tuner: self.tuner.clone() }))
    }

    fn free_bytes(&self) -> Result<Option<u64>> {
        self.stream.card().finish()?;
        Ok(Some(self.stream.card().memory()?.free))
    }

    fn footprint(&self, resource: &Resource) -> u64 {
        figures::footprint(self.chip(), self.options.precision, resource)
    }

    fn workspace(&self, program: &Program) -> u64 {
        plan::measure(self.chip(), self.options.precision, program).bytes()
    }

    fn allocate(&self, resource: &Resource, contents: Option<Tensor>) -> Result<Storage> {
        let allocation = Allocation::new(&self.stream, self.footprint(resource))?;
        let tensor = || contents.as_ref().context("weights come with their contents");
        match *resource {
            Resource::Buffer { .. } => allocation.clear()?,
            Resource::Cache { .. } => {}
            Resource::Matrix { dtype, outputs, inputs } => {
                let layout = Layout::new(held_as(dtype, self.options.precision), outputs, inputs);
                self.upload_weights(&allocation, layout, tensor()?)?;
            }
            Resource::Table { dtype, rows, width } => {
                self.upload_weights(&allocation, Layout::new(dtype, rows, width), tensor()?)?;
            }
            Resource::Filter { outputs, taps, inputs } => {
                let packed = conv::Layout::new(self.chip(), outputs, taps, inputs).pack(&tensor()?.to_f32());
                self.stream.write(allocation.address(), bytemuck::cast_slice(&packed))?;
            }
        }
        contents.iter().for_each(Tensor::release);
        Ok(Box::new(allocation))
    }

    fn write(&self, view: &View, words: &[u32]) -> Result<()> {
        self.stream.write(address_of(view), bytemuck::cast_slice(words))
    }

    fn read(&self, view: &View, words: &mut [u32]) -> Result<()> {
        self.stream.read(address_of(view), bytemuck::cast_slice_mut(words))
    }

    fn prepare(&self, program: &Program) -> Result<Box<dyn Executable>> {
        let (launches, workspace) = plan::launches(&self.stream, &self.tuner, &self.options, program)?;
        let graph = (self.options.graphs && launches.len() > 1).then(|| self.stream.capture(&launches)).transpose()?;
        Ok(Box::new(Planned { graph, launches, stream: self.stream.clone(), _workspace: workspace }))
    }

    fn measure_limits(&self) -> Result<Limits> {
        probe::measure_limits(self.options.ordinal)
    }

    fn finish(&self) -> Result<()> {
        self.stream.finish()
    }
}

struct Planned {
    graph: Option<Graph>,
    launches: Vec<Launch>,
    stream: Arc<Stream>,
    _workspace: Option<Allocation>,
}

impl Executable for Planned {
    fn run(&mut self, _: &Program) -> Result<()> {
        match &self.graph {
            Some(graph) => graph.launch(),
            None => self.launches.iter().try_for_each(|launch| self.stream.launch(launch)),
        }
    }
}
