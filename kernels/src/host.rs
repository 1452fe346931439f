//! The host's memory, where the system tells of it (Linux).

use std::fs::read_to_string;

/// A line `name: N kB` of a file under `/proc`.
fn kilobytes(file: &str, name: &str) -> Option<u64> {
    let text = read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// What can be allocated without swapping, within a container's limit.
pub fn available_bytes() -> Option<u64> {
    let limit = read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    Some(kilobytes("/proc/meminfo", "MemAvailable")?.min(limit.unwrap_or(u64::MAX)))
}

/// The most that this process has had resident, mapped files included.
pub fn peak_bytes() -> Option<u64> {
    kilobytes("/proc/self/status", "VmHWM")
}
