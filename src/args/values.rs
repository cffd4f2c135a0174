//! Parses the values that flags take: paths, sizes, durations and names.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::builder::{PathBufValueParser, TypedValueParser, ValueParser};
use ifs_launch::settings::{AbsolutePath, Interval, MIN_TIER_BYTES, Replicas, Size};
use ifs_proto::limits::MAX_REPLICAS;

/// This limit keeps all arithmetic on times far from overflow.
const MAX_DURATION: Duration = Duration::from_secs(1000 * 366 * 86_400);
const MAX_DELAY: Duration = Duration::from_secs(366 * 86_400);
const MAX_NAME_BYTES: usize = 255;

pub fn absolute_path() -> ValueParser {
    PathBufValueParser::new().try_map(AbsolutePath::new).into()
}

/// Reads the folder of a tier, and refuses a size that was meant for `size_flag`.
pub fn tier_dir(size_flag: &'static str) -> ValueParser {
    let read = move |dir: PathBuf| {
        let name = dir.to_str().unwrap_or_default().trim();
        let is_size = name.trim_end_matches('%').parse::<bytesize::ByteSize>().is_ok();
        // Sites name a job's scratch folder by its number.
        if is_size && !(name.parse::<u64>().is_ok() && dir.is_dir()) {
            return Err(format!("this flag takes a folder; give the size as {size_flag} {name}, or write ./{name}"));
        }
        AbsolutePath::new(dir).map_err(|error| error.to_string())
    };
    PathBufValueParser::new().try_map(read).into()
}

/// Reads `50000-50100`, `50000:50100` as iptables writes it, or one port.
pub fn ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let port = |text: &str| text.trim().parse::<u16>().ok().filter(|&port| port >= 1024);
    let range = port(first).zip(port(last)).map(|(first, last)| first..=last).filter(|range| !range.is_empty());
    range.ok_or("ports read as 50000-50100, and go from 1024 to 65535")
}

/// Reads a size such as `512MiB`, `2G` or `25%`.
pub fn size(text: &str) -> Result<Size, &'static str> {
    if let Some(number) = text.trim().strip_suffix('%') {
        let percent = number.trim().parse().ok().filter(|&percent| percent > 0.0 && percent <= 100.0);
        return percent.map(Size::Percent).ok_or("a share is above 0% and at most 100%");
    }
    if text.contains('/') {
        return Err("this flag takes a size, as 512MiB, 2G or 25%; the folder goes to --ram or --ssd");
    }
    let size: bytesize::ByteSize = text.trim().parse().map_err(|_| "sizes read as 512MiB, 2G or 25%")?;
    (MIN_TIER_BYTES..=1 << 50).contains(&size.0).then_some(Size::Bytes(size.0)).ok_or("a tier holds 1MiB to 1PiB")
}

pub fn bytes(text: &str) -> Result<u64, &'static str> {
    text.trim().parse::<bytesize::ByteSize>().map(|size| size.0).map_err(|_| "sizes read as 512MiB or 2G")
}

/// Reads a duration, or `auto`.
pub fn replicas(text: &str) -> Result<Replicas, &'static str> {
    let count = text.parse().ok().filter(|count| (1..=MAX_REPLICAS).contains(count)).map(Replicas::Each);
    count.or((text == "auto").then_some(Replicas::Auto)).ok_or("expected a number in 1..=4, or auto")
}

pub fn interval(text: &str) -> Result<Interval, &'static str> {
    if text == "auto" { Ok(Interval::Auto) } else { duration(text).map(Interval::Every) }
}

/// Reads `90s`, `1h 30m`, or a bare number of seconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let sane = parsed.filter(|span| !span.is_zero() && *span <= MAX_DURATION);
    sane.ok_or("durations are above zero, and read as 90s, 10m or 2h")
}

/// Reads a duration that may be zero, and that is short enough to count in nanoseconds.
pub fn delay(text: &str) -> Result<Duration, &'static str> {
    let is_zero = humantime::parse_duration(text.trim()).is_ok_and(|span| span.is_zero());
    let parsed = if is_zero { Some(Duration::ZERO) } else { duration(text).ok() };
    parsed.filter(|span| *span <= MAX_DELAY).ok_or("a delay is from 0 to a year, and reads as 90s, 10m or 2h")
}

/// Reads a moment or a duration, and gives the time left until then.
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
        assert_eq!(size("512MiB"), Ok(Size::Bytes(512 << 20)));
        assert_eq!(size("2G"), Ok(Size::Bytes(2_000_000_000)));
        assert_eq!(size(" 25 %").unwrap().bytes_of(400), 100);
        for wrong in ["", "0", "-1G", "lots", "0%", "101%", "NaN%", "99999999EiB"] {
            assert!(size(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn port_ranges() {
        assert_eq!(
            ["2000-2001", " 2000 : 2001\r", "2000"].map(ports),
            [Ok(2000..=2001), Ok(2000..=2001), Ok(2000..=2000)]
        );
        for wrong in ["", "0", "80", "2001-2000", "2000-", "-2000", "2000-65536", "2000,2001", "2000-2001-2002"] {
            assert!(ports(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn durations() {
        assert_eq!(duration("1h 30m"), Ok(Duration::from_secs(5400)));
        assert_eq!(duration("0.5"), Ok(Duration::from_millis(500)));
        for wrong in ["", "0", "0s", "-1", "inf", "NaN", "1e18", "soon"] {
            assert!(duration(wrong).is_err(), "{wrong}");
        }
        assert_eq!(["0", "0s", "2"].map(delay), [0, 0, 2].map(|seconds| Ok(Duration::from_secs(seconds))));
        assert!(delay("-1").is_err() && delay("2years").is_err());
        assert_eq!(deadline("2001-01-01T00:00:00Z"), Err("that time has passed"));
        assert!(deadline("2999-01-01 00:00:00").unwrap() > Duration::from_secs(1 << 30));
    }
}
