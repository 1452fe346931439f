//! The wgpu back end. Tests that need an adapter take the machine's, and with none say that they are skipped. Those of
//! `counts`, `excerpts` and `translation` need no driver. `tools/check-wgpu` runs the ignored ones.

mod command_line;
mod counts;
mod excerpts;
mod results;
mod suite;
mod tilings;
mod translation;
