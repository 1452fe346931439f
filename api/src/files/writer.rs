//! A take's audio, with a chapter for each heading of speech.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::Result;
use m3_audio::{AudioWriter, Container, Format, Signal, Tags};
use m3_runtime::higgs::Chapters;

use crate::Message;
use crate::order::Job;
use crate::session::Part;

const BYTES_AT_ONCE: u64 = 1 << 18;

/// Encodes the parts of a take that go into its audio.
pub struct TakeWriter {
    writer: AudioWriter,
    book: Option<Book>,
}

/// Tags come before the samples, and a chapter's start is known only once it is spoken, so the samples wait on disk.
struct Book {
    tags: Tags,
    chapters: Chapters,
    samples: BufWriter<File>,
}

impl TakeWriter {
    /// A whole file with the job's tags, written into something that is open and empty. Samples may wait in `folder`.
    pub fn seekable(file: impl Write + Seek + 'static, folder: &Path, job: &Job, signal: Signal) -> Result<Self> {
        let mut writer = Self { writer: AudioWriter::seekable(file, folder, job.format, signal)?, book: None };
        if let Some(tags) = &job.tags {
            writer.set_tags(tags)?;
            if job.has_headings && job.format.container != Container::Pcm {
                let samples = BufWriter::new(tempfile::tempfile_in(folder)?);
                writer.book = Some(Book { tags: tags.clone(), chapters: Chapters::default(), samples });
            }
        }
        Ok(writer)
    }

    /// A stream, which has no tags.
    pub fn stream(out: impl Write + 'static, format: Format, signal: Signal) -> Result<Self> {
        Ok(Self { writer: AudioWriter::stream(out, format, signal)?, book: None })
    }

    pub(super) fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        tags.validate().and_then(|()| self.writer.set_tags(tags))
    }

    /// Takes any part, and uses those that it needs.
    pub fn write(&mut self, part: Part) -> Result<()> {
        match (part, &mut self.book) {
            (Part::Audio(samples), None) => self.writer.write(samples)?,
            (Part::Audio(samples), Some(book)) => {
                samples.iter().try_for_each(|sample| book.samples.write_all(&sample.to_ne_bytes()))?;
            }
            (Part::Piece(piece), Some(book)) => book.chapters.add(piece),
            _ => {}
        }
        Ok(())
    }

    /// Writes what is left. Returns what the user should know.
    pub fn finish(mut self) -> Result<Vec<Message>> {
        let notice = self.book.map(|book| book.encode(&mut self.writer)).transpose()?.flatten();
        Ok(notice.into_iter().chain(self.writer.finish()?).collect())
    }
}

impl Book {
    fn encode(mut self, writer: &mut AudioWriter) -> Result<Option<Message>> {
        let (chapters, notice) = self.chapters.finish();
        self.tags.add_chapters(chapters);
        writer.set_tags(&self.tags)?;
        self.samples.rewind()?;
        let mut bytes = Vec::new();
        while self.samples.get_ref().take(BYTES_AT_ONCE).read_to_end(&mut bytes)? > 0 {
            writer.write(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes)))?;
            bytes.clear();
        }
        Ok(notice)
    }
}
