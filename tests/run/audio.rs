//! Each kind of audio file, read back by another crate's decoder.

use m3::audio::{AudioWriter, Container, Format, SampleFormat, Signal};
use m3_kernels::suite::snr_db;
use m3_test_support::common::*;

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
    let mut format = Format::default();
    format.container = Container::Mp3;
    let signal = Signal { sample_rate: 44_100, channels: 2 };
    let mut writer =
        AudioWriter::seekable(std::fs::File::create(folder.path("a.mp3")).unwrap(), &folder.path(""), format, signal)
            .unwrap();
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

#[test]
fn a_mono_wav_is_for_the_centre_speaker() {
    const PLAIN: u16 = 1;
    const EXTENSIBLE: u16 = 0xfffe;
    let folder = Folder::new();
    let signal = [0.5, -0.25, 0.125, 0.0];
    // Front centre is bit 2 of the mask, and front left and right are bits 0 and 1.
    for (samples, channels, mask) in [
        (SampleFormat::S16, 1, None),
        (SampleFormat::S24, 1, Some(4u32)),
        (SampleFormat::F32, 1, Some(4)),
        (SampleFormat::S24, 2, Some(3)),
        (SampleFormat::F32, 2, Some(3)),
    ] {
        let mut format = Format::default();
        format.samples = Some(samples);
        let kind = Signal { sample_rate: 24_000, channels };
        let mut file =
            AudioWriter::seekable(std::fs::File::create(folder.path("a.wav")).unwrap(), &folder.path(""), format, kind)
                .unwrap();
        file.write(&signal).unwrap();
        file.finish().unwrap();
        let mut stream =
            AudioWriter::stream(std::fs::File::create(folder.path("b.wav")).unwrap(), format, kind).unwrap();
        stream.write(&signal).unwrap();
        stream.finish().unwrap();

        for bytes in [folder.read("a.wav"), folder.read("b.wav")] {
            assert_eq!(bytes[20..22], mask.map_or(PLAIN, |_| EXTENSIBLE).to_le_bytes());
            assert!(mask.is_none_or(|mask| bytes[40..44] == mask.to_le_bytes()), "{channels}: {:?}", &bytes[40..44]);
        }
        let mut wav = hound::WavReader::open(folder.path("a.wav")).unwrap();
        let full_scale = (1u32 << (wav.spec().bits_per_sample - 1)) as f32;
        let read: Vec<f32> = match samples {
            SampleFormat::F32 => wav.samples().map(Result::unwrap).collect(),
            _ => wav.samples::<i32>().map(|sample| sample.unwrap() as f32 / full_scale).collect(),
        };
        assert_eq!((wav.spec().channels, &read[..]), (channels, &signal[..]));
    }
}
