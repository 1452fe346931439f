//! The ways to store a matrix, each with its bytes and its error, and the choice among them.

use m3_model::rows::Rows;
use m3_quant::DType;

use crate::importance::Guide;
use crate::sensitivity::TRIAL;

const CANDIDATES: [DType; 7] = [DType::Q4_0, DType::Q4K, DType::Q5_0, DType::Q5K, DType::Q6K, DType::Q8_0, DType::F16];

/// The rows of a matrix on which each type is tried, spread evenly.
const SAMPLED_ROWS: usize = 16;

/// One way to store a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub dtype: DType,
    pub bytes: usize,
    error: f64,
}

/// What the noise in a matrix's output counts for. Either way, the error is taken to grow with the noise's energy.
#[derive(Clone, Copy, Debug)]
pub enum Stake {
    /// The error that was measured for the [`TRIAL`] type.
    Measured(f64),
    /// The error that is assumed for noise as strong as the output.
    Assumed(f64),
}

/// From the narrowest.
pub fn offers(matrix: &Rows, guide: &Guide, stake: Stake, bytes: impl Fn(DType) -> usize) -> Vec<Offer> {
    let sample = sample_rows(matrix);
    let noise = |dtype| {
        let mut errors = guide.encode(dtype, &[sample.len()], &sample).to_f32();
        errors.iter_mut().zip(&sample).for_each(|(decoded, value)| *decoded -= value);
        guide.energy(&errors)
    };
    let (error, energy) = match stake {
        Stake::Measured(error) => (error, noise(TRIAL)),
        Stake::Assumed(error) => (error, guide.energy(&sample)),
    };
    let offer =
        |dtype| Offer { dtype, bytes: bytes(dtype), error: noise(dtype) / energy.max(f64::MIN_POSITIVE) * error };
    CANDIDATES.into_iter().filter(|dtype| matrix.width().is_multiple_of(dtype.block_len())).map(offer).collect()
}

fn sample_rows(matrix: &Rows) -> Vec<f32> {
    let rows = matrix.runs().iter().flat_map(|run| (0..run.rows()).map(move |row| (run, row)));
    let mut values = Vec::new();
    for (run, row) in rows.step_by(matrix.len().div_ceil(SAMPLED_ROWS)) {
        let (start, row) = (values.len(), run.slice(row..row + 1));
        values.resize(start + matrix.width(), 0.0);
        row.decode(&mut values[start..]);
        row.release();
    }
    values
}

/// Starts from each tensor's first offer, and keeps taking the one that removes the most error for each byte.
pub fn spend(offers: &[Vec<Offer>], mut spare: usize) -> Vec<Offer> {
    let mut chosen: Vec<Offer> = offers.iter().map(|offers| offers[0]).collect();
    loop {
        let all = offers.iter().enumerate().flat_map(|(index, offers)| offers.iter().map(move |offer| (index, offer)));
        let affordable = all.filter_map(|(index, offer)| {
            let cost = offer.bytes.checked_sub(chosen[index].bytes).filter(|&cost| cost <= spare)?;
            let gain = chosen[index].error - offer.error;
            (gain > 0.0).then_some((gain / cost.max(1) as f64, index, *offer, cost))
        });
        let Some((_, index, offer, cost)) = affordable.max_by(|a, b| a.0.total_cmp(&b.0)) else { return chosen };
        (chosen[index], spare) = (offer, spare - cost);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_go_where_they_remove_the_most_error() {
        let offers = |bytes: usize, error: f64| {
            let offer = |step: usize| Offer {
                dtype: CANDIDATES[step],
                bytes: bytes * (4 + step),
                error: error / 4f64.powi(step as i32),
            };
            Vec::from_iter((0..4).map(offer))
        };
        let tensors = [offers(10, 1.0), offers(100, 1.0), offers(10, 0.001)];
        let sizes = |spare| Vec::from_iter(spend(&tensors, spare).iter().map(|offer| offer.bytes));
        assert_eq!(sizes(0), [40, 400, 40]);
        assert_eq!(sizes(125), [60, 500, 40]);
        assert_eq!(sizes(usize::MAX), [70, 700, 70]);
    }
}
