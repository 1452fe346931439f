//! [`Sample`].

use super::buffer::{Input, Output};
use crate::ops::{Sample, Sampler, TopK};
use crate::random::gumbel;

pub fn run(op: &Sample) {
    let (logits, forced) = (Input::new(&op.logits), Input::new(&op.forced));
    let (mut samplers, mut codes) = (Output::new(&op.samplers), Output::new(&op.codes));
    let (mut codes, rows) = (codes.rows(), op.top_k.rows());
    for (take, sampler) in bytemuck::cast_slice_mut::<_, Sampler>(samplers.all()).iter_mut().enumerate() {
        let code = decide(op, [0, rows - 1].map(|row| logits.row(rows * take + row)), forced.integer(take), sampler);
        codes.by_ref().take(rows).for_each(|row| row[0] = f32::from_bits(code));
    }
}

fn decide(op: &Sample, [conditional, unconditional]: [&[f32]; 2], forced: u32, sampler: &mut Sampler) -> u32 {
    let running = sampler.stopped_at == Sampler::NONE;
    let guide = |(c, u): (&f32, &f32)| match op.top_k {
        TopK::Unguided { temperature, .. } => c * temperature.recip(),
        _ => u + (c - u) * sampler.guidance,
    };
    let guided: Vec<f32> = conditional.iter().zip(unconditional).map(guide).collect();
    if !guided.iter().all(|logit| logit.is_finite()) {
        if running && sampler.fault == Sampler::NONE {
            sampler.fault = op.codebook;
        }
        return 0;
    }

    let allowed = guided.len() - usize::from(op.has_stop && sampler.step < sampler.first_stop);
    let ranked = if op.top_k == TopK::Conditional { conditional } else { &guided };
    let code = if forced == Sampler::NONE { draw(op, &ranked[..allowed], &guided, sampler) } else { forced };
    if op.has_stop && code as usize == guided.len() - 1 {
        if running {
            sampler.stopped_at = sampler.step;
        }
        return 0;
    }
    code
}

fn draw(op: &Sample, ranked: &[f32], guided: &[f32], sampler: &Sampler) -> u32 {
    let last = (sampler.top_k as usize).min(ranked.len()) - 1;
    let mut threshold = *ranked.to_vec().select_nth_unstable_by(last, |a, b| b.total_cmp(a)).1;
    if let TopK::Unguided { top_p: top_p @ ..1.0, .. } = op.top_k {
        threshold = least_of_nucleus(ranked.iter().copied().filter(|&logit| logit >= threshold).collect(), top_p);
    }
    let seed = u64::from(sampler.seed[0]) | u64::from(sampler.seed[1]) << 32;
    let candidates = (0..ranked.len() as u32).filter(|&code| ranked[code as usize] >= threshold);
    let scores = candidates.map(|code| (code, guided[code as usize] + gumbel(seed, sampler.step, op.codebook, code)));
    scores.reduce(|best, next| if next.1 > best.1 { next } else { best }).map_or(0, |(code, _)| code)
}

/// The logit with which the highest ones pass `top_p` of the probability.
fn least_of_nucleus(mut logits: Vec<f32>, top_p: f32) -> f32 {
    logits.sort_unstable_by(|a, b| b.total_cmp(a));
    let mass = |logit: &f32| f64::from(logit - logits[0]).exp();
    let mut left = f64::from(top_p) * logits.iter().map(mass).sum::<f64>();
    let passes = |logit: &&f32| {
        left -= mass(logit);
        left < 0.0
    };
    *logits.iter().find(passes).unwrap_or(&logits[logits.len() - 1])
}
