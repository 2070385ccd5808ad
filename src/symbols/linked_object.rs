//! One object file of a [debug map](super::debug_map), checked to be the one that was linked.
//!
//! It has no build id. So its time is checked, which tells of an edit that only moved lines, and the
//! code of each of its functions is compared with the linked file's.

use std::collections::HashMap;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use gimli::Reader as _;
use object::read::archive::ArchiveFile;
use object::{
    Architecture, LittleEndian, Object, ObjectSection, ObjectSegment, ObjectSymbol, SectionKind,
    macho,
};

use super::debug_map::Listed;
use super::dwarf::{Call, DebugInfo};
use super::files::Files;
use super::object_file::{self, MachO, ObjectFile};
use super::ranges::RangeMap;

const CHANGED: &str = "it has changed since the link";

pub(super) struct LinkedObject {
    pub debug_info: DebugInfo,
    /// For each function in the linked file, its index in `shifts`.
    by_address: RangeMap,
    /// What turns an address of the linked file into one of the object's.
    shifts: Vec<u64>,
}

impl LinkedObject {
    /// `binary` is the linked file, which was last written at `linked_at`.
    pub fn open(
        path: &Path,
        listed: &Listed,
        binary: &MachO<'static>,
        linked_at: Option<SystemTime>,
        files: &Files,
    ) -> Result<Self, String> {
        let written = path.metadata().and_then(|it| it.modified()).ok();
        let mut outcome = Err(CHANGED.to_owned());
        for (bytes, modified) in candidates(path, listed, binary.architecture(), written)? {
            let is_as_linked = match listed.modified {
                0 => linked_at.is_none_or(|linked_at| written <= Some(linked_at)),
                recorded => modified == Some(recorded),
            };
            if is_as_linked && outcome.is_err() {
                outcome = Self::read(ObjectFile::parse(path, bytes)?, listed, binary, files);
            }
        }
        outcome
    }

    fn read(
        file: ObjectFile,
        listed: &Listed,
        binary: &MachO<'static>,
        files: &Files,
    ) -> Result<Self, String> {
        let object = MachO::parse(file.bytes).or(Err("it is not a Mach-O object file"))?;
        let symbols = object.symbols().filter(ObjectSymbol::is_definition);
        let starts: HashMap<_, _> =
            symbols.filter_map(|it| Some((it.name_bytes().ok()?, it.address()))).collect();
        let (edited, mut by_address, mut shifts) =
            (edited_by_linker(&object), RangeMap::default(), Vec::new());
        for (name, linked) in &listed.functions {
            let start = starts.get(name).copied().filter(|&start| {
                let size = linked.end - linked.start;
                let both = code(&object, start, size).zip(code(binary, linked.start, size));
                both.is_some_and(|(before, after)| {
                    let mut bytes = (0..).zip(before.iter().zip(after));
                    bytes.all(|(offset, (before, after))| {
                        before == after || edited.at(start.wrapping_add(offset)).next().is_some()
                    })
                })
            });
            let start = start.ok_or("its code is not the code that was linked")?;
            by_address.insert(linked.clone(), shifts.len());
            shifts.push(start.wrapping_sub(linked.start));
        }
        by_address.sort();
        if !file.has_dwarf() {
            return Err("it has no debug info".into());
        }
        // Debug info in a Mach-O object file holds that file's own addresses, and needs no relocation.
        let debug_info = DebugInfo::new(&file, None, files.split_files(&file))?;
        Ok(Self { debug_info, by_address, shifts })
    }

    /// The functions at an address of the linked file, innermost first.
    pub fn calls_at(&self, address: u64, out_of_time: &dyn Fn() -> bool) -> Vec<Call> {
        let Some(index) = self.by_address.at(address).next() else { return Vec::new() };
        self.debug_info.calls_at(address.wrapping_add(self.shifts[index]), out_of_time)
    }
}

/// An object file's bytes, and its time in seconds.
type Candidate = (&'static [u8], Option<u64>);

/// The file, or each member of it that has the listed name.
fn candidates(
    path: &Path,
    listed: &Listed,
    architecture: Architecture,
    written: Option<SystemTime>,
) -> Result<Vec<Candidate>, String> {
    let is_ours =
        |bytes: &[u8]| MachO::parse(bytes).is_ok_and(|it| it.architecture() == architecture);
    let mut found = Vec::new();
    for part in object_file::architectures(object_file::map_for_good(path)?) {
        let Some(name) = listed.member else {
            let age = written.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            found.push((part, age.map(|age| age.as_secs())));
            continue;
        };
        let archive = ArchiveFile::parse(part).or(Err("it is not an archive"))?;
        let members = archive.members().map_while(Result::ok).filter(|it| it.name() == name);
        found.extend(members.filter_map(|it| Some((it.data(part).ok()?, it.date()))));
    }
    found.retain(|(bytes, _)| is_ours(bytes));
    match found.is_empty() {
        true => Err("it is damaged, or from another build".into()),
        false => Ok(found),
    }
}

fn code(file: &MachO<'static>, address: u64, size: u64) -> Option<&'static [u8]> {
    file.segments().find_map(|segment| segment.data_range(address, size).ok()?)
}

/// The addresses of the bytes of code that a linker may change.
fn edited_by_linker(object: &MachO<'static>) -> RangeMap {
    // On x86_64 a load of an address becomes `lea`, two bytes before its operand.
    let opcode = if object.architecture() == Architecture::X86_64 { 2 } else { 0 };
    let mut edited = RangeMap::default();
    for section in object.sections().filter(|it| it.kind() == SectionKind::Text) {
        for relocation in section.macho_relocations().unwrap_or_default() {
            let relocation = relocation.info(LittleEndian);
            let at = section.address().saturating_add(relocation.r_address.into());
            edited
                .insert(at.saturating_sub(opcode)..at.saturating_add(1 << relocation.r_length), 0);
        }
    }
    // On arm64 the compiler lists runs of instructions to shorten, and not all have a relocation.
    // Each is a kind, a count, and that many addresses (LLVM 14, MCLinkerOptimizationHint.h).
    let mut hints = gimli::EndianSlice::new(hints(object).unwrap_or_default(), gimli::LittleEndian);
    while let (Ok(_kind @ 1..), Ok(count)) = (hints.read_uleb128(), hints.read_uleb128()) {
        for at in (0..count).map_while(|_| hints.read_uleb128().ok()) {
            edited.insert(at..at.saturating_add(4), 0);
        }
    }
    edited.sort();
    edited
}

fn hints(object: &MachO<'static>) -> Option<&'static [u8]> {
    let mut commands = object.macho_load_commands().ok()?.map_while(Result::ok);
    let command = commands.find(|it| it.cmd() == macho::LC_LINKER_OPTIMIZATION_HINT)?;
    let place = command.data::<macho::LinkeditDataCommand<LittleEndian>>().ok()?;
    let (offset, size) = (place.dataoff.get(LittleEndian), place.datasize.get(LittleEndian));
    object.data().get(offset as usize..)?.get(..size as usize)
}
