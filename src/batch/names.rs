//! Which files a line gets. They must be the same in every run, and no other line's.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use m3_model::files::{folder_of, name_of, sha256};

use super::job::Take;
use crate::order::fields::{Fault, Object};

/// Of the fields that say something, in any order.
pub fn hash_of(fields: &Object) -> String {
    let given = BTreeMap::from_iter(fields.iter().filter(|(_, value)| !value.is_null()));
    sha256(serde_json::to_vec(&given).expect("it came from JSON"))
}

/// One spelling of a path, whether or not its folders exist yet.
pub fn resolved(path: &Path) -> PathBuf {
    let folder = folder_of(path);
    let is_nested = folder != path && folder.file_name().is_some();
    let known = folder.canonicalize().ok().or_else(|| is_nested.then(|| resolved(folder)));
    let name = name_of(path);
    // Their disks usually ignore case.
    let name = if cfg!(any(windows, target_os = "macos")) { name.to_lowercase() } else { name };
    known.unwrap_or_else(|| folder.into()).join(name)
}

/// `song.wav` for one take, and `song_01.wav`, `song_02.wav`, ... for several.
pub fn of_takes(out: &Path, takes: usize) -> Vec<PathBuf> {
    let (stem, extension) = (out.file_stem().unwrap_or_default(), out.extension().unwrap_or_default());
    let numbered = |take| out.with_file_name(format!("{}_{take:02}.{}", stem.display(), extension.display()));
    if takes == 1 { vec![out.into()] } else { (1..=takes).map(numbered).collect() }
}

struct Owner {
    line: usize,
    hash: String,
    audio: PathBuf,
}

#[derive(Default)]
pub struct Names {
    /// How often each line has come.
    seen: HashMap<String, usize>,
    /// The line that each file belongs to.
    owners: HashMap<PathBuf, Owner>,
}

impl Names {
    /// For a line with no `out`. It comes from the line's text and not from its number, so lines can be added between runs.
    pub fn tell_apart(&mut self, fields: &Object) -> String {
        let hash = hash_of(fields)[..12].to_owned();
        match self.seen.entry(hash.clone()).and_modify(|count| *count += 1).or_insert(1) {
            1 => hash,
            count => format!("{hash}-{count}"),
        }
    }

    /// Fails if one of these files is of an earlier line's audio, which would be lost. The same request may come again.
    pub fn ensure_free(&self, takes: &[Take], hash: &str) -> Result<()> {
        takes.iter().flat_map(Take::files).try_for_each(|file| {
            match self.owners.get(&resolved(file)).filter(|owner| owner.hash != hash && owner.audio.exists()) {
                None => Ok(()),
                Some(Owner { line, .. }) => {
                    bail!(Fault::new("out", format!("{} belongs to line {line}; change out", file.display())))
                }
            }
        })
    }

    pub fn claim(&mut self, takes: &[Take], hash: &str, line: usize) {
        for take in takes {
            let owner = || Owner { line, hash: hash.into(), audio: take.audio.clone() };
            self.owners.extend(take.files().map(|file| (resolved(file), owner())));
        }
    }
}
