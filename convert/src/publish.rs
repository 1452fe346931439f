//! Moves a variant's finished files into a package, without harm to other variants or to files that are not ours.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use m3_files as files;
use m3_files::atomic;
use m3_model::package::{AdapterRecord, LATEST, SUMS, Sums, TOKENIZER, Variant};
use m3_model::source::Model;
use m3_model::{Event, Listener};

use crate::encode::Receipt;
use crate::options::VariantName;
use crate::plan::PlannedFile;
use crate::provenance::{CALIBRATION, keys_in};
use crate::shipped_specs;
use crate::staging::Staging;

/// Where a file ended up.
#[derive(Debug)]
pub struct Outcome {
    pub name: String,
    /// The package had this file already.
    pub is_reused: bool,
    pub sha256: String,
    pub bytes: u64,
}

pub struct Publisher<'a> {
    out: &'a Path,
    variant: String,
    sums: Sums,
    /// The variant of this name that is being replaced.
    previous: Option<Variant>,
    used_by_others: BTreeSet<String>,
    sidecars: Vec<(String, String)>,
}

impl<'a> Publisher<'a> {
    /// Fails now, before the slow part, if the model does not belong in this folder.
    pub fn new(out: &'a Path, variant: &VariantName, model: &Model, listener: Listener) -> Result<Self> {
        let (variant, sums) = (variant.to_string(), Sums::of(out)?);
        let is_stranger = |name: &String| Variant::read(out, name).is_ok_and(|it| it.family() != model.design.family());
        let has_strangers = Variant::names(out).iter().any(is_stranger);
        ensure!(!has_strangers, "{} holds another family of model; give another --out", out.display());
        let mut used_by_others = BTreeSet::new();
        for other in Variant::names(out).iter().filter(|other| **other != variant) {
            ensure!(
                !other.eq_ignore_ascii_case(&variant),
                "the variants {other} and {variant} would differ only in case; give --name"
            );
            used_by_others.extend(Variant::read(out, other)?.files().map(String::from));
        }

        let mut sidecars = Vec::new();
        for (name, text) in model.design.sidecars() {
            let path = files::inside(out, &name)?;
            let (listed, hash) = (sums.0.get(&name), files::sha256(&text));
            let is_foreign = listed.is_none() && path.exists() && files::sha256_of_file(&path)? != hash;
            if is_foreign && name == "LICENSE" && model.design.music3().is_some() {
                listener(Event::notice(format!("keeping {}, which is not the source's", path.display())));
                continue;
            }
            ensure!(!is_foreign, "{} would be overwritten, and is not m3's; give another --out", path.display());
            // A licence is revised now and then, while its model stays the same.
            if name != "LICENSE" && !used_by_others.is_empty() && listed.is_some_and(|listed| *listed != hash) {
                // Comfy-Org's tokenizer differs from diffusers' by a few bytes, and our GGUFs embed their own.
                ensure!(
                    name == TOKENIZER,
                    "{} holds variants of another model ({name} differs); give another --out",
                    out.display()
                );
                listener(Event::notice(format!("keeping {name}, which other variants use; this one embeds its own")));
            } else {
                sidecars.push((name, text));
            }
        }
        let previous = Variant::read(out, &variant).ok();
        if previous.is_some() {
            listener(Event::notice(format!("this will replace the variant {variant}; --name keeps variants apart")));
        }
        Ok(Self { out, previous, variant, sums, used_by_others, sidecars })
    }

    /// The variant file goes in after all that it names, and old files go out last.
    pub fn publish(
        mut self,
        staged: &[(&PlannedFile, PathBuf, Receipt)],
        adapters: &[AdapterRecord],
        staging: &Staging,
        listener: Listener,
    ) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        for (file, path, receipt) in staged {
            self.make_way(file, &receipt.sha256, staging, listener)?;
            let (name, is_reused) = self.place(&file.name, &receipt.sha256)?;
            let outcome = Outcome { name, is_reused, sha256: receipt.sha256.clone(), bytes: file.len };
            if outcome.name != file.name {
                listener(Event::notice(format!(
                    "{} is taken by other contents, so this one is {}",
                    file.name, outcome.name
                )));
            }
            if !outcome.is_reused {
                self.move_in(path, &outcome.name)?;
            }
            self.sums.0.insert(outcome.name.clone(), outcome.sha256.clone());
            outcomes.push(outcome);
        }

        let components = staged.iter().map(|(file, ..)| file.component);
        let variant =
            Variant::new(components.zip(outcomes.iter().map(|outcome| outcome.name.clone())), adapters.to_vec());
        let mut texts = std::mem::take(&mut self.sidecars);
        texts.push((Variant::file_name(&self.variant), toml::to_string(&variant)?));
        for (name, text) in texts {
            self.write(&name, &text, staging)?;
            self.sums.0.insert(name, files::sha256(text));
        }
        self.write(LATEST, &format!("{}\n", self.variant), staging)?;
        for name in self.previous.iter().flat_map(Variant::files) {
            if self.is_replaceable(name) && variant.files().all(|kept| kept != name) {
                // If it cannot be removed, it simply stays listed.
                let _ = fs::remove_file(self.out.join(name));
            }
        }
        self.sums.0.retain(|name, _| self.used_by_others.contains(name) || self.out.join(name).exists());
        self.write(SUMS, &self.sums.render(), staging)?;
        Ok(outcomes)
    }

    /// Other runtimes open a file by its usual name. That goes to the plain file, whatever was converted first, and else to
    /// the latest calibration. So a file of other variants may have to take the name that it would have had by coming later.
    fn make_way(&mut self, new: &PlannedFile, sha256: &str, staging: &Staging, listener: Listener) -> Result<()> {
        let usual = &new.name;
        let Some(held) = self.sums.0.get(usual).filter(|held| *held != sha256).cloned() else { return Ok(()) };
        let uses_it = |name: String| {
            Some((Variant::read(self.out, &name).ok().filter(|it| it.files().any(|file| file == usual))?, name))
        };
        let users = Vec::from_iter(Variant::names(self.out).into_iter().filter_map(uses_it));
        let is_calibrated =
            keys_in(&self.out.join(usual)).is_ok_and(|keys| keys.is_some_and(|it| it.contains_key(CALIBRATION)));
        let is_shipped = |name: &str| shipped_specs().any(|spec| spec == name.trim_end_matches("-slim"));
        let gives_way = match new.is_plain {
            true => users.iter().all(|(_, name)| *name == self.variant || !is_shipped(name)),
            false => is_calibrated && new.calibration.is_some(),
        };
        let aside = with_digits(usual, &held);
        let is_in_place = self.sums.0.contains_key(&with_digits(usual, sha256));
        if !gives_way || is_in_place || !self.used_by_others.contains(usual) || self.out.join(&aside).exists() {
            return Ok(());
        }
        // With two names for a moment, every variant opens at every step.
        let [from, to] = [usual, &aside].map(|name| self.out.join(name));
        fs::hard_link(&from, &to).map_err(Into::into).or_else(|_: anyhow::Error| atomic::copy(&from, &to))?;
        self.sums.0.insert(aside.clone(), held);
        for (mut variant, name) in users {
            variant.rename(usual, &aside);
            let text = toml::to_string(&variant)?;
            self.write(&Variant::file_name(&name), &text, staging)?;
            self.sums.0.insert(Variant::file_name(&name), files::sha256(text));
        }
        listener(Event::notice(format!("the {usual} of other variants is now {aside}")));
        self.used_by_others.remove(usual);
        self.used_by_others.insert(aside);
        Ok(())
    }

    fn is_replaceable(&self, name: &str) -> bool {
        self.sums.0.contains_key(name) && !self.used_by_others.contains(name)
    }

    /// The usual name if it is free or holds the same bytes; otherwise one with part of the hash in it. It also says
    /// whether the bytes are there.
    fn place(&self, usual: &str, sha256: &str) -> Result<(String, bool)> {
        let names = [usual.to_owned(), with_digits(usual, sha256)];
        for name in &names {
            let (path, listed) = (self.out.join(name), self.sums.0.get(name));
            if listed.is_none_or(|listed| listed == sha256) {
                let is_reused = path.exists() && files::sha256_of_file(&path)? == sha256;
                // Listed with this hash but not having it, the file was damaged, and ours repairs it.
                if is_reused || listed.is_some() {
                    return Ok((name.clone(), is_reused));
                }
            }
        }
        let is_free = |name: &String| !self.used_by_others.contains(name) && !self.out.join(name).exists();
        let name = names.into_iter().find(|name| is_free(name) || self.is_replaceable(name));
        Ok((name.with_context(|| format!("{usual} is taken; give another --out"))?, false))
    }

    fn write(&self, name: &str, text: &str, staging: &Staging) -> Result<()> {
        if fs::read(self.out.join(name)).is_ok_and(|held| held == text.as_bytes()) {
            return Ok(());
        }
        let path = staging.path("text");
        atomic::write(&path, text)?;
        self.move_in(&path, name)
    }

    fn move_in(&self, staged: &Path, name: &str) -> Result<()> {
        let path = files::inside(self.out, name)?;
        files::create_folder(files::folder_of(&path))?;
        fs::rename(staged, &path).with_context(|| format!("cannot write {}", path.display()))
    }
}

fn with_digits(name: &str, sha256: &str) -> String {
    name.replace(".gguf", &format!("_{}.gguf", &sha256[..8]))
}
