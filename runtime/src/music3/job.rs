//! A request, checked against a model and turned into counts of tokens and frames.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use m3_message::{Field, Message, message};
use m3_model::Configs;

use super::prompt::{Prompt, Tokenizer};
use super::recipe::StopReason;
use super::request::Request;
use super::trace::Trace;
use super::windows::{Geometry, MAX_FRAMES};
use crate::arithmetic::{DitArithmetic, KvType};

/// Ways to look inside a run, for comparing it with the reference.
#[derive(Clone, Copy, Default)]
pub struct Probe<'a> {
    /// Take the codes, the frame count and the noise from this trace.
    pub force: Option<&'a Trace>,
    /// Record a trace.
    pub trace: bool,
}

/// What a request's arithmetic comes to on its devices. Jobs share the weights' reads only if theirs is the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Arithmetic {
    /// Never `Auto`.
    pub dit: DitArithmetic,
    pub kv_type: KvType,
}

pub struct Job<'a> {
    /// Its place in its batch.
    pub index: usize,
    pub request: &'a Request,
    pub probe: Probe<'a>,
    pub arithmetic: Arithmetic,
    pub prompt: Prompt,
    pub geometry: Geometry,
    /// The stop code is held back until the song has this many frames.
    pub min_frames: usize,
    pub max_frames: usize,
    /// The codes of the trace to force, or none.
    pub forced: Vec<Vec<u32>>,
    /// Set by the thread that renders, for the one that composes.
    failed: AtomicBool,
}

impl<'a> Job<'a> {
    pub fn new(
        index: usize,
        request: &'a Request,
        probe: Probe<'a>,
        arithmetic: Arithmetic,
        configs: &Configs,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        request.validate()?;
        let settings = &request.settings;
        let geometry = Geometry::new(&configs.condition_encoder, settings.hop_frames);
        let min_frames = settings.min_duration.map_or(0, |seconds| geometry.frames_lasting(seconds));
        let cap = settings.duration.map_or(MAX_FRAMES, |seconds| (seconds * geometry.frame_rate()) as usize);
        let forced = probe.force.map(Trace::codes).transpose()?.unwrap_or_default();
        let max_frames = forced.len().checked_sub(1).unwrap_or(cap.max(min_frames).clamp(1, MAX_FRAMES));

        ensure!(
            (probe.force.is_none() && !probe.trace) || (request.takes == 1 && request.known.is_empty()),
            "forcing and tracing work on one take, made from its text"
        );
        check_codes(&forced, "trace", configs)?;
        check_codes(&request.known, "recipe", configs)?;
        if let Some(trace) = probe.force {
            for window in (0..geometry.count(max_frames)).map(|index| geometry.window(index, max_frames)) {
                trace.noise(window.index, window.latents, configs.transformer.in_channels)?;
            }
        }
        let prompt = tokenizer.prompt(&request.caption, &request.lyrics)?;
        let failed = false.into();
        Ok(Self { index, request, probe, arithmetic, prompt, geometry, min_frames, max_frames, forced, failed })
    }

    pub fn fail(&self) {
        self.failed.store(true, Relaxed);
    }

    pub fn ensure_wanted(&self) -> Result<()> {
        ensure!(!self.failed.load(Relaxed), "the job is over");
        Ok(())
    }

    /// The tokens of a row's prompt pass: all but the last.
    pub fn prompt_len(&self) -> usize {
        self.prompt.ids[0].len() - 1
    }

    /// The most steps that the language model takes. Step 0 is fed back but never heard.
    pub fn steps(&self) -> usize {
        self.known_ending().map_or(self.max_frames + 1, |_| self.known().len())
    }

    /// The steps that a recipe has decided.
    pub fn known(&self) -> &[Vec<u32>] {
        &self.request.known[..self.request.known.len().min(self.max_frames + 1)]
    }

    /// Why the song ends after its known steps, if it does.
    pub fn known_ending(&self) -> Option<StopReason> {
        match self.known().len() {
            steps if steps > self.max_frames => Some(StopReason::Duration),
            steps => (self.request.known_to_end && steps > self.min_frames.max(1)).then_some(StopReason::End),
        }
    }

    /// The steps that all takes have in common.
    pub fn shared_steps(&self) -> usize {
        let prefix = match (self.request.takes, self.request.prefix_frames) {
            (1, _) => self.steps(),
            (_, 0) => 0,
            (_, frames) => frames + 1,
        };
        prefix.max(self.known().len()).min(self.steps())
    }

    /// The positions that the longest outcome needs.
    pub fn positions(&self) -> usize {
        self.prompt_len() + self.steps()
    }

    /// What the user should know before the work starts.
    pub fn notices(&self, configs: &Configs) -> Vec<Message> {
        let mut notices = self.prompt.messages.clone();
        let (tokens, trained) = (self.prompt.ids[0].len(), configs.language_model.max_position_embeddings);
        if self.positions() > trained {
            let seconds = trained.saturating_sub(tokens) as f64 / self.geometry.frame_rate();
            let warning = format!(
                "with this prompt of {tokens} tokens, a song passes the model's {trained} trained positions after \
                 {seconds:.0} s and may lose its way there; shorten the text, or set "
            );
            notices.push(message!(Quality, warning, Field::Duration));
        }
        if self.request.takes > 1 && self.shared_steps() == self.steps() {
            let shared = "the takes share the whole song's codes; give fewer ";
            notices.push(message!(Other, shared, Field::PrefixFrames, " or a longer ", Field::Duration));
        }
        notices
    }
}

fn check_codes(steps: &[Vec<u32>], source: &str, configs: &Configs) -> Result<()> {
    let (semantic, depth) = (configs.language_model.semantic_vocab_size, &configs.depth_decoder);
    let limits = || std::iter::once(semantic).chain(std::iter::repeat(depth.audio_vocab_size));
    for (step, codes) in steps.iter().enumerate() {
        ensure!(
            codes.len() == depth.num_codebooks
                && codes.iter().zip(limits()).all(|(&code, limit)| (code as usize) < limit),
            "step {step} of the {source} does not fit this model, which has one code below {semantic} and {} below {}; \
             use the model that made it",
            depth.num_codebooks - 1,
            depth.audio_vocab_size
        );
    }
    Ok(())
}
