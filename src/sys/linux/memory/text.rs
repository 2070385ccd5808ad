//! Reads the kernel's small text files into buffers on the stack.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

use crate::handler::text::Text;

/// Holds `memory.stat`, `meminfo` and `status`.
pub(super) type Buffer = [u8; 4096];

/// A path that needs no heap. One that grew too long opens nothing.
#[derive(Clone, Copy)]
pub(super) struct FixedPath(Text<1000>);

impl PartialEq for FixedPath {
    fn eq(&self, other: &Self) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl FixedPath {
    pub fn new(start: impl AsRef<[u8]>) -> Self {
        Self(Text::of(start.as_ref()))
    }

    pub fn with(mut self, more: impl AsRef<[u8]>) -> Self {
        self.0.push(more.as_ref());
        self
    }

    pub fn with_number(mut self, number: u32) -> Self {
        self.0.print(format_args!("{number}"));
        self
    }

    /// Appends a field of `mountinfo`, where a space is written `\040`.
    pub fn with_unescaped(mut self, mut field: &[u8]) -> Self {
        loop {
            let (byte, rest) = match field {
                [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                    ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
                }
                [byte, rest @ ..] => (*byte, rest),
                [] => return self,
            };
            self.0.push(&[byte]);
            field = rest;
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub fn is_whole(&self) -> bool {
        self.0.room() > 0
    }

    pub fn open(&self, flags: OFlag) -> Option<File> {
        let path = Some(self.0.as_c_str()).filter(|_| self.is_whole())?;
        let opened = nix::fcntl::open(path, flags | OFlag::O_CLOEXEC, Mode::empty());
        opened.ok().map(File::from)
    }

    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let length = self.open(OFlag::O_RDONLY)?.read_at(buffer, 0).ok()?;
        buffer.get(..length)
    }

    /// The number that the file holds. `None` for `max`, too.
    pub fn number(&self) -> Option<u64> {
        number(self.read(&mut [0; 32])?)
    }

    /// The first line that `pick` accepts, in a file of any size. Lines over 4 KiB are passed over.
    pub fn find_line<T>(&self, mut pick: impl FnMut(&[u8]) -> Option<T>) -> Option<T> {
        let mut file = self.open(OFlag::O_RDONLY)?;
        let mut buffer: Buffer = [0; 4096];
        let (mut held, mut overlong) = (0, false);
        loop {
            let end = held + file.read(&mut buffer[held..]).ok().filter(|&count| count > 0)?;
            let mut start = 0;
            while let Some(length) = buffer[start..end].iter().position(|&byte| byte == b'\n') {
                if !std::mem::take(&mut overlong)
                    && let Some(found) = pick(&buffer[start..start + length])
                {
                    return Some(found);
                }
                start += length + 1;
            }
            buffer.copy_within(start..end, 0);
            held = end - start;
            if held == buffer.len() {
                (held, overlong) = (0, true);
            }
        }
    }
}

pub(super) fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// The first word of `text`, if it is a number.
pub(super) fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(words(text).next()?).ok()?.parse().ok()
}

/// The value on the line `name 12` or `name: 12 kB`, in bytes.
pub(super) fn field(text: &[u8], name: &str) -> Option<u64> {
    text.split(|&byte| byte == b'\n').find_map(|line| {
        let [b':' | b' ', value @ ..] = line.strip_prefix(name.as_bytes())? else {
            return None;
        };
        Some(number(value)?.saturating_mul(if value.ends_with(b"kB") { 1024 } else { 1 }))
    })
}

/// The sum of those [fields](field) that `text` has.
pub(super) fn sum(text: &[u8], names: &[&str]) -> u64 {
    names.iter().filter_map(|name| field(text, name)).fold(0, u64::saturating_add)
}
