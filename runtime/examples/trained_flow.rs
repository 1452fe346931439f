//! Runs the solver on a trained network that others made, and compares it with running every step.
//!
//! ```sh
//! cargo run --example trained_flow -- python tools/trained/flow.py [--guided] [--noise DB]
//! ```
//!
//! The arguments are a command that serves the network, as that script describes.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use m3_kernels::random;
use m3_kernels::suite::snr_db;
use m3_runtime::music3::solver::{COARSE_TOLERANCE, Run, Solver, TOLERANCE};
use m3_runtime::music3::{Preset, Settings, schedule};

/// Four pictures of 32 by 32.
const VALUES: usize = 4 * 3 * 32 * 32;
const LEAST_DB: f64 = 36.0;

struct Network {
    server: Child,
    is_guided: bool,
    rows: usize,
}

impl Network {
    fn run(&mut self, time: f32, latents: &[f32], is_guided: bool) -> Result<Vec<Vec<f32>>> {
        let mut velocities = vec![vec![0.0; VALUES]; 1 + usize::from(is_guided)];
        let request = [&[time, velocities.len() as f32], latents].concat();
        self.server.stdin.as_mut().context("no pipe")?.write_all(cast_slice(&request))?;
        for velocity in &mut velocities {
            self.server.stdout.as_mut().context("no pipe")?.read_exact(cast_slice_mut(velocity))?;
        }
        self.rows += velocities.len();
        Ok(velocities)
    }

    /// The latents, and the rows that they took.
    fn follow(&mut self, settings: &Settings, tolerance: f64) -> Result<(Vec<f32>, usize)> {
        let steps = schedule::steps(settings);
        let mut latents = Vec::from_iter((0..VALUES).map(|at| random::normal(1, 0, at)));
        if tolerance > 0.0 {
            let solver = Solver { steps: &steps, tolerance, has_guidance: self.is_guided };
            latents = solver.solve(&latents, |run: Run| self.run(steps[run.index].time, run.latents, run.is_guided))?;
        } else {
            for step in &steps {
                for velocity in self.run(step.time, &latents, self.is_guided)? {
                    latents.iter_mut().zip(velocity).for_each(|(latent, velocity)| *latent += step.length * velocity);
                }
            }
        }
        Ok((latents, std::mem::take(&mut self.rows)))
    }
}

fn main() -> Result<()> {
    let command = Vec::from_iter(std::env::args().skip(1));
    let (program, arguments) = command.split_first().context("give the command that serves the network")?;
    let server = Command::new(program).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut network = Network { server, is_guided: command.contains(&"--guided".into()), rows: 0 };
    let (exact, all_rows) = network.follow(&Settings::default(), 0.0)?;
    let mut measure = |settings: &Settings, tolerance| {
        let (latents, rows) = network.follow(settings, tolerance)?;
        let decibels = snr_db(&exact, &latents);
        let work = rows as f64 / all_rows as f64;
        println!(
            "{} steps, shift {}, tolerance {tolerance}: {work:.2}, {decibels:.1} dB",
            settings.steps, settings.shift
        );
        anyhow::Ok(decibels)
    };
    let mut settings = Settings::default();
    let usual = measure(&settings, TOLERANCE)?;
    measure(&settings, COARSE_TOLERANCE)?;
    settings.apply(Preset::Fast);
    measure(&settings, settings.step_tolerance.unwrap_or_default())?;
    for fewer in [(16, 2.0), (8, 3.0)] {
        (settings.steps, settings.shift) = fewer;
        measure(&settings, 0.0)?;
    }
    ensure!(usual >= LEAST_DB, "the default is under {LEAST_DB} dB");
    Ok(())
}
