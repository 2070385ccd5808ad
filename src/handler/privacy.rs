//! Keeps the environment and the command line out of reports. The handler and the reporter use this.

use super::incident::Landmarks;
use super::secrets::{self, Suspicion};
use crate::base::report::Kind;
use crate::base::text::Text;
use crate::base::{Address, Memory, Settings};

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
/// In a text, a value that is named as a secret is blanked from this length, as a whole word.
const SHORTEST_NAMED_SECRET: usize = 4;
/// A text that ends in this much of a token loses that end. Less is too often a word.
const SHORTEST_CUT_TOKEN: usize = 8;
/// A number this long is not part of another by chance.
const SHORTEST_UNIQUE_NUMBER: usize = 12;
/// Ends the walk of a damaged `environ`.
const MOST_VARIABLES: u64 = 1 << 20;

/// For a report's `missing`, when [`Secrets::is_complete`] is false.
pub(crate) const WITHHELD: &str = "stack memory, messages and names: the arguments and environment \
    could not all be read, so their secrets could not be blanked";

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

/// What is being blanked. The more a reader needs it, the surer a secret must be to be taken out of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    /// A copy of a stack. It loses every value.
    Stack,
    /// A message or a name from the process. Words and paths stay, or an argument such as `server`
    /// would blank that word in every message.
    Message,
    /// What the user chose to record, such as an annotation. It loses only what is named as a secret.
    Note,
    /// A path or a name in code. It loses only what is named as a secret and also looks like one.
    Path,
}

impl Content {
    /// The messages of most faults are our own words, with nothing in them from the process.
    pub fn of_message(kind: Kind) -> Self {
        use Kind::*;
        match kind {
            Segfault | IllegalInstruction | Arithmetic | Trap | BadSyscall | StackOverflow
            | MemoryPressure => Self::Path,
            _ => Self::Message,
        }
    }

    fn loses(self, suspicion: Suspicion) -> bool {
        suspicion
            >= match self {
                Self::Stack => Suspicion::Value,
                Self::Message => Suspicion::Token,
                Self::Note => Suspicion::Named,
                Self::Path => Suspicion::NamedToken,
            }
    }
}

/// A secret, or [`PIECE`] bytes of a longer one, as a place in [`Secrets::strings`].
#[derive(Clone, Copy)]
struct Piece {
    offset: u32,
    len: u8,
    suspicion: Suspicion,
}

impl Piece {
    fn key(self, strings: &[u8]) -> (Suspicion, &[u8]) {
        let rest = strings.get(self.offset as usize..).unwrap_or_default();
        (self.suspicion, rest.get(..self.len.into()).unwrap_or_default())
    }

    #[inline(never)]
    fn compare(self, other: Self, strings: &[u8]) -> core::cmp::Ordering {
        self.key(strings).cmp(&other.key(strings))
    }
}

/// The values that must not appear in a report. All zeros is a set that has not been collected.
pub(crate) struct Secrets {
    /// Arguments and `NAME=value` entries, each followed by a NUL.
    strings: Text<{ 4 << 20 }>,
    /// The first `count` are in use, sorted by [`Piece::key`].
    pieces: [Piece; 1 << 18],
    count: usize,
    /// One bit for each hash of a piece's first bytes. It spares most places the binary search.
    filter: [u8; 1 << 15],
    is_complete: bool,
}

impl Secrets {
    /// Collects the arguments, the environment that the process started with, and the one it has now.
    pub fn collect(&mut self, memory: &dyn Memory, landmarks: &Landmarks, settings: &Settings) {
        // If a fault ends this early, the set is left incomplete.
        (self.count, self.is_complete) = (0, false);
        let has_all_strings = self.read_strings(memory, landmarks);
        let path = Text::<512>::read(memory, landmarks.startup_strings.1);
        let program = path.as_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();

        let (strings, mut count) = (self.strings.as_bytes(), 0usize);
        self.filter.fill(0);
        secrets::find(strings, program, settings, |secret, suspicion| {
            if secret.len() < SHORTEST_SECRET && suspicion < Suspicion::Named {
                return;
            }
            // The last piece overlaps the one before, so that no tail is too short to look for.
            let last = secret.rchunks(PIECE).next().filter(|_| secret.len() % PIECE != 0);
            for piece in secret.chunks_exact(PIECE).chain(last) {
                let Some((index, bit)) = filter_bit(piece) else { continue };
                self.filter.get_mut(index).into_iter().for_each(|byte| *byte |= bit);
                let offset = piece.as_ptr().addr().wrapping_sub(strings.as_ptr().addr()) as u32;
                if let Some(slot) = self.pieces.get_mut(count) {
                    *slot = Piece { offset, len: piece.len() as u8, suspicion };
                }
                count = count.saturating_add(1);
            }
        });
        let stored = count.min(self.pieces.len());
        let pieces = self.pieces.get_mut(..stored).unwrap_or_default();
        pieces.sort_unstable_by(|one, other| one.compare(*other, strings));
        (self.count, self.is_complete) = (stored, has_all_strings && stored == count);
    }

    /// Returns whether all of them could be read, and fitted.
    fn read_strings(&mut self, memory: &dyn Memory, landmarks: &Landmarks) -> bool {
        let (start, mut end) = landmarks.startup_strings;
        let size = (end - start) as usize;
        self.strings.truncate(0);
        let has_startup_strings =
            start.0 != 0 && self.strings.fill(size, |room| memory.read_some(start, room)) == size;
        self.strings.push(&[0]);
        let mut add = |string| {
            let len = self.strings.fill(usize::MAX, |room| memory.read_string(string, room));
            self.strings.push(&[0]);
            (self.strings.room() > 0).then_some(len as u64)
        };
        // `end` is the program's path, which Linux puts last, before eight NULs. But when the dynamic
        // loader is run as a command, `end` is the first argument and the others follow it.
        let mut empty_strings = 0u8;
        while cfg!(target_os = "linux") && empty_strings < 8 {
            let Some(len) = add(end) else { return false };
            end = end + len + 1;
            empty_strings = if len == 0 { empty_strings.wrapping_add(1) } else { 0 };
        }
        let mut seen = 0u64;
        let has_variables = variables(memory, landmarks).all(|string| {
            seen = seen.wrapping_add(1);
            (start..end).contains(&string) || add(string).is_some()
        });
        has_startup_strings && has_variables && seen < MOST_VARIABLES
    }

    /// If not, any stack or text may hold a secret that we do not know, and none may be stored.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// What to store in place of a text that cannot be checked.
    pub fn replacement(&self, content: Content) -> Option<&'static str> {
        (!self.is_complete && content != Content::Path).then_some("(withheld)")
    }

    /// A copy of `text` that is safe to store.
    #[inline(never)]
    pub fn redacted<const N: usize>(&self, text: &[u8], content: Content) -> Text<N> {
        if let Some(replacement) = self.replacement(content) {
            return Text::of(replacement.as_bytes());
        }
        let mut copy = Text::of(text);
        self.blank(copy.as_bytes_mut(), content);
        copy
    }

    /// Overwrites the secrets in `bytes` with asterisks.
    pub fn blank(&self, bytes: &mut [u8], content: Content) {
        // Blanking trails the search, so that overlapping secrets are all found.
        let (mut secret_until, mut previous) = (0, 0u8);
        for at in 0..bytes.len() {
            let rest = bytes.get_mut(at..).unwrap_or_default();
            let is_in_filter =
                |(index, bit)| self.filter.get(index).is_some_and(|it| it & bit != 0);
            if filter_bit(rest).is_some_and(is_in_filter) {
                let wanted = Suspicion::ALL.into_iter().filter(|&it| content.loses(it));
                let lengths = wanted.map(|it| self.secret_at(rest, previous, it, content));
                secret_until = secret_until.max(at.wrapping_add(lengths.max().unwrap_or(0)));
            }
            if let Some(byte) = rest.first_mut() {
                previous = *byte;
                if at < secret_until {
                    *byte = b'*';
                }
            }
        }
    }

    /// The length of the secret that `bytes` starts with, or 0. `previous` is the byte before them.
    fn secret_at(&self, bytes: &[u8], previous: u8, kind: Suspicion, content: Content) -> usize {
        let window = bytes.get(..PIECE).unwrap_or(bytes);
        let secret = self.longest_prefix(window, kind);
        let is_short = secret.len() < SHORTEST_SECRET;
        if content == Content::Stack {
            return if is_short { 0 } else { secret.len() };
        }
        // Texts are cut to fit buffers: a thread's name at 15 bytes, a panic's before its location.
        let location = bytes.windows(5).take(PIECE).position(|it| it == b" (at ");
        let tail = location.and_then(|end| bytes.get(..end)).unwrap_or(bytes);
        let shortest = if kind == Suspicion::Token { SHORTEST_CUT_TOKEN } else { SHORTEST_SECRET };
        if (shortest..PIECE).contains(&tail.len()) && self.any_starts_with(tail, kind) {
            return tail.len().max(secret.len());
        }
        // A number or a few letters turn up by chance inside addresses and longer words.
        let is_inside_word = previous.is_ascii_alphanumeric()
            || bytes.get(secret.len()).is_some_and(u8::is_ascii_alphanumeric);
        let is_number =
            secret.len() < SHORTEST_UNIQUE_NUMBER && secret.iter().all(u8::is_ascii_digit);
        if is_inside_word && (is_short || is_number) { 0 } else { secret.len() }
    }

    /// The longest piece that `bytes` starts with, or nothing.
    fn longest_prefix(&self, mut bytes: &[u8], suspicion: Suspicion) -> &[u8] {
        let (strings, mut pieces) = (self.strings.as_bytes(), self.sorted());
        loop {
            let end = pieces.partition_point(|piece| piece.key(strings) <= (suspicion, bytes));
            pieces = pieces.get(..end).unwrap_or_default();
            let nearest = pieces.last().map(|piece| piece.key(strings));
            let Some((_, nearest)) = nearest.filter(|key| key.0 == suspicion) else { return &[] };
            if bytes.starts_with(nearest) {
                return nearest;
            }
            // Any piece that `bytes` starts with sorts before `nearest`, so it is a start of both.
            let shared = bytes.iter().zip(nearest).take_while(|(one, other)| one == other).count();
            bytes = bytes.get(..shared).unwrap_or_default();
        }
    }

    fn any_starts_with(&self, start: &[u8], suspicion: Suspicion) -> bool {
        let (strings, pieces) = (self.strings.as_bytes(), self.sorted());
        let next = pieces.partition_point(|piece| piece.key(strings) < (suspicion, start));
        let next = pieces.get(next).map(|piece| piece.key(strings));
        next.is_some_and(|key| key.0 == suspicion && key.1.starts_with(start))
    }

    fn sorted(&self) -> &[Piece] {
        self.pieces.get(..self.count).unwrap_or_default()
    }
}

/// The byte and the bit of [`Secrets::filter`] for what starts with `bytes`. `None` if no secret can.
fn filter_bit(bytes: &[u8]) -> Option<(usize, u8)> {
    let start = bytes.first_chunk::<SHORTEST_NAMED_SECRET>().filter(|start| !start.contains(&0))?;
    let hash = u32::from_le_bytes(*start).wrapping_mul(0x9e37_79b9);
    Some(((hash >> 17) as usize, 1u8.wrapping_shl(hash >> 14 & 7)))
}

/// Zeroes every word of a copy of a stack for which `is_address` is false.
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

#[cfg(test)]
#[path = "privacy_tests.rs"]
mod tests;
