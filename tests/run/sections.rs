//! New words for one part of a song, and captions from fields.

use m3_test_support::common::*;

const LYRICS: &str = "[Verse]\nboats\n\n[Chorus]\nsun\n\n[Verse]\nmaps\n";

#[test]
fn a_part_leaves_the_rest_in_the_recipe_and_the_tags() {
    let folder = Folder::new();
    folder.write("whole.txt", LYRICS);
    folder.run("--lyrics-file whole.txt --duration 2 --min-duration 1.9 --out song.wav");
    let edit = "--replace song.json --candidates 1 --lyrics-file part.txt --out new.flac";

    folder.write("part.txt", "\u{feff}**Chorus:**\r\nrain\r\n");
    contains(&folder.run(&format!("{edit} --from 1 --to 1.5")), "take the place of chorus:1");
    assert_eq!(folder.json("new.json")["lyrics"], "[verse]\nboats\n\n[chorus]\nrain\n\n[verse]\nmaps\n");
    contains(&String::from_utf8_lossy(&folder.read("new.flac")), "boats\n\n[chorus]\nrain");

    folder.write("part.txt", "[verse]\ntea");
    folder.refuses(&format!("{edit} --from 1 --to 1.5"), 2, "--section one of verse:1 (\"boats\"), verse:2 (\"maps\")");
    folder.refuses(&format!("{edit} --section verse:1"), 2, "give --from and --to");
    folder.write("song.lrc", "[00:00.40]boats\r\n[00:00.80]sun\r\n[00:01.60]maps\r\n");
    contains(&folder.run(&format!("{edit} --section verse:1")), "verse:1 runs from 0:00.4 to 0:00.8");
    let (old, new) = (folder.json("song.json"), folder.json("new.json"));
    let changed = Vec::from_iter((0..=48).filter(|&step| old["codes"][step] != new["codes"][step]));
    assert_eq!((changed[0], changed[changed.len() - 1]), (11, 20));
    assert_eq!(new["lyrics"], "[verse]\ntea\n\n[chorus]\nsun\n\n[verse]\nmaps\n");
}

#[test]
fn a_printed_caption_reaches_the_prompt_as_it_is() {
    let folder = Folder::new();
    let printed = ends_with(0, &mut folder.bare("caption --genre folk --bpm 84 --key F#m --vocal male")).stdout;
    folder.write("caption.txt", &printed);
    let printed = String::from_utf8(printed).unwrap();
    contains(&printed, "bpm is 84. key is F#, and scale is minor. Folk.\nVocal Details");
    let prompt = ends_with(0, &mut folder.bare("--demo --caption-file caption.txt --print-prompt")).stdout;
    contains(&String::from_utf8(prompt).unwrap(), &format!("<|caption_start|>{}<|", printed.trim_end()));
    contains(&says(2, folder.bare("caption --genre folk --key H")), "--key is \"H\"");
}
