//! How far one head's predictions are from another's, step by step.

use serde::Serialize;

/// The candidates that sampling looks at.
const TOP: usize = 50;

/// Neighbouring steps are alike, so the standard error comes from the means of runs of this many.
const RUN: usize = 25;

#[derive(Debug, Serialize)]
pub struct Summary {
    /// In nats: the mean of KL(reference ‖ variant).
    pub kl: f64,
    /// None with under two runs of steps.
    pub kl_standard_error: Option<f64>,
    pub kl_p99: f64,
    pub top50_overlap: f64,
    pub argmax_agreement: f64,
}

/// One entry for each step.
#[derive(Clone, Default)]
pub struct Steps {
    divergences: Vec<f64>,
    overlap: f64,
    agreements: usize,
}

fn log_softmax(logits: &[f32]) -> impl Iterator<Item = f64> {
    let highest = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let total: f64 = logits.iter().map(|&logit| (f64::from(logit) - highest).exp()).sum();
    logits.iter().map(move |&logit| f64::from(logit) - highest - total.ln())
}

/// The best codes, the best first.
pub fn top(logits: &[f32]) -> Vec<usize> {
    let better = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
    let mut codes = Vec::from_iter(0..logits.len());
    codes.select_nth_unstable_by(TOP.min(logits.len()) - 1, better);
    codes.truncate(TOP);
    codes.sort_by(better);
    codes
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

impl Steps {
    pub fn add(&mut self, reference: &[f32], variant: &[f32]) {
        let terms = log_softmax(reference).zip(log_softmax(variant)).map(|(p, q)| p.exp() * (p - q));
        self.divergences.push(terms.sum::<f64>().max(0.0));
        let (reference, variant) = (top(reference), top(variant));
        self.overlap += reference.iter().filter(|code| variant.contains(code)).count() as f64 / reference.len() as f64;
        self.agreements += usize::from(reference[0] == variant[0]);
    }

    pub fn len(&self) -> usize {
        self.divergences.len()
    }

    pub fn summary(&self) -> Summary {
        let runs: Vec<f64> = self.divergences.chunks_exact(RUN).map(mean).collect();
        let (centre, count) = (mean(&runs), runs.len() as f64);
        let variance = runs.iter().map(|run| (run - centre).powi(2)).sum::<f64>() / (count - 1.0);
        let mut sorted = self.divergences.clone();
        sorted.sort_by(f64::total_cmp);
        Summary {
            kl: mean(&sorted),
            kl_standard_error: (runs.len() > 1).then(|| (variance / count).sqrt()),
            kl_p99: sorted[(99 * sorted.len()).div_ceil(100) - 1],
            top50_overlap: self.overlap / self.len() as f64,
            argmax_agreement: self.agreements as f64 / self.len() as f64,
        }
    }
}
