//! The published files at full size, as headers over holes, built from their tensor lists in `inventory/`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use m3_convert::synthetic;
use m3_model::Component;
use m3_quant::Bytes;
use m3_quant::gguf::Gguf;
use serde_json::{Value, json};

use crate::foreign::{audiocpp_header, ggml_shape, minimaxmusic_header};
use crate::support::*;

const MARKER: &str = r#"{"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 256}"#;

pub fn in_repository(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// Name, type and shape.
fn inventory(list: &str) -> Vec<(String, String, Vec<usize>)> {
    let text = fs::read_to_string(in_repository(&format!("tests/convert/inventory/{list}.tsv"))).unwrap();
    let entry = |line: &str| {
        let [name, dtype, shape] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("{line}") };
        (name.into(), dtype.into(), shape.split(',').map(|dim| dim.parse().unwrap()).collect())
    };
    text.lines().filter(|line| !line.starts_with('#')).map(entry).collect()
}

pub fn lists(prefix: &str) -> Vec<String> {
    let names = fs::read_dir(in_repository("tests/convert/inventory")).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.to_str().unwrap().replace(".tsv", "")).filter(|name| name.starts_with(prefix)).collect()
}

pub fn sidecar(component: Component) -> String {
    fs::read_to_string(in_repository(&format!("model/sidecars/{component}.json"))).unwrap()
}

/// The released model's added tokens that matter, by id.
fn added_tokens() -> Vec<(usize, String)> {
    let prompt = ["audio_start", "audio_end", "caption_start", "caption_end", "lyrics_start", "lyrics_end"];
    let tokens = (151_643..)
        .zip(["endoftext", "im_start", "im_end"])
        .chain([(151_654, "audio_cfg")])
        .chain((151_669..).zip(prompt));
    tokens.map(|(id, name)| (id, format!("<|{name}|>"))).collect()
}

fn tokenizer() -> String {
    let added: Value = added_tokens().iter().map(|(id, content)| json!({"id": id, "content": content})).collect();
    json!({"added_tokens": added, "model": {"vocab": {}}}).to_string()
}

/// A file of `len` bytes that takes no room but for `pieces`.
fn write_sparse(scratch: &Scratch, name: &str, len: usize, pieces: Vec<(usize, Vec<u8>)>) {
    scratch.write(name, "");
    let mut file = File::create(scratch.path(name)).unwrap();
    file.set_len(len as u64).unwrap();
    for (offset, bytes) in pieces {
        file.seek(SeekFrom::Start(offset as u64)).unwrap();
        file.write_all(&bytes).unwrap();
    }
}

fn write_safetensors(scratch: &Scratch, list: &str, name: &str) {
    let (mut header, mut pieces, mut end) = (json!({}), Vec::new(), 0);
    for (name, dtype, shape) in inventory(list) {
        let bits: usize = dtype.trim_start_matches(char::is_alphabetic).parse().unwrap();
        let len = shape.iter().product::<usize>() * bits / 8;
        if dtype == "U8" {
            let mut content = if name == "tokenizer_json" { tokenizer() } else { MARKER.into() }.into_bytes();
            content.resize(len, b' ');
            pieces.push((end, content));
        }
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + len]});
        end += len;
    }
    let header = header.to_string();
    let header = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    pieces.iter_mut().for_each(|(offset, _)| *offset += header.len());
    let len = header.len() + end;
    pieces.push((0, header));
    write_sparse(scratch, name, len, pieces);
}

/// Returns its component, and how many tensors it has.
pub fn write_gguf(scratch: &Scratch, list: &str, path: &str, tokens: &[String]) -> (Component, usize) {
    let (project, name) = list.split_once('-').unwrap();
    let component = Component::ALL.into_iter().find(|component| name.starts_with(component.name())).unwrap();
    let tensors = inventory(&list.replace("mmcpp-condition", "audiocpp-condition"));
    let mut header = match project {
        "audiocpp" => audiocpp_header(tensors.iter().map(|(name, _, shape)| (name.as_str(), &shape[..]))),
        _ => minimaxmusic_header(component, &sidecar(component), tokens),
    };
    for (name, dtype, shape) in &tensors {
        header.tensor(name, dtype.parse().unwrap(), ggml_shape(shape)).unwrap();
    }
    let bytes = header.to_bytes().unwrap();
    write_sparse(scratch, path, bytes.len() + header.data_len(), vec![(0, bytes)]);
    (component, tensors.len())
}

/// The source must be the released model, with only `unused` tensors left over, and must plan as it does.
#[track_caller]
fn assert_is_released(scratch: &Scratch, folder: &str, unused: usize) -> Vec<u64> {
    let output = scratch.command(BINARY).args(["inspect", folder, "--json"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    for component in Component::ALL {
        assert_eq!(report["configs"][component.name()], synthetic::released_configs().to_json(component));
    }
    let counts = |key| report["files"].as_array().unwrap().iter().map(move |file| file[key].as_u64().unwrap());
    assert_eq!(counts("unused_tensors").sum::<u64>(), unused as u64);
    let plan = scratch.run(&format!("{folder} --out out --type q4_k --slim-head --dry-run"));
    assert_mentions(&plan, &["language_model_q4_k_slim.gguf  5.6", "transformer_q4_k.gguf  1.4", "GPU memory"]);
    assert!(!plan.contains("fall back") && !scratch.path("out").exists(), "{plan}");
    counts("tensors").collect()
}

#[test]
fn the_released_configs_imply_exactly_the_published_tensors() {
    let ours = synthetic::tensors(&synthetic::released_configs(), "f32", false).unwrap();
    for component in Component::ALL {
        let ours: Vec<_> = ours
            .iter()
            .filter(|tensor| tensor.component == component)
            .map(|tensor| (&tensor.name, &tensor.shape))
            .collect();
        assert!(
            inventory(&format!("diffusers-{component}")).iter().map(|(name, _, shape)| (name, shape)).eq(ours),
            "{component}"
        );
    }
}

/// With the released checkpoint in `model`.
fn with_diffusers() -> Scratch {
    let scratch = Scratch::empty();
    for component in Component::ALL {
        write_safetensors(&scratch, &format!("diffusers-{component}"), &format!("model/{component}/model.safetensors"));
        scratch.write(&format!("model/{component}/config.json"), sidecar(component));
    }
    scratch.write("model/tokenizer/tokenizer.json", tokenizer());
    scratch
}

#[test]
fn diffusers() {
    assert_eq!(assert_is_released(&with_diffusers(), "model", 0), [4, 399, 47, 441, 121]);
}

/// But for the audio encoder in its vocoder's file, which making a song does not read.
#[test]
fn a_dry_run_in_the_layout_of_minimaxmusic_has_the_tensors_of_each_of_its_files() {
    crate::mutation::IS_UNWATCHED.set(true);
    let (scratch, mut unmatched) = (with_diffusers(), lists("mmcpp"));
    for dtype in ["bf16", "q8_0", "q6_k", "q5_k", "q4_k"] {
        let mut options = m3_convert::Options::new([scratch.path("model")], scratch.path("out"));
        options.spec = dtype.into();
        options.layout = m3_convert::Layout::MinimaxMusic;
        for (name, header, len) in m3_convert::dry_run(&options, |_| ()).unwrap().headers() {
            let list = name.replace("MiniMax-Music3", "mmcpp").replace(".gguf", "");
            let Some(place) = unmatched.iter().position(|other| *other == list) else { continue };
            write_sparse(&scratch, name, len as usize, vec![(0, header.to_vec())]);
            let records = Gguf::parse(&Bytes::map(&scratch.path(name)).unwrap()).unwrap().records.into_iter();
            let ours =
                BTreeSet::from_iter(records.map(|it| (it.name, it.dtype.unwrap().name().to_uppercase(), it.shape)));
            let theirs = inventory(&unmatched.remove(place)).into_iter().filter(|it| !it.0.starts_with("encoder."));
            assert_eq!(ours.symmetric_difference(&theirs.collect()).next(), None, "{name}");
        }
    }
    assert!(unmatched.is_empty(), "{unmatched:?}");
}

#[test]
fn all_seven_comfy_files() {
    let scratch = Scratch::empty();
    for (text, dit, tensors) in [
        ("bf16", "fp32", [121, 374, 447]),
        ("pruned_bf16", "int8_convrot", [121, 662, 328]),
        ("pruned_int8_convrot", "fp16", [121, 374, 648]),
    ] {
        for name in [format!("text_encoder_{text}"), format!("dit_{dit}"), "dav".into()] {
            write_safetensors(&scratch, &format!("comfy-minimax_music3_{name}"), &format!("{text}/{name}.safetensors"));
        }
        assert_eq!(assert_is_released(&scratch, text, 1), tensors);
    }
}

/// The two archives' tensor lists are tried here in safetensors; `layouts` reads archives that torch wrote.
#[test]
fn original() {
    let scratch = Scratch::empty();
    write_safetensors(&scratch, "original-qwen_7B", "model/qwen_7B/qwen_7B/model.safetensors");
    write_safetensors(&scratch, "original-flowmatching_vae", "model/flowmatching_vae.pth");
    write_safetensors(&scratch, "original-dav-decoder", "model/dav.pth");
    scratch.write("model/qwen_7B/qwen3-8B-tokenizer-music/tokenizer.json", tokenizer());
    assert_eq!(assert_is_released(&scratch, "model", 1), [121, 374, 446]);
}

#[test]
fn every_gguf_of_audiocpp_and_minimaxmusic() {
    let scratch = Scratch::empty();
    let mut tokens: Vec<String> = (0..151_675).map(|id| id.to_string()).collect();
    added_tokens().into_iter().for_each(|(id, token)| tokens[id] = token);
    // minimaxmusic.cpp's condition encoder has audio.cpp's tensors.
    for list in [lists("audiocpp"), lists("mmcpp"), vec!["mmcpp-condition_encoder".into()]].concat() {
        let (project, name) = list.split_once('-').unwrap();
        let path = format!("{project}/{name}.gguf");
        let (component, tensors) = write_gguf(&scratch, &list, &path, &tokens);
        assert_mentions(
            &scratch.run(&format!("inspect {path}")),
            &[&format!("layout: {component}"), &format!("; {tensors} tensors")],
        );
        scratch.write(&format!("audiocpp/config/{component}.json"), sidecar(component));
    }
    scratch.write("audiocpp/tokenizer/tokenizer.json", tokenizer());
    for (project, files, unused) in [("audiocpp", 12, 0), ("mmcpp", 11, 91)] {
        assert_eq!(assert_is_released(&scratch, project, unused).len(), files);
        for variant in m3_model::package::variants(&scratch.path(project)).unwrap() {
            let weights = m3_model::package::open(&scratch.path(project), Some(&variant)).unwrap();
            weights.tensor(Component::LanguageModel, "lm_head.weight").unwrap();
        }
    }
}
