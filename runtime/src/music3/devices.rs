//! Where the model's two halves run.

use std::sync::Arc;

use anyhow::Result;
use m3_kernels::profile::Profile;
use m3_kernels::{Device, Queues};

use crate::arithmetic::{DitArithmetic, KvType};
use crate::memory;

/// The queues that compose and render.
#[derive(Clone)]
pub struct Devices {
    pub compose: Device,
    pub render: Device,
    /// Whether they are different cards. If not, `render` is a fork of `compose`.
    pub two_cards: bool,
    /// Whether to compose on a second thread while rendering, rather than in turn. The samples are the same.
    pub overlap: bool,
    /// The most memory to use on each.
    pub memory_limit: Option<u64>,
    /// For the requests that name none.
    pub dit_arithmetic: DitArithmetic,
    pub kv_type: KvType,
}

impl Devices {
    /// Two queues on one processor.
    pub fn on(device: Device) -> Result<Self> {
        let overlap = device.backend().capabilities().queues == Queues::Concurrent;
        Ok(Self {
            overlap,
            render: device.fork()?,
            compose: device,
            two_cards: false,
            memory_limit: None,
            dit_arithmetic: DitArithmetic::Auto,
            kv_type: KvType::F16,
        })
    }

    /// The same queues, with their work tallied in `profile`.
    pub fn profiled(self, profile: &Arc<Profile>) -> Self {
        Self { compose: self.compose.profiled(profile), render: self.render.profiled(profile), ..self }
    }

    /// The processor or the cards, in words for the user.
    pub fn description(&self) -> String {
        let used = [&self.compose, &self.render].into_iter().take(if self.two_cards { 2 } else { 1 });
        Vec::from_iter(used.map(|device| device.backend().description())).join(" and ")
    }

    pub(super) fn available(&self, device: &Device) -> Result<Option<u64>> {
        memory::available(device, self.memory_limit)
    }

    pub(super) fn peak_bytes(&self) -> u64 {
        self.compose.peak_bytes() + if self.two_cards { self.render.peak_bytes() } else { 0 }
    }
}
