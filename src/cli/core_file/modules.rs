//! Which binaries a core's process had loaded, and which files on this machine are those.

use std::path::{Path, PathBuf};

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::FileHeader;

use super::file::Core;
use super::memory::Restored;
use crate::handler::modules::{ElfImage, link_maps};
use crate::process::{self, Address, Arch, Mapping, MemoryExt, Module, path_from};
use crate::symbols::Symbolizer;

/// How much of a binary's start the kernel puts in a core, so that it can be recognised.
pub(super) const FIRST_PAGE: usize = 4096;
const LONGEST_PATH: usize = 4096;

pub(super) struct Finder<'a> {
    pub core: &'a Core,
    pub symbols: &'a Symbolizer,
    /// The core's own path. A program may lie beside it.
    pub path: &'a Path,
}

impl Finder<'_> {
    /// Sorted by address.
    pub fn modules(&self) -> Vec<Module> {
        let mut modules = match self.core.notes.files.as_slice() {
            [] => self.by_loader().unwrap_or_default(),
            files => self.by_mappings(files),
        };
        let vdso = self.core.auxiliary(libc::AT_SYSINFO_EHDR);
        modules.extend(ElfImage::at(self.core, vdso).map(|it| described(&it, "[vdso]".into())));
        modules.retain(|module| module.base.0.checked_add(module.size).is_some());
        modules.sort_by_key(|module| module.base);
        modules.dedup_by(|later, earlier| {
            earlier.size = earlier.size.min(later.base - earlier.base);
            later.base == earlier.base
        });
        modules
    }

    fn by_mappings(&self, files: &[Mapping]) -> Vec<Module> {
        let mut modules = Vec::<Module>::new();
        for run in files.chunk_by(|one, next| one.name == next.name) {
            // gdb leaves out code that is as in its file, and so does not say that it is code.
            let may_run = |it: &Mapping| {
                let segment = self.core.segment_at(it.range.start);
                segment.map_or(run.len() > 1, |segment| segment.mapping.executable)
            };
            let name = run[0].name.as_os_str().as_encoded_bytes();
            let path = path_from(name.strip_suffix(b" (deleted)").unwrap_or(name));
            if path.to_string_lossy().starts_with("/memfd:") && !self.has_header(run[0].range.start)
            {
                continue;
            }
            for (index, first) in run.iter().enumerate().filter(|(_, it)| it.file_offset == 0) {
                let base = first.range.start;
                let is_new = modules.last().is_none_or(|last| !last.range().contains(&base));
                if is_new && run[index..].iter().take(8).any(may_run) {
                    let size = run[run.len() - 1].range.end - base;
                    modules.extend(self.module(base, size, path.clone()));
                }
            }
        }
        modules
    }

    /// For a core that lists no files: the program by its name, and the libraries by the loader's list.
    fn by_loader(&self) -> Option<Vec<Module>> {
        let name = self.core.read_c_string(self.core.auxiliary(libc::AT_EXECFN), LONGEST_PATH)?;
        // The program headers follow the ELF header, on its page.
        let base = Address(self.core.auxiliary(libc::AT_PHDR).0 & !0xfff);
        let size_at = |base| self.core.segment_at(base).map(|it| it.mapping.range.end - base);
        let program = [self.module(base, size_at(base)?, path_from(&name))?];
        let memory = Restored::new(self.core, &program, &[], self.symbols);
        let libraries = link_maps(&memory, ElfImage::at(&memory, base).as_ref()).filter_map(|it| {
            let name = memory.read_c_string(it.name, LONGEST_PATH)?;
            self.module(it.bias, size_at(it.bias)?, path_from(&name))
        });
        Some(program.iter().cloned().chain(libraries).collect())
    }

    /// `None` if the core shows that what is at `base` is no binary. `size` is an estimate.
    fn module(&self, base: Address, size: u64, path: PathBuf) -> Option<Module> {
        let first_page = self.core.read_up_to(base, FIRST_PAGE);
        let module = match ElfImage::at(self.core, base) {
            Some(image) => described(&image, path),
            None if first_page.is_empty() || self.has_header(base) => {
                Module { base, size, path, ..Module::default() }
            }
            None => return None,
        };
        if !module.build_id.is_empty() {
            return Some(module);
        }
        let beside = module.path.file_name().map(|name| self.path.with_file_name(name));
        let places = self.symbols.files_named_like(&module.path).into_iter();
        let found = places.chain([module.path.clone()]).chain(beside).find_map(|place| {
            let candidate = Module { mapped_file: Some(place), ..module.clone() };
            let file = Symbolizer::default().binary(&candidate)?;
            let size =
                self.size_if_it_fits(base, file).filter(|_| file.starts_with(&first_page))?;
            Some(Module { size, ..candidate })
        });
        Some(found.unwrap_or(module))
    }

    pub fn has_header(&self, base: Address) -> bool {
        self.core.read_up_to(base, 4) == b"\x7fELF"
    }

    /// The size of the file in memory, if it is for this CPU and its code ends where a mapping does.
    fn size_if_it_fits(&self, base: Address, file: &[u8]) -> Option<u64> {
        let machine = if self.core.arch == Arch::X86_64 { elf::EM_X86_64 } else { elf::EM_AARCH64 };
        (FileHeader64::<LE>::parse(file).ok()?.e_machine(LE) == machine).then_some(())?;
        let page = self.core.auxiliary(libc::AT_PAGESZ).0.max(FIRST_PAGE as u64);
        let end = |(start, it): &(Address, ProgramHeader64<LE>)| *start + it.p_memsz.get(LE);
        let loads = loads(base, file);
        let fits =
            loads.iter().filter(|(_, it)| it.p_flags.get(LE).contains(elf::PF_X)).all(|it| {
                let last = end(it) - 1;
                let mapping = process::mapping_at(&self.core.notes.files, last);
                let mapping = mapping.or_else(|| Some(&self.core.segment_at(last)?.mapping));
                mapping.is_some_and(|mapping| mapping.range.end - last <= page)
            });
        Some(loads.iter().map(end).max().filter(|_| fits)? - base)
    }
}

fn described(image: &ElfImage, path: PathBuf) -> Module {
    let build_id = image.build_id.as_bytes().to_vec();
    Module { base: image.base, size: image.size, path, build_id, mapped_file: None }
}

/// The loaded segments of a binary that starts with these bytes, each with its address.
pub(super) fn loads(base: Address, start: &[u8]) -> Vec<(Address, ProgramHeader64<LE>)> {
    let headers = FileHeader64::<LE>::parse(start).and_then(|it| it.program_headers(LE, start));
    let loads = headers.unwrap_or_default().iter().filter(|it| it.p_type.get(LE) == elf::PT_LOAD);
    let linked =
        loads.clone().next().map(|it| it.p_vaddr.get(LE).wrapping_sub(it.p_offset.get(LE)));
    loads.map(|it| (base + it.p_vaddr.get(LE) - linked.unwrap_or(0), *it)).collect()
}
