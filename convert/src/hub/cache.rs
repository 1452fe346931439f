//! One repository's place in the standard Hugging Face cache, laid out as `huggingface_hub` does, so that each tool
//! finds what the other fetched.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use m3_quant::atomic;

use super::{Repository, variable};
use crate::files;

/// `HF_HOME`, or its default.
pub fn home() -> PathBuf {
    let cache =
        || variable("XDG_CACHE_HOME").map_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache"), expand);
    variable("HF_HOME").map_or_else(|| cache().join("huggingface"), expand)
}

fn expand(path: String) -> PathBuf {
    path.strip_prefix("~/")
        .zip(std::env::home_dir())
        .map_or_else(|| path.clone().into(), |(rest, home)| home.join(rest))
}

pub struct Cache {
    pub folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(repository: &Repository) -> Self {
        let root = variable("HF_HUB_CACHE")
            .or_else(|| variable("HUGGINGFACE_HUB_CACHE"))
            .map_or_else(|| home().join("hub"), expand);
        let name = format!("models--{}", repository.id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> Result<PathBuf> {
        files::inside(&self.folder, &format!("snapshots/{commit}"))
    }

    /// The snapshot that a revision last led to, if it is here.
    pub fn last_snapshot(&self, revision: &str) -> Option<PathBuf> {
        let commit = files::inside(&self.folder, &format!("refs/{revision}")).and_then(|path| files::read_text(&path));
        self.snapshot(commit.as_deref().unwrap_or(revision).trim()).ok().filter(|snapshot| snapshot.is_dir())
    }

    pub fn remember(&self, revision: &str, commit: &str) -> Result<()> {
        let path = files::inside(&self.folder, &format!("refs/{revision}"))?;
        if revision == commit || files::read_text(&path).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        files::create_folder(files::folder_of(&path))?;
        atomic::write(&path, commit)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    pub fn partial(&self, hash: &str) -> PathBuf {
        self.blob(hash).with_extension("incomplete")
    }

    /// Waits for any other process that is fetching this blob, then keeps them out until the result is dropped.
    pub fn lock(&self, hash: &str) -> Result<File> {
        files::create_folder(&self.locks)?;
        let path = self.locks.join(format!("{hash}.lock"));
        let lock = File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        // Some network file systems have no locks; the hash check still guards the result.
        let _ = lock.lock();
        Ok(lock)
    }

    /// Makes a blob appear as `name` in a snapshot.
    pub fn link(&self, hash: &str, snapshot: &Path, name: &str) -> Result<()> {
        let path = files::inside(snapshot, name)?;
        files::create_folder(files::folder_of(&path))?;
        // Whatever is there is a broken link or a cut file.
        let _ = fs::remove_file(&path);
        #[cfg(unix)]
        if std::os::unix::fs::symlink(format!("{}blobs/{hash}", "../".repeat(2 + name.matches('/').count())), &path)
            .is_ok()
        {
            return Ok(());
        }
        // Without symbolic links, as on most Windows accounts, the snapshot holds the file itself.
        fs::rename(self.blob(hash), &path).with_context(|| format!("cannot write {}", path.display()))
    }
}
