//! Loaded modules, read from memory without the loader's lock or `/proc`.

use libc::{Elf64_Ehdr, Elf64_Phdr};

use super::os;
use crate::handler::incident::{Landmarks, PathText};
use crate::handler::notes::read_value;
use crate::handler::privacy::read_string;
use crate::handler::text::Text;
use crate::process::{Address, Memory};

/// Bounds every list here, since a wreck may have made one circular.
const MOST_ENTRIES: usize = 4096;

/// An ELF file in memory.
#[derive(Clone, Copy)]
pub(crate) struct Image {
    pub base: Address,
    pub size: u64,
    pub build_id: Text<65>,
    /// What was added to the file's addresses.
    pub bias: u64,
    header: Elf64_Ehdr,
}

impl Image {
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
            std::iter::from_fn(move || {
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
        const DT_STRTAB: u64 = 5;
        let is_marked =
            |[tag, at]: [u64; 2]| tag == DT_STRTAB && Address(at) - self.base < self.size;
        cfg!(target_env = "gnu")
            && self.segments(memory, libc::PT_DYNAMIC).any(|it| it.p_flags & libc::PF_W != 0)
            && !self.dynamic(memory).any(is_marked)
    }

    /// The tags and values of the dynamic section.
    pub fn dynamic<'a>(&self, memory: &'a dyn Memory) -> impl Iterator<Item = [u64; 2]> + use<'a> {
        let table =
            self.segments(memory, libc::PT_DYNAMIC).next().map(|segment| self.start_of(&segment));
        // SAFETY: any bytes are two integers.
        let entry = move |index: usize| unsafe {
            read_value::<[u64; 2]>(memory, table? + index.wrapping_mul(16) as u64)
        };
        (0..MOST_ENTRIES).map_while(move |index| entry(index).filter(|[tag, _]| *tag != 0))
    }
}

pub(crate) struct Loaded {
    pub image: Image,
    pub path: PathText,
}

/// The executable, then the list that the loader keeps for debuggers.
pub(crate) fn loaded<'a>(
    memory: &'a dyn Memory,
    landmarks: &Landmarks,
) -> impl Iterator<Item = Loaded> + use<'a> {
    const DT_DEBUG: u64 = 21;
    let executable = Image::at(memory, landmarks.executable);
    let debug =
        executable.and_then(|image| image.dynamic(memory).find(|[tag, _]| *tag == DT_DEBUG));
    let first = debug.and_then(|[_, debug]| memory.read_address(Address(debug) + 8));
    // SAFETY: any bytes are four addresses. They are `link_map`'s bias, name, dynamic section and next.
    let read = move |entry: Address| unsafe { read_value::<[Address; 4]>(memory, entry) };
    let entries = std::iter::successors(first.and_then(read), move |&[.., next]| read(next));
    let libraries = entries.skip(1).take(MOST_ENTRIES).filter_map(move |[bias, name, ..]| {
        let image = Image::at(memory, bias).filter(|image| !image.was_overwritten(memory))?;
        Some(Loaded { image, path: absolute_path(memory, name) })
    });
    let started_as = landmarks.startup_strings.1;
    let executable = executable.map(|image| {
        // qemu-user answers for its guest only to the first; only the second outlives the main thread.
        let mut path: PathText = os::read_link(c"/proc/self/exe");
        if path.is_empty() {
            path = os::read_link(c"/proc/thread-self/exe");
        }
        Loaded {
            image,
            path: if path.is_empty() { absolute_path(memory, started_as) } else { path },
        }
    });
    executable.into_iter().chain(libraries)
}

/// The path at `name`. A relative one is taken from the working directory, which may have changed
/// since; readers check the build id.
fn absolute_path(memory: &dyn Memory, name: Address) -> PathText {
    let (mut given, mut path) = (PathText::EMPTY, PathText::EMPTY);
    given.fill(usize::MAX, |room| read_string(memory, name, room));
    let given = given.as_bytes();
    if given.contains(&b'/') && !given.starts_with(b"/") {
        let getcwd = |room: &mut [u8]| os::syscall!(SYS_getcwd, room.as_mut_ptr(), room.len());
        if path.fill(usize::MAX, |room| getcwd(room).unwrap_or(0).saturating_sub(1)) > 0 {
            path.push(b"/");
        }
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
    use crate::process::Regions;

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
            let Some(image) = Image::at(&memory, base) else { return };
            assert!(image.dynamic(&memory).count() <= MOST_ENTRIES);
            with_ids += usize::from(!image.build_id.is_empty());
        });
        assert!(with_ids > 0, "no note was ever read");
    }
}
