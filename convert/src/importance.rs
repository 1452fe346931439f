//! Importance files: what `m3-run calibrate` measured of the inputs of each matrix.
//!
//! An error in a weight reaches the layer's output multiplied by its input. Version 1 has the inputs' mean squares, which
//! weigh a quantizer's errors. Version 2 has their [second moments](m3_quant::moments), which also let one error make up
//! for another. Version 3 may add each matrix's [cost](crate::sensitivity). `docs/dev/formats.md` describes them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use m3_files as files;
use m3_kernels::moments::{Names, Total};
use m3_model::source::Model;
use m3_model::{Component, Event, Listener, Weights};
use m3_quant::feedback::Factor;
use m3_quant::{Bytes, DType, Tensor, moments};
use rayon::prelude::*;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::plan::PlannedTensor;
use crate::sensitivity::Costs;

const VERSION_KEY: &str = "m3_importance";
const CURE: &str = "make one with `m3-run calibrate`";

/// The endings of the two tensors that go with each input's moments.
const SAMPLES: &str = ":samples";
const FIRST_ROW: &str = ":first_row";
/// The ending of a matrix's cost.
const COST: &str = ":cost";

/// No column counts for less than this share of the mean. An input that calibration never woke may wake in a song.
const FLOOR: f32 = 1e-3;

/// The bytes of an importance file with no costs, from what was summed while `weights` ran.
pub fn moments_file(totals: BTreeMap<Names, Total>, weights: &Weights) -> Result<Vec<u8>> {
    let mut vectors = BTreeMap::new();
    for (names, Total { samples, mut sums, .. }) in totals {
        let (component, tensor) = split(&names[0]).context("a matrix of no component")?;
        let name = names.join(",");
        sums.iter_mut().for_each(|sum| *sum /= samples as f32);
        vectors.insert(name.clone() + FIRST_ROW, weights.tensor(component, tensor)?.slice_rows(0..1).to_f32());
        vectors.insert(name.clone() + SAMPLES, vec![samples as f32]);
        vectors.insert(name, sums);
    }
    let mut views = Vec::new();
    for (name, values) in &vectors {
        ensure!(values.iter().all(|value| value.is_finite()), "the inputs of {name} are not finite");
        views.push((name.clone(), TensorView::new(Dtype::F32, vec![values.len()], bytemuck::cast_slice(values))?));
    }
    serialize(views)
}

/// The bytes of an importance `file` with some costs added.
pub fn with_costs(file: &[u8], costs: &Costs) -> Result<Vec<u8>> {
    let mut views = SafeTensors::deserialize(file)?.tensors();
    for (name, cost) in costs {
        ensure!(cost.is_finite(), "the cost of {name} is not finite");
        views.push((format!("{name}{COST}"), TensorView::new(Dtype::F32, vec![1], bytemuck::bytes_of(cost))?));
    }
    serialize(views)
}

fn serialize(views: Vec<(String, TensorView)>) -> Result<Vec<u8>> {
    Ok(safetensors::serialize(views, Some([(VERSION_KEY.into(), "3".into())].into()))?)
}

/// The parts of `component/tensor`.
pub fn split(name: &str) -> Option<(Component, &str)> {
    name.split_once('/').and_then(|(component, tensor)| Some((Component::from_name(component)?, tensor)))
}

/// What a file has for one matrix.
#[derive(Clone)]
enum Entry {
    /// With a mean of about 1.
    Columns(Vec<f32>),
    Moments {
        /// They stay in their file until they are needed.
        means: Tensor,
        samples: f64,
        columns: usize,
    },
}

/// How to round one matrix.
pub enum Guide {
    Plain,
    Weighted(Vec<f32>),
    Feedback(Vec<Factor>),
}

impl Guide {
    pub fn encode(&self, dtype: DType, shape: &[usize], values: &[f32]) -> Tensor {
        match self {
            Self::Plain => Tensor::encode(dtype, shape, values),
            Self::Weighted(columns) => Tensor::encode_weighted(dtype, shape, values, Some(columns)),
            Self::Feedback(factors) => {
                let mut bytes = vec![0; dtype.row_bytes(values.len())];
                dtype.quantize_with_feedback(values, factors, &mut bytes);
                Tensor::from_bytes(dtype, shape, bytes).expect("as many bytes as the shape needs")
            }
        }
    }

    /// The mean square of the outputs that some `rows` would give, up to a factor that is the same for all rows.
    pub fn energy(&self, rows: &[f32]) -> f64 {
        let weighted = |columns: &[f32]| {
            let terms = rows.iter().zip(columns.iter().cycle());
            terms.map(|(&value, &weight)| f64::from(weight) * f64::from(value).powi(2)).sum()
        };
        match self {
            Self::Plain => weighted(&[1.0]),
            Self::Weighted(columns) => weighted(columns),
            Self::Feedback(factors) => {
                let rows = rows.chunks(factors.iter().map(Factor::columns).sum());
                rows.flat_map(|row| row.chunks(moments::RUN).zip(factors)).map(|(run, factor)| factor.energy(run)).sum()
            }
        }
    }
}

/// A file's entries, by `component/tensor`. The default has none.
#[derive(Default)]
pub struct Importance {
    entries: BTreeMap<String, Entry>,
    /// Of some of the matrices that were measured, to tell their model by.
    first_rows: BTreeMap<String, Vec<f32>>,
    pub(crate) costs: Costs,
    /// Of the file.
    pub sha256: Option<String>,
}

impl Importance {
    /// Whether a file says that it is one.
    pub(crate) fn is_at(path: &Path) -> bool {
        let keys = |bytes: Bytes| SafeTensors::read_metadata(&bytes).ok()?.1.metadata().clone();
        path.is_file() && Bytes::map(path).ok().and_then(keys).is_some_and(|keys| keys.contains_key(VERSION_KEY))
    }

    pub fn open(path: &Path) -> Result<Self> {
        let bytes = Bytes::map(path)?;
        let importance = Self::parse(&bytes);
        bytes.release();
        importance
    }

    pub fn parse(bytes: &Bytes) -> Result<Self> {
        ensure!(!bytes.is_empty(), "it is empty; {CURE}");
        files::refuse_placeholder(bytes)?;
        ensure!(!bytes.starts_with(b"GGUF"), "it is a GGUF, as llama.cpp's importance files are; {CURE}");
        let not_whole = || format!("it is not a whole importance file; {CURE}");
        let (header_len, header) = SafeTensors::read_metadata(bytes).with_context(not_whole)?;
        let has_moments = match header.metadata().as_ref().and_then(|keys| keys.get(VERSION_KEY)).map(String::as_str) {
            None => bail!("it is not an importance file; {CURE}"),
            Some("1") => false,
            Some("2" | "3") => true,
            Some(version) => bail!("its version is {version}, and this m3 reads 1 to 3; update m3"),
        };
        let vector = |name: &str| {
            let info = header.info(name).with_context(|| format!("it has no {name}; {CURE}"))?;
            let is_vector = info.dtype == Dtype::F32 && info.shape.len() == 1 && info.shape[0] > 0;
            ensure!(is_vector, "{name} is not a vector of F32; {CURE}");
            let (start, end) = info.data_offsets;
            let data = bytes.slice(size_of::<u64>() + header_len + start, end - start).with_context(not_whole)?;
            Tensor::from_bytes(DType::F32, &info.shape, data)
        };
        let mut importance = Self { sha256: Some(files::sha256(&bytes[..])), ..Self::default() };
        for name in header.offset_keys().iter().filter(|name| !name.ends_with(SAMPLES) && !name.ends_with(FIRST_ROW)) {
            let tensor = vector(name)?;
            let values = tensor.to_f32();
            tensor.release();
            if let Some(matrix) = name.strip_suffix(COST) {
                ensure!(matches!(values[..], [0.0..f32::INFINITY]), "{name} is not one number from 0 up; {CURE}");
                importance.costs.insert(matrix.into(), values[0]);
                continue;
            }
            let squares = if has_moments { moments::diagonal(&values).collect() } else { values.clone() };
            let is_valid = values.iter().all(|value| value.is_finite()) && squares.iter().all(|&square| square >= 0.0);
            ensure!(is_valid, "{name} has a value that is negative or not finite; {CURE}");
            let entry = if has_moments {
                let (columns, samples) = (squares.len(), vector(&format!("{name}{SAMPLES}"))?.to_f32()[0].into());
                ensure!(values.len() == moments::len(columns), "{name} is not the moments of any width; {CURE}");
                ensure!(
                    moments::runs(&values).all(is_possible),
                    "it is damaged: no inputs have the moments of {name}; {CURE}"
                );
                let first = name.split(',').next().unwrap_or(name);
                importance.first_rows.insert(first.into(), vector(&format!("{name}{FIRST_ROW}"))?.to_f32());
                Entry::Moments { means: tensor, samples, columns }
            } else {
                let mean = values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64;
                let relative = |value: f32| if mean > 0.0 { (f64::from(value) / mean) as f32 } else { 1.0 };
                Entry::Columns(values.into_iter().map(|value| relative(value).max(FLOOR)).collect())
            };
            importance.entries.extend(name.split(',').map(|name| (name.into(), entry.clone())));
        }
        Ok(importance)
    }

    /// Each name, with its number of inputs.
    pub(crate) fn matrices(&self) -> impl Iterator<Item = (&str, usize)> {
        self.entries.iter().map(|(name, entry)| match entry {
            Entry::Columns(columns) => (name.as_str(), columns.len()),
            Entry::Moments { columns, .. } => (name.as_str(), *columns),
        })
    }

    pub fn guides(&self, tensor: &PlannedTensor) -> bool {
        self.entries.contains_key(&key(tensor)) && tensor.dtype.is_quantized() && tensor.dtype != DType::Q8R
    }

    /// For a tensor in its planned type, or in any other of ggml's if that is quantized.
    pub fn guide(&self, tensor: &PlannedTensor) -> Result<Guide> {
        if self.guides(tensor) { self.guide_for(&key(tensor)) } else { Ok(Guide::Plain) }
    }

    pub fn guide_for(&self, name: &str) -> Result<Guide> {
        Ok(match self.entries.get(name) {
            None => Guide::Plain,
            Some(Entry::Columns(columns)) => Guide::Weighted(columns.clone()),
            Some(Entry::Moments { means, samples, .. }) => {
                let values = means.to_f32();
                means.check()?;
                means.release();
                let runs = Vec::from_iter(moments::runs(&values));
                let factors: Option<_> = runs.into_par_iter().map(|run| Factor::new(run, *samples)).collect();
                let damaged = || format!("--imatrix is damaged: no inputs have its moments for {name}; {CURE}");
                Guide::Feedback(factors.with_context(damaged)?)
            }
        })
    }

    /// Fails unless every entry is of a matrix of this model.
    pub fn check(&self, model: &Model, tensors: &[&PlannedTensor], listener: Listener) -> Result<()> {
        let shapes: BTreeMap<_, _> = tensors.iter().map(|tensor| (key(tensor), &tensor.shape)).collect();
        for (name, columns) in self.matrices() {
            ensure!(
                shapes.get(name).is_some_and(|shape| shape.get(1) == Some(&columns)),
                "--imatrix was measured on another model: this one has no {name} with {columns} inputs; calibrate on this one"
            );
        }
        self.check_weights(model)?;

        let (mut missing, mut scant) = (0, 0);
        for tensor in tensors.iter().filter(|tensor| self.sha256.is_some() && tensor.dtype.is_quantized()) {
            match self.entries.get(&key(tensor)) {
                None => missing += 1,
                Some(Entry::Moments { samples, .. }) if *samples < moments::RUN as f64 => scant += 1,
                Some(_) => {}
            }
        }
        if missing > 0 {
            listener(Event::notice(format!(
                "--imatrix has nothing for {missing} tensor(s), whose columns count alike"
            )));
        }
        if scant > 0 {
            listener(Event::notice(format!(
                "--imatrix saw under {} inputs of {scant} tensor(s), so they gain little; calibrate on more",
                moments::RUN
            )));
        }
        Ok(())
    }

    /// Quantizing, an adapter or a fine-tune leaves a row pointing much the same way, and other training does not.
    fn check_weights(&self, model: &Model) -> Result<()> {
        let mut votes = BTreeMap::new();
        for ((component, tensor), measured) in self.first_rows.iter().filter_map(|it| Some((split(it.0)?, it.1))) {
            let rows = &model.tensors[&component][tensor];
            let mut own = vec![0.0; rows.width()];
            rows.runs()[0].slice(0..1).decode(&mut own);
            let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
            let differs = dot(&own, measured) < 0.5 * (dot(&own, &own) * dot(measured, measured)).sqrt();
            *votes.entry(component).or_insert(0) += if differs { -1 } else { 1 };
        }
        match votes.into_iter().find(|&(_, votes)| votes < 0) {
            None => Ok(()),
            Some((component, _)) => {
                bail!(
                    "--imatrix was measured on another model: its {component} had other weights; calibrate on this one"
                )
            }
        }
    }
}

/// No product may exceed what its two squares allow, but for rounding. That finds nearly all damage before any work.
fn is_possible(run: &[f32]) -> bool {
    let sizes = Vec::from_iter(moments::diagonal(run).map(f32::sqrt));
    let line = |(i, size): (usize, &f32)| {
        run[moments::triangle(i)..].iter().zip(&sizes[..i]).all(|(it, other)| it.abs() <= 1.05 * size * other + 1e-15)
    };
    sizes.iter().enumerate().all(line)
}

pub(crate) fn key(tensor: &PlannedTensor) -> String {
    format!("{}/{}", tensor.component, tensor.name)
}
