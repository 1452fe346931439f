//! [`Sample`].

use super::buffer::{Input, Output};
use crate::ops::{Sample, Sampler, TopK};
use crate::random::gumbel;

pub fn run(op: &Sample) {
    let (logits, forced) = (Input::new(&op.logits), Input::new(&op.forced));
    let (mut samplers, mut codes) = (Output::new(&op.samplers), Output::new(&op.codes));
    let mut codes = codes.rows();
    for (take, sampler) in bytemuck::cast_slice_mut::<_, Sampler>(samplers.all()).iter_mut().enumerate() {
        let code = decide(op, [logits.row(2 * take), logits.row(2 * take + 1)], forced.integer(take), sampler);
        codes.by_ref().take(2).for_each(|row| row[0] = f32::from_bits(code));
    }
}

fn decide(op: &Sample, [conditional, unconditional]: [&[f32]; 2], forced: u32, sampler: &mut Sampler) -> u32 {
    let running = sampler.stopped_at == Sampler::NONE;
    let guide = |(c, u): (&f32, &f32)| u + (c - u) * sampler.guidance;
    let guided: Vec<f32> = conditional.iter().zip(unconditional).map(guide).collect();
    if !guided.iter().all(|logit| logit.is_finite()) {
        if running && sampler.fault == Sampler::NONE {
            sampler.fault = op.codebook;
        }
        return 0;
    }

    let allowed = guided.len() - usize::from(op.has_stop && sampler.step < sampler.first_stop);
    let ranked = if op.top_k == TopK::Conditional { conditional } else { &guided };
    let code = if forced == Sampler::NONE { draw(&ranked[..allowed], &guided, op.codebook, sampler) } else { forced };
    if op.has_stop && code as usize == guided.len() - 1 {
        if running {
            sampler.stopped_at = sampler.step;
        }
        return 0;
    }
    code
}

fn draw(ranked: &[f32], guided: &[f32], codebook: u32, sampler: &Sampler) -> u32 {
    let last = (sampler.top_k as usize).min(ranked.len()) - 1;
    let threshold = *ranked.to_vec().select_nth_unstable_by(last, |a, b| b.total_cmp(a)).1;
    let seed = u64::from(sampler.seed[0]) | u64::from(sampler.seed[1]) << 32;
    let candidates = (0..ranked.len() as u32).filter(|&code| ranked[code as usize] >= threshold);
    let scores = candidates.map(|code| (code, guided[code as usize] + gumbel(seed, sampler.step, codebook, code)));
    scores.reduce(|best, next| if next.1 > best.1 { next } else { best }).map_or(0, |(code, _)| code)
}
