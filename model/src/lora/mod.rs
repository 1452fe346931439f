//! Adapters (LoRA, LoKr and plain differences), bound to the model's tensors before anything is written or run.

mod base;
mod choice;
mod delta;
mod keys;
mod place;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use m3_files as files;
use serde_json::Value;

pub use self::base::Base;
pub use self::choice::{CONFIG_FILE, Lora, PEFT_FILE};
pub use self::delta::Delta;
use self::delta::{Matrix, Term};
use self::keys::{Parameter, Role};
use self::place::Place;
use crate::Component;
use crate::container::{Container, Element, Format, Raw};
use crate::rows::sum_of_squares;
use crate::source::Model;

/// One of an adapter's tensors.
struct Part<'a> {
    key: &'a str,
    raw: &'a Raw,
}

/// Those that together change one parameter of a module.
type Parts<'a> = BTreeMap<Role, Part<'a>>;

/// What an adapter adds to each of the tensors that it changes.
pub struct Deltas {
    pub path: PathBuf,
    deltas: BTreeMap<Component, BTreeMap<String, Delta>>,
}

impl Deltas {
    /// Fails unless every key binds and something changes.
    pub fn load(lora: &Lora, model: &Model) -> Result<Self> {
        Self::load_onto(lora, &Base::of_source(model).context("adapters are for Music 3")?)
    }

    pub fn load_onto(lora: &Lora, model: &Base) -> Result<Self> {
        let path = lora.file();
        let container = Container::open(&path).context("the adapter")?;
        let mut adapter = Self { path, deltas: BTreeMap::new() };
        adapter
            .bind(&container, lora.strength, model)
            .with_context(|| format!("in the adapter {}", adapter.path.display()))?;
        Ok(adapter)
    }

    fn bind(&mut self, container: &Container, strength: f32, model: &Base) -> Result<()> {
        if let Some((kind, key)) = container.tensors.keys().find_map(|key| Some((keys::other_kind(key)?, key))) {
            bail!("it is {kind} (it has {key}), and m3 merges only LoRA, LoKr and .diff adapters");
        }
        let settings = Settings::read(container, &self.path)?;
        let mut modules: BTreeMap<String, BTreeMap<Parameter, Parts>> = BTreeMap::new();
        for (key, raw) in &container.tensors {
            let (module, parameter, role) = keys::parse(key)?;
            let parts = modules.entry(module).or_default().entry(parameter).or_default();
            ensure!(parts.insert(role, Part { key, raw }).is_none(), "{key} is there in two spellings");
        }

        let (targets, mut changes_something) = (keys::targets(model), false);
        for (module, mut parameters) in modules {
            let target = targets.get(&keys::normalise(&module));
            let (component, weights) =
                target.with_context(|| format!("{module} is not a layer of the language model or the DiT"))?;
            let alpha = parameters.get_mut(&Parameter::Weight).and_then(|parts| parts.remove(&Role::Alpha));
            let alpha = alpha.map(|Part { key, raw }| scalar(raw).context(key.to_owned())).transpose()?;
            // Some trainers save an alpha for a module of which they change only the bias.
            if parameters.len() > 1 {
                parameters.retain(|_, parts| !parts.is_empty());
            }
            let mut low_rank_scale = None;
            for (parameter, parts) in parameters {
                let place = Place::find(model, *component, weights, parameter, &parts, settings.gate_first)?;
                let (term, rank) = term(&parts, place.shape).context(module.clone())?;
                low_rank_scale = low_rank_scale.or(rank.map(|rank| settings.scale(&module, alpha, rank)));
                let scale = strength
                    * match parts.get(&Role::UpBias) {
                        Some(Part { key, .. }) => {
                            low_rank_scale.with_context(|| format!("{key} comes without its matrices"))?
                        }
                        None => rank.and(low_rank_scale).unwrap_or(1.0),
                    };
                changes_something |= !term.is_zero() && (scale != 0.0 || strength == 0.0);

                let term = Arc::new(term);
                for (name, first_row) in place.tensors {
                    let deltas = self.deltas.entry(*component).or_default();
                    ensure!(!deltas.contains_key(&name), "{module} and another module both change {name}");
                    deltas.insert(name, Delta { term: term.clone(), scale, first_row, stray_row: place.stray_row });
                }
            }
        }
        ensure!(changes_something, "it is all zeros and would change nothing; it may have been saved before training");
        Ok(())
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
        self.deltas.values().flat_map(BTreeMap::values).map(|delta| format!(" {}", delta.scale)).collect()
    }
}

/// Trainers save an alpha that was a Python integer as int64.
fn scalar(raw: &Raw) -> Result<f32> {
    let value = match (&raw.element, &raw.bytes[..]) {
        (Element::Other(name), bytes) if name == "I64" => i64::from_le_bytes(bytes.try_into()?) as f32,
        (Element::Other(name), bytes) if name == "I32" => i32::from_le_bytes(bytes.try_into()?) as f32,
        (Element::Other(name), bytes) if name == "F64" => f64::from_le_bytes(bytes.try_into()?) as f32,
        _ => raw.tensor()?.to_f32()[0],
    };
    ensure!(raw.count() == 1 && value.is_finite(), "it is not one finite number");
    Ok(value)
}

/// A module's delta, which must have `shape`, and the rank that its alpha is divided by, if alpha applies.
fn term(parts: &Parts, shape: [usize; 2]) -> Result<(Term, Option<usize>)> {
    let matrix = |role: Role| -> Result<Matrix> {
        let tensor = parts.get(&role).with_context(|| format!("its {role:?} matrix is missing"))?.raw.tensor()?;
        let values = tensor.to_f32();
        ensure!(sum_of_squares(&values).is_finite(), "its {role:?} matrix holds NaN or infinity");
        Ok(Matrix { cols: values.len() / tensor.shape()[0], values })
    };
    let pair = |left, right| -> Result<(Matrix, Matrix)> {
        let (left, right) = (matrix(left)?, matrix(right)?);
        let shapes = [[left.rows(), left.cols], [right.rows(), right.cols]];
        let fits = left.cols == right.rows() && left.rows() <= shape[0] && right.cols <= shape[1];
        ensure!(fits, "its factors are {shapes:?}, which do not give the model's {shape:?}");
        Ok((left, right))
    };
    let factor = |whole, a, b| -> Result<(Matrix, Option<usize>, usize)> {
        match parts.contains_key(&whole) {
            true => Ok((matrix(whole)?, None, 1)),
            false => pair(a, b).map(|(a, b)| (a.times(&b), Some(a.cols), 2)),
        }
    };

    let (term, rank, keys_used) = if let Some(Part { key, raw }) = parts.get(&Role::Diff).or(parts.get(&Role::UpBias)) {
        let tensor = raw.tensor().context((*key).to_owned())?;
        ensure!(!Term::any_row(&tensor, |row| !sum_of_squares(row).is_finite()), "{key} holds NaN or infinity");
        (Term::Dense(tensor), None, 1)
    } else if parts.keys().any(|&role| role >= Role::Outer) {
        let (outer, outer_rank, outer_keys) = factor(Role::Outer, Role::OuterA, Role::OuterB)?;
        let (inner, inner_rank, inner_keys) = factor(Role::Inner, Role::InnerA, Role::InnerB)?;
        (Term::Kronecker { outer, inner }, inner_rank.or(outer_rank), outer_keys + inner_keys)
    } else {
        let (up, down) = pair(Role::Up, Role::Down)?;
        let rank = up.cols;
        (Term::LowRank { up, down }, Some(rank), 2)
    };
    ensure!(keys_used == parts.len(), "it mixes keys of several kinds: {:?}", parts.keys());
    ensure!(term.shape() == shape, "its delta is {:?}, but the model's tensor is {shape:?}", term.shape());
    Ok((term, rank))
}

/// What an adapter says outside its tensors.
struct Settings {
    /// The file's metadata, and then `adapter_config.json`: the first to have a key is believed.
    layers: Vec<HashMap<String, Value>>,
    /// It was trained with the halves of the DiT's `ff_in` the other way round.
    gate_first: bool,
}

impl Settings {
    fn read(container: &Container, path: &Path) -> Result<Self> {
        let entries = |json: Value| -> HashMap<String, Value> { serde_json::from_value(json).unwrap_or_default() };
        let mut layers = Vec::new();
        if let Format::Safetensors(metadata) = &container.format {
            let parse =
                |text: &String| serde_json::from_str(&text.to_lowercase()).unwrap_or_else(|_| Value::from(&**text));
            layers.push(metadata.iter().map(|(key, text)| (key.clone(), parse(text))).collect());
            // diffusers keeps PEFT's config here, with the component in front of each key.
            layers.extend(metadata.get("lora_adapter_metadata").map(|text| entries(parse(text))));
        }
        let config = files::folder_of(path).join(CONFIG_FILE);
        if config.exists() {
            layers.push(entries(files::read_json(&config)?));
        }

        let is_set = |value: &Value| *value == true || *value == 1;
        for (key, value) in layers.iter().flatten() {
            let names_kind = ["init_lora_weights", "peft_type"].iter().any(|name| key.ends_with(name));
            let kind = if is_set(value) {
                keys::other_kind(key)
            } else {
                value.as_str().filter(|_| names_kind).and_then(keys::other_kind)
            };
            if let Some(kind) = kind {
                bail!("it is {kind} ({key} is {value}), and m3 merges only LoRA, LoKr and .diff adapters");
            }
        }
        let gate_first =
            layers.iter().flatten().any(|(key, value)| key.ends_with("swiglu_gate_first") && is_set(value));
        Ok(Self { layers, gate_first })
    }

    /// The first of `keys` that is set, either for the module's own component or for all.
    fn get(&self, module: &str, keys: &[&str]) -> Option<&Value> {
        let component = module.split('.').next().unwrap_or_default();
        self.layers
            .iter()
            .find_map(|layer| keys.iter().find_map(|key| layer.get(&format!("{component}.{key}")).or(layer.get(*key))))
    }

    /// With no alpha anywhere, the scale is 1.
    fn scale(&self, module: &str, own_alpha: Option<f32>, rank: usize) -> f32 {
        let patterns = self.get(module, &["alpha_pattern"]).and_then(Value::as_object).into_iter().flatten();
        let dotted = |name: &str| format!(".{}", keys::unwrap(name).to_lowercase());
        let mut patterns = patterns.filter(|(end, _)| dotted(module).ends_with(&dotted(end)));
        let shared =
            patterns.next().map(|(_, alpha)| alpha).or(self.get(module, &["lora_alpha", "alpha", "ss_network_alpha"]));
        let is_stabilised =
            own_alpha.is_none() && self.get(module, &["use_rslora"]).is_some_and(|value| *value == true);
        let divisor = if is_stabilised { (rank as f32).sqrt() } else { rank as f32 };
        own_alpha.or(shared.and_then(Value::as_f64).map(|alpha| alpha as f32)).map_or(1.0, |alpha| alpha / divisor)
    }
}
