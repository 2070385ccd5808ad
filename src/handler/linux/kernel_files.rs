//! Reads the kernel's small text files into buffers on the stack.

use core::ffi::CStr;

use super::os::File;
use crate::base::text::Text;

/// Holds `memory.stat`, `meminfo` and `status`.
pub(crate) type Buffer = [u8; 4096];

/// A path that needs no heap. One that grew too long opens nothing.
#[derive(Clone, Copy)]
pub(crate) struct FixedPath(Text<1000>);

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

    #[inline(never)]
    pub fn with_number(mut self, number: u32) -> Self {
        self.0.print(format_args!("{number}"));
        self
    }

    /// Appends a field of `mountinfo`, where a space is written `\040`.
    pub fn with_unescaped(mut self, mut field: &[u8]) -> Self {
        loop {
            let (byte, rest) = match field {
                [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                    ((a & 7) << 6 | (b & 7) << 3 | (c & 7), rest)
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

    pub fn as_c_str(&self) -> &CStr {
        if self.is_whole() { self.0.as_c_str() } else { c"" }
    }

    #[inline(never)]
    pub fn open(&self, flags: i32) -> Option<File> {
        File::open(libc::AT_FDCWD, self.as_c_str(), flags).ok()
    }

    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let length = self.open(libc::O_RDONLY)?.read(buffer).ok()?;
        buffer.get(..length)
    }

    /// The number that the file holds. `None` for `max`, too.
    pub fn number(&self) -> Option<u64> {
        number(self.read(&mut [0; 32])?)
    }

    /// The first line that `pick` accepts, in a file of any size. Lines over 4 KiB are passed over.
    pub fn find_line<T>(&self, mut pick: impl FnMut(&[u8]) -> Option<T>) -> Option<T> {
        let mut found = None;
        self.read_lines_until(&mut |line| {
            found = pick(line);
            found.is_some()
        });
        found
    }

    #[inline(never)]
    fn read_lines_until(&self, is_last: &mut dyn FnMut(&[u8]) -> bool) -> Option<()> {
        let (file, mut buffer) = (self.open(libc::O_RDONLY)?, [0; 4096]);
        let mut line = Text::<4098>::EMPTY;
        while let Ok(count @ 1..) = file.read(&mut buffer) {
            for piece in buffer.get(..count)?.split_inclusive(|&byte| byte == b'\n') {
                line.push(piece);
                if piece.ends_with(b"\n") {
                    if line.as_bytes().strip_suffix(b"\n").is_some_and(&mut *is_last) {
                        return Some(());
                    }
                    line.truncate(0);
                }
            }
        }
        None
    }
}

/// A file that is read again and again, and so stays open.
#[derive(Default)]
pub(crate) struct OpenFile(Option<File>);

impl OpenFile {
    /// Reads the file from its start, opening it first if need be.
    pub fn read<'a>(
        &mut self,
        path: impl FnOnce() -> FixedPath,
        buffer: &'a mut [u8],
    ) -> Option<&'a [u8]> {
        self.0 = self.0.take().or_else(|| path().open(libc::O_RDONLY));
        let length = self.0.as_ref()?.read_at(buffer, 0).ok()?;
        buffer.get(..length)
    }
}

/// A field of a `stat` file, numbered as in proc(5). The second, the name, may hold any byte.
#[inline(never)]
pub(crate) fn stat_field(stat: &[u8], number: usize) -> Option<&str> {
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_ascii_whitespace().nth(number.checked_sub(3)?)
}

/// The value of a `Name: value` line, as in a `status` file.
#[inline(never)]
pub(crate) fn status_field<'a>(status: &'a [u8], name: &str) -> Option<&'a str> {
    let mut lines = status.split(|&byte| byte == b'\n');
    let value = lines.find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"))?;
    str::from_utf8(value).ok().map(str::trim)
}

pub(crate) fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// The first word of `text`, if it is a number.
#[inline(never)]
pub(crate) fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(words(text).next()?).ok()?.parse().ok()
}

/// The value on the line `name 12` or `name: 12 kB`, in bytes.
#[inline(never)]
pub(crate) fn field(text: &[u8], name: &str) -> Option<u64> {
    text.split(|&byte| byte == b'\n').find_map(|line| {
        let [b':' | b' ', value @ ..] = line.strip_prefix(name.as_bytes())? else {
            return None;
        };
        Some(number(value)?.saturating_mul(if value.ends_with(b"kB") { 1024 } else { 1 }))
    })
}

/// The sum of those [fields](field) that `text` has.
#[inline(never)]
pub(crate) fn sum(text: &[u8], names: &[&str]) -> u64 {
    names.iter().filter_map(|name| field(text, name)).fold(0, u64::saturating_add)
}

/// Does what `close_range` does, where a seccomp filter might kill for that.
pub(crate) fn close_descriptors_from(first: i32) -> Option<()> {
    // This one makes room for the next, should the table be full.
    drop(File(first));
    let open = FixedPath::new("/proc/thread-self/fd").open(libc::O_DIRECTORY)?;
    crate::handler::names::each_entry(&open, |name| {
        drop(number(name).map(|fd| fd as i32).filter(|&fd| fd > first && fd != open.0).map(File));
    });
    Some(())
}
