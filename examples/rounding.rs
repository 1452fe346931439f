//! Where the CPU's `fast` departs from `exact`: in each half of the model, and in each kind of matrix product.
//!
//! `cargo run --release --example rounding -- --help`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use clap::Parser;
use m3::DitArithmetic::{self, Int8, Stored};
use m3::Precision::{self, Exact, Fast};
use m3::Request;
use m3_convert::{PlannedTensor, synthetic};
use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::ops::{Linear, Projection};
use m3_kernels::suite::snr_db;
use m3_kernels::{Device, Workload};
use m3_measure::bench::{self, Part};
use m3_model::Component::Transformer;
use m3_model::inventory::group_of;
use m3_model::{Configs, Weights, package};
use m3_quant::{Bytes, Tensor};
use m3_runtime::music3::{Devices, Engine, Probe, Trace};
use m3_test_support::watch::{run_alone, watched};

const SEAMS: [&str; 5] = ["semantic_logits", "depth_logits", "frame_hiddens", "latents.0", "audio"];

/// The precision of composing, that of rendering, and the DiT's arithmetic.
type Case = (Precision, Precision, DitArithmetic);

const CASES: [Case; 5] =
    [(Fast, Fast, Int8), (Fast, Fast, Stored), (Fast, Exact, Stored), (Exact, Fast, Int8), (Exact, Fast, Stored)];
const DIT_CASES: [Case; 2] = [(Exact, Fast, Int8), (Exact, Fast, Stored)];

#[derive(Parser)]
struct Args {
    /// A package. Without one, seeded weights of the released model's size are written to the temporary folder
    #[arg(long)]
    model: Option<PathBuf>,
    /// The package's variant, or the seeded weights' spec
    #[arg(long, default_value = "q4_0")]
    variant: String,
    /// Compare a seeded DiT with its f32 original, so that the rounding of its weights counts. Composing is then tiny
    #[arg(long, conflicts_with = "model")]
    dit_against_f32: bool,
    /// The song's seconds
    #[arg(long, default_value_t = 0.2)]
    duration: f64,
    /// The DiT's steps
    #[arg(long, default_value_t = 2)]
    steps: usize,
}

/// For each kind of product, the ratio of every one that ran.
type Ratios = Mutex<BTreeMap<String, Vec<f64>>>;

fn main() -> Result<()> {
    let args = Args::parse();
    let scratch = tempfile::tempdir()?;
    if args.dit_against_f32 {
        return compare_dits(&args, scratch.path());
    }
    let weights = match &args.model {
        Some(folder) => package::open(folder, Some(&args.variant))?,
        None => seeded(&bench::configs(None, None), &args.variant, scratch.path())?,
    };
    let ratios = Arc::new(Ratios::default());
    let reference = song(&args, &weights, Devices::on(measuring(weights.clone(), ratios.clone())?)?, None)?;
    println!("| One product on exact inputs | Median, dB | Worst, dB |\n|---|---|---|");
    for (kind, ratios) in ratios.lock().expect("no watcher has panicked").iter_mut() {
        ratios.sort_by(f64::total_cmp);
        println!("| {kind} | {:.1} | {:.1} |", ratios[ratios.len() / 2], ratios[0]);
    }
    println!();
    compare(&args, &weights, &reference, &CASES)
}

fn compare_dits(args: &Args, scratch: &Path) -> Result<()> {
    let mut configs = bench::configs(Some(Part::Dit), None);
    configs.vocoder = synthetic::released_configs().vocoder;
    let mut weights = seeded(&configs, "f32", scratch)?;
    let reference = song(args, &weights, Devices::on(open(Exact)?)?, None)?;
    let quantized = seeded(&configs, &args.variant, scratch)?;
    for (name, _) in quantized.shapes(Transformer) {
        weights.insert(Transformer, name, quantized.tensor(Transformer, name)?);
    }
    compare(args, &weights, &reference, &DIT_CASES)
}

fn compare(args: &Args, weights: &Weights, reference: &Trace, cases: &[Case]) -> Result<()> {
    println!("| Composing | Rendering | DiT | {} |\n|{}", SEAMS.join(" | "), "---|".repeat(3 + SEAMS.len()));
    for &(compose, render, dit_arithmetic) in cases {
        let devices = Devices { render: open(render)?, dit_arithmetic, ..Devices::on(open(compose)?)? };
        let ours = song(args, weights, devices, Some(reference))?;
        let ratio = |seam| format!("{:.1}", snr_db(reference.seams[seam].floats(), ours.seams[seam].floats()));
        println!("| {compose:?} | {render:?} | {dit_arithmetic} | {} |", SEAMS.map(ratio).join(" | "));
    }
    Ok(())
}

fn song(args: &Args, weights: &Weights, devices: Devices, force: Option<&Trace>) -> Result<Trace> {
    let mut request = Request::new("folk", "[verse]\nla");
    request.seed = 0;
    request.settings.duration = Some(args.duration);
    request.settings.steps = args.steps;
    request.settings.step_tolerance = Some(0.0);
    let mut engine = Engine::new(weights.clone(), devices)?;
    engine.generate(&request, Probe { force, trace: true }, &mut |_| Ok(()))?.trace.context("no trace")
}

fn open(precision: Precision) -> Result<Device> {
    cpu::open(InstructionSet::chosen()?, precision, None)
}

/// An exact device that also tries each product with quantized weights in `fast`, and those of the DiT in int8 too.
fn measuring(weights: Weights, ratios: Arc<Ratios>) -> Result<Device> {
    let exact = open(Exact)?;
    let fast = open(Fast)?;
    Ok(watched(&exact.clone(), move |product, workload| {
        let matrix = &product.projections[0].matrix;
        let Some(name) = matrix.name.as_ref().filter(|_| matrix.dtype.is_quantized()) else { return Ok(()) };
        let mut trials = vec![(Stored, product.clone())];
        if name.starts_with("transformer/transformer_blocks") {
            trials.push((Int8, in_int8(&fast, &weights, product)?));
        }
        let expected = result(&exact, product, workload)?;
        for (arithmetic, trial) in trials {
            let ratio = snr_db(&expected, &result(&fast, &trial, workload)?);
            let kind = format!("{}, {arithmetic}", group_of(name));
            ratios.lock().expect("no watcher has panicked").entry(kind).or_default().push(ratio);
        }
        Ok(())
    }))
}

fn in_int8(device: &Device, weights: &Weights, product: &Linear) -> Result<Linear> {
    let mut product = product.clone();
    for (index, Projection { matrix, .. }) in product.projections.iter_mut().enumerate() {
        let name = matrix.name.as_ref().and_then(|name| name.strip_prefix("transformer/")).context("not the DiT's")?;
        let tensor = weights.tensor(Transformer, name)?;
        // The gate comes first in the product, and second in the tensor that it shares.
        let first = if index == 0 { tensor.shape()[0] - matrix.outputs } else { 0 };
        *matrix = device.int8_matrix(tensor.slice_rows(first..first + matrix.outputs))?;
    }
    Ok(product)
}

/// Without the residual, which would hide the error.
fn result(device: &Device, product: &Linear, workload: Workload) -> Result<Vec<f32>> {
    let output = device.buffer(product.output.rows, product.output.cols)?;
    run_alone(device, Linear { residual: None, output: output.clone(), ..product.clone() }, workload)?;
    device.read(&output)
}

/// They are mapped from files, as a package's are, so that packing them does not hold them in memory twice.
fn seeded(configs: &Configs, spec: &str, scratch: &Path) -> Result<Weights> {
    let folder = tempfile::tempdir_in(scratch)?.keep();
    let mut weights = Weights::new(spec, configs.clone(), synthetic::tiny_tokenizer())?;
    for PlannedTensor { component, name, shape, dtype, .. } in synthetic::tensors(configs, spec, true)? {
        let path = folder.join(format!("{component}.{name}"));
        let tensor = Tensor::encode(dtype, &shape, &synthetic::draw(0, component, &name, &shape));
        std::fs::write(&path, [tensor.bytes(), tensor.scale_bytes()].concat())?;
        weights.insert(component, name, Tensor::from_bytes(dtype, &shape, Bytes::map(&path)?)?);
    }
    Ok(weights)
}
