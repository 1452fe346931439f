//! Takes a variant out of a package, or out of the hub's cache, with the files that only it uses.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, bail, ensure};
use m3_files as files;
use m3_files::atomic;
use m3_model::hub::{Address, Cache, Snapshot};
use m3_model::package::{self, LATEST, SUMS, Sums, Variant, open};
use m3_model::{Family, folders};

use crate::staging::Staging;

/// Displays as the summary that `m3-convert remove` prints.
#[derive(Debug)]
pub struct Removed {
    variant: String,
    place: String,
    bytes: u64,
    notes: Vec<String>,
}

impl fmt::Display for Removed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Removed the variant {} from {} ({})", self.variant, self.place, files::size(self.bytes))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "{note}"))
    }
}

/// `variant` is a name, or `OWNER/NAME:VARIANT` for a download. With no `dir`, it is the default package that has it.
pub fn remove(variant: &str, dir: Option<&Path>) -> Result<Removed> {
    if let Some(address) = Address::parse(Path::new(variant))? {
        ensure!(dir.is_none(), "{variant} is in the hub's cache, so leave out --out");
        return remove_cached(&address).with_context(|| format!("the cached copy of {address}"));
    }
    let defaults = Family::ALL.map(folders::package);
    let holders = Vec::from_iter(defaults.iter().filter(|dir| Variant::names(dir).iter().any(|name| name == variant)));
    match (dir, &holders[..]) {
        (Some(dir), _) => remove_local(dir, variant),
        (None, [first, second]) => {
            bail!("both {} and {} have a variant {variant}; say which with --out", first.display(), second.display())
        }
        (None, holders) => remove_local(holders.first().copied().unwrap_or(&defaults[0]), variant),
    }
}

fn remove_local(dir: &Path, name: &str) -> Result<Removed> {
    let names = Variant::names(dir);
    ensure!(!names.is_empty(), "{} has no variants that m3-convert wrote; `m3-convert list` shows them", dir.display());
    open::ensure_known(dir, name, &names)?;
    let _lock = Staging::lock(dir)?;

    let others = Vec::from_iter(Variant::names(dir).into_iter().filter(|other| other != name));
    let mut sums = Sums::of(dir)?;
    let mut doomed = BTreeSet::new();
    // A variant file that cannot be read names no files, and goes alone.
    if let Ok(variant) = Variant::read(dir, name) {
        doomed.extend(variant.files().map(String::from));
        if others.is_empty() {
            doomed.extend(package::sidecar_names(variant.family()).into_iter().chain(package::LEGAL.map(String::from)));
        }
        for other in &others {
            let other =
                Variant::read(dir, other).with_context(|| format!("mend or remove the variant {other} first"))?;
            doomed.retain(|file| other.files().all(|used| used != file));
        }
    }
    // Only what SHA256SUMS lists is known to be ours.
    let (doomed, mut kept): (Vec<_>, Vec<_>) = doomed.into_iter().partition(|file| sums.0.contains_key(file));
    kept.retain(|file| file.ends_with(".gguf") && dir.join(file).exists());
    let mut notes = Vec::from_iter(kept.iter().map(|file| format!("{file} stays, since {SUMS} does not list it")));

    // The variant file goes first, so that an interruption leaves spare files and never a broken variant.
    let mut bytes = 0;
    for file in [Variant::file_name(name)].into_iter().chain(doomed) {
        let path = files::inside(dir, &file)?;
        bytes += path.metadata().map_or(0, |metadata| metadata.len());
        files::remove(&path)?;
        sums.0.remove(&file);
    }

    let age = |other: &&String| dir.join(Variant::file_name(other)).metadata().and_then(|it| it.modified()).ok();
    let was_default = open::latest(dir).is_none_or(|latest| latest == name);
    let new_default = others.iter().max_by_key(age).filter(|_| was_default).cloned();
    if let Some(latest) = &new_default {
        let text = format!("{latest}\n");
        atomic::write(&dir.join(LATEST), &text)?;
        notes.push(format!("The default variant is now {latest}"));
    } else if others.is_empty() {
        files::remove(&dir.join(LATEST))?;
        // Those that hold anything else stay.
        ["variants", "config", "tokenizer"].iter().for_each(|folder| drop(fs::remove_dir(dir.join(folder))));
    }
    if sums.0.is_empty() { files::remove(&dir.join(SUMS)) } else { atomic::write(&dir.join(SUMS), sums.render()) }?;
    Ok(Removed { variant: name.into(), place: dir.display().to_string(), bytes, notes })
}

/// From every commit that has it, since they share their blobs.
fn remove_cached(address: &Address) -> Result<Removed> {
    let wanted = address.variant.as_deref().with_context(|| format!("name a variant, as in {address}:q4_0"))?;
    let snapshots = Snapshot::all_cached(address);
    let variants = snapshots.iter().flat_map(|snapshot| snapshot.variants(&mut |_| ()).unwrap_or_default());
    let names = Vec::from_iter(BTreeSet::from_iter(variants.map(|variant| variant.name)));
    let Some(name) = names.iter().find(|name| name.eq_ignore_ascii_case(wanted)).cloned() else {
        let (folder, names) =
            (Cache::of(&address.id).folder, if names.is_empty() { "none".into() } else { names.join(", ") });
        ensure!(folder.exists(), "there is none");
        bail!(
            "it has no variant `{wanted}`; it has {names}. To be rid of unfinished downloads too, delete {}",
            folder.display()
        )
    };
    let mut freed = BTreeSet::<(PathBuf, u64)>::new();
    for snapshot in snapshots {
        let (named, others): (Vec<_>, Vec<_>) =
            snapshot.variants(&mut |_| ())?.into_iter().partition(|it| it.name == name);
        snapshot.remove(&Variant::file_name(&name))?;
        for file in named.iter().flat_map(|variant| variant.distinct_files()) {
            if others.iter().flat_map(|other| other.files.values()).all(|used| used.name != file.name) {
                freed.insert((snapshot.folder.join(&file.name).canonicalize()?, file.size));
                snapshot.remove(&file.name)?;
            }
        }
    }
    let (left, gone): (Vec<_>, Vec<_>) = freed.into_iter().partition(|(path, _)| path.exists());
    let [left, bytes] = [left, gone].map(|files| files.iter().map(|(_, bytes)| bytes).sum());
    let shared = format!("{} stay, which the cache shares; `hf cache prune` frees what is unused", files::size(left));
    let notes = Vec::from_iter((left > 0).then_some(shared));
    Ok(Removed { variant: name, place: format!("the cached copy of {address}"), bytes, notes })
}
