//! The tags beyond the usual six. `tools/check_files.py` reads them with ffmpeg.

use m3::audio::Tags;
use m3_test_support::common::*;

fn more(folder: &Folder, name: &str) -> Vec<String> {
    let mut pairs =
        Vec::from_iter(Tags::read(folder.path(name)).unwrap().more.iter().map(|(key, text)| format!("{key}={text}")));
    pairs.sort();
    pairs
}

const PAIRS: [&str; 10] = [
    "CHAPTER001=00:00:00.000",
    "CHAPTER001NAME=Début",
    "CHAPTER002=00:00:00.500",
    "DATE=2026",
    "GENRE=Folk",
    "MINE=a=b",
    "REPLAYGAIN_TRACK_GAIN=-3dB",
    "TITLESORT=Roof",
    "TRACKNUMBER=3",
    "TRACKTOTAL=9",
];

#[test]
fn every_tag_lasts_through_each_kind_of_file_until_it_is_false() {
    let folder = Folder::new();
    let export = |words: &str| says(0, folder.bare(&format!("export {words}")));
    let given = String::from_iter(PAIRS.map(|pair| format!(" --tag {pair}")));
    folder.run(&format!("--duration 1 --artist One --out a.flac {given}"));
    folder.run("--replay a.json --out again.flac");
    assert!(folder.read("again.flac") == folder.read("a.flac"));
    for [from, to] in [
        ["a.flac", "b.mp3"],
        ["b.mp3", "c.opus"],
        ["c.opus", "d.wav"],
        ["d.wav", "e.aac"],
        ["e.aac", "f.m4a"],
        ["f.m4a", "f.flac"],
    ] {
        assert!(!export(&format!("{from} --out {to}")).contains("tags"));
        assert_eq!(more(&folder, to), PAIRS, "{to}");
    }

    export(
        "a.flac --out g.flac --loudness -20 --tag genre= --tag mine=new --tag artist=A --tag Artist=B --tag comment=C",
    );
    let left = more(&folder, "g.flac").join(" ");
    assert!(left.starts_with("ARTIST=B ") && left.contains("DATE=2026 MINE=new TITLESORT"), "{left}");
    export("g.flac --out h.mp3");
    let tags = Tags::read(folder.path("h.mp3")).unwrap();
    assert_eq!([tags.artist, tags.comment].map(Option::unwrap), ["A/B", "C"]);
    export("g.flac --out i.flac --artist Alone");
    assert!(!more(&folder, "i.flac").join(" ").contains("ARTIST"));

    export("a.flac --out j.mp3 --tag date=spring --tag tracknumber=A1");
    assert!(["DATE=spring", "TRACKNUMBER=A1"].iter().all(|pair| more(&folder, "j.mp3").contains(&pair.to_string())));
    for pairs in [&["LABEL=L", "PUBLISHER=P"][..], &["ORIGINALDATE=1999-01-02"], &["TRACKTOTAL=9"]] {
        export("a.flac --out bare.flac --no-tags");
        export(&format!("bare.flac --out k.mp3 --tag {}", pairs.join(" --tag ")));
        let values = |pairs: &[&str]| {
            std::collections::BTreeSet::from_iter(pairs.iter().map(|it| it.split_once('=').unwrap().1.to_owned()))
        };
        assert_eq!(values(&Vec::from_iter(more(&folder, "k.mp3").iter().map(|it| &it[..]))), values(pairs));
    }
    export("bare.flac --out k.mp3 --tag tracknumber=3/12");
    assert_eq!(more(&folder, "k.mp3"), ["TRACKNUMBER=3", "TRACKTOTAL=12"]);
    folder.run("--replay a.json --out apple.m4a");
    assert_eq!(more(&folder, "apple.m4a"), PAIRS);
    folder.refuses("--tag genre", 2, "--tag takes KEY=VALUE");
}

#[test]
fn a_frame_that_only_id3_holds_is_kept_there_and_warned_of_elsewhere() {
    let folder = Folder::new();
    folder.run("--duration 1 --no-tags --out a.mp3");
    let private = b"PRIV\0\0\0\x09\0\0me\0secret";
    folder.write("b.mp3", [&b"ID3\x03\0\0\0\0\0\x13"[..], private, &folder.read("a.mp3")].concat());
    assert!(!says(0, folder.bare("export b.mp3 --out c.mp3 --title T")).contains("warning"));
    assert!(folder.read("c.mp3").windows(private.len()).any(|bytes| bytes == private));
    contains(
        &says(0, folder.bare("export b.mp3 --out c.flac")),
        "warning: m3 cannot put these tags in a .flac file: PRIV",
    );
}

#[test]
fn a_lossy_file_that_was_cut_short_is_no_shorter_song() {
    let folder = Folder::new();
    folder.run("--duration 4 --out a.mp3");
    folder.write("cut.mp3", &folder.read("a.mp3")[..30_000]);
    says(0, folder.bare("export a.mp3 --out a.opus"));
    let mut ogg = folder.read("a.opus");
    let middle = ogg.len() / 2;
    folder.write("cut.opus", &ogg[..middle]);
    ogg[middle..middle + 4096].fill(0);
    folder.write("holed.opus", ogg);
    for words in ["cut.mp3 --out b.wav", "cut.mp3 --out b.mp3", "holed.opus --out b.wav"] {
        contains(&says(1, folder.bare(&format!("export {words}"))), "damaged or cut short");
    }
    contains(&says(0, folder.bare("export cut.opus --out b.wav")), "cut.opus has no end mark");
}

#[test]
fn the_last_chapter_ends_with_the_audio() {
    let folder = Folder::new();
    for name in ["a.wav", "a.mp3", "a.aac"] {
        folder.run(&format!("--duration 1 --tag chapter001=0:00.25 --out {name}"));
        let file = folder.read(name);
        let times = file.windows(8).position(|bytes| bytes == b"ch1\0\0\0\0\xfa").unwrap() + 8;
        let end = u32::from_be_bytes(file[times..times + 4].try_into().unwrap());
        assert!(end.abs_diff(1000) < 20, "{name}: {end}");
    }
}
