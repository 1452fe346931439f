//! Lyrics as people paste them, and synced lyrics.

use m3_runtime::music3::text::lyrics;
use m3_test_support::common::*;
use m3_test_support::editing::add_heads;

#[track_caller]
fn cleans(pasted: &str, expected: &str, notice: &str) {
    for pasted in [pasted.to_owned(), format!("\u{feff}{}", pasted.replace('\n', "\r\n"))] {
        let (text, notices) = lyrics(&pasted, false).unwrap();
        assert_eq!(text.trim_end(), format!("[start]\n{expected}"), "{pasted}");
        contains(&String::from_iter(notices.iter().map(ToString::to_string)), notice);
    }
}

#[test]
fn timed_text_gives_its_words() {
    let lrc =
        "[ti:Tin Roof]\n[ar:Nobody]\n[00:12.40]Rain on the tin roof\n[00:21.10][01:05.00]Stay\n[00:30.85]Kettle\n";
    cleans(lrc, "Rain on the tin roof\nStay\nKettle\nStay", "timed text");
    cleans("[00:01.00][Verse]\n[00:02.00]la\n[Chorus]\n[00:03.00]oh", "[verse]\nla\n[chorus]\noh", "timed text");
    for timed in [
        "[offset:+20]\n[00:12]Rain & wind\n[00:16:85] <00:16.85>Stay <00:17.10>a while\n[00:20.00]\n",
        "1\n00:00:12,400 --> 00:00:16,000\n<i>Rain & wind</i>\n\n2\n00:00:16,850 --> 00:00:21,000\n{\\an8}Stay a while\n",
        "1\n00:00:12,400 --> 00:00:16,000\nRain & wind\n2\n00:00:16,850 --> 00:00:21,000\nStay a while",
        "WEBVTT\nKind: captions\n\nNOTE by me\n\nfirst\n00:12.400 --> 00:16.000 align:start\n<v Ann>♪ Rain &amp; wind ♪\nStay a while\n",
        "0:00:12.400,0:00:16.000\nRain & wind\n\n0:00:16.850,0:00:21.000\nStay a while\n",
        "[Script Info]\nTitle: x\n[Events]\nDialogue: 0,0:00:12.40,0:00:16.00,Default,,0,0,0,,{\\k20}Rain & wind\\NStay a while\n",
        "<tt><body><p begin=\"12.4\" end=\"16\"><span>Rain &amp; wind</span><br/>Stay a while</p></body></tt>",
        "[00:12.400 --> 00:16.000]  Rain & wind\n[00:16.850 --> 00:21.000]  Stay a while\n",
        "[00:00.00]作词 : Nobody\n[00:12.40]Rain [00:13.00]& wind[00:16.00]\n[00:16.85]Stay a while[00:20.00]",
        "0:12\nRain & wind\n0:16\nStay a while\n",
        "0:12 - Rain & wind\n0:16 - Stay a while\n",
        "(0:12) Rain & wind\n(0:16-0:20) Stay a while\n",
    ] {
        cleans(timed, "Rain & wind\nStay a while", "timed text");
    }
}

#[test]
fn a_chatbots_answer_gives_tags_and_words() {
    let answer = "```\n**Verse 1:**\nRain on the tin roof\n---\n(Pre-Chorus)\nKettle on the stove\n**[Bridge] – soft**\n\
                  Stay a while (stay a while)\n【副歌】\n雨停了\n🎵 **[Outro]**\n```";
    let expected = "[verse 1]\nRain on the tin roof\n[pre-chorus]\nKettle on the stove\n[bridge]\n\
                    Stay a while (stay a while)\n[chorus]\n雨停了\n[outro]";
    cleans(answer, expected, "headings became section tags (lyrics line 2, 5, 7, 9, 11)");
    for heading in [
        "Chorus",
        "CHORUS:",
        "## Chorus",
        "*Chorus (x2)*",
        "🎶 Final Chorus 🎶",
        "（副歌）",
        "## [Chorus] - big",
        "[Chorus] (0:30-1:00)",
        "(Repeat Chorus)",
        "**Chorus Reprise**",
        "**(Chorus)**",
    ] {
        cleans(&format!("{heading}\nla"), "[chorus]\nla", "section tags");
    }
    let chat = "Sure! Here's a song about rain:\n**Tin Roof**\nGenre: Folk\n[Verse]\nla\nla\n**Spoken Word**\noh\n**Coro:**\nah\n\
                ---\nLet me know if you want more!";
    cleans(
        chat,
        "[verse]\nla\nla\n[spoken word]\noh\n[coro]\nah",
        "such as `Sure! Here's a song about rain:`; literal_lyrics",
    );
    cleans("Style\n```\nfolk, slow\n```\nLyrics\n```\n[Verse]\nla\n```", "[verse]\nla", "left out");
    for divider in ["~~~", "```"] {
        let divided = format!("[verse]\none\n{divider}\n[chorus]\nla\nla\nla\n{divider}\n[verse]\ntwo");
        cleans(&divided, "[verse]\none\n[chorus]\nla\nla\nla\n[verse]\ntwo", "left out");
    }
    cleans("[Chorus] - Let it go", "[chorus]\n- Let it go", "moved");
    cleans("**Chorus:** la", "[chorus]\nla", "section tags");
    cleans("# Tin Roof\n[Verse]\nla\n* * *\n", "[verse]\nla", "left out");
    cleans("**Title: Tin Roof**\n[Verse]\nla", "[verse]\nla", "left out");
    cleans("Here is your song:\n```text\n[Verse]\nla\n```\nEnjoy!", "[verse]\nla", "lyrics line 1, 2, 5, 6");
}

#[test]
fn words_that_only_look_like_those_stay() {
    for words in [
        "[verse]\n(stay a while)\n(ooh)\n(drop)\nDrop\nSolo\nBridge over the river\nChorus of angels: sing",
        "Refrain (from loving me)\nBridge - over troubled water\nRefrain!",
        "**Hold me till the morning**\n(3:16) for God so loved\n\n4:44 in the morning\nla",
        "5:15 train to nowhere\nand I am on it\n9:45 and I am back\nwith nothing\nin my hands",
        "[intro 0:00-0:15]\n#1 with a bullet\nI <3 you & {more}\n**loud** and low\n“verse and worse”",
    ] {
        assert_eq!(lyrics(words, false).unwrap(), (format!("[start]\n{words}"), Vec::new()));
    }
}

#[test]
fn any_text_gives_lyrics_or_an_error() {
    let parts = Vec::from_iter(
        "\n|\n|\n\n| |[|]|(|)|【|】|**|# |```|:|：|0:12|00:01,5| --> |Chorus|la|雨|🎵|<p begin=1>|</p>|{| – "
            .split('|'),
    );
    let mut random = fastrand::Rng::with_seed(1);
    let texts =
        (0..3000).map(|_| String::from_iter((0..random.usize(1..14)).map(|_| parts[random.usize(..parts.len())])));
    assert!(texts.filter(|text| lyrics(text, false).is_ok()).count() > 2000);
    // At the limit of size, none of these may run out of memory or of backtracking.
    for (part, is_taken) in [("\n", true), ("0:01.0 --> 0:02.0\nla\n", true), ("1", true), ("[0:01]", false)] {
        assert_eq!(lyrics(&(part.repeat(199_000 / part.len()) + "la"), false).is_ok(), is_taken, "{part}");
    }
}

#[test]
fn json_is_refused_and_old_recipes_keep_what_they_sang() {
    let folder = Folder::new();
    let request = r#"{"caption": "folk", "lyrics": "[Verse]\nla", "duration": 2}"#;
    for json in
        [request.into(), format!("[\n {request}]"), format!("{request}\n{request}"), format!("```json\n{request}")]
    {
        folder.write("lyrics.json", json);
        folder.refuses("--lyrics-file lyrics.json", 2, "`m3-run batch`, or send it to `m3-run serve`");
    }
    let old = include_str!("recipe-format-2.json");
    folder.write("old.json", old);
    folder.refuses("--lyrics-file old.json", 2, "give that with --replay");

    let mut old = folder.json("old.json");
    old["lyrics"] = "Chorus:\nla".into();
    folder.write("old.json", old.to_string());
    folder.run("--replay old.json --out new.wav");
    for (words, expected) in [
        ("--replay old.json", "Chorus:\nla"),
        ("--replay new.json", "Chorus:\nla"),
        ("--continue new.json --section all --lyrics Verse:", "[verse]"),
        ("--literal-lyrics --lyrics Verse:", "Verse:"),
    ] {
        contains(&says(0, folder.command(&format!("{words} --print-prompt"))), &format!("[start]\n{expected}<"));
    }
}

#[test]
fn synced_lyrics_leave_the_audio_alone_and_need_known_heads() {
    let folder = Folder::new();
    folder.write("words.txt", "[Verse]\nla la\n\n雨停了\n[Outro]\n");
    folder.refuses("--lrc", 1, "this model has none that are known");
    convert(&PACKAGE, &folder.path("own"), &[("f32", false)]);
    add_heads(&folder.path("own"), &[(1, 3), (0, 0)]);
    let song = "--model own --lyrics-file words.txt --duration 9 --steps 1";
    folder.run(&format!("{song} --out a.wav"));
    contains(&folder.run(&format!("{song} --lrc --takes 2 --out-dir both")), "unverified");
    assert!(folder.read("a.wav") == folder.read("both/take_01.wav"));
    let lrc = String::from_utf8(folder.read("both/take_01.lrc")).unwrap();
    let lines = Vec::from_iter(lrc.lines().skip(1).map(|line| line[1..].split_once(']').unwrap()));
    assert!(lrc.contains("unverified") && lines.iter().map(|line| line.1).eq(["la la", "雨停了"]), "{lrc}");
    assert!(lines.is_sorted_by(|a, b| a.0 < b.0) && folder.read("both/take_02.lrc") != lrc.as_bytes());

    contains(&folder.run("--model own --replace a.json --from 1 --to 2 --out both/take_01.wav"), "take_01.lrc");
    assert!(folder.read("both/m3-replaced/take_01.lrc") == lrc.as_bytes() && !folder.path("both/take_01.lrc").exists());
    for words in ["--dry-run", "--lyrics-file both/take_01.lrc"] {
        folder.refuses(&format!("--model own --replay a.json {words} --out both/take_01.lrc"), 2, "own words");
    }
    folder.write("song.lrc", "mine");
    folder.run("--model own --lrc");
    assert!(folder.read("song.lrc") == b"mine" && folder.path("song-2.lrc").exists());
    folder.run("--model own --replay a.json --out only.lrc");
    assert!(folder.read("only.lrc") == lrc.as_bytes());
    folder.refuses("--model own --lrc --instrumental", 1, "no words to sync");
    folder.refuses("--model own --out only.lrc", 2, "give its recipe with --replay");
    add_heads(&folder.path("own"), &[(2, 0)]);
    folder.refuses("--model own --lrc", 1, "alignment.json: it lists a head that the model lacks");
}

#[test]
fn synced_words_stay_text() {
    let folder = Folder::new();
    convert(&PACKAGE, &folder.path("own"), &[("f32", false)]);
    add_heads(&folder.path("own"), &[(1, 3)]);
    folder.write("words.txt", "a\x1b[2J\u{2028}b\x0cc <00:01.00>d");
    folder.run("--model own --lrc --duration 3 --literal-lyrics --lyrics-file words.txt --out a.wav");
    let lrc = String::from_utf8(folder.read("a.lrc")).unwrap();
    assert!(lrc.lines().count() > 1 && !lrc.contains(['\x1b', '\x0c', '\u{2028}']) && !lrc.contains("<00:"), "{lrc}");
}
