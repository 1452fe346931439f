//! Checks Vorbis's tables before Symphonia builds them. Twenty bytes of one can ask for 16 MB, and it panics on some.

use std::io::{Read, Seek};

use anyhow::{Result, ensure};
use symphonia::core::io::{BitReaderRtl, ReadBitsRtl};

const SETUP: &[u8] = b"\x05vorbis";
/// In all codebooks. Real files need under a tenth of it.
const MOST_VALUES: u64 = 1 << 22;
const LONGEST_CODE: u64 = 32;
/// Each stream begins with three, and a file has few streams.
const HEADER_PACKETS: usize = 32;

/// An Ogg's reader looks at them as soon as it is opened. Any other file passes.
pub fn check_ogg(mut file: impl Read + Seek) -> Result<()> {
    let mut signature = [0; 4];
    file.rewind()?;
    if file.read_exact(&mut signature).is_err() || &signature != b"OggS" {
        return Ok(());
    }
    file.rewind()?;
    let mut reader = ogg::PacketReader::new(file);
    let packets = std::iter::from_fn(|| reader.read_packet().ok()?).take(HEADER_PACKETS);
    packets.filter(|packet| packet.data.starts_with(SETUP)).try_for_each(|packet| check(&packet.data))
}

/// Takes the header that has the codebooks, alone or after the others.
pub fn check(headers: &[u8]) -> Result<()> {
    let starts = headers.windows(SETUP.len()).enumerate().filter(|(_, bytes)| *bytes == SETUP);
    let is_sound = match Vec::from_iter(starts.take(2))[..] {
        [(start, _)] => values(&headers[start + SETUP.len()..]).is_some_and(|values| values <= MOST_VALUES),
        _ => false,
    };
    ensure!(is_sound, "it is damaged: its tables are broken, or claim over 16 MB; save it again");
    Ok(())
}

/// Of all codebooks. None if the header is broken.
fn values(setup: &[u8]) -> Option<u64> {
    let mut bits = BitReaderRtl::new(setup);
    let mut read = |len: u32| bits.read_bits_leq32(len).ok().map(u64::from);
    let values = (0..=read(8)?).map(|_| codebook_values(&mut read)).sum();
    // Placeholders come between the codebooks and the floors.
    (0..=read(6)?).try_for_each(|_| read(16).map(drop))?;
    (0..=read(6)?).try_for_each(|_| floor(&mut read)).and(values)
}

/// Reads past one floor, as sections 6.2.1 and 7.2.2 lay it out. None if it has its first point twice.
fn floor(read: &mut impl FnMut(u32) -> Option<u64>) -> Option<()> {
    if read(16)? == 0 {
        [8, 16, 16, 6, 8].into_iter().try_for_each(|len| read(len).map(drop))?;
        return (0..=read(4)?).try_for_each(|_| read(8).map(drop));
    }
    let classes = (0..read(5)?).map(|_| read(4)).collect::<Option<Vec<_>>>()?;
    let mut points = Vec::new();
    for _ in 0..classes.iter().max().map_or(0, |last| last + 1) {
        points.push(read(3)? + 1);
        let subclass_bits = read(2)?;
        (0..u64::from(subclass_bits > 0) + (1 << subclass_bits)).try_for_each(|_| read(8).map(drop))?;
    }
    let width = read(2).and(read(4))? as u32;
    let count: u64 = classes.iter().map(|&class| points[class as usize]).sum();
    (0..count).try_for_each(|_| read(width).filter(|&place| place > 0).map(drop))
}

/// Reads past one codebook, as section 3.2.1 of the Vorbis I specification lays it out. None if it is broken.
fn codebook_values(read: &mut impl FnMut(u32) -> Option<u64>) -> Option<u64> {
    read(24).filter(|&mark| mark == 0x56_4342)?;
    let dimensions = read(16).filter(|&count| count > 0)?;
    let entries = read(24)?;
    let is_ordered = read(1)? == 1;
    if is_ordered {
        let mut left = entries;
        for _ in read(5)?..LONGEST_CODE {
            left = left.checked_sub(read(u64::BITS - left.leading_zeros())?)?;
        }
        (left == 0).then_some(())?;
    } else {
        let is_sparse = read(1)? == 1;
        for _ in 0..entries {
            if !is_sparse || read(1)? == 1 {
                read(5)?;
            }
        }
    }
    let stored = match read(4)? {
        0 => return Some(entries),
        1 => lattice_side(entries as u32, dimensions as u32)?.into(),
        _ => entries * dimensions,
    };
    // The least value and the step, the bits of each value, and a flag.
    read(32).and(read(32))?;
    let width = read(4)? + 1;
    read(1)?;
    (0..stored).try_for_each(|_| read(width as u32).map(drop))?;
    Some(entries * dimensions)
}

/// The root of `entries`, rounded down, if Symphonia's way of finding it works.
fn lattice_side(entries: u32, dimensions: u32) -> Option<u32> {
    let side = (entries as f32).powf(1.0 / dimensions as f32) as u32;
    (side.checked_pow(dimensions)?..(side + 1).checked_pow(dimensions)?).contains(&entries).then_some(side)
}
