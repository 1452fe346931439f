//! Turns what the model says of one job into the job's files and state.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;

use super::job::{Job, Progress, Usage};
use super::record::Status;
use super::tape::Tape;
use crate::audio::{AudioWriter, Format, Signal, Tags};
use crate::speech::{self, SpeechFiles};
use crate::{Cancelled, Message, Outlook, Recipe, Song, SongFiles};

const LEVELS_A_SECOND: usize = 25;

/// A take's file, with its recipe.
pub enum Files {
    Song(Box<SongFiles>),
    Speech(Box<SpeechFiles>),
}

/// Where one take's audio goes.
struct Track {
    tape: Tape,
    live: AudioWriter,
    /// Its files and its waveform, unless the tape is all that is wanted.
    kept: Option<(Files, File)>,
    /// The samples that have no level in the waveform yet.
    unmeasured: Vec<f32>,
}

pub struct Recorder {
    /// None for a take that is whole.
    tracks: Vec<Option<Track>>,
    signal: Signal,
    /// When each stage was first heard of, and how far it was then.
    began: HashMap<&'static str, (Instant, usize)>,
    /// None once it is over, so that its folder need not wait for the rest of the batch to go.
    job: Option<Arc<Job>>,
}

impl Recorder {
    /// Marks the job as running. `create` opens a take's files.
    pub fn start(
        job: &Arc<Job>,
        format: Format,
        signal: Signal,
        create: impl Fn(&Path) -> Result<Files>,
    ) -> Result<Self> {
        job.save(|record| {
            record.rewind();
            (record.status, record.starts) = (Status::Running, record.starts + 1);
        })?;
        ensure!(!job.status().is_over(), Cancelled);
        let track = |take: usize, tape: Tape| {
            tape.load(&job.folder)?;
            let live = match &job.call {
                Some(call) if call.is_streamed => AudioWriter::stream(tape.clone(), format, signal)?,
                Some(_) => AudioWriter::seekable(tape.clone(), format, signal)?,
                None => AudioWriter::stream(tape.clone(), Format::default(), signal)?,
            };
            let keep = || {
                let audio = job.file(take, format.container.extension());
                // An earlier start may have left these.
                let _ = [&audio, &job.file(take, "json")].map(fs::remove_file);
                anyhow::Ok((create(&audio)?, File::create(job.file(take, "waveform"))?))
            };
            anyhow::Ok(Track { tape, live, kept: job.call.is_none().then(keep).transpose()?, unmeasured: Vec::new() })
        };
        let tapes = job.look(|state| state.tapes.clone()).into_iter().enumerate();
        let tracks = tapes.map(|(take, tape)| tape.map(|tape| track(take, tape)).transpose()).collect::<Result<_>>()?;
        Ok(Self { tracks, signal, began: HashMap::new(), job: Some(job.clone()) })
    }

    /// For a call, whose answer is its only file.
    pub fn tag_answer(&mut self, tags: &Tags) -> Result<()> {
        self.tracks.iter_mut().flatten().try_for_each(|track| track.live.set_tags(tags))
    }

    /// Fails once the job is over, which stops the model's work on it.
    fn job(&self) -> Result<Arc<Job>> {
        Ok(self.job.clone().filter(|job| !job.status().is_over()).ok_or(Cancelled)?)
    }

    pub fn notice(&self, notice: &Message) -> Result<()> {
        self.job().map(|job| job.update(|state| state.record.notices.push(notice.worded(job.wording()))))
    }

    pub fn progress(&mut self, stage: &'static str, done: usize, total: usize) -> Result<()> {
        let &mut (since, first) = self.began.entry(stage).or_insert((Instant::now(), done));
        let pace = (done > first).then(|| since.elapsed().as_secs_f64() / (done - first) as f64);
        let seconds_left = pace.map(|pace| (pace * total.saturating_sub(done) as f64).ceil());
        self.job()
            .map(|job| job.update(|state| state.progress.extend([(stage, Progress { done, total, seconds_left })])))
    }

    pub fn outlook(&self, outlook: Outlook) -> Result<()> {
        self.job().map(|job| job.update(|state| state.outlook = Some(outlook)))
    }

    pub fn recipe(&mut self, take: usize, recipe: &Recipe) -> Result<()> {
        self.job()?;
        match &mut self.tracks[take] {
            Some(Track { kept: Some((Files::Song(files), _)), .. }) => files.save(recipe),
            _ => Ok(()),
        }
    }

    /// Saves what an event of speech has for the recipe or the subtitles.
    pub fn keep(&mut self, event: &speech::Event) -> Result<()> {
        self.job()?;
        match &mut self.tracks[0] {
            Some(Track { kept: Some((Files::Speech(files), _)), .. }) => files.write(event),
            _ => Ok(()),
        }
    }

    pub fn usage(&self, usage: Usage) -> Result<()> {
        self.job().map(|job| job.update(|state| state.usage = Some(usage)))
    }

    pub fn audio(&mut self, take: usize, samples: &[f32]) -> Result<()> {
        let job = self.job()?;
        let Some(track) = &mut self.tracks[take] else { return Ok(()) };
        let a_second = self.signal.sample_rate as usize * usize::from(self.signal.channels);
        if let Some((files, waveform)) = &mut track.kept {
            // The square root of the RMS, so that a byte has room for quiet songs too.
            let level =
                |block: &[f32]| (block.iter().map(|x| x * x).sum::<f32>() / block.len() as f32).powf(0.25) * 255.0;
            track.unmeasured.extend_from_slice(samples);
            let blocks = track.unmeasured.chunks_exact(a_second / LEVELS_A_SECOND);
            let rest = blocks.remainder().to_vec();
            waveform.write_all(&Vec::from_iter(blocks.map(|block| level(block) as u8)))?;
            track.unmeasured = rest;
            match files {
                Files::Song(files) => files.write(samples)?,
                Files::Speech(files) => files.write(&speech::Event::Audio(samples))?,
            }
        }
        track.live.write(samples)?;
        let seconds = samples.len() as f64 / a_second as f64;
        job.board.metrics.audio.inc_by(seconds);
        job.update(|state| state.record.takes[take].seconds += seconds);
        Ok(())
    }

    /// `samples` are those of each channel.
    pub fn finished(
        &mut self,
        take: usize,
        samples: usize,
        ending: impl Serialize,
        song: Option<&Song>,
        warnings: &[Message],
    ) -> Result<()> {
        let job = self.job()?;
        let Some(Track { tape, live, kept, .. }) = self.tracks[take].take() else { return Ok(()) };
        live.finish()?;
        let more = match (kept, song) {
            (Some((Files::Song(mut files), _)), Some(song)) => files.finish_song(song)?,
            (Some((Files::Speech(files), _)), _) => files.finish()?,
            _ => Vec::new(),
        };
        job.save(|record| {
            let take = &mut record.takes[take];
            take.done = true;
            take.seed = song.map_or(take.seed, |song| song.recipe.seed);
            take.lrc = song.is_some_and(|song| song.lyrics.is_some());
            take.stop_reason = serde_json::json!(ending).as_str().map(Into::into);
            take.seconds = samples as f64 / f64::from(self.signal.sample_rate);
            take.warnings = warnings.iter().chain(&more).map(|warning| warning.worded(job.wording())).collect();
        })?;
        // Only now, or a client that hangs up after the last byte would cancel the job.
        tape.finish();
        Ok(())
    }

    /// With the seconds of each stage.
    pub fn end(&mut self, times: Result<impl Serialize>) {
        let Some(job) = self.job.take() else { return };
        // First, so that a full disk has its room back.
        self.tracks.clear();
        let done =
            |times| job.save(|record| (record.status, record.times) = (Status::Done, serde_json::to_value(times).ok()));
        times.and_then(done).unwrap_or_else(|error| job.fail(error));
    }
}

impl Drop for Recorder {
    /// Every job has had its end by now, unless the model's thread is unwinding.
    fn drop(&mut self) {
        self.end(Err::<(), _>(anyhow!("m3 panicked, which is a bug; please send the server's log with a bug ticket")));
    }
}
