//! What a conversion will write: each tensor's type and each file's header, settled before any weight is read.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, ensure};
use m3_files as files;
use m3_files::size;
use m3_kernels::cuda;
use m3_model::design::Design;
use m3_model::inventory::{Inventory, group_of};
use m3_model::package::{AdapterRecord, CALIBRATED, loose};
use m3_model::rows::Run;
use m3_model::source::Model;
use m3_model::{Component, Event, Family, Listener, package};
use m3_quant::gguf::Header;
use m3_quant::{DType, Tensor};
use m3_runtime::estimate::{self, Usage};
use serde::{Serialize, Serializer};
use serde_json::json;

use crate::minimaxmusic;
use crate::options::{Layout, Options, Repeat, VariantName};
use crate::provenance::{self, Keys};
use crate::spec::Spec;

/// A tensor of a package.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlannedTensor {
    pub component: Component,
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: DType,
    /// What chose the type.
    pub rule: String,
    /// Whether its shape refused the type that the rule asked for.
    pub(crate) fell_back: bool,
    /// Whether the rule is the user's own.
    is_tweaked: bool,
}

impl PlannedTensor {
    fn fixed(component: Component, name: String, shape: Vec<usize>, dtype: DType, rule: &str) -> Self {
        Self { component, name, shape, dtype, rule: rule.into(), fell_back: false, is_tweaked: false }
    }

    pub(crate) fn bytes(&self) -> usize {
        Tensor::size_of(self.dtype, &self.shape).expect("a type that suits the shape")
    }
}

pub(crate) struct PlannedFile {
    pub component: Component,
    /// Its name, unless another variant's file has it.
    pub name: String,
    pub header: Vec<u8>,
    pub main_type: DType,
    pub tensors: Vec<PlannedTensor>,
    pub len: u64,
    /// The SHA-256 of the importance file that guides its tensors.
    pub calibration: Option<String>,
    /// Whether no rule of the user's, no calibration and no adapter has shaped it.
    pub is_plain: bool,
}

/// The keys that tell the origin of a file of some tensors.
pub(crate) type Provenance<'a> = dyn Fn(&[PlannedTensor]) -> Result<Keys> + 'a;

/// Displays as the table that `--dry-run` prints, and serializes as an entry of its JSON.
pub struct Plan {
    pub(crate) variant: VariantName,
    pub(crate) adapters: Vec<AdapterRecord>,
    pub(crate) files: Vec<PlannedFile>,
    design: Design,
    /// The length of audio for which it shows the memory.
    seconds: f64,
}

impl Plan {
    /// The `adapters` include those that the source has in it already.
    pub(crate) fn new(
        options: &Options,
        spec: &Spec,
        design: &Design,
        adapters: Vec<AdapterRecord>,
        keys: &Provenance,
        listener: Listener,
    ) -> Result<Self> {
        let tensors = assign_types(design.inventory(), spec, listener)?;
        let mut stem = spec.name.clone();
        if !options.keep_types.is_empty() {
            let rules = String::from_iter(options.keep_types.iter().map(|it| format!("{}={}\n", it.glob, it.dtype)));
            stem += &format!("-keep-{}", &files::sha256(rules)[..6]);
        }
        Self::of(options, &stem, design, adapters, tensors, keys, |component| spec.main_type(component))
    }

    /// With the types and the names that a variant had before.
    pub(crate) fn repeated(
        options: &Options,
        Repeat { record, file_names }: &Repeat,
        design: &Design,
        adapters: Vec<AdapterRecord>,
        keys: &Provenance,
    ) -> Result<Self> {
        let mut tensors = Vec::new();
        let mut main_types = BTreeMap::new();
        for (component, list) in design.inventory() {
            main_types.insert(component, record.dtype(component, None)?);
            for (name, shape) in list {
                let dtype = record.dtype(component, Some(&name))?;
                ensure!(
                    fallback(dtype, &shape).is_none(),
                    "the record gives {name} the type {dtype}, which it cannot have"
                );
                tensors.push(PlannedTensor::fixed(component, name, shape, dtype, "as recorded"));
            }
        }
        let mut plan = Self::of(options, "", design, adapters, tensors, keys, |component| main_types[&component])?;
        for file in &mut plan.files {
            file.name = file_names.get(&file.component).unwrap_or(&file.name).clone();
        }
        Ok(plan)
    }

    /// Keeps the types that a published variant has.
    pub(crate) fn as_stored(options: &Options, name: &str, model: &Model, merged: Vec<AdapterRecord>) -> Result<Self> {
        let mut tensors = Vec::new();
        for (component, list) in model.design.inventory() {
            for (name, shape) in list {
                let dtype = model.tensors[&component][&name].runs().iter().find_map(Run::dtype).unwrap_or(DType::F32);
                tensors.push(PlannedTensor::fixed(component, name, shape, dtype, "as published"));
            }
        }
        let main_type = |component| {
            let tag = loose::tag(&files::name_of(&model.files[&component][0]), component);
            tag.and_then(|tag| loose::dtype(&tag)).unwrap_or(DType::F32)
        };
        // An adapted variant's name is made again, from the spec's and the adapters'.
        let stem = name.rsplit_once('+').filter(|_| !merged.is_empty()).map_or(name, |(stem, _)| stem);
        let keys = |tensors: &[PlannedTensor]| provenance::of_copy(model, tensors);
        let stem = stem.strip_suffix("-slim").unwrap_or(stem);
        Self::of(options, stem, &model.design, merged, tensors, &keys, main_type)
    }

    fn of(
        options: &Options,
        stem: &str,
        design: &Design,
        adapters: Vec<AdapterRecord>,
        tensors: Vec<PlannedTensor>,
        keys: &Provenance,
        main_type: impl Fn(Component) -> DType,
    ) -> Result<Self> {
        let mut files = Vec::new();
        for &component in design.family().components() {
            let dtype = main_type(component);
            let tensors: Vec<_> = tensors.iter().filter(|tensor| tensor.component == component).cloned().collect();
            let (name, mut header) = match options.layout {
                Layout::M3 => (file_name(design, component, dtype), describe(design, &tensors, dtype)?),
                Layout::MinimaxMusic => {
                    (minimaxmusic::file_name(component, dtype), minimaxmusic::describe(design, &tensors, dtype)?)
                }
            };
            let mut keys = keys(&tensors)?;
            provenance::write(&keys, &mut header)?;
            let bytes = header.to_bytes()?;
            files.push(PlannedFile {
                component,
                name,
                len: (bytes.len() + header.data_len()) as u64,
                header: bytes,
                main_type: dtype,
                is_plain: !provenance::tells_of_changes(&keys) && tensors.iter().all(|tensor| !tensor.is_tweaked),
                calibration: keys.remove(provenance::CALIBRATION),
                tensors,
            });
        }
        let calibration = files.iter().find_map(|file| file.calibration.as_ref()?.get(..6));
        let calibration = calibration.filter(|_| !stem.contains(CALIBRATED)).map(|hash| format!("{CALIBRATED}{hash}"));
        let slim = if design.has_slim_head() { "-slim" } else { "" };
        let variant = match &options.name {
            Some(name) => name.clone(),
            None => VariantName::adapted(&format!("{stem}{}{slim}", calibration.unwrap_or_default()), &adapters)
                .context("the spec's file name will not do, so give --name")?,
        };
        let seconds = options.fit.as_ref().and_then(|fit| fit.budget.seconds()).unwrap_or(60.0);
        Ok(Self { variant, adapters, files, design: design.clone(), seconds })
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &PlannedTensor> {
        self.files.iter().flat_map(|file| &file.tensors)
    }

    /// Each file's name, its header and its whole length.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &[u8], u64)> {
        self.files.iter().map(|file| (file.name.as_str(), &file.header[..], file.len))
    }

    /// The GPU memory that so much audio takes, with the whole model resident.
    pub fn device_bytes(&self, seconds: f64) -> Result<u64> {
        Ok(stage_bytes(&self.design, self.tensors(), Usage { seconds, ..Usage::default() })?.iter().sum())
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.len).sum()
    }
}

/// To compose and to render, by the runtime's own dry run on a typical card.
pub(crate) fn stage_bytes<'a>(
    design: &Design,
    tensors: impl IntoIterator<Item = &'a PlannedTensor>,
    usage: Usage,
) -> Result<[u64; 2]> {
    let types = BTreeMap::from_iter(tensors.into_iter().map(|it| ((it.component, it.name.as_str()), it.dtype)));
    // A folded vocoder's tensors have other names.
    let dtype = |component, name: &str, _: &[usize]| types.get(&(component, name)).copied().unwrap_or(DType::F32);
    estimate::stage_bytes(&cuda::on_paper(), design, &dtype, usage)
}

fn file_name(design: &Design, component: Component, dtype: DType) -> String {
    match component {
        Component::LanguageModel if design.has_slim_head() => format!("{component}_{dtype}_slim.gguf"),
        Component::LanguageModel | Component::DepthDecoder | Component::Transformer => {
            format!("{component}_{dtype}.gguf")
        }
        Component::ConditionEncoder | Component::Vocoder | Component::Codec => format!("{component}.gguf"),
    }
}

/// A header of our layout, but for the keys that tell its origin. For Music 3 it has those that audio.cpp needs.
fn describe(design: &Design, tensors: &[PlannedTensor], main_type: DType) -> Result<Header> {
    let (family, component) = (design.family(), tensors[0].component);
    let mut header = Header::default();
    for tensor in tensors {
        header.tensor(&tensor.name, tensor.dtype, &tensor.shape)?;
    }
    match family {
        Family::Music3 => {
            header.text("general.architecture", "audiocpp");
            header.text("general.name", "MiniMax-Music3");
            header.text("audiocpp.tensor_name_format", "native");
            header.text("audiocpp.weight_type", &main_type.to_string());
            let (names, shapes): (Vec<_>, Vec<_>) = header.records().into_iter().unzip();
            header.texts("audiocpp.tensor_names", names.iter().map(String::as_str));
            header.i32s("audiocpp.tensor_ranks", shapes.iter().map(|shape| shape.len() as i32));
            header.i64s("audiocpp.tensor_shapes", shapes.iter().flatten().map(|&dim| dim as i64));
        }
        Family::Higgs => {
            header.text("general.architecture", "m3");
            header.text("general.description", "Derived from Higgs TTS 3, licensed from Boson AI USA, Inc.");
            header.text("m3.family", family.name());
        }
    }
    let is_rotated = tensors.iter().any(|tensor| tensor.dtype == DType::Q8R);
    header.u32("m3.version", if is_rotated { package::ROTATED_VERSION } else { package::VERSION } as u32);
    header.text("m3.component", component.name());
    header.text("m3.config", &design.config_file(component));
    if component == Component::LanguageModel {
        header.text("m3.tokenizer", design.tokenizer_json());
    }
    Ok(header)
}

/// Gives every tensor the type that the spec asks for, or the nearest wider one that its shape allows.
pub(crate) fn assign_types(inventory: Inventory, spec: &Spec, listener: Listener) -> Result<Vec<PlannedTensor>> {
    let (mut tensors, mut fallbacks) = (Vec::new(), BTreeMap::new());
    for (component, list) in inventory {
        spec.require(component)?;
        for (name, shape) in list {
            let choice = spec.choose(component, &name);
            let (mut dtype, mut rule) = (choice.dtype, choice.origin.clone());
            ensure!(
                dtype != DType::Q8R || component == Component::Transformer,
                "{rule} asks for q8_r in the {component}, but only the DiT can have it; use q8_0 there"
            );
            if let Some((wider, reason)) = fallback(dtype, &shape) {
                // The other layout's mix counts on that for its norms.
                if !spec.is_foreign || shape.len() == 2 {
                    *fallbacks.entry((component, format!("{wider}, as {reason}"))).or_insert(0) += 1;
                }
                (dtype, rule) = (wider, format!("{rule}, but {reason}"));
            }
            let is_tweaked = spec.is_tweaked(component, &name);
            tensors.push(PlannedTensor {
                component,
                name,
                shape,
                dtype,
                rule,
                fell_back: dtype != choice.dtype,
                is_tweaked,
            });
        }
    }
    spec.check_rules(&tensors.iter().map(|tensor| (tensor.component, tensor.name.as_str())).collect::<Vec<_>>())?;
    for ((component, outcome), count) in fallbacks {
        listener(Event::notice(format!("{component}: {count} tensor(s) fall back to {outcome}")));
    }
    Ok(tensors)
}

fn fallback(wanted: DType, shape: &[usize]) -> Option<(DType, String)> {
    match *shape {
        [_, cols] if cols % wanted.block_len() != 0 => {
            let wider = match wanted {
                _ if cols % DType::Q8_0.block_len() != 0 => DType::F16,
                DType::Q4K => DType::Q5_0,
                _ => DType::Q8_0,
            };
            Some((wider, format!("rows of {cols} are not whole {wanted} blocks")))
        }
        [_, _] => None,
        _ => wanted.is_quantized().then(|| (DType::F32, format!("only matrices can be {wanted}"))),
    }
}

impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let file = |it: &PlannedFile| json!({"component": it.component.name(), "name": it.name, "bytes": it.len});
        let (name, bytes) = (self.variant.to_string(), self.bytes());
        let (files, gpu_bytes) = (Vec::from_iter(self.files.iter().map(file)), self.device_bytes(self.seconds).ok());
        json!({"name": name, "bytes": bytes, "gpu_bytes": gpu_bytes, "files": files}).serialize(serializer)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for file in &self.files {
            writeln!(f, "{}  {}", file.name, size(file.len))?;
            let mut groups: Vec<(String, Vec<&PlannedTensor>)> = Vec::new();
            for tensor in &file.tensors {
                let is_uniform = matches!(file.component, Component::Vocoder | Component::Codec);
                let group = if is_uniform { "*".into() } else { group_of(&tensor.name) };
                match groups.iter_mut().find(|(name, members)| *name == group && members[0].rule == tensor.rule) {
                    Some((_, members)) => members.push(tensor),
                    None => groups.push((group, vec![tensor])),
                }
            }
            for (group, members) in groups {
                let name = if members.len() == 1 { &members[0].name } else { &group };
                let bytes = size(members.iter().map(|tensor| tensor.bytes() as u64).sum());
                writeln!(
                    f,
                    "  {name:<47} {:>3} x {:<4} {bytes:>9}  {}",
                    members.len(),
                    members[0].dtype,
                    members[0].rule
                )?;
            }
        }
        writeln!(f, "Variant {}: {} on disk", self.variant, size(self.bytes()))?;
        let what = match self.design.family() {
            Family::Music3 => format!("a {} s song", self.seconds),
            Family::Higgs => format!("{} s of speech, before any cloning", self.seconds),
        };
        match self.device_bytes(self.seconds) {
            Ok(bytes) => writeln!(f, "GPU memory for {what}, estimated: {}", size(bytes)),
            Err(error) => writeln!(f, "GPU memory is not known, since m3 cannot run this model: {error:#}"),
        }
    }
}
