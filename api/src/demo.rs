//! The demo models. That for songs is an ordinary checkpoint, trained by `tools/demo/train.py` and built into the programs.
//! That for speech is wired by hand.

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use tempfile::TempDir;

use crate::Family;

/// The name of the variant of the toy for speech, by which its recipes are known.
pub const SPEECH_VARIANT: &str = "demo";

static CHECKPOINT: Dir = include_dir!("$CARGO_MANIFEST_DIR/demo");

const NO_ROOM: &str = "cannot write the demo model to a temporary folder; check TMPDIR";

/// Where `m3-convert --demo` writes unless told otherwise.
pub fn default_dir() -> std::path::PathBuf {
    m3_model::folders::cache("demo")
}

/// The checkpoint for songs, in a temporary folder.
pub fn checkpoint() -> Result<TempDir> {
    let root = tempfile::tempdir().context(NO_ROOM)?;
    CHECKPOINT.extract(&root).context(NO_ROOM)?;
    Ok(root)
}

/// A family's toy, converted into a temporary package.
pub fn package(family: Family) -> Result<TempDir> {
    let package = tempfile::tempdir().context(NO_ROOM)?;
    let source = if family == Family::Music3 { checkpoint()? } else { tempfile::tempdir().context(NO_ROOM)? };
    let mut options = m3_convert::Options::new([source.path()], package.path());
    match family {
        Family::Music3 => {
            options.spec = "q8_0".into();
            options.slim_head = true;
        }
        Family::Higgs => {
            m3_convert::synthetic::higgs::hummer::write_checkpoint(source.path()).context(NO_ROOM)?;
            options.spec = "f32".into();
            options.name = Some(SPEECH_VARIANT.parse().map_err(anyhow::Error::msg)?);
        }
    }
    m3_convert::convert(&options, |_| {})?;
    Ok(package)
}
