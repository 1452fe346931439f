//! The stop rule, and what must not change the audio.

use m3::speech::{Event, Request};
use m3::{Cancelled, Precision};
use m3_cuda_sim::Config;
use m3_model::Component;
use m3_quant::Tensor;
use m3_runtime::higgs::{Engine, Probe};

use crate::{BEGIN, END, devices, ends_at, engine, on_card, on_cpu, speak, voice, weights};

fn request(text: &str, voice_seed: Option<u64>) -> Request {
    let mut request = Request::new(text);
    (request.voice, request.max_rows) = (voice_seed.map(voice), 16);
    request
}

#[test]
fn higgs_stops_six_rows_after_the_first_codebook_ends() {
    for device in devices() {
        let (mut engine, mut request) = (engine("q8_0", device), request("Hi.", None));
        request.max_rows = 20;
        for (scene, marks, expected) in [
            ("the earliest end", &[(8, 0)][..], (15, 8, true)),
            ("ends before all have begun", &[(0, 0), (7, 0), (10, 0)], (17, 10, true)),
            ("ends in other codebooks, and a second end", &[(9, 3), (13, 0), (15, 0)], (20, 13, true)),
            ("an end too near the limit", &[(14, 0)], (20, 13, false)),
            ("no end", &[], (20, 13, false)),
        ] {
            let (audio, report) = speak(&mut engine, &request, Probe { script: &ends_at(marks), ..Probe::default() });
            let (piece, audio) = (&report.pieces[0], audio.concat());
            assert_eq!((piece.rows, piece.frames, piece.ended), expected, "{scene}");
            assert_eq!((audio.len(), audio[audio.len() - 1] != 0.0), (960 * piece.frames, piece.ended), "{scene}");
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn higgs_runs_no_step_past_the_last_row() {
    if m3_cuda_sim::skips_on_a_card() {
        return;
    }
    let (device, Some(gpu)) = on_card(&Config::default(), Precision::Fast) else { unreachable!() };
    let (mut engine, mut request) = (engine("q8_0", device), request("Hi.", None));
    request.max_rows = 30;
    let [_, early, late] = [8, 8, 10].map(|end| {
        speak(&mut engine, &request, Probe { script: &ends_at(&[(end, 0)]), whole: true, trace: false });
        gpu.take_report().graph_launches
    });
    assert_eq!(late, early + 2);
}

#[test]
fn higgs_codebooks_begin_in_turn_whatever_is_drawn() {
    let marks = Vec::from_iter((0..9).flat_map(|row| (0..8).map(move |codebook| (row, codebook))));
    let probe = Probe { script: &ends_at(&marks), trace: true, whole: false };
    let rows = speak(&mut engine("q8_0", on_cpu(Precision::Fast)), &request("Hi.", None), probe).1.trace.rows;
    let expected = Vec::from_iter(marks.iter().map(|(row, codebook)| if codebook > row { BEGIN } else { END }));
    assert_eq!((&rows[..72], rows.len()), (&expected[..], 15 * 8));
}

#[test]
fn higgs_a_kept_prefix_equals_a_fresh_one_and_another_clip_rebuilds_it() {
    for device in devices() {
        let mut used = engine("q8_0", device.clone());
        speak(&mut used, &request("First.", Some(1)), Probe::default());
        // `<|tts|>`, the transcript and its mark, the clip's mark and rows, `<|text|>`.
        let whole_prefix = 1 + 8 + 1 + 32 + 1;
        let mut roomier = request("Second.", Some(1));
        roomier.max_rows = 600;
        let mut heard = Vec::new();
        for (request, kept, is_new) in [(roomier, whole_prefix, false), (request("Second.", Some(2)), 0, true)] {
            let probe = Probe { script: &ends_at(&[(8, 0)]), trace: true, whole: false };
            let (audio, report) = speak(&mut used, &request, probe);
            let (fresh_audio, fresh) = speak(&mut engine("q8_0", device.clone()), &request, probe);
            assert_eq!((report.pieces[0].kept_tokens, fresh.pieces[0].kept_tokens), (kept, 0));
            assert_eq!(report.times.encode_s > 0.0, is_new);
            assert!(audio == fresh_audio && report.trace.logits == fresh.trace.logits);
            heard.push(audio);
        }
        assert!(heard[0] != heard[1]);
    }
}

#[test]
fn higgs_streamed_audio_equals_the_whole_decode() {
    for (device, lengths) in devices().zip([&[17, 18, 19, 26, 27, 42, 43, 220][..], &[33], &[33]]) {
        let (mut engine, mut request) = (engine("q8_0", device), request("Hi.", None));
        request.max_rows = 300;
        for &frames in lengths {
            let probe = Probe { script: &ends_at(&[(frames, 0)]), ..Probe::default() };
            let (streamed, whole) =
                (speak(&mut engine, &request, probe).0, speak(&mut engine, &request, Probe { whole: true, ..probe }).0);
            assert!(whole.len() == 1 && whole[0].len() == 960 * frames && (frames < 26 || streamed.len() > 1));
            assert!(streamed.concat() == whole[0], "{frames} frames");
        }
    }
}

#[test]
fn higgs_pieces_of_a_long_text_share_one_voice() {
    let mut engine = engine("q8_0", on_cpu(Precision::Fast));
    let probe = Probe { script: &ends_at(&[(9, 0)]), ..Probe::default() };
    // A clip's prefix has 43 tokens. With none, the first piece's text and its 16 rows make one of 29.
    for (clip, expected) in [(Some(1), [(53, 0), (53, 43), (53, 43)]), (None, [(12, 0), (39, 1), (39, 29)])] {
        let mut request = request("One here. Two here. 好的。", clip);
        request.piece_size = 10;
        let (audio, report) = speak(&mut engine, &request, probe);
        assert_eq!(
            Vec::from_iter(report.pieces.iter().map(|piece| (piece.prompt_tokens, piece.kept_tokens))),
            expected
        );
        assert_eq!((audio.concat().len(), report.samples), (3 * 9 * 960, 3 * 9 * 960));
    }
}

#[test]
fn higgs_a_cancelled_request_leaves_no_mark_on_the_next() {
    let (mut engine, first) = (engine("q8_0", on_cpu(Precision::Fast)), request("First.", Some(1)));
    let expected = speak(&mut engine, &first, Probe::default()).0;
    for events in [0, 1, 5] {
        let mut left = 0..events;
        let stop = &mut |_: Event| left.next().map(drop).ok_or(Cancelled.into());
        assert!(engine.speak(&request("Other.", Some(2)), Probe::default(), stop).unwrap_err().is::<Cancelled>());
        assert!(speak(&mut engine, &first, Probe::default()).0 == expected);
    }
}

#[test]
fn higgs_a_nan_names_its_network_and_gives_no_audio() {
    for (component, name, network) in [
        (Component::LanguageModel, "model.layers.1.mlp.up_proj.weight", "language model"),
        (Component::Codec, "acoustic_decoder.block.2.conv_t1.weight", "codec's decoder"),
        (Component::Codec, "acoustic_encoder.block.1.conv1.weight", "codec's encoder"),
        (Component::Codec, "hubert.feature_extractor.conv_layers.3.conv.weight", "codec's encoder"),
    ] {
        let mut weights = weights("f32");
        let shape = weights.shape(component, name).unwrap().to_vec();
        let mut values = weights.tensor(component, name).unwrap().to_f32();
        values[0] = f32::NAN;
        weights.insert(component, name, Tensor::from_f32(&shape, &values));
        let listener = &mut |event: Event| if let Event::Audio(_) = event { panic!("{name}") } else { Ok(()) };
        let mut engine = Engine::new(weights, on_cpu(Precision::Fast), None).unwrap();
        let error = engine.speak(&request("Hi.", Some(1)), Probe::default(), listener).unwrap_err().to_string();
        assert!(error.starts_with(&format!("the {network} gave a non-finite")), "{name}: {error}");
    }
}

#[test]
fn higgs_keeps_to_its_memory_plan() {
    let (mut engine, mut request) = (engine("q8_0", on_cpu(Precision::Fast)), request("One here. Two here.", Some(1)));
    (request.piece_size, request.max_rows) = (10, 220);
    let planned = engine.plan(&request).unwrap().0;
    let used = speak(&mut engine, &request, Probe { script: &ends_at(&[]), ..Probe::default() }).1.peak_bytes;
    assert!(used <= planned && planned < used * 3 / 2, "{used} of {planned}");
}

/// One layer at the released sizes, with a clip of the longest, on a card that checks launches but runs none.
#[cfg(target_os = "linux")]
#[test]
fn higgs_at_full_size_takes_one_graph_a_row() {
    if m3_cuda_sim::skips_on_a_card() {
        return;
    }
    let (device, Some(gpu)) = on_card(&Config { dry: true, ..Config::default() }, Precision::Fast) else {
        unreachable!()
    };
    let mut configs = m3_measure::bench::speech::configs(Some(1));
    configs.codec.hubert.num_hidden_layers = 1;
    let weights = m3_measure::bench::speech::synthetic_weights(&configs, "q8_0").unwrap();
    let (mut engine, mut request) = (Engine::new(weights, device, None).unwrap(), request("Hi.", None));
    speak(&mut engine, &request, Probe::default());
    let mut graphs = |request: &Request| {
        gpu.take_report();
        speak(&mut engine, request, Probe { whole: true, ..Probe::default() });
        let report = gpu.take_report();
        assert!(report.faults.is_empty(), "{:?}", report.faults);
        report.graph_launches
    };
    let short = graphs(&request);
    request.max_rows += 100;
    assert_eq!(graphs(&request), short + 100);
    request.voice = Some(m3::speech::Voice::new(crate::clip(1, 800_000), 8000).unwrap());
    graphs(&request);
}
