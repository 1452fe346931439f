//! MP3's frames are of one size, but a frame's data may begin in the room that those before it left.

use std::collections::VecDeque;

use rusty_mp3::encode::bitstream::{region_capacity, serialize_side_info};
use rusty_mp3::frame::SideInfo;
use rusty_mp3::header::{FrameHeader, MpegVersion};

/// The largest frame, which every decoder has room for.
const DECODER_BYTES: usize = 1440;

pub struct Reservoir {
    /// How far back a frame's data may begin, in bytes.
    reach: usize,
    /// The frames that are not full yet: each one's headers, and its room for data.
    open: VecDeque<(Vec<u8>, usize)>,
    /// What they hold so far.
    data: Vec<u8>,
}

impl Reservoir {
    pub fn new(header: &FrameHeader) -> Self {
        let field = if header.version == MpegVersion::V1 { 511 } else { 255 };
        let reach = field.min(DECODER_BYTES.saturating_sub(header.frame_size()));
        Self { reach, open: VecDeque::new(), data: Vec::new() }
    }

    fn room(&self) -> usize {
        self.open.iter().map(|(_, room)| room).sum()
    }

    /// The bits that the next frame may take. An attack gets all that was saved, and other frames save up to a fifth.
    pub fn budget(&self, header: &FrameHeader, has_attack: bool) -> usize {
        let own = region_capacity(header);
        let saved = self.room() - self.data.len();
        8 * if has_attack { own + saved } else { own - (self.reach - saved).min(own / 5) }
    }

    pub fn push(&mut self, header: &FrameHeader, side: SideInfo, data: &[u8]) {
        let side = SideInfo { main_data_begin: (self.room() - self.data.len()) as u16, ..side };
        let headers = [&header.to_bytes()[..], &serialize_side_info(header, &side)].concat();
        self.open.push_back((headers, region_capacity(header)));
        self.data.extend(data);
        // Room that the next frame cannot reach is filled.
        self.data.resize(self.data.len().max(self.room().saturating_sub(self.reach)), 0);
    }

    /// Fills the room that is left.
    pub fn close(&mut self) {
        self.data.resize(self.room(), 0);
    }

    /// The oldest frame, if it is full.
    pub fn next_frame(&mut self) -> Option<Vec<u8>> {
        self.open.front().filter(|&&(_, room)| room <= self.data.len())?;
        let (mut frame, room) = self.open.pop_front()?;
        frame.extend(self.data.drain(..room));
        Some(frame)
    }
}
