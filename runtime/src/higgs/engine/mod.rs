//! One variant on its device, and what it keeps between requests: its weights, and recent voices.

mod planning;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use m3_kernels::Device;
use m3_message::{Field, message};
use m3_model::higgs::Weights;

use self::planning::Need;
use super::batch::{Batch, Member, fail_all};
use super::codec::{self, Decoder};
use super::delay::Codes;
use super::kv_cache::KvCache;
use super::playback::STREAMED;
use super::prompt::Tokenizer;
use super::reading::Reading;
use super::recipe::{Header, Line, Recipe};
use super::report::{Event, Guarded, Listener, Probe, Report, Trace, alone};
use super::request::Request;
use super::saved_voice::SavedVoice;
use super::step::{Lane, Step};
use super::talker::{CHUNK, Talker};
use super::voice::{Reference, Source, Voice};
use crate::arithmetic::KvType;
use crate::memory::{available, dependable};
use crate::nn::timed;

/// The voices whose codes are kept. The longest takes some 200 kB.
const KEPT_CLIPS: usize = 32;

/// In no config, whose limit is four times this.
const TRAINED_POSITIONS: usize = 8192;

/// What a stock voice says to become a clip, and its limit. A change to either changes every stock voice.
const STOCK_TEXT: &str = "Good morning. The weather by the harbour is clear today, and I would be glad to read to you.";
const STOCK_ROWS: usize = 300;

/// The weights go to the device when the first request needs them.
pub struct Engine {
    weights: Weights,
    tokenizer: Arc<Tokenizer>,
    device: Device,
    memory_limit: Option<u64>,
    kv_type: KvType,
    networks: Option<Arc<(Talker, Decoder)>>,
    cache: Option<KvCache>,
    /// By the hash of their source, the latest first.
    clips: VecDeque<([u8; 32], Reference)>,
}

impl Engine {
    pub fn new(weights: Weights, device: Device, memory_limit: Option<u64>) -> Result<Self> {
        Ok(Self::with_tokenizer(Tokenizer::load(&weights)?.into(), weights, device, memory_limit))
    }

    /// The weights' own, which is slow to load.
    pub fn with_tokenizer(
        tokenizer: Arc<Tokenizer>,
        weights: Weights,
        device: Device,
        memory_limit: Option<u64>,
    ) -> Self {
        let (networks, cache, clips) = Default::default();
        Self { weights, tokenizer, device, memory_limit, kv_type: KvType::F16, networks, cache, clips }
    }

    pub fn with_kv_type(self, kv_type: KvType) -> Self {
        Self { kv_type, networks: None, cache: None, ..self }
    }

    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    fn load(&self, device: &Device) -> Result<(Talker, Decoder)> {
        let networks = (Talker::load(device, &self.weights, self.kv_type)?, Decoder::load(device, &self.weights)?);
        device.finish().map(|()| networks)
    }

    /// The networks, which are loaded on first use.
    fn networks(&mut self) -> Result<Arc<(Talker, Decoder)>> {
        let networks = self.networks.take().map_or_else(|| self.load(&self.device).map(Arc::new), Ok)?;
        Ok(self.networks.insert(networks).clone())
    }

    /// A second engine on the same weights, which a listener of the `running` requests may speak with. It has the
    /// memory that those leave.
    pub fn beside(&mut self, running: &[&Request]) -> Result<Self> {
        let dry = self.device.dry_run();
        let weight_bytes = self.load(&dry).map(|_networks| dry.live_bytes())?;
        let taken = self.plan_batch(running)?.saturating_sub(weight_bytes);
        let memory_limit = dependable(&self.device, self.memory_limit)?.map(|room| room.saturating_sub(taken));
        let second =
            Self::with_tokenizer(self.tokenizer.clone(), self.weights.clone(), self.device.clone(), memory_limit);
        Ok(Self { networks: Some(self.networks()?), clips: self.clips.clone(), ..second.with_kv_type(self.kv_type) })
    }

    pub fn speak(
        &mut self,
        request: &Request,
        probe: Probe,
        on_event: &mut dyn FnMut(Event) -> Result<()>,
    ) -> Result<Report> {
        alone(on_event, |listener| self.speak_batch(vec![(request, listener)], probe))
    }

    pub fn speak_batch(&mut self, requests: Vec<(&Request, &mut dyn Listener)>, probe: Probe) {
        let (files, mut members, mut needs) = (self.weights.watch(), Vec::new(), Vec::new());
        for (request, listener) in requests {
            let mut listener = Guarded { listener, files: &files };
            match self.prepare(request, probe, &mut listener) {
                Ok((reading, need)) => {
                    members.push(Member::new(reading, listener));
                    needs.push(need);
                }
                Err(error) => listener.outcome(Err(error)),
            }
        }
        // One request's voice and another's rows may be too much for a single lane.
        if needs.len() > 1 && self.ensure_room(&Need::of_all(&needs)).is_ok() {
            return self.run(members, &Need::of_all(&needs), probe);
        }
        members.into_iter().zip(needs).for_each(|(member, need)| self.run(vec![member], &need, probe));
    }

    /// Whether a recipe was begun by this request, seed and speed aside, and whether it was begun with these weights.
    pub fn likeness(&self, recipe: &Recipe, request: &Request) -> Result<(bool, bool)> {
        let (script, cast) = self.tokenizer.parse(request)?;
        Ok(recipe.header().likeness(&Header::new(&self.weights, &self.device, self.kv_type, request, &script, &cast)))
    }

    /// Checks a request, and gets its voices ready.
    fn prepare<'a>(
        &mut self,
        request: &'a Request,
        probe: Probe<'a>,
        listener: &mut Guarded,
    ) -> Result<(Reading<'a>, Need)> {
        let started = Instant::now();
        let (script, cast) = self.tokenizer.parse(request)?;
        let need = self.need(request, &script, &cast)?;
        self.ensure_room(&need)?;
        script.notices.iter().try_for_each(|notice| listener.event(Event::Message(notice)))?;
        if need.positions > TRAINED_POSITIONS {
            let notice = format!(
                "a piece may take {} positions, and the model was trained on {TRAINED_POSITIONS}",
                need.positions
            );
            listener.event(Event::Message(&message!(Quality, notice).about(Field::MaxRows)))?;
        }
        let header = Header::new(&self.weights, &self.device, self.kv_type, request, &script, &cast);
        request
            .recipe
            .iter()
            .flat_map(|recipe| recipe.header().difference(&header))
            .try_for_each(|it| listener.event(Event::Message(&it)))?;

        let codec = &self.weights.configs().codec;
        let mut reading = Reading::new(request, script.clone(), self.tokenizer.clone(), codec, probe, started)?;
        reading.progress(0, listener)?;
        let room = available(&self.device, self.memory_limit)?.unwrap_or(u64::MAX);
        self.cache.take_if(|_| need.encoding_bytes > 0 && need.encoding_bytes + self.device.live_bytes() > room);
        let mut voices = Vec::new();
        for (role, voice) in &cast {
            let reference = self.reference(voice, &mut reading, probe, listener)?;
            reading.add_voice(role.clone(), &reference)?;
            voices.push(SavedVoice::new(role.clone(), voice, reference));
        }
        if let Some(lead) = script.lead().filter(|_| !cast.contains_key(&None)) {
            match request.recipe.as_ref().map(|recipe| recipe.own_voice(lead, request)).transpose()?.flatten() {
                Some(saved) if !request.lacks(lead) => reading.add_voice(None, &saved)?,
                saved => reading.lead_with(lead, saved.as_ref())?,
            }
        }
        for notice in request.recipe.iter().flat_map(|recipe| recipe.notices(request, &voices)) {
            listener.event(Event::Message(&notice))?;
        }
        reading.unsaved = match &request.recipe {
            None => header.opening(&script, voices),
            Some(recipe) => recipe.intent(request, voices),
        };
        Ok((reading, need))
    }

    fn run<'a>(&mut self, mut members: Vec<Member<'a>>, need: &Need, probe: Probe<'a>) {
        let started = Instant::now();
        match self.arrange(need) {
            Ok((networks, cache)) => {
                let (talker, decoder) = &*networks;
                let seconds = started.elapsed().as_secs_f64();
                members.iter_mut().for_each(|member| member.reading.report.times.load_s += seconds);
                Batch { talker, decoder, cache, probe, members }.run();
            }
            Err(error) => fail_all(members, error),
        }
    }

    /// Loads the networks, and lays out their cache.
    fn arrange(&mut self, need: &Need) -> Result<(Arc<(Talker, Decoder)>, &mut KvCache)> {
        let layout = self.choose_layout(need)?;
        let networks = self.networks()?;
        let cache = match self.cache.take() {
            Some(cache) if cache.layout == layout => cache,
            earlier => KvCache::new(&networks.0, layout, earlier)?,
        };
        Ok((networks, self.cache.insert(cache)))
    }

    /// A voice's reference, if that takes no work.
    fn known(&self, voice: &Voice) -> Option<Reference> {
        let mut reference = match &voice.source {
            Source::Codes(codes) => Reference { codes: codes.to_vec(), ..Reference::default() },
            source => {
                let hash = source.hash();
                self.clips.iter().find(|(kept, _)| *kept == hash)?.1.clone()
            }
        };
        if voice.is_cloned() {
            reference.transcript = voice.transcript.clone();
        }
        Some(reference)
    }

    fn reference(
        &mut self,
        voice: &Voice,
        reading: &mut Reading,
        probe: Probe,
        listener: &mut Guarded,
    ) -> Result<Reference> {
        if let Some(reference) = self.known(voice) {
            return Ok(reference);
        }
        let (hash, pieces) = (voice.source.hash(), reading.script.pieces.len());
        let Report { times, trace, .. } = &mut reading.report;
        let reference = timed(&mut times.encode_s, || match &voice.source {
            Source::Clip(clip) => codec::encode(&self.device, &self.weights, clip, probe.trace.then_some(trace))
                .map(|codes| Reference { transcript: voice.transcript.clone(), codes }),
            _ => self.audition(&hash, probe, || listener.event(Event::Progress { piece: 0, pieces, rows: 0 })),
        })?;
        self.clips.truncate(KEPT_CLIPS - 1);
        self.clips.push_front((hash, reference.clone()));
        Ok(reference)
    }

    /// Draws the recording that a stock voice is the clone of. `go_on` may stop it.
    fn audition(&mut self, hash: &[u8; 32], probe: Probe, mut go_on: impl FnMut() -> Result<()>) -> Result<Reference> {
        let seed = u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]]).into();
        let request = Request { seed, max_rows: STOCK_ROWS, live: false, ..Request::new(STOCK_TEXT) };
        let mut last = None;
        self.speak(&request, Probe { script: probe.script, ..Probe::default() }, &mut |event| {
            if let Event::Recipe(lines) = event {
                last = lines.lines().last().map(serde_json::from_str).transpose()?;
            }
            go_on()
        })?;
        let Some(Line::Take(take)) = last else { unreachable!("a recipe's last line is its take") };
        Ok(take.as_reference(&request.parse()?.0))
    }

    /// The logits of each row, when the model is fed the `rows` of a [`Trace`] of a request of one piece and no voice.
    pub fn follow(&mut self, request: &Request, rows: &[u32]) -> Result<Vec<f32>> {
        let (script, cast) = self.tokenizer.parse(request)?;
        let need = self.need(request, &script, &cast)?;
        self.ensure_room(&need)?;
        let (voice, tokens) = (self.tokenizer.shared_part(None)?, self.tokenizer.own_part(&script.pieces[0].text)?);
        let (networks, cache) = self.arrange(&need)?;
        let talker = &networks.0;
        let (seat, _) = cache.seat(&voice, &[]).context("the cache has no lane")?;
        while cache.prefill_voice(talker, seat, &voice)? {}
        for (done, tokens) in (0..).step_by(CHUNK).zip(tokens[..tokens.len() - 1].chunks(CHUNK)) {
            cache.prefill(talker, tokens, cache.span(seat, done))?;
        }
        let (mut lane, mut trace) = (Lane::new(talker, request, 0, seat, tokens), Trace::default());
        lane.given = rows;
        let mut step = Step::new(talker, cache, &[&mut lane], Probe { trace: true, ..Probe::default() })?;
        while !lane.is_over() {
            step.advance(&mut [&mut lane], &mut trace)?;
        }
        anyhow::ensure!(!lane.has_fault, crate::nn::non_finite("language model"));
        Ok(trace.logits)
    }

    /// The samples of some frames, which have a code for each codebook.
    pub fn decode(&mut self, frames: &[Codes]) -> Result<Vec<f32>> {
        let decoder = &self.networks()?.1;
        let piece = |first: usize| decoder.decode(frames, first..frames.len().min(first + STREAMED[1]));
        let audio = (0..frames.len()).step_by(STREAMED[1]).map(piece).collect::<Result<Vec<_>>>()?.concat();
        self.weights.watch().check().map(|()| audio)
    }
}
