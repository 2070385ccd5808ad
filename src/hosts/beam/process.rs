//! An Erlang process. The fields of `struct process` (`erl_process.h`, OTP 25 to 29) move with the
//! release, the flavour and the build's options, so each is found by how it relates to the others.

use std::ops::Range;

use super::terms::{self, Terms};
use super::words;
use crate::process::{Address, Memory};

/// Every field that we read is among this many words.
pub(super) const FIELDS: usize = crate::base::call::WORDS;
/// How much of a process dictionary is searched.
const MOST_DICTIONARY_SLOTS: usize = 256;
const LONGEST_DICTIONARY_CHAIN: usize = 16;

pub(super) struct ErlangProcess<'a> {
    terms: &'a Terms<'a>,
    address: Address,
    fields: [u64; FIELDS],
    /// The indexes of `stop`, `heap` and `u.initial` among the fields.
    stack_top: usize,
    heap: usize,
    initial_call: Option<usize>,
}

impl<'a> ErlangProcess<'a> {
    pub fn read(terms: &'a Terms<'a>, address: Address) -> Option<Self> {
        let fields: [u64; FIELDS] = words::read(terms.memory, address)?;
        let (stack_top, heap) = layout(terms.memory, &fields)?;
        let mut process = Self { terms, address, fields, stack_top, heap, initial_call: None };
        process.initial_call = (instruction_field(stack_top, heap)..FIELDS - 4).find(|&index| {
            fields[index..index + 2].iter().all(|&term| terms::is_atom(term))
                && fields[index + 2] < 256
        });
        Some(process)
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn pid(&self) -> Option<String> {
        self.terms.pid(self.fields[0], self.address)
    }

    pub fn registered_name(&self) -> Option<String> {
        registered_name(self.terms, self.address, &self.fields)
    }

    pub fn initial_call(&self) -> Option<String> {
        self.terms.function(self.fields[self.initial_call?..][..3].try_into().ok()?)
    }

    /// What `proc_lib` noted under `'$initial_call'`: a `gen_server`'s own module, for one.
    pub fn started_as(&self) -> Option<String> {
        let call = self.dictionary_value("$initial_call", MOST_DICTIONARY_SLOTS)?;
        let [module, function, arity] = self.terms.tuple(call)?;
        self.terms.function([module, function, terms::small(arity)? as u64])
    }

    /// The value of an atom in the process dictionary, of which so many slots are searched.
    pub fn dictionary_value(&self, name: &str, most_slots: usize) -> Option<u64> {
        // Tracing probes add two fields after the dictionary in OTP 25 and 26.
        [4, 6].into_iter().find_map(|before| {
            self.value_in(Address(self.fields[self.initial_call? - before]), name, most_slots)
        })
    }

    /// A slot of a `ProcDict` holds a pair or a list of pairs (`erl_process_dict.h`).
    fn value_in(&self, dictionary: Address, name: &str, most_slots: usize) -> Option<u64> {
        let terms = self.terms;
        let used = (terms.memory.read_u32(dictionary + 4)? as usize).min(most_slots);
        let value = |pair| {
            let [key, value] = terms.tuple(pair)?;
            (terms.atom(key)? == name).then_some(value)
        };
        words::read_up_to(terms.memory, dictionary + 24, used).into_iter().find_map(|slot| {
            let chain = std::iter::successors(terms.cons(slot), |&[_, tail]| terms.cons(tail));
            value(slot)
                .or_else(|| chain.take(LONGEST_DICTIONARY_CHAIN).find_map(|[pair, _]| value(pair)))
        })
    }

    /// The name and arity in `current`, which is only kept up to date during a NIF call.
    pub fn current_function(&self) -> Option<(String, u8)> {
        let name = words::read(self.terms.memory, Address(self.fields[self.initial_call? + 3]))?;
        Some((self.terms.function(name)?, name[2] as u8))
    }

    /// Where the process was when it was last scheduled out.
    pub fn saved_instruction(&self) -> Address {
        Address(self.fields[instruction_field(self.stack_top, self.heap)])
    }

    /// The stack, from its top as last saved.
    pub fn stack(&self) -> Range<Address> {
        Address(self.fields[self.stack_top])..self.block().end
    }

    /// The heap and the stack, which grow towards each other.
    pub fn block(&self) -> Range<Address> {
        Address(self.fields[self.heap])..Address(self.fields[self.heap + 1])
    }

    /// The indexes of `stop`, `heap`, `i` and `u.initial` among the fields.
    #[cfg(backend = "linux")]
    pub fn places(&self) -> Option<[usize; 4]> {
        Some([
            self.stack_top,
            self.heap,
            instruction_field(self.stack_top, self.heap),
            self.initial_call?,
        ])
    }
}

/// The pid and the registered name of a known process. Unlike [`ErlangProcess::read`], it works while
/// the collector is moving the heap.
#[cfg(backend = "linux")]
pub(super) fn names(terms: &Terms<'_>, address: Address) -> Option<[Option<String>; 2]> {
    let fields: [u64; 8] = words::read(terms.memory, address)?;
    terms::is_pid(fields[0])
        .then(|| [terms.pid(fields[0], address), registered_name(terms, address, &fields)])
}

/// A `RegProc` points back to its process (`register.h`).
fn registered_name(terms: &Terms<'_>, address: Address, fields: &[u64]) -> Option<String> {
    fields[3..8].iter().find_map(|&entry| {
        let [_, _, process, _, name] = words::read(terms.memory, Address(entry))?;
        (process == address.0).then(|| terms.atom(name))?
    })
}

/// The indexes of `stop` and `heap` among the fields.
pub(super) fn layout(memory: &dyn Memory, fields: &[u64; FIELDS]) -> Option<(usize, usize)> {
    if !terms::is_pid(fields[0]) {
        return None;
    }
    let mut places = (9..16).flat_map(|top| (top + 1..top + 16).map(move |heap| (top, heap)));
    places.find(|&(top, heap)| {
        let [start, end, _, size] = [0, 1, 2, 3].map(|field| fields[heap + field]);
        let nested = [1 << 16, start, fields[top - 1], fields[top], end];
        let is_block = nested.is_sorted() && nested.iter().all(|word| word % 8 == 0);
        is_block && start < end && has_size(memory, Address(start), (end - start) / 8, size)
    })
}

/// `i` follows the heap's sizes, with the saved arguments in between where those come later.
pub(super) fn instruction_field(stack_top: usize, heap: usize) -> usize {
    heap + if heap - stack_top < 8 { 16 } else { 7 }
}

/// While a collection is put off, the heap is an `ErlHeapFragment` (`erl_message.h`), whose size is
/// kept before it. Later releases count one spare word.
fn has_size(memory: &dyn Memory, heap: Address, words: u64, recorded: u64) -> bool {
    let fragment = || memory.read_u64(heap - 16).filter(|&size| size.wrapping_sub(words) <= 1);
    recorded == words || fragment().is_some()
}
