//! Synced lyrics: from the language model's attention to the time at which each line begins.

use std::fmt;
use std::ops::Range;

use anyhow::{Result, ensure};
use m3_message::{Field, message};
use m3_model::Weights;
use m3_model::alignment::Alignment;

use super::prompt::{Prompt, Tokenizer};
use super::text;
use super::windows::Geometry;
use crate::time::parse_time;

/// So that no single frame can forbid a path.
const LEAST_PROBABILITY: f32 = 1e-6;

/// The lines of a song, with their times. It displays as an LRC file.
///
/// The method has not been checked against the real model's singing, so the timing is unverified.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SyncedLyrics {
    /// The seconds at which each begins, and its words. Lines that a cut song did not reach are left out.
    pub lines: Vec<(f64, String)>,
}

impl SyncedLyrics {
    /// Reads an LRC file of m3's, whose times may have been corrected since. Lines with no time or no words are left out.
    pub fn parse(text: &str) -> Self {
        let line = |line: &str| {
            let (time, words) = line.trim().strip_prefix('[')?.split_once(']')?;
            Some((parse_time(time).ok()?, words.replace('\u{2060}', ""))).filter(|_| !words.trim().is_empty())
        };
        Self { lines: text.lines().filter_map(line).collect() }
    }
}

impl fmt::Display for SyncedLyrics {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "[by:m3, from the model's attention; the timing is unverified]")?;
        self.lines.iter().try_for_each(|(seconds, words)| {
            // LRC has no escapes, so what its readers would take for a time or a tag is broken up by a word joiner.
            let words = m3_files::one_line(words).replace('[', "[\u{2060}").replace('<', "<\u{2060}");
            let hundredths = (seconds * 100.0).round() as u64;
            writeln!(
                formatter,
                "[{:02}:{:02}.{:02}]{words}",
                hundredths / 6000,
                hundredths / 100 % 60,
                hundredths % 100
            )
        })
    }
}

/// Where a prompt's lyrics are, and which heads follow them.
#[derive(Clone)]
pub struct Aligner {
    pub alignment: Alignment,
    /// The lyrics' positions in the prompt.
    pub tokens: Range<usize>,
    /// Each sung line's first token, among those, and its words.
    lines: Vec<(usize, String)>,
}

impl Aligner {
    pub fn new(weights: &Weights, tokenizer: &Tokenizer, prompt: &Prompt) -> Result<Self> {
        let alignment = Alignment::find(weights.folder.as_deref(), &weights.configs().language_model)?;
        let (lyrics, tokens) = prompt.lyrics.clone();
        let ends = tokenizer.token_ends(&lyrics)?;
        let first_token = |(start, words): (usize, &str)| (ends.partition_point(|&end| end <= start), words.to_owned());
        let lines = Vec::from_iter(text::sung_lines(&lyrics).map(first_token));
        ensure!(!lines.is_empty(), message!(Invalid, "the song has no words to sync; leave out ", Field::Lrc));
        Ok(Self { alignment, tokens, lines })
    }

    /// `attention` is `[frames, tokens]`. A song that `has_ended` is taken to have sung all its lines.
    pub fn align(&self, attention: &[f32], has_ended: bool, geometry: &Geometry) -> SyncedLyrics {
        let seconds = |frames: usize| match frames {
            0 => 0.0,
            _ => geometry.samples(frames) as f64 / geometry.sample_rate() as f64,
        };
        let onsets = onsets(attention, self.tokens.len(), has_ended);
        let length = seconds(attention.len() / self.tokens.len());
        let timed = |(token, words): &(usize, String)| {
            Some(((seconds(*onsets.get(*token)?) + self.alignment.lead_seconds).clamp(0.0, length), words.clone()))
        };
        SyncedLyrics { lines: self.lines.iter().filter_map(timed).collect() }
    }
}

/// The frame at which the likeliest path reaches each token, up to its last. It starts at the first token, and at each
/// frame stays or takes the next.
fn onsets(attention: &[f32], tokens: usize, reads_all: bool) -> Vec<usize> {
    let mut best = vec![f64::NEG_INFINITY; tokens];
    best[0] = 0.0;
    let mut advanced = vec![false; attention.len()];
    for (row, advanced) in attention.chunks(tokens).zip(advanced.chunks_mut(tokens)).skip(1) {
        for token in (0..tokens).rev() {
            advanced[token] = token > 0 && best[token - 1] > best[token];
            best[token] =
                best[token - usize::from(advanced[token])] + f64::from(row[token].max(LEAST_PROBABILITY).ln());
        }
    }
    let likeliest = (0..tokens).max_by(|&a, &b| best[a].total_cmp(&best[b])).unwrap_or(0);
    let mut token = if reads_all && best[tokens - 1].is_finite() { tokens - 1 } else { likeliest };
    let mut onsets = vec![0; token + 1];
    for (frame, advanced) in advanced.chunks(tokens).enumerate().rev() {
        if advanced[token] {
            onsets[token] = frame;
            token -= 1;
        }
    }
    onsets
}

#[cfg(test)]
mod tests {
    use m3_model::sidecars::released_configs;

    use super::*;

    const TOKENS: usize = 40;

    /// Each token holds the attention for 3 to 12 frames. One frame in five looks elsewhere, and the first token draws
    /// some attention throughout. Returns the attention and each token's first frame.
    fn planted(seed: u64) -> (Vec<f32>, Vec<usize>) {
        let (mut random, mut attention, mut onsets) = (fastrand::Rng::with_seed(seed), Vec::new(), Vec::new());
        for token in 0..TOKENS {
            onsets.push(attention.len() / TOKENS);
            for _ in 0..random.usize(3..=12) {
                let mut row = Vec::from_iter((0..TOKENS).map(|_| 0.01 * random.f32()));
                row[0] += 0.05;
                row[if random.f32() < 0.2 { random.usize(..TOKENS) } else { token }] += 0.6;
                attention.extend(row);
            }
        }
        (attention, onsets)
    }

    #[test]
    fn planted_attention_gives_each_lines_time_with_the_lead() {
        let configs = released_configs();
        let geometry = Geometry::new(&configs.condition_encoder, 100);
        let lines = Vec::from_iter([4, 12, 20, 30].map(|token| (token, format!("line {token}"))));
        let alignment = Alignment::find(None, &configs.language_model).unwrap();
        let aligner = Aligner { alignment, tokens: 9..9 + TOKENS, lines };
        for seed in 0..20 {
            let (attention, onsets) = planted(seed);
            let whole = aligner.align(&attention, true, &geometry).lines;
            assert_eq!(whole.len(), 4);
            for ((seconds, words), (token, expected)) in whole.iter().zip(&aligner.lines) {
                let error = seconds - (onsets[*token] as f64 / 25.0 + 0.7);
                assert!(words == expected && error.abs() < 0.2, "seed {seed}: {words} is off by {error} s");
            }
            let cut = aligner.align(&attention[..onsets[26] * TOKENS], false, &geometry).lines;
            assert_eq!(cut.len(), 3, "seed {seed}");
        }
    }

    #[test]
    fn a_long_ending_that_looks_at_the_first_token_hides_no_line() {
        let (mut attention, expected) = planted(1);
        attention.extend([&[1.0][..], &[0.0; TOKENS - 1]].concat().repeat(20));
        assert!(onsets(&attention, TOKENS, true)[20].abs_diff(expected[20]) < 4);
        // With more tokens than frames, it gets as far as it can.
        assert!(onsets(&attention[..5 * TOKENS], TOKENS, true).len() <= 5);
    }

    #[test]
    fn times_are_written_in_hundredths() {
        let text = SyncedLyrics { lines: vec![(0.704, "la".into()), (119.999, "雨".into())] }.to_string();
        assert!(text.ends_with("unverified]\n[00:00.70]la\n[02:00.00]雨\n"), "{text}");
    }
}
