//! A finished song under another name, with other tags or in another lossless file, without the model.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use m3_audio::{Container, Format};
use m3_files::{read_text, sha256_of_file};

use super::song::SongRecipe;
use super::{Destination, Draft};
use crate::order::{Job, Work, songs_beside};
use crate::session::Take;
use crate::{Message, Recipe};

/// A song on disk, whose audio gives the very file that rendering it for a job would.
pub struct SongCopy {
    audio: PathBuf,
    take: Take,
    /// Whether the bytes stay as they are.
    is_verbatim: bool,
}

impl SongCopy {
    /// None if the song must be rendered again. `path` is the recipe's.
    pub fn find(recipe: &Recipe, path: &Path, job: &Job) -> Option<Self> {
        let audio =
            songs_beside(path).find(|audio| sha256_of_file(audio).is_ok_and(|it| Some(it) == recipe.audio_sha256))?;
        let wanted = recipe.clone().stored_as(job.format, job.tags.as_ref());
        let kinds = [Container::of(&audio).ok()?, job.format.container];
        let is_verbatim = wanted == *recipe && kinds[0] == kinds[1];
        let keeps_samples =
            kinds == [Container::Mp3; 2] || kinds.iter().all(|kind| matches!(kind, Container::Wav | Container::Flac));
        let wants_lyrics = matches!(&job.work, Work::Song(request) if request.lrc);
        let lrc = wants_lyrics.then(|| read_text(&path.with_extension("lrc"))).transpose().ok()?;
        let take = Take { recipe: Some(recipe.clone()), lrc, ..Take::default() };
        (is_verbatim || keeps_samples && wanted.format() == recipe.format()).then_some(Self {
            audio,
            take,
            is_verbatim,
        })
    }

    /// Whether it is the job's file already, if that is to be called `audio`.
    pub fn is_at(&self, audio: &Path) -> bool {
        self.is_verbatim && m3_files::resolved(&self.audio) == m3_files::resolved(audio)
    }

    /// Writes the job's files. Returns what the user should know.
    pub fn write(&self, job: &Job, mut destination: Destination) -> Result<Vec<Message>> {
        let song = SongRecipe::open(destination.recipe())?;
        let mut draft = Draft::create(destination.audio())?;
        if self.is_verbatim {
            let copied = File::open(&self.audio).and_then(|mut file| io::copy(&mut file, &mut draft.file));
            copied.with_context(|| format!("cannot copy {} to {}", self.audio.display(), draft.path.display()))?;
        } else {
            let mut format = Format::default();
            format.container = job.format.container;
            let tags = |_| job.tags.clone().unwrap_or_default();
            m3_audio::export(&self.audio, draft.file.try_clone()?, &draft.path, format, tags)?;
        }
        song.finish(&self.take, Some(draft), job, &mut destination)?;
        Ok(Vec::from_iter(destination.notice()))
    }
}
