//! Where the rows of a delta go in the model.

use anyhow::{Context, Result};

use super::Base;
use super::keys::Parameter;
use super::parts::Parts;
use crate::Component;
use crate::inventory::HEAD;

pub struct Place {
    /// The rows and columns that the delta must have.
    pub shape: [usize; 2],
    /// Each tensor that it changes, with the delta's row for that tensor's row 0.
    pub tensors: Vec<(String, usize)>,
    /// See [`Delta`](super::Delta).
    pub stray_row: Option<[usize; 2]>,
}

impl Place {
    /// For a `parameter` of the module that covers `weights`. With `gate_first`, the delta has the halves of the DiT's
    /// `ff_in` the other way round.
    pub fn find(
        model: &Base,
        component: Component,
        weights: &[String],
        parameter: Parameter,
        parts: &Parts,
        gate_first: bool,
    ) -> Result<Self> {
        let mut place = Self { shape: [0, 0], tensors: Vec::new(), stray_row: None };
        for weight in weights {
            let module = weight.trim_end_matches(".weight");
            let name = if parameter == Parameter::Bias { format!("{module}.bias") } else { weight.clone() };
            let &[rows, width] = model.shapes[&component].get(&*name).with_context(|| {
                let keys = Vec::from_iter(parts.0.values().map(|part| part.key)).join(", ");
                format!("{keys} changes a bias, but the model's {module} has none; use an adapter made for this model")
            })?;
            let is_swapped = gate_first && module.ends_with("ff_in");
            place.tensors.push((name, place.shape[0] + if is_swapped { rows / 2 } else { 0 }));
            place.shape = [place.shape[0] + rows, width];
        }
        // An adapter is trained on the full head.
        if weights == [HEAD] && model.has_slim_head() {
            place.stray_row = Some([place.shape[0] - 1, model.stop]);
            place.shape[0] = model.configs.language_model.vocab_size;
            place.tensors[0].1 = model.first_code;
        }
        Ok(place)
    }
}
