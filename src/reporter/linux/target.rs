//! The process under report, as the reporter reaches it.

use std::fs;
use std::path::PathBuf;

use super::maps;
use super::remote::{Cached, MemoryFile, is_lethal};
use super::threads::{Stopped, Tasks};
use crate::handler::cause::Fault;
use crate::handler::guard::OwnMemory;
use crate::handler::incident::{Incident, Plan};
use crate::handler::kernel_files::status_field;
use crate::handler::{modules, os, signals, tracing};
use crate::process::{Address, Mapping, Memory, Module, Os, Registers};
use crate::report::{Missing, WrittenBy};

pub(crate) struct Target {
    memory: Cached,
    /// Whether `memory` is the process's own. If not, it is the copy that `fork` gave us.
    is_live: bool,
    /// `None` where `/proc` is not mounted.
    pub proc_dir: Option<PathBuf>,
    pub(super) tasks: Option<Tasks>,
    pub maps: Vec<u8>,
    pub mappings: Vec<Mapping>,
    pub modules: Vec<Module>,
    pub missing: Vec<Missing>,
}

impl Target {
    pub const OS: Os = Os::Linux;

    /// `None` if this reporter cannot see the process, and a fork should try.
    pub fn open(incident: &Incident, plan: &Plan, written_by: WrittenBy) -> Option<Self> {
        let proc_dir =
            Some(PathBuf::from(incident.proc_dir.to_string())).filter(|dir| dir.is_dir());
        let maps = proc_dir.as_ref().and_then(|dir| fs::read(dir.join("maps")).ok());
        let maps = maps.or_else(|| {
            (written_by == WrittenBy::Fork).then(|| fs::read("/proc/self/maps").unwrap_or_default())
        })?;
        let is_live = MemoryFile.read_u32(incident.plan).is_some();
        let is_renumbered = incident.proc_dir.to_string() != format!("/proc/{}", incident.thread);
        let mut target = Self {
            memory: Cached::new(
                if is_live { Box::new(MemoryFile) } else { Box::new(OwnMemory) },
                is_live.then_some(incident.thread),
            ),
            is_live,
            tasks: proc_dir.as_ref().map(|dir| Tasks {
                dir: dir.join("task"),
                is_renumbered,
                finish_call: plan.launcher.finish_call,
            }),
            mappings: maps::parse(&maps).map(|(mapping, _)| mapping).collect(),
            modules: Vec::new(),
            missing: Vec::new(),
            proc_dir,
            maps,
        };
        if written_by == WrittenBy::Fork {
            target.missing.push("a fresh address space for the reporter: exec was denied or failed, so it ran in a fork".into());
        }
        target.forget_memory();
        target.modules = match &target.proc_dir {
            Some(dir) if !target.maps.is_empty() => {
                maps::modules(&target.maps, &target.memory, dir, &mut target.missing)
            }
            _ => {
                target.missing.push("the memory map: /proc is not mounted".into());
                let loaded = modules::loaded(&target.memory, &plan.landmarks);
                loaded.map(|(image, path)| maps::module(&image, path.as_bytes())).collect()
            }
        };
        target.add_own_module(plan);
        target.modules.sort_by_cached_key(|module| module.base.0);
        Some(target)
    }

    /// A process that does not know of us. Its threads have the ids that it knows them by.
    #[cfg(feature = "cli")]
    pub(super) fn outside(proc_dir: PathBuf, memory: Box<dyn Memory>) -> Self {
        let maps = fs::read(proc_dir.join("maps")).unwrap_or_default();
        let is_renumbered = super::id_in_namespace(&proc_dir).is_some();
        let mut target = Self {
            memory: Cached::new(memory, None),
            is_live: true,
            tasks: Some(Tasks { dir: proc_dir.join("task"), is_renumbered, finish_call: 0 }),
            mappings: maps::parse(&maps).map(|(mapping, _)| mapping).collect(),
            modules: Vec::new(),
            missing: Vec::new(),
            proc_dir: Some(proc_dir.clone()),
            maps,
        };
        target.forget_memory();
        target.modules =
            maps::modules(&target.maps, &target.memory, &proc_dir, &mut target.missing);
        target
    }

    /// Where the process's paths start, if that may not be where ours do.
    #[cfg(feature = "cli")]
    pub(super) fn other_root(&self) -> Option<PathBuf> {
        let dir = self.proc_dir.as_ref()?;
        let is_apart =
            fs::read_link(dir.join("ns/mnt")).ok() != fs::read_link("/proc/self/ns/mnt").ok();
        is_apart.then(|| dir.join("root"))
    }

    /// Its file may be there for us alone, and once its library is unloaded no list has it.
    fn add_own_module(&mut self, plan: &Plan) {
        let base = plan.landmarks.own_module;
        let file = Some(PathBuf::from("/proc/self/fd/3")).filter(|path| path.is_file());
        match self.modules.iter_mut().find(|module| module.base == base) {
            Some(module) => module.mapped_file = module.mapped_file.take().or(file),
            None => {
                self.modules.extend(modules::ElfImage::at(&self.memory, base).map(|image| Module {
                    mapped_file: file,
                    ..maps::module(&image, crate::report::UNLOADED_COPY.as_bytes())
                }))
            }
        }
    }

    pub fn memory(&self) -> &dyn Memory {
        &self.memory
    }

    pub fn stop(&self, incident: &Incident) -> Stopped {
        let refusal = match self.is_live {
            false => Some(
                "the process is not dumpable, as after a change of user, so ptrace is denied"
                    .to_owned(),
            ),
            true => is_lethal(|| tracing::interrupt(0).is_ok())
                .then(|| "ptrace is forbidden by a seccomp filter".to_owned()),
        };
        let stopped = Stopped::stop(self.tasks.as_ref(), incident, refusal);
        self.forget_memory();
        stopped
    }

    pub(super) fn forget_memory(&self) {
        let forbidden =
            self.mappings.iter().filter(|mapping| !mapping.readable && !mapping.executable);
        self.memory.reset(forbidden.map(|mapping| mapping.range.clone()).collect());
    }

    /// A file of the process's directory in `/proc`.
    pub fn proc_file(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(self.proc_dir.as_ref()?.join(name)).ok()
    }

    /// What kind of thing a descriptor is. Its path is left out, since that may be private.
    pub fn file_type(&self, descriptor: u32) -> Option<&'static str> {
        const TYPES: [(&str, &str); 5] = [
            ("pipe:", "pipe"),
            ("socket:", "socket"),
            ("/dev/pts/", "terminal"),
            ("/dev/tty", "terminal"),
            ("/", "file"),
        ];
        // The oldest thread is asked, since the reporting one may be the watcher, which has its own.
        let mut threads = self.tasks.as_ref()?.list().into_iter().take(2);
        let link =
            threads.find_map(|(_, dir)| dir.join(format!("fd/{descriptor}")).read_link().ok())?;
        let link = link.to_string_lossy();
        TYPES.iter().find(|(start, _)| link.starts_with(start)).map(|&(_, name)| name)
    }

    pub fn command_line(&self) -> Vec<String> {
        let bytes = self.proc_file("cmdline").unwrap_or_default();
        let arguments = bytes.split_inclusive(|&byte| byte == 0);
        arguments
            .map(|argument| String::from_utf8_lossy(argument).trim_end_matches('\0').to_owned())
            .collect()
    }

    pub fn instance(&self) -> Option<String> {
        let status = self.proc_file("status")?;
        super::process_instance(status_field(&status, "Tgid")?.parse().ok()?)
    }

    pub fn os_version(&self) -> Option<String> {
        // SAFETY: the struct is characters only, and `uname` leaves a C string in each field.
        unsafe {
            let mut system: libc::utsname = std::mem::zeroed();
            (libc::uname(&mut system) == 0).then_some(())?;
            let [name, release, machine] = [&system.sysname, &system.release, &system.machine]
                .map(|part| std::ffi::CStr::from_ptr(part.as_ptr()).to_string_lossy());
            Some(format!("{name} {release} {machine}"))
        }
    }

    /// minidump-writer's own writer would stop the process in a way that its parent sees.
    pub fn system_dump(&self) -> Option<Vec<u8>> {
        None
    }

    /// The fatal signal, if any, whose frame has its `ucontext_t` at `context`.
    pub fn fault_at(&self, context: Address, pid: u32) -> Option<(Fault, Registers)> {
        let (info, context) = signals::frame_at(&self.memory, context)?;
        let fault = signals::fault(&info, &context, pid);
        let is_ours = fault.code == libc::SI_QUEUE && info.si_errno == crate::handler::adopt::MAGIC;
        (os::FATAL_SIGNALS.contains(&fault.signal) && !is_ours)
            .then(|| (fault, context.registers()))
    }
}
