//! Measures costs and chooses types, as `calibrate` and `--fit-size` do, for a model that `tools/compare_kl.py` runs.
//!
//! Its arguments are a file of f32 matrices, their importance file, a file for stand-ins, and some budgets in bytes. For
//! each trial it writes the stand-ins, prints `trial`, and reads a line with the loss. Then it prints each budget's types.

use std::collections::BTreeMap;
use std::{env, fs, io};

use anyhow::{Context, Result, bail};
use m3_convert::importance::Importance;
use m3_convert::offers::{Stake, offers, spend};
use m3_convert::sensitivity;
use m3_model::container::Container;
use m3_quant::{DType, Tensor, moments::RUN};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

fn main() -> Result<()> {
    let [weights, importance, stand_ins, budgets @ ..] = &Vec::from_iter(env::args().skip(1))[..] else {
        bail!("run tools/compare_kl.py --mix")
    };
    let (tensors, importance) = (Container::open(weights.as_ref())?.tensors, Importance::open(importance.as_ref())?);
    // Zeros make the rows whole blocks of the K types, and count for no bytes.
    let padded = |name: &str| {
        let matrix = tensors.get(name).context("no such matrix")?.tensor()?;
        let (values, width) = (matrix.to_f32(), matrix.shape()[1].next_multiple_of(RUN));
        let rows = values.chunks(matrix.shape()[1]).flat_map(|row| row.iter().copied().chain([0.0; RUN]).take(width));
        Ok(Tensor::from_f32(&[matrix.shape()[0], width], &Vec::from_iter(rows)))
    };
    let costs = sensitivity::measure(&importance, padded, |tensors| {
        let views =
            tensors.iter().map(|(name, it)| Ok((name, TensorView::new(Dtype::F32, it.shape().into(), it.bytes())?)));
        fs::write(stand_ins, safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?)?;
        println!("trial");
        Ok(io::stdin().lines().next().context("no loss was given")??.parse()?)
    })?;

    let mut all = Vec::new();
    for (name, &cost) in &costs {
        let bytes = |dtype: DType| dtype.row_bytes(tensors[name].shape.iter().product());
        all.push(offers(&padded(name)?.into(), &importance.guide_for(name)?, Stake::Measured(cost.into()), bytes));
    }
    let least: usize = all.iter().map(|offers| offers[0].bytes).sum();
    for budget in budgets {
        let types = spend(&all, budget.parse::<usize>()? - least).into_iter().map(|offer| offer.dtype.name());
        println!("{}", serde_json::to_string(&BTreeMap::from_iter(costs.keys().zip(types)))?);
    }
    Ok(())
}
