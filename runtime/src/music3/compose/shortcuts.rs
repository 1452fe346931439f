//! What the depth decoder makes of a code before its first attention, for every code.
//!
//! The projection and the first block's queries, keys and values depend on the code alone. Looking them up spares each
//! later pass of a frame those matrices. The tables are filled by the kernels that they stand in for, and a row's
//! result does not depend on the rows that go with it, so they change no bit. A plan may therefore leave them out.

use anyhow::Result;
use m3_kernels::ops::{Embed, Gather};
use m3_kernels::{Program, View, Workload};

use super::Networks;
use crate::music3::job::Job;
use crate::nn::stack::Context;

/// A CPU takes about as long to fill the tables as they save in so many steps. A GPU is much quicker.
const WORTHWHILE_STEPS: usize = 256;

/// For each position from 2 on, `[codes, width]`: the first block's input, and its queries, keys and values.
pub struct Shortcuts(Vec<[View; 2]>);

impl Shortcuts {
    /// None if the jobs draw too little, or if calibration must see the inputs of every product.
    pub fn for_jobs(networks: &Networks, jobs: &[Job]) -> Result<Option<Self>> {
        let is_long = |job: &Job| job.steps() - job.known().len() >= WORTHWHILE_STEPS;
        (jobs.iter().any(is_long) && !networks.device.is_observed()).then(|| Self::fill(networks)).transpose()
    }

    fn fill(networks: &Networks) -> Result<Self> {
        let Networks { device, depth, configs, .. } = networks;
        let codes = configs.depth_decoder.audio_vocab_size;
        let all = device.upload(&Vec::from_iter(0..codes as u32), 1)?;
        let tokens = device.buffer(codes, networks.hidden())?;
        let (mut program, mut tables) = (Program::new(Workload::Step), Vec::new());
        program.enter("tables");
        for position in 2..networks.codebooks() {
            let (x, qkv) = (device.buffer(codes, networks.hidden())?, device.buffer(codes, depth.stack.qkv_width())?);
            let lookups = vec![depth.lookup(position - 1, all.clone())];
            program.push(Embed { lookups, scale: 1.0, output: tokens.clone() });
            depth.project(&mut program, &tokens, position..position + 1, &x);
            program.push(depth.stack.blocks[0].project(&x, &qkv));
            tables.push([x, qkv]);
        }
        device.run_once(program).map(|()| Self(tables))
    }

    /// Does what [`Depth::forward`](crate::nn::depth::Depth::forward) does for the tokens of a column of `codes`.
    pub fn forward(
        &self,
        networks: &Networks,
        program: &mut Program,
        codes: &View,
        position: usize,
        x: &View,
        context: &Context,
    ) {
        let look_up = |table: &View, output: &View| Gather {
            input: table.clone(),
            indices: codes.clone(),
            output: output.clone(),
        };
        let [inputs, qkvs] = &self.0[position - 2];
        program.push(look_up(inputs, x));
        let stack = &networks.depth.stack;
        program.push(look_up(qkvs, &stack.qkv(x, context)));
        stack.finish_block(program, 0, x, context);
        for index in 1..stack.blocks.len() {
            stack.project(program, index, x, context);
            stack.finish_block(program, index, x, context);
        }
    }
}
