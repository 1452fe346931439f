//! Where speech goes: an audio file, its recipe beside it, and subtitles.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use m3_message::{Field, Message, message};
use m3_model::files::{check_writable, folder_of, name_of};
use serde::{Deserialize, Serialize};

use super::pieces::letters;
use super::recipe::{Line, Recipe};
use super::report::Event;
use super::request::Request;
use super::subtitles::Subtitles;
use crate::audio::{AudioWriter, Container, Cover, Format, SampleFormat, Signal, Tags};
use crate::draft::{Draft, unused_backup};

/// It names no variant and no version, so that equal speech stays equal files.
const NOTE: &str = "Made by an AI model: Boson AI's Higgs Audio, run by m3";

/// In an ordinary reading.
const LETTERS_A_SECOND: f64 = 12.0;

/// How a run wrote its audio, so that the next can write the same bytes.
#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Output {
    pub speed: f32,
    sample_format: Option<SampleFormat>,
    sample_rate: Option<u32>,
    normalize: Option<f32>,
    loudness: Option<f32>,
    true_peak: Option<f32>,
    title: Option<String>,
    artist: Option<String>,
    album: Option<String>,
    comment: Option<String>,
    /// In base64.
    cover: Option<String>,
    /// The name of their file, if it is beside the recipe.
    subtitles: Option<String>,
    /// See [`SpeechFiles::mark`].
    #[serde(skip_serializing_if = "Option::is_none")]
    order_sha256: Option<String>,
}

impl Default for Output {
    fn default() -> Self {
        let (sample_format, sample_rate, normalize, loudness, true_peak) = Default::default();
        let (title, artist, album, comment, cover, subtitles) = Default::default();
        Self {
            speed: 1.0,
            sample_format,
            sample_rate,
            normalize,
            loudness,
            true_peak,
            title,
            artist,
            album,
            comment,
            cover,
            subtitles,
            order_sha256: None,
        }
    }
}

impl Recipe {
    /// `format`, with this recipe's samples, rate and level where it gives none, so that a replay is the same file.
    pub fn complete(&self, mut format: Format) -> Format {
        let Output { sample_format, sample_rate, normalize, loudness, true_peak, .. } = *self.output();
        let mut adopt = |change: &dyn Fn(Format) -> Format| {
            format = Some(change(format)).filter(|format| format.validate().is_ok()).unwrap_or(format);
        };
        adopt(&|format| Format { samples: format.samples.or(sample_format), ..format });
        adopt(&|format| Format { sample_rate: format.sample_rate.or(sample_rate), ..format });
        adopt(&|format| Format { normalize: format.normalize.or(normalize), ..format });
        adopt(&|format| Format { loudness: format.loudness.or(loudness), ..format });
        adopt(&|format| Format { true_peak: format.true_peak.or(true_peak), ..format });
        format
    }

    /// See [`SpeechFiles::mark`].
    #[doc(hidden)]
    pub fn order_sha256(&self) -> Option<&str> {
        self.output().order_sha256.as_deref()
    }

    /// The subtitles that were written beside it.
    pub fn subtitles(&self) -> Option<PathBuf> {
        let name = self.output().subtitles.as_ref().filter(|name| name_of(name.as_ref()) == **name)?;
        Some(self.extent().0.with_file_name(name))
    }
}

impl Request {
    /// The tags for its file: those that are `given`, then its recipe's, and a note that a model made it.
    ///
    /// As with songs, two kinds of file get none unless some are given or the recipe has some: a WAV with no set loudness,
    /// and a replay in the recipe's own format.
    pub fn tags(&self, given: &Tags, format: Format) -> Result<Option<Tags>> {
        let Output { title, artist, album, comment, cover, .. } =
            self.recipe.as_ref().map(Recipe::output).cloned().unwrap_or_default();
        let cover = cover.map(|cover| Cover::new(&BASE64_STANDARD.decode(cover)?)).transpose();
        let cover = cover.context("the recipe's cover is damaged")?;
        let asked = given.clone().or(Tags { title, artist, album, comment, cover, lyrics: None });
        let is_own_format = |recipe: &Recipe| {
            Container::of(&recipe.extent().0.with_extension("")).ok() == Some(format.container)
                && recipe.output().loudness == format.loudness
        };
        let is_plain_wav = format.container == Container::Wav && format.loudness.is_none();
        let is_usual = !is_plain_wav && !self.recipe.as_ref().is_some_and(is_own_format);
        Ok((is_usual || asked != Tags::default())
            .then(|| asked.or(Tags { comment: Some(NOTE.into()), ..Tags::default() })))
    }
}

/// The recipe's file. Nothing in it changes until there is something to save.
struct Journal {
    path: PathBuf,
    file: Option<File>,
    /// The recipe that the request goes on from, here or elsewhere.
    source: Option<Recipe>,
    /// Whether the recipe that has this name is not the source, and if so whether it is finished.
    earlier: Option<bool>,
    keeps_earlier: bool,
    moved_to: Option<PathBuf>,
}

impl Journal {
    fn new(path: PathBuf, source: Option<Recipe>) -> Result<Self> {
        check_writable(&path)?;
        let is_source = source.as_ref().is_some_and(|it| it.extent().0.canonicalize().ok() == path.canonicalize().ok());
        let exists = fs::metadata(&path).is_ok_and(|metadata| metadata.len() > 0);
        // What cannot be read may be anything, and so is kept too.
        let earlier = (exists && !is_source).then(|| Recipe::read(&path).is_ok_and(|recipe| recipe.is_finished()));
        Ok(Self { path, file: None, source, earlier, keeps_earlier: false, moved_to: None })
    }

    fn open(&mut self) -> Result<File> {
        if self.earlier.is_some() {
            let unused = unused_backup(&self.path);
            fs::rename(&self.path, &unused)?;
            self.moved_to = Some(unused);
        }
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(&self.path)?;
        let Some((source, len)) = self.source.as_ref().map(Recipe::extent) else { return Ok(file) };
        if file.metadata()?.len() == 0 {
            io::copy(&mut File::open(source)?, &mut file)?;
        }
        // This drops a line that was cut off, and an editor may have left the last whole one without its end.
        let mut last = [0];
        file.set_len(len)?;
        file.seek(SeekFrom::End(-1)).and_then(|_| file.read_exact(&mut last))?;
        file.write_all(if last == *b"\n" { b"" } else { b"\n" })?;
        Ok(file)
    }

    /// The first lines of a run come with its `output`.
    fn add(&mut self, lines: &str, output: &Output) -> Result<()> {
        let mut add = || {
            let mut lines = lines.to_owned();
            if self.file.is_none() {
                self.file = Some(self.open()?);
                // Before the take, so that no take is ever saved without it.
                let last = lines.trim_end().rfind('\n').map_or(0, |at| at + 1);
                lines.insert_str(last, &Line::Output(output.clone()).to_json());
            }
            let file = self.file.as_mut().expect("it was just opened");
            anyhow::Ok(file.write_all(lines.as_bytes()).and_then(|()| file.sync_data())?)
        };
        add().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn has_takes(&self) -> bool {
        self.file.is_some() || self.source.is_some()
    }
}

/// The files of one request, while they are written. Hand each of its events to [`write`](Self::write).
///
/// The audio and the subtitles appear whole or not at all. The recipe, at [`Recipe::path_for`], is saved a piece at a time.
pub struct SpeechFiles {
    writer: AudioWriter,
    /// None for a stream.
    audio: Option<(Draft, Journal)>,
    subtitles: Option<(Draft, Subtitles)>,
    output: Output,
}

impl SpeechFiles {
    /// Files that replace any of that name. If the request is a recipe's, this recipe goes on from that one.
    pub fn create(audio: impl AsRef<Path>, format: Format, signal: Signal, request: &Request) -> Result<Self> {
        let draft = Draft::create(audio.as_ref())?;
        let writer = draft.writer(format, signal)?;
        let journal = Journal::new(Recipe::path_for(audio), request.recipe.clone())?;
        let Format { samples: sample_format, sample_rate, normalize, loudness, true_peak, .. } = format;
        let speed = request.speed;
        let output = Output { speed, sample_format, sample_rate, normalize, loudness, true_peak, ..Output::default() };
        Ok(Self { writer, audio: Some((draft, journal)), subtitles: None, output })
    }

    /// A stream, which has no recipe.
    pub fn stream(stream: impl Write + 'static, format: Format, signal: Signal) -> Result<Self> {
        let writer = AudioWriter::stream(stream, format, signal)?;
        Ok(Self { writer, audio: None, subtitles: None, output: Output::default() })
    }

    /// A warning, if the `pieces` of a request are likely to be more than a file of this format holds.
    pub fn check_length(pieces: &[String], request: &Request, format: Format, signal: Signal) -> Option<Message> {
        let seconds = |text: &String| (letters(text) as f64 / LETTERS_A_SECOND).min(request.max_rows as f64 / 25.0);
        let hours = pieces.iter().map(seconds).sum::<f64>() / f64::from(request.speed) / 3600.0;
        let bytes_a_second = format.rate_for(signal) * u32::from(format.samples.unwrap_or_default().bits() / 8);
        let most = f64::from(u32::MAX) / f64::from(bytes_a_second) / 3600.0;
        let warning = format!("this is about {hours:.0} hours of speech, and a WAV holds {}; give ", most.floor());
        (format.container == Container::Wav && hours > most)
            .then(|| message!(Output, warning, Field::Out, " a name that ends in .flac, .mp3 or .opus"))
    }

    /// Notes in the recipe which line of a batch it answers, before any event. Any other recipe of that name is kept.
    #[doc(hidden)]
    pub fn mark(&mut self, order_sha256: &str) {
        self.output.order_sha256 = Some(order_sha256.into());
        self.audio.iter_mut().for_each(|(_, journal)| journal.keeps_earlier = true);
    }

    /// Gives the audio tags, such as those of [`Request::tags`], before any event. A stream has none.
    pub fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        tags.validate()?;
        let Tags { title, artist, album, comment, cover, .. } = tags.clone();
        let cover = cover.map(|cover| BASE64_STANDARD.encode(cover.bytes()));
        self.output = Output { title, artist, album, comment, cover, ..self.output.clone() };
        self.writer.set_tags(tags)
    }

    /// Fails as [`set_subtitles`](Self::set_subtitles) would for a name that ends in neither `.srt` nor `.vtt`.
    pub fn check_subtitles(path: impl AsRef<Path>) -> Result<()> {
        Subtitles::for_file(path.as_ref()).map(drop)
    }

    /// Also writes subtitles, as SRT or WebVTT by the file's extension. Call it before any event.
    pub fn set_subtitles(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (subtitles, path) = (Subtitles::for_file(path.as_ref())?, path.as_ref());
        let mut draft = Draft::create(path)?;
        draft.file.write_all(subtitles.header().as_bytes()).with_context(|| draft.cannot_write())?;
        let folder = |path: &Path| folder_of(path).canonicalize().ok();
        let is_beside = self.audio.as_ref().is_some_and(|(audio, _)| folder(&audio.path) == folder(path));
        self.output.subtitles = is_beside.then(|| name_of(path));
        self.subtitles = Some((draft, subtitles));
        Ok(())
    }

    fn cannot_write(audio: &Option<(Draft, Journal)>) -> String {
        audio.as_ref().map_or("cannot write the stream".into(), |(draft, _)| draft.cannot_write())
    }

    /// Writes what an event has for the files.
    pub fn write(&mut self, event: &Event) -> Result<()> {
        match (event, &mut self.audio, &mut self.subtitles) {
            (Event::Audio(samples), audio, _) => self.writer.write(samples).with_context(|| Self::cannot_write(audio)),
            (Event::Recipe(lines), Some((_, journal)), _) => journal.add(lines, &self.output),
            (Event::Piece(piece), _, Some((draft, subtitles))) => {
                draft.file.write_all(subtitles.cues(piece).as_bytes()).with_context(|| draft.cannot_write())
            }
            _ => Ok(()),
        }
    }

    /// After a failure, what was saved.
    pub fn remains(&self) -> Option<Message> {
        let (_, journal) = self.audio.as_ref().filter(|(_, journal)| journal.file.is_some())?;
        let replay = (Field::Replay, journal.path.display());
        Some(message!(Output, "the pieces so far are saved; the same command goes on from them, and so does ", replay))
    }

    /// Gives the files their names. Returns what the user should know.
    pub fn finish(self) -> Result<Vec<Message>> {
        let mut notices = self.writer.close().with_context(|| Self::cannot_write(&self.audio))?;
        self.subtitles.map_or(Ok(()), |(draft, _)| draft.commit())?;
        let Some((draft, mut journal)) = self.audio else { return Ok(notices) };
        draft.commit()?;
        if journal.has_takes() {
            journal.add(&Line::Done {}.to_json(), &self.output)?;
        }
        match journal.moved_to {
            Some(path) if journal.keeps_earlier => {
                notices.push(message!(Output, format!("the earlier recipe is now {}", path.display())))
            }
            // Its audio has just been replaced too.
            Some(path) if journal.earlier == Some(true) => fs::remove_file(path)?,
            Some(path) => notices.push(message!(
                Output,
                format!(
                    "an unfinished recipe, or some other file, had the recipe's name, and is now {}",
                    path.display()
                )
            )),
            None => {}
        }
        Ok(notices)
    }
}
