//! A mapped file that notices being written over.
//!
//! m3 replaces files by renaming, which leaves a mapping as it was. `cp` and most downloaders write in place instead:
//! they first cut the file, so that reading it raises SIGBUS, and then fill it with other weights.

use std::fs::File;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;

/// The error for a file that was written over while it was mapped. Nothing computed from it can be trusted.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{0} was written over, or became unreadable, while it was in use; try again once it is whole. To replace a file \
     safely, copy it under another name and rename it"
)]
pub struct Overwritten(pub PathBuf);

pub struct Mapping {
    // Declared first, so that the addresses are no longer guarded by the time that they are free.
    #[cfg(unix)]
    guard: Option<sigbus::Guard>,
    map: Mmap,
    file: File,
    path: PathBuf,
    modified: Option<SystemTime>,
}

impl Mapping {
    pub fn open(path: &Path) -> Result<Self> {
        let cannot_read = || format!("cannot read {}", path.display());
        ensure!(path.metadata().with_context(cannot_read)?.is_file(), "{} is not a file", path.display());
        let file = File::open(path).with_context(cannot_read)?;
        let modified = file.metadata().with_context(cannot_read)?.modified().ok();
        // SAFETY: the map is read-only. If another program changes the file, any bytes are valid weights, and `check`
        // then disowns the result.
        let map = unsafe { Mmap::map(&file) }.with_context(cannot_read)?;
        Ok(Self {
            #[cfg(unix)]
            guard: sigbus::Guard::new(&map),
            map,
            file,
            path: path.into(),
            modified,
        })
    }

    /// Fails if anything that was read so far may not have been the file as it was opened.
    pub fn check(&self) -> Result<(), Overwritten> {
        let is_same =
            |now: std::fs::Metadata| now.len() == self.map.len() as u64 && now.modified().ok() == self.modified;
        let is_sound = self.file.metadata().is_ok_and(is_same);
        #[cfg(unix)]
        let is_sound = is_sound && !self.guard.as_ref().is_some_and(sigbus::Guard::has_faulted);
        if is_sound { Ok(()) } else { Err(Overwritten(self.path.clone())) }
    }

    /// Drops pages from resident memory. They are read again if needed.
    #[cfg(unix)]
    pub fn release(&self, span: Range<usize>) {
        // SAFETY: the map is a shared, read-only view of a file, so dropped pages come back unchanged.
        // It is only advice: a refusal costs nothing but memory.
        let _ = unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, span.start, span.len()) };
    }

    #[cfg(not(unix))]
    pub fn release(&self, _: Range<usize>) {}
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

/// Turns a fault in one of our mappings into pages of zeros and a flag, so that the work can end with an error.
/// Windows needs none of this, as it refuses to cut a file that is mapped.
#[cfg(unix)]
mod sigbus {
    use std::ffi::{c_int, c_void};
    use std::sync::OnceLock;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::atomic::{AtomicBool, AtomicUsize};
    use std::{mem, ptr};

    /// A handler may take no lock, so the mappings are in a fixed table. A slot with no `len` is free.
    struct Slot {
        start: AtomicUsize,
        len: AtomicUsize,
        has_faulted: AtomicBool,
    }

    /// Far more than the files of any model. Mappings beyond these go unguarded.
    static SLOTS: [Slot; 1024] =
        [const { Slot { start: AtomicUsize::new(0), len: AtomicUsize::new(0), has_faulted: AtomicBool::new(false) } };
            1024];
    static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

    pub struct Guard(&'static Slot);

    impl Guard {
        pub fn new(map: &[u8]) -> Option<Self> {
            PREVIOUS.get_or_init(install);
            let claim =
                |slot: &&Slot| !map.is_empty() && slot.len.compare_exchange(0, map.len(), SeqCst, SeqCst).is_ok();
            let slot = SLOTS.iter().find(claim)?;
            slot.has_faulted.store(false, SeqCst);
            slot.start.store(map.as_ptr().addr(), SeqCst);
            Some(Self(slot))
        }

        pub fn has_faulted(&self) -> bool {
            self.0.has_faulted.load(SeqCst)
        }
    }

    impl Drop for Guard {
        fn drop(&mut self) {
            self.0.start.store(0, SeqCst);
            self.0.len.store(0, SeqCst);
        }
    }

    fn install() -> libc::sigaction {
        // SAFETY: zeros are a valid `sigaction`, and `handle` has the signature that SA_SIGINFO asks for.
        unsafe {
            let (mut action, mut previous): (libc::sigaction, libc::sigaction) = (mem::zeroed(), mem::zeroed());
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            previous
        }
    }

    extern "C" fn handle(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a valid `info`.
        let address = unsafe { (*info).si_addr() }.addr();
        for slot in &SLOTS {
            let (start, len) = (slot.start.load(SeqCst), slot.len.load(SeqCst));
            if start != 0 && address.wrapping_sub(start) < len {
                slot.has_faulted.store(true, SeqCst);
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
                // SAFETY: this replaces exactly the mapping that the faulting thread is reading, and so keeps alive.
                if unsafe { libc::mmap(start as *mut c_void, len, libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED {
                    return;
                }
            }
        }
        // The fault is not ours. On return it happens again, and goes to whoever had it before.
        // SAFETY: either action is valid: zeros stand for the default one.
        unsafe { libc::sigaction(libc::SIGBUS, &PREVIOUS.get().copied().unwrap_or(mem::zeroed()), ptr::null_mut()) };
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn writing_over_a_file_is_an_error_and_renaming_over_it_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let [path, other] = ["weights", "other"].map(|name| folder.path().join(name));
        let open = || {
            fs::write(&path, vec![7; 1 << 20]).unwrap();
            File::options().write(true).open(&path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            Mapping::open(&path).unwrap()
        };

        let map = open();
        fs::write(&other, "new").and_then(|()| fs::rename(&other, &path)).unwrap();
        assert!(map[1 << 19] == 7 && map.check().is_ok());

        let map = open();
        fs::write(&path, vec![8; 1 << 20]).unwrap();
        assert_eq!(map.check().unwrap_err().0, path);

        // Even if its length and its date are as before by the time of the check.
        let map = open();
        fs::write(&path, "").unwrap();
        assert_eq!(std::hint::black_box(map[1 << 19]), 0);
        assert!(open().check().is_ok() && map.check().is_err());
    }
}
