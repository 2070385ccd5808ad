//! The `.eh_frame` of loaded modules, read in place.

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, LittleEndian, Register, RegisterRule,
    UnwindContext, UnwindContextStorage, UnwindSection, UnwindTableRow,
};

use super::modules::{self, ElfImage};
use crate::base::{Address, Layout, Memory};
use crate::handler::cpu::NUMBERS;
use crate::handler::guard::OwnMemory;
use crate::handler::mapped::Mapped;
use crate::handler::walk::Reach;

/// Room for every register that a compiler saves, and two remembered states. It is 3 KiB of stack.
struct OnStack;

impl UnwindContextStorage<usize> for OnStack {
    type Rules = [(Register, RegisterRule<usize>); 24];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

#[derive(Clone, Copy)]
struct Sections {
    image: ElfImage,
    header: &'static [u8],
    entries: &'static [u8],
}

/// Looks up how to leave the function at an address: `None` where no table covers it, and for a rule
/// that takes an expression.
pub(in crate::handler) fn layouts(reach: Reach) -> impl FnMut(Address) -> Option<Layout> {
    let is_safe = reach == Reach::Safe;
    let memory: &dyn Memory = if is_safe { &Mapped } else { &OwnMemory };
    // The module of the last frame is mostly the next one's too.
    let mut last = None::<Sections>;
    move |address| {
        if last.as_ref().is_none_or(|last| !last.image.contains(address)) {
            last = Sections::of(modules::containing(memory, address, is_safe)?, memory);
        }
        last.as_ref()?.rule(address)
    }
}

/// The same for a module that stays loaded meanwhile.
#[cfg(checks)]
pub(crate) fn layout_in(image: ElfImage, address: Address) -> Option<Layout> {
    Sections::of(image, &Mapped)?.rule(address)
}

/// Where the module's `.eh_frame` starts.
#[cfg(all(checks, target_env = "gnu"))]
pub(crate) fn entries_of(image: ElfImage, memory: &dyn Memory) -> Option<*const u8> {
    Sections::of(image, memory).map(|sections| sections.entries.as_ptr())
}

impl Sections {
    fn of(image: ElfImage, memory: &dyn Memory) -> Option<Self> {
        // SAFETY: both slices lie inside a loaded segment. If the module can be unloaded, the walk is
        // guarded against the fault.
        let slice = |start: Address, len: u64| unsafe {
            core::slice::from_raw_parts(start.0 as *const u8, len as usize)
        };
        let segment = image.segments(memory, libc::PT_GNU_EH_FRAME).next()?;
        let header = slice(image.start_of(&segment), segment.p_memsz);
        let bases = BaseAddresses::default().set_eh_frame_hdr(header.as_ptr() as u64);
        let parsed = EhFrameHdr::new(header, LittleEndian).parse(&bases, 8).ok()?;
        let start = Address(parsed.eh_frame_ptr().direct().ok()?);
        let mut loads = image.segments(memory, libc::PT_LOAD);
        let len = loads.find_map(|load| load.p_memsz.checked_sub(start - image.start_of(&load)))?;
        Some(Self { image, header, entries: slice(start, len) })
    }

    fn rule(&self, address: Address) -> Option<Layout> {
        let bases = BaseAddresses::default()
            .set_eh_frame_hdr(self.header.as_ptr() as u64)
            .set_eh_frame(self.entries.as_ptr() as u64);
        let header = EhFrameHdr::new(self.header, LittleEndian).parse(&bases, 8).ok()?;
        let mut entries = EhFrame::new(self.entries, LittleEndian);
        if cfg!(target_arch = "aarch64") {
            entries.set_vendor(gimli::Vendor::AArch64);
        }
        let pointer = header.table()?.lookup(address.0, &bases).ok()?.direct().ok()?;
        let offset = pointer.checked_sub(self.entries.as_ptr() as u64)? as usize;
        let entry =
            entries.fde_from_offset(&bases, offset.into(), EhFrame::cie_from_offset).ok()?;
        let mut context = UnwindContext::<usize, OnStack>::new_in();
        let row = entry.unwind_info_for_address(&entries, &bases, &mut context, address.0).ok()?;

        let &CfaRule::RegisterAndOffset { register: Register(base), offset: size } = row.cfa()
        else {
            return None;
        };
        let place = |number| match row.register(Register(number)) {
            Some(RegisterRule::Offset(offset)) if (size.wrapping_neg()..0).contains(&offset) => {
                Some(Some(offset))
            }
            None | Some(RegisterRule::SameValue) => Some(None),
            _ => None,
        };
        let (pc_at, fp_at) = (place(NUMBERS.return_address)?, place(NUMBERS.fp).flatten());
        let from_fp = base == NUMBERS.fp;
        (from_fp || base == NUMBERS.sp).then_some(Layout { from_fp, size, pc_at, fp_at })
    }
}
