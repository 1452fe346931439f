//! What a launcher plans an op with: addresses, the workspace, and the list of calls so far.

use super::allocation::{Allocation, address_of};
use super::chip::Chip;
use super::kernel::{Call, Rows, Staged};
use super::stream::Stream;
use super::tuning::Tuner;
use crate::ops::Op;
use crate::resource::Handle;
use crate::{Precision, View, Workload};

/// A part of the workspace. Ops run in order, so they all use the same parts.
#[derive(Clone, Copy)]
pub enum Region {
    /// A product's input, or attention's queries.
    Staged,
    RowScales,
    /// The next product's input, while this op's is in `Staged`. In a chain of products, the two take turns.
    Handover,
    /// The parts of sums that are split between blocks.
    Shares,
    /// Counters that are zero between launches.
    Arrivals,
}

/// The bytes of each [`Region`].
#[derive(Clone, Copy, Default)]
pub struct Workspace([usize; 5]);

impl Workspace {
    pub fn bytes(&self) -> u64 {
        self.0.iter().sum::<usize>() as u64
    }
}

/// An input that the op before has written, and where it lies.
#[derive(Clone, Copy)]
pub struct Handover {
    pub staged: Staged,
    pub region: Region,
}

/// Where a program will run.
#[derive(Clone, Copy)]
pub struct Placement<'a> {
    pub stream: &'a Stream,
    pub tuner: &'a Tuner,
    pub workspace_address: u64,
    /// Whether a kernel may start before the one ahead of it ends.
    pub overlap: bool,
}

pub struct Planner<'a> {
    pub chip: &'a Chip,
    pub precision: Precision,
    pub workload: Workload,
    /// None while measuring the workspace, which needs only shapes.
    pub placement: Option<Placement<'a>>,
    /// Where the op before has left this op's input as halves, if it has.
    pub received: Option<Handover>,
    /// The ops after this one, and where this one leaves the input of the first.
    pub later: &'a [Op],
    pub handed: Option<Handover>,
    /// Whether the product before this attention has prepared its heads.
    pub heads_are_prepared: bool,
    pub workspace: Workspace,
    pub calls: Vec<Call>,
}

impl<'a> Planner<'a> {
    /// A planner that only measures.
    pub fn new(chip: &'a Chip, precision: Precision, workload: Workload) -> Self {
        Self {
            chip,
            precision,
            workload,
            placement: None,
            received: None,
            later: &[],
            handed: None,
            heads_are_prepared: false,
            workspace: Workspace::default(),
            calls: Vec::new(),
        }
    }

    pub fn push(&mut self, call: Call) {
        self.calls.push(call);
    }

    fn is_measuring(&self) -> bool {
        self.placement.is_none()
    }

    /// The address of a region, of which the op needs `bytes`.
    pub fn region(&mut self, region: Region, bytes: usize) -> u64 {
        let (before, rest) = self.workspace.0.split_at_mut(region as usize);
        rest[0] = rest[0].max(bytes.next_multiple_of(256));
        self.placement.map_or(0, |placement| placement.workspace_address) + before.iter().sum::<usize>() as u64
    }

    pub fn resource(&self, handle: &Handle) -> u64 {
        if self.is_measuring() { 0 } else { handle.get::<Allocation>().address() }
    }

    /// A view's address; null for none.
    pub fn address<'v>(&self, view: impl Into<Option<&'v View>>) -> u64 {
        self.rows(view).address
    }

    pub fn rows<'v>(&self, view: impl Into<Option<&'v View>>) -> Rows {
        let view = view.into().filter(|_| !self.is_measuring());
        view.map_or_else(Rows::default, |view| Rows { address: address_of(view), stride: view.stride as u64 })
    }
}
