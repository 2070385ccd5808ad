//! An ELF or Mach-O file, reduced to what the two formats share.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use object::read::elf::{ElfFile64, ProgramHeader};
use object::read::macho::{FatArch, MachOFatFile32, MachOFatFile64, MachOFile64};
use object::{
    Architecture, CompressedData, CompressionFormat, FileKind, LittleEndian, Object, ObjectKind,
    ObjectSection, ObjectSegment, SectionKind,
};

use super::compression;
use super::kept::{self, Source};
use super::table::SymbolTable;
use crate::process::READS_MACH_O;

pub(super) type Elf<'a> = ElfFile64<'a, LittleEndian>;
pub(super) type MachO<'a> = MachOFile64<'a, LittleEndian>;

const SMALLEST_PAGE: u64 = 4096;

struct Section {
    /// Without the format's prefix: `debug_info` for `.debug_info`, `.zdebug_info` and `__debug_info`.
    name: &'static [u8],
    address: u64,
    data: CompressedData<'static>,
}

/// A parsed file. Its bytes stay mapped until the process ends: only the reporter and the
/// command line read symbols, and both are short-lived.
pub(crate) struct ObjectFile {
    pub path: PathBuf,
    pub bytes: &'static [u8],
    pub build_id: Vec<u8>,
    pub is_mach_o: bool,
    /// An object file or a `.dwo`, whose addresses are not final.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub is_relocatable: bool,
    /// The address that the file gives its own header.
    pub base: u64,
    /// Debug info for addresses below this one describes code that the linker dropped.
    pub code_start: u64,
    /// False for a file that holds debug info alone.
    pub has_code: bool,
    /// The name and checksum of a separate debug file.
    pub debug_link: Option<(&'static [u8], u32)>,
    /// The path and build id of the debug info that `dwz` moved to a shared file.
    pub alt_link: Option<(&'static [u8], &'static [u8])>,
    /// The dynamic symbol table, then the full one.
    pub(super) tables: Vec<SymbolTable>,
    sections: Vec<Section>,
}

impl ObjectFile {
    /// From a universal file, takes the architecture with `build_id`, or else the first.
    pub fn open(path: &Path, build_id: &[u8]) -> Result<Self, String> {
        let slices = architectures(map_for_good(path)?);
        let has_id = |slice: &&&[u8]| identity(slice).is_some_and(|(_, id)| id == build_id);
        let wanted = slices.iter().filter(|_| slices.len() > 1).find(has_id);
        Self::parse(path, wanted.or(slices.first()).copied().unwrap_or_default())
    }

    pub(super) fn parse(path: &Path, bytes: &'static [u8]) -> Result<Self, String> {
        let damaged = |error| format!("it is cut off or damaged ({error})");
        match FileKind::parse(bytes) {
            Ok(FileKind::Elf64) => {
                let file = Elf::parse(bytes).map_err(damaged)?;
                let mut headers = file.elf_program_headers().iter();
                let first =
                    headers.find(|header| header.p_type(LittleEndian) == object::elf::PT_LOAD);
                let base = first.map_or(0, |header| header.p_vaddr(LittleEndian));
                Ok(Self {
                    base: base - base % SMALLEST_PAGE,
                    tables: SymbolTable::of_elf(&file),
                    ..Self::describe(path, bytes, &file)
                })
            }
            Ok(FileKind::MachO64) if READS_MACH_O => {
                let file = MachO::parse(bytes).map_err(damaged)?;
                let text = file.segments().find(|segment| segment.name() == Ok(Some("__TEXT")));
                let base = text.map_or(0, |segment| segment.address());
                let object = Self::describe(path, bytes, &file);
                Ok(Self {
                    base,
                    is_mach_o: true,
                    has_code: object.has_code && file.kind() != ObjectKind::Unknown,
                    tables: SymbolTable::of_mach_o(&file, base).into_iter().collect(),
                    ..object
                })
            }
            Ok(FileKind::Elf32 | FileKind::MachO32) => Err("it is a 32-bit file".into()),
            _ if bytes.is_empty() => Err("it is empty".into()),
            _ => Err("it is not an ELF or Mach-O file".into()),
        }
    }

    fn describe(path: &Path, bytes: &'static [u8], file: &impl Object<'static>) -> Self {
        let (mut sections, mut code_start) = (Vec::new(), None);
        for section in file.sections() {
            let name = section.name_bytes().unwrap_or_default();
            let prefixes = [&b".z"[..], b".", b"__"];
            let name = prefixes.iter().find_map(|&p| name.strip_prefix(p)).unwrap_or(name);
            // In a debug file the code sections are empty, and known by name alone.
            if section.kind() == SectionKind::Text || name == b"text" || name == b"init" {
                code_start = Some(section.address().min(code_start.unwrap_or(u64::MAX)));
            }
            if let Some(data) = section.compressed_data().ok().filter(|it| !it.data.is_empty()) {
                sections.push(Section { name, address: section.address(), data });
            }
        }
        let has_text = sections.iter().any(|section| section.name == b"text");
        Self {
            path: path.to_owned(),
            bytes,
            build_id: build_id(file),
            is_mach_o: false,
            is_relocatable: file.kind() == ObjectKind::Relocatable,
            base: 0,
            code_start: code_start.unwrap_or(1),
            has_code: has_text || code_start.is_none(),
            debug_link: file.gnu_debuglink().ok().flatten(),
            alt_link: file.gnu_debugaltlink().ok().flatten(),
            tables: Vec::new(),
            sections,
        }
    }

    /// `name` is spelled as in ELF.
    #[inline(never)]
    fn stored(&self, name: &str) -> Option<&Section> {
        // Mach-O cuts names at 16 bytes, two of which are its prefix.
        let name = name.trim_start_matches('.').as_bytes();
        let name = if self.is_mach_o { &name[..name.len().min(14)] } else { name };
        self.sections.iter().find(|section| section.name == name)
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.stored(name).is_some()
    }

    /// The plain bytes of a section; empty if there is none.
    #[inline(never)]
    pub fn section(&self, name: &str) -> Result<&'static [u8], &'static str> {
        self.stored(name).map_or(Ok(&[]), |section| compression::expand(section.data))
    }

    /// How many bytes reading this section would have to decompress.
    pub(super) fn cost_of(&self, name: &str) -> u64 {
        let compressed = self.stored(name).filter(|it| it.data.format != CompressionFormat::None);
        compressed.map_or(0, |section| section.data.uncompressed_size)
    }

    #[cfg(feature = "cli")]
    pub(super) fn is_zstd(&self, name: &str) -> bool {
        self.stored(name).is_some_and(|it| it.data.format == CompressionFormat::Zstandard)
    }

    pub(super) fn address_of(&self, name: &str) -> u64 {
        self.stored(name).map_or(0, |section| section.address)
    }

    pub fn has_dwarf(&self) -> bool {
        self.has_section(".debug_info") && self.has_section(".debug_line")
    }

    /// Whether functions that are not exported have names.
    pub fn has_full_symbol_table(&self) -> bool {
        self.has_section(".symtab") || self.tables.iter().any(|t| self.is_mach_o && t.has_locals())
    }

    /// Whether `rustc` compiled any of it.
    pub fn is_rust(&self) -> bool {
        let comment = self.section(".comment").unwrap_or_default();
        comment.split(|&byte| byte == 0).any(|line| line.starts_with(b"rustc version"))
    }
}

/// The architecture and build id of each part of a file. Only a universal file has several.
pub(super) fn identities(path: &Path) -> Vec<(&'static str, Vec<u8>)> {
    let Ok(bytes) = map(path) else { return Vec::new() };
    architectures(&bytes).into_iter().filter_map(identity).collect()
}

pub(super) fn map_for_good(path: &Path) -> Result<&'static [u8], String> {
    let file = fs::metadata(path).map_err(|error| error.to_string())?;
    let source = Source::File(path.to_owned(), file.len(), file.modified().ok());
    kept::once(source, || Ok(&Box::leak(Box::new(map(path)?))[..]))
}

fn map(path: &Path) -> Result<Mmap, String> {
    // Checked first, because opening a pipe would wait for ever.
    if !fs::metadata(path).map_err(|error| error.to_string())?.is_file() {
        return Err("it is not a regular file".into());
    }
    let file = File::open(path).map_err(|error| error.to_string())?;
    // SAFETY: the mapping is only read, through parsers that check every bound. If the file is
    // cut short meanwhile, the reader gets SIGBUS; that is never the user's process.
    unsafe { Mmap::map(&file) }.map_err(|error| error.to_string())
}

pub(super) fn architectures(bytes: &[u8]) -> Vec<&[u8]> {
    fn slices<'a>(arches: &[impl FatArch], bytes: &'a [u8]) -> Vec<&'a [u8]> {
        arches.iter().filter_map(|arch| arch.data(bytes).ok()).collect()
    }
    let universal = match FileKind::parse(bytes) {
        _ if !READS_MACH_O => Ok(Vec::new()),
        Ok(FileKind::MachOFat32) => MachOFatFile32::parse(bytes).map(|f| slices(f.arches(), bytes)),
        Ok(FileKind::MachOFat64) => MachOFatFile64::parse(bytes).map(|f| slices(f.arches(), bytes)),
        _ => Ok(Vec::new()),
    };
    universal.ok().filter(|slices| !slices.is_empty()).unwrap_or_else(|| vec![bytes])
}

fn identity(bytes: &[u8]) -> Option<(&'static str, Vec<u8>)> {
    let elf = Elf::parse(bytes).map(|file| (file.architecture(), build_id(&file)));
    let mach_o = || MachO::parse(bytes).map(|file| (file.architecture(), build_id(&file))).ok();
    let (architecture, id) = elf.ok().or_else(|| if READS_MACH_O { mach_o() } else { None })?;
    let name = match architecture {
        Architecture::Aarch64 => "arm64",
        Architecture::X86_64 => "x86_64",
        _ => "another architecture",
    };
    Some((name, id))
}

fn build_id<'a>(file: &impl Object<'a>) -> Vec<u8> {
    let uuid = || file.mach_uuid().ok().flatten().map(Vec::from);
    file.build_id().ok().flatten().map(Vec::from).or_else(uuid).unwrap_or_default()
}
