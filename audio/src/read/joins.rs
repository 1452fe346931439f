//! Where the parts of a file begin, if it is several files end to end: a chained Ogg, or what `cat` makes.
//!
//! A decoder stops at such a join, skips what follows, or plays it at the wrong pitch. So each part gets its own.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use anyhow::{Result, ensure};
use rusty_mp3::header::FrameHeader;

use crate::{Signal, mp4};

const MOST_PARTS: usize = 10_000;
/// Other bytes can pass for a frame, but not for so many of a kind in a row.
const CONVINCING_FRAMES: usize = 3;
/// The longest header that is looked at, which is an Ogg page's.
const HEAD_BYTES: usize = 27 + 255;
const BUFFER_BYTES: u64 = 1 << 16;

/// The kinds of file that begin with a signature.
#[derive(Clone, Copy, PartialEq)]
enum Signature {
    Riff,
    BigEndianRiff,
    Ogg,
    Mp4,
    Flac,
    /// Matroska and CAF, which may hold the start of a FLAC or an MP3.
    Wrapper,
}

impl Signature {
    fn of(head: &[u8]) -> Option<Self> {
        let has = |at: usize, bytes: &[u8]| head.get(at..).is_some_and(|rest| rest.starts_with(bytes));
        let is_picture = || [b"avi", b"hei", b"mif"].iter().any(|brand| has(8, *brand));
        match head.first_chunk()? {
            b"RIFF" | b"RF64" if has(8, b"WAVE") => Some(Self::Riff),
            b"RIFX" | b"FORM" if has(8, b"WAVE") || has(8, b"AIF") => Some(Self::BigEndianRiff),
            b"OggS" if has(4, b"\0\x02\0\0\0\0") => Some(Self::Ogg),
            [0, 0, 0, _] if has(4, b"ftyp") && !is_picture() => Some(Self::Mp4),
            b"fLaC" if has(5, b"\0\0\x22") => Some(Self::Flac),
            b"caff" if has(4, b"\0\x01\0\0desc") => Some(Self::Wrapper),
            b"\x1a\x45\xdf\xa3" if (5..48).any(|at| has(at, b"webm") || has(at, b"matroska")) => Some(Self::Wrapper),
            _ => None,
        }
    }
}

/// Of MP3 or bare AAC, which have no other header.
#[derive(Clone, Copy)]
struct Frame {
    /// Whether it is MP3, and its rate and channels.
    kind: (bool, Signal),
    len: u64,
    /// An MP3's first frame may describe the file.
    is_first: bool,
}

impl Frame {
    fn of(head: &[u8]) -> Option<Self> {
        let start = head.first_chunk().filter(|start: &&[u8; 4]| start[0] == 0xff && start[1] >= 0xe0)?;
        if let Ok(mp3) = FrameHeader::parse(*start) {
            let signal = Signal { sample_rate: mp3.sample_rate, channels: mp3.channel_mode.channels() as u16 };
            let name = head.get(4 + mp3.side_info_len()..).and_then(<[u8]>::first_chunk);
            let is_first = matches!(name, Some(b"Xing" | b"Info"));
            return Some(Self { kind: (true, signal), len: mp3.frame_size() as u64, is_first });
        }
        let aac = rusty_aac::parse_adts(head).ok()?;
        let signal = Signal { sample_rate: aac.sample_rate, channels: aac.channels };
        Some(Self { kind: (false, signal), len: aac.frame_length as u64, is_first: false })
    }
}

/// The bytes of the ID3v2 tag that begins here.
pub fn id3_len(head: &[u8]) -> Option<u64> {
    let &[b'I', b'D', b'3', 2..=4, _, flags, ref size @ ..] = head.first_chunk::<10>()? else { return None };
    // It counts neither this header nor any footer, in bytes of seven bits.
    let size = size.iter().try_fold(0, |sum, &byte| (byte < 0x80).then_some(sum << 7 | u64::from(byte)))?;
    Some(size + if flags & 0x10 == 0 { 10 } else { 20 })
}

/// The bytes of a tag that follows frames: ID3v1, or APE from its header or its footer on.
fn end_tag_len(head: &[u8]) -> Option<u64> {
    const IS_HEADER: u8 = 0x20;
    if head.starts_with(b"TAG") {
        return Some(128);
    }
    let &[_, size, _, flags, ..] = head.strip_prefix(b"APETAGEX")?.as_chunks().0 else { return None };
    Some(32 + if flags[3] & IS_HEADER == 0 { 0 } else { u64::from(u32::from_le_bytes(size)) })
}

struct Scanner<'a, F> {
    file: &'a mut F,
    len: u64,
    /// The file's bytes from `start` on.
    buffer: Vec<u8>,
    start: u64,
}

impl<F: Read + Seek> Scanner<'_, F> {
    fn head(&mut self, at: u64) -> io::Result<&[u8]> {
        let at = at.min(self.len);
        if at < self.start || self.len.min(at + HEAD_BYTES as u64) > self.start + self.buffer.len() as u64 {
            self.buffer.clear();
            self.start = self.file.seek(SeekFrom::Start(at))?;
            self.file.take(BUFFER_BYTES).read_to_end(&mut self.buffer)?;
        }
        Ok(&self.buffer[(at - self.start) as usize..])
    }

    /// Skips bytes with which no signature, frame or tag begins.
    fn next_candidate(&mut self, at: u64) -> io::Result<u64> {
        let is_other = |byte: &&u8| !matches!(byte, 0 | 0x1a | 0xff | b'F' | b'I' | b'O' | b'R' | b'c' | b'f');
        Ok(at + self.head(at)?.iter().take_while(is_other).count() as u64)
    }

    fn begins_a_run(&mut self, mut at: u64, first: Frame) -> io::Result<bool> {
        for _ in 0..CONVINCING_FRAMES {
            match Frame::of(self.head(at)?) {
                Some(frame) if frame.kind == first.kind => at += frame.len,
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// As far as the headers of the file that begins here vouch for its bytes, which is its end if all is well.
    fn end_of(&mut self, signature: Signature, start: u64) -> io::Result<u64> {
        let size = self.head(start)?.get(4..).and_then(<[u8]>::first_chunk).copied().unwrap_or_default();
        let size = match signature {
            Signature::Riff => u32::from_le_bytes(size),
            Signature::BigEndianRiff => u32::from_be_bytes(size),
            Signature::Ogg => return self.end_of_pages(start),
            Signature::Mp4 => return self.end_of_atoms(start),
            Signature::Flac | Signature::Wrapper => return Ok(start + 4),
        };
        // The size is wrong in a file that was piped or cut short.
        let end = start + 8 + u64::from(size);
        let next = self.head(end)?;
        let is_followed = Signature::of(next).is_some() || Frame::of(next).is_some() || id3_len(next).is_some();
        Ok(if is_followed || end == self.len { end } else { start + 4 })
    }

    fn end_of_pages(&mut self, start: u64) -> io::Result<u64> {
        const FIRST: u8 = 2;
        let mut page = start..start;
        let mut flags = FIRST;
        // Streams that play together all have their first pages at the start.
        while let [b'O', b'g', b'g', b'S', 0, next, rest @ ..] = self.head(page.end)?
            && (next & FIRST == 0 || flags & FIRST != 0)
            && let Some((&count, rest)) = rest.get(20..).and_then(<[u8]>::split_first)
            && let Some(sizes) = rest.get(..count.into())
        {
            page = page.end..page.end + 27 + sizes.iter().map(|&size| 1 + u64::from(size)).sum::<u64>();
            flags = *next;
        }
        // A page that was cut short reaches into the next file.
        for at in page.start + 1..page.end.min(self.len) {
            if Signature::of(self.head(at)?) == Some(Signature::Ogg) {
                return Ok(at);
            }
        }
        Ok(page.end)
    }

    fn end_of_atoms(&mut self, start: u64) -> io::Result<u64> {
        let mut at = start;
        while let Some((name, _, len)) = mp4::read::header(self.head(at)?)
            && name.iter().all(u8::is_ascii_graphic)
            && (at == start || &name != b"ftyp")
        {
            at = self.len.min(at.saturating_add(len));
        }
        Ok(at)
    }
}

/// The bytes of each part. There is at least one.
pub fn parts(file: &mut (impl Read + Seek)) -> Result<Vec<Range<u64>>> {
    let len = file.seek(SeekFrom::End(0))?;
    let mut scanner = Scanner { file, len, buffer: Vec::new(), start: 0 };
    let mut parts: Vec<Range<u64>> = Vec::new();
    // What the last part began with, and where its last frame or tag ends.
    let mut signature = None;
    let mut frames = None;
    let mut frames_end = 0;
    let mut known_end = 0;
    let mut is_after_end_tag = false;
    let mut at = 0;
    while at < len {
        // Among the bytes of a container, or of a tag that is longer than it says, a frame is no join.
        let is_outside = signature.is_none() && !is_after_end_tag || at == known_end;
        let head = scanner.head(at)?;
        let is_wrapped = signature == Some(Signature::Wrapper);
        let found = Signature::of(head).filter(|&it| !(is_wrapped && it == Signature::Flac));
        let end_tag = end_tag_len(head).filter(|_| at == known_end && frames.is_some());
        let tag = id3_len(head).filter(|_| is_outside).or(end_tag);
        let frame = match Frame::of(head).filter(|frame| is_outside || frame.is_first && !is_wrapped) {
            Some(frame) if frames == Some(frame.kind) || scanner.begins_a_run(at, frame)? => Some(frame),
            _ => None,
        };
        if found.is_some() || frame.is_some_and(|frame| frame.is_first || frames != Some(frame.kind)) {
            ensure!(parts.len() < MOST_PARTS, "it is over 10,000 files joined; save it as one");
            let start = if parts.is_empty() { 0 } else { at };
            if let Some(last) = parts.last_mut() {
                last.end = if frames.is_some() { frames_end } else { at };
            }
            parts.push(start..len);
            (signature, frames) = (found, frame.map(|frame| frame.kind));
        }
        is_after_end_tag = frame.is_none() && (is_after_end_tag || end_tag.is_some());
        known_end = match (found, frame, tag) {
            (Some(signature), ..) => scanner.end_of(signature, at)?,
            (_, Some(frame), _) => {
                frames_end = len.min(at + frame.len);
                frames_end
            }
            (.., Some(tag)) => at + tag,
            _ => known_end,
        };
        at = if known_end > at { known_end } else { scanner.next_candidate(at + 1)? };
    }
    if parts.is_empty() {
        parts.push(0..len);
    }
    Ok(parts)
}
