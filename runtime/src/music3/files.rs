//! Where songs go: an audio file and a recipe beside it, neither ever half written.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use m3_message::{Field, Message, message};
use m3_model::files::{check_writable, sha256_of_file};
use m3_quant::atomic;

use super::event::Song;
use super::recipe::Recipe;
use super::request::Request;
use super::tags::RecipeTags;
use crate::audio::{AudioWriter, Container, Format, Signal, Tags};
use crate::draft::{Draft, unused_backup};

/// One take's audio file and its recipe, while they are written. Hand it the take's events: each recipe to
/// [`save`](Self::save), its samples to [`write`](Self::write), and the finished song to [`finish_song`](Self::finish_song).
pub struct SongFiles {
    /// None for a stream.
    audio: Option<PathBuf>,
    recipe: PathBuf,
    format: Format,
    tags: Option<RecipeTags>,
    writer: Option<AudioWriter>,
    /// In a batch, the file that the writer fills, and the hash of the line that asked for it.
    draft: Option<Draft>,
    order_sha256: Option<String>,
    /// In a batch, the recipe that was there.
    held: Option<Recipe>,
    /// Whether the recipe's file is an empty one of ours, which only holds the name.
    reserved: bool,
    /// The recipe of the song that this one replaces. It is kept until the audio is replaced too.
    earlier: Option<PathBuf>,
    /// Whether that song is not replaced after all, being a file of another kind under the same stem.
    earlier_stays: bool,
    /// The recipe that is being replayed.
    expected: Option<Recipe>,
    /// Whether that recipe's audio is known to be another kind of file.
    changes_kind: bool,
}

impl SongFiles {
    fn new(recipe: PathBuf, format: Format) -> Self {
        Self {
            audio: None,
            recipe,
            format,
            tags: None,
            writer: None,
            draft: None,
            order_sha256: None,
            held: None,
            reserved: false,
            earlier: None,
            earlier_stays: false,
            expected: None,
            changes_kind: false,
        }
    }

    /// Files that replace any earlier song of that name.
    pub fn create(audio: impl AsRef<Path>, format: Format, signal: Signal) -> Result<Self> {
        let mut files = Self::replacing(audio.as_ref(), format)?;
        files.writer = Some(AudioWriter::create(audio, format, signal)?);
        Ok(files)
    }

    /// The same for a line of a batch, which may be killed and run again. The recipe notes the line's hash. Nothing is
    /// lost: the recipe of any other song is kept, and so is audio that the recipe beside it would not give again.
    #[doc(hidden)]
    pub fn for_batch(audio: &Path, format: Format, signal: Signal, order_sha256: &str) -> Result<Self> {
        let draft = Draft::create(audio)?;
        let mut files = Self::replacing(audio, format)?;
        files.earlier_stays = true;
        files.held = Recipe::read(&files.recipe).ok();
        files.writer = Some(draft.writer(format, signal)?);
        files.draft = Some(draft);
        files.order_sha256 = Some(order_sha256.into());
        Ok(files)
    }

    fn replacing(audio: &Path, format: Format) -> Result<Self> {
        let recipe = audio.with_extension("json");
        check_writable(audio).and_then(|()| check_writable(&recipe))?;
        let exists = fs::metadata(&recipe).is_ok_and(|metadata| metadata.len() > 0);
        let Ok(held) = exists.then(|| Recipe::read(&recipe)).transpose() else {
            let clash = format!("the song's recipe would replace {}, which is not a recipe", recipe.display());
            bail!(message!(Output, clash, "; choose another ", Field::Out))
        };
        let mut files = Self::new(recipe, format);
        files.earlier_stays = songs_beside(audio).any(|path| path != audio)
            && held.and_then(|held| held.audio_sha256).is_some_and(|hash| sha256_of_file(audio).ok() != Some(hash));
        files.earlier = exists.then(|| unused_backup(&files.recipe));
        files.audio = Some(audio.into());
        Ok(files)
    }

    /// Files under the first of `names` that no song has.
    pub fn create_unused(names: impl IntoIterator<Item = PathBuf>, format: Format, signal: Signal) -> Result<Self> {
        let (audio, mut files) = Self::reserve(names, format)?;
        files.writer = Some(AudioWriter::create(files.audio.insert(audio), format, signal)?);
        Ok(files)
    }

    /// The same, but only the recipe is a file.
    pub fn stream(
        stream: impl Write + 'static,
        names: impl IntoIterator<Item = PathBuf>,
        format: Format,
        signal: Signal,
    ) -> Result<Self> {
        let (_, mut files) = Self::reserve(names, format)?;
        files.writer = Some(AudioWriter::stream(stream, format, signal)?);
        Ok(files)
    }

    fn reserve(names: impl IntoIterator<Item = PathBuf>, format: Format) -> Result<(PathBuf, Self)> {
        for audio in names.into_iter().filter(|audio| audio.symlink_metadata().is_err()) {
            let mut files = Self::new(audio.with_extension("json"), format);
            // Creating the file settles the matter between two runs that start together.
            match File::create_new(&files.recipe) {
                Ok(_) => files.reserved = true,
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                Err(error) => {
                    let failure = format!("cannot write {}: {error}", files.recipe.display());
                    bail!(message!(Output, failure, "; choose another place with ", Field::Out))
                }
            }
            return Ok((audio, files));
        }
        bail!(message!(Output, "every name is taken; choose one with ", Field::Out))
    }

    /// None for a stream.
    pub fn audio_path(&self) -> Option<&Path> {
        self.audio.as_deref()
    }

    /// Beside the audio.
    pub fn recipe_path(&self) -> &Path {
        &self.recipe
    }

    /// Says that this is a replay of `recipe`, from the file at `path` if it has one. If nothing was changed and the
    /// audio still differs from the original's, [`finish`](Self::finish) says so.
    pub fn expect(&mut self, recipe: &Recipe, path: Option<&Path>) {
        // A recipe does not say what kind of file its hash is of, but the file beside it does.
        let mut beside = Vec::from_iter(path.into_iter().flat_map(songs_beside));
        if let Some(own) = beside.iter().position(|audio| sha256_of_file(audio).ok() == recipe.audio_sha256) {
            beside = vec![beside.swap_remove(own)];
        }
        let is_alike = |audio: &PathBuf| Container::of(audio).is_ok_and(|kind| kind == self.format.container);
        let is_usual = beside.is_empty() && self.format.container == Container::Wav;
        self.changes_kind = !beside.is_empty() && !beside.iter().any(is_alike);
        self.expected = (is_usual || beside.iter().any(is_alike)).then(|| recipe.clone());
    }

    /// Gives the audio file tags, before any samples and after any [`expect`](Self::expect): those that are `given`, and
    /// then the [request's own](Request::tags). A stream has none.
    ///
    /// Unless some are given or `recipe` has some, two kinds of file get none either. One is a replay with nothing changed,
    /// so that it is the same file again. The other is a WAV with no set loudness, as many programs take all that follows
    /// its header for samples.
    pub fn tag(&mut self, given: &Tags, request: &Request, recipe: Option<&Recipe>) -> Result<()> {
        let is_asked = *given != Tags::default() || recipe.is_some_and(|recipe| recipe.tags.is_some());
        let is_the_same = |recipe: &Recipe| {
            !self.changes_kind
                && Request { lrc: false, ..request.clone() } == recipe.replay()
                && Recipe { tags: None, ..self.with_format(recipe) } == *recipe
        };
        let is_plain_wav = self.format.container == Container::Wav && self.format.loudness.is_none();
        if !is_asked && (is_plain_wav || recipe.is_some_and(is_the_same)) {
            return Ok(());
        }
        let tags = &given.clone().or(request.tags(recipe));
        tags.validate()?;
        self.tags = self.audio.as_ref().map(|_| tags.into());
        self.writer.iter_mut().try_for_each(|writer| writer.set_tags(tags))
    }

    /// Where any synced lyrics go: beside the recipe.
    pub fn lrc_path(&self) -> PathBuf {
        self.recipe.with_extension("lrc")
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.audio_path().unwrap_or(Path::new("the stream")).display())
    }

    /// Adds samples, left and right in turn.
    pub fn write(&mut self, samples: &[f32]) -> Result<()> {
        self.writer.as_mut().map_or(Ok(()), |writer| writer.write(samples)).with_context(|| self.cannot_write())
    }

    fn with_format(&self, recipe: &Recipe) -> Recipe {
        let sample_format = Some(self.format.samples.unwrap_or_default().name().to_owned());
        let Format { normalize: normalize_db, sample_rate, loudness: loudness_lufs, true_peak: true_peak_db, .. } =
            self.format;
        let tags = self.tags.clone();
        Recipe { sample_format, normalize_db, sample_rate, loudness_lufs, true_peak_db, tags, ..recipe.clone() }
    }

    /// Writes the recipe so far.
    pub fn save(&mut self, recipe: &Recipe) -> Result<()> {
        let recipe = Recipe { order_sha256: self.order_sha256.clone(), ..self.with_format(recipe) };
        self.earlier
            .take_if(|path| !path.exists() && self.held.as_ref().is_some_and(|held| is_same_song(held, &recipe)));
        if let Some(earlier) = self.earlier.as_ref().filter(|earlier| !earlier.exists()) {
            atomic::write(earlier, fs::read(&self.recipe)?)?;
        }
        atomic::write(&self.recipe, recipe.to_json())?;
        self.reserved = false;
        Ok(())
    }

    /// Does what [`finish`](Self::finish) does, and writes the song's synced lyrics if it has them.
    pub fn finish_song(&mut self, song: &Song) -> Result<Vec<Message>> {
        self.finish_with(&song.recipe, song.lyrics.as_ref().map(ToString::to_string))
    }

    /// The same, from a song's recipe and the text of its LRC file.
    #[doc(hidden)]
    pub fn finish_with(&mut self, recipe: &Recipe, lrc: Option<String>) -> Result<Vec<Message>> {
        let is_stale = lrc.is_none()
            && self.lrc_path().exists()
            && self.earlier.as_ref().is_some_and(|path| Recipe::read(path).is_ok_and(|it| it.codes != recipe.codes));
        let mut notices = self.finish(recipe)?;
        let stale = format!("{} is of the song that this one replaces; sync it again with ", self.lrc_path().display());
        notices.extend(is_stale.then(|| message!(Output, stale, Field::Lrc)));
        lrc.iter().try_for_each(|lrc| atomic::write(&self.lrc_path(), lrc))?;
        Ok(notices)
    }

    /// Gives the audio its name, and saves the recipe with the audio's hash. Returns what the user should know.
    pub fn finish(&mut self, recipe: &Recipe) -> Result<Vec<Message>> {
        let warnings = self.writer.take().map(AudioWriter::close).transpose().with_context(|| self.cannot_write())?;
        let known = self.held.as_ref().and_then(|held| held.audio_sha256.as_deref());
        let moved = self.draft.take().map(|draft| draft.commit_sparing(known)).transpose()?.flatten();
        let audio_sha256 = self.audio_path().map(sha256_of_file).transpose()?;
        let recipe = Recipe { audio_sha256, ..self.with_format(recipe) };
        self.save(&recipe)?;
        self.earlier.take_if(|_| !self.earlier_stays).map_or(Ok(()), fs::remove_file)?;
        let mismatch = self.expected.take().filter(|expected| misses(&recipe, expected)).map(|_| {
            message!(
                Mismatch,
                "the settings and the variant are the recipe's, yet the audio misses its audio_sha256. Unless the song \
                 was made on another machine or GPU, by another build of m3 or as another kind of file, a weight file is \
                 damaged, which `m3-convert verify` would show"
            )
        });
        Ok(warnings.into_iter().flatten().chain(moved).chain(self.moved_recipe()).chain(mismatch).collect())
    }

    /// Where the recipe that had this one's name has gone, while its song is still there.
    fn moved_recipe(&self) -> Option<Message> {
        self.earlier
            .as_ref()
            .map(|path| message!(Output, format!("the earlier song's recipe is now {}", path.display())))
    }

    /// After a failure, what was saved.
    pub fn remains(&self) -> Vec<Message> {
        let saved = !self.reserved && self.earlier.as_ref().map_or(self.recipe.exists(), |earlier| earlier.exists());
        if !saved || self.writer.is_none() {
            return Vec::new();
        }
        let replay =
            message!(Output, "the song is saved as a recipe: ", (Field::Replay, self.recipe.display()), " renders it");
        self.moved_recipe().into_iter().chain([replay]).collect()
    }
}

impl Drop for SongFiles {
    fn drop(&mut self) {
        if self.reserved {
            // An empty file that stays only takes up a name.
            let _ = fs::remove_file(&self.recipe);
        }
    }
}

/// Whether two recipes are of one song, however far each has come.
fn is_same_song(first: &Recipe, second: &Recipe) -> bool {
    let rest = |recipe: &Recipe| Recipe { stop_reason: None, audio_sha256: None, codes: Vec::new(), ..recipe.clone() };
    rest(first) == rest(second) && first.codes.iter().zip(&second.codes).all(|(first, second)| first == second)
}

/// Whether two recipes differ in their audio, and in nothing that would explain it.
fn misses(made: &Recipe, expected: &Recipe) -> bool {
    let rest = |recipe: &Recipe| {
        // As a request has them, whatever the recipe's format.
        let Request { dit_arithmetic, kv_type, .. } = recipe.replay();
        Recipe {
            m3_recipe: 0,
            made_by: String::new(),
            dit_arithmetic,
            kv_type,
            audio_sha256: None,
            order_sha256: None,
            ..recipe.clone()
        }
    };
    let hashes = made.audio_sha256.as_ref().zip(expected.audio_sha256.as_ref());
    hashes.is_some_and(|(made, expected)| made != expected) && rest(made) == rest(expected)
}

/// The audio files that share a file's stem.
pub(super) fn songs_beside(path: &Path) -> impl Iterator<Item = PathBuf> {
    Container::FILES.iter().map(|kind| path.with_extension(kind.extension())).filter(|audio| audio.exists())
}
