//! Higgs Audio v3: its conversion, parity with transformers, and `m3-run speak`.
//!
//! `tools/golden/higgs.py` writes the traces and the tensor list.

mod batches;
mod books;
mod clips;
mod command_line;
mod convert;
mod eval;

mod prompts;
mod results;
mod traces;

use std::path::PathBuf;
use std::sync::LazyLock;

use m3::Precision;
use m3::speech::{Event, Report, Request, Voice};
use m3_convert::synthetic::higgs as synthetic;
use m3_cuda_sim::{Config, Gpu};
use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::{Device, cuda, random};
use m3_model::higgs::Weights;
use m3_runtime::higgs::{Engine, Probe};
use m3_test_support::checkpoints;
use m3_test_support::common;

const WEIGHT_SEED: u64 = 1;
const CHOICES: usize = 1026;
const BEGIN: u32 = 1024;
const END: u32 = 1025;

/// Holds `checkpoint`, and `package` with `f32` and then `q8_0`.
static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap().keep();
    let checkpoint = root.join("checkpoint");
    checkpoints::write_higgs_checkpoint(
        &checkpoint,
        &synthetic::tiny_configs(),
        &synthetic::tiny_tokenizer(),
        WEIGHT_SEED,
    )
    .unwrap();
    std::fs::write(checkpoint.join("LICENSE"), "The terms.\n").unwrap();
    common::convert(&checkpoint, &root.join("package"), &[("f32", false), ("q8_0", false)]);
    root
});

fn weights(variant: &str) -> Weights {
    m3_model::package::open_higgs(&ROOT.join("package"), Some(variant)).unwrap()
}

fn on_cpu(precision: Precision) -> Device {
    cpu::open(InstructionSet::chosen().unwrap(), precision, None).unwrap()
}

/// The simulator, or with `M3_REAL_CUDA=1` the first card.
fn on_card(config: &Config, precision: Precision) -> (Device, Option<Gpu>) {
    let gpu = Gpu::new(config);
    (cuda::open(cuda::Options::new(gpu.as_ref().map_or(0, Gpu::ordinal), precision)).unwrap(), gpu)
}

/// Each back end that the machine has, in the fast precision.
fn devices() -> impl Iterator<Item = Device> {
    let card = cfg!(target_os = "linux").then(|| on_card(&Config::default(), Precision::Fast).0);
    [on_cpu(Precision::Fast)].into_iter().chain(card).chain(m3_test_support::wgpu::device(Precision::Fast))
}

fn engine(variant: &str, device: Device) -> Engine {
    Engine::new(weights(variant), device, None).unwrap()
}

/// Noise that swells, with an offset.
fn clip(seed: u64, samples: usize) -> Vec<f32> {
    let sample = |at: usize| f64::from(random::normal(seed, 0, at)) * at as f64 / samples as f64 * 0.2 + 0.02;
    (0..samples).map(|at| sample(at) as f32).collect()
}

fn voice(seed: u64) -> Voice {
    let mut voice = Voice::new(clip(seed, 8000), 8000).unwrap();
    voice.transcript = "A clip.".into();
    voice
}

/// A script under which each of `marks`, a row and a codebook, is an end, and no other end is drawn in codebook 0.
fn ends_at(marks: &[(usize, usize)]) -> Vec<Vec<f32>> {
    let mut script = vec![vec![0.0; 8 * CHOICES]; marks.iter().map(|mark| mark.0 + 2).max().unwrap_or(1)];
    script.iter_mut().for_each(|row| row[END as usize] = -1e3);
    marks.iter().for_each(|&(row, codebook)| script[row][codebook * CHOICES + END as usize] = 1e3);
    script
}

fn speak(engine: &mut Engine, request: &Request, probe: Probe) -> (Vec<Vec<f32>>, Report) {
    let mut audio = Vec::new();
    let report = engine.speak(request, probe, &mut |event| {
        if let Event::Audio(samples) = event {
            audio.push(samples.to_vec());
        }
        Ok(())
    });
    (audio, report.unwrap())
}
