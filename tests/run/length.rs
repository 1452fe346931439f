//! How long a song is, and why.

use m3::{Event, Residency, Stage, StopReason};
use m3_runtime::music3::Probe;
use m3_test_support::common::*;

#[test]
fn with_no_duration_a_song_runs_to_its_stop_code_and_does_not_fade() {
    let mut request = request(1);
    request.settings.duration = None;
    let (audio, report) = generate(&mut engine(stopping_weights()), &request);
    let recipe = &report.songs[0].recipe;
    assert!(recipe.stop_reason == Some(StopReason::End) && recipe.frames() > 1);
    assert!(audio[0].last_chunk::<2>().unwrap().iter().all(|&sample| sample != 0.0));
}

#[test]
fn a_song_that_ends_by_itself_says_so() {
    let folder = Folder::new();
    folder.write("a.json", generate(&mut engine(stopping_weights()), &request(900)).1.songs[0].recipe.to_json());
    assert!(folder.run("--replay a.json --metrics metrics.json").contains("the model ended the song"));
    assert_eq!(folder.json("metrics.json")["stop_reason"], "end");
}

#[test]
fn a_cap_is_announced_and_fades_out() {
    let folder = Folder::new();
    assert!(folder.run("--duration 1 --sample-format f32").contains("--duration cut the song, so it fades out"));
    let samples = folder.samples("song.wav");
    let peak = |part: &[f32]| part.iter().fold(0.0f32, |peak, sample| peak.max(sample.abs()));
    assert!(peak(&samples[samples.len() - 200..]) < 1e-3 * peak(&samples[..200]));
}

#[test]
fn a_least_duration_counts_samples_and_wins_over_the_cap() {
    let mut request = request(250);
    request.settings.min_duration = Some(10.0);
    let (audio, report) = generate(&mut engine(stopping_weights()), &request);
    assert_eq!(report.songs[0].recipe.frames(), 251);
    assert!(audio[0].len() >= 2 * 441_000 && audio[0].len() == 2 * report.songs[0].samples);
}

#[test]
fn the_stop_code_is_allowed_as_soon_as_the_song_is_long_enough() {
    let (mut engine, mut request) = (engine(stopping_weights()), request(500));
    let free = generate(&mut engine, &request).1.songs.remove(0);
    let mut frames_lasting = |samples: usize| {
        request.settings.min_duration = Some((samples as f64 - 0.5) / 44_100.0);
        generate(&mut engine, &request).1.songs[0].recipe.frames()
    };
    assert_eq!(frames_lasting(free.samples), free.recipe.frames());
    assert!(frames_lasting(free.samples + 1) > free.recipe.frames());
}

#[test]
fn passing_the_trained_positions_is_announced_before_the_work() {
    let first_event = |frames| {
        let mut request = request(frames);
        request.lyrics = "la ".repeat(500);
        let stop =
            engine(weights("q4_0")).generate(&request, Probe::default(), &mut |event| anyhow::bail!("{event:?}"));
        stop.unwrap_err().to_string()
    };
    assert!(first_event(8999).contains("10240 trained positions after 349 s"), "{}", first_event(8999));
    assert!(first_event(8000).starts_with("Progress"));
}

/// Rendered window by window in turn with composing, on a second thread, and after it all.
#[test]
fn streamed_and_serial_samples_are_equal_around_every_window_edge() {
    let mut streaming = engine(weights("q4_0-slim"));
    let edges = |hop: usize| [199, 200, 201, 199 + hop, 200 + hop, 201 + hop].map(|frames| (hop, frames));
    for (hop, frames) in
        [edges(100), edges(150)].concat().into_iter().chain([(200, 201), (199, 400), (7, 215), (100, 1)])
    {
        let mut request = request(frames);
        request.settings.hop_frames = hop;
        streaming.set_overlap(frames % 2 == 0);
        let (streamed, report) = generate(&mut streaming, &request);
        let seconds = report.songs[0].samples as f64 / 44_100.0;
        assert!(
            (-0.025..0.025).contains(&(seconds - frames as f64 / 25.0)),
            "{frames} frames at hop {hop}: {seconds} s"
        );

        let limit = limit_that_stages(&streaming, &request);
        let mut serial = engine_on(weights("q4_0-slim"), |options| options.memory_limit = Some(limit));
        assert_eq!(serial.plan(&request).unwrap().residency, Some(Residency::Staged));
        assert!(generate(&mut serial, &request).0 == streamed, "{frames} frames at hop {hop}");
    }
}

#[test]
fn audio_comes_while_the_song_is_still_being_composed() {
    let mut composed = 0;
    let stop = engine(weights("q4_0")).generate(&request(1000), Probe::default(), &mut |event| match event {
        Event::Progress { stage: Stage::Compose, done, .. } => {
            composed = done;
            Ok(())
        }
        Event::Audio { samples: [_, ..], .. } => Err(m3::Cancelled.into()),
        _ => Ok(()),
    });
    assert!(stop.unwrap_err().is::<m3::Cancelled>());
    assert_eq!(composed, 201);
}
