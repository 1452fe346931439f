//! Files that appear whole or not at all. On Linux they have no name until then, so not even a kill leaves one behind.

use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;

/// An unbuffered file that takes its name on [`commit`](Self::commit), and is deleted if dropped before.
pub struct AtomicFile {
    file: AtomicWriteFile,
    path: PathBuf,
}

impl AtomicFile {
    /// The folder must exist. It gets the permissions of any file that it replaces.
    pub fn create(path: &Path) -> Result<Self> {
        // Its temporary name is 8 bytes longer.
        ensure!(crate::name_of(path).len() <= 247, "the name of {} is too long; shorten it", path.display());
        let file = AtomicWriteFile::open(path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { file, path: path.to_owned() })
    }

    /// Flushes the file to disk and renames it, replacing any file of that name.
    pub fn commit(self) -> Result<()> {
        self.file.commit().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for AtomicFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

/// Writes a whole file.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    file.write_all(contents.as_ref()).with_context(|| format!("cannot write {}", path.display()))?;
    file.commit()
}

/// Copies a file, with its permissions.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut source = std::fs::File::open(from)?;
    let mut copy = AtomicFile::create(to)?;
    // Some file systems have none to set.
    let _ = copy.file.set_permissions(source.metadata()?.permissions());
    io::copy(&mut source, &mut *copy.file)?;
    copy.commit()
}
