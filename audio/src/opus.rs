//! Opus in Ogg, at 64 kbit/s a channel, with the marks that let players trim it to the exact length.

use anyhow::Result;
use ogg::{PacketWriteEndInfo as Ends, PacketWriter};
use rusty_opus::{Application, OpusEncoder};

use super::{Encoder, Signal, Tags};

pub const RATES: &[u32] = &[8000, 16_000, 24_000, 48_000];

/// Positions in a stream are counted at this rate, whatever the encoder was fed.
pub const CLOCK: u32 = 48_000;

const BITS_A_CHANNEL: i32 = 64_000;
const PACKETS_A_SECOND: u32 = 50;
const MAX_PACKET_BYTES: usize = 1500;
/// The delay of 2.5 ms that the encoder has when it keeps to CELT. Left to choose its mode, it would vary.
const PRE_SKIP: u16 = 120;
/// It only has to differ between the streams of one file.
const SERIAL: u32 = 1;
/// No vendor, and no comments.
const NO_TAGS: [u8; 8] = [0; 8];

pub struct Opus {
    encoder: OpusEncoder,
    ogg: PacketWriter<'static, Vec<u8>>,
    signal: Signal,
    tags: Vec<u8>,
    waiting: Vec<f32>,
    /// The values that came, in all channels, and the packets that went.
    values: u64,
    packets: u32,
}

impl Opus {
    pub fn new(signal: Signal) -> Result<Self> {
        let mut encoder =
            OpusEncoder::new(signal.sample_rate as i32, signal.channels.into(), Application::RestrictedLowDelay)?;
        encoder.bitrate_bps = BITS_A_CHANNEL * i32::from(signal.channels);
        let ogg = PacketWriter::new(Vec::new());
        Ok(Self { encoder, ogg, signal, tags: Vec::new(), waiting: Vec::new(), values: 0, packets: 0 })
    }

    /// The values of a packet, in all channels.
    fn packet_len(&self) -> usize {
        (self.signal.sample_rate / PACKETS_A_SECOND) as usize * usize::from(self.signal.channels)
    }

    /// The two packets that RFC 7845 puts first.
    fn write_headers(&mut self) -> Result<()> {
        let Signal { sample_rate, channels } = self.signal;
        let head =
            [&b"OpusHead\x01"[..], &[channels as u8], &PRE_SKIP.to_le_bytes(), &sample_rate.to_le_bytes(), &[0; 3]];
        let tags = [&b"OpusTags"[..], if self.tags.is_empty() { &NO_TAGS } else { &self.tags }];
        self.ogg.write_packet(head.concat(), SERIAL, Ends::EndPage, 0)?;
        Ok(self.ogg.write_packet(tags.concat(), SERIAL, Ends::EndPage, 0)?)
    }

    /// Encodes the whole packets that wait. The one that reaches `end` ends the stream there.
    fn flush(&mut self, end: Option<u64>, bytes: &mut Vec<u8>) -> Result<()> {
        let len = self.packet_len();
        for samples in Vec::from_iter(self.waiting.drain(..self.waiting.len() / len * len)).chunks(len) {
            if self.packets == 0 {
                self.write_headers()?;
            }
            let mut packet = vec![0; MAX_PACKET_BYTES];
            let used = self.encoder.encode(samples, len / usize::from(self.signal.channels), &mut packet)?;
            packet.truncate(used);
            self.packets += 1;
            let position = u64::from(self.packets) * u64::from(CLOCK / PACKETS_A_SECOND);
            if let Some(end) = end.filter(|&end| end <= position) {
                self.ogg.write_packet(packet, SERIAL, Ends::EndStream, end)?;
                break;
            }
            let ends = if self.packets.is_multiple_of(PACKETS_A_SECOND) { Ends::EndPage } else { Ends::NormalPacket };
            self.ogg.write_packet(packet, SERIAL, ends, position)?;
        }
        bytes.append(self.ogg.inner_mut());
        Ok(())
    }
}

impl Encoder for Opus {
    fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        self.tags = tags.for_ogg()?;
        // They come with padding, which ffmpeg warns of.
        self.tags.truncate(self.tags.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
        Ok(())
    }

    fn uses_id3(&self) -> bool {
        false
    }

    fn encode(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
        self.values += samples.len() as u64;
        self.waiting.extend_from_slice(samples);
        self.flush(None, bytes)
    }

    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<Vec<u8>> {
        let heard = self.values / u64::from(self.signal.channels) * u64::from(CLOCK / self.signal.sample_rate);
        self.waiting.resize(2 * self.packet_len(), 0.0);
        self.flush(Some(heard + u64::from(PRE_SKIP)), bytes).map(|()| Vec::new())
    }
}
