//! Values as people type them. Text arrives trimmed and in lower case; an error says what was expected.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::base::Check;

pub(super) fn switch(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("one of 1, true, yes, on, 0, false, no, off"),
    }
}

pub(super) fn check(text: &str) -> Result<Check, &'static str> {
    match (text, switch(text)) {
        ("sample", _) => Ok(Check::Sample),
        (_, Ok(true)) => Ok(Check::On),
        (_, Ok(false)) => Ok(Check::Off),
        _ => Err("one of on, sample, off"),
    }
}

pub(super) fn count(text: &str) -> Result<usize, &'static str> {
    text.parse().map_err(|_| "a whole number")
}

/// Every unit is a power of 1024, as in cgroup files and `docker run --memory`.
pub(super) fn size(text: &str) -> Result<u64, &'static str> {
    const EXPECTED: &str = "a size such as 4G, 512 MiB or 1.5gb";
    let (number, unit) = number_and_unit(text).ok_or(EXPECTED)?;
    let shift = match unit {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(EXPECTED),
    };
    let bytes = number * (1u64 << shift) as f64;
    (bytes < u64::MAX as f64).then_some(bytes as u64).ok_or(EXPECTED)
}

/// `off` lets an operator lift a limit that was set in code.
pub(super) fn limit(text: &str) -> Result<Option<u64>, &'static str> {
    match text {
        "off" | "none" => Ok(None),
        _ => size(text).map(Some).or(Err("a size such as 4G, 512 MiB or 1.5gb, or off")),
    }
}

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    const EXPECTED: &str = "a time such as 10, 2.5s, 500ms or 1min";
    let (number, unit) = number_and_unit(text).ok_or(EXPECTED)?;
    let seconds = match unit {
        "ms" => number / 1000.0,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => number,
        "m" | "min" | "mins" | "minute" | "minutes" => number * 60.0,
        "h" | "hour" | "hours" => number * 3600.0,
        _ => return Err(EXPECTED),
    };
    Duration::try_from_secs_f64(seconds).map_err(|_| EXPECTED)
}

pub(super) fn time_limit(text: &str) -> Result<Option<Duration>, &'static str> {
    if text == "none" || switch(text) == Ok(false) {
        return Ok(None);
    }
    let limit = duration(text).or(Err("a time such as 30s, 500ms or 2min, or off"))?;
    Ok(Some(limit).filter(|limit| !limit.is_zero()))
}

/// `None` for a blank value. Spaces and a carriage return around the path are not part of it.
pub(crate) fn path(value: OsString) -> Option<PathBuf> {
    let trimmed = value.as_encoded_bytes().trim_ascii();
    // SAFETY: only ASCII was cut, and only from the ends, which keeps the encoding valid.
    let trimmed = unsafe { std::ffi::OsStr::from_encoded_bytes_unchecked(trimmed) };
    (!trimmed.is_empty()).then(|| trimmed.into())
}

fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = text.strip_suffix(unit)?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    // `f64`'s own parser would add 20 KB to the library.
    let digits: u64 = [whole, fraction].concat().parse().ok()?;
    let scale = 10u64.checked_pow(fraction.len().try_into().ok()?)?;
    Some((digits as f64 / scale as f64, unit.trim_start()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["4g", "4gb", "4 gib", "4096m", "4gi", "4294967296"] {
            assert_eq!(size(text), Ok(4 << 30), "{text}");
        }
        assert_eq!(size("1.5k"), Ok(1536));
        assert_eq!((size(".5k"), size("2.k")), (Ok(512), Ok(2048)));
        for text in ["g", ".", "-1g", "4 gigs", "1e9", "1.2.3m", "4g4", "99999999999t", "nan"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_default_to_seconds() {
        assert_eq!(duration("3"), Ok(Duration::from_secs(3)));
        assert_eq!(duration("250 ms"), Ok(Duration::from_millis(250)));
        assert_eq!(duration("1h"), Ok(Duration::from_secs(3600)));
        assert!(duration("soon").is_err());
    }

    #[test]
    fn a_time_limit_can_be_lifted() {
        assert_eq!(time_limit("1"), Ok(Some(Duration::from_secs(1))));
        assert_eq!(["off", "none", "0", "0s"].map(time_limit), [Ok(None); 4]);
        assert!(time_limit("on").is_err());
    }

    #[test]
    fn a_path_loses_the_line_ending_of_an_env_file() {
        assert_eq!(path(" /var/my crashes\r".into()), Some("/var/my crashes".into()));
        assert_eq!(path(" ".into()), None);
    }
}
