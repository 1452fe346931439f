//! One request under way: which piece to draw next, whether a draw will do, and all that its listener hears.
//!
//! Pieces end in any order. They wait as codes for their turn, and only so many are drawn ahead, so memory is steady.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use m3_message::{Field, message};

use super::codec::Decoder;
use super::pieces::letters;
use super::playback::{Playback, STREAMED};
use super::prompt::{Token, Tokenizer};
use super::recipe::{Line, Take};
use super::report::{Event, Guarded, Listener, Piece, Probe, Report};
use super::request::Request;
use super::script::{Role, Script};
use super::step::Lane;
use super::voice::Reference;
use crate::nn::timed;

/// The draws that a piece gets before the best of them has to do.
const TRIES: u32 = 3;

/// Twice what a very fast speaker manages. A piece that ends sooner has left words out.
const MOST_LETTERS_A_SECOND: usize = 50;

/// For each piece of a batch, how far drawing may get ahead of the audio.
const AHEAD: usize = 4;

/// Of pieces that went wrong. A book with the wrong limit would have thousands.
const MOST_WARNINGS: usize = 20;

pub struct Reading<'a> {
    pub request: &'a Request,
    pub script: Arc<Script>,
    pub report: Report,
    /// The start of the recipe, until there is a take to save with it.
    pub unsaved: String,
    tokenizer: Arc<Tokenizer>,
    probe: Probe<'a>,
    frame_rate: usize,
    started: Instant,
    /// The part of the prompt that each role's pieces share.
    voices: BTreeMap<Role, Arc<[Token]>>,
    /// While the request's own voice waits for it, the piece that will be its clip, and the voice of that piece.
    lead: Option<(usize, Arc<[Token]>)>,
    /// The pieces that have yet to begin, in order.
    waiting: VecDeque<usize>,
    /// For each piece that is being drawn, its prompt's length, and how much of that was kept.
    prompts: BTreeMap<usize, (usize, usize)>,
    /// The best bad draw of pieces that get another, and the takes that wait for their turn.
    spare: BTreeMap<usize, Take>,
    ready: BTreeMap<usize, Take>,
    playback: Playback,
    /// Where the current piece began, once it has.
    start: Option<usize>,
    warnings: usize,
}

impl<'a> Reading<'a> {
    pub fn new(
        request: &'a Request,
        script: Arc<Script>,
        tokenizer: Arc<Tokenizer>,
        codec: &m3_model::higgs::Codec,
        probe: Probe<'a>,
        started: Instant,
    ) -> Result<Self> {
        Ok(Self {
            waiting: (0..script.pieces.len()).filter(|&piece| request.lacks(piece)).collect(),
            playback: Playback::new(codec.sample_rate as u32, request.speed)?,
            frame_rate: codec.frame_rate(),
            request,
            script,
            tokenizer,
            probe,
            started,
            report: Report::default(),
            unsaved: String::new(),
            voices: BTreeMap::new(),
            lead: None,
            prompts: BTreeMap::new(),
            spare: BTreeMap::new(),
            ready: BTreeMap::new(),
            start: None,
            warnings: 0,
        })
    }

    pub fn add_voice(&mut self, role: Role, reference: &Reference) -> Result<()> {
        self.voices.insert(role, self.tokenizer.shared_part(Some(reference))?);
        Ok(())
    }

    /// Has `lead` drawn first, in the voice of `earlier` if there is one, and makes it the request's own voice.
    pub fn lead_with(&mut self, lead: usize, earlier: Option<&Reference>) -> Result<()> {
        self.lead = Some((lead, self.tokenizer.shared_part(earlier)?));
        self.waiting.retain(|&piece| piece != lead);
        self.waiting.push_front(lead);
        Ok(())
    }

    /// The pieces whose audio has been sent.
    fn done(&self) -> usize {
        self.report.pieces.len()
    }

    pub fn is_done(&self) -> bool {
        self.done() == self.script.pieces.len()
    }

    pub fn lanes(&self) -> usize {
        self.prompts.len()
    }

    /// The piece that could begin now, and its voice.
    pub fn next(&self) -> Option<(usize, Arc<[Token]>)> {
        let piece = *self.waiting.front().filter(|_| self.lanes() < self.request.batch)?;
        if let Some(lead) = self.lead.clone().filter(|(lead, _)| *lead == piece) {
            return Some(lead);
        }
        // The first sound does not wait for the prompts of other pieces.
        let ahead = if self.request.live && self.report.samples == 0 { 1 } else { AHEAD * self.request.batch };
        let voice = self.voices.get(&self.script.pieces[piece].voice).filter(|_| piece < self.done() + ahead)?;
        Some((piece, voice.clone()))
    }

    /// Begins the [`next`](Self::next) piece, and gives its part of the prompt.
    pub fn begin(&mut self, voice: &[Token], kept: usize) -> Result<Vec<Token>> {
        let piece = self.waiting.pop_front().expect("a next piece");
        let tokens = self.tokenizer.own_part(&self.script.pieces[piece].text)?;
        self.prompts.insert(piece, (voice.len() + tokens.len(), kept));
        Ok(tokens)
    }

    /// The draws of a piece before this request.
    pub fn earlier_draws(&self, piece: usize) -> u32 {
        self.request.recipe.as_ref().map_or(0, |recipe| recipe.draws(piece))
    }

    pub fn progress(&self, rows: usize, listener: &mut Guarded) -> Result<()> {
        listener.event(Event::Progress { piece: self.done(), pieces: self.script.pieces.len(), rows })
    }

    fn is_live(&self, piece: usize) -> bool {
        self.request.live && piece == 0
    }

    /// Plays what there is of a lane that goes on, if anyone is waiting for it.
    pub fn follow(&mut self, lane: &Lane, decoder: &Decoder, listener: &mut Guarded) -> Result<()> {
        while self.is_live(lane.piece)
            && !self.probe.whole
            && let Some(audio) =
                timed(&mut self.report.times.codec_s, || self.playback.live(decoder, &lane.drawn.frames))?
        {
            self.send_of_piece(&audio, listener)?;
        }
        Ok(())
    }

    fn fewest_frames(&self, piece: usize) -> usize {
        letters(&self.script.pieces[piece].text) * self.frame_rate / MOST_LETTERS_A_SECOND
    }

    /// Takes a lane that is over, and says whether its piece is to be drawn again.
    pub fn judge(&mut self, lane: &Lane, decoder: &Decoder, listener: &mut Guarded) -> Result<bool> {
        let (piece, frames, ended) = (lane.piece, &lane.drawn.frames, lane.drawn.has_ended());
        let (fewest, draws) = (self.fewest_frames(piece), lane.earlier_draws + 1);
        let is_good = ended && frames.len() >= fewest;
        let text_sha256 = Take::hash_of(&self.script.pieces[piece]);
        let mut take = Take { number: piece + 1, draws, ended, text_sha256, codes: frames.clone(), ..Take::default() };
        // Of bad draws, the longest has lost the fewest words.
        if let Some(spare) = self.spare.remove(&piece).filter(|spare| !is_good && spare.codes.len() >= frames.len()) {
            take = Take { draws, ..spare };
        }
        let is_heard = self.is_live(piece) && (!ended || frames.len() >= Playback::head_start(decoder));
        let could_do_better = self.request.max_rows > fewest + self.tokenizer.pattern.lag() && !self.probe.trace;
        if !is_good && !is_heard && could_do_better && draws < self.earlier_draws(piece) + TRIES {
            self.spare.insert(piece, take);
            return Ok(true);
        }

        if self.lead.take_if(|(lead, _)| *lead == piece).is_some() {
            self.add_voice(None, &take.as_reference(&self.script))?;
        }
        (take.prompt_tokens, take.kept_tokens) = self.prompts.remove(&piece).expect("a piece that has begun");
        listener.event(Event::Recipe(&(std::mem::take(&mut self.unsaved) + &Line::Take(take.clone()).to_json())))?;
        self.ready.insert(piece, take);
        Ok(false)
    }

    /// Plays the pieces whose turn has come.
    pub fn deliver(&mut self, decoder: &Decoder, listener: &mut Guarded) -> Result<()> {
        while !self.is_done() {
            let piece = self.done();
            let take = match (self.ready.remove(&piece), &self.request.recipe) {
                (Some(take), _) => take,
                (None, Some(recipe)) if !self.request.lacks(piece) => {
                    let read =
                        || recipe.take(piece).and_then(|take| self.tokenizer.pattern.check(&take.codes).map(|()| take));
                    read().with_context(|| format!("cannot use the recipe's codes of piece {}", piece + 1))?
                }
                _ => break,
            };
            self.play(&take, decoder, listener)?;
            self.progress(0, listener)?;
        }
        Ok(())
    }

    fn play(&mut self, take: &Take, decoder: &Decoder, listener: &mut Guarded) -> Result<()> {
        self.warn_of(take, listener)?;
        let most = if self.probe.whole { usize::MAX } else { STREAMED[1] };
        while let Some(audio) =
            timed(&mut self.report.times.codec_s, || self.playback.rest(decoder, &take.codes, !take.ended, most))?
        {
            self.send_of_piece(&audio, listener)?;
        }
        let passage = &self.script.pieces[self.done()];
        let piece = Piece {
            text: passage.text.clone(),
            prompt_tokens: take.prompt_tokens,
            kept_tokens: take.kept_tokens,
            rows: take.codes.len() + self.tokenizer.pattern.lag(),
            frames: take.codes.len(),
            ended: take.ended,
            number: take.number,
            voice: passage.voice.clone(),
            heading: passage.heading,
            draws: take.draws,
            start_s: self.playback.seconds(self.start.take().expect("a piece has audio")),
            end_s: self.playback.seconds(self.report.samples),
        };
        listener.event(Event::Piece(&piece)).map(|()| self.report.pieces.push(piece))
    }

    fn warn_of(&mut self, take: &Take, listener: &mut Guarded) -> Result<()> {
        let (which, so) =
            (format!("piece {} of {}", take.number, self.script.pieces.len()), ", so words may be missing; ");
        let warning = if !take.ended {
            let cut =
                format!("the limit of {} rows cut {which} short", take.codes.len() + self.tokenizer.pattern.lag());
            message!(Quality, cut, so, "raise ", Field::MaxRows, ", or try another ", Field::Seed)
        } else if take.codes.len() < self.fewest_frames(self.done()) {
            message!(Quality, which, " ended too early for its text", so, "try another ", Field::Seed)
        } else {
            return Ok(());
        };
        self.warnings += 1;
        if self.warnings <= MOST_WARNINGS { listener.event(Event::Message(&warning)) } else { Ok(()) }
    }

    fn send_of_piece(&mut self, audio: &[f32], listener: &mut Guarded) -> Result<()> {
        if self.start.is_none() {
            self.send(&self.playback.pause(self.script.pieces[self.done()].pause_s), listener)?;
            self.start = Some(self.report.samples);
        }
        self.send(audio, listener)
    }

    fn send(&mut self, audio: &[f32], listener: &mut Guarded) -> Result<()> {
        if audio.is_empty() {
            return Ok(());
        }
        if self.report.samples == 0 {
            self.report.times.first_audio_s = self.started.elapsed().as_secs_f64();
        }
        self.report.samples += audio.len();
        listener.event(Event::Audio(audio))
    }

    /// Once it [is done](Self::is_done).
    pub fn finish(&mut self, listener: &mut Guarded) -> Result<Report> {
        self.send(&self.playback.pause(self.script.end_pause_s), listener)?;
        if self.request.recipe.is_some() && !self.unsaved.is_empty() {
            listener.event(Event::Recipe(&self.unsaved))?;
        }
        if self.warnings > MOST_WARNINGS {
            let more = format!("{} more pieces were cut short or ended too early", self.warnings - MOST_WARNINGS);
            listener.event(Event::Message(&message!(Quality, more)))?;
        }
        if !self.playback.heard && self.done() > 0 {
            let cure = ", or check the package with `m3-convert verify`";
            listener.event(Event::Message(&message!(
                Quality,
                "the speech is silent; try another ",
                Field::Seed,
                cure
            )))?;
        }
        self.report.times.wall_s = self.started.elapsed().as_secs_f64();
        Ok(std::mem::take(&mut self.report))
    }
}
