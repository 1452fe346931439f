//! `m3-run eval`. tools/check_eval.py holds its figures to NumPy's.

use std::fs;

use serde_json::{Value, json};

use crate::{Folder, frame_kl, latent_snr};

fn with_variants(specs: &[&str]) -> Folder {
    let folder = Folder::new();
    specs.iter().for_each(|spec| drop(folder.convert(0, &format!("--spec {spec}"))));
    folder
}

#[test]
fn a_variant_is_no_distance_from_itself_or_its_slim_head() {
    let folder = with_variants(&["q4_0", "q4_0 --slim-head"]);
    for variant in ["q4_0", "q4_0-slim"] {
        let words =
            format!("eval --reference q4_0 --variant {variant} --duration 1 --preset reference --max-kl 0 --json");
        let results: Value = serde_json::from_str(&folder.run(0, &words)).unwrap();
        assert_eq!((frame_kl(&results), latent_snr(&results)), (0.0, 200.0));
        assert_eq!((results["log_mel_db"].as_f64(), results["steps"].as_u64()), (Some(0.0), Some(4 * 26)));
        assert_eq!(
            (&results["semantic"]["top50_overlap"], &results["depth"][0]["argmax_agreement"]),
            (&1.0.into(), &1.0.into())
        );
    }
}

#[test]
fn fewer_bits_are_further_away() {
    let types = ["q8_0", "q6_k", "q4_0"];
    let folder = with_variants(&[&["f32"][..], &types].concat());
    let results = types.map(|variant| folder.eval(variant));
    let semantic = results.each_ref().map(|results| results["semantic"]["kl"].as_f64().unwrap());
    let mel = results.each_ref().map(|results| results["log_mel_db"].as_f64().unwrap());
    for figures in [semantic, results.each_ref().map(frame_kl), results.each_ref().map(|r| -latent_snr(r)), mel] {
        assert!(figures[0] < figures[1] && figures[1] < figures[2], "{figures:?}");
    }
}

#[test]
fn half_of_the_dits_work_costs_less_than_any_variant_loses() {
    let folder = with_variants(&["f32", "q8_0", "q4_0"]);
    let eval = |more: &str| {
        let words = format!("eval --reference f32 --variant f32,q8_0,q4_0 --duration 2 --json {more}");
        let results: Value = serde_json::from_str(&folder.run(0, &words)).unwrap();
        [0, 1, 2].map(|index| &results["variants"][index]).map(|it| (latent_snr(it), it["dit_work"].as_f64().unwrap()))
    };
    for ((usual_db, work), (every_step_db, all)) in eval("").into_iter().zip(eval("--step-tolerance 0")) {
        assert!(work <= 0.5 && all == 1.0, "{work}");
        let least_db = if every_step_db == 200.0 { 40.0 } else { every_step_db - 2.0 };
        assert!(usual_db >= least_db, "{usual_db} dB, and {every_step_db} at every step");
    }
}

#[test]
fn thresholds_set_the_exit_status() {
    let folder = with_variants(&["f32", "q4_0"]);
    let eval = |status, more: &str| {
        folder.run(status, &format!("eval --reference f32 --variant q4_0 --duration 0.5 --steps 1 {more}"))
    };
    assert!(eval(0, "--max-kl 1 --min-latent-snr 1 --max-log-mel 20").contains("depth 3"));
    let said = eval(1, "--max-kl 1e-9 --min-latent-snr 90 --max-log-mel 1e-6");
    assert!(["--max-kl", "--min-latent-snr", "--max-log-mel"].iter().all(|option| said.contains(option)), "{said}");
    assert!(eval(2, "--max-kl nan").contains("--max-kl"));
    assert!(eval(1, "--recipe missing.json").contains("missing.json"));
}

#[test]
fn presets_are_compared_on_a_recipe() {
    let folder = with_variants(&["q8_0"]);
    folder.run(0, "--caption slow --instrumental --seed 1 --duration 2 --out song.wav");
    let eval = |status, more: &str| {
        folder.run(status, &format!("eval --reference q8_0 --variant q8_0 --recipe song.json --json --preset {more}"))
    };
    let [fast, draft] = ["fast", "draft"].map(|preset| serde_json::from_str::<Value>(&eval(0, preset)).unwrap());
    assert_eq!((frame_kl(&fast), fast["steps"].as_u64()), (0.0, Some(51)));
    assert!(latent_snr(&fast) < 100.0 && draft["latent_snr_db"].is_null());
    assert!(fast["log_mel_db"].as_f64() < draft["log_mel_db"].as_f64());
    assert!(eval(1, "draft --min-latent-snr 1").contains("no latent SNR"));
}

#[test]
fn a_bad_recipe_is_refused_before_any_song_is_run() {
    let folder = with_variants(&["q8_0"]);
    folder.run(0, "--caption slow --instrumental --seed 1 --duration 0.2 --steps 1 --out song.wav");
    let mut recipe: Value = serde_json::from_slice(&fs::read(folder.path("song.json")).unwrap()).unwrap();
    recipe["stop_reason"] = Value::Null;
    for (field, value, words) in [
        ("codes", json!([]), "no frames"),
        ("codes", json!([[0, 0, 0, 0], [999, 0, 0, 0]]), "step 1 of the recipe does not fit"),
        ("caption", json!(""), "caption is empty"),
    ] {
        let mut bad = recipe.clone();
        bad[field] = value;
        fs::write(folder.path("bad.json"), bad.to_string()).unwrap();
        for command in ["eval --reference q8_0 --variant q8_0", "calibrate"] {
            let said = folder.run(1, &format!("{command} --recipe song.json bad.json"));
            assert!(said.starts_with("error: cannot use bad.json") && said.contains(words), "{said}");
        }
    }
}

#[test]
fn several_variants_share_one_run_of_the_reference_and_fill_a_card() {
    let folder = with_variants(&["f32", "q8_0", "q4_0"]);
    let eval = |status, more: &str| folder.run(status, &format!("eval --reference f32 --duration 1 --steps 1 {more}"));
    let [both, alone] = ["q8_0,q4_0", "q4_0"].map(|names| eval(0, &format!("--json --variant {names}")));
    let [both, alone] = [both, alone].map(|text| serde_json::from_str::<Value>(&text).unwrap());
    assert!(both["variants"][1] == alone["variants"][0] && alone["semantic"] == alone["variants"][0]["semantic"]);
    assert_eq!(both["variants"][0]["variant"], "q8_0");

    let limit = both["variants"][1]["log_mel_db"].as_f64().unwrap() / 2.0;
    let said = eval(1, &format!("--variant q8_0 --variant q4_0 --max-log-mel {limit}"));
    assert!(said.contains("error: q4_0: the log-mel") && !said.contains("q8_0: the"), "{said}");
    assert_eq!([said.matches("f32: \"").count(), said.matches("q8_0: \"").count()], [4, 4]);

    let table = eval(0, "--variant q8_0,q4_0 --card package/README.md --repo you/music");
    let card = fs::read_to_string(folder.path("package/README.md")).unwrap();
    let row = table.lines().find(|line| line.starts_with("| q4_0")).unwrap();
    assert!(
        row.contains(&format!("{:.2e}", alone["semantic"]["kl"].as_f64().unwrap())) && row.contains(" MB"),
        "{row}"
    );
    for words in [
        row,
        "license: other",
        "m3-run --model you/music:q4_0 ",
        "(kl-against-size.svg)",
        "Community License",
        "--steps 1",
    ] {
        assert!(card.contains(words), "{card}");
    }
    fs::write(folder.path("package/README.md"), card.replace("## Licence", "My own words.\n\n## Licence")).unwrap();
    assert_eq!(fs::read_to_string(folder.path("package/kl-against-size.svg")).unwrap().matches("<circle").count(), 2);

    eval(0, "--variant f32 --card package/README.md");
    let card = fs::read_to_string(folder.path("package/README.md")).unwrap();
    assert!(card.contains("My own words.\n\n## Licence") && !card.contains(row), "{card}");
    fs::write(folder.path("package/README.md"), "Mine").unwrap();
    assert!(eval(1, "--variant q4_0 --card package/README.md").starts_with("error: --card"));
    assert!(eval(1, "--variant q4_0,q9").starts_with("error:"));
    assert!(eval(2, "--variant q4_0 --card a.md --repo music").contains("OWNER/NAME"));
}
