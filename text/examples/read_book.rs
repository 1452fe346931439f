//! Prints what is said of a book, or with no file, how the time to read one grows with its length.
//!
//! `cargo run --release -p m3-text --features epub --example read_book [FILE]`

use std::fs::File;
use std::io::{Cursor, Write};
use std::time::Instant;

use anyhow::Result;
use m3_text::{Book, read_file};
use zip::write::{SimpleFileOptions, ZipWriter};

/// With about 20 kB in each, they make a usual novel.
const CHAPTERS: usize = 25;
const PARAGRAPHS: usize = 100;

fn text(number: usize) -> String {
    let paragraph = "The keeper climbed the stairs in 1902,[1] and he lit the _lamp_. The sea was calm,\n\
        and no ship came by until the morning. \"Is it day?\" he asked, and went down to\nsleep by the stove.\n\n";
    format!("CHAPTER {number}.\n\n{}", paragraph.repeat(PARAGRAPHS))
}

fn html(number: usize) -> String {
    let body = text(number).replace("[1]", "<sup><a href=\"#n1\">1</a></sup>").replace("_lamp_", "<i>lamp</i>");
    format!("<html><body><h2>{}</p></body></html>", body.replacen("\n\n", "</h2><p>", 1).replace("\n\n", "</p>\n<p>"))
}

fn epub(chapters: usize) -> Result<Vec<u8>> {
    let items = (1..=chapters).map(|n| format!("<item id='c{n}' href='{n}.html'/><itemref idref='c{n}'/>"));
    let index =
        [("META-INF/container.xml".into(), "<rootfile full-path='a.opf'/>".into()), ("a.opf".into(), items.collect())];
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, contents) in (1..=chapters).map(|n| (format!("{n}.html"), html(n))).chain(index) {
        zip.start_file(name, SimpleFileOptions::default())?;
        zip.write_all(contents.as_bytes())?;
    }
    Ok(zip.finish()?.into_inner())
}

/// The best of five.
fn seconds(file: &[u8]) -> Result<f64> {
    (0..5).try_fold(f64::INFINITY, |best, _| {
        let started = Instant::now();
        std::hint::black_box(Book::parse(&read_file(file)?, |_| false));
        Ok(best.min(started.elapsed().as_secs_f64()))
    })
}

fn main() -> Result<()> {
    if let Some(path) = std::env::args_os().nth(1) {
        let text = read_file(File::open(path)?)?.replace("\r\n", "\n");
        Book::parse(&text, |_| false).blocks.iter().for_each(|block| println!("{block:?}"));
        return Ok(());
    }
    let lengths = [CHAPTERS, 10 * CHAPTERS];
    let joined = |chapter: fn(usize) -> String| lengths.map(|last| String::from_iter((1..=last).map(chapter)).into());
    for (kind, [usual, long]) in
        [("text", joined(text)), ("HTML", joined(html)), ("EPUB", [epub(lengths[0])?, epub(lengths[1])?])]
    {
        let [usual, long] = [seconds(&usual)?, seconds(&long)?];
        println!(
            "{kind}: {:.0} ms, and {:.0} ms for ten times as much: {:.1} times",
            1e3 * usual,
            1e3 * long,
            long / usual
        );
    }
    Ok(())
}
