//! `--fit`: the types with the least error that a memory budget allows, written as a spec.
//!
//! A matrix's error is the noise that quantizing adds to its output, as a share of that output, for the inputs that
//! calibration saw. A network's error is the mean over its matrices, and the three networks count alike.
//! So a matrix of the shallow depth decoder counts for more than one of the language model.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use m3_files::size;
use m3_kernels::cuda;
use m3_kernels::resource::Resource;
use m3_model::Component;
use m3_model::rows::Run;
use m3_model::source::Model;
use m3_quant::DType;
use m3_runtime::arithmetic::DitArithmetic;
use m3_runtime::estimate;
use rayon::prelude::*;

use crate::Options;
use crate::importance::{Guide, Importance};
use crate::plan::{PlannedTensor, assign_types, device_bytes};
use crate::spec::Spec;

const CANDIDATES: [DType; 7] = [DType::Q4_0, DType::Q4K, DType::Q5_0, DType::Q5K, DType::Q6K, DType::Q8_0, DType::F16];

/// The rows of a matrix on which each type is tried, spread evenly.
const SAMPLED_ROWS: usize = 16;

/// A budget of device memory.
#[derive(Clone, Debug)]
pub struct Fit {
    pub bytes: u64,
    /// The length of song that must fit.
    pub seconds: f64,
    /// Where to write the spec. Its stem names the variant.
    pub spec_file: PathBuf,
}

/// One way to store a tensor.
#[derive(Clone, Copy, Debug)]
struct Offer {
    dtype: DType,
    bytes: usize,
    error: f64,
}

/// The text of the spec.
pub fn choose(fit: &Fit, options: &Options, model: &Model, importance: &Importance) -> Result<String> {
    let narrowest = Spec::load(&Options { spec: "q4_0".into(), depth_type: Some(DType::Q4_0), ..options.clone() })?;
    let mut tensors = assign_types(model.design.inventory(), &narrowest, &mut |_| {})?;
    importance.check(model, &Vec::from_iter(&tensors), &mut |_| {})?;
    let seconds = fit.seconds;
    let mut usage = estimate::Usage { seconds, ..Default::default() };
    // In int8, as a card runs it by default, the DiT takes more than its narrowest types do.
    let int8 = device_bytes(&model.design, &tensors, usage)? <= fit.bytes;
    if !int8 {
        usage.dit_arithmetic = DitArithmetic::Stored;
    }
    let least = device_bytes(&model.design, &tensors, usage)?;
    ensure!(
        least <= fit.bytes,
        "--fit {} is too little: with the narrowest types, a {seconds} s song takes {}; give more or a shorter \
         --fit-duration, or use `--spec q4_0-depth-q4_k`, which m3-run loads one half at a time on a small card",
        size(fit.bytes),
        size(least)
    );

    // What a rule decides stays as it is.
    let is_free =
        |tensor: &PlannedTensor| tensor.dtype.is_quantized() && !narrowest.has_rule_for(tensor.component, &tensor.name);
    let (places, free): (Vec<_>, Vec<_>) = tensors.iter().enumerate().filter(|(_, tensor)| is_free(tensor)).unzip();
    let card = cuda::on_paper();
    let offers_for = |tensor: &&PlannedTensor| {
        let siblings = free.iter().filter(|other| other.component == tensor.component).count();
        let sample = sample_rows(model.tensors[&tensor.component][&tensor.name].runs(), &tensor.shape);
        let guide = importance.guide(tensor)?;
        let signal = guide.energy(&sample).max(f64::MIN_POSITIVE);
        let [outputs, inputs] = [tensor.shape[0], tensor.shape[1]];
        // Only the DiT has tensors of this name. In int8 their quantized types all cost the same, so the best is taken.
        let in_int8 = int8 && tensor.name.starts_with("transformer_blocks.");
        let held = |dtype: DType| if in_int8 && dtype.is_quantized() { DType::Q8R } else { dtype };
        let offer = |dtype| Offer {
            dtype,
            bytes: card.backend().footprint(&Resource::Matrix { dtype: held(dtype), outputs, inputs }) as usize,
            error: error(dtype, &sample, &guide) / signal / siblings as f64,
        };
        Ok(CANDIDATES.into_iter().filter(|dtype| inputs.is_multiple_of(dtype.block_len())).map(offer).collect())
    };
    let offers = free.par_iter().map(offers_for).collect::<Result<Vec<Vec<Offer>>>>()?;
    // Working memory depends a little on the types too, so a choice may have to be made again with less.
    let mut spare = fit.bytes - least;
    let used = loop {
        let chosen = spend(&offers, spare as usize);
        places.iter().zip(chosen).for_each(|(&place, offer)| tensors[place].dtype = offer.dtype);
        match device_bytes(&model.design, &tensors, usage)? {
            used if used <= fit.bytes || spare == 0 => break size(used),
            used => spare = spare.saturating_sub(used - fit.bytes),
        }
    };
    let weighed = if importance.sha256.is_some() { "with" } else { "without" };
    let how = if int8 { "" } else { " with `--dit-arithmetic stored`" };
    let heading = format!(
        "# Chosen by `m3-convert --fit` {weighed} an importance file, for {} and a {seconds} s song: it takes {used}{how}.\n\
         # Edit it as you like, and convert with `--spec`.\n",
        size(fit.bytes)
    );
    Ok(heading + &write_spec(&tensors, model)?)
}

fn sample_rows(runs: &[Run], shape: &[usize]) -> Vec<f32> {
    let rows = runs.iter().flat_map(|run| (0..run.rows()).map(move |row| (run, row)));
    let mut values = Vec::new();
    for (run, row) in rows.step_by(shape[0].div_ceil(SAMPLED_ROWS)) {
        let (start, row) = (values.len(), run.slice(row..row + 1));
        values.resize(start + shape[1], 0.0);
        row.decode(&mut values[start..]);
        row.release();
    }
    values
}

fn error(dtype: DType, values: &[f32], guide: &Guide) -> f64 {
    let mut errors = guide.encode(dtype, &[values.len()], values).to_f32();
    errors.iter_mut().zip(values).for_each(|(decoded, value)| *decoded -= value);
    guide.energy(&errors)
}

/// Starts from each tensor's first offer, and keeps taking the one that removes the most error for each byte.
fn spend(offers: &[Vec<Offer>], mut spare: usize) -> Vec<Offer> {
    let mut chosen: Vec<Offer> = offers.iter().map(|offers| offers[0]).collect();
    loop {
        let all = offers.iter().enumerate().flat_map(|(index, offers)| offers.iter().map(move |offer| (index, offer)));
        let affordable = all.filter_map(|(index, offer)| {
            let cost = offer.bytes.checked_sub(chosen[index].bytes).filter(|&cost| cost <= spare)?;
            let gain = chosen[index].error - offer.error;
            (gain > 0.0).then_some((gain / cost.max(1) as f64, index, *offer, cost))
        });
        let Some((_, index, offer, cost)) = affordable.max_by(|a, b| a.0.total_cmp(&b.0)) else { return chosen };
        (chosen[index], spare) = (offer, spare - cost);
    }
}

/// Each component's commonest type, and a rule for every tensor that would get another type than it has.
fn write_spec(tensors: &[PlannedTensor], model: &Model) -> Result<String> {
    let render = |exceptions: &[&PlannedTensor]| {
        let mut text = String::from("version = 1\ninherits = \"base\"\n");
        for component in Component::ALL {
            let mut shares = BTreeMap::new();
            for tensor in tensors.iter().filter(|tensor| tensor.component == component) {
                let place = DType::GGML.iter().position(|&dtype| dtype == tensor.dtype);
                shares.entry(place).or_insert((tensor.dtype, 0)).1 += usize::from(tensor.shape.len() == 2);
            }
            let (commonest, _) = shares.into_values().max_by_key(|&(_, count)| count).unwrap_or((DType::F32, 0));
            write!(text, "\n[{component}]\ntype = \"{commonest}\"\n")?;
            let own = exceptions.iter().filter(|tensor| tensor.component == component);
            let rule = |tensor: &&PlannedTensor| {
                format!("    {{ match = {:?}, type = \"{}\" }},\n", tensor.name, tensor.dtype)
            };
            let rules: String = own.map(rule).collect();
            if !rules.is_empty() {
                write!(text, "rules = [\n{rules}]\n")?;
            }
        }
        anyhow::Ok(text)
    };
    let plain = assign_types(model.design.inventory(), &Spec::parse("fit", &render(&[])?)?, &mut |_| {})?;
    // A fallback is spelled out too, so that the file says what is stored.
    let differs = |(wanted, plain): &(&PlannedTensor, &PlannedTensor)| wanted.dtype != plain.dtype || plain.fell_back;
    render(&Vec::from_iter(tensors.iter().zip(&plain).filter(differs).map(|(wanted, _)| wanted)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_go_where_they_remove_the_most_error() {
        let offers = |bytes: usize, error: f64| {
            let offer = |step: usize| Offer {
                dtype: CANDIDATES[step],
                bytes: bytes * (4 + step),
                error: error / 4f64.powi(step as i32),
            };
            Vec::from_iter((0..4).map(offer))
        };
        let tensors = [offers(10, 1.0), offers(100, 1.0), offers(10, 0.001)];
        let sizes = |spare| Vec::from_iter(spend(&tensors, spare).iter().map(|offer| offer.bytes));
        assert_eq!(sizes(0), [40, 400, 40]);
        assert_eq!(sizes(125), [60, 500, 40]);
        assert_eq!(sizes(usize::MAX), [70, 700, 70]);
    }
}
