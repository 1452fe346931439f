//! The seeded model that the reference ran: tiny networks, with the real tokenizer and codebooks.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use m3_convert::Options;
use m3_model::{Configs, Weights};
use m3_test_support::checkpoints;
use serde::de::DeserializeOwned;
use serde_json::Value;

const WEIGHT_SEED: u64 = 1;

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden").join(name)
}

pub fn lines<T: DeserializeOwned>(name: &str) -> Vec<T> {
    std::fs::read_to_string(path(name)).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The model as the converter leaves it: in f32 with the full head, and in q8_0 with the slim one.
static VARIANTS: LazyLock<[Weights; 2]> = LazyLock::new(|| {
    let json: Value = serde_json::from_slice(&std::fs::read(path("model.json")).unwrap()).unwrap();
    let configs = Configs::from_json(|component| Ok(json[component.name()].clone())).unwrap();
    let mut tokenizer = Vec::new();
    lzma_rs::xz_decompress(&mut &std::fs::read(path("tokenizer.json.xz")).unwrap()[..], &mut tokenizer).unwrap();

    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (checkpoint, package) = (scratch.path().join("checkpoint"), scratch.path().join("package"));
    checkpoints::write_checkpoint(&checkpoint, &configs, str::from_utf8(&tokenizer).unwrap(), WEIGHT_SEED).unwrap();
    [("f32", false), ("q8_0", true)].map(|(spec, slim_head)| {
        let mut options = Options::new([&checkpoint], &package);
        (options.spec, options.slim_head) = (spec.into(), slim_head);
        m3_convert::convert(&options, |_| {}).unwrap();
        m3_model::package::open(&package, None).unwrap()
    })
});

pub fn f32() -> Weights {
    VARIANTS[0].clone()
}

pub fn q8_0() -> Weights {
    VARIANTS[1].clone()
}
