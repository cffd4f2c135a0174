//! Reads the cores, load and memory that this daemon's job may use, which on a shared node is not the whole machine.

use std::fs;
use std::hash::BuildHasher;
use std::num::NonZero;
use std::path::Path;

use rustc_hash::FxBuildHasher;
use rustix::thread::{CpuSet, sched_getaffinity};

/// Past this share of busy time, cores can show no more, and the length of the run queue takes over.
const SATURATED: f64 = 0.9;

#[derive(Debug)]
pub struct Machine {
    /// This is equal for daemons on the same cores of the same kernel.
    pub id: u64,
    cores: u32,
    cpus: CpuSet,
    before: CpuTimes,
}

#[derive(Debug, Default, PartialEq)]
struct CpuTimes {
    /// Ticks on our CPUs, and on all.
    busy: u64,
    idle: u64,
    all_busy: u64,
    runnable: u64,
}

impl Machine {
    pub fn new() -> Self {
        let cpus = sched_getaffinity(None).unwrap_or_default();
        Self {
            id: FxBuildHasher.hash_one((read("/proc/sys/kernel/random/boot_id"), cpus)),
            cores: std::thread::available_parallelism().map_or(1, NonZero::get) as u32,
            before: cpu_times(&read("/proc/stat"), &cpus),
            cpus,
        }
    }

    /// Returns the mean number of busy cores since the last call.
    pub fn busy_cores(&mut self) -> f64 {
        let before = std::mem::replace(&mut self.before, cpu_times(&read("/proc/stat"), &self.cpus));
        busy_share(&before, &self.before, self.cpus.count()) * f64::from(self.cores)
    }
}

fn busy_share(before: &CpuTimes, now: &CpuTimes, cpus: u32) -> f64 {
    let busy = now.busy.saturating_sub(before.busy) as f64;
    let share = busy / (busy + now.idle.saturating_sub(before.idle) as f64).max(1.0);
    let our_part = busy / (now.all_busy.saturating_sub(before.all_busy) as f64).max(1.0);
    // The thread that reads the count is in it.
    let queued = now.runnable.saturating_sub(1) as f64 * our_part / f64::from(cpus.max(1));
    if share > SATURATED { share.max(queued) } else { share }
}

fn cpu_times(stat: &str, cpus: &CpuSet) -> CpuTimes {
    let mut times = CpuTimes { runnable: field(stat, "procs_running").unwrap_or(0), ..CpuTimes::default() };
    for (name, ticks) in stat.lines().filter_map(|line| line.strip_prefix("cpu")?.split_once(' ')) {
        let Ok(cpu) = name.parse::<usize>() else { continue };
        // user nice system idle iowait irq softirq steal
        let ticks: Vec<u64> = ticks.split(' ').take(8).filter_map(|ticks| ticks.parse().ok()).collect();
        let idle: u64 = ticks.iter().skip(3).take(2).sum();
        let busy = ticks.iter().sum::<u64>() - idle;
        times.all_busy += busy;
        if cpu < CpuSet::MAX_CPU && cpus.is_set(cpu) {
            times.busy += busy;
            times.idle += idle;
        }
    }
    times
}

/// Returns the total and the free memory in bytes, within every cgroup limit above this process.
pub fn memory() -> (u64, u64) {
    let info = read("/proc/meminfo");
    let bytes = |key| field(&info, key).unwrap_or(0) << 10;
    within_cgroups(
        Path::new("/sys/fs/cgroup"),
        &read("/proc/self/cgroup"),
        (bytes("MemTotal:"), bytes("MemAvailable:")),
    )
}

fn within_cgroups(root: &Path, memberships: &str, (mut total, mut free): (u64, u64)) -> (u64, u64) {
    for (controller, group) in memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        let [limit, usage, reclaimable] = match controller {
            "" => ["memory.max", "memory.current", "inactive_file"],
            "memory" => ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
            _ => continue,
        };
        for dir in Path::new(group).ancestors().map(|group| root.join(controller).join(group)) {
            let number = |file| read(dir.join(file)).trim().parse::<u64>().ok();
            let Some(limit) = number(limit).filter(|&limit| limit <= total) else { continue };
            let cache = field(&read(dir.join("memory.stat")), reclaimable).unwrap_or(0);
            total = limit;
            free = free.min(limit.saturating_sub(number(usage).unwrap_or(0).saturating_sub(cache)));
        }
    }
    (total, free)
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_cpus_count_and_a_run_queue_shows_past_them() {
        let mut cpus = CpuSet::new();
        cpus.set(1);
        let share = |cpu1: &str| {
            let stat = format!("cpu  9 9 9 9\ncpu0 100 0 0 0 0 0 0 0 7 7\ncpu1 {cpu1}\nprocs_running 7\n");
            busy_share(&CpuTimes::default(), &cpu_times(&stat, &cpus), 1)
        };
        assert_eq!(share("20 0 5 70 5 0 0 0 0 0"), 0.25);
        assert_eq!(share("90 0 10 0 0 0 0 0 0 0"), 3.0);
    }

    #[test]
    fn the_jobs_memory_limit_counts_in_both_cgroup_versions() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/step/memory.max", "max\n"),
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "700\n"),
            ("job/memory.stat", "active_file 1\ninactive_file 100\n"),
            ("memory/job/memory.limit_in_bytes", "500\n"),
            ("memory/job/memory.usage_in_bytes", "450\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let within = |memberships| within_cgroups(root.path(), memberships, (9000, 8000));
        assert_eq!(within("0::/job/step\n"), (1000, 400));
        assert_eq!(within("5:cpu:/x\n4:memory:/job\n"), (500, 50));
        assert_eq!(within("0::/\n"), (9000, 8000));
    }
}
