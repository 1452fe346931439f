//! Changing a finished file's format, level or tags.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_message::{Message, message};

use super::read::Decoder;
use super::{AudioWriter, Container, Format, SampleFormat, Tags};

/// Writes the audio of `source` into an empty file. Returns what the user should know.
///
/// Its tags are the given ones, then its own, and then the `usual` ones. With no `tags` at all, it gets none.
pub fn export(
    source: &Path,
    (out, folder): (&File, &Path),
    mut format: Format,
    tags: Option<&Tags>,
    usual: Tags,
) -> Result<Vec<Message>> {
    let cannot_read = || format!("cannot read {}", source.display());
    let cannot_write = || format!("cannot write in {}", folder.display());
    format.validate()?;
    tags.into_iter().try_for_each(Tags::validate)?;
    let mut decoder = File::open(source).map_err(Into::into).and_then(Decoder::new).with_context(cannot_read)?;
    let signal = decoder.signal;
    ensure!(signal.channels <= 2, "{} has {} channels; m3 exports mono and stereo", source.display(), signal.channels);

    let mut notices = Vec::new();
    let tags = tags.map_or_else(Tags::default, |tags| {
        let own = Tags::read(source).unwrap_or_else(|error| {
            notices.push(message!(Output, format!("the tags of {} cannot be read", source.display())).because(&error));
            Tags::default()
        });
        tags.clone().or(own).or(usual)
    });
    let keeps_samples = !format.sets_level() && format.sample_rate.is_none_or(|rate| rate == signal.sample_rate);
    if decoder.is_mp3 && format.container == Container::Mp3 && keeps_samples {
        return retag_mp3(source, out, &tags).with_context(cannot_write).map(|()| notices);
    }
    if decoder.is_lossy {
        let kind = if decoder.is_mp3 { "an MP3" } else { "in a lossy format" };
        notices.push(message!(
            Quality,
            "the source is ",
            kind,
            ", and what that lost stays lost; export from WAV or FLAC"
        ));
    }

    let own_samples = decoder.samples.into_iter().chain(decoder.samples.map(|_| SampleFormat::S24));
    format.samples = format.samples.or(own_samples.into_iter().find(|&samples| format.container.holds(samples)));
    let mut writer = AudioWriter::seekable(out.try_clone()?, folder, format, signal)?;
    writer.set_tags(&tags)?;
    let mut values = 0;
    while let Some(samples) = decoder.read().with_context(cannot_read)? {
        ensure!(samples.iter().all(|sample| sample.is_finite()), "{}: it holds NaN or infinity", cannot_read());
        writer.write(&samples).with_context(cannot_write)?;
        values += samples.len();
    }
    ensure!(values > 0, "{}: it holds no audio", cannot_read());
    ensure!(!decoder.is_cut_short(), "{}: it is damaged or cut short; copy it again", cannot_read());
    notices.extend(writer.finish().with_context(cannot_write)?);
    Ok(notices)
}

/// Copies the frames, as encoding them again would lose more.
fn retag_mp3(source: &Path, mut out: &File, tags: &Tags) -> Result<()> {
    const ID3V1_BYTES: u64 = 128;
    let mut source = BufReader::new(File::open(source)?);
    let (mut head, mut tail) = ([0; 10], [0; 3]);
    source.read_exact(&mut head)?;
    let last = source.seek(SeekFrom::End(-(ID3V1_BYTES as i64)))?;
    source.read_exact(&mut tail)?;
    // An ID3v2 tag gives its length, without this header or any footer, in bytes of seven bits.
    let start = match head {
        [b'I', b'D', b'3', _, _, flags, size @ ..] => {
            size.iter().fold(0, |sum, &byte| sum << 7 | u64::from(byte)) + if flags & 0x10 == 0 { 10 } else { 20 }
        }
        _ => 0,
    };
    let end = if &tail == b"TAG" { last } else { last + ID3V1_BYTES };
    source.seek(SeekFrom::Start(start))?;
    out.write_all(&tags.id3()?)?;
    Ok(io::copy(&mut source.take(end.saturating_sub(start)), &mut out).map(drop)?)
}
