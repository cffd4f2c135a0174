//! The values that flags take: paths, sizes, durations and names.

use std::ffi::OsString;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use clap::builder::{PathBufValueParser, TypedValueParser, ValueParser, ValueParserFactory};
use serde::{Deserialize, Serialize};

pub const MIN_TIER_BYTES: u64 = 1 << 20;
/// Keeps all arithmetic on times far from overflow.
const MAX_DURATION: Duration = Duration::from_secs(1000 * 366 * 86_400);
const MAX_NAME_BYTES: usize = 255;

/// Means the same in any working directory, and unlike `PathBuf` serialises when it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AbsolutePath(OsString);

impl AbsolutePath {
    pub fn new(path: impl AsRef<Path>) -> std::io::Result<Self> {
        Ok(Self(std::path::absolute(path)?.into()))
    }
}

impl Deref for AbsolutePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl AsRef<Path> for AbsolutePath {
    fn as_ref(&self) -> &Path {
        self
    }
}

impl ValueParserFactory for AbsolutePath {
    type Parser = ValueParser;

    fn value_parser() -> ValueParser {
        PathBufValueParser::new().try_map(|path: PathBuf| Self::new(path)).into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Size {
    Bytes(u64),
    Percent(f64),
}

impl Size {
    pub fn bytes_of(self, whole: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (whole as f64 * percent / 100.0) as u64,
        }
    }
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(number) = text.trim().strip_suffix('%') {
            let percent = number.trim().parse().ok().filter(|&percent| percent > 0.0 && percent <= 100.0);
            return percent.map(Self::Percent).ok_or("a share is above 0% and at most 100%");
        }
        let size: bytesize::ByteSize = text.trim().parse().map_err(|_| "sizes read as 512MiB, 2G or 25%")?;
        (MIN_TIER_BYTES..=1 << 50).contains(&size.0).then_some(Self::Bytes(size.0)).ok_or("a tier holds 1MiB to 1PiB")
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Interval {
    Auto,
    Every(Duration),
}

impl FromStr for Interval {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "auto" { Ok(Self::Auto) } else { duration(text).map(Self::Every) }
    }
}

/// `90s`, `1h 30m`, or a bare number of seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let sane = parsed.filter(|span| !span.is_zero() && *span <= MAX_DURATION);
    sane.ok_or("durations are above zero, and read as 90s, 10m or 2h")
}

/// The time left until a deadline.
pub fn deadline(text: &str) -> Result<Duration, &'static str> {
    match humantime::parse_rfc3339_weak(text) {
        Ok(moment) => moment.duration_since(SystemTime::now()).map_err(|_| "that time has passed"),
        Err(_) => duration(text).map_err(|_| "a deadline reads as 2h or 2031-05-04T18:00:00Z"),
    }
}

/// Names go into lists, host files and command lines, so they are held to what a host name may be.
pub fn node_name(text: &str) -> Result<String, &'static str> {
    let plain = text.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-:".contains(letter));
    let valid = plain && (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.starts_with(['-', '.']);
    valid
        .then(|| text.into())
        .ok_or("a node's name is up to 255 letters, digits and . _ - :, and starts with neither - nor .")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        assert_eq!("512MiB".parse(), Ok(Size::Bytes(512 << 20)));
        assert_eq!("2G".parse(), Ok(Size::Bytes(2_000_000_000)));
        assert_eq!(" 25 %".parse::<Size>().unwrap().bytes_of(400), 100);
        for wrong in ["", "0", "-1G", "lots", "0%", "101%", "NaN%", "99999999EiB"] {
            assert!(wrong.parse::<Size>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn durations() {
        assert_eq!(duration("1h 30m"), Ok(Duration::from_secs(5400)));
        assert_eq!(duration("0.5"), Ok(Duration::from_millis(500)));
        for wrong in ["", "0", "0s", "-1", "inf", "NaN", "1e18", "soon"] {
            assert!(duration(wrong).is_err(), "{wrong}");
        }
        assert_eq!(deadline("2001-01-01T00:00:00Z"), Err("that time has passed"));
        assert!(deadline("2999-01-01 00:00:00").unwrap() > Duration::from_secs(1 << 30));
    }
}
