//! An adapter on the hub: `OWNER/NAME[@REVISION][:WORDS]`, where the words pick one of several, or a link to its file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use percent_encoding::percent_decode_str;

use super::{Address, Missing, Snapshot};
use crate::Listener;
use crate::lora::{self, CONFIG_FILE};

/// None for a local path.
fn address_of(path: &Path) -> Result<Option<Address>> {
    let text = path.to_string_lossy();
    let link = text.split(['?', '#']).next().filter(|link| link.contains("://") && lora::is_adapter(link));
    let file = link.and_then(|link| link.split_once("/blob/").or(link.split_once("/resolve/"))?.1.split_once('/'));
    let file = file.map(|(_, file)| percent_decode_str(file).decode_utf8_lossy().into_owned());
    Ok(Address::parse(path)?.map(|address| Address { variant: file.or(address.variant), ..address }))
}

/// The name of the file that a snapshot's address asks for.
fn choose(snapshot: &Snapshot) -> Result<String> {
    let Address { id, variant, .. } = &snapshot.address;
    // Whole words, or `male` would find `female` too.
    let words = |text: &str| format!(" {} ", text.to_lowercase().replace(['/', '_', '-', '.'], " "));
    let mut names = Vec::from_iter(snapshot.listed_files().iter().map(|file| file.name.clone()));
    names.retain(|name| lora::is_adapter(name));
    let cure = format!("name one as {id}:WORDS, with words of its path");
    let Some(wanted) = variant else { return lora::choose(&names, &cure).map(Into::into) };
    if names.contains(wanted) {
        return Ok(wanted.clone());
    }
    let found = Vec::from_iter(names.iter().filter(|name| words(name).contains(&words(wanted))).cloned());
    anyhow::ensure!(!found.is_empty(), "no adapter has {wanted} in its path; {cure}: {}", names.join(", "));
    lora::choose(&found, &cure).map(Into::into)
}

fn in_cache(address: &Address) -> Option<PathBuf> {
    let file = |snapshot: &Snapshot| m3_files::inside(&snapshot.folder, &choose(snapshot).ok()?).ok();
    // Only m3 is sure to have fetched the config too.
    let snapshots = Snapshot::cached(address).into_iter().filter(|snapshot| snapshot.fetched_as().is_some());
    snapshots.filter_map(|snapshot| file(&snapshot)).find(|file| file.is_file())
}

/// The adapter's file in the cache. None if `path` is not on the hub.
pub fn cached(path: &Path) -> Result<Option<PathBuf>> {
    let missing = || format!("the adapter {}: it is no local path, and has not been fetched", path.display());
    address_of(path)?.map(|address| in_cache(&address).with_context(missing)).transpose()
}

/// Fetches the adapter's file, and the files beside it that belong to it. Does nothing if `path` is not on the hub.
pub fn fetch(path: &Path, listener: Listener) -> Result<()> {
    let Some(address) = address_of(path)?.filter(|address| in_cache(address).is_none()) else { return Ok(()) };
    let mut fetch = || {
        let snapshot = Snapshot::current(&address, None, false, listener)?;
        let name = choose(&snapshot)?;
        let folder = &name[..name.rfind('/').map_or(0, |at| at + 1)];
        let beside = [format!("{folder}{CONFIG_FILE}"), format!("{name}.json"), name.replace(".safetensors", ".json")];
        let names = snapshot.files.iter().map(|file| file.name.as_str());
        let needed = names.filter(|&name| beside.iter().any(|it| it == name) || lora::is_starting_factors(name));
        // The adapter comes last, so that it is never there without them.
        snapshot.fetch(&Vec::from_iter(needed), Missing::Fetch, listener)?;
        snapshot.fetch(&[&name], Missing::Fetch, listener)?;
        snapshot.remember()
    };
    fetch().with_context(|| format!("the hub adapter {address}"))
}
