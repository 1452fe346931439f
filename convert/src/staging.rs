//! The hidden folder in which a conversion's files wait until all are finished. If it is interrupted, the next one
//! finds them there.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use m3_files as files;
use m3_files::atomic;

use crate::encode::Receipt;

const FOLDER: &str = ".m3-staging";
const LOCK: &str = "lock";

/// Keeps other conversions out of a package. The system releases it even if we are killed.
pub struct Lock {
    folder: PathBuf,
    _file: File,
}

impl Drop for Lock {
    /// The folder stays if files wait in it.
    fn drop(&mut self) {
        let _ = fs::remove_file(self.folder.join(LOCK)).and_then(|()| fs::remove_dir(&self.folder));
    }
}

pub struct Staging {
    folder: PathBuf,
    lock: Lock,
    /// The package's folder did not exist before.
    is_new: bool,
}

impl Staging {
    pub fn lock(out: &Path) -> Result<Lock> {
        let folder = out.join(FOLDER);
        files::create_folder(&folder)?;
        let file = File::create(folder.join(LOCK)).with_context(|| format!("cannot write in {}", out.display()))?;
        // Some network file systems have no locks at all, which is no reason to refuse them.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another conversion is writing to {}; wait for it to finish", out.display());
        }
        Ok(Lock { folder, _file: file })
    }

    /// Takes the package for ourselves, and clears out whatever is not a finished file under one of `keys`.
    pub fn open(out: &Path, keys: &[String]) -> Result<Self> {
        let (folder, is_new) = (out.join(FOLDER), !out.exists());
        let lock = Self::lock(out)?;
        for path in files::list(&folder)? {
            let name = files::name_of(&path);
            if name != LOCK && !keys.iter().any(|key| name.starts_with(key)) {
                fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        Ok(Self { folder, lock, is_new })
    }

    pub fn path(&self, key: &str) -> PathBuf {
        self.folder.join(key)
    }

    pub fn record(&self, key: &str, receipt: &Receipt) -> Result<()> {
        atomic::write(&self.path(key).with_extension("json"), serde_json::to_vec(receipt)?)
    }

    /// The receipt of a file that was finished earlier and is still intact.
    pub fn finished(&self, key: &str) -> Option<Receipt> {
        let receipt: Receipt = serde_json::from_slice(&fs::read(self.path(key).with_extension("json")).ok()?).ok()?;
        (files::sha256_of_file(&self.path(key)).ok()? == receipt.sha256).then_some(receipt)
    }

    /// Removes the folder, and the package's folder too if we made it and it is still empty. If a finished file is under
    /// one of the keys to `keep`, all stays for the next conversion to clear.
    pub fn discard(self, keep: &[String]) {
        if keep.iter().any(|key| self.path(key).exists()) {
            return;
        }
        drop(self.lock);
        // What cannot be removed now is cleared by the next conversion.
        let _ = fs::remove_dir_all(&self.folder);
        if self.is_new {
            let _ = fs::remove_dir(files::folder_of(&self.folder));
        }
    }
}
