//! What each matrix costs in a narrow type, measured by running the model with one group of them rounded at a time.
//!
//! Small errors add up, so a mix of types costs about the sum of its matrices' costs.

use std::collections::BTreeMap;

use anyhow::Result;
use m3_model::inventory::group_of;
use m3_quant::{DType, Tensor};
use rayon::prelude::*;

use crate::importance::{Guide, Importance, split};
use crate::spec::Spec;

/// The type whose cost is measured.
pub const TRIAL: DType = DType::Q4_0;

/// A trial magnifies the rounding errors by this. At their true size, a GPU's own rounding would drown one group's.
const GAIN: f32 = 4.0;

/// Neighbouring layers are tried together, in at most so many bands, to keep the trials few.
const MOST_BANDS: usize = 12;

const ROWS_AT_ONCE: usize = 32;

/// By `component/tensor`.
pub type Costs = BTreeMap<String, f32>;

/// A name with `*` for its layer, and that layer.
pub fn role_and_layer(name: &str) -> (String, usize) {
    let role = group_of(name);
    let index = role.split('.').zip(name.split('.')).find(|(part, _)| *part == "*");
    let layer = index.and_then(|(_, index)| index.parse().ok()).unwrap_or(0);
    (role, layer)
}

/// The matrices of one role in one band of layers, for all that were calibrated and whose type a budget may choose.
pub fn groups(importance: &Importance) -> Result<Vec<Vec<&str>>> {
    let base = Spec::parse("trial", "version = 1\ninherits = \"base\"")?;
    let mut roles = BTreeMap::<String, BTreeMap<usize, &str>>::new();
    for (name, columns) in importance.matrices() {
        let is_free = split(name).is_some_and(|(component, tensor)| !base.has_rule_for(component, tensor));
        if is_free && columns.is_multiple_of(TRIAL.block_len()) {
            let (role, layer) = role_and_layer(name);
            roles.entry(role).or_default().insert(layer, name);
        }
    }
    let bands = |layers: BTreeMap<usize, _>| {
        let names = Vec::from_iter(layers.into_values());
        Vec::from_iter(names.chunks(names.len().div_ceil(MOST_BANDS)).map(<[_]>::to_vec))
    };
    Ok(roles.into_values().flat_map(bands).collect())
}

/// `loss` runs the model with some stand-ins for its matrices, and gives how far that is from the model as it was.
pub fn measure(
    importance: &Importance,
    matrix: impl Fn(&str) -> Result<Tensor>,
    mut loss: impl FnMut(Vec<(&str, Tensor)>) -> Result<f64>,
) -> Result<Costs> {
    let mut costs = Costs::new();
    for group in groups(importance)? {
        let stand_ins = group.iter().map(|&name| Ok((name, disturb(&matrix(name)?, &importance.guide_for(name)?)?)));
        let share = loss(stand_ins.collect::<Result<_>>()?)? as f32 / GAIN.powi(2) / group.len() as f32;
        costs.extend(group.into_iter().map(|name| (name.into(), share)));
    }
    Ok(costs)
}

/// It keeps its type, so the model needs the same memory and kernels as before.
fn disturb(matrix: &Tensor, guide: &Guide) -> Result<Tensor> {
    let (dtype, shape) = (matrix.dtype(), matrix.shape());
    let mut bytes = vec![0; matrix.bytes().len()];
    bytes.par_chunks_mut(ROWS_AT_ONCE * dtype.row_bytes(shape[1])).enumerate().for_each(|(index, bytes)| {
        let rows = matrix.slice_rows(index * ROWS_AT_ONCE..shape[0].min((index + 1) * ROWS_AT_ONCE));
        let mut values = rows.to_f32();
        let rounded = guide.encode(TRIAL, rows.shape(), &values).to_f32();
        values.iter_mut().zip(rounded).for_each(|(value, rounded)| *value += GAIN * (rounded - *value));
        dtype.quantize(&values, None, bytes);
    });
    Tensor::from_bytes(dtype, shape, bytes)
}
