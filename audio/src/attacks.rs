//! Finding sudden sounds, such as drum hits. A lossy codec spreads its noise over a whole window, and the part of it
//! that comes before such a sound is heard as a smear.

/// The samples of each channel that are judged together.
pub const STEP: usize = 64;

/// An attack has this many times the energy of what came before.
const RISE: f32 = 4.0;
/// What a step keeps of the last one's envelope. It bridges the gaps between a low note's cycles.
const DECAY: f32 = 0.9;
/// But the envelope is at most this many times the last step's energy, so that a click does not hide the next.
const MOST_LAG: f32 = 300.0;
/// The energy of a step at -70 dBFS, under which nothing counts.
const FLOOR: f32 = STEP as f32 * 1e-7;

/// A codec's windows, in the order that MP3 and AAC number them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Window {
    Long,
    Start,
    /// Several in the place of one, which keep the noise close to an attack.
    Short,
    Stop,
}

impl Window {
    /// The one that follows, given whether it and the one after it have an attack. Only `Start` fits between a long
    /// window and short ones, and only `Stop` after them.
    pub fn next(self, has_attack: bool, next_has_attack: bool) -> Self {
        match (self, has_attack, next_has_attack) {
            (_, true, _) | (Self::Short, _, true) => Self::Short,
            (Self::Short, ..) => Self::Stop,
            (.., true) => Self::Start,
            _ => Self::Long,
        }
    }
}

/// The recent peak of some energy.
#[derive(Clone, Copy, Default)]
struct Envelope {
    peak: f32,
    /// It joins the peak a step late, so that a rise which is spread over two steps counts in full.
    last: f32,
}

impl Envelope {
    fn jumps_to(&mut self, energy: f32) -> bool {
        let jumps = energy > RISE * self.peak.max(FLOOR);
        *self = Self { peak: (DECAY * self.peak).min(MOST_LAG * self.last).max(self.last), last: energy };
        jumps
    }
}

/// Follows one channel, and also its slope, in which a cymbal stands out from a louder bass.
#[derive(Clone, Copy, Default)]
struct Channel {
    sample: f32,
    level: Envelope,
    slope: Envelope,
}

impl Channel {
    fn has_attack(&mut self, step: impl Iterator<Item = f32>) -> bool {
        let mut level = 0.0;
        let mut slope = 0.0;
        for sample in step {
            level += sample * sample;
            slope += (sample - self.sample).powi(2);
            self.sample = sample;
        }
        self.level.jumps_to(level) | self.slope.jumps_to(slope)
    }
}

pub struct Attacks(Vec<Channel>);

impl Attacks {
    pub fn new(channels: u16) -> Self {
        Self(vec![Channel::default(); channels.into()])
    }

    /// Takes each channel's sample in turn, and says of each [`STEP`] whether any channel has an attack there.
    pub fn find(&mut self, samples: &[f32]) -> Vec<bool> {
        let count = self.0.len();
        let has_attack = |step: &[f32]| {
            let channels = self.0.iter_mut().enumerate();
            channels.fold(false, |any, (first, it)| any | it.has_attack(step[first..].iter().copied().step_by(count)))
        };
        samples.chunks(STEP * count).map(has_attack).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quiet_cymbal_over_a_bass_is_an_attack_and_the_bass_is_none() {
        let bass = |at: usize| 0.8 * (at as f32 / 170.0).sin();
        let cymbal =
            |at: usize| if (100 * STEP..110 * STEP).contains(&at) { 0.03 * (at as f32 * 2.0).sin() } else { 0.0 };
        let samples = Vec::from_iter((0..200 * STEP).flat_map(|at| [bass(at), bass(at) + cymbal(at)]));
        let found = Attacks::new(2).find(&samples);
        // The bass itself begins in the first steps.
        assert_eq!(Vec::from_iter((5..200).filter(|&step| found[step])), [100, 101]);
    }

    #[test]
    fn a_click_does_not_hide_the_next() {
        let samples = Vec::from_iter((0..80 * STEP).map(|at| if at % (8 * STEP) == 9 { 0.9 } else { 0.0 }));
        let found = Attacks::new(1).find(&samples);
        assert!((0..80).all(|step| found[step] == (step % 8 == 0)), "{found:?}");
    }
}
