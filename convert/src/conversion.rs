//! A conversion from start to finish: read and check everything, write each file aside, then publish them together.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::slice;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};
use m3_files as files;
use m3_files::atomic::AtomicFile;
use m3_model::design::Design;
use m3_model::hub::{self, Local, Missing};
use m3_model::lora::{Deltas, Lora};
use m3_model::package::Variant;
use m3_model::rows::{Rows, Run};
use m3_model::source::{Found, Model};
use m3_model::{Event, Family, Listener};

use crate::fit::{self, Fit};
use crate::importance::Importance;
use crate::options::{Layout, Options};
use crate::origin::Origin;
use crate::plan::{Plan, PlannedFile, PlannedTensor};
use crate::publish::Publisher;
use crate::record::{self, Hashes, Record};
use crate::report::{Merged, Report, Written};
use crate::spec::Spec;
use crate::staging::Staging;
use crate::{audiocpp, encode, minimaxmusic, provenance};

/// Hashing a larger source would make a plain conversion slower.
const ALWAYS_HASHED: u64 = 1 << 30;

/// The default package of the family that [`convert`] would find in `sources`, going by headers and hub ids. What is amiss
/// is left for that to report.
pub fn default_folder(sources: &[PathBuf]) -> PathBuf {
    let local = || Found::search(sources).map_or(Family::Music3, |found| found.family());
    m3_model::folders::package(hub::first_address(sources).map_or_else(local, |address| address.likely_family()))
}

/// Checks the sources and the options, and says what [`convert`] would write. Writes and downloads nothing.
pub fn dry_run(options: &Options, mut listener: impl FnMut(Event)) -> Result<Plan> {
    let spec = Spec::load(options)?;
    let importance = read_importance(options)?;
    if let Some(sources) = localise(options, Missing::Report, &mut listener)? {
        return Ok(Conversion::prepare(options, spec, importance, &sources, &mut listener)?.plan);
    }
    if let Some(fit) = &options.fit {
        bail!("{} measures the weights, and they are not here yet; leave out --dry-run", fit.budget.flag());
    }
    listener(Event::notice("the files are not here to be checked, so this plan is for the released model's sizes"));
    released_plan(options, &spec, &mut listener)
}

/// Adds a variant to the package in `options.out`. A failure leaves the package as it was.
pub fn convert(options: &Options, listener: impl FnMut(Event)) -> Result<Report> {
    Ok(convert_all(slice::from_ref(options), listener)?.remove(0))
}

/// Adds several variants in turn, after checking them all. A failure leaves those that were finished.
pub fn convert_all(variants: &[Options], mut listener: impl FnMut(Event)) -> Result<Vec<Report>> {
    // Most of what there is to say about a source would be said for each variant.
    let mut said = BTreeSet::new();
    let listener: Listener = &mut |event| {
        let is_progress = matches!(event, Event::Begin { .. } | Event::Advance { .. });
        if is_progress || said.insert(format!("{event:?}")) {
            listener(event);
        }
    };
    let mut checked = Vec::new();
    for options in variants {
        let (spec, importance) = (Spec::load(options)?, read_importance(options)?);
        options.loras.iter().try_for_each(|lora| lora.fetch(listener))?;
        let spec_file = options.fit.as_ref().map(|fit| AtomicFile::create(&fit.spec_file)).transpose()?;
        if hub::names_a_repository(&options.sources)? {
            preflight(options, &spec)?;
        }
        checked.push((options, spec, importance, spec_file));
    }
    let mut conversions = Vec::new();
    let mut hashes = Hashes::default();
    for (options, spec, importance, spec_file) in checked {
        let sources = localise(options, Missing::Fetch, listener)?.context("the sources were not fetched")?;
        let mut conversion = Conversion::prepare(options, spec, importance, &sources, listener)?;
        conversion.note_source(&sources, &mut hashes, listener)?;
        conversions.push((conversion, spec_file));
    }
    if let [first, _, ..] = variants {
        let files = conversions.iter().flat_map(|(conversion, _)| &conversion.plan.files);
        let new = files.filter(|file| !first.out.join(&file.name).exists());
        let distinct = BTreeMap::from_iter(new.map(|file| (&file.header, file.len)));
        files::ensure_space(&first.out, distinct.values().sum(), "give another --out, or fewer types")?;
    }
    // What an interrupted run left for a later variant must outlast the earlier ones.
    let keys = conversions.iter().map(|(conversion, _)| conversion.keys()).collect::<Result<Vec<_>>>()?;
    let finish = |(index, (conversion, spec_file)): (usize, (Conversion, _))| {
        let keys = Keys { earlier: keys[..index].concat(), own: &keys[index], later: keys[index + 1..].concat() };
        conversion.finish(&keys, spec_file, listener)
    };
    conversions.into_iter().enumerate().map(finish).collect()
}

fn localise(options: &Options, missing: Missing, listener: Listener) -> Result<Option<Vec<Local>>> {
    hub::localise(&options.sources, options.plain_variant().as_deref(), missing, listener)
}

fn read_importance(options: &Options) -> Result<Importance> {
    let Some(path) = &options.imatrix else { return Ok(Importance::default()) };
    Importance::open(path).with_context(|| format!("cannot use --imatrix {}", path.display()))
}

fn released_plan(options: &Options, spec: &Spec, listener: Listener) -> Result<Plan> {
    let family = hub::first_address(&options.sources).map_or(Family::Music3, |address| address.likely_family());
    check_options_suit(family, options)?;
    let adapters = options.loras.iter().map(Lora::record).collect::<Result<_>>()?;
    let mut design = Design::released(family, options.slim_head);
    if let Design::Music3(music) = &mut design {
        music.form = options.form(options.slim_head);
    }
    Plan::new(options, spec, &design, adapters, &|tensors| Ok(provenance::general(family, tensors)), listener)
}

fn check_options_suit(family: Family, options: &Options) -> Result<()> {
    let for_music = [
        ("--slim-head", options.slim_head),
        ("--depth-type", options.depth_type.is_some()),
        ("--dit-type", options.dit_type.is_some()),
        ("--lora", !options.loras.is_empty()),
        ("--imatrix", options.imatrix.is_some()),
        (options.fit.as_ref().map_or("", |fit| fit.budget.flag()), options.fit.is_some()),
        ("--layout", options.layout != Layout::M3),
    ];
    let needs_full_head = options.layout == Layout::MinimaxMusic && options.slim_head;
    ensure!(!needs_full_head, "minimaxmusic.cpp needs the full head; leave out --slim-head");
    match for_music.iter().find(|(_, is_given)| *is_given && family != Family::Music3) {
        Some((option, _)) => bail!("{option} is for Music 3, and this is Higgs Audio; leave it out"),
        None => Ok(()),
    }
}

/// Finds the slips in the options that need not wait for a long download.
fn preflight(options: &Options, spec: &Spec) -> Result<()> {
    ensure!(!options.out.is_file(), "--out {} is a file; give a folder", options.out.display());
    released_plan(options, spec, &mut |_| {}).map(drop)
}

/// The names in staging of one variant's files, and of those of the variants before and after it in the same run.
struct Keys<'a> {
    earlier: Vec<String>,
    own: &'a [String],
    later: Vec<String>,
}

struct Conversion<'a> {
    options: &'a Options,
    model: Model,
    adapters: Vec<Deltas>,
    importance: Importance,
    /// The spec that `--fit` chose.
    fitted_spec: Option<String>,
    plan: Plan,
    record: Record,
}

impl<'a> Conversion<'a> {
    fn prepare(
        options: &'a Options,
        mut spec: Spec,
        importance: Importance,
        sources: &[Local],
        listener: Listener,
    ) -> Result<Self> {
        let Origin { mut model, adapters: inherited, variant, is_copied } = Origin::choose(options, sources, listener)?;
        refuse_overlap(&options.out, sources, &model)?;
        refuse_other_layout(options)?;
        check_options_suit(model.design.family(), options)?;
        if let Some(notice) = model.design.toy_notice() {
            listener(Event::notice(notice));
        } else if let Design::Higgs(higgs) = &model.design {
            higgs.tell_terms(listener);
        }
        // A copy has nothing to gain from rows of zeros.
        let slim_head = options.slim_head || (is_copied && model.design.has_slim_head());
        if model.design.has_slim_head() && !slim_head && options.layout == Layout::M3 {
            listener(Event::notice(
                "the source's head is pruned, so most rows of a full one are zeros; --slim-head saves the space",
            ));
        }
        model.reform(options.form(slim_head))?;
        let adapters = options.loras.iter().map(|lora| Deltas::load(lora, &model)).collect::<Result<Vec<_>>>()?;
        for (adapter, lora) in adapters.iter().zip(&options.loras) {
            adapter.notices(lora, None).into_iter().for_each(|notice| listener(Event::notice(notice)));
        }
        let records = match &options.repeat {
            // An adapter's file may have another name by now.
            Some(repeat) => repeat.record.adapters.clone(),
            None => options.loras.iter().map(Lora::record).collect::<Result<_>>()?,
        };
        let merged = Vec::from_iter(adapters.iter().zip(records.clone()));
        let all_adapters = [inherited, records.clone()].concat();
        let keys = |tensors: &[PlannedTensor]| match is_copied {
            true => provenance::of_copy(&model, tensors),
            false => provenance::of_conversion(&model, tensors, &merged, &importance),
        };
        let plan_for = |spec: &Spec, listener: Listener| {
            Plan::new(options, spec, &model.design, all_adapters.clone(), &keys, listener)
        };
        let mut fitted_spec = None;
        if let Some(fit @ Fit { spec_file, .. }) = &options.fit {
            let parse = |text: &str| Spec::parse(files::name_of(spec_file).trim_end_matches(".toml"), text);
            let file_bytes = |text: &str| Ok(plan_for(&parse(text)?, &mut |_| ())?.bytes());
            let text = fitted_spec.insert(fit::choose(fit, options, &model, &importance, &file_bytes, listener)?);
            let is_free = !spec_file.exists() || files::read_text(spec_file).is_ok_and(|old| old == *text);
            ensure!(is_free, "{} exists, and may hold your edits; give another --fit-spec", spec_file.display());
            spec = parse(text)?;
        }
        let plan = match (&options.repeat, &variant) {
            (Some(repeat), _) => Plan::repeated(options, repeat, &model.design, all_adapters.clone(), &keys)?,
            (None, Some(name)) if is_copied => Plan::as_stored(options, name, &model, all_adapters.clone())?,
            (None, _) => plan_for(&spec, listener)?,
        };
        importance.check(&model, &Vec::from_iter(plan.tensors()), listener)?;
        let is_guided =
            plan.files.iter().any(|file| file.calibration.is_some() && file.calibration == importance.sha256);
        if importance.sha256.is_some() && !is_guided {
            let unused =
                format!("--imatrix changes nothing in {}, as it guides no tensor that is quantized here", plan.variant);
            listener(Event::notice(unused));
        }
        let mut record = Record::of_files(&plan.files, options.layout, slim_head);
        record.ensure_place(&options.out, &plan.variant.to_string())?;
        record.source_variant = variant;
        record.is_copy = is_copied;
        record.repositories = record::repositories(&options.sources, sources);
        record.importance = importance.sha256.clone().filter(|_| is_guided);
        record.adapters = records;
        let conversion = Self { options, adapters, importance, fitted_spec, model, plan, record };
        conversion.warn_of_requantizing(listener);
        Ok(conversion)
    }

    /// Puts its files into the record. A repeated conversion keeps the record that it has, if they agree with that.
    fn note_source(&mut self, sources: &[Local], hashes: &mut Hashes, listener: Listener) -> Result<()> {
        let Options { repeat, imatrix, loras, fit, .. } = self.options;
        let is_plain = imatrix.is_none() && loras.is_empty() && fit.is_none();
        let worthwhile = |bytes| match repeat {
            Some(repeat) => repeat.record.source_files.iter().any(|file| file.sha256.is_some()),
            None => !is_plain || bytes <= ALWAYS_HASHED,
        };
        self.record.source_files = hashes.describe(&self.model, sources, worthwhile, listener)?;
        if let Some(repeat) = repeat {
            repeat.record.ensure_source_is(&self.record.source_files, &self.plan.variant.to_string())?;
            self.record = repeat.record.clone();
        }
        Ok(())
    }

    fn warn_of_requantizing(&self, listener: Listener) {
        for file in &self.plan.files {
            let is_requantized = |tensor: &&PlannedTensor| {
                let is_adapted = self.adapters.iter().any(|it| it.delta(file.component, &tensor.name).is_some());
                let is_rounded_again =
                    |run: &Run| run.is_quantized() && (is_adapted || run.dtype() != Some(tensor.dtype));
                tensor.dtype.is_quantized()
                    && self.model.tensors[&file.component][&tensor.name].runs().iter().any(is_rounded_again)
            };
            if let count @ 1.. = file.tensors.iter().filter(is_requantized).count() {
                let source = files::name_of(&self.model.files[&file.component][0]);
                listener(Event::Warning(format!(
                    "{count} tensor(s) of {source} are quantized already and will be quantized again, so the errors \
                     add up; a 16-bit source gives a better {}",
                    file.name
                ).into()));
            }
        }
    }

    /// Names everything that a file's bytes depend on, so that an interrupted conversion's files can be trusted.
    fn key(&self, file: &PlannedFile) -> Result<String> {
        let mut inputs = format!("{} {}", env!("CARGO_PKG_VERSION"), files::sha256(&file.header));
        for path in self.model.files[&file.component].iter().chain(self.adapters.iter().map(|adapter| &adapter.path)) {
            let metadata = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
            let modified = metadata.modified()?.duration_since(UNIX_EPOCH).ok();
            inputs += &format!(" {:?} {} {modified:?}", path.canonicalize()?, metadata.len());
        }
        inputs.extend(self.adapters.iter().map(Deltas::settings));
        inputs.extend(self.importance.sha256.as_deref());
        Ok(files::sha256(inputs))
    }

    fn keys(&self) -> Result<Vec<String>> {
        self.plan.files.iter().map(|file| self.key(file)).collect()
    }

    fn finish(self, keys: &Keys, spec_file: Option<AtomicFile>, listener: Listener) -> Result<Report> {
        let staging = Staging::open(&self.options.out, &[keys.own, &keys.later].concat())?;
        let report = self.run(&staging, keys, listener);
        // After a full disk the finished files are worth keeping; after bad input they are not.
        let is_disk_fault = report.as_ref().is_err_and(|error| error.is::<std::io::Error>());
        if !(is_disk_fault && keys.own.iter().any(|key| staging.path(key).exists())) {
            staging.discard(if report.is_ok() { &keys.later } else { &[] });
        }
        if let (Ok(_), Some(mut file), Some(text)) = (&report, spec_file, &self.fitted_spec) {
            file.write_all(text.as_bytes()).context("cannot write the spec")?;
            file.commit()?;
        }
        report
    }

    fn run(&self, staging: &Staging, keys: &Keys, listener: Listener) -> Result<Report> {
        let out = &self.options.out;
        let publisher = match self.options.layout {
            Layout::M3 => Some(Publisher::new(out, &self.plan.variant, &self.model, listener)?),
            Layout::MinimaxMusic => minimaxmusic::ensure_names_are_free(out, &self.plan.files).map(|()| None)?,
        };
        let finished: Vec<_> = keys.own.iter().map(|key| staging.finished(key)).collect();
        let to_write = self.plan.files.iter().zip(&finished).filter(|(_, receipt)| receipt.is_none());
        let bytes: u64 = to_write.map(|(file, _)| file.len).sum();
        let importance = self.options.imatrix.as_deref();
        let copied_bytes = importance.and_then(|path| path.metadata().ok()).map_or(0, |file| file.len());
        files::ensure_space(out, bytes + copied_bytes, "give another --out")?;
        listener(Event::Begin { task: "Converting", bytes });

        let mut staged = Vec::new();
        for ((file, key), finished) in self.plan.files.iter().zip(keys.own).zip(finished) {
            let path = staging.path(key);
            let receipt = if let Some(receipt) = finished {
                // An earlier variant of this run leaves its file in staging if the package has it already.
                if !keys.earlier.contains(key) {
                    listener(Event::notice(format!("resuming: {} was finished before the interruption", file.name)));
                }
                receipt
            } else {
                let tensors = &self.model.tensors[&file.component];
                let receipt = encode::write_file(&path, file, tensors, &self.adapters, &self.importance, listener);
                tensors.values().flat_map(Rows::runs).try_for_each(Run::check)?;
                let receipt = receipt
                    .with_context(|| format!("converting {}", self.model.files[&file.component][0].display()))?;
                staging.record(key, &receipt)?;
                receipt
            };
            staged.push((file, path, receipt));
        }
        let outcomes = match publisher {
            Some(publisher) => publisher.publish(&staged, &self.plan.adapters, staging, listener)?,
            None => minimaxmusic::publish(out, &self.model.design, &staged)?,
        };
        self.record.write(out, &self.plan.variant.to_string(), importance)?;
        let names = staged.iter().zip(&outcomes).map(|((file, ..), outcome)| (file.component, outcome.name.clone()));
        let for_audiocpp = match self.plan.tensors().any(|tensor| tensor.dtype == m3_quant::DType::Q8R) {
            _ if self.options.layout != Layout::M3 => None,
            true => Some("audio.cpp does not read q8_r, so this variant is for m3 alone".into()),
            false => audiocpp::advice(&Vec::from_iter(names)),
        };
        let merged = |(index, adapter): (usize, &Deltas)| Merged {
            path: adapter.path.display().to_string(),
            tensors: adapter.tensors_changed(),
            delta_norm: staged.iter().map(|(.., receipt)| receipt.energy.deltas[index]).sum::<f64>().sqrt(),
        };
        let bytes = outcomes.iter().map(|outcome| outcome.bytes).sum();
        let files = staged.iter().zip(outcomes).map(|((file, _, receipt), outcome)| Written {
            component: file.component.name(),
            name: outcome.name,
            bytes: outcome.bytes,
            sha256: outcome.sha256,
            reused: outcome.is_reused,
            rms_error: receipt.energy.rms_errors(),
        });
        Ok(Report {
            name: self.plan.variant.to_string(),
            path: out.clone(),
            bytes,
            files: files.collect(),
            adapters: self.adapters.iter().enumerate().map(merged).collect(),
            calibration: self.plan.files.iter().find_map(|file| file.calibration.clone()),
            spec_file: self.options.fit.as_ref().map(|fit| fit.spec_file.display().to_string()),
            for_audiocpp,
        })
    }
}

/// A package's files could replace a source's own (`config.json`, `tokenizer/`, GGUFs), so they stay apart.
fn refuse_overlap(out: &Path, sources: &[Local], model: &Model) -> Result<()> {
    let Ok(real_out) = out.canonicalize() else { return Ok(()) };
    ensure!(real_out.is_dir(), "--out {} is a file; give a folder", out.display());
    let read = model.files.values().flatten().flat_map(|file| [file.clone(), file.canonicalize().unwrap_or_default()]);
    let folders = read.map(|file| files::folder_of(&file).to_owned());
    let overlaps = folders
        .chain(sources.iter().map(|source| source.path.clone()))
        .any(|folder| folder.canonicalize().is_ok_and(|real| real == real_out));
    ensure!(!overlaps, "--out {} holds the source; give another folder, so that nothing is overwritten", out.display());
    Ok(())
}

fn refuse_other_layout(Options { out, layout, .. }: &Options) -> Result<()> {
    let recorded = Record::names(out).into_iter().filter_map(|name| Some(Record::read(out, &name).ok()?.layout));
    let mut present = recorded.chain(Variant::names(out).first().map(|_| Layout::M3));
    ensure!(present.all(|it| it == *layout), "--out {} holds a package of another layout; give another", out.display());
    Ok(())
}
