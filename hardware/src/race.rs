//! Which of two processors, or of two ways to use one, makes a song sooner. An old integrated GPU may lose to the CPU.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use m3_kernels::{Device, Pace, Work};
use m3_message::message;

use super::record;

/// Of a minute of song in q4_0, with the DiT in int8 or not.
pub fn song_seconds(pace: Pace, int8: bool) -> f64 {
    let dit = 2.8e15;
    let (bulk_flops, int8_flops) = if int8 { (0.0, dit) } else { (dit, 0.0) };
    pace.seconds(&Work { step_bytes: 1.3e13, step_flops: 7e13, bulk_flops, int8_flops, convolution_flops: 1e13 })
}

fn file(device: &Device, folder: &Path, kind: &str) -> PathBuf {
    let threads = device.backend().pool().map(|pool| pool.current_num_threads());
    record::path(folder, (device.backend().description(), device.precision(), threads)).with_extension(kind)
}

/// A GPU has had its own measured with its self-test. The CPU's is measured when it is first needed.
pub fn pace(device: &Device, folder: &Path) -> Result<Pace> {
    let file = file(device, folder, "pace");
    match device.pace().or_else(|| record::read(&file)) {
        Some(pace) => Ok(pace),
        None => Pace::measure(device).inspect(|pace| record::write(&file, pace)),
    }
}

/// Fails if `gpu` is the slower. The verdict is kept in `folder`, so that a seed keeps its back end, and so its song.
pub fn ensure_faster(gpu: &Device, cpu: &Device, folder: &Path) -> Result<()> {
    let file = file(gpu, folder, "speed");
    if record::read::<f64>(&file).is_none() {
        let seconds = |device: &Device| {
            anyhow::Ok(song_seconds(pace(device, folder)?, device.backend().capabilities().arithmetic.int8_is_faster))
        };
        let speed = seconds(cpu)? / seconds(gpu)?;
        record::write(&file, &speed);
        return ensure_above_one(speed, gpu, folder);
    }
    ensure_not_known_slower(gpu, folder)
}

pub fn ensure_not_known_slower(gpu: &Device, folder: &Path) -> Result<()> {
    record::read(&file(gpu, folder, "speed")).map_or(Ok(()), |speed| ensure_above_one(speed, gpu, folder))
}

fn ensure_above_one(speed: f64, gpu: &Device, folder: &Path) -> Result<()> {
    let (name, folder) = (gpu.backend().description(), folder.display());
    let slower = format!("in a short probe, {name} had {speed:.2} of the CPU's speed (delete {folder} to probe again)");
    ensure!(speed > 1.0, message!(Backend, slower));
    Ok(())
}

#[cfg(test)]
mod tests {
    use m3_kernels::Precision;
    use m3_kernels::cpu::{self, InstructionSet};

    use super::*;

    #[test]
    fn the_probe_runs_once_and_its_figure_decides() {
        let folder = tempfile::tempdir().unwrap();
        let cpu = cpu::open(InstructionSet::chosen().unwrap(), Precision::Fast, None).unwrap();
        ensure_not_known_slower(&cpu, folder.path()).unwrap();
        let slow = cpu.clone().with_pace(Some(Pace(Work { step_bytes: 1.0, ..Pace::SLOWEST.0 })));
        assert!(ensure_faster(&slow, &cpu, folder.path()).unwrap_err().to_string().contains("had 0.00 of the CPU's"));
        assert!(ensure_not_known_slower(&cpu, folder.path()).is_err() && cpu.live_bytes() == 0);

        record::write(&file(&cpu, folder.path(), "speed"), &1.01);
        ensure_faster(&slow, &cpu, folder.path()).unwrap();
    }
}
