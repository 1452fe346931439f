//! Sources on a Hugging Face hub, fetched into the standard cache and then read like any other folder.

mod cache;
mod choose;
mod client;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use m3_quant::Family;
use serde_json::Value;

use self::cache::Cache;
use self::client::{Client, Transient};
use crate::options::{Event, Listener};
use crate::source::{Found, has_weight_extension};
use crate::{files, higgs};

const RELEASED_MODEL: &str = "MiniMaxAI/MiniMax-Music3";

/// What to do about files that are not in the cache.
#[derive(Clone, Copy, PartialEq)]
pub enum Missing {
    Fetch,
    /// Say how much they are, and leave them.
    Report,
}

/// The sources as local paths, or `None` if some are [`Missing::Report`]ed.
pub fn localise(sources: &[PathBuf], missing: Missing, listener: Listener) -> Result<Option<Vec<PathBuf>>> {
    let default = [PathBuf::from(format!("hf://{RELEASED_MODEL}"))];
    let sources = if sources.is_empty() { &default } else { sources };
    let localise = |source: &PathBuf| match Repository::parse(source)? {
        Some(repository) => {
            repository.snapshot(missing, listener).with_context(|| format!("the hub model {}", repository.id))
        }
        None => Ok(Some(source.clone())),
    };
    let paths: Vec<_> = sources.iter().map(localise).collect::<Result<_>>()?;
    Ok(paths.into_iter().collect())
}

/// Fails if any source is neither a path nor a hub id.
pub fn names_a_repository(sources: &[PathBuf]) -> Result<bool> {
    sources.iter().try_fold(sources.is_empty(), |found, source| Ok(Repository::parse(source)?.is_some() || found))
}

/// The family of the first hub id among `sources`. Until its files are here, only its name tells.
pub fn family(sources: &[PathBuf]) -> Option<Family> {
    sources.iter().find_map(|source| Some(Repository::parse(source).ok()??.family()))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

struct Repository {
    id: String,
    revision: String,
}

struct RemoteFile {
    name: String,
    size: u64,
    /// In hex. It is also the name of the file's blob.
    hash: String,
}

impl Repository {
    /// `[hf://]OWNER/NAME[@REVISION]`, or `None` for a path that exists.
    fn parse(source: &Path) -> Result<Option<Self>> {
        if source.symlink_metadata().is_ok() {
            return Ok(None);
        }
        let text = source.to_string_lossy();
        let forced = text.strip_prefix("hf://");
        let (id, revision) = forced.unwrap_or(&text).split_once('@').unwrap_or((forced.unwrap_or(&text), "main"));
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let is_id = id.split_once('/').is_some_and(|(owner, name)| {
            let looks_local = Path::new(owner).exists() || has_weight_extension(source);
            is_word(owner) && is_word(name) && revision.split('/').all(is_word) && (forced.is_some() || !looks_local)
        });
        ensure!(
            is_id,
            "{text} does not exist; a source is a folder, a file, or a hub id such as hf://{RELEASED_MODEL}"
        );
        Ok(Some(Self { id: id.into(), revision: revision.into() }))
    }

    fn family(&self) -> Family {
        if self.id.to_lowercase().contains("higgs") { Family::Higgs } else { Family::Music3 }
    }

    fn snapshot(&self, missing: Missing, listener: Listener) -> Result<Option<PathBuf>> {
        let cache = Cache::of(self);
        let cached = cache.last_snapshot(&self.revision);
        if variable("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
        {
            let cached = cached
                .with_context(|| format!("HF_HUB_OFFLINE is set, and it is not in {}", cache.folder.display()))?;
            Found::search(std::slice::from_ref(&cached))?
                .select_by(|_, offers| offers[0])
                .context("HF_HUB_OFFLINE is set, and the cached copy is not whole")?;
            return Ok(Some(cached));
        }
        let client = Client::from_environment();
        let path = format!("api/models/{}/revision/{}?blobs=true", self.id, escape(&self.revision));
        let info = match client.json(&path, listener) {
            Err(error) if error.is::<Transient>() && cached.is_some() => {
                listener(Event::Notice(format!("{error:#}; using the cached copy of {}", self.id)));
                return Ok(cached);
            }
            info => info.context("it is no local path, and looking it up failed")?,
        };
        let commit = info["sha"].as_str().filter(|commit| is_hash(commit)).context("the hub names no commit")?;
        let snapshot = cache.snapshot(commit)?;
        let (needed, mut absent) = (needed_files(&info, self.family())?, Vec::new());
        for file in &needed {
            if len_of(&files::inside(&snapshot, &file.name)?) != Some(file.size) {
                absent.push(file);
            }
        }

        let held =
            |file: &RemoteFile| len_of(&cache.blob(&file.hash)).or(len_of(&cache.partial(&file.hash))).unwrap_or(0);
        let bytes = absent.iter().map(|file| file.size.saturating_sub(held(file))).fold(0, u64::saturating_add);
        if !absent.is_empty() {
            let (verb, size) = (if missing == Missing::Fetch { "fetching" } else { "would fetch" }, files::size(bytes));
            let (count, folder) = (absent.len(), cache.folder.display());
            listener(Event::Notice(format!("{verb} {size} of {} ({count} files) into {folder}", self.id)));
            if missing == Missing::Report {
                return Ok(None);
            }
            files::ensure_space(&cache.folder, bytes, "point HF_HOME at another disk")?;
            listener(Event::Begin { task: "Fetching", bytes });
        }
        // Small files first, so that a refusal comes before the long wait.
        absent.sort_by_key(|file| file.size);
        for file in absent {
            // Higgs Audio v2 has files of the same names.
            if file.name == higgs::WEIGHTS {
                higgs::root_config(&snapshot.join("config.json"))?;
            }
            let escaped: Vec<_> = file.name.split('/').map(escape).collect();
            let path = format!("{}/resolve/{commit}/{}", self.id, escaped.join("/"));
            fetch(&client, &cache, &path, file, listener)
                .and_then(|()| cache.link(&file.hash, &snapshot, &file.name))
                .with_context(|| format!("cannot fetch {} (what has arrived is kept for the next run)", file.name))?;
        }
        if missing == Missing::Fetch {
            cache.remember(&self.revision, commit)?;
        }
        Ok(Some(snapshot))
    }
}

fn fetch(client: &Client, cache: &Cache, path: &str, file: &RemoteFile, listener: Listener) -> Result<()> {
    let _lock = cache.lock(&file.hash)?;
    let (blob, partial) = (cache.blob(&file.hash), cache.partial(&file.hash));
    if len_of(&blob) != Some(file.size) {
        files::create_folder(files::folder_of(&blob))?;
        client.download(path, file, &partial, listener)?;
        fs::rename(&partial, &blob).with_context(|| format!("cannot write {}", blob.display()))?;
    }
    Ok(())
}

fn needed_files(info: &Value, family: Family) -> Result<Vec<RemoteFile>> {
    let siblings = || info["siblings"].as_array().into_iter().flatten();
    let size = |entry: &Value| entry["lfs"]["size"].as_u64().or(entry["size"].as_u64());
    let listing: Vec<_> =
        siblings().filter_map(|entry| Some((entry["rfilename"].as_str()?, size(entry).unwrap_or(0)))).collect();
    // A name may mislead, so Music 3's layouts are tried in any case.
    let mut names = choose::needed(&listing);
    if names.is_empty() && family == Family::Higgs {
        names = choose::needed_for_higgs(&listing);
    }
    ensure!(
        !names.is_empty(),
        "its {} files are not a layout of MiniMax Music 3 or Higgs Audio v3 that m3 knows",
        listing.len()
    );
    let describe = |entry: &Value| {
        let name = entry["rfilename"].as_str().unwrap_or_default();
        match (size(entry), entry["lfs"]["sha256"].as_str().or(entry["blobId"].as_str())) {
            (Some(size), Some(hash)) if is_hash(hash) => {
                Ok(RemoteFile { name: name.into(), size, hash: hash.to_lowercase() })
            }
            _ => bail!("the hub lists no size and hash for {name}; fetch it with `hf download`, and give that folder"),
        }
    };
    siblings().filter(|entry| names.iter().any(|name| entry["rfilename"] == *name)).map(describe).collect()
}

fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn len_of(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.len())
}

/// Percent-encodes one segment of a URL's path.
fn escape(segment: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
        true => char::from(byte).into(),
        false => format!("%{byte:02X}"),
    };
    segment.bytes().map(escape).collect()
}
