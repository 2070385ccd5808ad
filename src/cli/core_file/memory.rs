//! The process's memory and its map: what the core holds, and from files what it leaves out.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use object::LittleEndian as LE;
use object::elf::PF_W;

use super::file::{Core, with_permissions};
use super::modules::{FIRST_PAGE, loads};
use crate::base::text;
use crate::cli::input;
use crate::process::{self, Address, Mapping, Memory, MemoryExt, Module};
use crate::symbols::Symbolizer;

/// Lean maps these and keeps its names in them. No other data file is opened on a core's word.
const LEAN_FILES: [&str; 4] = [".olean", ".olean.server", ".olean.private", ".ir"];
/// The size of `olean_header` in library/module.cpp (4.33). It holds the address to map the file at.
const LEAN_HEADER: usize = 88;

pub(super) struct Restored<'a> {
    core: &'a Core,
    modules: &'a [Module],
    mappings: &'a [Mapping],
    symbols: &'a Symbolizer,
    /// Each of Lean's files that was needed, and the copy that was found.
    pub lean_files: RefCell<BTreeMap<PathBuf, Option<PathBuf>>>,
}

impl<'a> Restored<'a> {
    pub fn new(
        core: &'a Core,
        modules: &'a [Module],
        mappings: &'a [Mapping],
        symbols: &'a Symbolizer,
    ) -> Self {
        Self { core, modules, mappings, symbols, lean_files: RefCell::default() }
    }

    fn read_binary(&self, address: Address, buffer: &mut [u8]) -> Option<usize> {
        let module = process::module_at(self.modules, address)?;
        let file = self.symbols.binary(module)?;
        // A page that was to be dumped had been written to, so the file cannot stand in for it.
        let segment = self.core.segment_at(address);
        let is_lost = segment.is_some_and(|it| address - it.mapping.range.start < it.dumped);
        loads(module.base, file).into_iter().find_map(|(start, load)| {
            let bytes = file.get(load.p_offset.get(LE) as usize..)?;
            let bytes = bytes.get((address - start) as usize..load.p_filesz.get(LE) as usize)?;
            let is_right = !(bytes.is_empty() || is_lost && load.p_flags.get(LE).contains(PF_W));
            is_right.then(|| text::copy(buffer, bytes))
        })
    }

    fn read_lean_file(&self, address: Address, buffer: &mut [u8]) -> Option<usize> {
        let mapping = process::mapping_at(self.mappings, address)?;
        let (name, start) = (mapping.name.to_string_lossy(), mapping.range.start);
        let name = name.trim_end_matches(" (deleted)");
        LEAN_FILES.iter().any(|end| name.ends_with(end)).then_some(())?;
        let is_mapped_here = |path: &PathBuf| {
            let mut header = [0; LEAN_HEADER];
            input::open(path, u64::MAX).and_then(|it| it.read_exact_at(&mut header, 0)).is_ok()
                && header.as_chunks().0.contains(&(start - mapping.file_offset).0.to_le_bytes())
        };
        let mut known = self.lean_files.borrow_mut();
        let copy = known.entry(name.into()).or_insert_with_key(|path| {
            let copies = self.symbols.files_named_like(path).into_iter();
            copies.chain([path.clone()]).find(is_mapped_here)
        });
        let count = (mapping.range.end - address).min(buffer.len() as u64) as usize;
        let offset = mapping.file_offset.saturating_add(address - start);
        File::open(copy.as_ref()?).ok()?.read_at(&mut buffer[..count], offset).ok()
    }
}

impl Memory for Restored<'_> {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        let is_guard = |it: &Mapping| !it.readable && !it.executable;
        let mut done = 0;
        while done < buffer.len() {
            let (at, rest) = (address + done as u64, &mut buffer[done..]);
            if process::mapping_at(self.mappings, at).is_some_and(is_guard) {
                break;
            }
            let count = Some(self.core.read_some(at, rest)).filter(|&count| count > 0);
            match count
                .or_else(|| self.read_binary(at, rest).or_else(|| self.read_lean_file(at, rest)))
            {
                Some(count @ 1..) => done += count,
                _ => break,
            }
        }
        done
    }
}

/// What `/proc/PID/maps` showed, as far as the core tells.
pub(super) fn mappings(core: &Core, modules: &[Module]) -> Vec<Mapping> {
    let segments = core.segments.iter().map(|it| (it.mapping.range.start, it.mapping.clone()));
    let mut all: BTreeMap<_, _> = segments.collect();
    for file in &core.notes.files {
        let mapping = all.entry(file.range.start).or_insert_with(|| undumped(core, modules, file));
        // Some gdbs write only the first page of a binary's first mapping.
        mapping.range.end = mapping.range.end.max(file.range.end);
        (mapping.name, mapping.file_offset) = (file.name.clone(), file.file_offset);
    }
    let mut all: Vec<_> = all.into_values().collect();
    all.dedup_by(|later, earlier| later.range.start < earlier.range.end);
    let labels = [(libc::AT_RANDOM, "[stack]"), (libc::AT_SYSINFO_EHDR, "[vdso]")];
    for (address, label) in labels.map(|(key, label)| (core.auxiliary(key), label)) {
        let holder = all.iter_mut().find(|mapping| mapping.range.contains(&address));
        holder.into_iter().for_each(|mapping| mapping.name = label.into());
    }
    // gdb calls every mapping readable, a stack's guard too.
    for above in (1..all.len()).filter(|_| core.notes.is_by_gdb) {
        let [below, above] = &mut all[above - 1..=above] else { continue };
        let is_inert = below.name.as_os_str().is_empty() && !below.writable && !below.executable;
        let is_guard = is_inert && above.writable && below.range.end == above.range.start;
        below.readable &= !(is_guard && below.range.end - below.range.start <= 64 << 10);
    }
    all
}

/// A mapping for which gdb wrote no segment, with the permissions that its binary's headers give it.
fn undumped(core: &Core, modules: &[Module], file: &Mapping) -> Mapping {
    let load = process::module_at(modules, file.range.start).and_then(|module| {
        let from_file = || Symbolizer::default().binary(module);
        let first_page = core.read_up_to(module.base, FIRST_PAGE);
        let headers = if first_page.is_empty() { from_file()? } else { &first_page };
        loads(module.base, headers).into_iter().rfind(|(start, _)| *start < file.range.end)
    });
    load.map_or(file.clone(), |(_, load)| with_permissions(file.clone(), &load))
}

/// The arguments. `argc` and `argv` are on the main stack, a little below the strings.
pub(super) fn command_line(core: &Core) -> Option<Vec<String>> {
    const REACH: u64 = 1 << 20;
    const LONGEST_ARGUMENT: usize = 128 << 10;
    let strings = core.auxiliary(libc::AT_RANDOM);
    let stack = &core.segment_at(strings)?.mapping.range;
    let size = (strings - stack.start).min(REACH) & !7;
    let bytes = core.read_up_to(Address(strings.0 & !7) - size, size as usize);
    let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let pointers = (0..words.len()).rev().find_map(|index| {
        let (pointers, after) = words[index + 1..].split_at_checked(words[index] as usize)?;
        let are_strings = pointers.iter().all(|it| (strings.0..stack.end.0).contains(it));
        (!pointers.is_empty() && after.first() == Some(&0) && are_strings).then_some(pointers)
    })?;
    let read = |&pointer| {
        let limit = [256, LONGEST_ARGUMENT].into_iter();
        let bytes = limit.filter_map(|limit| core.read_c_string(Address(pointer), limit)).next()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    pointers.iter().map(read).collect()
}
