//! The language model's keys and values, for several pieces at once.
//!
//! ```text
//! | voice 0 | voice 1 | ... | lane 0: a piece's text, then its rows | lane 1 | ...
//! ```
//!
//! A voice is the part of a prompt before the text. Its lanes share it, and it stays for later requests.

use anyhow::Result;
use m3_kernels::ops::{CopyCache, Span};
use m3_kernels::{Cache, Program, View, Workload};

use super::prompt::Token;
use super::talker::{CHUNK, Talker};
use crate::nn::stack::{Context, rope};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Layout {
    pub voices: usize,
    pub voice_cells: usize,
    pub lanes: usize,
    pub lane_cells: usize,
}

impl Layout {
    pub fn covers(&self, other: &Self) -> bool {
        self.voices >= other.voices
            && self.voice_cells >= other.voice_cells
            && self.lanes >= other.lanes
            && self.lane_cells >= other.lane_cells
    }

    fn first_cell_of_lane(&self, lane: usize) -> usize {
        self.voices * self.voice_cells + lane * self.lane_cells
    }
}

/// Where a piece is in the cache.
#[derive(Clone, Copy, Default)]
pub struct Seat {
    pub voice: usize,
    pub lane: usize,
}

#[derive(Default)]
struct Held {
    tokens: Vec<Token>,
    /// Higher for a later use, and 0 for none.
    used: u64,
}

pub struct KvCache {
    pub layout: Layout,
    layers: Vec<Cache>,
    rope: View,
    voices: Vec<Held>,
}

impl KvCache {
    /// It takes over the latest voices that fit of an `earlier` one.
    pub fn new(talker: &Talker, layout: Layout, earlier: Option<Self>) -> Result<Self> {
        let (Talker { device, config, lm, .. }, mut kept, mut layers) = (talker, Vec::new(), Vec::new());
        let mut old_layers = Vec::new().into_iter();
        if let Some(earlier) = earlier {
            old_layers = earlier.layers.into_iter();
            kept.extend((0..).step_by(earlier.layout.voice_cells).zip(earlier.voices));
        }
        kept.retain(|(_, held)| (1..=layout.voice_cells).contains(&held.tokens.len()));
        kept.sort_by_key(|(_, held)| std::cmp::Reverse(held.used));
        kept.truncate(layout.voices);
        // A layer at a time, so that the old cache and the new are never both whole.
        for _ in &lm.stack.blocks {
            let from = old_layers.next().filter(|_| !kept.is_empty());
            let to = lm.stack.cache(device, layout.first_cell_of_lane(layout.lanes))?;
            if let Some(from) = from {
                let mut program = Program::new(Workload::Bulk);
                for (to_cell, &(from_cell, ref held)) in (0..).step_by(layout.voice_cells).zip(&kept) {
                    let cells = held.tokens.len();
                    program.push(CopyCache { from: from.clone(), from_cell, to: to.clone(), to_cell, cells });
                }
                device.run_once(program)?;
            }
            layers.push(to);
        }
        let mut voices = Vec::from_iter(kept.into_iter().map(|(_, held)| held));
        voices.resize_with(layout.voices, Held::default);
        let rope = rope(device, layout.voice_cells + layout.lane_cells, config.head_dim, config.rope_theta)?;
        Ok(Self { layout, layers, rope, voices })
    }

    /// Passes `x` through the layers: some new tokens for each of the `spans`. Returns where those are on the device.
    pub fn forward(&self, talker: &Talker, program: &mut Program, x: &View, spans: &[Span]) -> Result<View> {
        let spans = talker.device.upload(spans, Span::WORDS)?;
        let scratch = talker.lm.stack.scratch(&talker.device, x.rows)?;
        talker.lm.stack.forward(
            program,
            x,
            &Context { caches: &self.layers, spans: &spans, rope: Some(&self.rope), scratch: &scratch },
        );
        Ok(spans)
    }

    /// Runs up to a [`CHUNK`] of a prompt's tokens, which follow those of `span`.
    pub fn prefill(&self, talker: &Talker, tokens: &[Token], span: Span) -> Result<()> {
        let x = talker.device.derived_buffer(tokens.len(), talker.config.hidden_size, || talker.embed(tokens))?;
        let mut program = Program::new(Workload::Bulk);
        program.enter("prompt");
        self.forward(talker, &mut program, &x, &[span])?;
        talker.device.run_once(program)
    }

    pub fn held_voices(&self) -> usize {
        self.voices.iter().filter(|held| held.used > 0).count()
    }

    /// A seat beside those that are `taken`, for a piece in a `voice`, and how many of the voice's tokens are there
    /// already. A new voice takes the place of the one that has rested longest.
    pub fn seat(&mut self, voice: &[Token], taken: &[Seat]) -> Option<(Seat, usize)> {
        assert!(voice.len() <= self.layout.voice_cells, "a voice is longer than was planned");
        let lane = (0..self.layout.lanes).find(|&lane| taken.iter().all(|seat| seat.lane != lane))?;
        let idle = (0..self.voices.len()).filter(|&slot| taken.iter().all(|seat| seat.voice != slot));
        let own = self.voices.iter().position(|held| held.tokens == voice);
        let slot = own.or_else(|| idle.min_by_key(|&slot| self.voices[slot].used))?;
        let now = 1 + self.voices.iter().map(|held| held.used).max()?;
        let held = &mut self.voices[slot];
        held.tokens.truncate(held.tokens.iter().zip(voice).take_while(|(old, new)| old == new).count());
        // With no clip it is two tokens, which are not worth keeping.
        held.used = if voice.len() > 2 { now } else { 0 };
        Some((Seat { voice: slot, lane }, held.tokens.len()))
    }

    /// Runs the next tokens of a seat's voice, and says whether there were any.
    pub fn prefill_voice(&mut self, talker: &Talker, seat: Seat, voice: &[Token]) -> Result<bool> {
        let done = self.voices[seat.voice].tokens.len();
        let Some(tokens) = voice[done..].chunks(CHUNK).next() else { return Ok(false) };
        self.prefill(talker, tokens, Span::own(seat.voice * self.layout.voice_cells, done))?;
        self.voices[seat.voice].tokens.extend_from_slice(tokens);
        Ok(true)
    }

    /// A seat's voice, and the first `own_len` tokens after it.
    pub fn span(&self, seat: Seat, own_len: usize) -> Span {
        Span {
            shared_start: (seat.voice * self.layout.voice_cells) as u32,
            shared_len: self.voices[seat.voice].tokens.len() as u32,
            ..Span::own(self.layout.first_cell_of_lane(seat.lane), own_len)
        }
    }
}
