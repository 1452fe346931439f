//! Makes a package again from its records, and compares every byte.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fmt};

use anyhow::{Context, Result, bail, ensure};
use m3_files as files;
use m3_model::lora::Lora;
use m3_model::package::open::{ensure_known, latest};
use m3_model::package::{self, AdapterRecord, SUMS, Sums, Variant};
use m3_model::{Component, Event};

use crate::options::{Options, Repeat};
use crate::record::Record;

/// What [`rebuild`] is asked.
#[derive(Clone, Debug, Default)]
pub struct Rebuild {
    pub package: PathBuf,
    /// A new or empty folder.
    pub out: PathBuf,
    /// In place of the recorded repositories.
    pub sources: Vec<PathBuf>,
    /// The files or folders of its adapters. One that is not here is sought by its name.
    pub adapters: Vec<PathBuf>,
    /// With none, all. Otherwise the files of the others need not be there.
    pub variant: Option<String>,
}

/// Displays as the summary that `m3-convert rebuild` prints.
#[derive(Debug)]
pub struct Rebuilt {
    variants: Vec<String>,
    files: usize,
}

impl fmt::Display for Rebuilt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "ok: rebuilt {}; all {} files are the same, byte for byte", self.variants.join(", "), self.files)
    }
}

/// Fails unless every file that it makes is the package's own, and names each that is not.
pub fn rebuild(asked: &Rebuild, mut listener: impl FnMut(Event)) -> Result<Rebuilt> {
    let Rebuild { package, out, .. } = asked;
    let names = asked.names()?;
    // What is there already would be lost, or would pass for rebuilt.
    let is_new = !out.exists() || files::list(out)?.iter().all(|path| files::is_litter(path));
    ensure!(is_new, "--out {} is not empty; give a new folder", out.display());

    let mut variants = Vec::new();
    for name in &names {
        let record = Record::read(package, name)?;
        if record.converter != env!("CARGO_PKG_VERSION") {
            let other = format!("m3 {} made the variant {name}, and another version may differ", record.converter);
            listener(Event::notice(other));
        }
        let file = package.join(Record::file_name(name));
        variants.push(asked.options(name, record).with_context(|| format!("following {}", file.display()))?);
    }
    crate::convert_all(&variants, &mut listener)?;

    let mut compared = BTreeSet::from_iter(Sums::of(out)?.0.into_keys());
    compared.extend(names.iter().map(|name| Record::file_name(name)));
    if asked.variant.is_none() {
        // A list that cannot be read differs, and is named below.
        compared.extend(Sums::of(package).unwrap_or_default().0.into_keys().chain([SUMS.into()]));
        // Other runtimes open a GGUF by its name, whether it is listed or not.
        let present = files::list(package)?.into_iter().filter(|path| !files::is_litter(path));
        compared.extend(present.map(|path| files::name_of(&path)).filter(|name| name.ends_with(".gguf")));
    }
    let difference = |name: &String| {
        let [own, rebuilt] = [package, out].map(|dir| files::sha256_of_file(&files::inside(dir, name)?));
        match (own, rebuilt) {
            (Ok(own), Ok(rebuilt)) => (own != rebuilt).then(|| format!("{name} differs")),
            (Err(error), _) => Some(format!("{error:#}")),
            (_, Err(_)) => Some(format!("no record makes {name}")),
        }
    };
    let faults = Vec::from_iter(compared.iter().filter_map(difference));
    let [package, out] = [package, out].map(|dir| dir.display());
    ensure!(faults.is_empty(), "{package} is not what its records make, which is in {out}:\n  {}", faults.join("\n  "));
    Ok(Rebuilt { variants: names, files: compared.len() })
}

/// Whether a package is of a toy, and its records name no repository.
pub fn is_local_toy(package: &Path) -> bool {
    let is_local = |name: &String| Record::read(package, name).is_ok_and(|record| record.repositories.is_empty());
    Record::names(package).iter().all(is_local) && package::toy_notice(package, None).is_some()
}

impl Rebuild {
    /// The default variant comes last, and so is the default again.
    fn names(&self) -> Result<Vec<String>> {
        let (dir, recorded) = (&self.package, Record::names(&self.package));
        let mut names = Vec::from_iter(BTreeSet::from_iter([Variant::names(dir), recorded.clone()].concat()));
        ensure!(!names.is_empty(), "{} is not the folder of a package that m3-convert wrote", dir.display());
        if let Some(wanted) = &self.variant {
            ensure_known(dir, wanted, &names)?;
            names = vec![wanted.clone()];
        }
        if let Some(name) = names.iter().find(|name| !recorded.contains(name)) {
            bail!(
                "{} is missing. A download for running leaves it out, so fetch the whole repository. If an earlier m3 made \
                 the package, convert its source, and compare with `verify --same-tensors`",
                dir.join(Record::file_name(name)).display()
            );
        }
        names.sort_by_key(|name| latest(dir).as_ref() == Some(name));
        Ok(names)
    }

    fn options(&self, name: &str, record: Record) -> Result<Options> {
        let variant = record.source_variant.as_ref().map(|name| format!(":{name}")).unwrap_or_default();
        let mut sources = self.sources.clone();
        if sources.is_empty() {
            sources.extend(record.repositories.iter().map(|address| format!("hf://{address}{variant}").into()));
        }
        let names = Vec::from_iter(record.source_files.iter().map(|file| file.name.as_str()));
        ensure!(!sources.is_empty(), "it was made from local files; give --source with {}", names.join(", "));

        let mut options = Options::new(&sources, &self.out);
        options.name = Some(name.parse()?);
        options.layout = record.layout;
        options.slim_head = record.slim_head;
        options.loras = record.adapters.iter().map(|adapter| self.find(adapter)).collect::<Result<_>>()?;
        if let Some(file) = record.importance_name() {
            let path = files::inside(&self.package, &file)?;
            ensure!(Some(files::sha256_of_file(&path)?) == record.importance, "{file} does not have the recorded hash");
            options.imatrix = Some(path);
        }
        // Which of two files of one type has the plain name depends on what else was converted.
        let mut file_names = BTreeMap::<Component, String>::new();
        if self.package.join(Variant::file_name(name)).exists() {
            let variant = Variant::read(&self.package, name)?;
            file_names.extend(variant.family().components().iter().map(|&it| (it, variant.file(it).into())));
        }
        options.repeat = Some(Repeat { record, file_names });
        Ok(options)
    }

    fn find(&self, adapter: &AdapterRecord) -> Result<Lora> {
        let AdapterRecord { name, sha256, strength } = adapter;
        let beside = [&self.package].into_iter().chain(&self.sources).flat_map(|path| [path.clone(), path.join("..")]);
        let namesakes = env::current_dir().into_iter().chain(beside).filter_map(|it| files::inside(&it, name).ok());
        let found = self.adapters.iter().cloned().chain(namesakes).find_map(|path| Lora::at(path).file_with(sha256));
        let found = found.map(|path| Lora { path, strength: *strength as f32 });
        found.with_context(|| {
            format!("it has the adapter {name} merged in; give --lora with the file of SHA-256 {sha256}")
        })
    }
}
