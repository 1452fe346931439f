use m3_kernels::random;
use m3_kernels::suite::snr_db;

use super::*;
use crate::music3::{Settings, schedule};

const VALUES: usize = 512;

/// A term of the velocity, from a step's index, a latent's index and the latent.
type Field<'a> = &'a dyn Fn(usize, usize, f32) -> f32;

struct Trial {
    decibels: f64,
    /// Each run's step, and whether it was guided.
    runs: Vec<(usize, bool)>,
}

impl Trial {
    fn of(settings: &Settings, tolerance: f64, fields: [Field; 2]) -> Self {
        let steps = schedule::steps(settings);
        let noise = Vec::from_iter((0..VALUES).map(|at| random::normal(1, 0, at)));
        let mut exact = noise.clone();
        for (index, step) in steps.iter().enumerate() {
            for (at, latent) in exact.iter_mut().enumerate() {
                *latent += step.length * fields.iter().map(|field| field(index, at, *latent)).sum::<f32>();
            }
        }
        let mut runs = Vec::new();
        let network = |Run { index, latents, is_guided }: Run| {
            runs.push((index, is_guided));
            let term = |field: &Field| Vec::from_iter(latents.iter().enumerate().map(|(at, x)| field(index, at, *x)));
            Ok(fields[..1 + usize::from(is_guided)].iter().map(term).collect())
        };
        let solver = Solver { steps: &steps, tolerance, has_guidance: true };
        Self { decibels: snr_db(&exact, &solver.solve(&noise, network).unwrap()), runs }
    }

    fn usual(fields: [Field; 2]) -> Self {
        Self::of(&Settings::default(), TOLERANCE, fields)
    }

    fn guided_steps(&self) -> Vec<usize> {
        self.runs.iter().filter(|(_, is_guided)| *is_guided).map(|(step, _)| *step).collect()
    }

    fn rows(&self) -> usize {
        self.runs.len() + self.guided_steps().len()
    }
}

/// The exact flow to a normal distribution of this deviation, around 1.
fn toward_normal(deviation: f32, step: usize, latent: f32) -> f32 {
    let time = step as f32 / 30.0;
    let variance = (time * deviation).powi(2) + (1.0 - time).powi(2);
    1.0 + (time * deviation.powi(2) - (1.0 - time)) / variance * (latent - time)
}

fn smooth(step: usize, at: usize, latent: f32) -> f32 {
    toward_normal(0.2 + (at % 8) as f32 / 4.0, step, latent)
}

fn gentle(step: usize, at: usize, _: f32) -> f32 {
    0.2 * (step as f32 / 15.0 + at as f32).sin()
}

#[test]
fn a_spline_passes_its_knots_keeps_lines_and_has_no_kinks() {
    let all = [0.1, 0.15, 0.4, 0.7];
    for places in (2..=KNOTS).map(|count| &all[..count]) {
        let splines = Vec::from_iter((0..places.len()).map(|knot| Spline::of_one(places, knot)));
        for (knot, spline) in splines.iter().enumerate() {
            for (index, &place) in places.iter().enumerate() {
                assert!((spline.at(place) - f64::from(index == knot)).abs() < 1e-12);
                let kink = spline.at(place + 1e-5) - 2.0 * spline.at(place) + spline.at(place - 1e-5);
                assert!(index == 0 || kink.abs() < 1e-6, "{kink} at {place}");
            }
        }
        for place in [0.12, 0.3, 0.6, 0.95] {
            let line: f64 = splines.iter().zip(places).map(|(spline, knot)| spline.at(place) * (2.0 - knot)).sum();
            assert!((line - (2.0 - place)).abs() < 1e-9);
        }
    }
}

#[test]
fn a_smooth_flow_takes_under_half_of_the_rows() {
    let trial = Trial::usual([&smooth, &gentle]);
    assert!(trial.rows() < 30 && trial.decibels > 40.0, "{} rows, {} dB", trial.rows(), trial.decibels);
    assert!(trial.guided_steps().len() < trial.runs.len());
}

#[test]
fn a_larger_tolerance_trades_distance_for_rows() {
    let trials = [0.001, 0.01, 0.1].map(|tolerance| Trial::of(&Settings::default(), tolerance, [&smooth, &gentle]));
    assert!(trials.is_sorted_by(|finer, coarser| finer.rows() > coarser.rows() && finer.decibels > coarser.decibels));
}

#[test]
fn a_rough_term_is_run_at_every_step() {
    let rough = |step: usize, at: usize, _: f32| random::normal(2, step as u32, at);
    let conditional = Trial::usual([&rough, &gentle]);
    assert_eq!(conditional.runs.len(), 30);
    assert!(conditional.guided_steps().len() < 15 && conditional.decibels > 50.0);
    let guidance = Trial::usual([&smooth, &rough]);
    assert!(guidance.rows() == 60 && guidance.decibels > 100.0);
}

#[test]
fn a_jump_inside_a_stretch_is_found() {
    for from in 5..30 {
        let jump = |step: usize, _: usize, _: f32| if step < from { 0.0 } else { 3.0 };
        let with_jump = |step: usize, at: usize, latent: f32| smooth(step, at, latent) + jump(step, at, latent);
        for trial in [Trial::usual([&with_jump, &gentle]), Trial::usual([&smooth, &jump])] {
            assert!(trial.decibels > 36.0, "{} dB with a jump at step {from}: {:?}", trial.decibels, trial.runs);
        }
    }
}

#[test]
fn the_noise_of_8_bit_activations_is_not_taken_for_a_bend() {
    // 35 dB below the velocity.
    let noisy = |step: usize, at: usize, x: f32| smooth(step, at, x) + 0.025 * random::normal(2, step as u32, at);
    assert_eq!(Trial::usual([&noisy, &gentle]).rows(), Trial::usual([&smooth, &gentle]).rows());
}

#[test]
fn any_schedule_keeps_near_its_tolerance_and_ends_with_a_guided_run() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let settings =
            Settings { steps: random.usize(1..60), shift: 0.1 * 1000f64.powf(random.f64()), ..Settings::default() };
        let roughness = random.f32().powi(4);
        let field = |step: usize, at: usize, x: f32| roughness * random::normal(2, step as u32, at) - 0.5 * x;
        let tolerance = 0.001 * 1000f64.powf(random.f64());
        let trial = Trial::of(&settings, tolerance, [&field, &gentle]);
        // A roughness that is new at each step, and just passes, costs more than the bend that it is taken for.
        let error = 10f64.powf(-trial.decibels / 20.0);
        assert!(error < 4.0 * tolerance, "{settings:?}: {error} for {tolerance}: {:?}", trial.runs);
        assert!(trial.runs.len() <= 2 * settings.steps, "{settings:?}");
        assert_eq!(trial.runs.last(), Some(&(settings.steps - 1, true)));
    }
}
