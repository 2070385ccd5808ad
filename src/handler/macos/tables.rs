//! Stage 0's unwind tables.

use std::ops::Range;

use framehop::ExplicitModuleSectionInfo;

use crate::handler::cpu::ARCH;
use crate::handler::reading::Reading;
use crate::process::compact;

/// One module's unwind tables, in place in memory.
pub(crate) struct Tables {
    pub code: Range<u64>,
    /// All of `__TEXT`, in which framehop reads prologues and epilogues.
    pub text: &'static [u8],
    pub unwind_info: &'static [u8],
    pub eh_frame: Option<&'static [u8]>,
}

impl Tables {
    pub fn sections(&self) -> ExplicitModuleSectionInfo<&'static [u8]> {
        let place = |bytes: &[u8]| bytes.as_ptr() as u64..bytes.as_ptr_range().end as u64;
        ExplicitModuleSectionInfo {
            base_svma: self.code.start,
            text_segment_svma: Some(self.code.clone()),
            text_segment: Some(self.text),
            unwind_info: Some(self.unwind_info),
            eh_frame_svma: self.eh_frame.map(place),
            eh_frame: self.eh_frame,
            ..Default::default()
        }
    }

    /// `None` where no table covers `address`.
    pub(in crate::handler) fn reading(&self, address: u64) -> Option<Reading> {
        let entry = compact::entry(self.unwind_info, address.wrapping_sub(self.code.start) as u32)?;
        match entry.in_eh_frame(ARCH) {
            Some(offset) => Reading::of(self.eh_frame?, offset, address),
            None => Some(Reading::Exact),
        }
    }
}
