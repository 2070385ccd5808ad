//! Bytes in a fixed buffer, in place of `String` and `Vec`.

use core::ffi::CStr;
use core::fmt::{self, Write};

use super::{Address, Memory};

/// Up to `N - 1` bytes, always followed by a NUL. What does not fit is dropped. All zeros is empty.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Text<const N: usize> {
    len: usize,
    bytes: [u8; N],
}

impl<const N: usize> Text<N> {
    pub const EMPTY: Self = Self { len: 0, bytes: [0; N] };

    #[inline(never)]
    pub fn of(bytes: &[u8]) -> Self {
        let mut text = Self::EMPTY;
        text.push(bytes);
        text
    }

    /// The C string at `address`, or as much of it as fits.
    #[inline(never)]
    pub fn read(memory: &dyn Memory, address: Address) -> Self {
        let mut text = Self::EMPTY;
        text.fill(usize::MAX, |room| memory.read_string(address, room));
        text
    }

    #[inline(never)]
    pub fn formatted(arguments: fmt::Arguments<'_>) -> Self {
        let mut text = Self::EMPTY;
        text.print(arguments);
        text
    }

    #[inline(never)]
    pub fn print(&mut self, arguments: fmt::Arguments<'_>) {
        self.write_fmt(arguments).ok();
    }

    #[inline(never)]
    pub fn push(&mut self, bytes: &[u8]) {
        self.fill(bytes.len(), |room| copy(room, bytes));
    }

    /// Offers up to `limit` bytes of room to `write`, which returns how many it used.
    pub fn fill(&mut self, limit: usize, write: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let end = self.len.saturating_add(limit.min(self.room()));
        let room = self.bytes.get_mut(self.len..end).unwrap_or_default();
        let used = write(room).min(room.len());
        self.end_at(self.len.saturating_add(used));
        used
    }

    pub fn truncate(&mut self, len: usize) {
        self.end_at(len.min(self.len));
    }

    pub fn room(&self) -> usize {
        N.saturating_sub(1).saturating_sub(self.len)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }

    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        self.bytes.get_mut(..self.len).unwrap_or_default()
    }

    #[inline(never)]
    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }

    fn end_at(&mut self, len: usize) {
        self.len = len;
        if let Some(terminator) = self.bytes.get_mut(len) {
            *terminator = 0;
        }
    }
}

impl<const N: usize> Write for Text<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.push(text.as_bytes());
        Ok(())
    }
}

impl<const N: usize> fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_lossy(self.as_bytes(), f)
    }
}

#[inline(never)]
fn write_lossy(bytes: &[u8], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    characters(bytes).try_for_each(|character| f.write_char(character))
}

/// Copies as much of `from` as fits, and returns how much that was.
#[inline]
pub(crate) fn copy(to: &mut [u8], from: &[u8]) -> usize {
    let count = to.len().min(from.len());
    if let (Some(to), Some(from)) = (to.get_mut(..count), from.get(..count)) {
        to.copy_from_slice(from);
    }
    count
}

/// Decodes UTF-8, with U+FFFD for what is not.
pub(crate) fn characters(bytes: &[u8]) -> impl Iterator<Item = char> {
    bytes.utf8_chunks().flat_map(|chunk| {
        let invalid = (!chunk.invalid().is_empty()).then_some(char::REPLACEMENT_CHARACTER);
        chunk.valid().chars().chain(invalid)
    })
}

/// Untrusted bytes with control characters escaped, fit for a terminal.
pub(crate) struct Plain<'a>(pub &'a [u8]);

impl fmt::Display for Plain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        characters(self.0).try_for_each(|character| match character.is_control() {
            true => write!(f, "{}", character.escape_default()),
            false => f.write_char(character),
        })
    }
}

/// Untrusted bytes as a JSON string, quotes included.
pub(crate) struct Quoted<'a>(pub &'a [u8]);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for character in characters(self.0) {
            match character.is_control() || matches!(character, '"' | '\\') {
                true => write!(f, "\\u{:04x}", u32::from(character))?,
                false => f.write_char(character)?,
            }
        }
        f.write_char('"')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_does_not_fit_is_dropped() {
        let mut text = Text::<6>::of(b"abc");
        text.print(format_args!("{}", 12345));
        assert_eq!(text.as_c_str(), c"abc12");
    }

    #[test]
    fn any_bytes_make_a_json_string() {
        let quoted = Quoted(b"a\"\\\n\x1b\xff").to_string();
        assert_eq!(serde_json::from_str::<String>(&quoted).unwrap(), "a\"\\\n\x1b\u{fffd}");
    }
}
