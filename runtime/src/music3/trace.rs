//! Traces: the values at every seam of one run, as safetensors, to compare with the reference pipeline's.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::windows::MAX_FRAMES;

/// A tensor of 32-bit words.
#[derive(Debug)]
pub struct Seam {
    pub integer: bool,
    pub shape: Vec<usize>,
    pub words: Vec<u32>,
}

impl Seam {
    pub fn floats(&self) -> &[f32] {
        bytemuck::cast_slice(&self.words)
    }
}

#[derive(Debug, Default)]
pub struct Trace {
    pub seams: BTreeMap<String, Seam>,
}

impl Trace {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path)?;
        let file = SafeTensors::deserialize(&bytes).context("it is not a whole safetensors file")?;
        let seams = file.iter().map(|(name, tensor)| {
            ensure!(matches!(tensor.dtype(), Dtype::I32 | Dtype::F32), "{name} is neither I32 nor F32");
            let (integer, shape) = (tensor.dtype() == Dtype::I32, tensor.shape().to_vec());
            Ok((name.to_owned(), Seam { integer, shape, words: bytemuck::pod_collect_to_vec(tensor.data()) }))
        });
        Ok(Self { seams: seams.collect::<Result<_>>()? })
    }

    /// A trace that forces these codes, and nothing else.
    pub fn of_codes(steps: &[Vec<u32>]) -> Result<Self> {
        let is_even = steps.iter().all(|codes| !codes.is_empty() && codes.len() == steps[0].len());
        ensure!(is_even, "its steps differ in their number of codes");
        let mut trace = Self::default();
        steps.iter().for_each(|codes| trace.append_integers("codes", codes));
        Ok(trace)
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Self::serialize(self.seams.iter().map(|(name, seam)| (name.clone(), seam)))
    }

    /// The bytes of a trace of these seams.
    pub fn serialize<'a>(seams: impl Iterator<Item = (String, &'a Seam)>) -> Result<Vec<u8>> {
        let views = seams.map(|(name, seam)| {
            let dtype = if seam.integer { Dtype::I32 } else { Dtype::F32 };
            Ok((name, TensorView::new(dtype, seam.shape.clone(), bytemuck::cast_slice(&seam.words))?))
        });
        Ok(safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?)
    }

    /// Adds rows of `row_shape` to a tensor.
    fn append<T: Pod>(&mut self, name: &str, integer: bool, row_shape: &[usize], values: &[T]) {
        let empty = || Seam { integer, shape: [&[0], row_shape].concat(), words: Vec::new() };
        let seam = self.seams.entry(name.to_owned()).or_insert_with(empty);
        seam.shape[0] += values.len() / row_shape.iter().product::<usize>();
        seam.words.extend(bytemuck::cast_slice(values));
    }

    pub(crate) fn append_integers(&mut self, name: &str, row: &[u32]) {
        self.append(name, true, &[row.len()], row);
    }

    pub(crate) fn append_floats(&mut self, name: &str, row_shape: &[usize], values: &[f32]) {
        self.append(name, false, row_shape, values);
    }

    /// Stores a signal `[time, channels]` as the reference has it, `[channels, time]`.
    pub(crate) fn set_signal(&mut self, name: &str, channels: usize, values: &[f32]) {
        self.append_floats(name, &[values.len() / channels], &transpose(values, channels));
    }

    /// The codes of each step, to force.
    pub fn codes(&self) -> Result<Vec<Vec<u32>>> {
        let codes = self.seams.get("codes").context("the trace has no `codes`")?;
        let fits = codes.integer && matches!(codes.shape[..], [steps, (1..)] if (2..=MAX_FRAMES + 1).contains(&steps));
        ensure!(fits, "the trace's `codes` must be I32 [steps, codebooks], with 2 to {} steps", MAX_FRAMES + 1);
        Ok(codes.words.chunks(codes.shape[1]).map(<[u32]>::to_vec).collect())
    }

    /// A window's noise, `[latents, channels]`, to force. A trace of codes alone leaves it to the seed.
    pub(crate) fn noise(&self, window: usize, latents: usize, channels: usize) -> Result<Option<Vec<f32>>> {
        if self.seams.keys().eq(["codes"]) {
            return Ok(None);
        }
        let noise = self.seams.get(&format!("noise.{window}"));
        let noise = noise.filter(|noise| !noise.integer && noise.shape == [channels, latents]).with_context(|| {
            format!(
                "the trace has no F32 `noise.{window}` of [{channels}, {latents}]; was it made with this hop and model?"
            )
        })?;
        Ok(Some(transpose(noise.floats(), latents)))
    }
}

fn transpose(values: &[f32], cols: usize) -> Vec<f32> {
    (0..cols).flat_map(|col| values.iter().skip(col).step_by(cols)).copied().collect()
}
