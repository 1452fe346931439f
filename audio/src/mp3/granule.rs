//! From 576 samples of each channel to their bits.

use std::f32::consts::FRAC_1_SQRT_2;

use rusty_mp3::bitio::BitWriter;
use rusty_mp3::decode::scalefactors::ScaleFactors;
use rusty_mp3::encode::quantize::{self, MAX_LEVEL, QUANT_BIAS, QuantizedGranule};
use rusty_mp3::encode::{antialias, bitstream, filterbank, huffman, mdct, psychoacoustic, shortblock, stereo};
use rusty_mp3::frame::{BlockType, GRANULE_LINES, GranuleSideInfo, SideInfo};
use rusty_mp3::header::{FrameHeader, MpegVersion};

/// A channel's length is a field of 12 bits.
const MOST_BITS: usize = 4095;
/// The gain at which a step of the quantizer is 1. Four more double it.
const UNIT_GAIN: i32 = 210;
/// What a unit of a short window's own gain takes off that.
const WINDOW_GAIN: i32 = 8;
/// Short windows come in threes, and their lines take turns.
const WINDOWS: usize = 3;

type Spectrum = [f32; GRANULE_LINES];

/// What one channel's filters keep from a granule to the next.
#[derive(Clone)]
pub struct Analyser {
    samples: [f32; 512],
    overlap: Spectrum,
}

impl Default for Analyser {
    fn default() -> Self {
        Self { samples: [0.0; 512], overlap: [0.0; GRANULE_LINES] }
    }
}

impl Analyser {
    fn spectrum(&mut self, samples: &[f32], window: BlockType) -> Spectrum {
        let mut lines = mdct::forward(&filterbank::analyze(samples, &mut self.samples), window, &mut self.overlap);
        let window_switching = window != BlockType::Long;
        antialias::expand(&GranuleSideInfo { window_switching, block_type: window, ..Default::default() }, &mut lines);
        lines
    }
}

pub struct Granule {
    window: BlockType,
    /// Of each channel, or of their sum and their difference.
    spectra: Vec<Spectrum>,
    samples: Vec<Vec<f32>>,
}

impl Granule {
    /// `planes` have each channel's samples from the granule's first on.
    pub fn new(analysers: &mut [Analyser], planes: &[&[f32]], window: BlockType, is_mid_side: bool) -> Self {
        let spectra = analysers.iter_mut().zip(planes).map(|(analyser, plane)| analyser.spectrum(plane, window));
        let mut spectra = Vec::from_iter(spectra);
        let (true, [left, right]) = (is_mid_side, &mut spectra[..]) else {
            return Self { window, spectra, samples: planes.iter().map(|plane| plane.to_vec()).collect() };
        };
        for (left, right) in left.iter_mut().zip(right) {
            (*left, *right) = ((*left + *right) * FRAC_1_SQRT_2, (*left - *right) * FRAC_1_SQRT_2);
        }
        Self { window, spectra, samples: stereo::mid_side(planes[0], planes[1]) }
    }

    pub fn is_short(&self) -> bool {
        self.window == BlockType::Short
    }

    /// Its share of a frame's bits.
    pub fn weight(&self) -> usize {
        if self.is_short() { 3 } else { 2 }
    }

    /// Adds up to `bits` to a frame's data, and describes them in `sides`.
    pub fn write(&self, header: &FrameHeader, bits: usize, sides: &mut [GranuleSideInfo; 2], data: &mut BitWriter) {
        let channels = match self.window {
            BlockType::Long => self.masked(header, bits),
            _ => self.even(header, bits),
        };
        for (channel, side) in channels.iter().zip(sides) {
            let start = data.bit_len();
            let mut frame = SideInfo::default();
            frame.granules[0][0] = channel.side.clone();
            let mut factors = ScaleFactors::default();
            factors.long.copy_from_slice(&channel.scalefactors[..22]);
            bitstream::serialize_scalefactors(data, header, &frame, 0, 0, &factors);
            huffman::encode(channel, header, data);
            *side = GranuleSideInfo { part2_3_length: (data.bit_len() - start) as u16, ..channel.side.clone() };
        }
    }

    /// For a steady sound, with less noise in the bands where it would be heard first.
    fn masked(&self, header: &FrameHeader, bits: usize) -> Vec<QuantizedGranule> {
        let bits = MOST_BITS.min(bits / self.spectra.len());
        let quantize = |(spectrum, samples): (&Spectrum, &Vec<f32>)| {
            let masking = psychoacoustic::analyze(samples, header.sample_rate);
            quantize::loops(header, spectrum, &masking, bits, BlockType::Long)
        };
        self.spectra.iter().zip(&self.samples).map(quantize).collect()
    }

    /// Around an attack, with the least noise: the same in all bands and channels.
    fn even(&self, header: &FrameHeader, bits: usize) -> Vec<QuantizedGranule> {
        let window_gains = self.window_gains();
        let raised = Vec::from_iter(self.spectra.iter().map(|spectrum| self.raised(header, spectrum, window_gains)));
        let at = |gain: u8| {
            let channels = raised.iter().map(|lines| quantized(header, lines, self.window, gain, window_gains));
            let (channels, sizes): (Vec<_>, Vec<_>) = channels.collect::<Option<_>>()?;
            (sizes.iter().sum::<usize>() <= bits).then_some(channels)
        };
        let gains = Vec::from_iter(0..=u8::MAX);
        let finest = gains.partition_point(|&gain| at(gain).is_none());
        gains.get(finest).and_then(|&gain| at(gain)).expect("the highest gain rounds every line to 0")
    }

    /// The loudest short window masks the noise after it, so those before it get finer steps.
    fn window_gains(&self) -> [u8; WINDOWS] {
        if !self.is_short() {
            return [0; WINDOWS];
        }
        let energy = |window: usize| -> f32 {
            self.spectra.iter().flat_map(|lines| lines[window..].iter().step_by(WINDOWS)).map(|line| line * line).sum()
        };
        let energies: [f32; WINDOWS] = std::array::from_fn(energy);
        std::array::from_fn(|window| u8::from(energies[window..].iter().any(|&later| later > 4.0 * energies[window])))
    }

    /// The lines as they are stored and rounded: to the power of 3/4, and with their windows' gains.
    fn raised(&self, header: &FrameHeader, spectrum: &Spectrum, window_gains: [u8; WINDOWS]) -> Spectrum {
        let scales = window_gains.map(|gain| scale(WINDOW_GAIN * i32::from(gain)));
        let lines =
            std::array::from_fn(|at| spectrum[at].abs().powf(0.75).copysign(spectrum[at]) * scales[at % WINDOWS]);
        if self.is_short() { shortblock::reorder_subband_to_bitstream(header.sample_rate, &lines) } else { lines }
    }
}

/// What a gain does to a line that is raised to the power of 3/4.
fn scale(gain: i32) -> f32 {
    (0.75 * gain as f32 / 4.0).exp2()
}

/// One channel of a granule that is not a plain long one, and its bits, if MP3 can hold it at this gain.
fn quantized(
    header: &FrameHeader,
    raised: &Spectrum,
    window: BlockType,
    global_gain: u8,
    subblock_gain: [u8; WINDOWS],
) -> Option<(QuantizedGranule, usize)> {
    let scale = scale(UNIT_GAIN - i32::from(global_gain));
    let coeffs = raised.map(|line| (line.abs() * scale + 0.5 - QUANT_BIAS as f32).copysign(line) as i32);
    let largest = (0..GRANULE_LINES).max_by_key(|&at| coeffs[at].unsigned_abs())?;
    if coeffs[largest].unsigned_abs() > MAX_LEVEL.unsigned_abs() {
        return None;
    }
    let (mut side, mut bits) = huffman::select(header, &coeffs, window);
    // The library changes tables at line 36, which is right only from 32 kHz up. So both get the same table.
    if header.version != MpegVersion::V1 {
        let table = side.table_select[usize::from(largest >= 36)];
        side.table_select = [table, table, 0];
        bits = huffman::cost(&side, &coeffs, header);
    }
    let side = GranuleSideInfo { global_gain, subblock_gain, ..side };
    (bits <= MOST_BITS).then_some((QuantizedGranule { coeffs, side, scalefactors: [0; 39] }, bits))
}
