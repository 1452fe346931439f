//! `config/alignment.json`: the language model's attention heads that follow the lyric being sung.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use m3_files as files;
use m3_message::{Field, message};
use serde::Deserialize;

use crate::config::LanguageModel;
use crate::sidecars;

/// Its place in a package. The released model's is built in, so that any package of that model has it.
pub const FILE: &str = "config/alignment.json";
const RELEASED: &str = include_str!("../sidecars/alignment.json");
const FORMAT: u64 = 1;
const MAX_HEADS: usize = 16;

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Head {
    pub layer: usize,
    pub head: usize,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Alignment {
    pub heads: Vec<Head>,
    /// How long before a word is heard they attend to it.
    pub lead_seconds: f64,
}

impl Alignment {
    /// The package's own, or else the released model's if this has its shape.
    pub fn find(package: Option<&Path>, config: &LanguageModel) -> Result<Self> {
        let shape = |it: &LanguageModel| [it.num_hidden_layers, it.num_attention_heads, it.hidden_size, it.head_dim];
        match package.map(|package| package.join(FILE)).filter(|path| path.exists()) {
            Some(path) => {
                Self::parse(&files::read_text(&path)?, config).with_context(|| format!("in {}", path.display()))
            }
            None if shape(config) == shape(&sidecars::released_configs().language_model) => {
                Self::parse(RELEASED, config)
            }
            None => bail!(message!(
                Invalid,
                Field::Lrc,
                format!(
                    " needs the attention heads that follow the lyrics, and this model has none that are known; leave it \
                     out, or list them in the package's {FILE}"
                )
            )),
        }
    }

    fn parse(json: &str, config: &LanguageModel) -> Result<Self> {
        let format = json.parse::<serde_json::Value>()?["m3_alignment"].as_u64().context("it has no m3_alignment")?;
        ensure!(format == FORMAT, "it has format {format}, and this release reads format {FORMAT}; update m3");
        let alignment: Self = serde_json::from_str(json)?;
        let (layers, heads) = (config.num_hidden_layers, config.num_attention_heads);
        ensure!((1..=MAX_HEADS).contains(&alignment.heads.len()), "it must list 1 to {MAX_HEADS} heads");
        ensure!(
            alignment.heads.iter().all(|it| it.layer < layers && it.head < heads),
            "it lists a head that the model lacks, which has {layers} layers of {heads} heads, counted from 0"
        );
        ensure!((-10.0..=10.0).contains(&alignment.lead_seconds), "its lead_seconds is not from -10 to 10");
        Ok(alignment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_model_of_the_released_shape_gets_the_released_heads() {
        let mut config = sidecars::released_configs().language_model;
        let found = Alignment::find(None, &config).unwrap();
        assert_eq!(Vec::from_iter(found.heads.iter().map(|it| (it.layer, it.head))), [(12, 27), (19, 7), (24, 29)]);
        config.num_hidden_layers -= 1;
        assert!(Alignment::find(None, &config).is_err());
    }
}
