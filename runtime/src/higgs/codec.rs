//! The codec: from a clip to frames of codes, and from those to audio.

use std::ops::Range;

use anyhow::{Result, ensure};
use m3_audio::read::Clip;
use m3_audio::resample::Resampler;
use m3_kernels::ops::{Activate, Function};
use m3_kernels::{Device, Program, View, Workload};
use m3_model::Component;
use m3_model::higgs::{Hubert, Weights};

use super::delay::Codes;
use super::report::Trace;
use crate::nn::conv::Convolution;
use crate::nn::{Loader, dac, hubert, non_finite, once, rvq};

/// torchaudio's default, which the reference leaves as it is.
const ZERO_CROSSINGS: usize = 6;

/// The zeros at each end of HuBERT's input.
const HUBERT_PADDING: usize = 160;

const DECODER_NAMES: dac::Names = dac::Names {
    projection: "fc2",
    first: "acoustic_decoder.conv1",
    blocks: "acoustic_decoder.block",
    last_snake: "acoustic_decoder.snake1",
    last: "acoustic_decoder.conv2",
};

pub struct Decoder {
    device: Device,
    dequantizer: rvq::Dequantizer,
    dac: dac::Decoder,
    hop: usize,
}

impl Decoder {
    pub fn load(device: &Device, weights: &Weights) -> Result<Self> {
        let (model, config) = (Loader::new(device, weights, Component::Codec), &weights.configs().codec);
        Ok(Self {
            device: device.clone(),
            dequantizer: rvq::Dequantizer::load(&model.at("quantizer.quantizers"), config)?,
            dac: dac::Decoder::load(&model, &DECODER_NAMES, &config.ratios)?,
            hop: config.hop(),
        })
    }

    /// The frames on each side of one that its samples depend on.
    pub fn context(&self) -> usize {
        self.dac.context()
    }

    /// The samples that the `wanted` frames have in the audio of all `frames`, bit for bit.
    pub fn decode(&self, frames: &[Codes], wanted: Range<usize>) -> Result<Vec<f32>> {
        let (device, mut program) = (&self.device, Program::new(Workload::Bulk));
        let first = wanted.start.saturating_sub(self.context());
        let window = &frames[first..frames.len().min(wanted.end + self.context())];
        let samples = (wanted.start - first) * self.hop..(wanted.end - first) * self.hop;
        program.enter("codec");
        let latents =
            self.dequantizer.apply(device, &mut program, &device.upload(&window.concat(), window[0].len())?)?;
        let output = device.buffer(samples.len(), 1)?;
        self.dac.forward(&mut program, &latents, samples, &self.dac.workspace(device, window.len())?, &output);
        device.run_once(program)?;

        let samples: Vec<f32> = device.read(&output)?;
        ensure!(samples.iter().all(|sample| sample.is_finite()), non_finite("codec's decoder"));
        // It ends in no tanh.
        Ok(samples.into_iter().map(|sample| sample.clamp(-1.0, 1.0)).collect())
    }
}

fn resample(samples: &[f32], from: usize, to: usize) -> Vec<f32> {
    let mut resampler = Resampler::new(from as u32, to as u32, 1, ZERO_CROSSINGS);
    let mut output = resampler.push(samples);
    output.extend(resampler.finish());
    output
}

fn padded(samples: &[f32], zeros: usize) -> Vec<f32> {
    [&vec![0.0; zeros], samples, &vec![0.0; zeros]].concat()
}

/// A clip's frames. The encoders' weights are on the device only while they run.
pub fn encode(device: &Device, weights: &Weights, clip: &Clip, trace: Option<&mut Trace>) -> Result<Vec<Codes>> {
    let (model, config) = (Loader::new(device, weights, Component::Codec), &weights.configs().codec);
    let mut samples = resample(&clip.samples, clip.sample_rate as usize, config.sample_rate);
    samples.resize(samples.len().max(config.sample_rate), 0.0);

    let speech = padded(&resample(&samples, config.sample_rate, Hubert::SAMPLE_RATE), HUBERT_PADDING);
    let states = hubert::mean_state(&model.at("hubert"), &config.hubert, &speech)?;
    let states = states.every(0, Hubert::STEPS_PER_SECOND / config.frame_rate());
    let both = device.buffer(states.rows, config.hidden_size())?;
    encode_semantic(&model.at("encoder_semantic"), &states, &both.slice_cols(config.acoustic_size..both.cols))?;

    // The two branches round the length differently, and this is how the reference makes them agree.
    if dac::encoded_len(&config.ratios, samples.len()) != both.rows {
        samples = padded(&samples, config.hop() / 2);
    }
    let agree = dac::encoded_len(&config.ratios, samples.len()) == both.rows;
    ensure!(agree, "with this codec's ratios, its two encoders disagree on the clip's length");
    let acoustic = both.slice_cols(0..config.acoustic_size);
    dac::encode(&model.at("acoustic_encoder"), &config.ratios, &samples, &acoustic)?;

    let mix = Convolution::load(&model.at("fc"))?;
    let features = once(device, |program| mix.apply(device, program, &both))?;
    let values: Vec<f32> = device.read(&features)?;
    ensure!(values.iter().all(|value| value.is_finite()), non_finite("codec's encoder"));
    let codes = rvq::quantize(&model.at("quantizer.quantizers"), config, &features)?;
    if let Some(trace) = trace {
        (trace.features, trace.clip_codes) = (values, codes.clone());
    }
    Ok(codes.chunks(config.num_codebooks).map(Codes::from).collect())
}

/// A convolution, then twice two residual units and another.
fn encode_semantic(model: &Loader, states: &View, output: &View) -> Result<()> {
    let device = model.device;
    let elu = |input: &View, output: &View| Activate {
        input: input.clone(),
        function: Function::Elu,
        output: output.clone(),
    };
    once(device, |program| {
        let mut x = Convolution::load(&model.at("conv"))?.apply(device, program, states)?;
        let activated = device.buffer(x.rows, x.cols)?;
        for (index, next) in [device.buffer(x.rows, x.cols)?, output.clone()].into_iter().enumerate() {
            let block = model.at("conv_blocks").at(index);
            for unit in (0..2).map(|index| block.at("res_units").at(index)) {
                program.push(elu(&x, &activated));
                let y = Convolution::load(&unit.at("conv1"))?.apply(device, program, &activated)?;
                program.push(elu(&y, &y));
                Convolution::load(&unit.at("conv2"))?.forward(program, &y, 0, Some(&x), &x);
            }
            Convolution::load(&block.at("conv"))?.forward(program, &x, 0, None, &next);
            x = next;
        }
        Ok(())
    })
}
