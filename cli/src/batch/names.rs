//! Which files a line gets. They must be the same in every run, and no other line's.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use m3_api::Family;
use m3_api::order::json::{Fault, Object};
use m3_files::resolved;

use super::identity::hash_of;
use super::task::Task;

struct Owner {
    line: usize,
    hash: String,
    audio: PathBuf,
}

#[derive(Default)]
pub struct Names {
    /// How often each line has come.
    seen: HashMap<String, usize>,
    /// The line that each file belongs to.
    owners: HashMap<PathBuf, Owner>,
}

impl Names {
    /// For a line with no `out`. It comes from the line's text and not from its number, so lines can be added between runs.
    pub fn tell_apart(&mut self, fields: &Object) -> String {
        let hash = hash_of(fields)[..12].to_owned();
        match self.seen.entry(hash.clone()).and_modify(|count| *count += 1).or_insert(1) {
            1 => hash,
            count => format!("{hash}-{count}"),
        }
    }

    /// Fails if one of these files is of an earlier line's audio, which would be lost. The same request may come again.
    pub fn ensure_free(&self, task: &Task) -> Result<()> {
        task.files().try_for_each(|file| {
            match self
                .owners
                .get(&resolved(file))
                .filter(|owner| owner.hash != task.identity.of_line && owner.audio.exists())
            {
                None => Ok(()),
                Some(Owner { line, .. }) => {
                    bail!(Fault::new("out", format!("{} belongs to line {line}; change out", file.display())))
                }
            }
        })
    }

    pub fn claim(&mut self, task: &Task) {
        for take in &task.takes {
            let owner =
                || Owner { line: task.reply.line, hash: task.identity.of_line.clone(), audio: take.files[0].clone() };
            self.owners.extend(take.files.iter().map(|file| (resolved(file), owner())));
        }
    }
}

/// The audio of each of a line's takes: `song.wav` for one, and `song_01.wav`, `song_02.wav`, ... for several. `name` ends
/// the default. What is amiss with the line is left for its order to report.
pub fn audio_of(line: &Object, name: &str, family: Family, folder: &Path) -> Vec<PathBuf> {
    let text = |field| line.get(field).and_then(|value| value.as_str());
    let noun = if family == Family::Music3 { "song" } else { "speech" };
    let out = folder
        .join(text("out").map_or_else(|| format!("{noun}-{name}.{}", text("format").unwrap_or("wav")), Into::into));
    let [stem, extension] = [out.file_stem(), out.extension()].map(|part| part.unwrap_or_default().display());
    match line.get("takes").and_then(|takes| takes.as_u64()) {
        Some(takes @ 2..=99) => {
            (1..=takes).map(|take| out.with_file_name(format!("{stem}_{take:02}.{extension}"))).collect()
        }
        _ => vec![out],
    }
}
