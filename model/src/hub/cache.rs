//! One repository's place in the standard Hugging Face cache, laid out as `huggingface_hub` does, so that each tool
//! finds what the other fetched.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use m3_files as files;
use m3_files::atomic;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::file::{HashKind, RemoteFile};
use super::settings;

const PREFIX: &str = "models--";

/// What the hub listed when m3 fetched from a commit. A snapshot's folder holds only the part that some tool wanted.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    /// What the commit was fetched as.
    pub revision: String,
    pub files: Vec<RemoteFile>,
}

#[derive(Clone)]
pub struct Cache {
    pub folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(id: &str) -> Self {
        Self::under(&settings::cache_root(), id)
    }

    pub fn under(root: &Path, id: &str) -> Self {
        let name = format!("{PREFIX}{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The repositories that the cache has something of.
    pub fn ids() -> Vec<String> {
        let folders = files::list(&settings::cache_root()).unwrap_or_default();
        folders.iter().filter_map(|path| Some(files::name_of(path).strip_prefix(PREFIX)?.replace("--", "/"))).collect()
    }

    pub fn snapshot(&self, commit: &str) -> Result<PathBuf> {
        files::inside(&self.folder, &format!("snapshots/{commit}"))
    }

    pub fn snapshots(&self) -> Vec<PathBuf> {
        files::list(&self.folder.join("snapshots")).unwrap_or_default()
    }

    /// The snapshot that a revision last led to, if it is here.
    pub fn last_snapshot(&self, revision: &str) -> Option<PathBuf> {
        let commit = files::inside(&self.folder, &format!("refs/{revision}")).and_then(|path| files::read_text(&path));
        self.snapshot(commit.as_deref().unwrap_or(revision).trim()).ok().filter(|snapshot| snapshot.is_dir())
    }

    fn listing_file(&self, commit: &str) -> PathBuf {
        self.folder.join(format!(".m3/listing-v1-{commit}.json"))
    }

    pub fn listing(&self, commit: &str) -> Option<Listing> {
        serde_json::from_value(files::read_json(&self.listing_file(commit)).ok()?).ok()
    }

    pub fn remember(&self, listing: &Listing, commit: &str) -> Result<()> {
        files::create_folder(files::folder_of(&self.listing_file(commit)))?;
        atomic::write(&self.listing_file(commit), serde_json::to_vec(listing)?)?;
        let revision = &listing.revision;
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

    /// Without symbolic links, as on most Windows accounts, snapshots hold the files themselves and there are no
    /// blobs. This makes a file's blob from an earlier commit's copy, if there is one.
    pub fn adopt(&self, file: &RemoteFile) -> Result<()> {
        let blob = self.blob(file.blob()?);
        for snapshot in self.snapshots().iter().filter(|_| !blob.exists()) {
            let copy = files::inside(snapshot, &file.name)?;
            let is_candidate = copy.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() == file.size);
            if is_candidate && file.matches(&copy)? {
                files::create_folder(files::folder_of(&blob))?;
                let partial = self.partial(file.blob()?);
                let _ = fs::remove_file(&partial);
                let adopted = fs::hard_link(&copy, &partial).or_else(|_| fs::copy(&copy, &partial).map(drop));
                let adopted = adopted.and_then(|()| fs::rename(&partial, &blob));
                return adopted.with_context(|| format!("cannot write {}", blob.display()));
            }
        }
        Ok(())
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
        fs::rename(self.blob(hash), &path).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Takes a file out of a snapshot, and its blob with it unless something else leads there.
    pub fn unlink(&self, snapshot: &Path, file: &RemoteFile) -> Result<()> {
        files::remove(&files::inside(snapshot, &file.name)?)?;
        let is_used = self.snapshots().iter().flat_map(|other| contents(other)).any(|other| other.hash == file.hash);
        file.hash.iter().filter(|_| !is_used).try_for_each(|hash| files::remove(&self.blob(hash)))
    }
}

/// The files that a snapshot has. The hash of each is the name of the blob that it links to, if it is a link.
pub fn contents(snapshot: &Path) -> Vec<RemoteFile> {
    let describe = |entry: walkdir::DirEntry| {
        let size = entry.path().metadata().ok().filter(|metadata| metadata.is_file())?.len();
        let name = entry.path().strip_prefix(snapshot).ok()?.to_str()?.replace('\\', "/");
        let hash = entry.path().read_link().ok().map(|blob| files::name_of(&blob));
        let kind = HashKind::of_blob(hash.as_deref().unwrap_or_default(), size, &files::name_of(snapshot));
        Some(RemoteFile { name, size, hash, kind })
    };
    WalkDir::new(snapshot).sort_by_file_name().into_iter().flatten().filter_map(describe).collect()
}
