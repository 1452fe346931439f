//! Files for release. `tools/check_files.py` measures their loudness and reads their tags with ffmpeg.

use m3::audio::{AudioWriter, Cover, Format, Signal, Tags};
use m3_test_support::common::*;

const COVER: &[u8] = include_bytes!("cover.png");

#[test]
fn tags_change_no_sample_and_a_replay_has_them_again() {
    let folder = Folder::new();
    folder.write("cover.png", COVER);
    for (words, name, has_tags) in [
        ("--sample-format f32", "bare.wav", false),
        ("", "usual.mp3", true),
        ("--replay bare.json", "final.flac", true),
        ("--replay bare.json --loudness -20", "final.wav", true),
        ("--no-tags", "none.flac", false),
        ("--replay none.json", "again.flac", false),
    ] {
        folder.run(&format!("{words} --out {name}"));
        assert_eq!(Tags::read(folder.path(name)).unwrap().comment.is_some(), has_tags, "{name}");
    }
    folder.run("--sample-format f32 --title 雨 --cover cover.png --out tagged.wav");
    assert!(folder.samples("tagged.wav") == folder.samples("bare.wav"));

    for kind in ["wav", "flac", "mp3"] {
        let finish =
            "--title 雨 --artist Zoë --album Ночь --cover cover.png --loudness -20 --true-peak -3 --sample-rate 48000";
        folder.run(&format!("--duration 1 {finish} --out {kind}.{kind}"));
        let tags = Tags::read(folder.path(&format!("{kind}.{kind}"))).unwrap();
        assert_eq!([tags.title, tags.artist, tags.album, tags.lyrics].map(Option::unwrap), ["雨", "Zoë", "Ночь", "la"]);
        assert!(tags.cover == Cover::new(COVER).ok() && tags.comment.unwrap().contains("MiniMax-Music3"));
        folder.run(&format!("--replay {kind}.json --out again.{kind}"));
        assert!(folder.read(&format!("again.{kind}")) == folder.read(&format!("{kind}.{kind}")), "{kind}");
    }
    std::fs::remove_file(folder.path("wav.wav")).unwrap();
    contains(&folder.run("--replay wav.json --normalize --out again.wav"), "give the image with --cover");
}

#[test]
fn opus_and_aac_keep_a_songs_length_and_tags_and_are_known_to_be_lossy() {
    let folder = Folder::new();
    folder.run("--duration 1 --title Лампа --out a.wav");
    let seconds = |name| {
        let wav = hound::WavReader::open(folder.path(name)).unwrap();
        f64::from(wav.duration()) / f64::from(wav.spec().sample_rate)
    };
    // ADTS cannot say what to trim, so up to three frames more come back.
    for (name, slack) in [("b.opus", 1e-4), ("b.aac", 0.07), ("b.m4a", 1e-9)] {
        says(0, folder.bare(&format!("export a.wav --out {name}")));
        assert!(says(0, folder.bare(&format!("export {name} --out c.wav"))).contains("in a lossy format"));
        let tags = Tags::read(folder.path("c.wav")).unwrap();
        assert_eq!((tags.title.as_deref(), tags.lyrics.as_deref()), (Some("Лампа"), Some("la")), "{name}");
        assert!((0.0..slack).contains(&(seconds("c.wav") - seconds("a.wav"))), "{name}: {}", seconds("c.wav"));
    }
}

#[test]
fn a_wav_with_no_lengths_or_in_rf64_is_exported_whole() {
    let folder = Folder::new();
    folder.run("--sample-format f32 --out a.wav");
    let mut bytes = folder.read("a.wav");
    let data = bytes.windows(4).position(|id| id == b"data").unwrap();
    for (id, length) in [(b"RIFF", 0), (b"RF64", 0xff)] {
        bytes[..4].copy_from_slice(id);
        [4, data + 4].into_iter().for_each(|at| bytes[at..at + 4].fill(length));
        folder.write("piped.wav", &bytes);
        says(0, folder.bare("export piped.wav --out b.wav"));
        assert!(folder.samples("b.wav") == folder.samples("a.wav"));
    }
    // Windows would fill the file.
    if cfg!(unix) {
        std::fs::File::options().write(true).open(folder.path("piped.wav")).unwrap().set_len(5 << 30).unwrap();
        contains(&says(1, folder.bare("export piped.wav --out b.wav")), "over 4 GiB");
    }
}

#[test]
fn a_rate_that_a_lossy_format_cannot_hold_becomes_48_khz() {
    let folder = Folder::new();
    folder.run("--duration 0.2 --sample-rate 96000 --out a.wav");
    for name in ["b.mp3", "b.opus", "b.aac", "b.m4a"] {
        says(0, folder.bare(&format!("export a.wav --out {name}")));
        says(0, folder.bare(&format!("export {name} --out c.wav")));
        assert_eq!(hound::WavReader::open(folder.path("c.wav")).unwrap().spec().sample_rate, 48_000, "{name}");
    }
}

#[test]
fn an_export_keeps_what_it_is_not_told_to_change() {
    let folder = Folder::new();
    let export = |words: &str| says(0, folder.bare(&format!("export {words}")));
    folder.run("--duration 1 --sample-format s24 --title One --artist Me --out a.wav");
    export("a.wav --out b.flac --title Two");
    export("b.flac --out c.wav --title One");
    assert!(folder.read("c.wav") == folder.read("a.wav"));

    export("b.flac --out d.mp3");
    let before = folder.read("d.mp3");
    export("d.mp3 --out d.mp3 --title Three --artist=");
    let tags = Tags::read(folder.path("d.mp3")).unwrap();
    assert_eq!((tags.title.as_deref(), tags.artist, tags.lyrics.as_deref()), (Some("Three"), None, Some("la")));
    export("d.mp3 --out bare.mp3 --no-tags");
    assert!(before.ends_with(&folder.read("bare.mp3")) && folder.read("bare.mp3").len() > 30_000);
    contains(&export("d.mp3 --out e.wav"), "stays lost");
    assert_eq!(
        hound::WavReader::open(folder.path("e.wav")).unwrap().len(),
        hound::WavReader::open(folder.path("a.wav")).unwrap().len()
    );

    // A song with no tags gets them from its recipe, and other audio is not said to be the model's.
    folder.run("--out old.wav");
    folder.write("other.wav", folder.read("old.wav"));
    for (name, is_ours) in [("old", true), ("other", false)] {
        export(&format!("{name}.wav --out f.flac"));
        assert_eq!(Tags::read(folder.path("f.flac")).unwrap().comment.is_some(), is_ours);
    }
}

#[test]
fn what_cannot_be_finished_is_refused_and_leaves_no_file() {
    let folder = Folder::new();
    folder.run("--duration 1 --out a.wav");
    folder.run("--duration 1 --out b.flac");
    folder.write("cut.wav", &folder.read("a.wav")[..9000]);
    folder.write("cut.flac", &folder.read("b.flac")[..30_000]);
    let before = folder.names();
    for (words, status, message) in [
        ("cut.wav --out c.flac", 1, "cut short"),
        ("cut.flac --out c.wav", 1, "cannot read cut.flac"),
        ("a.json --out c.wav", 1, "cannot read a.json"),
        ("a.wav --out c.wav --cover a.json", 1, "not a JPEG or PNG"),
        ("a.wav --out c.wav --loudness 14", 2, "from -60 to -5"),
        ("a.wav --out c.wav --true-peak -2", 2, "give that too"),
        ("a.wav --out c.mp3 --sample-rate 96000", 2, "--sample-rate must be one of"),
        ("a.wav --out c.wav --title a\u{7}b", 2, "--title must be one line"),
    ] {
        contains(&says(status, folder.bare(&format!("export {words}"))), message);
    }
    assert_eq!(folder.names(), before);
    folder.refuses("--loudness -14 --out -", 2, "cannot go with --out -");
    folder.refuses("--loudness -14 --normalize", 2, "cannot be used with");
}

#[test]
fn a_tone_gets_the_loudness_that_the_standard_gives_it_and_clicks_are_limited() {
    let folder = Folder::new();
    let level = |samples: &[f32], lufs: f32| {
        let mut format = Format::default();
        (format.loudness, format.samples) = (Some(lufs), Some(m3::audio::SampleFormat::F32));
        let mut writer = AudioWriter::seekable(
            std::fs::File::create(folder.path("a.wav")).unwrap(),
            &folder.path(""),
            format,
            Signal { sample_rate: 48_000, channels: 2 },
        )
        .unwrap();
        samples.chunks(1002).for_each(|piece| writer.write(piece).unwrap());
        let warnings = writer.finish().unwrap();
        let output = folder.samples("a.wav");
        assert_eq!(output.len(), samples.len());
        (20.0 * output.iter().fold(0f32, |peak, it| peak.max(it.abs())).log10(), warnings.len())
    };
    // EBU Tech 3341: a stereo sine of 1 kHz that peaks at -23 dBFS measures -23 LUFS.
    let mut tone =
        Vec::from_iter((0..192_000).map(|at| 0.02 * (std::f32::consts::TAU * (at / 2 % 48) as f32 / 48.0).sin()));
    let (peak, warnings) = level(&tone, -23.0);
    assert!((peak + 23.0).abs() < 0.1 && warnings == 0, "{peak}");
    [0, 50_001, 191_999].into_iter().for_each(|at| tone[at] = 0.2);
    let (peak, warnings) = level(&tone, -14.0);
    assert!((-1.6..=-1.0).contains(&peak) && warnings == 0, "{peak}");
    assert_eq!([level(&tone, -5.0).1, level(&tone[..9000], -14.0).1, level(&[0.0; 96_000], -14.0).1], [1; 3]);
}
