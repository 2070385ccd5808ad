//! What the emulator's file says about itself. None of it needs a symbol: distributions strip the
//! symbol table, and since OTP 29 little more than the NIF and driver interfaces is exported.

use std::ops::Range;

use memchr::memmem;
use object::read::elf::ElfFile64;
use object::read::macho::MachOFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSegment};

use crate::process::{Address, Arch, Module, READS_MACH_O};
use crate::symbols::Symbolizer;

/// What `erts_exit` is given right after the scheduler loop is called (`erl_process.c`, OTP 25 to 29).
const LOOP_ENDED: &[u8] = b"Scheduler thread number %beu terminated";

pub(super) struct Emulator {
    pub arch: Arch,
    pub build: Build,
    pub image: Range<Address>,
    pub code: Range<Address>,
    /// From the first initialized variable to the last zeroed one.
    pub variables: Range<Address>,
    /// Where [`LOOP_ENDED`] is.
    pub loop_ended: Option<Address>,
}

/// The facts of the shell's banner.
#[derive(Debug, PartialEq)]
pub(super) struct Build {
    pub release: u32,
    pub erts: String,
    pub jit: bool,
    /// Lock checking and assertions add fields to the structures that we read.
    pub instrumented: bool,
}

impl Emulator {
    pub fn find(modules: &[Module], symbols: &Symbolizer) -> Option<Self> {
        let mut candidates = modules.iter().filter(|module| module.name().starts_with("beam"));
        candidates.find_map(|module| Self::read(module, symbols.binary(module)?))
    }

    /// `None` if `file` is not an emulator.
    pub fn read(module: &Module, file: &[u8]) -> Option<Self> {
        if READS_MACH_O && let Ok(file) = MachOFile64::<LittleEndian>::parse(file) {
            return Self::describe(module, &file, Sections::of_mach_o(&file)?);
        }
        let file = ElfFile64::<LittleEndian>::parse(file).ok()?;
        Self::describe(module, &file, Sections::of_elf(&file)?)
    }

    fn describe<'a>(module: &Module, file: &impl Object<'a>, sections: Sections) -> Option<Self> {
        let arch = match file.architecture() {
            object::Architecture::X86_64 => Arch::X86_64,
            object::Architecture::Aarch64 => Arch::Aarch64,
            _ => return None,
        };
        let Sections { header, constants, variables } = sections;
        let place = |linked: u64| module.base + linked.wrapping_sub(header);
        let text = file.section_by_name(".text")?;
        let constants = constants.iter().filter_map(|name| {
            let section = file.section_by_name(name)?;
            Some((place(section.address()), section.data().ok()?))
        });
        // The banner is a variable, which a compiler may see to be constant.
        let data = file.section_by_name(".data")?.data().ok()?;
        let mut initialized = [data].into_iter().chain(constants.clone().map(|(_, bytes)| bytes));
        let build = initialized.find_map(|bytes| {
            memmem::find_iter(bytes, b"Erlang/OTP ").find_map(|start| Build::parse(&bytes[start..]))
        })?;
        let message =
            |(start, bytes): (Address, _)| Some(start + memmem::find(bytes, LOOP_ENDED)? as u64);
        Some(Self {
            arch,
            build,
            image: module.range(),
            code: place(text.address())..place(text.address()) + text.size(),
            variables: place(variables.start)..place(variables.end),
            loop_ended: constants.clone().find_map(message),
        })
    }
}

/// What differs between ELF and Mach-O, in the addresses of the file. The `object` crate finds
/// `.text` and `.data` in both.
struct Sections {
    header: u64,
    constants: &'static [&'static str],
    variables: Range<u64>,
}

impl Sections {
    fn of_mach_o(file: &MachOFile64<'_, LittleEndian>) -> Option<Self> {
        // The lowest segment is `__PAGEZERO`, and zeroed variables are in two sections.
        let segment = |name| file.segments().find(|it| it.name() == Ok(Some(name)));
        let (header, data) = (segment("__TEXT")?.address(), segment("__DATA")?);
        let variables = data.address()..data.address().wrapping_add(data.size());
        Some(Self { header, constants: &["__cstring", "__const"], variables })
    }

    fn of_elf(file: &ElfFile64<'_, LittleEndian>) -> Option<Self> {
        let (data, zeroed) = (file.section_by_name(".data")?, file.section_by_name(".bss")?);
        Some(Self {
            header: file.segments().map(|segment| segment.address()).min()?,
            constants: &[".rodata"],
            variables: data.address()..zeroed.address().wrapping_add(zeroed.size()),
        })
    }
}

impl Build {
    /// Reads the format string `erts_system_version` (`erl_bif_info.c`, OTP 25 to 29).
    fn parse(bytes: &[u8]) -> Option<Self> {
        let banner = str::from_utf8(&bytes[..memchr::memchr(0, bytes)?]).ok()?;
        let (release, rest) = banner.strip_prefix("Erlang/OTP ")?.split_once("%s")?;
        let (erts, options) = rest.split_once("[erts-")?.1.split_once(']')?;
        Some(Self {
            release: release.parse().ok()?,
            erts: erts.to_owned(),
            jit: options.contains("[jit"),
            instrumented: ["[debug-compiled]", "[lock-c"].iter().any(|flag| options.contains(flag)),
        })
    }

    /// Why this build's structures cannot be trusted to be as we know them.
    pub fn unrecognised(&self) -> Option<String> {
        if !(25..=29).contains(&self.release) {
            return Some(format!("this is OTP {}, and lastgasp reads OTP 25 to 29", self.release));
        }
        self.instrumented.then(|| "this is a debug or lock-counting build of the VM".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_banner_gives_the_build() {
        let build = Build::parse(b"Erlang/OTP 29%s [erts-17.0.1] [64-bit] [jit:ns%s]\n\0").unwrap();
        let expected = Build { release: 29, erts: "17.0.1".into(), jit: true, instrumented: false };
        assert_eq!((build.unrecognised(), build), (None, expected));
        let debug = Build::parse(b"Erlang/OTP 25%s [erts-13.2] [debug-compiled]\0").unwrap();
        assert!(!debug.jit && debug.unrecognised().unwrap().contains("debug"));
        assert_eq!(Build::parse(b"Erlang/OTP 25 compiler\0"), None);
    }
}
