//! Voices by name: the clips in a folder, and the stock ones.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use m3_audio::read::EXTENSIONS;
use m3_files::{self as files, decode_text, name_of, read_up_to};
use m3_message::{Field, message};

use super::voice::{Source, Voice};

pub const DEFAULT: &str = "default";

/// The first, and those that OpenAI's clients offer.
const STOCK: [&str; 14] = [
    DEFAULT, "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer",
    "verse",
];

/// Well over a transcript's own limit, whose message says more.
const MAX_TEXT_FILE_BYTES: u64 = 1 << 20;

/// The voices that have names, which ignore case. The default has only the stock ones.
///
/// A stock voice is `default`, or has one of OpenAI's names, such as `alloy`. It is nobody's: the model speaks one fixed
/// sentence with a seed that comes from the name, and clones that. So it is always the same with one variant on one
/// back end.
#[derive(Clone, Debug, Default)]
pub struct Voices {
    dir: Option<PathBuf>,
}

impl Voices {
    /// Adds those of a folder, which holds `NAME.<audio extension>` and, if the words are known, `NAME.txt`. They come
    /// before stock voices of the same name. The folder is read whenever it is needed, so clips may be added to it.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let voices = Self { dir: Some(dir.as_ref().into()) };
        voices.folder().map(|_| voices)
    }

    /// Those of the folder, and then the stock ones.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.folder()?.and_stock())
    }

    /// Those of the folder alone.
    pub fn cloned_names(&self) -> Result<Vec<String>> {
        Ok(self.folder()?.names().collect())
    }

    /// Reads a voice's clip and words. The error for an unknown name lists the names.
    pub fn get(&self, name: &str) -> Result<Voice> {
        self.folder()?.get(name)
    }

    pub(super) fn folder(&self) -> Result<Folder> {
        let list = |dir: &PathBuf| {
            files::list(dir).map_err(|error| message!(Invalid, "cannot use ", Field::Voices).because(&error))
        };
        Ok(Folder::of(self.dir.as_ref().map(list).transpose()?.into_iter().flatten().filter(|path| !path.is_dir())))
    }
}

/// The voices that a folder had when it was listed, by their names in lower case.
pub struct Folder(BTreeMap<String, Files>);

#[derive(Default)]
struct Files {
    name: String,
    clips: Vec<PathBuf>,
    words: Option<PathBuf>,
}

/// macOS stores the accents of a file's name apart from their letters, and a keyboard does not.
fn key(name: &str) -> String {
    let mut name = tokenizers::NormalizedString::from(name.trim());
    name.nfc().get().to_lowercase()
}

impl Folder {
    pub fn of(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut voices = BTreeMap::<_, Files>::new();
        for path in paths {
            let [name, kind] =
                [path.file_stem(), path.extension()].map(|part| part.unwrap_or_default().to_string_lossy());
            let (name, kind) = (name.into_owned(), kind.to_lowercase());
            let files = voices.entry(key(&name)).or_default();
            if kind == "txt" {
                files.words = Some(path);
            } else if EXTENSIONS.contains(&&kind[..]) && !name.starts_with('.') {
                files.name = name;
                files.clips.push(path);
            }
        }
        voices.retain(|_, files| !files.clips.is_empty());
        Self(voices)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// As its file spells it.
    pub fn name(&self, name: &str) -> Option<&str> {
        self.0.get(&key(name)).map(|files| &files.name[..])
    }

    fn names(&self) -> impl Iterator<Item = String> {
        self.0.values().map(|files| files.name.clone())
    }

    fn and_stock(&self) -> Vec<String> {
        self.names().chain(STOCK.into_iter().filter(|name| self.name(name).is_none()).map(String::from)).collect()
    }

    /// A name only ever picks from the list. It never becomes a path.
    pub fn get(&self, name: &str) -> Result<Voice> {
        let key = key(name);
        if let Some(files) = self.0.get(&key) {
            let cannot_use = || message!(Invalid, format!("cannot use the voice {}", files.name)).about(Field::Voice);
            return files.read().with_context(cannot_use);
        }
        let Some(stock) = STOCK.into_iter().find(|stock| *stock == key) else {
            let (name, names) = (String::from_iter(name.chars().take(100)), self.and_stock().join(", "));
            bail!(message!(Invalid, format!("there is no voice {name:?}; "), Field::Voice, " must be one of: ", names))
        };
        Ok(Voice::of(Source::Stock(stock)))
    }
}

impl Files {
    fn read(&self) -> Result<Voice> {
        let [clip] = &self.clips[..] else {
            bail!(
                "it has the clips {}; keep one",
                Vec::from_iter(self.clips.iter().map(|it| name_of(it))).join(" and ")
            )
        };
        let mut voice = Voice::read(clip).with_context(|| name_of(clip))?;
        voice.name = Some(self.name.clone());
        if let Some(path) = &self.words {
            let read = || decode_text(&read_up_to(File::open(path)?, MAX_TEXT_FILE_BYTES)?);
            voice.transcript = read().with_context(|| name_of(path))?;
        }
        Ok(voice)
    }
}
