//! Audio that is read while it is written. It goes through a file, so any number of readers, however slow, hold up
//! nobody and take no memory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use futures_util::{Stream, stream};
use tokio::sync::watch;

use super::lock;

const CHUNK_BYTES: u64 = 64 << 10;

#[derive(Clone, Default)]
struct Reel {
    file: Option<Arc<Mutex<File>>>,
    len: u64,
    is_whole: bool,
}

/// The writing end. If its last clone is dropped before it is [finished](Self::finish), readers get an error.
#[derive(Clone, Default)]
pub struct Tape {
    reel: watch::Sender<Reel>,
    position: u64,
}

pub struct Reader {
    reel: watch::Receiver<Reel>,
    position: u64,
}

impl Tape {
    /// Gives it a file, which has no name and so needs no clearing up.
    pub fn load(&self, folder: &Path) -> io::Result<()> {
        let file = tempfile::tempfile_in(folder)?;
        self.reel.send_modify(|reel| reel.file = Some(Arc::new(file.into())));
        Ok(())
    }

    pub fn finish(&self) {
        self.reel.send_modify(|reel| reel.is_whole = true);
    }

    pub fn reader(&self) -> Reader {
        Reader { reel: self.reel.subscribe(), position: 0 }
    }
}

impl Write for Tape {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let file = self.reel.borrow().file.clone().ok_or(io::ErrorKind::NotFound)?;
        let mut file = lock(&file);
        file.seek(SeekFrom::Start(self.position))?;
        file.write_all(bytes)?;
        self.position += bytes.len() as u64;
        self.reel.send_modify(|reel| reel.len = reel.len.max(self.position));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// For a file's header, which is written last. Such a tape is read only once it is whole.
impl Seek for Tape {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Start(position) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.position = position;
        Ok(position)
    }
}

impl Reader {
    pub fn len(&self) -> u64 {
        self.reel.borrow().len
    }

    /// For part of a file that is whole already.
    pub fn of(file: File, bytes: Range<u64>) -> Self {
        let reel = Reel { file: Some(Arc::new(file.into())), len: bytes.end, is_whole: true };
        Self { reel: watch::channel(reel).1, position: bytes.start }
    }

    /// Waits for more bytes, or the end.
    pub async fn wait(&mut self) -> io::Result<()> {
        let reel = self.reel.wait_for(|reel| reel.len > self.position || reel.is_whole).await;
        reel.map(drop).map_err(|_| io::Error::other("the job ended before its audio did"))
    }

    async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.wait().await?;
        let (Reel { file, len, .. }, position) = (self.reel.borrow().clone(), self.position);
        let Some(file) = file.filter(|_| position < len) else { return Ok(None) };
        self.position = len.min(position + CHUNK_BYTES);
        let mut bytes = vec![0; (self.position - position) as usize];
        let read = move || {
            let mut file = lock(&file);
            file.seek(SeekFrom::Start(position))?;
            file.read_exact(&mut bytes).map(|()| Some(bytes))
        };
        tokio::task::spawn_blocking(read).await?
    }

    /// A body that holds on to `companion` until it is sent or dropped. An error breaks the connection, so that no
    /// client takes part of a song for the whole.
    pub fn into_body(self, companion: impl Send + 'static) -> Body {
        Body::from_stream(self.into_stream(companion))
    }

    pub fn into_stream<C: Send>(self, companion: C) -> impl Stream<Item = io::Result<Vec<u8>>> + Send + use<C> {
        stream::try_unfold((self, companion), |(mut reader, companion)| async {
            Ok(reader.next().await?.map(|bytes| (bytes, (reader, companion))))
        })
    }
}
