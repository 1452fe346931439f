//! What `m3-run --demo` sounds like, by measurement.

use m3_measure::eval::spectrum::powers;

use crate::Folder;

const RATE: f64 = 44100.0;

/// The mix of both sides, and the recipe.
fn song(caption: &str, seed: u64) -> (Vec<f32>, m3::Recipe) {
    let (folder, seed) = (Folder::new(), seed.to_string());
    let words = ["--demo", "--backend", "cpu", "--sample-format", "f32", "--caption", caption, "--seed", &seed];
    folder.ends_with(0, env!("CARGO_BIN_EXE_m3-run"), &words);
    let samples: Vec<f32> =
        hound::WavReader::open(folder.path("song.wav")).unwrap().samples().map(Result::unwrap).collect();
    let recipe = m3::Recipe::from_json(&std::fs::read_to_string(folder.path("song.json")).unwrap()).unwrap();
    (samples.chunks(2).map(|pair| pair[0] + pair[1]).collect(), recipe)
}

fn strongest(values: &[f32]) -> usize {
    (0..values.len()).max_by(|&a, &b| values[a].total_cmp(&values[b])).unwrap()
}

/// The share of the power that the strongest 1% of the whole song's bins hold.
fn tonality(audio: &[f32]) -> f32 {
    let mut bins = powers(audio, 1 << audio.len().ilog2(), audio.len()).next().unwrap();
    bins.sort_by(|a, b| b.total_cmp(a));
    bins[..bins.len() / 100].iter().sum::<f32>() / bins.iter().sum::<f32>()
}

/// The median seconds between the moments at which some pitch gets much louder.
fn beat(audio: &[f32]) -> f64 {
    let spectra = Vec::from_iter(powers(audio, 2048, 441));
    let rise =
        |before: &[f32], after: &[f32]| before.iter().zip(after).map(|(a, b)| (b.sqrt() - a.sqrt()).max(0.0)).sum();
    let rises: Vec<f32> = spectra.windows(2).map(|pair| rise(&pair[0], &pair[1])).collect();
    let least = rises[strongest(&rises)] / 8.0;
    let is_onset = |&at: &usize| rises[at] > least && strongest(&rises[at - 5..=at + 5]) == 5;
    let onsets = Vec::from_iter((5..rises.len() - 5).filter(is_onset));
    let mut gaps = Vec::from_iter(onsets.windows(2).map(|pair| pair[1] - pair[0]));
    gaps.sort();
    gaps[gaps.len() / 2] as f64 * 441.0 / RATE
}

/// The mode of the key whose profile (Krumhansl and Kessler, 1982) best matches the song's pitch classes.
fn mode(audio: &[f32]) -> &'static str {
    const MAJOR: [f32; 12] = [6.35, 2.23, 3.48, 2.33, 4.38, 4.09, 2.52, 5.19, 2.39, 3.66, 2.29, 2.88];
    const MINOR: [f32; 12] = [6.33, 2.68, 3.52, 5.38, 2.60, 3.53, 2.54, 4.75, 3.98, 2.69, 3.34, 3.17];
    let mut classes = [0.0; 12];
    for bins in powers(audio, 16384, 8192) {
        for (bin, power) in bins.iter().enumerate().skip(32) {
            // The music box is tuned to an A of 433 Hz.
            let semitones = 12.0 * (bin as f64 * RATE / 16384.0 / 433.0).log2();
            classes[(semitones.round() as i64).rem_euclid(12) as usize] += power;
        }
    }
    let best_match = |profile: [f32; 12]| {
        let centred = profile.map(|weight| weight - profile.iter().sum::<f32>() / 12.0);
        let norm = centred.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
        let at = |tonic: usize| (0..12).map(|step| centred[step] * classes[(tonic + step) % 12]).sum::<f32>() / norm;
        (0..12).map(at).fold(f32::MIN, f32::max)
    };
    if best_match(MAJOR) > best_match(MINOR) { "major" } else { "minor" }
}

/// Whether the largest click at the seams is larger than any elsewhere. A fourth difference mutes the notes.
fn seams_jump(audio: &[f32]) -> bool {
    let (mut at_seams, mut elsewhere) = (0.0f32, 0.0f32);
    for (at, x) in audio.windows(5).enumerate().take(audio.len() - 4096).skip(4096) {
        let click = (x[0] - 4.0 * x[1] + 6.0 * x[2] - 4.0 * x[3] + x[4]).abs();
        let largest = if SEAMS.iter().any(|seam| seam.abs_diff(at) < 256) { &mut at_seams } else { &mut elsewhere };
        *largest = largest.max(click);
    }
    at_seams > elsewhere
}

const SEAMS: [usize; 2] = [431 * 512, 776 * 512];

#[test]
fn it_makes_music_that_follows_the_caption() {
    for (seed, (caption, seconds, key)) in (1..).zip([
        ("A music box, slow, in a major key", 0.4, "major"),
        ("Slow lullaby, minor", 0.4, "minor"),
        ("a fast and happy waltz", 0.2, "major"),
        ("Sad, fast, with clockwork and bells", 0.2, "minor"),
    ]) {
        let (mut audio, recipe) = song(caption, seed);
        assert_eq!(recipe.stop_reason, Some(m3::StopReason::End), "{caption}");
        assert!((10.0..20.0).contains(&(audio.len() as f64 / RATE)), "{caption}: {} samples", audio.len());
        assert!(tonality(&audio) > 0.9, "{caption}: {}", tonality(&audio));
        assert!((beat(&audio) / seconds - 1.0).abs() < 0.1, "{caption}: a beat of {} s", beat(&audio));
        assert_eq!(mode(&audio), key, "{caption}");

        let mut notes = Vec::from_iter(powers(&audio, 512, 8192).map(|bins| strongest(&bins)));
        notes.dedup();
        let changes = notes.len();
        notes.sort();
        notes.dedup();
        assert!(changes >= 15 && notes.len() >= 5, "{caption}: {changes} changes among {notes:?}");

        assert!(!seams_jump(&audio), "{caption}");
        audio.drain(SEAMS[0]..SEAMS[0] + 20);
        assert!(seams_jump(&audio), "{caption}: a cut at a seam went unnoticed");
    }
}

#[test]
fn the_checkpoint_is_small() {
    let checkpoint = m3::demo::checkpoint().unwrap();
    let list = |folder: &std::path::Path| folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let bytes: u64 =
        list(checkpoint.path()).flat_map(|folder| list(&folder)).map(|file| file.metadata().unwrap().len()).sum();
    assert!(bytes <= 4_000_000, "{bytes}");
}

#[test]
fn converting_it_leaves_the_real_models_folder_alone() {
    let folder = Folder::new();
    folder.ends_with(0, env!("CARGO_BIN_EXE_m3-convert"), &["--demo"]);
    assert!(folder.path("cache/m3/demo/SHA256SUMS").exists() && !folder.path("cache/m3/music3").exists());
}
