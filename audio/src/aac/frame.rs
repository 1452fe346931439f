//! One AAC-LC frame in any window, with the least noise that its bits allow: the same in all bands and channels.

use std::f32::consts::PI;
use std::ops::Range;

use rusty_aac::encode::{BitWriter, analyze_long, analyze_short, spectral_bits, spectral_emit};

use super::FRAME;
use crate::Signal;
use crate::attacks::Window;

/// The lines of a short window, of which a frame has eight.
const SHORT: usize = 128;
/// The gain at which a step of the quantizer is 1. Four more double it.
const UNIT_GAIN: f32 = 100.0;
/// It is under a half, as the steps grow with the level.
const ROUNDING: f32 = 0.4054;
const MAX_LEVEL: f32 = 8191.0;
/// The largest level of each codebook. The first is for silence.
const CODEBOOKS: [u32; 12] = [0, 1, 1, 2, 2, 4, 4, 7, 7, 12, 12, MAX_LEVEL as u32];
/// The names of a frame's elements.
const ONE_CHANNEL: u32 = 0;
const TWO_CHANNELS: u32 = 1;
const END: u32 = 7;

/// The window of a frame that `rusty_aac` made.
pub fn window_of(frame: &[u8]) -> Window {
    let start = u32::from_be_bytes([frame[0], frame[1], frame[2], 0]);
    let bits_before = if start >> 29 == TWO_CHANNELS { 9 } else { 16 };
    [Window::Long, Window::Start, Window::Short, Window::Stop][(start << bits_before >> 30) as usize]
}

/// Encodes two frames' worth of samples, each channel's in turn, in up to `bits`.
pub fn encode(samples: &[f32], signal: Signal, window: Window, bits: usize) -> Vec<u8> {
    let channels = usize::from(signal.channels);
    let mut spectra = Vec::from_iter((0..channels).map(|first| spectrum(&samples[first..], channels, window)));
    let mut is_mid_side = false;
    if let [left, right] = &spectra[..] {
        let mix = |sign: f32| Vec::from_iter(left.iter().zip(right).map(|(left, right)| (left + sign * right) / 2.0));
        let mixed = vec![mix(1.0), mix(-1.0)];
        // Left and right each get the noise of both of these, which therefore need steps finer by the root of 2.
        let cost = |spectra: &[Vec<f32>], scale: f32| -> f32 {
            spectra.iter().flatten().map(|line| (line.abs() * scale).sqrt()).sum()
        };
        is_mid_side = cost(&mixed, 2f32.sqrt()) < cost(&spectra, 1.0);
        spectra = if is_mid_side { mixed } else { spectra };
    }
    spectra.iter_mut().flatten().for_each(|line| *line = line.abs().powf(0.75).copysign(*line));

    let frame = Frame { raised: spectra, is_mid_side, window, bands: bands(signal.sample_rate, window) };
    let at = |gain: u8| frame.bytes(gain).filter(|bytes| 8 * bytes.len() <= bits);
    let gains = Vec::from_iter(0..=u8::MAX);
    let finest = gains.partition_point(|&gain| at(gain).is_none());
    gains.get(finest).and_then(|&gain| at(gain)).expect("the highest gain rounds every line to 0")
}

fn spectrum(samples: &[f32], channels: usize, window: Window) -> Vec<f32> {
    // The library takes them so too, and its frames must fit these.
    let sample =
        |at: usize| Some(samples[at * channels]).filter(|it| it.is_finite()).map_or(0.0, |it| it.clamp(-8.0, 8.0));
    let [before, own] = [0, FRAME].map(|start| std::array::from_fn(|at| sample(start + at)));
    // Half a window, of which so many samples in the middle rise.
    let rising = |len: usize, slope: usize| {
        let at = move |at: usize| (at as f32 - (len - slope) as f32 / 2.0 + 0.5) / slope as f32;
        (0..len).map(move |index| (PI / 2.0 * at(index).clamp(0.0, 1.0)).sin())
    };
    let shape = |len, rise, fall| Vec::from_iter(rising(len, rise).chain(rising(len, fall).rev()));
    match window {
        Window::Long => analyze_long(&before, &own, &shape(FRAME, FRAME, FRAME)),
        Window::Start => analyze_long(&before, &own, &shape(FRAME, FRAME, SHORT)),
        Window::Short => analyze_short(&before, &own, &shape(SHORT, SHORT, SHORT)),
        Window::Stop => analyze_long(&before, &own, &shape(FRAME, SHORT, FRAME)),
    }
}

/// The lines of each band of a window, from ISO/IEC 14496-3.
#[rustfmt::skip]
fn bands(sample_rate: u32, window: Window) -> Vec<Range<usize>> {
    // So many bands of each width.
    let runs: &[(usize, usize)] = match (window == Window::Short, sample_rate) {
        (true, 88_200..) => &[(6, 4), (3, 8), (1, 16), (1, 28), (1, 36)],
        (true, 32_000..) => &[(5, 4), (3, 8), (3, 12), (3, 16)],
        (true, 22_050..) => &[(7, 4), (3, 8), (2, 12), (2, 16), (1, 20)],
        (true, 11_025..) => &[(8, 4), (2, 8), (2, 12), (1, 16), (2, 20)],
        (true, _) => &[(7, 4), (4, 8), (1, 12), (1, 16), (2, 20)],
        (_, 88_200..) => &[(14, 4), (5, 8), (5, 12), (2, 16), (1, 24), (1, 28), (1, 36), (1, 44), (11, 64)],
        (_, 44_100..) => &[(10, 4), (7, 8), (4, 12), (2, 16), (2, 20), (2, 24), (2, 28), (19, 32), (1, 96)],
        (_, 32_000..) => &[(10, 4), (7, 8), (4, 12), (2, 16), (2, 20), (2, 24), (2, 28), (22, 32)],
        (_, 22_050..) => &[(11, 4), (10, 8), (4, 12), (3, 16), (2, 20), (2, 24), (2, 28), (1, 32), (2, 36), (1, 40),
            (1, 44), (1, 48), (2, 52), (5, 64)],
        (_, 11_025..) => &[(11, 8), (9, 12), (4, 16), (3, 20), (2, 24), (2, 28), (1, 32), (1, 36), (2, 40), (1, 44),
            (1, 48), (1, 52), (1, 56), (1, 60), (3, 64)],
        _ => &[(13, 12), (7, 16), (4, 20), (3, 24), (2, 28), (1, 32), (2, 36), (1, 40), (1, 44), (1, 48), (1, 52),
            (1, 56), (1, 60), (1, 64), (1, 80)],
    };
    let mut end = 0;
    let widths = runs.iter().flat_map(|&(count, width)| std::iter::repeat_n(width, count));
    widths.map(|width| { end += width; end - width..end }).collect()
}

struct Frame {
    /// Each channel's lines, to the power of 3/4.
    raised: Vec<Vec<f32>>,
    is_mid_side: bool,
    window: Window,
    bands: Vec<Range<usize>>,
}

impl Frame {
    /// None if a line is too large for this gain.
    fn bytes(&self, gain: u8) -> Option<Vec<u8>> {
        let scale = (0.75 * (UNIT_GAIN - f32::from(gain)) / 4.0).exp2();
        let level = |line: &f32| {
            Some(line.abs() * scale + ROUNDING).filter(|&it| it <= MAX_LEVEL).map(|it| it.copysign(*line) as i32)
        };
        let is_pair = self.raised.len() == 2;
        let mut bits = BitWriter::new();
        bits.write(if is_pair { TWO_CHANNELS } else { ONE_CHANNEL }, 3);
        bits.write(0, 4); // The element's number.
        if is_pair {
            bits.write_bool(true); // They share a window.
            self.write_window(&mut bits);
            bits.write(if self.is_mid_side { 2 } else { 0 }, 2); // In all bands, or in none.
        }
        for lines in &self.raised {
            bits.write(gain.into(), 8);
            if !is_pair {
                self.write_window(&mut bits);
            }
            self.write_levels(&lines.iter().map(level).collect::<Option<Vec<_>>>()?, &mut bits);
        }
        bits.write(END, 3);
        Some(bits.into_bytes())
    }

    fn write_window(&self, bits: &mut BitWriter) {
        bits.write(self.window as u32, 3);
        bits.write_bool(false); // Its shape is a sine.
        if self.window == Window::Short {
            bits.write(self.bands.len() as u32, 4);
            bits.write(0, 7); // Each window has codebooks of its own.
        } else {
            bits.write(self.bands.len() as u32, 6);
            bits.write_bool(false); // No prediction.
        }
    }

    fn write_levels(&self, levels: &[i32], bits: &mut BitWriter) {
        let (lines, count_bits) = if self.window == Window::Short { (SHORT, 3) } else { (FRAME, 5) };
        let most = (1 << count_bits) - 1;
        let mut coded = Vec::new();
        for window in levels.chunks(lines) {
            let bands = Vec::from_iter(self.bands.iter().map(|band| &window[band.clone()]));
            let books = codebooks(&bands, 4 + count_bits as usize);
            for run in books.chunk_by(|a, b| a == b) {
                bits.write(run[0] as u32, 4);
                (0..run.len() / most).for_each(|_| bits.write(most as u32, count_bits));
                bits.write((run.len() % most) as u32, count_bits);
            }
            coded.extend(books.into_iter().zip(bands).filter(|&(book, _)| book != 0));
        }
        coded.iter().for_each(|_| bits.write_bool(false)); // The gain of the band before.
        bits.write(0, 3); // No pulses, shaping in time or gain control.
        for (book, band) in coded {
            tuples(book, band).for_each(|tuple| spectral_emit(book, tuple, bits));
        }
    }
}

/// The levels that share a code.
fn tuples(book: usize, band: &[i32]) -> impl Iterator<Item = &[i32]> {
    band.chunks(if book < 5 { 4 } else { 2 })
}

/// For each band, the cheaper of the two smallest that hold it, unless that does not pay for a change of codebook.
fn codebooks(bands: &[&[i32]], bits_of_a_change: usize) -> Vec<usize> {
    let mut last = 0;
    let choose = |band: &&[i32]| {
        let largest = band.iter().map(|level| level.unsigned_abs()).max().unwrap_or(0);
        let smallest = CODEBOOKS.partition_point(|&most| most < largest);
        let cost = |&book: &usize| {
            let own: usize =
                if book == 0 { 0 } else { tuples(book, band).flat_map(|it| spectral_bits(book, it)).sum() };
            own + if book == last { 0 } else { bits_of_a_change }
        };
        let books = (smallest..CODEBOOKS.len()).take(2).chain((last > smallest + 1).then_some(last));
        last = books.min_by_key(cost).unwrap_or(smallest);
        last
    };
    bands.iter().map(choose).collect()
}
