//! What an adapter says outside its matrices: its kind, and how they are scaled.

use anyhow::{Context, Result, bail, ensure};
use fancy_regex::Regex;
use indexmap::IndexMap;
use m3_files as files;
use serde::Deserialize;
use serde_json::Value;

use super::start::Start;
use super::{CONFIG_FILE, hot, keys};
use crate::container::{Container, Format};

pub const SAVE_CONVERTED: &str = "have PEFT save it as a plain LoRA, with path_initial_model_for_weight_conversion";

/// The keys of a config that are obeyed here.
const OBEYED: &str = "peft_type init_lora_weights use_dora use_rslora r rank_pattern lora_alpha alpha alpha_pattern \
    swiglu_gate_first hot_step_pissa_residual";
/// Those that are of use only in training, or whose effect the tensors or `init_lora_weights` show.
const HARMLESS: &str = "auto_mapping base_model_name_or_path revision peft_version task_type inference_mode \
    runtime_config target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias lora_bias \
    fan_in_fan_out lora_dropout hira_dropout rank_dropout rank_dropout_scale module_dropout init_weights \
    decompose_both decompose_factor use_effective_conv2d megatron_core qalora_group_size eva_config corda_config \
    astra_config loftq_config lora_ga_config";
/// The values of `init_lora_weights` that leave the model's weights as they are.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// Kinds whose tensors look like a LoRA's. A file's metadata is free in form, but must not claim one of these.
const HIDDEN_KINDS: [&str; 3] = ["pissa", "olora", "hira"];

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Kind {
    #[strum(to_string = "LoRA")]
    Lora,
    #[strum(to_string = "DoRA")]
    Dora,
    #[strum(to_string = "HiRA")]
    Hira,
    #[strum(to_string = "LoHa")]
    Loha,
    #[strum(to_string = "LoKr")]
    Lokr,
    #[strum(to_string = "a PiSSA delta")]
    PissaDelta,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Setting {
    /// Patterns are tried in their order, which a `Value` would lose.
    Numbers(IndexMap<String, f32>),
    Other(Value),
}

impl Setting {
    /// A feature that is off means nothing, whether or not we know it. PEFT writes every one that it has.
    fn is_off(&self) -> bool {
        match self {
            Self::Numbers(numbers) => numbers.is_empty(),
            Self::Other(value) => value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty),
        }
    }
}

/// Settings by name, which may have a component and a dot in front.
type Layer = IndexMap<String, Setting>;

fn name_of(key: &str) -> &str {
    key.rsplit('.').next().unwrap_or(key)
}

fn is_true(value: &Value) -> bool {
    *value == true || *value == 1
}

/// Regular expressions for the names of modules, each with its number.
struct Patterns(Vec<([Regex; 2], f32)>);

pub struct Settings {
    /// The file's metadata, the config in that, and `adapter_config.json`: the first to have a key is believed.
    layers: Vec<Layer>,
    /// By the whole key of their setting.
    patterns: IndexMap<String, Patterns>,
    /// What the config or a marker says that it is.
    pub kind: Option<Kind>,
    pub start: Option<Start>,
    /// It was trained with the halves of the DiT's `ff_in` the other way round.
    pub gate_first: bool,
}

impl Settings {
    pub fn read(container: &Container) -> Result<Self> {
        let mut layers = Vec::new();
        if let Format::Safetensors(metadata) = &container.format {
            // Python writes `True`.
            let parse = |text: &String| {
                let parsed = serde_json::from_str(text).or_else(|_| serde_json::from_str(&text.to_lowercase()));
                parsed.unwrap_or_else(|_| Setting::Other(text.as_str().into()))
            };
            layers.push(Layer::from_iter(metadata.iter().map(|(key, text)| (key.clone(), parse(text)))));
            // diffusers keeps PEFT's config here.
            if let Some(text) = metadata.get("lora_adapter_metadata") {
                layers.push(serde_json::from_str(text).context("its lora_adapter_metadata is not a JSON object")?);
            }
        }
        let free_layers = layers.len().min(1);
        let config = container.path.with_file_name(CONFIG_FILE);
        if config.exists() {
            let layer = serde_json::from_str(&files::read_text(&config)?);
            layers.push(layer.with_context(|| format!("{} is not a JSON object", config.display()))?);
        }

        let mut settings = Self { layers, patterns: IndexMap::new(), kind: None, start: None, gate_first: false };
        settings.kind = match (settings.named_kind()?, hot::marker(container)?) {
            (Some(named), Some(marked)) if named != marked => {
                bail!("its tensors are marked as {marked}, but its config is of {named}; put its own config beside it")
            }
            (named, marked) => marked.or(named),
        };
        settings.start = settings.named_start()?;
        settings.gate_first = settings.is_on("swiglu_gate_first");
        settings.ensure_known(free_layers)?;
        for (key, setting) in settings.layers.iter().rev().flatten() {
            if ["alpha_pattern", "rank_pattern"].contains(&name_of(key)) && !setting.is_off() {
                settings.patterns.insert(key.clone(), Patterns::new(setting).context(format!("its {key}"))?);
            }
        }
        Ok(settings)
    }

    /// Of one setting, for any component.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &Value> {
        self.layers.iter().flatten().filter_map(move |(key, setting)| match setting {
            Setting::Other(value) if name_of(key) == name && !value.is_null() => Some(value),
            _ => None,
        })
    }

    fn is_on(&self, name: &str) -> bool {
        self.values(name).any(is_true)
    }

    fn named_kind(&self) -> Result<Option<Kind>> {
        let named = self.values("peft_type").map(|name| match &*name.as_str().unwrap_or_default().to_uppercase() {
            "LORA" => Ok(Kind::Lora),
            "HIRA" => Ok(Kind::Hira),
            "LOHA" => Ok(Kind::Loha),
            "LOKR" => Ok(Kind::Lokr),
            _ => bail!("its peft_type is {name}, and m3 computes only LORA, HIRA, LOHA and LOKR"),
        });
        Ok(match named.collect::<Result<Vec<_>>>()?.first() {
            None | Some(Kind::Lora) if self.values(hot::STARTING_FACTORS).any(|name| name != "") => {
                Some(Kind::PissaDelta)
            }
            _ if self.is_on("use_dora") => Some(Kind::Dora),
            named => named.copied(),
        })
    }

    fn named_start(&self) -> Result<Option<Start>> {
        let start = |value: &Value| match value.as_str().map(str::to_lowercase).as_deref() {
            None if value.is_boolean() => Ok(None),
            Some(name) if PLAIN_STARTS.contains(&name) => Ok(None),
            Some("olora") => Ok(Some(Start::Olora)),
            Some("pissa") => Ok(Some(Start::Pissa)),
            Some(name) if name.starts_with("pissa_niter") => {
                bail!("its init_lora_weights is {value}, a PiSSA from random factors that it lacks; {SAVE_CONVERTED}")
            }
            _ => bail!(
                "its init_lora_weights is {value}, so it may have been trained on weights that its file does not give; \
                 {SAVE_CONVERTED}"
            ),
        };
        let starts = self.values("init_lora_weights").map(start).collect::<Result<Vec<_>>>()?;
        let first = starts.first().copied().flatten();
        ensure!(starts.iter().all(|start| *start == first), "its settings disagree on init_lora_weights");
        Ok(first)
    }

    /// The first `free_layers` are metadata, where a trainer may note anything.
    fn ensure_known(&self, free_layers: usize) -> Result<()> {
        for switch in ["use_dora", "use_rslora", "swiglu_gate_first"] {
            if let Some(value) = self.values(switch).find(|&value| !(value.is_boolean() || *value == 0 || *value == 1))
            {
                bail!("its {switch} is {value}, and must be true or false");
            }
        }
        let is_listed = |name| [OBEYED, HARMLESS].iter().flat_map(|list| list.split(' ')).any(|known| known == name);
        let is_hidden = !matches!(self.kind, Some(Kind::Hira | Kind::PissaDelta)) && self.start.is_none();
        for (index, layer) in self.layers.iter().enumerate() {
            for (key, setting) in layer.iter().filter(|(key, setting)| !is_listed(name_of(key)) && !setting.is_off()) {
                let claims_a_kind = [hot::DELTA_NOTE, "alora_invocation_tokens"].contains(&name_of(key))
                    || (key.split(['_', '.']).any(|word| HIDDEN_KINDS.contains(&word))
                        && matches!(setting, Setting::Other(value) if is_true(value)));
                ensure!(
                    index < free_layers && !(claims_a_kind && is_hidden),
                    "it sets {key}, whose effect m3 does not compute; if that has none on the weights, remove it"
                );
            }
        }
        Ok(())
    }

    /// The kind of a module whose keys are those of `found`.
    pub fn agree(&self, found: Option<Kind>) -> Result<Option<Kind>> {
        match (self.kind, found) {
            (Some(Kind::Hira | Kind::PissaDelta), Some(Kind::Lora)) => Ok(self.kind),
            // HOT-Step's marker has no value for LoKr.
            (Some(Kind::Lora), Some(Kind::Lokr)) => Ok(found),
            (Some(named), Some(found)) if named != found => {
                bail!("its keys are those of {found}, but its settings are of {named}; put its own config beside it")
            }
            _ => Ok(found),
        }
    }

    /// For the module that has `key`, with the `rank` of its factors if they have one. With no alpha anywhere, it is 1.
    pub fn scale(&self, key: &str, own_alpha: Option<f32>, rank: Option<usize>) -> Result<f32> {
        let module = keys::module_of(key);
        let component = keys::unwrap(module).split('.').next().unwrap_or_default().to_owned();
        let spellings = |name: &str| [format!("{component}.{name}"), name.to_owned()];
        let get = |names: &[&str]| {
            let wanted = Vec::from_iter(names.iter().flat_map(|name| spellings(name)));
            self.layers.iter().find_map(|layer| wanted.iter().find_map(|key| Some((key.clone(), layer.get(key)?))))
        };
        let number = |patterns: &str, names: &[&str]| -> Result<Option<f32>> {
            let patterns = spellings(patterns).into_iter().find_map(|key| self.patterns.get(&key));
            let shared = get(names).filter(|(_, setting)| !setting.is_off()).map(|(key, setting)| {
                let number = if let Setting::Other(value) = setting { value.as_f64() } else { None };
                number.map(|it| it as f32).filter(|it| it.is_finite()).with_context(|| format!("{key} is no number"))
            });
            patterns.map(|it| it.find(module)).transpose()?.flatten().map(Ok).or(shared).transpose()
        };

        // Where LoKr's factors are both whole, LyCORIS does not scale them, but PEFT does.
        let configured = || if self.kind == Some(Kind::Lokr) { number("rank_pattern", &["r"]) } else { Ok(None) };
        let Some(rank) = rank.map_or_else(configured, |rank| Ok(Some(rank as f32)))? else { return Ok(1.0) };
        ensure!(rank >= 1.0, "its rank is {rank}");
        if let Some(alpha) = own_alpha {
            return Ok(alpha / rank);
        }
        let is_stabilised = matches!(get(&["use_rslora"]), Some((_, Setting::Other(value))) if is_true(value));
        let alpha = number("alpha_pattern", &["lora_alpha", "alpha", "ss_network_alpha"])?;
        Ok(alpha.map_or(1.0, |alpha| alpha / if is_stabilised { rank.sqrt() } else { rank }))
    }
}

impl Patterns {
    fn new(setting: &Setting) -> Result<Self> {
        let Setting::Numbers(numbers) = setting else { bail!("it does not give a number for each pattern") };
        let compile = |pattern: &str| {
            Regex::new(&format!(r"^(?:.*\.)?(?:{pattern})$")).with_context(|| format!("cannot read {pattern:?}"))
        };
        let both = |(pattern, &number): (&String, _)| {
            let written = compile(pattern)?;
            let plain = Some(keys::unwrap(pattern)).filter(|plain| plain != pattern).and_then(|it| compile(&it).ok());
            Ok(([plain.unwrap_or_else(|| written.clone()), written], number))
        };
        numbers.iter().map(both).collect::<Result<_>>().map(Self)
    }

    /// As in PEFT, the first that matches the model's own name for the module, or all that follows a dot in that.
    /// Wrappers may have been put on or taken off since the patterns were written.
    fn find(&self, module: &str) -> Result<Option<f32>> {
        let plain = keys::unwrap(module);
        let names = [keys::own_name(&plain), keys::own_name(module)];
        for (patterns, number) in &self.0 {
            for (pattern, name) in patterns.iter().zip(names) {
                if pattern.is_match(name).with_context(|| format!("cannot match {pattern}"))? {
                    return Ok(Some(*number));
                }
            }
        }
        Ok(None)
    }
}
