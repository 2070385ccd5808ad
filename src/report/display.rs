//! Values as people read them.

use std::fmt::{self, Display, Write};

use super::{Fact, Frame, Language};

/// The function as its language spells it, else module and offset, else the bare address.
#[inline(never)]
pub(crate) fn frame_name(frame: &Frame) -> String {
    match (&frame.function, &frame.module, frame.offset, frame.address) {
        (Some(function), ..) if frame.language == Language::Erlang => {
            as_elixir(function).unwrap_or_else(|| function.clone())
        }
        (Some(function), ..) => function.clone(),
        (None, Some(module), Some(offset), _) => format!("{module}+{offset}"),
        (None, Some(module), None, _) => module.clone(),
        (None, None, _, Some(address)) => address.to_string(),
        (None, None, _, None) => "??".to_owned(),
    }
}

/// A host's fact, with an Elixir module or function as Elixir spells it.
pub(crate) fn fact_value(fact: &Fact) -> String {
    let value = &fact.value;
    as_elixir(value).unwrap_or_else(|| value.strip_prefix("Elixir.").unwrap_or(value).to_owned())
}

/// `Elixir.MyApp.Index:merge/2` as `MyApp.Index.merge/2`.
fn as_elixir(mfa: &str) -> Option<String> {
    let (module, function) = mfa.split_once(':')?;
    let module = module.trim_matches('\'').strip_prefix("Elixir.")?;
    let (function, arity) = function.rsplit_once('/')?;
    let function = function.trim_matches('\'');
    Some(match function.strip_prefix('-').and_then(|name| name.split_once("-fun-")) {
        Some((parent, _)) => format!("anonymous fn/{arity} in {module}.{parent}"),
        None if needs_quotes(function) => format!("{module}.\"{function}\"/{arity}"),
        None => format!("{module}.{function}/{arity}"),
    })
}

/// Neither an identifier nor an operator: a test's title, or a name that the compiler made.
fn needs_quotes(function: &str) -> bool {
    let name = function.strip_suffix(['?', '!']).unwrap_or(function);
    name.contains(|c: char| c.is_ascii_alphanumeric())
        && name.contains(|c: char| c.is_ascii() && !c.is_ascii_alphanumeric() && c != '_')
}

/// `file:line`, without the directories that only say where a compiler or a crate was unpacked.
pub(crate) fn frame_place(frame: &Frame) -> Option<String> {
    let file = frame.file.as_deref()?;
    let unpacked = ["/rustc/", "/registry/src/"].iter().find_map(|root| file.split_once(root));
    let file = unpacked.and_then(|(_, rest)| rest.split_once('/')).map_or(file, |(_, rest)| rest);
    Some(frame.line.map_or_else(|| file.to_owned(), |line| format!("{file}:{line}")))
}

/// The first `limit` characters of `text`, and an ellipsis if there were more.
#[inline(never)]
pub(crate) fn shortened(text: &str, limit: usize) -> String {
    text.char_indices()
        .nth(limit)
        .map_or_else(|| text.to_owned(), |(end, _)| format!("{}...", &text[..end]))
}

/// Such as `1 frame` or `12,345 frames`.
#[inline(never)]
pub(crate) fn counted(count: u64, noun: &str) -> String {
    let mut text = count.to_string();
    for comma in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(comma, ',');
    }
    format!("{text} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A report's time to the second, such as `2026-03-04 05:06:07`.
pub(crate) fn clock(time: &str) -> String {
    time.split(['.', 'Z']).next().unwrap_or_default().replacen('T', " ", 1)
}

/// Text from the crashed process, on one line and with nothing that a terminal would obey.
pub(crate) struct Plain<'a>(pub &'a str);

impl Display for Plain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match is_unprintable(c) {
            true => c.escape_default().fmt(f),
            false => f.write_char(c),
        })
    }
}

/// The same JSON with a final newline, and escapes for the controls that JSON lets stand.
pub(crate) fn terminal_safe_json(json: String) -> String {
    let needs_escape = |c: char| c > '~' && is_unprintable(c);
    // The first test reads many bytes at a time.
    if json.bytes().fold(0, u8::max) <= b'~' || !json.contains(needs_escape) {
        return json + "\n";
    }
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        match needs_escape(c) {
            true => safe += &format!("\\u{:04x}", u32::from(c)),
            false => safe.push(c),
        }
    }
    safe + "\n"
}

/// Controls, the marks that reorder or break a line, and the two characters that XML forbids.
fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// A size, such as `1.5 GiB`.
pub(crate) struct Bytes(pub u64);

impl Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.checked_ilog2().unwrap_or(0) / 10;
        let (unit, size) = (UNITS[power as usize], 1u128 << (10 * power));
        let tenths = ((u128::from(self.0) * 10 + size / 2) / size) as u64;
        f.pad(&match tenths % 10 {
            0 => format!("{} {unit}", tenths / 10),
            tenth => format!("{}.{tenth} {unit}", tenths / 10),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_become_text() {
        let text = Plain("a\x1b[2J\n\u{9b}\u{202e}é\\").to_string();
        assert_eq!(text, r"a\u{1b}[2J\n\u{9b}\u{202e}é\");
    }

    #[test]
    fn elixir_reads_as_elixir() {
        let name = |mfa| frame_name(&crate::report::samples::erlang(mfa, 1));
        assert_eq!(name("Elixir.MyApp.Index:merge/2"), "MyApp.Index.merge/2");
        assert_eq!(name("'Elixir.A':'ok?'/0"), "A.ok?/0");
        assert_eq!(name("Elixir.A:-run/1-fun-0-/2"), "anonymous fn/2 in A.run/1");
        assert_eq!(name("Elixir.ATest:test a: b/c/1"), r#"ATest."test a: b/c"/1"#);
        assert_eq!(name("Elixir.A:-map/2-lists^map/1-0-/2"), r#"A."-map/2-lists^map/1-0-"/2"#);
        assert_eq!([name("Elixir.A:<>/2"), name("Elixir.A:größe/0")], ["A.<>/2", "A.größe/0"]);
        assert_eq!(name("lists:map/2"), "lists:map/2");
    }

    #[test]
    fn counts_are_grouped_in_thousands() {
        let counts = [1, 999, 1000, 1_234_567].map(|count| counted(count, "time"));
        assert_eq!(counts, ["1 time", "999 times", "1,000 times", "1,234,567 times"]);
    }

    #[test]
    fn sizes_have_one_decimal_at_most() {
        let sizes = [0, 1023, 1024, 1536, 256 << 20, u64::MAX].map(|size| Bytes(size).to_string());
        assert_eq!(sizes, ["0 B", "1023 B", "1 KiB", "1.5 KiB", "256 MiB", "16 EiB"]);
    }
}
