//! The attention that synced lyrics come from, against transformers'. `tools/golden/attention.py` writes that.

use m3::{Precision, Request};
use m3_kernels::suite::snr_db;
use m3_runtime::music3::Trace;
use m3_test_support::common::{Folder, engine_on, generate, limit_that_stages};
use m3_test_support::editing::add_heads;
use serde_json::Value;

use crate::model;

#[test]
fn each_head_looks_where_the_references_does() {
    let golden = Trace::read(&model::path("attention.safetensors")).unwrap().seams.remove("attention").unwrap();
    let of = |&(layer, head): &(usize, usize)| {
        golden.floats().chunks(golden.shape[2] * golden.shape[3]).nth(4 * layer + head).unwrap()
    };
    let case = model::lines::<Value>("traces.jsonl").into_iter().find(|case| case["name"] == "one_window").unwrap();
    let mut request = Request::new(case["caption"].as_str().unwrap(), case["lyrics"].as_str().unwrap());
    (request.seed, request.settings.duration, request.settings.steps) = (7, Some(1.0), 1);

    let (folder, mut weights) = (Folder::new(), model::f32());
    weights.folder = Some(folder.path(""));
    let exact = |limit| engine_on(weights.clone(), |it| (it.precision, it.memory_limit) = (Precision::Exact, limit));
    let mut engine = exact(None);
    let recipe = generate(&mut engine, &request).1.songs.remove(0).recipe;
    let mut tight = exact(Some(limit_that_stages(&engine, &request) + 1));
    for heads in [&[(0, 0)][..], &[(0, 3)], &[(1, 1)], &[(1, 2)], &[(1, 3), (0, 1), (1, 0)]] {
        add_heads(&folder.path(""), heads);
        let mean = |at| heads.iter().map(|head| of(head)[at]).sum::<f32>() / heads.len() as f32;
        let expected = Vec::from_iter((0..of(&heads[0]).len()).map(mean));
        for engine in [&mut engine, &mut tight] {
            let db = snr_db(&expected, &engine.watch_lyrics(&recipe, &mut |_| Ok(())).unwrap().1);
            println!("{heads:?}: {db:.1} dB");
            assert!(db > 80.0, "{heads:?}: {db:.1} dB");
        }
    }
}
