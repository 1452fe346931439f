#![allow(dead_code, reason = "each test uses a part")]

use m3_text::{Block, Book};

/// What is said of `samples/lamp.md` up to its first note, whatever it is converted to.
pub const LAMP: &str = "H The Lamp/H Dusk/The tower was built in 1902 on the 3rd rock, where salt & spray met “the \
    café’s” wall. If n <a while k = 2 and m> 1, it stands on 40 m²./7. Trim the wick./8. Light it./BREAK/Oil, Hours/2, 14";

/// The blocks of a text, between slashes. Ann and 7 are speakers.
pub fn said(text: &str) -> String {
    let show = |block| match block {
        Block::Paragraph(words) => words,
        Block::Heading(words) => format!("H {words}"),
        Block::Break => "BREAK".into(),
    };
    Vec::from_iter(Book::parse(text, |name| ["Ann", "7"].contains(&name)).blocks.into_iter().map(show)).join("/")
}

pub fn said_of_file(file: &[u8]) -> anyhow::Result<String> {
    m3_text::read_file(file).map(|text| said(&text))
}

pub fn page(body: &str) -> String {
    format!("<!DOCTYPE html>\n<html><head><title>Tab</title></head>\n<body>{body}</body></html>")
}

#[cfg(feature = "epub")]
pub fn zip(files: &[(&str, impl AsRef<[u8]>)]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, bytes) in files {
        zip.start_file(*name, zip::write::SimpleFileOptions::default().compression_level(Some(1))).unwrap();
        std::io::Write::write_all(&mut zip, bytes.as_ref()).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// The files of an EPUB. Its spine has the pages in another order than its manifest, the archive or their names.
pub fn epub_files(first: &str, second: &str) -> Vec<(&'static str, Vec<u8>)> {
    let container = "<container><rootfiles><rootfile full-path='Book/meta/my.opf'/></rootfiles></container>";
    let package = r#"<?xml version="1.0"?><opf:package xmlns:opf="http://www.idpf.org/2007/opf">
        <opf:metadata><dc:title>Salt & Spray</dc:title></opf:metadata>
        <opf:manifest>
            <opf:item id="two" href="./a.html#top" media-type="application/xhtml+xml"/>
            <opf:item id="plate" href="plate.png" media-type="image/png"/>
            <opf:item id="unread" href="unread.html" media-type="application/xhtml+xml"/>
            <opf:item id="one" href="../text/z%20%C3%A9&amp;.html" media-type="application/xhtml+xml"/>
        </opf:manifest>
        <opf:spine>
            <!-- <opf:itemref idref="unread"/> -->
            <opf:itemref idref="one"/><opf:itemref idref="plate"/><opf:itemref idref="two"/><opf:itemref idref="one"/>
        </opf:spine></opf:package>"#;
    vec![
        ("META-INF/container.xml", container.into()),
        ("Book/meta/my.opf", package.into()),
        ("Book/meta/a.html", page(second).into()),
        ("Book/meta/unread.html", page("Unread.").into()),
        ("Book/text/z é&.html", page(first).into()),
    ]
}
