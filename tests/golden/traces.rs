//! Whole songs against the reference's, seam by seam.

use std::collections::BTreeMap;

use m3::{Precision, Request, StopReason};
use m3_kernels::cpu::InstructionSet;
use m3_kernels::suite::snr_db;
use m3_kernels::{Device, random};
use m3_model::{Component, Weights};
use m3_quant::Tensor;
use m3_runtime::arithmetic::{DitArithmetic, KvType};
use m3_runtime::music3::{Devices, Engine, Probe, Seam, Trace};
use m3_test_support::wgpu::device as wgpu;
use serde::Deserialize;

use crate::model;

/// Other orders of f32 operations give about 110 dB; the faintest planted bug gave 29.
const EXACT_DB: f64 = 80.0;
/// Eight-bit weights and activations give about 28 dB.
const Q8_DB: f64 = 24.0;
/// The int8 DiT and the q8_0 cache together, on unquantized weights.
const INT8_DB: f64 = 28.0;

/// Opens a back end, if the machine has it.
type Backend = fn(Precision) -> Option<Device>;

fn cpu(precision: Precision) -> Option<Device> {
    Some(m3_kernels::cpu::open(InstructionSet::chosen().unwrap(), precision, None).unwrap())
}

/// A simulated card, or with `M3_REAL_CUDA=1` the first real one.
#[cfg(target_os = "linux")]
fn cuda(precision: Precision) -> Option<Device> {
    let ordinal = m3_cuda_sim::Gpu::new(&Default::default()).map_or(0, |gpu| gpu.ordinal());
    Some(m3_kernels::cuda::open(m3_kernels::cuda::Options::new(ordinal, precision)).unwrap())
}

#[derive(Deserialize)]
struct Case {
    name: String,
    caption: String,
    lyrics: String,
    duration: f64,
    seed: u64,
    steps: usize,
    guidance: f32,
    ar_guidance: f32,
    top_k: u32,
    stop_like: Option<usize>,
    /// Each seam's whole shape, and the distance between the values that the golden trace keeps.
    seams: BTreeMap<String, (Vec<usize>, usize)>,
}

/// Who decides the codes.
#[derive(Clone, Copy, PartialEq)]
enum Codes {
    Drawn,
    /// So that one near tie, broken the other way, does not change all that follows.
    Forced,
}

impl Case {
    fn named(name: &str) -> Self {
        model::lines::<Self>("traces.jsonl").into_iter().find(|case| case.name == name).unwrap()
    }

    fn golden(&self) -> Trace {
        Trace::read(&model::path(&format!("traces/{}.safetensors", self.name))).unwrap()
    }

    /// The reference's codes, and the noise of its seed.
    fn forced(&self) -> Trace {
        let codes = Seam { shape: self.seams["codes"].0.clone(), ..self.golden().seams.remove("codes").unwrap() };
        let mut seams = BTreeMap::from([("codes".to_owned(), codes)]);
        for (name, (shape, _)) in &self.seams {
            let Some(window) = name.strip_prefix("noise.") else { continue };
            let value =
                |at| random::normal(self.seed, window.parse().unwrap(), at % shape[1] * shape[0] + at / shape[1]);
            let words = (0..shape[0] * shape[1]).map(|at| value(at).to_bits()).collect();
            seams.insert(name.clone(), Seam { integer: false, shape: shape.clone(), words });
        }
        Trace { seams }
    }

    /// Makes the song, and returns the signal-to-error ratio of its worst seam.
    fn run(&self, mut weights: Weights, devices: Devices, codes: Codes) -> f64 {
        if let Some(code) = self.stop_like {
            let shape = weights.shape(Component::LanguageModel, "lm_head.weight").unwrap().to_vec();
            let mut head = weights.tensor(Component::LanguageModel, "lm_head.weight").unwrap().to_f32();
            (0..shape[1]).for_each(|at| head[151_670 * shape[1] + at] = 1.25 * head[(151_675 + code) * shape[1] + at]);
            weights.insert(Component::LanguageModel, "lm_head.weight", Tensor::from_f32(&shape, &head));
        }
        let mut request = Request::new(&self.caption, &self.lyrics);
        let settings = &mut request.settings;
        (request.seed, settings.duration, settings.steps) = (self.seed, Some(self.duration), self.steps);
        (settings.guidance, settings.ar_guidance, settings.top_k) = (self.guidance, self.ar_guidance, self.top_k);

        let mut engine = Engine::new(weights, devices).unwrap();
        let force = (codes == Codes::Forced).then(|| self.forced());
        let report = engine.generate(&request, Probe { force: force.as_ref(), trace: true }, &mut |_| Ok(())).unwrap();
        let ending = if self.stop_like.is_some() { StopReason::End } else { StopReason::Duration };
        assert_eq!(report.songs[0].recipe.stop_reason, Some(ending));
        self.compare(&report.trace.unwrap())
    }

    fn compare(&self, ours: &Trace) -> f64 {
        assert!(ours.seams.keys().eq(self.seams.keys()), "{}: the seams are {:?}", self.name, ours.seams.keys());
        let mut worst = f64::INFINITY;
        for (name, golden) in &self.golden().seams {
            let (seam, (shape, stride)) = (&ours.seams[name], &self.seams[name]);
            assert_eq!(&seam.shape, shape, "{}: {name}", self.name);
            if golden.integer {
                assert_eq!(seam.words, golden.words, "{}: {name}", self.name);
            } else {
                let snr = snr_db(golden.floats(), &Vec::from_iter(seam.floats().iter().copied().step_by(*stride)));
                println!("{}: {name} {snr:.1} dB", self.name);
                worst = worst.min(snr);
            }
        }
        worst
    }
}

fn exact(backend: Backend, name: &str, codes: Codes) {
    let Some(device) = backend(Precision::Exact) else { return };
    let snr = Case::named(name).run(model::f32(), Devices::on(device).unwrap(), codes);
    assert!(snr >= EXACT_DB, "{name}: the worst seam has {snr:.1} dB");
}

/// The upper bound shows that the weights really are quantized.
fn quantized(backend: Backend, name: &str) {
    let Some(device) = backend(Precision::Fast) else { return };
    let snr = Case::named(name).run(model::q8_0(), Devices::on(device).unwrap(), Codes::Forced);
    assert!((Q8_DB..50.0).contains(&snr), "{name}: the worst seam has {snr:.1} dB");
}

fn int8(backend: Backend) {
    let Some(device) = backend(Precision::Fast) else { return };
    let devices =
        Devices { dit_arithmetic: DitArithmetic::Int8, kv_type: KvType::Q8_0, ..Devices::on(device).unwrap() };
    let snr = Case::named("one_window").run(model::f32(), devices, Codes::Forced);
    assert!((INT8_DB..55.0).contains(&snr), "the worst seam has {snr:.1} dB");
}

macro_rules! songs_on {
    ($backend:ident $(, #[$longest:meta])?) => {
        mod $backend {
            use super::*;

            #[test]
            fn one_window() {
                exact($backend, "one_window", Codes::Drawn);
            }

            #[test]
            $(#[$longest])?
            fn several_windows() {
                exact($backend, "several_windows", Codes::Forced);
            }

            #[test]
            fn an_early_stop_code() {
                exact($backend, "early_stop", Codes::Drawn);
            }

            #[test]
            fn other_settings() {
                exact($backend, "other_settings", Codes::Drawn);
                exact($backend, "no_guidance", Codes::Drawn);
            }

            #[test]
            fn q8_0_in_fast() {
                quantized($backend, "one_window");
            }

            #[test]
            fn the_int8_dit_and_the_q8_0_cache() {
                int8($backend);
            }
        }
    };
}

songs_on!(cpu);
#[cfg(target_os = "linux")]
songs_on!(cuda);
songs_on!(wgpu, #[ignore = "takes a minute on lavapipe; tools/check-wgpu runs it"]);

#[test]
fn a_short_last_window() {
    exact(cpu, "short_last_window", Codes::Forced);
    quantized(cpu, "short_last_window");
}
