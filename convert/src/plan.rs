//! What a conversion will write: each tensor's type and each file's header, settled before any weight is read.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use m3_quant::gguf::Header;
use m3_quant::{Component, Configs, DType};

use crate::architecture::{self, Form, group_of};
use crate::files::size;
use crate::options::{Event, Listener, Options, VariantName};
use crate::spec::Spec;
use crate::{memory, package, sidecars};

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
}

impl PlannedTensor {
    pub(crate) fn bytes(&self) -> usize {
        self.dtype.row_bytes(self.shape.iter().product())
    }
}

pub(crate) struct PlannedFile {
    pub component: Component,
    /// Its name, unless another variant's file has it.
    pub name: String,
    pub header: Vec<u8>,
    pub tensors: Vec<PlannedTensor>,
    pub len: u64,
}

/// Displays as the table that `--dry-run` prints.
pub struct Plan {
    pub(crate) variant: VariantName,
    pub(crate) files: Vec<PlannedFile>,
    configs: Configs,
    /// The length of song for which it shows the memory.
    seconds: f64,
}

impl Plan {
    pub(crate) fn new(
        options: &Options,
        spec: &Spec,
        configs: &Configs,
        tokenizer_json: &str,
        listener: Listener,
    ) -> Result<Self> {
        let slim = if options.slim_head { "-slim" } else { "" };
        let variant = match &options.name {
            Some(name) => name.clone(),
            None => {
                format!("{}{slim}", spec.name).parse().context("the spec's file name will not do, so give --name")?
            }
        };
        let tensors = assign_types(configs, spec, options.slim_head, listener)?;
        let mut files = Vec::new();
        for component in Component::ALL {
            let dtype = spec.main_type(component);
            let name = match component {
                Component::LanguageModel => format!("{component}_{dtype}{}.gguf", slim.replace('-', "_")),
                Component::DepthDecoder | Component::Transformer => format!("{component}_{dtype}.gguf"),
                Component::ConditionEncoder | Component::Vocoder => format!("{component}.gguf"),
            };
            let tensors: Vec<_> = tensors.iter().filter(|tensor| tensor.component == component).cloned().collect();
            let mut header = describe(&tensors, dtype)?;
            header.u32("m3.version", package::VERSION as u32);
            header.text("m3.component", component.name());
            header.text("m3.config", &sidecars::render(configs, component));
            if component == Component::LanguageModel {
                header.text("m3.tokenizer", tokenizer_json);
            }
            let bytes = header.to_bytes()?;
            files.push(PlannedFile {
                component,
                name,
                len: (bytes.len() + header.data_len()) as u64,
                header: bytes,
                tensors,
            });
        }
        let seconds = options.fit.as_ref().map_or(60.0, |fit| fit.seconds);
        Ok(Self { variant, files, configs: configs.clone(), seconds })
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &PlannedTensor> {
        self.files.iter().flat_map(|file| &file.tensors)
    }

    /// An estimate of the GPU memory that a song takes, with the whole model resident.
    pub fn device_bytes(&self, seconds: f64) -> u64 {
        memory::total(&self.configs, self.tensors(), seconds) as u64
    }
}

/// A header with the tensors, and the keys that audio.cpp needs to read them.
fn describe(tensors: &[PlannedTensor], main_type: DType) -> Result<Header> {
    let mut header = Header::default();
    header.text("general.architecture", "audiocpp");
    header.text("general.name", "MiniMax-Music3");
    header.text("audiocpp.tensor_name_format", "native");
    header.text("audiocpp.weight_type", &main_type.to_string());
    header.texts("audiocpp.tensor_names", tensors.iter().map(|tensor| tensor.name.as_str()));
    header.i32s("audiocpp.tensor_ranks", tensors.iter().map(|tensor| tensor.shape.len() as i32));
    header.i64s("audiocpp.tensor_shapes", tensors.iter().flat_map(|tensor| &tensor.shape).map(|&dim| dim as i64));
    for tensor in tensors {
        header.tensor(&tensor.name, tensor.dtype, &tensor.shape)?;
    }
    Ok(header)
}

/// Gives every tensor the type that the spec asks for, or the nearest wider one that its shape allows.
pub(crate) fn assign_types(
    configs: &Configs,
    spec: &Spec,
    slim_head: bool,
    listener: Listener,
) -> Result<Vec<PlannedTensor>> {
    let (mut tensors, mut fallbacks) = (Vec::new(), BTreeMap::new());
    for component in Component::ALL {
        for (name, shape) in architecture::tensors(configs, component, Form { slim_head, folded_vocoder: false }) {
            let choice = spec.choose(component, &name);
            let (mut dtype, mut rule) = (choice.dtype, choice.origin.clone());
            if let Some((wider, reason)) = fallback(dtype, &shape) {
                *fallbacks.entry((component, format!("{wider}, as {reason}"))).or_insert(0) += 1;
                (dtype, rule) = (wider, format!("{rule}, but {reason}"));
            }
            tensors.push(PlannedTensor { component, name, shape, dtype, rule, fell_back: dtype != choice.dtype });
        }
    }
    spec.check_rules(&tensors.iter().map(|tensor| (tensor.component, tensor.name.as_str())).collect::<Vec<_>>())?;
    for ((component, outcome), count) in fallbacks {
        listener(Event::Notice(format!("{component}: {count} tensor(s) fall back to {outcome}")));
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

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for file in &self.files {
            writeln!(f, "{}  {}", file.name, size(file.len))?;
            let mut groups: Vec<(String, Vec<&PlannedTensor>)> = Vec::new();
            for tensor in &file.tensors {
                let group = if file.component == Component::Vocoder { "*".into() } else { group_of(&tensor.name) };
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
        writeln!(f, "Variant {}: {} on disk", self.variant, size(self.files.iter().map(|file| file.len).sum()))?;
        let total = self.device_bytes(self.seconds);
        let [cache, working] = [memory::cache(&self.configs, self.seconds), memory::working(&self.configs)];
        let [total, weights, cache, working] =
            [total, total - (cache + working) as u64, cache as u64, working as u64].map(size);
        writeln!(
            f,
            "GPU memory for a {} s song, estimated: {total} ({weights} weights, {cache} KV cache, {working} working)",
            self.seconds
        )
    }
}
