//! Keeps the environment and the command line out of reports. Both stages use this.

use super::incident::Landmarks;
use super::text::Text;
use crate::config::Settings;
use crate::process::{Address, Memory};

/// The variables whose values a report keeps, beside `LASTGASP_*`.
const ALLOWED: [&[u8]; 10] = [
    b"LANG",
    b"LC_ALL",
    b"TZ",
    b"LD_PRELOAD",
    b"MALLOC_ARENA_MAX",
    b"MIX_ENV",
    b"RELEASE_NAME",
    b"RELEASE_VSN",
    b"RUST_BACKTRACE",
    b"LEAN_NUM_THREADS",
];
/// Anything shorter would match pointers by chance, and blanking those would break stacks.
const SHORTEST_SECRET: usize = 6;
/// A longer secret is looked for in pieces of this size.
const PIECE: usize = 64;
const LONGEST_STRING: usize = 128 << 10;
const MOST_VARIABLES: u64 = 16_384;

pub(crate) fn is_allowed(name: &[u8]) -> bool {
    name.starts_with(b"LASTGASP_") || ALLOWED.contains(&name)
}

/// Splits `NAME=value`.
pub(crate) fn split_variable(entry: &[u8]) -> Option<(&[u8], &[u8])> {
    let (name, rest) = entry.split_at_checked(entry.iter().position(|&byte| byte == b'=')?)?;
    Some((name, rest.get(1..)?))
}

/// The addresses of the strings of the current environment.
pub(crate) fn variables(
    memory: &dyn Memory,
    landmarks: &Landmarks,
) -> impl Iterator<Item = Address> {
    let table = memory.read_address(landmarks.environment).unwrap_or_default();
    let entry = move |index: u64| memory.read_address(table + index.wrapping_mul(8));
    (0..MOST_VARIABLES).map_while(move |index| entry(index).filter(|string| string.0 != 0))
}

/// The values that must not appear. All zeros is an empty set.
pub(crate) struct Secrets {
    /// Arguments and `NAME=value` entries, each followed by a NUL.
    strings: Text<{ 4 << 20 }>,
    /// An open-addressed table by first bytes: the offset of a piece in `strings` and its length.
    pieces: [(u32, u32); 1 << 16],
    /// The part of `pieces` in use, less one. A small table touches few pages.
    mask: usize,
}

impl Secrets {
    /// Collects both the environment that the process started with and the one it has now.
    pub fn collect(&mut self, memory: &dyn Memory, landmarks: &Landmarks, settings: &Settings) {
        self.strings.truncate(0);
        let (start, end) = landmarks.startup_strings;
        self.strings.fill((end - start) as usize, |room| memory.read_some(start, room));
        self.strings.push(&[0]);
        for string in variables(memory, landmarks).filter(|string| !(start..end).contains(string)) {
            self.strings.fill(LONGEST_STRING, |room| read_string(memory, string, room));
            self.strings.push(&[0]);
        }

        self.mask = (self.strings.len() / 4).clamp(1023, self.pieces.len().wrapping_sub(1));
        self.mask = usize::MAX.wrapping_shr(self.mask.leading_zeros());
        let table = self.pieces.get_mut(..=self.mask).unwrap_or_default();
        table.fill((0, 0));
        let strings = self.strings.as_bytes();
        let pieces = values(strings, settings).flat_map(|value| {
            // The last piece overlaps the one before, so that no tail is too short to look for.
            let tail = value.len().checked_sub(PIECE).and_then(|start| value.get(start..));
            value.chunks(PIECE).chain(tail)
        });
        for piece in pieces.take(self.mask / 2) {
            let Some(home) = bucket(piece) else { continue };
            let offset = (piece.as_ptr() as usize).wrapping_sub(strings.as_ptr() as usize);
            let mut probes = (0..=self.mask).map(|step| home.wrapping_add(step) & self.mask);
            let free = probes.find(|&index| table.get(index).is_some_and(|slot| slot.1 == 0));
            if let Some(slot) = free.and_then(|index| table.get_mut(index)) {
                *slot = (offset as u32, piece.len() as u32);
            }
        }
    }

    /// Overwrites every secret in a copy of memory.
    pub fn blank(&self, bytes: &mut [u8]) {
        self.blank_if(bytes, |_| true);
    }

    /// Overwrites the secrets in a panic's message that look like tokens. Plain words and paths stay, or
    /// an argument such as `server` would blank that word in any message.
    pub fn blank_message(&self, message: &mut [u8]) {
        self.blank_if(message, |secret| {
            !secret.starts_with(b"/") && secret.iter().any(u8::is_ascii_digit)
        });
    }

    fn blank_if(&self, bytes: &mut [u8], wanted: impl Fn(&[u8]) -> bool) {
        // Blanking trails the search, so that overlapping secrets are all found.
        let mut secret_until = 0;
        for at in 0..bytes.len() {
            let rest = bytes.get_mut(at..).unwrap_or_default();
            if rest.first().is_some_and(|&byte| byte != 0) {
                let found =
                    self.starting(rest).filter(|secret| wanted(secret)).map(<[u8]>::len).max();
                secret_until = secret_until.max(at.wrapping_add(found.unwrap_or(0)));
            }
            if let Some(byte) = rest.first_mut().filter(|_| at < secret_until) {
                *byte = b'*';
            }
        }
    }

    /// The secrets that `bytes` starts with.
    fn starting<'a>(&'a self, bytes: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        let probes = bucket(bytes)
            .into_iter()
            .flat_map(|home| (0..=self.mask).map(move |step| home.wrapping_add(step)));
        let slots =
            probes.map_while(|index| self.pieces.get(index & self.mask).filter(|slot| slot.1 != 0));
        let pieces = slots.filter_map(|&(offset, len)| {
            self.strings.as_bytes().get(offset as usize..)?.get(..len as usize)
        });
        pieces.filter(|piece| bytes.starts_with(piece))
    }
}

/// The secret parts of `strings`. An argument cannot be told from a variable when it has a `=`.
fn values<'a>(strings: &'a [u8], settings: &Settings) -> impl Iterator<Item = &'a [u8]> {
    let (keep_variables, keep_arguments) = (settings.keep_environment, settings.keep_command_line);
    strings.split(|&byte| byte == 0).filter_map(move |string| {
        let is_name =
            |name: &[u8]| name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
        match split_variable(string) {
            Some((name, value)) if is_name(name) && !value.iter().all(|&byte| byte == b'=') => {
                (!keep_variables && !is_allowed(name)).then_some(value)
            }
            Some((option, value)) if option.starts_with(b"-") => (!keep_arguments).then_some(value),
            _ => (!keep_arguments).then_some(string),
        }
    })
}

fn bucket(bytes: &[u8]) -> Option<usize> {
    let &[a, b, c, d, e, f] = bytes.first_chunk::<SHORTEST_SECRET>()?;
    Some(
        (u64::from_le_bytes([a, b, c, d, e, f, 0, 0]).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48)
            as usize,
    )
}

/// Copies a C string, or as much as fits, and returns its length.
pub(crate) fn read_string(memory: &dyn Memory, address: Address, room: &mut [u8]) -> usize {
    let mut len = 0usize;
    for chunk in room.chunks_mut(256) {
        let read = memory.read_some(address + len as u64, chunk);
        let text = chunk.iter().take(read).take_while(|&&byte| byte != 0).count();
        len = len.wrapping_add(text);
        if text < chunk.len() {
            break;
        }
    }
    len
}

/// Zeroes every word of a copy of a stack that `is_address` does not vouch for.
pub(crate) fn scrub(stack: &mut [u8], is_address: impl Fn(Address) -> bool) {
    let (words, rest) = stack.as_chunks_mut::<8>();
    rest.fill(0);
    let signature =
        if cfg!(target_arch = "aarch64") { u64::MAX << super::os::ADDRESS_BITS } else { 0 };
    for word in words
        .iter_mut()
        .filter(|word| !is_address(Address(u64::from_le_bytes(**word) & !signature)))
    {
        *word = [0; 8];
    }
}

/// Cuts a range of stack short of the arguments and the environment.
pub(crate) fn end_of_stack_copy(start: Address, end: Address, landmarks: &Landmarks) -> Address {
    let (first, last) = landmarks.startup_strings;
    if start < last && end > first { first.max(start) } else { end }
}
