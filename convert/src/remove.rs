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

use crate::options::Layout;
use crate::record::Record;
use crate::staging::Staging;

/// Ends the name of the note of a removal that is under way.
const NOTE: &str = ".removing";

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
    let has_it = |dir: &&PathBuf| {
        Variant::names(dir).iter().any(|name| name == variant)
            || half_removed(dir).contains(&Variant::file_name(variant))
    };
    let holders = Vec::from_iter(defaults.iter().filter(has_it));
    match (dir, &holders[..]) {
        (Some(dir), _) => remove_local(dir, variant),
        (None, [first, second]) => {
            bail!("both {} and {} have a variant {variant}; say which with --out", first.display(), second.display())
        }
        (None, holders) => remove_local(holders.first().copied().unwrap_or(&defaults[0]), variant),
    }
}

/// A removal takes several steps. A note lists its files first, so that the package opens and verifies at every step, and
/// the same command finishes it.
fn remove_local(dir: &Path, name: &str) -> Result<Removed> {
    let note = files::inside(dir, &format!("variants/.{name}{NOTE}"))?;
    let names = Variant::names(dir);
    if !note.exists() {
        let stands_alone = Record::read(dir, name).is_ok_and(|record| record.layout != Layout::M3);
        ensure!(
            !stands_alone,
            "{} has another runtime's layout; convert what you want into a new folder",
            dir.display()
        );
        ensure!(
            !names.is_empty(),
            "{} has no variants that m3-convert wrote; `m3-convert list` shows them",
            dir.display()
        );
        open::ensure_known(dir, name, &names)?;
    }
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
    }
    // Only what SHA256SUMS lists is known to be ours.
    let (mut doomed, mut kept): (BTreeSet<_>, BTreeSet<_>) =
        doomed.into_iter().partition(|file| sums.0.contains_key(file));
    // Others may have been converted since a note was written.
    doomed.extend(lines_of(&note).into_iter().filter(|file| others.is_empty() || file.ends_with(".gguf")));
    for other in others.iter().filter(|_| !doomed.is_empty() || !kept.is_empty()).collect::<Vec<_>>() {
        let other = Variant::read(dir, other).with_context(|| format!("mend or remove the variant {other} first"))?;
        for used in other.files() {
            doomed.remove(used);
            kept.remove(used);
        }
    }
    kept.retain(|file| file.ends_with(".gguf") && dir.join(file).exists() && !doomed.contains(file));
    let mut notes = Vec::from_iter(kept.iter().map(|file| format!("{file} stays, since {SUMS} does not list it")));
    let own = Variant::file_name(name);
    doomed.insert(own.clone());
    atomic::write(&note, String::from_iter(doomed.iter().map(|file| format!("{file}\n"))))?;

    let age = |other: &&String| dir.join(Variant::file_name(other)).metadata().and_then(|it| it.modified()).ok();
    let was_default = open::latest(dir).is_none_or(|latest| latest == name);
    if let Some(latest) = others.iter().max_by_key(age).filter(|_| was_default) {
        atomic::write(&dir.join(LATEST), format!("{latest}\n"))?;
        notes.push(format!("The default variant is now {latest}"));
    }
    let paths = doomed.iter().map(|file| files::inside(dir, file)).collect::<Result<Vec<_>>>()?;
    let bytes = paths.iter().flat_map(|path| path.metadata()).map(|metadata| metadata.len()).sum();
    files::remove(&dir.join(own))?;
    Record::remove(dir, name)?;
    sums.0.retain(|file, _| !doomed.contains(file));
    if sums.0.is_empty() { files::remove(&dir.join(SUMS)) } else { atomic::write(&dir.join(SUMS), sums.render()) }?;
    paths.iter().chain([&note]).try_for_each(|path| files::remove(path))?;
    if others.is_empty() {
        files::remove(&dir.join(LATEST))?;
        // Those that hold anything else stay.
        ["variants", "config", "tokenizer"].iter().for_each(|folder| drop(fs::remove_dir(dir.join(folder))));
    }
    Ok(Removed { variant: name.into(), place: dir.display().to_string(), bytes, notes })
}

fn lines_of(note: &Path) -> Vec<String> {
    files::read_text(note).unwrap_or_default().lines().map(String::from).collect()
}

/// The files that removals which were interrupted have yet to delete, or to take off the list.
pub(crate) fn half_removed(dir: &Path) -> BTreeSet<String> {
    let notes = files::list(&dir.join("variants")).unwrap_or_default();
    notes.iter().filter(|path| files::name_of(path).ends_with(NOTE)).flat_map(|note| lines_of(note)).collect()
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
