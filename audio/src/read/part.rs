//! The audio of one file, or of one of several that were joined.

use std::io::{self, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, ensure};
use symphonia::core::codecs::audio::well_known::{
    CODEC_ID_AAC, CODEC_ID_ALAC, CODEC_ID_MP3, CODEC_ID_OPUS, CODEC_ID_PCM_F32BE, CODEC_ID_PCM_F32LE,
    CODEC_ID_PCM_F64BE, CODEC_ID_PCM_F64LE, CODEC_ID_VORBIS,
};
use symphonia::core::errors::Error::IoError;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::{
    FORMAT_ID_ADTS, FORMAT_ID_CAF, FORMAT_ID_ISOMP4, FORMAT_ID_MKV, FORMAT_ID_OGG,
};
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::meta::{ChapterGroup, ChapterGroupItem, MetadataContainer, StandardTag};
use symphonia::default::get_probe;

use super::codec::{Codec, MAX_OPUS_PACKET};
use super::view::View;
use super::{Clip, Summary, UNKNOWN, caf, riff, vorbis};
use crate::SampleFormat;
use crate::mp4::read::Movie;
use crate::tags::Chapter;

const DAMAGED: &str = "it is damaged; save it again";

/// The most samples that an MP3 encoder adds at the end: two frames.
const MAX_PADDING: u64 = 2304;

/// So many packets of an MP3 may fail to decode, and be no more than bytes of a tag.
const MOST_FALSE_FRAMES: usize = 8;

pub struct Part {
    pub summary: Summary,
    format: Box<dyn FormatReader>,
    codec: Codec,
    track: u32,
    /// The samples of each channel that are still to come before the audio, those of it that have come, and its
    /// length by an MP4's edit.
    to_skip: u64,
    position: u64,
    end: u64,
    /// The samples of each channel that the header promises and that have not come yet, if it can be believed.
    owed: u64,
    /// The last packet's samples, and how many of each channel's are past the end, should no other follow.
    held: Option<(Vec<f32>, u64)>,
    good: usize,
    bad: usize,
}

impl Part {
    pub fn new(file: View) -> Result<Self> {
        guarded(|| Self::open(file))
    }

    fn open(mut file: View) -> Result<Self> {
        vorbis::check_ogg(&mut file)?;
        let is_big_endian = riff::mend(&mut file)?;
        caf::mend(&mut file)?;
        let movie = Movie::read(&mut file)?;
        file.rewind()?;
        let stream = MediaSourceStream::new(Box::new(file), Default::default());
        let format =
            get_probe().probe(&Hint::new(), stream, Default::default(), Default::default()).context(UNKNOWN)?;
        let track = format.default_track(TrackType::Audio).context(UNKNOWN)?;
        let mut parameters = track.codec_params.as_ref().and_then(|codec| codec.audio()).context(UNKNOWN)?.clone();
        if is_big_endian {
            parameters.codec = riff::big_endian(parameters.codec);
        }
        let codec = Codec::new(&parameters)?;
        let signal = codec.signal;
        Clip::check_rate(signal.sample_rate)?;
        let is_mp3 = parameters.codec == CODEC_ID_MP3;
        let is_lossy = is_mp3 || [CODEC_ID_AAC, CODEC_ID_OPUS, CODEC_ID_VORBIS].contains(&parameters.codec);
        let floats = [CODEC_ID_PCM_F32LE, CODEC_ID_PCM_F32BE, CODEC_ID_PCM_F64LE, CODEC_ID_PCM_F64BE];
        let samples = match parameters.bits_per_sample.filter(|_| !is_lossy) {
            _ if floats.contains(&parameters.codec) => Some(SampleFormat::F32),
            bits => bits.map(|bits| if bits <= 16 { SampleFormat::S16 } else { SampleFormat::S24 }),
        };
        // What was written to a pipe claims 2 GB or more.
        let bits = parameters.bits_per_coded_sample.or(parameters.bits_per_sample).unwrap_or(16).max(4);
        let is_piped =
            |frames: u64| frames.saturating_mul(u64::from(signal.channels) * u64::from(bits)) / 8 >= 0x7ff0_0000;
        // These two have no header, and their length is a guess from their first frames.
        let is_guessed = is_mp3 || format.format_info().format == FORMAT_ID_ADTS;
        let frames = track.num_frames.filter(|&frames| !is_guessed && !is_piped(frames));
        // An encoder that notes its delay has also counted its frames, give or take the last.
        let counted_mp3 =
            track.num_frames.filter(|_| is_mp3 && track.delay.is_some()).map(|it| it.saturating_sub(MAX_PADDING));
        // The last page of an Ogg file counts from the stream's start, and takes in the encoder's delay.
        let is_ogg = format.format_info().format == FORMAT_ID_OGG;
        let uncounted = track.start_ts.get().max(0) as u64 + MAX_OPUS_PACKET as u64;
        let counted_ogg = frames.filter(|_| is_ogg).map(|frames| frames.saturating_sub(uncounted));
        // In a CAF, ffmpeg counts ALAC's last packet as a whole one.
        let is_rounded = format.format_info().format == FORMAT_ID_CAF && parameters.codec == CODEC_ID_ALAC;
        let rounding = parameters.max_frames_per_packet.filter(|_| is_rounded).map_or(0, |it| it.saturating_sub(1));
        let counted_lossless = frames.filter(|_| !is_lossy).map(|frames| frames.saturating_sub(rounding));
        let of_all_tracks = || {
            let media = format.media_info();
            Some(media.time_base?.calc_duration(media.duration?)?.as_secs_f64()).filter(|_| is_lossy && !is_guessed)
        };
        // Of AAC, only an MP4's edit says what the encoder added.
        let edit = movie.filter(|_| parameters.codec == CODEC_ID_AAC).and_then(|movie| movie.edit(track.id.into()));
        let in_samples = |seconds: f64| (seconds * f64::from(signal.sample_rate)).round() as u64;
        let summary = Summary {
            signal,
            samples,
            is_mp3,
            is_lossy,
            seconds: of_all_tracks().or(frames.map(|frames| frames as f64 / f64::from(signal.sample_rate))),
            lacks_its_end: is_ogg && track.num_frames.is_none(),
        };
        Ok(Self {
            summary,
            to_skip: edit.map_or(codec.delay, |edit| in_samples(edit.start)),
            end: edit.filter(|edit| edit.len > 0.0).map_or(u64::MAX, |edit| in_samples(edit.len)),
            position: 0,
            codec,
            track: track.id,
            owed: counted_ogg.or(counted_lossless).or(counted_mp3).unwrap_or(0),
            format,
            held: None,
            good: 0,
            bad: 0,
        })
    }

    /// The next samples, each channel's in turn.
    pub fn read(&mut self) -> Result<Option<Vec<f32>>> {
        while let Some(packet) = guarded(|| self.decode())? {
            if let Some((samples, _)) = self.held.replace(packet) {
                return Ok(Some(samples));
            }
        }
        ensure!(self.bad * 10 <= self.good, DAMAGED);
        Ok(self.held.take().map(|(mut samples, excess)| {
            // The length is only a guess for an MP3 without a header, so no more than padding may go.
            let padding = if excess <= MAX_PADDING { excess as usize } else { 0 };
            samples.truncate(samples.len().saturating_sub(padding * usize::from(self.codec.signal.channels)));
            samples
        }))
    }

    fn decode(&mut self) -> Result<Option<(Vec<f32>, u64)>> {
        loop {
            let mut packet = match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track => continue,
                Ok(Some(packet)) => packet,
                Ok(None) => return Ok(None),
                // What was written to a pipe claims more data than it has. An MP4's index and a WebM's length are
                // written last, and are right.
                Err(IoError(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    let kind = self.format.format_info().format;
                    self.owed +=
                        u64::from(kind == FORMAT_ID_ISOMP4 || kind == FORMAT_ID_MKV && self.summary.seconds.is_some());
                    return Ok(None);
                }
                Err(IoError(error)) => return Err(error.into()),
                Err(error) => return Err(error).context(DAMAGED),
            };
            let trimmed = std::mem::take(&mut packet.trim_end).get();
            // Bytes of a tag or its picture can pass for the start of an MP3 frame, so a few bad ones are skipped.
            let Some((mut samples, channels)) = self.codec.decode(&packet) else {
                self.bad += 1;
                continue;
            };
            ensure!(channels == usize::from(self.codec.signal.channels), "its channels change midway; save it again");
            let skipped = self.to_skip.min((samples.len() / channels) as u64);
            samples.drain(..skipped as usize * channels);
            self.to_skip -= skipped;
            let frames = (samples.len() / channels) as u64;
            self.position += frames;
            let past_the_end = trimmed.max(self.position.saturating_sub(self.end));
            self.good += 1;
            self.owed = self.owed.saturating_sub(frames);
            // Padding may begin in the packet before.
            if past_the_end > frames
                && past_the_end <= MAX_PADDING
                && let Some((before, _)) = self.held.take()
            {
                samples = [before, samples].concat();
            }
            return Ok(Some((samples, past_the_end)));
        }
    }

    /// Once it has been read, whether some of its audio is missing.
    pub fn is_cut_short(&self, is_followed: bool) -> bool {
        let is_mp3 = self.summary.is_mp3;
        // A program that joins MP3s may count them all in the first one's header.
        self.owed > 0 && !(is_mp3 && is_followed) || self.bad > if is_mp3 { MOST_FALSE_FRAMES } else { 0 }
    }

    pub fn matroska_tags(&mut self) -> Option<MetadataContainer> {
        let is_matroska = self.format.format_info().format == FORMAT_ID_MKV;
        let mut all = is_matroska.then(MetadataContainer::default)?;
        let mut log = self.format.metadata();
        for revision in Vec::from_iter(std::iter::from_fn(|| log.pop())).iter().chain(log.current()) {
            for part in [&revision.media].into_iter().chain(revision.per_track.iter().map(|track| &track.metadata)) {
                all.tags.extend(part.tags.clone());
                all.visuals.extend(part.visuals.clone());
            }
        }
        Some(all)
    }

    pub fn chapters(&self) -> Vec<Chapter> {
        fn all_in(group: &ChapterGroup) -> Vec<Chapter> {
            let of_item = |item: &ChapterGroupItem| match item {
                ChapterGroupItem::Group(group) => all_in(group),
                ChapterGroupItem::Chapter(chapter) => {
                    let title = chapter.tags.iter().find_map(|tag| match &tag.std {
                        Some(StandardTag::ChapterTitle(title)) => Some(title.to_string()),
                        _ => None,
                    });
                    vec![(chapter.start_time.as_millis() as u32, title)]
                }
            };
            group.items.iter().flat_map(of_item).collect()
        }
        self.format.chapters().map(all_in).unwrap_or_default()
    }
}

/// The damage that is known to make a decoder panic is refused before it gets there. This is for any other.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!(DAMAGED)))
}
