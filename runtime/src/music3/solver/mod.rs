//! Follows a flow's Euler steps, but runs the network at only some of them.
//!
//! The velocities of the other steps come from a spline through the nearest runs. Ahead of the last run it is a straight
//! line, and each new run bends it, which corrects the steps that were already taken. How far the new velocity is from
//! the line through the two before it sets the next gap, so a rough path is run at every step. The conditional velocity
//! and guidance's addition to it are followed apart, since the second costs a row of its own and changes more slowly.
//!
//! `docs/dev/accuracy.md` has the trials that the constants come from.

use std::f64::consts::PI;
use std::rc::Rc;

use anyhow::Result;

use super::schedule::Step;

/// It keeps a trained network's latents about 40 dB from running every step.
pub const TOLERANCE: f64 = 0.01;
/// For weights of under 6 bits, which cost the real model more than that.
pub const COARSE_TOLERANCE: f64 = 0.02;

/// The runs that a spline goes through. More gain nothing.
const KNOTS: usize = 4;
/// A stretch that turns out to cost over so many shares of the tolerance is taken again, in two.
const MOST_SHARES: f64 = 2.0;

// A flow enlarges some errors in ways that no velocity shows. So at `TOLERANCE` a stretch takes at most these shares:
/// Of the whole path.
const OF_PATH: f64 = 0.11;
/// Of the way that lies behind it, since an early error changes what is made.
const OF_PAST: f64 = 0.41;
/// Of the way that is left after it, since the last steps turn sharply.
const OF_REST: f64 = 1.05;
/// Guidance's stretches may be so many times as long, but for the early ones.
const GUIDANCE_REACH: f64 = 2.0;
/// They are planned to cost up to so many shares, and the others up to one.
const GUIDANCE_SHARES: f64 = 1.5;

/// Where a run of the network is: before a step, with the latents so far.
pub struct Run<'a> {
    pub index: usize,
    pub latents: &'a [f32],
    pub is_guided: bool,
}

pub struct Solver<'a> {
    pub steps: &'a [Step],
    /// The error to aim for, as a share of the latents' size. It is above 0.
    pub tolerance: f64,
    /// Whether there is an unconditional row.
    pub has_guidance: bool,
}

/// A step, and the velocity there.
type Knot = (usize, Rc<[f32]>);

/// One term of the velocity, at the last few steps at which it was computed.
#[derive(Clone, Default)]
struct Term {
    knots: Vec<Knot>,
    /// Its steps before this one are in [`Path::settled`].
    settled_steps: usize,
    /// The step by which it must be computed again.
    due: usize,
    reach: f64,
    shares: f64,
}

/// All that is known after some runs.
#[derive(Clone)]
struct Path {
    /// The noise, plus the steps that no later run will correct.
    settled: Vec<f32>,
    /// The conditional velocity, and then any guidance.
    terms: Vec<Term>,
}

impl Term {
    fn last_step(&self) -> usize {
        self.knots.last().map_or(0, |(step, _)| *step)
    }
}

impl Solver<'_> {
    /// From noise to latents. `network` gives the conditional velocity and, for a guided run, what guidance adds to it.
    pub fn solve(&self, noise: &[f32], mut network: impl FnMut(Run) -> Result<Vec<Vec<f32>>>) -> Result<Vec<f32>> {
        let term = |reach, shares| Term { reach, shares, ..Term::default() };
        let mut path = Path { settled: noise.to_vec(), terms: vec![term(1.0, 1.0)] };
        path.terms.extend(self.has_guidance.then(|| term(GUIDANCE_REACH, GUIDANCE_SHARES)));
        // As it was after the last guided run.
        let mut guided_path = path.clone();
        loop {
            let (index, is_guided) = self.next_run(&path);
            let latents = self.latents(&path, index);
            let velocities = network(Run { index, latents: &latents, is_guided })?;

            let size = root_mean_square(latents.into_iter());
            let bends = path.terms.iter().zip(&velocities).map(|(term, new)| self.bend(term, index, new) / size);
            let bends = Vec::from_iter(bends);
            let is_too_long = |(term, &bend): (&Term, &f64)| {
                index > term.last_step() + 1 && self.cost(term.last_step(), index, bend) > MOST_SHARES
            };
            if let Some(rough) = path.terms.iter().zip(&bends).rposition(is_too_long) {
                if rough > 0 {
                    path.clone_from(&guided_path);
                }
                let term = &mut path.terms[rough];
                term.due = term.last_step().midpoint(index);
                continue;
            }

            for ((term, velocity), bend) in path.terms.iter_mut().zip(velocities).zip(bends) {
                self.add_knot(term, (index, velocity.into()), bend, &mut path.settled);
                term.due = self.due(term, bend);
            }
            if index + 1 == self.steps.len() {
                return Ok(self.latents(&path, self.steps.len()));
            }
            if is_guided {
                guided_path.clone_from(&path);
            }
        }
    }

    /// The rows that a straight path takes, which is the fewest.
    pub fn fewest_rows(&self) -> usize {
        let mut rows = 0;
        let still = |run: Run| {
            let velocities = vec![vec![0.0]; 1 + usize::from(run.is_guided)];
            rows += velocities.len();
            Ok(velocities)
        };
        self.solve(&[1.0], still).expect("it cannot fail");
        rows
    }

    /// Guidance runs early if it would otherwise need a run of its own before the next.
    fn next_run(&self, path: &Path) -> (usize, bool) {
        let conditional = &path.terms[0];
        let Some(guidance) = path.terms.get(1) else { return (conditional.due, false) };
        let index = conditional.due.min(guidance.due);
        let following = (2 * index - conditional.last_step()).min(self.steps.len() - 1);
        (index, guidance.due == index || guidance.due < following)
    }

    /// The latents before step `index`, as far as they are known.
    fn latents(&self, path: &Path, index: usize) -> Vec<f32> {
        let mut latents = path.settled.clone();
        for term in &path.terms {
            self.take_steps(term, index, &mut latents);
        }
        latents
    }

    /// Adds a term's unsettled steps before `end`.
    fn take_steps(&self, term: &Term, end: usize, latents: &mut [f32]) {
        let places = Vec::from_iter(term.knots.iter().map(|(step, _)| self.place(*step)));
        for (knot, (_, velocity)) in term.knots.iter().enumerate() {
            let spline = Spline::of_one(&places, knot);
            let share = |index: usize| f64::from(self.steps[index].length) * spline.at(self.place(index));
            let weight = (term.settled_steps..end).map(share).sum::<f64>() as f32;
            for (latent, velocity) in latents.iter_mut().zip(velocity.iter()) {
                *latent += weight * velocity;
            }
        }
    }

    /// A stretch is settled once it has two knots on either side, or if the second bends so sharply that a spline through
    /// it would swing.
    fn add_knot(&self, term: &mut Term, knot: Knot, bend: f64, settled: &mut [f32]) {
        let previous = term.last_step();
        if matches!(term.knots[..], [.., (start, _), _] if self.cost(start, previous, bend) > MOST_SHARES) {
            self.take_steps(term, previous, settled);
            term.settled_steps = previous;
            term.knots.drain(..term.knots.len() - 1);
        }
        if term.knots.len() == KNOTS {
            term.knots.remove(0);
        }
        term.knots.push(knot);
        if term.knots.len() == KNOTS {
            self.take_steps(term, previous, settled);
            term.settled_steps = previous;
        }
    }

    /// Where a step lies on the splines' axis, which stretches both ends of the path, as velocities change fastest there.
    fn place(&self, index: usize) -> f64 {
        let Step { time, length, .. } = self.steps[index];
        (1.0 - 2.0 * f64::from(time) - f64::from(length)).clamp(-1.0, 1.0).acos() / PI
    }

    /// The size of a term's second divided difference, with a new velocity. It is infinite until there are three.
    fn bend(&self, term: &Term, index: usize, new: &[f32]) -> f64 {
        let [.., (first, older), (second, old)] = &term.knots[..] else { return f64::INFINITY };
        let [first, second, third] = [*first, *second, index].map(|step| self.place(step));
        let ahead = ((third - second) / (second - first)) as f32;
        let misses = new.iter().zip(old.iter().zip(older.iter()));
        let misses = misses.map(|(new, (old, older))| new - (old + ahead * (old - older)));
        root_mean_square(misses) / ((third - first) * (third - second))
    }

    /// What a straight line would cost the steps between two runs, in shares of the tolerance. The errors of
    /// different stretches add as squares.
    fn cost(&self, start: usize, end: usize, bend: f64) -> f64 {
        let sag = |index: usize| (self.place(index) - self.place(start)) * (self.place(end) - self.place(index));
        let area: f64 = (start + 1..end).map(|index| f64::from(self.steps[index].length) * sag(index)).sum();
        bend * area / (self.tolerance * f64::from(self.steps[end].time - self.steps[start].time).sqrt())
    }

    /// The furthest step that a term which bends so much can wait for. The last is always run.
    fn due(&self, term: &Term, bend: f64) -> usize {
        let start = term.last_step();
        let last = self.steps.len() - 1;
        let Step { time, length, .. } = self.steps[start];
        // Errors grow as the square of a stretch, and faster near the path's ends.
        let slack = (self.tolerance / TOLERANCE).sqrt();
        let can_wait = |end: &usize| {
            let end_time = f64::from(self.steps[*end].time);
            let near_ends = f64::min(OF_PAST * f64::from(time + length), term.reach * OF_REST * (1.0 - end_time));
            let longest = f64::min(slack * term.reach * OF_PATH, slack.sqrt() * near_ends);
            end_time - f64::from(time) <= longest && self.cost(start, *end, bend) <= term.shares
        };
        (start + 2..=last).take_while(can_wait).last().unwrap_or(last.min(start + 1))
    }
}

fn root_mean_square(values: impl ExactSizeIterator<Item = f32>) -> f64 {
    let count = values.len();
    (values.map(|value| f64::from(value).powi(2)).sum::<f64>() / count as f64).sqrt()
}

/// The natural cubic spline that is 1 at one knot and 0 at the others, which makes it the weight of that knot's value.
struct Spline<'a> {
    places: &'a [f64],
    values: [f64; KNOTS],
    /// The second derivatives.
    curvatures: [f64; KNOTS],
}

impl<'a> Spline<'a> {
    fn of_one(places: &'a [f64], knot: usize) -> Self {
        let values: [f64; KNOTS] = std::array::from_fn(|index| f64::from(index == knot));
        let width = |index: usize| places[index + 1] - places[index];
        let slope = |index: usize| (values[index + 1] - values[index]) / width(index);
        // The equation that makes the slope continuous at an inner knot: its own coefficient, and its right side.
        let equation =
            |index: usize| (2.0 * (width(index - 1) + width(index)), 6.0 * (slope(index) - slope(index - 1)));
        let mut curvatures = [0.0; KNOTS];
        match places.len() {
            ..3 => {}
            3 => curvatures[1] = equation(1).1 / equation(1).0,
            _ => {
                let [(first, first_turn), (second, second_turn)] = [1, 2].map(equation);
                let determinant = first * second - width(1).powi(2);
                curvatures[1] = (first_turn * second - width(1) * second_turn) / determinant;
                curvatures[2] = (second_turn * first - width(1) * first_turn) / determinant;
            }
        }
        Self { places, values, curvatures }
    }

    /// Past the last knot it goes straight on.
    fn at(&self, place: f64) -> f64 {
        let Self { places, values, curvatures } = self;
        if places.len() == 1 {
            return values[0];
        }
        let end = places.partition_point(|knot| *knot < place).clamp(1, places.len() - 1);
        let width = places[end] - places[end - 1];
        let after = (place - places[end - 1]) / width;
        let before = 1.0 - after;
        let curve = |share: f64| (share.max(0.0).powi(3) - share) * width * width / 6.0;
        before * values[end - 1]
            + after * values[end]
            + curve(before) * curvatures[end - 1]
            + curve(after) * curvatures[end]
    }
}

#[cfg(test)]
mod tests;
