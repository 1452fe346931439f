//! The gate for a package: hashes, structure, shapes against the sidecars, finite values, and slim heads.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use m3_files as files;
use m3_model::design::Design;
use m3_model::hub::{self, Local};
use m3_model::inventory::HEAD;
use m3_model::package::open::{ensure_known, latest, open_model, variants};
use m3_model::package::{LATEST, SUMS, Sums, TOKENIZER, Variant};
use m3_model::rows::{Rows, Run, sum_of_squares};
use m3_model::source::Model;
use m3_model::tokenizer::Tokenizer;
use m3_model::{Component, Event, Family, Listener, package};
use m3_quant::DType;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

/// What stands in for the `SHA256SUMS` of a download that has none.
const HUB_RECORD: &str = "the hub's record";

/// What was found sound. Displays as the summary that `m3-convert verify` prints.
#[derive(Debug, Default)]
pub struct Verified {
    lines: Vec<String>,
}

impl fmt::Display for Verified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| writeln!(f, "ok: {line}"))
    }
}

/// Checks every variant in a package, and its files against its own `SHA256SUMS` and the one at `against`.
/// The error lists every fault found.
///
/// With a `variant`, checks only what that one reads, so the rest need not have been downloaded. `package` is a folder,
/// or the address of a hub model in the cache.
pub fn verify(
    package: &Path,
    variant: Option<&str>,
    against: Option<&Path>,
    mut listener: impl FnMut(Event),
) -> Result<Verified> {
    let Local { path: dir, variant: addressed } = &hub::cached(package)?;
    let mut names = variants(dir)?;
    let wanted = variant.or(addressed.as_deref());
    if let Some(wanted) = wanted {
        let name = package::find_name(names.iter().map(String::as_str), wanted).unwrap_or(wanted).to_owned();
        ensure_known(dir, &name, &names)?;
        names = vec![name];
    }
    // A download has only the variants that were asked for.
    let part = (wanted.is_some() || dir != package).then_some(&names[..]);
    let mut audit = Audit { dir, part, verified: Verified::default(), faults: Vec::new(), listener: &mut listener };
    let mut models = Vec::new();
    for name in &names {
        let model = open_model(dir, Some(name), audit.listener)
            .and_then(|(_, model)| check_sidecars(dir, &model, part.is_some()).map(|()| model));
        let model = audit.note(
            model.with_context(|| format!("variant {name}")),
            format!("variant {name}: structure, and shapes against its configs"),
        );
        models.extend(model);
    }
    if names.is_empty() {
        audit.faults.extend(open_model(dir, None, audit.listener).err().map(|error| format!("{error:#}")));
    }

    if let Some(latest) = latest(dir).filter(|latest| part.is_none() && names.len() > 1 && !names.contains(latest)) {
        audit.faults.push(format!("{LATEST} names `{latest}`, which is no variant; write one's name in it"));
    }

    let own = dir.join(SUMS);
    let paths = against.into_iter().chain(own.exists().then_some(own.as_path()));
    let mut lists =
        paths.map(|path| Ok((path.display().to_string(), Sums::read(path)?))).collect::<Result<Vec<_>>>()?;
    if lists.is_empty() {
        lists.extend(hub::sums(dir, &audit.members(&models)).map(|sums| (HUB_RECORD.into(), sums)));
    }
    if lists.is_empty() {
        audit.faults.push(format!("{} is missing, so no hash can be checked; give --against", own.display()));
    }
    audit.hashes(lists, &models)?;
    audit.values(&models);
    audit.slim_heads(&models);
    ensure!(audit.faults.is_empty(), "{} failed verification:\n  {}", dir.display(), audit.faults.join("\n  "));
    Ok(audit.verified)
}

struct Audit<'a> {
    dir: &'a Path,
    /// The variants to check, if the folder may lack the others' files.
    part: Option<&'a [String]>,
    verified: Verified,
    faults: Vec<String>,
    listener: Listener<'a>,
}

impl Audit<'_> {
    fn note<T>(&mut self, outcome: Result<T>, success: String) -> Option<T> {
        match &outcome {
            Ok(_) => self.verified.lines.push(success),
            Err(error) => self.faults.push(format!("{error:#}")),
        }
        outcome.ok()
    }

    /// Each list must cover all of the package, and all that it lists must be there.
    fn hashes(&mut self, mut lists: Vec<(String, Sums)>, models: &[Model]) -> Result<()> {
        let mut members = self.members(models);
        let is_read = |name: &String| {
            !name.ends_with(".gguf") && self.dir.join(name).exists()
                || models.iter().flat_map(|model| model.files.values().flatten()).any(|path| path.ends_with(name))
        };
        for name in crate::remove::half_removed(self.dir).iter().filter(|name| !is_read(name)) {
            members.remove(name);
            lists
                .iter_mut()
                .filter(|(list, _)| Path::new(list) == self.dir.join(SUMS))
                .for_each(|(_, own)| drop(own.0.remove(name)));
        }
        if self.part.is_some() {
            lists.iter_mut().for_each(|(_, sums)| sums.0.retain(|name, _| members.contains(name)));
        }
        // A small file that another tool put in the cache may be a copy, which has no record.
        members.retain(|name| name.ends_with(".gguf") || !lists.iter().any(|(list, _)| list == HUB_RECORD));
        let listed: BTreeSet<&String> = lists.iter().flat_map(|(_, sums)| sums.0.keys()).collect();
        let len = |name: &&String| self.dir.join(name).metadata().map_or(0, |file| file.len());
        (self.listener)(Event::Begin { task: "Hashing", bytes: listed.iter().map(len).sum() });
        let mut hashes = BTreeMap::new();
        for name in listed {
            hashes.insert(name, hash_with_progress(&files::inside(self.dir, name)?, name, self.listener));
        }

        for (list, sums) in &lists {
            let before = self.faults.len();
            for (name, expected) in &sums.0 {
                match &hashes[name] {
                    Ok(hash) if hash == expected => {}
                    Ok(hash) => {
                        // In the hub's cache, a file is a link to a blob that is named by its hash.
                        let blob = self.dir.join(name).canonicalize().ok().filter(|blob| blob.ends_with(expected));
                        let cure = blob.map(|blob| format!("; delete {}, and it is fetched again", blob.display()));
                        let cure = cure.unwrap_or_default();
                        self.faults.push(format!("{name} has the hash {hash}, but {list} lists {expected}{cure}"));
                    }
                    Err(error) => self.faults.push(format!("{error:#}, though {list} lists it")),
                }
            }
            let unlisted = members.iter().filter(|name| !sums.0.contains_key(*name));
            self.faults.extend(unlisted.map(|name| format!("{name} is not listed in {list}")));
            if self.faults.len() == before {
                self.verified.lines.push(format!("{} hashes in {list}", sums.0.len()));
            }
        }
        Ok(())
    }

    /// The files that a runtime may read. A README or a licence beside them is the publisher's own affair.
    fn members(&self, models: &[Model]) -> BTreeSet<String> {
        let mut names = BTreeSet::from_iter(Family::ALL.into_iter().flat_map(package::sidecar_names));
        let all = Variant::names(self.dir);
        names.extend(self.part.unwrap_or(&all).iter().map(|name| Variant::file_name(name)));
        names.retain(|name| self.dir.join(name).exists());
        let is_checked = |path: &PathBuf| self.part.is_none() && path.extension().is_some_and(|end| end == "gguf");
        let ggufs = files::list(self.dir).unwrap_or_default().into_iter().filter(is_checked);
        let read = models.iter().flat_map(|model| model.files.values().flatten().cloned());
        let relative =
            |path: PathBuf| path.strip_prefix(self.dir).unwrap_or(&path).to_string_lossy().replace('\\', "/");
        names.extend(ggufs.chain(read).map(relative));
        names
    }

    fn values(&mut self, models: &[Model]) {
        // Variants share files, and one file may hold several components.
        let mut parts: BTreeMap<&PathBuf, BTreeMap<(Component, &String), &Rows>> = BTreeMap::new();
        for model in models {
            for (&component, tensors) in &model.tensors {
                let named = tensors.iter().map(|(name, rows)| ((component, name), rows));
                parts.entry(&model.files[&component][0]).or_default().extend(named);
            }
        }
        let len = |rows: &Rows| rows.stored().map_or(0, |tensor| tensor.bytes().len() as u64);
        let bytes = parts.values().flat_map(|tensors| tensors.values().copied()).map(len).sum();
        (self.listener)(Event::Begin { task: "Reading", bytes });
        for (path, tensors) in parts {
            let file = files::name_of(path);
            let outcome = tensors.iter().try_for_each(|((_, name), rows)| {
                (self.listener)(Event::Advance { file: file.clone(), bytes: len(rows) });
                ensure!(is_finite(rows), "{file}: {name} holds NaN or infinity");
                Ok(())
            });
            self.note(outcome, format!("{file}: {} tensors, all finite", tensors.len()));
        }
    }

    /// A slim head must be, byte for byte, rows of a full head of its type, if the package has any.
    fn slim_heads(&mut self, models: &[Model]) {
        let file = |model: &Model| files::name_of(&model.files[&Component::LanguageModel][0]);
        let dtype = |model: &Model| model.tensors[&Component::LanguageModel][HEAD].stored().map(|head| head.dtype());
        let models = models.iter().filter(|model| model.design.family() == Family::Music3);
        let heads: BTreeMap<String, (&Model, Option<DType>)> =
            models.map(|model| (file(model), (model, dtype(model)))).collect();
        for (name, (slim, dtype)) in heads.iter().filter(|(_, (model, _))| model.design.has_slim_head()) {
            let fulls: Vec<_> =
                heads.iter().filter(|(_, (full, other))| !full.design.has_slim_head() && other == dtype).collect();
            let twin = fulls.iter().find(|(_, (full, _))| kept_bytes(full) == kept_bytes(slim));
            if let Some((twin, _)) = twin {
                self.verified.lines.push(format!("{name}: its slim head is rows of the head in {twin}"));
            } else if let Some((full, _)) = fulls.iter().find(|(_, (full, _))| same_but_for_head(full, slim)) {
                self.faults.push(format!("{name}: its slim head is not rows of the head in {full}"));
            }
        }
    }
}

/// The embedded configs were checked against the tensors; the sidecars, which audio.cpp reads, must say the same.
fn check_sidecars(dir: &Path, model: &Model, is_partial: bool) -> Result<()> {
    let has_all = package::sidecar_names(model.design.family())
        .iter()
        .all(|name| dir.join(name).exists() || (model.design.music3().is_none() && name.ends_with("_config.json")));
    if (is_partial && !has_all) || (Variant::names(dir).is_empty() && !dir.join("config").exists()) {
        return Ok(());
    }
    let components = model.design.family().components().iter();
    let read = |&component| Ok((component, files::read_json(&dir.join(format!("config/{component}.json")))?));
    let mut sidecars = model.design.clone();
    sidecars.resize(&components.clone().map(read).collect::<Result<_>>()?)?;
    for &component in components {
        let (sidecar, own) = (sidecars.config(component), model.design.config(component));
        if let Some((key, value)) = sidecar.as_object().into_iter().flatten().find(|(key, value)| own[key] != **value) {
            bail!("config/{component}.json disagrees with the GGUF: {key} is {value}, but the GGUF has {}", own[key]);
        }
    }
    let model = match &model.design {
        Design::Music3(music) => music,
        Design::Higgs(higgs) => return higgs.check_sidecars(dir),
    };
    for name in ["config.json", "tokenizer/tokenizer_config.json"] {
        ensure!(files::read_json(&dir.join(name))?.is_object(), "{name} is not a JSON object");
    }
    let (sidecar, own) = (Tokenizer::read(&dir.join(TOKENIZER))?, &model.tokenizer);
    ensure!((sidecar.stop, sidecar.first_code) == (own.stop, own.first_code), "{TOKENIZER} disagrees with the GGUF");
    Ok(())
}

fn is_finite(rows: &Rows) -> bool {
    let step = (1usize << 16).div_ceil(rows.width());
    let finite = (0..rows.len()).into_par_iter().step_by(step).all(|first| {
        rows.slice(first..rows.len().min(first + step)).runs().iter().all(|run| {
            let mut values = vec![0.0; run.rows() * rows.width()];
            run.decode(&mut values);
            sum_of_squares(&values).is_finite()
        })
    });
    rows.runs().iter().for_each(Run::release);
    finite
}

/// The bytes of the rows that a slim head keeps.
fn kept_bytes(model: &Model) -> Vec<u8> {
    let mut bytes = Vec::new();
    for run in model.slim_head().iter().flat_map(Rows::runs) {
        if let Run::Stored(tensor) = run {
            bytes.extend(tensor.bytes());
        }
    }
    bytes
}

/// Two fine-tunes may share a folder, and then their heads rightly differ.
fn same_but_for_head(a: &Model, b: &Model) -> bool {
    let (a, b) = (&a.tensors[&Component::LanguageModel], &b.tensors[&Component::LanguageModel]);
    let same = |a: &Rows, b: &Rows| a.stored().map(|tensor| tensor.bytes()) == b.stored().map(|tensor| tensor.bytes());
    a.len() == b.len() && a.iter().zip(b).all(|((name, a), (_, b))| name == HEAD || same(a, b))
}

/// A file's SHA-256. The `listener` hears of its bytes under this `name`.
pub(crate) fn hash_with_progress(path: &Path, name: &str, listener: Listener) -> Result<String> {
    let mut hasher = Sha256::new();
    files::stream(path, |piece| {
        hasher.update(piece);
        listener(Event::Advance { file: name.into(), bytes: piece.len() as u64 });
    })?;
    Ok(hex::encode(hasher.finalize()))
}
