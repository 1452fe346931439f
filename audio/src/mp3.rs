//! MP3 at a constant 128 kbit/s a channel, with the tag that lets players trim it to the song's exact length.

use anyhow::{Context, Result};
use rusty_mp3::{Mp3Encoder, Mp3EncoderConfig};

use super::{Encoder, Signal, Tags};

const KBPS_A_CHANNEL: u32 = 128;

pub struct Mp3 {
    encoder: Mp3Encoder,
    sample_rate: u32,
    channels: u16,
    /// What goes before the frames, and whether it has gone.
    id3: Vec<u8>,
    has_begun: bool,
}

impl Mp3 {
    pub fn new(Signal { sample_rate, channels }: Signal) -> Result<Self> {
        let bitrate_kbps = KBPS_A_CHANNEL * u32::from(channels);
        rusty_mp3::encoder_header(sample_rate, channels, bitrate_kbps)
            .context("MP3 cannot hold this sample rate; use .wav or .flac")?;
        Ok(Self {
            encoder: Mp3Encoder::new(Mp3EncoderConfig { bitrate_kbps, vbr_quality: None }),
            sample_rate,
            channels,
            id3: Vec::new(),
            has_begun: false,
        })
    }

    fn drain(&mut self, bytes: &mut Vec<u8>) {
        if !std::mem::replace(&mut self.has_begun, true) {
            bytes.extend(&self.id3);
        }
        while let Ok(packet) = self.encoder.next_packet() {
            bytes.extend(packet);
        }
    }
}

impl Encoder for Mp3 {
    fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        tags.id3().map(|id3| self.id3 = id3)
    }

    fn encode(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
        self.encoder.push_pcm_f32(samples, self.channels, self.sample_rate)?;
        self.drain(bytes);
        Ok(())
    }

    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<Vec<u8>> {
        self.encoder.finish();
        self.drain(bytes);
        Ok([&self.id3, self.encoder.lame_tag_frame().unwrap_or_default()].concat())
    }
}
