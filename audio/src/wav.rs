//! WAV, and its samples with no header.

use std::ops::Range;

use anyhow::{Context, Result};
use hound::{Sample, WavSpec};

use super::{Encoder, SampleFormat, Signal, Tags};

/// The extensible header, which samples of over 16 bits take, names its speakers in these bytes.
const CHANNEL_MASK: Range<usize> = 40..44;
const FRONT_CENTRE: u32 = 4;

pub struct Wav {
    samples: SampleFormat,
    /// With both lengths at their highest, which stands for "unknown".
    header: Vec<u8>,
    written: usize,
    /// The chunks that follow the samples.
    tags: Vec<u8>,
}

impl Wav {
    pub fn new(samples: SampleFormat, Signal { sample_rate, channels }: Signal) -> Self {
        let sample_format =
            if samples == SampleFormat::F32 { hound::SampleFormat::Float } else { hound::SampleFormat::Int };
        let spec = WavSpec { channels, sample_rate, bits_per_sample: samples.bits(), sample_format };
        let mut header = spec.into_header_for_infinite_file();
        // hound gives the channels to the first speakers, and the first is front left.
        if channels == 1 && samples.bits() > 16 {
            header[CHANNEL_MASK].copy_from_slice(&FRONT_CENTRE.to_le_bytes());
        }
        Self { samples, header, written: 0, tags: Vec::new() }
    }

    pub fn headless(samples: SampleFormat) -> Self {
        Self { samples, header: Vec::new(), written: 0, tags: Vec::new() }
    }
}

impl Encoder for Wav {
    fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        self.tags = if self.header.is_empty() { Vec::new() } else { tags.riff_chunks()? };
        Ok(())
    }

    fn encode(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
        if self.written == 0 {
            bytes.extend(&self.header);
        }
        for &sample in samples {
            match self.samples {
                SampleFormat::F32 => sample.write(bytes, 32)?,
                integer => integer.round(sample).write(bytes, integer.bits())?,
            }
        }
        self.written += bytes.len();
        Ok(())
    }

    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<Vec<u8>> {
        if !self.tags.is_empty() {
            // A chunk starts at an even offset.
            bytes.resize(self.written % 2, 0);
            bytes.append(&mut self.tags);
        }
        // The RIFF chunk's length, and the data chunk's: each counts the bytes after itself.
        let mut header = self.header.clone();
        let ends = [(8, self.written + bytes.len()), (header.len(), self.written)];
        for (field_end, chunk_end) in ends.into_iter().filter(|_| !self.header.is_empty()) {
            let len = u32::try_from(chunk_end.saturating_sub(field_end)).context("a WAV holds up to 4 GB; use FLAC")?;
            header[field_end - 4..field_end].copy_from_slice(&len.to_le_bytes());
        }
        Ok(header)
    }
}
