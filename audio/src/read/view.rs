//! Some of a file's bytes, as if they were a file, and with corrections.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use symphonia::core::io::MediaSource;

#[derive(Clone)]
pub struct View {
    file: Arc<Mutex<dyn MediaSource>>,
    range: Range<u64>,
    position: u64,
    /// Bytes that are read in place of those at each position.
    patches: Vec<(u64, Vec<u8>)>,
}

impl View {
    pub fn new(file: Arc<Mutex<dyn MediaSource>>, range: Range<u64>) -> Self {
        Self { file, range, position: 0, patches: Vec::new() }
    }

    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn patch(&mut self, at: u64, bytes: &[u8]) {
        self.patches.push((at, bytes.into()));
    }

    /// Fewer if it ends before.
    pub fn bytes(&mut self, at: u64, len: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.position = at;
        self.take(len).read_to_end(&mut bytes).map(|_| bytes)
    }
}

impl Read for View {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let start = self.position.min(self.len());
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.range.start + start))?;
        let len = (&mut *file).take(self.len() - start).read(bytes)?;
        for (at, patch) in &self.patches {
            let own = bytes[..len].iter_mut().skip(at.saturating_sub(start) as usize);
            own.zip(patch.iter().skip(start.saturating_sub(*at) as usize)).for_each(|(byte, mended)| *byte = *mended);
        }
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for View {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.len().checked_add_signed(step),
        };
        self.position = position.filter(|&it| i64::try_from(it).is_ok()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

impl MediaSource for View {
    fn is_seekable(&self) -> bool {
        true
    }

    fn byte_len(&self) -> Option<u64> {
        Some(self.len())
    }
}
