//! A process as analysis sees it, whether it is stopped in front of us or was read from a dump.
#![forbid(unsafe_code)]

mod isolation;

use std::ops::Range;
use std::path::PathBuf;

pub(crate) use isolation::Isolation;
use serde::{Serialize, Serializer};

#[cfg(test)]
pub(crate) use crate::base::Regions;
pub(crate) use crate::base::{Address, Arch, Layout, Memory, Numbers, Registers};

/// Whether this build reads other machines' dumps and files. A library alone reads only its own process,
/// and is smaller for it.
const READS_FOREIGN: bool = cfg!(any(feature = "cli", test));
pub(crate) const READS_MACH_O: bool = READS_FOREIGN || cfg!(backend = "macos");
pub(crate) const READS_X86_64: bool = READS_FOREIGN || cfg!(target_arch = "x86_64");
pub(crate) const READS_AARCH64: bool = READS_FOREIGN || cfg!(target_arch = "aarch64");

/// What every source gives. [`Thread`]s are passed separately, since all this can be used before a
/// live process is stopped.
#[derive(Clone, Copy)]
pub(crate) struct Process<'a> {
    pub os: Os,
    pub arch: Arch,
    /// Sorted by address.
    pub modules: &'a [Module],
    /// Sorted by address. Empty where the source has no memory map.
    pub mappings: &'a [Mapping],
    pub memory: &'a dyn Memory,
    /// Whether `memory` has more than stacks. The hosts' state is read only then.
    pub has_heap: bool,
    /// The real arguments, secrets included.
    pub command_line: &'a [String],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Os {
    Linux,
    MacOs,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Thread {
    pub id: u64,
    pub name: Option<String>,
    /// `None` for a thread that could not be stopped.
    pub registers: Option<Registers>,
    /// The base of thread-local storage: `fs_base` or `tpidr_el0`.
    pub thread_pointer: Option<Address>,
}

/// An executable or shared library in memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Module {
    /// Where the file's first loaded segment, and so its header, is mapped.
    pub base: Address,
    pub size: u64,
    /// The path it was loaded from, which may name another file by now.
    pub path: PathBuf,
    /// The GNU build id or Mach-O UUID; empty where there is none.
    pub build_id: Vec<u8>,
    /// A path known to open the very file that is mapped, even if it was deleted or replaced since.
    pub mapped_file: Option<PathBuf>,
}

impl Module {
    pub fn range(&self) -> Range<Address> {
        self.base..self.base + self.size
    }

    /// The file's name without its directory.
    #[inline(never)]
    pub fn name(&self) -> String {
        let name = self.path.file_name().unwrap_or(self.path.as_os_str());
        name.to_string_lossy().into_owned()
    }
}

/// One line of the memory map.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub range: Range<Address>,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub file_offset: u64,
    /// A path, a label such as `[stack]`, or empty.
    pub name: PathBuf,
}

impl Mapping {
    /// Reads a line of `/proc/PID/maps`: `START-END PERMISSIONS OFFSET DEVICE INODE NAME WITH SPACES`.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let number = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = field()?.split_once('-')?;
        let permissions = field()?;
        Some(Self {
            range: Address(number(start)?)..Address(number(end)?),
            readable: permissions.contains('r'),
            writable: permissions.contains('w'),
            executable: permissions.contains('x'),
            file_offset: number(field()?)?,
            name: path_from(fields.nth(2).unwrap_or_default().trim_ascii_start()),
        })
    }
}

/// The reads of [`Memory`] that allocate.
pub(crate) trait MemoryExt: Memory {
    /// Up to `limit` bytes: fewer where readable memory ends.
    #[inline(never)]
    fn read_up_to(&self, address: Address, limit: usize) -> Vec<u8> {
        let mut bytes = vec![0; limit];
        let count = self.read_some(address, &mut bytes);
        bytes.truncate(count);
        bytes
    }

    /// The bytes before the first NUL, if there is one within `limit` bytes.
    fn read_c_string(&self, address: Address, limit: usize) -> Option<Vec<u8>> {
        let mut bytes = self.read_up_to(address, limit);
        bytes.truncate(bytes.iter().position(|&byte| byte == 0)?);
        Some(bytes)
    }
}

impl<T: Memory + ?Sized> MemoryExt for T {}

/// As a hexadecimal string, since many readers of JSON round integers above 2^53.
impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(any(test, feature = "cli"))]
impl<'de> serde::Deserialize<'de> for Address {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let value = u64::from_str_radix(text.trim_start_matches("0x"), 16);
        value.map(Self).map_err(serde::de::Error::custom)
    }
}

/// The module that holds `address`, among modules sorted by address.
#[inline(never)]
pub(crate) fn module_at(modules: &[Module], address: Address) -> Option<&Module> {
    let after = modules.partition_point(|module| module.base <= address);
    modules[..after].last().filter(|module| module.range().contains(&address))
}

/// The mapping that holds `address`, among mappings sorted by address.
#[inline(never)]
pub(crate) fn mapping_at(mappings: &[Mapping], address: Address) -> Option<&Mapping> {
    let after = mappings.partition_point(|mapping| mapping.range.start <= address);
    mappings[..after].last().filter(|mapping| mapping.range.contains(&address))
}

/// In lower case, as build ids are written.
#[inline(never)]
pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A path that was stored as bytes, as in an object file or a memory map.
#[inline(never)]
pub(crate) fn path_from(bytes: &[u8]) -> PathBuf {
    #[cfg(unix)]
    return <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes).into();
    #[cfg(not(unix))]
    return String::from_utf8_lossy(bytes).into_owned().into();
}
