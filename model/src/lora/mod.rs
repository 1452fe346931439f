//! Adapters of every kind, bound to the model's tensors before anything is written or run.
//!
//! Whatever is not known to be harmless is refused by name: a wrong formula would still give a song.

mod advice;
mod base;
mod choice;
mod delta;
mod hot;
mod keys;
mod matrix;
mod parts;
mod place;
mod settings;
mod start;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use self::advice::Advice;
pub use self::base::Base;
#[cfg(feature = "hub")]
pub(crate) use self::choice::choose;
pub use self::choice::{CONFIG_FILE, Lora, PEFT_FILE, is_adapter};
pub use self::delta::Delta;
use self::delta::{Join, Term};
use self::hot::StartingFactors;
pub(crate) use self::hot::is_starting_factors;
use self::keys::{Parameter, Role};
use self::parts::{Part, Parts};
use self::place::Place;
use self::settings::{Kind, Settings};
use crate::Component;
use crate::container::Container;
use crate::source::Model;

/// What an adapter adds to each of the tensors that it changes.
pub struct Deltas {
    pub path: PathBuf,
    advice: Advice,
    deltas: BTreeMap<Component, BTreeMap<String, Delta>>,
}

impl Deltas {
    /// Fails unless every key binds and something changes.
    pub fn load(lora: &Lora, model: &Model) -> Result<Self> {
        Self::load_onto(lora, &Base::of_source(model).context("adapters are for Music 3")?)
    }

    pub fn load_onto(lora: &Lora, model: &Base) -> Result<Self> {
        let path = lora.file()?;
        let container = Container::open(&path).context("the adapter")?;
        let deltas = bind(&container, lora.strength, model);
        let deltas = deltas.with_context(|| format!("in the adapter {}", path.display()))?;
        Ok(Self { advice: Advice::read(&container), path, deltas })
    }

    /// What to tell whoever named it as `lora`: for a song with this `caption`, or with none for a merge.
    pub fn notices(&self, lora: &Lora, caption: Option<&str>) -> Vec<String> {
        let name = lora.name();
        [lora.choice(&self.path), self.advice.trigger(&name, caption), self.advice.strengths(&name)]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn delta(&self, component: Component, name: &str) -> Option<&Delta> {
        self.deltas.get(&component)?.get(name)
    }

    pub fn changes(&self, component: Component) -> bool {
        self.deltas.contains_key(&component)
    }

    pub fn tensors_changed(&self) -> usize {
        self.deltas.values().map(BTreeMap::len).sum()
    }

    /// All that its effect depends on, other than its file.
    pub fn settings(&self) -> String {
        self.deltas.values().flat_map(BTreeMap::values).map(Delta::settings).collect()
    }
}

fn bind(container: &Container, strength: f32, model: &Base) -> Result<BTreeMap<Component, BTreeMap<String, Delta>>> {
    let settings = Settings::read(container)?;
    let mut modules: BTreeMap<String, BTreeMap<Parameter, Parts>> = BTreeMap::new();
    for (key, raw) in container.tensors.iter().filter(|(key, _)| !hot::MARKERS.contains(&key.as_str())) {
        let (module, parameter, role) = keys::parse(key)?;
        let parts = modules.entry(module).or_default().entry(parameter).or_default();
        ensure!(parts.0.insert(role, Part { key, raw }).is_none(), "{key} is there in two spellings");
    }
    let is_pissa_delta = settings.kind == Some(Kind::PissaDelta);
    let starting_factors = is_pissa_delta.then(|| StartingFactors::find(container, &settings, model)).transpose()?;
    let binder = Binder { model, settings, starting_factors, strength };

    let targets = keys::targets(model);
    let mut all: BTreeMap<Component, BTreeMap<String, Delta>> = BTreeMap::new();
    for (module, parameters) in modules {
        let target = targets.get(&keys::normalise(&module));
        let (component, weights) =
            target.with_context(|| format!("{module} is not a layer of the language model or the DiT"))?;
        for (name, delta) in binder.module(parameters, *component, weights).context(module.clone())? {
            let earlier = all.entry(*component).or_default().insert(name.clone(), delta);
            ensure!(earlier.is_none(), "{module} and another module both change {name}");
        }
    }
    let changes_something = all.values().flat_map(BTreeMap::values).any(|delta| !delta.is_zero());
    ensure!(changes_something, "it is all zeros and would change nothing; it may have been saved before training");
    Ok(all)
}

struct Binder<'a> {
    model: &'a Base<'a>,
    settings: Settings,
    starting_factors: Option<StartingFactors>,
    strength: f32,
}

impl Binder<'_> {
    /// The deltas of one module, which covers some `weights` of the model.
    fn module(
        &self,
        mut parameters: BTreeMap<Parameter, Parts>,
        component: Component,
        weights: &[String],
    ) -> Result<Vec<(String, Delta)>> {
        let Self { model, settings, .. } = self;
        let alpha = parameters.get_mut(&Parameter::Weight).and_then(|parts| parts.0.remove(&Role::Alpha));
        let alpha = alpha.as_ref().map(Part::scalar).transpose()?;
        // Some trainers save an alpha for a module of which they change only the bias.
        if parameters.len() > 1 {
            parameters.retain(|_, parts| !parts.0.is_empty());
        }
        let (mut deltas, mut matrices_scale) = (Vec::new(), None);
        for (parameter, mut parts) in parameters {
            let place = Place::find(model, component, weights, parameter, &parts, settings.gate_first)?;
            let kind = settings.agree(parts.kind())?;
            let join = match kind {
                Some(Kind::Dora) => Join::Rescale(parts.take_lengths(place.shape[0])?.into()),
                Some(Kind::Hira) => Join::Multiply,
                _ => Join::Add,
            };
            let (mut term, rank) = parts.term(place.shape)?;
            let first = parts.0.values().next().context("it has no matrices")?.key;
            let mut scale = match kind {
                _ if parts.0.contains_key(&Role::UpBias) => {
                    matrices_scale.with_context(|| format!("{first} comes without its matrices"))?
                }
                Some(_) => *matrices_scale.insert(settings.scale(first, alpha, rank)?),
                None => 1.0,
            };
            if let Some(factors) = self.starting_factors.as_ref().filter(|_| kind.is_some()) {
                (term, scale) = (factors.complete(term, &weights[0])?, 1.0);
            }
            let start = settings.start.filter(|_| matches!(term, Term::LowRank { .. }));
            ensure!(
                start.is_none() || (place.tensors.len() == 1 && place.stray_row.is_none()),
                "its starting factors are of a matrix that the model does not have whole; {}",
                settings::SAVE_CONVERTED
            );
            let (term, strength, stray_row) = (Arc::new(term), self.strength, place.stray_row);
            deltas.extend(place.tensors.into_iter().map(|(name, first_row)| {
                (name, Delta { term: term.clone(), scale, strength, join: join.clone(), start, first_row, stray_row })
            }));
        }
        Ok(deltas)
    }
}
