//! `--fit` and `--fit-size`: the types with the least error that a budget allows, written as a spec.
//!
//! A matrix's error comes from its measured cost. With none, it is the noise that quantizing adds to its output, as a share
//! of that output; a network's error is then the mean over its matrices, and the three networks count alike.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use m3_files::size;
use m3_kernels::cuda;
use m3_kernels::resource::Resource;
use m3_model::source::Model;
use m3_model::{Component, Event, Listener};
use m3_quant::DType;
use m3_runtime::arithmetic::DitArithmetic;
use m3_runtime::estimate;
use rayon::prelude::*;

use crate::importance::{self, Importance};
use crate::offers::{Offer, Stake, offers, spend};
use crate::plan::{PlannedTensor, assign_types, stage_bytes};
use crate::spec::Spec;
use crate::{Layout, Options};

/// Files may fall this share short of their budget without a notice.
const SHORTFALL: f64 = 0.02;

#[derive(Clone, Debug)]
pub struct Fit {
    pub bytes: u64,
    pub budget: Budget,
    /// Where to write the spec. Its stem names the variant.
    pub spec_file: PathBuf,
}

/// What the bytes are of.
#[derive(Clone, Copy, Debug)]
pub enum Budget {
    /// A device's memory, for a song of this length.
    Memory { seconds: f64 },
    /// The variant's GGUFs together.
    Files,
}

impl Budget {
    pub(crate) fn flag(self) -> &'static str {
        if self.seconds().is_some() { "--fit" } else { "--fit-size" }
    }

    pub(crate) fn seconds(self) -> Option<f64> {
        if let Self::Memory { seconds } = self { Some(seconds) } else { None }
    }
}

/// The bytes of the files that the text of a spec would give.
type FileBytes<'a> = &'a dyn Fn(&str) -> Result<u64>;

/// The text of the spec.
pub fn choose(
    fit: &Fit,
    options: &Options,
    model: &Model,
    importance: &Importance,
    file_bytes: FileBytes,
    listener: Listener,
) -> Result<String> {
    let narrow = Options { spec: "q4_0".into(), depth_type: Some(DType::Q4_0), layout: Layout::M3, ..options.clone() };
    let narrowest = Spec::load(&narrow)?;
    let tensors = assign_types(model.design.inventory(), &narrowest, &mut |_| {})?;
    importance.check(model, &Vec::from_iter(&tensors), &mut |_| {})?;
    // What a rule decides stays as it is.
    let is_free = |it: &PlannedTensor| it.dtype.is_quantized() && !narrowest.has_rule_for(it.component, &it.name);
    let free = Vec::from_iter((0..tensors.len()).filter(|&place| is_free(&tensors[place])));
    let mut chooser = Chooser { model, importance, tensors, free, budget: fit.bytes };
    let purpose = match fit.budget {
        Budget::Memory { seconds } => chooser.fit_memory(seconds)?,
        Budget::Files => chooser.fit_files(file_bytes, listener)?,
    };
    let weighed = match (chooser.costs(), &importance.sha256) {
        (Some(_), Some(_)) => "by measured costs",
        (None, Some(_)) => "with an importance file that has no costs",
        (_, None) => "without an importance file",
    };
    let heading = format!(
        "# Chosen by `m3-convert {}` {weighed}, for {purpose}.\n\
         # Edit it as you like, and convert with `--spec`.\n",
        fit.budget.flag()
    );
    Ok(heading + &write_spec(&chooser.tensors, model)?)
}

struct Chooser<'a> {
    model: &'a Model,
    importance: &'a Importance,
    /// At first with the narrowest types.
    tensors: Vec<PlannedTensor>,
    /// The places of those whose types it may choose.
    free: Vec<usize>,
    budget: u64,
}

/// A free tensor's place, and the ways to store it, from the narrowest.
type Offers = (usize, Vec<Offer>);

impl Chooser<'_> {
    /// Gives the words for what it did.
    fn fit_memory(&mut self, seconds: f64) -> Result<String> {
        let design = &self.model.design;
        let usage = |dit_arithmetic| estimate::Usage { seconds, dit_arithmetic, ..Default::default() };
        // In int8, as a card runs it by default, the DiT takes more than its narrowest types do.
        let ways = [false, true].into_iter().flat_map(|staged| [(staged, true), (staged, false)]);
        let mut least = 0;
        for (staged, int8) in ways {
            let usage = usage(if int8 { DitArithmetic::Auto } else { DitArithmetic::Stored });
            let needs = |tensors: &[PlannedTensor]| {
                let [compose, render] = stage_bytes(design, tensors, usage)?;
                anyhow::Ok(if staged { vec![compose, render] } else { vec![compose + render] })
            };
            least = needs(&self.tensors)?.into_iter().max().unwrap_or(0);
            if least > self.budget {
                continue;
            }
            let card = cuda::on_paper();
            let offers = self.offers(|tensor, dtype| {
                // Only the DiT has tensors of this name. In int8 their quantized types all cost the same, so the best is taken.
                let is_rotated = int8 && tensor.name.starts_with("transformer_blocks.") && dtype.is_quantized();
                let dtype = if is_rotated { DType::Q8R } else { dtype };
                card.backend().footprint(&Resource::Matrix { dtype, outputs: tensor.shape[0], inputs: tensor.shape[1] })
                    as usize
            })?;
            let renders = |(place, _): &Offers| staged && self.tensors[*place].component == Component::Transformer;
            let (rendering, rest): (Vec<_>, Vec<_>) = offers.into_iter().partition(renders);
            let mut used = 0;
            for (stage, offers) in [rest, rendering].iter().take(1 + usize::from(staged)).enumerate() {
                used = used.max(self.spend_on(offers, &|tensors| Ok(needs(tensors)?[stage]))?);
            }
            let staging = if staged { ", one half at a time" } else { "" };
            let how = if int8 { "" } else { " with `--dit-arithmetic stored`" };
            return Ok(format!("{} and a {seconds} s song: it takes {}{how}{staging}", size(self.budget), size(used)));
        }
        bail!(
            "--fit {} is too little: with the narrowest types, and one half loaded at a time, a {seconds} s song takes {}; \
             give more or a shorter --fit-duration",
            size(self.budget),
            size(least)
        )
    }

    /// Gives the words for what it did.
    fn fit_files(&mut self, file_bytes: FileBytes, listener: Listener) -> Result<String> {
        let model = self.model;
        let needs = |tensors: &[PlannedTensor]| file_bytes(&write_spec(tensors, model)?);
        let (budget, least) = (size(self.budget), needs(&self.tensors)?);
        let cure = if model.design.has_slim_head() { "" } else { ", or --slim-head" };
        ensure!(
            least <= self.budget,
            "--fit-size {budget} is too little: with the narrowest types the files take {} ({least} bytes); give more{cure}",
            size(least)
        );
        let offers = self.offers(|tensor, dtype| dtype.row_bytes(tensor.shape.iter().product()))?;
        let used = self.spend_on(&offers, &needs)?;
        if (used as f64) < (1.0 - SHORTFALL) * self.budget as f64 {
            listener(Event::notice(format!(
                "the files take only {}, as no wider type fits that would gain",
                size(used)
            )));
        }
        Ok(format!("files of {budget}: they take {}", size(used)))
    }

    fn offers(&self, bytes: impl Fn(&PlannedTensor, DType) -> usize + Sync) -> Result<Vec<Offers>> {
        let offers_for = |(&place, stake): (&usize, Stake)| {
            let tensor = &self.tensors[place];
            let (matrix, guide) =
                (&self.model.tensors[&tensor.component][&tensor.name], self.importance.guide(tensor)?);
            Ok((place, offers(matrix, &guide, stake, |dtype| bytes(tensor, dtype))))
        };
        self.free.par_iter().zip(self.stakes()).map(offers_for).collect()
    }

    fn free(&self) -> impl Iterator<Item = &PlannedTensor> {
        self.free.iter().map(|&place| &self.tensors[place])
    }

    /// Of each free tensor, if all were measured.
    fn costs(&self) -> Option<Vec<(Component, f64)>> {
        let cost = |tensor| self.importance.costs.get(&importance::key(tensor)).map(|&cost| f64::from(cost));
        self.free().map(|tensor| Some((tensor.component, cost(tensor)?.max(f32::MIN_POSITIVE.into())))).collect()
    }

    /// Of each free tensor.
    fn stakes(&self) -> Vec<Stake> {
        let Some(costs) = self.costs() else {
            let siblings = |tensor: &PlannedTensor| self.free().filter(|it| it.component == tensor.component).count();
            return self.free().map(|tensor| Stake::Assumed(1.0 / siblings(tensor) as f64)).collect();
        };
        // The DiT's costs are not in nats, so it is given a third of the whole.
        let stake = |&(component, cost): &(Component, f64)| {
            let renders = component == Component::Transformer;
            let alike = costs.iter().filter(|(other, _)| (*other == Component::Transformer) == renders);
            Stake::Measured(cost / alike.map(|(_, cost)| cost).sum::<f64>() * if renders { 1.0 } else { 2.0 })
        };
        costs.iter().map(stake).collect()
    }

    /// Widens some tensors for as long as what the model `needs` is within the budget, and gives what it needs then.
    fn spend_on(&mut self, offers: &[Offers], needs: &dyn Fn(&[PlannedTensor]) -> Result<u64>) -> Result<u64> {
        let (places, offers): (Vec<usize>, Vec<Vec<Offer>>) = offers.iter().cloned().unzip();
        // Working memory and headers depend a little on the types too, so a choice may have to be made again with less.
        let mut spare = self.budget.saturating_sub(needs(&self.tensors)?);
        loop {
            for (&place, offer) in places.iter().zip(spend(&offers, spare as usize)) {
                self.tensors[place].dtype = offer.dtype;
            }
            match needs(&self.tensors)? {
                used if used <= self.budget || spare == 0 => return Ok(used),
                used => spare = spare.saturating_sub(used - self.budget),
            }
        }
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
