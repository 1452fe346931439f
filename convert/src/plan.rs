//! What a conversion will write: each tensor's type and each file's header, settled before any weight is read.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use m3_quant::gguf::Header;
use m3_quant::{Component, Configs, DType};

use crate::architecture::{self, EMBEDDING, Form, HEAD, group_of};
use crate::files::size;
use crate::options::{Event, Listener, Options, VariantName};
use crate::spec::Spec;
use crate::{package, sidecars};

/// For the estimate of GPU memory: a 60 s song after a prompt of 500 tokens, and the activations of all stages.
const TYPICAL_POSITIONS: usize = 60 * 25 + 500;
const WORKING_MEMORY: usize = 600_000_000;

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
        Ok(Self { variant, files, configs: configs.clone() })
    }

    /// A device's weights (of the embedding and the head, only the rows that a song reads), and its KV cache.
    fn device_bytes(&self) -> (usize, usize) {
        let lm = &self.configs.language_model;
        let held = |tensor: &PlannedTensor| match tensor.name.as_str() {
            EMBEDDING | HEAD => tensor.dtype.row_bytes((lm.semantic_vocab_size + 1) * lm.hidden_size),
            _ => tensor.bytes(),
        };
        let keys_and_values = 2 * lm.num_hidden_layers * lm.num_key_value_heads * lm.head_dim;
        let guidance_rows = 2;
        let cache = DType::F16.row_bytes(guidance_rows * TYPICAL_POSITIONS * keys_and_values);
        (self.files.iter().flat_map(|file| &file.tensors).map(held).sum(), cache)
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
            tensors.push(PlannedTensor { component, name, shape, dtype, rule });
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
        let (weights, cache) = self.device_bytes();
        let [total, weights, cache, working] =
            [weights + cache + WORKING_MEMORY, weights, cache, WORKING_MEMORY].map(|bytes| size(bytes as u64));
        writeln!(
            f,
            "GPU memory for a 60 s song, estimated: {total} ({weights} weights, {cache} KV cache, {working} working)"
        )
    }
}
