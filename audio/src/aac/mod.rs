//! AAC-LC at four bits a sample or 128 kbit/s a channel, whichever is less: its frames, and a bare ADTS stream of them.
//!
//! `rusty_aac` encodes the steady sound. Its short windows often miss an attack, and it gives that no more bits, so the
//! frames around one are made in [`frame`]. A frame depends only on the audio near it, so the two kinds can be mixed.
//!
//! That encoder holds all its input until the end, so each stretch of a long recording gets a new one.

mod frame;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use rusty_aac::{AacEncoder, AacEncoderConfig, AdtsHeader, sf_index_for_rate, write_adts_header};

use super::attacks::{Attacks, STEP, Window};
use super::{Encoder, Signal, Tags};

/// The samples of each channel in a frame. A decoder gives this many before the first that was encoded.
pub const FRAME: usize = 1024;

const MOST_BITS_A_SECOND: f64 = 128_000.0;
/// In bits a sample: the highest mean, and the most that a frame can hold.
const MOST_MEAN_BITS: f64 = 4.0;
const MOST_BITS: f64 = 6.0;
/// The share of their bits that the other frames may lose to short ones.
const MOST_LENT: f64 = 0.1;
/// In frames. Each stretch is encoded with some of its neighbours', so that the seams do not show.
const STRETCH: usize = 512;
const CONTEXT: usize = 32;
/// A frame's short windows lie on the samples from 576 before its first to 576 after it.
const SHORT_REACH: usize = 576 / STEP;
const LOW_COMPLEXITY: u8 = 2;
const HEADER_BYTES: usize = 7;

/// Turns samples into frames with no headers.
pub struct Frames {
    pub signal: Signal,
    waiting: Vec<f32>,
    /// The frames at the start of `waiting` that are made already.
    made: usize,
}

impl Frames {
    pub fn new(signal: Signal) -> Result<Self> {
        ensure!(sf_index_for_rate(signal.sample_rate).is_some(), "AAC cannot hold this sample rate; use .wav or .flac");
        Ok(Self { signal, waiting: Vec::new(), made: 0 })
    }

    pub fn push(&mut self, samples: &[f32]) -> Result<Vec<Vec<u8>>> {
        let frame = FRAME * usize::from(self.signal.channels);
        let mut frames = Vec::new();
        self.waiting.extend_from_slice(samples);
        while let Some(stretch) = self.waiting.get(..(self.made + STRETCH + CONTEXT) * frame) {
            frames.extend(self.encode(stretch)?.into_iter().skip(self.made).take(STRETCH));
            self.waiting.drain(..(self.made + STRETCH - CONTEXT) * frame);
            self.made = CONTEXT;
        }
        Ok(frames)
    }

    /// The rest.
    pub fn finish(&self) -> Result<Vec<Vec<u8>>> {
        Ok(self.encode(&self.waiting)?.into_iter().skip(self.made).collect())
    }

    /// Of each frame that these samples make.
    fn windows(&self, samples: &[f32]) -> Vec<Window> {
        let attacks = Attacks::new(self.signal.channels).find(samples);
        let has_attack = |frame: usize| {
            let first = frame * FRAME / STEP;
            (first.saturating_sub(SHORT_REACH)..first + SHORT_REACH).any(|step| attacks.get(step) == Some(&true))
        };
        let mut window = Window::Long;
        let next = |frame| {
            window = window.next(has_attack(frame), has_attack(frame + 1));
            window
        };
        (0..=attacks.len().div_ceil(FRAME / STEP)).map(next).collect()
    }

    fn encode(&self, samples: &[f32]) -> Result<Vec<Vec<u8>>> {
        let Signal { sample_rate, channels } = self.signal;
        let windows = self.windows(samples);
        let short = windows.iter().filter(|&&window| window == Window::Short).count() as f64;
        let others = windows.len() as f64 - short;
        let mean = MOST_MEAN_BITS.min(MOST_BITS_A_SECOND / f64::from(sample_rate));
        let lent = ((MOST_BITS - mean) * short).min(MOST_LENT * mean * others);
        let plain = mean - lent / others.max(1.0);

        let bitrate_bps = (plain * f64::from(sample_rate * u32::from(channels))) as u32;
        let mut encoder = AacEncoder::new(AacEncoderConfig { bitrate_bps, ..Default::default() });
        encoder.push_pcm(samples, channels, sample_rate)?;
        encoder.finish();
        let mut frames = Vec::from_iter(std::iter::from_fn(|| encoder.next_packet().ok()).map(|packet| packet.data));

        // A frame's window also lies on the samples of the one before.
        let values = FRAME * usize::from(channels);
        let padded = [&vec![0.0; values], samples, &vec![0.0; 2 * values]].concat();
        frames.par_iter_mut().zip(windows).enumerate().for_each(|(index, (frame, window))| {
            if window != Window::Long || frame::window_of(frame) != Window::Long {
                let bits = if window == Window::Short { mean + lent / short } else { plain } * values as f64;
                *frame = frame::encode(&padded[index * values..][..2 * values], self.signal, window, bits as usize);
            }
        });
        Ok(frames)
    }
}

pub struct Adts {
    frames: Frames,
    /// The tag that goes before the frames, and whether it has gone.
    id3: Vec<u8>,
    has_begun: bool,
}

impl Adts {
    pub fn new(signal: Signal) -> Result<Self> {
        Ok(Self { frames: Frames::new(signal)?, id3: Vec::new(), has_begun: false })
    }

    fn write(&mut self, frames: Vec<Vec<u8>>, bytes: &mut Vec<u8>) {
        let Signal { sample_rate, channels } = self.frames.signal;
        if !std::mem::replace(&mut self.has_begun, true) {
            bytes.extend(&self.id3);
        }
        for frame in frames {
            bytes.extend(write_adts_header(&AdtsHeader {
                object_type: LOW_COMPLEXITY,
                sample_rate,
                channels,
                frame_length: HEADER_BYTES + frame.len(),
                header_len: HEADER_BYTES,
            }));
            bytes.extend(frame);
        }
    }
}

impl Encoder for Adts {
    fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        tags.id3().map(|id3| self.id3 = id3)
    }

    fn encode(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
        self.frames.push(samples).map(|frames| self.write(frames, bytes))
    }

    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<Vec<u8>> {
        self.write(self.frames.finish()?, bytes);
        Ok(self.id3.clone())
    }
}
