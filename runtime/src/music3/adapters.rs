//! The adapters that a request names, and the cache that keeps them bound between requests.

use std::fmt;
use std::path::{self, Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use anyhow::{Error, Result, ensure};
use m3_message::{Field, Message, message};
use m3_model::lora::{self, Base, Lora};
use m3_model::{Component, Weights};
use serde::{Deserialize, Serialize};

use super::Request;
use super::prompt::Tokenizer;
use crate::nn::overlay::Overlay;

pub const MAX_ADAPTERS: usize = 8;
const MAX_STRENGTH: f32 = 100.0;

/// A LoRA or another adapter to use for one request. The package stays as it is.
///
/// It parses from `FILE`, `FILE:STRENGTH` or `FILE:LM_STRENGTH:DIT_STRENGTH`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Adapter {
    /// A safetensors file, a trainer's folder, or an address on the hub that has been [fetched](Self::fetch).
    pub path: PathBuf,
    /// In the language model, which decides the codes.
    pub lm_strength: f32,
    /// In the DiT, which decides their sound.
    pub dit_strength: f32,
    /// A recipe has it, and then a file with any other content is refused.
    pub sha256: Option<String>,
    /// The same for any `adapter_config.json` beside it, which scales it. It is empty if there was none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_sha256: Option<String>,
}

impl Adapter {
    /// At one strength in both networks.
    pub fn new(path: impl Into<PathBuf>, strength: f32) -> Self {
        Self { path: path.into(), lm_strength: strength, dit_strength: strength, sha256: None, config_sha256: None }
    }

    /// The last part of its path, on whatever system that was written, without `.safetensors`.
    pub fn name(&self) -> String {
        let path = self.path.to_string_lossy();
        let mut parts = path.rsplit(['/', '\\']).filter(|part| !["", "adapter_model.safetensors"].contains(part));
        parts.next().unwrap_or_default().trim_end_matches(".safetensors").into()
    }

    /// All in a folder, by name.
    pub fn list(folder: impl AsRef<Path>) -> Result<Vec<Self>> {
        let is_adapter =
            |path: &PathBuf| Lora::at(path).file().is_ok_and(|file| lora::is_adapter(&m3_files::name_of(&file)));
        let paths = m3_files::list(folder.as_ref())?.into_iter().filter(is_adapter);
        let mut adapters = Vec::from_iter(paths.map(|path| Self::new(path, 1.0)));
        adapters.sort_by_key(Self::name);
        Ok(adapters)
    }

    /// If it is on the hub, brings it into the cache, unless it is there.
    pub fn fetch(&self, mut listener: impl FnMut(m3_model::Event)) -> Result<()> {
        // The hub is not told the names of a recipe's own folders.
        let is_local = self.sha256.is_some() && !self.path.to_string_lossy().contains("://");
        if is_local { Ok(()) } else { Lora::at(&self.path).fetch(&mut listener) }
    }

    /// The file that it stands for. Fails if there is none, or its folder has several.
    pub fn file(&self) -> Result<PathBuf> {
        let lora = Lora::at(&self.path);
        let recorded = self.sha256.as_ref().filter(|_| self.path.is_dir()).and_then(|sha256| lora.file_with(sha256));
        recorded.map_or_else(|| lora.file(), Ok)
    }

    /// Looks for a recipe's adapter: where this machine last used it, at its path, and in `folder`, such as the recipe's own.
    pub fn look_in(&mut self, folder: &Path) {
        let Some(sha256) = &self.sha256 else { return };
        let noted = note_of(sha256).and_then(|note| m3_files::read_text(&note)).ok().map(PathBuf::from);
        let named = [".safetensors", ""].map(|end| folder.join(self.name() + end));
        let places = Vec::from_iter([self.path.clone(), folder.join(&self.path)].into_iter().chain(named).chain(noted));
        let found = places.iter().find(|place| Lora::at(place).file_with(sha256).is_some());
        if let Some(found) = found.or(places.iter().find(|place| place.exists())) {
            self.path = found.clone();
        }
    }

    /// Of all that decides what it does: its file, and any config beside that.
    pub fn fingerprint(&self) -> Result<[String; 2]> {
        let file = self.file()?;
        Ok([m3_files::sha256_of_file(&file)?, config_of(&file)])
    }

    /// As a recipe has it. Recipes get shared, and a path that leaves the current folder may hold the user's name.
    fn record(&self, sha256: &str, config_sha256: String) -> Self {
        let is_inside =
            self.path.components().all(|part| matches!(part, path::Component::Normal(_) | path::Component::CurDir));
        // JSON holds only Unicode.
        let path = match self.path.to_string_lossy() {
            text if !self.path.exists() && !text.contains("://") => format!("hf://{text}"),
            text if is_inside => text.into_owned(),
            _ => Lora::at(&self.path).name(),
        };
        Self { path: path.into(), sha256: Some(sha256.into()), config_sha256: Some(config_sha256), ..self.clone() }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let is_sound = [self.lm_strength, self.dit_strength].iter().all(|strength| strength.abs() <= MAX_STRENGTH);
        let limit = format!(" takes strengths from -{MAX_STRENGTH} to {MAX_STRENGTH}");
        ensure!(is_sound, message!(Invalid, Field::Lora, limit));
        Ok(())
    }
}

/// The hash of what the config beside an adapter's file says, however that is laid out. Empty if there is none.
fn config_of(file: &Path) -> String {
    let config = m3_files::read_json(&file.with_file_name(lora::CONFIG_FILE));
    config.map(|config| m3_files::sha256(config.to_string())).unwrap_or_default()
}

/// The private file that says where an adapter with this hash was last used.
fn note_of(sha256: &str) -> Result<PathBuf> {
    m3_files::inside(&m3_model::folders::cache("adapters"), sha256)
}

impl FromStr for Adapter {
    type Err = Error;

    /// Colons are common in paths, so one only begins a strength if a number follows it.
    fn from_str(text: &str) -> Result<Self> {
        fn split(text: &str) -> Option<(&str, f32)> {
            text.rsplit_once(':').and_then(|(rest, number)| Some((rest, number.parse().ok()?)))
        }
        let (rest, dit_strength) = split(text).unwrap_or((text, 1.0));
        let (path, lm_strength) = split(rest).unwrap_or((rest, dit_strength));
        let adapter = Self { dit_strength, ..Self::new(path, lm_strength) };
        adapter.validate().map(|()| adapter)
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}:{}", self.path.display(), self.lm_strength, self.dit_strength)
    }
}

/// A list of adapters in JSON, each as it is typed.
pub(crate) mod typed {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Adapter;

    pub fn serialize<S: Serializer>(adapters: &Option<Vec<Adapter>>, serializer: S) -> Result<S::Ok, S::Error> {
        adapters.as_ref().map(|list| Vec::from_iter(list.iter().map(Adapter::to_string))).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<Adapter>>, D::Error> {
        let parse = |list: Vec<String>| list.iter().map(|text| text.parse().map_err(D::Error::custom)).collect();
        Option::deserialize(deserializer)?.map(parse).transpose()
    }
}

/// A request's adapters, bound to the model.
#[derive(Clone, Default)]
pub struct Overlays {
    pub lm: Overlay,
    pub dit: Overlay,
    /// As a recipe has them.
    pub records: Vec<Adapter>,
    pub notices: Vec<Message>,
}

struct Bound {
    /// The file, its length, its date and its config.
    key: (PathBuf, u64, Option<SystemTime>, String),
    sha256: String,
    adapter: Arc<lora::Deltas>,
}

/// Planning reads adapters too, and has no `&mut`.
#[derive(Default)]
pub struct AdapterCache(Mutex<Vec<Bound>>);

impl AdapterCache {
    pub fn bind(&self, request: &Request, weights: &Weights, tokenizer: &Tokenizer) -> Result<Overlays> {
        let mut cached = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut overlays = Overlays::default();
        for mut wanted in request.adapters.iter().cloned() {
            if wanted.file().is_err() {
                wanted.look_in(Path::new(""));
            }
            let cannot_use =
                |error: Error| message!(Invalid, "cannot use ", (Field::Lora, wanted.path.display())).because(&error);
            let anew = (Field::Lora, format!("FILE:{}:{}", wanted.lm_strength, wanted.dit_strength));
            let missing = format!("the recipe's adapter {} is missing; give its place with ", wanted.path.display());
            let file = wanted.file().and_then(|file| Ok(path::absolute(file)?));
            ensure!(wanted.sha256.is_none() || file.is_ok(), message!(Invalid, missing, anew.clone()));
            let file = file.map_err(cannot_use)?;
            let metadata = file.metadata().map_err(|error| cannot_use(error.into()))?;
            let config = config_of(&file);
            let key = (file.clone(), metadata.len(), metadata.modified().ok(), config.clone());
            if cached.iter().all(|bound| bound.key != key) {
                // Each takes its size in f32, so only those in use stay.
                cached.retain(|bound| Arc::strong_count(&bound.adapter) > 1);
                let base = Base::of_weights(weights, tokenizer.first_code, tokenizer.stop);
                let adapter = lora::Deltas::load_onto(&Lora::at(&file), &base).map_err(cannot_use)?.into();
                let sha256 = m3_files::sha256_of_file(&file)?;
                // Without the note, a replay may have to be told where it is.
                let place = if wanted.path.exists() { path::absolute(&wanted.path)? } else { wanted.path.clone() };
                let _ = m3_files::write_private(&note_of(&sha256)?, place.to_string_lossy().as_bytes());
                cached.push(Bound { key: key.clone(), sha256, adapter });
            }
            let Bound { sha256, adapter, .. } =
                cached.iter().find(|bound| bound.key == key).expect("it was just bound");
            let changed = format!(
                "{} is not the adapter that the recipe was made with; to use it, give it with ",
                wanted.path.display()
            );
            let has_its_config = wanted.config_sha256.as_ref().is_none_or(|hash| *hash == config);
            ensure!(
                wanted.sha256.as_ref().is_none_or(|hash| hash == sha256) && has_its_config,
                message!(Invalid, changed, anew)
            );

            let in_use = overlays.lm.0.len() + overlays.dit.0.len();
            for (overlay, component, strength) in [
                (&mut overlays.lm, Component::LanguageModel, wanted.lm_strength),
                (&mut overlays.dit, Component::Transformer, wanted.dit_strength),
            ] {
                overlay.0.extend((strength != 0.0 && adapter.changes(component)).then(|| (adapter.clone(), strength)));
            }
            if overlays.lm.0.len() + overlays.dit.0.len() == in_use
                && [wanted.lm_strength, wanted.dit_strength] != [0.0; 2]
            {
                let network = if adapter.changes(Component::Transformer) { "DiT" } else { "language model" };
                let idle = format!(
                    "the adapter {} does nothing, as it changes only the {network}, where its strength is 0",
                    wanted.name()
                );
                overlays.notices.push(message!(Other, idle).about(Field::Lora));
            }
            let advice = adapter.notices(&Lora::at(&wanted.path), Some(&request.caption));
            overlays.notices.extend(advice.into_iter().map(|it| message!(Other, it).about(Field::Lora)));
            overlays.records.push(wanted.record(sha256, config));
        }
        Ok(overlays)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strengths_are_read_from_the_end() {
        for (text, name, strengths) in [
            ("a.safetensors", "a", [1.0, 1.0]),
            (r"C:\loras\a b.safetensors:0.5", "a b", [0.5, 0.5]),
            ("runs/12:30x/peft/:0:-1.5", "peft", [0.0, -1.5]),
        ] {
            let adapter: Adapter = text.parse().unwrap();
            assert_eq!((&*adapter.name(), [adapter.lm_strength, adapter.dit_strength]), (name, strengths));
            assert_eq!(adapter.to_string().parse::<Adapter>().unwrap(), adapter);
        }
        assert!(["a:nan", "a:1:inf", "a:101"].iter().all(|text| text.parse::<Adapter>().is_err()));
    }
}
