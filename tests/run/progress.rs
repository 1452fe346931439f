//! What a user sees while a song is made, and before.

use m3::{Event, Outlook, Request};
use m3_runtime::music3::{Engine, Probe};
use m3_test_support::common::*;

fn outlooks(engine: &mut Engine, request: &Request) -> Vec<Outlook> {
    let mut outlooks = Vec::new();
    let listener = &mut |event: Event| {
        if let Event::Outlook(outlook) = event {
            outlooks.push(outlook);
        }
        Ok(())
    };
    engine.generate(request, Probe::default(), listener).unwrap();
    outlooks
}

#[test]
fn the_outlook_rises_to_the_songs_length_and_never_counts_to_the_cap() {
    let mut open = request(1);
    (open.settings.duration, open.settings.min_duration, open.settings.steps, open.takes) = (None, Some(13.0), 2, 2);
    let heard = outlooks(&mut engine(stopping_weights()), &open);
    let last = heard[heard.len() - 1];
    assert!(last.length == Some(last.made) && last.made == last.composed && last.seconds_left == Some(0.0));
    assert!(heard.is_sorted_by_key(|it| it.made) && heard.iter().all(|it| it.made <= it.composed));
    assert!(heard.iter().any(|it| it.made > 0.0 && it.length.is_none()));
    assert!(heard.iter().all(|it| it.length == last.length || (it.length, it.seconds_left) == (None, None)));

    let capped = outlooks(&mut engine(weights("q4_0-slim")), &request(250));
    assert!(capped.iter().all(|it| it.length == Some(10.0)) && capped[0].may_end_sooner);
    assert!(capped.iter().all(|it| it.seconds_left.is_some() == (it.made > 0.0)));
}

#[test]
fn quiet_leaves_only_what_needs_attention() {
    let folder = Folder::new();
    contains(&folder.run("--out a.wav"), "denoising: 0:00 of 0:00");
    assert_eq!(says(0, folder.command("--quiet --out a.wav")), "a.wav\n");
    assert_eq!(folder.run("-q --lyrics [Verse]la").lines().count(), 1);
}

#[test]
fn short_help_is_short_and_long_help_teaches_the_caption() {
    let folder = Folder::new();
    let [short, long] = ["-h", "--help"].map(|option| says(0, folder.bare(option)));
    assert!(short.lines().count() <= 50 && short.contains("speech") && !short.contains("--hop-frames <N>"), "{short}");
    assert!(long.contains("Basic Attributes: bpm is") && long.contains("--hop-frames"));
}
