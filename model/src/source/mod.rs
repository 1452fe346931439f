//! From the files that a user has to one checked model, whatever their layouts.

mod configs;
mod discover;
mod fp8;
pub mod higgs;
mod hot_step;
mod int8;
mod layout;
mod marker;
pub mod names;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use m3_files as files;
use m3_quant::Tensor;

pub use self::configs::{count, dim};
pub use self::discover::{Found, has_weight_extension};
pub use self::layout::{Layout, Source, Tensors};
use crate::container::Format;
use crate::design::higgs::Higgs;
use crate::design::{Design, Music3};
use crate::inventory::{EMBEDDING, Form, HEAD};
use crate::rows::{Rows, Run};
use crate::tokenizer::Tokenizer;
use crate::{Component, Configs, Event, Family, Listener};

/// The source of each of a family's components.
pub type Selection<'a> = BTreeMap<Component, &'a Source>;

impl Found {
    /// The sources of a component, best first: named files, then anything but our own output, then the most precise.
    pub fn ranked(&self, component: Component) -> Vec<&Source> {
        let mut offers: Vec<_> =
            self.sources.iter().filter(|(source, _)| source.components.contains_key(&component)).collect();
        offers.sort_by_cached_key(|(source, is_named)| {
            let is_stray = component == Component::LanguageModel && !source.could_be_music();
            (!is_named, is_stray, source.layout == Layout::M3, Reverse(source.precision()), source.layout)
        });
        offers.into_iter().map(|(source, _)| source).collect()
    }

    /// Picks a source for each component with `pick`, which is given at least one, best first.
    pub fn select_by<'a>(
        &'a self,
        mut pick: impl FnMut(Component, &[&'a Source]) -> &'a Source,
    ) -> Result<Selection<'a>> {
        let offers = Vec::from_iter(self.family().components().iter().map(|&part| (part, self.ranked(part))));
        let missing: Vec<_> =
            offers.iter().filter(|(_, offers)| offers.is_empty()).map(|(component, _)| component.name()).collect();
        if !missing.is_empty() {
            let reasons: String =
                self.broken.iter().chain(&self.foreign).take(5).map(|error| format!("\n  {error:#}")).collect();
            let cure = match self.family() {
                Family::Music3 => "; give a diffusers folder, or Comfy-Org's text encoder, DiT and DAV files together",
                Family::Higgs => "; give the folder of the whole checkpoint, or of the whole package",
            };
            bail!(
                "found no usable {}{}",
                missing.join(", "),
                if reasons.is_empty() { cure.into() } else { format!(":{reasons}") }
            );
        }
        Ok(offers.into_iter().map(|(component, offers)| (component, pick(component, &offers))).collect())
    }

    /// The model made of the best source of each component.
    pub fn best_model(&self, listener: Listener) -> Result<Model> {
        let selection = self.select_by(|component, offers| {
            if let [best, others @ ..] = offers
                && !others.is_empty()
            {
                let label = |source: &&Source| format!("{} ({})", source.container.path.display(), source.main_type());
                let others: Vec<_> = others.iter().map(label).collect();
                listener(Event::notice(format!("{component}: taking {}, not {}", label(best), others.join(" or "))));
            }
            offers[0]
        })?;
        for error in &self.broken {
            listener(Event::notice(format!("skipped a file: {error:#}")));
        }
        Model::assemble(selection, &self.tokenizers, listener)
    }
}

impl Source {
    /// It lies beside a GGUF, and above the folder of a checkpoint's component.
    fn licence(&self, listener: Listener) -> Option<String> {
        let folders = if matches!(self.container.format, Format::Gguf(_)) { &[""][..] } else { &["", "../"] };
        let names = folders.iter().flat_map(|folder| ["", ".md", ".txt"].map(|end| format!("{folder}LICENSE{end}")));
        let text = files::read_text(&names.into_iter().find_map(|name| self.beside(&name))?);
        text.map_err(|error| listener(Event::notice(format!("leaving out the licence: {error:#}")))).ok()
    }

    /// Any Qwen3 has the language model's tensor names, and a ComfyUI folder often holds one. Such files have no head,
    /// or no room for semantic codes after Qwen's own tokens.
    fn could_be_music(&self) -> bool {
        const QWEN3_VOCAB_SIZE: usize = 151_936;
        self.components[&Component::LanguageModel].get(HEAD).is_some_and(|head| head.len() != QWEN3_VOCAB_SIZE)
    }
}

/// Exactly the tensors that a design implies.
pub struct Model {
    pub design: Design,
    pub tensors: BTreeMap<Component, Tensors>,
    /// The files that each component is read from.
    pub files: BTreeMap<Component, Vec<PathBuf>>,
}

impl Model {
    /// `spare_tokenizers` are tried if the language model comes without one.
    pub fn assemble(selection: Selection, spare_tokenizers: &[PathBuf], listener: Listener) -> Result<Self> {
        let own = |(&component, source): (&Component, &&Source)| (component, source.components[&component].clone());
        let mut tensors = selection.iter().map(own).collect();
        let design = match selection[&Component::LanguageModel].family {
            Family::Music3 => Design::Music3(Self::music3(&selection, &mut tensors, spare_tokenizers, listener)?),
            Family::Higgs => Design::Higgs(Higgs::read(&selection, listener)?),
        };
        for (component, expected) in design.inventory() {
            conform(tensors.entry(component).or_default(), expected)
                .with_context(|| format!("in {}", selection[&component].container.path.display()))?;
        }
        let files = selection.iter().map(|(&component, source)| (component, source.container.files.clone())).collect();
        Ok(Self { design, tensors, files })
    }

    fn music3(
        selection: &Selection,
        tensors: &mut BTreeMap<Component, Tensors>,
        spare_tokenizers: &[PathBuf],
        listener: Listener,
    ) -> Result<Music3> {
        let source = |component: Component| selection[&component];
        let language_model = source(Component::LanguageModel);
        let tokenizer = match language_model.tokenizer()? {
            Some(tokenizer) => tokenizer,
            None => spare_tokenizer(spare_tokenizers)
                .with_context(|| format!("{} has no tokenizer with it", language_model.container.path.display()))?,
        };
        let configs = Configs::from_json(|component| source(component).config(component, &tokenizer, listener))?;
        let lm = &configs.language_model;
        ensure!(
            tokenizer.first_code + lm.semantic_vocab_size <= lm.vocab_size,
            "{}: {} tokens and {} semantic codes exceed its vocab_size of {}, so it is not Music 3's",
            language_model.container.path.display(),
            tokenizer.first_code,
            lm.semantic_vocab_size,
            lm.vocab_size
        );

        if let Some(codes) = language_model.pruned_codes {
            let embedding = tensors.get_mut(&Component::LanguageModel).and_then(|tensors| tensors.get_mut(EMBEDDING));
            let embedding = embedding.expect("a pruned source has an embedding");
            let (path, text_rows) = (language_model.container.path.display(), embedding.len() - codes);
            ensure!(
                text_rows == tokenizer.first_code,
                "{path} embeds {text_rows} tokens, but its tokenizer has {}",
                tokenizer.first_code
            );
            *embedding = embedding.clone().padded(lm.vocab_size);
        }
        let form = Form {
            slim_head: tensors[&Component::LanguageModel]
                .get(HEAD)
                .is_some_and(|head| head.len() == lm.semantic_vocab_size + 1),
            folded_vocoder: tensors[&Component::Vocoder].contains_key("conv_in.weight"),
        };
        Ok(Music3 { configs, tokenizer, form, licence: language_model.licence(listener) })
    }

    /// The head's rows for the semantic codes, and then its row for stop.
    pub fn slim_head(&self) -> Result<Rows> {
        let Music3 { configs, tokenizer, form, .. } =
            self.design.music3().context("only Music 3 has a head to slim")?;
        let head = &self.tensors[&Component::LanguageModel][HEAD];
        if form.slim_head {
            return Ok(head.clone());
        }
        let Tokenizer { stop, first_code, .. } = *tokenizer;
        let codes = first_code..first_code + configs.language_model.semantic_vocab_size;
        head.slice(codes).then(head.slice(stop..stop + 1))
    }

    /// Brings Music 3's head and vocoder to another form.
    pub fn reform(&mut self, wanted @ Form { slim_head, .. }: Form) -> Result<()> {
        let head = self.slim_head();
        let Design::Music3(Music3 { configs, tokenizer, form, .. }) = &mut self.design else { return Ok(()) };
        if slim_head != form.slim_head {
            let mut head = head?;
            if !slim_head {
                let (codes, stop) = (head.slice(0..head.len() - 1), head.slice(head.len() - 1..head.len()));
                let tokens = head.slice(0..0).padded(tokenizer.stop).then(stop)?.padded(tokenizer.first_code);
                head = tokens.then(codes)?.padded(configs.language_model.vocab_size);
            }
            self.tensors.entry(Component::LanguageModel).or_default().insert(HEAD.into(), head);
        }
        let vocoder = self.tensors.entry(Component::Vocoder).or_default();
        for (name, weight) in vocoder.clone().into_iter().filter(|_| form.folded_vocoder != wanted.folded_vocoder) {
            if let Some(plain) = name.strip_suffix("_v") {
                let gains = vocoder.remove(&format!("{plain}_g")).expect("the inventory has both");
                vocoder.remove(&name);
                vocoder.insert(plain.into(), fold(&gains, &weight));
            } else if name.ends_with(".weight") && name != "dec_in_proj.weight" {
                let (gains, directions) = unfold(&weight);
                vocoder.remove(&name);
                vocoder.extend([(format!("{name}_g"), gains), (format!("{name}_v"), directions)]);
            }
        }
        *form = wanted;
        Ok(())
    }
}

/// The first of `paths` that is Music 3's tokenizer.
fn spare_tokenizer(paths: &[PathBuf]) -> Result<Tokenizer> {
    let mut failure = anyhow!("download tokenizer/tokenizer.json too, or name that file as another source");
    for path in paths {
        match Tokenizer::read(path) {
            Ok(tokenizer) => return Ok(tokenizer),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// Checks that the tensors are exactly the `expected` ones, and restores dimensions of 1 that a GGUF dropped.
fn conform(tensors: &mut Tensors, expected: Vec<(String, Vec<usize>)>) -> Result<()> {
    let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&dim| dim != 1).collect::<Vec<_>>();
    let mut checked = Tensors::new();
    for (name, shape) in expected {
        let rows = tensors.remove(&name);
        let rows =
            rows.with_context(|| format!("the tensor {name} is missing; if there are shards, one may be too"))?;
        let rows = match rows.stored() {
            _ if rows.shape() == shape => rows,
            Some(tensor) if !tensor.dtype().is_quantized() && squeezed(rows.shape()) == squeezed(&shape) => {
                tensor.reshape(&shape).into()
            }
            _ => bail!("{name} has shape {:?}, but the config implies {shape:?}", rows.shape()),
        };
        checked.insert(name, rows);
    }
    if let Some(name) = tensors.keys().next() {
        bail!("the config has no place for the tensor {name}");
    }
    *tensors = checked;
    Ok(())
}

/// A `g` and a `v` whose weight norm, `g * v / |v|` for each row, is `weight`.
fn unfold(weight: &Rows) -> (Rows, Rows) {
    let (mut gains, mut directions) = (Vec::new(), Vec::new());
    let mut values = vec![0.0; weight.width()];
    for run in weight.runs() {
        for row in (0..run.rows()).map(|row| run.slice(row..row + 1)) {
            row.decode(&mut values);
            let norm = values.iter().map(|&value| f64::from(value) * f64::from(value)).sum::<f64>().sqrt();
            gains.push(norm as f32);
            // A row of zeros has no direction, and as `v` would give 0 / 0.
            let any_direction = || Run::Stored(Tensor::from_f32(&[1, values.len()], &vec![1.0; values.len()]));
            directions.push(if norm < 1e-18 { any_direction() } else { row });
        }
    }
    (Tensor::from_f32(&[weight.len(), 1, 1], &gains).into(), Rows::new(&weight.shape()[1..], directions))
}

/// The reverse of [`unfold`].
fn fold(gains: &Rows, directions: &Rows) -> Rows {
    let [gains, mut values] = [gains, directions].map(|rows| {
        Vec::from_iter(rows.runs().iter().flat_map(|run| {
            let mut values = vec![0.0; run.rows() * rows.width()];
            run.decode(&mut values);
            values
        }))
    });
    for (row, gain) in values.chunks_mut(directions.width()).zip(gains) {
        let norm = row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        row.iter_mut().for_each(|value| *value = (f64::from(*value) * f64::from(gain) / norm) as f32);
    }
    Tensor::from_f32(directions.shape(), &values).into()
}
