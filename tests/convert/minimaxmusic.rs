//! `--layout minimaxmusic.cpp`. `inventory` holds it to that project's tensor lists.

use m3_quant::Bytes;
use m3_quant::gguf::Gguf;

use crate::support::*;

const LAYOUT: &str = "--layout minimaxmusic.cpp";

#[test]
fn it_has_that_projects_names_and_keys_and_makes_the_same_song() {
    let scratch = Scratch::with(&runnable_configs());
    scratch.run(&format!("ckpt {LAYOUT} --out theirs --type f32"));
    scratch.run("ckpt --out ours --type f32");
    // Only the folded vocoder rounds differently.
    assert!(relative_error(&scratch.song("theirs"), &scratch.song("ours")) < 1e-4);

    scratch.run(&format!("ckpt {LAYOUT} --out theirs --type q5_k"));
    scratch.run("verify theirs");
    let open =
        |name: &str| Gguf::parse(&Bytes::from(scratch.read(&format!("theirs/MiniMax-Music3-{name}.gguf")))).unwrap();
    let [lm, depth, vocoder] = ["language_model-Q5_K_M", "rvq_depth_decoder-Q8_0", "vocoder-F32"].map(open);
    let texts = ["general.architecture", "general.file_type", "tokenizer.ggml.model"].map(|key| lm.text(key).unwrap());
    assert_eq!(texts, ["mm3-lm", "Q5_K_M", "gpt2"]);
    assert_eq!(lm.texts("tokenizer.ggml.tokens").unwrap()[STOP], "<|audio_end|>");
    assert!(lm.text("mm3.config_json").unwrap().contains("\"hidden_size\":256") && !lm.has("m3.component"));
    assert_eq!([depth.size("mm3-depth.num_codebooks"), depth.size("general.quantization_version")], [Some(3), Some(2)]);
    assert!(vocoder.sizes("mm3-vae.upsampling_ratios") == Some(vec![8, 8, 4, 2]) && !vocoder.has("general.file_type"));
}

#[test]
fn what_that_project_cannot_read_or_name_is_refused() {
    let scratch = Scratch::new();
    scratch.refuses(&format!("ckpt {LAYOUT} --out out --slim-head"), &["full head"]);
    scratch.refuses(&format!("ckpt {LAYOUT} --out out --dit-type q8_r"), &["q8_r"]);
    assert_mentions(&scratch.exits(2, &format!("ckpt {LAYOUT}")), &["--out"]);

    scratch.run(&format!("ckpt {LAYOUT} --out theirs"));
    let before = scratch.tree("theirs");
    let tweaked = scratch.exits(1, &format!("ckpt {LAYOUT} --out theirs --keep-type lm_head.weight=f16"));
    assert_mentions(&tweaked, &["language_model-Q8_0.gguf", "another --out"]);
    assert_mentions(&scratch.exits(1, "ckpt --out theirs"), &["another layout"]);
    assert_mentions(&scratch.exits(1, &format!("ckpt {LAYOUT} --out theirs --type f32 --name q8_0")), &["--name"]);
    assert_mentions(&scratch.exits(1, "remove q8_0 --out theirs"), &["another runtime's layout"]);
    scratch.run(&format!("ckpt {LAYOUT} --out theirs"));
    assert!(scratch.tree("theirs") == before);

    scratch.edit(DEPTH, |tensors| tensors.get_mut("norm.weight").unwrap().bytes[1] ^= 1);
    assert_mentions(&scratch.exits(1, &format!("ckpt {LAYOUT} --out theirs")), &["rvq_depth_decoder-Q8_0.gguf"]);
    assert!(before.iter().all(|(name, bytes)| scratch.read(&format!("theirs/{name}")) == *bytes));
}
