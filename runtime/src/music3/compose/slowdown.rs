//! Notices when composing is slow because the GPU's memory has run over. Windows then moves part of it to the host
//! without a word, and every step reads that part across the bus.

use anyhow::Result;
use m3_kernels::{Device, Work};
use m3_message::{Field, Message, message};

use crate::memory;

/// The steps that are judged together.
const STRETCH: usize = 64;
/// Rendering beside it, or a hot card, costs less than this factor.
const TOO_SLOW: f64 = 3.0;

#[derive(Default)]
pub struct Slowdown {
    steps: usize,
    taken_s: f64,
    expected_s: f64,
    is_told: bool,
}

impl Slowdown {
    /// Counts some steps, each of which was `work`. Gives its notice only once.
    pub fn after(&mut self, device: &Device, steps: usize, work: &Work, seconds: f64) -> Result<Option<Message>> {
        let Some(pace) = device.pace().filter(|_| !self.is_told) else { return Ok(None) };
        self.steps += steps;
        self.taken_s += seconds;
        self.expected_s += steps as f64 * pace.seconds(work);
        if self.steps < STRETCH {
            return Ok(None);
        }
        let factor = self.taken_s / self.expected_s;
        *self = Self { is_told: factor > TOO_SLOW && memory::is_full(device)?, ..Self::default() };
        let cause = format!(
            "composing takes {factor:.0} times as long as it should, and the GPU's memory is full, so its driver has \
             probably moved part of the model to the host's memory; close other programs that use the GPU, or leave \
             them room with "
        );
        Ok(self.is_told.then(|| message!(OutOfMemory, cause, Field::MemoryLimit)))
    }
}
