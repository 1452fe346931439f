//! AAC-LC as an ADTS stream, at four bits a sample or 128 kbit/s a channel, whichever is less.
//!
//! The encoder holds all its input until the end, so each stretch of a long recording gets a new one. A frame depends
//! only on the audio near it, and each stretch is encoded with some of its neighbours', so the seams do not show.

use anyhow::{Result, ensure};
use rusty_aac::{AacEncoder, AacEncoderConfig, AdtsHeader, sf_index_for_rate, write_adts_header};

use super::{Encoder, Signal, Tags};

const MOST_BITS_A_CHANNEL: u32 = 128_000;
const FRAME: usize = 1024;
/// In frames.
const STRETCH: usize = 512;
const CONTEXT: usize = 32;
const LOW_COMPLEXITY: u8 = 2;
const HEADER_BYTES: usize = 7;

pub struct Aac {
    signal: Signal,
    /// The tag that goes before the frames, until it has gone.
    id3: Vec<u8>,
    has_begun: bool,
    waiting: Vec<f32>,
    /// The frames at the start of `waiting` that are written already.
    written: usize,
}

impl Aac {
    pub fn new(signal: Signal) -> Result<Self> {
        ensure!(sf_index_for_rate(signal.sample_rate).is_some(), "AAC cannot hold this sample rate; use .wav or .flac");
        Ok(Self { signal, id3: Vec::new(), has_begun: false, waiting: Vec::new(), written: 0 })
    }

    /// Writes up to `frames` more frames of the first `values` that wait.
    fn flush(&mut self, values: usize, frames: usize, bytes: &mut Vec<u8>) -> Result<()> {
        let Signal { sample_rate, channels } = self.signal;
        let bitrate_bps = MOST_BITS_A_CHANNEL.min(4 * sample_rate) * u32::from(channels);
        let mut encoder = AacEncoder::new(AacEncoderConfig { bitrate_bps, ..Default::default() });
        encoder.push_pcm(&self.waiting[..values], channels, sample_rate)?;
        encoder.finish();
        if !std::mem::replace(&mut self.has_begun, true) {
            bytes.extend(&self.id3);
        }
        for packet in std::iter::from_fn(|| encoder.next_packet().ok()).skip(self.written).take(frames) {
            bytes.extend(write_adts_header(&AdtsHeader {
                object_type: LOW_COMPLEXITY,
                sample_rate,
                channels,
                frame_length: HEADER_BYTES + packet.data.len(),
                header_len: HEADER_BYTES,
            }));
            bytes.extend(packet.data);
        }
        Ok(())
    }
}

impl Encoder for Aac {
    fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        tags.id3().map(|id3| self.id3 = id3)
    }

    fn encode(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
        let frame = FRAME * usize::from(self.signal.channels);
        self.waiting.extend_from_slice(samples);
        while self.waiting.len() >= (self.written + STRETCH + CONTEXT) * frame {
            self.flush((self.written + STRETCH + CONTEXT) * frame, STRETCH, bytes)?;
            self.waiting.drain(..(self.written + STRETCH - CONTEXT) * frame);
            self.written = CONTEXT;
        }
        Ok(())
    }

    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<Vec<u8>> {
        self.flush(self.waiting.len(), usize::MAX, bytes).map(|()| self.id3.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretches_give_the_frames_that_one_encoder_would() {
        // Plucked notes, whose attacks make the encoder change its windows.
        let note = |at: usize| (at as f32 / 11.0).sin() * (-((at % 3331) as f32) / 900.0).exp() / 2.0;
        let samples = Vec::from_iter((0..(2 * STRETCH + 3 * CONTEXT) * FRAME + 77).map(note));
        let signal = Signal { sample_rate: 24_000, channels: 1 };
        let (mut whole, mut expected) = (Aac { waiting: samples.clone(), ..Aac::new(signal).unwrap() }, Vec::new());
        whole.finish(&mut expected).unwrap();

        let (mut aac, mut bytes) = (Aac::new(signal).unwrap(), Vec::new());
        for part in samples.chunks(7777) {
            aac.encode(part, &mut bytes).unwrap();
            assert!(aac.waiting.len() < (STRETCH + 2 * CONTEXT) * FRAME);
        }
        aac.finish(&mut bytes).unwrap();
        assert!(bytes == expected);
    }
}
