//! Stage 0's unwind tables.

use std::ops::Range;

use framehop::ExplicitModuleSectionInfo;
use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};

use crate::handler::reading::Reading;

/// One module's unwind tables, in place in memory.
pub(crate) struct Tables {
    pub code: Range<u64>,
    pub eh_frame_hdr: &'static [u8],
    pub eh_frame: &'static [u8],
}

impl Tables {
    pub fn sections(&self) -> ExplicitModuleSectionInfo<&'static [u8]> {
        let place = |bytes: &[u8]| Some(bytes.as_ptr() as u64..bytes.as_ptr_range().end as u64);
        ExplicitModuleSectionInfo {
            base_svma: self.code.start,
            eh_frame_svma: place(self.eh_frame),
            eh_frame: Some(self.eh_frame),
            eh_frame_hdr_svma: place(self.eh_frame_hdr),
            eh_frame_hdr: Some(self.eh_frame_hdr),
            ..Default::default()
        }
    }

    /// `None` where no table covers `address`.
    pub(in crate::handler) fn reading(&self, address: u64) -> Option<Reading> {
        let bases = BaseAddresses::default()
            .set_eh_frame_hdr(self.eh_frame_hdr.as_ptr() as u64)
            .set_eh_frame(self.eh_frame.as_ptr() as u64);
        let header = EhFrameHdr::new(self.eh_frame_hdr, LittleEndian).parse(&bases, 8).ok()?;
        let pointer = header.table()?.lookup(address, &bases).ok()?.direct().ok()?;
        let offset = pointer.checked_sub(self.eh_frame.as_ptr() as u64)? as usize;
        Reading::of(self.eh_frame, offset, address)
    }
}
