//! What the process has at a code address. Answers are kept, since threads share most of them.

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;
use std::rc::Rc;

use super::RawFrame;
use super::binary::Section;
use super::cursor::Masks;
use super::instructions::{self, Call, LONGEST_CALL, MUSL_THREAD_START};
use super::row::{Row, Scratch};
use super::tables::Tables;
use crate::process::{self, Address, Arch, Mapping, Memory, Module, Os, Process};
use crate::symbols::Symbolizer;

/// No user address is higher on either architecture.
const USER_SPACE_END: Address = Address(1 << 56);

/// How to leave the function at an address.
#[derive(Clone)]
pub(super) enum Rule {
    Table(Rc<Row>),
    SignalReturn,
    Unknown,
}

/// Walks stacks of one process. A module's tables are loaded when a stack first reaches it.
pub(crate) struct Unwinder<'a> {
    pub os: Os,
    pub arch: Arch,
    pub(super) masks: Masks,
    pub modules: &'a [Module],
    pub mappings: &'a [Mapping],
    pub memory: &'a dyn Memory,
    files: &'a Symbolizer,
    /// One for each module.
    tables: Vec<OnceCell<Option<Box<Tables<'a>>>>>,
    /// By pc, and whether the frame was interrupted there.
    rules: Cell<HashMap<(Address, bool), Rule>>,
    // A walk may be abandoned at any point, so these are taken while in use and never left borrowed.
    scratch: Cell<Option<Box<Scratch>>>,
    table_bytes_read: Cell<u64>,
    /// For each module, whether its tables are being read. It stays set if that was abandoned.
    in_use: Vec<Cell<bool>>,
}

impl<'a> Unwinder<'a> {
    /// Tables come from the files that `files` finds, else from the process's memory.
    pub fn new(process: Process<'a>, files: &'a Symbolizer) -> Self {
        let Process { os, arch, modules, mappings, memory, .. } = process;
        let ranges = mappings.iter().map(|mapping| mapping.range.clone());
        let last_bytes = ranges.chain(modules.iter().map(Module::range)).map(|range| range.end - 1);
        let highest = last_bytes.filter(|&last| last < USER_SPACE_END).max().unwrap_or_default();
        Self {
            os,
            arch,
            masks: Masks::new(arch, highest),
            modules,
            mappings,
            memory,
            files,
            tables: modules.iter().map(|_| OnceCell::new()).collect(),
            rules: Cell::default(),
            scratch: Cell::default(),
            table_bytes_read: Cell::default(),
            in_use: vec![Cell::new(false); modules.len()],
        }
    }

    pub(super) fn rule(&self, frame: &RawFrame) -> Rule {
        self.rule_at(frame.pc, frame.is_interrupted())
    }

    pub(super) fn rule_on_return(&self, pc: Address) -> Rule {
        self.rule_at(pc, false)
    }

    /// Whether `frame` runs the function at an address. The tables tell, so no symbol is needed.
    pub fn is_in_function(&self, frame: &RawFrame, function: Address) -> bool {
        let base = |address| process::module_at(self.modules, address).map(|module| module.base);
        base(frame.pc) == base(function)
            && matches!(
                (self.rule(frame), self.rule_at(function, true)),
                (Rule::Table(found), Rule::Table(wanted)) if found.function == wanted.function
            )
    }

    /// Whether `frame` is in the first call of a program or a thread. musl has no table to say so.
    pub fn is_in_first_call(&self, frame: &RawFrame) -> bool {
        const NEAR_ENTRY: u64 = 32;
        let binary = self.tables(frame.pc).map(|tables| &tables.binary);
        let offset = binary.and_then(|binary| binary.linked(frame.pc)?.checked_sub(binary.entry));
        let start = frame.pc - MUSL_THREAD_START.len() as u64;
        !frame.is_interrupted()
            && (offset.is_some_and(|it| it <= NEAR_ENTRY) || self.holds(start, MUSL_THREAD_START))
    }

    pub fn is_in_entry_point(&self, frame: &RawFrame) -> bool {
        let entry = self.tables(frame.pc).map(|tables| tables.binary.entry);
        matches!(self.rule(frame), Rule::Table(row) if row.function != 0 && Some(row.function) == entry)
    }

    /// Whether `frame` can be a thread's first though no table says so. glibc's always have one.
    pub fn may_be_unmarked_start(&self, frame: &RawFrame) -> bool {
        let is_musl = |name: &str| name == "libc.so" || name.contains("musl-");
        let is_libc = |name: &str| {
            is_musl(name) || name.starts_with("libc.so.") || name.starts_with("libc-2")
        };
        let libc = self.modules.iter().find(|module| is_libc(&module.name()));
        libc.is_none_or(|libc| is_musl(&libc.name()) && libc.range().contains(&frame.pc))
    }

    /// The auxiliary vector and the loader leave pointers to headers on a stack.
    fn is_in_headers(&self, address: Address) -> bool {
        const ELF_HEADER: u64 = 64;
        process::module_at(self.modules, address).is_some_and(|module| {
            let size = self.tables(address).map_or(0, |tables| tables.binary.headers_size);
            address - module.base <= size.max(ELF_HEADER)
        })
    }

    fn holds(&self, address: Address, expected: &[u8]) -> bool {
        let found = &mut [0; LONGEST_CALL][..expected.len()];
        self.instructions(address, found).is_some() && found == expected
    }

    fn rule_at(&self, pc: Address, interrupted: bool) -> Rule {
        let mut rules = self.rules.take();
        let rule = rules.entry((pc, interrupted));
        let rule = rule.or_insert_with(|| self.find_rule(pc, interrupted)).clone();
        self.rules.set(rules);
        rule
    }

    fn find_rule(&self, pc: Address, interrupted: bool) -> Rule {
        let [load, call] = instructions::sigreturn(self.arch);
        let starts_at =
            |start| self.holds(start, load) && self.holds(start + load.len() as u64, call);
        let linux = self.os == Os::Linux;
        if linux && (starts_at(pc) || (interrupted && starts_at(pc - load.len() as u64))) {
            return Rule::SignalReturn;
        }
        let address = if interrupted { pc } else { pc - 1 };
        let mut scratch = self.scratch.take().unwrap_or_default();
        let row = self.tables(address).and_then(|tables| {
            self.guarded(address, |_| tables.row(address, interrupted, &mut scratch))
        });
        self.table_bytes_read.update(|bytes| bytes + std::mem::take(&mut scratch.bytes_read));
        self.scratch.set(Some(scratch));
        row.map(Rc::new).map_or(Rule::Unknown, Rule::Table)
    }

    /// How many bytes of table entries have been interpreted so far.
    pub fn table_bytes_read(&self) -> u64 {
        self.table_bytes_read.get()
    }

    fn tables(&self, address: Address) -> Option<&Tables<'a>> {
        self.guarded(address, |index| {
            let module = &self.modules[index];
            let open = || Tables::open(self.arch, module, self.memory, self.files).map(Box::new);
            self.tables[index].get_or_init(open).as_deref()
        })
    }

    /// Calls `read` with the index of the module at `address`, unless an earlier call never returned.
    fn guarded<T>(&self, address: Address, read: impl FnOnce(usize) -> Option<T>) -> Option<T> {
        process::module_at(self.modules, address)?;
        let index = self.modules.partition_point(|module| module.base <= address) - 1;
        if self.in_use[index].replace(true) {
            return None;
        }
        let found = read(index);
        self.in_use[index].set(false);
        found
    }

    /// From the module's file where there is one: a dump holds few of them.
    fn instructions(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        let binary = self.tables(address).map(|tables| &tables.binary);
        match binary.and_then(|binary| binary.read(binary.linked(address)?, buffer.len() as u64)) {
            Some(Section { bytes, .. }) if bytes.len() == buffer.len() => {
                buffer.copy_from_slice(&bytes)
            }
            _ => self.memory.read(address, buffer)?,
        }
        Some(())
    }

    /// Without a memory map, only modules are known to hold code.
    #[inline(never)]
    pub fn is_executable(&self, address: Address) -> bool {
        match self.mappings {
            [] => process::module_at(self.modules, address).is_some(),
            mappings => {
                process::mapping_at(mappings, address).is_some_and(|found| found.executable)
            }
        }
    }

    /// The call that would return to `address`. Unreadable code counts as an indirect call.
    pub(super) fn call_returning_to(&self, address: Address) -> Option<Call> {
        if !self.is_executable(address - 1) || self.is_in_headers(address) {
            return None;
        }
        let mut before = [0; LONGEST_CALL];
        if self.instructions(address - LONGEST_CALL as u64, &mut before).is_none() {
            return Some(Call::Indirect);
        }
        instructions::call_before(self.arch, &before, address).filter(|call| match *call {
            Call::To(target) => self.is_executable(target),
            Call::Indirect => true,
        })
    }

    pub fn is_return_address(&self, address: Address) -> bool {
        self.call_returning_to(address).is_some()
            || (self.is_executable(address)
                && matches!(self.rule_on_return(address), Rule::SignalReturn))
    }
}

/// The process's memory and, where a dump lacks that, the modules' files.
impl Memory for Unwinder<'_> {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        let found =
            self.memory.read(address, buffer).or_else(|| self.instructions(address, buffer));
        found.map_or(0, |()| buffer.len())
    }
}
