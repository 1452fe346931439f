//! Takes that lines were given under other names, so that a line which is renamed keeps its performance.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use m3_api::{Destination, Family, Recipe, speech};
use m3_files::{folder_of, list, name_of, resolved};

/// How far below `--out-dir` it looks.
const DEPTH: usize = 3;

/// A pipe's is empty, since a line that is still to come may own any take.
#[derive(Default)]
pub struct Strays {
    /// The recipes that the file's lines are to have, by the fields that decide their performance.
    planned: HashMap<String, HashSet<PathBuf>>,
    /// Until they are searched.
    folders: BTreeSet<PathBuf>,
    /// Each recipe there and its seed, by the hash that it notes.
    found: HashMap<String, Vec<(PathBuf, u64)>>,
    /// The hashes and the seeds of those that lines have had.
    taken: HashSet<(String, u64)>,
}

impl Strays {
    /// The current folder may be a user's whole home, so its subfolders are left alone.
    pub fn under(folder: &Path) -> Self {
        let mut level = vec![resolved(&folder.join("."))];
        let mut folders = BTreeSet::from_iter(level.clone());
        let is_open =
            |path: &PathBuf| path.is_dir() && !name_of(path).starts_with('.') && !path.ends_with("m3-replaced");
        for _ in 0..if folder.as_os_str().is_empty() { 0 } else { DEPTH } {
            level = level.iter().flat_map(|folder| list(folder).unwrap_or_default()).filter(is_open).collect();
            folders.extend(level.clone());
        }
        Self { folders, ..Self::default() }
    }

    /// Notes a take that a line with these fields is to have.
    pub fn plan(&mut self, family: Family, fields: String, audio: &Path) {
        let recipe = resolved(&Destination::recipe_of(family, audio));
        self.folders.insert(folder_of(&recipe).into());
        self.planned.entry(fields).or_default().insert(recipe);
    }

    /// The recipes that note `hash`, by name, less the takes of any line with these fields and any copies of those.
    pub fn find(&mut self, fields: &str, hash: &str) -> Vec<PathBuf> {
        for path in std::mem::take(&mut self.folders).iter().flat_map(|folder| list(folder).unwrap_or_default()) {
            if let Some((hash, seed)) = noted_in(&path) {
                self.found.entry(hash).or_default().push((resolved(&path), seed));
            }
        }
        let (Some(found), Some(planned)) = (self.found.get(hash), self.planned.get(fields)) else { return Vec::new() };
        let mut seen: HashSet<u64> =
            found.iter().filter(|(path, _)| planned.contains(path)).map(|&(_, seed)| seed).collect();
        let is_free = |&&(_, seed): &&(PathBuf, u64)| seen.insert(seed) && !self.taken.contains(&(hash.into(), seed));
        found.iter().filter(is_free).map(|(path, _)| path.clone()).collect()
    }

    pub fn take(&mut self, hash: &str, seed: u64) {
        self.taken.insert((hash.into(), seed));
    }
}

fn noted_in(path: &Path) -> Option<(String, u64)> {
    match path.extension()?.to_str()? {
        "json" => Recipe::read(path).ok().and_then(|recipe| Some((recipe.order_sha256?, recipe.seed))),
        "jsonl" => {
            speech::Recipe::read(path).ok().and_then(|recipe| Some((recipe.order_sha256()?.into(), recipe.seed())))
        }
        _ => None,
    }
}
