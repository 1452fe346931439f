//! `m3-run eval` on speech.

use m3_test_support::common::{self, Folder, ends_with};
use serde_json::Value;

use crate::ROOT;

#[test]
fn higgs_variants_are_measured_on_the_rows_of_the_reference() {
    let folder = Folder::new();
    let specs = [("f32", false), ("q8_0", false), ("q4_0", false)];
    common::convert(&ROOT.join("checkpoint"), &folder.path("package"), &specs);
    let eval = |status, more: &str| {
        let words = format!("eval --model package --backend cpu --reference f32 --variant f32,q8_0,q4_0 {more}");
        ends_with(status, &mut folder.bare(&words))
    };
    let results: Value =
        serde_json::from_slice(&eval(0, "--duration 1 --json --card README.md --save-reference saved").stdout).unwrap();
    let figures =
        |pointer: &str| [0, 1, 2].map(|at| results["variants"][at].pointer(pointer).unwrap().as_f64().unwrap());
    for pointer in ["/semantic/kl", "/depth/6/kl", "/log_mel_db"] {
        let [same, near, far] = figures(pointer);
        assert!(same == 0.0 && 0.0 < near && near < far, "{pointer}: {results}");
    }
    let [same, near, far] = figures("/waveform_snr_db");
    assert!(same == 200.0 && near > far, "{results}");

    let words = "eval --model package --backend cpu --saved-reference saved --variant q4_0 --json";
    let again: Value = serde_json::from_slice(&ends_with(0, &mut folder.bare(words)).stdout).unwrap();
    assert_eq!(again["variants"][0], results["variants"][2]);

    let card = String::from_utf8(folder.read("README.md")).unwrap();
    for words in ["m3-run speak --model . --variant q4_0", "non-commercial", "Derived from Higgs TTS 3", "Waveform SNR"]
    {
        assert!(card.contains(words), "{card}");
    }
    for option in ["--steps 2", "--min-latent-snr 1", "--duration 0.1"] {
        let said = String::from_utf8(eval(2, option).stderr).unwrap();
        assert!(said.contains(option.split(' ').next().unwrap()), "{said}");
    }
}
