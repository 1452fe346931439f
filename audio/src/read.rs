//! Audio in: what phones, browsers and editors save, told apart by its content.

use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Context, Result, ensure};
use rusty_opus::OpusDecoder;
use symphonia::core::codecs::audio::well_known::{
    CODEC_ID_AAC, CODEC_ID_MP3, CODEC_ID_OPUS, CODEC_ID_PCM_F32LE, CODEC_ID_PCM_F64LE, CODEC_ID_VORBIS,
};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder};
use symphonia::core::errors::Error::IoError;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::{FORMAT_ID_ADTS, FORMAT_ID_ISOMP4, FORMAT_ID_MKV, FORMAT_ID_OGG};
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::core::meta::{ChapterGroup, ChapterGroupItem, MetadataContainer, StandardTag};
use symphonia::core::packet::Packet;
use symphonia::default::{get_codecs, get_probe};

use super::{SampleFormat, Signal, opus};

/// Of the files that m3 reads.
pub const EXTENSIONS: [&str; 16] = [
    "wav", "wave", "flac", "mp3", "m4a", "m4b", "mp4", "aac", "ogg", "oga", "opus", "webm", "mka", "aif", "aiff", "caf",
];

const UNKNOWN: &str =
    "it is not WAV, FLAC or MP3 audio that m3 reads, nor M4A, Ogg, Opus or WebM; save it as one of those";
const DAMAGED: &str = "it is damaged; save it again";

/// The most samples that an MP3 encoder adds at the end: two frames.
const MAX_PADDING: u64 = 2304;

/// So many packets of an MP3 may fail to decode, and be no more than bytes of a tag.
const MOST_FALSE_FRAMES: usize = 8;

/// More bytes than `flac` or `mpg123` puts before the samples of a WAV.
const MAX_PIPED_HEADER: u64 = 128;

/// The samples of each channel in the longest Opus packet, of 120 ms.
const MAX_OPUS_PACKET: usize = 5760;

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

    pub fn check_length(seconds: f64, most: usize) -> Result<()> {
        ensure!(seconds <= most as f64, "it is over {most} s long; cut a few sentences out of it");
        Ok(())
    }
}

/// A file whose first bytes are read as [`forget_wrong_lengths`] leaves them.
struct Mended<S> {
    source: S,
    head: Vec<u8>,
    position: u64,
}

/// A program that writes a WAV to a pipe cannot know its length. Most claim too much, which does no harm, but `flac`
/// and `mpg123` claim no audio at all. This marks such lengths as unknown. An RF64 file is a WAV with them so marked.
fn forget_wrong_lengths(head: &mut [u8]) {
    if (head.starts_with(b"RIFF") || head.starts_with(b"RF64")) && head.len() >= 8 {
        head[..8].copy_from_slice(b"RIFF\xff\xff\xff\xff");
        if let Some(at) = head.windows(8).position(|chunk| chunk == b"data\0\0\0\0") {
            head[at + 4..at + 8].fill(0xff);
        }
    }
}

impl<S: MediaSource> Mended<S> {
    fn new(mut source: S) -> Result<Self> {
        let mut head = Vec::new();
        source.by_ref().take(MAX_PIPED_HEADER).read_to_end(&mut head)?;
        source.rewind()?;
        forget_wrong_lengths(&mut head);
        // Only its start would be read.
        let is_too_long =
            head.starts_with(b"RIFF") && source.byte_len().is_some_and(|len| len > u64::from(u32::MAX) + 8);
        ensure!(!is_too_long, "it is a WAV of over 4 GiB; save it as FLAC");
        Ok(Self { source, head, position: 0 })
    }
}

impl<S: Read> Read for Mended<S> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.source.read(bytes)?;
        let head = self.head.iter().skip(self.position.min(MAX_PIPED_HEADER) as usize);
        bytes[..len].iter_mut().zip(head).for_each(|(byte, mended)| *byte = *mended);
        self.position += len as u64;
        Ok(len)
    }
}

impl<S: Seek> Seek for Mended<S> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.source.seek(to).inspect(|&position| self.position = position)
    }
}

impl<S: MediaSource> MediaSource for Mended<S> {
    fn is_seekable(&self) -> bool {
        self.source.is_seekable()
    }

    fn byte_len(&self) -> Option<u64> {
        self.source.byte_len()
    }
}

/// Symphonia finds the packets of Opus, but cannot decode them.
enum Codec {
    Opus { decoder: Box<OpusDecoder>, channels: usize, to_skip: usize },
    Other(Box<dyn AudioDecoder>),
}

impl Codec {
    fn new(parameters: &AudioCodecParameters) -> Option<(Self, Signal)> {
        let channels = |parameters: &AudioCodecParameters| Some(parameters.channels.as_ref()?.count().max(1) as u16);
        if parameters.codec != CODEC_ID_OPUS {
            // The decoder knows more than an MP4's header does.
            let decoder = get_codecs().make_audio_decoder(parameters, &Default::default()).ok()?;
            let known = decoder.codec_params();
            let signal = Signal { sample_rate: known.sample_rate?, channels: channels(known)? };
            return Some((Self::Other(decoder), signal));
        }
        // Ogg and WebM have version 1 of this header. MP4 has version 0, with the other order of bytes.
        let &[version, channels, first, second, ..] = parameters.extra_data.as_ref()?.strip_prefix(b"OpusHead")? else {
            return None;
        };
        let to_skip = u16::from_le_bytes(if version == 0 { [second, first] } else { [first, second] }).into();
        let decoder = OpusDecoder::new(opus::CLOCK as i32, channels.into()).ok()?.into();
        let signal = Signal { sample_rate: opus::CLOCK, channels: channels.into() };
        Some((Self::Opus { decoder, channels: channels.into(), to_skip }, signal))
    }

    /// The samples, each channel's in turn, and the number of channels.
    fn decode(&mut self, packet: &Packet) -> Option<(Vec<f32>, usize)> {
        let mut samples = Vec::new();
        match self {
            Self::Opus { decoder, channels, to_skip } => {
                samples.resize(MAX_OPUS_PACKET * *channels, 0.0);
                let frames = decoder.decode(&packet.data, MAX_OPUS_PACKET, &mut samples).ok()?;
                let skipped = frames.min(*to_skip);
                *to_skip -= skipped;
                Some((samples[skipped * *channels..frames * *channels].into(), *channels))
            }
            Self::Other(decoder) => {
                let audio = decoder.decode(packet).ok()?;
                audio.copy_to_vec_interleaved(&mut samples);
                Some((samples, audio.num_planes()))
            }
        }
    }
}

/// A file's audio, a packet at a time.
pub struct Decoder {
    pub signal: Signal,
    /// The narrowest that holds its samples, unless the codec is lossy.
    pub samples: Option<SampleFormat>,
    pub is_mp3: bool,
    pub is_lossy: bool,
    /// Its length by its header, if that can be believed.
    pub seconds: Option<f64>,
    /// Whether it is an Ogg file with no last page: one that was cut short, or a recording that was never closed.
    pub lacks_its_end: bool,
    format: Box<dyn FormatReader>,
    codec: Codec,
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
        let stream = MediaSourceStream::new(Box::new(Mended::new(source)?), Default::default());
        let format =
            get_probe().probe(&Hint::new(), stream, Default::default(), Default::default()).context(UNKNOWN)?;
        let track = format.default_track(TrackType::Audio).context(UNKNOWN)?;
        let parameters = track.codec_params.as_ref().and_then(|codec| codec.audio()).context(UNKNOWN)?;
        let (codec, signal) = Codec::new(parameters).context(UNKNOWN)?;
        Clip::check_rate(signal.sample_rate)?;
        let is_mp3 = parameters.codec == CODEC_ID_MP3;
        let is_lossy = is_mp3 || [CODEC_ID_AAC, CODEC_ID_OPUS, CODEC_ID_VORBIS].contains(&parameters.codec);
        let samples = match parameters.bits_per_sample.filter(|_| !is_lossy) {
            _ if [CODEC_ID_PCM_F32LE, CODEC_ID_PCM_F64LE].contains(&parameters.codec) => Some(SampleFormat::F32),
            bits => bits.map(|bits| if bits <= 16 { SampleFormat::S16 } else { SampleFormat::S24 }),
        };
        // What was written to a pipe claims 2 GB or more.
        let bits = parameters.bits_per_coded_sample.or(parameters.bits_per_sample).unwrap_or(16).max(4);
        let is_piped =
            |frames: u64| frames.saturating_mul(u64::from(signal.channels) * u64::from(bits)) / 8 >= 0x7ff0_0000;
        // These two have no header, and their length is a guess from their first frames.
        let is_guessed = is_mp3 || format.format_info().format == FORMAT_ID_ADTS;
        let frames = track.num_frames.filter(|&frames| !is_guessed && !is_piped(frames));
        // An encoder that notes its delay has also counted its frames, give or take the last.
        let counted_mp3 =
            track.num_frames.filter(|_| is_mp3 && track.delay.is_some()).map(|it| it.saturating_sub(MAX_PADDING));
        // The last page of an Ogg file counts from the stream's start, and takes in the encoder's delay.
        let is_ogg = format.format_info().format == FORMAT_ID_OGG;
        let uncounted = track.start_ts.get().max(0) as u64 + MAX_OPUS_PACKET as u64;
        let counted_ogg = frames.filter(|_| is_ogg).map(|frames| frames.saturating_sub(uncounted));
        let of_all_tracks = || {
            let media = format.media_info();
            Some(media.time_base?.calc_duration(media.duration?)?.as_secs_f64()).filter(|_| is_lossy && !is_guessed)
        };
        Ok(Self {
            signal,
            samples,
            is_mp3,
            is_lossy,
            seconds: of_all_tracks().or(frames.map(|frames| frames as f64 / f64::from(signal.sample_rate))),
            lacks_its_end: is_ogg && track.num_frames.is_none(),
            codec,
            track: track.id,
            owed: counted_ogg.or(frames.filter(|_| !is_lossy)).or(counted_mp3).unwrap_or(0),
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
                Ok(None) => return Ok(None),
                // What was written to a pipe claims more data than it has. An MP4's index and a WebM's length are
                // written last, and are right.
                Err(IoError(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    let kind = self.format.format_info().format;
                    self.owed += u64::from(kind == FORMAT_ID_ISOMP4 || kind == FORMAT_ID_MKV && self.seconds.is_some());
                    return Ok(None);
                }
                Err(IoError(error)) => return Err(error.into()),
                Err(error) => return Err(error).context(DAMAGED),
            };
            let past_the_end = std::mem::take(&mut packet.trim_end).get();
            // Bytes of a tag or its picture can pass for the start of an MP3 frame, so a few bad ones are skipped.
            let Some((mut samples, channels)) = self.codec.decode(&packet) else {
                self.bad += 1;
                continue;
            };
            ensure!(channels == usize::from(self.signal.channels), "its channels change midway; save it again");
            let frames = (samples.len() / channels) as u64;
            self.good += 1;
            self.owed = self.owed.saturating_sub(frames);
            // Padding may begin in the packet before.
            if past_the_end > frames
                && past_the_end <= MAX_PADDING
                && let Some((before, _)) = self.held.take()
            {
                samples = [before, samples].concat();
            }
            return Ok(Some((samples, past_the_end)));
        }
    }

    /// Once it has been read, whether some of its audio is missing.
    pub fn is_cut_short(&self) -> bool {
        self.owed > 0 || self.bad > if self.is_mp3 { MOST_FALSE_FRAMES } else { 0 }
    }

    /// The tags of a WebM or Matroska file, which the library for all other tags does not read.
    pub fn matroska_tags(&mut self) -> Option<MetadataContainer> {
        let is_matroska = self.format.format_info().format == FORMAT_ID_MKV;
        let mut all = is_matroska.then(MetadataContainer::default)?;
        let mut log = self.format.metadata();
        for revision in Vec::from_iter(std::iter::from_fn(|| log.pop())).iter().chain(log.current()) {
            for part in [&revision.media].into_iter().chain(revision.per_track.iter().map(|track| &track.metadata)) {
                all.tags.extend(part.tags.clone());
                all.visuals.extend(part.visuals.clone());
            }
        }
        Some(all)
    }

    /// Those that the container itself holds, as a FLAC's cue sheet does: each one's start in milliseconds, and its title.
    pub fn chapters(&self) -> Vec<(u32, Option<String>)> {
        fn all_in(group: &ChapterGroup) -> Vec<(u32, Option<String>)> {
            let of_item = |item: &ChapterGroupItem| match item {
                ChapterGroupItem::Group(group) => all_in(group),
                ChapterGroupItem::Chapter(chapter) => {
                    let title = chapter.tags.iter().find_map(|tag| match &tag.std {
                        Some(StandardTag::ChapterTitle(title)) => Some(title.to_string()),
                        _ => None,
                    });
                    vec![(chapter.start_time.as_millis() as u32, title)]
                }
            };
            group.items.iter().flat_map(of_item).collect()
        }
        self.format.chapters().map(all_in).unwrap_or_default()
    }
}

/// The mean of a file's channels. One that is over `seconds` long is refused by its header, or else when that much of it
/// has been read.
pub fn read_clip(source: impl MediaSource + 'static, seconds: usize) -> Result<Clip> {
    let mut decoder = Decoder::new(source)?;
    // A lossy file's header may count its padding.
    Clip::check_length(decoder.seconds.unwrap_or(0.0) - 1.0, seconds)?;
    let Signal { sample_rate, channels } = decoder.signal;
    let mut samples = Vec::new();
    while let Some(more) = decoder.read()? {
        samples.extend(more.chunks(channels.into()).map(|frame| frame.iter().sum::<f32>() / f32::from(channels)));
        Clip::check_length(samples.len() as f64 / f64::from(sample_rate), seconds)?;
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
        let clip = read_clip(io::Cursor::new([&header[..], &[0, 0, 0x40].repeat(3001)].concat()), 1).unwrap();
        assert_eq!(clip.samples, [0.5; 3001]);
    }

    #[test]
    fn a_disk_that_fails_midway_gives_an_error_and_no_shorter_clip() {
        struct Failing(io::Cursor<Vec<u8>>);
        impl Read for Failing {
            fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
                if self.0.position() > 500_000 { Err(io::Error::other("bad sector")) } else { self.0.read(bytes) }
            }
        }
        impl Seek for Failing {
            fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
                self.0.seek(to)
            }
        }
        impl MediaSource for Failing {
            fn is_seekable(&self) -> bool {
                false
            }

            fn byte_len(&self) -> Option<u64> {
                None
            }
        }
        let header = b"RIFF\0\0\0\0WAVEfmt \x10\0\0\0\x01\0\x01\0\x80\x3e\0\0\0\x7d\0\0\x02\0\x10\0data\0\0\0\0";
        let source = Failing(io::Cursor::new([&header[..], &[1; 1_000_000]].concat()));
        assert_eq!(read_clip(source, 100).err().unwrap().to_string(), "bad sector");
    }
}
