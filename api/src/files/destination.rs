//! The name that a take is to have, and what becomes of the files that have it now.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use m3_audio::{Container, Format, Tags};
use m3_files::{Lock, atomic, check_writable, create_folder, folder_of, list, name_of, resolved, sha256_of_file};
use m3_runtime::higgs as speech;

use super::draft::Draft;
use crate::{Family, Field, Message, Recipe, message};

/// The names of one take's audio and recipe, which no other run can take while this is held.
///
/// Whatever the take replaces, and does not give again, moves to `m3-replaced/` beside it.
pub struct Destination {
    pub(super) audio: PathBuf,
    pub(super) recipe: PathBuf,
    /// Whether to discard what it replaces.
    overwrite: bool,
    earlier: Earlier,
    /// The stem that those files get there, once it is chosen, and where each has come from and gone.
    stem: Option<OsString>,
    kept: Vec<[PathBuf; 2]>,
    locks: Vec<Lock>,
}

/// The take that has a name already.
struct Earlier {
    /// Its files, until they are kept. Some may not exist.
    files: Vec<PathBuf>,
    /// Whether a song's recipe there is that of audio in another kind of file, which stays.
    is_anothers: bool,
    /// Whether the recipe is of a run that was stopped, and so not of the audio.
    was_stopped: bool,
}

impl Earlier {
    fn at(family: Family, audio: &Path) -> Self {
        let spoken = speech::Recipe::read(speech::Recipe::path_for(audio)).ok();
        let hash = Recipe::read(audio.with_extension("json")).ok().map(|recipe| recipe.audio_sha256);
        let mut others = Container::FILES.iter().map(|kind| audio.with_extension(kind.extension()));
        let is_anothers = hash.clone().flatten().is_some_and(|hash| {
            others.any(|other| other != audio && sha256_of_file(&other).is_ok_and(|its| its == hash))
        });
        let mut files = vec![audio.into(), speech::Recipe::path_for(audio)];
        files.extend(spoken.as_ref().and_then(speech::Recipe::subtitles));
        if hash.is_some() && (family == Family::Music3 || audio.exists() && !is_anothers) {
            files.extend(["json", "lrc"].map(|ending| audio.with_extension(ending)));
        }
        Self { files, is_anothers, was_stopped: hash == Some(None) || spoken.is_some_and(|it| !it.is_finished()) }
    }
}

/// The file that a link leads to, even if there is none yet. A take's other files are beside that one.
pub(super) fn followed(audio: &Path) -> PathBuf {
    const MOST_LINKS: usize = 40;
    let target = |link: &PathBuf| Some(link.with_file_name("").join(link.read_link().ok()?));
    std::iter::successors(Some(audio.into()), target).take(MOST_LINKS).last().unwrap_or_default()
}

impl Destination {
    /// The name of that folder.
    pub const REPLACED: &str = "m3-replaced";

    /// Where the recipe of some audio is.
    pub fn recipe_of(family: Family, audio: &Path) -> PathBuf {
        match family {
            Family::Music3 => followed(audio).with_extension("json"),
            Family::Higgs => speech::Recipe::path_for(followed(audio)),
        }
    }

    /// For `audio`, whatever is there now.
    pub fn new(family: Family, audio: &Path, overwrite: bool) -> Result<Self> {
        let Some(destination) = Self::claim(family, audio, overwrite)? else {
            let busy = format!("another run is writing {}; wait for it, or choose another ", audio.display());
            bail!(message!(Output, busy, Field::Out))
        };
        Ok(destination)
    }

    /// For the first of `names` that no file has, and no other run.
    pub fn unused(family: Family, names: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let is_free = |audio: &Path| {
            [audio, &Self::recipe_of(family, audio), &audio.with_extension("lrc")]
                .iter()
                .all(|it| it.symlink_metadata().is_err())
        };
        for audio in names.into_iter().filter(|audio| is_free(audio)) {
            // Again, as a run that held the name may have ended meanwhile.
            if let Some(destination) = Self::claim(family, &audio, false)?.filter(|_| is_free(&audio)) {
                return Ok(destination);
            }
        }
        bail!(message!(Output, "every name is taken; choose one with ", Field::Out))
    }

    fn claim(family: Family, audio: &Path, overwrite: bool) -> Result<Option<Self>> {
        let recipe = Self::recipe_of(family, audio);
        let audio = followed(audio);
        check_writable(&audio).and_then(|()| check_writable(&recipe))?;
        let folder = audio.with_file_name(Self::REPLACED);
        let in_the_way = format!("{} is a file, where what is replaced would go; rename it", folder.display());
        ensure!(overwrite || !folder.is_file() || !(audio.exists() || recipe.exists()), message!(Output, in_the_way));
        let lock = |file: &PathBuf| Lock::take(file.with_file_name(format!(".{}.lock", name_of(file))));
        let locks = [&audio, &recipe].into_iter().map(lock).collect::<Result<_, _>>();
        let Some(locks) = locks.with_context(|| format!("cannot write {}", audio.display()))? else { return Ok(None) };
        let earlier = Earlier::at(family, &audio);
        Ok(Some(Self { audio, recipe, overwrite, earlier, stem: None, kept: Vec::new(), locks }))
    }

    /// The audio's name.
    pub fn audio(&self) -> &Path {
        &self.audio
    }

    /// The recipe's name.
    pub fn recipe(&self) -> &Path {
        &self.recipe
    }

    /// Writes any other file by the same rule, and says where one of that name has gone.
    pub fn replace(path: &Path, contents: &[u8], overwrite: bool) -> Result<Option<Message>> {
        let mut destination = Self::new(Family::Higgs, path, overwrite)?;
        Draft::of(destination.audio(), contents)?.commit(Some(&mut destination))?;
        Ok(destination.notice())
    }

    /// Does what [`audio::export`](crate::audio::export) does.
    pub fn export(mut self, source: &Path, format: Format, tags: Option<&Tags>) -> Result<Vec<Message>> {
        let mut draft = Draft::create(&self.audio)?;
        let notices = crate::audio::export_into(source, draft.file.try_clone()?, &self.audio, format, tags)?;
        if self.audio.exists() && sha256_of_file(&self.audio)? != draft.sha256()? {
            let is_its_own = resolved(source).with_extension("") == resolved(&self.audio).with_extension("");
            self.make_way(|_| is_its_own)?;
        }
        draft.commit(None)?;
        Ok(notices.into_iter().chain(self.notice()).collect())
    }

    /// Keeps all of the earlier take, once. Its audio waits to be replaced, and its other files go unless they `stay`.
    pub(super) fn make_way(&mut self, stays: impl Fn(&Path) -> bool) -> Result<()> {
        for file in std::mem::take(&mut self.earlier.files) {
            self.keep(&file)?;
            if file != self.audio && !stays(&file) {
                m3_files::remove(&file)?;
            }
        }
        Ok(())
    }

    /// Copies a file that is about to change, unless it is not there or was copied already.
    pub(super) fn keep(&mut self, file: &Path) -> Result<()> {
        let folder = self.audio.with_file_name(Self::REPLACED);
        let Ok(len @ 1..) = file.metadata().map(|it| it.len()) else { return Ok(()) };
        let is_its_copy = |copy: &PathBuf| {
            copy.metadata().is_ok_and(|it| it.len() == len) && sha256_of_file(copy).ok() == sha256_of_file(file).ok()
        };
        if self.overwrite && (file == self.audio || !self.earlier.is_anothers)
            || self.kept.iter().any(|[from, _]| from == file)
            || self.earlier.was_stopped && list(&folder).unwrap_or_default().iter().any(is_its_copy)
        {
            return Ok(());
        }
        create_folder(&folder)?;
        let stem = self.stem.take().map_or_else(|| self.choose_stem(&folder), Ok)?;
        let mut name = self.stem.insert(stem).clone();
        for named in (file == speech::Recipe::path_for(&self.audio)).then_some(&*self.audio).into_iter().chain([file]) {
            name.extend(named.extension().into_iter().flat_map(|ending| [".".as_ref(), ending]));
        }
        let place = folder.join(name);
        atomic::copy(file, &place)
            .with_context(|| format!("cannot keep {} in {}", file.display(), folder.display()))?;
        self.kept.push([file.into(), place]);
        Ok(())
    }

    /// The audio's own, with a number if that is taken.
    fn choose_stem(&self, folder: &Path) -> Result<OsString> {
        let own = self.audio.file_stem().unwrap_or_default();
        let names = Vec::from_iter(list(folder)?.iter().map(|path| name_of(path).to_lowercase()));
        let is_free = |stem: &OsString| {
            !names.iter().any(|name| format!("{name}.").starts_with(&format!("{}.", stem.display()).to_lowercase()))
        };
        let numbered = (2..).map(|number| OsString::from_iter([own, format!("-{number}").as_ref()]));
        Ok([own.into()].into_iter().chain(numbered).find(is_free).expect("the numbers never run out"))
    }

    /// Undoes [`make_way`](Self::make_way), as the new take has turned out to be the earlier one again.
    pub(super) fn forget(&mut self) -> Result<()> {
        for [file, copy] in std::mem::take(&mut self.kept) {
            if file.exists() {
                m3_files::remove(&copy)?
            } else {
                fs::rename(&copy, &file).with_context(|| format!("cannot write {}", file.display()))?
            }
            // This fails unless it is empty.
            let _ = fs::remove_dir(folder_of(&copy));
        }
        Ok(())
    }

    /// Frees the name for the next run.
    pub(super) fn release(&mut self) {
        self.locks.clear();
    }

    /// Says where the earlier files have gone.
    pub(super) fn notice(&self) -> Option<Message> {
        let files = Vec::from_iter(self.kept.iter().map(|[_, copy]| copy.display().to_string())).join(", ");
        (!files.is_empty()).then(|| message!(Output, format!("what had this name is kept as {files}")))
    }
}
