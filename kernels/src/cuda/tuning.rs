//! Which of several kernels is the fastest on a card: timed once, and kept in a file for later runs.
//!
//! The file is text: [`HEADER`], then a kernel's name, a tab and a problem on each line. The kernels give the same
//! bits, so a file that is lost or damaged costs only the time to measure again.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::Result;

use super::card::{Card, lock};
use super::kernel::Call;
use super::ptx::{GEMM, INT8};
use super::stream::Stream;

const HEADER: &str = "m3 tiles 1\n";
const RUNS: usize = 3;

/// The name of the file that holds a card's choices. Another driver or other kernels get another file.
pub fn file_name(card: &Card) -> String {
    format!(
        "{:016x}",
        BuildHasherDefault::<DefaultHasher>::new().hash_one((card.to_string(), GEMM.builds, INT8.builds))
    )
}

pub struct Tuner {
    file: Option<PathBuf>,
    /// Kernels' names, by problem.
    fastest: Mutex<BTreeMap<String, String>>,
}

impl Tuner {
    pub fn open(file: Option<PathBuf>) -> Self {
        let text = file.as_ref().and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        let lines = text.strip_prefix(HEADER).unwrap_or_default().lines().filter_map(|line| line.split_once('\t'));
        Self { file, fastest: Mutex::new(lines.map(|(kernel, problem)| (problem.into(), kernel.into())).collect()) }
    }

    /// The index of the fastest of `calls`, which must change no resource.
    pub fn choose(&self, stream: &Stream, problem: String, calls: Vec<Call>) -> Result<usize> {
        let mut fastest = lock(&self.fastest);
        let is_known = |call: &Call| fastest.get(&problem).is_some_and(|name| name == call.kernel.name);
        if let Some(index) = calls.iter().position(is_known) {
            return Ok(index);
        }
        let launches = calls.into_iter().map(|call| stream.card().load(call)).collect::<Result<Vec<_>>>()?;
        let seconds: Vec<f64> = stream.alone(|| launches.iter().map(|launch| stream.time(launch, RUNS)).collect())?;
        let best = (0..seconds.len()).min_by(|a, b| seconds[*a].total_cmp(&seconds[*b])).unwrap_or(0);
        fastest.insert(problem, launches[best].call.kernel.name.into());

        // Where the file cannot be written, each run measures for itself.
        if let Some(file) = &self.file
            && file.parent().is_some_and(|folder| fs::create_dir_all(folder).is_ok())
        {
            let lines = fastest.iter().map(|(problem, kernel)| format!("{kernel}\t{problem}\n"));
            let _ = m3_files::atomic::write(file, HEADER.to_owned() + &String::from_iter(lines));
        }
        Ok(best)
    }
}
