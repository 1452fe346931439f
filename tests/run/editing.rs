//! Replacing a span, and continuing.

use m3::{Cancelled, Event, Recipe, StopReason};
use m3_runtime::music3::{Probe, Trace};
use m3_test_support::common::*;
use m3_test_support::listener::{entry, equals_a_run_alone};

/// A window's kept span ends 431 latents after its start, and the next starts 345 later. Samples are stereo.
fn values_of_windows(windows: usize) -> usize {
    2 * 512 * (431 + 345 * (windows - 1))
}

#[test]
fn a_replaced_song_keeps_the_codes_around_its_span_and_the_samples_before() {
    let folder = Folder::new();
    folder.run("--duration 18 --min-duration 0:18 --steps 1 --sample-format f32 --out a.wav");
    let (original, samples) = (Recipe::read(folder.path("a.json")).unwrap(), folder.samples("a.wav"));
    for words in ["", "--lyrics oh --caption jazz"] {
        folder.run(&format!("--replace a.json --from 0:12.4 --to 14 --seed 40 {words} --out b.wav"));
        let (edited, new) = (Recipe::read(folder.path("b.json")).unwrap(), folder.samples("b.wav"));
        assert!(edited.codes[..=310] == original.codes[..=310] && edited.codes[351..] == original.codes[351..]);
        assert!((311..=350).all(|step| edited.codes[step] != original.codes[step]));
        assert_eq!((edited.noise_seed, edited.stop_reason, new.len()), (5, original.stop_reason, samples.len()));
        // Frame 310 is first in the third window.
        let kept = values_of_windows(2);
        assert!(
            new[..kept] == samples[..kept] && new[..values_of_windows(3)] != samples[..values_of_windows(3)],
            "{words}"
        );
        assert_eq!(edited.earlier_text.len(), usize::from(!words.is_empty()));
        folder.run("--replay b.json --out c.wav");
        assert!(folder.read("c.wav") == folder.read("b.wav") && folder.read("c.json") == folder.read("b.json"));
    }

    // A later edit keeps the sound of both earlier texts, and an earlier one drops what it replaces.
    folder.run("--replace b.json --from 16.4 --to 17 --lyrics ah --out c.wav");
    let kept = values_of_windows(3);
    assert!(folder.samples("c.wav")[..kept] == folder.samples("b.wav")[..kept]);
    folder.run("--replace c.json --from 1 --to 2 --out d.wav");
    let frames =
        |name| Vec::from_iter(Recipe::read(folder.path(name)).unwrap().earlier_text.iter().map(|it| it.frames));
    assert_eq!([frames("c.json"), frames("d.json")], [vec![310, 410], vec![25]]);
}

#[test]
fn takes_are_the_best_candidates_by_the_models_own_probabilities() {
    let mut engine = engine(weights("q4_0-slim"));
    let recipe = generate(&mut engine, &request(90)).1.songs.remove(0).recipe;
    let mut all = recipe.replace(0.2, 0.6, 20, Some(5)).unwrap();
    all.takes = 5;
    let songs = generate(&mut engine, &all).1.songs;
    assert!(songs.is_sorted_by(|a, b| a.log_likelihood > b.log_likelihood));
    for song in &songs {
        // From the logits of a run that is forced step by step, where the stop code comes first.
        let trace = traced(&mut engine, &request(90), Some(&Trace::of_codes(&song.recipe.codes).unwrap()));
        let (semantic, depth) = (trace.seams["semantic_logits"].floats(), trace.seams["depth_logits"].floats());
        let log = |row: &[f32], code: u32| {
            f64::from(row[code as usize]) - row.iter().map(|&it| f64::from(it).exp()).sum::<f64>().ln()
        };
        let step = |step: usize| {
            let codes = &recipe.codes[step];
            let rest = (0..7).map(|book| log(&depth[(step * 7 + book) * 2 * 64..][..64], codes[book + 1]));
            log(&semantic[step * 2 * 129..][..129], codes[0] + 1) + rest.sum::<f64>()
        };
        let expected = (16..80).map(step).sum::<f64>() / 64.0;
        assert!((song.log_likelihood.unwrap() - expected).abs() < 1e-4, "{:?}, not {expected}", song.log_likelihood);

        let alone = generate(&mut engine, &recipe.replace(0.2, 0.6, song.recipe.seed, Some(1)).unwrap()).1;
        assert_eq!(alone.songs[0].recipe, song.recipe);
    }
    all.takes = 2;
    let best = generate(&mut engine, &all).1.songs;
    assert!(best.iter().map(|song| &song.recipe).eq(songs[..2].iter().map(|song| &song.recipe)));
}

#[test]
fn an_edit_is_the_same_in_a_batch_staged_or_interrupted() {
    let mut resident = engine(weights("q4_0-slim"));
    let recipe = generate(&mut resident, &request(240)).1.songs.remove(0).recipe;
    let mut edit = recipe.replace(8.6, 9.0, 3, Some(3)).unwrap();
    (edit.lyrics, edit.takes) = ("oh".into(), 2);
    let mut batch =
        [entry(request(3), None), entry(edit.clone(), Some(m3::Stage::Audition)), entry(edit.clone(), None)];
    resident.generate_batch(&mut batch);
    let [plain, cancelled, edited] = batch;
    assert!(cancelled.1.outcome.unwrap().unwrap_err().is::<Cancelled>());
    let audio = edited.1.audio.clone();
    [plain, edited].into_iter().for_each(|entry| equals_a_run_alone(&mut resident, entry));

    let limit = limit_that_stages(&resident, &edit);
    let (staged, report) = generate(&mut engine_on(weights("q4_0-slim"), |it| it.memory_limit = Some(limit)), &edit);
    assert!(staged == audio && report.peak_bytes <= limit);

    // The first window is rendered before the composer has come to the span.
    let mut first = None;
    let stopped = resident.generate(&edit, Probe::default(), &mut |event| match event {
        Event::Recipe { recipe, .. } => Err(m3::Error::msg(first.insert(recipe.clone()).seed)),
        _ => Ok(()),
    });
    assert!(stopped.is_err() && generate(&mut resident, &first.unwrap().replay()).0[0] == audio[0]);
}

#[test]
fn a_span_may_touch_either_end_and_must_be_in_the_song() {
    let folder = Folder::new();
    folder.run("--duration 2 --out a.wav");
    contains(&folder.run("--replace a.json --from 0 --to 2.01 --takes 2 --out-dir all"), "nothing to rank");
    assert_eq!(folder.json("all/take_02.json")["codes"].as_array().unwrap().len(), 51);
    for (words, message) in [
        ("--from 1", "--replace needs --from and --to"),
        ("--from 1 --to 1.01", "--to must be later than --from"),
        ("--from 1 --to 0:09", "the song runs from 0:00 to 0:02.0"),
        ("--from -1 --to 1", "--from is -1 s"),
        ("--from 1 --to 1:5", "minutes and seconds"),
        ("--from 0 --to 1 --duration 1", "--replace cannot go with --duration"),
        ("--from 0 --to 1 --candidates 17", "--candidates is 17"),
    ] {
        folder.refuses(&format!("--replace a.json {words}"), 2, message);
    }
    folder.refuses("--from 1", 2, "--from needs a recipe");
    folder.refuses("--replay a.json --extend 1", 2, "--replay cannot go with --extend");
}

#[test]
fn continuing_adds_something_or_says_why_not() {
    let mut engine = engine(stopping_weights());
    let ended = generate(&mut engine, &request(900)).1.songs.remove(0).recipe;
    assert_eq!(ended.stop_reason, Some(StopReason::End));
    // The song's own seed would draw its ending again.
    let more = generate(&mut engine, &continued(&ended, ended.frames(), ended.seed)).1.songs.remove(0);
    assert!(more.recipe.frames() >= ended.frames() + 250 && more.recipe.codes.starts_with(&ended.codes));

    let folder = Folder::new();
    folder.run("--duration 2 --min-duration 1 --sample-format f32 --out a.wav");
    folder.refuses("--continue a.json --duration 2", 2, "leaves nothing to add to the 0:02.0 that are kept");
    folder.refuses("--continue a.json --extend 3 --duration 4", 2, "leave out --duration");
    folder.refuses("--continue a.json --extend 5:59", 2, "room for 0.04 to 358.00 s");
    folder.refuses("--continue a.json --from 1 --prefix-frames 3", 2, "not both");
    let first = Recipe::read(folder.path("a.json")).unwrap();
    for (words, kept, seconds) in [("--extend 0:01.5", 50, 3.5), ("--from 0:01 --extend 2 --lyrics oh", 25, 3.0)] {
        folder.run(&format!("--continue a.json {words} --out b.wav"));
        let second = Recipe::read(folder.path("b.json")).unwrap();
        assert!(
            second.codes[..=kept] == first.codes[..=kept] && second.codes.get(kept + 1) != first.codes.get(kept + 1)
        );
        let length = folder.samples("b.wav").len() as f64 / 88_200.0;
        assert!((seconds..seconds + 0.1).contains(&length), "{words}: {length} s");
    }
    // The lengths that continuing gave the recipe do not outlast it.
    for words in ["--replay b.json --duration 1", "--continue b.json --from 0.4 --extend 0.6"] {
        folder.run(&format!("{words} --out c.wav"));
        assert!((25..=26).contains(&Recipe::read(folder.path("c.json")).unwrap().frames()), "{words}");
    }
    // The user's own least length does.
    folder.run("--replay a.json --duration 0.4 --out c.wav");
    assert_eq!(Recipe::read(folder.path("c.json")).unwrap().frames(), 26);
}

#[test]
fn new_text_leaves_the_sound_of_what_is_kept() {
    let folder = Folder::new();
    folder.run("--duration 9 --min-duration 9 --steps 1 --sample-format f32 --out a.wav");
    let opening = |name| folder.samples(name)[..values_of_windows(1)].to_vec();
    for words in ["--continue a.json --duration 10 --lyrics oh --out b.wav", "--replay b.json --lyrics ah --out c.wav"]
    {
        folder.run(words);
        assert!(opening(words.rsplit(' ').next().unwrap()) == opening("a.wav"), "{words}");
    }
    assert!(folder.samples("c.wav") != folder.samples("b.wav"));
}
