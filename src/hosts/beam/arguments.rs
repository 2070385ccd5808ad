//! A NIF's arguments as text, for users who opt in.

use super::terms::{self, NIL, Terms};
use super::words;
use crate::process::{Address, MemoryExt};

/// Bounds on the text: terms in all, and bytes of one binary.
const MOST_TERMS: usize = 64;
const MOST_BYTES: u64 = 64;

/// The first `arity` X registers of the scheduler whose `ErtsSchedulerRegisters` is at `registers`.
pub(super) fn describe(
    terms: &Terms<'_>,
    jit: bool,
    registers: Address,
    process: Address,
    arity: u8,
) -> String {
    // The size of `aux_regs`, in whole cache lines (`erl_process.h`, OTP 25 to 29).
    let first = registers + if jit && terms.release < 27 { 128 } else { 64 };
    let arguments = words::read_up_to(terms.memory, first, arity.into());
    format!("[{}]", Printer { terms, process, budget: MOST_TERMS }.sequence(&arguments))
}

/// Any one term, within the same bounds.
pub(super) fn describe_one(terms: &Terms<'_>, process: Address, term: u64) -> String {
    Printer { terms, process, budget: MOST_TERMS }.sequence(&[term])
}

struct Printer<'a> {
    terms: &'a Terms<'a>,
    process: Address,
    budget: usize,
}

impl Printer<'_> {
    fn sequence(&mut self, elements: &[u64]) -> String {
        let mut parts = Vec::new();
        for &element in elements {
            if self.budget == 0 {
                parts.push("...".to_owned());
                break;
            }
            self.budget -= 1;
            parts.push(self.term(element).unwrap_or_else(|| "_".to_owned()));
        }
        parts.join(", ")
    }

    fn term(&mut self, term: u64) -> Option<String> {
        match term & 3 {
            1 => Some(self.list(term)),
            2 => self.binary(term).or_else(|| self.boxed(term)),
            _ if term == NIL => Some("[]".to_owned()),
            _ if terms::is_atom(term) => self.terms.atom(term),
            _ if terms::is_pid(term) => self.terms.pid(term, self.process),
            _ => terms::small(term).map(|number| number.to_string()),
        }
    }

    fn list(&mut self, mut term: u64) -> String {
        let mut elements = Vec::new();
        while elements.len() <= self.budget
            && let Some([head, tail]) = self.terms.cons(term)
        {
            elements.push(head);
            term = tail;
        }
        let text = self.sequence(&elements);
        match term == NIL || text.ends_with("...") {
            true => format!("[{text}]"),
            false => format!("[{text} | {}]", self.sequence(&[term])),
        }
    }

    fn binary(&self, term: u64) -> Option<String> {
        let (start, size) = self.terms.binary(term)?;
        let bytes = self.terms.memory.read_up_to(start, size.min(MOST_BYTES) as usize);
        let rest = if size > MOST_BYTES { format!("... {size} bytes") } else { String::new() };
        Some(format!("<<\"{}\"{rest}>>", bytes.escape_ascii()))
    }

    fn boxed(&mut self, term: u64) -> Option<String> {
        let (memory, start) = (self.terms.memory, terms::boxed(term)?);
        let header = memory.read_u64(start)?;
        match header & 0x3f {
            0 => {
                let size = (header >> 6).min(MOST_TERMS as u64) as usize;
                Some(format!("{{{}}}", self.sequence(&words::read_up_to(memory, start + 8, size))))
            }
            0x10 => Some("#Ref<...>".to_owned()),
            0x14 => Some("#Fun<...>".to_owned()),
            0x18 => Some(format!("{:?}", f64::from_bits(memory.read_u64(start + 8)?))),
            _ => self.terms.is_map(header).then(|| "#{...}".to_owned()),
        }
    }
}
