//! Setting the level of a whole recording: its peak, or its loudness under a ceiling on its true peak.
//!
//! The samples wait on disk, in blocks that each follow their own peak, and are read again until the gain is right.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::Result;
use ebur128::{EbuR128, Mode};
use m3_message::{Field, Message, message};

use super::read::Decoder;
use super::{Container, Format, Signal};

/// What streaming services ask for, in dBTP.
const CEILING_DB: f32 = -1.0;
/// A gain that moves within a block raises the peaks between its samples a little.
const MARGIN_DB: f64 = 0.05;
const BLOCKS_A_SECOND: u32 = 750;
/// The limiter holds its gain for so many blocks before a peak, as the meter reports one a few samples late.
const HOLD_BLOCKS: usize = 2;
const ATTACK_BLOCKS: usize = 4;
const RELEASE_SECONDS: f32 = 0.1;
/// With more, the target would be met by distortion.
const MOST_LIMITING_DB: f64 = 12.0;
const CLOSE_ENOUGH_LU: f64 = 0.05;
const WORTH_A_WARNING_LU: f64 = 0.3;
const MOST_PASSES: usize = 12;

enum Target {
    /// The samples only wait, for an encoder that must know their number.
    Same,
    Peak {
        db: f32,
    },
    Loudness {
        lufs: f64,
        ceiling_db: f64,
        meter: Box<EbuR128>,
    },
}

pub struct Leveller {
    target: Target,
    signal: Signal,
    spool: BufWriter<File>,
    /// The samples that do not fill a block yet.
    waiting: Vec<f32>,
    peak: f32,
    values: u64,
}

fn ratio(db: f64) -> f32 {
    10f64.powf(db / 20.0) as f32
}

/// With a histogram, its memory does not grow with the recording.
fn meter(signal: Signal, more: Mode) -> Result<EbuR128> {
    Ok(EbuR128::new(signal.channels.into(), signal.sample_rate, Mode::I | Mode::HISTOGRAM | more)?)
}

/// Of a whole file, in LUFS. None if it is silent, or too short to measure.
pub fn loudness(path: &Path) -> Result<Option<f64>> {
    let mut decoder = Decoder::new(File::open(path)?)?;
    let mut meter = meter(decoder.summary.signal, Mode::empty())?;
    while let Some(samples) = decoder.read()? {
        meter.add_frames_f32(&samples)?;
    }
    Ok(Some(meter.loudness_global()?).filter(|lufs| lufs.is_finite()))
}

impl Leveller {
    /// None if the format lets the samples go on as they come.
    pub fn new(format: &Format, signal: Signal, folder: &Path) -> Result<Option<Self>> {
        let target = match (format.normalize, format.loudness) {
            (Some(db), _) => Target::Peak { db },
            (None, Some(lufs)) => Target::Loudness {
                lufs: lufs.into(),
                ceiling_db: f64::from(format.true_peak.unwrap_or(CEILING_DB)) - MARGIN_DB,
                meter: meter(signal, Mode::TRUE_PEAK)?.into(),
            },
            (None, None) if format.container == Container::M4a => Target::Same,
            (None, None) => return Ok(None),
        };
        let spool = BufWriter::new(tempfile::tempfile_in(folder)?);
        Ok(Some(Self { target, signal, spool, waiting: Vec::new(), peak: 0.0, values: 0 }))
    }

    /// In all channels.
    fn block_len(&self) -> usize {
        (self.signal.sample_rate / BLOCKS_A_SECOND) as usize * usize::from(self.signal.channels)
    }

    /// The samples of each channel that it has.
    pub fn len(&self) -> u64 {
        self.values / u64::from(self.signal.channels)
    }

    pub fn push(&mut self, samples: &[f32]) -> Result<()> {
        self.values += samples.len() as u64;
        self.waiting.extend_from_slice(samples);
        self.store(self.waiting.len() / self.block_len() * self.block_len())
    }

    fn store(&mut self, values: usize) -> Result<()> {
        for block in Vec::from_iter(self.waiting.drain(..values)).chunks(self.block_len()) {
            let mut peak = block.iter().fold(0f32, |peak, sample| peak.max(sample.abs()));
            if let Target::Loudness { meter, .. } = &mut self.target {
                meter.add_frames_f32(block)?;
                for channel in 0..meter.channels() {
                    peak = peak.max(meter.prev_true_peak(channel)? as f32);
                }
            }
            self.peak = self.peak.max(peak);
            self.spool.write_all(&peak.to_ne_bytes())?;
            self.spool.write_all(bytemuck::cast_slice(block))?;
        }
        Ok(())
    }

    /// Hands all the samples to `output` at their new level. Returns a warning if that is not the target.
    pub fn finish(mut self, output: impl FnMut(&[f32]) -> Result<()>) -> Result<Option<Message>> {
        self.store(self.waiting.len())?;
        self.spool.flush()?;
        let (lufs, ceiling_db, measured) = match &self.target {
            Target::Same => return self.play(1.0, f32::INFINITY, output).map(|()| None),
            Target::Peak { db } => {
                let gain = if self.peak > 1e-6 { 10f32.powf(db / 20.0) / self.peak } else { 1.0 };
                return self.play(gain, f32::INFINITY, output).map(|()| None);
            }
            Target::Loudness { lufs, ceiling_db, meter } => (*lufs, *ceiling_db, meter.loudness_global()?),
        };
        if !measured.is_finite() {
            let warning =
                message!(Quality, "the audio is too short or too quiet to measure, so it misses ", Field::Loudness);
            return self.play(1.0, ratio(ceiling_db), output).map(|()| Some(warning));
        }
        let (gain_db, reached) = self.search(lufs, ceiling_db, lufs - measured)?;
        self.play(ratio(gain_db), ratio(ceiling_db), output)?;
        let short = format!("the audio reaches only {reached:.1} LUFS with its peaks under the ceiling; give a lower ");
        Ok((lufs - reached > WORTH_A_WARNING_LU).then(|| message!(Quality, short, Field::Loudness)))
    }

    /// The gain, from a first guess on, that makes up for what the limiter takes; and the loudness that it gives.
    fn search(&self, lufs: f64, ceiling_db: f64, guess_db: f64) -> Result<(f64, f64)> {
        let most_db = ceiling_db - 20.0 * f64::from(self.peak).log10() + MOST_LIMITING_DB;
        let measure = |gain_db: f64| {
            let mut meter = meter(self.signal, Mode::empty())?;
            self.play(ratio(gain_db), ratio(ceiling_db), |samples| Ok(meter.add_frames_f32(samples)?))?;
            anyhow::Ok((gain_db, meter.loudness_global()?))
        };
        let (mut last, mut slope) = (measure(guess_db.min(most_db))?, 1.0);
        for _ in 1..MOST_PASSES {
            let (gain_db, reached) = last;
            let next_db = (gain_db + (lufs - reached) / slope).min(most_db);
            if (lufs - reached).abs() < CLOSE_ENOUGH_LU || next_db == gain_db {
                break;
            }
            last = measure(next_db)?;
            slope = ((last.1 - reached) / (next_db - gain_db)).clamp(0.1, 1.0);
        }
        Ok(last)
    }

    /// Reads the spool through a gain, and a limiter that looks ahead.
    fn play(&self, gain: f32, ceiling: f32, mut output: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let mut spool = BufReader::new(self.spool.get_ref());
        spool.rewind()?;
        // Each block, with the most that the limiter may leave of it.
        let mut ahead: VecDeque<(f32, Vec<f32>)> = VecDeque::new();
        let (mut bytes, mut ready, mut before) = (Vec::new(), Vec::new(), None);
        loop {
            bytes.clear();
            if spool.by_ref().take(4 * (1 + self.block_len()) as u64).read_to_end(&mut bytes)? > 0 {
                let mut words = bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes);
                ahead.push_back((ceiling / (gain * words.next().unwrap_or(0.0)), words.collect()));
                if ahead.len() <= HOLD_BLOCKS + ATTACK_BLOCKS {
                    continue;
                }
            }
            let allowed = ahead.iter().enumerate().map(|(distance, (most, _))| {
                let most = most.min(1.0);
                most + (1.0 - most) * distance.saturating_sub(HOLD_BLOCKS) as f32 / (ATTACK_BLOCKS + 1) as f32
            });
            let allowed = allowed.fold(1.0, f32::min);
            let Some((_, block)) = ahead.pop_front() else { return output(&ready) };
            let start: f32 = before.unwrap_or(allowed);
            let end = *before.insert(allowed.min(start + (1.0 - start) / (RELEASE_SECONDS * BLOCKS_A_SECOND as f32)));
            let frames = block.chunks(self.signal.channels.into());
            let step = (end - start) / frames.len() as f32;
            for (at, frame) in frames.enumerate() {
                ready.extend(frame.iter().map(|sample| gain * (start + step * at as f32) * sample));
            }
            if ready.len() >= 1 << 16 {
                output(&std::mem::take(&mut ready))?;
            }
        }
    }
}
