//! What a caller says about a task.

use std::path::PathBuf;
use std::time::Duration;

/// A task to place: the files that it reads, and what it needs of a node.
///
/// ```
/// use std::time::Duration;
/// use scheduler_hook::Task;
///
/// let task = Task::new(["tiles/07.fits", "calibration"])
///     .duration(Duration::from_secs(90))
///     .require_free_memory(8 << 30)
///     .require_label("gpu");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Task {
    pub(crate) inputs: Vec<PathBuf>,
    pub(crate) duration: Option<Duration>,
    pub(crate) until_finished: bool,
    cores: u32,
    pub(crate) min_cores: u32,
    pub(crate) min_free_bytes: u64,
    pub(crate) min_free_share: f64,
    pub(crate) labels: Vec<String>,
    pub(crate) among: Option<Vec<String>>,
}

impl Task {
    /// Directories count with all that is in them, and symlinks as their targets. Paths that are missing or outside
    /// the pool favour no node.
    pub fn new(inputs: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        let mut inputs: Vec<PathBuf> = inputs.into_iter().map(Into::into).collect();
        inputs.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        inputs.dedup();
        Self { inputs, ..Self::default() }
    }

    /// How long it computes on an idle node. The default is one second.
    pub fn duration(self, duration: Duration) -> Self {
        Self { duration: Some(duration), ..self }
    }

    /// Counts it toward its node's load until [`Placer::finish`](crate::Placer::finish), however long that takes.
    pub fn until_finished(self) -> Self {
        Self { until_finished: true, ..self }
    }

    /// It keeps this many cores busy, or all of a smaller node's. The default is one.
    pub fn cores(self, cores: u32) -> Self {
        Self { cores, ..self }
    }

    /// Like [`cores`](Self::cores), and leaves out the nodes that have fewer.
    pub fn require_cores(self, cores: u32) -> Self {
        Self { min_cores: self.min_cores.max(cores), ..self }
    }

    /// Leaves out the nodes with fewer bytes of memory free.
    pub fn require_free_memory(self, bytes: u64) -> Self {
        Self { min_free_bytes: self.min_free_bytes.max(bytes), ..self }
    }

    /// Leaves out the nodes with less than this share of their memory free, from 0 to 1.
    #[doc(hidden)]
    pub fn require_free_memory_share(self, share: f64) -> Self {
        Self { min_free_share: self.min_free_share.max(share), ..self }
    }

    /// Leaves out the nodes whose daemon was not started with this `--label`.
    pub fn require_label(mut self, label: impl Into<String>) -> Self {
        self.labels.push(label.into());
        self
    }

    /// Leaves out all nodes but these.
    pub fn among(self, nodes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut nodes: Vec<String> = nodes.into_iter().map(Into::into).collect();
        nodes.sort_unstable();
        Self { among: Some(nodes), ..self }
    }

    pub(crate) fn seconds(&self) -> f64 {
        self.duration.map_or(1.0, |duration| duration.as_secs_f64())
    }

    pub(crate) fn busy_cores(&self) -> u32 {
        self.cores.max(self.min_cores).max(1)
    }
}
