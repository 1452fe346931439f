//! The delay pattern. Codebook `c` runs `c` rows behind the first, so one pass of the model draws a whole row.
//!
//! ```text
//! row          0  1  2  3  4  5
//! codebook 0   a  b  c  d  >  >      a to d: frames
//! codebook 1   <  a  b  c  d  >      <: the mark for the beginning
//! codebook 2   <  <  a  b  c  d      >: the mark for the end
//! ```

use anyhow::{Result, ensure};
use m3_model::higgs::Codec;

/// A code for each codebook: of one frame, or of one row.
pub type Codes = Vec<u32>;

#[derive(Clone, Copy)]
pub struct Pattern {
    pub codebooks: usize,
    begin: u32,
    end: u32,
}

impl Pattern {
    pub fn new(codec: &Codec) -> Self {
        Self { codebooks: codec.num_codebooks, begin: codec.codebook_size as u32, end: codec.codebook_size as u32 + 1 }
    }

    /// The rows that there are more than frames.
    pub fn lag(&self) -> usize {
        self.codebooks - 1
    }

    /// For frames that come from outside.
    pub fn check(&self, frames: &[Codes]) -> Result<()> {
        let Self { codebooks, begin, .. } = *self;
        let is_sound = |frame: &Codes| frame.len() == codebooks && frame.iter().all(|&code| code < begin);
        let form = format!("they must be one or more frames, each of {codebooks} codes from 0 to {}", begin - 1);
        ensure!(!frames.is_empty() && frames.iter().all(is_sound), form);
        Ok(())
    }

    pub fn delay(&self, frames: &[Codes]) -> Vec<Codes> {
        let code = |row: usize, codebook: usize| match row.checked_sub(codebook) {
            None => self.begin,
            Some(frame) => frames.get(frame).map_or(self.end, |codes| codes[codebook]),
        };
        (0..frames.len() + self.lag()).map(|row| (0..self.codebooks).map(|index| code(row, index)).collect()).collect()
    }

    /// For each codebook that has not begun by `row`, what takes the place of its draw.
    pub fn forced(&self, row: usize) -> impl Iterator<Item = Option<u32>> {
        (0..self.codebooks).map(move |codebook| (codebook > row).then_some(self.begin))
    }
}

/// Collects the frames of rows as they are drawn, and applies the stop rule.
pub struct Undelay {
    pattern: Pattern,
    pub rows: Vec<Codes>,
    pub frames: Vec<Codes>,
    /// Their final number, once the first codebook has ended.
    length: Option<usize>,
}

impl Undelay {
    pub fn new(pattern: Pattern) -> Self {
        Self { pattern, rows: Vec::new(), frames: Vec::new(), length: None }
    }

    pub fn has_ended(&self) -> bool {
        self.length == Some(self.frames.len())
    }

    /// The rows that are sure to be needed yet: those that finish the last frame, were the next row to end the audio.
    pub fn rows_wanted(&self) -> usize {
        self.length.map_or(self.pattern.lag(), |length| length - self.frames.len())
    }

    /// Takes the next row, unless the last has come.
    pub fn push(&mut self, row: &[u32]) {
        let Pattern { codebooks, begin, end } = self.pattern;
        if self.has_ended() {
            return;
        }
        // The reference does not look for the end until every codebook has begun.
        if row[0] == end && self.rows.len() >= codebooks {
            self.length.get_or_insert(self.rows.len());
        }
        self.rows.push(row.to_vec());
        if let Some(first) = self.rows.len().checked_sub(codebooks) {
            // The codec has no sound for a stray mark. The reference takes code 0, which is reported to give a burst.
            let code = |codebook: usize| match self.rows[first + codebook][codebook] {
                code if code < begin => code,
                _ => self.frames.last().map_or(0, |previous| previous[codebook]),
            };
            self.frames.push((0..codebooks).map(code).collect());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn higgs_rows_are_frames_delayed_and_come_back_to_them() {
        let pattern = Pattern { codebooks: 3, begin: 98, end: 99 };
        let frames = [[10, 20, 30], [11, 21, 31], [12, 22, 32], [13, 23, 33]].map(Vec::from);
        let rows = [[10, 98, 98], [11, 20, 98], [12, 21, 30], [13, 22, 31], [99, 23, 32], [99, 99, 33]];
        assert_eq!(pattern.delay(&frames), rows);
        let mut undelay = Undelay::new(pattern);
        for row in rows {
            assert!(!undelay.has_ended());
            undelay.push(&row);
        }
        undelay.push(&[1, 2, 3]);
        assert!(undelay.has_ended() && undelay.frames == frames);
    }

    #[test]
    fn higgs_marks_inside_the_audio_hold_the_code_before() {
        let mut undelay = Undelay::new(Pattern { codebooks: 2, begin: 98, end: 99 });
        [[99, 98], [11, 20], [98, 99], [13, 22]].iter().for_each(|row| undelay.push(row));
        assert_eq!(undelay.frames, [[0, 20], [11, 20], [11, 22]]);
    }
}
