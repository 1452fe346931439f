//! Lists of hashes, as `sha256sum` writes and checks them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use m3_files as files;

use super::{LATEST, SUMS};

/// Hashes in hex by `/`-separated file name.
#[derive(Default)]
pub struct Sums(pub BTreeMap<String, String>);

impl Sums {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&files::read_text(path)?).with_context(|| path.display().to_string())
    }

    /// Reads the GNU and BSD forms, however an editor or a shell has spaced them. What a file manager left among the
    /// files is no part of a package, even if it was hashed with them. Nor is `variants/LATEST`, which earlier
    /// releases listed: it tells only the order of conversion.
    pub fn parse(text: &str) -> Result<Self> {
        let mut sums = BTreeMap::new();
        let lines = (1..).zip(text.lines().map(str::trim));
        for (number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
            let mut add = || -> Result<()> {
                let (hash, name) = split(line).context("expected a SHA-256 and a file name")?;
                let name = name.replace('\\', "/");
                let name = name.strip_prefix("./").unwrap_or(&name);
                if !files::is_litter(&files::inside(Path::new(""), name)?) && name != LATEST {
                    ensure!(sums.insert(name.into(), hash.to_lowercase()).is_none(), "{name} is listed twice");
                }
                Ok(())
            };
            add().with_context(|| format!("line {number}"))?;
        }
        Ok(Self(sums))
    }

    /// A folder's own, or none if it has no such file.
    pub fn of(dir: &Path) -> Result<Self> {
        let path = dir.join(SUMS);
        if path.exists() { Self::read(&path) } else { Ok(Self::default()) }
    }

    pub fn render(&self) -> String {
        self.0.iter().map(|(name, hash)| format!("{hash}  {name}\n")).collect()
    }
}

fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A line's hash and name.
fn split(line: &str) -> Option<(&str, &str)> {
    let (hash, name) = match line.strip_prefix("SHA256 (") {
        Some(rest) => rest.rsplit_once(") = ").map(|(name, hash)| (hash, name))?,
        None => line.split_once(char::is_whitespace)?,
    };
    is_sha256(hash).then(|| (hash, name.trim_start().trim_start_matches('*')))
}
