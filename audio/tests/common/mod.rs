//! Small audio files of each kind, and what is made of them.

use std::f32::consts::TAU;
use std::fs::{self, File};
use std::io::Cursor;
use std::path::Path;

use anyhow::Result;
use m3_audio::read::Decoder;
use m3_audio::{AudioWriter, Container, Format, Signal, Tags};

pub fn signal(sample_rate: u32, channels: u16) -> Signal {
    Signal { sample_rate, channels }
}

/// At half of the full scale, in every channel.
pub fn tone(hertz: f32, seconds: f32, signal: Signal) -> Vec<f32> {
    let rate = signal.sample_rate as f32;
    let frame = |at| vec![0.5 * (TAU * (hertz * at as f32 / rate).fract()).sin(); signal.channels.into()];
    (0..(seconds * rate).round() as usize).flat_map(frame).collect()
}

pub fn format(container: Container) -> Format {
    let mut format = Format::default();
    format.container = container;
    format
}

pub fn encode(container: Container, signal: Signal, samples: &[f32], tags: &Tags) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("audio");
    let mut writer =
        AudioWriter::seekable(File::create(&path).unwrap(), folder.path(), format(container), signal).unwrap();
    writer.set_tags(tags).unwrap();
    samples.chunks(7778).for_each(|piece| writer.write(piece).unwrap());
    writer.finish().unwrap();
    fs::read(path).unwrap()
}

pub fn tone_file(container: Container, hertz: f32, seconds: f32, signal: Signal) -> Vec<u8> {
    encode(container, signal, &tone(hertz, seconds, signal), &Tags::default())
}

pub fn decode(bytes: &[u8]) -> Result<(Signal, Vec<f32>)> {
    let mut decoder = Decoder::new(Cursor::new(bytes.to_vec()))?;
    let mut samples = Vec::new();
    while let Some(more) = decoder.read()? {
        samples.extend(more);
    }
    anyhow::ensure!(!decoder.is_cut_short(), "cut short");
    Ok((decoder.summary.signal, samples))
}

/// The tags of these `KEY=VALUE`s.
pub fn tags(pairs: &[&str]) -> Tags {
    let mut tags = Tags::default();
    pairs.iter().for_each(|pair| tags.add(pair).unwrap());
    tags
}

/// One of the recordings that ffmpeg made: 0.4 s of 440 Hz.
pub fn clip(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/higgs/clips").join(name)).unwrap()
}

pub fn position(bytes: &[u8], of: &[u8]) -> usize {
    bytes.windows(of.len()).position(|window| window == of).unwrap()
}

/// Stereo at 8 kHz, with a chunk of text before its samples. An `identifier` makes its header the long one.
pub fn rifx(codec: u16, bits: u16, identifier: &[u8], samples: &[u8]) -> Vec<u8> {
    let chunk =
        |name: &[u8], body: &[u8]| [name, &(body.len() as u32).to_be_bytes(), body, &vec![0; body.len() % 2]].concat();
    let bytes_a_second = 2000 * u32::from(bits);
    let mut fields = vec![codec, 2, 0, 8000, (bytes_a_second >> 16) as u16, bytes_a_second as u16, bits / 4, bits];
    fields.extend([22, bits, 0, 3].into_iter().filter(|_| !identifier.is_empty()));
    let format = Vec::from_iter(fields.iter().flat_map(|field| field.to_be_bytes()).chain(identifier.iter().copied()));
    let text = chunk(b"LIST", &[&b"INFO"[..], &chunk(b"ICMT", &[b'a'; 201])].concat());
    chunk(b"RIFX", &[&b"WAVE"[..], &chunk(b"fmt ", &format), &text, &chunk(b"data", samples)].concat())
}

/// At 8 kHz. The fields are the bytes and the frames of a packet, the channels, and a sample's bits.
pub fn caf(codec: &[u8; 4], fields: [u32; 4]) -> Vec<u8> {
    let fields = fields.map(u32::to_be_bytes).concat();
    let description = [&b"desc"[..], &32u64.to_be_bytes(), &8000f64.to_be_bytes(), codec, &[0; 4], &fields].concat();
    [&b"caff\0\x01\0\0"[..], &description, b"data", &1364u64.to_be_bytes(), &[0; 4], &[0x10; 1360]].concat()
}

/// Gives each Ogg page the checksum of what it now holds, so that a change to it is read.
pub fn mend_ogg(bytes: &mut [u8]) {
    for start in 0..bytes.len().saturating_sub(27) {
        let page = &mut bytes[start..];
        let Some(sizes) = page.get(27..27 + usize::from(page[26])).filter(|_| page.starts_with(b"OggS")) else {
            continue;
        };
        let len = 27 + sizes.iter().map(|&size| 1 + usize::from(size)).sum::<usize>();
        page[22..26].fill(0);
        let shift = |sum: u32, _| (sum << 1) ^ ((sum >> 31) * 0x04c1_1db7);
        let sum = page.iter().take(len).fold(0, |sum, &byte| (0..8).fold(sum ^ (u32::from(byte) << 24), shift));
        page[22..26].copy_from_slice(&sum.to_le_bytes());
    }
}
