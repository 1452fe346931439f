//! What binding an adapter needs to know of the model, whether that is being converted or run.

use std::collections::BTreeMap;
use std::path::Path;

use crate::inventory::HEAD;
use crate::source::Model;
use crate::{Component, Configs, Weights};

/// The networks that adapters change.
pub const ADAPTED: [Component; 2] = [Component::LanguageModel, Component::Transformer];

pub struct Base<'a> {
    pub configs: &'a Configs,
    /// Each tensor's rows, and the values in a row.
    pub shapes: BTreeMap<Component, BTreeMap<&'a str, [usize; 2]>>,
    /// The full head's rows for the first code and for stop.
    pub first_code: usize,
    pub stop: usize,
    /// Where the language model's files are.
    pub folder: Option<&'a Path>,
}

fn flattened(shape: &[usize]) -> [usize; 2] {
    [shape[0], shape[1..].iter().product()]
}

impl<'a> Base<'a> {
    /// None for a family that takes no adapters.
    pub fn of_source(model: &'a Model) -> Option<Self> {
        let music = model.design.music3()?;
        let shapes =
            |part| model.tensors[&part].iter().map(|(name, rows)| (&**name, flattened(rows.shape()))).collect();
        let shapes = ADAPTED.map(|component| (component, shapes(component))).into();
        Some(Self {
            configs: &music.configs,
            shapes,
            first_code: music.tokenizer.first_code,
            stop: music.tokenizer.stop,
            folder: model.files[&Component::LanguageModel].first().map(|file| m3_files::folder_of(file)),
        })
    }

    pub fn of_weights(weights: &'a Weights, first_code: usize, stop: usize) -> Self {
        let shapes = |part| weights.shapes(part).map(|(name, shape)| (name, flattened(shape))).collect();
        let shapes = ADAPTED.map(|component| (component, shapes(component))).into();
        Self { configs: weights.configs(), shapes, first_code, stop, folder: weights.folder.as_deref() }
    }

    pub fn has_slim_head(&self) -> bool {
        self.shapes[&Component::LanguageModel][HEAD][0] != self.configs.language_model.vocab_size
    }
}
