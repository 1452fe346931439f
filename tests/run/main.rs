//! `m3-run` as a user drives it, and the library as a program does, on a tiny model.

mod arithmetic;
mod audio;
mod batches;
mod files;
mod input;
mod length;
mod library;
mod recipes;
mod results;
mod takes;
