//! Files of runs that may be killed and started again.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use m3_message::{Field, Message, message};
use m3_model::files::{check_writable, folder_of, name_of, sha256, sha256_of_file};

use crate::audio::{AudioWriter, Format, Signal};

/// Takes a file for this process alone. Some network file systems have no locks, which is no reason to refuse them.
fn claim(path: &Path, of: &Path) -> Result<File> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    let file = file.with_context(|| format!("cannot write {}", of.display()))?;
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        bail!(message!(
            Output,
            format!("another run is writing {}; wait for it, or choose another ", of.display()),
            Field::Out
        ));
    }
    Ok(file)
}

/// A file that takes its name when it is whole. Until then it has one that the next run knows, so that what a killed
/// run leaves is written over, and does not pile up.
pub struct Draft {
    pub file: File,
    partial: PathBuf,
    pub path: PathBuf,
}

impl Draft {
    pub fn create(path: &Path) -> Result<Self> {
        check_writable(path)?;
        let partial = path.with_file_name(format!(".{}.partial", name_of(path)));
        let file = claim(&partial, path)?;
        file.set_len(0)?;
        Ok(Self { file, partial, path: path.into() })
    }

    pub fn writer(&self, format: Format, signal: Signal) -> Result<AudioWriter> {
        AudioWriter::seekable_in(folder_of(&self.path), self.file.try_clone()?, format, signal)
    }

    pub fn cannot_write(&self) -> String {
        format!("cannot write {}", self.path.display())
    }

    /// Commits it, and first moves aside any file of its name, unless that has the `known` hash or is the same again.
    pub fn commit_sparing(self, known: Option<&str>) -> Result<Option<Message>> {
        let is_spare = |hash: &String| known == Some(hash) || self.sha256().is_ok_and(|own| own == *hash);
        let moved = sha256_of_file(&self.path).ok().filter(|hash| !is_spare(hash)).map(|_| unused_backup(&self.path));
        moved.iter().try_for_each(|to| fs::rename(&self.path, to)).with_context(|| self.cannot_write())?;
        self.commit()?;
        Ok(moved.map(|to| message!(Output, format!("the file that had this one's name is now {}", to.display()))))
    }

    /// Through its own handle, as on Windows its lock keeps out any other.
    fn sha256(&self) -> Result<String> {
        let mut bytes = Vec::new();
        (&self.file).rewind().and_then(|()| (&self.file).read_to_end(&mut bytes))?;
        Ok(sha256(bytes))
    }

    pub fn commit(mut self) -> Result<()> {
        self.file
            .sync_all()
            .and_then(|()| fs::rename(&self.partial, &self.path))
            .with_context(|| self.cannot_write())?;
        self.partial.clear();
        Ok(())
    }
}

/// `song.old1.json` for `song.json`, or the first later number that is free.
pub fn unused_backup(path: &Path) -> PathBuf {
    let extension = path.extension().unwrap_or_default().display().to_string();
    let mut names = (1..).map(|number| path.with_extension(format!("old{number}.{extension}")));
    names.find(|name| !name.exists()).expect("the names never run out")
}

impl Drop for Draft {
    fn drop(&mut self) {
        // If it stays, the next run writes over it.
        let _ = fs::remove_file(&self.partial);
    }
}
