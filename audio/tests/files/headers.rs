//! Headers that are rare, and those that ask for too much.

use m3_audio::Container::Wav;

use crate::common::*;
use crate::{export, refusal};

#[test]
fn a_big_endian_wav_is_read_in_every_kind_of_sample() {
    const LONG: u16 = 0xfffe;
    let of_sox = b"\0\x01\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71";
    let of_libsndfile = b"\0\0\0\x03\0\0\0\x10\x80\0\0\xaa\0\x38\x9b\x71";
    let floats = [0.25f32, -0.5].map(f32::to_be_bytes).concat();
    let doubles = [0.25f64, -0.5].map(f64::to_be_bytes).concat();
    let cases: [(u16, u16, &[u8], &[u8]); 8] = [
        (1, 8, b"", b"\xa0\x40"),
        (1, 16, b"", b"\x20\0\xc0\0"),
        (1, 24, b"", b"\x20\0\0\xc0\0\0"),
        (1, 32, b"", b"\x20\0\0\0\xc0\0\0\0"),
        (3, 32, b"", &floats),
        (3, 64, b"", &doubles),
        (LONG, 24, of_sox, b"\x20\0\0\xc0\0\0"),
        (LONG, 32, of_libsndfile, &floats),
    ];
    for (codec, bits, identifier, frame) in cases {
        let (wav, _) = export(&rifx(codec, bits, identifier, &frame.repeat(1500)), format(Wav)).unwrap();
        assert!(decode(&wav).unwrap() == (signal(8000, 2), [0.25, -0.5].repeat(1500)), "{codec}, {bits} bits");
    }
    assert!(refusal(decode(&rifx(0x11, 4, b"", &[0; 512]))).contains("big-endian WAV in ADPCM"));
}

#[test]
fn a_packet_too_large_to_be_true_is_refused_by_the_files_name() {
    for file in
        [caf(b"lpcm", [2, 1 << 31, 1, 16]), caf(b"ima4", [34, u32::MAX, 1, 0]), caf(b"ulaw", [2, 1 << 22, 2, 8])]
    {
        let refusal = refusal(export(&file, format(Wav)));
        assert!(refusal.contains("source: it is damaged: its header claims"), "{refusal}");
    }
}

#[test]
fn vorbis_tables_that_are_too_large_or_broken_are_refused() {
    // So many codes of one length, for vectors that are made of `stored` values of one bit.
    let book = |dimensions: u64, entries: u64, len: u64, stored: usize| {
        let codes =
            [(0x56_4342, 24), (dimensions, 16), (entries, 24), (1, 1), (len - 1, 5), (entries, entries.ilog2() + 1)];
        [&codes[..], &[(1, 4), (0, 64), (0, 5)], &vec![(0, 1); stored]].concat()
    };
    let too_long = [(0x56_4342, 24), (1, 16), (2, 24), (1, 1), (31, 5), (0, 2), (0, 2), (2, 2), (0, 4)];
    // One placeholder, and one floor with one point of its own.
    let floor = |point: u64| [(0, 22), (0, 6), (1, 16), (1, 5), (0, 4), (0, 13), (0, 2), (4, 4), (point, 4)];
    let cases = [
        (100, book(18, 1 << 17, 17, 1), 1),
        (1, book(32, 4, 2, 1), 1),
        (1, too_long.into(), 1),
        (1, book(2, 4, 2, 2), 0),
    ];
    for (count, book, point) in cases {
        let fields = [vec![(count as u64 - 1, 8)], book.repeat(count), floor(point).into()].concat();
        let bits =
            Vec::from_iter(fields.iter().flat_map(|&(value, len)| (0..len).map(move |bit| (value >> bit) as u8 & 1)));
        let books = Vec::from_iter(bits.chunks(8).map(|byte| byte.iter().rfold(0, |sum, bit| sum << 1 | bit)));
        // They take the place of the real ones, which are longer.
        let mut file = clip("vorbis.ogg");
        let start = position(&file, b"\x05vorbis") + 7;
        file[start..][..books.len()].copy_from_slice(&books);
        mend_ogg(&mut file);
        let refusal = refusal(decode(&file));
        assert!(refusal.contains("its tables are broken, or claim over 16 MB"), "{refusal}");
    }
}

#[test]
fn an_m4a_is_trimmed_by_its_edit() {
    let (signal, samples) = decode(&clip("aac.m4a")).unwrap();
    assert_eq!(samples.len() as u32, signal.sample_rate * 4 / 10);
    assert!(samples[..200].iter().any(|sample| sample.abs() > 0.1));
}

#[test]
fn an_mp4_that_points_before_its_start_is_refused() {
    let mut file = clip("fragments.mp4");
    let offset = position(&file, b"trun") + 12;
    file[offset] = 0x80;
    assert!(refusal(decode(&file)).contains("its index is broken"));
}

#[test]
fn a_caf_whose_count_ffmpeg_rounded_up_is_whole_unless_it_was_cut() {
    let file = include_bytes!("../samples/alac.caf");
    assert_eq!(decode(file).unwrap().1.len(), 4800);
    // With its table of packets first, as Apple's programs write it.
    let (data, table) = (position(file, b"data"), position(file, b"pakt"));
    let turned = [&file[..data], &file[table..], &file[data..table]].concat();
    assert_eq!(decode(&turned).unwrap().1.len(), 4800);
    assert!(refusal(decode(&turned[..turned.len() - 10])).contains("end of file"));
}
