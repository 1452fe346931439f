//! What must not change a song, what must, and what must stop one.

use std::fs;

use m3::Precision;
use m3_convert::synthetic;
use m3_kernels::suite::snr_db;
use m3_model::{Component, Weights};
use m3_quant::DType;
use m3_runtime::music3::Trace;
use m3_test_support::checkpoints;
use m3_test_support::common::*;

#[test]
fn the_demo_needs_no_files_and_says_what_it_is() {
    let folder = Folder::new();
    let output = ends_with(0, &mut folder.bare("--demo --backend cpu --min-duration 1 --duration 1 --steps 2"));
    assert_eq!(output.stdout, b"song.wav\n");
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(
        said.contains("demo model") && said.contains(&format!("seed {}", folder.json("song.json")["seed"])),
        "{said}"
    );
    let wav = hound::WavReader::open(folder.path("song.wav")).unwrap();
    assert!((1.0..1.1).contains(&(f64::from(wav.duration()) / f64::from(wav.spec().sample_rate))));
}

#[test]
fn a_processor_with_no_avx2_gives_the_same_song() {
    let folder = Folder::new();
    let options = "--variant f32 --sample-format f32 --out";
    folder.run(&format!("{options} a.wav"));
    let said = ends_with(0, folder.command(&format!("{options} b.wav")).env("M3_ISA", "portable")).stderr;
    assert!(String::from_utf8(said).unwrap().contains("portable"));
    assert!(snr_db(&folder.samples("a.wav"), &folder.samples("b.wav")) > 50.0);
}

#[test]
fn a_seed_gives_one_song_whatever_the_head_and_the_threads() {
    let folder = Folder::new();
    let song = |options: &str| {
        folder.run(&format!("--duration 2 --sample-format f32 --out a.wav {options}"));
        folder.read("a.wav")
    };
    let first = song("--variant q4_0-slim --threads 1");
    for same in ["--variant q4_0 --threads 1", "--threads 2", "--threads 7", "--noise-seed 5"] {
        assert!(song(same) == first, "{same}");
    }
    for other in
        ["--seed 6", "--noise-seed 6", "--guidance 2", "--ar-guidance 3", "--top-k 2", "--shift 2", "--variant f32"]
    {
        assert!(song(other) != first, "{other}");
    }
    assert!(song("--variant f32 --threads 1") == song("--variant f32 --threads 5"));
}

#[test]
fn a_trace_can_be_forced_and_metrics_describe_the_run() {
    let folder = Folder::new();
    let said = folder.run("--out a.wav --trace a.trace --metrics metrics.json");
    for stage in [
        "MiniMax-Music3",
        "variant q4_0-slim on the CPU",
        "prompt: ",
        "composing: 0:00 of at most",
        "denoising: 0:00 of 0:00",
        "vocoder: ",
    ] {
        assert!(said.contains(stage), "{stage}: {said}");
    }
    folder.run("--out b.wav --force a.trace --trace b.trace --seed 99 --duration 7");
    assert!(folder.read("a.wav") == folder.read("b.wav") && folder.read("a.trace") == folder.read("b.trace"));

    let metrics = folder.json("metrics.json");
    let described =
        ["backend", "variant", "frames", "stop_reason", "peak_device_bytes"].map(|key| metrics[key].to_string());
    assert_eq!(described, ["\"cpu\"", "\"q4_0-slim\"", "10", "\"duration\"", "0"]);
    for key in ["load_s", "prefill_s", "ar_s", "flow_s", "vocoder_s", "first_audio_s"] {
        assert!((1e-9..metrics["wall_s"].as_f64().unwrap()).contains(&metrics[key].as_f64().unwrap()), "{key}");
    }
    assert!(metrics["peak_host_bytes"].is_u64() || !cfg!(target_os = "linux"));

    folder.write("cut.trace", &folder.read("a.trace")[..999]);
    folder.refuses("--force cut.trace", 1, "cut.trace");
    let mut trace = Trace::read(&folder.path("a.trace")).unwrap();
    trace.seams.get_mut("codes").unwrap().words[9] = 64;
    folder.write("wrong.trace", trace.to_bytes().unwrap());
    folder.refuses("--force wrong.trace", 1, "step 1 of the trace does not fit");
}

pub fn worst_seam(reference: &Trace, ours: &Trace) -> f64 {
    let floats = reference.seams.iter().filter(|(_, seam)| !seam.integer);
    floats.map(|(name, seam)| snr_db(seam.floats(), ours.seams[name].floats())).fold(f64::INFINITY, f64::min)
}

/// A model wide enough for every block format, in each type.
pub fn every_type() -> Vec<(DType, Weights)> {
    let mut configs = configs();
    (configs.language_model.hidden_size, configs.language_model.intermediate_size) = (256, 256);
    (configs.language_model.head_dim, configs.language_model.num_hidden_layers) = (64, 1);
    (configs.depth_decoder.hidden_size, configs.depth_decoder.num_layers) = (256, 1);
    configs.condition_encoder.condition_hidden_dim = 256;
    (configs.transformer.attention_head_dim, configs.transformer.num_attention_heads) = (64, 4);
    (configs.transformer.ff_inner_dim, configs.transformer.num_layers) = (256, 1);
    let folder = Folder::new();
    checkpoints::write_checkpoint(&folder.path("checkpoint"), &configs, &synthetic::tiny_tokenizer(), 0).unwrap();
    let open = |dtype: DType| {
        convert(&folder.path("checkpoint"), &folder.path("package"), &[(&dtype.to_string(), true)]);
        (dtype, m3_model::package::open(&folder.path("package"), None).unwrap())
    };
    DType::GGML.map(open).into()
}

#[test]
fn fast_agrees_with_exact_on_the_same_package_for_every_type() {
    for (dtype, weights) in every_type() {
        let mut exact = engine_on(weights.clone(), |options| options.precision = Precision::Exact);
        let reference = traced(&mut exact, &request(6), None);
        let snr = worst_seam(&reference, &traced(&mut engine(weights), &request(6), Some(&reference)));
        // If the integer path fell back to floats, only the f16 cache would differ.
        assert!((25.0..if dtype.is_quantized() { 50.0 } else { 100.0 }).contains(&snr), "{dtype}: {snr:.1} dB");
    }
}

#[test]
fn a_non_finite_value_in_any_stage_is_an_error_that_names_it() {
    m3_test_support::listener::a_non_finite_value_names_its_stage(engine, 3);
}

#[test]
fn a_non_finite_value_leaves_no_audio_file() {
    let folder = Folder::new();
    convert(&PACKAGE.with_file_name("checkpoint"), &folder.path("package"), &[("q8_0", true)]);
    let vocoder = folder.path("package/vocoder.gguf");
    let mut bytes = fs::read(&vocoder).unwrap();
    let bias = weights("f32").tensor(Component::Vocoder, "conv_in.bias").unwrap();
    let at = bytes.windows(bias.bytes().len()).position(|window| window == bias.bytes()).unwrap();
    bytes[at..at + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    fs::write(vocoder, bytes).unwrap();

    let said = ends_with(1, &mut folder.command("--model package --out a.wav")).stderr;
    assert!(String::from_utf8(said).unwrap().contains("error: the vocoder gave a non-finite value"));
    assert_eq!(folder.names(), ["a.json", "package"]);
}

/// The largest activations in such models are in the residual stream, and in what feeds it.
pub fn with_huge_activations() -> Weights {
    let mut weights = weights("f32");
    let scale = |factor: f32| move |values: &mut [f32]| values.iter_mut().for_each(|value| *value *= factor);
    edit(&mut weights, Component::Transformer, "transformer_blocks.0.ff_in.bias", |bias| bias[..128].fill(1e5));
    edit(&mut weights, Component::LanguageModel, "model.layers.0.post_attention_layernorm.weight", scale(400.0));
    weights
}

#[test]
fn activations_beyond_f16_still_give_the_right_result() {
    let mut exact = engine_on(with_huge_activations(), |options| options.precision = Precision::Exact);
    let reference = traced(&mut exact, &request(4), None);
    let snr = worst_seam(&reference, &traced(&mut engine(with_huge_activations()), &request(4), Some(&reference)));
    assert!(snr > 40.0, "{snr:.1} dB");
}

#[test]
fn reusing_the_guidance_difference_stays_close() {
    let mut request = request(10);
    (request.settings.steps, request.settings.step_tolerance) = (16, Some(0.0));
    let mut engine = engine(weights("f32"));
    let reference = traced(&mut engine, &request, None);
    let mut snr_with = |interval, guidance| {
        (request.settings.uncond_interval, request.settings.guidance) = (interval, guidance);
        worst_seam(&reference, &traced(&mut engine, &request, None))
    };
    let (every_other, every_fourth, unguided) = (snr_with(2, 1.7), snr_with(4, 1.7), snr_with(1, 1.0));
    assert!(every_other.is_finite() && every_other > every_fourth && every_fourth > unguided + 3.0);
}
