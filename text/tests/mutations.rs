//! No input panics, aborts or hangs. On Linux, the system ends this program if it takes too much memory or time.

mod common;

use common::{epub_files, page, said_of_file, zip};
use fastrand::Rng;

const ROUNDS: usize = 3000;

const SPLINTERS: [&str; 48] = [
    "<",
    ">",
    "</",
    "/>",
    "=\"",
    "'",
    "<!--",
    "-->",
    "<![CDATA[",
    "<!DOCTYPE [",
    "<?",
    "&",
    "&#",
    "&#x110000;",
    "<sup>",
    "</sup>",
    "<a href=#fn1>",
    "</a>",
    "<h1>",
    "</h1>",
    "<p>",
    "<br>",
    "<td>",
    "<li>",
    "<ol start=9223372036854775807>",
    "<script>",
    "<nav>",
    "<style>.a{",
    "1.<b>",
    " [1]",
    "<pre>",
    "<code>",
    "\n",
    "\n\n",
    " ",
    "---\n",
    "> ",
    "1. ",
    "[",
    "]",
    "[1]",
    "[^",
    "^[",
    ")¹",
    "*",
    "é",
    "\u{fdd0}",
    "\nCHAPTER I.\n",
];

const GUTENBERG: &str = "Terms.\r\n\r\n*** START OF THE PROJECT GUTENBERG EBOOK THE LAMP ***\n\nProduced by Ann\n\n\
    CHAPTER I.\nDUSK\n\nIt was lit in 1902.[A] It shone.†\n\n[Footnote A: Or so.]\n\n第二章 灯台\n\n\
    *** END OF THE PROJECT GUTENBERG EBOOK THE LAMP ***\n\nLicence.";

/// The tests together need a small part of either.
fn set_caps() {
    #[cfg(target_os = "linux")]
    for (resource, most) in [(rlimit::Resource::DATA, 1 << 30), (rlimit::Resource::CPU, 90)] {
        resource.set(most, most).unwrap();
    }
}

fn mutated(bytes: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..8) {
        let start = random.usize(..=bytes.len());
        let end = bytes.len().min(start + random.usize(..12));
        let instead = match random.u8(..16) {
            0 => Vec::from_iter((start..end).map(|_| random.u8(..))),
            1 => vec![0xff; end - start],
            2..=4 => bytes[start..end].repeat(random.usize(..40)),
            _ => random.choice(SPLINTERS).unwrap().into(),
        };
        bytes.splice(start..end, instead);
    }
    bytes
}

/// Enough of them must be read, or the mutations would test only the first check.
fn survive(mut make: impl FnMut(&mut Rng) -> Vec<u8>) {
    set_caps();
    let read = (0..ROUNDS).filter(|&seed| said_of_file(&make(&mut Rng::with_seed(seed as u64))).is_ok()).count();
    assert!((ROUNDS / 10..ROUNDS).contains(&read), "{read} were read");
}

#[test]
fn mutated_texts() {
    for text in [include_str!("samples/lamp.md"), include_str!("samples/lamp.html"), GUTENBERG] {
        survive(|random| mutated(text.as_bytes(), random));
    }
}

#[test]
fn mutated_archives() {
    survive(|random| {
        let mut bytes = include_bytes!("samples/lamp.epub").to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len() - 4);
            let number = [0, 1, u32::MAX, random.u32(..)][random.usize(..4)];
            bytes[at..at + 4].copy_from_slice(&number.to_le_bytes());
        }
        bytes
    });
}

/// Behind a checksum that holds.
#[test]
fn mutated_files_in_a_sound_archive() {
    survive(|random| {
        let mut files = epub_files("<h1>Dusk</h1><p>In 1902<sup>1</sup>.</p>", "<ol><li>Two.</li></ol>");
        let (_, bytes) = random.choice(&mut files).unwrap();
        *bytes = mutated(bytes, random);
        zip(&files)
    });
}

/// If the time to match end tags grew with the depth, the first pair alone would pass the cap.
#[test]
fn deep_nesting_and_long_runs_keep_the_words_before_them() {
    set_caps();
    let pairs =
        [("<div>", "</span>"), ("<sup>1", "</sup>"), ("<ol><li>", "</ol>"), ("<b x='", "<i>"), ("*a _", "_ a*")];
    for (opening, closing) in SPLINTERS.map(|splinter| (splinter, "")).into_iter().chain(pairs) {
        let times = if closing.is_empty() { 30_000 } else { 300_000 };
        let text = format!("Lit.\n\n{}{}", opening.repeat(times), closing.repeat(times));
        for text in [page(&text), text] {
            assert!(said_of_file(text.as_bytes()).unwrap().contains("Lit."), "{opening}");
        }
    }
}
