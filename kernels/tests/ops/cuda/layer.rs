//! Transformer layers of any size, recorded as the runtime records them.

use m3_kernels::ops::{Activation, Attention, Linear, Norm, Projection, Span};
use m3_kernels::{Device, Program, View, Workload, random};
use m3_quant::{DType, Tensor};

pub fn noise(stream: u32, len: usize, scale: f32) -> Vec<f32> {
    (0..len).map(|index| scale * random::normal(1, stream, index)).collect()
}

/// Seeded weights; or zeros where there are so many that only a dry device is meant.
pub fn projection(device: &Device, dtype: DType, outputs: usize, inputs: usize) -> Projection {
    let shape = [outputs, inputs];
    let tensor = match outputs * inputs {
        count @ ..=0x10_0000 => {
            Tensor::encode(dtype, &shape, &noise(outputs as u32, count, (inputs as f32).powf(-0.5)))
        }
        _ => Tensor::from_bytes(dtype, &shape, vec![0; Tensor::size_of(dtype, &shape).unwrap()]).unwrap(),
    };
    let matrix = if dtype == DType::Q8R { device.int8_matrix(tensor) } else { device.matrix(tensor) };
    Projection { matrix: matrix.unwrap(), bias: None }
}

#[derive(Clone, Copy)]
pub struct Layer {
    pub hidden: usize,
    pub inner: usize,
    pub head_dim: usize,
    pub cache_heads: usize,
    pub causal: bool,
    pub rope: bool,
}

pub const LM: Layer = Layer { hidden: 4096, inner: 12288, head_dim: 128, cache_heads: 8, causal: true, rope: true };
pub const DEPTH: Layer = Layer { hidden: 4096, inner: 6144, head_dim: 256, cache_heads: 16, causal: true, rope: false };
pub const DIT: Layer = Layer { hidden: 2048, inner: 8192, head_dim: 64, cache_heads: 32, causal: false, rope: true };
pub const SMALL: Layer = Layer { hidden: 256, inner: 512, cache_heads: 1, ..LM };

impl Layer {
    /// The program for `tokens` new tokens of each of two sequences, in a cache of `cells` for each; the rows that it
    /// changes; and the spans.
    pub fn record(self, device: &Device, workload: Workload, tokens: usize, cells: usize) -> (Program, View, View) {
        let Self { hidden, inner, head_dim, cache_heads, causal, rope } = self;
        let (rows, keys) = (2 * tokens, cache_heads * head_dim);
        let matrix = |outputs, inputs| projection(device, DType::Q4_0, outputs, inputs);
        let [qkv, attended, gated] = [hidden + 2 * keys, hidden, inner].map(|cols| device.buffer(rows, cols).unwrap());
        let x = device.upload(&noise(0, rows * hidden, 1.0), hidden).unwrap();
        let norm = Norm::Rms { weight: device.upload(&vec![1.0_f32; hidden], hidden).unwrap(), eps: 1e-6 };
        let spans = device.upload(&[Span::own(0, 0), Span::own(cells, 0)], Span::WORDS).unwrap();
        let (square, key, gate) = (matrix(hidden, hidden), matrix(keys, hidden), matrix(inner, hidden));
        let cache = device.cache(2 * cells, cache_heads, head_dim, false).unwrap();
        // The DiT turns only half of each head.
        let rotary = if causal { head_dim } else { head_dim / 2 };
        let rope = rope.then(|| device.upload(&noise(1, cells * rotary, 0.7), rotary).unwrap());

        let mut program = Program::new(workload);
        program.push(Linear::new(&x, [&square, &key, &key], &qkv).norm(&norm));
        let output = attended.clone();
        program.push(Attention {
            qkv,
            qk_norm: None,
            rope,
            cache,
            spans: spans.clone(),
            causal,
            output,
            transient: true,
        });
        program.push(Linear::new(&attended, [&square], &x).plus(&x));
        program.push(Linear::new(&x, [&gate, &gate], &gated).norm(&norm).activation(Activation::SwiGlu).transient());
        program.push(Linear::new(&gated, [&matrix(hidden, inner)], &x).plus(&x));
        (program, x, spans)
    }
}
