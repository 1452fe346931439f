//! Changing a finished file's format, level or tags.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_message::{Message, message};

use super::read::{Decoder, Summary, id3_len};
use super::{AudioWriter, Container, Format, SampleFormat, Signal, Tags};

/// Writes the audio of `source` into something that is empty. It is to be called `name`, and any samples that must
/// wait do so beside that. Returns what the user should know.
///
/// It gets the tags that `choose` makes of those of the source that still hold.
pub fn export(
    source: &Path,
    mut out: impl Write + Seek + 'static,
    name: &Path,
    mut format: Format,
    choose: impl FnOnce(Result<Tags>) -> Tags,
) -> Result<Vec<Message>> {
    let cannot_read = || format!("cannot read {}", source.display());
    let cannot_write = || format!("cannot write {}", name.display());
    format.validate()?;
    let mut decoder = File::open(source).map_err(Into::into).and_then(Decoder::new).with_context(cannot_read)?;
    let Summary { signal, samples, is_mp3, is_lossy, lacks_its_end, .. } = decoder.summary;
    ensure!(signal.channels <= 2, "{} has {} channels; m3 exports mono and stereo", source.display(), signal.channels);

    let keeps_samples = !format.sets_level() && format.sample_rate.is_none_or(|rate| rate == signal.sample_rate);
    let keeps_frames = is_mp3 && decoder.parts.len() == 1 && format.container == Container::Mp3 && keeps_samples;
    let own = decoder.matroska_tags().map_or_else(|| Tags::read(source), |found| Ok(Tags::of_matroska(found)));
    let mut tags = choose(own.map(|mut own| {
        own.add_chapters(decoder.chapters());
        own.forget(!keeps_frames, format.sets_level());
        own
    }));
    let mut notices = Vec::new();
    if let lost @ [_, ..] = &tags.lost_in(format.container)[..] {
        let kind = format.container.extension();
        notices.push(message!(Quality, format!("m3 cannot put these tags in a .{kind} file: {}", lost.join(", "))));
    }
    if let [_, _, ..] = decoder.parts[..] {
        notices.push(joined(source, &decoder.parts, signal));
    }
    if lacks_its_end {
        let unclosed = format!("{} has no end mark, so it may be cut short; compare the lengths", source.display());
        notices.push(message!(Quality, unclosed));
    }
    let mut read_all = |write: &mut dyn FnMut(&[f32]) -> Result<()>| {
        let mut values = 0;
        while let Some(samples) = decoder.read().with_context(cannot_read)? {
            ensure!(samples.iter().all(|sample| sample.is_finite()), "{}: it holds NaN or infinity", cannot_read());
            write(&samples).with_context(cannot_write)?;
            values += samples.len();
        }
        ensure!(values > 0, "{}: it holds no audio", cannot_read());
        ensure!(!decoder.is_cut_short(), "{}: it is damaged or cut short; copy it again", cannot_read());
        Ok(values)
    };
    if keeps_frames {
        tags.set_length(read_all(&mut |_| Ok(()))?, signal);
        return retag_mp3(source, &mut out, &tags).with_context(cannot_write).map(|()| notices);
    }
    if is_lossy {
        let kind = if is_mp3 { "an MP3" } else { "in a lossy format" };
        notices.push(message!(
            Quality,
            "the source is ",
            kind,
            ", and what that lost stays lost; export from WAV or FLAC"
        ));
    }

    let own_samples = samples.into_iter().chain(samples.map(|_| SampleFormat::S24));
    format.samples = format.samples.or(own_samples.into_iter().find(|&samples| format.container.holds(samples)));
    let mut writer =
        AudioWriter::seekable(out, m3_files::folder_of(name), format, signal).with_context(cannot_write)?;
    writer.set_tags(&tags)?;
    read_all(&mut |samples| writer.write(samples))?;
    notices.extend(writer.finish().with_context(cannot_write)?);
    Ok(notices)
}

/// What the user should know of a source in several parts.
fn joined(source: &Path, parts: &[Signal], signal: Signal) -> Message {
    let mut text =
        format!("{} is {} files joined, and the export has the first one's tags", source.display(), parts.len());
    if parts.iter().any(|&part| part != signal) {
        let channels = if signal.channels == 1 { "mono" } else { "stereo" };
        text += &format!("; their formats differ, so all are read as {channels} at {} Hz", signal.sample_rate);
    }
    message!(Quality, text)
}

/// Copies the frames, as encoding them again would lose more.
fn retag_mp3(source: &Path, out: &mut impl Write, tags: &Tags) -> Result<()> {
    const ID3V1_BYTES: u64 = 128;
    let mut source = BufReader::new(File::open(source)?);
    let (mut head, mut tail) = ([0; 10], [0; 3]);
    source.read_exact(&mut head)?;
    let last = source.seek(SeekFrom::End(-(ID3V1_BYTES as i64)))?;
    source.read_exact(&mut tail)?;
    let start = id3_len(&head).unwrap_or(0);
    let end = if &tail == b"TAG" { last } else { last + ID3V1_BYTES };
    source.seek(SeekFrom::Start(start))?;
    out.write_all(&tags.id3()?)?;
    Ok(io::copy(&mut source.take(end.saturating_sub(start)), out).map(drop)?)
}
