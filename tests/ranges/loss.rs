//! What each `fast` path loses beside `exact` on the same weights, codes and noise.

use m3::{DitArithmetic, KvType, Precision};
use m3_kernels::cpu::{self, InstructionSet};
use m3_kernels::suite::snr_db;
use m3_kernels::{Device, wgpu};
use m3_runtime::music3::Seam;
use m3_test_support::common::traced;
use m3_test_support::wgpu::{adapter, device};

use crate::model::{WIDTH, weights};
use crate::{engine, exact, request};

const SEAMS: [&str; 5] = ["semantic_logits", "depth_logits", "frame_hiddens", "latents.0", "audio"];

/// The least ratio at each of the [`SEAMS`], in dB.
type Bounds = [f64; 5];

/// One rounding to f16 leaves some 70 dB whatever the outliers, and a song's chain of them may cost 20 more.
const F16_DB: f64 = 50.0;
const HALVES: Bounds = [F16_DB; 5];

// Rounding to 8 bits leaves 45 dB of even values, and less here. At the head, a quarter of the blocks have an outlier of
// about 50, whose step of 50 / 127 leaves 25 dB of values of size 1. So these bounds are 2 to 5 dB under what the formats
// give on this model, and a kernel that wasted one of its bits would lose 6.
const BYTES: Bounds = [18.0, 24.0, 24.0, 28.0, 30.0];
const INT8_DIT: Bounds = [F16_DB, F16_DB, F16_DB, 28.0, 30.0];
const Q8_CACHE: Bounds = [36.0, F16_DB, 42.0, F16_DB, F16_DB];

#[derive(Clone, Copy, Debug)]
struct Path {
    spec: &'static str,
    dit: DitArithmetic,
    cache: KvType,
}

impl Path {
    fn of(spec: &'static str) -> Self {
        Self { spec, dit: DitArithmetic::Stored, cache: KvType::F16 }
    }

    fn int8(self) -> Self {
        Self { dit: DitArithmetic::Int8, ..self }
    }

    fn q8_cache(self) -> Self {
        Self { cache: KvType::Q8_0, ..self }
    }
}

/// Each channel counts alike, as otherwise the outliers would be most of the signal.
fn ratio(name: &str, expected: &Seam, ours: &Seam) -> f64 {
    let channel_of = |index: usize| match name {
        "frame_hiddens" => index % WIDTH,
        "latents.0" => index / expected.shape[1],
        _ => 0,
    };
    let mut squares = [0.0; WIDTH];
    for (index, value) in expected.floats().iter().enumerate() {
        squares[channel_of(index)] += value * value;
    }
    let even = |seam: &Seam| {
        Vec::from_iter(seam.floats().iter().enumerate().map(|(at, value)| value / squares[channel_of(at)].sqrt()))
    };
    snr_db(&even(expected), &even(ours))
}

/// A value that is not finite ends the song with an error, or else gives a ratio of minus infinity.
fn assert_keeps(device: &Device, path: Path, bounds: Bounds) {
    let weights = weights(path.spec);
    let mut request = request();
    let reference = traced(&mut engine(weights.clone(), exact()), &request, None);
    request.dit_arithmetic = Some(path.dit);
    request.kv_type = Some(path.cache);
    let ours = traced(&mut engine(weights, device.clone()), &request, Some(&reference));

    let ratios = SEAMS.map(|name| ratio(name, &reference.seams[name], &ours.seams[name]));
    let report = format!("{}, {path:?}: {ratios:.1?} dB", device.backend().description());
    println!("{report}");
    for ((name, ratio), bound) in SEAMS.iter().zip(ratios).zip(bounds) {
        assert!(ratio >= bound, "{report}: {name} needs {bound}");
    }
    assert!(bounds == HALVES || ratios.iter().any(|&ratio| ratio < F16_DB), "{report}: nothing had 8 bits");
}

/// With a `spec` whose own products the device keeps in f16 or better.
fn assert_the_options_keep(device: &Device, spec: &'static str) {
    assert_keeps(device, Path::of(spec), HALVES);
    assert_keeps(device, Path::of(spec).int8(), INT8_DIT);
    assert_keeps(device, Path::of(spec).q8_cache(), Q8_CACHE);
}

#[test]
fn the_cpu_with_each_type_and_option() {
    let device = cpu::open(InstructionSet::chosen().unwrap(), Precision::Fast, None).unwrap();
    assert_the_options_keep(&device, "f16");
    for spec in ["q8_0", "q6_k", "q5_k", "q5_0", "q4_k", "q4_0"] {
        assert_keeps(&device, Path::of(spec), BYTES);
    }
}

#[test]
fn the_cpus_default_in_each_instruction_set() {
    for set in InstructionSet::available() {
        assert_keeps(&cpu::open(set, Precision::Fast, None).unwrap(), Path::of("q4_0").int8(), BYTES);
    }
}

/// A simulated card, or with `M3_REAL_CUDA=1` the first real one.
#[test]
#[cfg(target_os = "linux")]
fn cuda_with_each_option_and_kind_of_block() {
    use m3_kernels::cuda;
    let gpu = m3_cuda_sim::Gpu::new(&Default::default());
    let device = cuda::open(cuda::Options::new(gpu.as_ref().map_or(0, |gpu| gpu.ordinal()), Precision::Fast)).unwrap();
    assert_the_options_keep(&device, "q4_0");
    for spec in ["bf16", "q6_k", "q4_k"] {
        assert_keeps(&device, Path::of(spec), HALVES);
    }
}

#[test]
fn wgpu_with_each_option() {
    if let Some(device) = device(Precision::Fast) {
        assert_the_options_keep(&device, "q4_0");
    }
}

#[test]
#[ignore = "compiles a song's shaders for each form; tools/check-wgpu runs it"]
fn wgpu_in_the_forms_that_it_falls_back_to() {
    let Some(adapter) = adapter() else { return };
    for (form, _) in adapter.form(Precision::Fast).unwrap().fallbacks().into_iter().skip(1) {
        assert_the_options_keep(&wgpu::open(&adapter, form).unwrap(), "q4_0");
    }
}
