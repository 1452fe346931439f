//! A scratch folder to run the binary in, and tensors that are easy to rearrange.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use m3_convert::synthetic;
use m3_model::Configs;
use m3_quant::gguf::Gguf;
use m3_quant::{Bytes, DType, Tensor};
use m3_test_support::checkpoints;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

pub const BINARY: &str = env!("CARGO_BIN_EXE_m3-convert");
pub const LM: &str = "ckpt/language_model/model.safetensors";
pub const DEPTH: &str = "ckpt/rvq_depth_decoder/diffusion_pytorch_model.safetensors";
pub const DIT: &str = "ckpt/transformer/diffusion_pytorch_model.safetensors";
pub const VOCODER: &str = "ckpt/vocoder/diffusion_pytorch_model.safetensors";

/// In the tiny tokenizer.
pub const STOP: usize = 261;
pub const FIRST_CODE: usize = 266;
pub const CODES: usize = 30;

/// The smallest model with the released head sizes, which sources without configs must have.
pub fn configs() -> Configs {
    let mut configs = synthetic::released_configs();
    let Configs { language_model: lm, depth_decoder: depth, condition_encoder: encoder, transformer: dit, vocoder } =
        &mut configs;
    (lm.vocab_size, lm.semantic_vocab_size, lm.hidden_size, lm.intermediate_size) =
        (FIRST_CODE + CODES, CODES, 256, 64);
    (lm.num_hidden_layers, lm.num_attention_heads, lm.num_key_value_heads, lm.head_dim) = (2, 8, 2, 32);
    (depth.hidden_size, depth.num_layers, depth.num_attention_heads, depth.intermediate_size) = (256, 1, 1, 128);
    (depth.audio_vocab_size, depth.num_codebooks) = (8, 3);
    (encoder.condition_hidden_dim, encoder.num_condition_layers, encoder.out_dim) = (256, 3, 4);
    (dit.in_channels, dit.condition_dim, dit.num_layers, dit.num_attention_heads) = (4, 4, 1, 1);
    (dit.ff_inner_dim, dit.fourier_embedding_dim) = (16, 8);
    (vocoder.latent_channels, vocoder.decoder_input_dim, vocoder.decoder_hidden_dim) = (4, 4, 16);
    configs
}

/// The same, with layers as wide as `m3-run` needs.
pub fn runnable_configs() -> Configs {
    let mut configs = configs();
    let dit = &mut configs.transformer;
    (dit.in_channels, dit.condition_dim, dit.ff_inner_dim, dit.fourier_embedding_dim) = (32, 32, 32, 32);
    (configs.condition_encoder.out_dim, configs.vocoder.latent_channels) = (32, 32);
    configs
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/convert/fixtures").join(name)
}

pub struct Scratch {
    folder: tempfile::TempDir,
    /// Offline, with a cache of its own, unless a test says otherwise.
    pub environment: HashMap<&'static str, String>,
}

impl Scratch {
    pub fn empty() -> Self {
        let folder = tempfile::Builder::new().prefix("m3 tëst [1] ").tempdir().unwrap();
        let place = |name| folder.path().join(name).display().to_string();
        let environment =
            [("HF_HUB_OFFLINE", "1".into()), ("HF_HOME", place("hf")), ("XDG_CACHE_HOME", place("cache"))].into();
        Self { folder, environment }
    }

    /// With a diffusers checkpoint in `ckpt`.
    pub fn with(configs: &Configs) -> Self {
        let scratch = Self::empty();
        checkpoints::write_checkpoint(&scratch.path("ckpt"), configs, &synthetic::tiny_tokenizer(), 1).unwrap();
        scratch
    }

    /// With a checkpoint of [`configs`], whose f32 components torch wrote.
    pub fn new() -> Self {
        let scratch = Self::with(&configs());
        for component in ["condition_encoder", "transformer", "vocoder"] {
            let to = format!("ckpt/{component}/diffusion_pytorch_model.safetensors");
            scratch.install(&format!("{component}.safetensors"), &to);
        }
        scratch
    }

    /// With a copy of the sample of package version 1 in `package`.
    pub fn with_package_v1() -> Self {
        let scratch = Self::empty();
        for (name, bytes) in scratch.tree(fixture("package-v1").to_str().unwrap()) {
            scratch.write(&format!("package/{name}"), bytes);
        }
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).or_else(|_| fs::remove_dir_all(self.path(name))).unwrap();
    }

    pub fn install(&self, name: &str, to: &str) {
        self.write(to, fs::read(fixture(name)).unwrap());
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut json = serde_json::from_slice(&self.read(name)).unwrap();
        edit(&mut json);
        self.write(name, json.to_string());
    }

    /// Every file below a folder, hidden ones too, by relative name.
    pub fn tree(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(self.path(folder)).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            match format!("{folder}/{name}") {
                path if self.path(&path).is_dir() => {
                    files.extend(self.tree(&path).into_iter().map(|(inner, bytes)| (format!("{name}/{inner}"), bytes)));
                }
                path => drop(files.insert(name, self.read(&path))),
            }
        }
        files
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy().to_uppercase();
            if text.starts_with("HF_") || text.starts_with("HUGGINGFACE_") || text.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.current_dir(self.folder.path()).envs(&self.environment);
        command
    }

    /// Runs with arguments split at spaces, and returns stdout and then stderr.
    #[track_caller]
    pub fn exits(&self, status: i32, arguments: &str) -> String {
        let output = self.command(BINARY).args(arguments.split_whitespace()).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "m3-convert {arguments}\n{text}");
        text
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        self.exits(0, arguments)
    }

    /// The run must fail with all of `words` in its message, and make no `out`.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, words: &[&str]) {
        assert_mentions(&self.exits(1, arguments), words);
        assert!(!self.path("out").exists(), "m3-convert {arguments} left output behind");
    }

    /// Has `m3-run` make a short song from a model, in exact arithmetic.
    pub fn song_command(&self, model: &str) -> Command {
        let options = "--backend cpu --precision exact --caption folk --lyrics la --seed 1 --min-duration 0.2 \
                       --duration 0.2 --steps 2 --sample-format f32 --out song.wav --model";
        let mut command = self.command(env!("CARGO_BIN_EXE_m3-run"));
        command.args(options.split_whitespace().chain(model.split_whitespace()));
        command
    }

    /// Runs that, and returns what it said.
    #[track_caller]
    pub fn sings(&self, status: i32, model: &str) -> String {
        let output = self.song_command(model).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "m3-run --model {model}\n{said}");
        said
    }

    /// That song's samples.
    #[track_caller]
    pub fn song(&self, model: &str) -> Vec<f32> {
        self.sings(0, model);
        hound::WavReader::open(self.path("song.wav")).unwrap().samples().map(Result::unwrap).collect()
    }

    pub fn load(&self, name: &str) -> Tensors {
        let bytes = self.read(name);
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let own =
            |view: TensorView| Array { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() };
        file.iter().map(|(name, view)| (name.to_owned(), own(view))).collect()
    }

    pub fn save(&self, name: &str, tensors: &Tensors, metadata: &[(&str, &str)]) {
        let views = tensors
            .iter()
            .map(|(name, array)| (name, TensorView::new(array.dtype, array.shape.clone(), &array.bytes).unwrap()));
        let metadata = metadata.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        self.write(name, safetensors::serialize(views, Some(metadata)).unwrap());
    }

    pub fn edit(&self, name: &str, edit: impl FnOnce(&mut Tensors)) {
        let mut tensors = self.load(name);
        edit(&mut tensors);
        self.save(name, &tensors, &[]);
    }

    /// The tensors of a GGUF.
    pub fn gguf(&self, name: &str) -> BTreeMap<String, Tensor> {
        let records = Gguf::parse(&Bytes::from(self.read(name))).unwrap().records.into_iter();
        records
            .map(|record| {
                (record.name, Tensor::from_bytes(record.dtype.unwrap(), &record.shape, record.bytes).unwrap())
            })
            .collect()
    }

    #[track_caller]
    pub fn assert_same(&self, folder: &str, other: &str) {
        // The records tell which copy of the source was read.
        let [ours, theirs] = [folder, other].map(|folder| {
            BTreeMap::from_iter(self.tree(folder).into_iter().filter(|(name, _)| !name.starts_with("builds/")))
        });
        assert_eq!(ours.keys().collect::<Vec<_>>(), theirs.keys().collect::<Vec<_>>());
        for (name, bytes) in ours {
            assert!(bytes == theirs[&name], "{name} differs between {folder} and {other}");
        }
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "`{word}` is not in:\n{text}");
    }
}

pub fn relative_error(ours: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(ours.len(), expected.len());
    let error: f32 = ours.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

pub type Tensors = BTreeMap<String, Array>;

/// A tensor of a safetensors file.
#[derive(Clone)]
pub struct Array {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Array {
    pub fn new(shape: &[usize], values: &[f32]) -> Self {
        Self {
            dtype: Dtype::F32,
            shape: shape.to_vec(),
            bytes: values.iter().flat_map(|value| value.to_le_bytes()).collect(),
        }
    }

    pub fn text(text: &str) -> Self {
        Self { dtype: Dtype::U8, shape: vec![text.len()], bytes: text.into() }
    }

    pub fn values(&self) -> Vec<f32> {
        let dtype: DType = format!("{:?}", self.dtype).parse().unwrap();
        Tensor::from_bytes(dtype, &self.shape, self.bytes.clone()).unwrap().to_f32()
    }

    pub fn rows(&self, start: usize, count: usize) -> Self {
        let row = self.bytes.len() / self.shape[0];
        let shape = [&[count], &self.shape[1..]].concat();
        Self { dtype: self.dtype, shape, bytes: self.bytes[start * row..][..count * row].to_vec() }
    }

    pub fn stack(parts: &[Self]) -> Self {
        let shape = [&[parts.iter().map(|part| part.shape[0]).sum()], &parts[0].shape[1..]].concat();
        Self { dtype: parts[0].dtype, shape, bytes: parts.iter().flat_map(|part| part.bytes.clone()).collect() }
    }
}

/// Whether a package's file is in its `SHA256SUMS`.
pub fn is_listed(name: &str) -> bool {
    name != "SHA256SUMS" && name != "variants/LATEST" && !name.starts_with("builds/")
}
