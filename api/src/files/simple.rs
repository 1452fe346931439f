//! [`TakeFiles`] for a program that runs a [`Model`](crate::Model) or a `Speaker` itself.

use std::path::Path;

use anyhow::Result;
use m3_audio::{Format, Signal, Tags};
use m3_runtime::higgs as speech;

use super::{Destination, TakeFiles};
use crate::order::{Edit, FileOptions, Job, Origin, Source, Work};
use crate::session::{Part, Take};
use crate::{Message, Recipe, Request, Song};

fn untagged(audio: &Path, work: Work, format: Format, signal: Signal) -> Result<TakeFiles> {
    let mut job = Job::new(work, Origin::default(), &FileOptions::default())?;
    job.format = format;
    TakeFiles::create(Destination::new(job.work.family(), audio, false)?, &job, signal)
}

/// One song's audio file and its recipe. Any earlier song of that name moves to `m3-replaced/`.
pub struct SongFiles(TakeFiles);

impl SongFiles {
    /// Hand it the take's recipes, its samples, and the finished song.
    pub fn create(audio: impl AsRef<Path>, format: Format, signal: Signal) -> Result<Self> {
        untagged(audio.as_ref(), Work::Song(Request::new("", "")), format, signal).map(Self)
    }

    /// Gives the audio the tags that `m3-run` would, before any samples: those that are `given`, those of the `recipe`
    /// that the request starts from, its lyrics, and a note that a model made it.
    pub fn tag(&mut self, given: &Tags, request: &Request, recipe: Option<&Recipe>) -> Result<()> {
        let source = recipe.map(|recipe| Source { edit: Edit::Replay, recipe: recipe.clone(), path: None, lrc: None });
        let origin = source.map(|source| Origin::of_song(&source, request)).unwrap_or_default();
        self.0.set_tags(origin.tags(given.clone(), Work::Song(request.clone()).own_tags(), self.0.job.format))
    }

    /// Writes the recipe so far.
    pub fn save(&mut self, recipe: &Recipe) -> Result<()> {
        self.0.write(Part::Recipe(recipe)).map(drop)
    }

    /// Adds samples, left and right in turn.
    pub fn write(&mut self, samples: &[f32]) -> Result<()> {
        self.0.write(Part::Audio(samples)).map(drop)
    }

    /// Gives the audio its name, and saves the recipe and any synced lyrics. Returns what the user should know.
    pub fn finish_song(&mut self, song: &Song) -> Result<Vec<Message>> {
        self.0.write(Part::Finished(&song.into()))
    }
}

/// The audio of some speech, its recipe at [`Recipe::path_for`](speech::Recipe::path_for), and any subtitles.
pub struct SpeechFiles(TakeFiles);

impl SpeechFiles {
    /// If the request is a recipe's, this recipe goes on from that one.
    pub fn create(audio: impl AsRef<Path>, format: Format, signal: Signal, request: &speech::Request) -> Result<Self> {
        untagged(audio.as_ref(), Work::Speech(request.clone()), format, signal).map(Self)
    }

    /// Also writes subtitles, as SRT or WebVTT by the file's extension. Call it before any event.
    pub fn set_subtitles(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.0.set_subtitles(path.as_ref())
    }

    /// Writes what an event has for the files.
    pub fn write(&mut self, event: &speech::Event) -> Result<()> {
        Part::of_speech(event).map_or(Ok(()), |part| self.0.write(part).map(drop))
    }

    /// Gives the files their names. Returns what the user should know.
    pub fn finish(mut self) -> Result<Vec<Message>> {
        self.0.write(Part::Finished(&Take::default()))
    }
}
