//! The demo models. That for songs is an ordinary checkpoint, trained by `tools/demo/train.py` and built into the programs.
//! That for speech is wired by hand. [`m3_model::toy`] knows both by their sizes.

use std::fs;

use anyhow::{Context, Result};
use tempfile::TempDir;

/// The name of the variant of the toy for speech, by which its recipes are known.
pub const SPEECH_VARIANT: &str = "demo";

macro_rules! files {
    ($($folder:literal / $name:literal),* $(,)?) => {
        &[$(($folder, $name, include_bytes!(concat!("../../demo/", $folder, "/", $name)))),*]
    };
}

const FILES: &[(&str, &str, &[u8])] = files![
    "condition_encoder" / "config.json",
    "condition_encoder" / "diffusion_pytorch_model.safetensors",
    "language_model" / "config.json",
    "language_model" / "model.safetensors",
    "rvq_depth_decoder" / "config.json",
    "rvq_depth_decoder" / "diffusion_pytorch_model.safetensors",
    "tokenizer" / "tokenizer.json",
    "transformer" / "config.json",
    "transformer" / "diffusion_pytorch_model.safetensors",
    "vocoder" / "config.json",
    "vocoder" / "diffusion_pytorch_model.safetensors",
];

const NO_ROOM: &str = "cannot write the demo model to a temporary folder; check TMPDIR";

/// The checkpoint, in a temporary folder.
pub fn checkpoint() -> Result<TempDir> {
    let root = tempfile::tempdir().context(NO_ROOM)?;
    for (folder, name, contents) in FILES {
        let folder = root.path().join(folder);
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(name), contents)).context(NO_ROOM)?;
    }
    Ok(root)
}

/// The checkpoint, converted into a temporary package.
pub fn package() -> Result<TempDir> {
    let (checkpoint, package) = (checkpoint()?, tempfile::tempdir().context(NO_ROOM)?);
    let mut options = m3_convert::Options::new([checkpoint.path()], package.path());
    (options.spec, options.slim_head) = ("q8_0".into(), true);
    m3_convert::convert(&options, |_| {})?;
    Ok(package)
}

/// The toy for speech, in a temporary package.
pub fn speech_package() -> Result<TempDir> {
    let (checkpoint, package) = (tempfile::tempdir().context(NO_ROOM)?, tempfile::tempdir().context(NO_ROOM)?);
    m3_convert::synthetic::higgs::hummer::write_checkpoint(checkpoint.path()).context(NO_ROOM)?;
    let mut options = m3_convert::Options::new([checkpoint.path()], package.path());
    options.spec = "f32".into();
    options.name = Some(SPEECH_VARIANT.parse().map_err(anyhow::Error::msg)?);
    m3_convert::convert(&options, |_| {})?;
    Ok(package)
}
