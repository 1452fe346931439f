//! Where the parts of a file begin, if it is several files end to end: a chained Ogg, or what `cat` makes.
//!
//! A decoder stops at such a join, skips what follows, or plays it at the wrong pitch. So each part gets its own.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use rusty_mp3::header::FrameHeader;

use super::caf;
use crate::{Signal, mp4};

const MOST_PARTS: usize = 10_000;
/// Other bytes can pass for a frame, but not for so many of a kind in a row.
const CONVINCING_FRAMES: usize = 3;
/// It takes more where no part is known to end, as quiet samples often look like a header.
const FRAMES_AMONG_SAMPLES: usize = 12;
/// The longest header that is looked at, which is an Ogg page's.
const HEAD_BYTES: usize = 27 + 255;
const BUFFER_BYTES: u64 = 1 << 16;
const UNREAD: [&[u8]; 4] = [b"riff\x2e\x91\xcf\x11", b"\x30\x26\xb2\x75\x8e\x66\xcf\x11", b"#!AMR\n", b"#!AMR-WB"];

/// Whether a signature, a frame or a tag can begin with each pair of bytes.
static CAN_BEGIN: LazyLock<Vec<bool>> = LazyLock::new(|| {
    let names = [b"RI", b"RF", b"FO", b"Og", b"\0\0", b"fL", b"ca", b"\x1a\x45", b"ID", b"TA", b"AP"];
    let begins = |pair: [u8; 2]| names.contains(&&pair) || UNREAD.iter().any(|start| start.starts_with(&pair));
    (0..=u16::MAX).map(|pair| pair >= 0xffe0 || begins(pair.to_be_bytes())).collect()
});

/// The kinds of file that begin with a signature.
#[derive(Clone, Copy, PartialEq)]
enum Signature {
    Riff,
    BigEndianRiff,
    Ogg,
    Mp4,
    Flac,
    Caf,
    Matroska,
    /// AVI, Wave64, WMA and AMR, which m3 does not read, and must not pass over either.
    Unread,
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
            b"caff" if has(4, b"\0\x01\0\0desc") => Some(Self::Caf),
            b"\x1a\x45\xdf\xa3" if (5..48).any(|at| has(at, b"webm") || has(at, b"matroska")) => Some(Self::Matroska),
            b"RIFF" if has(8, b"AVI ") => Some(Self::Unread),
            _ => UNREAD.iter().any(|start| has(0, start)).then_some(Self::Unread),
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
        let aac = rusty_aac::parse_adts(head).ok().filter(|aac| aac.frame_length > aac.header_len)?;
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

/// The bytes of the tag that begins here: ID3, or APE from its header or its footer on.
fn tag_len(head: &[u8]) -> Option<u64> {
    const IS_HEADER: u8 = 0x20;
    if head.starts_with(b"TAG") {
        return Some(128);
    }
    let Some(ape) = head.strip_prefix(b"APETAGEX") else { return id3_len(head) };
    let &[_, size, _, flags, ..] = ape.as_chunks().0 else { return None };
    Some(32 + if flags[3] & IS_HEADER == 0 { 0 } else { u64::from(u32::from_le_bytes(size)) })
}

/// The bytes from this Matroska element to the next, if it is of the top three levels, down to a cluster's blocks.
fn element_len(head: &[u8]) -> Option<u64> {
    let width = |at: usize| Some(head.get(at)?.leading_zeros() as usize + 1).filter(|&width| width <= 8);
    let (name, own) = (width(0)?, width(0)? + width(width(0)?)?);
    let size = head.get(name..own)?.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)) ^ 1 << (7 * (own - name));
    match head[..name] {
        // A segment and a cluster are entered, since a live recording gives them no size.
        [0x18, 0x53, 0x80, 0x67] | [0x1f, 0x43, 0xb6, 0x75] => Some(own as u64),
        [0x10, 0x43, ..]
        | [0x11, 0x4d, ..]
        | [0x12 | 0x16, 0x54, ..]
        | [0x15, 0x49, ..]
        | [0x19, 0x41, ..]
        | [0x1a, 0x45, ..]
        | [0x1c, 0x53, ..]
        | [0xa0 | 0xa3 | 0xa7 | 0xab | 0xbf | 0xe7 | 0xec] => Some(own as u64 + size),
        _ => None,
    }
}

fn atom_len(head: &[u8]) -> Option<u64> {
    mp4::read::header(head).filter(|(name, ..)| name.iter().all(u8::is_ascii_graphic)).map(|(.., len)| len)
}

struct Scanner<'a, F> {
    file: &'a mut F,
    len: u64,
    /// The file's bytes from `start` on.
    buffer: Vec<u8>,
    start: u64,
    /// A steady tone looked like frames up to here, and need not be followed again from each of its cycles.
    tone_end: u64,
}

impl<F: Read + Seek> Scanner<'_, F> {
    fn head(&mut self, at: u64) -> io::Result<&[u8]> {
        let at = at.min(self.len);
        let end = self.start + self.buffer.len() as u64;
        if at < self.start || self.len.min(at + HEAD_BYTES as u64) > end {
            // A jump is often only a glance.
            let most = if (self.start..=end).contains(&at) { BUFFER_BYTES } else { 2 * HEAD_BYTES as u64 };
            self.buffer.clear();
            self.start = self.file.seek(SeekFrom::Start(at))?;
            self.file.take(most).read_to_end(&mut self.buffer)?;
        }
        Ok(&self.buffer[(at - self.start) as usize..])
    }

    /// Skips bytes with which no signature, frame or tag begins.
    fn next_candidate(&mut self, at: u64) -> io::Result<u64> {
        let can_begin = &CAN_BEGIN[..=u16::MAX.into()];
        let head = self.head(at)?;
        // This sees every byte of a FLAC, and iterators are far slower in a debug build.
        let mut next = 0;
        while next + 1 < head.len() && !can_begin[(head[next] as usize) << 8 | head[next + 1] as usize] {
            next += 1;
        }
        Ok(at + next as u64)
    }

    /// Whether the file ends here, or something begins that may follow a part.
    fn is_boundary(&mut self, at: u64) -> io::Result<bool> {
        let is_end = at == self.len;
        let head = self.head(at)?;
        Ok(is_end || Signature::of(head).is_some() || Frame::of(head).is_some() || tag_len(head).is_some())
    }

    /// Whether enough frames of one kind follow each other from here.
    fn begins_a_run(&mut self, start: u64, first: Frame, is_expected: bool) -> io::Result<bool> {
        if !is_expected && start < self.tone_end {
            return Ok(false);
        }
        let enough = if is_expected { CONVINCING_FRAMES } else { FRAMES_AMONG_SAMPLES };
        // FLAC's own frames begin as one rare form of AAC's does.
        let may_be_flac = self.head(start)?[1] == 0xf8;
        let (mut at, mut count, mut repeats, mut last) = (start, 0, 0, Vec::new());
        while count < enough
            && let head = self.head(at)?
            && let Some(frame) = Frame::of(head).filter(|frame| frame.kind == first.kind)
        {
            // The samples of a steady tone repeat, so whatever in them looks like a frame does too.
            let bytes = &head[..head.len().min(HEAD_BYTES).min(frame.len as usize)];
            *(if is_expected || bytes != last { &mut count } else { &mut repeats }) += 1;
            last = bytes.to_vec();
            at += frame.len;
        }
        if repeats >= CONVINCING_FRAMES && count < CONVINCING_FRAMES {
            self.tone_end = at;
        }
        Ok(count == enough || count >= CONVINCING_FRAMES && !may_be_flac && self.is_boundary(at)?)
    }

    /// As far as the headers of the file that begins here vouch for its bytes, which is its end if all is well.
    fn end_of(&mut self, signature: Signature, start: u64) -> io::Result<u64> {
        let size = self.head(start)?.get(4..).and_then(<[u8]>::first_chunk).copied().unwrap_or_default();
        let last = match signature {
            Signature::Riff => start..start + 8 + u64::from(u32::from_le_bytes(size)),
            Signature::BigEndianRiff => start..start + 8 + u64::from(u32::from_be_bytes(size)),
            Signature::Caf => self.last_pieces(start + caf::FIRST_CHUNK, caf::chunk_len)?,
            Signature::Matroska => self.last_pieces(start, element_len)?,
            Signature::Ogg => return self.end_of_pages(start),
            Signature::Mp4 => self.last_pieces(start, atom_len)?,
            Signature::Flac => return self.end_of_metadata(start),
            Signature::Unread => return Ok(start + 4),
        };
        // The size is wrong in a file that was piped or cut short.
        Ok(if self.is_boundary(last.end)? { last.end } else { last.start + 4 })
    }

    /// The last two of those that follow each other from here, each of which gives its own length. If the file was cut
    /// short in the first of these, the second is bytes of the next file.
    fn last_pieces(&mut self, start: u64, len_of: fn(&[u8]) -> Option<u64>) -> io::Result<Range<u64>> {
        let (mut before, mut last, mut end) = (start, start, start);
        while let Some(len) = len_of(self.head(end)?)
            && (end == start || !self.is_boundary(end)?)
        {
            (before, last, end) = (last, end, end.saturating_add(len));
        }
        Ok(before..end)
    }

    /// A FLAC does not say where its frames end, but its pictures come before them, and can hold anything.
    fn end_of_metadata(&mut self, start: u64) -> io::Result<u64> {
        const LAST: u8 = 0x80;
        let mut at = start + 4;
        while let Some(&[kind, a, b, c]) = self.head(at)?.first_chunk() {
            at += 4 + u64::from(u32::from_be_bytes([0, a, b, c]));
            if kind & LAST != 0 {
                break;
            }
        }
        Ok(at)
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
}

/// What a part begins with.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Container(Signature),
    Frames((bool, Signal)),
}

/// The bytes of each part, without the tags that follow it. There is at least one.
pub fn parts(file: &mut (impl Read + Seek)) -> Result<Vec<Range<u64>>> {
    let len = file.seek(SeekFrom::End(0))?;
    let mut scanner = Scanner { file, len, buffer: Vec::new(), start: 0, tone_end: 0 };
    let mut parts: Vec<Range<u64>> = Vec::new();
    let mut kind = None;
    // The end of the last part's last frame, the last tags in a row, and the end of whichever thing came last.
    let mut frames_end = None;
    let mut tags = 0..0;
    let mut known_end = 0;
    let mut at = 0;
    while at < len {
        // What is known of a FLAC ends where its own frames begin.
        let is_in_flac = kind == Some(Kind::Container(Signature::Flac)) && at != tags.end;
        let is_expected = kind.is_none() || at == known_end && !is_in_flac;
        let head = scanner.head(at)?;
        let (signature, frame, tag) = (Signature::of(head), Frame::of(head), tag_len(head));
        let goes_on = |frame: Frame| kind == Some(Kind::Frames(frame.kind));
        let (mut next, mut frame_end) = (None, None);
        if let Some(signature) = signature {
            known_end = scanner.end_of(signature, at)?;
            next = Some(Kind::Container(signature));
        } else if let Some(frame) = frame
            && (is_expected && goes_on(frame) || scanner.begins_a_run(at, frame, is_expected || frame.is_first)?)
        {
            let end = len.min(at + frame.len);
            // A frame that was cut short reaches into the next file.
            known_end = if scanner.is_boundary(end)? { end } else { at };
            next = Some(Kind::Frames(frame.kind)).filter(|_| frame.is_first || !goes_on(frame));
            frame_end = Some(end);
        } else if let Some(tag) = tag
            && (at == known_end || scanner.is_boundary(at + tag)?)
        {
            known_end = at + tag;
            tags = if at == tags.end { tags.start } else { at }..known_end;
        }
        if next.is_some() {
            ensure!(parts.len() < MOST_PARTS, "it is over 10,000 files joined; save it as one");
            if let Some(last) = parts.last_mut() {
                last.end = end_before(&tags, at).min(frames_end.unwrap_or(len));
            }
            parts.push(if parts.is_empty() { 0 } else { at }..len);
            kind = next;
            frames_end = None;
        }
        frames_end = frame_end.or(frames_end);
        at = if known_end > at { known_end } else { scanner.next_candidate(at + 1)? };
    }
    match parts.last_mut() {
        Some(last) => last.end = end_before(&tags, len),
        None => parts.push(0..len),
    }
    Ok(parts)
}

/// Where a part ends, given where the next begins. A decoder would take tags between them for audio.
fn end_before(tags: &Range<u64>, next: u64) -> u64 {
    if tags.end == next { tags.start } else { next }
}
