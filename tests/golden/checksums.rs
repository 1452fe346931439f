//! The checksums of a seeded checkpoint under every shipped spec. One changed byte in any file fails this test.
//!
//! After a deliberate change, `M3_BLESS=1 cargo test --test golden checksums` writes them anew.

use std::fs;
use std::path::Path;
use std::process::Command;

use m3_convert::synthetic;
use m3_test_support::checkpoints;

#[test]
fn every_spec_gives_its_pinned_bytes_on_any_cpu_and_thread_count() {
    let scratch = tempfile::tempdir().unwrap();
    // Wide enough for K-quants, with some rows left narrow enough to pin the fallbacks too.
    let mut configs = synthetic::tiny_configs();
    configs.language_model.hidden_size = 256;
    configs.depth_decoder.hidden_size = 256;
    configs.depth_decoder.num_layers = 1;
    configs.condition_encoder.condition_hidden_dim = 256;
    configs.transformer.ff_inner_dim = 256;
    let checkpoint = scratch.path().join("checkpoint");
    checkpoints::write_checkpoint(&checkpoint, &configs, &synthetic::tiny_tokenizer(), 0).unwrap();

    for spec in m3_convert::shipped_specs() {
        let pinned = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/golden/checksums/{spec}.sha256"));
        for (isa, threads) in [("portable", "3"), ("avx2", "1"), ("avx512", "2")] {
            let out = scratch.path().join(format!("{spec}-{isa}"));
            for head in [None, Some("--slim-head")] {
                let mut convert = Command::new(env!("CARGO_BIN_EXE_m3-convert"));
                convert.arg(&checkpoint).args(["--spec", spec, "--threads", threads]).args(head).arg("--out").arg(&out);
                let output = convert.env("M3_ISA", isa).output().unwrap();
                assert!(output.status.success(), "{output:?}");
            }
            if isa == "portable" && std::env::var_os("M3_BLESS").is_some() {
                fs::copy(out.join("SHA256SUMS"), &pinned).unwrap();
            }
            if let Err(error) = m3_convert::verify(&out, None, Some(&pinned), |_| {}) {
                panic!("{spec} on {isa} with {threads} threads: {error:#}");
            }
        }
    }
}
