//! Each kind of audio file, read back by another crate's decoder.

use m3_kernels::suite::snr_db;
use m3_runtime::audio::{AudioWriter, Container, Format, SampleFormat};

use crate::common::*;

#[test]
fn integer_files_hold_the_nearest_samples() {
    let folder = Folder::new();
    folder.run("--duration 2 --sample-format f32 --out a.wav");
    for (format, bits) in [("s16", 16), ("s24", 24)] {
        let expected =
            Vec::from_iter(folder.samples("a.wav").iter().map(|x| (x * (1 << (bits - 1)) as f32).round() as i32));
        folder.run(&format!("--duration 2 --sample-format {format} --out b.WAV"));
        let mut wav = hound::WavReader::open(folder.path("b.WAV")).unwrap();
        assert_eq!((wav.spec().channels, wav.spec().sample_rate, wav.spec().bits_per_sample), (2, 44_100, bits));
        assert!(wav.samples::<i32>().map(Result::unwrap).eq(expected.iter().copied()));

        folder.run(&format!("--duration 2 --sample-format {format} --out b.flac"));
        let mut flac = claxon::FlacReader::open(folder.path("b.flac")).unwrap();
        assert_eq!(flac.streaminfo().samples, Some(expected.len() as u64 / 2));
        assert!(flac.samples().map(Result::unwrap).eq(expected));
    }
}

#[test]
fn normalising_scales_the_whole_song_to_a_peak() {
    let folder = Folder::new();
    folder.run("--duration 9 --sample-format f32 --out a.wav");
    folder.run("--duration 9 --sample-format f32 --out b.wav --normalize -6");
    let plain = folder.samples("a.wav");
    let gain = 10f32.powf(-0.3) / plain.iter().fold(0.0f32, |peak, sample| peak.max(sample.abs()));
    assert!(snr_db(&Vec::from_iter(plain.iter().map(|sample| sample * gain)), &folder.samples("b.wav")) > 120.0);
}

#[test]
fn an_mp3_holds_a_tone_on_each_side() {
    let folder = Folder::new();
    let tones =
        Vec::from_iter((0..80_000).map(|at| 0.5 * ((at / 2) as f32 / if at % 2 == 0 { 9.0 } else { 23.0 }).sin()));
    let format = Format {
        container: Container::Mp3,
        samples: SampleFormat::S16,
        sample_rate: 44_100,
        channels: 2,
        normalize_db: None,
    };
    let mut writer = AudioWriter::create(&folder.path("a.mp3"), format).unwrap();
    tones.chunks(9000).for_each(|piece| writer.write(piece).unwrap());
    writer.finish().unwrap();

    let (bytes, mut decoder, mut frame) =
        (folder.read("a.mp3"), nanomp3::Decoder::new(), [0.0; nanomp3::MAX_SAMPLES_PER_FRAME]);
    let (mut rest, mut decoded) = (&bytes[..], Vec::new());
    while let (used @ 1.., info) = decoder.decode(rest, &mut frame) {
        decoded.extend_from_slice(&frame[..info.map_or(0, |info| 2 * info.samples_produced)]);
        rest = &rest[used..];
    }
    // This decoder does not read the tag that gives the codec's delay.
    let at_delay = |delay: usize| snr_db(&tones[10_000..70_000], &decoded[10_000 + 2 * delay..][..60_000]);
    assert!((0..3000).map(at_delay).fold(0.0, f64::max) > 40.0);
}
