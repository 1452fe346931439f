//! The costs that `calibrate` measures, and what `inspect` and `--fit-size` do with them.

use std::collections::BTreeMap;
use std::fs;

use serde_json::Value;

use crate::{Folder, frame_kl, latent_snr};

fn inspect(folder: &Folder, status: i32, words: &str) -> String {
    let words = Vec::from_iter(["inspect"].into_iter().chain(words.split(' ')));
    folder.ends_with(status, env!("CARGO_BIN_EXE_m3-convert"), &words)
}

#[test]
fn a_networks_costs_add_up_to_about_what_it_loses_in_q4_0() {
    let folder = Folder::calibrated();
    let shown: Value = serde_json::from_str(&inspect(&folder, 0, "importance.safetensors --json")).unwrap();
    let costs: BTreeMap<String, f64> = serde_json::from_value(shown["costs"].clone()).unwrap();
    let sum = |start: &str| costs.iter().filter(|it| it.0.starts_with(start)).map(|it| it.1).sum::<f64>();
    let calibrated = "--imatrix importance.safetensors";
    folder.convert(0, &format!("--type q4_0 --depth-type q4_0 --dit-type f32 {calibrated} --name composes"));
    folder.convert(0, &format!("--type f32 --dit-type q4_0 {calibrated} --name renders"));
    let eval = "eval --reference f32 --variant composes,renders --duration 3 --steps 3 --step-tolerance 0 --json";
    let results: Value = serde_json::from_str(&folder.run(0, &format!("{eval} --dit-arithmetic stored"))).unwrap();
    let losses = [frame_kl(&results["variants"][0]), 10f64.powf(-latent_snr(&results["variants"][1]) / 10.0)];
    for (sum, loss) in [sum("language_model") + sum("rvq"), sum("transformer")].into_iter().zip(losses) {
        // The songs differ, and so do the few frames at which the toy is in doubt.
        assert!((0.25..4.0).contains(&(sum / loss)), "{sum} for {loss}");
    }
}

#[test]
fn bytes_go_to_the_matrix_that_was_found_to_cost_most() {
    let folder = Folder::new();
    let sample = include_bytes!("importance-format-3.safetensors");
    let file = safetensors::SafeTensors::deserialize(sample).unwrap();
    let plan = |words: &str| -> Value {
        serde_json::from_str(&folder.convert(0, &format!("{words} --dry-run --json"))).unwrap()
    };
    let size = plan("--type q4_0 --depth-type q4_0")["variants"][0]["bytes"].as_u64().unwrap() + 40_000;
    let name = "model.layers.0.self_attn.o_proj.weight";
    let at =
        file.tensor(&format!("language_model/{name}:cost")).unwrap().data().as_ptr().addr() - sample.as_ptr().addr();
    for (cost, types) in [(1e-9f32, ["q4_0", "q4_k"]), (1e3, ["q6_k", "q8_0"])] {
        fs::write(folder.path("edited"), [&sample[..at], &cost.to_le_bytes(), &sample[at + 4..]].concat()).unwrap();
        folder.convert(0, &format!("--fit-size {size} --imatrix edited --fit-spec {}.toml --name mix", types[0]));
        let weights = m3_model::package::open(&folder.path("package"), Some("mix")).unwrap();
        let chosen = weights.tensor(m3_model::Component::LanguageModel, name).unwrap().dtype();
        assert!(types.contains(&chosen.name()), "{chosen} at a cost of {cost}");
    }
}

#[test]
fn inspect_shows_them_by_layer_and_role() {
    let folder = Folder::new();
    fs::write(folder.path("new"), include_bytes!("importance-format-3.safetensors")).unwrap();
    fs::write(folder.path("old"), include_bytes!("importance-format-2.safetensors")).unwrap();
    let table = inspect(&folder, 0, "new --svg costs.svg");
    let svg = fs::read_to_string(folder.path("costs.svg")).unwrap();
    let cells = Vec::from_iter(table.split_whitespace().filter(|word| word.ends_with('%')));
    let total: f64 = cells.iter().map(|cell| cell.trim_end_matches('%').parse::<f64>().unwrap()).sum();
    assert!((total - 300.0).abs() < 0.5 && cells.iter().chain(&["down_proj", "to_out"]).all(|it| svg.contains(it)));
    assert!(inspect(&folder, 1, "new --svg costs.svg").contains("costs.svg exists"));
    assert!(inspect(&folder, 1, "old").contains("no costs"));
}

#[test]
fn a_variant_that_is_narrow_already_has_none_and_nor_has_a_song_of_a_few_frames() {
    let folder = Folder::new();
    folder.convert(0, "--type q4_0,q8_0");
    for (variant, seconds) in [("q4_0", 1.0), ("q8_0", 0.1)] {
        folder.run(0, &format!("calibrate --variant {variant} --duration {seconds} --steps 1 --out {variant}"));
        assert!(inspect(&folder, 1, variant).contains("no costs"));
    }
}
