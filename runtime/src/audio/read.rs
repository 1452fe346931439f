//! Audio in: WAV, FLAC or MP3, told apart by their content.

use std::io::Cursor;

use anyhow::{Context, Result, ensure};
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_MP3, CODEC_ID_PCM_F32LE, CODEC_ID_PCM_F64LE};
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::default::{get_codecs, get_probe};

use super::{SampleFormat, Signal};

const UNKNOWN: &str = "it is not WAV, FLAC or MP3 audio that m3 reads; save it as one of those";
const DAMAGED: &str = "it is damaged; save it again";

/// The most samples that an MP3 encoder adds at the end: two frames.
const MAX_PADDING: u64 = 2304;

/// More bytes than `flac` or `mpg123` puts before the samples of a WAV.
const MAX_PIPED_HEADER: usize = 128;

/// Mono samples.
pub struct Clip {
    pub samples: Vec<f32>,
    pub sample_rate: u32,
}

impl Clip {
    pub fn check_rate(rate: u32) -> Result<()> {
        ensure!((1000..=768_000).contains(&rate), "its sample rate is {rate} Hz, outside 1,000 to 768,000");
        Ok(())
    }
}

/// A program that writes a WAV to a pipe cannot know its length. Most claim too much, which does no harm, but `flac`
/// and `mpg123` claim no audio at all. This marks such lengths as unknown.
fn forget_wrong_lengths(bytes: &mut [u8]) {
    if bytes.starts_with(b"RIFF") && bytes.len() >= 8 {
        bytes[4..8].fill(0xff);
        if let Some(at) = bytes.windows(8).take(MAX_PIPED_HEADER).position(|chunk| chunk == b"data\0\0\0\0") {
            bytes[at + 4..at + 8].fill(0xff);
        }
    }
}

/// A file's audio, a packet at a time.
pub struct Decoder {
    pub signal: Signal,
    /// The narrowest that holds its samples, unless the codec is lossy.
    pub samples: Option<SampleFormat>,
    pub is_mp3: bool,
    format: Box<dyn FormatReader>,
    codec: Box<dyn AudioDecoder>,
    track: u32,
    /// The samples of each channel that the header promises and that have not come yet, if it can be believed.
    owed: u64,
    /// The last packet's samples, and how many of each channel's are past the end, should no other follow.
    held: Option<(Vec<f32>, u64)>,
    good: usize,
    bad: usize,
}

impl Decoder {
    pub fn new(source: impl MediaSource + 'static) -> Result<Self> {
        let stream = MediaSourceStream::new(Box::new(source), Default::default());
        let format =
            get_probe().probe(&Hint::new(), stream, Default::default(), Default::default()).context(UNKNOWN)?;
        let track = format.default_track(TrackType::Audio).context(UNKNOWN)?;
        let parameters = track.codec_params.as_ref().and_then(|codec| codec.audio()).context(UNKNOWN)?;
        let codec = get_codecs().make_audio_decoder(parameters, &Default::default()).context(UNKNOWN)?;
        let sample_rate = parameters.sample_rate.context(UNKNOWN)?;
        Clip::check_rate(sample_rate)?;
        let channels = parameters.channels.as_ref().context(UNKNOWN)?.count().max(1) as u16;
        let is_mp3 = parameters.codec == CODEC_ID_MP3;
        let samples = match parameters.bits_per_sample {
            _ if [CODEC_ID_PCM_F32LE, CODEC_ID_PCM_F64LE].contains(&parameters.codec) => Some(SampleFormat::F32),
            bits => bits.map(|bits| if bits <= 16 { SampleFormat::S16 } else { SampleFormat::S24 }),
        };
        // What was written to a pipe claims 2 GB or more.
        let is_piped = |frames: u64| {
            frames.saturating_mul(u64::from(channels) * u64::from(samples.unwrap_or_default().bits() / 8))
                >= 0x7ff0_0000
        };
        Ok(Self {
            signal: Signal { sample_rate, channels },
            samples,
            is_mp3,
            codec,
            track: track.id,
            owed: track.num_frames.filter(|&frames| !is_mp3 && !is_piped(frames)).unwrap_or(0),
            format,
            held: None,
            good: 0,
            bad: 0,
        })
    }

    /// The next samples, each channel's in turn.
    pub fn read(&mut self) -> Result<Option<Vec<f32>>> {
        while let Some(packet) = self.decode()? {
            if let Some((samples, _)) = self.held.replace(packet) {
                return Ok(Some(samples));
            }
        }
        ensure!(self.bad * 10 <= self.good, DAMAGED);
        Ok(self.held.take().map(|(mut samples, excess)| {
            // The length is a guess for an MP3 without a header, and the first part's for joined ones. Only padding may go.
            let padding = if excess <= MAX_PADDING { excess as usize } else { 0 };
            samples.truncate(samples.len().saturating_sub(padding * usize::from(self.signal.channels)));
            samples
        }))
    }

    fn decode(&mut self) -> Result<Option<(Vec<f32>, u64)>> {
        loop {
            let mut packet = match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track => continue,
                Ok(Some(packet)) => packet,
                // A WAV that was written to a pipe claims more data than it has.
                Ok(None) | Err(symphonia::core::errors::Error::IoError(_)) => return Ok(None),
                Err(error) => return Err(error).context(DAMAGED),
            };
            let past_the_end = std::mem::take(&mut packet.trim_end).get();
            // Bytes of a tag or its picture can pass for the start of an MP3 frame, so a few bad ones are skipped.
            let Ok(audio) = self.codec.decode(&packet) else {
                self.bad += 1;
                continue;
            };
            ensure!(
                audio.num_planes() == usize::from(self.signal.channels),
                "its channels change midway; save it again"
            );
            self.good += 1;
            self.owed = self.owed.saturating_sub(audio.frames() as u64);
            let mut samples = Vec::new();
            audio.copy_to_vec_interleaved(&mut samples);
            // Padding may begin in the packet before.
            if past_the_end > audio.frames() as u64
                && past_the_end <= MAX_PADDING
                && let Some((before, _)) = self.held.take()
            {
                samples = [before, samples].concat();
            }
            return Ok(Some((samples, past_the_end)));
        }
    }

    /// Once it has been read, whether it had less audio than its header says.
    pub fn is_cut_short(&self) -> bool {
        self.owed > 0
    }
}

/// The mean of a file's channels. Reading stops just past `seconds`, so a longer file shows without being decoded.
pub fn read_mono(mut bytes: Vec<u8>, seconds: usize) -> Result<Clip> {
    forget_wrong_lengths(&mut bytes);
    let mut decoder = Decoder::new(Cursor::new(bytes))?;
    let Signal { sample_rate, channels } = decoder.signal;
    let mut samples = Vec::new();
    while samples.len() <= seconds * sample_rate as usize
        && let Some(more) = decoder.read()?
    {
        samples.extend(more.chunks(channels.into()).map(|frame| frame.iter().sum::<f32>() / f32::from(channels)));
    }
    Ok(Clip { samples, sample_rate })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piped_wav_with_a_long_header_and_no_lengths_is_read_whole() {
        // As `flac -dc` begins 24-bit mono at 16 kHz.
        let header = b"RIFF\0\0\0\0WAVEfmt \x28\0\0\0\xfe\xff\x01\0\x80\x3e\0\0\x80\xbb\0\0\x03\0\x18\0\
            \x16\0\x18\0\x04\0\0\0\x01\0\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71data\0\0\0\0";
        let clip = read_mono([&header[..], &[0, 0, 0x40].repeat(3001)].concat(), 1).unwrap();
        assert_eq!(clip.samples, [0.5; 3001]);
    }
}
