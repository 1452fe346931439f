//! Higgs Audio v3, with the licence that must stay with it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_files as files;
use serde_json::{Value, json};

use super::TOKENIZER;
use crate::higgs::Configs;
use crate::{Event, Listener, sidecars};

pub const MODEL_TYPE: &str = "higgs_multimodal_qwen3";

/// The tokens that a prompt is built from.
pub const CONTROL_TOKENS: [&str; 5] = ["<|tts|>", "<|audio|>", "<|text|>", "<|ref_audio|>", "<|ref_text|>"];

const TERMS: &str = "Higgs Audio is for research and non-commercial use only, and so is this package: see its LICENSE \
                     and NOTICE. Cloning a voice needs the speaker's consent";

/// The licence prescribes the first two sentences, and asks that changes be stated.
const NOTICE: &str = "\
Boson Higgs TTS 3 is licensed under the Boson Higgs TTS 3 Research and Non-Commercial License, Copyright (c) Boson AI \
USA, Inc. All Rights Reserved.

Derived from Higgs TTS 3, licensed from Boson AI USA, Inc.

Both statements apply to all the weights in this folder. m3-convert changed them as follows: it repacked them as GGUF
under other names, stored them in other types, which may be quantized, and left out the tensors that only training reads.
";

#[derive(Clone)]
pub struct Higgs {
    pub configs: Configs,
    pub tokenizer_json: String,
    /// The source's own files, where it has them.
    pub licence: Option<String>,
    pub notice: Option<String>,
}

pub fn released_configs() -> Configs {
    let json: Value = serde_json::from_str(include_str!("../../sidecars/higgs.json")).expect("it is JSON");
    Configs::from_json(|component| Ok(json[component.name()].clone())).expect("the built-in configs are valid")
}

impl Higgs {
    pub fn released() -> Self {
        Self { configs: released_configs(), tokenizer_json: String::new(), licence: None, notice: None }
    }

    pub fn tell_terms(&self, listener: Listener) {
        listener(Event::notice(TERMS));
        if self.licence.is_none() {
            let notice = "the source has no LICENSE file; the package may not be shared until you add the model's own";
            listener(Event::notice(notice));
        }
    }

    pub fn sidecars(&self) -> Vec<(String, String)> {
        let notice = match &self.notice {
            None => NOTICE.into(),
            Some(ours) if ours.starts_with(NOTICE) => ours.clone(),
            Some(theirs) => format!("{NOTICE}\nThe notice that came with the model follows.\n\n{theirs}"),
        };
        let root = sidecars::pretty(json!({"model_type": MODEL_TYPE}));
        let licence = self.licence.clone().map(|text| ("LICENSE".into(), text));
        [("config.json".into(), root), ("NOTICE".into(), notice)].into_iter().chain(licence).collect()
    }

    /// The files beside the configs.
    pub fn check_sidecars(&self, dir: &Path) -> Result<()> {
        ensure!(self.notice.is_some(), "NOTICE is missing, and the model's licence asks for it");
        let tokenizer = files::read_text(&dir.join(TOKENIZER))?;
        check_tokenizer(&tokenizer, &self.configs, "config/language_model.json").context(TOKENIZER)
    }
}

/// `origin` names the language model's config.
pub fn check_tokenizer(json: &str, configs: &Configs, origin: &str) -> Result<()> {
    let (added, len): (BTreeMap<String, usize>, _) = crate::tokenizer::added_tokens(json)?;
    for token in CONTROL_TOKENS {
        ensure!(added.contains_key(token), "it has no {token} token, so it is not Higgs Audio v3's");
    }
    let rows = configs.language_model.vocab_size;
    ensure!(len <= rows, "it has {len} tokens, but the model embeds {rows}, by the vocab_size of {origin}");
    Ok(())
}
