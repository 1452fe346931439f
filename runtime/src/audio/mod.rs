//! Audio files: WAV, FLAC or MP3, encoded as the samples arrive.

mod flac;
pub(crate) mod master;
mod mp3;
pub mod read;
pub mod resample;
mod wav;

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use m3_quant::atomic::AtomicFile;

/// What a song may be normalised to, in dBFS.
pub const PEAK_LEVELS: RangeInclusive<f32> = -60.0..=0.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    Wav,
    Flac,
    Mp3,
}

impl Container {
    pub const EXTENSIONS: [&str; 3] = ["wav", "flac", "mp3"];

    /// By a file's extension.
    pub fn of(path: &Path) -> Result<Self> {
        match path.extension().map(|extension| extension.to_string_lossy().to_lowercase()).as_deref() {
            Some("wav") => Ok(Self::Wav),
            Some("flac") => Ok(Self::Flac),
            Some("mp3") => Ok(Self::Mp3),
            _ => bail!("{} must end in .wav, .flac or .mp3", path.display()),
        }
    }

    /// Whether it can be asked for these samples.
    pub fn holds(self, samples: SampleFormat) -> bool {
        self == Self::Wav || (self == Self::Flac && samples != SampleFormat::F32)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleFormat {
    S16,
    S24,
    F32,
}

impl SampleFormat {
    pub const ALL: [Self; 3] = [Self::S16, Self::S24, Self::F32];

    pub fn name(self) -> &'static str {
        match self {
            Self::S16 => "s16",
            Self::S24 => "s24",
            Self::F32 => "f32",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.name() == name)
    }

    fn bits(self) -> u16 {
        match self {
            Self::S16 => 16,
            Self::S24 => 24,
            Self::F32 => 32,
        }
    }

    /// The nearest integer sample.
    pub fn round(self, sample: f32) -> i32 {
        let full_scale = (1u32 << (self.bits() - 1)) as f32;
        (sample * full_scale).round().clamp(-full_scale, full_scale - 1.0) as i32
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub container: Container,
    /// MP3 has none.
    pub samples: SampleFormat,
    pub sample_rate: u32,
    /// 1 or 2.
    pub channels: u16,
    /// The level to scale the highest sample to, in dBFS.
    pub normalize_db: Option<f32>,
}

/// Turns samples into bytes. The header comes first, and is written again at the end, when lengths are known.
trait Encoder {
    fn encode(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()>;

    /// Adds the last bytes, and returns those that replace the file's first.
    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<Vec<u8>>;
}

enum Sink {
    File(AtomicFile),
    Stream(Box<dyn Write>),
}

/// An audio file that takes its name when it is [finished](Self::finish), or a stream.
pub struct AudioWriter {
    sink: Sink,
    encoder: Box<dyn Encoder>,
    /// To normalise: the samples so far, on disk; the highest; and what to scale it to.
    spool: Option<(BufWriter<File>, f32, f32)>,
}

impl AudioWriter {
    pub fn create(path: &Path, format: Format) -> Result<Self> {
        let (sink, folder) = (Sink::File(AtomicFile::create(path)?), std::path::absolute(path)?.with_file_name(""));
        let spool =
            |db: f32| io::Result::Ok((BufWriter::new(tempfile::tempfile_in(folder)?), 0.0, 10f32.powf(db / 20.0)));
        Ok(Self { sink, encoder: encoder(format)?, spool: format.normalize_db.map(spool).transpose()? })
    }

    /// A WAV stream whose header gives no length, as players expect of a pipe.
    pub fn stream(stream: impl Write + 'static, format: Format) -> Result<Self> {
        ensure!(format.container == Container::Wav && format.normalize_db.is_none(), "only plain WAV can be streamed");
        Ok(Self { sink: Sink::Stream(Box::new(stream)), encoder: encoder(format)?, spool: None })
    }

    /// Takes each channel's sample in turn.
    pub fn write(&mut self, samples: &[f32]) -> Result<()> {
        if let Some((spool, peak, _)) = &mut self.spool {
            *peak = samples.iter().fold(*peak, |peak, sample| peak.max(sample.abs()));
            return Ok(spool.write_all(bytemuck::cast_slice(samples))?);
        }
        let mut bytes = Vec::new();
        self.encoder.encode(samples, &mut bytes)?;
        match &mut self.sink {
            Sink::File(file) => Ok(file.write_all(&bytes)?),
            Sink::Stream(stream) => Ok(stream.write_all(&bytes).and_then(|()| stream.flush())?),
        }
    }

    pub fn finish(mut self) -> Result<()> {
        if let Some((spool, peak, target)) = self.spool.take() {
            let mut spool = BufReader::new(spool.into_inner().context("cannot write the samples to normalise")?);
            spool.rewind()?;
            let (gain, mut bytes) = (if peak > 1e-6 { target / peak } else { 1.0 }, Vec::new());
            while spool.by_ref().take(1 << 20).read_to_end(&mut bytes)? > 0 {
                self.write(&Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| gain * f32::from_ne_bytes(word))))?;
                bytes.clear();
            }
        }
        let mut bytes = Vec::new();
        let header = self.encoder.finish(&mut bytes)?;
        let Sink::File(mut file) = self.sink else { return Ok(()) };
        file.write_all(&bytes)?;
        file.seek(SeekFrom::Start(0))?;
        file.write_all(&header)?;
        file.commit()
    }
}

fn encoder(format: Format) -> Result<Box<dyn Encoder>> {
    Ok(match format.container {
        Container::Wav => Box::new(wav::Wav::new(format)),
        Container::Flac => Box::new(flac::Flac::new(format)?),
        Container::Mp3 => Box::new(mp3::Mp3::new(format)?),
    })
}
