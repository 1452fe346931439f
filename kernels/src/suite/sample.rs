//! [`Sample`]. Forced codes bypass the draw, so parity with the reference says nothing about it.

use anyhow::{Result, ensure};

use super::{Bench, Case};
use crate::Workload;
use crate::ops::{Sample, Sampler, TopK};
use crate::random::gumbel;

const NONE: u32 = Sampler::NONE;
const CODEBOOK: u32 = 3;

fn sampler(seed: u32, top_k: u32) -> Sampler {
    Sampler { seed: [seed, 9], step: 5, first_stop: 0, top_k, guidance: 1.5, stopped_at: NONE, fault: NONE }
}

/// Draws from the same rows of logits for each take. Returns the codes, and updates the samplers.
fn draw(bench: &Bench, logits: &[f32], rule: (TopK, bool), samplers: &mut [Sampler], forced: u32) -> Result<Vec<u32>> {
    let (device, takes, rows) = (bench.device, samplers.len(), rule.0.rows());
    let (state, codes) = (device.upload(samplers, Sampler::WORDS)?, device.upload(&vec![NONE; 2 * rows * takes], 2)?);
    let op = Sample {
        logits: device.upload(&logits.repeat(takes), logits.len() / rows)?,
        top_k: rule.0,
        has_stop: rule.1,
        codebook: CODEBOOK,
        samplers: state.clone(),
        forced: device.upload(&vec![forced; takes], 1)?,
        codes: codes.col(1),
    };
    bench.run(Workload::Step, op)?;
    samplers.copy_from_slice(&device.read(&state)?);
    let codes: Vec<[u32; 2]> = device.read(&codes)?;
    let is_sound = |take: &[[u32; 2]]| take.iter().all(|&row| row == [NONE, take[0][1]]);
    ensure!(codes.chunks(rows).all(is_sound), "a take's rows differ");
    Ok(codes.chunks(rows).map(|take| take[0][1]).collect())
}

fn matches_a_sort(bench: &Bench, codes: usize, top_k: TopK) -> Result<f64> {
    let logits = bench.noise(2 * codes, 2.0);
    let (conditional, unconditional) = logits.split_at(codes);
    let guided: Vec<f32> = conditional.iter().zip(unconditional).map(|(c, u)| u + (c - u) * 1.5).collect();
    let ranked = if top_k == TopK::Conditional { conditional } else { &guided };
    let mut order: Vec<usize> = (0..codes).collect();
    order.sort_by(|&a, &b| ranked[b].total_cmp(&ranked[a]));

    let mut samplers: Vec<Sampler> = (0..).zip([1, 2, 50, 50, 50, 1000, 100_000]).map(|(s, k)| sampler(s, k)).collect();
    for (code, sampler) in draw(bench, &logits, (top_k, false), &mut samplers, NONE)?.into_iter().zip(samplers) {
        let score = |code: usize| guided[code] + gumbel(u64::from(sampler.seed[0]) | 9 << 32, 5, CODEBOOK, code as u32);
        let expected = order.iter().take(sampler.top_k as usize).max_by(|&&a, &&b| score(a).total_cmp(&score(b)));
        ensure!(expected == Some(&(code as usize)), "top-k {} drew {code}, not {expected:?}", sampler.top_k);
    }
    Ok(f64::INFINITY)
}

/// Top-p counts probability after the temperature, and among the `top_k` alone.
fn nucleus(bench: &Bench, temperature: f32, top_p: f32) -> Result<f64> {
    let (logits, rule) = (bench.noise(1026, 2.0), (TopK::Unguided { temperature, top_p }, false));
    let scaled = |code: usize| logits[code] / temperature;
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));

    let mut samplers: Vec<Sampler> = (0..24).map(|seed| sampler(seed, [4, 30, 2000][seed as usize % 3])).collect();
    for (code, sampler) in draw(bench, &logits, rule, &mut samplers, NONE)?.into_iter().zip(samplers) {
        let top_k = &order[..order.len().min(sampler.top_k as usize)];
        let mass = |codes: &[usize]| codes.iter().map(|&code| f64::from(scaled(code)).exp()).sum::<f64>();
        let limit = f64::from(top_p) * mass(top_k);
        let kept = (0..top_k.len()).take_while(|&rank| mass(&top_k[..rank]) <= limit).map(|rank| top_k[rank]);
        let score = |code: usize| scaled(code) + gumbel(u64::from(sampler.seed[0]) | 9 << 32, 5, CODEBOOK, code as u32);
        let expected = kept.max_by(|&a, &b| score(a).total_cmp(&score(b)));
        ensure!(expected == Some(code as usize), "top-k {} drew {code}, not {expected:?}", sampler.top_k);
    }
    let mut samplers = [sampler(0, 4)];
    let code = draw(bench, &[1.0, f32::NAN, 2.0], rule, &mut samplers, NONE)?[0];
    ensure!((code, samplers[0].fault) == (0, CODEBOOK), "a NaN went unnoticed");
    Ok(f64::INFINITY)
}

/// Logits on which the two rules keep different codes, one of them by a tie.
fn frequencies(bench: &Bench, top_k: TopK, takes: u32) -> Result<f64> {
    let logits = [[2.0, 1.0, 1.0, 0.5, -1.0], [3.0, 0.0, 2.0, -3.0, 0.0]].concat();
    let guided = [1.5f64, 1.5, 0.5, 2.25, -1.5];
    let kept = if top_k == TopK::Conditional { [0, 1, 2] } else { [0, 1, 3] };
    let mut samplers: Vec<Sampler> = (0..takes).map(|seed| sampler(seed, 2)).collect();
    let codes = draw(bench, &logits, (top_k, false), &mut samplers, NONE)?;
    let total: f64 = kept.iter().map(|&code| guided[code].exp()).sum();
    for (code, logit) in guided.iter().enumerate() {
        let chance = if kept.contains(&code) { logit.exp() / total } else { 0.0 };
        let share = codes.iter().filter(|&&drawn| drawn as usize == code).count() as f64 / f64::from(takes);
        let deviation = (chance * (1.0 - chance) / f64::from(takes)).sqrt();
        ensure!((share - chance).abs() <= 4.0 * deviation, "code {code} has {share:.3} of the draws, not {chance:.3}");
    }
    Ok(f64::INFINITY)
}

fn stop_and_faults(bench: &Bench) -> Result<f64> {
    let logits = [[0.0, 9.0, 0.0, 50.0]; 2].concat();
    let (running, stopped) = (sampler(0, 1), Sampler { stopped_at: 2, ..sampler(0, 1) });
    let with = |index: usize, value: f32| [&logits[..index], &[value], &logits[index + 1..]].concat();
    let scenes = [
        ("the stop code", logits.clone(), running, NONE, (0, 5, NONE)),
        ("a second stop code", logits.clone(), stopped, NONE, (0, 2, NONE)),
        ("a stop code held back", logits.clone(), Sampler { first_stop: 6, ..running }, NONE, (1, NONE, NONE)),
        ("the first stop code allowed", logits.clone(), Sampler { first_stop: 5, ..running }, NONE, (0, 5, NONE)),
        ("a forced code", logits.clone(), running, 2, (2, NONE, NONE)),
        ("a NaN", with(4, f32::NAN), running, NONE, (0, NONE, CODEBOOK)),
        ("an infinity under a forced code", with(2, f32::NEG_INFINITY), running, 2, (0, NONE, CODEBOOK)),
        ("a second fault", with(0, f32::NAN), Sampler { fault: 1, ..running }, NONE, (0, NONE, 1)),
        ("a NaN after the stop code", with(0, f32::NAN), stopped, NONE, (0, 2, NONE)),
    ];
    for (scene, logits, sampler, forced, expected) in scenes {
        let mut samplers = [sampler];
        let code = draw(bench, &logits, (TopK::Conditional, true), &mut samplers, forced)?[0];
        let found = (code, samplers[0].stopped_at, samplers[0].fault);
        ensure!(found == expected, "{scene}: code, stop and fault are {found:?}, not {expected:?}");
    }
    Ok(f64::INFINITY)
}

pub fn cases() -> Vec<Case> {
    let mut cases = vec![Case::new("sample: stop codes, forced codes and faults", stop_and_faults)];
    for (top_k, codes) in [(TopK::Conditional, 16385), (TopK::Guided, 1024)] {
        cases.push(Case::new(format!("sample {top_k:?}: {codes} codes"), move |b| matches_a_sort(b, codes, top_k)));
        cases.push(Case::new(format!("sample {top_k:?}: frequencies"), move |bench| frequencies(bench, top_k, 1000)));
    }
    for (temperature, top_p) in [(0.8, 1.0), (1.7, 0.6), (0.5, 0.9), (1.0, 0.01)] {
        let name = format!("sample unguided: temperature {temperature}, top-p {top_p}");
        cases.push(Case::new(name, move |bench| nucleus(bench, temperature, top_p)));
    }
    cases
}
