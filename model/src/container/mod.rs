//! Files of named tensors (safetensors, GGUF and PyTorch archives), told apart by their content and mapped.

#[cfg(feature = "pth")]
mod pickle;
#[cfg(feature = "pth")]
mod pth;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use m3_files as files;
use m3_quant::fp8::Fp8;
use m3_quant::gguf::Gguf;
use m3_quant::{Bytes, DType, Tensor};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

const CUT_SHORT: &str = "it is cut short or damaged; download it again";

/// How a file stores a tensor's values.
#[derive(Clone, Debug, PartialEq)]
pub enum Element {
    Known(DType),
    I8,
    U8,
    Fp8(Fp8),
    Other(String),
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(dtype) => dtype.fmt(f),
            Self::I8 => f.pad("int8"),
            Self::U8 => f.pad("uint8"),
            Self::Fp8(kind) => f.pad(&format!("fp8_{kind:?}").to_lowercase()),
            Self::Other(name) => f.pad(&name.to_lowercase()),
        }
    }
}

/// A tensor as its file has it.
#[derive(Clone)]
pub struct Raw {
    pub element: Element,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

impl Raw {
    /// The number of values.
    pub fn count(&self) -> usize {
        self.shape.iter().fold(1, |count, &dim| count.saturating_mul(dim))
    }

    /// As a tensor that is not empty and can be cut into rows. A scalar gets one dimension.
    pub fn tensor(&self) -> Result<Tensor> {
        let Element::Known(dtype) = self.element else {
            bail!("it is stored as {}, which m3 does not read; use a file of another type", self.element)
        };
        ensure!(self.count() > 0, "it is empty");
        ensure!(self.shape.len() > 1 || !dtype.is_quantized(), "it is a {dtype} vector, but only matrices can be");
        Tensor::from_bytes(dtype, if self.shape.is_empty() { &[1] } else { &self.shape }, self.bytes.clone())
    }
}

pub enum Format {
    /// With its `__metadata__`.
    Safetensors(HashMap<String, String>),
    Gguf(Gguf),
    Pth,
}

/// One file, or the shards of one.
pub struct Container {
    /// What to call it: the file, or the index of the shards.
    pub path: PathBuf,
    pub files: Vec<PathBuf>,
    pub format: Format,
    pub tensors: BTreeMap<String, Raw>,
}

/// Whether a file that starts with these bytes is a safetensors file or a GGUF.
pub fn has_magic(start: &[u8]) -> bool {
    is_safetensors(start) || start.starts_with(b"GGUF")
}

/// A header length far below 2^32, and then JSON.
fn is_safetensors(start: &[u8]) -> bool {
    start.get(4..9) == Some(b"\0\0\0\0{")
}

impl Container {
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = Bytes::map(path)?;
        let (format, tensors) = parse(&bytes).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: path.into(), files: vec![path.into()], format, tensors })
    }

    /// Opens the shards that a `*.index.json` lists.
    pub fn open_index(index: &Path) -> Result<Self> {
        let (json, label) = (files::read_json(index)?, index.display());
        let listed = json["weight_map"].as_object().filter(|listed| !listed.is_empty());
        let listed = listed.with_context(|| format!("{label} has no weight_map"))?;
        let mut shards = Vec::new();
        for shard in listed.values() {
            let shard = files::inside(files::folder_of(index), shard.as_str().unwrap_or_default());
            shards.push(shard.with_context(|| format!("in {label}"))?);
        }
        shards.sort();
        shards.dedup();
        if let Some(shard) = shards.iter().find(|shard| !shard.exists()) {
            bail!("{} is missing, though {} lists it; download it", shard.display(), files::name_of(index));
        }
        let container = Self { path: index.into(), ..Self::open_shards(&shards)? };
        if let Some((name, shard)) = listed.iter().find(|(name, _)| !container.tensors.contains_key(*name)) {
            bail!("{label} puts {name} in {shard}, which does not have it; download both again");
        }
        Ok(container)
    }

    /// Opens one or more files as one.
    pub fn open_shards(shards: &[PathBuf]) -> Result<Self> {
        let mut whole = Self::open(&shards[0])?;
        for path in &shards[1..] {
            whole.files.push(path.clone());
            for (name, raw) in Self::open(path)?.tensors {
                ensure!(
                    !whole.tensors.contains_key(&name),
                    "{name} is both in {} and in another shard",
                    path.display()
                );
                whole.tensors.insert(name, raw);
            }
        }
        Ok(whole)
    }
}

fn parse(bytes: &Bytes) -> Result<(Format, BTreeMap<String, Raw>)> {
    files::refuse_placeholder(bytes)?;
    if is_safetensors(bytes) {
        parse_safetensors(bytes)
    } else if bytes.starts_with(b"GGUF") {
        parse_gguf(bytes).context(CUT_SHORT)
    } else if bytes.starts_with(b"PK\x03\x04") {
        #[cfg(feature = "pth")]
        return Ok((Format::Pth, pth::parse(bytes)?));
        #[cfg(not(feature = "pth"))]
        bail!("it is a PyTorch archive, which only the converter reads")
    } else if bytes.starts_with(b"\x80\x02") {
        bail!("it is a bare pickle, as PyTorch wrote before 1.6; save it again as safetensors")
    } else {
        bail!("it is not a safetensors, GGUF or PyTorch file; if it should be, download it again")
    }
}

fn parse_safetensors(bytes: &Bytes) -> Result<(Format, BTreeMap<String, Raw>)> {
    let (header_len, header) = SafeTensors::read_metadata(bytes)
        .map_err(|error| match error {
            SafeTensorError::MetadataIncompleteBuffer => anyhow!("its header does not describe {} bytes", bytes.len()),
            other => anyhow!("{other}"),
        })
        .context(CUT_SHORT)?;
    let data = bytes.slice(8 + header_len, header.data_len()).context(CUT_SHORT)?;
    let mut tensors = BTreeMap::new();
    for (name, info) in header.tensors() {
        let element = match info.dtype {
            Dtype::F32 => Element::Known(DType::F32),
            Dtype::F16 => Element::Known(DType::F16),
            Dtype::BF16 => Element::Known(DType::BF16),
            Dtype::I8 => Element::I8,
            Dtype::U8 => Element::U8,
            Dtype::F8_E4M3 => Element::Fp8(Fp8::E4M3),
            Dtype::F8_E5M2 => Element::Fp8(Fp8::E5M2),
            other => Element::Other(format!("{other:?}")),
        };
        let (start, end) = info.data_offsets;
        let bytes = data.slice(start, end - start).context(CUT_SHORT)?;
        tensors.insert(name, Raw { element, shape: info.shape.clone(), bytes });
    }
    Ok((Format::Safetensors(header.metadata().clone().unwrap_or_default()), tensors))
}

fn parse_gguf(bytes: &Bytes) -> Result<(Format, BTreeMap<String, Raw>)> {
    let mut gguf = Gguf::parse(bytes)?;
    let records = std::mem::take(&mut gguf.records);
    // ggml cuts long names and drops outer dimensions of 1, so audio.cpp keeps the true ones in the metadata.
    let names = gguf.texts("audiocpp.tensor_names");
    let ranks = gguf.sizes("audiocpp.tensor_ranks");
    let dims = gguf.sizes("audiocpp.tensor_shapes").unwrap_or_default();
    let mut dims = dims.into_iter();
    let mut tensors = BTreeMap::new();
    for (index, record) in records.into_iter().enumerate() {
        let name = match &names {
            Some(names) => String::from(*names.get(index).context("audiocpp.tensor_names is too short")?),
            None => record.name,
        };
        let element = match record.dtype {
            Ok(dtype) => Element::Known(dtype),
            Err("I8") => Element::I8,
            Err(other) => Element::Other(other.into()),
        };
        let mut raw = Raw { element, shape: record.shape, bytes: record.bytes };
        if let Some(ranks) = &ranks {
            let count = raw.count();
            raw.shape = dims.by_ref().take(*ranks.get(index).context("audiocpp.tensor_ranks is too short")?).collect();
            ensure!(raw.count() == count, "audiocpp.tensor_shapes disagrees with the record of {name}");
        }
        ensure!(tensors.insert(name, raw).is_none(), "two tensors have the same name");
    }
    Ok((Format::Gguf(gguf), tensors))
}
