//! What a file has that a report would need. Presence is not enough: a Rust library without debug
//! info still carries the standard library's, so its functions are sampled.

use std::path::PathBuf;

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EndianSlice, LittleEndian, UnwindSection,
};

use super::names;
use super::object_file::ObjectFile;
use super::ranges::RangeMap;
use super::standalone::Standalone;

const SAMPLE_SIZE: usize = 2000;
/// Where the sources of a precompiled standard library claim to be.
const STANDARD_LIBRARY: [&str; 3] = ["/rustc/", "/rust/deps/", "/usr/src/rustc-"];

pub(crate) struct Audit {
    pub build_id: Vec<u8>,
    pub is_rust: bool,
    pub is_mach_o: bool,
    /// False for a debug file.
    pub has_code: bool,
    pub has_lastgasp: bool,
    pub has_names: bool,
    /// The file that has lines for the library's own code.
    pub lines_in: Option<PathBuf>,
    /// They are in the object files that it was linked from.
    pub lines_in_objects: bool,
    /// The lines are in a form that only the command line reads.
    pub needs_show: bool,
    /// The error names a function without unwind tables, unless no function has any.
    pub unwind_tables: Result<(), Option<String>>,
}

impl Standalone {
    pub fn audit(&self) -> Option<Audit> {
        let binary = self.0.files.binary()?;
        let tables = self.0.objects().flat_map(|object| &object.tables);
        let functions: Vec<_> = tables.flat_map(|table| table.functions()).collect();
        let sample = functions.iter().step_by(functions.len() / SAMPLE_SIZE + 1);
        let sample: Vec<_> =
            sample.map(|(at, name)| (*at, String::from_utf8_lossy(name))).collect();

        let is_rust = binary.is_rust() || sample.iter().any(|(_, name)| names::is_rust(name));
        let is_own = |file: &str| {
            !is_rust
                || file.ends_with(".rs") && !STANDARD_LIBRARY.iter().any(|it| file.starts_with(it))
        };
        let has_lines = sample.iter().any(|(address, _)| {
            self.at(*address).iter().filter_map(|call| call.symbol.file.as_deref()).any(is_own)
        });

        let debug_map = self.0.files.debug_map();
        debug_map.inspect(|map| map.open_all(&self.0.files));

        let covered = unwind_ranges(self.0.objects());
        let bare = sample.iter().filter(|(address, _)| covered.at(*address).next().is_none());
        let bare: Vec<_> = bare.map(|(_, name)| name).collect();
        // A few routines in assembly, ours among them, lack tables without harm to most reports.
        let example = bare.iter().find(|name| names::is_rust(name) && !name.contains("8lastgasp"));
        let example = example.or(bare.first().filter(|_| bare.len() * 20 > sample.len()));
        let unwind_tables = match example {
            _ if binary.has_section("unwind_info") => Ok(()),
            _ if covered.is_empty() => Err(None),
            Some(name) => Err(Some(names::demangle(name))),
            None => Ok(()),
        };

        Some(Audit {
            build_id: binary.build_id.clone(),
            is_rust,
            is_mach_o: binary.is_mach_o,
            has_code: binary.has_code,
            has_lastgasp: binary.has_section(".note.lastgasp"),
            has_names: self.0.objects().any(ObjectFile::has_full_symbol_table),
            lines_in: self.0.files.with_dwarf().filter(|_| has_lines).map(|it| it.path.clone()),
            lines_in_objects: debug_map.is_some() && has_lines,
            needs_show: self.0.files.with_dwarf().is_some_and(|it| it.is_zstd(".debug_info")),
            unwind_tables,
        })
    }
}

fn unwind_ranges<'a>(objects: impl Iterator<Item = &'a ObjectFile>) -> RangeMap {
    let mut ranges = RangeMap::default();
    for object in objects {
        let bytes = |name| object.section(name).unwrap_or_default();
        let bases = BaseAddresses::default().set_eh_frame(object.address_of(".eh_frame"));
        add_ranges(&EhFrame::new(bytes(".eh_frame"), LittleEndian), &bases, &mut ranges);
        add_ranges(&DebugFrame::new(bytes(".debug_frame"), LittleEndian), &bases, &mut ranges);
    }
    ranges.sort();
    ranges
}

fn add_ranges<S>(section: &S, bases: &BaseAddresses, ranges: &mut RangeMap)
where
    S: UnwindSection<EndianSlice<'static, LittleEndian>>,
{
    let mut entries = section.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(function) = partial.parse(S::cie_from_offset)
        {
            ranges.insert(function.initial_address()..function.end_address(), 0);
        }
    }
}
