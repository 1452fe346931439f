//! Takes that lines were given under other names, so that a line which is renamed keeps its performance.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use m3_api::order::json::Object;
use m3_api::{Destination, Family, Recipe, speech};
use m3_files::{folder_of, list, name_of, resolved};

use super::identity::of_performance;

/// How far below `--out-dir` it looks.
const DEPTH: usize = 3;

/// A pipe's is empty, since a line that is still to come may own any take.
#[derive(Default)]
pub struct Strays {
    /// The recipes that the file's lines are to have, and their titles, by the fields that decide their performance.
    planned: HashMap<String, HashMap<PathBuf, Option<String>>>,
    /// Until they are searched.
    folders: BTreeSet<PathBuf>,
    /// Each recipe there, by the hash that it notes.
    found: HashMap<String, Vec<Found>>,
    /// The hashes and the seeds of those that lines have had.
    taken: HashSet<(String, u64)>,
}

struct Found {
    path: PathBuf,
    hash: String,
    seed: u64,
    title: Option<String>,
}

impl Strays {
    /// The current folder may be a user's whole home, so its subfolders are left alone.
    pub fn under(folder: &Path) -> Self {
        let mut level = vec![resolved(&folder.join("."))];
        let mut folders = BTreeSet::from_iter(level.clone());
        let is_open =
            |path: &PathBuf| path.is_dir() && !name_of(path).starts_with('.') && !path.ends_with(Destination::REPLACED);
        for _ in 0..if folder.as_os_str().is_empty() { 0 } else { DEPTH } {
            level = level.iter().flat_map(|folder| list(folder).unwrap_or_default()).filter(is_open).collect();
            folders.extend(level.clone());
        }
        Self { folders, ..Self::default() }
    }

    /// Notes a take that a line is to have.
    pub fn plan(&mut self, family: Family, line: &Object, audio: &Path) {
        let recipe = resolved(&Destination::recipe_of(family, audio));
        self.folders.insert(folder_of(&recipe).into());
        let title = line.get("title").and_then(|title| title.as_str()).map(Into::into);
        self.planned.entry(of_performance(line)).or_default().insert(recipe, title);
    }

    /// The recipes that note `hash`, less the takes of any line with these fields and any copies of those. Those with this
    /// title come first, and those with another line's come last.
    pub fn find(&mut self, fields: &str, hash: &str, title: Option<&String>) -> Vec<PathBuf> {
        for found in std::mem::take(&mut self.folders).iter().flat_map(|folder| Found::all_in(folder)) {
            self.found.entry(found.hash.clone()).or_default().push(found);
        }
        let (Some(found), Some(planned)) = (self.found.get_mut(hash), self.planned.get(fields)) else {
            return Vec::new();
        };
        let titles: HashSet<_> = planned.values().flatten().collect();
        found.sort_by_key(|it| {
            (it.title.as_ref() != title, it.title.as_ref().is_some_and(|its| titles.contains(its)), it.path.clone())
        });
        let mut seen: HashSet<u64> =
            found.iter().filter(|it| planned.contains_key(&it.path)).map(|it| it.seed).collect();
        let is_free = |it: &&Found| seen.insert(it.seed) && !self.taken.contains(&(hash.into(), it.seed));
        found.iter().filter(is_free).filter_map(Found::place).collect()
    }

    pub fn take(&mut self, hash: &str, seed: u64) {
        self.taken.insert((hash.into(), seed));
    }
}

impl Found {
    fn at(path: &Path) -> Option<Self> {
        let (hash, seed, title) = match path.extension()?.to_str()? {
            "json" => {
                Recipe::read(path).ok().map(|it| (it.order_sha256, it.seed, it.tags.and_then(|tags| tags.title)))?
            }
            "jsonl" => speech::Recipe::read(path)
                .ok()
                .map(|it| (it.order_sha256().map(Into::into), it.seed(), it.tags().and_then(|tags| tags.title)))?,
            _ => return None,
        };
        Some(Self { path: resolved(path), hash: hash?, seed, title })
    }

    fn all_in(folder: &Path) -> impl Iterator<Item = Self> + use<> {
        list(folder).unwrap_or_default().into_iter().filter_map(|path| Self::at(&path))
    }

    /// Where it is now. If lines were renumbered, an earlier one has taken its name.
    fn place(&self) -> Option<PathBuf> {
        let replaced = self.path.with_file_name(Destination::REPLACED);
        let mut places = Self::at(&self.path).into_iter().chain(Self::all_in(&replaced));
        places.find(|it| (&it.hash, it.seed) == (&self.hash, self.seed)).map(|it| it.path)
    }
}
