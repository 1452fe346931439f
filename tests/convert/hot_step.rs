//! HOT-Step-CPP's GGUFs. The fixtures are what its `convert-mm3.py` and `split-mm3.py` (at commit 4b5492c) made of the
//! checkpoint of [`configs`], with the sizes that the converter fixes set to these.

use m3_model::Configs;

use crate::foreign::fold;
use crate::published::{ggufs, publish};
use crate::support::*;

const F16: [&str; 5] = ["lm-f16", "depth-f16", "cond-f16", "dit-f16", "voc-f16"];
const Q8_0: [&str; 2] = ["lm-q8_0", "synth-q8_0"];

/// Whatever shapes cannot tell differs from the released model's, so it must come from the files' keys.
fn configs() -> Configs {
    let mut configs = runnable_configs();
    let lm = &mut configs.language_model;
    lm.vocab_size += 4;
    lm.hidden_size = 32;
    lm.num_attention_heads = 2;
    lm.num_key_value_heads = 1;
    lm.max_position_embeddings = 4096;
    lm.rms_norm_eps = 1e-5;
    lm.rope_theta = 50_000.0;
    configs.depth_decoder.hidden_size = 32;
    configs.depth_decoder.intermediate_size = 32;
    let encoder = &mut configs.condition_encoder;
    encoder.condition_hidden_dim = 32;
    encoder.input_sampling_rate = 12_000;
    encoder.input_hop_length = 480;
    encoder.output_sampling_rate = 22_050;
    encoder.output_hop_length = 256;
    configs.transformer.attention_head_dim = 32;
    configs.transformer.rotary_dim = 16;
    configs.vocoder.upsampling_ratios = vec![8, 4, 4, 2];
    configs.vocoder.sampling_rate = 22_050;
    configs
}

fn install(scratch: &Scratch, folder: &str, names: &[&str]) {
    for name in names {
        install_as(scratch, name, &format!("{folder}/mm3-{name}.gguf"));
    }
}

fn install_as(scratch: &Scratch, name: &str, to: &str) {
    scratch.install(&format!("hot-step/mm3-{name}.gguf"), to);
}

/// Writes `bytes` over what lies `skip` bytes after a name in a GGUF's header.
fn patch(scratch: &Scratch, file: &str, name: &str, skip: usize, bytes: &[u8]) {
    let mut contents = scratch.read(file);
    let start = contents.windows(name.len()).position(|window| window == name.as_bytes()).unwrap();
    contents[start + name.len() + skip..][..bytes.len()].copy_from_slice(bytes);
    scratch.write(file, contents);
}

/// A key's value follows its type.
fn set_key(scratch: &Scratch, file: &str, key: &str, value: [u8; 4]) {
    patch(scratch, file, key, 4, &value);
}

#[test]
fn every_tensor_and_config_is_the_checkpoints() {
    let scratch = Scratch::with(&configs());
    scratch.run("ckpt --out expected --type f32");
    for (folder, names, tolerance) in [("split", &F16[..], 1e-3), ("bundled", &Q8_0[..], 1e-2)] {
        install(&scratch, folder, names);
        let said = scratch.run(&format!("{folder} --out from-{folder} --type f32"));
        assert!(!said.contains("released model's"), "{said}");
        for (name, bytes) in scratch.tree("expected") {
            let made = format!("from-{folder}/{name}");
            if !name.ends_with(".gguf") {
                assert!(!is_listed(&name) || scratch.read(&made) == bytes, "{made}");
                continue;
            }
            let expected = fold(&scratch.gguf(&format!("expected/{name}")));
            let tensors = fold(&scratch.gguf(&made));
            assert!(tensors.keys().eq(expected.keys()));
            for (name, tensor) in tensors {
                assert!(relative_error(&tensor.to_f32(), &expected[&name].to_f32()) < tolerance, "{made}: {name}");
            }
        }
    }
    assert_mentions(&scratch.run("inspect bundled"), &["HOT-Step layout: language_model", "of which 1 unused"]);
}

#[test]
fn a_folder_runs_as_it_is() {
    let scratch = Scratch::with(&configs());
    install(&scratch, "theirs", &F16);
    install(&scratch, "theirs", &Q8_0);
    scratch.run("ckpt --out expected --type f32");
    // The DiT and the condition encoder were rounded to f16.
    assert!(relative_error(&scratch.song("theirs --variant f16"), &scratch.song("expected")) < 1e-2);

    install(&scratch, "bundled", &Q8_0);
    scratch.run("bundled --out widened --type f32");
    assert!(relative_error(&scratch.song("theirs --variant q8_0"), &scratch.song("widened")) < 1e-4);
}

/// The hub's files are chosen by their names, so the fixtures can stand in for other types.
#[test]
fn the_repository_runs_from_its_split_files() {
    let mut scratch = Scratch::empty();
    install(&scratch, "theirs", &F16);
    for tag in ["q8_0", "Q4_K_M", "Q4_K_S", "Q3_K_M", "MXFP4", "NVFP4"] {
        for (part, name) in [("lm", "lm-q8_0"), ("depth", "depth-f16"), ("dit", "dit-f16"), ("synth", "synth-q8_0")] {
            install_as(&scratch, name, &format!("theirs/mm3-{part}-{tag}.gguf"));
        }
    }
    let hub = publish(&mut scratch, "theirs");
    let refusal = scratch.sings(1, "me/repo:MXFP4");
    assert_mentions(
        &refusal,
        &["leaving out the variants mxfp4, nvfp4, q3_k_m, whose types m3 does not read", "no variant"],
    );
    assert_mentions(&scratch.sings(0, "me/repo --dry-run"), &["taking the variant q8_0"]);

    let song = scratch.song("https://huggingface.co/me/repo/blob/main/mm3-lm-Q4_K_S.gguf");
    let shared = "mm3-cond-f16.gguf mm3-depth-q8_0.gguf";
    assert_eq!(ggufs(&hub), format!("{shared} mm3-dit-Q4_K_S.gguf mm3-lm-Q4_K_S.gguf mm3-voc-f16.gguf"));
    assert!(scratch.song("me/repo:q4_k_m") == song);
    assert_mentions(&scratch.text("song.json"), &["mm3-lm-Q4_K_M.gguf", "mm3-dit-Q4_K_M.gguf", "mm3-depth-q8_0.gguf"]);

    assert_mentions(&scratch.run("me/repo --type q4_0 --out out"), &["reading the variant f16"]);
    scratch.run("me/repo:q8_0 --out copy");
    scratch.sings(0, "copy");
}

#[test]
fn a_repository_of_bundles_is_fetched_listed_and_removed() {
    let mut scratch = Scratch::empty();
    install(&scratch, "theirs", &Q8_0);
    let hub = publish(&mut scratch, "theirs");
    assert_mentions(
        &m3_test_support::common::says(0, scratch.song_command("me/repo --dry-run")),
        &["download: 143.8 kB"],
    );
    assert!(scratch.song("me/repo") == scratch.song("theirs"));
    assert_eq!(ggufs(&hub), "mm3-lm-q8_0.gguf mm3-synth-q8_0.gguf");
    let listing: serde_json::Value = serde_json::from_str(&scratch.run("list --json")).unwrap();
    let bytes: usize = scratch.tree("theirs").values().map(Vec::len).sum();
    assert_eq!(listing["packages"][0]["variants"][0]["bytes"], bytes);
    if cfg!(unix) {
        // Its 130 tensors, less the frequencies, with q, k and v apart.
        assert_mentions(&scratch.run("verify me/repo"), &["2 hashes", "mm3-synth-q8_0.gguf: 131 tensors, all finite"]);
    }
    scratch.run("remove me/repo:q8_0");
    assert!(!scratch.run("list").contains("q8_0"));
}

#[test]
fn four_bit_floats_are_refused_by_name() {
    let scratch = Scratch::empty();
    install(&scratch, "theirs", &Q8_0);
    for (tag, ggml_type) in [("MXFP4", 39u32), ("NVFP4", 40)] {
        let file = format!("theirs/mm3-lm-{tag}.gguf");
        install_as(&scratch, "lm-q8_0", &file);
        // A matrix's type follows its rank and its two dimensions.
        patch(&scratch, &file, "blk.0.ffn_down.weight", 20, &ggml_type.to_le_bytes());
        let words = [&file[7..], &format!("stored as {}", tag.to_lowercase()), "another type"];
        assert_mentions(&scratch.sings(1, &format!("theirs --variant {}", tag.to_lowercase())), &words);
        scratch.refuses(&format!("{file} theirs --out out"), &words);
    }
    assert_mentions(&scratch.sings(0, "theirs"), &["variant q8_0"]);
}

#[test]
fn keys_that_m3_cannot_follow_are_named() {
    let scratch = Scratch::empty();
    for (name, key, value, words) in [
        ("dit-f16", "mm3.converter_version", 2u32, "update m3"),
        ("dit-f16", "mm3.dit.block_count", 2, "num_layers is 2"),
        ("lm-f16", "mm3.eos_audio", 7, "mm3.eos_audio is missing, or is not 261"),
        ("lm-f16", "mm3.semantic_vocab_offset", 1 << 30, "past its last token"),
    ] {
        install(&scratch, "theirs", &F16);
        let file = format!("theirs/mm3-{name}.gguf");
        set_key(&scratch, &file, key, value.to_le_bytes());
        scratch.refuses("theirs --out out", &[&file[7..], words]);
    }
    install(&scratch, "theirs", &F16);
    assert!(!scratch.run("theirs --dry-run").contains("--ar-guidance"));
    set_key(&scratch, "theirs/mm3-lm-f16.gguf", "mm3.ar.cfg_scale", 1f32.to_le_bytes());
    assert_mentions(&scratch.run("theirs --dry-run"), &["--ar-guidance 1"]);
}
