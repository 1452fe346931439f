//! The trained demo model, through the two programs: its music, and the instruments that need trained weights.

mod costs;
mod editing;
mod fit;
mod importance;
mod music;
mod publishing;
mod quality;

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

static IMPORTANCE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = Folder::new();
    folder.convert(0, "--type f32");
    folder.run(0, "calibrate --duration 3 --steps 3");
    std::fs::read(folder.path("importance.safetensors")).unwrap()
});

/// A folder to run in, with the demo's variants in `package`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Standard output if the status is 0, and otherwise standard error.
    #[track_caller]
    fn ends_with(&self, status: i32, program: &str, words: &[&str]) -> String {
        let mut command = Command::new(program);
        let output =
            command.current_dir(&self.0).env("XDG_CACHE_HOME", self.path("cache")).args(words).output().unwrap();
        let [out, said] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "{words:?}: {said}");
        if status == 0 { out } else { said }
    }

    #[track_caller]
    fn convert(&self, status: i32, words: &str) -> String {
        let words = Vec::from_iter("--demo --out package".split(' ').chain(words.split_whitespace()));
        self.ends_with(status, env!("CARGO_BIN_EXE_m3-convert"), &words)
    }

    #[track_caller]
    fn run(&self, status: i32, words: &str) -> String {
        let words = Vec::from_iter(words.split_whitespace().chain("--model package --backend cpu".split(' ')));
        self.ends_with(status, env!("CARGO_BIN_EXE_m3-run"), &words)
    }

    /// A variant against `f32`.
    #[track_caller]
    fn eval(&self, variant: &str) -> Value {
        let words = format!("eval --reference f32 --variant {variant} --duration 4 --steps 4 --json");
        serde_json::from_str(&self.run(0, &words)).unwrap()
    }

    /// With `f32`, and `importance.safetensors` from it.
    fn calibrated() -> Self {
        let folder = Self::new();
        folder.convert(0, "--type f32");
        std::fs::write(folder.path("importance.safetensors"), &*IMPORTANCE).unwrap();
        folder
    }
}

/// The KL of a whole frame: the sum over its heads.
fn frame_kl(results: &Value) -> f64 {
    let heads = results["depth"].as_array().unwrap().iter().chain([&results["semantic"]]);
    heads.map(|head| head["kl"].as_f64().unwrap()).sum()
}

fn latent_snr(results: &Value) -> f64 {
    results["latent_snr_db"].as_f64().unwrap()
}
