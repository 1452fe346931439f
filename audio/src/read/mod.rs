//! Audio in: what phones, browsers and editors save, told apart by its content.

mod caf;
mod codec;
mod joins;
mod part;
mod riff;
mod view;
mod vorbis;

use std::io::Read;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use symphonia::core::io::MediaSource;
use symphonia::core::meta::MetadataContainer;

pub(crate) use self::joins::id3_len;
use self::part::Part;
use self::view::View;
use crate::resample::Resampler;
use crate::tags::Chapter;
use crate::{SampleFormat, Signal, ZERO_CROSSINGS};

/// Of the files that m3 reads.
pub const EXTENSIONS: [&str; 16] = [
    "wav", "wave", "flac", "mp3", "m4a", "m4b", "mp4", "aac", "ogg", "oga", "opus", "webm", "mka", "aif", "aiff", "caf",
];

const UNKNOWN: &str =
    "it is not WAV, FLAC or MP3 audio that m3 reads, nor M4A, Ogg, Opus or WebM; save it as one of those";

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

/// What the headers of a file say of its audio.
#[derive(Clone, Copy)]
pub struct Summary {
    pub signal: Signal,
    /// The narrowest that holds its samples, unless the codec is lossy.
    pub samples: Option<SampleFormat>,
    pub is_mp3: bool,
    pub is_lossy: bool,
    /// Its length, if that can be believed.
    pub seconds: Option<f64>,
    /// Whether it is an Ogg file with no last page: one that was cut short, or a recording that was never closed.
    pub lacks_its_end: bool,
}

impl Summary {
    /// Of this and the next part together, with the higher rate and the more channels.
    fn join(self, next: Self) -> Result<Self> {
        let [fewer, channels] = ordered(self.signal.channels, next.signal.channels);
        let [lower, sample_rate] = ordered(self.signal.sample_rate, next.signal.sample_rate);
        let cure = "export its parts one by one";
        ensure!(fewer == channels || channels == 2, "it changes between {fewer} and {channels} channels; {cure}");
        // All usual rates are such, and others need filters of any size.
        let is_usual = lower == sample_rate || lower % 25 == 0 && sample_rate % 25 == 0;
        ensure!(is_usual, "its sample rate changes between {lower} and {sample_rate} Hz; {cure}");
        Ok(Self {
            signal: Signal { sample_rate, channels },
            samples: self.samples.into_iter().chain(next.samples).max_by_key(|samples| samples.bits()),
            is_mp3: self.is_mp3 && next.is_mp3,
            is_lossy: self.is_lossy || next.is_lossy,
            seconds: self.seconds.zip(next.seconds).map(|(own, next)| own + next),
            lacks_its_end: self.lacks_its_end || next.lacks_its_end,
        })
    }
}

fn ordered<T: Ord>(a: T, b: T) -> [T; 2] {
    if a <= b { [a, b] } else { [b, a] }
}

/// A file's audio, a packet at a time. The parts of a joined file come in turn, all as one signal.
pub struct Decoder {
    pub summary: Summary,
    /// The signal of each part.
    pub parts: Vec<Signal>,
    part: Part,
    /// From that part's rate, until the part has ended.
    resampler: Option<Resampler>,
    rest: std::vec::IntoIter<View>,
    is_cut_short: bool,
}

impl Decoder {
    pub fn new(mut source: impl MediaSource + 'static) -> Result<Self> {
        let mut head = Vec::new();
        source.by_ref().take(4).read_to_end(&mut head)?;
        riff::check_length(&head, source.byte_len().unwrap_or(0))?;
        let ranges = joins::parts(&mut source)?;
        let file = Arc::new(Mutex::new(source));
        let mut views = Vec::from_iter(ranges.into_iter().map(|range| View::new(file.clone(), range)));
        let part = Part::new(views.remove(0))?;
        let mut summary = part.summary;
        let mut parts = vec![summary.signal];
        for view in &views {
            let number = parts.len() + 1;
            let next = Part::new(view.clone()).with_context(|| format!("part {number} of the files joined in it"))?;
            summary = summary.join(next.summary)?;
            parts.push(next.summary.signal);
        }
        let resampler = Some(resampler(part.summary.signal, summary.signal));
        Ok(Self { summary, parts, part, resampler, rest: views.into_iter(), is_cut_short: false })
    }

    /// The next samples, each channel's in turn.
    pub fn read(&mut self) -> Result<Option<Vec<f32>>> {
        if self.resampler.is_none() {
            let Some(view) = self.rest.next() else { return Ok(None) };
            self.part = Part::new(view)?;
            self.resampler = Some(resampler(self.part.summary.signal, self.summary.signal));
        }
        let samples = match self.part.read()? {
            Some(samples) => self.resampler.as_mut().map(|resampler| resampler.push(&samples)),
            None => {
                self.is_cut_short |= self.part.is_cut_short(self.rest.len() > 0);
                self.resampler.take().map(Resampler::finish)
            }
        };
        let is_widened = self.part.summary.signal.channels < self.summary.signal.channels;
        Ok(samples.map(|samples| if is_widened { samples.iter().flat_map(|&it| [it; 2]).collect() } else { samples }))
    }

    /// Once it has been read, whether some of its audio is missing.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// The tags of a WebM or Matroska file, which the library for all other tags does not read.
    pub fn matroska_tags(&mut self) -> Option<MetadataContainer> {
        self.part.matroska_tags()
    }

    /// Those that the container itself holds, as a FLAC's cue sheet does.
    pub fn chapters(&self) -> Vec<Chapter> {
        self.part.chapters()
    }
}

fn resampler(from: Signal, to: Signal) -> Resampler {
    Resampler::new(from.sample_rate, to.sample_rate, from.channels.into(), ZERO_CROSSINGS)
}

/// The mean of a file's channels. One that is over `seconds` long is refused by its header, or else when that much of it
/// has been read.
pub fn read_clip(source: impl MediaSource + 'static, seconds: usize) -> Result<Clip> {
    let mut decoder = Decoder::new(source)?;
    // A lossy file's header may count its padding.
    Clip::check_length(decoder.summary.seconds.unwrap_or(0.0) - 1.0, seconds)?;
    let Signal { sample_rate, channels } = decoder.summary.signal;
    let mut samples = Vec::new();
    while let Some(more) = decoder.read()? {
        samples.extend(more.chunks(channels.into()).map(|frame| frame.iter().sum::<f32>() / f32::from(channels)));
        Clip::check_length(samples.len() as f64 / f64::from(sample_rate), seconds)?;
    }
    Ok(Clip { samples, sample_rate })
}

#[cfg(test)]
mod tests {
    use std::io::{self, Seek, SeekFrom};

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
