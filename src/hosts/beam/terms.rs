//! Erlang terms. Tags are from `erl_term.h`, OTP 25 to 29.

use super::globals::{Globals, IdTable};
use super::words;
use crate::process::{Address, Memory};

pub(super) const NIL: u64 = 0x3b;
/// The longest file name that is read, in characters.
const LONGEST_STRING: usize = 1024;

/// Reads terms out of the VM.
pub(super) struct Terms<'a> {
    pub memory: &'a dyn Memory,
    pub release: u32,
    atom_pages: Address,
    atom_count: u64,
    id_tables: &'a [IdTable],
}

pub(super) fn is_atom(term: u64) -> bool {
    term & 0x3f == 0xb
}

pub(super) fn is_pid(term: u64) -> bool {
    term & 0xf == 0x3
}

pub(super) fn small(term: u64) -> Option<i64> {
    (term & 0xf == 0xf).then_some(term as i64 >> 4)
}

/// Where a boxed term's header is.
pub(super) fn boxed(term: u64) -> Option<Address> {
    (term & 3 == 2).then_some(Address(term & !7))
}

impl<'a> Terms<'a> {
    /// `None` unless the first atom reads as `false`, as it does in every release.
    pub fn new(memory: &'a dyn Memory, release: u32, globals: &'a Globals) -> Option<Self> {
        // `entries` and `seg_table` of `IndexTable` (`index.h`).
        let [limit_and_count, pages] = words::read(memory, globals.atoms? + 0x70)?;
        let (atom_pages, atom_count) = (Address(pages), limit_and_count >> 32);
        let terms = Self { memory, release, atom_pages, atom_count, id_tables: &globals.id_tables };
        (terms.atom(0xb)? == "false").then_some(terms)
    }

    pub fn atom(&self, term: u64) -> Option<String> {
        let index = Some(term >> 6).filter(|&index| is_atom(term) && index < self.atom_count)?;
        let page = self.memory.read_address(words::at(self.atom_pages, index >> 10))?;
        let atom = self.memory.read_address(words::at(page, index & 0x3ff))?;
        // `Atom` (`atom.h`), which knows its own index.
        let [_, _, own_index, length, name] = words::read(self.memory, atom)?;
        let length = usize::from(length as u16);
        if own_index as u32 != index as u32 || length > 4 * 255 {
            return None;
        }
        // Since OTP 28 the name is a binary.
        let text = if self.release < 28 { Address(name) } else { self.binary(name)?.0 };
        let mut bytes = vec![0; length];
        self.memory.read(text, &mut bytes)?;
        String::from_utf8(bytes).ok()
    }

    /// Where the bytes of a binary are, and how many. `None` for any other term.
    pub fn binary(&self, term: u64) -> Option<(Address, u64)> {
        const VOLATILE: u64 = 2;
        let start = boxed(term)?;
        let word = |index| self.memory.read_u64(words::at(start, index));
        // `ProcBin`, `ErlHeapBin` and `ErlSubBin`; since OTP 27, `ErlHeapBits` and `ErlSubBits`.
        let whole = |start: Address| match self.memory.read_u64(start)? & 0x3f {
            0x20 => self.memory.read_address(start + 32),
            0x24 => Some(start + 16),
            _ => None,
        };
        match (self.release >= 27, word(0)? & 0x3f) {
            (false, 0x28) if word(3)? & 0xffff == 0 => {
                Some((whole(boxed(word(4)?)?)? + word(2)?, word(1)?))
            }
            (false, _) => Some((whole(start)?, word(1)?)),
            (true, 0x20) if word(1)? % 8 == 0 => Some((start + 16, word(1)? / 8)),
            (true, 0x24) if (word(2)? | word(3)?) % 8 == 0 => {
                let (first, end) = (word(2)? / 8, word(3)? / 8);
                // The bytes of a binary that was appended to may have moved. Its `BinRef` knows where.
                let base = match word(1)? & VOLATILE {
                    0 => Address(word(1)? & !3),
                    _ => self.memory.read_address(boxed(word(4)?)? + 8)? + 32,
                };
                Some((base + first, end.checked_sub(first)?))
            }
            (true, _) => None,
        }
    }

    /// Whether a boxed term's header is that of a map, or of a node of one.
    pub fn is_map(&self, header: u64) -> bool {
        header & 0x3f == if self.release < 27 { 0x3c } else { 0x2c }
    }

    /// The head and tail of a list that is not empty.
    pub fn cons(&self, term: u64) -> Option<[u64; 2]> {
        (term & 3 == 1).then(|| words::read(self.memory, Address(term & !7)))?
    }

    /// The elements of a tuple of exactly this size.
    pub fn tuple<const N: usize>(&self, term: u64) -> Option<[u64; N]> {
        let start = boxed(term)?;
        (self.memory.read_u64(start)? == (N as u64) << 6)
            .then(|| words::read(self.memory, start + 8))?
    }

    /// A list of characters.
    pub fn string(&self, mut term: u64) -> Option<String> {
        let mut text = String::new();
        for _ in 0..LONGEST_STRING {
            if term == NIL {
                return Some(text);
            }
            let [head, tail] = self.cons(term)?;
            text.push(char::from_u32(small(head)?.try_into().ok()?)?);
            term = tail;
        }
        None
    }

    /// `module:function/arity`, from an `ErtsCodeMFA`.
    pub fn function(&self, [module, function, arity]: [u64; 3]) -> Option<String> {
        let arity = u8::try_from(arity).ok()?;
        Some(format!("{}:{}/{arity}", self.atom(module)?, self.atom(function)?))
    }

    /// As `pid_to_list` gives it (`erl_ptab.h`). `process` proves which table is the processes'.
    pub fn pid(&self, term: u64, process: Address) -> Option<String> {
        if !is_pid(term) {
            return None;
        }
        if self.release < 26 {
            let data = term as u32 >> 4;
            return Some(format!("<0.{}.{}>", data & 0x7fff, data >> 15));
        }
        let own_id = self.memory.read_u64(process)? >> 4;
        let size = self.id_tables.iter().find_map(|table| {
            let slot = words::at(table.slots, own_id & (table.size - 1));
            (self.memory.read_address(slot)? == process).then_some(table.size)
        })?;
        // Neighbouring pids are spread over cache lines of eight slots.
        let slot = (term >> 4) & (size - 1);
        let data = (term >> 4) - slot + slot / 8 + slot % 8 * (size / 8);
        Some(format!("<0.{}.{}>", data & 0xfff_ffff, data >> 28))
    }
}
