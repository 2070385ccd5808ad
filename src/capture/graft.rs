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
            let bytes = dump.get(location.rva as usize..)?.get(..location.data_size as usize)?;
            (bytes.len() > 4).then_some(MDRawDirectory { stream_type, location })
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

#[cfg(test)]
mod tests {
    use minidump_writer::dir_section::DirSection;
    use minidump_writer::mem_writer::{Buffer, MemoryWriter};
    use minidump_writer::minidump_format::MDRawHeader;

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
        let graft = Graft::of(dump(&[THREADS, MODULES, SYSTEM])).unwrap();
        let mut ours = Buffer::with_capacity(0);
        MemoryWriter::<MDRawHeader>::alloc(&mut ours).unwrap();
        ours.write_all(graft.body());
        for (stream, (kind, bytes)) in graft.streams.iter().zip([SYSTEM, MODULES]) {
            let MDLocationDescriptor { rva, data_size } = stream.location;
            let found = &ours[rva as usize..][..data_size as usize];
            assert_eq!((stream.stream_type, found), (kind as u32, bytes));
        }
    }

    #[test]
    fn a_dump_that_lacks_either_is_refused() {
        // The writer gives a count of zero when it cannot read the modules.
        let no_modules = (MDStreamType::ModuleListStream, [0; 4].as_slice());
        for streams in [[THREADS, SYSTEM], [THREADS, MODULES], [SYSTEM, no_modules]] {
            assert!(Graft::of(dump(&streams)).is_none());
        }
        let whole = dump(&[SYSTEM, MODULES]);
        assert!((0..whole.len()).all(|len| Graft::of(whole[..len].to_vec()).is_none()));
    }
}
