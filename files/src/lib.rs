//! Small file chores: safe names, bounded reads, hashes, sizes and free space.

#![forbid(unsafe_code)]

pub mod atomic;
mod lock;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use self::atomic::AtomicFile;
pub use self::lock::Lock;

/// The largest config, index, spec or tokenizer read. The released tokenizer has 11 MB.
const LARGEST_TEXT: u64 = 256 << 20;

/// `folder/name`, for a `/`-separated name that came out of a file and so must not lead anywhere else.
pub fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    let is_plain = |part: &str| {
        !part.trim_end_matches(['.', ' ']).is_empty() && !part.contains(|c: char| c.is_control() || "\\:".contains(c))
    };
    ensure!(name.split('/').all(is_plain), "the file name {name:?} does not stay inside its folder");
    Ok(name.split('/').fold(folder.to_owned(), |path, part| path.join(part)))
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// The folder that holds a file, never empty.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// One spelling of a path, whether or not its folders exist yet.
pub fn resolved(path: &Path) -> PathBuf {
    if let Ok(real) = path.canonicalize()
        && real != path
    {
        return resolved(&real);
    }
    let folder = folder_of(path);
    let is_nested = folder != path && folder.file_name().is_some();
    let known = folder.canonicalize().ok().or_else(|| is_nested.then(|| resolved(folder)));
    let name = name_of(path);
    // Their disks usually ignore case.
    let name = if cfg!(any(windows, target_os = "macos")) { name.to_lowercase() } else { name };
    known.unwrap_or_else(|| folder.into()).join(name)
}

/// The entries of a folder, sorted, less the [litter](is_litter).
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.with_context(|| format!("cannot list {}", folder.display()))?;
    paths.retain(|path| !is_litter(name_of(path).as_ref()));
    paths.sort();
    Ok(paths)
}

/// Whether a file is one that file managers and archivers leave beside the user's own.
pub fn is_litter(path: &Path) -> bool {
    let names = [".ds_store", ".directory", ".localized", "thumbs.db", "desktop.ini", "__macosx"];
    let mut parts = path.iter().map(|part| part.to_string_lossy().to_lowercase());
    parts.any(|part| part.starts_with("._") || names.contains(&part.as_str()))
}

/// It is no error if the file is gone already.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {}", path.display())),
    }
}

pub fn create_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create the folder {}", folder.display()))
}

/// Writes a file, in a folder that only its user can enter.
pub fn write_private(path: &Path, contents: &[u8]) -> Result<()> {
    let folder = folder_of(path);
    create_folder(folder)?;
    #[cfg(unix)]
    fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .with_context(|| format!("cannot make {} private", folder.display()))?;
    atomic::write(path, contents)
}

/// Fails with the cure if `content` only stands in for a file that was never fetched.
pub fn refuse_placeholder(content: &[u8]) -> Result<()> {
    ensure!(!content.is_empty(), "it is empty; download it again");
    ensure!(
        !content.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer, not the file itself; run `git lfs pull` in that repository"
    );
    let start = content[..content.len().min(14)].to_ascii_lowercase();
    ensure!(
        !start.starts_with(b"<!doctype html") && !start.starts_with(b"<html"),
        "it is a web page, not the file itself; download it again from its direct link"
    );
    Ok(())
}

pub fn ensure_text_size(len: u64) -> Result<()> {
    ensure!(len <= LARGEST_TEXT, "it is over the limit of {}", size(LARGEST_TEXT));
    Ok(())
}

/// UTF-8 text, or UTF-16 with a byte order mark.
pub fn decode_text(bytes: &[u8]) -> Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let what = match () {
        // Both can be valid UTF-8, and TextEdit saves the first by default.
        _ if text.starts_with(r"{\rtf") => "rich text (RTF)",
        _ if text.starts_with("%PDF-") => "a PDF",
        _ if text.contains('\0') => "not plain text, or it is UTF-32, or UTF-16 without a byte order mark",
        _ if is_malformed => "damaged, or in a legacy encoding such as Windows-1252 or GBK",
        _ => return Ok(text.into()),
    };
    bail!("it is {what}; save it as UTF-8 text")
}

/// A user's words, for a format in which a line is a unit. Whatever would end the line or steer a program is a space.
pub fn one_line(text: &str) -> String {
    let is_gap = |it: char| it.is_control() || ['\u{2028}', '\u{2029}'].contains(&it);
    Vec::from_iter(text.split(is_gap).filter(|part| !part.is_empty())).join(" ")
}

pub fn read_text(path: &Path) -> Result<String> {
    let read = || -> Result<String> {
        let metadata = path.metadata()?;
        ensure!(metadata.is_file(), "it is not a file");
        ensure_text_size(metadata.len())?;
        let text = decode_text(&fs::read(path)?)?;
        refuse_placeholder(text.as_bytes()).map(|()| text)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("{} is not valid JSON", path.display()))
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Hands a file to `consume` a piece at a time.
pub fn stream(path: &Path, consume: impl FnMut(&[u8])) -> Result<()> {
    open(path).and_then(|file| read_pieces(file, consume)).with_context(|| format!("cannot read {}", path.display()))
}

fn open(path: &Path) -> Result<File> {
    ensure!(path.metadata()?.is_file(), "it is not a file");
    Ok(File::open(path)?)
}

fn read_pieces(mut source: impl Read, mut consume: impl FnMut(&[u8])) -> Result<()> {
    let mut buffer = vec![0; 1 << 20];
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(()),
            len => consume(&buffer[..len]),
        }
    }
}

pub fn sha256_of(source: impl Read) -> Result<String> {
    let mut hasher = Sha256::new();
    read_pieces(source, |piece| hasher.update(piece))?;
    Ok(hex::encode(hasher.finalize()))
}

pub fn sha256_of_file(path: &Path) -> Result<String> {
    open(path).and_then(sha256_of).with_context(|| format!("cannot read {}", path.display()))
}

/// In decimal units, as the hub shows sizes.
pub fn size(bytes: u64) -> String {
    let decimals = if bytes < ByteSize::gb(1).as_u64() { 1 } else { 2 };
    format!("{:.decimals$}", ByteSize(bytes).display().si())
}

/// Fails if the disk that holds, or will hold, `folder` is known to have less than `needed` bytes free.
pub fn ensure_space(folder: &Path, needed: u64, cure: &str) -> Result<()> {
    let absolute = std::path::absolute(folder).unwrap_or_default();
    let existing = absolute.ancestors().find(|path| path.exists());
    let free = existing.and_then(|path| fs4::available_space(path).ok()).filter(|&free| free < needed);
    let Some(free) = free else { return Ok(()) };
    let (folder, needed, free) = (folder.display(), size(needed), size(free));
    let message = format!("{folder} needs {needed}, but its disk has {free} free; make room, or {cure}");
    Err(io::Error::new(io::ErrorKind::StorageFull, message).into())
}

/// Reads a file, or a pipe, that must not be longer than `limit`.
pub fn read_up_to(source: impl Read, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is longer than {limit} bytes; is it the right file?");
    Ok(bytes)
}

/// Fails now if a file could not be written later.
pub fn check_writable(path: &Path) -> Result<()> {
    let is_special = fs::metadata(path).is_ok_and(|metadata| !metadata.is_file());
    ensure!(!is_special, "{} is not an ordinary file; name a file to write", path.display());
    AtomicFile::create(path).map(drop).context("choose a folder that exists and can be written to")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_by_its_byte_order_mark_and_anything_else_is_named() {
        let marked = "\u{feff}[Verse]\ncafé 雨";
        let utf16 = |order: fn(u16) -> [u8; 2]| Vec::from_iter(marked.encode_utf16().flat_map(order));
        for bytes in [marked.into(), marked[3..].into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(decode_text(&bytes).unwrap(), marked[3..]);
        }
        for (bytes, name) in [
            (&b"caf\xe9"[..], "Windows-1252"),
            (b"l\0a\0", "without a byte order mark"),
            (b"\xff\xfe\0\0a\0\0\0", "UTF-32"),
            (b"\xff\xfea\0\0\xd8", "damaged"),
            (br"{\rtf1\ansi [Verse]\par la}", "RTF"),
            (b"%PDF-1.4\n\xe2", "PDF"),
            (b"PK\x03\x04\x14\0\x06\x01\x08\x01", "not plain text"),
        ] {
            assert!(decode_text(bytes).unwrap_err().to_string().contains(name), "{name}");
        }
    }

    #[test]
    fn names_cannot_leave_their_folder() {
        for name in
            ["", "..", "../x", "a/../../x", "/etc/x", "a//b", "./a", r"..\x", "C:x", r"\\host\x", ".. /x", "a\nb"]
        {
            assert!(inside(Path::new("folder"), name).is_err(), "{name:?}");
        }
        assert_eq!(inside(Path::new("folder"), "config/a..b é.json").unwrap(), Path::new("folder/config/a..b é.json"));
    }
}
