//! Reads a report's JSON, which may be cut off, huge, someone else's or of a later format.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Context, Result, input};
use crate::base::report::FORMAT;
use crate::report::{Bytes, Report, shortened};

const LARGEST_JSON: u64 = 128 << 20;
/// A frame takes 200 bytes in memory, and may take three in a file.
const MOST_OBJECTS: usize = 1_000_000;

/// Whether a file that starts with these bytes may be a report.
pub(super) fn is_object(start: &[u8]) -> bool {
    without_byte_order_mark(start).trim_ascii_start().starts_with(b"{")
}

/// Some editors add one on saving.
fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

pub(super) fn read(path: &Path) -> Result<Report> {
    parse_report(&input::read(path, LARGEST_JSON).about(path)?).about(path)
}

pub(super) fn parse_report(json: &[u8]) -> Result<Report, String> {
    parse(json, |report: &Report| report.format)
}

/// Parses a report, or the evidence that holds one as `facts`.
pub(super) fn parse<T: DeserializeOwned>(json: &[u8], format: fn(&T) -> u32) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Versioned {
        format: Option<u64>,
        facts: Option<Box<Versioned>>,
    }
    if json.len() as u64 > LARGEST_JSON
        || json.iter().filter(|&&byte| byte == b'{').count() > MOST_OBJECTS
    {
        let size = Bytes(LARGEST_JSON);
        return Err(format!(
            "the report is too large: the limits are {size} and {MOST_OBJECTS} objects"
        ));
    }
    let json = without_byte_order_mark(json);
    let parsed = serde_json::from_slice(json);
    // A later format may not parse as this one, and is then no damaged report.
    let version = parsed.as_ref().map(|parsed| Some(format(parsed).into())).unwrap_or_else(|_| {
        let outer: Versioned = serde_json::from_slice(json).ok()?;
        outer.format.or_else(|| outer.facts?.format)
    });
    match (parsed, version) {
        (_, Some(version)) if version > FORMAT.into() => Err(format!(
            "the report has format {version}, and lastgasp {} reads up to format {FORMAT}; \
             upgrade with `cargo install lastgasp --features cli`",
            env!("CARGO_PKG_VERSION")
        )),
        (Err(error), _) if error.is_eof() => {
            Err(format!("the report is cut off after {} bytes", json.len()))
        }
        (Err(error), version) => {
            let what = version.map_or("not a lastgasp report", |_| "the report is damaged");
            Err(format!("{what}: {}", shortened(&error.to_string(), 300)))
        }
        (Ok(parsed), _) => Ok(parsed),
    }
}
