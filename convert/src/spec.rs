//! Specs: ordered rules that give each tensor its type.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use m3_files as files;
use m3_model::Component;
use m3_quant::DType;
use serde::Deserialize;

use crate::{Layout, Options};

const VERSION: u32 = 1;
const LONGEST_ANCESTRY: usize = 16;

macro_rules! shipped {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../specs/", $name, ".toml")))),*] };
}
const SHIPPED: [(&str, &str); 14] = shipped![
    "base",
    "f32",
    "f16",
    "bf16",
    "q8_0",
    "q6_k",
    "q5_k",
    "q5_0",
    "q4_k",
    "q4_0",
    "q4_0-depth-q6_k",
    "q4_0-depth-q4_k",
    "ar-q8",
    "ar-q4"
];

const MINIMAXMUSIC_BASE: (&str, &str) = shipped!["minimaxmusic"][0];

/// The names of the specs that are built in.
pub fn shipped_specs() -> impl Iterator<Item = &'static str> {
    SHIPPED.iter().map(|(name, _)| *name).filter(|&name| name != "base")
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SpecFile {
    version: Option<u32>,
    inherits: Option<String>,
    language_model: Option<Section>,
    rvq_depth_decoder: Option<Section>,
    condition_encoder: Option<Section>,
    transformer: Option<Section>,
    vocoder: Option<Section>,
    codec: Option<Section>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Section {
    r#type: Option<String>,
    #[serde(default)]
    rules: Vec<RuleEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleEntry {
    r#match: String,
    r#type: Option<String>,
    at_least: Option<String>,
}

/// A type, and words that say where it was asked for.
#[derive(Clone)]
pub struct Choice {
    pub dtype: DType,
    pub origin: String,
}

struct Rule {
    /// `None` for a rule from the command line, which sees every component.
    component: Option<Component>,
    glob: String,
    choice: Choice,
    /// The component's own type stands if it is as wide.
    is_floor: bool,
    is_users: bool,
}

impl Rule {
    fn matches(&self, component: Component, name: &str) -> bool {
        match self.component {
            Some(own) => own == component && glob_matches(&self.glob, name),
            None => glob_matches(&self.glob, name) || glob_matches(&self.glob, &format!("{component}/{name}")),
        }
    }
}

/// A spec with its ancestors and the command line's overrides folded in.
pub struct Spec {
    pub name: String,
    types: BTreeMap<Component, Choice>,
    rules: Vec<Rule>,
    /// Whether it has minimaxmusic.cpp's mix of types in place of our base.
    pub is_foreign: bool,
}

impl Spec {
    pub fn load(options: &Options) -> Result<Self> {
        let name = files::name_of(Path::new(&options.spec));
        let mut name = name.strip_suffix(".toml").unwrap_or(&name).to_owned();
        if name != options.spec && shipped_specs().any(|shipped| shipped.eq_ignore_ascii_case(&name)) {
            name += "-own";
        }
        for (part, dtype) in [("lm", options.lm_type), ("depth", options.depth_type), ("dit", options.dit_type)] {
            name.extend(dtype.map(|dtype| format!("-{part}-{dtype}")));
        }
        let is_foreign = options.layout == Layout::MinimaxMusic && options.has_shipped_spec();
        let mut spec = Self { name, types: BTreeMap::new(), rules: Vec::new(), is_foreign };
        for (component, dtype, flag) in [
            (Component::LanguageModel, options.lm_type, "--lm-type"),
            (Component::DepthDecoder, options.depth_type, "--depth-type"),
            (Component::Transformer, options.dit_type, "--dit-type"),
        ] {
            spec.types.extend(dtype.map(|dtype| (component, Choice { dtype, origin: flag.into() })));
        }
        for keep in &options.keep_types {
            let choice = Choice { dtype: keep.dtype, origin: format!("--keep-type `{}`", keep.glob) };
            spec.rules.push(Rule { component: None, glob: keep.glob.clone(), choice, is_floor: false, is_users: true });
        }
        spec.inherit(&options.spec, Path::new(""), 0)?;
        Ok(spec)
    }

    /// A spec need only cover the family that it is used for.
    pub fn require(&self, component: Component) -> Result<()> {
        let (name, has_type) = (&self.name, self.types.contains_key(&component));
        ensure!(has_type, "{name}.toml gives [{component}] no type; add one, or begin with `inherits = \"q8_0\"`");
        Ok(())
    }

    /// A spec that is not in a file yet. It can inherit from shipped specs.
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let mut spec = Self { name: name.into(), types: BTreeMap::new(), rules: Vec::new(), is_foreign: false };
        if let Some(parent) = spec.add(&format!("{name}.toml"), text, true)? {
            spec.inherit(&parent, Path::new(""), 1)?;
        }
        Ok(spec)
    }

    /// Adds a shipped spec or a file in `folder`, then its ancestors, behind all that is already there.
    fn inherit(&mut self, name: &str, folder: &Path, depth: usize) -> Result<()> {
        ensure!(depth < LONGEST_ANCESTRY, "{name} inherits from itself, or through over {LONGEST_ANCESTRY} specs");
        let path = folder.join(name);
        let shipped = match name {
            "base" if self.is_foreign => Some(&MINIMAXMUSIC_BASE),
            _ => SHIPPED.iter().find(|(shipped, _)| *shipped == name),
        };
        let (label, text) = match shipped {
            Some(&(name, text)) => (format!("{name}.toml"), text.into()),
            None if path.exists() => (files::name_of(&path), files::read_text(&path)?),
            None => {
                let names = shipped_specs().collect::<Vec<_>>().join(", ");
                bail!("the spec `{}` is neither a file nor one of {names}", path.display())
            }
        };
        match self.add(&label, &text, shipped.is_none()).with_context(|| format!("in the spec {}", path.display()))? {
            Some(parent) => self.inherit(&parent, path.parent().unwrap_or(folder), depth + 1),
            None => Ok(()),
        }
    }

    /// Adds one file's types and rules, and returns its parent.
    fn add(&mut self, label: &str, text: &str, is_users: bool) -> Result<Option<String>> {
        let file: SpecFile = toml::from_str(text)?;
        let version = file.version.unwrap_or(VERSION);
        ensure!(version == VERSION, "its version is {version}, and this m3 reads version {VERSION}; update m3");
        let sections = [
            file.language_model,
            file.rvq_depth_decoder,
            file.condition_encoder,
            file.transformer,
            file.vocoder,
            file.codec,
        ];
        for (component, section) in Component::ALL.into_iter().chain([Component::Codec]).zip(sections) {
            let Some(section) = section else { continue };
            if let Some(dtype) = section.r#type {
                let choice = Choice { dtype: dtype.parse()?, origin: format!("{label}: type") };
                self.types.entry(component).or_insert(choice);
            }
            for (number, entry) in (1..).zip(section.rules) {
                let rule = format!("rule {number} (`{}`)", entry.r#match);
                let (dtype, is_floor) = match (entry.r#type, entry.at_least) {
                    (Some(dtype), None) => (dtype, false),
                    (None, Some(dtype)) => (dtype, true),
                    _ => bail!("{rule} of [{component}] needs either `type` or `at_least`"),
                };
                let choice = Choice { dtype: dtype.parse().context(rule.clone())?, origin: format!("{label}: {rule}") };
                self.rules.push(Rule { component: Some(component), glob: entry.r#match, choice, is_floor, is_users });
            }
        }
        Ok(file.inherits)
    }

    /// The type of the tensors that no rule matches.
    pub fn main_type(&self, component: Component) -> DType {
        self.types[&component].dtype
    }

    pub fn has_rule_for(&self, component: Component, name: &str) -> bool {
        self.rules.iter().any(|rule| rule.matches(component, name))
    }

    /// Whether the user's own rule decides a tensor.
    pub fn is_tweaked(&self, component: Component, name: &str) -> bool {
        self.rules.iter().find(|rule| rule.matches(component, name)).is_some_and(|rule| rule.is_users)
    }

    pub fn choose(&self, component: Component, name: &str) -> &Choice {
        let main = &self.types[&component];
        let bits = |choice: &Choice| choice.dtype.row_bytes(256);
        match self.rules.iter().find(|rule| rule.matches(component, name)) {
            Some(rule) if !rule.is_floor || bits(&rule.choice) > bits(main) => &rule.choice,
            _ => main,
        }
    }

    /// Fails if one of the user's rules decides none of `tensors`, as it was surely meant to.
    pub fn check_rules(&self, tensors: &[(Component, &str)]) -> Result<()> {
        for (index, rule) in self.rules.iter().enumerate().filter(|(_, rule)| rule.is_users) {
            let origin = &rule.choice.origin;
            let scope = rule.component.map(|component| format!(" of the {component}")).unwrap_or_default();
            let matched: Vec<_> = tensors.iter().filter(|(component, name)| rule.matches(*component, name)).collect();
            ensure!(!matched.is_empty(), "{origin} matches no tensor{scope}; without it, --dry-run lists their names");
            // Overriding another file's rule is what inheritance is for; hiding one's own is a slip.
            let file = |rule: &Rule| rule.choice.origin.split([':', '`']).next().map(String::from);
            let earlier = || self.rules[..index].iter().filter(|other| file(other) == file(rule));
            let is_hidden =
                matched.iter().all(|(component, name)| earlier().any(|other| other.matches(*component, name)));
            ensure!(
                !is_hidden,
                "{origin} never applies: earlier rules take every tensor that it matches; put it first"
            );
        }
        Ok(())
    }
}

/// `*` stands for any run of characters and `?` for one.
fn glob_matches(glob: &str, name: &str) -> bool {
    let (glob, name) = (glob.as_bytes(), name.as_bytes());
    let (mut g, mut n) = (0, 0);
    // Where to go on from if the last `*` must swallow one more character.
    let mut retry = None;
    while n < name.len() {
        match (glob.get(g), retry) {
            (Some(b'*'), _) => (g, retry) = (g + 1, Some((g + 1, n + 1))),
            (Some(&c), _) if c == b'?' || c == name[n] => (g, n) = (g + 1, n + 1),
            (_, Some((after_star, next))) => (g, n, retry) = (after_star, next, Some((after_star, next + 1))),
            (_, None) => return false,
        }
    }
    glob[g..].iter().all(|&c| c == b'*')
}

#[cfg(test)]
mod tests {
    use super::glob_matches;

    #[test]
    fn globs_match_whole_names() {
        for (glob, name) in
            [("*", ""), ("a*b*c", "a.b.b.c"), ("*.norm?.*", "x.norm1.bias"), ("*ab", "aab"), ("a**", "a")]
        {
            assert!(glob_matches(glob, name), "{glob} {name}");
        }
        for (glob, name) in
            [("", "a"), ("a", "ab"), ("b*", "ab"), ("a?", "a"), ("*.1.*", "layers.11.x"), ("a.b", "axb")]
        {
            assert!(!glob_matches(glob, name), "{glob} {name}");
        }
    }
}
