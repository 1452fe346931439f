//! A name that one process holds at a time.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::PathBuf;

use same_file::Handle;

/// An empty file that one process holds, and removes when it is done.
pub struct Lock {
    path: PathBuf,
    _held: Handle,
}

impl Lock {
    /// None if another has it. Some network file systems have no locks, which is no reason to refuse them.
    pub fn take(path: PathBuf) -> io::Result<Option<Self>> {
        loop {
            let file = File::options().write(true).create(true).truncate(false).open(&path)?;
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                return Ok(None);
            }
            // Its last holder may have removed it since it was opened.
            let held = Handle::from_file(file)?;
            if Handle::from_path(&path).is_ok_and(|named| named == held) {
                return Ok(Some(Self { path, _held: held }));
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // If it stays, the next run takes it.
        let _ = fs::remove_file(&self.path);
    }
}
