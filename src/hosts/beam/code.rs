//! From an address in loaded Erlang code to its function, file and line, by the VM's own tables.

use std::collections::HashMap;

use super::globals::{self, Globals};
use super::terms::{self, Terms};
use super::words;
use crate::process::{Address, Memory};
use crate::report::{Frame, Language};

/// `ErtsCodeInfo`, which starts each function and ends with its name (`code_ix.h`, OTP 25 to 29).
const FUNCTION_HEADER_SIZE: u64 = 40;
const NAME_OFFSET: u64 = 16;
/// `line_table` in `BeamCodeHeader` (`beam_code.h`, OTP 25 to 29).
const LINE_TABLE_WORD: usize = 9;
/// The fields after it vary with the release and flavour; `functions` comes last, within this many.
const LONGEST_MODULE_HEADER: usize = 24;
const MOST_FUNCTIONS: u64 = 1 << 18;

/// The loaded modules.
pub(super) struct Code<'a> {
    terms: &'a Terms<'a>,
    /// Starts and ends in turn, sorted. The VM keeps three generations of this list.
    generations: Vec<Vec<u64>>,
    modules: HashMap<u64, Option<LoadedModule>>,
}

struct LoadedModule {
    /// Where each function starts, and the last one ends.
    functions: Vec<u64>,
    lines: Address,
}

impl<'a> Code<'a> {
    pub fn new(terms: &'a Terms<'a>, globals: &Globals) -> Self {
        let generations = globals.code_ranges.iter().filter_map(|&address| {
            let list: [u64; 4] = words::read(terms.memory, address)?;
            globals::is_code_ranges(&list)
                .then(|| words::read_up_to(terms.memory, Address(list[0]), list[1] as usize * 2))
        });
        Self { terms, generations: generations.collect(), modules: HashMap::new() }
    }

    /// The call that returns to `address`.
    pub fn caller(&mut self, address: Address) -> Option<Frame> {
        // A trace frame holds pointers to function headers, which are no return addresses.
        let pc = address - 1;
        self.lookup(pc, |function, next| address.0 < next && pc - function >= FUNCTION_HEADER_SIZE)
    }

    /// The function that is running at `pc`.
    pub fn running(&mut self, pc: Address) -> Option<Frame> {
        self.lookup(pc, |_, _| true)
    }

    /// The active generation is an integer that cannot be found in a stripped VM. It is one
    /// of the three, so where they all lead to one answer, that is the VM's.
    fn lookup(&mut self, pc: Address, accept: impl Fn(Address, u64) -> bool) -> Option<Frame> {
        let (mut answer, mut tried) = (None, None);
        for generation in &self.generations {
            let ranges = generation.as_chunks::<2>().0;
            let after = ranges.partition_point(|&[start, _]| start <= pc.0);
            let Some(&[start, end]) = ranges[..after].last() else { continue };
            if pc.0 >= end || tried.replace(start) == Some(start) {
                continue;
            }
            let read = || LoadedModule::read(self.terms.memory, Address(start), end);
            let module = self.modules.entry(start).or_insert_with(read).as_ref();
            let frame = module.and_then(|module| module.frame(self.terms, pc, &accept));
            if frame.is_some() && answer.is_some() && frame != answer {
                return None;
            }
            answer = answer.or(frame);
        }
        answer
    }
}

impl LoadedModule {
    fn read(memory: &dyn Memory, start: Address, end: u64) -> Option<Self> {
        let count = memory.read_u64(start).filter(|count| (1..MOST_FUNCTIONS).contains(count))?;
        let count = count as usize;
        let header = words::read_up_to(memory, start, LONGEST_MODULE_HEADER + count + 1);
        let functions = (LINE_TABLE_WORD + 1..=LONGEST_MODULE_HEADER).find_map(|first| {
            let table = header.get(first..=first + count)?;
            let inside = table[0] > start.0 && table[count] <= end;
            let named = || memory.read_u64(Address(table[0]) + NAME_OFFSET);
            (inside && table.is_sorted() && terms::is_atom(named()?)).then_some(table)
        })?;
        Some(Self { functions: functions.to_vec(), lines: Address(header[LINE_TABLE_WORD]) })
    }

    fn frame(
        &self,
        terms: &Terms<'_>,
        pc: Address,
        accept: &dyn Fn(Address, u64) -> bool,
    ) -> Option<Frame> {
        let index = self.functions.partition_point(|&start| start <= pc.0).checked_sub(1)?;
        let start = Address(self.functions[index]);
        if !accept(start, *self.functions.get(index + 1)?) {
            return None;
        }
        let name = words::read(terms.memory, start + NAME_OFFSET)?;
        let (file, line) = self.location(terms, index as u64, pc).unzip();
        Some(Frame {
            language: Language::Erlang,
            function: Some(terms.function(name)?),
            module: terms.atom(name[0]),
            file,
            line,
            ..Frame::default()
        })
    }

    /// Reads `BeamCodeLineTab` (`beam_code.h`, OTP 25 to 29).
    fn location(&self, terms: &Terms<'_>, function: u64, pc: Address) -> Option<(String, u32)> {
        let memory = terms.memory;
        let [files, width, locations, all_lines] = words::read(memory, self.lines)?;
        let [first, end] = words::read(memory, words::at(self.lines + 24, function))?;
        let count =
            end.checked_sub(first).map(|bytes| bytes / 8).filter(|&lines| lines < 1 << 16)?;
        let starts = words::read_up_to(memory, Address(first), count as usize + 1);
        let after = starts.partition_point(|&start| start <= pc.0);
        let nth = after.checked_sub(1).filter(|_| after < starts.len())?;
        let index = first.checked_sub(all_lines)? / 8 + nth as u64;

        let width = Some(width as u32).filter(|width| matches!(width, 2 | 4))?;
        let mut location = [0; 4];
        let address = Address(locations) + index.wrapping_mul(width.into());
        memory.read(address, &mut location[..width as usize])?;
        let location = Some(u32::from_le_bytes(location)).filter(|&location| location != 0)?;
        let file = memory.read_u64(words::at(Address(files), (location >> 24).into()))?;
        Some((terms.string(file)?, location & 0xff_ffff))
    }
}
