//! Where a take goes: its audio, its recipe and any lyrics or subtitles, none of them ever half written.

mod copy;
mod destination;
mod draft;
mod simple;
mod song;
mod writer;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use m3_audio::{Container, Signal, Tags};
use m3_files::{folder_of, name_of, resolved, sha256_of_file};
use m3_runtime::higgs::{self as speech, Journal, Output, SubtitleFormat, Subtitles};

pub use self::copy::SongCopy;
pub use self::destination::Destination;
use self::draft::Draft;
pub use self::simple::{SongFiles, SpeechFiles};
use self::song::SongRecipe;
pub use self::writer::TakeWriter;
use crate::order::{Job, Work};
use crate::session::{Part, Take};
use crate::{Field, Message, message};

/// The files of one take, while they are written. Hand each of its parts to [`write`](Self::write).
///
/// The audio appears whole or not at all. The recipe is saved as it grows, so that a run that is stopped can go on.
pub struct TakeFiles {
    job: Job,
    /// None once the take is finished.
    writer: Option<TakeWriter>,
    /// None for a stream, and once the take is finished.
    audio: Option<Draft>,
    subtitles: Option<(Draft, Subtitles)>,
    /// None for a stream with no recipe.
    destination: Option<Destination>,
    song: SongRecipe,
    journal: Option<Journal>,
    /// Whether speech that was finished had this name.
    replaces_speech: bool,
}

impl TakeFiles {
    /// The files for one of a job's takes.
    pub fn create(destination: Destination, job: &Job, signal: Signal) -> Result<Self> {
        let audio = Draft::create(destination.audio())?;
        let writer = TakeWriter::seekable(audio.file.try_clone()?, folder_of(&audio.path), job, signal)?;
        let subtitles = job.subtitles.map(|kind| audio.path.with_extension(kind.extension()));
        let mut files = Self::new(job.clone(), writer, Some(audio), Some(destination))?;
        subtitles.map_or(Ok(()), |path| files.set_subtitles(&path))?;
        Ok(files)
    }

    /// The same, but the audio goes to a stream, which has no tags and no set level. Only a recipe goes to `destination`.
    pub fn stream(
        out: impl Write + 'static,
        destination: Option<Destination>,
        job: &Job,
        signal: Signal,
    ) -> Result<Self> {
        let mut job = job.clone();
        job.tags = None;
        (job.format.normalize, job.format.loudness, job.format.true_peak) = Default::default();
        let writer = TakeWriter::stream(out, job.format, signal)?;
        Self::new(job, writer, None, destination)
    }

    fn new(mut job: Job, writer: TakeWriter, audio: Option<Draft>, destination: Option<Destination>) -> Result<Self> {
        let (song, replaces_speech) = match (&job.work, &destination) {
            (Work::Song(_), Some(destination)) => (SongRecipe::open(destination.recipe())?, false),
            (Work::Speech(_), Some(destination)) => {
                (SongRecipe::default(), speech::Recipe::read(destination.recipe()).is_ok_and(|it| it.is_finished()))
            }
            (_, None) => Default::default(),
        };
        // A take that is edited in place still answers its line of a batch.
        let recipe = destination.as_ref().map(Destination::recipe);
        let answered = match (&job.work, &job.source) {
            (Work::Speech(request), _) => {
                request.recipe().filter(|it| recipe.is_some_and(|path| it.is_at(path))).and_then(|it| it.order_sha256())
            }
            (_, Some(source)) if source.path.as_deref().map(resolved) == recipe.map(resolved) => {
                source.recipe.order_sha256.as_deref()
            }
            _ => None,
        };
        job.order_sha256 = job.order_sha256.clone().or(answered.map(Into::into));
        let writer = Some(writer);
        Ok(Self { job, writer, audio, subtitles: None, destination, song, journal: None, replaces_speech })
    }

    /// None for a stream with no recipe.
    pub fn destination(&self) -> Option<&Destination> {
        self.destination.as_ref()
    }

    fn set_tags(&mut self, tags: Option<Tags>) -> Result<()> {
        if let Some((tags, writer)) = tags.as_ref().zip(self.writer.as_mut()) {
            writer.set_tags(tags)?;
        }
        self.job.tags = tags;
        Ok(())
    }

    /// Also writes subtitles, as SRT or WebVTT by the file's extension. Call it before any part is written.
    pub fn set_subtitles(&mut self, path: &Path) -> Result<()> {
        let subtitles = Subtitles::new(SubtitleFormat::of(path)?);
        self.subtitles = Some((Draft::of(path, subtitles.header().as_bytes())?, subtitles));
        Ok(())
    }

    /// The audio and the files that go with it, for a take of `job` that is to be called `audio`.
    pub fn names(job: &Job, audio: &Path) -> Vec<PathBuf> {
        let beside = match &job.work {
            Work::Song(request) => request.lrc.then_some("lrc"),
            Work::Speech(_) => job.subtitles.map(SubtitleFormat::extension),
        };
        let recipe = Destination::recipe_of(job.work.family(), audio);
        [audio.into(), recipe].into_iter().chain(beside.map(|extension| audio.with_extension(extension))).collect()
    }

    /// A warning, if so many `seconds` are more than the job's kind of file holds.
    pub fn check_length(job: &Job, signal: Signal, seconds: f64) -> Option<Message> {
        let bytes_a_second = job.format.rate_for(signal) * u32::from(job.format.samples.unwrap_or_default().bits() / 8);
        let hours = seconds / 3600.0;
        let most = f64::from(u32::MAX) / f64::from(bytes_a_second) / 3600.0;
        let warning = format!("this is about {hours:.0} hours of speech, and a WAV holds {}; give ", most.floor());
        (job.format.container == Container::Wav && hours > most)
            .then(|| message!(Output, warning, Field::Out, " a name that ends in .flac, .mp3 or .opus"))
    }

    /// Writes a part. [`Part::Finished`] gives the files their names, and returns what the user should know.
    pub fn write(&mut self, part: Part) -> Result<Vec<Message>> {
        if let Some(writer) = &mut self.writer {
            writer.write(part).with_context(|| cannot_write(self.audio.as_ref()))?;
        }
        match (part, &mut self.destination, &mut self.subtitles) {
            (Part::Recipe(recipe), Some(destination), _) => self.song.save(recipe, &self.job, destination)?,
            (Part::Lines(lines), ..) => self.add_to_journal(lines)?,
            (Part::Piece(piece), _, Some((draft, subtitles))) => {
                draft.file.write_all(subtitles.cues(piece).as_bytes()).with_context(|| cannot_write(Some(draft)))?;
            }
            (Part::Finished(take), ..) => return self.finish(take),
            _ => {}
        }
        Ok(Vec::new())
    }

    /// The file at the recipe's name changes only once there is something to save.
    fn add_to_journal(&mut self, lines: &str) -> Result<()> {
        let (Work::Speech(request), Some(destination)) = (&self.job.work, &mut self.destination) else { return Ok(()) };
        let path = destination.recipe.clone();
        let mut open = || {
            let is_in_place = request.recipe().is_some_and(|source| source.is_at(&path));
            // To finish a recipe in place loses nothing of it.
            if self.replaces_speech || !is_in_place {
                destination.make_way(|file| is_in_place || file == path)?;
            }
            let folder = |path: &Path| folder_of(path).canonicalize().ok();
            let subtitles = self.subtitles.as_ref().map(|(draft, _)| &draft.path);
            let output = Output {
                speed: Some(request.speed),
                format: self.job.format,
                tags: self.job.tags.clone().unwrap_or_default(),
                subtitles: subtitles.filter(|subtitles| folder(subtitles) == folder(&path)).map(|it| name_of(it)),
                order_sha256: self.job.order_sha256.clone(),
            };
            Journal::open(&path, request, output)
        };
        let added = match &mut self.journal {
            Some(journal) => journal.add(lines),
            None => open().and_then(|mut journal| journal.add(lines).map(|()| self.journal = Some(journal))),
        };
        if added.is_err() && path.metadata().is_ok_and(|it| it.len() == 0) {
            m3_files::remove(&path)?;
        }
        added.with_context(|| format!("cannot write {}", path.display()))
    }

    fn finish(&mut self, take: &Take) -> Result<Vec<Message>> {
        let closed = self.writer.take().context("the take is finished already")?.finish();
        let mut notices = closed.with_context(|| cannot_write(self.audio.as_ref()))?;
        if matches!(&self.job.work, Work::Speech(request) if request.recipe().is_some()) {
            self.add_to_journal("")?;
        }
        let Some(destination) = &mut self.destination else {
            return self.subtitles.take().map_or(Ok(()), |(draft, _)| draft.commit(None)).map(|()| notices);
        };

        let hash = self.audio.as_mut().filter(|_| take.recipe.is_none()).map(Draft::sha256).transpose()?;
        let mut finish_journal = |destination: &Destination, hash| {
            let finished = self.journal.take().map_or(Ok(()), |mut journal| journal.finish(hash));
            finished.with_context(|| format!("cannot write {}", destination.recipe().display()))
        };
        if let Some(recipe) = &take.recipe {
            notices.extend(self.audio.as_mut().and_then(|audio| SongRecipe::mismatch(recipe, audio, &self.job)));
            self.song.finish(take, self.audio.take(), &self.job, destination)?;
        } else if self.replaces_speech && sha256_of_file(destination.audio()).ok() == hash {
            // First, so that a finished recipe is on disk at every moment.
            finish_journal(destination, hash.clone())?;
            destination.forget()?;
        }
        for draft in self.audio.take().into_iter().chain(self.subtitles.take().map(|(draft, _)| draft)) {
            draft.commit(Some(destination))?;
        }
        notices.extend(destination.notice());
        finish_journal(destination, hash)?;
        self.song.is_saved = false;
        destination.release();
        Ok(notices)
    }

    /// After a failure, what was saved.
    pub fn remains(&self) -> Vec<Message> {
        let Some(destination) = self.destination.as_ref().filter(|_| self.song.is_saved || self.journal.is_some())
        else {
            return Vec::new();
        };
        let replay = (Field::Replay, destination.recipe().display());
        let saved = match self.job.work {
            Work::Song(_) => message!(Output, "the song is saved as a recipe: ", replay, " renders it"),
            Work::Speech(_) => {
                message!(
                    Output,
                    "the pieces so far are saved; the same command goes on from them, and so does ",
                    replay
                )
            }
        };
        destination.notice().into_iter().chain([saved]).collect()
    }
}

fn cannot_write(draft: Option<&Draft>) -> String {
    format!("cannot write {}", draft.map_or(Path::new("the stream"), |draft| &draft.path).display())
}
