//! The name that a take is to have, and what becomes of the files that have it now.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use m3_files::atomic::{self, AtomicFile};
use m3_files::{check_writable, create_folder, folder_of, list, name_of, sha256_of_file};
use same_file::Handle;

use crate::{Family, Field, Message, message};
use m3_runtime::higgs as speech;

/// Beside the file that was replaced.
const REPLACED: &str = "m3-replaced";

/// The names of one take's audio and recipe, which no other run can take while this is held.
///
/// Whatever the take replaces, and does not give again, moves to `m3-replaced/` beside it.
pub struct Destination {
    pub(super) audio: PathBuf,
    pub(super) recipe: PathBuf,
    /// Whether to discard what it replaces.
    overwrite: bool,
    /// The stem that those files get there, once it is chosen, and the files so far.
    stem: Option<String>,
    pub(super) kept: Vec<PathBuf>,
    _lock: Lock,
}

impl Destination {
    /// Where the recipe of some audio is.
    pub fn recipe_of(family: Family, audio: &Path) -> PathBuf {
        match family {
            Family::Music3 => audio.with_extension("json"),
            Family::Higgs => speech::Recipe::path_for(audio),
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
        check_writable(audio).and_then(|()| check_writable(&recipe))?;
        // By the recipe's name, which songs in two kinds of file share.
        let lock = Lock::take(recipe.with_file_name(format!(".{}.lock", name_of(&recipe))));
        let lock = lock.with_context(|| format!("cannot write {}", audio.display()))?;
        Ok(lock.map(|_lock| Self { audio: audio.into(), recipe, overwrite, stem: None, kept: Vec::new(), _lock }))
    }

    /// The audio's name.
    pub fn audio(&self) -> &Path {
        &self.audio
    }

    /// The recipe's name.
    pub fn recipe(&self) -> &Path {
        &self.recipe
    }

    /// Copies a file of the earlier take, which is about to change, unless it is not there or was copied already.
    pub(super) fn keep(&mut self, file: &Path) -> Result<()> {
        if self.overwrite || !file.metadata().is_ok_and(|it| it.len() > 0) {
            return Ok(());
        }
        let folder = self.audio.with_file_name(REPLACED);
        create_folder(&folder)?;
        let stem = match (file == self.audio).then(|| self.stem_of_its_recipe(&folder)).flatten() {
            Some(stem) => stem,
            None => {
                let stem = self.stem.take().map_or_else(|| self.choose_stem(&folder), Ok)?;
                self.stem.insert(stem).clone()
            }
        };
        let place = folder.join(format!("{stem}.{}", self.ending(file)));
        if !place.exists() {
            atomic::copy(file, &place)
                .with_context(|| format!("cannot keep {} in {}", file.display(), folder.display()))?;
            self.kept.push(place);
        }
        Ok(())
    }

    /// What follows the stem in a file's name: `wav`, or `wav.jsonl`.
    fn ending(&self, file: &Path) -> String {
        let extension = |file: &Path| file.extension().unwrap_or_default().display().to_string();
        match file.with_extension("") == self.audio && file == self.recipe {
            true => format!("{}.{}", extension(&self.audio), extension(file)),
            false => extension(file),
        }
    }

    /// The audio's own, with a number if that is taken.
    fn choose_stem(&self, folder: &Path) -> Result<String> {
        let own = self.audio.file_stem().unwrap_or_default().display().to_string();
        let names = Vec::from_iter(list(folder)?.iter().map(|path| name_of(path).to_lowercase()));
        let is_free = |stem: &String| !names.iter().any(|name| name.starts_with(&format!("{stem}.").to_lowercase()));
        let mut stems = (1..).map(|number| if number == 1 { own.clone() } else { format!("{own}-{number}") });
        Ok(stems.find(is_free).expect("the numbers never run out"))
    }

    /// A run that was stopped may have kept the recipe of the audio that is there now, which is then to join it.
    fn stem_of_its_recipe(&self, folder: &Path) -> Option<String> {
        let hash = sha256_of_file(&self.audio).ok()?;
        let ending = format!(".{}", self.ending(&self.recipe));
        list(folder).ok()?.into_iter().find_map(|recipe| {
            let stem = name_of(&recipe).strip_suffix(&ending)?.to_owned();
            let is_alone = !folder.join(format!("{stem}.{}", self.ending(&self.audio))).exists();
            (is_alone && fs::read_to_string(recipe).ok()?.contains(&hash)).then_some(stem)
        })
    }

    /// Drops the copies, as the new take has turned out to be the earlier one again.
    pub(super) fn forget(&mut self) -> Result<()> {
        for file in std::mem::take(&mut self.kept) {
            m3_files::remove(&file)?;
            // This fails unless it is empty.
            let _ = fs::remove_dir(folder_of(&file));
        }
        Ok(())
    }

    /// Says where the earlier files have gone.
    pub(super) fn notice(&self) -> Option<Message> {
        let files = Vec::from_iter(self.kept.iter().map(|file| file.display().to_string())).join(", ");
        (!files.is_empty()).then(|| message!(Output, format!("what had this name is kept as {files}")))
    }
}

/// A file that is being written. It has no name until it is whole, so a run that is killed leaves nothing.
pub(super) struct Draft {
    pub file: File,
    pub path: PathBuf,
}

impl Draft {
    pub fn create(path: &Path) -> Result<Self> {
        check_writable(path)?;
        let file =
            tempfile::tempfile_in(folder_of(path)).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { file, path: path.into() })
    }

    pub fn sha256(&mut self) -> Result<String> {
        self.file.rewind()?;
        m3_files::sha256_of(self.file.by_ref())
    }

    /// Gives it its name, or that of the file which the name is a link to. A file of that name is kept, unless it is the same.
    pub fn commit(mut self, destination: Option<&mut Destination>) -> Result<()> {
        let mut whole = AtomicFile::create(&self.path.canonicalize().unwrap_or(self.path.clone()))?;
        let copied = self.file.rewind().and_then(|()| io::copy(&mut self.file, &mut whole));
        copied.with_context(|| format!("cannot write {}", self.path.display()))?;
        if let Some(destination) = destination
            && let Ok(earlier) = sha256_of_file(&self.path)
            && earlier != self.sha256()?
        {
            destination.keep(&self.path)?;
        }
        whole.commit()
    }
}

/// An empty file that one process holds, and removes when it is done.
struct Lock {
    path: PathBuf,
    _held: Handle,
}

impl Lock {
    /// None if another has it. Some network file systems have no locks, which is no reason to refuse them.
    fn take(path: PathBuf) -> io::Result<Option<Self>> {
        loop {
            let file = File::options().write(true).create(true).truncate(false).open(&path)?;
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                return Ok(None);
            }
            // Its last holder may have removed it since it was opened.
            let held = Handle::from_file(file)?;
            if Handle::from_path(&path).is_ok_and(|named| named == held) {
                return Ok(Some(Self { path, _held: held }));
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // If it stays, the next run takes it.
        let _ = fs::remove_file(&self.path);
    }
}
