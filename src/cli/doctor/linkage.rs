//! What an ELF file asks of the dynamic loader, and what it offers to others.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use object::read::elf::ElfFile64;
use object::{Architecture, LittleEndian, Object, ObjectSection, ObjectSymbol, elf};

type Elf<'a> = ElfFile64<'a, LittleEndian>;

pub(super) struct Linkage {
    pub path: PathBuf,
    pub arch: Architecture,
    pub needed: Vec<String>,
    /// `DT_RPATH` and `DT_RUNPATH`, with `$ORIGIN` filled in.
    pub search_dirs: Vec<PathBuf>,
    /// Those that are not weak.
    pub imports: Vec<String>,
    pub exports: BTreeSet<String>,
    /// Each a file's name and a version, such as `GLIBC_2.34`.
    pub needed_versions: BTreeSet<(String, String)>,
    pub versions: BTreeSet<String>,
    /// The major and minor version of the NIF API, where it can be read.
    pub nif_version: Option<(u32, u32)>,
}

impl Linkage {
    pub fn read(path: &Path) -> Option<Self> {
        let file = path.is_file().then(|| std::fs::File::open(path).ok())??;
        // SAFETY: the mapping is only read, through a parser that checks every bound.
        let bytes = unsafe { memmap2::Mmap::map(&file) }.ok()?;
        let file = Elf::parse(&*bytes).ok()?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let dynamic = file.elf_dynamic_table().ok()?;
        let strings = |tag| {
            let entries = dynamic.iter().filter(|entry| entry.tag == tag);
            entries.filter_map(|entry| dynamic.string(entry).ok()).map(text).collect::<Vec<_>>()
        };
        let origin = std::path::absolute(path).ok()?.parent()?.to_string_lossy().into_owned();
        let dirs = [strings(elf::DT_RPATH), strings(elf::DT_RUNPATH)].concat().join(":");
        let dirs = dirs.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
        let mut linkage = Self {
            path: path.to_owned(),
            arch: file.architecture(),
            needed: strings(elf::DT_NEEDED),
            search_dirs: dirs.split(':').filter(|dir| !dir.is_empty()).map(Into::into).collect(),
            imports: Vec::new(),
            exports: BTreeSet::new(),
            needed_versions: BTreeSet::new(),
            versions: BTreeSet::new(),
            nif_version: nif_version(&file).or_else(|| rustler_nif_version(&file)),
        };
        let versions = file.elf_section_table().versions(LittleEndian, &*bytes).ok().flatten();
        for symbol in file.dynamic_symbols() {
            let name = text(symbol.name_bytes().unwrap_or_default());
            let version = versions.as_ref().and_then(|table| {
                table.version(table.version_index(LittleEndian, symbol.index()).index()).ok()?
            });
            match version.map(|version| (version.file(), text(version.name()))) {
                Some((Some(file), version)) => {
                    linkage.needed_versions.insert((text(file), version))
                }
                Some((None, version)) => linkage.versions.insert(version),
                None => false,
            };
            if !symbol.is_undefined() {
                linkage.exports.insert(name);
            } else if !symbol.is_weak() && !name.is_empty() {
                linkage.imports.push(name);
            }
        }
        Some(linkage)
    }
}

/// `ERL_NIF_INIT` returns a static `ErlNifEntry`, which begins with the version (erl_nif.h, OTP 25).
fn nif_version(file: &Elf<'_>) -> Option<(u32, u32)> {
    let read = |address, size| file.sections().find_map(|it| it.data_range(address, size).ok()?);
    let start = file.dynamic_symbols().find(|it| it.name() == Ok("nif_init"))?.address();
    let code = read(start, 17).or_else(|| read(start, 8))?;
    let prologue: [&[u8]; 2] = [&[0xf3, 0x0f, 0x1e, 0xfa], &[0x55, 0x48, 0x89, 0xe5]];
    let body = prologue.iter().fold(code, |code, it| code.strip_prefix(*it).unwrap_or(code));
    // x86_64's `lea rax, [rip+offset]`, and a return.
    let [0x48, 0x8d, 0x05, a, b, c, d, 0xc3 | 0x5d, ..] = *body else { return None };
    let next = start.wrapping_add((code.len() - body.len()) as u64 + 7);
    let entry = read(next.wrapping_add(i32::from_le_bytes([a, b, c, d]) as u64), 8)?;
    let [major, minor] = entry.as_chunks().0 else { return None };
    Some((u32::from_le_bytes(*major), u32::from_le_bytes(*minor)))
}

/// Rustler fills its entry in at run time. An optimized x86_64 build stores both numbers with one
/// instruction, and newer Rustlers also name the oldest OTP that will do (0.39, sys/types.rs).
fn rustler_nif_version(file: &Elf<'_>) -> Option<(u32, u32)> {
    const MINOR_BY_OTP: [(u32, u32); 5] = [(21, 14), (22, 15), (24, 16), (26, 17), (29, 18)];
    let constants = file.section_by_name(".rodata")?.data().ok()?;
    let has = |text: &str| memchr::memmem::find(constants, text.as_bytes()).is_some();
    let entries =
        file.dynamic_symbols().filter(|it| it.name().is_ok_and(|it| it.ends_with("nif_init")));
    let text = file.section_by_name(".text").filter(|_| has("beam.vanilla"))?;
    let code = entries.filter_map(|it| text.data_range(it.address(), it.size()).ok()?);
    let stored = code.flat_map(|code| code.windows(10)).find_map(|bytes| match *bytes {
        // movabs
        [0x48 | 0x49, 0xb8..=0xbf, 2, 0, 0, 0, minor @ 7..64, 0, 0, 0] => Some(u32::from(minor)),
        _ => None,
    });
    let mut named = MINOR_BY_OTP.iter().filter(|(otp, _)| has(&format!("OTP-{otp}.0\0")));
    let named = named.next().filter(|_| named.next().is_none()).map(|&(_, minor)| minor);
    stored.or(named).map(|minor| (2, minor))
}
