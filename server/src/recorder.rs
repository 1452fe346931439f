//! Turns what the model says of one job into the job's files and state.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use m3_api::audio::{Format, Signal};
use m3_api::session::{self, Event, Listener, Part, Summary, Take};
use m3_api::{Cancelled, Destination, TakeFiles, TakeWriter, order};

use super::job::{Job, Progress, Usage};
use super::record::Status;
use super::tape::Tape;

const LEVELS_A_SECOND: usize = 25;

/// Where one take's audio goes.
struct Track {
    tape: Tape,
    live: TakeWriter,
    /// Its files and its waveform, unless the tape is all that is wanted.
    kept: Option<(TakeFiles, File)>,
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
    /// Marks the job as running, and opens its files.
    pub fn start(job: &Arc<Job>, resolved: &order::Job, signal: Signal) -> Result<Self> {
        job.save(|record| {
            record.rewind();
            record.status = Status::Running;
            record.starts += 1;
        })?;
        ensure!(!job.status().is_over(), Cancelled);
        let track = |take: usize, tape: Tape| {
            tape.load(&job.folder)?;
            let live = match &job.call {
                Some(call) if call.is_streamed => TakeWriter::stream(tape.clone(), resolved.format, signal)?,
                Some(_) => TakeWriter::seekable(tape.clone(), &job.folder, resolved, signal)?,
                None => TakeWriter::stream(tape.clone(), Format::default(), signal)?,
            };
            let keep = || {
                let audio = job.file(take, resolved.format.container.extension());
                // An earlier start may have left these.
                let _ = [&audio, &job.file(take, "json")].map(fs::remove_file);
                let files =
                    TakeFiles::create(Destination::new(resolved.work.family(), &audio, true)?, resolved, signal)?;
                anyhow::Ok((files, File::create(job.file(take, "waveform"))?))
            };
            anyhow::Ok(Track { tape, live, kept: job.call.is_none().then(keep).transpose()?, unmeasured: Vec::new() })
        };
        let tapes = job.look(|state| state.tapes.clone()).into_iter().enumerate();
        let tracks = tapes.map(|(take, tape)| tape.map(|tape| track(take, tape)).transpose()).collect::<Result<_>>()?;
        Ok(Self { tracks, signal, began: HashMap::new(), job: Some(job.clone()) })
    }

    fn progress(&mut self, job: &Job, session::Progress { stage, done, total, outlook, .. }: session::Progress) {
        let &mut (since, first) = self.began.entry(stage.name()).or_insert((Instant::now(), done));
        let pace = (done > first).then(|| since.elapsed().as_secs_f64() / (done - first) as f64);
        let seconds_left = pace.map(|pace| (pace * total.saturating_sub(done) as f64).ceil());
        job.update(|state| {
            state.progress.insert(stage.name(), Progress { done, total, seconds_left });
            state.outlook = outlook;
        });
    }

    fn write(&mut self, job: &Job, take: usize, part: Part) -> Result<()> {
        let Some(track) = &mut self.tracks[take] else { return Ok(()) };
        if let Some((files, _)) = &mut track.kept {
            files.write(part)?;
        }
        track.live.write(part)?;
        let Part::Audio(samples) = part else { return Ok(()) };
        let a_second = self.signal.sample_rate as usize * usize::from(self.signal.channels);
        if let Some((_, waveform)) = &mut track.kept {
            // The square root of the RMS, so that a byte has room for quiet songs too.
            let level =
                |block: &[f32]| (block.iter().map(|x| x * x).sum::<f32>() / block.len() as f32).powf(0.25) * 255.0;
            track.unmeasured.extend_from_slice(samples);
            let blocks = track.unmeasured.chunks_exact(a_second / LEVELS_A_SECOND);
            let rest = blocks.remainder().to_vec();
            waveform.write_all(&Vec::from_iter(blocks.map(|block| level(block) as u8)))?;
            track.unmeasured = rest;
        }
        let seconds = samples.len() as f64 / a_second as f64;
        job.board.metrics.audio.inc_by(seconds);
        job.update(|state| state.record.takes[take].seconds += seconds);
        Ok(())
    }

    fn finish(&mut self, job: &Job, number: usize, take: &Take) -> Result<()> {
        let Some(Track { tape, live, kept, .. }) = self.tracks[number].take() else { return Ok(()) };
        live.finish()?;
        let more = kept.map_or(Ok(Vec::new()), |(mut files, _)| files.write(Part::Finished(take)))?;
        job.update(|state| state.usage = Usage::of(&take.pieces));
        job.save(|record| {
            let record = &mut record.takes[number];
            record.done = true;
            record.seed = take.seed;
            record.lrc = take.lrc.is_some();
            record.stop_reason = Some(take.stop_reason.into());
            record.seconds = take.samples as f64 / f64::from(self.signal.sample_rate);
            record.warnings = take.warnings.iter().chain(&more).map(|warning| warning.worded(job.wording())).collect();
        })?;
        // Only now, or a client that hangs up after the last byte would cancel the job.
        tape.finish();
        Ok(())
    }
}

impl Listener for Recorder {
    /// Fails once the job is over, which stops the model's work on it.
    fn event(&mut self, event: Event) -> Result<()> {
        let job = self.job.clone().filter(|job| !job.status().is_over()).ok_or(Cancelled)?;
        match event {
            Event::Notice(notice) => job.update(|state| state.record.notices.push(notice.worded(job.wording()))),
            Event::Progress(progress) => self.progress(&job, progress),
            Event::Take(number, Part::Finished(take)) => self.finish(&job, number, take)?,
            Event::Take(number, part) => self.write(&job, number, part)?,
        }
        Ok(())
    }

    fn outcome(&mut self, outcome: Result<Summary>) {
        let Some(job) = self.job.take() else { return };
        // First, so that a full disk has its room back.
        self.tracks.clear();
        let done =
            |summary: Summary| job.save(|record| (record.status, record.times) = (Status::Done, Some(summary.times)));
        outcome.and_then(done).unwrap_or_else(|error| job.fail(error));
    }
}

impl Drop for Recorder {
    /// Every job has had its end by now, unless the model's thread is unwinding.
    fn drop(&mut self) {
        self.outcome(Err(anyhow!("m3 panicked, which is a bug; please send the server's log with a bug ticket")));
    }
}
