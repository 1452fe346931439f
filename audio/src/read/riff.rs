//! Makes the kinds of WAV that Symphonia does not read look like the one that it does.

use anyhow::{Result, ensure};
use symphonia::core::codecs::audio::{AudioCodecId, well_known as codecs};

use super::view::View;

/// No WAV has so many before its samples.
const MOST_CHUNKS: usize = 256;
const UNKNOWN_LENGTH: [u8; 4] = [0xff; 4];
/// The bytes of each number in the `fmt ` chunk, up to the identifier that ends its long form.
const FORMAT_FIELDS: [usize; 9] = [2, 2, 4, 4, 2, 2, 2, 2, 4];
/// What follows the codec's number in that identifier.
const IDENTIFIER_END: &[u8] = b"\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71";

/// Returns whether its samples are big-endian, as in RIFX. Any other file than a WAV stays as it is.
///
/// A program that writes a WAV to a pipe cannot know its length. Most claim too much, which does no harm, but `flac`
/// and `mpg123` claim no audio at all. This marks such lengths as unknown. An RF64 file is a WAV with them so marked.
pub fn mend(file: &mut View) -> Result<bool> {
    let is_big_endian = match &file.bytes(0, 4)?[..] {
        b"RIFF" | b"RF64" => false,
        b"RIFX" => true,
        _ => return Ok(false),
    };
    file.patch(0, &[*b"RIFF", UNKNOWN_LENGTH].concat());
    let mut at = 12;
    for _ in 0..MOST_CHUNKS {
        let header = file.bytes(at, 8)?;
        let &[name, len] = header.as_chunks().0 else { break };
        let len = if is_big_endian { u32::from_be_bytes(len) } else { u32::from_le_bytes(len) };
        if &name == b"data" {
            file.patch(at + 4, &if len == 0 { UNKNOWN_LENGTH } else { len.to_le_bytes() });
            break;
        }
        if is_big_endian {
            file.patch(at + 4, &len.to_le_bytes());
            match &name {
                b"fmt " => turn_format(file, at + 8, len)?,
                _ => file.patch(at, b"JUNK"),
            }
        }
        at += 8 + u64::from(len).next_multiple_of(2);
    }
    Ok(is_big_endian)
}

/// Only the start of a longer one would be read.
pub fn check_length(head: &[u8], len: u64) -> Result<()> {
    let is_wav = [b"RIFF", b"RIFX", b"RF64"].iter().any(|name| head.starts_with(*name));
    ensure!(!is_wav || len <= u64::from(u32::MAX) + 8, "it is a WAV of over 4 GiB; save it as FLAC");
    Ok(())
}

fn turn_format(file: &mut View, at: u64, len: u32) -> Result<()> {
    let mut bytes = file.bytes(at, len.min(40).into())?;
    let mut rest = &mut bytes[..];
    for width in FORMAT_FIELDS {
        rest.split_off_mut(..width).unwrap_or_default().reverse();
    }
    // SoX gives the codec's number two bytes, and libsndfile four.
    if let [a, b, c, d, ..] = *rest
        && rest.len() == 2 + IDENTIFIER_END.len()
    {
        rest.copy_from_slice(&[&[b | d, a | c], IDENTIFIER_END].concat());
    }
    let is_adpcm = matches!(bytes[..], [0x02 | 0x11, 0, ..]);
    ensure!(!is_adpcm, "it is a big-endian WAV in ADPCM, which m3 does not read; save it as FLAC");
    file.patch(at, &bytes);
    Ok(())
}

/// The codec for the same samples with their bytes in the other order.
pub fn big_endian(codec: AudioCodecId) -> AudioCodecId {
    match codec {
        codecs::CODEC_ID_PCM_S16LE => codecs::CODEC_ID_PCM_S16BE,
        codecs::CODEC_ID_PCM_S24LE => codecs::CODEC_ID_PCM_S24BE,
        codecs::CODEC_ID_PCM_S32LE => codecs::CODEC_ID_PCM_S32BE,
        codecs::CODEC_ID_PCM_F32LE => codecs::CODEC_ID_PCM_F32BE,
        codecs::CODEC_ID_PCM_F64LE => codecs::CODEC_ID_PCM_F64BE,
        of_one_byte => of_one_byte,
    }
}
