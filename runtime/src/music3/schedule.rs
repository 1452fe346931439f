//! The Euler steps of one window.

use super::options::Settings;

/// The first steps settle a window's shape, so they always run both guidance rows.
const WARM_UP: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    /// 0 is noise, 1 is data.
    pub time: f32,
    pub length: f32,
    /// Whether the unconditional row runs. If not, its last difference from the conditional one is used again.
    pub both_rows: bool,
}

pub fn steps(settings: &Settings) -> Vec<Step> {
    let Settings { steps: count, shift, uncond_interval, guidance, .. } = *settings;
    let time = |index: usize| {
        let noise = 1.0 - index as f64 / count as f64;
        1.0 - (shift * noise / (1.0 + (shift - 1.0) * noise)) as f32
    };
    let step = |index: usize| Step {
        time: time(index),
        length: time(index + 1) - time(index),
        both_rows: guidance != 1.0 && (index < WARM_UP || index.is_multiple_of(uncond_interval) || index + 1 == count),
    };
    (0..count).map(step).collect()
}

/// The rows that go through the DiT if every step is run.
pub fn rows(steps: &[Step]) -> usize {
    steps.iter().map(|step| 1 + usize::from(step.both_rows)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unconditional_row_runs_as_often_as_in_audio_cpp() {
        let runs = |uncond_interval| {
            steps(&Settings { uncond_interval, ..Settings::default() }).iter().filter(|step| step.both_rows).count()
        };
        assert_eq!([1, 2, 3, 4].map(runs), [30, 17, 12, 10]);
    }

    #[test]
    fn a_shift_spends_more_steps_on_high_noise() {
        let steps = steps(&Settings { steps: 4, shift: 3.0, ..Settings::default() });
        // The noise levels 3 t / (1 + 2 t) of t = 1, 3/4, 1/2, 1/4.
        assert_eq!(Vec::from_iter(steps.iter().map(|step| 1.0 - step.time)), [1.0, 0.9, 0.75, 0.5]);
        assert_eq!(steps.iter().map(|step| step.length).sum::<f32>(), 1.0);
    }
}
