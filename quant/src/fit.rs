//! The search for scales, shared by all block formats.
//!
//! A *group* is a run of values that share a scale. Sixteen groups are searched at once, one to a lane. Each trial
//! rounds the values on some grid, solves for the scale that suits those codes best, and is judged by the weighted
//! squared error that is left.
//!
//! The obvious scale puts a group's largest value on the last code. Letting that value clip a little, or fall short of
//! the last code, often suits the others better, so each trial puts it at another place. Each format lists its places.
//! q6_k stores its scales in 8 bits, so it then tries the two on either side of the best one, and q4_k and q5_k try the
//! four 6-bit pairs of a scale and a minimum around theirs.

use crate::lanes::{LANES, Lanes};

/// Beyond what any block can store, yet small enough that no sum below overflows.
const LARGEST: f32 = 1e9;

/// Sixteen groups of `N` values, transposed so that each group has a lane.
pub struct Groups<const N: usize, W> {
    values: [Lanes; N],
    weights: W,
}

/// How much each value's error counts. A trait, so that the usual uniform case costs nothing.
pub trait Weighting {
    fn weigh(&self, index: usize, term: Lanes) -> Lanes;
}

pub struct Uniform;

impl Weighting for Uniform {
    #[inline(always)]
    fn weigh(&self, _: usize, term: Lanes) -> Lanes {
        term
    }
}

pub struct Importance<const N: usize>([Lanes; N]);

impl<const N: usize> Importance<N> {
    /// Scales each group's weights to a largest of one, over a floor: a value said not to matter is still kept
    /// roughly, and a group of zero importance is fitted uniformly.
    #[inline(always)]
    pub fn new(importance: &[f32]) -> Self {
        let mut weights = transpose::<N>(importance, 0.0);
        let mut largest = Lanes::ZERO;
        for weight in &weights {
            largest = largest.max(*weight);
        }
        for weight in &mut weights {
            *weight = *weight * largest.reciprocal() + 1e-3;
        }
        Self(weights)
    }
}

impl<const N: usize> Weighting for Importance<N> {
    #[inline(always)]
    fn weigh(&self, index: usize, term: Lanes) -> Lanes {
        self.0[index] * term
    }
}

#[inline(always)]
fn transpose<const N: usize>(values: &[f32], lowest: f32) -> [Lanes; N] {
    let values = &values[..LANES * N];
    let mut out = [Lanes::ZERO; N];
    for (index, column) in out.iter_mut().enumerate() {
        *column = Lanes::from_fn(|lane| values[lane * N + index]).clamp(lowest, LARGEST);
    }
    out
}

/// The grid `scale * code - offset`.
#[derive(Clone, Copy)]
pub struct Grid {
    pub scale: Lanes,
    pub offset: Lanes,
}

/// The trial with the least error so far, in each lane. Ties go to the earlier trial.
pub struct Best<const K: usize> {
    error: Lanes,
    choice: [Lanes; K],
}

impl<const K: usize> Best<K> {
    #[inline(always)]
    pub fn new() -> Self {
        Self { error: Lanes::splat(f32::INFINITY), choice: [Lanes::ZERO; K] }
    }

    #[inline(always)]
    pub fn offer(&mut self, error: Lanes, choice: [Lanes; K]) {
        for (kept, offered) in self.choice.iter_mut().zip(choice) {
            *kept = error.if_less(self.error, offered, *kept);
        }
        self.error = error.min(self.error);
    }

    /// The compiler picks a loop's vector width from how its results are used. Made to store them whole, it does
    /// not narrow the search to suit the few lanes at a time that go into a block.
    #[inline(always)]
    pub fn choice(self) -> [Lanes; K] {
        std::hint::black_box(self.choice)
    }
}

impl<const N: usize, W: Weighting> Groups<N, W> {
    #[inline(always)]
    pub fn new(values: &[f32], weights: W) -> Self {
        Self { values: transpose(values, -LARGEST), weights }
    }

    /// The least and the greatest of each group's values and zero.
    #[inline(always)]
    fn range(&self) -> (Lanes, Lanes) {
        let (mut least, mut greatest) = (Lanes::ZERO, Lanes::ZERO);
        for &x in &self.values {
            (least, greatest) = (least.min(x), greatest.max(x));
        }
        (least, greatest)
    }

    /// The weighted sums of `q`, `q * q` and `q * x`, for the codes `q` nearest to `position(x)`.
    #[inline(always)]
    fn moments(&self, (low, high): (f32, f32), position: impl Fn(Lanes) -> Lanes) -> [Lanes; 3] {
        let [mut sum_q, mut sum_qq, mut sum_qx] = [Lanes::ZERO; 3];
        for (index, &x) in self.values.iter().enumerate() {
            let q = position(x).round_within(low, high);
            let weighted = self.weights.weigh(index, q);
            sum_q += weighted;
            sum_qq += weighted * q;
            sum_qx += weighted * x;
        }
        [sum_q, sum_qq, sum_qx]
    }

    /// The best `scale` for `x = scale * code`. Each trial puts the value of largest magnitude at one of `peaks`.
    #[inline(always)]
    pub fn fit_scale(&self, codes: (f32, f32), peaks: &[f32]) -> Lanes {
        self.search(codes, peaks)[0]
    }

    /// The scale of [`fit_scale`](Self::fit_scale), to round with, and a slightly larger one to store.
    ///
    /// A least-squares fit falls short of its data by the share of their energy that it misses: 0.7% at four bits.
    /// That shrinks every layer's output alike, so it adds up where noise averages out. The second scale undoes it.
    /// In q4_0 that raises the RMSE by 0.4%, but lowers the KL divergence of SmolLM2's output by 4%.
    #[inline(always)]
    pub fn fit_unbiased_scale(&self, codes: (f32, f32), peaks: &[f32]) -> [Lanes; 2] {
        let [scale, captured] = self.search(codes, peaks);
        let mut energy = Lanes::ZERO;
        for (index, &x) in self.values.iter().enumerate() {
            energy += self.weights.weigh(index, x) * x;
        }
        [scale, scale * (energy * captured.reciprocal()).clamp(1.0, 1.05)]
    }

    /// The best trial's scale, and the energy of its fit.
    #[inline(always)]
    fn search(&self, codes: (f32, f32), peaks: &[f32]) -> [Lanes; 2] {
        let (least, greatest) = self.range();
        let per_peak = (least + greatest).if_less(Lanes::ZERO, least, greatest).reciprocal();
        let mut best = Best::new();
        for &peak in peaks {
            let gain = per_peak * peak;
            let [_, sum_qq, sum_qx] = self.moments(
                codes,
                #[inline(always)]
                |x| x * gain,
            );
            let scale = sum_qx * sum_qq.reciprocal();
            // The error, less the sum of squares that every trial has in common.
            best.offer(Lanes::ZERO - scale * sum_qx, [scale, scale * sum_qx]);
        }
        best.choice()
    }

    /// The best grid with codes in `0..=top` and an offset of zero or more. Each trial lets the least and the
    /// greatest value overhang the ends of the grid by a pair of `overhangs`, in steps.
    #[inline(always)]
    pub fn fit_grid(&self, top: f32, overhangs: &[(f32, f32)]) -> Grid {
        let (least, greatest) = self.range();
        let per_range = (greatest - least).reciprocal();
        let (mut sum_w, mut sum_x) = (Lanes::ZERO, Lanes::ZERO);
        for (index, &x) in self.values.iter().enumerate() {
            sum_w += self.weights.weigh(index, Lanes::splat(1.0));
            sum_x += self.weights.weigh(index, x);
        }
        let mut best = Best::new();
        for &(below, above) in overhangs {
            let gain = per_range * (top + below + above);
            let shift = least * gain + below;
            let [sum_q, sum_qq, sum_qx] = self.moments(
                (0.0, top),
                #[inline(always)]
                |x| x * gain - shift,
            );
            // When all codes are equal only rounding is left of the determinant, and the trial's own scale serves.
            let determinant = sum_w * sum_qq - sum_q * sum_q;
            let solved = (sum_w * sum_qx - sum_q * sum_x) / determinant;
            let slope = (sum_w * sum_qq * 1e-5).if_less(determinant, solved, gain.reciprocal());
            let offset = (slope * sum_q - sum_x) / sum_w;
            let scale = offset.if_less(Lanes::ZERO, sum_qx * sum_qq.reciprocal(), slope).max(Lanes::ZERO);
            let offset = offset.max(Lanes::ZERO);
            let error =
                scale * (scale * sum_qq - (sum_qx + offset * sum_q) * 2.0) + offset * (offset * sum_w + sum_x * 2.0);
            best.offer(error, [scale, offset]);
        }
        let [scale, offset] = best.choice();
        Grid { scale, offset }
    }

    /// The weighted squared error of rounding to `grid`.
    #[inline(always)]
    pub fn error(&self, grid: Grid, (low, high): (f32, f32)) -> Lanes {
        let gain = grid.scale.reciprocal();
        let mut sum = Lanes::ZERO;
        for (index, &x) in self.values.iter().enumerate() {
            let raised = x + grid.offset;
            let miss = raised - (raised * gain).round_within(low, high) * grid.scale;
            sum += self.weights.weigh(index, miss) * miss;
        }
        sum
    }
}

/// `K` trials from `first` to `last`, evenly spaced.
pub const fn spread<const K: usize>(first: f32, last: f32) -> [f32; K] {
    let mut trials = [0.0; K];
    let mut i = 0;
    while i < K {
        trials[i] = first + (last - first) * i as f32 / (K - 1) as f32;
        i += 1;
    }
    trials
}
