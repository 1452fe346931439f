//! FLAC, a block at a time, so that a long song is never in memory whole.

use std::ops::Range;

use anyhow::{Result, anyhow};
use flacenc::bitsink::ByteSink;
use flacenc::component::{BitRepr, Frame, FrameHeader, FrameOffset, Stream, StreamInfo};
use flacenc::error::{Verified, Verify};
use flacenc::source::{Context, Fill, FrameBuf};

use super::{Encoder, SampleFormat, Signal, Tags};

/// The samples of each channel in a block.
const BLOCK: usize = 4096;

/// FLAC holds rates of up to a megahertz, but the library takes only 96 kHz. So it is told this one, which it leaves
/// out of its frames, and the real one is put in afterwards.
const UNSAID_RATE: usize = 65_537;
/// The first 20 bits of these bytes of the header.
const RATE_FIELD: Range<usize> = 18..22;

pub struct Flac {
    sample_rate: u32,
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
    anyhow!("the FLAC encoder cannot store this audio ({error}); use .wav")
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
            sample_rate,
            samples,
            values: channels * BLOCK,
            config: flacenc::config::Encoder::default().into_verified().map_err(|(_, error)| failed(error))?,
            info: StreamInfo::new(UNSAID_RATE, channels, bits).map_err(failed)?,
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
        let mut header = bytes_of(&Stream::with_stream_info(info))?;
        let field = u32::from_be_bytes(header[RATE_FIELD].try_into()?);
        header[RATE_FIELD].copy_from_slice(&(self.sample_rate << 12 | field & 0xfff).to_be_bytes());
        match &self.tags {
            Some(tags) => tags.added_to_flac(header),
            None => Ok(header),
        }
    }

    /// Players that begin in the middle need the rate in each frame. An odd one above 65 kHz has no place there.
    fn with_rate(&self, frame: Frame) -> Result<Frame> {
        let (unsaid, channels) = frame.into_parts();
        let header = FrameHeader::new(
            unsaid.block_size(),
            unsaid.channel_assignment().clone(),
            self.samples.bits().into(),
            self.sample_rate as usize,
            FrameOffset::Frame(self.blocks as u32),
        );
        Frame::new(header.unwrap_or(unsaid), channels.into_iter()).map_err(failed)
    }

    /// Encodes the first `values` that are waiting.
    fn flush(&mut self, values: usize, bytes: &mut Vec<u8>) -> Result<()> {
        for block in Vec::from_iter(self.waiting.drain(..values)).chunks(self.values) {
            self.input.fill_interleaved(block).map_err(failed)?;
            let frame = flacenc::encode_fixed_size_frame(&self.config, &self.input.0, self.blocks, &self.info)
                .map_err(failed)?;
            let frame = self.with_rate(frame)?;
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
