//! Adding to a recipe's file, a piece at a time.

use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::Result;
use m3_files::atomic::AtomicFile;

use super::recipe::{Line, Output};
use super::request::Request;
use super::saved_voice::hide_voices;

pub struct Journal {
    file: File,
    keeps_voices: bool,
    /// The run's, until its first lines are written.
    output: Option<Output>,
}

fn copy(mut lines: impl BufRead, out: &mut impl Write, keeps_voices: bool) -> Result<()> {
    if keeps_voices { Ok(io::copy(&mut lines, out).map(drop)?) } else { hide_voices(lines, out, true) }
}

impl Journal {
    /// Takes the place of any file at `path`, or goes on with it if it is the request's recipe.
    pub fn open(path: &Path, request: &Request, output: Output) -> Result<Self> {
        let in_place = request.recipe().filter(|source| source.is_at(path));
        if in_place.is_none() {
            let mut file = BufWriter::new(AtomicFile::create(path)?);
            if let Some(source) = request.recipe() {
                source.with_lines(|lines| copy(lines, &mut file, request.keep_voices))?;
            }
            file.into_inner().map_err(io::IntoInnerError::into_error)?.commit()?;
        }
        let mut file = File::options().read(true).write(true).open(path)?;
        // This drops a line that was cut off, and an editor may have left the last whole one without its end.
        in_place.map_or(Ok(()), |source| file.set_len(source.bytes()))?;
        if request.recipe().is_some() {
            let mut last = [0];
            file.seek(SeekFrom::End(-1)).and_then(|_| file.read_exact(&mut last))?;
            file.write_all(if last == *b"\n" { b"" } else { b"\n" })?;
        }
        Ok(Self { file, keeps_voices: request.keep_voices, output: Some(output) })
    }

    pub fn add(&mut self, lines: &str) -> Result<()> {
        let mut lines = lines.to_owned();
        if let Some(output) = self.output.take() {
            // Before the take, so that no take is ever saved without it.
            let last = lines.trim_end().rfind('\n').map_or(0, |at| at + 1);
            lines.insert_str(last, &Line::Output(output.into()).to_json());
        }
        let mut bytes = Vec::new();
        copy(lines.as_bytes(), &mut bytes, self.keeps_voices)?;
        Ok(self.file.write_all(&bytes).and_then(|()| self.file.sync_data())?)
    }

    /// Says that the audio is whole.
    pub fn finish(&mut self, audio_sha256: Option<String>) -> Result<()> {
        self.add(&Line::Done { audio_sha256 }.to_json())
    }
}
