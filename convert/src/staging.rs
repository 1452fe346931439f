//! The hidden folder in which a conversion's files wait until all are finished. If it is interrupted, the next one
//! finds them there.

use std::fs::{self};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use m3_files as files;
use m3_files::atomic;

use crate::encode::Receipt;

const FOLDER: &str = ".m3-staging";
const LOCK: &str = "lock";

/// Keeps other conversions out of a package. Its parts are dropped in this order.
pub type Lock = (files::Lock, RemovedIfEmpty);

pub struct RemovedIfEmpty(PathBuf);

impl Drop for RemovedIfEmpty {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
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
        let lock =
            files::Lock::take(folder.join(LOCK)).with_context(|| format!("cannot write in {}", out.display()))?;
        let busy = || format!("another conversion is writing to {}; wait for it to finish", out.display());
        Ok((lock.with_context(busy)?, RemovedIfEmpty(folder)))
    }

    /// Takes the package for ourselves, and clears out whatever is not a finished file under one of `keys`.
    pub fn open(out: &Path, keys: &[String]) -> Result<Self> {
        let (folder, is_new) = (out.join(FOLDER), !out.exists());
        let lock = Self::lock(out)?;
        for path in files::list(&folder)? {
            let name = files::name_of(&path);
            if name != LOCK && !keys.iter().any(|key| name.starts_with(key)) {
                files::remove(&path)?;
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
