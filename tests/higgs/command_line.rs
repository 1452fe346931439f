//! `m3-run speak`.

use std::process::Output;

use m3::audio::{AudioWriter, Container, Format, Signal};
use m3_audio::read::read_clip;
use m3_kernels::suite::snr_db;
use m3_test_support::common::{self, Folder, ends_with};

use crate::{ROOT, clip};

/// What `words` leave open is filled in for a short text.
#[track_caller]
fn speak(status: i32, folder: &Folder, words: &str) -> Output {
    let (mut command, package) = (folder.bare(&format!("speak --backend cpu {words}")), ROOT.join("package"));
    let defaults = [
        ("--model", package.to_str().unwrap()),
        ("--text", "Hi."),
        ("--seed", "5"),
        ("--max-rows", "20"),
        ("--out", "out.wav"),
    ];
    command.args(
        defaults.iter().filter(|(option, _)| !words.contains(option)).flat_map(|&(option, value)| [option, value]),
    );
    ends_with(status, &mut command)
}

fn write_clip(folder: &Folder, name: &str, sample_rate: u32, channels: u16, samples: &[f32]) {
    let mut format = Format::default();
    format.container = Container::of(&folder.path(name)).unwrap();
    let mut writer = AudioWriter::seekable(
        std::fs::File::create(folder.path(name)).unwrap(),
        &folder.path(""),
        format,
        Signal { sample_rate, channels },
    )
    .unwrap();
    writer.write(samples).unwrap();
    writer.finish().unwrap();
}

#[test]
fn higgs_writes_mono_wav_flac_mp3_and_a_stream() {
    let folder = Folder::new();
    folder.write("text.txt", "\u{feff}Hi.\r\n");
    let said = String::from_utf8(speak(0, &folder, "--metrics metrics.json").stderr).unwrap();
    assert!(said.contains("non-commercial") && said.contains("the limit of 20 rows cut piece 1 of 1"), "{said}");
    let metrics = folder.json("metrics.json");
    assert!(metrics["frames"] == 13 && metrics["stop_reason"] == "limit" && metrics["ar_s"].as_f64() > Some(0.0));
    let mut wav = hound::WavReader::open(folder.path("out.wav")).unwrap();
    assert_eq!((wav.spec().channels, wav.spec().sample_rate, wav.len()), (1, 24_000, 13 * 960));
    let samples = Vec::from_iter(wav.samples::<i32>().map(Result::unwrap));

    speak(0, &folder, "--text-file text.txt --threads 1 --out out.flac");
    let mut flac = claxon::FlacReader::open(folder.path("out.flac")).unwrap();
    assert!(flac.streaminfo().channels == 1 && flac.samples().map(Result::unwrap).eq(samples.iter().copied()));
    assert!(speak(0, &folder, "--out -").stdout.ends_with(&folder.read("out.wav")[100..]));

    speak(0, &folder, "--out out.mp3");
    let mp3 = read_clip(std::io::Cursor::new(folder.read("out.mp3")), 100).unwrap();
    let snr = snr_db(&Vec::from_iter(samples.iter().map(|&sample| sample as f32 / 32768.0)), &mp3.samples);
    assert!(mp3.sample_rate == 24_000 && snr > 15.0, "{snr} dB in {} samples", mp3.samples.len());

    for option in ["--seed 6", "--temperature 0", "--top-k 3", "--top-p 0.3"] {
        speak(0, &folder, &format!("{option} --out other.wav"));
        assert!(folder.read("other.wav") != folder.read("out.wav"), "{option}");
    }
}

#[test]
fn higgs_clones_from_any_kind_of_file_by_the_mean_of_its_channels() {
    let folder = Folder::new();
    // Whole 16-bit steps, so that the mean is exact.
    let mono = Vec::from_iter(clip(1, 30_000).iter().map(|sample| (sample * 8192.0).round() / 32768.0));
    let spread = |offsets: &[f32]| {
        Vec::from_iter(mono.iter().flat_map(|sample| offsets.iter().map(move |offset| sample + offset)))
    };
    write_clip(&folder, "mono.wav", 44_100, 1, &mono);
    write_clip(&folder, "stereo.flac", 44_100, 2, &spread(&[0.25, -0.25]));
    let (sample_rate, sample_format) = (44_100, hound::SampleFormat::Float);
    let spec = hound::WavSpec { channels: 4, sample_rate, bits_per_sample: 32, sample_format };
    let mut four = hound::WavWriter::create(folder.path("four.wav"), spec).unwrap();
    spread(&[0.125, 0.25, -0.5, 0.125]).into_iter().for_each(|sample| four.write_sample(sample).unwrap());
    four.finalize().unwrap();
    write_clip(&folder, "lossy.mp3", 44_100, 2, &spread(&[0.0; 2]));
    // As a pipe leaves it, with no lengths.
    let mut piped = folder.read("mono.wav");
    [4, 40].into_iter().for_each(|at| piped[at..at + 4].fill(0xff));
    folder.write("piped", piped);
    let heard = ["mono.wav", "stereo.flac", "four.wav", "piped", "lossy.mp3"].map(|name| {
        let said = speak(0, &folder, &format!("--voice-ref {name} --reference-text Words.")).stderr;
        assert!(String::from_utf8(said).unwrap().contains("consent"));
        folder.read("out.wav")
    });
    speak(0, &folder, "");
    assert!(heard[..4].iter().all(|audio| *audio == heard[0]) && !heard.contains(&folder.read("out.wav")));
}

#[test]
fn higgs_clips_are_read_whole_despite_wrong_lengths_and_tags() {
    let folder = Folder::new();
    let read = |bytes: Vec<u8>| read_clip(std::io::Cursor::new(bytes), 100).map(|clip| clip.samples);
    write_clip(&folder, "clip.wav", 16_000, 1, &clip(1, 16_000));
    let (wav, expected) = (folder.read("clip.wav"), read(folder.read("clip.wav")).unwrap());
    for (whole, data) in [(0u32, 0u32), (36, 0), (32_000, 32_000), (0x7fff_ffff, 0x7fff_ffff)] {
        let bytes = [&wav[..4], &whole.to_le_bytes(), &wav[8..40], &data.to_le_bytes(), &wav[44..]].concat();
        assert!(read(bytes).unwrap() == expected, "{whole} and {data}");
    }

    write_clip(&folder, "clip.mp3", 44_100, 2, &clip(1, 200_000));
    let mp3 = folder.read("clip.mp3");
    assert_eq!(read(mp3.clone()).unwrap().len(), 100_000);
    assert!(read(mp3.repeat(2)).unwrap().len() >= 200_000, "its header gives half its length");
    // What looks like a frame, of mono at 32 kHz.
    let stray = [&[0xff, 0xfb, 0x18, 0xc0][..], &[0; 140]].concat();
    let tagged = |strays| read([&mp3[..], b"APETAGEX", &stray.repeat(strays)].concat());
    assert!(tagged(2).unwrap() == read(mp3.clone()).unwrap());
    assert!(tagged(40).unwrap_err().to_string().contains("damaged"));
}

#[test]
fn higgs_bad_input_is_explained_and_leaves_no_file() {
    let folder = Folder::new();
    folder.write("blank.txt", " \n");
    write_clip(&folder, "silent.wav", 8000, 1, &[0.1; 8000]);
    write_clip(&folder, "long.flac", 1000, 1, &clip(1, 100_001));
    write_clip(&folder, "good.wav", 8000, 1, &clip(1, 8000));
    let (before, music, checkpoint) = (folder.names(), common::PACKAGE.display(), ROOT.join("checkpoint"));
    for (status, words, message) in [
        (2, "--text-file blank.txt", "the text is empty"),
        (2, "--text <|emotion:elation|>", "only sets a delivery"),
        (2, "--text <|emotion:glee|>Hi", "no control tag <|emotion:glee|>; it has <|emotion:elation|>\n"),
        (2, "--temperature nan", "--temperature <X>': give a number"),
        (2, "--text ***", "has no words"),
        (2, "--speed 5", "--speed is 5; give a value from 0.25 to 4"),
        (2, "--subtitles out.txt", "must end in .srt or .vtt"),
        (2, "--top-p 0", "--top-p"),
        (2, "--max-rows 7", "--max-rows is 7; give a value from 16 to 8192"),
        (2, "--reference-text Hi", "--voice-ref"),
        (2, "--out out.ogg", "must end in .wav"),
        (2, "--voice-ref good.wav --out ./good.wav", "would be written over"),
        (1, "--out no/out.wav", "choose a folder that exists"),
        (1, "--voice-ref none.wav", "cannot use --voice-ref none.wav"),
        (1, "--voice-ref blank.txt", "not WAV, FLAC or MP3"),
        (1, "--voice-ref silent.wav", "it is silent"),
        (1, "--voice-ref long.flac", "over 100 s"),
        (1, "--memory-limit 1MiB", "not enough memory"),
        (1, "--model none", "m3-convert bosonai/higgs-tts-3-4b"),
        (1, &format!("--model {music}"), "holds Music 3"),
        (1, &format!("--model {}", checkpoint.display()), "is a checkpoint"),
    ] {
        let said = String::from_utf8(speak(status, &folder, words).stderr).unwrap();
        assert!(said.contains(message) && folder.names() == before, "`{words}` said: {said}");
    }
    folder.refuses(&format!("--model {}", ROOT.join("package").display()), 1, "which is for `m3-run speak`");
    folder.refuses(&format!("--model {}", checkpoint.display()), 1, "is a checkpoint");
    std::fs::create_dir_all(folder.path("music/language_model")).unwrap();
    assert!(String::from_utf8(speak(1, &folder, "--model music").stderr).unwrap().contains("is a checkpoint"));
}

#[test]
fn higgs_damaged_clips_never_panic() {
    let (folder, mut random) = (Folder::new(), fastrand::Rng::with_seed(0));
    for name in ["clip.wav", "clip.flac", "clip.mp3"] {
        write_clip(&folder, name, 32_000, 2, &clip(1, 10_000));
        let refusals = (0..300).filter(|_| {
            let mut bytes = folder.read(name);
            (0..3).for_each(|_| bytes[random.usize(..120)] = *random.choice(&[0, 1, 0x7f, 0xff]).unwrap());
            bytes.truncate(random.usize(..2 * bytes.len()));
            m3::speech::Voice::decode(bytes).is_err()
        });
        assert!((1..300).contains(&refusals.count()), "{name}");
    }
}
