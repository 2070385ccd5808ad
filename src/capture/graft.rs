//! Streams that are taken from a dump that minidump-writer made.
//!
//! They point at strings elsewhere in it, so the whole dump is kept as the start of ours.

use minidump_writer::minidump_format::{MDLocationDescriptor, MDRawDirectory, MDStreamType};

const HEADER_BYTES: usize = 32;

pub(super) struct Graft {
    dump: Vec<u8>,
    /// The system and the modules.
    pub streams: [MDRawDirectory; 2],
}

impl Graft {
    /// `None` unless `dump` describes the system and at least one module.
    pub fn of(dump: Vec<u8>) -> Option<Self> {
        let word = |at: usize| Some(u32::from_le_bytes(*dump.get(at..)?.first_chunk()?));
        let (count, directory) = (word(8)? as usize, word(12)? as usize);
        let stream = |kind: MDStreamType| {
            let stream_type = kind as u32;
            let mut entries = (0..count.min(64)).map(|index| directory + 12 * index);
            let entry = entries.find(|&entry| word(entry) == Some(stream_type))?;
            let location =
                MDLocationDescriptor { data_size: word(entry + 4)?, rva: word(entry + 8)? };
            (location.data_size > 4).then_some(MDRawDirectory { stream_type, location })
        };
        let streams =
            [stream(MDStreamType::SystemInfoStream)?, stream(MDStreamType::ModuleListStream)?];
        Some(Self { dump, streams })
    }

    /// All that follows the header, which is replaced by ours.
    pub fn body(&self) -> &[u8] {
        self.dump.get(HEADER_BYTES..).unwrap_or_default()
    }
}
