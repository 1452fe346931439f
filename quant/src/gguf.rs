//! GGUF files: reading their headers over mapped bytes, and building headers for new ones.
//!
//! Headers go through `gguf-rs-lib`, because `gguf-rs` 0.1.8 sizes BF16 tensors wrongly and accepts files that are cut
//! off.

use std::io::Cursor;

use anyhow::{Context, Result, anyhow};
use gguf_rs_lib::format::{GGUFHeader, GGUFTensorType, GGUFValueType, Metadata, MetadataArray, MetadataValue};
use gguf_rs_lib::reader::file_reader::GGUFFileReader;
use gguf_rs_lib::tensor::{TensorInfo, TensorShape};
use gguf_rs_lib::writer::stream_writer::GGUFStreamWriter;

use crate::{Bytes, DType, Tensor};

/// In the files that we write, each tensor's data is padded to a multiple of this.
pub const ALIGNMENT: usize = 32;

/// A q8_r matrix is a tensor of I8 codes, and then one of F32 scales whose name ends in this.
pub const SCALE_SUFFIX: &str = "_scale";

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
        let reader = GGUFFileReader::new(Cursor::new(&file[..])).map_err(|error| match architecture(file) {
            Some(architecture) => anyhow!("{error}, in a GGUF of the architecture `{architecture}`"),
            None => anyhow!("{error}"),
        })?;
        let record = |info: &TensorInfo| -> Option<Record> {
            let start = reader.tensor_data_offset().checked_add(info.data_offset())?;
            let bytes = file.slice(start.try_into().ok()?, info.checked_expected_data_size().ok()?.try_into().ok()?)?;
            let dtype = DType::GGML.into_iter().find(|&dtype| ggml_type(dtype) == info.tensor_type());
            let shape = info.shape().dims().iter().rev().map(|&dim| dim as usize).collect();
            Some(Record { name: info.name().into(), dtype: dtype.ok_or(info.tensor_type().name()), shape, bytes })
        };
        let records = reader.tensor_infos().iter().map(record).collect::<Option<_>>();
        Ok(Self { metadata: reader.metadata().clone(), records: records.context("a tensor runs past the end")? })
    }

    pub fn has(&self, key: &str) -> bool {
        self.metadata.get(key).is_some()
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.metadata.get_string(key)
    }

    pub fn size(&self, key: &str) -> Option<usize> {
        as_size(self.metadata.get(key)?)
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.metadata.get_f64(key)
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

/// Metadata comes first, so a file whose tensors cannot be read may still say what it is.
fn architecture(mut file: &[u8]) -> Option<String> {
    let header = GGUFHeader::read_from(&mut file).ok()?;
    let metadata = Metadata::read_from(&mut file, header.metadata_kv_count).ok()?;
    metadata.get_string("general.architecture").map(String::from)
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
        let dims = TensorShape::new(shape.iter().rev().map(|&dim| dim as u64).collect())?;
        self.tensors.push(TensorInfo::new(name.into(), dims, ggml_type(dtype), self.data_len as u64));
        let scale_bytes = if dtype == DType::Q8R { 4 * shape[0] } else { 0 };
        self.data_len += (Tensor::size_of(dtype, shape)? - scale_bytes).next_multiple_of(ALIGNMENT);
        if scale_bytes > 0 { self.tensor(&format!("{name}{SCALE_SUFFIX}"), DType::F32, &shape[..1]) } else { Ok(()) }
    }

    /// The name and the shape of each record so far.
    pub fn records(&self) -> Vec<(String, Vec<u64>)> {
        let shape = |info: &TensorInfo| info.shape().dims().iter().rev().copied().collect();
        self.tensors.iter().map(|info| (info.name().into(), shape(info))).collect()
    }

    /// The bytes that must follow the header, padding included.
    pub fn data_len(&self) -> usize {
        self.data_len
    }

    /// Keys are sorted, so the bytes do not depend on the order in which they were set.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut writer = GGUFStreamWriter::new(Vec::new());
        writer.write_header(&GGUFHeader::new(self.tensors.len() as u64, self.metadata.len() as u64))?;
        writer.write_metadata(&self.metadata)?;
        writer.write_tensor_infos(&self.tensors)?;
        writer.align_for_tensor_data()?;
        Ok(writer.into_inner())
    }
}
