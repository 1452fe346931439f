//! FLAC, a block at a time, so that a long song is never in memory whole.

use anyhow::{Result, anyhow};
use flacenc::bitsink::ByteSink;
use flacenc::component::{BitRepr, Stream, StreamInfo};
use flacenc::error::{Verified, Verify};
use flacenc::source::{Context, Fill, FrameBuf};

use super::{Encoder, SampleFormat, Signal, Tags};

/// The samples of each channel in a block.
const BLOCK: usize = 4096;

pub struct Flac {
    samples: SampleFormat,
    /// Of a block, in all channels.
    values: usize,
    config: Verified<flacenc::config::Encoder>,
    info: StreamInfo,
    /// The block being encoded, and the running count and digest.
    input: (FrameBuf, Context),
    waiting: Vec<i32>,
    blocks: usize,
    tags: Option<Tags>,
}

fn failed(error: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("the FLAC encoder cannot store this audio ({error}); use .wav, or a sample rate of up to 96000")
}

fn bytes_of(component: &impl BitRepr) -> Result<Vec<u8>> {
    let mut sink = ByteSink::new();
    component.write(&mut sink).map_err(failed)?;
    Ok(sink.into_inner())
}

impl Flac {
    pub fn new(samples: SampleFormat, Signal { sample_rate, channels }: Signal) -> Result<Self> {
        let (bits, channels) = (samples.bits().into(), channels.into());
        Ok(Self {
            samples,
            values: channels * BLOCK,
            config: flacenc::config::Encoder::default().into_verified().map_err(|(_, error)| failed(error))?,
            info: StreamInfo::new(sample_rate as usize, channels, bits).map_err(failed)?,
            input: (FrameBuf::with_size(channels, BLOCK).map_err(failed)?, Context::new(bits, channels)),
            waiting: Vec::new(),
            blocks: 0,
            tags: None,
        })
    }

    fn header(&self) -> Result<Vec<u8>> {
        let mut info = self.info.clone();
        // A shorter last block does not count: these say that the stream's blocks are of one size.
        info.set_block_sizes(BLOCK, BLOCK).map_err(failed)?;
        info.set_md5_digest(&self.input.1.md5_digest());
        let header = bytes_of(&Stream::with_stream_info(info))?;
        match &self.tags {
            Some(tags) => tags.added_to_flac(header),
            None => Ok(header),
        }
    }

    /// Encodes the first `values` that are waiting.
    fn flush(&mut self, values: usize, bytes: &mut Vec<u8>) -> Result<()> {
        for block in Vec::from_iter(self.waiting.drain(..values)).chunks(self.values) {
            self.input.fill_interleaved(block).map_err(failed)?;
            let frame = flacenc::encode_fixed_size_frame(&self.config, &self.input.0, self.blocks, &self.info)
                .map_err(failed)?;
            self.info.update_frame_info(&frame);
            if self.blocks == 0 {
                bytes.extend(self.header()?);
            }
            bytes.extend(bytes_of(&frame)?);
            self.blocks += 1;
        }
        Ok(())
    }
}

impl Encoder for Flac {
    fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        self.tags = Some(tags.clone());
        Ok(())
    }

    fn uses_id3(&self) -> bool {
        false
    }

    fn encode(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
        self.waiting.extend(samples.iter().map(|&sample| self.samples.round(sample)));
        self.flush(self.waiting.len() / self.values * self.values, bytes)
    }

    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<Vec<u8>> {
        self.flush(self.waiting.len(), bytes)?;
        self.header()
    }
}
