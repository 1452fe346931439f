//! What Symphonia does not tell of an MP4: the part of its audio that is to be played, and its chapters.
//!
//! Every table is taken as long as its atom is, whatever count it gives.

use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Result, ensure};

use crate::tags::Chapter;

/// More chapters than this, or more bytes of titles, are a sign of damage.
const MOST_CHAPTERS: usize = 100_000;
const MOST_TITLE_BYTES: usize = 1 << 24;
/// No file is so long.
const NO_PLACE: u64 = 1 << 60;

/// An atom's header, at the start of these bytes: its name, its own length, and that of the whole atom.
pub fn header(bytes: &[u8]) -> Option<([u8; 4], u64, u64)> {
    let name = *bytes.get(4..)?.first_chunk()?;
    let (own, whole) = match number(bytes, 0, 4)? {
        0 => (8, u64::MAX),
        1 => (16, number(bytes, 8, 8)?),
        len => (8, len),
    };
    (whole >= own).then_some((name, own, whole))
}

fn number(bytes: &[u8], at: usize, len: usize) -> Option<u64> {
    Some(bytes.get(at..at + len)?.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

fn read_at(file: &mut (impl Read + Seek), at: u64, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(at))?;
    file.take(most).read_to_end(&mut bytes).map(|_| bytes)
}

/// An atom's body.
#[derive(Clone, Copy)]
struct Atom<'a>(&'a [u8]);

impl<'a> Atom<'a> {
    fn all(self, name: &'a str) -> impl Iterator<Item = Self> {
        let mut rest = self.0;
        let next = move || {
            let (name, own, whole) = header(rest)?;
            let atom = rest.split_off(..whole.min(rest.len() as u64) as usize)?;
            Some((name, Self(&atom[own as usize..])))
        };
        std::iter::from_fn(next).filter(move |(own, _)| own == name.as_bytes()).map(|(_, atom)| atom)
    }

    fn at(self, path: &'a str) -> Option<Self> {
        path.split('/').try_fold(self, |atom, name| atom.all(name).next())
    }

    /// The bytes of a time, which the atom's version decides.
    fn width(self) -> usize {
        if self.0.first() == Some(&1) { 8 } else { 4 }
    }

    /// What a header has after its two dates: a track's number, or the ticks in a second of a movie or its media.
    fn after_dates(self) -> Option<u64> {
        number(self.0, 4 + 2 * self.width(), 4).filter(|&value| value > 0)
    }

    fn rows(self, len: usize) -> impl Iterator<Item = &'a [u8]> {
        self.0.get(8..).unwrap_or_default().chunks_exact(len)
    }
}

/// How a track is played, in seconds.
#[derive(Clone, Copy, Default)]
pub struct Edit {
    pause: f64,
    /// In the media.
    pub start: f64,
    /// It is 0 in a file that was written in fragments.
    pub len: f64,
}

/// The atom that describes a file's tracks.
pub struct Movie(Vec<u8>);

impl Movie {
    /// None if it is not an MP4. One that points to a place that no file has is an error, as Symphonia panics on that.
    pub fn read(file: &mut (impl Read + Seek)) -> Result<Option<Self>> {
        if read_at(file, 4, 4)? != b"ftyp" {
            return Ok(None);
        }
        let end = file.seek(SeekFrom::End(0))?;
        let mut movie = None;
        let mut at = 0;
        while let Some((name, own, whole)) = header(&read_at(file, at, 16)?) {
            let is_sound = match &name {
                b"moov" => movie.insert(Self(read_at(file, at + own, whole - own)?)).has_real_places(),
                b"moof" => fragment_has_real_places(Atom(&read_at(file, at + own, whole - own)?), at),
                _ => true,
            };
            ensure!(is_sound && (own == 8 || whole < NO_PLACE), "it is damaged: its index is broken; save it again");
            at = end.min(at.saturating_add(whole));
        }
        Ok(movie)
    }

    fn has_real_places(&self) -> bool {
        let tables = Atom(&self.0).all("trak").flat_map(|track| track.at("mdia/minf/stbl/co64"));
        tables.flat_map(|table| table.rows(8)).all(|row| number(row, 0, 8) < Some(NO_PLACE))
    }

    fn track(&self, id: u64) -> Option<Atom<'_>> {
        Atom(&self.0).all("trak").find(|track| track.at("tkhd").and_then(Atom::after_dates) == Some(id))
    }

    /// None unless the track plays one stretch of its media, after any pause.
    pub fn edit(&self, track: u64) -> Option<Edit> {
        let track = self.track(track)?;
        let movie_ticks = Atom(&self.0).at("mvhd")?.after_dates()? as f64;
        let media_ticks = track.at("mdia/mdhd")?.after_dates()? as f64;
        let list = track.at("edts/elst")?;
        let width = list.width();
        let len = |row| Some(number(row, 0, width)? as f64 / movie_ticks);
        // A pause starts at -1.
        let is_pause = |row: &[u8]| row[width] >= 0x80;
        let (pause, played) = match Vec::from_iter(list.rows(2 * width + 4))[..] {
            [played] => (0.0, played),
            [pause, played] if is_pause(pause) => (len(pause)?, played),
            _ => return None,
        };
        let start = number(played, width, width).filter(|_| !is_pause(played))? as f64 / media_ticks;
        Some(Edit { pause, start, len: len(played)? })
    }

    /// Those of Apple's track, or else of Nero's list. None if they cannot be read.
    pub fn chapters(&self, file: &mut (impl Read + Seek)) -> Option<Vec<Chapter>> {
        let movie = Atom(&self.0);
        let ids = movie.all("trak").find_map(|track| track.at("tref/chap")).map_or(&[][..], |ids| ids.0);
        // Another such track may have the chapters' pictures.
        let is_text = |&id: &u64| {
            let handler = self.track(id).and_then(|track| track.at("mdia/hdlr"));
            handler.is_some_and(|it| matches!(it.0.get(8..12), Some(b"text" | b"sbtl")))
        };
        match ids.chunks(4).take(8).flat_map(|id| number(id, 0, 4)).find(is_text) {
            Some(id) => self.chapters_of_track(id, file),
            None => movie.at("udta/chpl").map_or(Some(Vec::new()), chapters_of_list),
        }
    }

    fn chapters_of_track(&self, id: u64, file: &mut (impl Read + Seek)) -> Option<Vec<Chapter>> {
        let track = self.track(id)?;
        let ticks = track.at("mdia/mdhd")?.after_dates()? as f64;
        let table = track.at("mdia/minf/stbl")?;
        let run = |row| std::iter::repeat_n(number(row, 4, 4).unwrap_or(0), number(row, 0, 4).unwrap_or(0) as usize);
        let mut durations = table.at("stts")?.rows(8).flat_map(run);
        let mut seconds = self.edit(id).map_or(0.0, |edit| edit.pause);
        let mut bytes_left = MOST_TITLE_BYTES;
        let chapter = |offset: u64| {
            let len = number(&read_at(file, offset, 2).ok()?, 0, 2)?;
            bytes_left = bytes_left.checked_sub(len as usize)?;
            let chapter = ((1000.0 * seconds + 1e-3) as u32, title(&read_at(file, offset + 2, len).ok()?));
            seconds += durations.next()? as f64 / ticks;
            Some(chapter)
        };
        sample_offsets(table)?.into_iter().map(chapter).collect()
    }
}

/// Runs of samples are placed from their track's base, or else from the fragment's `start`.
fn fragment_has_real_places(fragment: Atom, start: u64) -> bool {
    // The lowest flag says that a place follows the first field.
    let place = |atom: Atom, len| number(atom.0, 8, len).filter(|_| atom.0[3] & 1 == 1);
    fragment.all("traf").all(|track| {
        let base = track.at("tfhd").and_then(|header| place(header, 8)).unwrap_or(start);
        let mut offsets = track.all("trun").flat_map(|run| place(run, 4));
        base < NO_PLACE && offsets.all(|offset| base.checked_add_signed((offset as i32).into()).is_some())
    })
}

/// Where each of a track's samples is in the file.
fn sample_offsets(table: Atom) -> Option<Vec<u64>> {
    let sizes = table.at("stsz")?.0;
    let size = |index: usize| number(sizes, 4, 4).filter(|&all| all > 0).or(number(sizes, 12 + 4 * index, 4));
    let (chunks, width) = table.at("stco").map(|it| (it, 4)).or(table.at("co64").map(|it| (it, 8)))?;
    let mut runs = table.at("stsc")?.rows(12).peekable();
    let mut samples_a_chunk = 0;
    let mut offsets = Vec::new();
    for (chunk, row) in (1..).zip(chunks.rows(width)) {
        if let Some(run) = runs.next_if(|run| number(run, 0, 4) <= Some(chunk)) {
            samples_a_chunk = number(run, 4, 4)?;
        }
        let mut offset = number(row, 0, width)?;
        for _ in 0..samples_a_chunk {
            let size = size(offsets.len()).filter(|_| offsets.len() < MOST_CHAPTERS)?;
            offsets.push(offset);
            offset = offset.checked_add(size)?;
        }
    }
    Some(offsets)
}

fn chapters_of_list(list: Atom) -> Option<Vec<Chapter>> {
    let (&count, mut rest) = list.0.get(list.width()..)?.split_first()?;
    let chapter = |_| {
        let entry = rest.split_off(..9 + usize::from(*rest.get(8)?))?;
        Some(((number(entry, 0, 8)? / 10_000) as u32, title(&entry[9..])))
    };
    (0..count).map(chapter).collect()
}

fn title(bytes: &[u8]) -> Option<String> {
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes[2..].as_chunks().0.iter().copied().map(unit)))
    };
    match bytes {
        [] => None,
        [0xfe, 0xff, ..] => Some(wide(u16::from_be_bytes)),
        [0xff, 0xfe, ..] => Some(wide(u16::from_le_bytes)),
        _ => Some(String::from_utf8_lossy(bytes).into()),
    }
}
