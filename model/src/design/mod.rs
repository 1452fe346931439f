//! What a model is, apart from its weights. Planning, writing and checking a package ask only this, and so serve every
//! family.

pub mod higgs;

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;

use crate::inventory::{self, Form, Inventory};
use crate::tokenizer::Tokenizer;
use crate::{Component, Configs, Family, sidecars, toy};

/// The tokenizer's place among a package's sidecars.
pub const TOKENIZER: &str = "tokenizer/tokenizer.json";

#[derive(Clone)]
pub enum Design {
    Music3(Music3),
    Higgs(higgs::Higgs),
}

#[derive(Clone)]
pub struct Music3 {
    pub configs: Configs,
    pub tokenizer: Tokenizer,
    pub form: Form,
    /// The source's own file, where it has one.
    pub licence: Option<String>,
}

impl Design {
    /// A family's released model, with no tokenizer: enough to check the options before a download.
    pub fn released(family: Family, slim_head: bool) -> Self {
        match family {
            Family::Music3 => Self::Music3(Music3 {
                configs: sidecars::released_configs(),
                tokenizer: Tokenizer::default(),
                form: Form { slim_head, folded_vocoder: false },
                licence: None,
            }),
            Family::Higgs => Self::Higgs(higgs::Higgs::released()),
        }
    }

    /// Takes other sizes, from each component's config.
    pub fn resize(&mut self, configs: &BTreeMap<Component, Value>) -> Result<()> {
        let json = |component| Ok(configs[&component].clone());
        match self {
            Self::Music3(music) => music.configs = Configs::from_json(json)?,
            Self::Higgs(higgs) => higgs.configs = crate::higgs::Configs::from_json(json)?,
        }
        Ok(())
    }

    pub fn family(&self) -> Family {
        match self {
            Self::Music3(_) => Family::Music3,
            Self::Higgs(_) => Family::Higgs,
        }
    }

    pub fn music3(&self) -> Option<&Music3> {
        if let Self::Music3(music) = self { Some(music) } else { None }
    }

    /// See [`toy::notice`].
    pub fn toy_notice(&self) -> Option<&'static str> {
        match self {
            Self::Music3(music) => toy::notice(Family::Music3, &music.configs.language_model),
            Self::Higgs(higgs) => toy::notice(Family::Higgs, &higgs.configs.language_model),
        }
    }

    pub fn has_slim_head(&self) -> bool {
        self.music3().is_some_and(|music| music.form.slim_head)
    }

    pub fn tokenizer_json(&self) -> &str {
        match self {
            Self::Music3(music) => &music.tokenizer.json,
            Self::Higgs(higgs) => &higgs.tokenizer_json,
        }
    }

    pub fn inventory(&self) -> Inventory {
        match self {
            Self::Music3(music) => inventory::inventory(&music.configs, music.form),
            Self::Higgs(higgs) => inventory::higgs::inventory(&higgs.configs),
        }
    }

    /// The fields that m3 reads.
    pub fn config(&self, component: Component) -> Value {
        match self {
            Self::Music3(music) => music.configs.to_json(component),
            Self::Higgs(higgs) => higgs.configs.to_json(component),
        }
    }

    pub fn config_file(&self, component: Component) -> String {
        match self {
            Self::Music3(music) => sidecars::render(&music.configs, component),
            Self::Higgs(_) => sidecars::pretty(self.config(component)),
        }
    }

    /// The name and text of each file that all of a package's variants share.
    pub fn sidecars(&self) -> Vec<(String, String)> {
        let mut files = match self {
            Self::Music3(_) => vec![
                ("config.json".into(), sidecars::ROOT_CONFIG.into()),
                ("tokenizer/tokenizer_config.json".into(), sidecars::TOKENIZER_CONFIG.into()),
            ],
            Self::Higgs(higgs) => higgs.sidecars(),
        };
        files.extend(self.music3().and_then(|music| Some(("LICENSE".into(), music.licence.clone()?))));
        files.push((TOKENIZER.into(), self.tokenizer_json().into()));
        let config = |&component| (format!("config/{component}.json"), self.config_file(component));
        files.extend(self.family().components().iter().map(config));
        files
    }
}
