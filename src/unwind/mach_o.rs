//! A Mach-O module's compact unwind info, read by framehop.
//!
//! The table describes only a function's body, so framehop reads the instructions around an
//! interrupted frame for a prologue or an epilogue. Its answer becomes a [`Row`], like DWARF's.

use framehop::ExplicitModuleSectionInfo;
use object::LittleEndian as LE;
use object::macho::MachHeader64;
use object::read::macho::{MachHeader, Section as _, Segment};

use super::binary::{Binary, Bytes, Section};
use super::framehop::Framehop;
use super::row::Row;
use crate::base::compact::{self, Entry};
use crate::base::darwin;
use crate::process::{Arch, Layout, Memory, MemoryExt, Module};

/// The load commands follow the header, and a large program's take a tenth of this.
const HEADERS_SIZE: usize = 64 << 10;
/// How many bytes of code on either side of an address framehop is shown.
const REACH: u32 = 256;
/// The longest function that is shown to framehop whole, in bytes.
const LONGEST_FUNCTION: u32 = 1 << 20;

pub(super) struct Compact {
    arch: Arch,
    unwind_info: Option<Section>,
    pub eh_frame: Option<Section>,
    /// Linked address and size. Each stub jumps to an import, and touches no stack.
    stubs: (u64, u64),
}

pub(super) enum Found {
    Row(Row),
    /// The offset of an entry in `__eh_frame`.
    Dwarf(usize),
}

/// What an entry's mode says (LLVM 14, libunwind/include/mach-o/compact_unwind_encoding.h).
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Frame,
    Frameless,
    /// The frame's size is an operand near the function's start.
    LargeFrameless,
}

impl Compact {
    /// From the module's file if that is at hand, else from memory: system libraries have no file.
    pub fn open<'a>(
        arch: Arch,
        module: &Module,
        file: Option<&'static [u8]>,
        memory: &'a dyn Memory,
    ) -> Option<(Binary<'a>, Self)> {
        let copy = file.is_none().then(|| memory.read_up_to(module.base, HEADERS_SIZE));
        let headers = file.or(copy.as_deref())?;
        let commands = MachHeader64::<LE>::parse(headers, 0).ok()?.load_commands(LE, headers, 0);
        let mut segments =
            commands.ok()?.map_while(Result::ok).filter_map(|it| it.segment_64().ok()?);
        let (text, rest) = segments.find(|(segment, _)| segment.name() == b"__TEXT")?;
        let sections = text.sections(LE, rest).ok()?;
        let binary = Binary::of_segment(module, file, memory, text.vmaddr(LE), text.vmsize(LE));
        let place = |name: &[u8]| {
            let section = sections.iter().find(|section| section.name() == name)?;
            Some((section.addr(LE), section.size(LE)))
        };
        let read = |name| place(name).and_then(|(start, size)| binary.read(start, size));
        let (unwind_info, eh_frame) = (read(b"__unwind_info"), read(b"__eh_frame"));
        let stubs = place(b"__stubs").unwrap_or_default();
        Some((binary, Self { arch, unwind_info, eh_frame, stubs }))
    }

    pub fn find(&self, binary: &Binary<'_>, linked: u64, interrupted: bool) -> Option<Found> {
        let offset = u32::try_from(linked - binary.linked_base).ok()?;
        if interrupted && self.arch == Arch::Aarch64 && !offset.is_multiple_of(4) {
            return None;
        }
        let entry =
            self.unwind_info.as_ref().and_then(|table| compact::entry(&table.bytes, offset));
        let is_stub = linked.wrapping_sub(self.stubs.0) < self.stubs.1;
        let Some(entry) = entry.filter(|_| !is_stub) else {
            let is_leaf = interrupted && (is_stub || self.follows_system_call(binary, linked));
            return is_leaf
                .then(|| Found::Row(Row::of(self.arch, linked, Layout::on_entry(self.arch))));
        };
        let mode = match (self.arch, entry.mode()) {
            (Arch::X86_64, 1) | (Arch::Aarch64, 4) => Mode::Frame,
            (Arch::X86_64, 2) => Mode::Frameless,
            // Such a function has kept its return address in the link register, so it calls none.
            (Arch::Aarch64, 2) if interrupted => Mode::Frameless,
            (Arch::X86_64, 3) => Mode::LargeFrameless,
            _ => {
                let dwarf = Found::Dwarf(entry.in_eh_frame(self.arch)?);
                let row = interrupted.then(|| self.outside_body(binary, entry, linked)).flatten();
                return Some(row.map_or(dwarf, Found::Row));
            }
        };
        let in_body = !interrupted || (mode == Mode::Frame && self.grows_frame(binary, linked));
        let layout = self.framehop(binary, &entry, mode, offset)?.layout_at(offset, !in_body)?;
        // Where it cannot read an entry, framehop follows the frame pointer without saying so.
        (mode == Mode::Frame || !layout.from_fp)
            .then(|| Found::Row(Row::of(self.arch, linked, layout)))
    }

    /// For arm64 Apple's compilers describe only the body in DWARF too. framehop is told of a frame
    /// with a size that marks it, so any other answer comes from a prologue or an epilogue.
    fn outside_body(&self, binary: &Binary<'_>, entry: Entry, linked: u64) -> Option<Row> {
        const MARK: u32 = 0xfff;
        if self.arch != Arch::Aarch64 || self.grows_frame(binary, linked) {
            return None;
        }
        let offset = (linked - binary.linked_base) as u32;
        let marked = Entry { encoding: 2 << 24 | MARK << 12, ..entry };
        let layout =
            self.framehop(binary, &marked, Mode::Frameless, offset)?.layout_at(offset, true)?;
        (layout.size != i64::from(16 * MARK)).then(|| Row::of(self.arch, linked, layout))
    }

    /// framehop 0.16 trusts a table's indexes, so it is given a sound table of this one entry.
    fn framehop(
        &self,
        binary: &Binary<'_>,
        entry: &Entry,
        mode: Mode,
        at: u32,
    ) -> Option<Framehop> {
        let (start, end) = match mode {
            Mode::LargeFrameless => (entry.code.start, entry.code.end),
            _ => (
                at.saturating_sub(REACH).max(entry.code.start),
                at.saturating_add(REACH).min(entry.code.end),
            ),
        };
        let is_misaligned =
            self.arch == Arch::Aarch64 && !(entry.code.start | entry.code.end).is_multiple_of(4);
        if end - start > LONGEST_FUNCTION || is_misaligned {
            return None;
        }
        let header = [1, 28, 0, 28, 0, 28, 2];
        let index = [start, 52, 0, end, 0, 0];
        let page = [compact::REGULAR_PAGE, 8 | 1 << 16, start, entry.encoding];
        let words = header.into_iter().chain(index).chain(page);
        let text = binary.read(binary.linked_base.checked_add(start.into())?, (end - start).into());
        let sections = ExplicitModuleSectionInfo {
            unwind_info: Some(Bytes::Copied(
                words.flat_map(u32::to_le_bytes).collect::<Vec<_>>().into(),
            )),
            text_svma: Some(start.into()..end.into()),
            text: Some(text?.bytes),
            ..Default::default()
        };
        Some(Framehop::new(self.arch, &Module { size: end.into(), ..Module::default() }, sections))
    }

    /// Whether the instruction makes room below a frame record that is already in place. framehop
    /// would take it for one of the first of a prologue.
    fn grows_frame(&self, binary: &Binary<'_>, linked: u64) -> bool {
        let word = |back: u64| {
            let bytes = binary.read(linked.wrapping_sub(back), 4)?.bytes;
            bytes.first_chunk::<4>().copied()
        };
        match self.arch {
            // `sub rsp`, or a push of anything but `rbp`.
            Arch::X86_64 => matches!(
                word(0),
                Some(
                    [0x48, 0x81 | 0x83, 0xec, _]
                        | [0x41, 0x50..=0x57, ..]
                        | [0x50..=0x54 | 0x56 | 0x57, ..]
                )
            ),
            // One or two `sub sp, sp`, after `add x29, sp`.
            Arch::Aarch64 => {
                let form = |back| word(back).map(|word| u32::from_le_bytes(word) & 0xff80_03ff);
                let before = [4, 8].into_iter().map(form).find(|&it| it != Some(0xd100_03ff));
                form(0) == Some(0xd100_03ff) && before == Some(Some(0x9100_03fd))
            }
        }
    }

    /// The wrappers of system calls have no table, and push nothing (XNU 11417, libsyscall/custom/SYS.h).
    fn follows_system_call(&self, binary: &Binary<'_>, linked: u64) -> bool {
        let call = darwin::system_call(self.arch);
        let before = binary.read(linked.wrapping_sub(call.len() as u64), call.len() as u64);
        before.is_some_and(|before| *before.bytes == *call)
    }
}
