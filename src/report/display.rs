//! Values as people read them.

use std::fmt::{self, Display, Write};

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
    fn sizes_have_one_decimal_at_most() {
        let sizes = [0, 1023, 1024, 1536, 256 << 20, u64::MAX].map(|size| Bytes(size).to_string());
        assert_eq!(sizes, ["0 B", "1023 B", "1 KiB", "1.5 KiB", "256 MiB", "16 EiB"]);
    }
}
