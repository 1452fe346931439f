//! What each encoder keeps of the audio and its tags.

use m3_audio::Container::{Aac, Flac, M4a, Mp3, Wav};
use m3_audio::{Cover, Signal, Tags};

use crate::common::*;
use crate::{export, tags_of};

const MPEG_RATES: [u32; 9] = [8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000];

/// The mean power of the difference, in dB of the full scale.
fn noise_db(meant: &[f32], heard: &[f32]) -> f32 {
    10.0 * (meant.iter().zip(heard).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / meant.len() as f32).log10()
}

/// Plucked notes over a hum, each at another place in its frame. Also where each begins.
fn plucks(signal: Signal, count: usize) -> (Vec<f32>, Vec<usize>) {
    const GAP: usize = 9 * 1024 + 89;
    let frame = |at: usize| {
        let age = (at % GAP) as f32;
        let pluck = if at < GAP { 0.0 } else { 0.3 * ((age / 3.0).sin() + (age / 11.0).sin()) * (-age / 900.0).exp() };
        (1..=signal.channels)
            .map(move |side| pluck / f32::from(side) + 0.01 * (f32::from(side) * (at % 200) as f32 * 0.0314).sin())
    };
    let starts = (1..=count).map(|number| number * GAP * usize::from(signal.channels));
    ((0..(count + 1) * GAP).flat_map(frame).collect(), starts.collect())
}

#[test]
fn little_noise_comes_before_an_attack_wherever_it_falls() {
    for container in [Mp3, M4a] {
        for signal in MPEG_RATES.into_iter().flat_map(|rate| [signal(rate, 1), signal(rate, 2)]) {
            let (samples, starts) = plucks(signal, 12);
            let (_, heard) = decode(&encode(container, signal, &samples, &Tags::default())).unwrap();
            assert_eq!(heard.len(), samples.len());
            for start in starts {
                // It is 15 ms at 44.1 kHz.
                let before = start - 660 * usize::from(signal.channels)..start;
                let noise = noise_db(&samples[before.clone()], &heard[before]);
                assert!(noise < -60.0, "{container:?}, {signal:?}, at {start}: {noise} dB");
            }
        }
    }
}

#[test]
fn a_long_recording_has_no_seam_and_keeps_to_its_bit_rate() {
    let signal = signal(44_100, 1);
    let (samples, _) = plucks(signal, 130);
    for (container, delay) in [(Mp3, 0), (Aac, 1024)] {
        let file = encode(container, signal, &samples, &Tags::default());
        let rate = 8.0 * file.len() as f32 * 44_100.0 / samples.len() as f32;
        assert!((110e3..129e3).contains(&rate), "{container:?}: {rate}");
        let (_, heard) = decode(&file).unwrap();
        for (at, (meant, heard)) in samples.chunks(1024).zip(heard[delay..].chunks(1024)).enumerate() {
            assert!(noise_db(meant, heard) < -35.0, "{container:?}, frame {at}: {} dB", noise_db(meant, heard));
        }
    }
}

#[test]
fn any_length_comes_back_exactly() {
    let signal = signal(24_000, 2);
    let samples = tone(440.0, 0.2, signal);
    for (container, len) in
        [Mp3, M4a].into_iter().flat_map(|it| [1, 575, 576, 960, 1024, 1984, 4800].map(|len| (it, len)))
    {
        let (_, heard) = decode(&encode(container, signal, &samples[..2 * len], &Tags::default())).unwrap();
        assert_eq!(heard.len(), 2 * len, "{container:?}");
        assert!(noise_db(&heard, &samples) < -30.0, "{container:?}, {len}");
    }
}

#[test]
fn no_sample_is_too_wild_for_a_lossy_encoder() {
    let wild = [1.0, -1.0, 1e30, f32::INFINITY, f32::NAN, 1e-40];
    let samples = Vec::from_iter(wild.into_iter().flat_map(|it| [[0.0; 5000], [it; 5000]].concat()));
    for container in [Mp3, M4a] {
        let (_, heard) = decode(&encode(container, signal(48_000, 2), &samples, &Tags::default())).unwrap();
        assert!(heard.len() == samples.len() && heard.iter().all(|sample| sample.is_finite()));
    }
}

#[test]
fn flac_keeps_the_samples_at_any_rate() {
    for signal in [44_100, 96_001, 176_400, 192_000, 352_800, 384_000].map(|rate| signal(rate, 2)) {
        let wav = tone_file(Wav, 440.0, 0.05, signal);
        let (flac, _) = export(&wav, format(Flac)).unwrap();
        assert!(decode(&flac).unwrap() == decode(&wav).unwrap(), "{signal:?}");
        // A frame names its own rate, unless FLAC has no way to.
        let rate_code = flac[position(&flac, b"\xff\xf8") + 2] & 0xf;
        assert_eq!(rate_code == 0, signal.sample_rate == 96_001);
    }
}

#[test]
fn an_m4a_keeps_tags_a_cover_and_chapters() {
    let pairs = [
        "ALBUMARTIST=Zoë",
        "CHAPTER001=00:00:00.250",
        "CHAPTER001NAME=Début",
        "CHAPTER002=00:00:00.333",
        "CHAPTER003=00:00:00.900",
        "CHAPTER003NAME=雨",
        "DATE=2026-01-02",
        "DISCNUMBER=A",
        "GENRE=Folk",
        "MINE=a=b",
        "REPLAYGAIN_TRACK_GAIN=-3 dB",
        "TRACKNUMBER=3",
        "TRACKTOTAL=9",
    ];
    let mut given = tags(&pairs).or(Tags::named(Some("Ночь".into()), Some("Me".into()), None));
    given.lyrics = Some("la\nla".into());
    given.cover = Some(Cover::new(include_bytes!("../../../tests/run/cover.png")).unwrap());
    let signal = signal(44_100, 1);
    let m4a = encode(M4a, signal, &tone(440.0, 1.0, signal), &given);
    let sorted = |file: &[u8]| {
        let mut tags = tags_of(file);
        tags.more.sort();
        tags
    };
    assert_eq!(sorted(&m4a), given);

    // Nero's list serves where there is no track.
    let mut listed = m4a.clone();
    listed[position(&m4a, b"tref")..][..4].copy_from_slice(b"free");
    assert_eq!(sorted(&listed), given);

    let mut louder = format(Flac);
    louder.normalize = Some(-1.0);
    given.more.retain(|(key, _)| !key.starts_with("REPLAYGAIN"));
    assert_eq!(sorted(&export(&m4a, louder).unwrap().0), given);
}

#[test]
fn an_m4a_holds_more_chapters_than_neros_list_can() {
    let mut given = Tags::default();
    given.add_chapters((0..300).map(|number| (3 * number, Some(format!("Part {number}")))).collect());
    let signal = signal(24_000, 1);
    assert_eq!(tags_of(&encode(M4a, signal, &tone(440.0, 1.0, signal), &given)), given);
}

#[test]
fn what_an_m4a_cannot_hold_is_named() {
    let tag = b"ID3\x03\0\0\0\0\0\x13PRIV\0\0\0\x09\0\0me\0secret";
    let mp3 = [&tag[..], &tone_file(Mp3, 440.0, 0.2, signal(24_000, 1))].concat();
    assert!(export(&mp3, format(M4a)).unwrap().1.contains("cannot put these tags in a .m4a file: PRIV"));
}
