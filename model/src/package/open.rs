//! Opens a folder of GGUFs for the runtime: our packages, and the GGUFs alone, ours or another project's.

use std::path::Component::Normal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};
use m3_files as files;
use m3_message::{Field, message};

use super::loose::Label;
use super::{LATEST, Sums, Variant, ensure_family, loose};
use crate::config::Validate;
use crate::container::Container;
use crate::design::Design;
use crate::source::{Found, Model, Source};
use crate::{Component, Family, Listener, WeightFile, Weights, higgs};

/// A repository of Music 3 in GGUFs.
const PUBLISHED: &str = "audio-cpp/MiniMax-Music3-GGUF";

/// Maps one variant of Music 3. By default it is the one converted last; in a folder without variant files, the newest.
pub fn open(dir: &Path, variant: Option<&str>) -> Result<Weights> {
    let (name, model) = open_model(dir, variant, &mut |_| {})?;
    ensure_family(&dir.display().to_string(), model.design.family(), Family::Music3)?;
    let Design::Music3(music) = &model.design else { unreachable!("the family was checked") };
    fill(Weights::new(name, music.configs.clone(), &music.tokenizer.json)?, dir, model)
}

/// Does the same for Higgs Audio.
pub fn open_higgs(dir: &Path, variant: Option<&str>) -> Result<higgs::Weights> {
    let quoted = format!("\"{}\"", dir.display());
    if !dir.is_file() && !variants(dir).is_ok_and(|variants| !variants.is_empty()) {
        refuse_checkpoint(dir)?;
        let cure = format!("make one with `m3-convert bosonai/higgs-tts-3-4b --out {quoted}`");
        bail!(message!(NotFound, format!("there is no package in {quoted}; {cure}")).about(Field::Model));
    }
    let (name, model) = open_model(dir, variant, &mut |_| {})?;
    ensure_family(&quoted, model.design.family(), Family::Higgs)?;
    let Design::Higgs(higgs) = &model.design else { unreachable!("the family was checked") };
    fill(Weights::new(name, higgs.configs.clone(), &higgs.tokenizer_json)?, dir, model)
}

fn fill<C: Validate>(mut weights: Weights<C>, dir: &Path, model: Model) -> Result<Weights<C>> {
    let sums = Sums::of(dir)?;
    weights.folder = Some(dir.into());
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

/// What `variants/LATEST` says.
pub fn latest(dir: &Path) -> Option<String> {
    files::read_text(&dir.join(LATEST)).ok().map(|name| name.trim().into())
}

/// The variant converted last; in a folder without variant files, the newest.
pub fn default_variant(dir: &Path) -> Result<String> {
    let names = Variant::names(dir);
    match (&names[..], latest(dir)) {
        ([], _) => Ok(open_loose(dir, None, &mut |_| ())?.0),
        ([only], _) => Ok(only.clone()),
        (_, Some(latest)) if names.contains(&latest) => Ok(latest),
        _ => {
            let choice = format!("{} has several variants; choose one of {} with ", dir.display(), names.join(", "));
            bail!(message!(Invalid, choice, Field::Variant))
        }
    }
}

pub fn open_model(dir: &Path, wanted: Option<&str>, listener: Listener) -> Result<(String, Model)> {
    let names = Variant::names(dir);
    if names.is_empty() {
        return open_loose(dir, wanted, listener);
    }
    let name = &wanted.map_or_else(|| default_variant(dir), |name| Ok(super::or_calibrated(&names, name).into()))?;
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
        let names = Vec::from_iter(models.iter().copied().map(variant_name));
        ensure_known(dir, wanted, &names).map_err(|unknown| why_unreadable(dir, wanted).unwrap_or(unknown))?;
    }
    let candidates = models.into_iter().filter(|source| wanted.is_none_or(|wanted| variant_name(source) == wanted));
    let model = candidates.max_by_key(|source| source.container.path.metadata().and_then(|file| file.modified()).ok());
    let selection = found.select_by(|component, offers| match model {
        Some(model) if component == Component::LanguageModel => model,
        _ => {
            let model = model.map(|model| label(model, Component::LanguageModel));
            let offer = model.and_then(|model| loose::companion(component, &model, offers, |it| label(it, component)));
            offer.unwrap_or(&offers[0])
        }
    });
    let selection = selection.with_context(|| format!("{} is not a whole package", dir.display()))?;
    Ok((variant_name(selection[&Component::LanguageModel]), Model::assemble(selection, &[], listener)?))
}

fn label(source: &Source, component: Component) -> Label {
    let tag = loose::tag(&files::name_of(&source.container.path), component).unwrap_or_default();
    Label { tag, dtype: source.main_type().parse().ok() }
}

/// The fault of a language model's file that would have been the variant `name`.
fn why_unreadable(dir: &Path, name: &str) -> Option<Error> {
    let is_it = |path: &PathBuf| {
        loose::tag(&files::name_of(path), Component::LanguageModel).is_some_and(|tag| tag.eq_ignore_ascii_case(name))
    };
    let path = files::list(dir).ok()?.into_iter().find(is_it)?;
    Container::open(&path).and_then(Source::recognise).err()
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
        let out =
            if dir == crate::folders::package(Family::Music3) { String::new() } else { format!(" --out {quoted}") };
        // A folder of the owner's name makes an id look like a path.
        let is_like_id = !dir.exists() && dir.components().map(|part| matches!(part, Normal(_))).eq([true, true]);
        let published = if is_like_id { format!("hf://{}", dir.display()) } else { PUBLISHED.into() };
        bail!(message!(
            NotFound,
            format!("there is no package in {quoted}; fetch a published one with "),
            (Field::Model, published),
            format!(", or make one with `m3-convert --type q4_0 --slim-head{out}`")
        ));
    }
    Ok(found)
}

/// Of either family, since the advice for a folder with no package would be to write one into it.
fn refuse_checkpoint(dir: &Path) -> Result<()> {
    let is_music = ["language_model", "text_encoders", "qwen_7B"].iter().any(|folder| dir.join(folder).is_dir());
    let (quoted, options) = (format!("\"{}\"", dir.display()), if is_music { " --type q4_0 --slim-head" } else { "" });
    ensure!(
        !is_music && !dir.join(crate::source::higgs::WEIGHTS).exists(),
        "{quoted} is a checkpoint; make a package of it with `m3-convert {quoted}{options}`"
    );
    Ok(())
}

pub fn ensure_known(dir: &Path, name: &str, names: &[String]) -> Result<()> {
    let unknown = || format!("{} has no variant `{name}`; it has {}", dir.display(), names.join(", "));
    ensure!(names.iter().any(|known| known == name), message!(NotFound, unknown()).about(Field::Variant));
    Ok(())
}

/// The family of the package in a folder. What is amiss is left for [`open`] to report.
pub fn family(dir: &Path) -> Family {
    let declared = Variant::names(dir).iter().find_map(|name| Some(Variant::read(dir, name).ok()?.family()));
    declared.or_else(|| Some(Found::ggufs_in(dir).ok()?.family())).unwrap_or(Family::Music3)
}

/// The [notice](crate::toy::notice) of a variant that is a toy. What is amiss is left for [`open`] to report.
pub fn toy_notice(dir: &Path, variant: Option<&str>) -> Option<&'static str> {
    open_model(dir, variant, &mut |_| ()).ok()?.1.design.toy_notice()
}

/// The end of its file's name, or else its type.
fn variant_name(language_model: &Source) -> String {
    let path = &language_model.container.path;
    let stem = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    let tag = loose::tag(&format!("{stem}.gguf"), Component::LanguageModel).unwrap_or(stem.replace("_slim", "-slim"));
    if tag.is_empty() { language_model.main_type() } else { tag }
}
