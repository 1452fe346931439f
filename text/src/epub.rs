//! An EPUB is a ZIP archive of XHTML. `container.xml` names a package file, whose spine puts the documents in order.

use std::collections::{HashMap, HashSet};
use std::io::{Cursor, Read};

use anyhow::{Context, Result, bail, ensure};
use html5gum::{Token, Tokenizer};
use m3_files::{decode_text, read_up_to, size};
use percent_encoding::percent_decode_str;
use zip::ZipArchive;

use crate::html::{self, Dialect, Tag, css};
use crate::{Block, MOST_TEXT_BYTES};

/// Nearly all of a large one is pictures, which are never unpacked.
const MOST_FILE_BYTES: u64 = 500_000_000;

const CONTAINER: &str = "META-INF/container.xml";
const ENCRYPTION: &str = "META-INF/encryption.xml";
/// Of Adobe, Apple, Readium and Kobo. A book that was unlocked may still have one.
const LICENCES: [&str; 4] = ["META-INF/rights.xml", "META-INF/sinf.xml", "META-INF/license.lcpl", "rights.xml"];

const DAMAGED: &str = "it is a damaged EPUB, so download or export it again";
const LOCKED: &str = "it is locked with DRM, so only its seller's program can open it; use a copy that has no DRM";

pub fn blocks(file: impl Read) -> Result<Vec<Block>> {
    let zip = ZipArchive::new(Cursor::new(read_up_to(file, MOST_FILE_BYTES)?)).context(DAMAGED)?;
    let mut archive = Archive { zip, left: MOST_TEXT_BYTES };
    ensure!(archive.has(CONTAINER), "it is a ZIP archive, as .docx is, but no EPUB; save it as EPUB, HTML or text");
    let spine = archive.spine()?;
    archive.ensure_unlocked(&spine)?;
    archive.reserve(&spine)?;
    let raised = archive.raised_classes()?;

    let mut blocks = Vec::new();
    for name in &spine {
        let text = match html::decode(&archive.unpack(name)?) {
            Err(_) if LICENCES.iter().any(|licence| archive.has(licence)) => bail!(LOCKED),
            text => text.with_context(|| format!("in {name}"))?,
        };
        let more = html::styled_blocks(&text, Dialect::Document, &raised);
        // Each document begins a page, and need not begin with a heading.
        if !blocks.is_empty() && matches!(more.first(), Some(Block::Paragraph(_))) {
            blocks.push(Block::Break);
        }
        blocks.extend(more);
    }
    let has_words = blocks.iter().any(|block| *block != Block::Break);
    ensure!(has_words, "its pages have no text, and may be pictures; give a copy that has the text");
    Ok(blocks)
}

struct Archive {
    zip: ZipArchive<Cursor<Vec<u8>>>,
    /// The bytes that may still be unpacked.
    left: u64,
}

impl Archive {
    fn has(&self, name: &str) -> bool {
        self.zip.index_for_name(name).is_some()
    }

    /// The names of its documents, in the order of reading.
    fn spine(&mut self) -> Result<Vec<String>> {
        let container = self.xml(CONTAINER)?;
        let package = tags(&container, "rootfile").find_map(|tag| Some(resolve("", tag.get("full-path")?)));
        let package = package.with_context(|| format!("{DAMAGED}: {CONTAINER} names no package file"))?;
        let xml = self.xml(&package)?;

        let item = |tag: Tag| {
            let is_picture = tag.get("media-type").is_some_and(|it| it.starts_with("image/") && !it.ends_with("xml"));
            Some((tag.get("id")?.to_owned(), Some(tag.get("href")?.to_owned()).filter(|_| !is_picture)))
        };
        let mut manifest: HashMap<_, _> = tags(&xml, "item").filter_map(item).collect();
        let mut spine = Vec::new();
        for entry in tags(&xml, "itemref") {
            let id = entry.get("idref").unwrap_or_default();
            let href = manifest.get_mut(id).with_context(|| format!("{DAMAGED}: {package} has no item {id:?}"))?;
            // Taken, so that one which is listed twice is read once.
            if let Some(name) = href.take().map(|href| resolve(&package, &href)) {
                ensure!(self.has(&name), "{DAMAGED}: it lacks {name:?}");
                spine.push(name);
            }
        }
        Ok(spine)
    }

    /// Books with no DRM also list their fonts as encrypted.
    fn ensure_unlocked(&mut self, spine: &[String]) -> Result<()> {
        if self.has(ENCRYPTION) {
            let xml = self.xml(ENCRYPTION)?;
            let locked: HashSet<_> =
                tags(&xml, "cipherreference").filter_map(|tag| Some(resolve("", tag.get("uri")?))).collect();
            ensure!(!spine.iter().any(|name| locked.contains(name)), LOCKED);
        }
        Ok(())
    }

    /// By any of its style sheets, since pages nearly always share them.
    fn raised_classes(&mut self) -> Result<HashSet<String>> {
        let sheets = Vec::from_iter(self.zip.file_names().filter(|name| name.ends_with(".css")).map(String::from));
        self.reserve(&sheets)?;
        let mut classes = HashSet::new();
        for name in &sheets {
            classes.extend(css::raised_classes(&String::from_utf8_lossy(&self.unpack(name)?)));
        }
        Ok(classes)
    }

    fn xml(&mut self, name: &str) -> Result<String> {
        self.reserve(&[name.into()])?;
        decode_text(&self.unpack(name)?).with_context(|| format!("in {name}"))
    }

    /// Counts files against the limit by the sizes that they claim, before any of them is unpacked.
    fn reserve(&mut self, names: &[String]) -> Result<()> {
        for name in names {
            let index = self.zip.index_for_name(name).with_context(|| format!("{DAMAGED}: it lacks {name:?}"))?;
            let file = self.zip.by_index_raw(index).context(DAMAGED)?;
            ensure!(!file.encrypted(), "it is locked with a password; unpack it, and give its HTML or text");
            let too_large = || format!("its text unpacks to over the limit of {}; split it", size(MOST_TEXT_BYTES));
            self.left = self.left.checked_sub(file.size()).with_context(too_large)?;
        }
        Ok(())
    }

    /// Holds a file to the size that it claims.
    fn unpack(&mut self, name: &str) -> Result<Vec<u8>> {
        let mut read = || {
            let file = self.zip.by_name(name)?;
            let claimed = file.size();
            let mut bytes = Vec::new();
            file.take(claimed + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 == claimed, "it unpacks to another size than it claims");
            Ok(bytes)
        };
        read().with_context(|| format!("{DAMAGED}: in {name}"))
    }
}

/// The tags of one name, in small letters and with any prefix. HTML's tokenizer forgives what hand-made books get
/// wrong, and expands no DTD.
fn tags(xml: &str, name: &str) -> impl Iterator<Item = Tag> {
    Tokenizer::new(xml).flatten().filter_map(move |token| match token {
        Token::StartTag(tag) => Some(Tag::new(tag)).filter(|tag| tag.name.rsplit(':').next() == Some(name)),
        _ => None,
    })
}

/// The name in the archive of what the file `base` links to.
fn resolve(base: &str, link: &str) -> String {
    let path = percent_decode_str(link.split('#').next().unwrap_or(link)).decode_utf8_lossy();
    let mut parts = if path.starts_with('/') { Vec::new() } else { Vec::from_iter(base.split('/')) };
    parts.pop();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}
