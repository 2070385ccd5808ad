//! Makes a program of our own module, in which nothing of the host's runs.
//!
//! The loader is given an edited copy of the module, in memory. The copy needs only the C library, has no
//! constructor, exports nothing, and can do without any import. It holds just the pages that the loader
//! reads; its entry point maps the rest from the real file. So its cost hardly grows with the module.

use core::ffi::CStr;
use core::mem::offset_of;
use core::sync::atomic::AtomicU64;

use libc::{Elf64_Ehdr, Elf64_Sym, PF_W, PF_X, PT_DYNAMIC, PT_LOAD};
use object::elf::*;

use super::launch::{Launcher, MODULE_FD, move_to};
use super::modules::{self, ElfImage};
use super::os::{self, File, syscall};
use super::{machine, own_file};
use crate::base::text::Text;
use crate::base::{Address, Memory};
use crate::handler::failure::EXIT_UNABLE;
use crate::handler::incident::Incident;
use crate::handler::mapped::Mapped;
use crate::handler::notes::read_value;

/// The reporter's variable, which holds the address of the [`Incident`].
pub(crate) const MARKER: &CStr = c"LASTGASP_REPORTER";
const COPY_FD: i32 = 6;

/// What [`machine::start_reporter`] does. Each row is a segment to map: its distance from this table,
/// size, protection and offset in the file. A row of size 0 gives the function to call.
/// It is only ever filled in in the copy, and is not all zeros so that it has a place in the file.
pub(super) static START_TABLE: [[AtomicU64; 4]; 8] =
    [const { [const { AtomicU64::new(1) }; 4] }; 8];

/// Becomes the reporter, or returns an exit status.
pub(super) fn exec(launcher: &Launcher, incident: &Incident) -> i32 {
    let mut marker = Text::<64>::of(MARKER.to_bytes());
    marker.print(format_args!("={}", Address::of(incident).0));
    let (marker, search_path) =
        (marker.as_c_str().as_ptr(), launcher.search_path.as_c_str().as_ptr());
    let environment = [marker, c"LD_BIND_NOW=1".as_ptr(), search_path, core::ptr::null()];
    let arguments = [c"lastgasp-reporter".as_ptr(), c"/proc/self/fd/6".as_ptr(), core::ptr::null()];
    // A static executable has no library, and our constructor is its first.
    let program = match launcher.loader.is_empty() {
        true => c"/proc/self/exe",
        false => {
            let Some(copy) = EditedCopy::make(launcher) else { return EXIT_UNABLE };
            move_to(Some(copy), COPY_FD);
            launcher.loader.as_c_str()
        }
    };
    // SAFETY: all are C strings, and both lists end in null.
    unsafe {
        syscall!(SYS_prctl, libc::PR_SET_NO_NEW_PRIVS, 1).ok();
        syscall!(SYS_execve, program.as_ptr(), arguments.as_ptr(), environment.as_ptr()).ok();
    }
    EXIT_UNABLE
}

/// Places in it are named by their addresses in the loaded module.
struct EditedCopy {
    image: ElfImage,
    file: File,
}

impl EditedCopy {
    fn make(launcher: &Launcher) -> Option<File> {
        let copy = Self { image: modules::own()?, file: own_file::in_memory().ok()? };
        copy.add_pages()?;
        let c_library = copy.drop_dependencies()?;
        copy.drop_versions(c_library)?;
        copy.loosen_symbols()?;
        copy.hide_exports()?;
        copy.set_start(launcher.run_fresh as usize)?;
        Some(copy.file)
    }

    /// The loader's tables, which every linker puts first with the relocations last; the entry point; and
    /// the data.
    fn add_pages(&self) -> Option<()> {
        const PAGE: u64 = 4096;
        let relocations = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ), (DT_RELR, DT_RELRSZ)];
        let ends = relocations.into_iter().filter_map(|(start, size)| {
            self.offset_of(self.image.table(start)?)?.checked_add(self.image.value(size)?)
        });
        self.add(0, ends.max()?.saturating_add(PAGE))?;
        self.add(self.offset_of(Address::of(machine::start_reporter as *const ()))?, 256)?;
        let mut data = self.image.segments(&Mapped, PT_LOAD).filter(|it| it.p_flags & PF_W != 0);
        data.try_for_each(|load| self.add(load.p_offset, load.p_filesz))?;
        let ends =
            self.image.segments(&Mapped, PT_LOAD).map(|it| it.p_offset.wrapping_add(it.p_filesz));
        // SAFETY: it takes no pointer.
        unsafe { syscall!(SYS_ftruncate, self.file.0, ends.max()?) }.ok().map(drop)
    }

    fn add(&self, mut offset: u64, size: u64) -> Option<()> {
        // SAFETY: `offset` outlives the calls.
        unsafe {
            syscall!(SYS_lseek, self.file.0, offset, libc::SEEK_SET).ok()?;
            let sent = syscall!(SYS_sendfile, self.file.0, MODULE_FD, &raw mut offset, size);
            (sent == Ok(size as usize)).then_some(())
        }
    }

    /// Leaves only the C library, and no constructor. Returns the offset of that library's name.
    fn drop_dependencies(&self) -> Option<u64> {
        /// In the range that is kept for operating systems. No loader knows it.
        const IGNORED: u64 = 0x6000_4c47;
        const UNWANTED: [DynamicTag; 9] = [
            DT_INIT,
            DT_INIT_ARRAY,
            DT_PREINIT_ARRAY,
            DT_RPATH,
            DT_RUNPATH,
            DT_AUDIT,
            DT_DEPAUDIT,
            DT_AUXILIARY,
            DT_FILTER,
        ];
        let mut needed = self.image.dynamic(&Mapped).filter(|(tag, _)| *tag == DT_NEEDED);
        let (_, c_library) = needed.find(|&(_, name)| self.is_named(name, &[b"libc."]))?;
        let mut entry = self.image.start_of(&self.image.segments(&Mapped, PT_DYNAMIC).next()?);
        for (tag, value) in self.image.dynamic(&Mapped) {
            if UNWANTED.contains(&tag) || (tag == DT_NEEDED && !self.is_c_library(value)) {
                self.store(entry, &IGNORED)?;
            }
            entry = entry + 16;
        }
        Some(c_library)
    }

    /// The versions that were needed of a dropped library become optional ones of the C library.
    fn drop_versions(&self, c_library: u64) -> Option<()> {
        // `Elf64_Verneed` and `Elf64_Vernaux` both end in the distance to the next, which is 0 in the last.
        let list = |first: Option<Address>| {
            core::iter::successors(first, |&entry| {
                Mapped
                    .read_u32(entry + 12)
                    .filter(|&next| next != 0)
                    .map(|next| entry + next.into())
            })
        };
        for file in list(self.image.table(DT_VERNEED)) {
            if !self.is_c_library(Mapped.read_u32(file + 4)?.into()) {
                self.store(file + 4, &(c_library as u32))?;
                let mut versions = list(Some(file + Mapped.read_u32(file + 8)?.into()));
                versions.try_for_each(|version| self.store(version + 4, &VER_FLG_WEAK.0))?;
            }
        }
        Some(())
    }

    /// Makes each import weak and each definition local, and has no resolver of an indirect function run.
    fn loosen_symbols(&self) -> Option<()> {
        const WEAK: u8 = 2 << 4;
        const FUNCTION: u8 = 2;
        const INDIRECT_FUNCTION: u8 = 10;
        let [copy, indirect] = if cfg!(target_arch = "x86_64") { [5, 37] } else { [1024, 1032] };
        let symbols = self.image.table(DT_SYMTAB)?;
        for relocation @ &[_, info, _] in self.image.symbolic_relocations() {
            let place = symbols + (info >> 32).wrapping_mul(size_of::<Elf64_Sym>() as u64);
            // SAFETY: a symbol is integers only.
            let symbol: Elf64_Sym = unsafe { read_value(&Mapped, place) }?;
            let kind = Some(symbol.st_info & 15).filter(|&it| it != INDIRECT_FUNCTION);
            let binding = if symbol.st_shndx == 0 || info as u32 == copy { WEAK } else { 0 };
            let loosened = binding | kind.unwrap_or(FUNCTION);
            if info as u32 == indirect {
                self.store(Address::of(relocation) + 8, &0u64)?;
            } else if info >> 32 != 0 && loosened != symbol.st_info {
                self.store(place + offset_of!(Elf64_Sym, st_info) as u64, &loosened)?;
            }
        }
        Some(())
    }

    /// Empties the hash table, or the loader would call the module's own `malloc` before it is mapped.
    fn hide_exports(&self) -> Option<()> {
        static ZEROS: [u8; 512] = [0; 512];
        let (start, size) = match self.image.table(DT_GNU_HASH) {
            // Its Bloom filter.
            Some(table) => (table + 16, u64::from(Mapped.read_u32(table + 8)?).wrapping_mul(8)),
            // Its buckets.
            None => {
                let table = self.image.table(DT_HASH)?;
                (table + 8, u64::from(Mapped.read_u32(table)?).wrapping_mul(4))
            }
        };
        (0..size).step_by(ZEROS.len()).try_for_each(|done| {
            self.store(
                start + done,
                ZEROS.get(..size.wrapping_sub(done) as usize).unwrap_or(&ZEROS),
            )
        })
    }

    fn set_start(&self, main: usize) -> Option<()> {
        let (table, mut rows) = (Address::of(&START_TABLE), [[0u64; 4]; 8]);
        let code = self.image.segments(&Mapped, PT_LOAD).filter(|load| load.p_flags & PF_W == 0);
        let mut free = rows.iter_mut();
        for load in code {
            let (start, offset) = (self.image.start_of(&load), os::page_of(load.p_offset));
            let slack = load.p_offset.wrapping_sub(offset);
            let access =
                libc::PROT_READ | if load.p_flags & PF_X == 0 { 0 } else { libc::PROT_EXEC };
            *free.next()? =
                [start - slack - table, load.p_filesz.wrapping_add(slack), access as u64, offset];
        }
        *free.next()? = [Address(main as u64) - table, 0, 0, 0];
        self.store(table, &rows)?;
        let entry = Address::of(machine::start_reporter as *const ()) - self.image.bias;
        self.store(self.image.base + offset_of!(Elf64_Ehdr, e_entry) as u64, &entry)
    }

    fn is_c_library(&self, name: u64) -> bool {
        self.is_named(name, &[b"libc.", b"libm.", b"libpthread.", b"libdl.", b"librt.", b"ld-"])
    }

    /// `name` is an offset in the string table.
    fn is_named(&self, name: u64, starts: &[&[u8]]) -> bool {
        let text =
            self.image.table(DT_STRTAB).map(|strings| Text::<16>::read(&Mapped, strings + name));
        text.is_some_and(|text| starts.iter().any(|start| text.as_bytes().starts_with(start)))
    }

    #[inline(never)]
    fn store<T: ?Sized>(&self, address: Address, value: &T) -> Option<()> {
        let (start, size) = (core::ptr::from_ref(value).addr(), size_of_val(value));
        own_file::write_at(&self.file, start, size, self.offset_of(address)?).ok()
    }

    #[inline(never)]
    fn offset_of(&self, address: Address) -> Option<u64> {
        self.image.segments(&Mapped, PT_LOAD).find_map(|load| {
            let within = address - self.image.start_of(&load);
            (within < load.p_filesz).then_some(load.p_offset.wrapping_add(within))
        })
    }
}
