//! What an earlier take's file passes on to the next, and the one rule for which files have tags.

use std::path::{Path, PathBuf};

use m3_audio::{Container, Format, Tags};
use m3_files::sha256_of_file;
use m3_runtime::higgs as speech;
use serde::{Deserialize, Serialize};

use super::{Edit, Source};
use crate::{Recipe, RecipeTags, Request};

/// The file of the take that a job starts from. It is plain data, so that it can be kept with audio that is saved later.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    /// None if the recipe has never had a file.
    pub(crate) format: Option<Format>,
    /// The kinds of file that it may be. Empty if that is not known.
    kinds: Vec<Container>,
    tags: Option<Tags>,
    /// Whether it had a cover that cannot be found.
    pub(crate) has_lost_cover: bool,
    /// Whether the job asks for the same sound again.
    is_repeated: bool,
    /// A song that is replayed.
    replayed: Option<Recipe>,
}

impl Origin {
    pub(crate) fn of_song(Source { edit, recipe, path, .. }: &Source, request: &Request) -> Self {
        // A recipe says neither what kind of file its hash is of, nor what its cover shows. The file beside it does.
        let mut beside = Vec::from_iter(path.iter().flat_map(|path| songs_beside(path)));
        let cover_sha256 = recipe.tags.as_ref().and_then(|tags| tags.cover_sha256.as_ref());
        let cover = cover_sha256.and_then(|hash| {
            beside.iter().filter_map(|song| Tags::read(song).ok()?.cover).find(|cover| cover.sha256() == *hash)
        });
        if let Some(own) = beside.iter().position(|audio| sha256_of_file(audio).ok() == recipe.audio_sha256) {
            beside = vec![beside.swap_remove(own)];
        }
        let mut replay = recipe.replay();
        replay.lrc = request.lrc;
        Self {
            format: recipe.sample_format.map(|_| recipe.format()),
            kinds: beside.iter().flat_map(|audio| Container::of(audio)).collect(),
            has_lost_cover: cover_sha256.is_some() && cover.is_none(),
            tags: recipe.tags.clone().map(|RecipeTags { title, artist, album, more, .. }| {
                let mut tags = Tags::named(title, artist, album);
                tags.cover = cover;
                tags.more = more;
                tags
            }),
            is_repeated: *request == replay,
            replayed: (*edit == Edit::Replay).then(|| recipe.clone()),
        }
    }

    pub(super) fn of_speech(recipe: &speech::Recipe) -> Self {
        let (format, kind) = recipe.format().unzip();
        Self {
            format,
            kinds: Vec::from_iter(kind.flatten()),
            tags: recipe.tags(),
            is_repeated: true,
            ..Self::default()
        }
    }

    /// The tags for a new file: those that are `given`, then the earlier file's, and then the work's `own`.
    ///
    /// Unless some are given or inherited, two kinds of file get none. One is a replay with nothing changed, so that it is
    /// the same file again. The other is a WAV with no set loudness, as many programs take all that follows its header for
    /// samples.
    pub(crate) fn tags(&self, given: Tags, own: Tags, format: Format) -> Option<Tags> {
        let settings =
            |it: Format| (it.samples.unwrap_or_default(), it.sample_rate, it.normalize, it.loudness, it.true_peak);
        let is_the_same = self.is_repeated
            && self.format.map(settings) == Some(settings(format))
            && (self.kinds.is_empty() || self.kinds.contains(&format.container));
        let is_plain_wav = format.container == Container::Wav && format.loudness.is_none();
        let is_asked = given != Tags::default() || self.tags.is_some();
        (is_asked || !(is_the_same || is_plain_wav)).then(|| given.or(self.tags.clone().unwrap_or_default()).or(own))
    }

    /// The replayed recipe, if its hash is that of a file of this kind.
    pub(crate) fn expected(&self, kind: Container) -> Option<&Recipe> {
        let is_usual = self.kinds.is_empty() && kind == Container::Wav;
        self.replayed.as_ref().filter(|_| is_usual || self.kinds.contains(&kind))
    }
}

/// The audio files that share a file's stem.
pub(crate) fn songs_beside(path: &Path) -> impl Iterator<Item = PathBuf> {
    Container::FILES.iter().map(|kind| path.with_extension(kind.extension())).filter(|audio| audio.exists())
}
