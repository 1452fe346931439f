//! From packets to samples. A decoder sizes its buffers by the file's header, so that is checked first.

use anyhow::{Context, Result, ensure};
use rusty_opus::OpusDecoder;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_OPUS, CODEC_ID_VORBIS};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder};
use symphonia::core::packet::Packet;
use symphonia::default::get_codecs;

use super::{UNKNOWN, vorbis};
use crate::{Signal, opus};

/// The samples of each channel in the longest Opus packet, of 120 ms.
pub const MAX_OPUS_PACKET: usize = 5760;

/// In all channels of a packet. Real files need under a tenth of it.
const MOST_VALUES: u64 = 1 << 22;

/// Symphonia finds the packets of Opus, but cannot decode them.
enum Decoder {
    Opus(Box<OpusDecoder>),
    Other(Box<dyn AudioDecoder>),
}

pub struct Codec {
    decoder: Decoder,
    pub signal: Signal,
    /// The samples of each channel that it gives before the audio.
    pub delay: u64,
}

impl Codec {
    pub fn new(parameters: &AudioCodecParameters) -> Result<Self> {
        let channels = parameters.channels.as_ref().map_or(1, |channels| channels.count().max(1));
        let packet = parameters.max_frames_per_packet.unwrap_or(0).saturating_mul(channels as u64);
        ensure!(packet <= MOST_VALUES, "it is damaged: its header claims {packet} samples a packet; save it again");
        if parameters.codec == CODEC_ID_VORBIS {
            vorbis::check(parameters.extra_data.as_deref().unwrap_or_default())?;
        }
        if parameters.codec == CODEC_ID_OPUS { Self::opus(parameters) } else { Self::other(parameters) }
            .context(UNKNOWN)
    }

    fn opus(parameters: &AudioCodecParameters) -> Option<Self> {
        // Ogg and WebM have version 1 of this header. MP4 has version 0, with the other order of bytes.
        let &[version, channels, first, second, ..] = parameters.extra_data.as_ref()?.strip_prefix(b"OpusHead")? else {
            return None;
        };
        Some(Self {
            decoder: Decoder::Opus(OpusDecoder::new(opus::CLOCK as i32, channels.into()).ok()?.into()),
            signal: Signal { sample_rate: opus::CLOCK, channels: channels.into() },
            delay: u16::from_le_bytes(if version == 0 { [second, first] } else { [first, second] }).into(),
        })
    }

    fn other(parameters: &AudioCodecParameters) -> Option<Self> {
        let decoder = get_codecs().make_audio_decoder(parameters, &Default::default()).ok()?;
        // The decoder knows more than an MP4's header does.
        let known = decoder.codec_params();
        let channels = known.channels.as_ref()?.count().max(1).try_into().ok()?;
        Some(Self {
            signal: Signal { sample_rate: known.sample_rate?, channels },
            decoder: Decoder::Other(decoder),
            delay: 0,
        })
    }

    /// The samples, each channel's in turn, and the number of channels.
    pub fn decode(&mut self, packet: &Packet) -> Option<(Vec<f32>, usize)> {
        let mut samples = Vec::new();
        match &mut self.decoder {
            Decoder::Opus(decoder) => {
                let channels = usize::from(self.signal.channels);
                samples.resize(MAX_OPUS_PACKET * channels, 0.0);
                let frames = decoder.decode(&packet.data, MAX_OPUS_PACKET, &mut samples).ok()?;
                samples.truncate(frames * channels);
                Some((samples, channels))
            }
            Decoder::Other(decoder) => {
                let audio = decoder.decode(packet).ok()?;
                audio.copy_to_vec_interleaved(&mut samples);
                Some((samples, audio.num_planes()))
            }
        }
    }
}
