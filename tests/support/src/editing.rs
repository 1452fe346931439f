//! Edits and synced lyrics on the tiny model.

use std::fs;
use std::path::Path;

use m3::Precision;
use m3_kernels::suite::snr_db;
use m3_model::Weights;
use m3_runtime::music3::Engine;

use crate::common::{Folder, engine_on, generate, request, weights};

/// Gives a package heads to sync lyrics by. Untrained ones follow nothing, but they give times.
pub fn add_heads(package: &Path, heads: &[(usize, usize)]) {
    let heads = Vec::from_iter(heads.iter().map(|(layer, head)| serde_json::json!({"layer": layer, "head": head})));
    let sidecar = serde_json::json!({"m3_alignment": 1, "heads": heads, "lead_seconds": 0.1});
    fs::create_dir_all(package.join("config")).unwrap();
    fs::write(package.join(m3_model::alignment::FILE), sidecar.to_string()).unwrap();
}

pub fn meets_the_cpu(engine: fn(Weights) -> Engine) {
    let (folder, mut weights) = (Folder::new(), weights("q4_0-slim"));
    add_heads(weights.folder.insert(folder.path("")), &[(0, 1), (1, 2)]);
    let (mut cpu, mut engine) = (engine_on(weights.clone(), |it| it.precision = Precision::Exact), engine(weights));
    let recipe = generate(&mut engine, &request(8)).1.songs.remove(0).recipe;
    let [expected, found] = [&mut cpu, &mut engine].map(|it| it.watch_lyrics(&recipe, &mut |_| Ok(())).unwrap().1);
    assert!(snr_db(&expected, &found) > 35.0, "{} dB", snr_db(&expected, &found));

    // With one candidate for each code, both draw the same span, unless they are very close.
    let mut replace = recipe.replace(0.08, 0.12, 9, Some(2)).unwrap();
    (replace.lyrics, replace.settings.top_k, replace.lrc) = ("oh".into(), 1, true);
    let (audio, report) = generate(&mut engine, &replace);
    let [found, expected] = [&report.songs[0], &generate(&mut cpu, &replace).1.songs[0]];
    assert!(found.recipe.codes[4..] == recipe.codes[4..] && found.lyrics.is_some());
    assert!((found.log_likelihood.unwrap() / expected.log_likelihood.unwrap() - 1.0).abs() < 0.02);
    assert!(generate(&mut engine, &found.recipe.replay()).0 == audio);
}
