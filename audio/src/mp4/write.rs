//! AAC in an `.m4a`, as Apple's players want it: with tags, a track of chapters, and the exact start and length.

use anyhow::{Context, Result};
use rusty_aac::encode::audio_specific_config_bytes;

use crate::aac::{FRAME, Frames};
use crate::tags::Chapter;
use crate::{Encoder, Signal, Tags};

const TOO_LONG: &str = "an M4A holds up to 4 GB, and 27 hours at 44.1 kHz or 49 at 24; use .opus";
/// What Apple's encoder puts before the audio, and so what a player that reads no marks skips.
const LEAST_PRIMING: u64 = 2112;
const FRAMES_A_CHUNK: usize = 32;
const AUDIO_TRACK: u32 = 1;
const CHAPTER_TRACK: u32 = 2;
/// It leaves a picture as it is, and every track must have one.
const MATRIX: [u32; 9] = [1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30];

pub struct M4a {
    frames: Frames,
    tags: Tags,
    /// The samples of each channel that a decoder gives before the audio, and those of the audio.
    priming: u32,
    len: u32,
    /// Of each frame that has been written.
    sizes: Vec<u32>,
}

/// What differs between the audio and the chapters. Times are in samples of the audio.
struct Track {
    id: u32,
    handler: &'static [u8; 4],
    /// Atoms for the track itself, for its kind of media, and for its table of samples.
    own: Vec<u8>,
    media: Vec<u8>,
    table: Vec<u8>,
    description: Vec<u8>,
    /// What is played: for each stretch its length, and where it starts in the media, if it is no pause.
    edits: Vec<(u32, Option<u32>)>,
    /// Of each sample, which in the audio is a frame.
    durations: Vec<u32>,
    sizes: Vec<u32>,
    /// Where in the file the first is. The others follow it.
    offset: u32,
}

impl M4a {
    pub fn new(signal: Signal) -> Result<Self> {
        Ok(Self { frames: Frames::new(signal)?, tags: Tags::default(), priming: 0, len: 0, sizes: Vec::new() })
    }

    fn write(&mut self, frames: Vec<Vec<u8>>, bytes: &mut Vec<u8>) {
        for frame in frames {
            if self.sizes.is_empty() {
                bytes.extend(start(0));
            }
            self.sizes.push(frame.len() as u32);
            bytes.extend(frame);
        }
    }

    fn audio(&self, has_chapters: bool) -> Track {
        let Signal { sample_rate, channels } = self.frames.signal;
        let bits: u64 = self.sizes.iter().map(|&size| 8 * u64::from(size)).sum();
        let frames_a_second = f64::from(sample_rate) / FRAME as f64;
        let mean_rate = (bits as f64 / self.sizes.len() as f64 * frames_a_second) as u32;
        let largest = self.sizes.iter().copied().max().unwrap_or(0);
        let highest_rate = (f64::from(8 * largest) * frames_a_second) as u32;
        let descriptor = |tag: u8, body: &[&[u8]]| [vec![tag, body.concat().len() as u8], body.concat()].concat();
        let config = descriptor(5, &[&audio_specific_config_bytes(sample_rate, channels)]);
        // MPEG-4 audio, and the size of a decoder's buffer.
        let decoder = descriptor(4, &[&[0x40], &words(&[0x15 << 24 | largest, highest_rate, mean_rate]), &config]);
        let stream = atom(b"esds", &[&[0; 4], &descriptor(3, &[&[0; 3], &decoder, &descriptor(6, &[&[2]])])]);
        // A rate that does not fit is left to the decoder's own configuration.
        let rate = u16::try_from(sample_rate).map_or(0, u32::from) << 16;
        // Each frame needs the one before it.
        let group = atom(b"sgpd", &[&words(&[1 << 24]), b"roll", &words(&[2, 1]), &(-1i16).to_be_bytes()]);
        let members = atom(b"sbgp", &[&[0; 4], b"roll", &words(&[1, self.sizes.len() as u32, 1])]);
        Track {
            id: AUDIO_TRACK,
            handler: b"soun",
            own: if has_chapters { atom(b"tref", &[&numbers(b"chap", &[CHAPTER_TRACK])]) } else { Vec::new() },
            media: numbers(b"smhd", &[0, 0]),
            table: [group, members].concat(),
            description: atom(b"mp4a", &[&words(&[0, 1, 0, 0, u32::from(channels) << 16 | 16, 0, rate]), &stream]),
            edits: vec![(self.len, Some(self.priming))],
            durations: vec![FRAME as u32; self.sizes.len()],
            sizes: self.sizes.clone(),
            offset: start(0).len() as u32,
        }
    }

    /// A hidden track of text, whose samples are the titles. None if there are no chapters.
    fn chapters(&self, chapters: &[Chapter], sizes: Vec<u32>, offset: u32) -> Option<Track> {
        let rate = u64::from(self.frames.signal.sample_rate);
        let time = |&(start, _): &Chapter| (u64::from(start) * rate).div_ceil(1000).min(self.len.into()) as u32;
        let times = Vec::from_iter(chapters.iter().map(time).chain([self.len]));
        let first = time(chapters.first()?);
        let pause = (first > 0).then_some((first, None));
        let drawing = numbers(b"gmin", &[0, 0x0040_8000, 0x8000_8000, 0]);
        // No box, colour or style, and one font with no name.
        let style = [&words(&[0, 1, 1])[..], &[0; 19], &[1], &[0; 6], &atom(b"ftab", &[&[0, 1, 0, 1, 0]])].concat();
        Some(Track {
            id: CHAPTER_TRACK,
            handler: b"text",
            own: Vec::new(),
            media: atom(b"gmhd", &[&drawing, &numbers(b"text", &MATRIX)]),
            table: Vec::new(),
            description: atom(b"text", &[&style]),
            edits: pause.into_iter().chain([(self.len - first, Some(0))]).collect(),
            durations: times.windows(2).map(|pair| pair[1] - pair[0]).collect(),
            sizes,
            offset,
        })
    }

    fn movie(&self, tracks: &[Track], chapters: &[Chapter]) -> Result<Vec<u8>> {
        let rate = self.frames.signal.sample_rate;
        let next_track = tracks.len() as u32 + 1;
        let header = [&[0, 0, 0, rate, self.len, 1 << 16, 1 << 24, 0, 0][..], &MATRIX, &[0; 6], &[next_track]].concat();
        let tracks = Vec::from_iter(tracks.iter().flat_map(|track| track.atom(rate)));
        // Apple's players read this in place of the edit: the priming, the padding and the length.
        let gapless = format!(" 00000000 {:08X} 00000000 {:016X}{}", self.priming, self.len, " 00000000".repeat(8));
        let handler = atom(b"hdlr", &[&[0; 8], b"mdirappl", &[0; 9]]);
        let tags = atom(b"meta", &[&[0; 4], &handler, &self.tags.for_mp4(gapless)?]);
        let user_data = atom(b"udta", &[&tags, &chapter_list(chapters).unwrap_or_default()]);
        Ok(atom(b"moov", &[&numbers(b"mvhd", &header), &tracks, &user_data]))
    }
}

impl Encoder for M4a {
    fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        self.tags = tags.clone();
        Ok(())
    }

    fn uses_id3(&self) -> bool {
        false
    }

    /// Many decoders trim only the start, so the silence there is of the length that ends the audio with a frame.
    fn set_length(&mut self, len: u64) -> Result<()> {
        let all = u32::try_from((LEAST_PRIMING + len).next_multiple_of(FRAME as u64)).context(TOO_LONG)?;
        self.len = len as u32;
        self.priming = all - self.len;
        let silence = (self.priming as usize - FRAME) * usize::from(self.frames.signal.channels);
        self.frames.push(&vec![0.0; silence]).map(drop)
    }

    fn encode(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
        self.frames.push(samples).map(|frames| self.write(frames, bytes))
    }

    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<Vec<u8>> {
        self.write(self.frames.finish()?, bytes);
        let chapters = self.tags.chapters();
        let titles = Vec::from_iter(chapters.iter().map(title_sample));
        let title_sizes = Vec::from_iter(titles.iter().map(|title| title.len() as u32));
        let sum = |from: u32, sizes: &[u32]| sizes.iter().try_fold(from, |sum, &size| sum.checked_add(size));
        let audio_end = sum(start(0).len() as u32, &self.sizes).context(TOO_LONG)?;
        let end = sum(audio_end, &title_sizes).context(TOO_LONG)?;
        let of_chapters = self.chapters(&chapters, title_sizes, audio_end);
        let tracks = Vec::from_iter([self.audio(of_chapters.is_some())].into_iter().chain(of_chapters));
        bytes.extend(titles.concat());
        bytes.extend(self.movie(&tracks, &chapters)?);
        Ok(start(end))
    }
}

impl Track {
    fn atom(&self, rate: u32) -> Vec<u8> {
        const UNKNOWN_LANGUAGE: u32 = 0x55c4 << 16;
        // Both are part of the movie, and only the audio plays, at its full volume.
        let (flags, volume) = if self.id == AUDIO_TRACK { (3, 1 << 24) } else { (2, 0) };
        let played = self.edits.iter().map(|(len, _)| len).sum();
        let header = [&[flags, 0, 0, self.id, 0, played, 0, 0, 0, volume][..], &MATRIX, &[0, 0]].concat();
        let edits = table(b"elst", self.edits.iter().map(|&(len, start)| [len, start.unwrap_or(u32::MAX), 1 << 16]));
        let in_this_file = atom(b"dinf", &[&atom(b"dref", &[&words(&[0, 1]), &numbers(b"url ", &[1])])]);
        let media = [
            &numbers(b"mdhd", &[0, 0, 0, rate, self.durations.iter().sum(), UNKNOWN_LANGUAGE])[..],
            &atom(b"hdlr", &[&[0; 8], self.handler, &[0; 13]]),
            &atom(b"minf", &[&self.media, &in_this_file, &self.samples()]),
        ];
        atom(b"trak", &[&numbers(b"tkhd", &header), &atom(b"edts", &[&edits]), &self.own, &atom(b"mdia", &media)])
    }

    /// Where and when each sample is.
    fn samples(&self) -> Vec<u8> {
        let chunks = self.sizes.chunks(FRAMES_A_CHUNK);
        // Only the last chunk may be of another length.
        let mut lengths = Vec::from_iter((1..).zip(chunks.clone()).map(|(number, it)| [number, it.len() as u32, 1]));
        lengths.dedup_by_key(|[_, len, _]| *len);
        let mut end = self.offset;
        let offsets = chunks.map(|chunk| {
            let start = end;
            end += chunk.iter().sum::<u32>();
            [start]
        });
        let parts = [
            &atom(b"stsd", &[&words(&[0, 1]), &self.description])[..],
            &table(b"stts", self.durations.chunk_by(|a, b| a == b).map(|run| [run.len() as u32, run[0]])),
            &table(b"stsc", lengths.into_iter()),
            &atom(b"stsz", &[&words(&[0, 0, self.sizes.len() as u32]), &words(&self.sizes)]),
            &table(b"stco", offsets),
            &self.table,
        ];
        atom(b"stbl", &parts)
    }
}

/// What comes before the frames, if the samples of all tracks end at `end`.
fn start(end: u32) -> Vec<u8> {
    let kind = atom(b"ftyp", &[b"M4A \0\0\0\0M4A mp42isom"]);
    [&kind[..], &end.saturating_sub(kind.len() as u32).to_be_bytes(), b"mdat"].concat()
}

/// A chapter's title, or as much of it as `most` bytes hold.
fn title((_, title): &Chapter, most: usize) -> &[u8] {
    let title = title.as_deref().unwrap_or_default();
    let end = (0..=most.min(title.len())).rfind(|&end| title.is_char_boundary(end));
    &title.as_bytes()[..end.unwrap_or(0)]
}

fn title_sample(chapter: &Chapter) -> Vec<u8> {
    const UTF_8: u32 = 0x100;
    let title = title(chapter, u16::MAX.into());
    [&(title.len() as u16).to_be_bytes(), title, &numbers(b"encd", &[UTF_8])].concat()
}

/// Nero's form of the chapters, which is all that some programs read. It holds from 1 to 255.
fn chapter_list(chapters: &[Chapter]) -> Option<Vec<u8>> {
    let count = u8::try_from(chapters.len()).ok().filter(|&count| count > 0)?;
    let entry = |chapter: &Chapter| {
        let title = title(chapter, u8::MAX.into());
        [&(10_000 * u64::from(chapter.0)).to_be_bytes()[..], &[title.len() as u8], title].concat()
    };
    Some(atom(b"chpl", &[&words(&[1 << 24, 0]), &[count], &Vec::from_iter(chapters.iter().flat_map(entry))]))
}

fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_be_bytes()).collect()
}

fn atom(name: &[u8; 4], parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&(8 + body.len() as u32).to_be_bytes()[..], name, &body].concat()
}

fn numbers(name: &[u8; 4], values: &[u32]) -> Vec<u8> {
    atom(name, &[&words(values)])
}

/// An atom that counts its rows.
fn table<const N: usize>(name: &[u8; 4], rows: impl Iterator<Item = [u32; N]>) -> Vec<u8> {
    let rows = Vec::from_iter(rows);
    atom(name, &[&words(&[0, rows.len() as u32]), &words(rows.as_flattened())])
}
