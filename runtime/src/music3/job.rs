//! A request, checked against a model and turned into counts of tokens and frames.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use m3_message::{Field, Message, message};
use m3_model::{Configs, Weights};

use super::adapters::Overlays;
use super::lrc::Aligner;
use super::prompt::{Prompt, Tokenizer};
use super::recipe::StopReason;
use super::request::{EarlierText, Request};
use super::schedule::Step;
use super::solver::Solver;
use super::trace::Trace;
use super::windows::{Geometry, MAX_FRAMES};
use crate::arithmetic::{DitArithmetic, KvType};
use crate::time::Clock;

/// The steps after a replaced span that rank its candidates. They go through the weights in one pass.
const SCORED_STEPS: usize = 64;

/// Each costs a pass over the song's opening.
const MAX_EARLIER_TEXTS: usize = 64;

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

/// An edit is composed as several simpler jobs, which are copies of its own with some fields changed.
#[derive(Clone)]
pub struct Job<'a> {
    /// Its place in its batch.
    pub index: usize,
    pub request: &'a Request,
    pub probe: Probe<'a>,
    pub arithmetic: Arithmetic,
    /// The request's, or the variant's.
    pub step_tolerance: f64,
    pub overlays: Overlays,
    pub prompt: Prompt,
    /// The request's, less those that change nothing.
    pub earlier_text: Vec<(EarlierText, Prompt)>,
    pub aligner: Option<Aligner>,
    /// The takes that it composes.
    pub takes: Range<usize>,
    known: Cow<'a, [Vec<u32>]>,
    known_to_end: bool,
    /// The renderer has had the steps before this one, with an earlier text.
    pub first_sent: usize,
    /// For an audition, the steps after its last that each take's cache has room for.
    pub scored_steps: Option<usize>,
    pub geometry: Geometry,
    /// The stop code is held back until the song has this many frames.
    pub min_frames: usize,
    pub max_frames: usize,
    /// The seconds at which memory cuts a song that was given no duration.
    pub bound: Option<usize>,
    /// The codes of the trace to force, or none.
    pub forced: Vec<Vec<u32>>,
    /// Set by the thread that renders, for the one that composes.
    failed: Arc<AtomicBool>,
}

impl<'a> Job<'a> {
    pub fn new(
        index: usize,
        request: &'a Request,
        probe: Probe<'a>,
        (arithmetic, step_tolerance): (Arithmetic, f64),
        overlays: Overlays,
        weights: &Weights,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let (settings, configs) = (&request.settings, weights.configs());
        let geometry = Geometry::new(&configs.condition_encoder, settings.hop_frames);
        let min_frames = settings.min_duration.map_or(0, |seconds| geometry.frames_lasting(seconds));
        let cap = settings.duration.map_or(MAX_FRAMES, |seconds| (seconds * geometry.frame_rate()) as usize);
        let min_frames = min_frames.max(settings.continue_to_frame.unwrap_or(0).min(cap));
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
        let prompt = tokenizer.prompt(&request.caption, &request.lyrics, request.literal_lyrics)?;
        let earlier_text = earlier_text(request, max_frames, &prompt, tokenizer)?;
        Ok(Self {
            index,
            request,
            probe,
            arithmetic,
            step_tolerance,
            overlays,
            aligner: request.lrc.then(|| Aligner::new(weights, tokenizer, &prompt)).transpose()?,
            prompt,
            takes: 0..request.takes,
            known: Cow::Borrowed(&request.known),
            known_to_end: request.known_to_end,
            first_sent: earlier_text.last().map_or(0, |(text, _)| text.frames + 1),
            earlier_text,
            scored_steps: None,
            geometry,
            min_frames,
            max_frames,
            bound: None,
            forced,
            failed: Arc::default(),
        })
    }

    /// For each earlier text, a job that follows the song with it, and sends the steps for which it holds.
    pub fn openings(&self) -> impl Iterator<Item = Self> {
        self.earlier_text.iter().scan(0, |next, (text, prompt)| {
            let first_sent = std::mem::replace(next, text.frames + 1);
            Some(Self {
                prompt: prompt.clone(),
                max_frames: text.frames.min(self.max_frames),
                first_sent,
                ..self.clone()
            })
        })
    }

    /// If a span is replaced, a job whose takes are the candidates, and end with the span.
    pub fn audition(&self) -> Option<Self> {
        let redraw = self.request.redraw.as_ref().filter(|redraw| redraw.frames.start + 1 < self.known().len())?;
        let end = redraw.frames.end.min(self.known().len() - 1);
        let scored_steps = SCORED_STEPS.min(self.known().len() - 1 - end);
        Some(Self {
            takes: 0..self.takes.len().max(if scored_steps > 0 { redraw.candidates } else { 1 }),
            known: self.known[..=redraw.frames.start].to_vec().into(),
            known_to_end: false,
            first_sent: 0,
            scored_steps: Some(scored_steps),
            min_frames: end,
            max_frames: end,
            ..self.clone()
        })
    }

    /// A job that makes one take from other codes.
    pub fn with_codes(&self, take: usize, codes: Vec<Vec<u32>>) -> Self {
        Self { takes: take..take + 1, known: codes.into(), ..self.clone() }
    }

    /// What fills in some of `steps`, unless all are run.
    pub fn solver<'s>(&self, steps: &'s [Step]) -> Option<Solver<'s>> {
        let has_guidance = self.request.settings.guidance != 1.0;
        (self.step_tolerance > 0.0).then_some(Solver { steps, tolerance: self.step_tolerance, has_guidance })
    }

    /// Whether only the model decides how long the song is.
    pub fn is_open(&self) -> bool {
        self.request.settings.duration.is_none() && self.known_ending().is_none() && self.forced.is_empty()
    }

    /// The seconds that the song lasts whatever the model draws.
    pub fn least_seconds(&self) -> usize {
        (self.min_frames.max(self.known().len()) as f64 / self.geometry.frame_rate()).ceil() as usize
    }

    /// The same job, cut as a duration of `seconds` would cut it.
    pub fn cut_at(&self, seconds: usize) -> Self {
        let frames = (seconds as f64 * self.geometry.frame_rate()) as usize;
        Self { max_frames: frames.clamp(1, MAX_FRAMES), ..self.clone() }
    }

    /// `what` happens at the bound, and what would move it.
    pub fn about_bound(&self, what: &str) -> Option<Message> {
        let bound = format!("memory holds {} of song, so {what}; a smaller variant", Clock(self.bound? as f64));
        let mut notice = message!(Quality, bound);
        if self.request.takes > 1 {
            notice = notice.then(" or fewer ").then(Field::Takes);
        }
        if self.arithmetic.kv_type != KvType::Q8_0 {
            notice = notice.then(" or ").then((Field::KvType, KvType::Q8_0));
        }
        Some(notice.then(" would allow more").about(Field::Duration))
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
        &self.known[..self.known.len().min(self.max_frames + 1)]
    }

    /// Why the song ends after its known steps, if it does.
    pub fn known_ending(&self) -> Option<StopReason> {
        match self.known().len() {
            steps if steps > self.max_frames => Some(StopReason::Duration),
            steps => (self.known_to_end && steps > self.min_frames.max(1)).then_some(StopReason::End),
        }
    }

    /// The steps that all takes have in common.
    pub fn shared_steps(&self) -> usize {
        let prefix = match (self.takes.len(), self.request.prefix_frames) {
            _ if self.scored_steps.is_some() => 0,
            (1, _) => self.steps(),
            (_, 0) => 0,
            (_, frames) => frames + 1,
        };
        prefix.max(self.known().len()).min(self.steps())
    }

    /// The positions that the longest outcome needs.
    pub fn positions(&self) -> usize {
        self.prompt_len() + self.steps() + self.scored_steps.unwrap_or(0)
    }

    /// What the user should know before the work starts.
    pub fn notices(&self, configs: &Configs) -> Vec<Message> {
        let mut notices = self.prompt.messages.clone();
        notices.extend_from_slice(&self.overlays.notices);
        notices.extend(self.about_bound("one that has not ended by then is cut there"));
        let (tokens, trained) = (self.prompt.ids[0].len(), configs.language_model.max_position_embeddings);
        if self.positions() > trained {
            let seconds = trained.saturating_sub(tokens) as f64 / self.geometry.frame_rate();
            let warning = format!(
                "with this prompt of {tokens} tokens, a song passes the model's {trained} trained positions after \
                 {seconds:.0} s and may lose its way there; shorten the text, or set "
            );
            notices.push(message!(Quality, warning, Field::Duration));
        }
        if let Some(audition) = self.audition() {
            let unranked = "nothing follows the span, so there is nothing to rank its versions by";
            notices.extend((audition.scored_steps == Some(0)).then(|| message!(Other, unranked).about(Field::To)));
        } else if self.request.takes > 1 && self.shared_steps() == self.steps() {
            let shared = "the takes share the whole song's codes; give fewer ";
            notices.push(message!(Other, shared, Field::PrefixFrames, " or a longer ", Field::Duration));
        }
        notices
    }
}

fn earlier_text(
    request: &Request,
    max_frames: usize,
    last: &Prompt,
    tokenizer: &Tokenizer,
) -> Result<Vec<(EarlierText, Prompt)>> {
    let too_many = format!(
        "the song has had {MAX_EARLIER_TEXTS} edits with new text; to render it all with the last, delete earlier_text \
         from its recipe"
    );
    ensure!(request.earlier_text.len() <= MAX_EARLIER_TEXTS, message!(Invalid, too_many));
    let mut texts: Vec<(EarlierText, Prompt)> = Vec::new();
    for text in &request.earlier_text {
        let frames = text.frames.min(max_frames).min(request.known.len().saturating_sub(1));
        if frames > texts.last().map_or(0, |(before, _)| before.frames) {
            let prompt = tokenizer.prompt(&text.caption, &text.lyrics, text.literal_lyrics)?;
            texts.pop_if(|(_, before)| before.ids == prompt.ids);
            texts.push((EarlierText { frames, ..text.clone() }, prompt));
        }
    }
    texts.pop_if(|(_, before)| before.ids == last.ids);
    Ok(texts)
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
