//! `m3-run calibrate` and `m3-convert --imatrix`.

use std::fs;
use std::process::Command;

use m3_files::sha256;
use m3_model::Component;
use m3_quant::Bytes;
use m3_quant::gguf::Gguf;

use crate::{Folder, IMPORTANCE, frame_kl, latent_snr};

const SAMPLE: &[u8] = include_bytes!("importance-format-1.safetensors");
/// It has one input of the DiT, which is narrow.
const SAMPLE_2: &[u8] = include_bytes!("importance-format-2.safetensors");
const QUERY: &str = "language_model/model.layers.0.self_attn.q_proj.weight";

fn is_reused(report: &str, file: &str) -> bool {
    report.lines().find(|line| line.starts_with(file)).unwrap().ends_with("reused")
}

#[test]
fn calibration_about_halves_the_loss_on_songs_that_it_did_not_see() {
    let folder = Folder::new();
    folder.convert(0, "--type f32");
    folder.run(0, "calibrate --steps 2 --no-costs");
    assert!(folder.run(1, "calibrate").contains("importance.safetensors exists"));
    assert!(folder.run(1, "calibrate --out package").contains("not an ordinary file"));
    folder.convert(0, "--type q4_0");
    folder.convert(0, "--type q4_0 --imatrix importance.safetensors --name weighed");
    let results = folder.run(0, "eval --reference f32 --variant q4_0,weighed --steps 1 --json");
    let [plain, weighed] =
        [0, 1].map(|at| serde_json::from_str::<serde_json::Value>(&results).unwrap()["variants"][at].take());
    let semantic = |results: &serde_json::Value| results["semantic"]["kl"].as_f64().unwrap();
    // Which way each weight rounds is chance, and differs with the CPU that calibrates: 15 draws gave 0.46 to 0.61.
    assert!(semantic(&weighed) < 0.7 * semantic(&plain), "{weighed} {plain}");
    assert!(
        frame_kl(&weighed) < frame_kl(&plain) && latent_snr(&weighed) > latent_snr(&plain) + 2.0,
        "{weighed} {plain}"
    );

    let weights = m3_model::package::open(&folder.path("package"), Some("f32")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&IMPORTANCE).unwrap();
    let measured = Vec::from_iter(file.names().into_iter().flat_map(|names| names.split(',')));
    let tensors = m3_convert::synthetic::tensors(weights.configs(), "q4_0", false).unwrap();
    for tensor in tensors.iter().filter(|tensor| tensor.dtype.is_quantized()) {
        assert!(measured.contains(&&*format!("{}/{}", tensor.component, tensor.name)), "{}", tensor.name);
    }
}

#[test]
fn calibrated_bytes_do_not_depend_on_the_cpu_and_record_their_calibration() {
    let folder = Folder::calibrated();
    let sums = [("portable", "3"), ("avx2", "1"), ("avx512", "2")].map(|(isa, threads)| {
        let mut convert = Command::new(env!("CARGO_BIN_EXE_m3-convert"));
        convert.args("--demo --type q6_k,q5_k,q4_k,q4_0 --imatrix importance.safetensors".split(' '));
        convert.args(["--threads", threads, "--out", isa]).current_dir(folder.path("")).env("M3_ISA", isa);
        assert!(convert.env("XDG_CACHE_HOME", folder.path("cache")).output().unwrap().status.success());
        fs::read_to_string(folder.path(isa).join("SHA256SUMS")).unwrap()
    });
    assert!(sums[0] == sums[1] && sums[0] == sums[2]);
    let calibration = |name: &str| {
        let file = Gguf::parse(&Bytes::map(&folder.path("avx2").join(name)).unwrap()).unwrap();
        file.text("m3.calibration").map(String::from)
    };
    assert_eq!([calibration("transformer_q4_0.gguf"), calibration("vocoder.gguf")], [Some(sha256(&*IMPORTANCE)), None]);
}

#[test]
fn a_few_samples_give_a_notice_and_a_sound_variant() {
    let folder = Folder::new();
    folder.convert(0, "--type q4_0,f32");
    folder.run(0, "--caption slow --instrumental --seed 1 --duration 0.04 --steps 1 --out song.wav");
    folder.run(0, "calibrate --recipe song.json --steps 1");
    let mut options = m3_convert::Options::new([concat!(env!("CARGO_MANIFEST_DIR"), "/demo")], folder.path("package"));
    (options.spec, options.name) = ("q4_0".into(), "scant".parse().ok());
    options.imatrix = Some(folder.path("importance.safetensors"));
    let mut said = String::new();
    m3_convert::convert(&options, |event| said += &format!("{event:?}")).unwrap();
    assert!(said.contains("calibrate on more"), "{said}");
    let [plain, scant] = ["q4_0", "scant"].map(|variant| folder.eval(variant));
    assert!(
        frame_kl(&scant) < 1.5 * frame_kl(&plain) && latent_snr(&scant) > latent_snr(&plain) - 2.0,
        "{scant} {plain}"
    );
}

#[test]
fn both_formats_still_open() {
    let folder = Folder::new();
    folder.convert(0, "--type q4_0");
    // The first hash is from before there was a version 2.
    for (sample, component, kept, pinned) in [
        (SAMPLE, Component::LanguageModel, "transformer", "895b4c0239ab29b1"),
        (SAMPLE_2, Component::Transformer, "language_model", "b6611e751a831358"),
    ] {
        fs::write(folder.path("old"), sample).unwrap();
        let report = folder.convert(0, "--type q4_0 --imatrix old --name weighed");
        assert!(!is_reused(&report, component.name()) && is_reused(&report, kept), "{report}");
        let file = safetensors::SafeTensors::deserialize(sample).unwrap();
        let (_, name) = file.names().into_iter().min().unwrap().split(',').next().unwrap().split_once('/').unwrap();
        let weights = m3_model::package::open(&folder.path("package"), Some("weighed")).unwrap();
        assert_eq!(&sha256(weights.tensor(component, name).unwrap().bytes())[..16], pinned);
    }
}

/// The second sample, with the values of the tensor whose name ends so changed.
fn edited(ending: &str, edit: impl Fn(usize, f32) -> f32) -> Vec<u8> {
    let file = safetensors::SafeTensors::deserialize(SAMPLE_2).unwrap();
    let (_, view) = file.iter().find(|(name, _)| name.ends_with(ending)).unwrap();
    let (start, mut bytes) = (view.data().as_ptr() as usize - SAMPLE_2.as_ptr() as usize, SAMPLE_2.to_vec());
    for (index, value) in bytes[start..][..view.data().len()].as_chunks_mut().0.iter_mut().enumerate() {
        *value = edit(index, f32::from_le_bytes(*value)).to_le_bytes();
    }
    bytes
}

#[test]
fn a_wrong_file_is_refused_and_nothing_is_left() {
    let folder = Folder::new();
    let file = |name: &str, values: Vec<f32>| {
        let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
        let view = safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![values.len()], &bytes).unwrap();
        let (_, header) = safetensors::SafeTensors::read_metadata(SAMPLE).unwrap();
        safetensors::serialize([(name, view)], header.metadata().clone()).unwrap()
    };
    let version = SAMPLE.windows(3).position(|bytes| bytes == b"\"1\"").unwrap() + 1;
    let of_version = |digit: &[u8]| [&SAMPLE[..version], digit, &SAMPLE[version + 1..]].concat();
    for (contents, message) in [
        (SAMPLE[..SAMPLE.len() - 1].to_vec(), "not a whole importance file"),
        (of_version(b"4"), "update m3"),
        (of_version(b"2"), ":samples"),
        (b"GGUF\x03\0\0\0".to_vec(), "llama.cpp"),
        (include_bytes!("../../demo/vocoder/diffusion_pytorch_model.safetensors").to_vec(), "not an importance file"),
        (file(QUERY, vec![1.0; 128]), "another model"),
        (file("language_model/other", vec![1.0; 256]), "another model"),
        (file(QUERY, vec![-1.0; 256]), "negative"),
        (file(&format!("{QUERY}:cost"), vec![f32::NAN]), "from 0 up"),
        (edited(":first_row", |index, _| (index % 2) as f32 - 0.5), "had other weights"),
        (edited(".weight", |index, value| if index == 1 { f32::NAN } else { value }), "not finite"),
        (edited(".weight", |index, value| if index == 1 { 1e6 } else { value }), "damaged"),
    ] {
        fs::write(folder.path("file"), contents).unwrap();
        let said = folder.convert(1, "--type q4_0 --imatrix file");
        assert!(said.contains(message) && said.contains("--imatrix"), "{said}");
        assert!(!folder.path("package").exists());
    }
}

#[test]
fn each_calibration_has_its_own_names_and_a_lone_one_answers_to_the_plain_name() {
    let folder = Folder::new();
    let song = |status| folder.run(status, "--variant q4_0 --caption a --instrumental --duration 0.2 --steps 1");
    let calibration = || {
        let usual = Bytes::from(fs::read(folder.path("package/language_model_q4_0.gguf")).unwrap());
        Gguf::parse(&usual).unwrap().text("m3.calibration").map(String::from)
    };
    for (sample, status) in [(SAMPLE, 0), (&IMPORTANCE[..], 1)] {
        fs::write(folder.path("importance"), sample).unwrap();
        let said = folder.convert(0, "--type q4_0 --imatrix importance");
        assert!(said.contains(&format!("Variant q4_0-cal-{}", &sha256(sample)[..6])), "{said}");
        assert_eq!(calibration(), Some(sha256(sample)));
        song(status);
    }
    folder.convert(0, "--type q4_0");
    assert_eq!(calibration(), None);
    m3_convert::verify(&folder.path("package"), None, None, |_| ()).unwrap();
}
