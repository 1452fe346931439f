//! Our side of `tools/trained/run`: trained models through our networks, on one back end, against transformers.
//!
//! Seeded weights give activations of one size. Trained ones give outliers, which try every narrow number format.

mod checkpoint;
mod decoder;
mod measure;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::{Device, Precision, cuda, wgpu};
use m3_model::higgs::Hubert;
use m3_quant::DType;
use m3_runtime::nn::hubert;

use self::checkpoint::{Checkpoint, Reference};
use self::decoder::{Decoder, Llama, Mode};
use self::measure::{Bound, Table};

/// Only the order of f32 sums differs from the reference's.
const EXACT: Bound = Bound::Decibels(80.0);
/// What `fast` may add to `exact` on the same weights.
const FAST_DECODER: Bound = Bound::Nats(0.005);
/// One rounding to f16 leaves some 70 dB, and twelve layers of them may cost 20 more.
const FAST_ENCODER: Bound = Bound::Decibels(50.0);

/// The tokens of `--short`.
const SHORT_TEXT: usize = 32;

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    Cpu,
    Cuda,
    Wgpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum Arithmetic {
    Exact,
    Fast,
    /// `fast`, with the blocks in int8
    Int8,
    /// `fast`, with a q8_0 KV cache
    KvQ8,
}

#[derive(Parser)]
struct Args {
    /// The folder that reference.py filled
    folder: PathBuf,
    /// Where to run
    #[arg(long, default_value = "cpu")]
    backend: Backend,
    /// The precisions to check
    #[arg(long, value_delimiter = ',', default_value = "exact,fast,int8,kv-q8")]
    precision: Vec<Arithmetic>,
    /// The types of the decoder's weights, for `fast`
    #[arg(long = "type", value_delimiter = ',', default_value = "q8_0,q4_0")]
    types: Vec<DType>,
    /// Take only a few tokens and half a second of speech, as the simulator needs
    #[arg(long)]
    short: bool,
    /// The tokens at each end of the text that are also decoded one at a time [default: 128; with --short 2, or all for int8]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    decode: Option<u16>,
}

impl Backend {
    fn open(self, precision: Precision) -> Result<Device> {
        match self {
            Self::Cpu => cpu::open(InstructionSet::chosen()?, precision, None),
            Self::Cuda => cuda::open(cuda::Options::new(0, precision)),
            Self::Wgpu => {
                let adapter = wgpu::adapters().into_iter().next().context("this machine has no wgpu adapter")?;
                wgpu::open(&adapter, adapter.form(precision)?)
            }
        }
    }
}

impl From<Arithmetic> for Precision {
    fn from(arithmetic: Arithmetic) -> Self {
        match arithmetic {
            Arithmetic::Exact => Self::Exact,
            Arithmetic::Fast | Arithmetic::Int8 | Arithmetic::KvQ8 => Self::Fast,
        }
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let reference = Reference::read(&args.folder.join("reference.safetensors"), args.short.then_some(SHORT_TEXT))?;
    let llama = Checkpoint::<Llama>::read(&args.folder.join("decoder"))?;
    let ids = &reference.ids;
    let decoded = args.decode.map_or(if args.short { 2 } else { 128 }, usize::from);
    ensure!(decoded <= ids.len(), "--decode may be at most the text's {} tokens", ids.len());
    let quantized = args.types.iter().map(|&dtype| llama.with_matrices_as(dtype)).collect::<Result<Vec<_>>>()?;
    let mut table = Table::default();
    for &arithmetic in &args.precision {
        let device = args.backend.open(arithmetic.into())?;
        table.begin(&device);
        // In int8 single tokens range from 0.001 to 0.03 nats, so a mean over two says nothing.
        let is_noisy = args.short && args.decode.is_none() && matches!(arithmetic, Arithmetic::Int8);
        let decoded = if is_noisy { ids.len() } else { decoded };
        let mut check = |name: &str, llama, mode, expected: &[f32], bound| {
            check_decoder(name, &Decoder::load(&device, llama, ids, mode)?, decoded, expected, bound, &mut table)
        };
        match arithmetic {
            Arithmetic::Exact => check("bf16", &llama, Mode::Plain, &reference.logits, EXACT)?,
            // From the unquantized weights, so that these figures are all that the option costs.
            Arithmetic::Int8 => check("int8", &llama, Mode::Int8, &reference.logits, FAST_DECODER)?,
            Arithmetic::KvQ8 => check("q8_0 cache", &llama, Mode::QuantizedCache, &reference.logits, FAST_DECODER)?,
            Arithmetic::Fast => {
                for (dtype, llama) in args.types.iter().zip(&quantized) {
                    // One yardstick for every back end, which is itself held to transformers.
                    let exact =
                        Decoder::load(&Backend::Cpu.open(Precision::Exact)?, llama, ids, Mode::Plain)?.prompt()?;
                    check(dtype.name(), llama, Mode::Plain, &exact, FAST_DECODER)?;
                }
            }
        }
        if matches!(arithmetic, Arithmetic::Exact | Arithmetic::Fast) {
            check_encoder(&device, &args.folder.join("encoder"), &reference, &mut table)?;
        }
    }
    println!("\n{} passed, {} failed", table.passed, table.failed);
    ensure!(table.failed == 0, "a figure is outside its bound; docs/dev/accuracy.md has the usual ones");
    Ok(())
}

/// The first tokens have the largest outliers, and the last have the longest context.
fn check_decoder(
    name: &str,
    decoder: &Decoder,
    decoded: usize,
    expected: &[f32],
    bound: Bound,
    table: &mut Table,
) -> Result<()> {
    let tokens = decoder.tokens();
    let width = expected.len() / tokens;
    let model = format!("SmolLM2 {name}");
    table.row(&format!("{model}, a prompt of {tokens} tokens"), bound, expected, width, || decoder.prompt())?;
    let ends = [("first", 0..decoded), ("last", tokens - decoded..tokens)];
    for (end, range) in ends.into_iter().take(if decoded == tokens { 1 } else { 2 }) {
        let expected = &expected[range.start * width..range.end * width];
        table
            .row(&format!("{model}, decoding the {end} {decoded}"), bound, expected, width, || decoder.decode(range))?;
    }
    Ok(())
}

/// wav2vec 2.0's base model is HuBERT's network with other weights.
fn check_encoder(device: &Device, folder: &Path, reference: &Reference, table: &mut Table) -> Result<()> {
    let checkpoint = Checkpoint::<serde_json::Value>::read(folder)?;
    // It gives a width for each convolution, and they are all the same.
    let mut config = checkpoint.config.clone();
    config["conv_dim"] = config["conv_dim"][0].clone();
    let config: Hubert = serde_json::from_value(config)?;

    let seconds = reference.samples.len() as f64 / Hubert::SAMPLE_RATE as f64;
    let bound = if device.precision() == Precision::Exact { EXACT } else { FAST_ENCODER };
    table.row(&format!("wav2vec2 f32, {seconds} s"), bound, &reference.mean_state, config.hidden_size, || {
        device.read(&hubert::mean_state(&checkpoint.loader(device).at("wav2vec2"), &config, &reference.samples)?)
    })
}
