//! Reads and rewrites the tables through which modules find each other's functions.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use libc::{Elf64_Sym, PROT_EXEC, PROT_READ, PROT_WRITE};
use object::elf::{DT_GNU_HASH, DT_STRTAB, DT_SYMTAB, DT_VERSYM, DynamicTag};
use once_cell::sync::OnceCell;

use super::loaded;
use crate::base::Address;
use crate::handler::mapped::Mapped;
use crate::handler::modules::ElfImage;
use crate::handler::{machine, os};

/// `R_*_GLOB_DAT` and `R_*_JUMP_SLOT`.
const IMPORT_KINDS: [u32; 2] = if cfg!(target_arch = "x86_64") { [6, 7] } else { [1025, 1026] };

fn table<T>(image: &ElfImage, tag: DynamicTag) -> Option<*const T> {
    image.table(tag).map(|address| address.0 as *const T)
}

struct Symbols {
    entries: *const Elf64_Sym,
    names: *const libc::c_char,
}

impl Symbols {
    fn of(image: &ElfImage) -> Option<Self> {
        Some(Self { entries: table(image, DT_SYMTAB)?, names: table(image, DT_STRTAB)? })
    }

    /// # Safety
    /// `index` comes from one of the same module's tables.
    unsafe fn get(&self, index: usize) -> (*const Elf64_Sym, &'static CStr) {
        // SAFETY: the loader trusts the same tables.
        unsafe {
            let symbol = self.entries.add(index);
            (symbol, CStr::from_ptr(self.names.add((*symbol).st_name as usize)))
        }
    }
}

/// Every version of `name` that the module defines, by its GNU hash table. The default one is first.
fn definitions(image: &ElfImage, name: &CStr) -> Vec<*const Elf64_Sym> {
    let (Some(symbols), Some(header)) = (Symbols::of(image), table::<u32>(image, DT_GNU_HASH))
    else {
        return Vec::new();
    };
    let hash = name
        .to_bytes()
        .iter()
        .fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
    let (mut found, versions) = (Vec::new(), table::<u16>(image, DT_VERSYM));
    // SAFETY: this is the walk that the loader makes of the same table.
    unsafe {
        let [bucket_count, first_symbol, filter_words, _] =
            header.cast::<[u32; 4]>().read().map(|word| word as usize);
        let buckets = header.add(4 + 2 * filter_words);
        let mut index = (hash as usize)
            .checked_rem(bucket_count)
            .map_or(0, |bucket| *buckets.add(bucket) as usize);
        while index >= first_symbol.max(1) {
            let link = *buckets.add(bucket_count + index - first_symbol);
            let (symbol, symbol_name) = symbols.get(index);
            if link | 1 == hash | 1 && (*symbol).st_shndx != 0 && symbol_name == name {
                let is_old = versions.is_some_and(|versions| *versions.add(index) >> 15 == 1);
                found.insert(if is_old { found.len() } else { 0 }, symbol);
            }
            index = if link & 1 == 1 { 0 } else { index + 1 };
        }
    }
    found
}

/// The address and size of `name`, if this module defines it.
#[inline(never)]
pub(crate) fn defined_in(image: &ElfImage, name: &CStr) -> Option<(Address, u64)> {
    // SAFETY: it points into the module's symbol table.
    let symbol = unsafe { definitions(image, name).first()?.read() };
    Some((Address(image.bias) + symbol.st_value, symbol.st_size))
}

/// Whether the module refers to one of `names` other than through its PLT.
#[cfg(checks)]
pub(crate) fn takes_address(image: &ElfImage, names: &[&CStr]) -> bool {
    let Some(symbols) = Symbols::of(image) else { return false };
    image.symbolic_relocations().any(|&[_, info, _]| {
        // SAFETY: the symbol is the relocation's own.
        let name = || unsafe { symbols.get((info >> 32) as usize).1 };
        info as u32 != IMPORT_KINDS[1] && names.contains(&name())
    })
}

/// Whether the symbol is that of a resolver, which picks the function.
#[cfg(checks)]
pub(crate) fn is_indirect(image: &ElfImage, name: &CStr) -> bool {
    const STT_GNU_IFUNC: u8 = 10;
    // SAFETY: it points into the module's symbol table.
    definitions(image, name).iter().any(|it| unsafe { (**it).st_info } & 0xf == STT_GNU_IFUNC)
}

/// The modules that make up the C library, in load order.
pub(crate) fn c_library() -> &'static [ElfImage] {
    const NAMES: [&[u8]; 4] = [b"libc.so", b"libc.musl", b"ld-musl", b"libpthread.so"];
    static IMAGES: OnceCell<Vec<ElfImage>> = OnceCell::new();
    IMAGES.get_or_init(|| {
        let mut images = Vec::new();
        loaded::each(|path, image| {
            let name =
                std::path::Path::new(path).file_name().unwrap_or_default().as_encoded_bytes();
            if NAMES.iter().any(|start| name.starts_with(start)) {
                images.push(*image);
            }
        });
        images
    })
}

pub(super) fn in_c_library(name: &CStr) -> Option<(Address, u64)> {
    c_library().iter().find_map(|image| defined_in(image, name))
}

/// Makes every later lookup of each name in this module give its replacement, in place of the address.
pub(crate) fn redefine(image: &ElfImage, swaps: &[(&CStr, Address, usize)]) {
    let mut changes = Vec::new();
    for &(name, real, replacement) in swaps {
        // SAFETY: it points into the module's symbol table.
        let is_real = |symbol: &*const Elf64_Sym| unsafe { (**symbol).st_value } == real.0.wrapping_sub(image.bias);
        changes.extend(
            definitions(image, name).into_iter().filter(is_real).map(|it| (it, replacement)),
        );
    }
    changes.sort_by_cached_key(|&(symbol, _)| symbol as u64);
    let mut patcher = Patcher::of(image);
    // The symbols are strewn over one table, which is opened once for them all.
    patcher.reach = changes.last().map_or(0, |&(last, _)| last.wrapping_add(1) as u64 - 1);
    for (symbol, replacement) in changes {
        let field = Address::of(symbol) + std::mem::offset_of!(Elf64_Sym, st_value) as u64;
        patcher.store(field, (replacement as u64).wrapping_sub(image.bias));
    }
}

/// `None` if the system refuses.
///
/// # Safety
/// `address` is in a module's code, which may run meanwhile, and `code` is right there.
pub(super) unsafe fn write_code<T>(address: Address, code: T) -> Option<()> {
    let (first, end) = (os::page_of(address.0), (address + size_of::<T>() as u64).0);
    // SAFETY: the pages keep every right that they have, and the caller vouches for the code.
    unsafe {
        let protect =
            |more| libc::mprotect(first as _, (end - first) as _, PROT_READ | PROT_EXEC | more);
        (protect(PROT_WRITE) == 0).then(|| (address.0 as *mut T).write_unaligned(code))?;
        machine::publish_code(address);
        protect(0);
    }
    Some(())
}

/// Offers each import's address and name to `replace`, and stores what it returns. It allocates nothing.
pub(crate) fn rebind(
    image: &ElfImage,
    replace: impl Fn(usize, &dyn Fn() -> &'static CStr) -> Option<usize>,
) {
    let Some(symbols) = Symbols::of(image) else { return };
    let mut patcher = Patcher::of(image);
    for &[offset, info, _] in image.symbolic_relocations() {
        if !IMPORT_KINDS.contains(&(info as u32)) {
            continue;
        }
        let slot = Address(image.bias) + offset;
        // SAFETY: the slot and the symbol are the relocation's own.
        let (bound, name) = unsafe {
            ((slot.0 as *const usize).read_volatile(), || symbols.get((info >> 32) as usize).1)
        };
        if let Some(replacement) = replace(bound, &name) {
            patcher.store(slot, replacement as u64);
        }
    }
}

/// Replaces a pointer that a module keeps among its sealed data, as opposed to importing it.
pub(super) fn repoint(image: &ElfImage, old: usize, new: usize) {
    let mut patcher = Patcher::of(image);
    for sealed in image.segments(&Mapped, libc::PT_GNU_RELRO) {
        let start = image.start_of(&sealed).0;
        for word in (start.next_multiple_of(8)..start + sealed.p_memsz).step_by(8) {
            // SAFETY: it is an aligned word of a loaded segment.
            if unsafe { (word as *const usize).read_volatile() } == old {
                patcher.store(Address(word), new as u64);
            }
        }
    }
}

/// Offers each word of a module's variables to `replace`, and stores what it returns.
#[cfg(checks)]
pub(crate) fn repoint_data(
    image: &ElfImage,
    is_readable: fn(Address) -> bool,
    replace: impl Fn(usize) -> Option<usize>,
) {
    /// Beyond this much, zeroed data is a buffer.
    const MOST_ZEROED: u64 = 4 << 20;
    let (mut patcher, page) = (Patcher::of(image), os::page_size());
    for data in image.segments(&Mapped, libc::PT_LOAD).filter(|it| it.p_flags & libc::PF_W != 0) {
        let start = image.start_of(&data).0.next_multiple_of(8);
        let end = (image.start_of(&data).0 + data.p_memsz.min(data.p_filesz + MOST_ZEROED)) & !7;
        let pages = (os::page_of(start)..end).step_by(page as usize);
        for first in pages.filter(|&first| is_readable(Address(first))) {
            for word in (first.max(start)..end.min(first + page)).step_by(8) {
                // SAFETY: it is an aligned word of a readable page.
                let value = unsafe { (word as *const usize).read_volatile() };
                if let Some(new) = Some(value).filter(|&it| it != 0).and_then(&replace) {
                    patcher.store(Address(word), new as u64);
                }
            }
        }
    }
}

/// Stores words in a module, and leaves each page's protection as it was.
struct Patcher<'a> {
    image: &'a ElfImage,
    /// The pages that are writable for the moment, and their usual protection. Imports lie close together.
    opened: Option<(Range<u64>, i32)>,
    /// Pages are opened up to this address at least. It is in the same segment as the words.
    reach: u64,
}

impl<'a> Patcher<'a> {
    fn of(image: &'a ElfImage) -> Self {
        Self { image, opened: None, reach: 0 }
    }

    /// If the system refuses, the word stays as it is.
    fn store(&mut self, address: Address, word: u64) {
        let Some(usual) = self.protection(address) else { return };
        let is_open = self.opened.as_ref().is_some_and(|(pages, _)| pages.contains(&address.0));
        if usual & PROT_WRITE == 0 && !is_open {
            self.close();
            let pages =
                os::page_of(address.0)..os::page_of(address.0.max(self.reach)) + os::page_size();
            if !protect(&pages, usual | PROT_WRITE) {
                return;
            }
            self.opened = Some((pages, usual));
        }
        // SAFETY: the word is this module's, aligned, and on a page that can be written.
        unsafe { AtomicU64::from_ptr(address.0 as *mut u64).store(word, Ordering::SeqCst) };
    }

    fn protection(&self, address: Address) -> Option<i32> {
        let image = self.image;
        let mut loads = image.segments(&Mapped, libc::PT_LOAD);
        let load = loads.find(|load| address - image.start_of(load) < load.p_memsz)?;
        let is_sealed = image.segments(&Mapped, libc::PT_GNU_RELRO).any(|relro| {
            let start = image.start_of(&relro).0;
            (os::page_of(start)..os::page_of(start + relro.p_memsz)).contains(&address.0)
        });
        let write = if load.p_flags & libc::PF_W != 0 && !is_sealed { PROT_WRITE } else { 0 };
        Some(PROT_READ | write | if load.p_flags & libc::PF_X != 0 { PROT_EXEC } else { 0 })
    }

    fn close(&mut self) {
        if let Some((pages, usual)) = self.opened.take() {
            protect(&pages, usual);
        }
    }
}

impl Drop for Patcher<'_> {
    fn drop(&mut self) {
        self.close();
    }
}

fn protect(pages: &Range<u64>, protection: i32) -> bool {
    // SAFETY: the pages are a module's, and keep every right that they usually have.
    unsafe { libc::mprotect(pages.start as _, (pages.end - pages.start) as _, protection) == 0 }
}
