//! MP3 at a constant 128 kbit/s a channel, with the tag that lets players trim it to the song's exact length.
//!
//! From 32 kHz up, the encoder shares bits among its frames, and holds them all until the end. So it gets only the opening
//! of a long recording, and each later frame is encoded by itself.

use anyhow::{Context, Result};
use rusty_mp3::encode::lametag::{self, ENCODER_DELAY, TagInfo, TagStats};
use rusty_mp3::header::{FrameHeader, MpegVersion};
use rusty_mp3::{Mp3Encode, Mp3Encoder, Mp3EncoderConfig};

use super::{Encoder, Signal, Tags};

const KBPS_A_CHANNEL: u32 = 128;
/// In frames. It is longer than any song, and takes 16 MB.
const OPENING: u64 = 16_384;
/// The frames before the seam that bring the second encoder to the first one's state.
const CONTEXT: u64 = 32;

pub struct Mp3 {
    signal: Signal,
    header: FrameHeader,
    /// What goes before the frames, and whether it has gone.
    id3: Vec<u8>,
    has_begun: bool,
    opening: Mp3Encoder,
    /// The frame at which `rest` takes over.
    seam: u64,
    rest: Box<Mp3Encode>,
    waiting: Vec<f32>,
    /// The frames that have been encoded, and those that have been written.
    frames: u64,
    written: TagStats,
}

impl Mp3 {
    pub fn new(signal: Signal) -> Result<Self> {
        let bitrate_kbps = KBPS_A_CHANNEL * u32::from(signal.channels);
        let header = rusty_mp3::encoder_header(signal.sample_rate, signal.channels, bitrate_kbps)
            .context("MP3 cannot hold this sample rate; use .wav or .flac")?;
        Ok(Self {
            signal,
            id3: Vec::new(),
            has_begun: false,
            opening: Mp3Encoder::new(Mp3EncoderConfig { bitrate_kbps, vbr_quality: None }),
            seam: if header.version == MpegVersion::V1 { OPENING } else { u64::MAX },
            rest: Box::default(),
            waiting: Vec::new(),
            frames: 0,
            written: TagStats::new(lametag::tag_header(&header).frame_size()),
            header,
        })
    }

    fn frame_len(&self) -> usize {
        self.header.version.samples_per_frame()
    }

    /// Writes what the first encoder has, up to the seam. Its first packet holds the place of the tag.
    fn drain(&mut self, bytes: &mut Vec<u8>) {
        while let Some(packet) =
            self.opening.next_packet().ok().filter(|_| u64::from(self.written.frames()) < self.seam)
        {
            match std::mem::replace(&mut self.has_begun, true) {
                false => bytes.extend(&self.id3),
                true => self.written.add_frame(&packet),
            }
            bytes.extend(packet);
        }
    }

    fn encode_frame(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
        let Signal { sample_rate, channels } = self.signal;
        self.frames += 1;
        if self.frames <= self.seam {
            self.opening.push_pcm_f32(samples, channels, sample_rate)?;
            self.drain(bytes);
        }
        if self.frames > self.seam - CONTEXT {
            let channel = |first| samples.iter().skip(first).step_by(channels.into()).map(|it| it.clamp(-1.0, 1.0));
            let planes: Vec<Vec<f32>> = (0..channels.into()).map(|first| channel(first).collect()).collect();
            let frame = self.rest.encode_frame(&self.header, &planes, None)?;
            if self.frames > self.seam {
                self.opening.finish();
                self.drain(bytes);
                self.written.add_frame(&frame);
                bytes.extend(frame);
            }
        }
        Ok(())
    }
}

impl Encoder for Mp3 {
    fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        tags.id3().map(|id3| self.id3 = id3)
    }

    fn encode(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
        let values = self.frame_len() * usize::from(self.signal.channels);
        self.waiting.extend_from_slice(samples);
        let whole = Vec::from_iter(self.waiting.drain(..self.waiting.len() / values * values));
        whole.chunks(values).try_for_each(|frame| self.encode_frame(frame, bytes))
    }

    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<Vec<u8>> {
        let Signal { sample_rate, channels } = self.signal;
        if self.frames <= self.seam {
            self.seam = u64::MAX;
            self.opening.push_pcm_f32(&self.waiting, channels, sample_rate)?;
            self.opening.finish();
            self.drain(bytes);
            return Ok([&self.id3, self.opening.lame_tag_frame().unwrap_or_default()].concat());
        }
        let frame_len = self.frame_len();
        let len = self.frames * frame_len as u64 + (self.waiting.len() / usize::from(channels)) as u64;
        let silence = lametag::frames_for(len, ENCODER_DELAY, frame_len) * frame_len as u64 - len;
        self.encode(&vec![0.0; silence as usize * usize::from(channels)], bytes)?;
        let padding = lametag::padding_for(len, ENCODER_DELAY, frame_len) as usize;
        let info = TagInfo { vbr: false, delay: ENCODER_DELAY, padding };
        Ok([self.id3.clone(), lametag::tag_frame(&lametag::tag_header(&self.header), &self.written, &info)].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_recording_is_written_as_it_comes_with_no_seam_to_be_heard() {
        // Plucked notes, whose attacks make the encoder change its windows.
        let note = |at: usize| (at as f32 / 11.0).sin() * (-((at % 3331) as f32) / 900.0).exp() / 2.0;
        let samples = Vec::from_iter((0..90 * 1152 + 77).map(note));
        for seam in [40, 41, 42, 90] {
            let mut mp3 = Mp3 { seam, ..Mp3::new(Signal { sample_rate: 44_100, channels: 1 }).unwrap() };
            let mut bytes = Vec::new();
            samples.chunks(7777).for_each(|part| mp3.encode(part, &mut bytes).unwrap());
            assert_eq!(bytes.len() > 89 * 417, seam < 90);
            let header = mp3.finish(&mut bytes).unwrap();
            bytes[..header.len()].copy_from_slice(&header);

            let heard = crate::read::read_clip(std::io::Cursor::new(bytes), 10).unwrap().samples;
            assert_eq!(heard.len(), samples.len());
            for (heard, meant) in heard.chunks_exact(1152).zip(samples.chunks(1152)) {
                let error: f32 = heard.iter().zip(meant).map(|(a, b)| (a - b).powi(2)).sum();
                assert!(error / 1152.0 < 1e-4, "seam {seam}: {error}");
            }
        }
    }
}
