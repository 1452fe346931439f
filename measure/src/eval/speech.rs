//! Comparing variants of Higgs Audio.
//!
//! A variant is fed the rows that the reference drew. Those very codes would give both the same audio, so each is heard
//! through the codes that it finds likeliest after them.

use anyhow::Result;
use m3_runtime::higgs::{Engine, Probe, Request};

use super::Comparison;
use super::logits::top;

/// What the reference said.
pub struct Utterance {
    request: Request,
    rows: Vec<u32>,
    frames: usize,
    heard: Heard,
}

struct Heard {
    /// For each frame, and each of its codebooks, the logits that it was drawn from.
    logits: Vec<Vec<f32>>,
    audio: Vec<f32>,
}

impl Heard {
    fn new(engine: &mut Engine, by_row: &[f32], rows: &[u32], frames: usize) -> Result<Self> {
        let codec = &engine.weights().configs().codec;
        let (codebooks, codes, choices) = (codec.num_codebooks, codec.codebook_size, by_row.len() / rows.len());
        // Codebook `c` runs `c` rows behind.
        let places = (0..frames).flat_map(|frame| (0..codebooks).map(move |book| (frame + book) * codebooks + book));
        let logits = Vec::from_iter(places.map(|place| by_row[place * choices..][..choices].to_vec()));
        let likeliest = |frame: &[Vec<f32>]| frame.iter().map(|logits| top(&logits[..codes])[0] as u32).collect();
        let audio = engine.decode(&Vec::from_iter(logits.chunks(codebooks).map(likeliest)))?;
        Ok(Self { logits, audio })
    }
}

impl Utterance {
    /// The request must be of one piece.
    pub fn record(reference: &mut Engine, request: Request) -> Result<Self> {
        let report = reference.speak(&request, Probe { trace: true, ..Probe::default() }, &mut |_| Ok(()))?;
        let (trace, frames) = (report.trace, report.pieces[0].frames);
        let heard = Heard::new(reference, &trace.logits, &trace.rows, frames)?;
        Ok(Self { request, rows: trace.rows, frames, heard })
    }

    pub fn compare(&self, variant: &mut Engine, comparison: &mut Comparison) -> Result<()> {
        let logits = variant.follow(&self.request, &self.rows)?;
        let (own, heads) = (Heard::new(variant, &logits, &self.rows, self.frames)?, comparison.heads.len());
        for (index, (a, b)) in self.heard.logits.iter().zip(&own.logits).enumerate() {
            comparison.heads[index % heads].add(a, b);
        }
        comparison.add_channel(&self.heard.audio, &own.audio);
        Ok(())
    }
}
