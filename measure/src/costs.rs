//! Calibration's second part: one short song, made again with each group of matrices rounded in turn.

use anyhow::{Context, Result};
use m3_convert::importance::{Importance, split};
use m3_convert::sensitivity::{self, Costs};
use m3_model::Component;
use m3_quant::{DType, Tensor};
use m3_runtime::music3::{Engine, Trace};

use crate::eval::Comparison;
use crate::eval::run::record;
use crate::material::Song;
use crate::{Listener, Step};

const MOST_SECONDS: f64 = 4.0;
const MOST_STEPS: usize = 4;
/// With fewer, the costs would be mostly chance.
const FEWEST_FRAMES: usize = 20;

/// The language model and the depth decoder lose the KL of all heads together. The DiT loses the energy of its latents'
/// error, which is its velocities' error summed over the steps, as a share of theirs.
pub fn measure(engine: &mut Engine, mut song: Song, importance: &Importance, listener: Listener) -> Result<Costs> {
    let weights = engine.weights().clone();
    let matrix = |name: &str| place(name).and_then(|(component, name)| weights.tensor(component, name));
    let put = |engine: &mut Engine, name: &str, tensor| {
        place(name).map(|(component, name)| engine.replace(component, name, tensor))
    };
    let groups = sensitivity::groups(importance)?;
    for name in groups.iter().flatten() {
        if ![DType::F32, DType::BF16, DType::F16, DType::Q8_0].contains(&matrix(name)?.dtype()) {
            return none(&format!("{} has matrices that are not in q8_0 or wider", weights.name()), listener);
        }
    }

    song.shorten(MOST_SECONDS, &weights)?;
    song.request.settings.steps = song.request.settings.steps.min(MOST_STEPS);
    let reference = record(&song, engine, &mut |_| ())?.0;
    let codes = reference.codes()?;
    if codes.len() <= FEWEST_FRAMES {
        return none(&format!("the song has under {FEWEST_FRAMES} frames"), listener);
    }
    song.codes = Some(Trace::of_codes(&codes)?);
    listener(Step::Notice(
        &"the moments are written; what follows serves only --fit, and --no-costs leaves it out".into(),
    ));
    let mut trials = 1..;
    let loss = |stand_ins: Vec<(&str, Tensor)>| {
        let names = Vec::from_iter(stand_ins.iter().map(|(name, _)| name.to_string()));
        listener(Step::Begin(format!("cost {}/{}: {}", trials.next().unwrap_or(0), groups.len(), names[0])));
        stand_ins.into_iter().try_for_each(|(name, tensor)| put(engine, name, tensor))?;
        let mut comparison = Comparison::of_songs(weights.configs(), true);
        comparison.add(&reference, &record(&song, engine, &mut |_| ())?.0, 1.0)?;
        names.iter().try_for_each(|name| put(engine, name, matrix(name)?))?;
        let results = comparison.results();
        Ok(match place(&names[0])?.0 {
            Component::Transformer => results.latent_snr_db.map_or(0.0, |snr| 10f64.powf(-snr / 10.0)),
            _ => results.heads().map(|(_, head)| head.kl).sum(),
        })
    };
    sensitivity::measure(importance, matrix, loss)
}

fn place(name: &str) -> Result<(Component, &str)> {
    split(name).context("a matrix of no component")
}

fn none(cause: &str, listener: Listener) -> Result<Costs> {
    listener(Step::Notice(&format!("no costs are measured, as {cause}").into()));
    Ok(Costs::new())
}
