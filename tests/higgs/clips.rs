//! Clips as phones and browsers record them.
//!
//! ffmpeg made the files in `clips/`. All but `adpcm.wav` hold 0.4 s of 440 Hz.

use std::f32::consts::TAU;
use std::io::Write;
use std::path::PathBuf;

use m3::speech::Voice;
use m3_audio::read::{Clip, read_clip};
use m3_test_support::common::Folder;

fn clip_path(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/higgs/clips", name].iter().collect()
}

const TONES: [&str; 14] = [
    "aac.m4a",
    "alac.m4a",
    "fragments.mp4",
    "adts.aac",
    "vorbis.ogg",
    "stereo.opus",
    "live.webm",
    "opus.mp4",
    "u8.wav",
    "alaw.wav",
    "mulaw.wav",
    "ms-adpcm.wav",
    "ima-adpcm.wav",
    "rf64.wav",
];

/// The amplitude of one frequency.
pub fn level(samples: &[f32], sample_rate: u32, hertz: f32) -> f32 {
    let part = |phase: f32| {
        let wave = (0..).map(|at| (TAU * (hertz * at as f32 / sample_rate as f32 + phase)).cos());
        2.0 * samples.iter().zip(wave).map(|(sample, wave)| sample * wave).sum::<f32>() / samples.len() as f32
    };
    part(0.0).hypot(part(0.25))
}

#[test]
fn higgs_reads_what_phones_and_browsers_record() {
    for name in TONES {
        let Clip { samples, sample_rate } =
            read_clip(std::io::Cursor::new(std::fs::read(clip_path(name)).unwrap()), 100).unwrap();
        let seconds = samples.len() as f32 / sample_rate as f32;
        let tone = level(&samples[sample_rate as usize / 10..][..sample_rate as usize / 4], sample_rate, 440.0);
        // ffmpeg's tone has 0.125, which it shares between two channels. ADPCM is padded to whole blocks.
        let expected = if name.starts_with("stereo") { 0.088 } else { 0.125 };
        assert!(
            (0.399..0.52).contains(&seconds) && (tone / expected - 1.0).abs() < 0.1,
            "{name}: {tone} for {seconds} s"
        );
        assert!(Voice::read(clip_path(name)).is_ok());
    }
    assert_eq!(
        read_clip(std::io::Cursor::new(std::fs::read(clip_path("stereo.opus")).unwrap()), 100).unwrap().samples.len(),
        19_200
    );
    assert_eq!(
        read_clip(std::io::Cursor::new(std::fs::read(clip_path("adpcm.wav")).unwrap()), 100).unwrap().samples.len()
            / 1600,
        15
    );
}

#[test]
fn higgs_refuses_a_long_clip_by_its_header() {
    // There is nothing after the header, so nothing else can tell.
    let (folder, wav) = (Folder::new(), std::fs::read(clip_path("u8.wav")).unwrap());
    let data = wav.windows(4).position(|name| name == b"data").unwrap() + 4;
    let mut file = std::fs::File::create(folder.path("long.wav")).unwrap();
    file.write_all(&[&wav[..data], &(102u32 * 4000).to_le_bytes()].concat()).unwrap();
    assert!(Voice::read(folder.path("long.wav")).err().unwrap().to_string().contains("over 100 s"));
}

#[test]
fn higgs_damaged_recordings_never_panic() {
    let mut random = fastrand::Rng::with_seed(0);
    for name in TONES {
        let clean = std::fs::read(clip_path(name)).unwrap();
        let refusals = (0..200).filter(|_| {
            let mut bytes = clean.clone();
            (0..4).for_each(|_| {
                bytes[random.usize(..clean.len()) >> random.u8(..5)] = *random.choice(&[0, 1, 0x7f, 0xff]).unwrap()
            });
            bytes.truncate(random.usize(..4 * bytes.len()));
            Voice::decode(bytes).is_err()
        });
        assert!(refusals.count() > 0, "{name}");
    }
}
