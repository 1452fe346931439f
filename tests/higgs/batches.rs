//! Several pieces and several requests in one step, and the redrawing of pieces that go wrong.

use std::collections::BTreeSet;

use m3::speech::{Event, Listener, Report, Request, Voices};
use m3::{Cancelled, Precision, Result};
use m3_runtime::higgs::{Engine, Probe};

use crate::{CHOICES, END, devices, engine, on_cpu, speak, voice, weights};

/// Under [`flat`] sampling, a script that ends a piece at each of some rows with some probability, and nowhere else.
fn may_end(rows: impl IntoIterator<Item = usize>, probability: f32) -> Vec<Vec<f32>> {
    let rows = Vec::from_iter(rows);
    let mut script = crate::ends_at(&Vec::from_iter(rows.iter().map(|&row| (row, 0))));
    let logit = 10.0 * (CHOICES as f32 * probability / (1.0 - probability)).ln();
    rows.iter().for_each(|&row| script[row][END as usize] = logit);
    script
}

fn flat(text: &str, seed: u64) -> Request {
    let mut request = Request::new(text);
    (request.temperature, request.top_k, request.top_p) = (10.0, 0, 1.0);
    (request.seed, request.max_rows, request.live) = (seed, 24, false);
    request
}

#[derive(Default)]
struct Heard {
    audio: Vec<f32>,
    outcome: Option<Result<Report>>,
    /// The events before it cancels.
    patience: Option<usize>,
}

impl Listener for Heard {
    fn event(&mut self, event: Event) -> Result<()> {
        assert!(self.outcome.is_none());
        if let Event::Audio(samples) = event {
            self.audio.extend_from_slice(samples);
        }
        self.patience = self.patience.map(|left| left.checked_sub(1).ok_or(Cancelled)).transpose()?;
        Ok(())
    }

    fn outcome(&mut self, outcome: Result<Report>) {
        assert!(self.outcome.replace(outcome).is_none());
    }
}

#[test]
fn higgs_pieces_and_requests_keep_the_samples_that_they_have_alone() {
    // Lanes end at different rows, so others take over their seats at different times.
    let script = may_end(8..17, 0.4);
    let probe = Probe { script: &script, ..Probe::default() };
    // A small error changes a draw only now and then, so the CPU, which is quick, has many seeds.
    let scenes = [
        ("One. Two here. Three now. Four again. Five, last.", 12),
        ("One. Two here. Three now.", 1),
        ("One. Two here.", 1),
    ];
    for (device, (text, seeds)) in devices().zip(scenes) {
        let (mut engine, mut lengths) = (engine("q8_0", device), BTreeSet::new());
        for seed in 0..seeds {
            let mut requests =
                [flat(text, 3 * seed + 1), flat("Other. And more.", 3 * seed + 2), flat("Third.", 3 * seed + 3)];
            requests.iter_mut().for_each(|request| (request.piece_size, request.batch) = (10, 1));
            requests[0].voice = Some(voice(1));
            (requests[2].temperature, requests[2].top_k, requests[2].live) = (9.0, 900, true);
            let alone = requests.each_ref().map(|request| speak(&mut engine, request, probe));

            requests[0].batch = 4;
            let mut heard: [Heard; 3] = Default::default();
            let all = requests.iter().zip(&mut heard).map(|(request, heard)| (request, heard as &mut dyn Listener));
            engine.speak_batch(all.collect(), probe);
            for ((audio, report), heard) in alone.iter().zip(heard) {
                assert!(heard.outcome.unwrap().is_ok() && heard.audio == audio.concat(), "seed {seed}");
                lengths.extend(report.pieces.iter().map(|piece| piece.frames));
            }
        }
        assert!(lengths.len() > 1);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn higgs_pieces_share_each_pass_over_the_weights_as_far_as_memory_allows() {
    if m3_cuda_sim::skips_on_a_card() {
        return;
    }
    let config = m3_cuda_sim::Config { dry: true, ..Default::default() };
    let (device, Some(gpu)) = crate::on_card(&config, Precision::Fast) else { unreachable!() };
    let mut request = Request::new("The keeper climbed the stairs and lit the lamp. ".repeat(8));
    (request.piece_size, request.max_rows, request.live) = (50, 20, false);
    request.voice = Some(m3::speech::Voice::from_codes(vec![vec![0; 8]]));
    let needed = |batch| {
        let mut request = request.clone();
        request.batch = batch;
        engine("q8_0", device.clone()).plan(&request).unwrap().0
    };
    let steps = |memory_limit: Option<u64>, max_rows| {
        let (mut engine, mut request) =
            (Engine::new(weights("q8_0"), device.clone(), memory_limit).unwrap(), request.clone());
        request.max_rows = max_rows;
        gpu.take_report();
        speak(&mut engine, &request, Probe::default());
        gpu.take_report().graph_launches
    };
    // What one more row for each piece costs.
    let passes = |limit| steps(limit, 21) - steps(limit, 20);
    assert_eq!([None, Some(needed(4)), Some(needed(1))].map(passes), [1, 2, 8]);
}

#[test]
fn higgs_a_request_that_fails_or_is_cancelled_leaves_the_others_whole() {
    let mut engine = engine("q8_0", on_cpu(Precision::Fast));
    let requests = [flat("Cancelled.", 1), flat("<|sfx:none|>", 2), flat("Whole.", 3)];
    let expected = speak(&mut engine, &requests[2], Probe::default()).0.concat();
    for patience in [0, 2, 9] {
        let mut heard = [Heard { patience: Some(patience), ..Heard::default() }, Heard::default(), Heard::default()];
        let all = requests.iter().zip(&mut heard).map(|(request, heard)| (request, heard as &mut dyn Listener));
        engine.speak_batch(all.collect(), Probe::default());
        let [cancelled, refused, whole] = heard;
        assert!(cancelled.outcome.unwrap().unwrap_err().is::<Cancelled>() && refused.outcome.unwrap().is_err());
        assert!(whole.outcome.unwrap().is_ok() && whole.audio == expected);
    }
}

#[test]
fn higgs_redraws_a_piece_that_runs_to_the_limit_or_ends_far_too_early() {
    let mut engine = engine("q8_0", on_cpu(Precision::Fast));
    // Its 24 letters need 12 frames. An end at row 9 is too early, one at 14 will do, and with none the limit cuts it.
    let (script, text) = (may_end([9, 14], 0.4), "These words take some seconds.");
    let (mut outcomes, probe) = (Vec::new(), Probe { script: &script, ..Probe::default() });
    for seed in 0..60 {
        let mut request = flat(text, seed);
        let mut draw = |request: &Request| {
            let mut warnings = 0;
            let report = engine.speak(request, probe, &mut |event| {
                warnings += usize::from(matches!(event, Event::Message(_)));
                Ok(())
            });
            report.map(|mut report| (report.pieces.remove(0), report.samples, warnings)).unwrap()
        };
        let (piece, samples, warnings) = draw(&request);
        assert!(samples == 960 * piece.frames && warnings == usize::from(piece.frames != 14));
        assert!(piece.frames == 14 || piece.draws == 3, "it gave up after {} draws", piece.draws);
        // With a listener who waits, what has run on is kept. What has ended before any of it was heard is not.
        request.live = true;
        let live = draw(&request).0;
        assert!(live.draws <= piece.draws && (live.frames != 9 || live.draws == 3));
        outcomes.push((piece.draws, piece.frames, live.draws, live.frames));
    }
    for seen in [(1, 14, 1, 14), (2, 14, 2, 14), (2, 14, 1, 17), (3, 17, 1, 17), (3, 17, 2, 17), (3, 9, 3, 9)] {
        assert!(outcomes.contains(&seen), "{seen:?} is not in {outcomes:?}");
    }
}

#[test]
fn higgs_keeps_several_voices_and_makes_a_stock_one_once() {
    let mut used = engine("q8_0", on_cpu(Precision::Fast));
    let script = crate::ends_at(&[(40, 0)]);
    let probe = Probe { script: &script, ..Probe::default() };
    let voices = [voice(1), Voices::default().get("Alloy").unwrap(), Voices::default().get("nova").unwrap()];
    let [first, second] = [0, 1].map(|_| {
        voices.clone().map(|voice| {
            let mut request = flat("Hi.", 0);
            (request.voice, request.temperature) = (Some(voice), 0.5);
            let (audio, report) = speak(&mut used, &request, probe);
            assert!(audio == speak(&mut engine("q8_0", on_cpu(Precision::Fast)), &request, probe).0);
            (audio, report.times.encode_s > 0.0, report.pieces[0].prompt_tokens - report.pieces[0].kept_tokens)
        })
    });
    assert!(first.iter().all(|(_, is_new, run)| *is_new && *run > 40) && first[1].0 != first[2].0);
    assert!(second.iter().all(|(_, is_new, run)| !is_new && *run == "Hi.".len() + 1));
}
