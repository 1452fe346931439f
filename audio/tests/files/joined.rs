//! Files that are several, end to end.

use std::f32::consts::TAU;

use m3_audio::Container::{Aac, Flac, M4a, Mp3, Opus, Wav};
use m3_audio::{Signal, Tags};

use crate::common::*;
use crate::{export, refusal};

/// The amplitude of one frequency in the last channel, over the 0.1 s from `start`.
fn level(samples: &[f32], Signal { sample_rate, channels }: Signal, hertz: f32, start: f32) -> f32 {
    let rate = sample_rate as f32;
    let frames = samples.chunks(channels.into()).skip((start * rate) as usize).take(sample_rate as usize / 10);
    let part = |phase: f32| -> f32 {
        let wave = (0..).map(|at| (TAU * (hertz * at as f32 / rate + phase)).cos());
        frames.clone().zip(wave).map(|(frame, wave)| frame[frame.len() - 1] * wave).sum()
    };
    20.0 * part(0.0).hypot(part(0.25)) / rate
}

fn seconds(samples: &[f32], signal: Signal) -> f32 {
    samples.len() as f32 / (signal.sample_rate * u32::from(signal.channels)) as f32
}

/// An MP3 with no frame that describes it.
fn headless(hertz: f32, signal: Signal) -> Vec<u8> {
    let file = tone_file(Mp3, hertz, 0.5, signal);
    file[1 + position(&file[1..], &file[..2])..].to_vec()
}

fn piped_wav(samples: &[u8]) -> Vec<u8> {
    [
        &b"RIFF\xff\xff\xff\xffWAVEfmt \x10\0\0\0\x01\0\x01\0\x80\xbb\0\0\0\x77\x01\0\x02\0\x10\0data\xff\xff\xff\xff"
            [..],
        samples,
    ]
    .concat()
}

fn piped_caf() -> Vec<u8> {
    let mut file = caf(b"lpcm", [2, 1, 1, 16]);
    let size = position(&file, b"data") + 4;
    file[size..size + 8].fill(0xff);
    file
}

#[test]
fn each_part_is_read_at_its_own_pitch() {
    let kinds = [Wav, Flac, Mp3, Opus, Aac, M4a];
    let changes = [[(24_000, 1), (24_000, 1)], [(16_000, 1), (48_000, 2)], [(48_000, 2), (24_000, 2)]];
    for (first, second) in kinds.into_iter().flat_map(|first| kinds.map(|second| (first, second))) {
        for change in changes {
            let [low, high] = change.map(|(rate, channels)| signal(rate, channels));
            let file = [tone_file(first, 300.0, 0.5, low), tone_file(second, 1000.0, 0.5, high)].concat();
            let case = format!("{first:?} and {second:?}, {change:?}");
            let (signal, samples) = decode(&file).expect(&case);
            assert_eq!(signal.channels, low.channels.max(high.channels), "{case}");
            assert!(signal.sample_rate >= low.sample_rate.max(high.sample_rate), "{case}");
            // Bare AAC cannot say what to trim.
            let slack = if first == Aac || second == Aac { 0.25 } else { 1e-4 };
            let seconds = seconds(&samples, signal);
            assert!((-1e-4..slack).contains(&(seconds - 1.0)), "{case}: {seconds} s");
            let levels = [level(&samples, signal, 300.0, 0.2), level(&samples, signal, 1000.0, seconds - 0.3)];
            assert!(levels.iter().all(|level| (level - 0.5).abs() < 0.05), "{case}: {levels:?}");
        }
    }
}

#[test]
fn other_programs_files_are_read_as_they_are_alone() {
    for name in ["vorbis.ogg", "stereo.opus", "live.webm", "aac.m4a", "alac.m4a", "fragments.mp4", "rf64.wav"] {
        let (signal, once) = decode(&clip(name)).unwrap();
        assert!(decode(&clip(name).repeat(3)).unwrap() == (signal, once.repeat(3)), "{name}");
    }
    for file in [caf(b"lpcm", [2, 1, 1, 16]), rifx(1, 16, b"", &[0x10; 1360])] {
        assert_eq!(decode(&file.repeat(2)).unwrap().1.len(), 2 * 680);
    }
}

#[test]
fn mp3s_with_no_headers_are_told_apart_by_their_frames_past_any_tag() {
    // A picture can hold anything, and this one holds frames.
    let picture = headless(2000.0, signal(32_000, 1))[..4000].to_vec();
    let tag = [&b"ID3\x03\0\0\0\0\x1f\x20"[..], &picture].concat();
    let ape = |flags: u8| [&b"APETAGEX\xd0\x07\0\0\xc0\x0f\0\0\x01\0\0\0\0\0\0"[..], &[flags], &[0; 8]].concat();
    let end_tags = [ape(0xa0), picture, ape(0x80), b"TAG".into(), vec![0; 125]].concat();
    let file = [headless(300.0, signal(44_100, 1)), end_tags, tag, headless(1000.0, signal(44_100, 2))].concat();
    let (found, samples) = decode(&file).unwrap();
    assert_eq!(found, signal(44_100, 2));
    assert!((1.0..1.1).contains(&seconds(&samples, found)));
    assert!(level(&samples, found, 300.0, 0.2) > 0.45 && level(&samples, found, 1000.0, 0.8) > 0.45);
}

#[test]
fn frames_are_read_after_any_container_and_its_tags() {
    let mono = signal(48_000, 1);
    let firsts = [
        ("CAF", caf(b"lpcm", [2, 1, 1, 16])),
        ("piped CAF", piped_caf()),
        ("piped WAV", piped_wav(&[0x10; 2000])),
        ("WebM", clip("live.webm")),
        ("M4A", clip("aac.m4a")),
        ("FLAC", tone_file(Flac, 300.0, 0.5, mono)),
        ("silent FLAC", encode(Flac, mono, &[0.0; 200_000], &Tags::default())),
    ];
    let tags = [&b"TAG"[..], &[b'a'; 125], b"ID3\x03\0\0\0\0\0\x20", &[0; 32]].concat();
    let seconds_of = |file: &[u8]| decode(file).map(|(signal, samples)| seconds(&samples, signal));
    let short_aac = tone_file(Aac, 1000.0, 0.1, mono);
    for second in
        [tone_file(Mp3, 1000.0, 0.5, mono), headless(1000.0, mono), tone_file(Aac, 1000.0, 0.5, mono), short_aac]
    {
        for ((name, first), tags) in firsts.iter().flat_map(|first| [(first, &[][..]), (first, &tags)]) {
            let case = format!("{name}, {} bytes of tags, and {:x?}", tags.len(), &second[..4]);
            let apart = seconds_of(first).unwrap() + seconds_of(&second).unwrap();
            let together = seconds_of(&[first, tags, &second].concat()).expect(&case);
            assert!((together - apart).abs() < 1e-3, "{case}: {together} s for {apart}");
        }
    }
}

#[test]
fn a_recording_that_was_cut_short_hides_no_later_one() {
    let whole = clip("live.webm");
    let (_, once) = decode(&whole).unwrap();
    // A cut in a block's header is refused.
    let cuts = whole.len() - 300..whole.len();
    let read = Vec::from_iter(cuts.filter_map(|len| decode(&[&whole[..len], &whole].concat()).ok()));
    assert!(read.len() > 250, "{} were read", read.len());
    assert!(read.iter().all(|(_, samples)| samples.len() > once.len() && samples.ends_with(&once)));
}

#[test]
fn a_frame_that_was_cut_short_hides_no_later_file() {
    let mono = signal(48_000, 1);
    for second in [Wav, Flac, Mp3, Opus, M4a].map(|container| tone_file(container, 1000.0, 0.5, mono)) {
        for first in [headless(300.0, mono), tone_file(Aac, 300.0, 0.5, mono)] {
            let (_, samples) = decode(&[&first[..first.len() - 50], &second].concat()).unwrap();
            assert!(samples.len() > 45_000 && samples.ends_with(&decode(&second).unwrap().1));
        }
    }
}

#[test]
fn a_file_that_holds_what_looks_like_another_is_one() {
    let mono = signal(48_000, 1);
    let flac = tone_file(Flac, 300.0, 0.5, mono);
    let webm = clip("live.webm");
    for inner in [Wav, Flac, Mp3, Opus, Aac, M4a].map(|container| tone_file(container, 1000.0, 0.5, mono)) {
        let size = (inner.len() as u32).to_be_bytes();
        // As an application's block, after the one that describes the stream.
        let holder = [&flac[..4], &[0], &flac[5..42], &[flac[4] | 2], &size[1..], &inner, &flac[42..]].concat();
        assert!(decode(&holder).unwrap() == decode(&flac).unwrap());
        // As an element that is to be skipped.
        let holder = [&webm[..], b"\xec\x08", &size, &inner].concat();
        assert!(decode(&holder).unwrap() == decode(&webm).unwrap());
    }
    // A tone, each of whose cycles begins as an MP3's frame of 96 bytes does.
    let cycle = [&b"\xff\xfb\x14\xc0"[..], &[0x10; 92]].concat();
    assert_eq!(decode(&piped_wav(&cycle.repeat(50_000))).unwrap().1.len(), 48 * 50_000);
}

#[test]
fn a_link_that_was_cut_short_hides_no_later_one() {
    let link = tone_file(Opus, 300.0, 2.5, signal(48_000, 1));
    let file = [&link[..link.len() - 500], &tone_file(Opus, 1000.0, 0.5, signal(48_000, 1))].concat();
    let (wav, notices) = export(&file, format(Wav)).unwrap();
    let (signal, samples) = decode(&wav).unwrap();
    assert!(level(&samples, signal, 1000.0, seconds(&samples, signal) - 0.3) > 0.45);
    assert!(notices.contains("has no end mark"), "{notices}");
}

#[test]
fn an_export_says_what_it_joined_and_copies_no_frames() {
    let named = |title, signal| encode(Mp3, signal, &tone(300.0, 0.5, signal), &Tags::named(Some(title), None, None));
    let file = [named("One".into(), signal(24_000, 1)), named("Two".into(), signal(44_100, 2))].concat();
    let (mp3, notices) = export(&file, format(Mp3)).unwrap();
    assert!(notices.contains("is 2 files joined") && notices.contains("as stereo at 44100 Hz"), "{notices}");
    assert_eq!(crate::tags_of(&mp3).title.unwrap(), "One");
    assert!(!export(&mp3, format(Wav)).unwrap().1.contains("joined"));
}

#[test]
fn parts_that_cannot_be_one_signal_are_refused_with_the_cause() {
    let stereo = tone_file(Wav, 300.0, 0.1, signal(8000, 2));
    let cases = [
        (caf(b"lpcm", [8, 1, 4, 16]), "it changes between 2 and 4 channels"),
        (tone_file(Wav, 300.0, 0.1, signal(8001, 2)), "its sample rate changes between 8000 and 8001 Hz"),
        (caf(b"QDM2", [2, 1, 1, 16]), "part 2 of the files joined in it: it is not WAV"),
        ([&b"#!AMR\n"[..], &[0x3c; 320]].concat(), "part 2 of the files joined in it: it is not WAV"),
        (tone_file(Wav, 300.0, 0.001, signal(8000, 2)).repeat(10_000), "over 10,000 files joined"),
    ];
    for (second, cause) in cases {
        let refusal = refusal(decode(&[&stereo[..], &second].concat()));
        assert!(refusal.contains(cause), "{refusal}");
    }
}
