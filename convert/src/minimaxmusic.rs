//! The layout of minimaxmusic.cpp: five GGUFs that stand alone, with its names and keys.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use m3_files as files;
use m3_files::atomic;
use m3_model::design::Design;
use m3_model::package::{SUMS, Sums};
use m3_model::{Component, tokenizer};
use m3_quant::DType;
use m3_quant::gguf::Header;
use serde_json::Value;

use crate::encode::Receipt;
use crate::plan::{PlannedFile, PlannedTensor};
use crate::publish::Outcome;

const IS_TAKEN: &str = "was made in another way, and this layout has no other name for the new one; give another --out";

pub fn file_name(component: Component, main_type: DType) -> String {
    format!("MiniMax-Music3-{component}-{}.gguf", tag(main_type))
}

fn tag(main_type: DType) -> String {
    let mix = if matches!(main_type, DType::Q4K | DType::Q5K) { "_M" } else { "" };
    main_type.name().to_uppercase() + mix
}

pub fn describe(design: &Design, tensors: &[PlannedTensor], main_type: DType) -> Result<Header> {
    let component = tensors[0].component;
    let mut header = Header::default();
    for PlannedTensor { name, dtype, shape, .. } in tensors {
        ensure!(*dtype != DType::Q8R, "minimaxmusic.cpp does not read q8_r; use q8_0");
        header.tensor(name, *dtype, if name.ends_with(".alpha") { &shape[1..2] } else { shape })?;
    }
    let (architecture, title) = match component {
        Component::LanguageModel => ("mm3-lm", "global LM (Qwen3 8B)"),
        Component::DepthDecoder => ("mm3-depth", "RVQ depth decoder"),
        Component::ConditionEncoder => ("mm3-cond", "condition encoder"),
        Component::Transformer => ("mm3-dit", "flow matching DiT"),
        Component::Vocoder | Component::Codec => ("mm3-vae", "Flow-VAE"),
    };
    header.text("general.architecture", architecture);
    header.text("general.name", &format!("MiniMax-Music3 {title}"));
    if main_type.is_quantized() {
        header.text("general.file_type", &tag(main_type));
    }

    let config: Value = serde_json::from_str(&design.config_file(component))?;
    if component == Component::LanguageModel {
        header.text("mm3.config_json", &config.to_string());
        // The released design, which a plan is checked against before a download, has no tokenizer.
        if let json @ [_, ..] = design.tokenizer_json().as_bytes() {
            let [tokens, merges] = tokenizer::tokens_and_merges(json)?;
            header.text("tokenizer.ggml.model", "gpt2");
            header.texts("tokenizer.ggml.tokens", tokens.iter().map(String::as_str));
            header.texts("tokenizer.ggml.merges", merges.iter().map(String::as_str));
        }
        return Ok(header);
    }
    // It has none for the vocoder's widths.
    for (key, value) in config.as_object().into_iter().flatten().filter(|(key, _)| !key.starts_with("decoder_")) {
        let key = format!("{architecture}.{key}");
        if let Some(number) = value.as_u64() {
            header.u32(&key, number as u32);
        } else if let Some(numbers) = value.as_array() {
            header.i32s(&key, numbers.iter().filter_map(Value::as_i64).map(|number| number as i32));
        }
    }
    Ok(header)
}

/// A name says only a file's type, so there is no place for a second file of that type that is made in another way.
pub fn ensure_names_are_free(out: &Path, planned: &[PlannedFile]) -> Result<()> {
    let sums = Sums::of(out)?;
    for file in planned {
        let path = out.join(&file.name);
        let mut start = vec![0; file.header.len()];
        let is_alike = File::open(&path).and_then(|mut old| old.read_exact(&mut start)).is_ok() && start == file.header;
        ensure!(!path.exists() || is_alike && sums.0.contains_key(&file.name), "{} {IS_TAKEN}", path.display());
    }
    Ok(())
}

pub fn publish(out: &Path, design: &Design, staged: &[(&PlannedFile, PathBuf, Receipt)]) -> Result<Vec<Outcome>> {
    let mut sums = Sums::of(out)?;
    // A header says nothing of the source.
    for (PlannedFile { name, .. }, _, Receipt { sha256, .. }) in staged {
        let is_free = !out.join(name).exists() || sums.0.get(name) == Some(sha256);
        ensure!(is_free, "{} {IS_TAKEN}", out.join(name).display());
    }
    let mut outcomes = Vec::new();
    for (PlannedFile { name, len, .. }, path, Receipt { sha256, .. }) in staged {
        fs::rename(path, out.join(name)).with_context(|| format!("cannot write {}", out.join(name).display()))?;
        let is_reused = sums.0.insert(name.clone(), sha256.clone()).as_ref() == Some(sha256);
        // After each, since a file that the list lacks counts as a stranger's.
        atomic::write(&out.join(SUMS), sums.render())?;
        outcomes.push(Outcome { name: name.clone(), is_reused, sha256: sha256.clone(), bytes: *len });
    }
    let licence = design.music3().and_then(|music| music.licence.as_ref());
    if let Some(text) = licence.filter(|_| !out.join("LICENSE").exists()) {
        atomic::write(&out.join("LICENSE"), text)?;
        sums.0.insert("LICENSE".into(), files::sha256(text));
        atomic::write(&out.join(SUMS), sums.render())?;
    }
    Ok(outcomes)
}
