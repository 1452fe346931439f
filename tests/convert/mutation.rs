//! Seeded damage to each kind of file: always a clear error or a sound package, never a panic or a huge allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use m3_convert::Options;

use crate::support::*;

/// Remembers the largest allocation that any test in this process asked for.
struct Watchful;

static LARGEST: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// For a test whose model is of full size, and whose tensors are rightly large.
    pub static IS_UNWATCHED: Cell<bool> = const { Cell::new(false) };
}

// SAFETY: both methods hand their arguments to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watchful {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !IS_UNWATCHED.get() {
            LARGEST.fetch_max(layout.size(), Ordering::Relaxed);
        }
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System.alloc` with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watchful = Watchful;

/// Mutants of each file. `M3_MUTANTS` asks for a longer hunt.
fn rounds() -> usize {
    std::env::var("M3_MUTANTS").map_or(150, |count| count.parse().unwrap())
}

fn mutate(bytes: &mut Vec<u8>, regions: &[Range<usize>], random: &mut fastrand::Rng) {
    let region = &regions[random.usize(..regions.len())];
    let at = random.usize(region.clone());
    let digit = bytes[at..region.end].iter().position(u8::is_ascii_digit).map_or(at, |offset| at + offset);
    match random.u8(..10) {
        0 => bytes.truncate(random.usize(..bytes.len())),
        1 => drop(bytes.remove(at)),
        2 => bytes[at..].iter_mut().take(random.usize(1..=8)).for_each(|byte| *byte = 0xFF),
        3 => bytes[at..].iter_mut().take(random.usize(1..=8)).for_each(|byte| *byte = 0),
        4 | 5 => bytes[digit] = random.u8(b'0'..=b'9'),
        6 => bytes[at] = bytes[random.usize(region.clone())],
        _ => bytes[at] ^= 1 << random.u8(..8),
    }
}

/// Damages `file` within `regions`, over and over. What is still accepted must verify and, if `must_be_same`, be
/// the package that the sound file gives.
fn hunt(scratch: &Scratch, options: &Options, file: &str, regions: &[Range<usize>], must_be_same: bool) {
    let (sound, mut random) = (scratch.read(file), fastrand::Rng::with_seed(4));
    m3_convert::convert(options, |_| {}).unwrap();
    let (expected, mut refused) = (scratch.text("out/SHA256SUMS"), 0);
    for round in 0..rounds() {
        let mut bytes = sound.clone();
        mutate(&mut bytes, regions, &mut random);
        scratch.write(file, &bytes);
        match m3_convert::dry_run(options, |_| {}).map(drop) {
            Err(error) => {
                refused += 1;
                let message = format!("{error:#}");
                assert!(
                    message.contains(file.rsplit('/').next().unwrap()) || message.contains("config"),
                    "{round}: {message}"
                );
            }
            // Converting them all would be slow.
            Ok(()) if round % 5 == 0 => {
                let _ = std::fs::remove_dir_all(&options.out);
                if m3_convert::convert(options, |_| {}).is_ok() {
                    m3_convert::verify(&options.out, None, None, |_| {}).unwrap();
                    assert!(!must_be_same || scratch.text("out/SHA256SUMS") == expected, "round {round}");
                }
            }
            Ok(()) => {}
        }
    }
    assert!(refused > rounds() / 4, "only {refused} mutants were refused");
    assert!(LARGEST.load(Ordering::Relaxed) < 64 << 20);
}

fn options(scratch: &Scratch, file: &str) -> Options {
    Options::new([scratch.path(file), scratch.path("ckpt")], scratch.path("out"))
}

#[test]
fn safetensors() {
    let scratch = Scratch::new();
    scratch.install("comfy_dit.safetensors", "dit.safetensors");
    let header = 0..8 + usize::from(u16::from_le_bytes(scratch.read("dit.safetensors")[..2].try_into().unwrap()));
    hunt(&scratch, &options(&scratch, "dit.safetensors"), "dit.safetensors", &[0..8, header.clone(), header], true);
}

#[test]
fn gguf() {
    let scratch = Scratch::new();
    scratch.run("ckpt --out package --type q4_0");
    let file = "package/transformer_q4_0.gguf";
    let data: usize = scratch.gguf(file).values().map(|tensor| tensor.bytes().len().next_multiple_of(32)).sum();
    let header = 0..scratch.read(file).len() - data;
    hunt(&scratch, &options(&scratch, file), file, &[0..64, header.clone(), header], false);
}

#[test]
fn pth() {
    let scratch = Scratch::new();
    scratch.install("flowmatching_vae.pth", "dit.pth");
    let len = scratch.read("dit.pth").len();
    hunt(&scratch, &options(&scratch, "dit.pth"), "dit.pth", &[0..3500, 0..3500, len - 2500..len], false);
}

#[test]
fn spec() {
    let scratch = Scratch::new();
    let text = include_str!("../../convert/specs/base.toml")
        .lines()
        // In a user's file, Higgs Audio's rule would match nothing.
        .filter(|line| !line.trim().starts_with('#') && !line.contains("audio_table"))
        .collect::<Vec<_>>()
        .join("\n");
    scratch.write("mine.toml", &text);
    let mut options = options(&scratch, "ckpt");
    options.spec = scratch.path("mine.toml").display().to_string();
    hunt(&scratch, &options, "mine.toml", std::slice::from_ref(&(0..text.len())), false);
}
