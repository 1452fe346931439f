//! Adding to a recipe's file, a piece at a time.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::Result;

use super::recipe::{Line, Output, Recipe};

pub struct Journal {
    file: File,
    /// The run's, until its first lines are written.
    output: Option<Output>,
}

impl Journal {
    /// Takes the place of any file at `path`, or goes on with it if it is that of `source`.
    pub fn open(path: &Path, source: Option<&Recipe>, output: Output) -> Result<Self> {
        if !source.is_some_and(|source| source.is_at(path)) {
            let mut copy = m3_files::atomic::AtomicFile::create(path)?;
            source.map_or(Ok(()), |source| source.copy_to(&mut copy))?;
            copy.commit()?;
        }
        let mut file = File::options().read(true).write(true).open(path)?;
        if let Some(source) = source {
            // This drops a line that was cut off, and an editor may have left the last whole one without its end.
            let mut last = [0];
            file.set_len(source.bytes())?;
            file.seek(SeekFrom::End(-1)).and_then(|_| file.read_exact(&mut last))?;
            file.write_all(if last == *b"\n" { b"" } else { b"\n" })?;
        }
        Ok(Self { file, output: Some(output) })
    }

    pub fn add(&mut self, lines: &str) -> Result<()> {
        let mut lines = lines.to_owned();
        if let Some(output) = self.output.take() {
            // Before the take, so that no take is ever saved without it.
            let last = lines.trim_end().rfind('\n').map_or(0, |at| at + 1);
            lines.insert_str(last, &Line::Output(output.into()).to_json());
        }
        Ok(self.file.write_all(lines.as_bytes()).and_then(|()| self.file.sync_data())?)
    }

    /// Says that the audio is whole.
    pub fn finish(&mut self) -> Result<()> {
        self.add(&Line::Done {}.to_json())
    }
}
