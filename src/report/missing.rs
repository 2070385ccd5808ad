//! What a report lacks, and why.
//!
//! `report.json` has each entry as a sentence in `missing`. Those that a program acts on are also in
//! `missing_details`, so that nothing has to take a sentence apart.

use std::fmt::{self, Display};

#[cfg(any(test, feature = "cli"))]
use serde::{Deserialize, Deserializer};
use serde::{Serialize, Serializer};

use super::Report;

const LINES: &str = "files, lines and inlined calls: the reporter did not finish reading debug info; \
    `lastgasp show` adds them";

#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Missing {
    Symbols(SymbolGap),
    /// Every file and line: the report was written before any debug info was read.
    Lines,
    /// The walk of the crashed thread's stack, or of so many `other_threads`, ended early.
    OuterFrames {
        other_threads: Option<usize>,
        why: String,
    },
    /// Threads could not be listed or stopped.
    OtherThreads {
        text: String,
    },
    HeapProfile {
        text: String,
    },
    /// A loaded library's file was written over, which replaced its pages in memory too.
    OverwrittenLibrary {
        path: String,
    },
    /// Only people read it.
    Other {
        text: String,
    },
}

/// What some modules' symbols did not give, for one reason.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
pub(crate) struct SymbolGap {
    /// Such as "names and lines".
    pub what: String,
    pub modules: Vec<String>,
    /// How many modules there are beyond those that are named.
    pub more_modules: usize,
    /// The cause, and how to get more.
    pub why: String,
    /// A file was found and not used, as when it is from another build.
    pub refused_file: bool,
}

impl Missing {
    /// Every text in it that may hold a path from the process.
    pub fn texts_mut(&mut self) -> Vec<&mut String> {
        match self {
            Self::Symbols(gap) => gap.modules.iter_mut().chain([&mut gap.why]).collect(),
            Self::Lines => Vec::new(),
            Self::OuterFrames { why: text, .. }
            | Self::OtherThreads { text }
            | Self::HeapProfile { text }
            | Self::OverwrittenLibrary { path: text }
            | Self::Other { text } => vec![text],
        }
    }

    /// Reads an entry of a report that has no `missing_details`, by the wording of version 0.1.0.
    #[cfg(any(test, feature = "cli"))]
    fn from_old_sentence(text: &str) -> Option<Self> {
        let (subject, why) = text.split_once(": ")?;
        let why = why.to_owned();
        let symbols = subject.split_once(" in ").filter(|(what, _)| {
            ["names and lines", "lines", "some lines", "inlined calls"].contains(what)
        });
        Some(if let Some((what, modules)) = symbols {
            let mut modules: Vec<_> = modules.split(", ").map(str::to_owned).collect();
            let more = modules.last()?.strip_suffix(" more").and_then(|count| count.parse().ok());
            modules.pop_if(|_| more.is_some());
            let refused_file = why.contains(" was not used, because ");
            let (what, more_modules) = (what.to_owned(), more.unwrap_or(0));
            Self::Symbols(SymbolGap { what, modules, more_modules, why, refused_file })
        } else if text == LINES {
            Self::Lines
        } else if subject == "the outer frames of the crashed thread" {
            Self::OuterFrames { other_threads: None, why }
        } else if let Some(count) = subject.strip_prefix("the outer frames of other threads (") {
            Self::OuterFrames { other_threads: Some(count.strip_suffix(')')?.parse().ok()?), why }
        } else if subject == "other threads" || subject.starts_with("the stacks of other threads") {
            Self::OtherThreads { text: text.to_owned() }
        } else if subject.contains("heap profile") {
            Self::HeapProfile { text: text.to_owned() }
        } else {
            return None;
        })
    }
}

impl Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbols(SymbolGap { what, modules, more_modules, why, .. }) => {
                let more = (*more_modules > 0).then(|| format!("{more_modules} more"));
                let modules: Vec<_> = modules.iter().cloned().chain(more).collect();
                write!(f, "{what} in {}: {why}", modules.join(", "))
            }
            Self::Lines => f.write_str(LINES),
            Self::OverwrittenLibrary { path } => write!(
                f,
                "names in {path}: it is not as the loader left it, as when its file is overwritten in place"
            ),
            Self::OuterFrames { other_threads: None, why } => {
                write!(f, "the outer frames of the crashed thread: {why}")
            }
            Self::OuterFrames { other_threads: Some(count), why } => {
                write!(f, "the outer frames of other threads ({count}): {why}")
            }
            Self::OtherThreads { text } | Self::HeapProfile { text } | Self::Other { text } => {
                f.write_str(text)
            }
        }
    }
}

impl<T: Into<String>> From<T> for Missing {
    fn from(text: T) -> Self {
        Self::Other { text: text.into() }
    }
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct WithDetails<'a> {
            #[serde(flatten, with = "Report")]
            report: &'a Report,
            missing_details: Vec<&'a Missing>,
        }
        let details = self.missing.iter().filter(|entry| !matches!(entry, Missing::Other { .. }));
        WithDetails { report: self, missing_details: details.collect() }.serialize(out)
    }
}

/// The sentences always stay as they were stored. A detail counts only if it gives one of them.
#[cfg(any(test, feature = "cli"))]
impl<'de> Deserialize<'de> for Report {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut report = Report::deserialize(input)?;
        let details: Vec<Missing> = match report.missing_details.take() {
            // A later version may have kinds that this one does not know.
            Some(details) => details.into_iter().flat_map(serde_json::from_value).collect(),
            None => (report.missing.iter())
                .filter_map(|entry| Missing::from_old_sentence(&entry.to_string()))
                .collect(),
        };
        let details: std::collections::BTreeMap<_, _> =
            details.iter().map(|it| (it.to_string(), it)).collect();
        for entry in &mut report.missing {
            if let Some(&detail) = details.get(&entry.to_string()) {
                *entry = detail.clone();
            }
        }
        Ok(report)
    }
}

/// The field `missing` of `report.json`.
pub(super) mod sentences {
    use super::*;

    pub fn serialize<S: Serializer>(entries: &[Missing], out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(entries.iter().map(Missing::to_string))
    }

    #[cfg(any(test, feature = "cli"))]
    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Missing>, D::Error> {
        Ok(Vec::<String>::deserialize(input)?.into_iter().map(Missing::from).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(mut fields: Value) -> Report {
        let required =
            json!({ "format": 1, "kind": "abort", "message": "", "signature": "", "threads": [] });
        fields.as_object_mut().unwrap().extend(required.as_object().unwrap().clone());
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn old_sentences_and_new_details_give_the_same_entries() {
        let rows = [
            json!(["lines in a.so, b.so, 3 more: /d/a.so was not used, because it: differs", {
                "kind": "symbols", "what": "lines", "modules": ["a.so", "b.so"], "more_modules": 3,
                "why": "/d/a.so was not used, because it: differs", "refused_file": true }]),
            json!([LINES, { "kind": "lines" }]),
            json!(["the outer frames of the crashed thread: no table",
                { "kind": "outer_frames", "other_threads": null, "why": "no table" }]),
            json!(["the outer frames of other threads (2): no table",
                { "kind": "outer_frames", "other_threads": 2, "why": "no table" }]),
            json!(["other threads: no", { "kind": "other_threads", "text": "other threads: no" }]),
            json!(["the heap profile: no", { "kind": "heap_profile", "text": "the heap profile: no" }]),
        ];
        for row in rows {
            let old = json!({ "missing": [row[0], "anything else"] });
            let new = json!({ "missing": old["missing"], "missing_details": [row[1]] });
            let written = serde_json::to_value(read(old.clone())).unwrap();
            assert_eq!(written["missing"], new["missing"]);
            assert_eq!(written["missing_details"], new["missing_details"]);
            assert_eq!(read(new), read(old));
        }
    }

    #[test]
    fn a_detail_of_an_unknown_kind_leaves_its_sentence() {
        let stored = json!({ "missing": [LINES], "missing_details": [{ "kind": "later" }] });
        assert_eq!(read(stored).missing, [Missing::from(LINES)]);
    }
}
