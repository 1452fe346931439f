//! The chunks of a CAF.

use std::io;

use super::view::View;

/// Where the first one begins.
pub const FIRST_CHUNK: u64 = 8;
const HEADER_BYTES: u64 = 12;
/// No CAF has so many before its samples.
const MOST_CHUNKS: usize = 256;

/// The bytes of the chunk that begins here. One of unknown size reaches past any file.
pub fn chunk_len(head: &[u8]) -> Option<u64> {
    let (name, rest) = head.split_first_chunk::<4>()?;
    let size = u64::from_be_bytes(*rest.first_chunk()?);
    name.iter().all(|&byte| byte == b' ' || byte.is_ascii_graphic()).then_some(size.saturating_add(HEADER_BYTES))
}

/// Gives the samples a size if they have none, as when they were piped or are being recorded. Symphonia needs one.
pub fn mend(file: &mut View) -> io::Result<()> {
    if file.bytes(0, 4)? != b"caff" {
        return Ok(());
    }
    let mut at = FIRST_CHUNK;
    for _ in 0..MOST_CHUNKS {
        let header = file.bytes(at, HEADER_BYTES)?;
        if header == b"data\xff\xff\xff\xff\xff\xff\xff\xff" {
            file.patch(at + 4, &(file.len() - at - HEADER_BYTES).to_be_bytes());
        }
        let Some(len) = chunk_len(&header).filter(|&len| len < file.len() - at) else { break };
        at += len;
    }
    Ok(())
}
