//! Comparing variants of Higgs Audio.
//!
//! A variant is fed the rows that the reference drew. Those very codes would give both the same audio, so each is heard
//! through the codes that it finds likeliest after them.

use anyhow::{Context, Result};
use m3_runtime::higgs::{Engine, Probe, Request};
use m3_runtime::music3::{Seam, Trace};

use super::Comparison;
use super::logits::top;
use super::reference::{TextSample, ensure_comparable};

/// For each frame and each of its codebooks, the `logits` that it was drawn from; and the `audio` of the likeliest codes.
fn heard(engine: &mut Engine, by_row: &[f32], rows: &[u32], frames: usize) -> Result<Trace> {
    let codec = &engine.weights().configs().codec;
    let (codebooks, codes, choices) = (codec.num_codebooks, codec.codebook_size, by_row.len() / rows.len().max(1));
    // Codebook `c` runs `c` rows behind.
    let places = (0..frames).flat_map(|frame| (0..codebooks).map(move |book| (frame + book) * codebooks + book));
    let logits = places.map(|place| by_row.get(place * choices..(place + 1) * choices)).collect::<Option<Vec<_>>>();
    let logits = logits.context("the reference has more frames than rows")?;
    let likeliest = |frame: &[&[f32]]| frame.iter().map(|logits| top(&logits[..codes])[0] as u32).collect();
    let audio = engine.decode(&Vec::from_iter(logits.chunks(codebooks).map(likeliest)))?;
    let seam = |shape, values: &[f32]| Seam { integer: false, shape, words: bytemuck::cast_slice(values).to_vec() };
    let seams =
        [("logits", seam(vec![logits.len(), choices], &logits.concat())), ("audio", seam(vec![audio.len()], &audio))];
    Ok(Trace { seams: seams.map(|(name, seam)| (name.into(), seam)).into() })
}

impl TextSample {
    pub fn request(&self) -> Request {
        let mut request = Request::new(&self.text);
        request.seed = self.seed;
        request.max_rows = self.max_rows;
        request
    }

    /// Has the reference say it, in one piece. The trace also has the `rows` that it drew.
    pub fn record(&mut self, reference: &mut Engine) -> Result<Trace> {
        let report = reference.speak(&self.request(), Probe { trace: true, ..Probe::default() }, &mut |_| Ok(()))?;
        self.frames = report.pieces[0].frames;
        let mut trace = heard(reference, &report.trace.logits, &report.trace.rows, self.frames)?;
        let words = report.trace.rows;
        trace.seams.insert("rows".into(), Seam { integer: true, shape: vec![words.len()], words });
        Ok(trace)
    }

    pub fn compare(&self, reference: &Trace, variant: &mut Engine, comparison: &mut Comparison) -> Result<()> {
        let rows = &reference.seams.get("rows").context("the reference has no rows")?.words;
        let logits = variant.follow(&self.request(), rows)?;
        let own = heard(variant, &logits, rows, self.frames)?;
        ensure_comparable(reference, &own, ["logits", "audio"])?;
        let [first, second] =
            [reference, &own].map(|trace| &trace.seams["logits"]).map(|it| it.floats().chunks(it.shape[1]));
        let heads = comparison.heads.len();
        first.zip(second).enumerate().for_each(|(index, (a, b))| comparison.heads[index % heads].add(a, b));
        comparison.add_channel(reference.seams["audio"].floats(), own.seams["audio"].floats());
        Ok(())
    }
}
