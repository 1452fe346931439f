//! The memory plan: whether the whole model fits at once, or one half at a time. Layers are never swapped, because
//! that would take hours.

use std::fmt;

use super::compose::Room;
use crate::memory::Size;
use crate::time::Clock;

/// How the model's two halves, the composer and the renderer, share memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Residency {
    /// Both stay loaded, and windows are rendered while the song is composed.
    Resident,
    /// The whole song is composed, then the composer makes way for the renderer.
    Staged,
}

/// The memory that a request needs, in bytes, counted by a dry run of the code that allocates it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// None if the request does not fit.
    pub residency: Option<Residency>,
    /// The language model, the depth decoder and the KV cache.
    pub compose_bytes: u64,
    /// The condition encoder, the DiT, the vocoder and their buffers.
    pub render_bytes: u64,
    /// The seconds that it is for, if the request has no duration and memory does not hold the model's 360. A song that
    /// has not ended by then is cut. Of a batch, it is the shortest.
    pub bound: Option<f64>,
    /// What is free, or the limit if that is lower, where either is known. With two cards, for each half.
    available: [Option<u64>; 2],
    two_cards: bool,
    pub(super) room: Room,
}

impl Plan {
    /// Both halves share a card only if they fit in what is `dependable`, since staging is always there to turn to.
    pub(super) fn new(
        needs: [u64; 2],
        room: Room,
        available: [Option<u64>; 2],
        dependable: Option<u64>,
        two_cards: bool,
    ) -> Self {
        let fits = |bytes: u64, half: usize| available[half].is_none_or(|available| bytes <= available);
        let residency = match fits(needs[0], 0) && fits(needs[1], 1) {
            false => None,
            true if two_cards || dependable.is_none_or(|bytes| needs[0] + needs[1] <= bytes) => {
                Some(Residency::Resident)
            }
            true => Some(Residency::Staged),
        };
        Self { residency, compose_bytes: needs[0], render_bytes: needs[1], bound: None, available, two_cards, room }
    }

    /// The most that is allocated at once.
    pub fn peak_bytes(&self) -> u64 {
        match self.residency {
            Some(Residency::Resident) => self.compose_bytes + self.render_bytes,
            _ => self.compose_bytes.max(self.render_bytes),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let how = match self.residency {
            Some(Residency::Resident) if self.two_cards => "resident on two cards",
            Some(Residency::Resident) => "resident",
            Some(Residency::Staged) => "staged",
            None => "does not fit",
        };
        let [compose, render, peak] = [self.compose_bytes, self.render_bytes, self.peak_bytes()].map(Size);
        write!(formatter, "{how}: {peak} at the peak ({compose} to compose, {render} to render)")?;
        if let Some(seconds) = self.bound {
            write!(formatter, " for a song of up to {}", Clock(seconds))?;
        }
        match self.available {
            [Some(first), Some(second)] if self.two_cards => {
                write!(formatter, ", {} and {} available", Size(first), Size(second))
            }
            [Some(available), _] => write!(formatter, ", {} available", Size(available)),
            _ => Ok(()),
        }
    }
}
