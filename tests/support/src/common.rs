//! A tiny package, and a folder to run in.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use crate::checkpoints;
use m3::{Backend, Event, Options, Overrides, Recipe, Report, Request, Start};
use m3_convert::synthetic;
use m3_model::{Component, Configs, Weights};
use m3_quant::Tensor;
use m3_runtime::music3::{Devices, Engine, Probe, Trace};
use serde_json::Value;
use tempfile::TempDir;

/// The tiny model with the narrowest vocoder, which is where a test's time would go.
pub fn configs() -> Configs {
    let mut configs = synthetic::tiny_configs();
    (configs.vocoder.decoder_input_dim, configs.vocoder.decoder_hidden_dim) = (8, 16);
    configs
}

/// Converts a checkpoint into each of some variants, in order.
pub fn convert(checkpoint: &Path, package: &Path, variants: &[(&str, bool)]) {
    for &(spec, slim_head) in variants {
        let mut options = m3_convert::Options::new([checkpoint], package);
        (options.spec, options.slim_head) = (spec.into(), slim_head);
        m3_convert::convert(&options, |_| {}).unwrap();
    }
}

/// Holds `f32`, `q4_0`, and `q4_0-slim`, which is the default.
pub static PACKAGE: LazyLock<PathBuf> = LazyLock::new(|| {
    // A static is never dropped, so its folder is where `cargo clean` finds it.
    let root = tempfile::tempdir_in(crate::programs().with_file_name("tmp")).unwrap().keep();
    checkpoints::write_checkpoint(&root.join("checkpoint"), &configs(), &synthetic::tiny_tokenizer(), 0).unwrap();
    convert(&root.join("checkpoint"), &root.join("package"), &[("f32", false), ("q4_0", false), ("q4_0", true)]);
    root.join("package")
});

pub fn weights(variant: &str) -> Weights {
    m3_model::package::open(&PACKAGE, Some(variant)).unwrap()
}

/// Changes the values of a tensor, which becomes f32.
pub fn edit(weights: &mut Weights, component: Component, name: &str, change: impl FnOnce(&mut [f32])) {
    let tensor = weights.tensor(component, name).unwrap();
    let mut values = tensor.to_f32();
    change(&mut values);
    weights.insert(component, name, Tensor::from_f32(tensor.shape(), &values));
}

/// The default variant, with a stop code that is about as likely as any code.
pub fn stopping_weights() -> Weights {
    let mut weights = weights("q4_0-slim");
    edit(&mut weights, Component::LanguageModel, "lm_head.weight", |head| {
        head.rchunks_mut(configs().language_model.hidden_size).next().unwrap().iter_mut().for_each(|x| *x *= 10.0);
    });
    weights
}

pub fn engine_on(weights: Weights, change: impl FnOnce(&mut Options)) -> Engine {
    let mut options = Options::default();
    options.backend = Backend::Cpu;
    change(&mut options);
    Engine::new(weights, m3_hardware::open_devices(&options, |_| ()).unwrap()).unwrap()
}

pub fn engine(weights: Weights) -> Engine {
    engine_on(weights, |_| ())
}

/// A request for so many frames, in one step.
pub fn request(frames: usize) -> Request {
    let mut request = Request::new("folk", "[verse]\nla");
    (request.settings.duration, request.settings.steps) = (Some((frames as f64 + 0.5) / 25.0), 1);
    request
}

/// A request that keeps a song's first `frames`, and goes on with another seed.
pub fn continued(recipe: &Recipe, frames: usize, seed: u64) -> Request {
    let mut overrides = Overrides::default();
    (overrides.prefix_frames, overrides.seed) = (Some(frames), Some(seed));
    overrides.request(Start::Continue(recipe)).unwrap()
}

/// The highest memory limit at which a request is not resident.
pub fn limit_that_stages(engine: &Engine, request: &Request) -> u64 {
    let devices = Devices { memory_limit: Some(0), ..engine.devices().clone() };
    let tightest = Engine::new(engine.weights().clone(), devices).unwrap().plan(request).unwrap();
    tightest.compose_bytes + tightest.render_bytes - 1
}

/// Each take's audio, and the report.
pub fn generate(engine: &mut Engine, request: &Request) -> (Vec<Vec<f32>>, Report) {
    let mut audio = vec![Vec::new(); request.takes];
    let report = engine.generate(request, Probe::default(), &mut |event| {
        if let Event::Audio { take, samples } = event {
            audio[take].extend_from_slice(samples);
        }
        Ok(())
    });
    (audio, report.unwrap())
}

/// The seams of a run, forced or not.
pub fn traced(engine: &mut Engine, request: &Request, force: Option<&Trace>) -> Trace {
    engine.generate(request, Probe { force, trace: true }, &mut |_| Ok(())).unwrap().trace.unwrap()
}

pub struct Folder(TempDir);

impl Default for Folder {
    fn default() -> Self {
        Self::new()
    }
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    /// A WAV file of floats.
    pub fn samples(&self, name: &str) -> Vec<f32> {
        hound::WavReader::open(self.path(name)).unwrap().samples().map(Result::unwrap).collect()
    }

    /// Without the cache, if all that it holds is notes of the hardware, of adapters and of voices.
    pub fn names(&self) -> Vec<String> {
        let is_bare = self.names_in("cache") == ["m3"]
            && self.names_in("cache/m3").iter().all(|name| ["selftest", "adapters", "voices"].contains(&&**name));
        self.names_in("").into_iter().filter(|name| name != "cache" || !is_bare).collect()
    }

    pub fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }

    /// `m3-run` with just these words.
    pub fn bare(&self, words: &str) -> Command {
        let mut command = Command::new(crate::programs().join("m3-run"));
        command.current_dir(self.0.path()).env("XDG_CACHE_HOME", self.path("cache")).args(words.split_whitespace());
        // Hides this machine's adapters, so that `auto` does the same everywhere.
        command.env("WGPU_BACKEND", "noop");
        command
    }

    /// `m3-run` on the tiny package. What `words` leave open is filled in for a short song.
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.bare(words);
        let has = |options: &[&str]| options.iter().any(|option| words.contains(option));
        let from_recipe = has(&["--replay", "--continue", "--replace"]);
        for (option, value, given) in [
            ("--model", PACKAGE.to_str().unwrap(), false),
            ("--backend", "cpu", false),
            ("--caption", "folk", from_recipe),
            ("--lyrics", "la", from_recipe || has(&["--instrumental"])),
            ("--duration", "0.4", from_recipe),
            ("--steps", "2", from_recipe || has(&["--preset"])),
            ("--seed", "5", from_recipe),
        ] {
            if !given && !has(&[option]) {
                command.args([option, value]);
            }
        }
        command
    }

    /// Returns what it said on standard error.
    #[track_caller]
    pub fn run(&self, words: &str) -> String {
        String::from_utf8(ends_with(0, &mut self.command(words)).stderr).unwrap()
    }

    /// Checks the exit status, the error's words, and that no file came or went.
    #[track_caller]
    pub fn refuses(&self, words: &str, status: i32, message: &str) {
        let before = self.names();
        let said = String::from_utf8(ends_with(status, &mut self.command(words)).stderr).unwrap();
        assert!(said.contains(message), "`{words}` said: {said}");
        assert_eq!(self.names(), before, "`{words}`");
    }
}

#[track_caller]
pub fn ends_with(status: i32, command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output
}

/// Standard output, then standard error.
#[track_caller]
pub fn says(status: i32, mut command: Command) -> String {
    let output = ends_with(status, &mut command);
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[track_caller]
pub fn contains(said: &str, expected: &str) {
    assert!(said.contains(expected), "`{expected}` is not in: {said}");
}
