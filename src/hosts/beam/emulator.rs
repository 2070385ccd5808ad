//! What the emulator's file says about itself. None of it needs a symbol: distributions strip the
//! symbol table, and since OTP 29 little more than the NIF and driver interfaces is exported.

use std::ops::Range;

use memchr::memmem;
use object::{Object, ObjectSection, ObjectSegment};

use crate::process::{Address, Arch, Module};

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
    /// `None` if `file` is not an emulator.
    pub fn read(module: &Module, file: &[u8]) -> Option<Self> {
        let file = object::File::parse(file).ok()?;
        let arch = match file.architecture() {
            object::Architecture::X86_64 => Arch::X86_64,
            object::Architecture::Aarch64 => Arch::Aarch64,
            _ => return None,
        };
        let bias = module.base - file.segments().map(|segment| segment.address()).min()?;
        let place = |name| {
            let section = file.section_by_name(name)?;
            Some(bias + section.address()..bias + section.address() + section.size())
        };
        let constants = file.section_by_name(".rodata")?.data().ok()?;
        let constants_start = place(".rodata")?.start;
        let data = file.section_by_name(".data")?.data().ok()?;
        // The banner is a variable, which a compiler may see to be constant.
        let build = [data, constants].into_iter().find_map(|bytes| {
            memmem::find_iter(bytes, b"Erlang/OTP ").find_map(|start| Build::parse(&bytes[start..]))
        })?;
        Some(Self {
            arch,
            build,
            image: module.range(),
            code: place(".text")?,
            variables: place(".data")?.start..place(".bss")?.end,
            loop_ended: memmem::find(constants, LOOP_ENDED).map(|at| constants_start + at as u64),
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
