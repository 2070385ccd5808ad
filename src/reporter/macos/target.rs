//! The process under report, which the reporter is a copy of.

use std::io::Cursor;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;

use minidump_writer::minidump_writer::MinidumpWriter;

use crate::base::darwin;
use crate::handler::cause::Fault;
use crate::handler::cpu::ARCH;
use crate::handler::darwin::fault::{self, Info};
use crate::handler::darwin::image::MachOImage;
use crate::handler::darwin::symbols::Symbols;
use crate::handler::guard::OwnMemory;
use crate::handler::incident::{Incident, Plan};
use crate::handler::launch::SUSPENDED;
use crate::handler::mach::{self, Region};
use crate::handler::machine::Machine;
use crate::handler::notes::read_value;
use crate::handler::{modules, os};
use crate::loader::sysctl;
use crate::process::{
    Address, Mapping, Memory, MemoryExt, Module, Os, Registers, Thread, path_from,
};
use crate::report::{Missing, WrittenBy};

const LONGEST_NAME: usize = 4096;

pub(crate) struct Target {
    pid: u32,
    /// Only Linux has the memory map as text.
    pub maps: Vec<u8>,
    pub mappings: Vec<Mapping>,
    pub modules: Vec<Module>,
    pub missing: Vec<Missing>,
}

/// The threads as they were at the `fork`.
pub(crate) struct Stopped {
    /// The reporting thread first, then by id.
    pub threads: Vec<Thread>,
    pub missing: Vec<String>,
}

impl Target {
    pub const OS: Os = Os::MacOs;

    pub fn open(incident: &Incident, plan: &Plan, _written_by: WrittenBy) -> Option<Self> {
        let loaded = modules::loaded(&OwnMemory, &plan.landmarks).map(|(image, path)| Module {
            base: image.base,
            size: image.size,
            path: path_from(path.as_bytes()),
            build_id: image.build_id.as_bytes().to_vec(),
            mapped_file: None,
        });
        let mut modules: Vec<_> = loaded.collect();
        modules.sort_by_cached_key(|module| module.base.0);
        let mappings = mappings();
        let refusal = "the memory map: Mach refused to list it";
        let missing = Vec::from_iter(mappings.is_empty().then(|| refusal.into()));
        Some(Self { pid: incident.pid, maps: Vec::new(), mappings, modules, missing })
    }

    pub fn memory(&self) -> &dyn Memory {
        &OwnMemory
    }

    pub fn stop(&self, incident: &Incident) -> Stopped {
        let name = |name: String| Some(name).filter(|name| !name.is_empty());
        let mut threads = vec![Thread {
            id: incident.thread,
            name: name(os::thread_name().to_string()),
            registers: Some(incident.registers),
            thread_pointer: Some(incident.thread_pointer),
        }];
        // SAFETY: it points into our copy of the workspace, which nothing changes any more.
        let others = unsafe { SUSPENDED.load(SeqCst).as_ref() };
        threads.extend(others.iter().flat_map(|others| others.threads()).map(|other| Thread {
            id: other.id,
            name: name(other.name.to_string()),
            registers: other.registers,
            thread_pointer: Some(other.thread_pointer),
        }));
        threads[1..].sort_by_cached_key(|thread| thread.id);
        let mut missing = Vec::new();
        if let lost @ 1.. = threads.iter().filter(|thread| thread.registers.is_none()).count() {
            missing.push(format!("the stacks of other threads ({lost}): Mach gave no registers"));
        }
        if others.is_some_and(|others| others.overflowed) {
            missing.push(format!("other threads: only {} are listed", threads.len()));
        }
        Stopped { threads, missing }
    }

    pub fn file_type(&self, _descriptor: u32) -> Option<&'static str> {
        None
    }

    pub fn command_line(&self) -> Vec<String> {
        // SAFETY: it only returns the address of a global.
        let table = OwnMemory.read_address(Address::of(unsafe { libc::_NSGetArgv() }));
        let argument = |index: u64| {
            let string = OwnMemory.read_address(table? + 8 * index)?;
            Some(String::from_utf8_lossy(&OwnMemory.read_c_string(string, 32 << 10)?).into_owned())
        };
        (0..1 << 14).map_while(argument).collect()
    }

    pub fn instance(&self) -> Option<String> {
        super::process_instance(self.pid)
    }

    pub fn os_version(&self) -> Option<String> {
        let text = |name| Some(String::from_utf8(sysctl(name)?).ok()?.replace('\0', ""));
        let (version, build) = (text(c"kern.osproductversion")?, text(c"kern.osversion")?);
        Some(format!("macOS {version} ({build}) {}", ARCH.name()))
    }

    /// minidump-writer's dump of this copy, for its accounts of the system and of the modules. It
    /// leaves out the thread that calls it, which is the only one, so it holds no memory at all.
    pub fn system_dump(&self) -> Option<Vec<u8>> {
        MinidumpWriter::new(None, None).dump(&mut Cursor::new(Vec::new())).ok()
    }

    /// The linker's name for a function of a system library, which has no file to find it in.
    pub fn name_in_memory(module: &Module, address: Address) -> Option<String> {
        let image = MachOImage::at(&OwnMemory, module.base).filter(|image| image.is_in_cache)?;
        let name = Symbols::of(&OwnMemory, &image)?.function_at(address)?;
        let name = String::from_utf8(OwnMemory.read_c_string(name, LONGEST_NAME)?).ok()?;
        // A name that was stripped reads `<redacted>`, and a C name starts with an underscore.
        (!name.starts_with('<')).then(|| name.strip_prefix('_').unwrap_or(&name).to_owned())
    }

    /// The fatal signal, if any, whose frame has its `ucontext_t` at `context`.
    pub fn fault_at(&self, context: Address, pid: u32) -> Option<(Fault, Registers)> {
        // SAFETY: both are integers only.
        let (info, machine): (Info, Machine) = unsafe {
            (
                read_value(&OwnMemory, context - darwin::INFO_SIZE)?,
                read_value(&OwnMemory, OwnMemory.read_address(context + darwin::MACHINE_AT)?)?,
            )
        };
        let fault = fault::fault(ARCH, &info, machine.exception, pid, mach::protection)?;
        Some((fault, darwin::registers(ARCH, &machine.state)))
    }
}

/// Mach cuts a large stack into several regions, which are joined here.
fn mappings() -> Vec<Mapping> {
    let next = |region: &Region| {
        mach::region_from(region.range.end).filter(|next| next.range.end > region.range.end)
    };
    let mut mappings: Vec<Mapping> = Vec::new();
    for region in std::iter::successors(mach::region_from(Address(0)), next) {
        let mapping = Mapping {
            readable: region.protection & libc::PROT_READ != 0,
            writable: region.protection & libc::PROT_WRITE != 0,
            executable: region.protection & libc::PROT_EXEC != 0,
            file_offset: region.file_offset.unwrap_or(0),
            name: region.file_offset.map(|_| file_at(region.range.start)).unwrap_or_default(),
            range: region.range,
        };
        match mappings.last_mut() {
            Some(last)
                if last.range.end == mapping.range.start
                    && *last == (Mapping { range: last.range.clone(), ..mapping.clone() }) =>
            {
                last.range.end = mapping.range.end;
            }
            _ => mappings.push(mapping),
        }
    }
    mappings
}

fn file_at(address: Address) -> PathBuf {
    let mut path = [0u8; LONGEST_NAME];
    // SAFETY: the buffer is as long as stated.
    let len = unsafe {
        let (pid, place) = (os::process_id() as i32, path.as_mut_ptr().cast());
        libc::proc_regionfilename(pid, address.0, place, LONGEST_NAME as u32)
    };
    path_from(path.get(..len as usize).unwrap_or_default())
}
