//! From what a user gives as the model to a package on this machine. For a hub address, one variant is fetched.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_files::size;
use m3_quant::DType;
use serde_json::Value;

use super::{Address, Local, Missing, Published, Snapshot};
use crate::design::Design;
use crate::inventory::{HEAD, Types};
use crate::{Component, Event, Family, Listener};

/// What to take of a repository.
pub struct Wanted<'a> {
    /// With none, either will do.
    pub family: Option<Family>,
    pub variant: Option<&'a str>,
    /// Taken if no variant is named, and the repository has it.
    pub preferred: Option<&'a str>,
    /// The device's memory, where it is known. It is asked only for a choice or a download.
    pub memory: &'a dyn Fn() -> Result<Option<u64>>,
    /// What a model takes of it, with its tensors in some types.
    pub measure: &'a dyn Fn(&Design, &Types) -> Result<u64>,
}

/// A model that has been found, and perhaps not fetched yet.
pub struct Found(Place);

enum Place {
    Local(Local),
    Hub(Box<Snapshot>, Published),
}

/// A variant of which something must be fetched.
pub struct Download<'a> {
    pub variant: &'a Published,
    pub bytes: u64,
    /// With no tokenizer.
    pub design: Design,
}

/// Takes a local folder as it is. A variant that is in the cache is taken without asking the hub, unless the address names
/// a revision.
pub fn locate(model: &Path, wanted: &Wanted, listener: Listener) -> Result<Found> {
    let Some(address) = Address::parse(model)? else {
        return Ok(Found(Place::Local(Local { path: model.into(), variant: wanted.variant.map(Into::into) })));
    };
    if let Some((first, second)) = address.variant.as_deref().zip(wanted.variant) {
        ensure!(first.eq_ignore_ascii_case(second), "two variants are named, {first} and {second}; give one");
    }
    let wanted = Wanted { variant: address.variant.as_deref().or(wanted.variant), ..*wanted };
    on_the_hub(&address, &wanted, listener).with_context(|| format!("the hub model {address}"))
}

impl Found {
    /// None if all of its weights are here.
    pub fn download(&self, listener: Listener) -> Result<Option<Download<'_>>> {
        let Place::Hub(snapshot, variant) = &self.0 else { return Ok(None) };
        let mut describe = || {
            let bytes = snapshot.missing_bytes(variant.distinct_files())?;
            if bytes == 0 {
                return anyhow::Ok(None);
            }
            Ok(Some(Download {
                variant,
                bytes,
                design: design(variant, &snapshot.configs(variant.family, listener)?)?,
            }))
        };
        describe().with_context(|| format!("the hub model {}", snapshot.address))
    }

    /// With [`Missing::Report`], files that are not in the cache are an error, after a notice of their size.
    pub fn fetch(self, missing: Missing, listener: Listener) -> Result<Local> {
        let (snapshot, variant) = match self.0 {
            Place::Local(local) => return Ok(local),
            Place::Hub(snapshot, variant) => (snapshot, variant),
        };
        let mut fetch = || {
            ensure!(
                snapshot.fetch_variant(&variant, missing, listener)?,
                "its variant {} has not been fetched, and this command fetches no weights",
                variant.name
            );
            snapshot.remember()
        };
        fetch().with_context(|| format!("the hub model {}", snapshot.address))?;
        Ok(Local { path: snapshot.folder, variant: Some(variant.name) })
    }
}

fn on_the_hub(address: &Address, wanted: &Wanted, listener: Listener) -> Result<Found> {
    let usable = Snapshot::cached(address).into_iter().filter_map(|snapshot| {
        let choice = choose(&snapshot, &snapshot.whole_variants(), wanted, &mut |_| ()).ok()?;
        Some((choice.is_final && snapshot.is_conclusive(), snapshot, choice))
    });
    let is_pinned = |snapshot: &Snapshot| address.revision.as_ref().is_none_or(|it| snapshot.folder.ends_with(it));
    let (snapshot, choice) = match usable.min_by_key(|(suffices, ..)| !suffices) {
        Some((true, snapshot, choice)) if is_pinned(&snapshot) => (snapshot, choice),
        cached => {
            // A device that cannot be opened is better found before a download.
            (wanted.memory)()?;
            let suffices = cached.as_ref().is_some_and(|cached| cached.0);
            let snapshot = Snapshot::current(address, cached.map(|cached| cached.1), suffices, listener)?;
            let choice = choose(&snapshot, &snapshot.variants(listener)?, wanted, listener)?;
            (snapshot, choice)
        }
    };
    choice.reason.into_iter().for_each(|reason| listener(Event::notice(reason)));
    Ok(Found(Place::Hub(snapshot.into(), choice.variant)))
}

/// The released model's, unless the repository has `configs`.
fn design(variant: &Published, configs: &Option<BTreeMap<Component, Value>>) -> Result<Design> {
    let mut design = Design::released(variant.family, variant.has_slim_head());
    configs.iter().try_for_each(|configs| design.resize(configs))?;
    Ok(design)
}

impl Published {
    /// The type that a tensor usually has in a file of its name.
    pub fn usual_type(&self, component: Component, name: &str, shape: &[usize]) -> DType {
        let main = self.dtype(component).unwrap_or(DType::F32);
        match shape {
            [_, cols] if !cols.is_multiple_of(main.block_len()) => DType::F16,
            [_, _] if main.is_quantized() && name.contains("embed") => DType::F16,
            [_, _] if main.is_quantized() && name == HEAD => DType::Q8_0,
            [_, _] => main,
            _ => DType::F32,
        }
    }
}

struct Choice {
    variant: Published,
    /// Whether it is what was asked for, so that a longer list need not be looked at.
    is_final: bool,
    /// If the user named none.
    reason: Option<String>,
}

fn choose(snapshot: &Snapshot, variants: &[Published], wanted: &Wanted, listener: Listener) -> Result<Choice> {
    super::ensure_runnable(snapshot, variants, wanted.family)?;
    let named = wanted.variant.map(|name| super::require(variants, name)).transpose()?;
    if let Some(variant) = named.or_else(|| super::find(variants, wanted.preferred?)) {
        return Ok(Choice { variant: variant.clone(), is_final: true, reason: None });
    }

    let family = variants[0].family;
    let (configs, memory) = (snapshot.configs(family, listener)?, (wanted.memory)()?);
    let mut ranked = Vec::new();
    for variant in variants {
        ranked.push((variant, Estimate::of(variant, &design(variant, &configs)?, wanted)?));
    }
    // A plain model before an adapted one. 16 bits would double the download and the time, and gain next to nothing.
    ranked.sort_by_key(|(variant, estimate)| {
        let is_quantized = variant.dtype(Component::LanguageModel).is_none_or(|dtype| dtype.is_quantized());
        let precision = if is_quantized { estimate.planned } else { u64::MAX - estimate.planned };
        std::cmp::Reverse((
            variant.adapters.is_empty(),
            is_quantized,
            precision,
            variant.has_slim_head(),
            variant.bytes(),
        ))
    });
    let fitting = ranked.iter().find(|(_, estimate)| memory.is_none_or(|memory| estimate.needed <= memory));
    let smallest = || ranked.iter().min_by_key(|(variant, estimate)| (!variant.adapters.is_empty(), estimate.needed));
    let (variant, _) = fitting.or_else(smallest).context("it has no variant")?;

    let among = if snapshot.is_cached() { " that has been fetched" } else { "" };
    let why = match (fitting, memory) {
        (Some(_), Some(memory)) => format!("the best{among} that fits in {}", size(memory)),
        (None, Some(memory)) => format!("the smallest{among}, since {} leaves none of them much room", size(memory)),
        (_, None) => format!("the best{among}"),
    };
    let names = Vec::from_iter(variants.iter().map(|variant| variant.name.as_str())).join(", ");
    let (name, address) = (&variant.name, &snapshot.address);
    let reason = format!("taking the variant {name}, {why} (of {names}); {address}:VARIANT takes another");
    Ok(Choice {
        variant: (*variant).clone(),
        is_final: fitting.is_some() && wanted.preferred.is_none(),
        reason: Some(reason),
    })
}

/// A variant's memory on a device, from its files' names and sizes.
struct Estimate {
    /// Were its tensors of the types that are usual under those names.
    planned: u64,
    /// With whatever its files hold beyond those.
    needed: u64,
}

impl Estimate {
    fn of(variant: &Published, design: &Design, wanted: &Wanted) -> Result<Self> {
        let types = |component, name: &str, shape: &[usize]| variant.usual_type(component, name, shape);
        let mut usual = 0;
        for (component, tensors) in design.inventory() {
            let bytes =
                |(name, shape): &(String, Vec<usize>)| types(component, name, shape).row_bytes(shape.iter().product());
            usual += tensors.iter().map(bytes).sum::<usize>() as u64;
        }
        let planned = (wanted.measure)(design, &types)?;
        Ok(Self { planned, needed: planned.saturating_add(variant.bytes().saturating_sub(usual)) })
    }
}
