//! MP3 at a constant 128 kbit/s a channel, with the tag that lets players trim it to the song's exact length.
//!
//! The stages are `rusty_mp3`'s. Its own encoder does not look ahead, so its short windows often miss an attack, and it
//! holds all frames until the end. Choosing windows and sharing out bits are therefore done here.

mod granule;
mod reservoir;

use anyhow::{Context, Result};
use rusty_mp3::bitio::BitWriter;
use rusty_mp3::encode::lametag::{self, ENCODER_DELAY, TagInfo, TagStats};
use rusty_mp3::encode::stereo::prefer_mid_side;
use rusty_mp3::frame::{BlockType, ChannelMode, GRANULE_LINES, SideInfo};
use rusty_mp3::header::FrameHeader;

use self::granule::{Analyser, Granule};
use self::reservoir::Reservoir;
use super::attacks::{Attacks, STEP, Window};
use super::{Encoder, Signal, Tags};

const KBPS_A_CHANNEL: u32 = 128;

const STEPS_A_GRANULE: usize = GRANULE_LINES / STEP;
/// The filters' delay puts a granule's three short windows on the samples from 624 before its first to 144 after it.
const STEPS_BEFORE: usize = 10;
const STEPS_AFTER: usize = 3;
/// A granule's window depends on the next one's, so a frame waits for this many more.
const LOOK_AHEAD: usize = 1;

pub struct Mp3 {
    header: FrameHeader,
    /// What goes before the frames.
    id3: Vec<u8>,
    /// The samples, each channel's in turn, that do not fill a granule yet.
    waiting: Vec<f32>,
    /// Each channel's samples from the next frame on, and the attacks from [`STEPS_BEFORE`] earlier.
    planes: Vec<Vec<f32>>,
    attacks: Vec<bool>,
    detector: Attacks,
    analysers: Vec<Analyser>,
    window: Window,
    reservoir: Reservoir,
    /// The samples of each channel that came, and the frames that they have made.
    len: u64,
    frames: u64,
    written: TagStats,
}

impl Mp3 {
    pub fn new(Signal { sample_rate, channels }: Signal) -> Result<Self> {
        let header = rusty_mp3::encoder_header(sample_rate, channels, KBPS_A_CHANNEL * u32::from(channels))
            .context("MP3 cannot hold this sample rate; use .wav or .flac")?;
        let mut mp3 = Self {
            id3: Vec::new(),
            waiting: Vec::new(),
            planes: vec![Vec::new(); channels.into()],
            attacks: vec![false; STEPS_BEFORE],
            detector: Attacks::new(channels),
            analysers: vec![Analyser::default(); channels.into()],
            window: Window::Long,
            reservoir: Reservoir::new(&header),
            len: 0,
            frames: 0,
            written: TagStats::new(lametag::tag_header(&header).frame_size()),
            header,
        };
        mp3.header.channel_mode = mp3.mode(false);
        Ok(mp3)
    }

    /// Players lose their way if frames differ in more than this flag.
    fn mode(&self, ms_stereo: bool) -> ChannelMode {
        match self.planes.len() {
            1 => ChannelMode::Mono,
            _ => ChannelMode::JointStereo { ms_stereo, intensity_stereo: false },
        }
    }

    /// The tags, and the frame that gives the length.
    fn start(&self) -> Vec<u8> {
        let padding = lametag::padding_for(self.len, ENCODER_DELAY, self.header.version.samples_per_frame()) as usize;
        let info = TagInfo { vbr: false, delay: ENCODER_DELAY, padding };
        [self.id3.clone(), lametag::tag_frame(&lametag::tag_header(&self.header), &self.written, &info)].concat()
    }

    /// Takes one granule's samples, and encodes a frame if that completes its look ahead.
    fn push(&mut self, samples: &[f32], bytes: &mut Vec<u8>) {
        let channels = self.planes.len();
        self.attacks.extend(self.detector.find(samples));
        for (first, plane) in self.planes.iter_mut().enumerate() {
            plane.extend(samples[first..].iter().step_by(channels).map(|sample| sample.clamp(-1.0, 1.0)));
        }
        let granules = self.header.version.granules();
        if self.planes[0].len() == (granules + LOOK_AHEAD) * GRANULE_LINES {
            if self.frames == 0 {
                bytes.extend(self.start());
            }
            self.encode_frame();
            self.attacks.drain(..granules * STEPS_A_GRANULE);
            self.planes.iter_mut().for_each(|plane| drop(plane.drain(..granules * GRANULE_LINES)));
            self.write_frames(bytes);
        }
    }

    fn write_frames(&mut self, bytes: &mut Vec<u8>) {
        while let Some(frame) = self.reservoir.next_frame() {
            self.written.add_frame(&frame);
            bytes.extend(frame);
        }
    }

    fn next_window(&mut self, granule: usize) -> BlockType {
        let has_attack =
            |granule: usize| self.attacks[granule * STEPS_A_GRANULE..][..STEPS_BEFORE + STEPS_AFTER].contains(&true);
        self.window = self.window.next(has_attack(granule), has_attack(granule + 1));
        [BlockType::Long, BlockType::Start, BlockType::Short, BlockType::Stop][self.window as usize]
    }

    fn encode_frame(&mut self) {
        let frame_len = self.header.version.samples_per_frame();
        let is_mid_side =
            matches!(&self.planes[..], [left, right] if prefer_mid_side(&left[..frame_len], &right[..frame_len]));
        let header = FrameHeader { channel_mode: self.mode(is_mid_side), padding: self.is_padded(), ..self.header };
        let analyse = |index: usize| {
            let window = self.next_window(index);
            let planes = Vec::from_iter(self.planes.iter().map(|plane| &plane[index * GRANULE_LINES..]));
            Granule::new(&mut self.analysers, &planes, window, is_mid_side)
        };
        let granules = Vec::from_iter((0..header.version.granules()).map(analyse));

        let mut weights: usize = granules.iter().map(Granule::weight).sum();
        let budget = self.reservoir.budget(&header, granules.iter().any(Granule::is_short));
        let mut side = SideInfo::default();
        let mut data = BitWriter::new();
        for (granule, side) in granules.iter().zip(&mut side.granules) {
            granule.write(&header, (budget - data.bit_len()) * granule.weight() / weights, side, &mut data);
            weights -= granule.weight();
        }
        self.reservoir.push(&header, side, &data.finish());
        self.frames += 1;
    }

    /// Some frames have one more byte, so that their mean is the bit rate.
    fn is_padded(&self) -> bool {
        let FrameHeader { version, bitrate_kbps, sample_rate, .. } = self.header;
        let bytes = |frames: u64| {
            frames * version.samples_per_frame() as u64 * u64::from(125 * bitrate_kbps) / u64::from(sample_rate)
        };
        bytes(self.frames + 1) - bytes(self.frames) > bytes(1)
    }
}

impl Encoder for Mp3 {
    fn set_tags(&mut self, tags: &Tags) -> Result<()> {
        tags.id3().map(|id3| self.id3 = id3)
    }

    fn encode(&mut self, samples: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
        let values = GRANULE_LINES * self.planes.len();
        self.waiting.extend_from_slice(samples);
        for granule in Vec::from_iter(self.waiting.drain(..self.waiting.len() / values * values)).chunks(values) {
            self.len += GRANULE_LINES as u64;
            self.push(granule, bytes);
        }
        Ok(())
    }

    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<Vec<u8>> {
        let mut rest = std::mem::take(&mut self.waiting);
        self.len += (rest.len() / self.planes.len()) as u64;
        while self.frames < lametag::frames_for(self.len, ENCODER_DELAY, self.header.version.samples_per_frame()) {
            rest.resize(GRANULE_LINES * self.planes.len(), 0.0);
            self.push(&std::mem::take(&mut rest), bytes);
        }
        self.reservoir.close();
        self.write_frames(bytes);
        Ok(self.start())
    }
}
