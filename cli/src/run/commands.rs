//! The commands.

use clap::{Parser, Subcommand};
use m3_api::Caption;

use super::args::{Hardware, Song};
use super::flags::Flags;

/// Turns a caption and lyrics into a song with MiniMax-Music3, or text into speech with Higgs Audio.
#[derive(Parser)]
#[command(name = "m3-run", arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, allow_negative_numbers = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// Print only notes, warnings, errors and the names of the files
    #[arg(short, long, global = true)]
    pub quiet: bool,
    #[command(flatten)]
    pub song: Song,
}

#[derive(Subcommand)]
pub enum Command {
    /// Print a caption in the form that the model was trained on, from a few fields
    #[command(mut_arg("genre", |arg| arg.required(true)))]
    Caption {
        #[command(flatten)]
        fields: Flags<Caption>,
    },
    /// Keep the model loaded, and serve a page, a job queue and the official speech route
    Serve(super::serve::Args),
    /// Make many songs from JSON lines, or answer another program line by line
    Batch(super::batch::Args),
    /// Turn text into speech with Higgs Audio v3, in any voice or in that of a recording
    Speak(Box<super::speak::Args>),
    /// Change a finished file's format, loudness or tags, without running the model
    Export(Box<super::export::Args>),
    /// List the GPUs and the CPU with their memory, and say which would be used
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten, next_help_heading = "Hardware")]
        hardware: Hardware,
    },
    /// Check every kernel against a reference, and print a report fit for a bug ticket
    Selftest {
        /// Leave out the real model's widths
        #[arg(long)]
        quick: bool,
        #[command(flatten, next_help_heading = "Hardware")]
        hardware: Hardware,
    },
    /// Measure each stage against the device's limits, on full-size synthetic weights; needs no files
    Bench(super::bench::Args),
    /// Measure how far one variant or preset is from another, on the same codes and noise
    Eval(super::eval::Args),
    /// Measure how much each matrix and each of its columns matters, for m3-convert --imatrix
    Calibrate(super::calibrate::Args),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}
