//! The streams that describe the system and the modules, taken from minidump-writer's dump on macOS.
//!
//! They point at strings elsewhere in that dump, so all of it is kept as the start of ours.

use crate::handler::minidump::{
    DIRECTORY_AT, DIRECTORY_ENTRY_BYTES, HEADER_BYTES, Location, STREAM_COUNT_AT, stream,
};

pub(super) struct SystemStreams {
    dump: Vec<u8>,
    /// The type and the place of each.
    pub streams: [(u32, Location); 2],
}

impl SystemStreams {
    /// `None` unless `dump` describes the system and at least one module.
    pub fn of(dump: Vec<u8>) -> Option<Self> {
        let word = |at: usize| Some(u32::from_le_bytes(*dump.get(at..)?.first_chunk()?));
        let (count, directory) = (word(STREAM_COUNT_AT)? as usize, word(DIRECTORY_AT)? as usize);
        let find = |kind| {
            let mut entries = (directory..).step_by(DIRECTORY_ENTRY_BYTES).take(count.min(64));
            let entry = entries.find(|&entry| word(entry) == Some(kind))?;
            let location = Location { size: word(entry + 4)?, offset: word(entry + 8)? };
            let bytes = dump.get(location.offset as usize..)?.get(..location.size as usize)?;
            (bytes.len() > 4).then_some((kind, location))
        };
        let streams = [find(stream::SYSTEM_INFO)?, find(stream::MODULE_LIST)?];
        Some(Self { dump, streams })
    }

    /// All that follows the header, which is replaced by ours.
    pub fn body(&self) -> &[u8] {
        self.dump.get(HEADER_BYTES..).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use minidump_writer::dir_section::DirSection;
    use minidump_writer::mem_writer::{Buffer, MemoryWriter};
    use minidump_writer::minidump_format::*;

    use super::*;

    /// A dump of these streams, laid out by the calls that minidump-writer's macOS writer makes.
    fn dump(streams: &[(MDStreamType, &[u8])]) -> Vec<u8> {
        let (mut buffer, mut file) = (Buffer::with_capacity(0), std::io::Cursor::new(Vec::new()));
        let mut header = MemoryWriter::<MDRawHeader>::alloc(&mut buffer).unwrap();
        let stream_count = streams.len() as u32;
        let mut directory = DirSection::new(&mut buffer, stream_count, &mut file).unwrap();
        let value = MDRawHeader {
            signature: 0,
            version: 0,
            stream_count,
            stream_directory_rva: directory.position(),
            checksum: 0,
            time_date_stamp: 0,
            flags: 0,
        };
        header.set_value(&mut buffer, value).unwrap();
        for &(kind, bytes) in streams {
            let (rva, data_size) = (buffer.position() as u32, bytes.len() as u32);
            buffer.write_all(bytes);
            let location = MDLocationDescriptor { rva, data_size };
            let entry = MDRawDirectory { stream_type: kind as u32, location };
            directory.write_to_file(&mut buffer, Some(entry)).unwrap();
        }
        buffer.into()
    }

    const THREADS: (MDStreamType, &[u8]) = (MDStreamType::ThreadListStream, b"no threads");
    const SYSTEM: (MDStreamType, &[u8]) = (MDStreamType::SystemInfoStream, b"a system");
    const MODULES: (MDStreamType, &[u8]) = (MDStreamType::ModuleListStream, b"some modules");

    #[test]
    fn both_streams_keep_their_places_behind_a_new_header() {
        let system = SystemStreams::of(dump(&[THREADS, MODULES, SYSTEM])).unwrap();
        let mut ours = Vec::new();
        crate::handler::minidump::Writer::new(&mut ours, 0, system.body());
        for ((found_kind, location), (kind, bytes)) in
            system.streams.into_iter().zip([SYSTEM, MODULES])
        {
            let found = &ours[location.offset as usize..][..location.size as usize];
            assert_eq!((found_kind, found), (kind as u32, bytes));
        }
    }

    #[test]
    fn a_dump_that_lacks_either_is_refused() {
        // The writer gives a count of zero when it cannot read the modules.
        let no_modules = (MDStreamType::ModuleListStream, [0; 4].as_slice());
        for streams in [[THREADS, SYSTEM], [THREADS, MODULES], [SYSTEM, no_modules]] {
            assert!(SystemStreams::of(dump(&streams)).is_none());
        }
        let whole = dump(&[SYSTEM, MODULES]);
        assert!((0..whole.len()).all(|len| SystemStreams::of(whole[..len].to_vec()).is_none()));
    }
}
