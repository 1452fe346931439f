//! One commit of a repository: its list of files, and the folder in the cache that those which are fetched go to.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use m3_files as files;

use super::address::Address;
use super::cache::{self, Cache, Listing};
use super::client::Client;
use super::file::RemoteFile;
use super::retry::Transient;
use super::settings;
use crate::{Event, Listener};

/// What to do about files that are not in the cache.
#[derive(Clone, Copy, PartialEq)]
pub enum Missing {
    Fetch,
    /// Say how much they are, and leave them.
    Report,
}

pub struct Snapshot {
    pub address: Address,
    pub folder: PathBuf,
    pub files: Vec<RemoteFile>,
    cache: Cache,
    /// With none, `files` are those that the cache has.
    client: Option<Client>,
    /// Of a cached snapshot, if it was m3 that fetched it.
    listing: Option<Listing>,
}

impl Snapshot {
    /// What the cache has of a revision, without asking the hub: where it last led, then the commits that m3 fetched
    /// as that revision before, the latest first. Other tools move a revision on without bringing our files along.
    pub fn cached(address: &Address) -> Vec<Self> {
        let last = Cache::of(&address.id).last_snapshot(address.revision());
        let is_last = |snapshot: &Self| Some(&snapshot.folder) == last.as_ref();
        let mut snapshots = Self::all_cached(address);
        snapshots.retain(|snapshot| is_last(snapshot) || snapshot.fetched_as() == Some(address.revision()));
        snapshots.sort_by_key(|snapshot| !is_last(snapshot));
        snapshots
    }

    /// Every commit that the cache has something of, the latest first.
    pub fn all_cached(address: &Address) -> Vec<Self> {
        let cache = Cache::of(&address.id);
        let mut folders = cache.snapshots();
        folders.sort_by_cached_key(|folder| Reverse(folder.metadata().and_then(|it| it.modified()).ok()));
        let local = |folder: PathBuf| Self {
            address: address.clone(),
            files: cache::contents(&folder),
            listing: cache.listing(&files::name_of(&folder)),
            folder,
            cache: cache.clone(),
            client: None,
        };
        folders.into_iter().map(local).collect()
    }

    /// What the hub has now. If it cannot be asked, `fallback` will do, but an outage is waited out first unless the
    /// fallback `suffices`.
    pub fn current(address: &Address, fallback: Option<Self>, suffices: bool, listener: Listener) -> Result<Self> {
        let cache = Cache::of(&address.id);
        if settings::is_offline() {
            let folder = cache.folder.display();
            return fallback.with_context(|| format!("HF_HUB_OFFLINE is set, and {folder} does not have it whole"));
        }
        match (Self::listed(address, cache, !suffices, listener), fallback) {
            (Err(error), Some(cached)) if error.is::<Transient>() => {
                listener(Event::notice(format!("{error:#}; using the cached copy of {address}")));
                Ok(cached)
            }
            (listed, _) => listed.context("it is no local path, and looking it up failed"),
        }
    }

    fn listed(address: &Address, cache: Cache, is_needed: bool, listener: Listener) -> Result<Self> {
        let client = Client::from_environment();
        let (commit, files) = client.list(address, is_needed, listener)?;
        let folder = cache.snapshot(&commit)?;
        Ok(Self { address: address.clone(), folder, files, cache, client: Some(client), listing: None })
    }

    pub fn fetched_as(&self) -> Option<&str> {
        self.listing.as_ref().map(|listing| listing.revision.as_str())
    }

    /// All of the commit's files, as far as they are known.
    pub fn listed_files(&self) -> &[RemoteFile] {
        self.listing.as_ref().map_or(&self.files, |listing| &listing.files)
    }

    pub fn is_cached(&self) -> bool {
        self.client.is_none()
    }

    pub fn file(&self, name: &str) -> Option<&RemoteFile> {
        self.files.iter().find(|file| file.name == name)
    }

    fn has(&self, file: &RemoteFile) -> Result<bool> {
        Ok(len_of(&files::inside(&self.folder, &file.name)?) == Some(file.size))
    }

    /// A small file's text, if it is listed. It does not enter the snapshot, where it would stand for a variant.
    pub fn text(&self, name: &str, listener: Listener) -> Result<Option<String>> {
        let Some(file) = self.file(name) else { return Ok(None) };
        let mut read = || {
            if self.has(file)? {
                return files::read_text(&files::inside(&self.folder, name)?);
            }
            files::ensure_text_size(file.size)?;
            let _lock = self.cache.lock(file.blob()?)?;
            files::read_text(&self.download(file, listener)?)
        };
        read().map(Some).with_context(|| format!("cannot fetch {name}"))
    }

    /// What is left to fetch of some files.
    pub fn missing_bytes<'a>(&self, files: impl Iterator<Item = &'a RemoteFile>) -> Result<u64> {
        let mut bytes = 0u64;
        for file in files {
            if !self.has(file)? && len_of(&self.cache.blob(file.blob()?)) != Some(file.size) {
                let arrived = len_of(&self.cache.partial(file.blob()?)).unwrap_or(0);
                bytes = bytes.saturating_add(file.size.saturating_sub(arrived));
            }
        }
        Ok(bytes)
    }

    /// Brings files into the snapshot, the largest last. Returns whether all are there.
    pub fn fetch(&self, names: &[&str], missing: Missing, listener: Listener) -> Result<bool> {
        let mut absent = Vec::new();
        for file in self.files.iter().filter(|file| names.contains(&file.name.as_str())) {
            if !self.has(file)? {
                absent.push(file);
            }
        }
        absent.sort_by_key(|file| file.size);

        let (mut count, mut bytes) = (0, 0u64);
        for file in &absent {
            let hash = file.blob()?;
            if missing == Missing::Fetch {
                let _lock = self.cache.lock(hash)?;
                self.cache.adopt(file)?;
            }
            if len_of(&self.cache.blob(hash)) != Some(file.size) {
                count += 1;
                bytes = bytes.saturating_add(file.size.saturating_sub(len_of(&self.cache.partial(hash)).unwrap_or(0)));
            }
        }
        if count > 0 {
            let verb = if missing == Missing::Fetch { "fetching" } else { "would fetch" };
            let (size, folder) = (files::size(bytes), self.cache.folder.display());
            listener(Event::notice(format!("{verb} {size} of {} ({count} files) into {folder}", self.address.id)));
            if missing == Missing::Report {
                return Ok(false);
            }
            files::ensure_space(&self.cache.folder, bytes, "point HF_HOME at another disk")?;
            listener(Event::Begin { task: "Fetching", bytes });
        }
        for file in absent {
            self.bring(file, listener)
                .with_context(|| format!("cannot fetch {} (what has arrived is kept for the next run)", file.name))?;
        }
        Ok(true)
    }

    fn bring(&self, file: &RemoteFile, listener: Listener) -> Result<()> {
        let _lock = self.cache.lock(file.blob()?)?;
        // Another process may have brought it while we waited.
        if !self.has(file)? {
            self.download(file, listener)?;
            self.cache.link(file.blob()?, &self.folder, &file.name)?;
        }
        Ok(())
    }

    /// Returns the file's blob, whose lock the caller holds.
    fn download(&self, file: &RemoteFile, listener: Listener) -> Result<PathBuf> {
        let (blob, partial) = (self.cache.blob(file.blob()?), self.cache.partial(file.blob()?));
        if len_of(&blob) != Some(file.size) {
            files::create_folder(files::folder_of(&blob))?;
            let client = self.client.as_ref().context("it has left the cache")?;
            client.download(&self.address.id, &files::name_of(&self.folder), file, &partial, listener)?;
            fs::rename(&partial, &blob).with_context(|| format!("cannot write {}", blob.display()))?;
        }
        Ok(blob)
    }

    /// Makes this what the revision means when the hub is not asked. Files that the last snapshot had, and that have
    /// not changed, come along, so that variants which were fetched earlier stay at hand.
    pub fn remember(&self) -> Result<()> {
        if self.is_cached() {
            return Ok(());
        }
        let last = self.cache.last_snapshot(self.address.revision()).filter(|last| *last != self.folder);
        for old in last.iter().flat_map(|last| cache::contents(last)) {
            if let Some(file) = self.file(&old.name).filter(|file| file.hash.is_some() && file.hash == old.hash)
                && !self.has(file)?
            {
                self.cache.link(file.blob()?, &self.folder, &file.name)?;
            }
        }
        let listing = Listing { revision: self.address.revision().into(), files: self.files.clone() };
        self.cache.remember(&listing, &files::name_of(&self.folder))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        self.file(name).map_or(Ok(()), |file| self.cache.unlink(&self.folder, file))
    }
}

fn len_of(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs the network"]
    fn the_real_hub_is_listed_downloaded_resumed_and_checked() {
        const WEIGHTS: &str = "model.safetensors";
        /// As the model's page on the hub gives it.
        const SHA256: &str = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c";
        const LEFT: u64 = 3_000_001;
        let root = tempfile::tempdir().unwrap();
        let address = Address::parse(Path::new("hf://HuggingFaceTB/SmolLM2-135M-Instruct")).unwrap().unwrap();
        let cache = Cache::under(root.path(), &address.id);
        let snapshot = Snapshot::listed(&address, cache.clone(), true, &mut |_| ()).unwrap();
        let fetch = |names: &[&str]| {
            let mut arrived = 0;
            let mut count = |event| {
                if let Event::Advance { bytes, .. } = event {
                    arrived += bytes;
                }
            };
            assert!(snapshot.fetch(names, Missing::Fetch, &mut count).unwrap());
            arrived
        };
        let interrupt = |name: &str, left: u64| {
            let file = snapshot.file(name).unwrap();
            let partial = cache.partial(file.blob().unwrap());
            fs::rename(snapshot.folder.join(name).canonicalize().unwrap(), &partial).unwrap();
            fs::File::options().write(true).open(&partial).unwrap().set_len(file.size - left).unwrap();
            partial
        };

        assert_eq!(fetch(&[WEIGHTS]), 269_060_552);
        interrupt(WEIGHTS, LEFT);
        assert_eq!(fetch(&[WEIGHTS]), LEFT);
        assert_eq!(files::sha256_of_file(&snapshot.folder.join(WEIGHTS)).unwrap(), SHA256);

        // A small file is checked by its Git object id, and a wrong start is not built upon.
        fetch(&["config.json"]);
        fs::write(interrupt("config.json", 1), "wrong").unwrap();
        fetch(&["config.json"]);
        assert_eq!(files::read_json(&snapshot.folder.join("config.json")).unwrap()["hidden_size"], 576);
    }
}
