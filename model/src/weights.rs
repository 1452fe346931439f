//! One variant of the model, ready to run.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result};
use m3_message::message;
use m3_quant::Tensor;

use crate::config::Validate;
use crate::{Component, Configs};

/// The file that a component was read from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightFile {
    pub name: String,
    /// In hex, as the package's `SHA256SUMS` lists it. Loading does not check it: `m3-convert verify` does.
    pub sha256: Option<String>,
}

/// Validated configs, a tokenizer, and each component's tensors under their canonical names. A `&Weights<_>` of any
/// family coerces to a `&Weights<dyn Validate>`.
///
/// The tensors are those of the configs' [inventory](crate::inventory), which is the one place that lists their shapes.
/// Music 3's vocoder is either unfolded (`weight_g` and `weight_v`) or folded (`weight`). Its language model's head has
/// either `vocab_size` rows, or one for each semantic code and then one for stop.
#[derive(Clone)]
pub struct Weights<C: ?Sized = Configs> {
    name: String,
    tokenizer_json: String,
    tensors: BTreeMap<Component, HashMap<String, Tensor>>,
    files: BTreeMap<Component, WeightFile>,
    /// The package, for sidecars that are read only when they are needed.
    pub folder: Option<PathBuf>,
    configs: C,
}

impl<C: Validate> Weights<C> {
    /// A variant with no tensors yet. Fails if the configs are not valid.
    pub fn new(name: impl Into<String>, configs: C, tokenizer_json: impl Into<String>) -> Result<Self> {
        configs.validate()?;
        let (name, tokenizer_json) = (name.into(), tokenizer_json.into());
        Ok(Self { name, configs, tokenizer_json, tensors: Default::default(), files: BTreeMap::new(), folder: None })
    }
}

impl<C: ?Sized> Weights<C> {
    pub fn insert(&mut self, component: Component, name: impl Into<String>, tensor: Tensor) {
        self.tensors.entry(component).or_default().insert(name.into(), tensor);
    }

    /// Records where a component came from, for error messages and recipes.
    pub fn set_file(&mut self, component: Component, file: WeightFile) {
        self.files.insert(component, file);
    }

    /// The variant's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn configs(&self) -> &C {
        &self.configs
    }

    pub fn tokenizer_json(&self) -> &str {
        &self.tokenizer_json
    }

    /// In component order. Empty for weights built in memory.
    pub fn files(&self) -> impl Iterator<Item = &WeightFile> {
        self.files.values()
    }

    /// The repository and the commit that they were fetched from.
    pub fn hub_address(&self) -> Option<String> {
        crate::folders::hub_address(self.folder.as_deref()?)
    }

    pub fn watch(&self) -> FileWatch {
        // A component's tensors all come from one file.
        FileWatch(self.tensors.values().filter_map(|tensors| tensors.values().next().cloned()).collect())
    }

    pub fn shape(&self, component: Component, name: &str) -> Option<&[usize]> {
        self.tensors.get(&component)?.get(name).map(Tensor::shape)
    }

    pub fn shapes(&self, component: Component) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors.get(&component).into_iter().flatten().map(|(name, tensor)| (&**name, tensor.shape()))
    }

    pub fn tensor(&self, component: Component, name: &str) -> Result<Tensor> {
        let file = self.files.get(&component).map_or(component.name(), |file| &file.name);
        let tensor = self.tensors.get(&component).and_then(|tensors| tensors.get(name));
        tensor.cloned().with_context(|| format!("{file} has no tensor {name}"))
    }
}

/// The files that some weights are mapped from.
pub struct FileWatch(Vec<Tensor>);

impl FileWatch {
    /// Fails if any has been written over since it was opened.
    pub fn check(&self) -> Result<()> {
        Ok(self.0.iter().try_for_each(Tensor::check).map_err(|error| message!(Overwritten, error.to_string()))?)
    }
}

impl<C> std::fmt::Debug for Weights<C> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Weights").field("name", &self.name).field("files", &self.files).finish_non_exhaustive()
    }
}
