//! Repositories on a Hugging Face hub, fetched into the standard cache and then read like any other folder.

pub(crate) mod adapter;
mod address;
mod cache;
mod catalogue;
mod choose;
mod client;
mod file;
mod locate;
mod reason;
mod retry;
mod settings;
mod snapshot;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use self::address::Address;
pub use self::cache::Cache;
pub use self::catalogue::{Published, ensure_runnable, find, require};
pub use self::locate::{Download, Found, Wanted, locate};
pub use self::snapshot::{Missing, Snapshot};
use crate::package::Sums;
use crate::source::higgs;
use crate::{Component, Event, Family, Listener};

const RELEASED_MODEL: &str = crate::Family::Music3.credit().repository;

/// A source on this machine.
pub struct Local {
    pub path: PathBuf,
    /// The variant to read, if the source is a package on the hub.
    pub variant: Option<String>,
}

/// The sources as local paths, or `None` if some are [`Missing::Report`]ed. If a repository publishes the variant
/// `preferred`, that is what is fetched.
pub fn localise(
    sources: &[PathBuf],
    preferred: Option<&str>,
    missing: Missing,
    listener: Listener,
) -> Result<Option<Vec<Local>>> {
    let localise = |source: &PathBuf| match address_of(source)? {
        Some(address) => {
            fetch_source(&address, preferred, missing, listener).with_context(|| format!("the hub model {address}"))
        }
        None => Ok(Some(Local { path: source.clone(), variant: None })),
    };
    let paths: Vec<_> = or_released(sources).iter().map(localise).collect::<Result<_>>()?;
    Ok(paths.into_iter().collect())
}

/// With no `sources`, the released model.
pub fn or_released(sources: &[PathBuf]) -> Vec<PathBuf> {
    if sources.is_empty() { vec![format!("hf://{RELEASED_MODEL}").into()] } else { sources.to_vec() }
}

/// Fails if `source` is neither a path that exists nor an address.
fn address_of(source: &Path) -> Result<Option<Address>> {
    let address = Address::parse(source)?;
    ensure!(
        address.is_some() || source.symlink_metadata().is_ok(),
        "{} does not exist; a source is a folder, a file, or a hub id such as hf://{RELEASED_MODEL}",
        source.display()
    );
    Ok(address)
}

/// Fails if any source is neither a path nor a hub id.
pub fn names_a_repository(sources: &[PathBuf]) -> Result<bool> {
    sources.iter().try_fold(sources.is_empty(), |found, source| Ok(address_of(source)?.is_some() || found))
}

/// The first of `sources` that is on the hub.
pub fn first_address(sources: &[PathBuf]) -> Option<Address> {
    sources.iter().find_map(|source| Address::parse(source).ok()?)
}

/// The folder of a package that is local or cached, and the variant that its address names, if any. Asks no hub.
pub fn cached(package: &Path) -> Result<Local> {
    let Some(address) = Address::parse(package)? else { return Ok(Local { path: package.into(), variant: None }) };
    let has_it = |snapshot: &Snapshot| {
        let variants = snapshot.variants(&mut |_| ()).unwrap_or_default();
        address.variant.as_deref().map_or(variants.first(), |name| find(&variants, name)).is_some()
    };
    let snapshot = Snapshot::cached(&address).into_iter().min_by_key(|snapshot| !has_it(snapshot));
    let snapshot = snapshot.with_context(|| format!("{address} is no local path, and has not been fetched"))?;
    Ok(Local { path: snapshot.folder, variant: address.variant })
}

/// The hashes of those of `names` that the cache knows, if `dir` is a snapshot in it.
pub fn sums(dir: &Path, names: &BTreeSet<String>) -> Option<Sums> {
    let known = cache::contents(dir).into_iter().filter(|file| names.contains(&file.name));
    let expected = |file: file::RemoteFile| Some((file.name.clone(), file.expected_sha256(&dir.join(&file.name))?));
    let sums = Sums(known.filter_map(expected).collect());
    (!sums.0.is_empty()).then_some(sums)
}

/// What a conversion reads of a repository.
enum Reading<'a> {
    Variant(Published),
    Checkpoint(Vec<&'a str>),
}

fn reading<'a>(snapshot: &'a Snapshot, preferred: Option<&str>, listener: Listener) -> Result<Reading<'a>> {
    let variants = snapshot.variants(listener)?;
    let named = snapshot.address.variant.as_deref().map(|name| require(&variants, name)).transpose()?;
    // Other projects' variants are brought to our specs' types, which is best done from unquantized files.
    let is_quantized = |variant: &Published| variant.dtype(Component::LanguageModel).is_none_or(|it| it.is_quantized());
    let preferred = preferred.filter(|_| snapshot.has_variant_files() || variants.iter().all(is_quantized));
    if let Some(variant) = named.or_else(|| find(&variants, preferred?)) {
        return Ok(Reading::Variant(variant.clone()));
    }
    let names = choose::checkpoint(&snapshot.files);
    let has_checkpoint = names.first().is_some_and(|name| !name.ends_with(".gguf"));
    let widest = variants.into_iter().filter(|_| !has_checkpoint).max_by_key(|variant| {
        let width = variant.dtype(Component::LanguageModel).map(|dtype| dtype.row_bytes(256));
        (variant.adapters.is_empty(), width, variant.bytes())
    });
    // Other models have files of Higgs Audio's names too, but not `higgs` in their own.
    let is_stranger = names.contains(&higgs::WEIGHTS) && snapshot.address.likely_family() != Family::Higgs;
    ensure!(
        widest.is_some() || !(names.is_empty() || is_stranger),
        "its {} files are not a layout of MiniMax Music 3 or Higgs Audio v3 that m3 knows",
        snapshot.files.len()
    );
    Ok(widest.map_or(Reading::Checkpoint(names), Reading::Variant))
}

fn fetch_source(
    address: &Address,
    preferred: Option<&str>,
    missing: Missing,
    listener: Listener,
) -> Result<Option<Local>> {
    // Whether a cached copy has what was asked for, if it can be read at all.
    let suffices = |cached: &Snapshot| match reading(cached, preferred, &mut |_| ()) {
        Ok(Reading::Variant(variant)) => {
            Some(address.variant.is_some() || preferred.is_some_and(|name| find(&[variant], name).is_some()))
        }
        Ok(Reading::Checkpoint(_)) => Some(true),
        // The offline error for a checkpoint names what it lacks.
        Err(_) => settings::is_offline().then_some(false),
    };
    let usable = Snapshot::cached(address).into_iter().filter_map(|cached| Some((suffices(&cached)?, cached)));
    let (suffices, cached) = usable.min_by_key(|(suffices, _)| !suffices).unzip();
    let snapshot = Snapshot::current(address, cached, suffices == Some(true), listener)?;
    if settings::is_offline() && snapshot.whole_variants().is_empty() {
        let found = crate::source::Found::search(std::slice::from_ref(&snapshot.folder))?;
        found.select_by(|_, offers| offers[0]).context("HF_HUB_OFFLINE is set, and the cached copy is not whole")?;
    }
    let (is_here, variant) = match reading(&snapshot, preferred, listener)? {
        Reading::Variant(variant) => {
            listener(Event::notice(format!("reading the variant {} of {address}", variant.name)));
            (snapshot.fetch_variant(&variant, missing, listener)?, Some(variant.name))
        }
        Reading::Checkpoint(names) => {
            // Higgs Audio v2 has files of the same names, and is better refused before its weights are fetched.
            if names.contains(&higgs::WEIGHTS) && missing == Missing::Fetch {
                snapshot.fetch(&["config.json"], missing, &mut |_| ())?;
                higgs::root_config(&snapshot.folder.join("config.json"))?;
            }
            (snapshot.fetch(&names, missing, listener)?, None)
        }
    };
    if is_here && missing == Missing::Fetch {
        snapshot.remember()?;
    }
    Ok(is_here.then_some(Local { path: snapshot.folder, variant }))
}
