//! Audio files: WAV, FLAC, MP3, Opus, AAC or M4A, encoded as the samples arrive. It knows no model.

#![forbid(unsafe_code)]

mod aac;
mod attacks;
mod export;
mod flac;
mod format;
mod level;
mod mp3;
mod mp4;
mod opus;
pub mod read;
pub mod resample;
pub mod stretch;
mod tags;
mod wav;

use std::io::{Seek, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use m3_message::{Message, message};

pub use self::export::export;
pub use self::format::{CEILINGS, Container, Format, LOUDNESS_LEVELS, PEAK_LEVELS, RATES, SampleFormat, Signal};
use self::level::Leveller;
pub use self::level::loudness;
use self::resample::Resampler;
pub use self::tags::{Cover, Tags, retitle};

/// Enough for a filter that is flat to 14 kHz on the way to 32 kHz.
const ZERO_CROSSINGS: usize = 32;

/// Turns samples into bytes. The header comes first, and is written again at the end, when lengths are known.
trait Encoder {
    /// It is called again before the end, with tags of the same size, if they depend on the length.
    fn set_tags(&mut self, tags: &Tags) -> Result<()>;

    fn uses_id3(&self) -> bool {
        true
    }

    /// The samples of each channel that will come. It is called before them if they were held back, as an M4A's are.
    fn set_length(&mut self, _len: u64) -> Result<()> {
        Ok(())
    }

    fn encode(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()>;

    /// Adds the last bytes, and returns those that replace the file's first.
    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<Vec<u8>>;
}

trait Seekable: Write + Seek {}

impl<T: Write + Seek> Seekable for T {}

enum Sink {
    Seekable(Box<dyn Seekable>),
    Stream(Box<dyn Write>),
}

/// Encodes audio as its samples arrive.
pub struct AudioWriter {
    sink: Sink,
    encoder: Box<dyn Encoder>,
    resampler: Option<Resampler>,
    leveller: Option<Leveller>,
    has_begun: bool,
    signal: Signal,
    /// The samples that it has been given.
    values: usize,
    /// Tags whose last chapter ends where the audio does.
    open_ended: Option<Tags>,
}

impl AudioWriter {
    /// A whole file, written into something that is open and empty. For an M4A, or if their level is to be set,
    /// the samples wait in `folder`.
    pub fn seekable(file: impl Write + Seek + 'static, folder: &Path, format: Format, signal: Signal) -> Result<Self> {
        Self::new(Sink::Seekable(Box::new(file)), format, signal, folder)
    }

    /// Bare samples, or a WAV whose header gives no length, as players expect of a pipe.
    pub fn stream(stream: impl Write + 'static, format: Format, signal: Signal) -> Result<Self> {
        let can_stream = format.container.can_stream() && !format.sets_level();
        ensure!(can_stream, message!(Invalid, "only WAV and PCM can be streamed, and they cannot be normalised"));
        Self::new(Sink::Stream(Box::new(stream)), format, signal, Path::new(""))
    }

    fn new(sink: Sink, format: Format, signal: Signal, spool_folder: &Path) -> Result<Self> {
        format.validate()?;
        let is_sound = matches!(signal.channels, 1 | 2) && (1000..=384_000).contains(&signal.sample_rate);
        ensure!(is_sound, message!(Invalid, "a signal has 1 or 2 channels, at 1,000 to 384,000 Hz"));
        let stored = Signal { sample_rate: format.rate_for(signal), ..signal };
        let samples = format.samples.unwrap_or_default();
        let encoder: Box<dyn Encoder> = match format.container {
            Container::Wav => Box::new(wav::Wav::new(samples, stored)),
            Container::Pcm => Box::new(wav::Wav::headless(samples)),
            Container::Flac => Box::new(flac::Flac::new(samples, stored)?),
            Container::Mp3 => Box::new(mp3::Mp3::new(stored)?),
            Container::Opus => Box::new(opus::Opus::new(stored)?),
            Container::Aac => Box::new(aac::Adts::new(stored)?),
            Container::M4a => Box::new(mp4::M4a::new(stored)?),
        };
        let resampler = (stored != signal)
            .then(|| Resampler::new(signal.sample_rate, stored.sample_rate, signal.channels.into(), ZERO_CROSSINGS));
        let leveller = Leveller::new(&format, stored, spool_folder)?;
        Ok(Self { sink, encoder, resampler, leveller, has_begun: false, signal, values: 0, open_ended: None })
    }

    /// Gives the file tags, before any samples. A stream and bare samples have no place for them.
    pub fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        ensure!(!self.has_begun, "tags must be set before any samples are written");
        if matches!(self.sink, Sink::Stream(_)) {
            return Ok(());
        }
        self.open_ended = (self.encoder.uses_id3() && tags.has_chapters()).then(|| tags.clone());
        self.encoder.set_tags(tags)
    }

    /// Takes each channel's sample in turn.
    pub fn write(&mut self, samples: &[f32]) -> Result<()> {
        self.has_begun = true;
        self.values += samples.len();
        let resampled = self.resampler.as_mut().map(|resampler| resampler.push(samples));
        let samples = resampled.as_deref().unwrap_or(samples);
        if let Some(leveller) = &mut self.leveller {
            return leveller.push(samples);
        }
        let mut bytes = Vec::new();
        self.encoder.encode(samples, &mut bytes)?;
        let sink: &mut dyn Write = match &mut self.sink {
            Sink::Seekable(file) => file,
            Sink::Stream(stream) => stream,
        };
        Ok(sink.write_all(&bytes).and_then(|()| sink.flush())?)
    }

    /// Writes what is left, and the header's lengths. Returns what the user should know, such as that the loudness was out
    /// of reach.
    pub fn finish(mut self) -> Result<Vec<Message>> {
        if let Some(mut tags) = self.open_ended.take() {
            tags.set_length(self.values, self.signal);
            self.encoder.set_tags(&tags)?;
        }
        let rest = self.resampler.take().map(Resampler::finish);
        self.write(&rest.unwrap_or_default())?;
        let mut warning = None;
        if let Some(leveller) = self.leveller.take() {
            self.encoder.set_length(leveller.len())?;
            warning = leveller.finish(|samples| self.write(samples))?;
        }
        let mut bytes = Vec::new();
        let header = self.encoder.finish(&mut bytes)?;
        if let Sink::Seekable(mut file) = self.sink {
            file.write_all(&bytes)?;
            file.rewind()?;
            file.write_all(&header).and_then(|()| file.flush())?;
        }
        Ok(Vec::from_iter(warning))
    }
}
