//! A file that is being written. It has no name until it is whole, so a run that is killed leaves nothing.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use m3_files::atomic::AtomicFile;
use m3_files::{check_writable, folder_of, sha256_of_file};

use super::destination::{Destination, followed};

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

    pub fn of(path: &Path, contents: &[u8]) -> Result<Self> {
        let mut draft = Self::create(path)?;
        draft.file.write_all(contents).with_context(|| format!("cannot write {}", path.display())).map(|()| draft)
    }

    pub fn sha256(&mut self) -> Result<String> {
        self.file.rewind()?;
        m3_files::sha256_of(&self.file).with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Gives it its name. A file of that name is kept, unless it is the same.
    pub fn commit(mut self, destination: Option<&mut Destination>) -> Result<()> {
        let mut whole = AtomicFile::create(&followed(&self.path))?;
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
