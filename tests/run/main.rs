//! `m3-run` as a user drives it, and the library as a program does, on a tiny model.

mod adapters;
mod arithmetic;
mod audio;
mod batch_changes;
mod batch_command;
mod batches;
mod editing;
mod files;
mod finishing;
mod input;
mod keywords;
mod length;
mod library;
mod lyrics;
mod memory;
mod progress;
mod recipes;
mod replaced;
mod results;
mod sections;
mod solver;
mod tags;
mod takes;
mod version;
