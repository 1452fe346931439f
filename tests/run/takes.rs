//! Several takes in one pass.

use m3::StopReason;
use m3_runtime::music3::Engine;
use m3_test_support::common::*;

/// Each take stops by itself, and is the song that its seed gives alone.
pub fn takes_equal_single_runs(engine: &mut Engine, takes: usize, frames: usize) -> Vec<StopReason> {
    let mut request = request(frames);
    (request.takes, request.seed, request.settings.min_duration) = (takes, u64::MAX - 1, Some(0.01));
    let (audio, report) = generate(engine, &request);
    request.takes = 1;
    for (take, song) in report.songs.iter().enumerate() {
        let (alone, report) = generate(engine, &request);
        assert!(alone[0] == audio[take] && report.songs[0].recipe == song.recipe, "take {take}");
        request.seed = request.seed.wrapping_add(1);
    }
    report.songs.iter().filter_map(|song| song.recipe.stop_reason).collect()
}

#[test]
fn each_of_sixteen_takes_equals_a_run_of_its_own() {
    let endings = takes_equal_single_runs(&mut engine(stopping_weights()), 16, 60);
    assert!(endings.contains(&StopReason::End) && endings.contains(&StopReason::Duration), "{endings:?}");
    takes_equal_single_runs(&mut engine(weights("f32")), 3, 5);
}

#[test]
fn takes_share_an_opening_and_the_first_continues_it_exactly() {
    let (mut engine, mut request) = (engine(weights("q4_0-slim")), request(20));
    let alone = generate(&mut engine, &request).0;
    (request.takes, request.prefix_frames) = (3, 8);
    let (audio, report) = generate(&mut engine, &request);
    assert!(audio[0] == alone[0]);
    let first = &report.songs[0].recipe;
    for (take, song) in report.songs.iter().enumerate().skip(1) {
        assert!(song.recipe.codes[..9] == first.codes[..9] && song.recipe.codes[9] != first.codes[9]);
        // A fork is the same as continuing from the first take's recipe.
        let mut continued = continued(first, 8, song.recipe.seed);
        (continued.settings, continued.noise_seed) = (request.settings.clone(), None);
        assert!(generate(&mut engine, &continued).0[0] == audio[take]);
    }
}

#[test]
fn takes_are_numbered_and_never_replace_earlier_ones() {
    let folder = Folder::new();
    let output = ends_with(0, &mut folder.command("--takes 2 --out-dir ."));
    assert_eq!(String::from_utf8(output.stdout).unwrap().replace('\\', "/"), "./take_01.wav\n./take_02.wav\n");
    folder.run("--takes 2 --seed 6 --format flac");
    assert_eq!(folder.json("take_02.json")["codes"], folder.json("take_03.json")["codes"]);
    assert!(folder.path("take_04.flac").exists() && folder.names().len() == 8);
    folder.refuses("--takes 2 --out a.wav", 2, "--out-dir");
}
