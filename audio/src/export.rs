//! Changing a finished file's format, level or tags.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_message::{Message, message};

use super::read::Decoder;
use super::{AudioWriter, Container, Format, SampleFormat, Tags};

/// Writes the audio of `source` into something that is empty. If its level is to be set, the samples wait in `folder`.
/// Returns what the user should know.
///
/// It gets the tags that `choose` makes of those of the source that still hold.
pub fn export(
    source: &Path,
    mut out: impl Write + Seek + 'static,
    folder: &Path,
    mut format: Format,
    choose: impl FnOnce(Result<Tags>) -> Tags,
) -> Result<Vec<Message>> {
    let cannot_read = || format!("cannot read {}", source.display());
    let cannot_write = || format!("cannot write in {}", folder.display());
    format.validate()?;
    let mut decoder = File::open(source).map_err(Into::into).and_then(Decoder::new).with_context(cannot_read)?;
    let signal = decoder.signal;
    ensure!(signal.channels <= 2, "{} has {} channels; m3 exports mono and stereo", source.display(), signal.channels);

    let keeps_samples = !format.sets_level() && format.sample_rate.is_none_or(|rate| rate == signal.sample_rate);
    let keeps_frames = decoder.is_mp3 && format.container == Container::Mp3 && keeps_samples;
    let tags = choose(Tags::read(source).map(|mut own| {
        own.add_chapters(decoder.chapters());
        own.forget(!keeps_frames, format.sets_level());
        own
    }));
    let mut notices = Vec::new();
    if let lost @ [_, ..] = &tags.lost_in(format.container)[..] {
        let kind = format.container.extension();
        notices.push(message!(Quality, format!("m3 cannot put these tags in a .{kind} file: {}", lost.join(", "))));
    }
    if keeps_frames {
        return retag_mp3(source, &mut out, &tags).with_context(cannot_write).map(|()| notices);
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
    let mut writer = AudioWriter::seekable(out, folder, format, signal)?;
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
fn retag_mp3(source: &Path, out: &mut impl Write, tags: &Tags) -> Result<()> {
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
    Ok(io::copy(&mut source.take(end.saturating_sub(start)), out).map(drop)?)
}
