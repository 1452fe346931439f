//! EPUBs: whole, damaged, locked and too large.

mod common;

use common::{LAMP, epub_files, said_of_file, zip};

#[track_caller]
fn refuses(file: &[u8], cause: &str) {
    let refusal = format!("{:#}", said_of_file(file).unwrap_err());
    assert!(refusal.contains(cause), "{refusal}");
}

#[test]
fn the_spine_gives_the_order() {
    let book = zip(&epub_files("<h1>Dusk</h1><p>One.</p>", "<p>Two.</p>"));
    assert_eq!(said_of_file(&book).unwrap(), "H Dusk/One./BREAK/Two.");
}

/// `pandoc lamp.md --toc`, and the same with `-t epub2`, each with an empty `--css`.
#[test]
fn books_that_pandoc_wrote_are_read() {
    let rest = "/BREAK/Or a year later./H Dawn/<|emotion:awe|>The keeper slept./BREAK/Until noon.";
    for book in [&include_bytes!("samples/lamp.epub")[..], include_bytes!("samples/lamp-2.epub")] {
        assert_eq!(said_of_file(book).unwrap(), [LAMP, rest].concat());
    }
}

#[test]
fn a_style_sheet_raises_marks() {
    let mut files = epub_files("The mill.<span class='calibre7'>1</span>", "B<span class='calibre8'>2</span>");
    files.push(("Book/style.css", ".calibre7 {\n  vertical-align: super\n}\n.calibre8 { color: red }".into()));
    assert_eq!(said_of_file(&zip(&files)).unwrap(), "The mill./BREAK/B2");
}

#[test]
fn drm_is_refused_but_hidden_fonts_are_not() {
    let with = |name, contents: &[u8]| [epub_files("One.", "Two."), vec![(name, contents.into())]].concat();
    let encrypting = |uri: &str| {
        let xml =
            format!("<encryption><enc:CipherData><enc:CipherReference URI='{uri}'/></enc:CipherData></encryption>");
        zip(&with("META-INF/encryption.xml", xml.as_bytes()))
    };
    refuses(&encrypting("Book/text/z%20é%26.html"), "locked with DRM");
    assert_eq!(said_of_file(&encrypting("Book/font.otf")).unwrap(), "One./BREAK/Two.");

    let mut licensed = with("rights.xml", b"<kdrm/>");
    assert_eq!(said_of_file(&zip(&licensed)).unwrap(), "One./BREAK/Two.");
    licensed[2].1 = b"\x9c\xff\0\x81".into();
    refuses(&zip(&licensed), "locked with DRM");
}

#[test]
fn what_is_wrong_is_named() {
    let files = epub_files("One.", "Two.");
    let whole = zip(&files);
    refuses(&whole[..whole.len() / 2], "damaged EPUB");
    refuses(&zip(&files[..4]), "it lacks \"Book/text/z é&.html\"");
    refuses(&zip(&[("word/document.xml", "One.")]), "but no EPUB");
    refuses(&zip(&epub_files("<img src=a.png>", "<hr>")), "have no text");

    let mut legacy = files;
    legacy[2].1 = b"caf\xe9".into();
    refuses(&zip(&legacy), "in Book/meta/a.html: it is damaged, or in a legacy encoding");
}

#[test]
fn an_archive_is_held_to_the_limit_whatever_it_claims() {
    let half = " ".repeat(32_000_000);
    let mut bomb = zip(&epub_files(&half, &half));
    refuses(&bomb, "over the limit of 64.0 MB");

    // The unpacked size in the central directory's last entry, which is that of the first page.
    let entry = bomb.windows(4).rposition(|bytes| bytes == b"PK\x01\x02").unwrap();
    bomb[entry + 24..][..4].copy_from_slice(&100u32.to_le_bytes());
    refuses(&bomb, "another size than it claims");
}
