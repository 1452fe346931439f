//! Times a model's own products in each tiling, since no compiler's figures can say which an adapter runs fastest.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::bound::Bound;
use super::plan::Plan;
use super::{Form, Tiling, Variant, Wgpu};
use crate::ops::Linear;
use crate::suite::Excerpt;
use crate::{Device, Workload};

/// Those of one layer. Together their weights are larger than most GPUs' caches.
const PRODUCTS: usize = 4;
/// Without the time to compile. On a slow GPU the last tilings are not reached.
const MOST_TIME: Duration = Duration::from_secs(2);
/// Of one trial, so that the trip to the GPU and back does not count.
const LEAST_TIME: Duration = Duration::from_millis(20);
const ROUNDS: usize = 5;
/// A smaller gain may be chance.
const REAL_GAIN: f64 = 1.03;

/// It can be sent to another process.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contest {
    /// The same for products of the same weights and about as many rows, within one build.
    pub key: u64,
    workload: Workload,
    products: Vec<Excerpt>,
}

/// A tiling, with the products ready to run in it.
struct Entrant {
    tiling: Tiling,
    bound: Bound,
    /// The least that a run has taken.
    time: Duration,
}

impl Contest {
    /// Among the shapes that have most of the work. None if there are no products.
    pub fn among<'a>(workload: Workload, products: impl IntoIterator<Item = &'a Linear>) -> Option<Self> {
        let mut shapes = BTreeMap::new();
        for op in products {
            let matrices = || op.projections.iter().map(|projection| &projection.matrix);
            let weights = Vec::from_iter(matrices().map(|it| (it.dtype.to_string(), it.outputs, it.inputs)));
            let (work, _) = shapes.entry((op.input.rows.next_power_of_two(), weights)).or_insert((0, op));
            *work += op.input.rows * matrices().map(|it| it.outputs * it.inputs).sum::<usize>();
        }
        let mut shapes = Vec::from_iter(shapes);
        shapes.sort_by_key(|(_, (work, _))| Reverse(*work));
        let (shapes, products): (Vec<_>, Vec<_>) = (shapes.into_iter().take(PRODUCTS))
            .map(|(shape, (_, op))| (shape, Excerpt::new("", workload, op.clone().into(), Vec::new())))
            .unzip();
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((workload as u8, shapes));
        (!products.is_empty()).then_some(Self { key, workload, products })
    }

    /// The adapter's own tiling, unless another is faster. `begin` hears the number of each, and how many there are.
    pub fn winner(&self, adapter: &Wgpu, begin: &dyn Fn(usize, usize)) -> Result<Tiling> {
        let (device, form) = (adapter.device(), adapter.gpu.form);
        let ops = self.products.iter().map(|it| it.placed_on(&device)).collect::<Result<Vec<_>>>()?;
        let mut entrants: Vec<Entrant> = Vec::new();
        let mut shaders: Vec<Vec<Variant>> = Vec::new();
        let mut spent = Duration::ZERO;
        let rivals = form.tiling.rivals(self.workload);
        for (number, &tiling) in rivals.iter().enumerate() {
            begin(number, rivals.len());
            let plan = Plan::of_ops(&Form { tiling, ..form }, &ops, self.workload);
            let variants = Vec::from_iter(plan.dispatches().map(|dispatch| dispatch.variant.clone()));
            if shaders.contains(&variants) || spent > MOST_TIME {
                continue;
            }
            shaders.push(variants);
            let mut entrant = Entrant { tiling, bound: Bound::new(&adapter.gpu, &plan)?, time: Duration::MAX };
            // A driver may compile at the first run.
            entrant.bound.submit().and_then(|()| device.finish())?;
            spent += entrant.race(&device)?;
            entrants.push(entrant);
        }
        // In turns, as a GPU's clock rises and falls.
        for _ in 1..ROUNDS {
            if spent < MOST_TIME {
                spent += entrants.iter_mut().map(|entrant| entrant.race(&device)).sum::<Result<Duration>>()?;
            }
        }
        Ok(fastest(&Vec::from_iter(entrants.iter().map(|entrant| (entrant.tiling, entrant.time)))))
    }
}

impl Entrant {
    /// Gives how long that took.
    fn race(&mut self, device: &Device) -> Result<Duration> {
        let runs = LEAST_TIME.div_duration_f64(self.time).ceil().clamp(1.0, 1000.0) as u32;
        let start = Instant::now();
        (0..runs).try_for_each(|_| self.bound.submit())?;
        device.finish()?;
        self.time = self.time.min(start.elapsed() / runs);
        Ok(start.elapsed())
    }
}

/// The first is the adapter's own.
fn fastest(times: &[(Tiling, Duration)]) -> Tiling {
    let (own, own_time) = times[0];
    let faster = times.iter().filter(|(_, time)| time.mul_f64(REAL_GAIN) < own_time);
    faster.min_by_key(|(_, time)| *time).map_or(own, |(tiling, _)| *tiling)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_adapters_own_tiling_yields_only_to_a_real_gain() {
        let tilings = Tiling::USUAL.rivals(Workload::Bulk);
        let winner =
            |times: [u64; 3]| fastest(&Vec::from_iter(tilings.iter().copied().zip(times.map(Duration::from_millis))));
        assert_eq!([winner([100, 98, 120]), winner([100, 90, 80])], [tilings[0], tilings[2]]);
    }
}
