//! Damaged files are read or refused: with no panic, in little memory and in little time. The cap on memory is the
//! process's, so this is a program of its own. `M3_MUTATIONS` sets how many are made of each file.

#[allow(dead_code)]
mod common;

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use m3_audio::Container::{Aac, Flac, M4a, Mp3, Opus, Wav};
use m3_audio::Tags;

use self::common::*;

const MOST_TIME: Duration = Duration::from_secs(20);

static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

fn files() -> Vec<(&'static str, Vec<u8>)> {
    let tags = tags(&["artist=Me", "tracknumber=3", "chapter001=0:00", "chapter001name=One", "chapter002=0:00.05"]);
    let short = |container, signal| encode(container, signal, &tone(440.0, 0.1, signal), &tags);
    let joined = |container| [short(container, signal(24_000, 1)), short(container, signal(48_000, 2))].concat();
    vec![
        ("chained Ogg", [clip("vorbis.ogg"), short(Opus, signal(48_000, 1))].concat()),
        ("joined MP3", joined(Mp3)),
        ("joined AAC", joined(Aac)),
        ("joined FLAC", joined(Flac)),
        ("joined WAV", [clip("ms-adpcm.wav"), clip("ima-adpcm.wav"), short(Wav, signal(8000, 1))].concat()),
        ("joined WebM", clip("live.webm").repeat(2)),
        ("joined MP4", [clip("fragments.mp4"), clip("alac.m4a"), clip("opus.mp4")].concat()),
        (
            "AAC after others",
            [clip("live.webm"), short(Aac, signal(8000, 1)), short(Flac, signal(8000, 1)), clip("adts.aac")].concat(),
        ),
        ("ALAC in CAF", include_bytes!("samples/alac.caf").into()),
        ("M4A", short(M4a, signal(8000, 1))),
        ("RIFX", rifx(0xfffe, 24, b"\0\x01\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71", &[0x10; 600])),
        ("CAF", [caf(b"lpcm", [2, 1, 1, 16]), caf(b"ima4", [34, 64, 1, 0])].concat()),
    ]
}

fn mutated(clean: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = clean.to_vec();
    let is_name = |&at: &usize| clean[at..at + 4].iter().all(u8::is_ascii_alphabetic);
    let names = Vec::from_iter((0..clean.len() - 4).filter(is_name));
    for _ in 0..random.usize(1..4) {
        // Headers are at either end, and after a name of four letters.
        let near = random.usize(..bytes.len()) >> random.u8(..6);
        let name = random.choice(&names).map_or(0, |name| name + random.usize(..24));
        let at = match random.u8(..4) {
            0 => near,
            1 => bytes.len() - 1 - near,
            _ => name.saturating_sub(4).min(bytes.len() - 1),
        };
        let span = at..bytes.len().min(at + (1 << random.u8(..4)));
        match random.u8(..10) {
            0 => bytes.truncate(at + 1),
            1 => drop(bytes.splice(span, clean[..random.usize(1..200)].to_vec())),
            2..5 => bytes[at] ^= 1 << random.u8(..8),
            _ => bytes[span].fill(*random.choice(&[0, 0, 1, 0x7f, 0x80, 0xff, 0xff]).unwrap()),
        }
    }
    mend_ogg(&mut bytes);
    bytes
}

/// Its tags are read too, whatever comes of that.
fn is_read(bytes: &[u8]) -> bool {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    drop(Tags::read(file.path()));
    decode(bytes).is_ok()
}

#[test]
fn damaged_files_are_read_or_refused() {
    let count = std::env::var("M3_MUTATIONS").map_or(2000, |count| count.parse().unwrap());
    let files = files();
    #[cfg(target_os = "linux")]
    {
        // Threads' stacks count, and the encoders have started one for each core.
        let most = (256 + 4 * rayon::current_num_threads() as u64) << 20;
        rlimit::Resource::DATA.set(most, most).unwrap();
        assert!(
            std::hint::black_box(&mut Vec::<u8>::new()).try_reserve(most as usize).is_err(),
            "the cap does not hold"
        );
    }
    // The reader turns a library's panic into an error, which must not hide it here.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.store(true, Ordering::Relaxed);
        report(panic);
    }));
    let (cases, to_read) = mpsc::channel::<Vec<u8>>();
    let (answer, answers) = mpsc::channel();
    std::thread::spawn(move || to_read.into_iter().try_for_each(|bytes| answer.send(is_read(&bytes))));
    for (name, clean) in files {
        decode(&clean).expect(name);
        let mut read = 0;
        for seed in 0..count {
            cases.send(mutated(&clean, &mut fastrand::Rng::with_seed(seed))).unwrap();
            let answer = answers.recv_timeout(MOST_TIME).ok().filter(|_| !HAS_PANICKED.load(Ordering::Relaxed));
            read += u64::from(answer.unwrap_or_else(|| panic!("{name}, seed {seed}: a panic or a hang")));
        }
        assert!(0 < read && read < count, "{name}: {read} of {count} were read");
    }
}
