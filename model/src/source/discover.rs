//! Finds the sources among the files and folders that the user named.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use m3_files as files;

use super::layout::{Foreign, Source};
use crate::Family;
use crate::container::{self, Container};

/// How far below a named folder to look, and at how many entries in all.
const DEEPEST: usize = 8;
const MOST_ENTRIES: usize = 200_000;

/// Files with these endings are meant to hold weights, so it is worth a word if they do not.
const WEIGHT_EXTENSIONS: [&str; 7] = ["safetensors", "sft", "gguf", "pth", "pt", "bin", "ckpt"];

#[derive(Default)]
pub struct Found {
    /// Each with whether the user named it, rather than a folder above it.
    pub sources: Vec<(Source, bool)>,
    pub tokenizers: Vec<PathBuf>,
    /// Files that could not be read, and then files of other models.
    pub broken: Vec<Error>,
    pub foreign: Vec<Error>,
    visited: HashSet<PathBuf>,
    entries: usize,
}

impl Found {
    /// A named file that is not usable is an error; one in a folder is only remembered.
    pub fn search(paths: &[PathBuf]) -> Result<Self> {
        let (folders, named): (Vec<_>, Vec<_>) = paths.iter().cloned().partition(|path| path.is_dir());
        let mut found = Self::default();
        found.add_files(named, true)?;
        for folder in folders {
            found.add_folder(&folder, DEEPEST)?;
        }
        Ok(found.of_one_family())
    }

    /// Music 3, unless all that was found is of another.
    pub fn family(&self) -> Family {
        let families = || self.sources.iter().map(|(source, _)| source.family);
        families().find(|&family| family == Family::Music3).or(families().next()).unwrap_or(Family::Music3)
    }

    fn of_one_family(mut self) -> Self {
        let family = self.family();
        for (source, _) in self.sources.extract_if(.., |(source, _)| source.family != family) {
            let what = format!("of the family `{}`; to convert it, name it alone", source.family.name());
            self.foreign.push(Foreign(source.container.path, what).into());
        }
        self
    }

    /// The GGUFs that lie directly in a folder.
    pub fn ggufs_in(folder: &Path) -> Result<Self> {
        let mut found = Self::default();
        let is_gguf = |path: &PathBuf| extension(path) == "gguf" || start_of(path).starts_with(b"GGUF");
        found.add_files(files::list(folder)?.into_iter().filter(is_gguf).collect(), false)?;
        Ok(found.of_one_family())
    }

    fn add_folder(&mut self, folder: &Path, depth: usize) -> Result<()> {
        // Links are followed, so one folder may be met twice, or inside itself.
        if !self.visited.insert(folder.canonicalize().with_context(|| format!("cannot read {}", folder.display()))?) {
            return Ok(());
        }
        let mut entries = match files::list(folder) {
            Err(error) if depth < DEEPEST => {
                self.broken.push(error);
                return Ok(());
            }
            entries => entries?,
        };
        self.entries += entries.len();
        ensure!(
            self.entries <= MOST_ENTRIES,
            "over {MOST_ENTRIES} files lie around {}; name the model's own folder",
            folder.display()
        );
        entries.retain(|path| !files::name_of(path).starts_with('.'));
        let (folders, mut files): (Vec<_>, Vec<_>) = entries.into_iter().partition(|path| path.is_dir());
        files.retain(|path| may_matter(path));
        self.add_files(files, false)?;
        folders.iter().filter(|_| depth > 0).try_for_each(|folder| self.add_folder(folder, depth - 1))
    }

    fn add_files(&mut self, paths: Vec<PathBuf>, is_named: bool) -> Result<()> {
        let (indexes, rest): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| is_index(path));
        let mut wholes: BTreeMap<PathBuf, Vec<PathBuf>> = BTreeMap::new();
        for path in rest {
            match extension(&path).as_str() {
                "json" if files::name_of(&path).contains("tokenizer") => self.tokenizers.push(path),
                _ => wholes.entry(unsharded(&path)).or_default().push(path),
            }
        }
        for index in indexes {
            wholes.remove(&index.with_extension("").with_extension(""));
            let container = Container::open_index(&index);
            if let Ok(container) = &container {
                wholes.retain(|_, shards| !container.files.contains(&shards[0]));
            }
            self.add(container, is_named)?;
        }
        for mut shards in wholes.into_values() {
            shards.sort();
            shards.dedup();
            self.add(Container::open_shards(&shards), is_named)?;
        }
        Ok(())
    }

    fn add(&mut self, container: Result<Container>, is_named: bool) -> Result<()> {
        match container.and_then(Source::recognise) {
            Ok(source) => self.sources.push((source, is_named)),
            Err(error) if is_named => return Err(error),
            Err(error) if error.is::<Foreign>() => self.foreign.push(error),
            Err(error) => self.broken.push(error),
        }
        Ok(())
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub fn has_weight_extension(path: &Path) -> bool {
    WEIGHT_EXTENSIONS.contains(&extension(path).as_str())
}

fn is_index(path: &Path) -> bool {
    files::name_of(path).ends_with(".index.json")
}

fn start_of(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    if path.is_file() {
        // A file that cannot be read has no magic.
        let _ = File::open(path).and_then(|file| file.take(9).read_to_end(&mut start));
    }
    start
}

fn may_matter(path: &Path) -> bool {
    has_weight_extension(path)
        || is_index(path)
        || path.ends_with("tokenizer.json")
        || container::has_magic(&start_of(path))
}

/// `model.safetensors` for `model-00001-of-00004.safetensors`; any other path unchanged.
fn unsharded(path: &Path) -> PathBuf {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [total, "of", number, whole] if is_number(total) && is_number(number) => {
            path.with_file_name(format!("{whole}.{}", extension(path)))
        }
        _ => path.into(),
    }
}
