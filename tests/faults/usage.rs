//! What a daemon takes of its machine, as the kernel tells it, and whether that grows.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::Pid;

const MIB: f64 = (1 << 20) as f64;

pub struct Gauge {
    pub name: &'static str,
    pub read: fn(Pid) -> f64,
    /// How far two readings of a daemon that does not grow may differ.
    noise: f64,
}

pub const GAUGES: [Gauge; 3] = [
    Gauge { name: "Memory, MiB", read: memory_mib, noise: 32.0 },
    // A daemon opens its TCP connections only when it first needs them.
    Gauge { name: "Descriptors", read: descriptors, noise: 6.0 },
    Gauge { name: "Store, MiB", read: store_mib, noise: 24.0 },
];

fn memory_mib(daemon: Pid) -> f64 {
    let status = fs::read_to_string(format!("/proc/{daemon}/status")).unwrap();
    let kib = |key| status.split_whitespace().skip_while(|&word| word != key).nth(1).unwrap().parse::<f64>().unwrap();
    (kib("RssAnon:") + kib("VmSwap:")) / 1024.0
}

fn descriptors(daemon: Pid) -> f64 {
    fs::read_dir(format!("/proc/{daemon}/fd")).unwrap().count() as f64
}

/// The blocks of the store's files, which the daemon keeps open.
pub fn store_mib(daemon: Pid) -> f64 {
    let open = fs::read_dir(format!("/proc/{daemon}/fd")).unwrap().flatten().map(|entry| entry.path());
    let store = open.filter(|link| fs::read_link(link).is_ok_and(|to| to.to_string_lossy().contains("/ifs-store-")));
    let blocks: Vec<_> = store.map(|file| fs::metadata(file).unwrap().blocks()).collect();
    assert!(!blocks.is_empty(), "the daemon has no store open");
    (blocks.iter().sum::<u64>() * 512) as f64 / MIB
}

/// The medians of the second and the last quarter of some readings. The first quarter is for warming up.
pub struct Trend {
    pub early: f64,
    pub late: f64,
    pub grows: bool,
}

impl Gauge {
    pub fn trend(&self, readings: &[f64]) -> Trend {
        let quarter = (readings.len() / 4).max(1);
        let [early, late] = [quarter, readings.len() - quarter].map(|start| {
            let mut sorted = readings[start..][..quarter].to_vec();
            sorted.sort_by(f64::total_cmp);
            sorted[quarter / 2]
        });
        // A median of more readings is steadier, so a longer run is judged more strictly.
        Trend { early, late, grows: late - early > self.noise / (quarter as f64).sqrt() }
    }
}

#[test]
fn a_slow_leak_is_growth_but_warming_up_and_spikes_are_not() {
    let grows = |mib: fn(u32) -> u32| GAUGES[0].trend(&Vec::from_iter((0..60).map(mib).map(f64::from))).grows;
    assert!(grows(|round| 40 + round / 3));
    assert!(!grows(|round| 4 * round.min(15)));
    assert!(!grows(|round| if round > 55 { 200 } else { 40 }));
}
