//! The whole pipeline: a voice, then each piece of the text in turn, decoded while it is drawn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use m3_kernels::Device;
use m3_message::{Field, Message, message};
use m3_model::higgs::Weights;
use sha2::{Digest, Sha256};

use super::codec::{self, Decoder};
use super::delay::{Codes, Pattern, Undelay};
use super::prompt::{Token, Tokenizer};
use super::report::{Event, Piece, Report, Trace};
use super::request::{Request, Voice, is_silent};
use super::talker::Talker;
use crate::arithmetic::KvType;
use crate::memory::{Size, available, off_host};
use crate::nn::timed;

/// The frames of the first and of the largest piece of audio. Each is as long as all before it, so playback can keep
/// up once drawing is twice as fast as speech.
const STREAMED: [usize; 2] = [8, 64];

/// The clips whose codes are kept. The longest takes some 200 kB.
const KEPT_CLIPS: usize = 32;

/// In no config, whose limit is four times this.
const TRAINED_POSITIONS: usize = 8192;

/// For tests and benchmarks.
#[derive(Clone, Copy, Default)]
pub struct Probe<'a> {
    /// What to add to the logits of each piece's rows. The last holds for all later rows.
    pub script: &'a [Vec<f32>],
    pub trace: bool,
    /// Decode each piece in one go, at its end.
    pub whole: bool,
}

type Listener<'a> = dyn FnMut(Event) -> Result<()> + 'a;

/// One variant on its device. The weights go there when the first request needs them.
pub struct Engine {
    weights: Weights,
    tokenizer: Arc<Tokenizer>,
    device: Device,
    memory_limit: Option<u64>,
    kv_type: KvType,
    networks: Option<(Talker, Decoder)>,
    /// By the hash of the clip, its delayed rows.
    clips: VecDeque<([u8; 32], Vec<Codes>)>,
}

impl Engine {
    pub fn new(weights: Weights, device: Device, memory_limit: Option<u64>) -> Result<Self> {
        let tokenizer = Arc::new(Tokenizer::load(&weights)?);
        Ok(Self {
            weights,
            tokenizer,
            device,
            memory_limit,
            kv_type: KvType::F16,
            networks: None,
            clips: VecDeque::new(),
        })
    }

    pub fn with_kv_type(self, kv_type: KvType) -> Self {
        Self { kv_type, networks: None, ..self }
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

    fn pattern(&self) -> Pattern {
        Pattern::new(&self.weights.configs().codec)
    }

    fn load(&self, device: &Device) -> Result<(Talker, Decoder)> {
        let networks = (Talker::load(device, &self.weights, self.kv_type)?, Decoder::load(device, &self.weights)?);
        device.finish().map(|()| networks)
    }

    /// The most bytes that a request allocates, and the most positions that it takes, from a dry run.
    pub fn plan(&self, request: &Request) -> Result<(u64, usize)> {
        self.plan_pieces(request, &self.tokenizer.pieces(request)?)
    }

    /// Fails as [`speak`](Self::speak) would if a request does not fit in memory.
    pub fn ensure_fits(&self, request: &Request) -> Result<()> {
        self.ensure_room(self.plan(request)?.0)
    }

    fn ensure_room(&self, bytes: u64) -> Result<()> {
        if let Some(available) = available(&self.device, self.memory_limit)?.filter(|&available| available < bytes) {
            let (variant, needed, available) = (self.weights.name(), Size(bytes), Size(available));
            let lack = format!("not enough memory: variant {variant} needs {needed}, with {available} available; ");
            let mut refusal = message!(DoesNotFit, lack, "a lower ", Field::MaxRows);
            if self.kv_type != KvType::Q8_0 {
                refusal = refusal.then(", loading the model with ").then((Field::KvType, KvType::Q8_0));
            }
            bail!(refusal.then(" or a shorter clip needs less, and `m3-convert --type q4_k` makes a smaller variant"));
        }
        Ok(())
    }

    fn plan_pieces(&self, request: &Request, texts: &[String]) -> Result<(u64, usize)> {
        let (device, pattern) = (self.device.dry_run(), self.pattern());
        let (mut talker, decoder) = self.load(&device)?;
        let blank = |count| vec![vec![0; pattern.codebooks]; count];
        let encode =
            |voice: &Voice| anyhow::Ok(pattern.delay(&codec::encode(&device, &self.weights, &voice.clip, None)?));
        let reference = match &request.voice {
            Some(voice) => Some((&voice.transcript, self.kept_rows(&hash(voice)).map_or_else(|| encode(voice), Ok)?)),
            None => (texts.len() > 1).then(|| (&texts[0], blank(request.max_rows))),
        };
        let lengths: Result<Vec<_>> =
            texts.iter().map(|text| Ok((self.tokenizer.prompt(None, text)?.len(), text))).collect();
        let longest = lengths?.into_iter().max().map_or("", |(_, text)| text);
        let prompt = self.tokenizer.prompt(reference.as_ref().map(|(text, rows)| (&text[..], &rows[..])), longest)?;

        let (positions, most) =
            (prompt.len() + request.max_rows, self.weights.configs().language_model.max_position_embeddings);
        ensure!(
            positions <= most,
            message!(
                Invalid,
                format!("the request takes {positions} positions, and the model has {most}; lower "),
                Field::MaxRows
            )
        );
        talker.begin(&prompt, request.max_rows)?;
        talker.prefill(&prompt)?;
        let _rows = talker.rows(&prompt, request, 0, Probe::default())?;
        // The last piece of audio also takes the frames that were waiting for their context.
        let frames = STREAMED[1] + 2 * decoder.context() + pattern.lag();
        decoder.decode(&blank(frames), 0..frames)?;
        Ok((device.peak_bytes(), positions))
    }

    /// Nothing that may have come from a file that was written over reaches the listener.
    pub fn speak(&mut self, request: &Request, probe: Probe, listener: &mut Listener) -> Result<Report> {
        let files = self.weights.watch();
        let outcome = self.run(request, probe, &mut |event| files.check().and_then(|()| listener(event)));
        outcome.or_else(|error| files.check().and(Err(error)))
    }

    fn run(&mut self, request: &Request, probe: Probe, listener: &mut Listener) -> Result<Report> {
        let (started, texts) = (Instant::now(), self.tokenizer.pieces(request)?);
        let (bytes, positions) = self.plan_pieces(request, &texts)?;
        self.ensure_room(bytes)?;
        if positions > TRAINED_POSITIONS {
            let notice =
                format!("a piece may take {positions} positions, and the model was trained on {TRAINED_POSITIONS}");
            notify(listener, message!(Quality, notice).about(Field::MaxRows))?;
        }

        let (pattern, pieces) = (self.pattern(), texts.len());
        let mut run =
            Run { request, probe, pattern, pieces, started, listener, report: Report::default(), heard: false };
        run.progress(0)?;
        let mut reference = match &request.voice {
            Some(voice) => Some((voice.transcript.clone(), self.rows_of(voice, &mut run)?)),
            None => None,
        };
        let networks = match self.networks.take() {
            Some(networks) => networks,
            None => timed(&mut run.report.times.load_s, || self.load(&self.device))?,
        };
        let (talker, decoder) = self.networks.insert(networks);
        for text in texts {
            let prompt = self.tokenizer.prompt(reference.as_ref().map(|(text, rows)| (&text[..], &rows[..])), &text)?;
            let drawn = run.piece(talker, decoder, &prompt, &text)?;
            // With no clip, the first piece stands for one, so the voice stays. Cut short, it has not said its text.
            reference.get_or_insert_with(|| {
                (if drawn.has_ended() { text } else { String::new() }, pattern.delay(&drawn.frames))
            });
        }
        run.progress(0)?;
        if !run.heard {
            let cure = ", or check the package with `m3-convert verify`";
            notify(run.listener, message!(Quality, "the speech is silent; try another ", Field::Seed, cure))?;
        }
        run.report.times.wall_s = started.elapsed().as_secs_f64();
        let peak_bytes = self.device.peak_bytes();
        Ok(Report { peak_bytes, peak_device_bytes: off_host(&self.device, peak_bytes), ..run.report })
    }

    fn networks(&mut self) -> Result<&mut (Talker, Decoder)> {
        let networks = self.networks.take().map_or_else(|| self.load(&self.device), Ok)?;
        Ok(self.networks.insert(networks))
    }

    /// The logits of each row, when the model is fed the `rows` of a [`Trace`] of a request of one piece and no voice.
    pub fn follow(&mut self, request: &Request, rows: &[u32]) -> Result<Vec<f32>> {
        self.ensure_fits(request)?;
        let (prompt, codebooks) =
            (self.tokenizer.prompt(None, &self.tokenizer.pieces(request)?[0])?, self.pattern().codebooks);
        let (talker, _) = self.networks()?;
        talker.begin(&prompt, request.max_rows)?;
        while talker.prefill(&prompt)? {}
        let (mut steps, mut trace) =
            (talker.rows(&prompt, request, 0, Probe { trace: true, ..Probe::default() })?, Trace::default());
        steps.given = rows;
        rows.chunks(codebooks).try_for_each(|_| steps.draw(1, &mut trace).map(drop))?;
        Ok(trace.logits)
    }

    /// The samples of some frames, which have a code for each codebook.
    pub fn decode(&mut self, frames: &[Codes]) -> Result<Vec<f32>> {
        let (_, decoder) = self.networks()?;
        let piece = |first: usize| decoder.decode(frames, first..frames.len().min(first + STREAMED[1]));
        let audio = (0..frames.len()).step_by(STREAMED[1]).map(piece).collect::<Result<Vec<_>>>()?.concat();
        self.weights.watch().check().map(|()| audio)
    }

    fn kept_rows(&self, hash: &[u8; 32]) -> Option<Vec<Codes>> {
        self.clips.iter().find(|(kept, _)| kept == hash).map(|(_, rows)| rows.clone())
    }

    fn rows_of(&mut self, voice: &Voice, run: &mut Run) -> Result<Vec<Codes>> {
        let (hash, Report { times, trace, .. }) = (hash(voice), &mut run.report);
        if let Some(rows) = self.kept_rows(&hash) {
            return Ok(rows);
        }
        let trace = run.probe.trace.then_some(trace);
        let frames = timed(&mut times.encode_s, || codec::encode(&self.device, &self.weights, &voice.clip, trace))?;
        self.clips.truncate(KEPT_CLIPS - 1);
        self.clips.push_front((hash, run.pattern.delay(&frames)));
        Ok(self.clips[0].1.clone())
    }
}

fn notify(listener: &mut Listener, message: Message) -> Result<()> {
    listener(Event::Notice(&message.to_string()))?;
    listener(Event::Message(&message))
}

fn hash(Voice { clip, .. }: &Voice) -> [u8; 32] {
    let hasher = Sha256::new().chain_update(clip.sample_rate.to_le_bytes());
    hasher.chain_update(bytemuck::cast_slice::<f32, u8>(&clip.samples)).finalize().into()
}

/// A request under way.
struct Run<'a, 'l> {
    request: &'a Request,
    probe: Probe<'a>,
    pattern: Pattern,
    pieces: usize,
    started: Instant,
    listener: &'a mut Listener<'l>,
    report: Report,
    /// Whether any of the audio was not silent.
    heard: bool,
}

impl Run<'_, '_> {
    fn progress(&mut self, rows: usize) -> Result<()> {
        (self.listener)(Event::Progress { piece: self.report.pieces.len(), pieces: self.pieces, rows })
    }

    fn piece(&mut self, talker: &mut Talker, decoder: &Decoder, prompt: &[Token], text: &str) -> Result<Undelay> {
        let (limit, number) = (self.request.max_rows, self.report.pieces.len());
        let kept_tokens = talker.begin(prompt, limit)?;
        while timed(&mut self.report.times.prefill_s, || talker.prefill(prompt))? {
            self.progress(0)?;
        }
        let (mut rows, mut drawn) =
            (talker.rows(prompt, self.request, number, self.probe)?, Undelay::new(self.pattern));
        let mut decoded = 0;
        while !drawn.has_ended() && drawn.rows.len() < limit {
            let end = decoded + decoded.clamp(STREAMED[0], STREAMED[1]);
            if drawn.frames.len() >= end + decoder.context() && !self.probe.whole {
                let audio = timed(&mut self.report.times.codec_s, || decoder.decode(&drawn.frames, decoded..end))?;
                self.send(&audio)?;
                decoded = end;
            }
            let codes = timed(&mut self.report.times.ar_s, || rows.draw(drawn.rows_wanted(), &mut self.report.trace))?;
            codes.chunks(self.pattern.codebooks).for_each(|row| drawn.push(row));
            self.progress(drawn.rows.len())?;
        }

        let (frames, ended) = (drawn.frames.len(), drawn.has_ended());
        let mut audio = timed(&mut self.report.times.codec_s, || decoder.decode(&drawn.frames, decoded..frames))?;
        if !ended {
            // Over the last frame, so that the cut makes no click.
            let hop = audio.len() / (frames - decoded);
            audio.iter_mut().rev().take(hop).enumerate().for_each(|(left, sample)| *sample *= left as f32 / hop as f32);
            let cut = format!("the limit of {limit} rows cut piece {} of {} short", number + 1, self.pieces);
            let so = ", so words may be missing; raise ";
            notify(self.listener, message!(Quality, cut, so, Field::MaxRows, ", or try another ", Field::Seed))?;
        }
        self.send(&audio)?;
        let (text, prompt_tokens, rows) = (text.into(), prompt.len(), drawn.rows.len());
        self.report.pieces.push(Piece { text, prompt_tokens, kept_tokens, rows, frames, ended });
        Ok(drawn)
    }

    fn send(&mut self, audio: &[f32]) -> Result<()> {
        if self.report.samples == 0 {
            self.report.times.first_audio_s = self.started.elapsed().as_secs_f64();
        }
        self.report.samples += audio.len();
        self.heard |= !is_silent(audio);
        (self.listener)(Event::Audio(audio))
    }
}
