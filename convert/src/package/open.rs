//! Opens a folder of GGUFs for the runtime: our packages, and the GGUFs alone, ours or another project's.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use m3_quant::config::Validate;
use m3_quant::{Component, DType, WeightFile, Weights, higgs};

use super::{LATEST, Sums, Variant};
use crate::container::Container;
use crate::design::Design;
use crate::files;
use crate::options::Listener;
use crate::source::{Found, Model, Source};

/// Maps one variant of Music 3. By default it is the one converted last; in a folder without variant files, the newest.
pub fn open(dir: &Path, variant: Option<&str>) -> Result<Weights> {
    let (name, model) = open_model(dir, variant, &mut |_| {})?;
    let music = model.design.music3();
    let music = music.with_context(|| format!("{} holds Higgs Audio, which is for `m3-run speak`", dir.display()))?;
    fill(Weights::new(name, music.configs.clone(), &music.tokenizer.json)?, dir, model)
}

/// Does the same for Higgs Audio.
pub fn open_higgs(dir: &Path, variant: Option<&str>) -> Result<higgs::Weights> {
    let quoted = format!("\"{}\"", dir.display());
    if !dir.is_file() && !variants(dir).is_ok_and(|variants| !variants.is_empty()) {
        refuse_checkpoint(dir)?;
        bail!("there is no package in {quoted}; make one with `m3-convert bosonai/higgs-tts-3-4b --out {quoted}`");
    }
    let (name, model) = open_model(dir, variant, &mut |_| {})?;
    let Design::Higgs(higgs) = &model.design else { bail!("{quoted} holds Music 3, which makes songs and not speech") };
    fill(Weights::new(name, higgs.configs.clone(), &higgs.tokenizer_json)?, dir, model)
}

fn fill<C: Validate>(mut weights: Weights<C>, dir: &Path, model: Model) -> Result<Weights<C>> {
    let sums = Sums::of(dir)?;
    for (component, tensors) in model.tensors {
        let name = files::name_of(&model.files[&component][0]);
        for (tensor, rows) in &tensors {
            let stored =
                rows.stored().with_context(|| format!("{name} must be converted before {tensor} can be read"))?;
            weights.insert(component, tensor, stored.clone());
        }
        weights.set_file(component, WeightFile { sha256: sums.0.get(&name).cloned(), name });
    }
    Ok(weights)
}

/// The names that [`open`] accepts for a folder, sorted. Without variant files, each language model is a variant.
pub fn variants(dir: &Path) -> Result<Vec<String>> {
    let mut names = Variant::names(dir);
    if names.is_empty() {
        names = loose_files(dir)?.ranked(Component::LanguageModel).into_iter().map(variant_name).collect();
        names.sort();
    }
    Ok(names)
}

pub(crate) fn open_model(dir: &Path, wanted: Option<&str>, listener: Listener) -> Result<(String, Model)> {
    let names = Variant::names(dir);
    if names.is_empty() {
        return open_loose(dir, wanted, listener);
    }
    let latest = files::read_text(&dir.join(LATEST)).unwrap_or_default();
    let name = match wanted.or(names.iter().map(String::as_str).find(|name| *name == latest.trim())) {
        Some(name) => name,
        None if names.len() == 1 => &names[0],
        None => bail!("{} has several variants; choose one of {} with --variant", dir.display(), names.join(", ")),
    };
    ensure_known(dir, name, &names)?;
    let variant = Variant::read(dir, name)?;
    let mut sources = Vec::new();
    for &component in variant.family().components() {
        let path = files::inside(dir, variant.file(component))?;
        ensure!(path.exists(), "{} is missing, and the variant {name} needs it; convert it again", path.display());
        let source = Source::recognise(Container::open(&path)?)?;
        ensure!(
            source.family == variant.family() && source.components.contains_key(&component),
            "{} is not the {component} that {name} takes it for",
            path.display()
        );
        sources.push((component, source));
    }
    Ok((name.into(), Model::assemble(sources.iter().map(|(part, source)| (*part, source)).collect(), &[], listener)?))
}

fn open_loose(dir: &Path, wanted: Option<&str>, listener: Listener) -> Result<(String, Model)> {
    let found = loose_files(dir)?;
    let models = found.ranked(Component::LanguageModel);
    if let (Some(wanted), false) = (wanted, models.is_empty()) {
        ensure_known(dir, wanted, &models.iter().copied().map(variant_name).collect::<Vec<_>>())?;
    }
    let candidates = models.into_iter().filter(|source| wanted.is_none_or(|wanted| variant_name(source) == wanted));
    let model = candidates.max_by_key(|source| source.container.path.metadata().and_then(|file| file.modified()).ok());
    // The other components follow the language model: its type if they have it, or else the next more precise.
    let selection = found.select_by(|component, offers| match model {
        Some(model) if component == Component::LanguageModel => model,
        Some(model) => {
            let is_alike = |offer: &&&Source| offer.main_type() == model.main_type();
            let width = |source: &Source| source.main_type().parse().map_or(0, |dtype: DType| dtype.row_bytes(256));
            let finer = offers.iter().rev().find(|offer| width(offer) > width(model));
            offers.iter().find(is_alike).or(finer).unwrap_or(&offers[0])
        }
        None => offers[0],
    });
    let selection = selection.with_context(|| format!("{} is not a whole package", dir.display()))?;
    Ok((variant_name(selection[&Component::LanguageModel]), Model::assemble(selection, &[], listener)?))
}

fn loose_files(dir: &Path) -> Result<Found> {
    ensure!(
        !dir.is_file(),
        "{} is a file; give the folder that holds all five GGUFs, or Higgs Audio's two",
        dir.display()
    );
    let found = if dir.exists() { Found::ggufs_in(dir)? } else { Found::default() };
    if found.sources.is_empty() && found.broken.is_empty() && found.foreign.is_empty() {
        let quoted = format!("\"{}\"", dir.display());
        refuse_checkpoint(dir)?;
        let out = if dir == m3_quant::package::default_dir() { String::new() } else { format!(" --out {quoted}") };
        bail!("there is no package in {quoted}; make one with `m3-convert --type q4_0 --slim-head{out}`");
    }
    Ok(found)
}

/// Of either family, since the advice for a folder with no package would be to write one into it.
fn refuse_checkpoint(dir: &Path) -> Result<()> {
    let is_music = ["language_model", "text_encoders", "qwen_7B"].iter().any(|folder| dir.join(folder).is_dir());
    let (quoted, options) = (format!("\"{}\"", dir.display()), if is_music { " --type q4_0 --slim-head" } else { "" });
    ensure!(
        !is_music && !dir.join(crate::higgs::WEIGHTS).exists(),
        "{quoted} is a checkpoint; make a package of it with `m3-convert {quoted}{options}`"
    );
    Ok(())
}

fn ensure_known(dir: &Path, name: &str, names: &[String]) -> Result<()> {
    ensure!(
        names.iter().any(|known| known == name),
        "{} has no variant `{name}`; it has {}",
        dir.display(),
        names.join(", ")
    );
    Ok(())
}

/// `q4_0-slim` for `language_model_q4_0_slim.gguf`, and `q5_k_m` for `MiniMax-Music3-language_model-Q5_K_M.gguf`.
fn variant_name(language_model: &Source) -> String {
    let stem = language_model.container.path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    let tag = stem.rsplit(Component::LanguageModel.name()).next().unwrap_or_default().trim_start_matches(['_', '-']);
    if tag.is_empty() { language_model.main_type() } else { tag.replace("_slim", "-slim") }
}
