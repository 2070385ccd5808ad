//! Answers about one module, in the addresses of its file.

use std::cell::{OnceCell, RefCell};
use std::path::PathBuf;
use std::time::Instant;

use super::dwarf::{self, Call, DebugInfo};
use super::files::Files;
use super::object_file::ObjectFile;
use super::search::SYSTEM_DEBUG_DIR;
use super::table::Binding;
use super::{Detail, Symbol, names};
use crate::process::READS_MACH_O;

/// How many bytes are decompressed while a process waits: about 2 ms for a distribution's debug file
/// (glibc's would take 40), and about half a second for the user's own.
const SYSTEM_ALLOWANCE: u64 = 512 << 10;
const OWN_ALLOWANCE: u64 = 128 << 20;

/// One function at an address, with both of its names.
pub(crate) struct Located {
    pub symbol: Symbol,
    /// As the linker knows it, or else as debug info does.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub linker_name: Option<String>,
}

/// What the lookups so far could not give.
#[derive(Default)]
pub(super) struct Shortfall {
    pub names: bool,
    pub lines: bool,
    /// Lines exist, but would have kept the process waiting.
    pub time: bool,
    pub unreadable: Option<&'static str>,
    pub shared_file: Option<PathBuf>,
}

pub(crate) struct Lookup {
    pub(super) files: Files,
    pub(super) debug_info: OnceCell<Option<DebugInfo>>,
    pub(super) shortfall: RefCell<Shortfall>,
    /// Set while a process waits for the answers.
    deadline: Option<Instant>,
}

impl Lookup {
    pub(super) fn new(files: Files, deadline: Option<Instant>) -> Self {
        Self { files, debug_info: OnceCell::new(), shortfall: RefCell::default(), deadline }
    }

    /// The address that the module's files give its first byte.
    pub(super) fn base(&self) -> u64 {
        self.files.binary().or_else(|| self.files.separate()).map_or(0, |object| object.base)
    }

    /// The functions at `address`, innermost first.
    pub fn at(&self, address: u64, detail: Detail) -> Vec<Located> {
        let mut calls = if detail == Detail::Lines { self.calls_at(address) } else { Vec::new() };
        let mut outermost = calls.pop().unwrap_or_default();
        // The symbol table has the full path that `line-tables-only` leaves out of debug info,
        // and the public name (`abort`) where debug info has an internal one (`__GI_abort`).
        if !outermost.linkage_name.as_deref().is_some_and(names::is_mangled) {
            let in_table = self.table_name(address, &outermost);
            outermost.linkage_name = in_table.or(outermost.linkage_name);
        }
        if let (Some(qualified), Some(linked)) = (&outermost.rust_path, &outermost.linkage_name) {
            for path in calls.iter_mut().filter_map(|call| call.rust_path.as_mut()) {
                *path = names::name_crate(path, qualified, linked).unwrap_or_else(|| path.clone());
            }
        }
        let name = outermost.linkage_name.as_deref().or(outermost.name.as_deref());
        // Start-up code has no lines in any build, but a Rust function should.
        let lacks_lines = detail == Detail::Lines
            && outermost.file.is_none()
            && (!self.files.has_debug_info() || name.is_some_and(names::is_rust));
        let mut shortfall = self.shortfall.borrow_mut();
        shortfall.names |= name.is_none();
        shortfall.lines |= lacks_lines;
        if name.is_some() || outermost.file.is_some() || !calls.is_empty() {
            calls.push(outermost);
        }
        calls.into_iter().map(Located::from).collect()
    }

    /// The address and size of a function or variable.
    pub(super) fn find(&self, name: &str) -> Option<(u64, u64)> {
        self.objects().flat_map(|object| &object.tables).find_map(|table| table.find(name))
    }

    /// Every file with symbols. Each is opened only if the ones before it had no answer.
    pub(super) fn objects(&self) -> impl Iterator<Item = &ObjectFile> {
        let sources: [fn(&Files) -> Option<&ObjectFile>; 3] =
            [Files::binary, Files::separate, |files| files.embedded().ok()?];
        sources.into_iter().filter_map(|source| source(&self.files))
    }

    /// The symbol table's name. Of several aliases, prefers the most public, then the one like `call`'s.
    fn table_name(&self, address: u64, call: &Call) -> Option<String> {
        let written = call.name.as_ref().and_then(|it| it.split('<').next()).unwrap_or_default();
        // Only an exported name can improve on a C function's own, so the full table is not searched.
        let is_enough = call.is_c && call.name.is_some();
        let tables = self.objects().flat_map(|object| &object.tables);
        let tables = tables.filter(|table| table.is_dynamic || !is_enough);
        let aliases = tables.map(|table| table.functions_at(address)).find(|it| !it.is_empty())?;
        let ranked = aliases.into_iter().map(|(name, binding)| {
            let name = String::from_utf8_lossy(name).into_owned();
            let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
            let is_other = !name.contains(written);
            (binding == Binding::Local, underscores, is_other, binding, name.len(), name)
        });
        ranked.min().map(|(.., name)| name)
    }

    fn calls_at(&self, address: u64) -> Vec<Call> {
        let out_of_time = || self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        let calls = if let Some(object) = self.files.with_dwarf() {
            let info = (!out_of_time()).then(|| self.debug_info.get_or_init(|| self.open(object)));
            info.and_then(Option::as_ref).map(|info| info.calls_at(address, &out_of_time))
        } else if READS_MACH_O && let Some(map) = self.files.debug_map() {
            (!out_of_time()).then(|| map.calls_at(&self.files, address, &out_of_time))
        } else {
            return Vec::new();
        };
        let calls = calls.unwrap_or_default();
        self.shortfall.borrow_mut().time |= calls.is_empty() && out_of_time();
        calls
    }

    fn open(&self, object: &ObjectFile) -> Option<DebugInfo> {
        let mut shortfall = self.shortfall.borrow_mut();
        let shared = self.files.shared(object).map_err(|path| shortfall.shared_file = Some(path));
        let shared = shared.ok().flatten();
        let is_system = object.path.starts_with(SYSTEM_DEBUG_DIR) && !object.is_rust();
        let allowance = if is_system { SYSTEM_ALLOWANCE } else { OWN_ALLOWANCE };
        let cost = shared.iter().chain([object]).map(dwarf::cost_of_opening);
        if self.deadline.is_some() && cost.fold(0, u64::saturating_add) > allowance {
            shortfall.time |= !is_system;
            return None;
        }
        let info = DebugInfo::new(object, shared.as_ref(), self.files.split_files(object));
        info.map_err(|reason| shortfall.unreadable = Some(reason)).ok()
    }
}

impl From<Call> for Located {
    fn from(call: Call) -> Self {
        // glibc gives its functions a second name, for calls from within the library.
        let linkage_name =
            call.linkage_name.filter(|it| !it.starts_with("__GI_") || call.name.is_none());
        let demangled = linkage_name.as_deref().map(names::demangle);
        let function = demangled.or(call.rust_path).or_else(|| call.name.clone());
        let symbol = Symbol { function, file: call.file, line: call.line };
        Self { symbol, linker_name: linkage_name.or(call.name) }
    }
}
