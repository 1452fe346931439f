//! Listens to the model for one job, and turns what it hears into the job's files and state.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use m3::{Cancelled, Event, Listener, Recipe, Report, Song, Stage};
use m3_runtime::audio::resample::Resampler;
use m3_runtime::audio::{AudioWriter, Container, Format, SampleFormat};
use m3_runtime::music3::files::SongFiles;

use super::job::{Job, Progress};
use super::metrics;
use super::order::in_field_names;
use super::record::Status;
use super::tape::Tape;

/// Enough for a filter that is flat to 14 kHz on the way to 32 kHz.
const ZERO_CROSSINGS: usize = 32;
const LEVELS_A_SECOND: usize = 25;

/// Where one take's audio goes.
struct Track {
    resampler: Resampler,
    files: SongFiles,
    tape: Tape,
    live: AudioWriter,
    waveform: File,
    /// The samples that have no level in the waveform yet, and how many make one.
    unmeasured: Vec<f32>,
    level_samples: usize,
}

impl Track {
    fn open(job: &Job, take: usize, tape: Tape, format: Format, model_rate: u32) -> Result<Self> {
        // An earlier start may have left these.
        for path in [job.audio_file(take), job.file(take, "json")] {
            let _ = fs::remove_file(path);
        }
        tape.load(&job.folder)?;
        let live = Format { container: Container::Wav, samples: SampleFormat::S16, normalize_db: None, ..format };
        Ok(Self {
            resampler: Resampler::new(model_rate, format.sample_rate, 2, ZERO_CROSSINGS),
            files: SongFiles::replacing(&job.audio_file(take), format)?,
            live: AudioWriter::stream(tape.clone(), live)?,
            tape,
            waveform: File::create(job.file(take, "waveform"))?,
            unmeasured: Vec::new(),
            level_samples: 2 * model_rate as usize / LEVELS_A_SECOND,
        })
    }

    fn write(&mut self, samples: &[f32]) -> Result<()> {
        // The square root of the RMS, so that a byte has room for quiet songs too.
        let level = |block: &[f32]| (block.iter().map(|x| x * x).sum::<f32>() / block.len() as f32).powf(0.25) * 255.0;
        self.unmeasured.extend_from_slice(samples);
        let blocks = self.unmeasured.chunks_exact(self.level_samples);
        let rest = blocks.remainder().to_vec();
        self.waveform.write_all(&Vec::from_iter(blocks.map(|block| level(block) as u8)))?;
        self.unmeasured = rest;

        let samples = self.resampler.push(samples);
        self.files.write(&samples).and_then(|()| self.live.write(&samples))
    }

    fn finish(mut self, recipe: &Recipe) -> Result<Tape> {
        let samples = self.resampler.finish();
        self.files.write(&samples).and_then(|()| self.live.write(&samples))?;
        self.files.finish(recipe).map(|()| self.tape)
    }
}

pub struct Recorder {
    /// None for a take that is whole.
    tracks: Vec<Option<Track>>,
    model_rate: f64,
    /// When each stage was first heard of, and how far it was then.
    began: HashMap<&'static str, (Instant, usize)>,
    /// None once it is over, so that its folder need not wait for the rest of the batch to go.
    job: Option<Arc<Job>>,
}

impl Recorder {
    /// Marks the job as running.
    pub fn start(job: &Arc<Job>, format: Format, model_rate: u32) -> Result<Self> {
        job.save(|record| (record.status, record.starts) = (Status::Running, record.starts + 1));
        ensure!(!job.status().is_over(), Cancelled);
        let tapes = job.look(|state| state.tapes.clone()).into_iter().enumerate();
        let tracks =
            tapes.map(|(take, tape)| tape.map(|tape| Track::open(job, take, tape, format, model_rate)).transpose());
        let tracks = tracks.collect::<Result<_>>()?;
        Ok(Self { tracks, model_rate: model_rate.into(), began: HashMap::new(), job: Some(job.clone()) })
    }

    fn progress(&mut self, job: &Job, stage: Stage, done: usize, total: usize) {
        let name = match stage {
            Stage::Load => "load",
            Stage::Prompt => "prompt",
            Stage::Compose => "compose",
            Stage::Flow => "flow",
            Stage::Vocoder => "vocoder",
            _ => return,
        };
        let &mut (since, first) = self.began.entry(name).or_insert((Instant::now(), done));
        let pace = (done > first).then(|| since.elapsed().as_secs_f64() / (done - first) as f64);
        let seconds_left = pace.map(|pace| (pace * total.saturating_sub(done) as f64).ceil());
        job.update(|state| {
            state.progress.insert(name, Progress { done, total, seconds_left });
        });
    }

    fn audio(&mut self, job: &Job, take: usize, samples: &[f32]) -> Result<()> {
        let Some(track) = &mut self.tracks[take] else { return Ok(()) };
        track.write(samples)?;
        let seconds = (samples.len() / 2) as f64 / self.model_rate;
        job.metrics().add(metrics::AUDIO, "", seconds);
        job.update(|state| state.record.takes[take].seconds += seconds);
        Ok(())
    }

    fn finished(&mut self, job: &Job, take: usize, song: &Song) -> Result<()> {
        let Some(track) = self.tracks[take].take() else { return Ok(()) };
        let tape = track.finish(&song.recipe)?;
        job.save(|record| {
            let take = &mut record.takes[take];
            (take.done, take.stop_reason) = (true, song.recipe.stop_reason);
            take.seconds = song.samples as f64 / self.model_rate;
            take.warnings = song.warnings.iter().map(in_field_names).collect();
        });
        // Only now, or a client that hangs up after the last byte would cancel the job.
        tape.finish();
        Ok(())
    }
}

impl Listener for Recorder {
    fn event(&mut self, event: Event) -> Result<()> {
        let job = self.job.clone().filter(|job| !job.status().is_over()).ok_or(Cancelled)?;
        match event {
            Event::Notice(notice) => job.update(|state| state.record.notices.push(in_field_names(notice))),
            Event::Progress { stage, done, total } => self.progress(&job, stage, done, total),
            Event::Recipe { take, recipe } => {
                self.tracks[take].iter_mut().try_for_each(|track| track.files.save(recipe))?
            }
            Event::Audio { take, samples } => self.audio(&job, take, samples)?,
            Event::Finished { take, song } => self.finished(&job, take, song)?,
            _ => {}
        }
        Ok(())
    }

    fn outcome(&mut self, outcome: Result<Report>) {
        let Some(job) = self.job.take() else { return };
        match outcome {
            Ok(report) => job.save(|record| {
                (record.status, record.times) = (Status::Done, serde_json::to_value(report.times).ok());
            }),
            Err(error) => job.fail(in_field_names(error)),
        }
        // This ends the tapes, whose readers then look for the reason.
        self.tracks.clear();
    }
}

impl Drop for Recorder {
    /// Every job has had its outcome by now, unless the model's thread is unwinding.
    fn drop(&mut self) {
        self.outcome(Err(anyhow::anyhow!(
            "m3 panicked, which is a bug; please send the server's log with a bug ticket"
        )));
    }
}
