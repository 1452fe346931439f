//! Other projects' GGUFs: run as they are, converted again, or named and refused.

use std::collections::BTreeMap;

use m3_model::Component;
use m3_quant::gguf::{ALIGNMENT, Header};
use m3_quant::{DType, Tensor};
use serde_json::Value;

use crate::support::*;

fn write_gguf(scratch: &Scratch, name: &str, mut header: Header, tensors: &BTreeMap<String, Tensor>) {
    let mut data = Vec::new();
    for (name, tensor) in tensors {
        header.tensor(name, tensor.dtype(), tensor.shape()).unwrap();
        data.extend(tensor.bytes());
        data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
    }
    scratch.write(name, [header.to_bytes().unwrap(), data].concat());
}

/// audio.cpp's keys for tensors of these names and shapes.
pub fn audiocpp_header<'a>(tensors: impl Iterator<Item = (&'a str, &'a [usize])> + Clone) -> Header {
    let mut header = Header::default();
    header.text("general.architecture", "audiocpp");
    header.texts("audiocpp.tensor_names", tensors.clone().map(|(name, _)| name));
    header.i32s("audiocpp.tensor_ranks", tensors.clone().map(|(_, shape)| shape.len() as i32));
    header.i64s("audiocpp.tensor_shapes", tensors.flat_map(|(_, shape)| shape).map(|&dim| dim as i64));
    header
}

/// As ggml records it, without outer dimensions of 1.
pub fn ggml_shape(shape: &[usize]) -> &[usize] {
    &shape[shape.iter().position(|&dim| dim != 1).unwrap_or(shape.len() - 1)..]
}

pub fn minimaxmusic_header(component: Component, config: &str, tokens: &[String]) -> Header {
    let mut header = Header::default();
    let architecture = ["mm3-lm", "mm3-depth", "mm3-cond", "mm3-dit", "mm3-vae"][component as usize];
    header.text("general.architecture", architecture);
    if component == Component::Vocoder {
        header.u32(&format!("{architecture}.sampling_rate"), 44100);
    }
    if component == Component::LanguageModel {
        header.text("mm3.config_json", config);
        header.texts("tokenizer.ggml.tokens", tokens.iter().map(String::as_str));
        header.texts("tokenizer.ggml.merges", [].into_iter());
    }
    header
}

/// A component with every matrix that fits, embeddings too, as `dtype`.
fn quantized(scratch: &Scratch, component: Component, dtype: DType) -> BTreeMap<String, Tensor> {
    let stem = if component == Component::LanguageModel { "model" } else { "diffusion_pytorch_model" };
    let encode = |(name, array): (String, Array)| {
        let fits = array.shape.len() == 2 && array.shape[1].is_multiple_of(dtype.block_len());
        (name, Tensor::encode(if fits { dtype } else { DType::F32 }, &array.shape, &array.values()))
    };
    scratch.load(&format!("ckpt/{component}/{stem}.safetensors")).into_iter().map(encode).collect()
}

/// Writes `ckpt` to `theirs`, with the names that audio.cpp's repository has.
pub fn write_audiocpp(scratch: &Scratch) {
    let write = |component: Component, dtype: DType, suffix: &str| {
        let tensors = quantized(scratch, component, dtype);
        let header = audiocpp_header(tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.shape())));
        let records =
            tensors.iter().map(|(name, tensor)| (name.clone(), tensor.reshape(ggml_shape(tensor.shape())))).collect();
        write_gguf(scratch, &format!("theirs/{component}{suffix}.gguf"), header, &records);
        scratch
            .write(&format!("theirs/config/{component}.json"), scratch.read(&format!("ckpt/{component}/config.json")));
    };
    for (component, dtypes) in Component::ALL.into_iter().zip(["q4_0 q8_0", "q4_k q8_0 bf16", "", "q4_0 q8_0", ""]) {
        match dtypes {
            "" => write(component, DType::F32, ""),
            _ => dtypes.split(' ').for_each(|dtype| write(component, dtype.parse().unwrap(), &format!("_{dtype}"))),
        }
    }
    scratch.write("theirs/tokenizer/tokenizer.json", scratch.read("ckpt/tokenizer/tokenizer.json"));
}

#[test]
fn audiocpp_packages_run_and_convert() {
    let scratch = Scratch::with(&runnable_configs());
    write_audiocpp(&scratch);
    assert_eq!(m3_model::package::variants(&scratch.path("theirs")).unwrap(), ["q4_0", "q8_0"]);
    let weights = m3_model::package::open(&scratch.path("theirs"), Some("q4_0")).unwrap();
    let names: Vec<_> = weights.files().map(|file| file.name.as_str()).collect();
    assert_eq!(names[..2], ["language_model_q4_0.gguf", "rvq_depth_decoder_q8_0.gguf"]);
    assert_eq!((names[3], weights.configs()), ("transformer_q4_0.gguf", &runnable_configs()));
    weights.tensor(Component::Vocoder, "conv_out.weight_g").unwrap();

    scratch.run("theirs theirs/rvq_depth_decoder_q8_0.gguf --out widened --type f32");
    assert!(relative_error(&scratch.song("theirs --variant q8_0"), &scratch.song("widened")) < 1e-4);

    // Blocks that have the right type already are copied, not quantized again.
    scratch.run("theirs --out out --type q8_0");
    let (ours, theirs) =
        (scratch.gguf("out/language_model_q8_0.gguf"), scratch.gguf("theirs/language_model_q8_0.gguf"));
    assert!(ours["lm_head.weight"].bytes() == theirs["lm_head.weight"].bytes());
}

/// Writes `ckpt` to `theirs` as minimaxmusic.cpp does, each component under some of its tags. Returns the vocoder.
pub fn write_minimaxmusic(scratch: &Scratch, tags: [&str; 5]) -> BTreeMap<String, Tensor> {
    let tokenizer: Value = serde_json::from_slice(&scratch.read("ckpt/tokenizer/tokenizer.json")).unwrap();
    let vocabulary: BTreeMap<_, _> = tokenizer["model"]["vocab"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(token, id)| (id.as_u64(), token.clone()))
        .collect();
    let added =
        tokenizer["added_tokens"].as_array().unwrap().iter().map(|token| token["content"].as_str().unwrap().into());
    let tokens: Vec<String> = vocabulary.into_values().chain(added).collect();
    let mut folded = BTreeMap::new();
    let files =
        Component::ALL.into_iter().zip(tags).flat_map(|(part, tags)| tags.split(' ').map(move |tag| (part, tag)));
    for (component, tag) in files {
        let mut tensors = quantized(scratch, component, tag.trim_end_matches("_M").to_lowercase().parse().unwrap());
        if component == Component::Vocoder {
            folded = fold(&tensors);
            let direction = &folded["conv_in.weight"];
            let dead_row = [vec![0.0; 28], direction.to_f32()[28..].to_vec()].concat();
            folded.insert("conv_in.weight".into(), Tensor::from_f32(&[16, 4, 7], &dead_row));
            let flatten = |tensor: &Tensor, name: &str| {
                tensor.reshape(if name.ends_with("alpha") { &tensor.shape()[1..2] } else { tensor.shape() })
            };
            tensors = folded.iter().map(|(name, tensor)| (name.clone(), flatten(tensor, name))).collect();
            tensors.insert("encoder.conv_in.bias".into(), Tensor::from_f32(&[1], &[0.0]));
        }
        let header = minimaxmusic_header(component, &scratch.text("ckpt/language_model/config.json"), &tokens);
        write_gguf(scratch, &format!("theirs/MiniMax-Music3-{component}-{tag}.gguf"), header, &tensors);
    }
    folded
}

#[test]
fn minimaxmusic_packages_run_and_convert() {
    let scratch = Scratch::with(&runnable_configs());
    let folded = write_minimaxmusic(&scratch, ["Q6_K"; 5]);
    let weights = m3_model::package::open(&scratch.path("theirs"), None).unwrap();
    assert_eq!((weights.name(), weights.configs()), ("q6_k", &runnable_configs()));
    assert_eq!(weights.tokenizer_json(), scratch.text("ckpt/tokenizer/tokenizer.json"));
    weights.tensor(Component::Vocoder, "snake_out.alpha").unwrap();
    weights.tensor(Component::Vocoder, "blocks.0.snake1.alpha").unwrap();

    scratch.run("theirs --out out --type f32");
    assert!(relative_error(&scratch.song("theirs"), &scratch.song("out")) < 1e-4);
    let refolded = fold(&scratch.gguf("out/vocoder.gguf"));
    assert!(refolded.keys().eq(folded.keys()));
    for (name, tensor) in refolded {
        assert!(relative_error(&tensor.to_f32(), &folded[&name].to_f32()) < 1e-6, "{name}");
    }
}

/// Applies the vocoder's weight norm.
pub fn fold(tensors: &BTreeMap<String, Tensor>) -> BTreeMap<String, Tensor> {
    let fold = |(name, tensor): (&String, &Tensor)| {
        let Some(weight) = name.strip_suffix("_v") else { return (name.clone(), tensor.clone()) };
        let (gains, mut values) = (tensors[&format!("{weight}_g")].to_f32(), tensor.to_f32());
        for (row, gain) in values.chunks_mut(tensor.shape()[1..].iter().product()).zip(gains) {
            let norm = row.iter().map(|value| value * value).sum::<f32>().sqrt();
            row.iter_mut().for_each(|value| *value *= gain / norm);
        }
        (weight.into(), Tensor::from_f32(tensor.shape(), &values))
    };
    tensors.iter().filter(|(name, _)| !name.ends_with("weight_g")).map(fold).collect()
}

#[test]
fn a_gguf_of_another_family_is_named() {
    let scratch = Scratch::empty();
    for (architecture, model) in [("llama", "TinyLlama"), ("minimax_music3", "molbal"), ("audiocpp", "higgs")] {
        let mut header = Header::default();
        header.text("general.architecture", architecture);
        header.text("general.name", model);
        write_gguf(
            &scratch,
            "other/model.gguf",
            header,
            &[("output.weight".into(), Tensor::from_f32(&[1], &[0.0]))].into(),
        );
        for arguments in ["other --out out", "other/model.gguf --out out", "inspect other"] {
            scratch.refuses(arguments, &["model.gguf", architecture, model]);
        }
        assert_mentions(
            &format!("{:#}", m3_model::package::open(&scratch.path("other"), None).unwrap_err()),
            &[architecture, model],
        );
    }
}
