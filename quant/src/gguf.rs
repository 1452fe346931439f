//! GGUF files: reading their headers over mapped bytes, and building headers for new ones.
//!
//! Values and tensors' records go through `gguf-rs-lib`, because `gguf-rs` 0.1.8 sizes BF16 tensors wrongly. The list of
//! keys is walked here, because that crate takes only lower snake case, and ggml and its users have keys with hyphens.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use anyhow::{Context, Result, anyhow, ensure};
use gguf_rs_lib::format::{GGUFHeader, GGUFTensorType, GGUFValueType, MetadataArray, MetadataValue, TensorInfo};
use gguf_rs_lib::tensor::{self, TensorShape};

use crate::{Bytes, DType, Tensor};

/// In the files that we write, each tensor's data is padded to a multiple of this.
pub const ALIGNMENT: usize = 32;

/// A q8_r matrix is a tensor of I8 codes, and then one of F32 scales whose name ends in this.
pub const SCALE_SUFFIX: &str = "_scale";

/// The most bytes of keys and values. A tokenizer takes 6 MB.
const MAX_METADATA: u64 = 32 << 20;

type Metadata = BTreeMap<String, MetadataValue>;

/// A parsed file.
pub struct Gguf {
    metadata: Metadata,
    /// In file order.
    pub records: Vec<Record>,
}

pub struct Record {
    pub name: String,
    /// The type, or its name if it is not one of ours.
    pub dtype: Result<DType, &'static str>,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

impl Gguf {
    pub fn parse(file: &Bytes) -> Result<Self> {
        let mut rest = &file[..];
        let header = GGUFHeader::read_from(&mut rest)?;
        header.validate_comprehensive()?;
        let metadata = read_metadata((&mut rest).take(MAX_METADATA), header.metadata_kv_count)?;
        let mut gguf = Self { metadata, records: Vec::new() };
        let alignment = if gguf.has("general.alignment") { gguf.size("general.alignment") } else { Some(ALIGNMENT) };
        let alignment =
            alignment.filter(|it| it.is_power_of_two()).context("general.alignment is not a power of two")?;
        let records = read_records(file, rest, header.tensor_count, alignment);
        gguf.records = records.map_err(|error| match gguf.text("general.architecture") {
            Some(architecture) => anyhow!("{error}, in a GGUF of the architecture `{architecture}`"),
            None => error,
        })?;
        Ok(gguf)
    }

    pub fn has(&self, key: &str) -> bool {
        self.metadata.contains_key(key)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.metadata.get(key)?.as_str()
    }

    pub fn size(&self, key: &str) -> Option<usize> {
        as_size(self.metadata.get(key)?)
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.metadata.get(key)?.as_f64()
    }

    pub fn texts(&self, key: &str) -> Option<Vec<&str>> {
        self.array(key)?.iter().map(MetadataValue::as_str).collect()
    }

    pub fn sizes(&self, key: &str) -> Option<Vec<usize>> {
        self.array(key)?.iter().map(as_size).collect()
    }

    fn array(&self, key: &str) -> Option<&MetadataArray> {
        if let MetadataValue::Array(array) = self.metadata.get(key)? { Some(array) } else { None }
    }
}

fn read_metadata(mut reader: impl Read, count: u64) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    for _ in 0..count {
        let key = MetadataValue::read_from(&mut reader, GGUFValueType::String)?.to_string();
        let mut kind = [0; 4];
        reader.read_exact(&mut kind)?;
        let value = MetadataValue::read_from(&mut reader, GGUFValueType::from_u32(u32::from_le_bytes(kind))?)?;
        ensure!(metadata.insert(key.clone(), value).is_none(), "it has the key `{key}` twice");
    }
    Ok(metadata)
}

/// `rest` is what follows the metadata in `file`.
fn read_records(file: &Bytes, mut rest: &[u8], count: u64, alignment: usize) -> Result<Vec<Record>> {
    let infos = (0..count).map(|_| TensorInfo::read_from(&mut rest)).collect::<Result<Vec<_>, _>>()?;
    let data = (file.len() - rest.len()).next_multiple_of(alignment);
    let (mut records, mut names, mut spans) = (Vec::new(), BTreeSet::new(), Vec::new());
    for TensorInfo { name, dimensions, tensor_type, offset, .. } in infos {
        let shape = dimensions.iter().rev().map(|&dim| dim as usize).collect();
        let kind = GGUFTensorType::from_u32(tensor_type)?;
        let info = tensor::TensorInfo::new(name.clone(), TensorShape::new(dimensions)?, kind, offset);
        info.validate()?;
        let (offset, len) = (usize::try_from(offset)?, usize::try_from(info.checked_expected_data_size()?)?);
        let bytes = data.checked_add(offset).and_then(|start| file.slice(start, len));
        let bytes =
            bytes.with_context(|| format!("the tensor `{name}` runs past the end, so the file may be cut off"))?;
        ensure!(offset.is_multiple_of(alignment), "the tensor `{name}` is not aligned");
        ensure!(names.insert(name.clone()), "it has the tensor `{name}` twice");
        spans.push((offset, offset + len));
        let dtype = DType::GGML.into_iter().find(|&dtype| ggml_type(dtype) == kind).ok_or(kind.name());
        records.push(Record { name, dtype, shape, bytes });
    }
    spans.sort_unstable();
    ensure!(spans.is_sorted_by(|first, next| first.1 <= next.0), "two tensors overlap");
    Ok(records)
}

fn as_size(value: &MetadataValue) -> Option<usize> {
    value.as_u64().or_else(|| value.as_i64()?.try_into().ok())?.try_into().ok()
}

fn ggml_type(dtype: DType) -> GGUFTensorType {
    match dtype {
        DType::F32 => GGUFTensorType::F32,
        DType::F16 => GGUFTensorType::F16,
        DType::BF16 => GGUFTensorType::BF16,
        DType::Q8_0 => GGUFTensorType::Q8_0,
        DType::Q6K => GGUFTensorType::Q6_K,
        DType::Q5K => GGUFTensorType::Q5_K,
        DType::Q5_0 => GGUFTensorType::Q5_0,
        DType::Q4K => GGUFTensorType::Q4_K,
        DType::Q4_0 => GGUFTensorType::Q4_0,
        DType::Q8R => GGUFTensorType::I8,
    }
}

/// The header of a new file. Its bytes are to be followed by each tensor's data, padded to [`ALIGNMENT`].
#[derive(Default)]
pub struct Header {
    metadata: Metadata,
    tensors: Vec<TensorInfo>,
    data_len: usize,
}

impl Header {
    pub fn text(&mut self, key: &str, text: &str) {
        self.metadata.insert(key.into(), MetadataValue::String(text.into()));
    }

    pub fn u32(&mut self, key: &str, value: u32) {
        self.metadata.insert(key.into(), MetadataValue::U32(value));
    }

    pub fn texts<'a>(&mut self, key: &str, texts: impl Iterator<Item = &'a str>) {
        self.array(key, GGUFValueType::String, texts.map(|text| MetadataValue::String(text.into())).collect());
    }

    pub fn i32s(&mut self, key: &str, values: impl Iterator<Item = i32>) {
        self.array(key, GGUFValueType::I32, values.map(MetadataValue::I32).collect());
    }

    pub fn i64s(&mut self, key: &str, values: impl Iterator<Item = i64>) {
        self.array(key, GGUFValueType::I64, values.map(MetadataValue::I64).collect());
    }

    fn array(&mut self, key: &str, element_type: GGUFValueType, values: Vec<MetadataValue>) {
        let array = MetadataArray { element_type, length: values.len() as u64, values };
        self.metadata.insert(key.into(), MetadataValue::Array(Box::new(array)));
    }

    /// Declares the next tensor. `shape` is outermost first.
    pub fn tensor(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Result<()> {
        let dims = shape.iter().rev().map(|&dim| dim as u64).collect();
        self.tensors.push(TensorInfo::new(name.into(), dims, ggml_type(dtype) as u32, self.data_len as u64));
        let scale_bytes = if dtype == DType::Q8R { 4 * shape[0] } else { 0 };
        self.data_len += (Tensor::size_of(dtype, shape)? - scale_bytes).next_multiple_of(ALIGNMENT);
        if scale_bytes > 0 { self.tensor(&format!("{name}{SCALE_SUFFIX}"), DType::F32, &shape[..1]) } else { Ok(()) }
    }

    /// The name and the shape of each record so far.
    pub fn records(&self) -> Vec<(String, Vec<u64>)> {
        let shape = |info: &TensorInfo| info.dimensions.iter().rev().copied().collect();
        self.tensors.iter().map(|info| (info.name.clone(), shape(info))).collect()
    }

    /// The bytes that must follow the header, padding included.
    pub fn data_len(&self) -> usize {
        self.data_len
    }

    /// Keys are sorted, so the bytes do not depend on the order in which they were set.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        GGUFHeader::new(self.tensors.len() as u64, self.metadata.len() as u64).write_to(&mut bytes)?;
        for (key, value) in &self.metadata {
            MetadataValue::String(key.clone()).write_to(&mut bytes)?;
            bytes.extend((value.value_type() as u32).to_le_bytes());
            value.write_to(&mut bytes)?;
        }
        self.tensors.iter().try_for_each(|info| info.write_to(&mut bytes))?;
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        Ok(bytes)
    }
}
