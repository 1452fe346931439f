//! Files of runs that may be killed and started again.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use m3_message::{Field, message};
use m3_model::files::{check_writable, folder_of, name_of};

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

    pub fn commit(mut self) -> Result<()> {
        self.file
            .sync_all()
            .and_then(|()| fs::rename(&self.partial, &self.path))
            .with_context(|| self.cannot_write())?;
        self.partial.clear();
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // If it stays, the next run writes over it.
        let _ = fs::remove_file(&self.partial);
    }
}
