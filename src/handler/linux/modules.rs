//! Loaded modules, read from memory without the loader's lock or `/proc`.

use libc::{Elf64_Ehdr, Elf64_Phdr};
use object::elf::*;

use super::{machine, os};
use crate::base::text::Text;
use crate::base::{Address, Memory};
use crate::handler::incident::{Landmarks, PLAN, PathText};
use crate::handler::mapped::Mapped;
use crate::handler::notes::read_value;

/// Bounds every list here, since a wreck may have made one circular.
const MOST_ENTRIES: usize = 4096;

/// An ELF file in memory.
#[derive(Clone, Copy)]
pub(crate) struct ElfImage {
    pub base: Address,
    pub size: u64,
    pub build_id: Text<65>,
    /// What was added to the file's addresses.
    pub bias: u64,
    header: Elf64_Ehdr,
}

impl ElfImage {
    /// The image whose header is at `base`.
    pub fn at(memory: &dyn Memory, base: Address) -> Option<Self> {
        // SAFETY: the header is integers only.
        let header: Elf64_Ehdr = unsafe { read_value(memory, base) }
            .filter(|header: &Elf64_Ehdr| header.e_ident.starts_with(b"\x7fELF\x02"))?;
        let mut image = Self { base, size: 0, build_id: Text::EMPTY, bias: 0, header };
        let first = image.segments(memory, libc::PT_LOAD).next()?;
        let start = first.p_vaddr.wrapping_sub(first.p_offset);
        let end = image
            .segments(memory, libc::PT_LOAD)
            .map(|load| load.p_vaddr.wrapping_add(load.p_memsz))
            .max()?;
        (image.bias, image.size) = (base.0.wrapping_sub(start), end.checked_sub(start)?);
        if let Some((id, len)) = image.notes(memory, b"GNU\0", 3).next() {
            image.build_id.fill(len, |room| memory.read_some(id, room));
        }
        Some(image)
    }

    pub fn segments<'a>(
        &self,
        memory: &'a dyn Memory,
        kind: u32,
    ) -> impl Iterator<Item = Elf64_Phdr> + use<'a> {
        let table = self.base + self.header.e_phoff;
        let entry =
            move |index: u16| table + u64::from(index).wrapping_mul(size_of::<Elf64_Phdr>() as u64);
        // SAFETY: a program header is integers only.
        let all = (0..self.header.e_phnum.min(256))
            .map_while(move |index| unsafe { read_value(memory, entry(index)) });
        all.filter(move |segment: &Elf64_Phdr| segment.p_type == kind)
    }

    pub fn contains(&self, address: Address) -> bool {
        address - self.base < self.size
    }

    pub fn start_of(&self, segment: &Elf64_Phdr) -> Address {
        Address(self.bias) + segment.p_vaddr
    }

    /// Where the description of each note with this name and type is, and its length.
    pub fn notes<'a>(
        &self,
        memory: &'a dyn Memory,
        name: &[u8; 4],
        kind: u32,
    ) -> impl Iterator<Item = (Address, usize)> + use<'a> {
        let (bias, wanted) = (Address(self.bias), [4, kind, u32::from_le_bytes(*name)]);
        let all = self.segments(memory, libc::PT_NOTE).flat_map(move |segment| {
            let slack = if segment.p_align == 8 { 7 } else { 3 };
            let align = move |address: Address| Address((address + slack).0 & !slack);
            let start = bias + segment.p_vaddr;
            let mut next = start;
            core::iter::from_fn(move || {
                let note = Some(next)
                    .filter(|&note| (note + 16) - start <= segment.p_memsz.min(1 << 16))?;
                // SAFETY: any bytes are four integers.
                let [name_len, len, kind, name]: [u32; 4] = unsafe { read_value(memory, note) }?;
                let description = align(note + 12 + u64::from(name_len));
                next = align(description + u64::from(len));
                Some(([name_len, kind, name], description, len as usize))
            })
        });
        all.filter(move |(found, ..)| *found == wanted)
            .map(|(_, description, len)| (description, len))
    }

    /// Writing over a library's file replaces all its pages in memory, even those that the loader changed.
    /// glibc's leaves a mark that tells: it adds the bias to the addresses in a writable dynamic section.
    pub fn was_overwritten(&self, memory: &dyn Memory) -> bool {
        let is_marked = |(tag, at)| tag == DT_STRTAB && Address(at) - self.base < self.size;
        cfg!(target_env = "gnu")
            && self.segments(memory, libc::PT_DYNAMIC).any(|it| it.p_flags & libc::PF_W != 0)
            && !self.dynamic(memory).any(is_marked)
    }

    /// The tags and values of the dynamic section.
    pub fn dynamic<'a>(
        &self,
        memory: &'a dyn Memory,
    ) -> impl Iterator<Item = (DynamicTag, u64)> + use<'a> {
        let table =
            self.segments(memory, libc::PT_DYNAMIC).next().map(|segment| self.start_of(&segment));
        (0..MOST_ENTRIES as u64).map_while(move |index| {
            // SAFETY: any bytes are two integers.
            let [tag, value]: [u64; 2] =
                unsafe { read_value(memory, table? + index.wrapping_mul(16)) }?;
            (tag != 0).then_some((DynamicTag(tag as i64), value))
        })
    }
}

/// For a module of this process that stays loaded.
impl ElfImage {
    #[inline(never)]
    pub fn value(&self, wanted: DynamicTag) -> Option<u64> {
        self.dynamic(&Mapped).find(|(tag, _)| *tag == wanted).map(|(_, value)| value)
    }

    /// glibc adds the bias to some of these entries in place; musl and the vDSO do not.
    #[inline(never)]
    pub fn table(&self, tag: DynamicTag) -> Option<Address> {
        let address = Address(self.value(tag)?);
        Some(if address < self.base { address + self.bias } else { address })
    }

    /// Its `Elf64_Rela` entries, less the relative ones, of which a large library has hundreds of thousands.
    pub fn symbolic_relocations(&self) -> impl Iterator<Item = &'static [u64; 3]> {
        let relative = self.value(DT_RELACOUNT).unwrap_or(0) as usize;
        let tables = [(DT_RELA, DT_RELASZ, relative), (DT_JMPREL, DT_PLTRELSZ, 0)];
        let tables = tables.into_iter().filter_map(|(start, size, skip)| {
            let (start, count) = (self.table(start)?.0 as *const [u64; 3], self.value(size)? / 24);
            // SAFETY: these are the entries that the loader has applied.
            unsafe { core::slice::from_raw_parts(start, count as usize) }.get(skip..)
        });
        tables.flatten()
    }
}

/// The module that holds this copy of lastgasp, even once the loader has forgotten it.
pub(crate) fn own() -> Option<ElfImage> {
    unsafe extern "C" {
        /// The linker puts this on the ELF header.
        static __ehdr_start: u8;
    }
    ElfImage::at(&Mapped, Address::of(&raw const __ehdr_start))
}

fn executable(memory: &dyn Memory) -> Option<ElfImage> {
    // The program headers follow the ELF header, on its page.
    let by_kernel = || Address(os::auxiliary(libc::AT_PHDR).0 & !0xfff);
    ElfImage::at(memory, PLAN.get().map_or_else(by_kernel, |plan| plan.landmarks.executable))
}

/// An entry of the list that the loader keeps for debuggers.
#[derive(Clone, Copy)]
pub(crate) struct LinkMap {
    /// Only the unloading of a library needs it.
    #[cfg_attr(not(target_env = "gnu"), allow(dead_code))]
    pub address: Address,
    pub bias: Address,
    pub name: Address,
}

/// The libraries in load order. An entry is only read when it is asked for.
pub(crate) fn link_maps<'a>(
    memory: &'a dyn Memory,
    executable: Option<&ElfImage>,
) -> impl Iterator<Item = LinkMap> + use<'a> {
    let debug = executable.and_then(|it| it.dynamic(memory).find(|(tag, _)| *tag == DT_DEBUG));
    let debug = debug.map(|(_, debug)| Address(debug)).filter(|debug| debug.0 != 0);
    let mut next = debug.and_then(|debug| memory.read_address(debug + 8));
    let entries = core::iter::from_fn(move || {
        let address = next.filter(|address| address.0 != 0)?;
        // SAFETY: any bytes are four addresses. The third is that of the dynamic section.
        let [bias, name, _, following] = unsafe { read_value::<[Address; 4]>(memory, address) }?;
        next = Some(following);
        Some(LinkMap { address, bias, name })
    });
    entries.skip(1).take(MOST_ENTRIES)
}

/// The libraries up to the loader, which the program started with and so are never unloaded.
pub(crate) fn permanent(executable: Option<&ElfImage>) -> impl Iterator<Item = LinkMap> + use<> {
    let loader = os::auxiliary(libc::AT_BASE);
    let (mut all, mut is_over) = (link_maps(&Mapped, executable), loader.0 == 0);
    core::iter::from_fn(move || {
        let entry = if is_over { None } else { all.next() }?;
        is_over = entry.bias == loader;
        Some(entry)
    })
}

/// Whether `address` is in the executable or in a [`permanent`] library.
pub(crate) fn is_permanent(address: Address) -> bool {
    let executable = executable(&Mapped);
    let biases = permanent(executable.as_ref()).map(|it| it.bias).filter(|bias| bias.0 != 0);
    let nearest = biases.filter(|&bias| bias <= address).max();
    let mut images = executable.into_iter().chain(nearest.and_then(|it| ElfImage::at(&Mapped, it)));
    images.any(|image| image.contains(address))
}

/// The module that holds `address`. With `only_permanent`, nothing that can go away is read.
pub(super) fn containing(
    memory: &dyn Memory,
    address: Address,
    only_permanent: bool,
) -> Option<ElfImage> {
    let holds = |image: &ElfImage| image.contains(address);
    own().filter(holds).or_else(|| {
        let executable = executable(memory);
        let nearest = |all: &mut dyn Iterator<Item = LinkMap>| {
            let bias =
                all.map(|it| it.bias).filter(|&bias| bias.0 != 0 && bias <= address).max()?;
            ElfImage::at(memory, bias).filter(holds)
        };
        executable.filter(holds).or_else(|| match only_permanent {
            true => nearest(&mut permanent(executable.as_ref())),
            false => nearest(&mut link_maps(memory, executable.as_ref())),
        })
    })
}

/// Whether the executable's code just before `pc` loads the address of a string that starts with `text`.
pub(crate) fn executable_refers_to(text: &[u8], pc: Address) -> bool {
    const NEAR: u64 = 128;
    let Some(image) = executable(&Mapped) else { return false };
    let bytes = |start: Address, len: u64| {
        let mut loads =
            image.segments(&Mapped, libc::PT_LOAD).filter(|it| it.p_flags & libc::PF_R != 0);
        let is_mapped = image.contains(start)
            && loads.any(|it| it.p_filesz.checked_sub(start - image.start_of(&it)) >= Some(len));
        // SAFETY: the range is in a readable segment of the executable.
        is_mapped
            .then(|| unsafe { core::slice::from_raw_parts(start.0 as *const u8, len as usize) })
    };
    let is_text = |constant| bytes(constant, text.len() as u64) == Some(text);
    bytes(pc - NEAR, NEAR).is_some_and(|code| machine::constants_in(code, pc - NEAR).any(is_text))
}

/// The executable, then the libraries, each with its path.
pub(crate) fn loaded<'a>(
    memory: &'a dyn Memory,
    landmarks: &Landmarks,
) -> impl Iterator<Item = (ElfImage, PathText)> + use<'a> {
    let executable = ElfImage::at(memory, landmarks.executable);
    let libraries = link_maps(memory, executable.as_ref()).filter_map(move |entry| {
        let image =
            ElfImage::at(memory, entry.bias).filter(|image| !image.was_overwritten(memory))?;
        Some((image, absolute_path(memory, entry.name)))
    });
    let started_as = landmarks.startup_strings.1;
    let executable = executable.map(|image| {
        // qemu-user answers for its guest only to the first; only the second outlives the main thread.
        let mut path: PathText = os::read_link(c"/proc/self/exe");
        if path.is_empty() {
            path = os::read_link(c"/proc/thread-self/exe");
        }
        (image, if path.is_empty() { absolute_path(memory, started_as) } else { path })
    });
    executable.into_iter().chain(libraries)
}

/// The path at `name`. A relative one is taken from the working directory, which may have changed
/// since; readers check the build id.
fn absolute_path(memory: &dyn Memory, name: Address) -> PathText {
    let (given, mut path) = (PathText::read(memory, name), PathText::EMPTY);
    let given = given.as_bytes();
    let is_relative = given.contains(&b'/') && !given.starts_with(b"/");
    if is_relative && path.fill(usize::MAX, os::working_directory) > 0 {
        path.push(b"/");
    }
    path.push(given.strip_prefix(b"./").unwrap_or(given));
    path
}

/// glibc points `__abort_msg` at a 32-bit size and then the text (2.36, include/stdlib.h).
pub(crate) fn abort_text(memory: &dyn Memory, landmarks: &Landmarks) -> Option<Address> {
    let record = memory.read_address(landmarks.abort_message)?;
    (record.0 != 0).then(|| record + 4)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Regions;

    #[test]
    fn a_damaged_image_gives_less_and_never_a_panic() {
        let (base, mut start) = (Address(1 << 32), vec![0; 1024]);
        let mut program = std::fs::File::open("/proc/self/exe").unwrap();
        std::io::Read::read_exact(&mut program, &mut start).unwrap();
        let mut with_ids = 0;
        harness::fuzz(1000, |random| {
            let (mut bytes, mut memory) = (start.clone(), Regions::default());
            (0..=random.below(16)).for_each(|_| random.damage(&mut bytes));
            memory.insert(base, bytes);
            let Some(image) = ElfImage::at(&memory, base) else { return };
            assert!(image.dynamic(&memory).count() <= MOST_ENTRIES);
            with_ids += usize::from(!image.build_id.is_empty());
        });
        assert!(with_ids > 0, "no note was ever read");
    }
}
