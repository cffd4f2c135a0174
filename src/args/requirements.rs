//! Reads what a task requires of a node, from flags or from JSON.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use ifs_proto::tasks::{self, Resources};
use scheduler_hook::Task;
use serde::Deserialize;
use serde::de::{self, Deserializer, Visitor};
use serde_json::value::RawValue;

const MAX_SECONDS: f64 = 1e9;

/// The flags that `place` and `exec` share.
#[derive(Default, clap::Args)]
pub struct Requirements {
    /// Use only nodes with this: memory=SIZE (free), cores=N (which the task then occupies) or label=LABEL
    #[arg(long, value_name = "WHAT")]
    require: Vec<Requirement>,
    /// How long the task computes, to weigh waiting against fetching [default: 1]
    #[arg(long, value_name = "N", value_parser = seconds_flag, allow_negative_numbers = true)]
    seconds: Option<Duration>,
}

impl Requirements {
    pub fn is_given(&self) -> bool {
        !self.require.is_empty() || self.seconds.is_some()
    }

    pub fn seconds(&self) -> f64 {
        self.seconds.map_or(1.0, |seconds| seconds.as_secs_f64())
    }

    /// In the form that a daemon takes.
    pub fn with_reserved(&self, reserved: Resources) -> tasks::Requirements {
        let mut all = tasks::Requirements { reserved, ..Default::default() };
        for required in &self.require {
            match required {
                Requirement::Memory(bytes) => all.min_free_bytes = all.min_free_bytes.max(*bytes),
                Requirement::MemoryShare(share) => all.min_free_share = all.min_free_share.max(*share),
                Requirement::Cores(cores) => all.min_cores = all.min_cores.max(*cores),
                Requirement::Label(label) => all.labels.push(label.clone()),
            }
        }
        all
    }

    pub fn task(&self, inputs: impl IntoIterator<Item = PathBuf>) -> Task {
        let task = self.require.iter().fold(Task::new(inputs), |task, required| required.added_to(task));
        self.seconds.into_iter().fold(task, Task::duration)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
enum Requirement {
    Memory(u64),
    MemoryShare(f64),
    Cores(u32),
    Label(String),
}

impl Requirement {
    fn added_to(&self, task: Task) -> Task {
        match self {
            Self::Memory(bytes) => task.require_free_memory(*bytes),
            Self::MemoryShare(share) => task.require_free_memory_share(*share),
            Self::Cores(cores) => task.require_cores(*cores),
            Self::Label(label) => task.require_label(label),
        }
    }
}

impl FromStr for Requirement {
    type Err = String;

    /// Any other word is a label, so that `--label gpu` and `--label rack=4` are asked for as they were given.
    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').unwrap_or((text, ""));
        let value = value.trim();
        let parsed = match key.trim_end_matches('>').trim() {
            "memory" | "mem" => match value.strip_suffix('%') {
                Some(percent) => percent
                    .parse()
                    .ok()
                    .filter(|percent| (0.0..=100.0).contains(percent))
                    .map(|percent: f64| Self::MemoryShare(percent / 100.0)),
                None => value.parse().ok().map(|size: bytesize::ByteSize| Self::Memory(size.0)),
            },
            "cores" => value.parse().ok().map(Self::Cores),
            "label" | "" => (!value.is_empty()).then(|| Self::Label(value.into())),
            _ => Some(Self::Label(text.trim().into())),
        };
        parsed.ok_or_else(|| format!("{text:?} is not like memory=8GiB, memory=25%, cores=4 or label=gpu"))
    }
}

impl TryFrom<String> for Requirement {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

fn seconds_flag(text: &str) -> Result<Duration, String> {
    Seconds::try_from(text.parse().unwrap_or(f64::NAN)).map(|seconds| seconds.0)
}

#[derive(Deserialize)]
#[serde(try_from = "f64")]
struct Seconds(Duration);

impl TryFrom<f64> for Seconds {
    type Error = String;

    fn try_from(seconds: f64) -> Result<Self, String> {
        let duration = (0.0..=MAX_SECONDS).contains(&seconds).then(|| Duration::from_secs_f64(seconds.abs()));
        duration.map(Self).ok_or_else(|| format!("seconds must be a number from 0 to {MAX_SECONDS:e}"))
    }
}

/// One line of a task list. Other keys are the user's own.
#[derive(Deserialize)]
#[serde(expecting = r#"a task like {"id": "a", "inputs": ["file"]}"#)]
pub struct TaskLine {
    /// This may be any JSON, and is given back as it came.
    pub id: Option<Box<RawValue>>,
    pub inputs: Vec<JsonPath>,
    seconds: Option<Seconds>,
    cores: Option<u32>,
    require: Option<Vec<Requirement>>,
    among: Option<Vec<String>>,
}

impl TaskLine {
    /// The flags add their requirements to the line's, and their duration unless the line has one.
    pub fn task(self, requirements: &Requirements) -> Task {
        let task = requirements.task(self.inputs.into_iter().map(|path| path.0));
        let task = self.require.iter().flatten().fold(task, |task, required| required.added_to(task));
        let task = self.seconds.into_iter().fold(task, |task, seconds| task.duration(seconds.0));
        self.among.into_iter().fold(self.cores.into_iter().fold(task, Task::cores), Task::among)
    }
}

/// Bytes that are not UTF-8 may stand raw, or as Python writes them: `\udc80` to `\udcff`.
pub struct JsonPath(pub PathBuf);

impl<'de> Deserialize<'de> for JsonPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Bytes;
        impl Visitor<'_> for Bytes {
            type Value = JsonPath;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a path")
            }

            fn visit_bytes<E: de::Error>(self, mut text: &[u8]) -> Result<JsonPath, E> {
                let mut path = Vec::with_capacity(text.len());
                loop {
                    let (byte, rest) = match text {
                        // serde_json encodes a lone surrogate as if it were a character.
                        [0xed, high @ 0xb2..=0xb3, low, rest @ ..] => ((high & 3) << 6 | (low & 0x3f), rest),
                        [byte, rest @ ..] => (*byte, rest),
                        [] => return Ok(JsonPath(OsString::from_vec(path).into())),
                    };
                    path.push(byte);
                    text = rest;
                }
            }
        }
        deserializer.deserialize_bytes(Bytes)
    }
}

/// Gives serde_json's message without its position, which counts from the start of one line and not of the file.
pub fn complaint(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause).to_owned()
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn requirements_read_as_users_type_them() {
        let read = |text: &str| text.parse::<Requirement>().ok();
        assert_eq!(read("memory=2GiB"), Some(Requirement::Memory(2 << 30)));
        assert_eq!(read("mem>=25%"), Some(Requirement::MemoryShare(0.25)));
        assert_eq!(read("cores = 4"), Some(Requirement::Cores(4)));
        assert_eq!(read("label=cores=4"), Some(Requirement::Label("cores=4".into())));
        assert_eq!(read("rack=4"), Some(Requirement::Label("rack=4".into())));
        for bad in ["", "cores", "cores=-1", "memory=lots", "memory=101%", "memory=NaN%", "label="] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }

    #[test]
    fn paths_are_bytes() {
        let paths: Vec<JsonPath> = serde_json::from_slice(b"[\"\\udc80\\udcff\\u00e9\", \"\xfe\\n\"]").unwrap();
        assert_eq!(paths[0].0.as_os_str().as_bytes(), b"\x80\xff\xc3\xa9");
        assert_eq!(paths[1].0.as_os_str().as_bytes(), b"\xfe\n");
    }
}
