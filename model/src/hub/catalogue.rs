//! The variants that a repository publishes, ready to run: ours by their variant files, and others' by file names.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use m3_quant::DType;
use serde_json::Value;

use super::file::RemoteFile;
use super::snapshot::{Missing, Snapshot};
use crate::container::Container;
use crate::package::loose::Label;
use crate::package::{self, AdapterRecord, SUMS, Sums, Variant, loose};
use crate::{Component, Event, Family, Listener};

/// A variant whose files are all listed.
#[derive(Clone)]
pub struct Published {
    pub name: String,
    pub family: Family,
    pub files: BTreeMap<Component, RemoteFile>,
    pub adapters: Vec<AdapterRecord>,
}

impl Published {
    pub fn bytes(&self) -> u64 {
        self.distinct_files().map(|file| file.size).fold(0, u64::saturating_add)
    }

    /// One file may hold several components.
    pub fn distinct_files(&self) -> impl Iterator<Item = &RemoteFile> {
        BTreeMap::from_iter(self.files.values().map(|file| (&file.name, file))).into_values()
    }

    /// A component's main type, as its file's name gives it.
    pub fn dtype(&self, component: Component) -> Option<DType> {
        loose::dtype(&loose::tag(&self.files.get(&component)?.name, component)?)
    }

    pub fn has_slim_head(&self) -> bool {
        self.files[&Component::LanguageModel].name.contains("_slim")
    }
}

/// See [`package::find_name`].
pub fn find<'a>(variants: &'a [Published], wanted: &str) -> Option<&'a Published> {
    let name = package::find_name(variants.iter().map(|variant| variant.name.as_str()), wanted)?;
    variants.iter().find(|variant| variant.name == name)
}

pub fn require<'a>(variants: &'a [Published], wanted: &str) -> Result<&'a Published> {
    let names = Vec::from_iter(variants.iter().map(|variant| variant.name.as_str()));
    let names = if names.is_empty() { "none".into() } else { names.join(", ") };
    find(variants, wanted).with_context(|| format!("it has no variant `{wanted}`; it has {names}"))
}

impl Snapshot {
    /// A variant that cannot be used is left out, with a notice.
    pub fn variants(&self, listener: Listener) -> Result<Vec<Published>> {
        let names = Vec::from_iter(self.files.iter().filter_map(|file| Variant::name_in(&file.name)));
        if names.is_empty() {
            self.tell_unread_types(listener);
            return Ok(self.loose_variants());
        }
        let mut variants = Vec::new();
        for name in names {
            let text = self.text(&Variant::file_name(name), listener)?.unwrap_or_default();
            match Variant::parse(&text).and_then(|variant| self.described(name, variant)) {
                Ok(variant) => variants.push(variant),
                Err(error) => listener(Event::notice(format!("leaving out the variant {name}: {error:#}"))),
            }
        }
        Ok(variants)
    }

    fn described(&self, name: &str, variant: Variant) -> Result<Published> {
        let file = |&component: &Component| {
            let name = variant.file(component);
            Ok((component, self.file(name).with_context(|| format!("{name} is missing"))?.clone()))
        };
        let files = variant.family().components().iter().map(file).collect::<Result<_>>()?;
        Ok(Published { name: name.into(), family: variant.family(), files, adapters: variant.adapters })
    }

    /// The files that hold a component, going by their names, each with its tag.
    fn tagged(&self, component: Component) -> impl Iterator<Item = (&RemoteFile, String)> {
        self.listed_files().iter().filter_map(move |file| Some((file, loose::tag(&file.name, component)?)))
    }

    fn tell_unread_types(&self, listener: Listener) {
        let unread =
            Vec::from_iter(self.tagged(Component::LanguageModel).map(|(_, tag)| tag).filter(|tag| !is_read(tag)));
        if !unread.is_empty() && !self.is_cached() {
            listener(Event::notice(format!(
                "leaving out the variants {}, whose types m3 does not read",
                unread.join(", ")
            )));
        }
    }

    /// The largest first.
    fn offers(&self, component: Component) -> Vec<(&RemoteFile, String)> {
        let mut offers = Vec::from_iter(self.tagged(component).filter(|(_, tag)| is_read(tag)));
        // A bundle would bring components that the variant takes from other files.
        if offers.iter().any(|(file, _)| !loose::is_bundle(&file.name)) {
            offers.retain(|(file, _)| !loose::is_bundle(&file.name));
        }
        offers.sort_by_key(|(file, _)| Reverse(file.size));
        offers
    }

    fn companion(&self, component: Component, model: &str) -> Option<&RemoteFile> {
        let label = |tag: &str| Label { tag: tag.into(), dtype: loose::dtype(tag) };
        let offers = self.offers(component);
        let (best, _) = loose::companion(component, &label(model), &offers, |(_, tag)| label(tag))?;
        // Earlier releases fetched the depth decoder of the variant's own type, and their caches must still run.
        let own = offers.iter().find(|(_, tag)| tag == model);
        self.file(&best.name).or_else(|| self.file(&own?.0.name))
    }

    /// Those whose files are all at hand.
    fn loose_variants(&self) -> Vec<Published> {
        let family = if self.offers(Component::Codec).is_empty() { Family::Music3 } else { Family::Higgs };
        let variant = |(model, name): (&RemoteFile, String)| {
            let mut files = BTreeMap::from([(Component::LanguageModel, self.file(&model.name)?.clone())]);
            for &component in &family.components()[1..] {
                files.insert(component, self.companion(component, &name)?.clone());
            }
            Some(Published { name, family, files, adapters: Vec::new() })
        };
        self.offers(Component::LanguageModel).into_iter().filter_map(variant).collect()
    }

    /// Whether it is certain which files make up a variant. Without variant files, that takes the whole listing.
    pub fn is_conclusive(&self) -> bool {
        !self.is_cached() || self.fetched_as().is_some() || self.has_variant_files()
    }

    pub fn has_variant_files(&self) -> bool {
        self.files.iter().any(|file| Variant::name_in(&file.name).is_some())
    }

    /// The variants that need nothing more, going by their files' headers.
    pub fn whole_variants(&self) -> Vec<Published> {
        let mut variants = self.variants(&mut |_| ()).unwrap_or_default();
        variants.retain(|it| it.files.values().all(|file| Container::open(&self.folder.join(&file.name)).is_ok()));
        variants
    }

    /// The configs of the repository's model, if it has them as sidecars.
    pub fn configs(&self, family: Family, listener: Listener) -> Result<Option<BTreeMap<Component, Value>>> {
        let mut configs = BTreeMap::new();
        for &component in family.components() {
            let name = format!("config/{component}.json");
            let Some(text) = self.text(&name, listener)? else { return Ok(None) };
            configs
                .insert(component, serde_json::from_str(&text).with_context(|| format!("{name} is not valid JSON"))?);
        }
        Ok(Some(configs))
    }

    /// Fetches a variant's own files, and the small ones that all variants share. Returns whether all are there.
    pub fn fetch_variant(&self, variant: &Published, missing: Missing, listener: Listener) -> Result<bool> {
        let sums = self.text(SUMS, listener)?.map(|text| Sums::parse(&text)).transpose().context(SUMS)?;
        for file in variant.files.values() {
            if let Some((listed, actual)) = sums.as_ref().and_then(|sums| sums.0.get(&file.name)).zip(file.sha256()) {
                ensure!(
                    listed == actual,
                    "its {} is not the file that its {SUMS} lists; tell its publisher",
                    file.name
                );
            }
        }
        let (own, shared) = (Variant::file_name(&variant.name), package::sidecar_names(variant.family));
        let mut names = Vec::from_iter(variant.files.values().map(|file| file.name.as_str()));
        names.extend(shared.iter().map(String::as_str).chain([own.as_str(), SUMS]).chain(package::LEGAL));
        self.fetch(&names, missing, listener)
    }
}

/// A tag of no known type stands for blocks that m3 does not read.
fn is_read(tag: &str) -> bool {
    tag.is_empty() || loose::dtype(tag).is_some()
}

/// Fails with the cure if there is nothing of `family` to run.
pub fn ensure_runnable(snapshot: &Snapshot, variants: &[Published], family: Option<Family>) -> Result<()> {
    let address = &snapshot.address;
    match (variants.first(), family) {
        (Some(variant), Some(family)) => package::ensure_family("it", variant.family, family),
        (Some(_), None) => Ok(()),
        (None, _) if super::choose::checkpoint(&snapshot.files).is_empty() => {
            bail!("it has no whole package of MiniMax Music 3 or Higgs Audio v3 that m3 can read")
        }
        (None, _) => bail!("it is a checkpoint; make a package of it with `m3-convert {address}`"),
    }
}
