//! Several ops as one program, which is where a back end fuses neighbours and overlaps them.

use anyhow::Result;
use m3_quant::{DType, Tensor};

use super::{Bench, Case, NormKind, agree, identical, widen};
use crate::ops::{Activation, Attention, Embed, Linear, Lookup, Op, Projection, Span};
use crate::{Accuracy, Program, View, Workload};

const WIDTH: usize = 256;

/// Ops that start from an embedding of two sequences' tokens.
struct Chain<'a> {
    bench: &'a Bench<'a>,
    dtype: DType,
    indices: View,
    x: View,
    ops: Vec<Op>,
}

impl<'a> Chain<'a> {
    fn new(bench: &'a Bench<'a>, dtype: DType, tokens: usize) -> Result<Self> {
        let (device, rows) = (bench.device, 2 * tokens);
        let table = device.table(Tensor::from_f32(&[rows, WIDTH], &bench.noise(rows * WIDTH, 1.0)))?;
        let (indices, x) = (device.buffer(rows, 1)?, device.buffer(rows, WIDTH)?);
        let lookups = vec![Lookup { table, first_row: 0, indices: indices.clone() }];
        Ok(Self { bench, dtype, indices, ops: vec![Embed { lookups, scale: 1.0, output: x.clone() }.into()], x })
    }

    /// Adds a product with matrices of these `widths`, as `adjust` leaves it, and returns its output.
    fn product(&mut self, input: &View, widths: &[usize], adjust: impl Fn(Linear) -> Linear) -> Result<View> {
        let (bench, inputs) = (self.bench, input.cols);
        let projection = |&outputs: &usize| {
            let weights = bench.noise(outputs * inputs, (inputs as f32).powf(-0.5));
            let matrix = bench.matrix(Tensor::encode(self.dtype, &[outputs, inputs], &weights))?;
            Ok(Projection { matrix, bias: None })
        };
        let projections = widths.iter().map(projection).collect::<Result<Vec<_>>>()?;
        let mut op = adjust(Linear::new(input, &projections, &bench.device.buffer(input.rows, widths.iter().sum())?));
        if op.activation == Activation::SwiGlu {
            op.output = op.output.slice_cols(0..widths[0]);
        }
        self.ops.push(op.clone().into());
        Ok(op.output)
    }

    fn attention(&mut self, qkv: View, head_dim: usize, causal: bool) -> Result<View> {
        let (device, rows) = (self.bench.device, qkv.rows);
        let spans = device.upload(&[Span::own(0, 0), Span::own(rows, 0)], Span::WORDS)?;
        let (cache, output) = (device.cache(2 * rows, 1, head_dim, false)?, device.buffer(rows, WIDTH)?);
        // As wide as the DiT's, which a product may apply.
        let rope = (!causal).then(|| device.upload(&self.bench.noise(rows * 32, 0.7), 32)).transpose()?;
        self.ops.push(
            Attention { qkv, qk_norm: None, rope, cache, spans, causal, output: output.clone(), transient: true }
                .into(),
        );
        Ok(output)
    }

    /// `result` is that of the ops run one by one, whatever ran before. In a step it is so to the bit, as known codes
    /// are followed by other programs than drew them. So it is where nothing is `handed_over` with fewer bits.
    fn check(self, workload: Workload, result: &View, handed_over: bool) -> Result<f64> {
        let (bench, device) = (self.bench, self.bench.device);
        let tokens = Vec::from_iter(0..self.indices.rows as u32);
        device.write(&self.indices, &tokens)?;
        self.ops.iter().try_for_each(|op| bench.run(workload, op.clone()))?;
        let apart: Vec<f32> = device.read(result)?;

        let mut program = Program::new(workload);
        self.ops.into_iter().for_each(|op| program.push(op));
        let mut prepared = device.prepare(program)?;
        let mut run = |tokens: &[u32]| -> Result<Vec<f32>> {
            device.write(&self.indices, tokens)?;
            prepared.run()?;
            device.read(result)
        };
        let together = run(&tokens)?;
        // Other tokens in between, so that a stale value shows.
        run(&vec![1; tokens.len()])?;
        identical(&together, &run(&tokens)?, "running again")?;
        match workload {
            // A value that was handed over as f16 may round to another code.
            Workload::Bulk if handed_over && self.dtype == DType::Q8R => {
                agree(&widen(&apart), &together, Accuracy::ROTATED_DB)
            }
            Workload::Bulk if handed_over => agree(&widen(&apart), &together, bench.accuracy.fused_db),
            _ => identical(&apart, &together, "running the ops together"),
        }
    }
}

/// A transformer block, as the networks record it.
fn block(mut chain: Chain, workload: Workload, head_dim: usize, causal: bool) -> Result<f64> {
    let (x, (norm, _)) = (chain.x.clone(), chain.bench.norm(NormKind::Rms, WIDTH)?);
    let added = |op: Linear| Linear { output: x.clone(), ..op.plus(&x) };
    let qkv = chain.product(&x, &[WIDTH, head_dim, head_dim], |op| op.norm(&norm))?;
    let attended = chain.attention(qkv, head_dim, causal)?;
    chain.product(&attended, &[WIDTH], added)?;
    let inner = chain.product(&x, &[WIDTH; 2], |op| op.norm(&norm).activation(Activation::SwiGlu).transient())?;
    chain.product(&inner, &[WIDTH], added)?;
    chain.check(workload, &x, true)
}

/// A product that may prepare attention's heads: for new sequences, and then for their next tokens.
fn heads(mut chain: Chain) -> Result<f64> {
    let x = chain.x.clone();
    let qkv = chain.product(&x, &[WIDTH, 64, 64], |op| op)?;
    let attended = chain.attention(qkv, 64, false)?;
    chain.ops.extend_from_within(1..);
    if let Some(Op::Attention(op)) = chain.ops.last_mut() {
        op.spans = chain.bench.device.upload(&[0, x.rows].map(|start| Span::own(start, x.rows / 2)), Span::WORDS)?;
    }
    chain.check(Workload::Bulk, &attended, false)
}

/// Neighbours that are nearly those of a block, and must not be taken for them.
fn near_misses(mut chain: Chain, workload: Workload, causal: bool) -> Result<f64> {
    let (x, bench) = (chain.x.clone(), chain.bench);
    let ((layer, _), (rms, _)) = (bench.norm(NormKind::Layer, WIDTH)?, bench.norm(NormKind::Rms, WIDTH)?);
    let uneven = chain.product(&x, &[40, WIDTH - 40], |op| op.norm(&layer))?;
    let padded = chain.product(&uneven, &[96], |op| op)?;
    let qkv = chain.product(&padded, &[WIDTH + 2 * 32], |op| op)?;
    let attended = chain.attention(qkv, 32, causal)?;
    let aside = chain.product(&attended, &[WIDTH], |op| op.norm(&rms))?;
    let result = chain.product(&x, &[WIDTH], |op| op.plus(&aside))?;
    chain.check(workload, &result, true)
}

pub fn cases() -> Vec<Case> {
    use Workload::{Bulk, Step};
    // On a GPU, the third has products and attention that are split between blocks.
    let blocks = [
        (Step, DType::Q4_0, 1, 128, true),
        (Step, DType::Q8_0, 5, 128, false),
        (Step, DType::F16, 33, 256, false),
        (Bulk, DType::Q4_0, 21, 128, true),
        (Bulk, DType::Q8R, 21, 64, false),
    ];
    let blocks = blocks.map(|(workload, dtype, tokens, head_dim, causal)| {
        let check = move |bench: &Bench| block(Chain::new(bench, dtype, tokens)?, workload, head_dim, causal);
        Case::new(format!("block {workload:?} {dtype}: {tokens} tokens"), check)
    });
    let near = [(Step, true), (Step, false), (Bulk, true)].map(|(workload, causal)| {
        let check = move |bench: &Bench| near_misses(Chain::new(bench, DType::Q4_0, 2)?, workload, causal);
        Case::new(format!("block {workload:?}: other neighbours{}", if causal { ", causal" } else { "" }), check)
    });
    // On CUDA, each has a tile of its own height.
    let tiles = [35, 43, 47].into_iter().flat_map(|tokens| [(DType::Q8_0, tokens), (DType::Q8R, tokens)]);
    let tiles = tiles.chain([(DType::Q8R, 59)]).map(|(dtype, tokens)| {
        let check = move |bench: &Bench| heads(Chain::new(bench, dtype, tokens)?);
        Case::new(format!("block Bulk {dtype}: the heads of {tokens} tokens"), check)
    });
    blocks.into_iter().chain(near).chain(tiles).collect()
}
